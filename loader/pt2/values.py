"""Constants, sizes and tensor descriptions of a .pt2."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from loader.errors import UnsupportedError
from loader.format import expressions
from loader.format.interning import Table
from loader.format.parsing import SreprParser
from loader.pt2 import schema
from loader.records import Arg, Expr, Items, Member, Named, Range, Symbol, TensorInfo, Text, Value

_TENSOR_META = msgspec.json.Decoder(schema.TensorMeta)


def only(union: schema.Union) -> tuple[Any, Any]:
    (item,) = union.items()
    return item


def number(value: float | str) -> Arg:
    """torch writes the floats that JSON lacks as strings."""
    return float(value) if math.isfinite(float(value)) else Named(str(float(value)))


def from_json(value: Any, sequence: Literal["list", "tuple"] = "list") -> Arg:
    if isinstance(value, list):
        return Items(tuple(from_json(item, sequence) for item in value), sequence)
    if isinstance(value, dict):
        if value.get("__enum__"):
            return Member(value["fqn"].replace(":", "."), value["name"], None)
        return Items(tuple(from_json(item) for pair in value.items() for item in pair), "dict")
    return Text(value) if isinstance(value, str) else value


def device_name(device: dict[str, Any]) -> str:
    return device["type"] if device.get("index") is None else f"{device['type']}:{device['index']}"


def named[Name: str](table: Mapping[int, Name], code: int, what: str) -> Name:
    if code not in table:
        raise UnsupportedError(
            f"The {what} with torch's number {code} is unknown. Upgrade loader, from its source."
        )
    return table[code]


class Values:
    def __init__(self) -> None:
        self.table = Table[Value]()
        self._parser = SreprParser()
        self._parsed: dict[str, Expr] = {}
        self._hints: dict[str, int | float] = {}
        self._tensors: dict[bytes, int] = {}

    def expr(self, union: schema.Union) -> Expr:
        kind, value = only(union)
        if kind == "as_int":
            return value
        if kind != "as_expr":
            return self._parser.parse(str(value).replace("Infinity", "inf").replace("NaN", "nan"))
        text = value["expr_str"]
        if text not in self._parsed:
            self._parsed[text] = self._parser.parse(text)
        solved = expressions.linear(self._parsed[text])
        if solved and value.get("hint") and solved[0] not in self._hints:
            symbol, a, b = solved
            _, hint = only(value["hint"])
            self._hints[symbol] = (hint - b) // a if isinstance(hint, int) else (float(hint) - b) / a
        return self._parsed[text]

    def describe(self, meta: schema.TensorMeta) -> TensorInfo:
        device = device_name(meta.device)
        if device.startswith(("cpu", "meta")):
            device = device.partition(":")[0]
        elif ":" not in device:
            device += ":0"
        return TensorInfo(
            named(schema.DTYPES, meta.dtype, "dtype"),
            device,
            tuple(map(self.expr, meta.sizes)),
            tuple(map(self.expr, meta.strides)),
            self.expr(meta.storage_offset),
            meta.requires_grad,
            named(schema.LAYOUTS, meta.layout, "layout"),
        )

    def tensor(self, raw: msgspec.Raw) -> int:
        key = bytes(raw)
        if key not in self._tensors:
            self._tensors[key] = self.table.add(self.describe(_TENSOR_META.decode(key)))
        return self._tensors[key]

    def finish(self, constraints: dict[str, schema.Bounds]) -> tuple[dict[str, Symbol], tuple[Range, ...]]:
        """The symbols and their ranges, once every value has been read."""
        symbols = self._parser.symbols
        for name in constraints:
            if name.isidentifier():
                symbols.setdefault(name, Symbol(None, ("integer",)))
        # A range is keyed by sympy's printed form, which may order terms unlike the sizes that it bounds.
        linear = {expressions.linear(expr): expr for expr in self._parsed.values()}
        ranges = []
        for text, bounds in constraints.items():
            expr = self._parser.parse(text)
            form = expressions.linear(expr)
            if form:
                expr = linear.get(form, expr)
            ranges.append(Range(expr, bounds["min_val"], bounds["max_val"]))
        by_expr = {bounds.expr: bounds for bounds in ranges}
        for name, symbol in symbols.items():
            known = by_expr.get(name, Range(name, None, None))
            lower, upper = known.lower, known.upper
            hint = self._hints.get(name)
            if "positive" in symbol.assumptions and hint is not None:
                # Tracing takes a dynamic size to be at least 2, whatever range the user gave.
                lower = max(lower or 1, min(hint, 2))
            symbols[name] = replace(symbol, hint=hint, lower=lower, upper=upper)
        return dict(sorted(symbols.items())), tuple(ranges)
