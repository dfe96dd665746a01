"""Bring storages from files straight to their devices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from loader.format.dtypes import is_dense, nbytes, span
from loader.records import Piece, Storage
from loader.storage.files import File
from loader.terminal import Progress
from loader.weights import memory
from loader.weights.jobs import ALIGNMENT, Segment, reading
from loader.weights.sinks import TensorSink, copy_streams, place


class PopulatingSink(TensorSink):
    def buffers(self, segments: list[Segment]) -> list[memoryview]:
        for segment in segments:
            if segment.stop - segment.start >= memory.HUGE_PAGES_FROM and self._is_direct(segment):
                memory.populate(self._bases[segment.storage], place(segment))
        return super().buffers(segments)


def _sole_piece(storage: Storage) -> Piece | None:
    """The piece that is the whole storage byte for byte, as most are."""
    if storage.pieces and len(storage.pieces) == 1:
        piece = storage.pieces[0]
        if piece.strides is None and not piece.offset and 0 < nbytes(piece) == storage.nbytes:
            return piece
    return None


def is_filled(storage: Storage) -> bool:
    reach = 0
    for start, end in sorted(span(p) for p in storage.pieces or () if is_dense(p.sizes, p.strides)):
        reach = max(reach, end) if start <= reach else reach
    return reach == storage.nbytes


def allocate(storage: Storage, device: torch.device) -> torch.Tensor:
    """Memory for the storage. What no piece will fill is zero, so that nothing of the heap shows."""
    if device == memory.CPU and (piece := _sole_piece(storage)):
        return memory.empty(piece.sizes, memory.dtype_of(piece.dtype), device)
    if is_filled(storage):
        return memory.empty((storage.nbytes,), torch.uint8, device)
    return memory.zero_bytes(storage.nbytes, device)


@contextmanager
def read_storages(
    storages: Sequence[Storage],
    devices: Mapping[int, torch.device],
    files: Mapping[int, File],
    mmap: bool,
    progress: Progress,
) -> Iterator[dict[int, torch.Tensor]]:
    """The storages named in ``devices``. They exist at once, and hold checked values when the block ends."""
    bases = map_storages(storages, devices, files) if mmap else {}
    mapped = set(bases)
    bases.update(
        {index: allocate(storages[index], device) for index, device in devices.items() if index not in mapped}
    )
    memory.prefer_huge_pages(base for index, base in bases.items() if index not in mapped)
    pieces = [(index, piece) for index in devices for piece in storages[index].pieces or ()]
    with (
        copy_streams(devices.values()) as streams,
        reading(pieces, files, lambda: PopulatingSink(bases, mapped, streams), progress),
    ):
        yield bases


def map_storages(
    storages: Sequence[Storage], devices: Mapping[int, torch.device], files: Mapping[int, File]
) -> dict[int, torch.Tensor]:
    # A process may have only so many mappings, and a .pt2 has a member for each storage: map each file once.
    maps: dict[object, memoryview] = {}
    bases, taken = {}, set()
    for index, device in devices.items():
        piece, size = _sole_piece(storages[index]), storages[index].nbytes
        if not piece or device.type != "cpu" or not (file := files[piece.shard]).native:
            continue
        start = file.start + piece.start
        # A storage may be viewed as any dtype, so it needs the alignment of the widest that fits it.
        is_aligned = start % math.gcd(size, ALIGNMENT) == 0
        # Two storages with the same stored bytes must not see each other's changes.
        if is_aligned and (file.opener, start) not in taken:
            taken.add((file.opener, start))
            if file.opener not in maps:
                maps[file.opener] = file.map_whole()
            bases[index] = torch.frombuffer(maps[file.opener][start : start + size], dtype=torch.uint8)
    return bases
