"""Give the writer a piece's bytes a block at a time, from a tensor on any device and with any strides."""

from collections.abc import Callable

import torch

from loader.format.shards import BLOCK
from loader.weights import memory
from loader.weights.plan import Planned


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
