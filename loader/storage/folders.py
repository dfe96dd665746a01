"""Places that hold an artifact's files side by side."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from loader.storage.files import File, open_path, os_errors
from loader.storage.zips import ZipReader

_HELD_DESCRIPTORS = 100


class Folder:
    def open(self, names: Sequence[str]) -> list[File]:
        raise NotImplementedError

    def was_replaced(self) -> bool:
        """Whether a save has committed since the graph archive was opened."""
        return False


class Beside(Protocol):
    """The files around one that lists them without their sizes or hashes."""

    def archives(self, names: Sequence[str]) -> list[File]:
        """Zips, all of which must exist."""

    def present(self, names: Sequence[str]) -> dict[str, File]:
        """Those of these small files that exist."""


def open_paths(paths: Sequence[Path], labels: Sequence[str], stack: ExitStack) -> list[File]:
    hold = len(paths) <= _HELD_DESCRIPTORS
    return [open_path(path, stack, label, hold) for path, label in zip(paths, labels, strict=True)]


class LocalFolder(Folder):
    """The folder around ``graph``. Symlinks are followed, because the Hub's cache consists of them."""

    def __init__(self, graph: Path, stack: ExitStack) -> None:
        self._graph, self._stack = graph, stack
        self._version = self._current()

    def _current(self) -> tuple[int, int] | None:
        try:
            status = self._graph.stat()
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns

    def open(self, names: Sequence[str]) -> list[File]:
        paths = [self._graph.with_name(name) for name in names]
        return open_paths(paths, list(map(str, paths)), self._stack)

    archives = open

    def present(self, names: Sequence[str]) -> dict[str, File]:
        with os_errors("read", self._graph.parent):
            found = [name for name in names if self._graph.with_name(name).is_file()]
        return dict(zip(found, self.open(found), strict=True))

    def was_replaced(self) -> bool:
        return self._current() != self._version


class ZipFolder(Folder):
    def __init__(self, reader: ZipReader, prefix: str, sizes: Mapping[str, int]) -> None:
        self._reader, self._prefix, self._sizes = reader, prefix, sizes

    def open(self, names: Sequence[str]) -> list[File]:
        self._reader.prefetch_headers(self._reader.info(self._prefix + name) for name in names)
        return [self._reader.open(self._prefix + name, self._sizes[name]) for name in names]
