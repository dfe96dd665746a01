"""A remote file as a File: each read takes what is here already, and fetches the rest."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress

from loader.errors import FormatError, StorageError
from loader.format.limits import MIB
from loader.format.shards import BLOCK
from loader.storage.copies import Copy, DiskCopy, Span
from loader.storage.files import File, Replaced
from loader.storage.remote import Remote
from loader.storage.transports.answers import Body, Facts
from loader.storage.waiting import in_parallel, pause

# A load that is killed loses the unfinished slice of each request, so slices are a small share of the file.
_SLICES, _LEAST_SLICE = 512, 64 << 10


class Ranges:
    """The bytes of one version of a remote file."""

    def __init__(
        self,
        remote: Remote,
        size: int,
        copy: Copy,
        check: Callable[[Facts | None], None] = lambda _: None,
        memory: Copy | None = None,
    ) -> None:
        """``check`` sees what each answer says about the file, and raises if its bytes must not be used."""
        self.remote, self.size, self._check = remote, size, check
        self._copy, self.memory = copy, memory or Copy()
        self._writes = isinstance(copy, DiskCopy) and copy.writable
        self._slice = min(max(size // _SLICES, _LEAST_SLICE), BLOCK)
        self._taking_whole = threading.Lock()
        self.whole_reach = 0
        """How far answers with the whole file have come."""
        self.is_mapped = False
        self.tally: Callable[[int], None] = lambda _: None

    def file(self) -> "RemoteFile":
        copy = self._copy
        mappable = isinstance(copy, DiskCopy) and copy.can_map
        opener = copy.file.opener if isinstance(copy, DiskCopy) else nullcontext
        label, streams = self.remote.label, self.remote.streams
        return RemoteFile(
            label, self.size, opener, mappable, streams=streams, discard=self._spoil, ranges=self
        )

    def discard(self) -> None:
        self._copy.discard()

    def _spoil(self) -> None:
        self.discard()
        if isinstance(self._copy, DiskCopy) and self._copy.is_inherited and self._writes:
            # The fault may be that of an earlier download, so the server gets its chance.
            raise Replaced(f"The cached copy of {self.remote.label} was damaged, and is gone. Try again.")

    def read(self, start: int, buffer: memoryview, keep: bool = False) -> None:
        """With ``keep``, the bytes stay at hand even if there is no cache."""
        if len(buffer) > BLOCK:
            offsets = range(0, len(buffer), BLOCK)
            in_parallel(
                lambda at: self.read(start + at, buffer[at : at + BLOCK], keep), offsets, self.remote.streams
            )
            return
        gaps = [(start, start + len(buffer))]
        # A server without ranges answers the read of a file's start with all of it, which others then wait for.
        if start and not (gaps := self._fill(start, buffer, gaps)):
            return
        with self._copy.claim(start):
            while gaps := self._fill(start, buffer, gaps):
                first, last = gaps[0]
                reached = self._fetch(first, buffer[first - start : last - start], keep)
                gaps[:1] = [(reached, last)] if reached < last else []

    def _fill(self, start: int, buffer: memoryview, gaps: list[Span]) -> list[Span]:
        # What is mapped must be in the cache's file.
        for copy in [self._copy] if self.is_mapped else [self._copy, self.memory]:
            gaps = [gap for a, b in gaps for gap in copy.fill(a, buffer[a - start : b - start])]
        return gaps

    def _keep(self, start: int, data: memoryview, needed: bool) -> None:
        """A full disk ends the use of the cache, and not the load."""
        if self._writes:
            with suppress(OSError):
                self._copy.keep(start, data)
                return
            self._writes = False
        if self.is_mapped:
            raise StorageError(
                f"Cannot write {self.remote.label} to the cache, where it is mapped. "
                "Make room, set LOADER_CACHE to another folder, or load without mmap=True."
            )
        if needed:
            self.memory.keep(start, data)

    def _fetch(self, start: int, buffer: memoryview, keep: bool) -> int:
        """Returns the position up to which the buffer has been filled."""
        done = 0

        def take(body: Body) -> None:
            nonlocal done
            self._check(body.facts)
            if body.whole:
                self._take_whole(body, start, buffer)
                done = len(buffer)
                return
            # Without a cache, nothing is done with the bytes until all are here.
            for filled in body.fill(buffer, self._slice if self._writes else len(buffer)):
                while done < filled:
                    part = buffer[done : min(done + self._slice, filled)]
                    self._keep(start + done, part, keep)
                    done += len(part)
            if done < len(buffer):
                raise ConnectionError("the answer ends early")

        self.remote.get(start, start + len(buffer), take, lambda: (done, self.whole_reach))
        return start + done

    def _take_whole(self, body: Body, start: int, wanted: memoryview) -> None:
        """One thread keeps all of the file, and the others wait for it."""
        while not self._taking_whole.acquire(timeout=0.1):
            pause(0)
        try:
            if not self._fill(start, wanted, [(start, start + len(wanted))]):
                return
            position = 0
            for part in filter(len, body.parts(MIB)):
                end = position + len(part)
                if end > self.size:
                    raise wrong_size(self.remote.label, None, self.size)
                self._keep(position, part, needed=True)
                first, last = max(start, position), min(start + len(wanted), end)
                if first < last:
                    wanted[first - start : last - start] = part[first - position : last - position]
                self.tally(max(end - self.whole_reach, 0))
                position, self.whole_reach = end, max(end, self.whole_reach)
            if position < self.size:
                raise ConnectionError(f"the answer ends after {position:,} bytes of {self.size:,}")
        finally:
            self._taking_whole.release()


def wrong_size(label: str, found: int | None, expected: int) -> FormatError:
    if found is None:
        state = f"does not have the {expected:,} bytes that it should"
    else:
        state = (
            f"is {'cut short' if found < expected else 'too long'}: it has {found:,} bytes of {expected:,}"
        )
    return FormatError(f"{label} {state}. Upload it again.")


class RemoteFile(File, frozen=True, kw_only=True):
    ranges: Ranges

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        total = sum(map(len, buffers))
        if not total:
            return
        if self.start + offset + total > self.ranges.size:
            raise FormatError(f"{self.name} is cut short. Upload it again.")
        if len(buffers) == 1:
            self.ranges.read(self.start + offset, buffers[0])
            return
        joined = memoryview(bytearray(total))
        self.ranges.read(self.start + offset, joined)
        for buffer in buffers:
            buffer[:], joined = joined[: len(buffer)], joined[len(buffer) :]

    def prefetch(self, spans: Sequence[Span]) -> None:
        def fetch(span: Span) -> None:
            self.ranges.read(self.start + span[0], memoryview(bytearray(span[1] - span[0])), keep=True)

        inside = [(max(start, 0), min(stop, self.size)) for start, stop in spans]
        blocks = [(at, min(at + BLOCK, stop)) for start, stop in inside for at in range(start, stop, BLOCK)]
        in_parallel(fetch, blocks, self.streams)

    def map_whole(self) -> memoryview:
        """The pages get their bytes as they are read."""
        self.ranges.is_mapped = True
        return super().map_whole()
