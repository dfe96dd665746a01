"""Put the bytes that reader threads bring into tensors, on any device."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from loader.format.dtypes import ITEMSIZE
from loader.weights import memory
from loader.weights.jobs import STEP, Segment, Sink, aligned

Streams = Mapping[torch.device, torch.cuda.Stream]
# MPS, for one, lets only one thread at a time give it work.
_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def copy_streams(devices: Iterable[torch.device]) -> Iterator[Streams]:
    """A stream of our own on each GPU, so that a load does not hold up a model that is serving."""
    streams = {device: torch.cuda.Stream(device) for device in set(devices) if device.type == "cuda"}
    for device, stream in streams.items():
        # The allocator may have handed out memory that work on the caller's stream is still using.
        stream.wait_stream(torch.cuda.current_stream(device))
    try:
        yield streams
    finally:
        for stream in streams.values():
            stream.synchronize()


def place(segment: Segment) -> slice:
    """The bytes of its storage that a segment of a row-major piece fills."""
    first = segment.piece.offset * ITEMSIZE[segment.piece.dtype]
    return slice(first + segment.start, first + segment.stop)


class _Staging:
    """A buffer on the host, and for each GPU the event that says when its copies from there are done."""

    def __init__(self, streams: Streams) -> None:
        self.bytes = torch.empty(STEP, dtype=torch.uint8, device="cpu", pin_memory=bool(streams))
        self.buffer = memory.buffer_of(self.bytes)
        self.events = [(torch.cuda.Event(), stream) for stream in streams.values()]


class TensorSink(Sink):
    """Reads into CPU tensors directly. The rest passes through staging, which is pinned for CUDA."""

    def __init__(self, bases: Mapping[int, torch.Tensor], mapped: Collection[int], streams: Streams) -> None:
        self._bases, self._mapped, self._streams = bases, mapped, streams
        self._stack = ExitStack()
        self._ring: deque[_Staging] = deque()
        self._copies: list[tuple[Segment, torch.Tensor]] = []

    def __enter__(self) -> "TensorSink":
        self._stack.enter_context(memory.one_core())
        for device, stream in self._streams.items():
            # A new thread starts on device 0, where this process may have no business.
            self._stack.enter_context(torch.cuda.device(device))
            self._stack.enter_context(torch.cuda.stream(stream))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _next_staging(self) -> _Staging:
        """A GPU copies from one buffer while the thread reads into the other."""
        if len(self._ring) < (2 if self._streams else 1):
            self._ring.append(_Staging(self._streams))
        else:
            self._ring.rotate(-1)
        for event, _ in self._ring[-1].events:
            event.synchronize()
        return self._ring[-1]

    def _is_direct(self, segment: Segment) -> bool:
        """Whether the segment can be read into its place."""
        is_in_order = segment.piece.strides is None
        return is_in_order and self._bases[segment.storage].is_cpu and segment.storage not in self._mapped

    def buffers(self, segments: list[Segment]) -> list[memoryview]:
        found, staging, position = [], None, 0
        for segment in segments:
            if self._is_direct(segment):
                found.append(memory.buffer_of(self._bases[segment.storage])[place(segment)])
                continue
            staging, size = staging or self._next_staging(), segment.stop - segment.start
            found.append(staging.buffer[position : position + size])
            # A mapped storage is in place already, and is read only to be checked.
            if segment.storage not in self._mapped:
                self._copies.append((segment, staging.bytes[position : position + size]))
            position += aligned(size)
        return found

    def deliver(self) -> None:
        if not self._copies:
            return
        for segment, staged in self._copies:
            base = self._bases[segment.storage]
            with nullcontext() if base.is_cpu or base.is_cuda else _ONE_AT_A_TIME:
                self._copy(staged, base, segment)
        for event, stream in self._ring[-1].events:
            event.record(stream)
        self._copies.clear()

    def _copy(self, staged: torch.Tensor, base: torch.Tensor, segment: Segment) -> None:
        piece = segment.piece
        if piece.strides is None:
            memory.as_bytes(base)[place(segment)].copy_(staged, non_blocking=base.is_cuda)
            return
        target = memory.strided(base, piece, memory.carrier(piece.dtype))
        for slab, source in memory.paired(target, segment.start, staged):
            slab.copy_(source, non_blocking=base.is_cuda)
