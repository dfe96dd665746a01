"""Zip files whose stored members are read in place."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from loader.collector import running_gc
from loader.errors import FormatError, LoaderError, printable
from loader.format import limits
from loader.storage.files import ALIGNMENT, ZIP_MAGIC, File, Spool, os_errors

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STORED_HEADER = struct.Struct("<22xIHH")
_END = struct.Struct("<4s6xH10x")
_UTF8_FLAG = 0x800
_ZIP64_FIELD = 20
_EXTRA_FIELDS = 256  # more than a local header usually has


@contextmanager
def _damage(name: str, file: File) -> Iterator[None]:
    try:
        yield
    except LoaderError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        OSError,
        ValueError,
        RuntimeError,
        OverflowError,
    ) as error:
        file.discard()
        raise FormatError(
            f"{printable(name)} is damaged or cut short ({printable(error)[:200]}). Copy or download it again."
        ) from None


def _stored_name(info: zipfile.ZipInfo) -> bytes:
    return info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_FLAG else "cp437")


def _header_end(info: zipfile.ZipInfo) -> int:
    return info.header_offset + _LOCAL_HEADER.size + len(_stored_name(info))


class ZipReader:
    def __init__(self, file: File, stack: ExitStack) -> None:
        self.file, self._stack = file, stack
        self._spool: Spool | None = None
        with _damage(file.name, file):
            self._zip = stack.enter_context(zipfile.ZipFile(file.stream()))
        infos = self._zip.infolist()
        limits.check(len(infos), limits.ZIP_MEMBERS, "The number of members of the zip")
        # A zip that was cut short can end in the directory of a zip inside it.
        if min((info.header_offset for info in infos), default=0) != 0:
            raise FormatError(f"{printable(file.name)} is damaged or cut short. Copy or download it again.")
        # Members may overlap, which would let a small file be read many times over.
        if sum(info.compress_size for info in infos) > file.size:
            raise FormatError(
                f"{printable(file.name)} claims more bytes than it holds. Copy or download it again."
            )
        named = ((info.filename.replace("\\", "/").removeprefix("./"), info) for info in infos)
        self.members = {name: info for name, info in named if not name.startswith("__MACOSX/")}

    def info(self, member: str) -> zipfile.ZipInfo:
        info = self.members.get(member)
        if info is None:
            raise FormatError(
                f"{printable(self.file.name)} lacks {printable(member)}. Zip or copy the whole artifact again."
            )
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(
                f"{self._label(member)} is encrypted, or compressed in a rare way. Unzip it first."
            )
        return info

    def _label(self, member: str) -> str:
        return printable(f"{self.file.name}/{member}")

    def _open(self, member: str, declared: int) -> IO[bytes]:
        """The ratio limit applies to the bytes past ``declared``."""
        info = self.info(member)
        if info.file_size - declared > max(limits.INFLATED_BYTES, info.compress_size * limits.ZIP_RATIO):
            raise FormatError(
                f"{self._label(member)} inflates past the limit of {limits.ZIP_RATIO} times its size. "
                "If you trust the file, unzip it first."
            )
        self.file.prefetch([(info.header_offset, _header_end(info) + _EXTRA_FIELDS + info.compress_size)])
        return self._zip.open(info)

    def read(self, member: str, limit: int) -> bytes:
        size = self.info(member).file_size
        limits.check(size, limit, f"The size of {self._label(member)} in bytes")
        with _damage(self._label(member), self.file), self._open(member, 0) as stream:
            return stream.read(size + 1)

    def read_first_inside(self, member: str, limit: int) -> bytes:
        """The first member of a member that ZipWriter wrote, without unpacking the rest."""
        with _damage(self._label(member), self.file), self._zip.open(self.info(member)) as stream:
            size, name_length, extra_length = _STORED_HEADER.unpack(stream.read(_STORED_HEADER.size))
            stream.read(name_length + extra_length)
            return stream.read(min(size, limit))

    def open(self, member: str, declared: int | None = None) -> File:
        """A stored member's CRC is not checked here: its reader does that.

        Tensors compress without bound. So a member may inflate to the size that a manifest has ``declared``,
        and in a zip with no manifest to the size in the zip's directory.
        """
        info, label = self.info(member), self._label(member)
        declared = info.file_size if declared is None else declared
        with _damage(label, self.file):
            if info.compress_type != zipfile.ZIP_STORED:
                with running_gc(), self._open(member, declared) as stream, os_errors("unpack", label):
                    self._spool = self._spool or Spool(self._stack)
                    return self._spool.add(stream, label)
            start = self._data_offset(info)
        return self.file.part(label, start, info.file_size)

    def prefetch_headers(self, infos: Iterable[zipfile.ZipInfo]) -> None:
        if self.file.streams:
            self.file.prefetch([(info.header_offset, _header_end(info)) for info in infos])

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        name = _stored_name(info)
        header = self.file.read(info.header_offset, _LOCAL_HEADER.size + len(name))
        magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        if magic != ZIP_MAGIC or header[_LOCAL_HEADER.size :] != name:
            raise zipfile.BadZipFile("its directory and its members disagree")
        return info.header_offset + _LOCAL_HEADER.size + name_length + extra_length

    def check_directory(self) -> None:
        """For a zip with no manifest of its own, where a member that went missing would not be noticed."""
        infos = self._zip.infolist()
        with _damage(self.file.name, self.file):
            magic, count = _END.unpack(self.file.read(self.file.size - _END.size, _END.size))
            if magic == b"PK\x05\x06" and count not in (len(infos), 0xFFFF):
                raise zipfile.BadZipFile("its directory is incomplete")
            self.prefetch_headers(infos)
            for info in infos:
                self._data_offset(info)


class ZipWriter:
    """Writes an uncompressed zip that depends on nothing but its members. The stream must be seekable."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._zip = zipfile.ZipFile(stream, "w")

    def __enter__(self) -> "ZipWriter":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure is None:
            self._zip.close()
        else:
            # A directory would make the part that was written look like a whole zip.
            self._zip.fp = None

    def add(self, name: str, data: bytes) -> None:
        self._zip.writestr(_entry(name), data)

    def stream(self, name: str, write: Callable[[IO[bytes]], str | None]) -> None:
        """``write`` may return a final name of the same length, for a member named by its content."""
        entry = _entry(name)
        padding = -(self._stream.tell() + _LOCAL_HEADER.size + len(name) + 4 + _ZIP64_FIELD) % ALIGNMENT
        entry.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
        with self._zip.open(entry, "w", force_zip64=True) as member:
            entry.filename = write(member) or name


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.create_system, entry.external_attr = 3, 0o100644 << 16
    return entry
