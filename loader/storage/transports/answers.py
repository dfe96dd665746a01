"""What a server answers, whichever client has asked."""

import re
import time
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct

from loader.storage.faults import http_date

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


def filling(read: Callable[[int], bytes | memoryview]) -> Fill:
    """``read`` gives at most so many further bytes, and none at the end."""

    def fill(buffer: memoryview, step: int) -> Iterator[int]:
        filled = 0
        while filled < len(buffer) and (chunk := read(min(step, len(buffer) - filled))):
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
            yield filled

    return fill


def http_facts(status: int, headers: Mapping[str, str], place: str) -> Facts:
    length = headers.get("Content-Length", "")
    size = int(length) if length.isdecimal() else None
    if given := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "")):
        size = None if given[3] == "*" else int(given[3])
    if headers.get("Content-Encoding") in ("gzip", "deflate", "br", "zstd"):
        size = None
    return Facts(
        size,
        place,
        headers.get("ETag", ""),
        http_date(headers.get("Last-Modified", "")),
        ranges=status == 206 or headers.get("Accept-Ranges") == "bytes",
        is_page="html" in headers.get("Content-Type", ""),
    )


def is_whole(status: int, headers: Mapping[str, str], start: int) -> bool:
    """Whether an HTTP answer has all of the file, and not the range from ``start``. Raises if it has neither."""
    given = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    if status == 206 and (not given or int(given[1]) != start):
        raise ValueError("the server answers with other bytes than those asked for")
    return status != 206
