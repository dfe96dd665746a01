"""Expressions as sympy objects. Importing this module imports sympy."""

from collections.abc import Mapping
from typing import Any

import sympy
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from loader.errors import UnsupportedError
from loader.format.expressions import Fold
from loader.records import Call, Expr, Range, Symbol

_CONSTANTS = {"true": sympy.true, "false": sympy.false, "oo": sympy.oo, "nan": sympy.nan}


class Expressions:
    def __init__(self, symbols: Mapping[str, Symbol]) -> None:
        self.symbols = {
            name: sympy.Symbol(name, **dict.fromkeys(s.assumptions, True)) for name, s in symbols.items()
        }
        self._fold = Fold(self._atom, self._call)

    def __call__(self, expr: Expr) -> sympy.Basic:
        return self._fold(expr)

    def _atom(self, atom: int | str) -> sympy.Basic:
        return sympy.Integer(atom) if isinstance(atom, int) else self.symbols[atom]

    def _call(self, call: Call, made: list[sympy.Basic]) -> sympy.Basic:
        name = call.function
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name == "Float":
            return sympy.Float(int(made[0]) / int(made[1]))
        if name == "Add" and _is_sum_in_order(call):
            # The offset of each part of a split sums all earlier parts, and sympy would sort each such sum anew.
            return sympy.Add._from_args(tuple(made), is_commutative=True)
        if name == "Piecewise":
            return sympy.Piecewise(*zip(made[::2], made[1::2], strict=True))
        # The audit has checked the name against the grammar. Where both have a function, torch's is meant.
        function = vars(functions).get(name) or vars(sympy).get(name)
        if function is None:
            raise UnsupportedError(f"This torch has no function {name} of sizes. Upgrade torch.")
        return function(*made)


def _is_sum_in_order(call: Call) -> bool:
    """Whether the terms are distinct symbols in the order of their names, which is sympy's own form."""
    names = [arg for arg in call.args if isinstance(arg, str)]
    return len(names) == len(call.args) > 1 and names == sorted(set(names))


def value_range(bounds: Range | Symbol, expr: sympy.Basic) -> ValueRanges[Any]:
    number, infinity = (sympy.Integer, int_oo) if expr.is_integer else (sympy.Float, sympy.oo)
    lower, upper = bounds.lower, bounds.upper
    return ValueRanges(
        -infinity if lower is None else number(lower), infinity if upper is None else number(upper)
    )
