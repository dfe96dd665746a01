"""A place where the graph calls whatever stands for a layer, and checks that it can go on with the result."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from loader.bridge import lone, pytrees
from loader.errors import InputError, printable
from loader.module.assumptions import Expected
from loader.module.inputs import Unpacker
from loader.module.layers import Layer
from loader.module.parts import CALLS, Parts, Pending
from loader.passes.boundaries import Boundary, unclear
from loader.passes.calls import packet
from loader.passes.devices import layout
from loader.passes.scopes import is_torchs
from loader.records import Expr, Program, TensorInfo, Tree, operands, tensor_infos
from loader.weights.memory import name_of

# No size of their operand can be among the arguments of these.
_ANY_SHAPE = frozenset(
    """operator.getitem linear softmax _softmax log_softmax _log_softmax argmax dropout dropout_ relu relu_ gelu silu
    sigmoid tanh clone detach alias contiguous to _to_copy _assert_tensor_metadata""".split()
)


class Site:
    outer: Program
    """The program that this call is in."""

    def __init__(self, parts: Parts, method: str, boundary: Boundary, base: str) -> None:
        self._parts, self._method, self._boundary = parts, method, boundary
        self._path = boundary.call.path
        self._names = self._path.removeprefix(f"{base}.").split(".") if base else self._path.split(".")
        self._spec = pytrees.to_spec(boundary.signature.in_tree)
        index = parts.methods[method].index
        values = {name: index.value(name) for name in boundary.made}
        self._infos = {name: value for name, value in values.items() if type(value) is TensorInfo}
        # For each size, the argument and the dimension that have it.
        self._sizes: dict[Expr, tuple[int, int]] = {}
        for position, arg in enumerate(boundary.arguments):
            if type(arg) is not str:
                continue
            for info in tensor_infos(index.value(arg)):
                self._sizes.update({size: (position, dim) for dim, size in enumerate(info.sizes)})
        self._expected = {name: Expected(0, name, info, index.program) for name, info in self._infos.items()}

    def __call__(self, module: Any, *values: Any) -> list[Any]:
        boundary, count = self._boundary, len(self._boundary.arguments)
        for name in self._names:
            module = module._modules[name]
        if not isinstance(module, Layer) and not boundary.is_recorded:
            self._require_one_argument(module)
        args, kwargs = pytrees.unflatten(list(values[:count]), self._spec)
        before = CALLS.pending
        CALLS.pending = Pending(self._parts, self._method, boundary, module, values[count:])
        try:
            result = module(*args, **kwargs)
        finally:
            CALLS.pending = before
        leaves = self._leaves(result)
        for position, arg in enumerate(boundary.results):
            if arg in boundary.made:
                leaves[position] = self._checked(str(arg), lone.plain(leaves[position]), values)
            elif type(arg) is str and arg in boundary.arguments:
                if leaves[position] is not values[boundary.arguments.index(arg)]:
                    raise unclear(
                        self._path, "it returned an input as it was, so the graph cannot take another"
                    )
        return leaves

    def _require_one_argument(self, module: torch.nn.Module) -> None:
        """The original may have been given more, which the replacement would miss."""
        if not self._boundary.sides and is_torchs(self._boundary.call.cls):
            return
        is_blind = bool(self._boundary.sides) and not any(isinstance(m, Layer) for m in module.modules())
        if _named_parameters(type(module).forward) > 1 or (
            is_blind and any(True for _ in module.parameters())
        ):
            raise unclear(self._path, "its replacement may need arguments other than the first")

    def _leaves(self, result: object) -> list[Any]:
        if self._boundary.is_recorded:
            return _opened(result, self._boundary.signature.out_tree, f"The output of {self._path}")
        tensors = [leaf for leaf in pytrees.flatten(result)[0] if isinstance(leaf, torch.Tensor)]
        if len(tensors) != 1:
            raise unclear(self._path, f"it now returns {len(tensors)} tensors, of which the graph uses one")
        return tensors

    def _checked(self, name: str, value: Any, given: Sequence[Any]) -> Any:
        if name not in self._infos:
            return value
        sizes, expected = self._infos[name].sizes, self._expected[name]
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f"{printable(self._path)} must return a tensor, and returned a {type(value).__name__}."
            )
        wanted = [size if isinstance(size, int) else self._size(size, given) for size in sizes]
        fits = value.dim() == len(wanted) and all(
            b is None or a == b for a, b in zip(value.shape, wanted, strict=True)
        )
        if fits and (value.dtype == expected.dtype or torch.is_autocast_enabled(value.device.type)):
            is_in_place = not self._minds_strides or not expected.is_dense or expected.has_strides(value)
            return value if is_in_place else expected.laid_out(value, False)
        if not self._takes_any_shape(name):
            shape = ", ".join("*" if size is None else str(size) for size in wanted)
            raise InputError(
                f"{printable(self._path)} returned {name_of(value.dtype)} {list(value.shape)}, and the graph after "
                f"it was exported for {name_of(expected.dtype)} [{shape}]. Replace the layers that follow it too."
            )
        return value

    def _size(self, size: Expr, given: Sequence[Any]) -> int | None:
        if size not in self._sizes:
            return None
        position, dim = self._sizes[size]
        return given[position].shape[dim] if dim < given[position].dim() else None

    @functools.cached_property
    def _minds_strides(self) -> bool:
        return any(map(layout.needs_strides, {node.op for node in self.outer.graph.nodes}))

    def _takes_any_shape(self, name: str) -> bool:
        """Whether only layers, which check their own inputs, and indifferent operators follow."""
        reached = {name}
        for node in self.outer.graph.nodes:
            if not reached.isdisjoint(operands(node)) and not node.op.startswith("layer."):
                if packet(node.op) not in _ANY_SHAPE:
                    return False
                reached.add(node.name)
        return True


@functools.lru_cache(64)
def _named_parameters(forward: Callable[..., object]) -> int:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return sum(
        parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters
    )


def _opened(value: object, tree: Tree, path: str) -> list[Any]:
    if tree.kind == "leaf":
        return [value]
    children = zip(Unpacker(tree, path).children(value), tree.children, strict=True)
    return [leaf for child, inner in children for leaf in _opened(child, inner, path)]
