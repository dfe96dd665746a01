"""What a loaded program must know of the transforms and tracers that may be running it."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import _C
from torch._C import _functorch as functorch
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_transforming() -> bool:
    """Whether the caller is inside ``vmap``, ``grad`` or their like."""
    return not torch.compiler.is_compiling() and functorch.peek_interpreter_stack() is not None


def is_symbolic_trace() -> bool:
    """Whether the arguments may be fx proxies, which have no shapes to check."""
    return not torch.compiler.is_compiling() and _symbolic_trace.is_fx_symbolic_tracing()


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor has an address and values, unlike a fake, batched, sparse or wrapped one."""
    if torch.compiler.is_compiling() or type(tensor) not in _PLAIN_TYPES:
        return False
    return (
        tensor.layout == torch.strided
        and not tensor.is_meta
        and not functorch.is_functorch_wrapped_tensor(tensor)
    )


def reach(tensor: torch.Tensor) -> int:
    """The bytes from the first element of a tensor that has memory to past its last."""
    last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def may_overlap(tensors: Sequence[torch.Tensor], count: int) -> bool:
    """False if the storage of none of the first ``count`` tensors meets that of another. Quick for many tensors."""
    if not set(map(type, tensors)).issubset(_PLAIN_TYPES):
        return True
    try:
        storages = list(map(_C.TensorBase.untyped_storage, tensors))
        starts = list(map(torch.UntypedStorage.data_ptr, storages))
    except RuntimeError:
        return True
    return any_meet(starts, map(torch.UntypedStorage.nbytes, storages), map(count.__gt__, range(len(starts))))


def any_meet(starts: Iterable[int], lengths: Iterable[int], marks: Iterable[bool]) -> bool:
    """Whether a range of addresses that is marked meets any other."""
    end = end_of_marked = 0
    for start, length, is_marked in sorted(zip(starts, lengths, marks, strict=True)):
        if start < (end if is_marked else end_of_marked):
            return True
        if start + length > end:
            end = start + length
        if is_marked:
            end_of_marked = start + length
    return False


def constant_for_compilers[T](function: Callable[[], T]) -> Callable[[], T]:
    """``torch.compiler.assume_constant_result``, without its import of dynamo."""

    def constant() -> T:
        return function()

    constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return constant


class Unwinding:
    """vmap and jvp appear in a graph as separate calls that enter and leave them.

    If a call fails in between, leave the transform: it would otherwise apply to the rest of the thread.
    """

    def __enter__(self) -> None:
        self._depth = 0 if torch.compiler.is_compiling() else functorch.get_dynamic_layer_stack_depth()

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure is None or torch.compiler.is_compiling():
            return
        # torch has a function for this, which pops one level too many in 2.11.
        while functorch.get_dynamic_layer_stack_depth() > self._depth:
            is_vmap = functorch.peek_interpreter_stack().key() == functorch.TransformType.Vmap
            (functorch._vmap_decrement_nesting if is_vmap else functorch._jvp_decrement_nesting)()


def settings() -> Hashable | None:
    """The switches by which torch chooses kernels. None while anything watches or changes operators."""
    if (
        _C._is_any_autocast_enabled()
        or _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or functorch.peek_interpreter_stack() is not None
        or forward_ad._current_level >= 0
    ):
        return None
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _C.get_default_dtype(),
        _C._get_deterministic_algorithms(),
        torch.get_num_threads(),
        _C._get_nnpack_enabled(),
        _C._get_mkldnn_enabled(),
        _C._get_cudnn_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
    )


def are_plain(values: Iterable[object]) -> bool:
    """Whether each tensor among them is no more than its memory, sizes and strides."""
    return all(
        has_memory(value)
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and not value._is_zerotensor()
        for value in values
        if isinstance(value, torch.Tensor)
    )


def is_capturing() -> bool:
    """Whether kernels are being recorded for a CUDA graph, and so do not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
