"""Check a .pt2 member's CRC-32 from blocks that arrive in any order."""

import threading

from zlib_ng import zlib_ng

from loader.format import shards


class Joint:
    """The CRC of a whole member is the sum of those of its blocks, each shifted by the bytes after it."""

    def __init__(self, expected: str, size: int) -> None:
        self._expected, self._size, self._left, self._crc = expected, size, size, 0
        self._lock = threading.Lock()

    def add(self, start: int, data: memoryview) -> bool:
        """False if this was the last block, and the CRC is wrong."""
        share = zlib_ng.crc32_combine(zlib_ng.crc32(data), 0, self._size - start - len(data))
        with self._lock:
            self._crc ^= share
            self._left -= len(data)
            return bool(self._left) or self._expected == f"{shards.CRC}{self._crc}"
