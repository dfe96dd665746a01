"""Read pieces on several threads and check them on the way. No torch."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from msgspec import Struct

from loader.collector import running_gc
from loader.errors import FormatError, printable
from loader.format import shards
from loader.format.dtypes import nbytes
from loader.records import Piece
from loader.storage.files import STOP, File
from loader.terminal import Progress, tallying

if TYPE_CHECKING:
    from loader.weights.crc import Joint

STEP = shards.BLOCK
"""The most bytes that one thread reads at a time."""
ALIGNMENT = 16
"""That of the widest dtype."""
_BUFFERS_PER_READ = 512


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Segment(Struct, frozen=True, gc=False):
    """A block of a piece's bytes, on its way to a storage."""

    storage: int
    piece: Piece
    start: int
    stop: int
    joint: "Joint | None" = None
    """For a piece of several blocks that has only one CRC."""


class Sink:
    """Where one thread puts what it reads. This one discards it."""

    def __init__(self) -> None:
        self._scratch = memoryview(bytearray())

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def buffers(self, segments: list[Segment]) -> list[memoryview]:
        """Memory to read each segment into."""
        sizes = [segment.stop - segment.start for segment in segments]
        if len(self._scratch) < sum(sizes):
            self._scratch = memoryview(bytearray(sum(sizes)))
        found, position = [], 0
        for size in sizes:
            found.append(self._scratch[position : position + size])
            position += size
        return found

    def deliver(self) -> None:
        """Called when the buffers have been filled."""


_Job = list[Segment]


def _segments(storage: int, piece: Piece) -> list[Segment]:
    size, joint = nbytes(piece), None
    if size <= STEP:
        return [Segment(storage, piece, 0, size)] if size else []
    if piece.checksum.startswith(shards.CRC):
        from loader.weights.crc import Joint

        joint = Joint(piece.checksum, size)
    return [Segment(storage, piece, start, min(start + STEP, size), joint) for start in range(0, size, STEP)]


def _jobs(pieces: Iterable[tuple[int, Piece]]) -> list[_Job]:
    """Neighbours in a file share a job, and so one system call."""
    jobs: list[_Job] = []
    job: _Job = []
    shard, end, size = None, 0, 0
    for storage, piece in sorted(pieces, key=lambda pair: (pair[1].shard, pair[1].start)):
        for segment in _segments(storage, piece):
            length = aligned(segment.stop - segment.start)
            follows = piece.shard == shard and piece.start + segment.start == end
            if not follows or size + length > STEP or len(job) == _BUFFERS_PER_READ:
                job, size = [], 0
                jobs.append(job)
            job.append(segment)
            shard, end, size = piece.shard, piece.start + segment.stop, size + length
    return jobs


def _perform(job: _Job, file: File, sink: Sink) -> int:
    """Returns the number of bytes."""
    buffers = sink.buffers(job)
    file.read_into(job[0].piece.start + job[0].start, buffers)
    for segment, buffer in zip(job, buffers, strict=True):
        if segment.joint:
            is_intact = segment.joint.add(segment.start, buffer)
        else:
            is_intact = shards.is_intact(segment.piece.checksum, segment.start, buffer)
        if not is_intact:
            file.discard()
            raise FormatError(
                f"{printable(file.name)} is damaged: the tensor {segment.piece.key!r} fails its checksum. "
                "Copy or download it again."
            )
    sink.deliver()
    return _size(job)


def _size(job: _Job) -> int:
    return job[-1].piece.start + job[-1].stop - job[0].piece.start - job[0].start


def _thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores, 2), 16)


@contextmanager
def reading(
    pieces: Iterable[tuple[int, Piece]],
    files: Mapping[int, File],
    make_sink: Callable[[], Sink],
    progress: Progress,
) -> Iterator[None]:
    """Read while the block runs, and wait at its end. Progress is reported on the caller's thread."""
    jobs = _jobs(pieces)
    total = sum(map(_size, jobs))
    pending = iter(jobs)
    events: SimpleQueue[int | BaseException | None] = SimpleQueue()
    stop = threading.Event()

    def work() -> None:
        try:
            with make_sink() as sink:
                for job in pending:
                    if stop.is_set():
                        return
                    events.put(_perform(job, files[job[0].piece.shard], sink))
        except BaseException as error:
            events.put(error)
        finally:
            events.put(None)

    def work_until_stopped() -> None:
        STOP.set(stop)
        work()

    streams = max((file.streams for file in files.values()), default=0)
    count = min(max(streams, _thread_count()), len(jobs)) if streams or total > shards.BLOCK else 0
    threads = [threading.Thread(target=work_until_stopped, name="loader-read") for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        yield
        if not threads:
            work()
        with running_gc(), tallying(progress, total, "Reading") as tally:
            running = max(count, 1)
            while running:
                try:
                    # Windows delivers Ctrl-C only between waits.
                    event = events.get(timeout=0.2)
                except Empty:
                    continue
                if isinstance(event, BaseException):
                    raise event
                running -= event is None
                if event:
                    tally(event)
    finally:
        stop.set()
        for thread in threads:
            if thread.is_alive():
                thread.join()
