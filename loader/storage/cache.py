"""Remote files, downloaded once per machine."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import xxhash
from filelock import FileLock

from loader.storage.files import File, os_errors
from loader.storage.folders import Folder, open_paths
from loader.storage.remote import PARTIAL, Remote, download


def _cache_root() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("LOADER_CACHE") or Path(base, "torch-export-loader"))


class Cache:
    """This machine's copies of the files at one address. A copy appears only when it is whole."""

    def __init__(self, remote: Remote) -> None:
        self._folder = _cache_root() / xxhash.xxh3_128_hexdigest(remote.label.encode())

    def get(self, files: Mapping[str, Remote], keep: Sequence[str], stack: ExitStack) -> list[File]:
        """Copies other than ``keep`` belong to versions that have been replaced, and are removed."""
        with os_errors("write to the cache (set LOADER_CACHE to move it) at", self._folder):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(f"{self._folder}.lock"):
                self.forget(keep)
                download(
                    {path: file for name, file in files.items() if not (path := self._folder / name).exists()}
                )
                return open_paths(
                    [self._folder / name for name in files], [f.label for f in files.values()], stack
                )

    def forget(self, keep: Sequence[str] = ()) -> None:
        for path in self._folder.glob("*"):
            if path.name not in keep and (keep or path.suffix != PARTIAL):
                with suppress(OSError):
                    path.unlink()


class RemoteFolder(Folder):
    """The files beside a graph archive. ``shards`` names those that it lists."""

    def __init__(self, graph: Remote, archive: File, shards: Sequence[str], stack: ExitStack) -> None:
        self._graph, self._archive, self._shards, self._stack = graph, archive, shards, stack
        self._cache = Cache(graph)

    def open(self, names: Sequence[str]) -> list[File]:
        files = {name: self._graph.child(name, sibling=True) for name in names}
        return self._cache.get(files, self._shards, self._stack)

    def was_replaced(self) -> bool:
        current = self._graph.fetch(self._stack)
        return current.read(0, 1 << 20) != self._archive.read(0, 1 << 20)

    def forget(self) -> None:
        self._cache.forget()


def open_single(remote: Remote, stack: ExitStack) -> File:
    """A zip or .pt2, from the cache if the server can tell that it has not changed."""
    version = remote.version()
    return Cache(remote).get({version: remote}, [version], stack)[0] if version else remote.fetch(stack)
