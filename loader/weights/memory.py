"""Tensors as raw memory: allocation, views of storages, and byte ranges of strided tensors."""

import ctypes
import functools
import itertools
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from loader.errors import DeviceUnavailableError, Option, UnsupportedError
from loader.format.dtypes import ITEMSIZE, row_major
from loader.records import Piece, View

# Every dtype can be viewed as one of these, and every device can copy them bit for bit.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
HUGE_PAGES_FROM = 1 << 17
_LAZY_ZEROS_FROM = 1 << 24
# Python has no names for these. A Linux that lacks them refuses them, and then faults as usual.
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25
_HUGE_PAGE = 1 << 21
# A slice of this is much quicker to make than a ctypes array for each tensor.
_ADDRESSES = memoryview((ctypes.c_ubyte * 2**62).from_address(0)).cast("B")
CPU = torch.device("cpu")


@functools.cache
def dtype_of(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}. Upgrade torch.")
    return dtype


def name_of(constant: torch.dtype | torch.layout | torch.memory_format) -> str:
    return str(constant).removeprefix("torch.")


def buffer_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which must outlive them."""
    start = tensor.data_ptr()
    return _ADDRESSES[start : start + tensor.nbytes]


@functools.cache
def _symbols() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if os.name == "posix" else None


@functools.cache
def _madvise() -> Callable[..., Any] | None:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


@contextmanager
def one_core() -> Iterator[None]:
    """Keep this thread's kernels to itself. Readers that each start a team of OpenMP threads only hinder each other.

    ``torch.set_num_threads`` would also change other threads.
    """
    set_threads = getattr(_symbols(), "omp_set_num_threads", lambda _: None)
    # Asking also makes torch set this thread up, which would otherwise undo the setting at the first kernel.
    before = torch.get_num_threads()
    set_threads(1)
    try:
        yield
    finally:
        set_threads(before)


def empty(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(size=sizes, dtype=dtype, device=device)
    except RuntimeError as error:
        if "memory" not in str(error).lower():
            raise
        raise DeviceUnavailableError(
            f"{device} has no room for a tensor of {math.prod(sizes) * dtype.itemsize:,} bytes. "
            "Free some memory, or choose another ",
            Option("map_location"),
            ".",
        ) from error


def prefer_huge_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Faulting in fresh memory 4 KiB at a time takes longer than reading into it.

    Allocate all the tensors first: a mapping that is made beside an advised one never merges with it.
    Small tensors between large ones are advised with them, since a huge page cannot span two mappings.
    """
    if not (madvise := _madvise()):
        return
    spans = sorted((t.data_ptr(), t.nbytes) for t in tensors if t.nbytes >= HUGE_PAGES_FROM and t.is_cpu)
    followers = [start for start, _ in spans[1:]]
    for (start, size), following in itertools.zip_longest(spans, followers):
        is_near = following is not None and following - start - size < HUGE_PAGES_FROM
        first, stop = start - start % mmap.PAGESIZE, following if is_near else start + size
        madvise(first, stop - first, mmap.MADV_HUGEPAGE)


def populate(base: torch.Tensor, part: slice) -> None:
    """Take the pages for these bytes of a fresh tensor at once, which is quicker than a fault for each of them.

    The allocator writes a header beside each tensor, which puts the 2 MiB around it on small pages unless asked.
    Asking waits for the other cores, so it is done only at the tensor's ends.
    """
    if part.stop - part.start < HUGE_PAGES_FROM or not (madvise := _madvise()):
        return
    first, last = base.data_ptr(), base.data_ptr() + base.nbytes - 1
    start, stop = first + part.start, first + part.stop
    for page in {end - end % _HUGE_PAGE for end in (first, last) if start <= end < stop}:
        madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)
    start -= start % mmap.PAGESIZE
    madvise(start, stop - start, _MADV_POPULATE_WRITE)


def zero_bytes(count: int, device: torch.device) -> torch.Tensor:
    """On Linux, large ones on the CPU take memory only where they are written."""
    if device.type == "meta":
        return empty((count,), torch.uint8, device)
    if device.type != "cpu" or count < _LAZY_ZEROS_FROM or not (madvise := _madvise()):
        return empty((count,), torch.uint8, device).zero_()
    tensor = empty((count,), torch.uint8, device)
    first = -tensor.data_ptr() % mmap.PAGESIZE
    length = (count - first) // mmap.PAGESIZE * mmap.PAGESIZE
    # Pages that are given back read as zeros. Locked ones cannot be given back.
    if madvise(tensor.data_ptr() + first, length, mmap.MADV_DONTNEED):
        return tensor.zero_()
    tensor[:first].zero_()
    tensor[first + length :].zero_()
    return tensor


def as_bytes(base: torch.Tensor) -> torch.Tensor:
    """A storage is held as a contiguous ``base`` of any dtype and shape that covers it from its start."""
    return (
        base
        if base.dtype == torch.uint8 and base.dim() == 1
        else base.as_strided((base.numel(),), (1,)).view(torch.uint8)
    )


def strided(base: torch.Tensor, view: View | Piece, dtype: torch.dtype) -> torch.Tensor:
    """The view's elements as they lie in the storage, with no conj or neg bit."""
    if base.dtype != dtype:
        flat = as_bytes(base)
        usable = flat.numel() // dtype.itemsize * dtype.itemsize
        base = flat[:usable].view(dtype) if usable else torch.empty(0, dtype=dtype, device=base.device)
    return base.as_strided(view.sizes, view.strides or row_major(view.sizes), view.offset)


def carrier(dtype: str) -> torch.dtype:
    return _CARRIERS[ITEMSIZE[dtype]]


def elements(base: torch.Tensor, view: View | Piece) -> torch.Tensor:
    """The view's elements in a dtype that any device copies bit for bit."""
    return strided(base, view, carrier(view.dtype))


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_CARRIERS[tensor.element_size()])


def _slabs(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that hold, in order, the elements from ``start`` to ``stop`` in row-major order."""
    if start == 0 and stop == tensor.numel():
        yield tensor
        return
    row = math.prod(tensor.shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        rows = 0 if inside else (stop - start) // row
        count = rows * row or min(row - inside, stop - start)
        if rows:
            yield tensor[index : index + rows]
        else:
            yield from _slabs(tensor[index], inside, inside + count)
        start += count


def paired(
    tensor: torch.Tensor, start: int, staging: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Parts of a tensor from byte ``start`` on, each with the part of the staging bytes that matches it."""
    flat, position = staging.view(tensor.dtype), 0
    first = start // tensor.element_size()
    whole = tensor.view(-1) if tensor.is_contiguous() else tensor
    for slab in _slabs(whole, first, first + flat.numel()):
        yield slab, flat[position : position + slab.numel()].view(slab.shape)
        position += slab.numel()
