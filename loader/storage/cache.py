"""Remote files, downloaded once per machine."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock

from loader.collector import running_gc
from loader.storage.files import File, open_path, os_errors
from loader.storage.folders import Folder, open_paths
from loader.storage.remote import PARTIAL, Remote, download

_DAMAGED = "damaged"


def _cache_root() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.path.expanduser(os.environ.get("LOADER_CACHE") or Path(base, "torch-export-loader")))


class Cache:
    """This machine's copies of the files at one address. A copy appears only when it is whole."""

    def __init__(self, remote: Remote) -> None:
        self._folder = _cache_root() / xxhash.xxh3_128_hexdigest(remote.label.encode())

    @contextmanager
    def _locked(self, keep: Sequence[str]) -> Iterator[None]:
        """Copies other than ``keep`` belong to versions that have been replaced, and are removed."""
        with os_errors("write to the cache (set LOADER_CACHE to move it) at", self._folder):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with running_gc(), FileLock(f"{self._folder}.lock"):
                damaged = (self._folder / _DAMAGED).exists()
                _remove([path for path in self._folder.iterdir() if damaged or path.name not in keep])
                yield

    def get(self, files: Mapping[str, Remote], keep: Sequence[str], stack: ExitStack) -> list[File]:
        """Files that are named by their content."""
        with self._locked(keep):
            download(
                {path: file for name, file in files.items() if not (path := self._folder / name).exists()}
            )
            return open_paths(
                [self._folder / name for name in files], [f.label for f in files.values()], stack
            )

    def get_version(self, remote: Remote, version: str, stack: ExitStack) -> File:
        with self._locked([version]):
            path = self._folder / version
            if not path.exists():
                fresh = self._folder / uuid.uuid4().hex
                download({fresh: remote})
                if remote.downloaded_version() == version:
                    os.replace(fresh, path)
                else:
                    # The file has changed since the server was asked. This copy serves one load.
                    path = fresh
            return open_path(path, stack, remote.label)

    def forget(self) -> None:
        if not _remove([path for path in self._folder.glob("*") if path.suffix != PARTIAL]):
            with suppress(OSError):
                (self._folder / _DAMAGED).touch()


def _remove(paths: Sequence[Path]) -> bool:
    """Whether all are gone. Windows keeps a file that is open or mapped, so a later load tries again."""
    for path in paths:
        with suppress(OSError):
            path.unlink()
    return not any(path.exists() for path in paths)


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
    return Cache(remote).get_version(remote, version, stack) if version else remote.fetch(stack)
