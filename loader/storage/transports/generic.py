"""Requests through any fsspec file system."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from loader.errors import import_extra, missing_extra
from loader.storage.transports.answers import Body, Facts, filling
from loader.storage.waiting import Watch, pause

Options = Mapping[str, Any]
STREAMS = 32
"""Requests in flight. The thread of each may hold 8 MiB of pinned memory."""


def file_system(url: str, options: Options) -> tuple[Any, str]:
    extra = "s3" if url.startswith(("s3://", "s3a://")) else "remote"
    fsspec = import_extra("fsspec", extra)
    try:
        return fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        raise missing_extra(f"a package for {url.partition(':')[0]}:// ({error})", extra) from None


class Transport:
    """Any file system, through the methods that all of them have."""

    timed = False
    """Whether bytes can be seen to arrive. Otherwise the client's own timeouts apply."""
    tells_facts = False
    """Whether an answer says which version it is from."""

    def __init__(self, url: str, options: Options) -> None:
        self.fs, self.path = file_system(url, options)
        self.streams = STREAMS if self.fs.async_impl else 1
        self._turns = threading.Semaphore(self.streams)

    def url_of(self, path: str) -> str:
        return self.fs.unstrip_protocol(path)

    def close(self) -> None:
        pass

    def upload_options(self, size: int, streams: int) -> Options:
        return {}

    def make_folder(self, fs: Any, folder: str) -> None:
        """Object stores have none, and making one there would create a bucket."""
        if not fs.async_impl:
            with suppress(OSError):
                fs.makedirs(folder, exist_ok=True)

    @contextmanager
    def client(self, watch: Watch) -> Iterator[Any]:
        """A file system that this thread may use."""
        while not self._turns.acquire(timeout=0.1):
            pause(0)
        try:
            with self._lend(watch) as fs:
                yield fs
        finally:
            self._turns.release()

    @contextmanager
    def _lend(self, watch: Watch) -> Iterator[Any]:
        yield self.fs

    def stat(self, path: str, watch: Watch) -> Facts:
        with self.client(watch) as fs:
            # Another process may have saved since a listing was cached.
            fs.invalidate_cache()
            info = watch.call(lambda: fs.info(path))
        if info["type"] == "directory":
            raise FileNotFoundError(path)
        etag = info.get("ETag") or info.get("etag") or ""
        date = info.get("mtime")
        modified = date.timestamp() if hasattr(date, "timestamp") else date
        return Facts(
            info["size"], self.url_of(path), str(etag), modified if type(modified) is float else None
        )

    @contextmanager
    def get(self, path: str, start: int, stop: int | None, watch: Watch) -> Iterator[Body]:
        with self.client(watch) as fs:
            data = memoryview(watch.call(lambda: fs.cat_file(path, start=start, end=stop)))

        def read(count: int) -> memoryview:
            nonlocal data
            head, data = data[:count], data[count:]
            return head

        yield Body(filling(read))
