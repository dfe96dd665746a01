"""Control flow as plain Python, since calling torch's operators for it imports dynamo.

Under a compiler or a new export the operators are called after all, so that the flow is captured.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from loader.bridge import operators
from loader.passes.flat import ASSIGN_PARAMETER, BATCH_NORM_IN_PLACE, PUT_SLICE, SAFE_SOFTMAX, WITH_STRIDES

Function = Callable[..., Any]
Operands = Sequence[object]
Affine = torch.Tensor | None
higher_order = torch.ops.higher_order
_FEW = 1024


def cond(predicate: object, if_true: Function, if_false: Function, operands: Operands) -> object:
    if is_compiling() and not isinstance(predicate, bool):
        return higher_order.cond(predicate, if_true, if_false, tuple(operands))
    return (if_true if predicate else if_false)(*operands)


def while_loop(
    condition: Function, body: Function, carried: Operands, extra: Operands, **hints: object
) -> object:
    if is_compiling():
        return higher_order.while_loop(condition, body, tuple(carried), tuple(extra), **hints)
    if not condition(*carried, *extra):
        return tuple(item.clone() if isinstance(item, torch.Tensor) else item for item in carried)
    while True:
        carried = body(*carried, *extra)
        if not condition(*carried, *extra):
            return carried


def _stacked(rows: list[Sequence[torch.Tensor]]) -> list[torch.Tensor | None]:
    return [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]


def map_impl(body: Function, sequences: Sequence[torch.Tensor], extra: Operands, **hints: object) -> object:
    if is_compiling() or not len(sequences[0]):
        return higher_order.map_impl(body, sequences, extra, **hints)
    return _stacked([body(*row, *extra) for row in zip(*sequences, strict=True)])


def scan(
    body: Function, carried: Operands, sequences: Sequence[torch.Tensor], extra: Operands, **hints: object
) -> object:
    if is_compiling() or not sequences or not len(sequences[0]):
        return higher_order.scan(body, carried, sequences, extra, **hints)
    rows = []
    for row in zip(*sequences, strict=True):
        results = body(*carried, *row, *extra)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return (*carried, *_stacked(rows))


def with_grad_mode(enabled: bool, body: Function, *args: object) -> object:
    with torch.set_grad_enabled(enabled):
        return body(*args)


def with_autocast(
    device_type: str, dtype: torch.dtype, enabled: bool, cache: bool | None, body: Function, *args: object
) -> object:
    with torch.autocast(device_type, dtype, enabled, cache):
        return body(*args)


def assign_parameter(parameter: torch.Tensor, value: torch.Tensor) -> None:
    with torch.no_grad():
        parameter.copy_(value)


def with_effects(token: object, op: Function, *args: object, **kwargs: object) -> object:
    """Python runs effects in order already, so the token stands for nothing."""
    result = op(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


def call(body: Function, *args: object) -> object:
    return body(*args)


def invoke_subgraph(body: Function, _: object, *args: object) -> object:
    return body(*args)


def with_hints(
    body: Function,
    args: Operands,
    kwargs: Mapping[str, object] | None = None,
    hints: Mapping[str, object] | None = None,
) -> object:
    return body(*args, *(kwargs or {}).values())


def size(tensor: torch.Tensor, dim: int) -> int:
    return tensor.size(dim)


def stride(tensor: torch.Tensor, dim: int) -> int:
    return tensor.stride(dim)


def batch_norm_in_place(
    image: torch.Tensor, weight: Affine, bias: Affine, mean: torch.Tensor, variance: torch.Tensor, eps: float
) -> Sequence[torch.Tensor]:
    """By running statistics, for which the CPU's kernel leaves its other two results alone."""
    unused = _no_elements(image.dtype)
    out = image, unused, unused
    return torch.native_batch_norm(image, weight, bias, mean, variance, False, 0.0, eps, out=out)


@functools.cache
def _no_elements(dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu")


def put_slice(target: torch.Tensor, dim: int, index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """``index_put_`` along one dimension. ``index_copy_`` takes half the time, but no negative index."""
    try:
        return target.index_copy_(dim, index, values)
    except (IndexError, RuntimeError):
        pass
    return torch.ops.aten.index_put_.default(target, [*[None] * dim, index], values)


def safe_softmax(scores: torch.Tensor, dim: int) -> torch.Tensor:
    """Zeros for a row of -inf. Such a row shows as NaN, and on the CPU it costs nothing to wait for a look."""
    result = scores.softmax(dim)
    # Only NaN is unequal to itself. The comparison is quicker to start, and the sum is quicker for each element.
    is_clean = result.equal(result) if result.numel() <= _FEW else not math.isnan(result.sum().item())
    if not is_clean:
        result.masked_fill_(scores.isneginf().all(dim, keepdim=True), 0)
    return result


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


# vmap has no rule for these operators, and the methods give the same.
QUERIES: dict[str, Function] = {
    "aten.sym_size.int": size,
    "aten.sym_stride.int": stride,
    "aten.sym_numel.default": torch.numel,
    "aten.sym_storage_offset.default": torch.Tensor.storage_offset,
}
REPLACEMENTS: dict[str, Function] = {
    **QUERIES,
    ASSIGN_PARAMETER: assign_parameter,
    BATCH_NORM_IN_PLACE: batch_norm_in_place,
    PUT_SLICE: put_slice,
    SAFE_SOFTMAX: safe_softmax,
    WITH_STRIDES: with_strides,
    "higher_order.cond": cond,
    "higher_order.while_loop": while_loop,
    "higher_order.map_impl": map_impl,
    "higher_order.scan": scan,
    "higher_order.wrap_with_set_grad_enabled": with_grad_mode,
    "higher_order.wrap_with_autocast": with_autocast,
    "higher_order.with_effects": with_effects,
    "higher_order.wrap": call,
    "higher_order.invoke_subgraph": invoke_subgraph,
    "higher_order.hints_wrapper": with_hints,
    "higher_order.strict_mode": with_hints,
}


def callee(op: str) -> Function:
    """What generated code calls for an operator."""
    return REPLACEMENTS.get(op) or operators.resolve(op)
