"""Give the writer a piece's bytes a block at a time, from a file or from a tensor on any device."""

from collections.abc import Callable, Mapping, Sequence

import torch

from loader.format.dtypes import span
from loader.format.shards import BLOCK
from loader.records import Piece, Storage
from loader.storage.files import File
from loader.weights import memory
from loader.weights.storing import Planned, Reader, geometry


class PieceReader:
    """``values`` gives a piece's elements as a tensor of a carrier dtype."""

    def __init__(self, values: Callable[[Planned], torch.Tensor]) -> None:
        self._values = values
        self._current: tuple[Planned, torch.Tensor] | None = None
        self._staging: dict[bool, torch.Tensor] = {}

    def __call__(self, planned: Planned, start: int, stop: int) -> memoryview:
        if self._current is None or self._current[0] is not planned:
            self._current = planned, self._values(planned)
        tensor = self._current[1]
        if tensor.is_cpu and tensor.is_contiguous():
            return memory.buffer_of(tensor)[start:stop]
        pinned = tensor.is_cuda
        if pinned not in self._staging:
            self._staging[pinned] = torch.empty(BLOCK, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        staged = self._staging[pinned][: stop - start]
        for slab, target in memory.paired(tensor, start, staged):
            target.copy_(slab)
        return memory.buffer_of(staged)


def copying(storages: Sequence[Storage], files: Mapping[int, File], otherwise: Reader) -> Reader:
    """Copy a piece from file to file where its bytes lie there in order, as nearly all do."""
    buffer = memoryview(bytearray(BLOCK))
    stored = {(i, geometry(p)): p for i, storage in enumerate(storages) for p in storage.pieces or ()}

    def source(planned: Planned) -> Piece | None:
        wanted, pieces = planned.piece, storages[planned.storage].pieces or ()
        if len(pieces) == 1 and pieces[0].strides is wanted.strides is None:
            (start, end), (first, last) = span(pieces[0]), span(wanted)
            return pieces[0] if start <= first and last <= end else None
        return stored.get((planned.storage, geometry(wanted)))

    def read(planned: Planned, start: int, stop: int) -> memoryview:
        piece = source(planned)
        if piece is None:
            return otherwise(planned, start, stop)
        skipped = span(planned.piece)[0] - span(piece)[0]
        files[piece.shard].read_into(piece.start + skipped + start, [buffer[: stop - start]])
        return buffer[: stop - start]

    return read
