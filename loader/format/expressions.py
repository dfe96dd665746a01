"""The grammar of size expressions: which functions exist, and how each reads as Python."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from loader.errors import FormatError
from loader.format import limits
from loader.records import Call, Expr, Symbol

_UNARY_MATH = (
    "sqrt",
    "cos",
    "cosh",
    "sin",
    "sinh",
    "tan",
    "tanh",
    "asin",
    "acos",
    "atan",
    "exp",
    "log",
    "log2",
)

# Functions take their names from sympy and torch. These two tables are the whole grammar.
# Any number of arguments, as (opening, separator):
_VARIADIC = {
    "Add": ("(", " + "),
    "Mul": ("(", " * "),
    "And": ("(", " and "),
    "Or": ("(", " or "),
    "Max": ("max(", ", "),
    "Min": ("min(", ", "),
}
# A fixed number of arguments, as a template:
_FIXED = {
    "true": "True",
    "false": "False",
    "oo": "math.inf",
    "nan": "math.nan",
    "Not": "(not {0})",
    "Abs": "abs({0})",
    "Identity": "{0}",
    "ToFloat": "torch.sym_float({0})",
    "TruncToFloat": "torch.sym_float(math.trunc({0}))",
    "TruncToInt": "math.trunc({0})",
    "RoundToInt": "round({0})",
    "RoundDecimal": "round({0}, {1})",
    "Where": "({1} if {0} else {2})",
    "ModularIndexing": "(({0} // {1}) % {2})",
    "CeilDiv": "(-(-{0} // {1}))",
    **dict.fromkeys(("floor", "FloorToInt"), "math.floor({0})"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "math.ceil({0})"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "({0} // {1})"),
    **dict.fromkeys(("Mod", "PythonMod"), "({0} % {1})"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "({0} ** {1})"),
    **dict.fromkeys(("Rational", "Float", "IntTrueDiv", "FloatTrueDiv"), "({0} / {1})"),
    "LShift": "({0} << {1})",
    "RShift": "({0} >> {1})",
    "BitwiseFn_bitwise_and": "({0} & {1})",
    "BitwiseFn_bitwise_or": "({0} | {1})",
    "BitwiseFn_bitwise_xor": "({0} ^ {1})",
    "Equality": "({0} == {1})",
    "Unequality": "({0} != {1})",
    "StrictLessThan": "({0} < {1})",
    "LessThan": "({0} <= {1})",
    "StrictGreaterThan": "({0} > {1})",
    "GreaterThan": "({0} >= {1})",
    **{f"OpaqueUnaryFn_{name}": f"math.{name}({{0}})" for name in _UNARY_MATH},
}
# Guards only: a property of the input leaf whose index is the first argument.
INPUT_PROPERTIES = {
    "input": "{0}",
    "size": "{0}.size()[{1}]",
    "stride": "{0}.stride()[{1}]",
    "storage_offset": "{0}.storage_offset()",
}
# Piecewise takes value, condition, value, condition and so on; the other takes sizes, then strides.
_PAIRED = ("Piecewise", "IsNonOverlappingAndDenseIndicator")
_TEMPLATES = _FIXED | INPUT_PROPERTIES
_ARITY = {name: sum(f"{{{i}}}" in template for i in range(3)) for name, template in _TEMPLATES.items()}
FUNCTIONS = frozenset((*_VARIADIC, *_FIXED, *_PAIRED))


def real(value: float) -> Expr:
    """A float as an exact ratio, which keeps 1.0 and 1 apart."""
    if math.isnan(value):
        return Call("nan")
    if math.isinf(value):
        return Call("oo") if value > 0 else Call("Mul", (-1, Call("oo")))
    return Call("Float", value.as_integer_ratio())


def to_python(expr: Expr, name: Callable[[Any], str]) -> str:
    """Python source for a checked expression. ``name`` spells a symbol, or the index of an input."""
    if isinstance(expr, int):
        return str(expr) if expr >= 0 else f"({expr})"
    if isinstance(expr, str):
        return name(expr)
    function = expr.function
    if function in INPUT_PROPERTIES:
        return INPUT_PROPERTIES[function].format(name(expr.args[0]), *expr.args[1:])
    args = [to_python(arg, name) for arg in expr.args]
    if function in _VARIADIC:
        opening, separator = _VARIADIC[function]
        return opening + separator.join(args) + ")"
    if function == "Piecewise":
        return "(" + "".join(f"{v} if {c} else " for v, c in zip(args[::2], args[1::2], strict=True)) + "0)"
    if function in _PAIRED:
        return f"{function}({', '.join(args)})"
    return _FIXED[function].format(*args)


def describe(expr: Expr, name: Callable[[Any], str] = str) -> str:
    """The expression for a person to read."""
    text = to_python(expr, name)
    return text[1:-1] if text.startswith("(") else text


def atoms(expr: Expr) -> list[Any]:
    """The symbols and input indices that the expression mentions."""
    if isinstance(expr, Call):
        if expr.function in INPUT_PROPERTIES:
            return [expr.args[0]]
        return [atom for arg in expr.args for atom in atoms(arg)]
    return [expr] if isinstance(expr, str) else []


def linear(expr: Expr) -> tuple[str, int, int] | None:
    """``(symbol, a, b)`` if the expression is ``a * symbol + b``, as derived dimensions are."""
    if isinstance(expr, str):
        return expr, 1, 0
    if not isinstance(expr, Call) or expr.function not in ("Add", "Mul") or len(expr.args) != 2:
        return None
    number, rest = expr.args if isinstance(expr.args[0], int) else expr.args[::-1]
    if not isinstance(number, int) or not number or (inner := linear(rest)) is None:
        return None
    symbol, a, b = inner
    return (symbol, a, b + number) if expr.function == "Add" else (symbol, a * number, b * number)


def check(expr: Expr, symbols: Mapping[str, Symbol], inputs: int = 0) -> None:
    """Refuse what is outside the grammar, or would take long to evaluate."""
    terms = 0

    def bits(expr: Expr, depth: int) -> int:
        nonlocal terms
        terms += 1
        limits.check(terms, limits.EXPRESSION_TERMS, "The number of terms in an expression")
        limits.check(depth, limits.EXPRESSION_DEPTH, "The depth of an expression")
        if isinstance(expr, int):
            limits.check(expr.bit_length(), 1100, "The number of bits of an integer")
            return expr.bit_length()
        if isinstance(expr, str):
            if expr not in symbols:
                raise FormatError(f"An expression uses the undeclared symbol {expr!r}.")
            hint = symbols[expr].hint
            return hint.bit_length() if isinstance(hint, int) else 4
        if not _well_formed(expr, inputs):
            raise FormatError(
                f"{expr.function!r} with {len(expr.args)} arguments is not in the grammar of sizes."
            )
        if expr.function in INPUT_PROPERTIES:
            return 4
        widths = [bits(arg, depth + 1) for arg in expr.args]
        if expr.function in ("Pow", "PowByNatural", "FloatPow", "LShift", "RShift", "RoundDecimal"):
            width = max(widths[0], 1) << min(widths[1], 32)
        elif expr.function in ("Float", "Rational"):
            width = max(widths[0] - widths[1], 0) + 1
        elif expr.function in ("OpaqueUnaryFn_exp", "OpaqueUnaryFn_cosh", "OpaqueUnaryFn_sinh"):
            width = 2 << min(widths[0], 32)
        else:
            width = sum(widths) if expr.function == "Mul" else max(widths, default=0) + 1
        limits.check(width, limits.EXPRESSION_BITS, "The number of bits that an expression can reach")
        return width

    bits(expr, 0)


def _well_formed(call: Call, inputs: int) -> bool:
    function, args = call.function, call.args
    if function in _VARIADIC:
        return 2 <= len(args) <= 500
    if function in _PAIRED:
        return len(args) % 2 == 0 and 0 < len(args) <= 2 * limits.DIMENSIONS
    if _ARITY.get(function) != len(args):
        return False
    if function in INPUT_PROPERTIES:
        bounds = zip(args, (inputs, limits.DIMENSIONS), strict=False)
        return all(isinstance(arg, int) and 0 <= arg < bound for arg, bound in bounds)
    if function in ("Float", "Rational"):
        return isinstance(args[0], int) and isinstance(args[1], int) and args[1] > 0
    return True
