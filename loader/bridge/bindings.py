"""Cheaper ways to call an operator: torch's Python bindings, and a dispatcher that leaves autograd out."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import _C

from loader.bridge import operators
from loader.bridge.literals import from_arg
from loader.records import Arg, Items, Node

Function = Callable[..., Any]
_NAMESPACES = ("TensorBase", "_VariableFunctions", "_nn", "_linalg", "_fft", "_special")

below_autograd: Callable[[], AbstractContextManager[None]] = _C._AutoDispatchBelowAutograd
below_views: Callable[[], AbstractContextManager[None]] = vars(_C)["_AutoDispatchBelowADInplaceOrView"]
"""Also leaves out the record of which tensors are views, and the counts of writes."""
share_storage: Callable[[torch.Tensor, torch.Tensor], bool] = vars(_C)["_is_alias_of"]


class Binding(NamedTuple):
    function: Function
    form: Callable[[Node], Node]
    """Gives a call with its arguments as the function takes them."""


class _Probe:
    """Notes the operators that reach the dispatcher, and runs none of them.

    A ``TorchDispatchMode`` would import dynamo, and set flags that other threads see.
    """

    def __init__(self, result: object) -> None:
        self._result = result
        self._calls: list[object] = []

    def __torch_dispatch__(self, op: object, _: object, args: object = (), kwargs: object = None) -> object:
        self._calls.append((op, _identity(args), _identity(sorted(dict(kwargs or {}).items()))))  # type: ignore[call-overload]
        return self._result

    def see(self, function: Function, node: Node, values: Mapping[str, object]) -> list[object] | None:
        """What the function dispatches for the node's arguments, if it hands back the result unchanged."""
        args = [from_arg(arg, values) for arg in node.args]
        kwargs = {key: from_arg(arg, values) for key, arg in node.kwargs}
        self._calls = []
        _C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]
        try:
            # Above autograd, composite operators would come apart before they get here.
            with below_views():
                result = function(*args, **kwargs)
        except Exception:
            return None
        finally:
            _C._pop_torch_dispatch_stack(None)
        return self._calls if _identity(result) == _identity(self._result) else None


def _identity(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_identity(item) for item in value]
    return id(value) if isinstance(value, torch.Tensor) else repr(value)


def _spread(node: Node) -> Node:
    """``x.view(2, 3)`` for ``x.view((2, 3))``, which takes twice as long."""
    sizes = node.args[1] if len(node.args) == 2 else None
    if type(sizes) is Items and len(sizes.items) > 1:
        return replace(node, args=(node.args[0], *sizes.items))
    return node


def _shortened(node: Node) -> Node:
    """``2`` for a stride of ``(2, 2)``."""

    def shorten(arg: Arg) -> Arg:
        is_uniform = type(arg) is Items and len(set(arg.items)) == 1 and type(arg.items[0]) is int
        return arg.items[0] if type(arg) is Items and is_uniform else arg

    return replace(node, args=tuple(map(shorten, node.args)))


def _unchanged(node: Node) -> Node:
    return node


def find(node: Node, values: Mapping[str, object]) -> Binding:
    """The quickest function for a call of an aten operator.

    A binding is taken only if it is seen to dispatch the same overload with the same arguments, and nothing else.
    ``values`` stand in for the operands, and need only their types, dtypes and numbers of dimensions.
    """
    op = operators.resolve(node.op)
    kinds = [str(result.type) for result in op._schema.returns]
    if kinds and set(kinds) <= {"Tensor", "List[Tensor]"}:
        results: list[object] = [stand_in(torch.float32, 1) if kind == "Tensor" else [] for kind in kinds]
        if op._schema.is_mutable and kinds == ["Tensor"]:
            results = [from_arg(node.args[0], values)]
        probe = _Probe(results[0] if len(results) == 1 else tuple(results))
        expected = probe.see(op, node, values)
        if expected and len(expected) == 1 and expected[0][0] is op:  # type: ignore[index]
            functions = (getattr(getattr(_C, space), node.op.split(".")[1], None) for space in _NAMESPACES)
            forms = [form for form in (_spread, _shortened) if form(node) != node] + [_unchanged]
            for function, form in itertools.product(filter(callable, functions), forms):
                if probe.see(function, form(node), values) == expected:
                    return Binding(function, form)
    # This spares the call a Python frame.
    return Binding(op._op if type(op) is torch._ops.OpOverload else op, _unchanged)


def stand_in(dtype: torch.dtype, dims: int) -> torch.Tensor:
    return torch.empty_strided([2] * dims, [0] * dims, dtype=dtype, device="cpu")


def is_native_convolution(arguments: Mapping[str, Any]) -> bool:
    """Whether ``conv2d`` or ``convolution`` with these arguments comes down to one call of ``thnn_conv2d``."""
    image, lists = arguments["input"], [arguments[name] for name in ("stride", "padding", "dilation")]
    if not image.is_cpu or image.dim() != 4 or arguments["groups"] != 1 or arguments.get("transposed"):
        return False
    if not image.is_floating_point() or any(len(sizes) != 2 for sizes in lists):
        return False
    backend = _C._select_conv_backend(image, arguments["weight"], arguments["bias"], *lists, False, [0, 0], 1)  # type: ignore[call-arg]
    return backend.name == "Slow2d"  # type: ignore[attr-defined]


def likeness(tensors: Sequence[torch.Tensor], any_shape: Sequence[bool]) -> Callable[..., bool]:
    """A test that tensors have the types, dtypes, devices, sizes, strides and ``requires_grad`` of these.

    It holds no tensor, and fails if it is given one twice.
    """
    pairs = list(zip(tensors, any_shape, strict=True))
    sizes = [[None] * tensor.dim() if free else list(tensor.shape) for tensor, free in pairs]
    strides = [[None] * tensor.dim() if free else list(tensor.stride()) for tensor, free in pairs]
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)  # type: ignore[arg-type]
    return guards.check
