"""Python and torch constants to and from their records."""

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, cast

import torch

from loader.bridge import operators
from loader.bridge.classes import find_class, qualified
from loader.errors import UnsupportedError
from loader.records import Arg, Device, Instance, Items, Member, Named, Operator, Text
from loader.weights.memory import name_of

_SPECIAL = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan, "ellipsis": Ellipsis}
_CONTAINERS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "size": torch.Size,
    "bytes": bytes,
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "slice": lambda items: slice(*items),
    "complex": lambda items: complex(*items),
}


class MemberStandIn:
    """A member of an enum that the process lacks. It equals the real member, should that turn up."""

    def __init__(self, record: Member) -> None:
        self.__record__, self.name, self.value = record, record.name, from_arg(record.value)

    def __eq__(self, other: object) -> bool:
        cls = other.__record__.cls if isinstance(other, MemberStandIn) else qualified(type(other))
        return cls == self.__record__.cls and getattr(other, "name", None) == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<{self.__record__.cls}.{self.name}>"


class InstanceStandIn:
    """An instance of a dataclass that the process lacks."""

    def __init__(self, record: Instance) -> None:
        self.__record__ = record

    def __getattr__(self, name: str) -> Any:
        fields = dict(self.__record__.fields) if name != "__record__" else {}
        if name.startswith("__") or name not in fields:
            raise AttributeError(name)
        return from_arg(fields[name])

    def __eq__(self, other: object) -> bool:
        comparable = isinstance(other, InstanceStandIn) or dataclasses.is_dataclass(other)
        return comparable and to_arg(other) == self.__record__

    def __hash__(self) -> int:
        return hash(self.__record__)


def is_negative_number(node: torch.fx.Node) -> bool:
    """Whether this is a node that loading made of a literal, to keep fx from misprinting it."""
    return node.target is operator.neg and isinstance(node.args[0], int | float)


def to_arg(value: Any) -> Arg:
    kind = type(value)
    if kind is torch.fx.Node:
        return to_arg(-value.args[0]) if is_negative_number(value) else value.name
    if value is None or kind is int or kind is bool:
        return value
    if isinstance(value, list | tuple):
        items = tuple([to_arg(item) for item in value])
        if kind is torch.Size:
            return Items(items, "size")
        return Items(items, "list" if isinstance(value, list) else "tuple")
    if isinstance(value, enum.Enum):
        return Member(qualified(kind), value.name, _member_value(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else Named(str(float(value)))
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str):
        return Text(str(value))
    if kind in (torch.dtype, torch.layout, torch.memory_format):
        return Named(name_of(value))
    if kind is torch.device:
        return Device(str(value))
    return _rare_to_arg(value)


def _member_value(member: enum.Enum) -> Arg:
    try:
        return to_arg(member.value)
    except UnsupportedError:
        return None


def _rare_to_arg(value: Any) -> Arg:
    if isinstance(value, dict):
        return Items(tuple(to_arg(item) for pair in value.items() for item in pair), "dict")
    if isinstance(value, slice):
        return Items(tuple(map(to_arg, (value.start, value.stop, value.step))), "slice")
    if isinstance(value, complex):
        return Items((to_arg(value.real), to_arg(value.imag)), "complex")
    if isinstance(value, bytes):
        return Items(tuple(value), "bytes")
    if value is Ellipsis:
        return Named("ellipsis")
    if isinstance(value, torch._ops.OpOverload):
        return Operator(operators.name_of(value))
    if isinstance(value, MemberStandIn | InstanceStandIn):
        return value.__record__
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = tuple(
            (field.name, to_arg(getattr(value, field.name))) for field in dataclasses.fields(value)
        )
        return Instance(qualified(type(value)), fields)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and not value.node.expr.free_symbols:
        return value.node.pytype(value.node.expr)
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return to_arg(value.item())
    raise UnsupportedError(f"an object of the class {qualified(type(value))}")


def from_arg(arg: Arg, nodes: Any = None) -> Any:
    """``nodes`` maps names to what references stand for."""
    if type(arg) is str:
        return nodes[arg]
    if arg is None or isinstance(arg, int | float):
        return arg
    if type(arg) is Items:
        return _CONTAINERS[arg.kind]([from_arg(item, nodes) for item in arg.items])
    if type(arg) is Named:
        return _named(arg.name)
    if type(arg) is Text:
        return arg.value
    if type(arg) is Device:
        return device(arg.name)
    if type(arg) is Operator:
        return operators.resolve(arg.name)
    return _member(arg) if isinstance(arg, Member) else _instance(cast(Instance, arg))


def device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise UnsupportedError(
            f"torch knows no device {name}. Import its backend, or pass a map_location."
        ) from None


@functools.cache
def _named(name: str) -> Any:
    if name not in _SPECIAL and name not in vars(torch):
        raise UnsupportedError(f"torch {torch.__version__} has no {name}. Upgrade torch.")
    return _SPECIAL[name] if name in _SPECIAL else vars(torch)[name]


def _member(record: Member) -> Any:
    cls: Any = find_class(record.cls, enum.Enum, lambda cls: record.name in cls.__members__)
    return cls.__members__[record.name] if cls else MemberStandIn(record)


def _instance(record: Instance) -> Any:
    def is_plain_data(cls: type) -> bool:
        names = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else None
        return (
            names == [name for name, _ in record.fields]
            and not hasattr(cls, "__del__")
            and cls.__new__ is object.__new__
        )

    cls = find_class(record.cls, object, is_plain_data)
    if cls is None:
        return InstanceStandIn(record)
    # The constructor is not run: a file does not get to call code.
    instance: Any = object.__new__(cls)
    for name, arg in record.fields:
        object.__setattr__(instance, name, from_arg(arg))
    return instance
