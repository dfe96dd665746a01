"""What tracing saw, as records: fake tensors, symbolic numbers and their sympy expressions."""

import math
from typing import Any, cast

import torch
from torch.export import graph_signature

from loader import records
from loader.bridge import wrappers
from loader.bridge.literals import to_arg
from loader.errors import UnsupportedError
from loader.format import expressions
from loader.format.interning import Table
from loader.passes.devices.mapping import canonical
from loader.records import Call, Expr, Value
from loader.weights.memory import name_of

_SYMBOLIC: dict[type, Any] = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
_CONSTANTS = {"BooleanTrue": Call("true"), "BooleanFalse": Call("false"), "NaN": Call("nan")}
_CONSTANTS |= dict.fromkeys(("Infinity", "IntInfinity"), Call("oo"))
_CONSTANTS |= dict.fromkeys(("NegativeInfinity", "NegativeIntInfinity"), Call("Mul", (-1, Call("oo"))))


def _bound(limit: Any) -> int | float | None:
    if isinstance(limit, int) or limit.is_Integer:
        return int(limit)
    return float(limit) if getattr(limit, "is_Float", False) and math.isfinite(limit) else None


class ValueRecorder:
    def __init__(self) -> None:
        self.table = Table[Value]()
        self.symbols: dict[str, records.Symbol] = {}
        self._expressions: dict[Any, Expr] = {}
        self._calls: dict[Any, Call] = {}
        self._shape_env: Any = None

    def add(self, value: object) -> int:
        return self.table.add(self._value(value))

    def range(self, expr: Any, bounds: Any) -> records.Range:
        return records.Range(self._expr(expr), _bound(bounds.lower), _bound(bounds.upper))

    def _value(self, value: Any) -> Value:
        if isinstance(value, torch.Tensor):
            if value.is_nested:
                raise UnsupportedError("a nested tensor")
            strided = value.layout == torch.strided
            info = records.TensorInfo(
                name_of(value.dtype),
                canonical(str(value.device)),
                tuple([self._size(size) for size in value.shape]),
                tuple([self._size(stride) for stride in value.stride()]) if strided else (),
                self._size(value.storage_offset()) if strided else 0,
                value.requires_grad,
                cast(records.Layout, name_of(value.layout)),
            )
            if not wrappers.is_wrapper(value):
                return info
            cls, context, parts = wrappers.take_apart(value)
            return records.WrapperInfo(
                info, cls, context, tuple((name, self._value(t)) for name, t in parts.items())
            )
        if type(value) in _SYMBOLIC:
            return records.Symbolic(_SYMBOLIC[type(value)], self._size(value))
        if isinstance(value, list | tuple):
            return records.Group(
                tuple(map(self._value, value)), "list" if isinstance(value, list) else "tuple"
            )
        is_object = isinstance(value, graph_signature.CustomObjArgument | torch.Generator)
        if is_object or hasattr(value, "real_obj"):
            return records.GeneratorInfo()
        return records.Constant(to_arg(value))

    def _size(self, size: Any) -> Expr:
        if type(size) is int:
            return size
        node = size.node
        if node._expr not in self._expressions:
            self._shape_env = node.shape_env
            self._expressions[node._expr] = self._expr(node.expr)
        return self._expressions[node._expr]

    def _expr(self, expr: Any) -> Expr:
        function = type(expr).__name__
        if isinstance(expr, int) or (getattr(expr, "is_Integer", False) and function not in _CONSTANTS):
            return int(expr)
        if function in _CONSTANTS:
            return _CONSTANTS[function]
        if expr.is_Symbol:
            return self._symbol(expr)
        if getattr(expr, "is_Float", False):
            return expressions.real(float(expr))
        if getattr(expr, "is_Rational", False):
            return Call("Rational", (expr.p, expr.q))
        if function not in expressions.FUNCTIONS:
            raise UnsupportedError(f"the size expression {expr}")
        if expr not in self._calls:
            args = (
                [part for pair in expr.args for part in pair.args] if function == "Piecewise" else expr.args
            )
            self._calls[expr] = Call(function, tuple(map(self._expr, args)))
        return self._calls[expr]

    def _symbol(self, symbol: Any) -> str:
        if symbol.name not in self.symbols:
            env = self._shape_env
            hint = env.backed_var_to_val.get(symbol) if env else None
            bounds = env.var_to_range.get(symbol) if env else None
            stated = symbol._assumptions_orig
            self.symbols[symbol.name] = records.Symbol(
                None if hint is None else _bound(hint),
                tuple(name for name in records.ASSUMPTIONS if stated.get(name)),
                *((_bound(bounds.lower), _bound(bounds.upper)) if bounds else ()),
            )
        return symbol.name
