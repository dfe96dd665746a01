"""Give weights another floating dtype, on their way to a device or to a file."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from loader.errors import Option, RelocationError, printable
from loader.format.dtypes import ITEMSIZE
from loader.format.shards import BLOCK
from loader.records import Storage
from loader.storage.files import File
from loader.terminal import Progress
from loader.weights import memory
from loader.weights.jobs import Segment, reading
from loader.weights.reading import PopulatingSink, allocate, is_filled, map_storages
from loader.weights.sinks import Streams, copy_streams, place
from loader.weights.storing import MASK, Cast, Casts, Planned, Reader

_COMPLEX = {"float16": "complex32", "float32": "complex64", "float64": "complex128"}
_PINNED_FROM = BLOCK // 2


def twin(dtype: str, precision: str) -> str:
    """The dtype of a real or a complex piece, in a storage of that precision."""
    return _COMPLEX[precision] if dtype.startswith("complex") else precision


def overflow(cast: Cast) -> RelocationError:
    wider = "bfloat16" if cast.new == "float16" and cast.old != "float64" else cast.old
    return RelocationError(
        f"{printable(cast.name)} holds finite values beyond the range of {cast.new}, "
        "which would become infinite. Pass ",
        Option("dtype", wider),
        ".",
    )


def convert(source: torch.Tensor, target: torch.Tensor, cast: Cast) -> bool:
    """Copy real values into a tensor of another dtype. False if one overflows that must not."""
    old_limit, limit = torch.finfo(source.dtype).max, torch.finfo(memory.dtype_of(cast.reach)).max
    if limit < old_limit and cast.reach == cast.new and source.is_cpu and target.is_cpu:
        # Whatever needs more care has become infinite, which a sum shows sooner than the extremes would.
        if math.isfinite(target.copy_(source).sum()):
            return True
    fits = True
    if source.numel() and (limit < old_limit or (limit > old_limit and cast.role == "buffer")):
        low, high = torch.aminmax(source)
        bound = min(limit, old_limit)
        # NaN fails this too, and may hide a value that is out of range.
        if not -bound < low.item() <= high.item() < bound:
            source, fits = _with_new_limits(source, target.dtype, old_limit, limit, cast)
    # A device may lack the old dtype.
    target.copy_(source if source.device == target.device else source.to(target.dtype))
    return fits or cast.role == "example"


def _with_new_limits(
    source: torch.Tensor, dtype: torch.dtype, old_limit: float, limit: float, cast: Cast
) -> tuple[torch.Tensor, bool]:
    source = source.cpu()
    converted = source.to(dtype, copy=True)
    extreme = source.abs() == old_limit
    if cast.role != "parameter":
        extreme |= (source <= -MASK) & source.isfinite() & converted.isinf()
    converted[extreme] = source[extreme].sign().to(dtype) * limit
    return converted, not (converted.isinf() & source.isfinite()).any()


def converted(base: torch.Tensor, device: torch.device, cast: Cast) -> torch.Tensor:
    """A whole storage in its new dtype."""
    source = memory.as_bytes(base).view(memory.dtype_of(cast.old)) if base.numel() else base.float()
    target = memory.empty(source.shape, memory.dtype_of(cast.new), device)
    if not convert(source, target, cast):
        raise overflow(cast)
    return target


class _ConvertingSink(PopulatingSink):
    """Storages that overflow are only noted, since the cause may be damage that a checksum has yet to show."""

    def __init__(
        self,
        bases: Mapping[int, torch.Tensor],
        mapped: Collection[int],
        streams: Streams,
        casts: Casts,
        overflowed: set[int],
    ) -> None:
        super().__init__(bases, mapped, streams)
        self._casts, self._overflowed = casts, overflowed

    def _is_direct(self, segment: Segment) -> bool:
        return segment.storage not in self._casts and super()._is_direct(segment)

    def _copy(self, staged: torch.Tensor, base: torch.Tensor, segment: Segment) -> None:
        if (cast := self._casts.get(segment.storage)) is None:
            return super()._copy(staged, base, segment)
        piece, old_size = segment.piece, ITEMSIZE[cast.old]
        # A member of a .pt2 is bytes, of which a view may leave some over.
        source = staged[: len(staged) // old_size * old_size].view(memory.dtype_of(cast.old))
        first = place(segment).start // old_size
        is_in_place = piece.strides is None and base.is_cpu
        if is_in_place:
            target, size = base[first : first + len(source)], base.element_size()
            memory.populate(base, slice(first * size, first * size + target.nbytes))
        else:
            # torch's pool of pinned memory takes a block back only when the copy from it is done.
            pinned = base.is_cuda and len(staged) >= _PINNED_FROM
            target = torch.empty(len(source), dtype=base.dtype, device="cpu", pin_memory=pinned)
        if not convert(source, target, cast):
            self._overflowed.add(segment.storage)
        if piece.strides is not None:
            start = segment.start // old_size * ITEMSIZE[cast.new]
            piece = replace(piece, dtype=twin(piece.dtype, cast.new))
            super()._copy(
                memory.as_bytes(target), base, Segment(segment.storage, piece, start, start + target.nbytes)
            )
        elif not is_in_place:
            base[first : first + len(source)].copy_(target, non_blocking=base.is_cuda)


def _allocate(storage: Storage, device: torch.device, cast: Cast) -> torch.Tensor:
    count, dtype = storage.nbytes // ITEMSIZE[cast.old], memory.dtype_of(cast.new)
    if is_filled(storage):
        return memory.empty((count,), dtype, device)
    return memory.zero_bytes(count * dtype.itemsize, device).view(dtype)


@contextmanager
def read_converted(
    storages: Sequence[Storage],
    devices: Mapping[int, torch.device],
    files: Mapping[int, File],
    mmap: bool,
    progress: Progress,
    casts: Casts,
) -> Iterator[dict[int, torch.Tensor]]:
    """As ``read_storages``. The ``storages`` have their old dtypes, of which no more than a block is in memory."""
    unchanged = {index: device for index, device in devices.items() if index not in casts}
    bases = map_storages(storages, unchanged, files) if mmap else {}
    mapped, overflowed = set(bases), set[int]()
    for index, device in devices.items():
        if index in casts:
            bases[index] = _allocate(storages[index], device, casts[index])
        elif index not in mapped:
            bases[index] = allocate(storages[index], device)
    memory.prefer_huge_pages(base for index, base in bases.items() if index not in mapped)
    pieces = [(index, piece) for index in devices for piece in storages[index].pieces or ()]
    with (
        copy_streams(devices.values()) as streams,
        reading(pieces, files, lambda: _ConvertingSink(bases, mapped, streams, casts, overflowed), progress),
    ):
        yield bases
    if overflowed:
        raise overflow(casts[min(overflowed)])


class ConvertingReader:
    """Gives pieces in their new dtypes, from a reader of the old ones."""

    def __init__(self, read: Reader, casts: Casts) -> None:
        self._read, self._casts = read, casts
        self._bytes = torch.empty(BLOCK, dtype=torch.uint8, device="cpu")
        self._current: tuple[Planned, Planned] | None = None

    def __call__(self, planned: Planned, start: int, stop: int) -> memoryview:
        if (cast := self._casts.get(planned.storage)) is None:
            return self._read(planned, start, stop)
        # A reader knows the piece that it is at by its identity.
        if self._current is None or self._current[0] is not planned:
            piece = replace(planned.piece, dtype=twin(planned.piece.dtype, cast.old))
            self._current = planned, replace(planned, piece=piece)
        old_size, new_size = ITEMSIZE[cast.old], ITEMSIZE[cast.new]
        target = self._bytes[: stop - start].view(memory.dtype_of(cast.new))
        position = start // new_size * old_size
        for part in target.split(BLOCK // old_size) if stop > start else ():
            found = self._read(self._current[1], position, position + len(part) * old_size)
            if not convert(torch.frombuffer(found, dtype=memory.dtype_of(cast.old)), part, cast):
                raise overflow(cast)
            position += len(found)
        return memory.buffer_of(target)
