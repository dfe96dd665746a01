"""The folder in which a machine keeps remote files, named by their content, up to a bound."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import xxhash
from msgspec import Struct

from loader.errors import UsageError
from loader.format.limits import parse_bytes
from loader.storage.copies import Copy, DiskCopy, locked
from loader.storage.files import os_errors

_DEFAULT_BOUND = "50GB"
_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}-(\d+)")
_HELD_COPIES = 50
_ADDRESS_BYTES = 1000


def digest(facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


class Wanted(Struct, frozen=True):
    key: str
    """A word, a hyphen, and 32 hexadecimal digits that stand for the content."""
    size: int
    address: str
    supersedes: bool = False
    """Its key is a version of the address, so that other versions are unlikely to be asked for again."""

    @property
    def name(self) -> str:
        return f"{self.key}-{self.size}"


class Entry(Struct, frozen=True):
    path: Path
    size: int
    used: float

    def address(self) -> str:
        """Where it first came from."""
        with self.path.open("rb") as stream:
            stream.seek(self.size)
            return stream.readline(_ADDRESS_BYTES).decode(errors="replace").strip()

    def stored(self) -> int:
        """How many of its bytes are here."""
        return DiskCopy(self.path, self.size, None, hold=False).stored


def _bound() -> int:
    text = os.environ.get("LOADER_CACHE_SIZE") or _DEFAULT_BOUND
    bound = parse_bytes(text)
    if bound is None:
        raise UsageError(
            f"LOADER_CACHE_SIZE is {text!r}. Set it to a size such as 20GB, or to 0 for no cache."
        )
    return bound


class Cache:
    """One load's use of the cache. A cache that cannot be used is done without."""

    def __init__(self) -> None:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = os.environ.get("LOADER_CACHE") or Path(base, "torch-export-loader")
        self.root, self.bound = Path(os.path.expanduser(folder)), _bound()
        self._files, self._claims = self.root / "files", self.root / "claims"
        self._in_use: set[str] = set()

    def entries(self) -> list[Entry]:
        """The least recently used comes first."""
        found = []
        for path in self._files.glob("*"):
            if match := _NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    found.append(Entry(path, int(match[1]), path.lstat().st_mtime))
        return sorted(found, key=lambda entry: entry.used)

    def find(self, kind: str, address: str) -> Wanted | None:
        """The latest file of this kind from the address."""
        for entry in reversed(self.entries()):
            with suppress(OSError):
                if _kind(entry.path.name) == kind and entry.address() == address:
                    return Wanted(entry.path.name.rpartition("-")[0], entry.size, address)
        return None

    def clear(self) -> None:
        for path in [*(entry.path for entry in self.entries()), *self._claims.glob("*-*-*.*")]:
            with os_errors("remove", path):
                path.unlink(missing_ok=True)

    def open(self, files: Sequence[Wanted], stack: ExitStack) -> list[Copy]:
        if not self.bound:
            return [Copy() for _ in files]
        self._in_use.update(file.name for file in files)
        with ExitStack() as locks:
            try:
                mode = self._prepare()
                locks.enter_context(locked(self.root / "lock", keep=True))
                self._drop_superseded([file for file in files if file.supersedes])
                self._admit(files, mode)
            except (OSError, NotImplementedError):
                pass
            return [self._open(file, stack) for file in files]

    def _prepare(self) -> int:
        """Make the folders, and return the mode of files: they are open to whoever may write to the cache."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        own = self.root.stat().st_mode
        mode = 0o700 | (0o070 if own & stat.S_IWGRP else 0) | (0o007 if own & stat.S_IWOTH else 0)
        for folder in (self._files, self._claims):
            with suppress(FileExistsError):
                folder.mkdir(mode=0o700)
                with suppress(OSError):
                    folder.chmod(mode | own & stat.S_ISGID)
        return mode & 0o666

    def _drop_superseded(self, files: Sequence[Wanted]) -> None:
        new = {(_kind(file.name), file.address) for file in files if not (self._files / file.name).exists()}
        if not new:
            return
        for entry in self.entries():
            with suppress(OSError):
                if entry.path.name not in self._in_use and (_kind(entry.path.name), entry.address()) in new:
                    _remove(entry.path)

    def _admit(self, files: Sequence[Wanted], mode: int) -> None:
        """Start the files that are new, in the room of those that were used least recently."""
        entries = self.entries()
        present = {entry.path.name for entry in entries}
        spare = [entry for entry in entries if entry.path.name not in self._in_use]
        total = sum(entry.size for entry in entries)
        needed = total - sum(entry.size for entry in spare)
        for file in files:
            path = self._files / file.name
            if file.name in present and not _is_usable(path, file.size) and _remove(path):
                present.remove(file.name)
                total, needed = total - file.size, needed - file.size
            is_new = file.name not in present and needed + file.size <= self.bound
            extra = file.size if is_new else 0
            while spare and total + extra > self.bound:
                oldest = spare.pop(0)
                total -= oldest.size if _remove(oldest.path) else 0
            if is_new and total + extra <= self.bound:
                with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
                    stream.seek(file.size)
                    stream.write(file.address.encode()[: _ADDRESS_BYTES - 1] + b"\n")
                with suppress(OSError):
                    path.chmod(mode)
                present.add(file.name)
                total, needed = total + extra, needed + extra

    def _open(self, file: Wanted, stack: ExitStack) -> Copy:
        path = self._files / file.name
        for claims in (self._claims, None):
            try:
                copy = DiskCopy(path, file.size, claims, hold=len(self._in_use) <= _HELD_COPIES)
            except OSError:
                continue
            if copy.is_damaged:
                copy.close()
                break
            stack.callback(_release, copy)
            with suppress(OSError):
                os.utime(path)
            return copy
        return Copy()


def _kind(name: str) -> str:
    return name.partition("-")[0]


def _is_usable(path: Path, size: int) -> bool:
    try:
        return path.lstat().st_size > size and not DiskCopy(path, size, None, hold=False).is_damaged
    except OSError:
        return False


def _release(copy: DiskCopy) -> None:
    copy.close()
    if copy.is_damaged or not copy.stored:
        _remove(copy.path)


def _remove(path: Path) -> bool:
    """Whether it is gone. It may be another user's, or open on Windows."""
    with suppress(OSError):
        path.unlink(missing_ok=True)
        return True
    return False
