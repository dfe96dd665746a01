"""Tensors in memory as a source of weights: those of a program, or of the pickles in a .pt2."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

import torch

from loader.bridge.tensors import Gatherer, freed_memory
from loader.records import Contents
from loader.terminal import Progress
from loader.weights import memory, storing
from loader.weights.sources import Bases, Devices


class Live:
    """Without ``copy``, a storage that is on the right device already is handed over as it is."""

    def __init__(
        self, contents: Contents, gatherer: Gatherer, copy: bool, casts: storing.Casts | None = None
    ) -> None:
        self._contents, self._gatherer, self._copy, self._casts = contents, gatherer, copy, casts or {}

    def converted(self, casts: storing.Casts) -> "Live":
        return Live(self._contents, self._gatherer, self._copy, casts)

    def holds(self, storage: int) -> bool:
        return self._gatherer.has_values(storage)

    def load(self, devices: Devices, mmap: bool, progress: Progress) -> AbstractContextManager[Bases]:
        self._require_memory(devices)
        return nullcontext({index: self._base(index, device) for index, device in devices.items()})

    def _base(self, storage: int, device: torch.device) -> torch.Tensor:
        if storage not in self._casts:
            return self._gatherer.base_on(storage, device, self._copy)
        from loader.weights.converting import converted

        return converted(self._gatherer.base(storage), device, self._casts[storage])

    def reader(self, storages: Collection[int], progress: Progress) -> storing.Reader:
        from loader.weights.writing import PieceReader

        self._require_memory(storages)
        read = PieceReader(
            lambda planned: memory.elements(self._gatherer.base(planned.storage), planned.piece)
        )
        if not self._casts:
            return read
        from loader.weights.converting import ConvertingReader

        return ConvertingReader(read, self._casts)

    def _require_memory(self, storages: Collection[int]) -> None:
        if freed := self._gatherer.freed.intersection(storages):
            views = storing.state_views(self._contents) + storing.example_views(self._contents)
            raise freed_memory(named.name for named in views if named.view.storage in freed)
