"""Bring storages from files straight to their devices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from loader.format.dtypes import is_dense, nbytes, span
from loader.records import Piece, Storage
from loader.storage.files import File
from loader.weights import memory
from loader.weights.jobs import ALIGNMENT, Progress, reading
from loader.weights.sinks import TensorSink, copy_streams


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
    with (
        copy_streams(devices.values()) as streams,
        reading(pieces, files, lambda: TensorSink(bases, mapped, streams), progress),
    ):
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
                storages[index].nbytes, ALIGNMENT
            ) == 0
            if aligned:
                data = maps[piece.shard][piece.start : piece.start + storages[index].nbytes]
                bases[index] = torch.frombuffer(data, dtype=torch.uint8)
    return bases
