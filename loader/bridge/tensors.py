"""Live tensors to and from the tensor table, with their sharing, strides and identity."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from loader.bridge import literals, wrappers
from loader.bridge.classes import qualified
from loader.bridge.transforms import reach
from loader.errors import UnsupportedError, WeightsError, blaming_the_file, bullets
from loader.format.dtypes import DTYPES, nbytes, span
from loader.format.limits import MIB
from loader.format.table import SPARSE_PARTS, storages_of
from loader.passes.devices.mapping import canonical
from loader.records import Entry, Generator, Layout, Sparse, Storage, View, Wrapper
from loader.weights import memory

Weight = torch.Tensor | torch.Generator


@contextmanager
def plain_torch() -> Iterator[None]:
    """Make real, ordinary tensors, whatever mode the caller is in."""
    # Disabling modes imports a module of torch's, and few callers are in one.
    has_modes = torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    with (
        _disable_current_modes() if has_modes else nullcontext(),
        temporarily_clear_interpreter_stack(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def has_values(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and not tensor.is_meta


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether the storage was resized to less than the tensor needs, as FSDP and offloading do."""
    if not has_values(tensor) or tensor.is_nested or tensor.is_mkldnn or not tensor.numel():
        return False
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start + reach(tensor) > tensor.untyped_storage().nbytes()


def freed_memory(names: Iterable[str]) -> WeightsError:
    return WeightsError(
        f"The memory of some tensors was freed by resizing their storage, as FSDP does.{bullets(names)}\n"
        "Gather the full values first. A save also takes them as weights=, and needs no inputs with examples=False."
    )


def toggle_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    """Go from values to what memory holds, or back."""
    tensor = tensor.conj() if conj else tensor
    return torch._neg_view(tensor) if neg else tensor


def raw(tensor: torch.Tensor) -> torch.Tensor:
    return toggle_bits(tensor.detach(), tensor.is_conj(), tensor.is_neg())


def parts_of(tensor: torch.Tensor) -> dict[str, torch.Tensor] | None:
    """The tensors that a subclass or sparse tensor consists of; None for a plain one."""
    if wrappers.is_wrapper(tensor):
        return wrappers.take_apart(tensor)[2]
    layout = memory.name_of(tensor.layout)
    if layout not in SPARSE_PARTS:
        return None
    # The public accessors refuse a COO tensor that is not coalesced.
    return {
        name: getattr(tensor.detach(), f"_{name}" if tensor.is_sparse else name)()
        for name in SPARSE_PARTS[layout]
    }


class Gatherer:
    """Builds a tensor table from live objects. ``live`` holds the tensor of each view that has values."""

    def __init__(self, first_tensor: int = 0, first_storage: int = 0) -> None:
        self.tensors: list[Entry] = []
        self.live: dict[int, torch.Tensor] = {}
        self.freed: set[int] = set()
        self._first_tensor, self._first_storage = first_tensor, first_storage
        self._seen: dict[tuple[int, bool], tuple[int, object]] = {}
        self._numbers: dict[tuple[int, bool], int] = {}
        self._storages: list[Storage] = []
        self._furthest: dict[int, torch.Tensor] = {}

    def add(self, item: object, device: str | None = None, example: bool = False) -> int:
        """``device`` is recorded in place of the tensor's own. Examples share nothing with weights."""
        if (id(item), example) not in self._seen:
            entry, live = self._describe(item, device, example)
            index = self._first_tensor + len(self.tensors)
            self.tensors.append(entry)
            self._seen[id(item), example] = index, (item, live)
            if live is not None:
                self.live[index] = live
        return self._seen[id(item), example][0]

    def _describe(self, item: object, device: str | None, example: bool) -> tuple[Entry, torch.Tensor | None]:
        if isinstance(item, torch.Generator):
            state = bytes(item.get_state().tolist())
            return Generator(canonical(str(item.device)), item.initial_seed(), state), None
        if not isinstance(item, torch.Tensor):
            raise UnsupportedError(f"an object of the class {qualified(type(item))}")
        dtype = memory.name_of(item.dtype)
        if item.is_nested or item.is_mkldnn:
            raise UnsupportedError("a nested tensor" if item.is_nested else "a mkldnn tensor")
        if dtype not in DTYPES:
            raise UnsupportedError(f"a {dtype} tensor")
        sizes = tuple(map(int, item.shape))
        is_plain_parameter = type(item) is torch.nn.Parameter and item.layout == torch.strided
        parts = None if is_plain_parameter else parts_of(item)
        if parts is None:
            return self._view(item, dtype, sizes, device, example)
        indices = tuple((name, self.add(part, device, example)) for name, part in parts.items())
        if wrappers.is_wrapper(item):
            cls, context, _ = wrappers.take_apart(item)
            strides = tuple(map(int, item.stride()))
            return Wrapper(cls, context, dtype, sizes, strides, indices, item.requires_grad), None
        layout, is_coalesced = (
            cast(Layout, memory.name_of(item.layout)),
            item.is_sparse and item.is_coalesced(),
        )
        return Sparse(layout, sizes, indices, item.requires_grad, is_coalesced), None

    def _view(
        self, tensor: torch.Tensor, dtype: str, sizes: tuple[int, ...], device: str | None, example: bool
    ) -> tuple[View, torch.Tensor | None]:
        requires_grad = tensor.requires_grad
        device = device or canonical(str(tensor.device))
        if isinstance(tensor, FakeTensor):
            tensor = tensor if tensor.constant is None else tensor.constant
        elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and tensor.is_cpu:
            raise UnsupportedError(
                f"a tensor of the class {qualified(type(tensor))}, which has no __tensor_flatten__"
            )
        view = View(0, dtype, sizes, tuple(map(int, tensor.stride())), int(tensor.storage_offset()))
        freed = is_freed(tensor)
        if example and has_values(tensor) and not freed and span(view)[1] > 2 * nbytes(view) + MIB:
            # A few rows of a data set should not take the data set's room when they are loaded.
            tensor = tensor.detach().clone()
            view = View(0, dtype, sizes, tensor.stride())
        number = self._numbers.setdefault((tensor.untyped_storage()._cdata, example), len(self._storages))
        if number == len(self._storages):
            self._storages.append(Storage(device, 0))
        if freed:
            self.freed.add(self._first_storage + number)
        end = span(view)[1]
        if end > self._storages[number].nbytes or number not in self._furthest:
            self._storages[number] = Storage(self._storages[number].device, end)
            self._furthest[number] = tensor
        flags = requires_grad, tensor.is_conj(), tensor.is_neg()
        view = View(self._first_storage + number, dtype, sizes, view.strides, view.offset, *flags)
        return view, tensor if has_values(tensor) else None

    @property
    def storages(self) -> tuple[Storage, ...]:
        return tuple(self._storages)

    def has_values(self, storage: int) -> bool:
        tensor = self._furthest.get(storage - self._first_storage)
        return tensor is not None and has_values(tensor)

    def base(self, storage: int) -> torch.Tensor:
        """A storage that has values, up to the end of its last view."""
        if storage in self.freed:
            raise freed_memory(())
        number = storage - self._first_storage
        tensor, size = self._furthest[number], self._storages[number].nbytes
        return memory.bits(raw(tensor)).as_strided((size // tensor.element_size(),), (1,), 0)

    def base_on(self, storage: int, device: torch.device, copy: bool) -> torch.Tensor:
        base = self.base(storage)
        if copy or base.device != device:
            made = memory.empty(base.shape, base.dtype, device)
            memory.prefer_huge_pages([made])
            return made.copy_(base)
        return base


def can_swap_data(old: torch.Tensor, new: torch.Tensor) -> bool:
    return type(old) is type(new) is torch.nn.Parameter and torch._has_compatible_shallow_copy_type(old, new)


class Assembler:
    """Makes the objects of a tensor table from the bases of its storages, each of them once."""

    def __init__(self, tensors: Sequence[Entry], bases: Mapping[int, torch.Tensor]) -> None:
        self._tensors, self._bases = tensors, bases
        self._made: dict[tuple[int, bool], Any] = {}

    def has(self, indices: Iterable[int]) -> bool:
        return storages_of(self._tensors, indices) <= self._bases.keys()

    def get(self, index: int, parameter: bool = False) -> Any:
        made = self._made.get((index, parameter))
        if made is None:
            made = self._made[index, parameter] = self._make(self._tensors[index], parameter)
        return made

    def _make(self, entry: Entry, parameter: bool) -> Any:
        if isinstance(entry, View):
            tensor = view_of(self._bases[entry.storage], entry)
        elif isinstance(entry, Generator):
            return _generator(entry)
        else:
            tensor = _compound(entry, {name: self.get(part) for name, part in entry.parts})
        if parameter:
            return torch.nn.Parameter(tensor, entry.requires_grad)
        return tensor.detach().requires_grad_(entry.requires_grad)


def view_of(base: torch.Tensor, view: View) -> torch.Tensor:
    dtype = memory.dtype_of(view.dtype)
    if base.dtype != dtype or base.shape != view.sizes or view.offset or base.stride() != view.strides:
        base = memory.strided(base, view, dtype)
    return toggle_bits(base, view.conj, view.neg) if view.conj or view.neg else base


def _compound(entry: Sparse | Wrapper, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    kind = entry.cls if isinstance(entry, Wrapper) else entry.layout
    with blaming_the_file(f"A {kind!r} tensor cannot be made from its parts"):
        if isinstance(entry, Wrapper):
            dtype = memory.dtype_of(entry.dtype)
            return wrappers.put_together(entry.cls, entry.context, parts, dtype, entry.sizes, entry.strides)
        *indices, values = parts.values()
        # Kernels trust sparse indices, so a stranger's must be checked.
        options: dict[str, Any] = {"device": values.device, "check_invariants": not values.is_meta}
        if entry.layout == "sparse_coo":
            return torch.sparse_coo_tensor(
                indices[0], values, entry.sizes, is_coalesced=entry.coalesced, **options
            )
        compressed, plain = indices
        options["layout"] = vars(torch)[entry.layout]
        return torch.sparse_compressed_tensor(compressed, plain, values, entry.sizes, **options)


def _generator(entry: Generator) -> torch.Generator:
    try:
        device = literals.device("cpu" if entry.device == "meta" else entry.device)
        generator = torch.Generator(device).manual_seed(entry.seed)
        if entry.state:
            generator.set_state(torch.frombuffer(bytearray(entry.state), dtype=torch.uint8))
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(
            f"The program's torch.Generator cannot be made on {entry.device}: {error}"
        ) from error
    return generator
