"""Read pieces on several threads and check them on the way. No torch."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from queue import Empty, SimpleQueue

from msgspec import Struct

from loader.collector import running_gc
from loader.errors import FormatError, UsageError, printable
from loader.format import shards
from loader.format.shards import Check, Run
from loader.records import Piece
from loader.storage.files import STOP, File

Progress = bool | Callable[[int, int], object] | None
Tally = Callable[[int], None]

STEP = shards.BLOCK
"""The most bytes that one thread reads at a time."""
ALIGNMENT = 16
"""That of the widest dtype."""
_BUFFERS_PER_READ = 512


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@contextmanager
def tallying(progress: Progress, total: int, label: str) -> Iterator[Tally]:
    """Turn the ``progress=`` argument into a function that takes each further count of bytes."""
    if progress is True:
        from loader.terminal import progress_bar

        with progress_bar(label) as bar, tallying(bar, total, label) as tally:
            yield tally
        return
    if progress and not callable(progress):
        raise UsageError("progress= takes True, or a function of the bytes done and the bytes in all.")
    done = 0

    def add(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    yield add


class Segment(Struct, frozen=True):
    """A range of a piece's bytes, on its way to a storage."""

    storage: int
    piece: Piece
    start: int
    stop: int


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


_Job = list[tuple[int, Run]]


def _runs(piece: Piece, file: File) -> Iterable[Run]:
    """One CRC covers a whole member of a .pt2, which would leave a large remote one to a single connection."""
    if not (file.streams and piece.checksum.startswith(shards.CRC)):
        return shards.runs(piece)
    from loader.weights.crc import blocks

    return [block for run in shards.runs(piece) for block in blocks(run)]


def _jobs(pieces: Iterable[tuple[int, Piece]], files: Mapping[int, File]) -> list[_Job]:
    """Neighbours in a file share a job, and so one system call."""
    jobs: list[_Job] = []
    end, size = None, 0
    for storage, piece in sorted(pieces, key=lambda pair: (pair[1].shard, pair[1].start)):
        for run in _runs(piece, files[piece.shard]):
            length = aligned(run.stop - run.start)
            if (
                (piece.shard, piece.start + run.start) != end
                or size + length > STEP
                or len(jobs[-1]) == _BUFFERS_PER_READ
            ):
                jobs.append([])
                size = 0
            jobs[-1].append((storage, run))
            end, size = (piece.shard, piece.start + run.stop), size + length
    return jobs


def _perform(job: _Job, file: File, sink: Sink) -> Iterator[int]:
    """Yields the number of bytes after each read."""
    checks = [run.check() if hasattr(run, "check") else Check(run) for _, run in job]
    storage, first = job[0]
    if len(job) > 1:
        steps = [[Segment(storage, run.piece, run.start, run.stop) for storage, run in job]]
    else:
        starts = range(first.start, first.stop, STEP)
        steps = [[Segment(storage, first.piece, start, min(start + STEP, first.stop))] for start in starts]
    for segments in steps:
        buffers = sink.buffers(segments)
        file.read_into(first.piece.start + segments[0].start, buffers)
        for check, buffer in zip(checks, buffers, strict=True):
            check.update(buffer)
        sink.deliver()
        yield sum(map(len, buffers))
    for check, (_, run) in zip(checks, job, strict=True):
        if not check.passed():
            file.discard()
            raise FormatError(
                f"{printable(file.name)} is damaged: the tensor {run.piece.key!r} fails its checksum. "
                "Copy or download it again."
            )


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
    jobs = _jobs(pieces, files)
    total = sum(run.stop - run.start for job in jobs for _, run in job)
    pending = iter(jobs)
    events: SimpleQueue[int | BaseException | None] = SimpleQueue()
    stop = threading.Event()

    def work() -> None:
        try:
            with make_sink() as sink:
                for job in pending:
                    for count in _perform(job, files[job[0][1].piece.shard], sink):
                        if stop.is_set():
                            return
                        events.put(count)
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
