"""The grammar of size expressions: which functions exist, and how each reads as Python."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from loader.errors import FormatError
from loader.format import limits
from loader.records import Call, Expr, Symbol

_UNARY_MATH = "sqrt cos cosh sin sinh tan tanh asin acos atan exp log log2".split()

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

# In generated code, a part gets a variable once its text is this long; sooner if it is used again.
VARIABLE = "_shared_"
_LONG, _LONG_TO_REPEAT = 300, 60
# Python nests a chain of operators, and recurses on it.
_CHAIN = 50
_DESCRIBED_TERMS = 200


def calls(expr: Expr, known: Container[int] = ()) -> Iterator[Call]:
    """Each call object once, after its arguments. Those whose ``id`` is known are not entered."""
    if not isinstance(expr, Call) or id(expr) in known:
        return
    seen = {id(expr)}
    path = [(expr, iter(expr.args))]
    while path:
        call, remaining = path[-1]
        for arg in remaining:
            if isinstance(arg, Call) and id(arg) not in seen and id(arg) not in known:
                seen.add(id(arg))
                path.append((arg, iter(arg.args)))
                break
        else:
            path.pop()
            yield call


class Fold[T]:
    """A function of expressions that is computed once for each call object, and without recursion.

    ``atom`` gives the result for an integer or a symbol, and ``combine`` for a call from its arguments' results.
    """

    def __init__(self, atom: Callable[[int | str], T], combine: Callable[[Call, list[T]], T]) -> None:
        self._atom, self._combine = atom, combine
        self._results: dict[int, T] = {}
        self._alive: list[Call] = []  # So that no id is used again.

    def __call__(self, expr: Expr) -> T:
        for call in calls(expr, self._results):
            self._results[id(call)] = self._combine(call, [self._result(arg) for arg in call.args])
            self._alive.append(call)
        return self._result(expr)

    def _result(self, expr: Expr) -> T:
        return self._results[id(expr)] if isinstance(expr, Call) else self._atom(expr)


def real(value: float) -> Expr:
    """A float as an exact ratio, which keeps 1.0 and 1 apart."""
    if math.isnan(value):
        return Call("nan")
    if math.isinf(value):
        return Call("oo") if value > 0 else Call("Mul", (-1, Call("oo")))
    return Call("Float", value.as_integer_ratio())


def to_python(expr: Expr, name: Callable[[Any], str]) -> str:
    """One Python expression for a checked expression. ``name`` spells a symbol, or the index of an input.

    Long parts are assigned to variables first, as in ``((_shared_0 := ...), _shared_0 * _shared_0)[-1]``.
    """
    uses = Counter(id(arg) for call in calls(expr) for arg in call.args)
    assignments: list[str] = []

    def combine(call: Call, args: list[str]) -> str:
        text = _spell_call(call, args, name)
        if call is expr or len(text) < (_LONG_TO_REPEAT if uses[id(call)] > 1 else _LONG):
            return text
        variable = f"{VARIABLE}{len(assignments)}"
        assignments.append(f"({variable} := {text})")
        return variable

    result = Fold(lambda atom: _spell_atom(atom, name), combine)(expr)
    return f"({', '.join(assignments)}, {result})[-1]" if assignments else result


def describe(expr: Expr, name: Callable[[Any], str] = str) -> str:
    """A checked expression for a person to read. What is past the first few hundred terms reads as dots."""
    remaining = _DESCRIBED_TERMS

    def spell(part: Expr) -> str:
        nonlocal remaining
        remaining -= 1
        if not isinstance(part, Call):
            return _spell_atom(part, name)
        if remaining <= 0:
            return "..."
        args = []
        for arg in part.args:
            if remaining <= 0 and part.function in _VARIADIC:
                args.append("...")
                break
            args.append(spell(arg))
        return _spell_call(part, args, name)

    text = spell(expr)
    return text[1:-1] if text.startswith("(") else text


def _spell_atom(atom: int | str, name: Callable[[Any], str]) -> str:
    if isinstance(atom, str):
        return name(atom)
    return str(atom) if atom >= 0 else f"({atom})"


def _spell_call(call: Call, args: list[str], name: Callable[[Any], str]) -> str:
    function = call.function
    if function in INPUT_PROPERTIES:
        return INPUT_PROPERTIES[function].format(name(call.args[0]), *call.args[1:])
    if function in _VARIADIC:
        opening, separator = _VARIADIC[function]
        while opening == "(" and len(args) > _CHAIN:
            args = [f"({separator.join(args[i : i + _CHAIN])})" for i in range(0, len(args), _CHAIN)]
        return opening + separator.join(args) + ")"
    if function == "Piecewise":
        return "(" + "".join(f"{v} if {c} else " for v, c in zip(args[::2], args[1::2], strict=True)) + "0)"
    if function in _PAIRED:
        return f"{function}({', '.join(args)})"
    return _FIXED[function].format(*args)


def atoms(expr: Expr) -> list[Any]:
    """The symbols and input indices that the expression mentions, each once."""
    found: list[Expr] = [expr] if isinstance(expr, str) else []
    for call in calls(expr):
        if call.function in INPUT_PROPERTIES:
            found.append(call.args[0])
        else:
            found += [arg for arg in call.args if isinstance(arg, str)]
    return list(dict.fromkeys(found))


def linear(expr: Expr) -> tuple[str, int, int] | None:
    """``(symbol, a, b)`` if the expression is ``a * symbol + b``, as derived dimensions are."""
    a, b = 1, 0
    for _ in range(limits.TREE.depth + 1):
        if isinstance(expr, str):
            return expr, a, b
        if not isinstance(expr, Call) or expr.function not in ("Add", "Mul") or len(expr.args) != 2:
            break
        number, rest = expr.args if isinstance(expr.args[0], int) else expr.args[::-1]
        if not isinstance(number, int) or not number:
            break
        if expr.function == "Add":
            b += a * number
        else:
            a *= number
        expr = rest
    return None


def measurer() -> Fold[limits.Extent]:
    """Gives the extent of an expression, and refuses one that is past the limits."""
    single = limits.Extent(1, 0, 0)

    def combine(call: Call, args: list[limits.Extent]) -> limits.Extent:
        if not args or (call.function in INPUT_PROPERTIES and all(arg is single for arg in args)):
            return single
        extent = limits.Extent(
            terms=1 + sum(arg.terms for arg in args),
            depth=1 + max(arg.depth for arg in args),
            arguments=max(len(args), *(arg.arguments for arg in args)),
        )
        extent.check(limits.EXPRESSION)
        return extent

    return Fold(lambda _: single, combine)


def check_all(exprs: Iterable[Expr], symbols: Mapping[str, Symbol], inputs: int = 0) -> None:
    """Refuse what is outside the grammar, or would take long to evaluate."""

    def atom_bits(atom: int | str) -> int:
        if isinstance(atom, int):
            limits.check(atom.bit_length(), 1100, "The number of bits of an integer")
            return atom.bit_length()
        if atom not in symbols:
            raise FormatError(f"An expression uses the undeclared symbol {atom!r}.")
        hint = symbols[atom].hint
        return hint.bit_length() if isinstance(hint, int) else 4

    def call_bits(call: Call, widths: list[int]) -> int:
        if not _well_formed(call, inputs):
            raise FormatError(
                f"{call.function!r} with {len(call.args)} arguments is not in the grammar of sizes."
            )
        width = _width(call.function, widths)
        limits.check(width, limits.EXPRESSION_BITS, "The number of bits that an expression can reach")
        return width

    measure, bits = measurer(), Fold(atom_bits, call_bits)
    for expr in exprs:
        measure(expr)
        bits(expr)


def check_repetition(exprs: Iterable[Expr]) -> None:
    """Refuse expressions that share so much that code for each of them would be far larger than the file."""
    seen: set[int] = set()
    repeated = 0
    for expr in exprs:
        for call in calls(expr):
            if id(call) in seen:
                repeated += len(call.args)
            seen.add(id(call))
        limits.check(repeated, limits.REPEATED_TERMS, "The number of terms that the input checks repeat")


def _width(function: str, widths: list[int]) -> int:
    """About how many bits a result has, given those of the arguments."""
    if function in INPUT_PROPERTIES:
        return 4
    if function in ("Pow", "PowByNatural", "FloatPow", "LShift", "RShift", "RoundDecimal"):
        return max(widths[0], 1) << min(widths[1], 32)
    if function in ("Float", "Rational"):
        return max(widths[0] - widths[1], 0) + 1
    if function in ("OpaqueUnaryFn_exp", "OpaqueUnaryFn_cosh", "OpaqueUnaryFn_sinh"):
        return 2 << min(widths[0], 32)
    return sum(widths) if function == "Mul" else max(widths, default=0) + 1


def _well_formed(call: Call, inputs: int) -> bool:
    function, args = call.function, call.args
    if function in _VARIADIC:
        return len(args) >= 2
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
