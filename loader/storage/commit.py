"""Replace a folder's artifact or a single file so that a crash leaves the old one or the new one."""

import errno
import filecmp
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from loader.errors import StorageError, printable

_STAGING = ".loader-staging"
_JOURNAL = "journal"
_SYNC_SECONDS = 0.02
# How FUSE, SMB and FAT mounts say that they lack a call. Any other error is a failure of the disk.
_REFUSALS = {
    errno.EACCES,
    errno.EPERM,
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOTTY,
}


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other writers out. A lock on the folder itself leaves no file, and dies with its process."""
    with ExitStack() as stack:
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except (ImportError, OSError):
            # Windows and some network file systems cannot lock a folder.
            from filelock import FileLock

            key = xxhash.xxh3_128_hexdigest(os.fsencode(folder.resolve()))
            stack.enter_context(FileLock(Path(tempfile.gettempdir(), f"loader-{key}.lock")))
        yield


def _sync(descriptor: int) -> None:
    with suppress(ImportError), _if_supported():
        import fcntl

        # On macOS, fsync leaves the bytes in the drive's cache.
        if hasattr(fcntl, "F_FULLFSYNC"):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    with _if_supported():
        os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        with _if_supported():
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def _synced_file(path: Path, mode: str = "xb") -> Iterator[IO[bytes]]:
    """A file that is on disk when the block ends. The disk works while the block is still writing."""
    done = threading.Event()
    failures: list[OSError] = []

    def sync_early() -> None:
        try:
            with _if_supported():
                while not done.wait(_SYNC_SECONDS):
                    os.fsync(stream.fileno())
        except OSError as error:
            # The kernel reports a failed write once, so the final fsync would miss it.
            failures.append(error)

    with path.open(mode, buffering=1 << 18) as stream:
        thread = threading.Thread(target=sync_early, name="loader-sync")
        try:
            thread.start()
            yield stream
            stream.flush()
        finally:
            done.set()
            if thread.is_alive():
                thread.join()
        if failures:
            raise failures[0]
        _sync(stream.fileno())


def _put_in_place(staged: Path, path: Path, mode_of: Path) -> None:
    if mode_of.exists():
        with _if_supported():
            shutil.copymode(mode_of, staged)
    try:
        os.replace(staged, path)
    except PermissionError as error:
        # Windows refuses while a reader has the file, which does not matter if the bytes are the same.
        filecmp.clear_cache()
        if not (path.is_file() and filecmp.cmp(staged, path, shallow=False)):
            raise StorageError(
                f"Cannot replace {printable(path)}: it is write-protected, or it is open or mapped, which "
                "Windows does not allow. Close it and drop what was loaded from it with mmap=True, "
                "or write to another path."
            ) from error


def _make_folders(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        _sync_folder(path.parent)


@contextmanager
def replacing_file(path: Path, check: Callable[[], object]) -> Iterator[IO[bytes]]:
    """``check`` raises if what is at the path must not be replaced."""
    path = path.resolve()
    _make_folders(path.parent)
    staged = path.with_name(f"{_STAGING}-{xxhash.xxh3_64_hexdigest(os.fsencode(path.name))}")
    with _locked(path.parent):
        check()
        try:
            staged.unlink(missing_ok=True)
            with _synced_file(staged) as stream:
                yield stream
            _put_in_place(staged, path, mode_of=path)
            _sync_folder(path.parent)
        finally:
            staged.unlink(missing_ok=True)


class FolderWriter:
    """Stages files, to be renamed into place in the order in which they were added."""

    def __init__(self, staging: Path) -> None:
        self._staging = staging
        self.staged: list[tuple[Path, str]] = []

    def stream(self, name: str, write: Callable[[IO[bytes]], str | None]) -> None:
        path = self._staging / str(len(self.staged))
        with _synced_file(path) as stream:
            name = write(stream) or name
        self.staged.append((path, name))


@contextmanager
def replacing_folder(
    folder: Path, shards_in_use: Callable[[], Collection[str]], is_shard: Callable[[str], object]
) -> Iterator[FolderWriter]:
    """The rename of the last file added is the commit.

    Only shards that a journal names are ever deleted: the old artifact's and the new one's, noted before
    either can become a leftover. Whichever of them the committed artifact does not use are then cleared.
    The journal stays for the next save if one of them cannot be removed yet.
    """
    _make_folders(folder)
    staging = folder / _STAGING
    journal = staging / _JOURNAL

    def clear() -> None:
        noted = journal.read_text("latin-1").split() if journal.exists() else []
        leftovers = [folder / name for name in set(filter(is_shard, noted)).difference(shards_in_use())]
        for path in leftovers:
            # Windows refuses while a reader has the file open or mapped.
            with suppress(FileNotFoundError, PermissionError):
                path.unlink()
        if any(path.exists() for path in leftovers):
            for path in set(staging.iterdir()) - {journal}:
                path.unlink()
        else:
            shutil.rmtree(staging, ignore_errors=True)

    with _locked(folder):
        old = shards_in_use()
        clear()
        try:
            staging.mkdir(exist_ok=True)
            writer = FolderWriter(staging)
            yield writer
            *shards, last = writer.staged
            with _synced_file(journal, "ab") as notes:
                notes.write("\n".join(["", *old, *(name for _, name in shards)]).encode())
            for step in (shards, [last]):
                for path, name in step:
                    _put_in_place(path, folder / name, mode_of=folder / last[1])
                _sync_folder(folder)
        finally:
            clear()
