"""Send one signed S3 request for many ranges.

To build, sign and parse a request takes the client longer than to receive its 4 MiB, and all of that happens on
one thread. A signature need not cover the Range header, so that is added afterwards, and the request stays good
for other ranges of the object.
"""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from loader.storage.faults import Status

# S3 takes a signature for 15 minutes, and clients renew their credentials 10 minutes before those run out.
_SECONDS = 60
# What a new signature, other credentials or another region may cure. The client knows how.
_FOR_THE_CLIENT = (301, 302, 307, 400, 401, 403)
_RECORDING: ContextVar["tuple[Signed, str | None] | None"] = ContextVar("loader_signed", default=None)


def _set_range(request: Any, span: str | None) -> None:
    request.headers.pop("Range", None)
    if span:
        request.headers["Range"] = span


class Signed:
    """The request that an aiobotocore client has sent for an object."""

    def __init__(self, client: Any) -> None:
        self._client, self._made = client, time.monotonic()
        self._request: Any = None
        client.meta.events.register("before-send.s3.GetObject", self._before_send, unique_id=__name__)

    @staticmethod
    def _before_send(request: Any, **_: object) -> None:
        """The client is shared with the rest of the process, whose requests stay as they are."""
        if recording := _RECORDING.get():
            signed, span = recording
            _set_range(request, span)
            signed._request = request

    @contextmanager
    def recording(self, span: str | None) -> Iterator[None]:
        """Around the client's call for the whole object, which then asks for this range."""
        token = _RECORDING.set((self, span))
        try:
            yield
        finally:
            _RECORDING.reset(token)

    def is_fresh(self) -> bool:
        return self._request is not None and time.monotonic() - self._made < _SECONDS

    async def send(self, span: str | None) -> Any:
        """Gives aiohttp's response, or None if the client must make the request itself."""
        request = copy.copy(self._request)
        request.headers = request.headers.copy()
        _set_range(request, span)
        response = (await self._client._endpoint.http_session.send(request)).raw
        if response.status < 300:
            return response
        response.close()
        if response.status in _FOR_THE_CLIENT:
            return None
        raise Status(response.status, response.reason, response.headers)
