"""HTTP and S3, asked through their file system's own client.

Unlike the file system, that tells the version along with the bytes, and hands them over as they arrive.
"""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies

from loader.collector import paused_gc
from loader.errors import import_extra
from loader.format.limits import MIB
from loader.storage.faults import Status, status_of
from loader.storage.transports.answers import Body, Facts, filling, http_facts, is_whole
from loader.storage.transports.generic import STREAMS, Options, Transport
from loader.storage.transports.signed import Signed
from loader.storage.waiting import Watch

_CHUNK_BYTES = 256 << 10
"""The most that asyncio takes from a socket at once."""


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

    def _run[T](self, step: Coroutine[Any, Any, T], watch: Watch) -> T:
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
                yield Body(filling(lambda _: b""), Facts(None if start else 0, path))
                return
            whole = is_whole(response.status, response.headers, start)
            reader = _Reader(response.content, self.fs.loop, watch)
            stack.callback(reader.let_go)
            yield Body(reader.fill, self._facts(path, response), whole)

    def _facts(self, path: str, response: Any) -> Facts:
        return http_facts(response.status, response.headers, str(response.url))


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
