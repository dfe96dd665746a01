"""Tensor subclasses, by their flatten protocol."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from loader.bridge.classes import find_class, qualified
from loader.bridge.literals import from_arg, to_arg
from loader.errors import UnsupportedError, bullets
from loader.records import Arg, Program, WrapperInfo, operands, references, value_of

INNER_ACCESS = "export.access_subclass_inner_tensor.default"
_Identity = tuple[str, Arg, torch.dtype]
is_wrapper = is_traceable_wrapper_subclass


class WrapperStandIn(torch.Tensor):
    """Holds the parts of a subclass that the process lacks, for a graph that only ever takes them out."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    _parts: dict[str, torch.Tensor]
    _identity: _Identity

    def __tensor_flatten__(self) -> tuple[list[str], _Identity]:
        return list(self._parts), self._identity

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, torch.Tensor], identity: _Identity, sizes: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        device = next(iter(parts.values())).device
        self = torch.Tensor._make_wrapper_subclass(
            WrapperStandIn, sizes, strides, dtype=identity[2], device=device
        )
        self._parts, self._identity = parts, identity
        return self

    def __getattr__(self, name: str) -> torch.Tensor:
        if name not in vars(self).get("_parts", ()):
            raise AttributeError(name)
        return self._parts[name]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WrapperStandIn({self._identity[0]!r}, {self._parts})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: object, args: Any = (), kwargs: object = None) -> object:  # type: ignore[override]
        self = next(arg for arg in args if isinstance(arg, cls))
        if op not in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            raise UnsupportedError(
                f"{op} needs the class {self._identity[0]!r}. Import its library before loading."
            )
        parts = {name: op(part) for name, part in self._parts.items()}
        return cls.__tensor_unflatten__(parts, self._identity, self.shape, self.stride())


def take_apart(tensor: Any) -> tuple[str, Arg, dict[str, torch.Tensor]]:
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    if isinstance(tensor, WrapperStandIn):
        return context[0], context[1], parts
    return qualified(type(tensor)), to_arg(context), parts


def _find(name: str) -> Any:
    return find_class(name, torch.Tensor, lambda cls: hasattr(cls, "__tensor_unflatten__"))


def put_together(
    name: str,
    context: Arg,
    parts: dict[str, Any],
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    cls = _find(name)
    if cls is None:
        return WrapperStandIn.__tensor_unflatten__(parts, (name, context, dtype), sizes, strides)
    return cls.__tensor_unflatten__(parts, from_arg(context), torch.Size(sizes), tuple(strides))


def require_classes(program: Program) -> None:
    """A subclass that the graph computes with, and not just takes apart, needs its own code."""
    absent = {cls for cls in {v.cls for v in program.values if type(v) is WrapperInfo} if _find(cls) is None}
    if not absent:
        return
    nodes = program.graph.nodes
    used = {name for node in nodes if node.op != INNER_ACCESS for name in operands(node)}
    used.update(references([program.graph.result]))
    values = (value_of(program, node) for node in nodes if node.name in used)
    if needed := absent.intersection(value.cls for value in values if type(value) is WrapperInfo):
        raise UnsupportedError(
            f"The program computes with tensor subclasses that are not imported:{bullets(sorted(needed))}\n"
            "Import their libraries before loading, or save the program after run_decompositions()."
        )
