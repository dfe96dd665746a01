"""Files behind fsspec URLs."""

import copy
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from threading import Event
from typing import Any
from urllib.parse import urlsplit

import xxhash

from loader.collector import running_gc
from loader.errors import LoaderError, NotFoundError, StorageError, import_extra, missing_extra, printable
from loader.storage.files import File, Spool, os_errors
from loader.terminal import progress_bar

PARTIAL = ".partial"
_TRANSFERS = 8
_COMPARED_BYTES = 8 << 20
# Parts of a query that differ at each redirect to one object. Any other part may choose the object.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|sig|se|st|ske|skt|jwt)=[^&]*",
    re.IGNORECASE,
)
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*")


def redact(text: object) -> str:
    """Remove credentials and query strings from the URLs in a text."""
    return printable(_SECRETS.sub("", str(text)))


@contextmanager
def network_errors(action: str, url: str) -> Iterator[None]:
    """Goes around each use of the network.

    Clients raise errors of many kinds, which quote whole URLs, so the cause is not chained.
    """
    try:
        with running_gc():
            yield
    except LoaderError:
        raise
    except Exception as error:
        # fsspec wraps any failure of an HTTP request in FileNotFoundError.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        status = getattr(cause, "status", None) or getattr(
            getattr(cause, "response", None), "status_code", None
        )
        start = f"Cannot {action} {redact(url)}"
        if status in (401, 403) or isinstance(cause, PermissionError):
            raise StorageError(
                f"{start}: access is denied ({status or 403}). Check your credentials."
            ) from None
        if status == 404 or (
            isinstance(error, FileNotFoundError) and not status and "Conn" not in type(cause).__name__
        ):
            raise NotFoundError(f"{start}: it was not found (404). Check the address.") from None
        detail = redact(f"{type(cause).__name__}: {cause}")[:500].rstrip(".")
        raise StorageError(
            f"{start}: {detail}. Check the connection and the address, and try again."
        ) from None


class Remote:
    """A URL, and the file system that serves it."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, show_progress: bool = False) -> None:
        self.url, self.label, self.show_progress = url, redact(url), show_progress
        self.http = url.lower().startswith(("http://", "https://"))
        self._response: dict[str, Any] = {}
        extra = "s3" if url.startswith(("s3://", "s3a://")) else "remote"
        fsspec = import_extra("fsspec", extra)
        # Another process may have saved since a listing was cached.
        settings = {"use_listings_cache": False, **(options or {})}
        with network_errors("open", url):
            try:
                self.fs, self._path = fsspec.core.url_to_fs(url, **settings)
            except ImportError as error:
                raise missing_extra(f"a package for {url.partition(':')[0]}:// ({error})", extra) from None

    @property
    def name(self) -> str:
        return (urlsplit(self._path).path if self.http else self._path).rstrip("/").rpartition("/")[2]

    def _join(self, name: str, sibling: bool = False) -> str:
        path, mark, query = self._path.partition("?") if self.http else (self._path, "", "")
        if name:
            path = f"{path.rpartition('/')[0] if sibling else path.rstrip('/')}/{name}"
        return path + mark + query

    def child(self, name: str, sibling: bool = False) -> "Remote":
        other = copy.copy(self)
        other._path = self._join(name, sibling)
        other.url = other._path if self.http else self.fs.unstrip_protocol(other._path)
        other.label = redact(other.url)
        return other

    def get(self, path: Path, callback: Any) -> None:
        async def note(response: Any) -> None:
            headers = {name: response.headers.get(name) for name in ("ETag", "Last-Modified")}
            self._response = {**headers, "url": str(response.url), "size": response.content_length}

        partial = path.with_name(path.name + PARTIAL)
        try:
            with network_errors("download", self.url):
                # aiohttp hands the response to a raise_for_status function; fsspec checks the status itself.
                extra = {"chunk_size": 1 << 20, "raise_for_status": note} if self.http else {}
                self.fs.get_file(self._path, str(partial), callback=callback, **extra)
                # Some file systems make a folder where they are asked for one.
                if not partial.is_file():
                    raise FileNotFoundError
            os.replace(partial, path)
        finally:
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)

    def fetch(self, stack: ExitStack) -> File:
        """A private copy with no name, so the system removes it once it is neither open nor mapped."""
        with os_errors("keep a temporary copy of", self.label), tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "download")
            download({path: self})
            with path.open("rb") as stream:
                return Spool(stack).add(stream, self.label)

    def open(self, stack: ExitStack) -> File:
        """The file where it is, for a few small reads."""
        size = self.size()
        if size is None:
            raise NotFoundError(f"{self.label} was not found.")
        with network_errors("read", self.url):
            stream = stack.enter_context(self.fs.open(self._path, "rb", block_size=1 << 16))
        return File(self.label, size, lambda: nullcontext(stream), native=False)

    def info(self) -> dict[str, Any]:
        with network_errors("read", self.url):
            return self.fs.info(self._path)

    def size(self) -> int | None:
        """The size of the file, or None if there is no such file."""
        try:
            info = self.info()
        except NotFoundError:
            return None
        return info["size"] if info["type"] == "file" else None

    def holds(self, path: Path) -> bool:
        """Whether the file is there, with the very bytes of a local one."""
        if self.size() != path.stat().st_size:
            return False
        with (
            network_errors("read", self.url),
            self.fs.open(self._path, "rb") as theirs,
            path.open("rb") as ours,
        ):
            while block := ours.read(_COMPARED_BYTES):
                if theirs.read(len(block)) != block:
                    return False
        return True

    def upload(self, path: Path) -> None:
        with network_errors("upload", self.url):
            with suppress(OSError):
                # Object stores have no folders, and making one there would create a bucket.
                if not getattr(self.fs, "async_impl", False):
                    self.fs.makedirs(self.fs._parent(self._path), exist_ok=True)
            self.fs.put_file(str(path), self._path)

    def remove(self) -> None:
        with suppress(NotFoundError), network_errors("remove", self.url):
            self.fs.rm_file(self._path)

    def version(self) -> str | None:
        """A name that changes whenever the file does, if the server offers one."""
        return self._version(self.info())

    def downloaded_version(self) -> str | None:
        """That of the last download. Only HTTP tells it with the bytes."""
        return self._version(self._response) if self.http else self.version()

    def _version(self, info: Mapping[str, Any]) -> str | None:
        if modified := info.get("Last-Modified"):
            # HTTP dates count seconds, so a file written just now could change again under the same one.
            if time.time() - parsedate_to_datetime(modified).timestamp() < 2:
                return None
        elif not (modified := info.get("ETag") or info.get("etag")):
            return None
        # Two files that an address redirects to in turn can have the same size, date and ETag.
        served_from = _SIGNATURE.sub("", info.get("url", ""))
        facts = self.url, served_from, modified, info.get("ETag"), info["size"]
        return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def in_parallel(work: Callable[[Any, Event], None], items: Sequence[Any]) -> None:
    stop = Event()
    with running_gc(), ThreadPoolExecutor(_TRANSFERS, "loader-transfer") as pool:
        try:
            for future in [pool.submit(work, item, stop) for item in items]:
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def download(files: Mapping[Path, Remote]) -> None:
    """In parallel. Each path appears only when it is whole."""
    from fsspec.callbacks import Callback

    callbacks: list[Any] = []

    def get(path: Path, stop: Event) -> None:
        def advance(*_: object, **__: object) -> None:
            if stop.is_set():
                raise InterruptedError
            if bar:
                bar(
                    sum(callback.value for callback in callbacks),
                    sum(callback.size or 0 for callback in callbacks),
                )

        callbacks.append(callback := Callback(hooks={"advance": advance}))
        files[path].get(path, callback)

    with (
        progress_bar("Downloading")
        if any(file.show_progress for file in files.values())
        else nullcontext() as bar
    ):
        in_parallel(get, list(files))
