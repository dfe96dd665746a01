"""Read the expressions that torch keeps as text. They are parsed, and never evaluated."""

import ast
import math
import re

from loader.errors import FormatError
from loader.format import expressions, limits, trees
from loader.records import ASSUMPTIONS, Call, Expr, Signature, Symbol, Tree

_OPERATORS: dict[type, str] = {
    ast.Add: "Add",
    ast.Mult: "Mul",
    ast.FloorDiv: "FloorDiv",
    ast.Mod: "PythonMod",
    ast.Div: "FloatTrueDiv",
    ast.Pow: "Pow",
    ast.LShift: "LShift",
    ast.RShift: "RShift",
    ast.BitAnd: "BitwiseFn_bitwise_and",
    ast.BitOr: "BitwiseFn_bitwise_or",
    ast.BitXor: "BitwiseFn_bitwise_xor",
    ast.Eq: "Equality",
    ast.NotEq: "Unequality",
    ast.Lt: "StrictLessThan",
    ast.LtE: "LessThan",
    ast.Gt: "StrictGreaterThan",
    ast.GtE: "GreaterThan",
    ast.And: "And",
    ast.Or: "Or",
}
_MEMBER = re.compile(r"(?<=\[)<(\w+)\.(\w+): [^<>]{0,200}>(?=\])")
_SPELLINGS = {
    **{"max": "Max", "min": "Min", "abs": "Abs", "float": "ToFloat", "int": "TruncToInt", "not": "Not"},
    **{"floor": "floor", "ceil": "ceiling", "trunc": "TruncToInt", "round": "RoundToInt", "ite": "Where"},
    **{"Eq": "Equality", "Ne": "Unequality", "inf": "oo", "int_oo": "oo"},
}


class _Parser:
    """Python's operators and calls, which guards and sympy's ``srepr`` have in common."""

    def parse(self, text: str) -> Expr:
        limits.check(len(text), 50 * limits.EXPRESSION_TERMS, "The length of an expression")
        try:
            return self.convert(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, RecursionError, MemoryError):
            raise FormatError(f"The expression {text[:200]!r} is not in the grammar of sizes.") from None

    def special(self, node: ast.expr) -> Expr | None:
        raise NotImplementedError

    def convert(self, node: ast.expr) -> Expr:
        if (special := self.special(node)) is not None:
            return special
        match node:
            case ast.Constant(bool(value)):
                return Call("true" if value else "false")
            case ast.Constant(int(value)):
                return value
            case ast.Constant(float(value)):
                return expressions.real(value)
            case ast.UnaryOp(ast.USub(), operand):
                return _negate(self.convert(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self.call("Not", [operand])
            case ast.BinOp(left, ast.Sub(), right):
                return Call("Add", (self.convert(left), _negate(self.convert(right))))
            case ast.BinOp(left, op, right):
                return self.call(_OPERATORS[type(op)], [left, right])
            case ast.Compare(left, [comparison], [right]):
                return self.call(_OPERATORS[type(comparison)], [left, right])
            case ast.BoolOp(connective, values):
                return self.call(_OPERATORS[type(connective)], values)
            case ast.IfExp(test, body, otherwise):
                return self.call("Where", [test, body, otherwise])
            case ast.Call(ast.Name("round"), [_, _] as args, []):
                return self.call("RoundDecimal", args)
            case ast.Call(ast.Name("cast_symbool_to_symint_guardless"), [test], []):
                return Call("Where", (self.convert(test), 1, 0))
            case ast.Call(function, args, []):
                return self.call(_function(function), args)
        return Call(_function(node))

    def call(self, function: str, args: list[ast.expr]) -> Expr:
        converted = tuple(map(self.convert, args))
        first = converted[0]
        # Python nests a long sum to the left, which would pass the limit on depth.
        if function in ("Add", "Mul") and isinstance(first, Call) and first.function == function:
            converted = first.args + converted[1:]
        return Call(function, converted)


def _negate(expr: Expr) -> Expr:
    return -expr if isinstance(expr, int) else Call("Mul", (-1, expr))


def _function(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(ast.Name("math" | "torch"), name):
            name = name.removeprefix("_").removeprefix("sym_")
            for spelling in (_SPELLINGS.get(name, name), f"OpaqueUnaryFn_{name}"):
                if spelling in expressions.FUNCTIONS:
                    return spelling
    raise ValueError


class SreprParser(_Parser):
    """Reads sympy's ``srepr``, and gathers the symbols that it declares."""

    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}

    def special(self, node: ast.expr) -> Expr | None:
        match node:
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], keywords):
                stated = {k.arg for k in keywords if isinstance(k.value, ast.Constant) and k.value.value}
                self.symbols.setdefault(name, Symbol(None, tuple(a for a in ASSUMPTIONS if a in stated)))
                return name
            case ast.Name(name) if name in self.symbols:
                return name
            case ast.Call(ast.Name("Integer"), [number], []):
                return self.convert(number)
            case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))], _):
                return expressions.real(float(digits))
            case ast.Call(ast.Name("Piecewise"), pairs, []):
                parts = [part for pair in pairs if isinstance(pair, ast.Call) for part in pair.args]
                return self.call("Piecewise", parts)
        return None


class GuardParser(_Parser):
    """Reads a guard such as ``L['x'].size()[0] % 4 == 0``, turning each path into the index of a leaf."""

    def __init__(self, signature: Signature) -> None:
        self.roots: dict[object, tuple[Tree, int]] = {}
        first = 0
        for name, tree in trees.parameters(signature):
            self.roots[name] = tree, first
            first += trees.count_leaves(tree)

    def parse(self, text: str) -> Expr:
        # A key that is a member of an enum is printed as <Color.RED: 1>, which is not Python.
        return super().parse(_MEMBER.sub(lambda match: repr(trees.member_label(match[1], match[2])), text))

    def special(self, node: ast.expr) -> Expr | None:
        match node:
            case ast.Subscript(
                ast.Call(ast.Attribute(path, "size" | "stride" as what), []), ast.Constant(int(dim))
            ):
                return Call(what, (self.leaf(_steps(path)), dim))
            case ast.Call(ast.Attribute(path, "storage_offset"), []):
                return Call("storage_offset", (self.leaf(_steps(path)),))
            case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" | "nan" as name)]):
                return expressions.real(math.nan if name == "nan" else float(name))
            case ast.Subscript() | ast.Attribute(ast.Subscript() | ast.Attribute()):
                return Call("input", (self.leaf(_steps(node)),))
        return None

    def leaf(self, steps: list[object]) -> int:
        root, *rest = steps
        if root not in self.roots:
            # Strict export counts leaves; *args become args_0, args_1; **kwargs go by their keys.
            step = rest.pop(0)
            if root == "flat_args" and isinstance(step, int):
                return step
            root = f"{root}_{step}" if isinstance(step, int) else step
        tree, index = self.roots[root]
        for step in rest:
            labels = trees.labels(tree)
            position = step if isinstance(step, int) and step not in labels else labels.index(step)
            index += sum(map(trees.count_leaves, tree.children[:position]))
            tree = tree.children[position]
        if tree.kind != "leaf":
            raise ValueError
        return index


def _steps(node: ast.expr) -> list[object]:
    match node:
        case ast.Name("L"):
            return []
        case ast.Subscript(base, key):
            return [*_steps(base), ast.literal_eval(key)]
        case ast.Attribute(base, name):
            return [*_steps(base), name]
    raise ValueError
