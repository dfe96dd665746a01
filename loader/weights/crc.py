"""Check a .pt2 member's CRC-32 from blocks that arrive in any order."""

import functools
import threading
import zlib

from loader.format import shards

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31


def _product(a: int, b: int) -> int:
    """Of two polynomials, modulo that of CRC-32. The highest bit is the constant term."""
    result = 0
    while a:
        if a & _ONE:
            result ^= b
        a = (a << 1) & 0xFFFFFFFF
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return result


@functools.lru_cache(4096)
def _shift(count: int) -> int:
    """The factor by which so many further bytes multiply a CRC."""
    if count < 2:
        return _ONE >> 8 * count
    half = _shift(count // 2)
    return _product(_product(half, half), _shift(count % 2))


class Joint:
    """The CRC of a whole member is the sum of those of its blocks, each shifted by the bytes after it."""

    def __init__(self, expected: str, size: int) -> None:
        self._expected, self._size, self._left, self._crc = expected, size, size, 0
        self._lock = threading.Lock()

    def add(self, start: int, data: memoryview) -> bool:
        """False if this was the last block, and the CRC is wrong."""
        share = _product(zlib.crc32(data), _shift(self._size - start - len(data)))
        with self._lock:
            self._crc ^= share
            self._left -= len(data)
            return bool(self._left) or self._expected == f"{shards.CRC}{self._crc}"
