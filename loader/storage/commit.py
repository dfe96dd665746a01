"""Replace a folder's artifact or a single file so that a crash leaves the old one or the new one."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

_STAGING = ".loader-staging"
_JOURNAL = "journal"
_SYNC_SECONDS = 0.02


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


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _synced_file(path: Path) -> Iterator[IO[bytes]]:
    """A new file that is on disk when the block ends. The disk works while the block is still writing."""
    done = threading.Event()
    failures: list[OSError] = []

    def sync_early() -> None:
        try:
            while not done.wait(_SYNC_SECONDS):
                os.fsync(stream.fileno())
        except OSError as error:
            # The kernel reports a failed write once, so the final fsync would miss it.
            failures.append(error)

    with path.open("xb", buffering=1 << 18) as stream:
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
        os.fsync(stream.fileno())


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
            if path.exists():
                shutil.copymode(path, staged)
            os.replace(staged, path)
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
    """
    _make_folders(folder)
    staging = folder / _STAGING

    def clear() -> None:
        with suppress(FileNotFoundError):
            journal = (staging / _JOURNAL).read_text("latin-1").split()
            for name in set(filter(is_shard, journal)).difference(shards_in_use()):
                # Windows refuses while a reader has the file open.
                with suppress(FileNotFoundError, PermissionError):
                    (folder / name).unlink()
        shutil.rmtree(staging, ignore_errors=True)

    with _locked(folder):
        old = shards_in_use()
        clear()
        try:
            staging.mkdir()
            writer = FolderWriter(staging)
            yield writer
            *shards, last = writer.staged
            with _synced_file(staging / _JOURNAL) as journal:
                journal.write("\n".join([*old, *(name for _, name in shards)]).encode())
            for step in (shards, [last]):
                for path, name in step:
                    if (folder / last[1]).exists():
                        shutil.copymode(folder / last[1], path)
                    os.replace(path, folder / name)
                _sync_folder(folder)
        finally:
            clear()
