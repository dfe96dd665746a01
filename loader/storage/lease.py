"""Let one writer at a time commit to a remote folder, by an object that is only ever created if it is absent."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from loader.errors import NotFoundError, StorageError
from loader.storage.faults import status_of
from loader.storage.remote import Remote
from loader.storage.transports.streaming import S3
from loader.storage.waiting import pause

NAME = ".loader-lock"
STALE_SECONDS = 30.0
"""A lease that has not been renewed for so long is that of a writer which has died."""
_POLL_SECONDS = 0.2
_CREATIONS = 50


def _read(lock: Remote) -> bytes | None:
    def read(fs: Any) -> bytes:
        fs.invalidate_cache()
        return fs.cat_file(lock.path)

    try:
        return lock.change("read", read)
    except NotFoundError:
        return None


def _write(lock: Remote, text: bytes, **condition: str) -> None:
    """Does nothing if the condition fails."""

    def write(fs: Any) -> None:
        try:
            fs.pipe_file(lock.path, text, **condition)
        except Exception as error:
            if status_of(error) == 501:
                # The store has no conditional writes.
                fs.pipe_file(lock.path, text)
            elif not isinstance(error, FileExistsError) and status_of(error) not in (409, 412):
                raise

    lock.change("upload", write)


def _replace(lock: Remote, old: bytes, new: bytes) -> None:
    with suppress(NotFoundError):
        etag = lock.stat().etag
        if _read(lock) == old:
            _write(lock, new, **({"IfMatch": etag} if isinstance(lock.server.transport, S3) else {}))


def _acquire(lock: Remote, token: bytes) -> None:
    seen, since, creations = None, time.monotonic(), 0
    # Reading it back also settles a write whose answer was lost.
    while not ((text := _read(lock)) or b"").startswith(token):
        if text is None:
            creations += 1
            if creations > _CREATIONS:
                raise StorageError(
                    f"Cannot save: {lock.label} does not appear when it is written. Try again."
                )
            _write(lock, token, mode="create")
        elif text != seen:
            seen, since = text, time.monotonic()
        elif time.monotonic() - since > STALE_SECONDS:
            _replace(lock, text, token)
        else:
            pause(_POLL_SECONDS)


@contextmanager
def leased(folder: Remote) -> Iterator[Callable[[], object]]:
    """Gives a function that raises if the lease has been lost, to call before each change."""
    lock, token, done = folder.child(NAME), uuid.uuid4().hex.encode(), threading.Event()

    def held() -> bytes:
        text = _read(lock) or b""
        if not text.startswith(token):
            raise StorageError(f"Another save took over {folder.label} while this one stalled. Save again.")
        return text

    def renew() -> None:
        while not done.wait(STALE_SECONDS / 6):
            with suppress(StorageError):
                _replace(lock, held(), token + uuid.uuid4().hex.encode())

    _acquire(lock, token)
    renewing = threading.Thread(target=renew, name="loader-lease", daemon=True)
    renewing.start()
    try:
        yield held
    finally:
        done.set()
        renewing.join()
        # A lease that cannot be removed runs out.
        with suppress(StorageError):
            held()
            lock.remove()
