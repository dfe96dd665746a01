"""Tensors as raw memory: allocation, views of storages, and byte ranges of strided tensors."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from loader.errors import DeviceUnavailableError, UnsupportedError
from loader.format.dtypes import ITEMSIZE, row_major
from loader.records import Piece, View

# Every dtype can be viewed as one of these, and every device can copy them bit for bit.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_HUGE_PAGES_FROM = 1 << 17
_CHUNK = 1 << 26


def dtype_of(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}. Upgrade torch.")
    return dtype


def name_of(constant: torch.dtype | torch.layout | torch.memory_format) -> str:
    return str(constant).removeprefix("torch.")


def buffer_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which must outlive them."""
    size = tensor.nbytes
    return (
        memoryview((ctypes.c_ubyte * size).from_address(tensor.data_ptr())).cast("B")
        if size
        else memoryview(b"")
    )


@functools.cache
def _madvise() -> Callable[..., Any] | None:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def empty(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    try:
        tensor = torch.empty(sizes, dtype=dtype, device=device)
    except RuntimeError as error:
        if "memory" not in str(error).lower():
            raise
        raise DeviceUnavailableError(
            f"{device} has no room for a tensor of {math.prod(sizes) * dtype.itemsize:,} bytes. "
            "Free some memory, or choose another map_location."
        ) from error
    # Faulting in fresh memory 4 KiB at a time takes longer than reading into it.
    if tensor.nbytes >= _HUGE_PAGES_FROM and tensor.is_cpu and (madvise := _madvise()):
        # Whole pages, so that neighbouring allocations merge and huge pages can span them.
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        madvise(start, tensor.data_ptr() + tensor.nbytes - start, mmap.MADV_HUGEPAGE)
    return tensor


class Arena:
    """CPU tensors of middling size, side by side on huge pages.

    The allocator writes a header beside each block, which ties the memory around it to small pages.
    Each tensor here is a storage of its own, and a chunk is freed with the last of its tensors.
    """

    def __init__(self) -> None:
        self._chunk: mmap.mmap | None = None
        self._used = 0

    def empty(self, sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(sizes)
        size = count * dtype.itemsize
        if not _HUGE_PAGES_FROM <= size <= _CHUNK // 8 or not (madvise := _madvise()):
            return empty(sizes, dtype, torch.device("cpu"))
        fresh = self._chunk is None or self._used + size > _CHUNK
        if fresh:
            self._chunk, self._used = mmap.mmap(-1, _CHUNK, flags=mmap.MAP_PRIVATE), 0
        tensor = torch.frombuffer(self._chunk, dtype=dtype, count=count, offset=self._used)
        if fresh:
            madvise(tensor.data_ptr(), _CHUNK, mmap.MADV_HUGEPAGE)
        self._used += -(-size // 64) * 64
        return tensor.view(sizes)


def zero_bytes(count: int, device: torch.device) -> torch.Tensor:
    """On the CPU, large ones take memory only where they are written."""
    if device.type == "cpu" and count > 1 << 24:
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        return torch.frombuffer(mmap.mmap(-1, count, **private), dtype=torch.uint8)
    return empty((count,), torch.uint8, device).zero_()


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
