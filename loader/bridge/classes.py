"""Find a class by its name among those that the process already has. Nothing is imported."""

from collections.abc import Callable


def qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def find_class(name: str, base: type, accept: Callable[[type], object]) -> type | None:
    """The latest class of that name below ``base``."""
    found, seen, pending = None, set(), [base]
    short = name.rpartition(".")[2]
    for cls in pending:
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
                if child.__name__ == short and qualified(child) == name and accept(child):
                    found = child
    return found
