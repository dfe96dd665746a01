"""Where the values of storages come from, and the two ways that they leave: as tensors, or as bytes to write.

Functions here take a list of sources, and the first that holds a storage gives it.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

import torch
from msgspec.structs import replace

from loader.errors import Option, WeightsError, bullets
from loader.format import limits, shards, table
from loader.records import Contents, Generator, Sparse, Storage
from loader.storage.files import File
from loader.terminal import Progress
from loader.weights import memory, storing
from loader.weights.jobs import Sink, reading
from loader.weights.reading import read_storages
from loader.weights.storing import Casts, Planned, Reader

Devices = Mapping[int, torch.device]
Bases = dict[int, torch.Tensor]


class Source(Protocol):
    """Values for some storages of a tensor table, which go by their indices there."""

    def holds(self, storage: int) -> bool: ...

    def load(self, devices: Devices, mmap: bool, progress: Progress) -> AbstractContextManager[Bases]:
        """The storages on these devices. They exist at once, and hold checked values when the block ends."""

    def reader(self, storages: Collection[int], progress: Progress) -> Reader:
        """The bytes of these storages. Any fault is raised here, so that no damage gets a fresh checksum."""


class Recorded(Source, Protocol):
    """A source of a program's own storages, in the dtypes that were recorded."""

    def converted(self, casts: Casts) -> Source: ...


class Stored:
    """Pieces in files: of an artifact, a .pt2 or a safetensors checkpoint."""

    def __init__(
        self,
        storages: Sequence[Storage],
        open_files: Callable[[Collection[int]], Mapping[int, File]],
        casts: Casts | None = None,
    ) -> None:
        """``open_files`` gives the files that some storages need, by the numbers in their pieces."""
        self._storages, self._open_files, self._casts = storages, open_files, casts

    def converted(self, casts: Casts) -> "Stored":
        return Stored(self._storages, self._open_files, casts)

    def holds(self, storage: int) -> bool:
        return storage < len(self._storages) and self._storages[storage].pieces is not None

    def load(self, devices: Devices, mmap: bool, progress: Progress) -> AbstractContextManager[Bases]:
        files = self._open_files(devices)
        if not self._casts:
            return read_storages(self._storages, devices, files, mmap, progress)
        from loader.weights.converting import read_converted

        return read_converted(self._storages, devices, files, mmap, progress, self._casts)

    def reader(self, storages: Collection[int], progress: Progress) -> Reader:
        from loader.weights.writing import PieceReader, copying

        files = self._open_files(storages)
        pieces = [(index, piece) for index in storages for piece in self._storages[index].pieces or ()]
        with reading(
            [pair for pair in pieces if pair[1].checksum != shards.UNCHECKED], files, Sink, progress
        ):
            pass

        @functools.lru_cache(1)
        def base(storage: int) -> torch.Tensor:
            with read_storages(self._storages, {storage: memory.CPU}, files, True, None) as bases:
                return bases[storage]

        gathered = PieceReader(lambda planned: memory.elements(base(planned.storage), planned.piece))
        read = copying(self._storages, files, gathered)
        if not self._casts:
            return read
        from loader.weights.converting import ConvertingReader

        return ConvertingReader(read, self._casts)


def lacking(contents: Contents, sources: Sequence[Source]) -> set[int]:
    """The storages of the programs' weights that no source has values for."""
    weights = storing.used_storages(contents, examples=False)
    return weights.difference(*_assign(weights, sources).values())


def _assign(storages: Collection[int], sources: Sequence[Source]) -> dict[Source, list[int]]:
    assigned: dict[Source, list[int]] = {}
    for storage in sorted(storages):
        for source in sources:
            if source.holds(storage):
                assigned.setdefault(source, []).append(storage)
                break
    return assigned


@contextmanager
def materialize(
    contents: Contents,
    sources: Sequence[Source],
    examples: bool = True,
    mmap: bool = False,
    progress: Progress = None,
) -> Iterator[Bases]:
    """The programs' storages on their devices, which hold checked values when the block ends.

    A weight without values is an error. Example inputs without values are zeros,
    and so are all of them without ``examples``.
    """
    storages, used = contents.storages, storing.used_storages(contents)
    devices = {name: torch.device(name) for name in {storages[index].device for index in used}}
    meta = {index for index in used if storages[index].device == "meta"}
    wanted = used if examples else storing.used_storages(contents, examples=False)
    assigned = _assign(wanted - meta, sources)
    absent = used.difference(meta, *assigned.values())
    if absent:
        _require_weights(contents, absent)
    # Progress is one count, so it follows the source of most bytes.
    main = max(assigned, key=lambda source: sum(storages[i].nbytes for i in assigned[source]), default=None)
    with ExitStack() as stack:
        bases: Bases = {}
        for source, indices in assigned.items():
            places = {index: devices[storages[index].device] for index in indices}
            bases |= stack.enter_context(source.load(places, mmap, progress if source is main else None))
        for index in meta | _can_be_zeros(contents, absent):
            bases[index] = memory.zero_bytes(storages[index].nbytes, devices[storages[index].device])
        yield bases


def _require_weights(contents: Contents, absent: Collection[int]) -> None:
    names = {named.name: None for named in storing.state_views(contents) if named.view.storage in absent}
    if names:
        raise WeightsError(
            f"These weights were fake or meta tensors, and have no values:{bullets(names)}\nPass ",
            Option("weights"),
            " to the load or the save, or ",
            Option("map_location", "meta"),
            ".",
        )


def _can_be_zeros(contents: Contents, absent: set[int]) -> set[int]:
    """Zeros are no valid indices of a sparse tensor, and a small file must not claim any amount of memory."""
    if not absent or sum(contents.storages[index].nbytes for index in absent) > limits.UNSTORED_BYTES:
        return set()
    sparse = (index for index, entry in enumerate(contents.tensors) if type(entry) is Sparse)
    return absent - table.storages_of(contents.tensors, sparse)


def serialize(
    contents: Contents, sources: Sequence[Source], examples: bool, progress: Progress = None
) -> storing.Payload:
    """What lacks values gets no pieces, and without ``examples`` nor do the example inputs."""
    from loader.weights.copies import without_copies

    readers: dict[int, Reader] = {}
    for source, indices in _assign(storing.used_storages(contents, examples), sources).items():
        readers |= dict.fromkeys(indices, source.reader(indices, progress))

    def read(planned: Planned, start: int, stop: int) -> memoryview:
        return readers[planned.storage](planned, start, stop)

    if not examples:
        contents = _without_example_seeds(contents)
    return without_copies(storing.Payload(contents, storing.choose_pieces(contents, readers), read))


def _without_example_seeds(contents: Contents) -> Contents:
    """The value of a generator lies in the tensor table itself."""
    tensors = list(contents.tensors)
    for index in storing.used_tensors(contents) - storing.used_tensors(contents, examples=False):
        if type(entry := tensors[index]) is Generator:
            tensors[index] = Generator(entry.device, 0, b"")
    return replace(contents, tensors=tuple(tensors))
