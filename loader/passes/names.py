"""The dotted paths of modules and weights. That of the root is empty."""

from collections.abc import Iterator


def lineage(path: str) -> Iterator[str]:
    """The path, and then each of its parents down to ""."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def is_within(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(f"{parent}.")


def child_path(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name
