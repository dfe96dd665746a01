"""Bring storages from files straight to their devices."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from loader.format.dtypes import ITEMSIZE, is_dense, nbytes, span
from loader.records import Piece, Storage
from loader.storage.files import File
from loader.weights import memory
from loader.weights.jobs import STEP, Progress, Segment, Sink, reading

_ALIGNMENT = 16
_STAGING_BYTES = STEP + 1024 * _ALIGNMENT


def _sole_piece(storage: Storage) -> Piece | None:
    """The piece that is the whole storage byte for byte, as most are."""
    if storage.pieces and len(storage.pieces) == 1:
        piece = storage.pieces[0]
        if piece.strides is None and not piece.offset and 0 < nbytes(piece) == storage.nbytes:
            return piece
    return None


def _is_filled(storage: Storage) -> bool:
    reach = 0
    for start, end in sorted(span(p) for p in storage.pieces or () if is_dense(p.sizes, p.strides)):
        reach = max(reach, end) if start <= reach else reach
    return reach == storage.nbytes


def allocate(storage: Storage, device: torch.device, arena: memory.Arena) -> torch.Tensor:
    """Memory for the storage. What no piece will fill is zero, so that nothing of the heap shows."""
    if (piece := _sole_piece(storage)) and device.type == "cpu":
        return arena.empty(piece.sizes, memory.dtype_of(piece.dtype))
    if device.type == "meta" or _is_filled(storage):
        return memory.empty((storage.nbytes,), torch.uint8, device)
    return memory.zero_bytes(storage.nbytes, device)


class _TensorSink(Sink):
    """Reads into CPU tensors directly. The rest passes through a staging buffer, pinned for CUDA.

    Each thread has its own buffer and streams, so one thread's copy overlaps the others' reads.
    """

    def __init__(
        self, bases: Mapping[int, torch.Tensor], mapped: Collection[int], ready: Mapping[torch.device, Any]
    ) -> None:
        self._bases, self._mapped, self._ready = bases, mapped, ready
        self._staging: torch.Tensor | None = None
        self._streams: dict[torch.device, Any] = {}
        self._copies: list[tuple[Segment, torch.Tensor]] = []

    def buffers(self, segments: list[Segment]) -> list[memoryview]:
        found, position = [], 0
        for segment in segments:
            base, piece = self._bases[segment.storage], segment.piece
            if piece.strides is None and base.is_cpu and segment.storage not in self._mapped:
                first = piece.offset * ITEMSIZE[piece.dtype]
                found.append(memory.buffer_of(base)[first + segment.start : first + segment.stop])
                continue
            if self._staging is None:
                self._staging = torch.empty(
                    _STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=bool(self._ready)
                )
            size = segment.stop - segment.start
            staged = self._staging[position : position + size]
            found.append(memory.buffer_of(staged))
            # A mapped storage is in place already, and is read only to be checked.
            if segment.storage not in self._mapped:
                self._copies.append((segment, staged))
            position += -(-size // _ALIGNMENT) * _ALIGNMENT
        return found

    def deliver(self) -> None:
        try:
            for segment, staged in self._copies:
                base = self._bases[segment.storage]
                target = memory.strided(base, segment.piece, memory.carrier(segment.piece.dtype))
                with self._stream(base.device):
                    for slab, source in memory.paired(target, segment.start, staged):
                        slab.copy_(source, non_blocking=base.is_cuda)
        finally:
            self._copies.clear()
            for stream in self._streams.values():
                stream.synchronize()

    @contextmanager
    def _stream(self, device: torch.device) -> Iterator[None]:
        if device not in self._ready:
            yield
            return
        # A new thread starts on device 0, where this process may have no business.
        with torch.cuda.device(device):
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
                self._streams[device].wait_event(self._ready[device])
            with torch.cuda.stream(self._streams[device]):
                yield


@contextmanager
def read_storages(
    storages: Sequence[Storage],
    devices: Mapping[int, torch.device],
    files: Mapping[int, File],
    mmap: bool,
    progress: Progress,
) -> Iterator[dict[int, torch.Tensor]]:
    """The storages named in ``devices``. They exist at once, and hold checked values when the block ends."""
    bases = _map(storages, devices, files) if mmap else {}
    mapped, arena = set(bases), memory.Arena()
    bases.update(
        {
            index: allocate(storages[index], device, arena)
            for index, device in devices.items()
            if index not in mapped
        }
    )
    pieces = [
        (i, piece)
        for i, device in devices.items()
        if device.type != "meta"
        for piece in storages[i].pieces or ()
    ]
    # The allocator may have handed out memory that work on the caller's stream is still using.
    ready = {
        d: torch.cuda.current_stream(d).record_event() for d in set(devices.values()) if d.type == "cuda"
    }
    with reading(pieces, files, lambda: _TensorSink(bases, mapped, ready), progress):
        yield bases


def _map(
    storages: Sequence[Storage], devices: Mapping[int, torch.device], files: Mapping[int, File]
) -> dict[int, torch.Tensor]:
    maps = {shard: file.map() for shard, file in files.items() if file.native and file.size}
    bases = {}
    for index, device in devices.items():
        piece = _sole_piece(storages[index])
        if piece and device.type == "cpu" and piece.shard in maps:
            # A storage may be viewed as any dtype, so it needs the alignment of the widest that fits it.
            aligned = (files[piece.shard].start + piece.start) % math.gcd(
                storages[index].nbytes, _ALIGNMENT
            ) == 0
            if aligned:
                data = maps[piece.shard][piece.start : piece.start + storages[index].nbytes]
                bases[index] = torch.frombuffer(data, dtype=torch.uint8)
    return bases
