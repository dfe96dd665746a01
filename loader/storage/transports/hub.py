"""Ranges of a file on the Hub, through the session of its client, which knows the user's proxies and certificates."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from loader.errors import import_extra
from loader.format.limits import MIB
from loader.storage.faults import Status, timeout
from loader.storage.transports.answers import Body, http_facts, is_whole
from loader.storage.transports.generic import STREAMS, Transport
from loader.storage.waiting import Watch


class Hub(Transport):
    """The Hub limits the rate of requests, and its CDN does not. So a redirect is followed once for many ranges."""

    timed = tells_facts = True
    streams = STREAMS

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.path, self._headers = url, {**headers, "Accept-Encoding": "identity"}
        self._hub = import_extra("huggingface_hub", "hub")
        self._redirected: Any = None

    def _send(self, url: object, headers: Mapping[str, str], span: str) -> Any:
        session = self._hub.get_session()
        request = session.build_request("GET", url, headers=headers, timeout=timeout())
        request.headers["Range"] = span
        return session.send(request, stream=True, follow_redirects=True)

    def _request(self, span: str) -> Any:
        """Gives httpx's response."""
        # This has the token only if httpx has found the new place fit for it.
        if known := self._redirected:
            response = self._send(known.url, known.headers, span)
            if response.status_code not in (400, 401, 403, 404, 410):
                return response
            # The address has expired.
            response.close()
        response = self._send(self.path, self._headers, span)
        self._redirected = response.request if response.history and response.is_success else None
        return response

    @contextmanager
    def get(self, path: str, start: int, stop: int | None, watch: Watch) -> Iterator[Body]:
        span = f"bytes={start}-{'' if stop is None else stop - 1}"
        with closing(watch.call(lambda: self._request(span))) as response:
            status, headers = response.status_code, response.headers
            if not response.is_success:
                raise Status(status, response.reason_phrase, headers)
            whole = is_whole(status, headers, start)
            reader = _Reader(response.iter_bytes(), watch)
            yield Body(reader.fill, http_facts(status, headers, path), whole)


class _Reader:
    """Takes many chunks in each call that may block, since such a call costs a thread."""

    def __init__(self, chunks: Iterator[bytes], watch: Watch) -> None:
        self._chunks, self._watch = chunks, watch
        self._held: deque[memoryview] = deque()

    def _gather(self, count: int) -> list[memoryview]:
        # Asking for one chunk more than is needed finds the end of the answer, which frees the connection.
        taken, size = [], 0
        for chunk in self._chunks:
            self._watch.heard()
            taken.append(memoryview(chunk))
            size += len(chunk)
            if size > count:
                break
        return taken

    def fill(self, buffer: memoryview, step: int) -> Iterator[int]:
        """``filling`` would yield after each small chunk, and each yield is a write to the cache."""
        filled, held = 0, self._held
        while filled < len(buffer):
            if not held:
                held += self._watch.call(partial(self._gather, min(step, len(buffer) - filled, MIB)))
            if not held:
                return
            while held and filled < len(buffer):
                chunk = held.popleft()
                count = min(len(chunk), len(buffer) - filled)
                buffer[filled : filled + count] = chunk[:count]
                filled += count
                if count < len(chunk):
                    held.appendleft(chunk[count:])
            yield filled
