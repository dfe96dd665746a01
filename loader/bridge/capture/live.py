"""Tensors in memory as a source of weights: those of a program, or of the pickles in a .pt2."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from loader.bridge.tensors import Gatherer, freed_memory
from loader.records import Contents
from loader.weights import memory, storing
from loader.weights.jobs import Progress
from loader.weights.sources import Bases, Devices
from loader.weights.writing import PieceReader


class Live:
    """Without ``copy``, a storage that is on the right device already is handed over as it is."""

    def __init__(self, contents: Contents, gatherer: Gatherer, copy: bool) -> None:
        self._contents, self._gatherer, self._copy = contents, gatherer, copy

    def holds(self, storage: int) -> bool:
        return self._gatherer.has_values(storage)

    def load(self, devices: Devices, mmap: bool, progress: Progress) -> AbstractContextManager[Bases]:
        self._require_memory(devices)
        return nullcontext(
            {i: self._gatherer.base_on(i, device, self._copy) for i, device in devices.items()}
        )

    def reader(self, storages: Collection[int], progress: Progress) -> storing.Reader:
        self._require_memory(storages)
        return PieceReader(
            lambda planned: memory.elements(self._gatherer.base(planned.storage), planned.piece)
        )

    def _require_memory(self, storages: Collection[int]) -> None:
        if freed := self._gatherer.freed.intersection(storages):
            views = storing.state_views(self._contents) + storing.example_views(self._contents)
            raise freed_memory(named.name for named in views if named.view.storage in freed)
