"""Single requests through an fsspec file system, which is what gives ``storage_options`` their meaning.

HTTP and S3 are asked through their file system's own client, which tells the version along with the bytes
and hands them over as they arrive.
"""

import asyncio
import ftplib
import math
import re
import threading
import time
from calendar import timegm
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit
from urllib.request import getproxies

from msgspec import Struct

from loader.collector import paused_gc
from loader.errors import import_extra, missing_extra
from loader.format.limits import MIB
from loader.storage.faults import Status, http_date, status_of
from loader.storage.signed import Signed
from loader.storage.waiting import Watch, pause

T = TypeVar("T")
Options = Mapping[str, Any]
STREAMS = 32
"""Requests in flight. The thread of each may hold 8 MiB of pinned memory."""
_SFTP_BYTES = 256 << 10
_CHUNK_BYTES = 256 << 10
"""The most that asyncio takes from a socket at once."""
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_DIGEST = re.compile(r'"?[0-9a-f]{32,}(-\d+)?"?', re.IGNORECASE)
# Parts of a query that differ between two addresses of one object. Any other part may choose the object.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-(amz|goog|oss)-[\w-]+|signature|expires|policy|key-pair-id|(aws|google)access(key)?id"
    r"|sig|se|st|ske|skt|jwt)=[^&]*|(?<=://)[^/]*@",
    re.IGNORECASE,
)


class Facts(Struct, frozen=True):
    """What a server says about a file."""

    size: int | None
    place: str
    etag: str = ""
    modified: float | None = None
    ranges: bool = True
    is_page: bool = False

    @property
    def stamp(self) -> str | None:
        """Differs between versions of the file."""
        if _DIGEST.fullmatch(self.etag):
            return f"{self.etag} {self.size}"
        if not self.etag and self.modified is None:
            return None
        # Two files that an address redirects to in turn can have the same size, date and ETag.
        return f"{_SIGNATURE.sub('', self.place)} {self.etag} {self.modified} {self.size}"

    @property
    def is_settled(self) -> bool:
        """Dates, and ETags made of them, count seconds: a file of just now may change under the same stamp."""
        if self.modified is None or _DIGEST.fullmatch(self.etag):
            return bool(self.etag)
        return time.time() - self.modified >= 2


Fill = Callable[[memoryview, int], Iterator[int]]


class Body(Struct, frozen=True):
    """The answer to a request for a range."""

    fill: Fill
    """Puts the next bytes into a buffer, until that is full or the answer ends.

    It yields how many the buffer holds, after about so many further ones, and also before it fails.
    """
    facts: Facts | None = None
    whole: bool = False
    """The server has ignored the range, and sends all of the file."""

    def parts(self, size: int) -> Iterator[memoryview]:
        """All further bytes. Each part is valid until the next."""
        scratch, filled = memoryview(bytearray(size)), size
        while filled == size:
            filled = 0
            for reached in self.fill(scratch, size):
                yield scratch[filled:reached]
                filled = reached


def _filling(read: Callable[[int], bytes | memoryview]) -> Fill:
    """``read`` gives at most so many further bytes, and none at the end."""

    def fill(buffer: memoryview, step: int) -> Iterator[int]:
        filled = 0
        while filled < len(buffer) and (chunk := read(min(step, len(buffer) - filled))):
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
            yield filled

    return fill


def _file_system(url: str, options: Options) -> tuple[Any, str]:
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
        self.fs, self.path = _file_system(url, options)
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

        yield Body(_filling(read))


class _Sessions(Transport):
    """A protocol whose connection serves one request at a time, so that each thread needs its own."""

    timed = True

    def __init__(self, url: str, options: Options) -> None:
        parts = urlsplit(url)
        self._connect = lambda: _file_system(url, {**options, "skip_instance_cache": True})[0]
        self._origin = f"{parts.scheme}://{parts.netloc}"
        self.path = import_extra("fsspec.utils", "remote").infer_storage_options(url)["path"]
        self.streams = 4
        self._turns = threading.Semaphore(self.streams)
        self._idle: list[Any] = []

    def url_of(self, path: str) -> str:
        return self._origin + path

    def _hang_up(self, fs: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        while self._idle:
            self._hang_up(self._idle.pop())

    @contextmanager
    def _lend(self, watch: Watch) -> Iterator[Any]:
        try:
            fs = self._idle.pop()
        except IndexError:
            fs = watch.call(self._connect)
        try:
            yield fs
        except BaseException:
            # Closing may wait for a thread that is still reading.
            threading.Thread(target=self._hang_up, args=(fs,), daemon=True).start()
            raise
        self._idle.append(fs)


class _Ftp(_Sessions):
    def _hang_up(self, fs: Any) -> None:
        fs.ftp.close()

    def make_folder(self, fs: Any, folder: str) -> None:
        for path in reversed([PurePosixPath(folder), *PurePosixPath(folder).parents]):
            with suppress(ftplib.error_perm):
                fs.ftp.mkd(str(path))

    def stat(self, path: str, watch: Watch) -> Facts:
        """fsspec lists the folder instead, which a server may not allow."""

        def ask(ftp: ftplib.FTP) -> Facts:
            ftp.voidcmd("TYPE I")
            size, modified = ftp.size(path), None
            with suppress(ftplib.error_perm, ValueError):
                modified = float(timegm(time.strptime(ftp.voidcmd(f"MDTM {path}")[4:18], "%Y%m%d%H%M%S")))
            return Facts(size, self.url_of(path), modified=modified)

        with self.client(watch) as fs:
            return watch.call(lambda: ask(fs.ftp))

    @contextmanager
    def get(self, path: str, start: int, stop: int | None, watch: Watch) -> Iterator[Body]:
        with self.client(watch) as fs:
            watch.call(lambda: fs.ftp.voidcmd("TYPE I"))
            with closing(watch.call(lambda: fs.ftp.transfercmd(f"RETR {path}", start or None))) as data:
                yield Body(_filling(lambda count: watch.call(lambda: data.recv(count))))
            # The server reports a transfer that was not read to the end of the file as aborted.
            with suppress(ftplib.error_temp):
                watch.call(fs.ftp.voidresp)


class _Sftp(_Sessions):
    def _hang_up(self, fs: Any) -> None:
        fs.client.close()

    @contextmanager
    def get(self, path: str, start: int, stop: int | None, watch: Watch) -> Iterator[Body]:
        def read(count: int) -> bytes:
            nonlocal start
            # Unlike read, readv does not wait for each packet before it asks for the next.
            span = start, min(count, _SFTP_BYTES, (stop or math.inf) - start)
            data = watch.call(lambda: b"".join(file.readv([span])))
            start += len(data)
            return data

        with self.client(watch) as fs:
            file = watch.call(lambda: fs.open(path, "rb"))
            yield Body(_filling(read))
            watch.call(file.close)


class _Reader:
    """Reads aiohttp's stream for another thread.

    The event loop copies each chunk into the caller's buffer as it arrives. So the chunk is still in the processor's
    cache, its memory serves the next one, and the caller is woken once for many.
    """

    def __init__(self, content: Any, loop: asyncio.AbstractEventLoop, watch: Watch) -> None:
        self._content, self._loop, self._watch = content, loop, watch
        self._surplus = memoryview(b"")
        self._lock, self._news = threading.Lock(), threading.Event()
        self._buffer: memoryview | None = None
        self._filled = 0

    def let_go(self) -> None:
        """The buffer is not written to after this, and may be freed."""
        with self._lock:
            self._buffer = None

    def _put(self, chunk: bytes | memoryview) -> bool:
        """Whether there is room for more."""
        with self._lock:
            if self._buffer is None:
                return False
            data, room = memoryview(chunk), self._buffer[self._filled :]
            count = min(len(data), len(room))
            room[:count], self._surplus = data[:count], memoryview(bytes(data[count:]))
            self._filled += count
            return count < len(room)

    async def _pump(self, step: int) -> None:
        content, told = self._content, 0
        has_room = self._put(self._surplus)
        try:
            while has_room and not content.at_eof():
                if self._filled - told >= step:
                    told = self._filled
                    self._news.set()
                has_room = self._put((await content.readchunk())[0])
                self._watch.heard()
        except Exception:
            # Once it has failed, the stream refuses to give up even the bytes that it holds.
            content.set_exception(None)
            self._put(content.read_nowait())
            raise

    def fill(self, buffer: memoryview, step: int) -> Iterator[int]:
        self._buffer, self._filled = buffer, 0
        pump = asyncio.run_coroutine_threadsafe(self._pump(step), self._loop)
        pump.add_done_callback(lambda _: self._news.set())
        try:
            while not pump.done():
                self._watch.until(self._news.wait)
                self._news.clear()
                yield self._filled
            pump.result()
        except Exception:
            self.let_go()
            yield self._filled
            raise
        finally:
            pump.cancel()
        yield self._filled


class _Streaming(Transport):
    """A client on aiohttp, which runs on fsspec's event loop."""

    timed = tells_facts = True

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        # Each round of the loop allocates a chunk for each connection. glibc would return that memory to the system
        # after every round and fault it in again, until it has seen a block of their joint size freed.
        bytes(STREAMS * _CHUNK_BYTES)

    def _run(self, step: Coroutine[Any, Any, T], watch: Watch) -> T:
        return watch.result(asyncio.run_coroutine_threadsafe(step, self.fs.loop))

    async def _request(self, method: str, path: str, span: str | None) -> Any:
        """Gives aiohttp's response."""
        raise NotImplementedError

    @contextmanager
    def _response(self, method: str, path: str, span: str | None, watch: Watch) -> Iterator[Any]:
        response = self._run(self._request(method, path, span), watch)
        try:
            yield response
        finally:
            # A connection whose answer was read to its end is back in the pool already.
            self.fs.loop.call_soon_threadsafe(response.close)

    def stat(self, path: str, watch: Watch) -> Facts:
        try:
            with self._response("HEAD", path, None, watch) as response:
                return self._facts(path, response)
        except Exception as error:
            # A signed address is good for one method, and some servers lack HEAD.
            if status_of(error) not in (400, 401, 403, 404, 405, 501):
                raise
        with self.get(path, 0, 1, watch) as body:
            assert body.facts
            return body.facts

    @contextmanager
    def get(self, path: str, start: int, stop: int | None, watch: Watch) -> Iterator[Body]:
        with ExitStack() as stack:
            try:
                span = None if stop is None else f"bytes={start}-{stop - 1}"
                response = stack.enter_context(self._response("GET", path, span, watch))
            except Exception as error:
                if status_of(error) != 416:
                    raise
                # The file ends before the range begins.
                response = None
            if response is None:
                yield Body(_filling(lambda _: b""), Facts(None if start else 0, path))
                return
            whole = response.status != 206
            given = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if not whole and (not given or int(given[1]) != start):
                raise ValueError("the server answers with other bytes than those asked for")
            reader = _Reader(response.content, self.fs.loop, watch)
            stack.callback(reader.let_go)
            yield Body(reader.fill, self._facts(path, response), whole)

    def _facts(self, path: str, response: Any) -> Facts:
        headers, size = response.headers, response.content_length
        if given := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "")):
            size = None if given[3] == "*" else int(given[3])
        if headers.get("Content-Encoding") in ("gzip", "deflate", "br", "zstd"):
            size = None
        return Facts(
            size,
            str(response.url),
            headers.get("ETag", ""),
            http_date(headers.get("Last-Modified", "")),
            ranges=response.status == 206 or headers.get("Accept-Ranges") == "bytes",
            is_page="html" in headers.get("Content-Type", ""),
        )


class Http(_Streaming):
    def __init__(self, url: str, options: Options) -> None:
        aiohttp = import_extra("aiohttp", "remote")
        session = {
            "timeout": aiohttp.ClientTimeout(total=None),
            "requote_redirect_url": False,
            # It costs a thread's work for each request, so it is on only where there is a proxy.
            "trust_env": bool(getproxies()),
            "read_bufsize": _CHUNK_BYTES,
            **(options.get("client_kwargs") or {}),
        }
        scheme, _, rest = url.partition(":")
        super().__init__(f"{scheme.lower()}:{rest}", {**options, "client_kwargs": session})
        self.path = url.partition("#")[0]

    def url_of(self, path: str) -> str:
        return path

    async def _request(self, method: str, path: str, span: str | None) -> Any:
        from yarl import URL

        # A signature covers the very characters, so only those that no URL may hold are escaped.
        parts, escape = urlsplit(path), partial(quote, safe="%/:?@!$&'()*+,;=[]|")
        origin = URL(f"{parts.scheme}://{parts.netloc}")
        target = escape(parts.path or "/") + (f"?{escape(parts.query)}" if parts.query else "")
        url = URL(str(origin).rstrip("/") + target, encoded=True)
        headers = {"Accept-Encoding": "identity", **(self.fs.kwargs.get("headers") or {})}
        if span:
            headers["Range"] = span
        session = await self.fs.set_session()
        options = {"allow_redirects": True, **self.fs.kwargs, "headers": headers, "raise_for_status": False}
        response = await session.request(method, url, **options)
        if response.status >= 300:
            response.close()
            raise Status(response.status, response.reason, response.headers)
        return response


class S3(_Streaming):
    def __init__(self, url: str, options: Options, writing: bool) -> None:
        config: dict[str, object] = {"max_pool_connections": 2 * STREAMS}
        # Reads are retried here, from the byte that they reached. Only the client can retry an upload's part.
        if not writing:
            config |= {"retries": {"total_max_attempts": 1}, "read_timeout": None}
        super().__init__(url, {**options, "config_kwargs": config | (options.get("config_kwargs") or {})})
        if not writing:
            self.fs.retries = 1
        self._signed: dict[str, Signed] = {}

    def upload_options(self, size: int, streams: int) -> Options:
        """An object may have 10,000 parts."""
        return {"chunksize": max(8 * MIB, size // 9_000), "max_concurrency": streams}

    def _arguments(self, path: str) -> dict[str, str]:
        bucket, key, version = self.fs.split_path(path)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {}), **self.fs.req_kw}

    def stat(self, path: str, watch: Watch) -> Facts:
        arguments = self._arguments(path)
        if not arguments["Key"]:
            raise FileNotFoundError(path)
        head = self._run(self.fs._call_s3("head_object", self.fs.kwargs, **arguments), watch)
        return Facts(head["ContentLength"], path, head.get("ETag", ""))

    def _facts(self, path: str, response: Any) -> Facts:
        facts = super()._facts(path, response)
        return Facts(facts.size, path, facts.etag)

    async def _request(self, method: str, path: str, span: str | None) -> Any:
        signed = self._signed.get(path)
        if signed and signed.is_fresh() and (response := await signed.send(span)):
            return response
        arguments = self._arguments(path)
        if not self._signed:
            # Making a client decodes the description of all of S3.
            with paused_gc():
                await self.fs.set_session()
        signed = Signed(await self.fs.get_s3(arguments["Bucket"]))
        with signed.recording(span):
            answer = await self.fs._call_s3("get_object", self.fs.kwargs, **arguments)
        self._signed[path] = signed
        # Older releases of aiobotocore give a proxy of the response, and newer ones a wrapper.
        return getattr(answer["Body"], "raw_stream", answer["Body"])


def connect(url: str, options: Options, writing: bool) -> Transport:
    scheme = url.partition("://")[0].lower()
    if scheme in ("s3", "s3a"):
        return S3(url, options, writing)
    kinds = {"http": Http, "https": Http, "ftp": _Ftp, "sftp": _Sftp, "ssh": _Sftp}
    return kinds.get(scheme, Transport)(url, options)
