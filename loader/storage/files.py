"""Byte ranges that many threads can read at once."""

import io
import mmap
import os
import shutil
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from msgspec import Struct, field
from msgspec.structs import replace

from loader.errors import FormatError, NotFoundError, StorageError, printable

ZIP_MAGIC = b"PK\x03\x04"
ALIGNMENT = 64
"""That of torch's allocator, which mapped tensors should have too."""
STOP: ContextVar[threading.Event | None] = ContextVar("loader_stop", default=None)
"""Is set when what this thread reads is no longer wanted, so that it does not go on waiting for a server."""


class Replaced(NotFoundError):
    """The source has changed while it was being read, and the load can start over."""


@contextmanager
def os_errors(action: str, name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError | NotADirectoryError) else StorageError
        raise kind(f"Cannot {action} {printable(name)}: {error.strerror or error}.") from error


class File(Struct, frozen=True):
    """A file, or a part of one, which has the same ``opener``.

    ``native`` says that the stream has a descriptor with these very bytes. A remote file is best read by ``streams``
    threads at once. Whoever finds the bytes damaged calls ``discard``, which drops any cached copy.
    """

    name: str
    size: int
    opener: Callable[[], AbstractContextManager[Any]]
    native: bool
    start: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    streams: int = 0
    discard: Callable[[], None] = lambda: None

    def part(self, name: str, start: int, size: int) -> "File":
        if start < 0 or start + size > self.size:
            raise FormatError(f"{printable(name)} is cut short. Copy or download the file again.")
        return replace(self, name=name, start=self.start + start, size=size)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, one after another, from consecutive bytes."""
        position, pending = self.start + offset, [buffer for buffer in buffers if len(buffer)]
        with os_errors("read", self.name), self.opener() as stream:
            while pending:
                count = self._read_some(stream, position, pending)
                if not count:
                    raise FormatError(f"{printable(self.name)} is cut short. Copy or download it again.")
                position += count
                filled = 0
                while filled < len(pending) and count >= len(pending[filled]):
                    count -= len(pending[filled])
                    filled += 1
                del pending[:filled]
                if count:
                    pending[0] = pending[0][count:]

    def _read_some(self, stream: Any, position: int, buffers: list[memoryview]) -> int:
        if self.native and hasattr(os, "preadv"):
            return os.preadv(stream.fileno(), buffers, position)
        with self.lock:
            stream.seek(position)
            if hasattr(stream, "readinto"):
                return stream.readinto(buffers[0])
            data = stream.read(len(buffers[0]))
        buffers[0][: len(data)] = data
        return len(data)

    def read(self, offset: int, count: int) -> bytes:
        """Up to ``count`` bytes."""
        data = bytearray(max(min(count, self.size - offset), 0))
        self.read_into(offset, [memoryview(data)])
        return bytes(data)

    def prefetch(self, spans: Sequence[tuple[int, int]]) -> None:
        """Announce small reads between these offsets, so that a remote file can fetch them all at once."""

    @contextmanager
    def suspected(self) -> Iterator[None]:
        """Around code whose FormatError means that this file is damaged."""
        try:
            yield
        except FormatError:
            self.discard()
            raise

    def map_whole(self) -> memoryview:
        """All of the file that this is a part of, as pages that processes share until one writes to them."""
        with os_errors("map", self.name), self.opener() as stream:
            if os.name == "posix":
                return _map_private(stream.fileno())
            return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY))

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Cursor(self))


def _map_private(descriptor: int) -> memoryview:
    """Python's mmap keeps a descriptor open for as long as each mapping lives, and the system's does not."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    size, access = os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, ctypes.c_size_t(size), access, mmap.MAP_PRIVATE, descriptor, ctypes.c_long(0))
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_ubyte * size).from_address(address)
    unmap = weakref.finalize(pages, libc.munmap, ctypes.c_void_p(address), ctypes.c_size_t(size))
    # Other exit handlers, and threads that outlive them, may still use the weights.
    unmap.atexit = False
    return memoryview(pages).cast("B")


class _Cursor(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("the offset lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._file.size - self._position, 0)]
        self._file.read_into(self._position, [view])
        self._position += len(view)
        return len(view)


def open_path(path: Path, stack: ExitStack, name: str | None = None, hold: bool = True) -> File:
    """Without ``hold``, each read opens the path anew, which spares descriptors."""
    name = name or str(path)
    with os_errors("read", name):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(
                f"{printable(name)} is not a regular file. For a pipe, pass an open file object."
            )
        if not hold:
            return File(name, status.st_size, lambda: path.open("rb", buffering=0), native=True)
        stream = stack.enter_context(path.open("rb", buffering=0))
        return File(name, os.fstat(stream.fileno()).st_size, lambda: nullcontext(stream), native=True)


def open_stream(stream: Any, stack: ExitStack) -> File:
    """A caller's file object, from its position if a zip starts there, and otherwise from its start."""
    name = "the file object"
    with os_errors("read", name):
        if not (hasattr(stream, "seekable") and stream.seekable()):
            return Spool(stack).add(stream, name)
        start = stream.tell()
        if stream.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            start = 0
        stream.seek(0, os.SEEK_END)
        end = stream.tell()
    stack.callback(stream.seek, start)
    return File(name, end - start, lambda: nullcontext(stream), native=False, start=start)


class Spool:
    """One temporary file for copies of any number of streams, which spares descriptors."""

    def __init__(self, stack: ExitStack) -> None:
        self._copy = copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._whole = File("", 0, lambda: nullcontext(copy), native=True)

    def add(self, stream: IO[bytes], name: str) -> File:
        with self._whole.lock:
            end = self._copy.seek(0, os.SEEK_END)
            start = self._copy.seek(end + -end % ALIGNMENT)
            shutil.copyfileobj(stream, self._copy, 1 << 20)
            self._copy.flush()
            return replace(self._whole, name=name, start=start, size=self._copy.tell() - start)
