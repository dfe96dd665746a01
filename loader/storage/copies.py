"""The parts of a remote file that are here already: in memory, or in a file of the cache."""

import bisect
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import xxhash
from filelock import FileLock, Timeout
from msgspec.structs import replace

from loader.errors import LoaderError
from loader.storage.files import File
from loader.storage.waiting import pause

Span = tuple[int, int]
_PART = re.compile(rb"\n(\d{1,15}) (\d{1,15}) ([0-9a-f]{16});")
_DAMAGED = b"\ndamaged;"
_POLL_SECONDS = 0.02


class Copy:
    """This one is in memory, and serves one load."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._data: dict[Span, bytes] = {}
        self._lock = threading.RLock()

    def _note(self, span: Span) -> None:
        with self._lock:
            index = bisect.bisect(self._spans, span)
            if not index or self._spans[index - 1] != span:
                self._spans.insert(index, span)

    def _read(self, span: Span, start: int, buffer: memoryview) -> bool:
        buffer[:] = memoryview(self._data[span])[start - span[0] :][: len(buffer)]
        return True

    def fill(self, start: int, buffer: memoryview) -> list[Span]:
        """Put in what is here, and return the spans that are not."""
        position, stop = start, start + len(buffer)
        gaps: list[Span] = []
        while position < stop:
            with self._lock:
                index = bisect.bisect(self._spans, (position + 1,))
                span = self._spans[index - 1] if index else (0, 0)
                following = self._spans[index][0] if index < len(self._spans) else stop
            end = min(span[1] if span[1] > position else following, stop)
            if span[1] <= position:
                gaps.append((position, end))
            elif not self._read(span, position, buffer[position - start : end - start]):
                with self._lock, suppress(ValueError):
                    self._spans.remove(span)
                continue
            position = end
        return gaps

    def keep(self, start: int, data: memoryview) -> None:
        span = start, start + len(data)
        self._data[span] = bytes(data)
        self._note(span)

    def claim(self, start: int) -> AbstractContextManager[None]:
        """Keeps others from fetching the same bytes, and learns what they have fetched."""
        return nullcontext()

    def discard(self) -> None:
        pass


class DiskCopy(Copy):
    """A sparse file with the remote one's bytes in their places, which several processes fill together.

    After those come its address, and a line with a checksum for each part that has been written. So a part that
    a crash or the disk has spoilt is noticed and fetched again, also in a format without checksums of its own.
    """

    def __init__(self, path: Path, size: int, claims: Path | None, hold: bool) -> None:
        """It is read-only without a folder for ``claims``. Without ``hold``, each use opens the path anew."""
        super().__init__()
        self.path, self._claims = path, claims
        self._stack = ExitStack()
        self._held: dict[int, IO[bytes]] = {}
        self._sums: dict[Span, bytes] = {}
        self._checked: set[Span] = set()
        self._noted = size
        self.writable = claims is not None
        self._flags = os.O_RDWR if claims else os.O_RDONLY
        if hold:
            for flags in (self._flags, os.O_WRONLY | os.O_APPEND) if claims else (self._flags,):
                self._held[flags] = self._stack.enter_context(self._open(flags))
        self.file = File(str(path), size, lambda: self._open(self._flags), native=True)
        self.is_damaged = _DAMAGED in self._catch_up()
        self.can_map = hold and (self.writable or self.stored == size)
        self.is_inherited = bool(self._spans)

    def _open(self, flags: int) -> AbstractContextManager[IO[bytes]]:
        if flags in self._held:
            return nullcontext(self._held[flags])
        # Another user of a shared cache must not be able to lead a write elsewhere.
        extra = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
        mode = "ab" if flags & os.O_APPEND else "r+b" if flags & os.O_RDWR else "rb"
        return open(os.open(self.path, flags | extra), mode, buffering=0)

    def _catch_up(self) -> bytes:
        # Not under the file's lock, or each request would start only after the writes that are waiting for that.
        with self._lock, self.file.opener() as stream:
            size = os.fstat(stream.fileno()).st_size
            whole = replace(self.file, size=size, opener=lambda: nullcontext(stream))
            try:
                notes = whole.read(self._noted, size)
            except LoaderError as error:
                raise OSError(str(error)) from error
            self._noted += notes.rfind(b";") + 1
            for start, stop, checksum in _PART.findall(notes):
                if (span := (int(start), int(stop)))[0] < span[1] <= self.file.size:
                    self._sums[span] = checksum
                    self._note(span)
        return notes

    def gaps(self) -> list[Span]:
        found, reach = [], 0
        for start, stop in [*self._spans, (self.file.size, self.file.size)]:
            if start > reach:
                found.append((reach, start))
            reach = max(reach, stop)
        return found

    @property
    def stored(self) -> int:
        return self.file.size - sum(stop - start for start, stop in self.gaps())

    def _read(self, span: Span, start: int, buffer: memoryview) -> bool:
        try:
            if self._held and span in self._checked:
                self.file.read_into(start, [buffer])
                return True
            size = span[1] - span[0]
            part = buffer if len(buffer) == size else memoryview(bytearray(size))
            self.file.read_into(span[0], [part])
        except LoaderError:
            return False
        if xxhash.xxh3_64_hexdigest(part).encode() != self._sums[span]:
            return False
        if part is not buffer:
            buffer[:] = part[start - span[0] :][: len(buffer)]
            self._checked.add(span)
        return True

    def _append(self, line: bytes) -> None:
        with self._open(os.O_WRONLY | os.O_APPEND) as stream:
            stream.write(line)

    def keep(self, start: int, data: memoryview) -> None:
        span, checksum = (start, start + len(data)), xxhash.xxh3_64_hexdigest(data).encode()
        with self.file.lock, self.file.opener() as stream:
            stream.seek(start)
            while data:
                data = data[stream.write(data) :]
        self._append(b"\n%d %d %s;" % (*span, checksum))
        self._sums[span] = checksum
        self._note(span)

    @contextmanager
    def claim(self, start: int) -> Iterator[None]:
        with ExitStack() as stack:
            # A cache that cannot be locked costs a second download, and no more.
            with suppress(OSError, NotImplementedError):
                if self._claims:
                    stack.enter_context(locked(self._claims / f"{self.path.name}.{start}"))
            with suppress(OSError):
                self._catch_up()
            yield

    def discard(self) -> None:
        """Windows does not remove a file that is open or mapped, so a note tells later loads."""
        self.is_damaged = True
        with suppress(OSError):
            self._append(_DAMAGED)

    def close(self) -> None:
        self._stack.close()


@contextmanager
def locked(path: Path, keep: bool = False) -> Iterator[None]:
    """A lock that dies with its process. Whoever may write to its folder may take it."""
    lock = FileLock(path, mode=path.parent.stat().st_mode & 0o666)
    while True:
        try:
            lock.acquire(timeout=0)
            break
        except Timeout:
            pause(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
        if not keep:
            with suppress(OSError):
                path.unlink()
