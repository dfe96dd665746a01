"""What the rules need to know about operators, and a node's arguments by name."""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from loader.records import Arg, Node, Operator, TensorInfo, references


class Parameter(Struct, frozen=True):
    name: str
    type: str
    default: Arg
    required: bool
    keyword_only: bool
    aliased: bool
    written: bool


class Schema(Struct, frozen=True):
    parameters: tuple[Parameter, ...]
    positions: dict[str, int]
    returns_alias: bool
    pointwise: bool
    composite: bool
    tags: frozenset[str]


class Catalog(Protocol):
    """The installed torch's answers."""

    def schema(self, op: str) -> Schema | None: ...

    def has_kernel(self, op: str, device_type: str, layout: str) -> bool: ...

    def is_autocast(self, op: str, device_type: str) -> bool: ...

    def has_autograd_kernel(self, op: str, device_type: str) -> bool:
        """Whether this kind of device has a kernel of its own in autograd's place."""

    def autocast_dtypes(self, device_type: str) -> Collection[str]: ...

    def can_pin(self) -> bool: ...

    def can_run(self, op: str, device: str, tensors: Mapping[str, TensorInfo], dynamic_size: int) -> bool:
        """Whether this very device runs a vendor's operator, with ``dynamic_size`` for each size that varies."""

    def may_differ(self, device: str) -> bool:
        """Whether the device's kernels may be others than a trace on its type of device saw."""

    def packing(self, device: str) -> str | None:
        """A name for the way in which the device packs quantized weights, if that is known."""


# Higher-order operators that call the operator at this position with the remaining arguments.
_WRAPPERS = {
    "higher_order.auto_functionalized": 0,
    "higher_order.auto_functionalized_v2": 0,
    "higher_order.with_effects": 1,
    "higher_order.out_dtype": 0,
}


@functools.lru_cache(4096)
def packet(op: str) -> str:
    """``add`` for ``aten.add.Tensor``. Operators of other namespaces keep theirs."""
    return op.rpartition(".")[0].removeprefix("aten.") if op.count(".") == 2 else op


def aten(name: str) -> str:
    """The whole name for ``relu`` or ``add.Tensor``."""
    return f"aten.{name}" if "." in name else f"aten.{name}.default"


class BoundCall:
    """A node seen through its operator's schema, also where a higher-order operator wraps the call."""

    def __init__(self, node: Node, catalog: Catalog) -> None:
        self.node, self.op, self._skip = node, node.op, 0
        position = _WRAPPERS.get(node.op)
        inner = node.args[position] if position is not None and position < len(node.args) else None
        if position is not None and isinstance(inner, Operator):
            self.op, self._skip = inner.name, 2 if node.op == "higher_order.out_dtype" else position + 1
        self.schema = catalog.schema(self.op)

    def position(self, name: str) -> int | None:
        index = self.schema.positions.get(name) if self.schema else None
        return index + self._skip if index is not None and index + self._skip < len(self.node.args) else None

    def __contains__(self, name: str) -> bool:
        return self.schema is not None and name in self.schema.positions

    def __getitem__(self, name: str) -> Arg:
        """The argument, or its default; None if the operator has no such parameter."""
        position = self.position(name)
        if position is not None:
            return self.node.args[position]
        if self.schema is None or name not in self:
            return dict(self.node.kwargs).get(name)
        return dict(self.node.kwargs).get(name, self.schema.parameters[self.schema.positions[name]].default)

    def first(self, *names: str) -> Arg:
        """The argument that goes by one of these names."""
        return next((self[name] for name in names if name in self), None)

    def __iter__(self) -> Iterator[tuple[Parameter, Arg]]:
        return ((p, self[p.name]) for p in self.schema.parameters) if self.schema else iter(())

    def set(self, name: str, arg: Arg) -> None:
        node, position = self.node, self.position(name)
        if position is not None:
            self.node = replace(node, args=(*node.args[:position], arg, *node.args[position + 1 :]))
        else:
            self.node = replace(node, kwargs=tuple({**dict(node.kwargs), name: arg}.items()))

    def written(self) -> list[str]:
        """The operands that the call writes to."""
        if self.schema is None or self.node.op.startswith("higher_order.auto_functionalized"):
            return []
        names = [p.name for p in self.schema.parameters if p.written]
        # The schemas of the norms do not own up to their updates.
        updates = "running_mean" in self and self.first("training", "use_input_stats")
        if updates and "functional" not in self.op:
            names += ["running_mean", "running_var"]
        return references([self[name] for name in names]) if names else []
