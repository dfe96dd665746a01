"""Find a class by its name among those that the process already has. Nothing is imported."""

import sys
from collections.abc import Callable
from typing import Any


def qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def find_class(name: str, base: type, accept: Callable[[Any], object]) -> Any:
    """The class of that name below ``base``, or None. Of several local ones, the latest."""
    module, _, short = name.rpartition(".")
    found = vars(sys.modules[module]).get(short) if sys.modules.get(module) else None
    if isinstance(found, type) and issubclass(found, base) and accept(found):
        return found
    # There are too many classes below object to search them all.
    found, seen, pending = None, set(), [base] if base is not object else []
    for cls in pending:
        children: list[type] = type.__subclasses__(cls)
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
                if child.__name__ == short and qualified(child) == name and accept(child):
                    found = child
    return found
