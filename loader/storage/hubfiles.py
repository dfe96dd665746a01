"""Open files on the Hub. Its client downloads whole files into its cache, and the rest are read in ranges.

| file | comes by |
|---|---|
| small, or in the client's cache | the client |
| needed whole, and on Xet, which the client downloads in parallel | the client |
| needed whole, and not on Xet | ranges, which then join the client's cache |
| needed in part | ranges, which stay in our cache |
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from loader.errors import LoaderError, NotFoundError, StorageError
from loader.format import codec
from loader.format.shards import BLOCK
from loader.storage.cache import Cache, Wanted, digest
from loader.storage.copies import Copy, DiskCopy, locked
from loader.storage.files import File
from loader.storage.folders import Folder, open_paths
from loader.storage.hub import Address
from loader.storage.ranges import Ranges, wrong_size
from loader.storage.remote import Remote
from loader.storage.transports.answers import Facts
from loader.storage.transports.generic import STREAMS
from loader.storage.transports.hub import Hub
from loader.storage.waiting import in_parallel

_SMALL_BYTES = 512 << 10
_PINNING = (codec.GRAPH, ".json")
"""These name other files. The client downloads them, and so notes their commit for offline use."""


class _Large(Struct, frozen=True):
    """A file to read in ranges."""

    wanted: Wanted
    remote: Remote
    blob: Path | None = None
    """Its place in the client's cache."""


class _Offline(Hub):
    def _request(self, span: str) -> None:
        raise StorageError(
            f"Only a part of {self.path} is in the cache, and the Hub is out of reach or switched off by "
            "HF_HUB_OFFLINE. Fetch all of it with `hf download` while online."
        )


class HubFolder(Folder):
    """One file, and those beside it from the same commit. ``partly`` says that much of them may not be read."""

    def __init__(self, first: Address, stack: ExitStack, partly: bool) -> None:
        self._first, self._partly, self._cache = first, partly, Cache()
        self._opened: dict[str, File] = {}
        self._damaged: set[Path] = set()
        # Windows does not remove a file that is open, so this comes after they are closed.
        stack.callback(self._remove_damaged)
        self._stack = stack.enter_context(ExitStack())
        [self.file] = self._open([first])

    def open(self, names: Sequence[str]) -> list[File]:
        new = [name for name in dict.fromkeys(names) if name not in self._opened]
        files = self._open([self._first.child(name, sibling=True) for name in new])
        self._opened.update(zip(new, files, strict=True))
        return [self._opened[name] for name in names]

    archives = open

    def present(self, names: Sequence[str]) -> dict[str, File]:
        found = {}
        for name in names:
            if not self._first.child(name, sibling=True).is_known_to_be_absent():
                with suppress(NotFoundError):
                    [found[name]] = self.open([name])
        return found

    def _open(self, addresses: Sequence[Address]) -> list[File]:
        described = zip(addresses, in_parallel(self._describe, addresses, STREAMS), strict=True)
        large = {index: (address, file) for index, (address, file) in enumerate(described) if file}
        copies = self._cache.open([file.wanted for _, file in large.values()], self._stack) if large else []
        files = {
            index: self._in_ranges(*large[index], copy)
            for index, copy in zip(large, copies, strict=True)
            # What our cache cannot hold would not reach the client's.
            if self._partly or not self._cache.bound or isinstance(copy, DiskCopy)
        }
        rest = [index for index in range(len(addresses)) if index not in files]
        files.update(zip(rest, self._downloaded([addresses[index] for index in rest]), strict=True))
        return [files[index] for index in range(len(addresses))]

    def _describe(self, address: Address) -> _Large | None:
        """None leaves the file to the client, which also says what is wrong with an address."""
        if address.path.endswith(_PINNING) or not address.has_plain_options() or address.is_cached_for_good():
            return None
        try:
            found = address.describe()
        except StorageError:
            return self._kept(address)
        if found is None or found.size <= _SMALL_BYTES:
            return None
        pinned = address.at(found.commit)
        client_is_faster = found.is_on_xet and self._cache.bound and not self._partly
        if client_is_faster or found.blob.exists() or pinned.is_cached():
            return None
        label = str(address)
        wanted = Wanted(f"hub-{digest((label, found.blob.name))}", found.size, label, supersedes=True)
        return _Large(wanted, Remote(Hub(pinned.url(), address.headers()), label), found.blob)

    def _kept(self, address: Address) -> _Large | None:
        """What an earlier load has read of the file, for when the Hub cannot be asked."""
        wanted = None if address.is_cached() else self._cache.find("hub", str(address))
        return _Large(wanted, Remote(_Offline(str(address), {}), str(address))) if wanted else None

    def _in_ranges(self, address: Address, large: _Large, copy: Copy) -> File:
        size = large.wanted.size

        def check(facts: Facts | None) -> None:
            if facts and facts.size not in (None, size):
                raise wrong_size(large.remote.label, facts.size, size)

        def finish(failure: type[BaseException] | None, *_: object) -> None:
            if failure or not large.blob or not isinstance(copy, DiskCopy) or copy.is_damaged:
                return
            if not self._partly or copy.stored == size:
                # The load has succeeded, whatever becomes of the cache.
                with suppress(OSError, LoaderError):
                    file.prefetch(copy.gaps())
                    _store(file, large.blob)
                    address.download()
                    copy.path.unlink()

        file = Ranges(large.remote, size, copy, check).file()
        self._stack.push(finish)
        return file

    def _downloaded(self, addresses: Sequence[Address]) -> list[File]:
        # One after another, on this thread: the client has its own parallelism, and stops only for Ctrl-C here.
        paths = [address.download() for address in addresses]
        if addresses and addresses[0] is self._first:
            self._first = self._first.pinned(paths[0])
        files = open_paths(paths, list(map(str, addresses)), self._stack)
        return [
            replace(file, discard=partial(self._damaged.add, path))
            for file, path in zip(files, paths, strict=True)
        ]

    def _remove_damaged(self) -> None:
        for path in self._damaged:
            with suppress(OSError):
                path.resolve().unlink()
                path.unlink()


def _store(file: File, blob: Path) -> None:
    """Put all of a file where the client finds it by its hash, which then links it into its snapshot."""
    draft, block = blob.with_name(f"{blob.name}.loader.incomplete"), memoryview(bytearray(BLOCK))
    blob.parent.mkdir(parents=True, exist_ok=True)
    with locked(blob.with_name(f"{blob.name}.loader.lock")):
        if blob.exists():
            return
        try:
            with draft.open("wb") as out:
                for start in range(0, file.size, BLOCK):
                    part = block[: file.size - start]
                    file.read_into(start, [part])
                    out.write(part)
            os.replace(draft, blob)
        finally:
            draft.unlink(missing_ok=True)
