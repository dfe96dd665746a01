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
# Strings and "()" are matched only so that they are passed over.
_BRACKET = re.compile(
    r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|(?<![\w.])[\w.]*\(\)?|\)(?:\[-1\])?|[\[\]]""", re.DOTALL
)
_PART = "_part_"
_SPELLINGS = {
    **{"max": "Max", "min": "Min", "abs": "Abs", "float": "ToFloat", "int": "TruncToInt", "not": "Not"},
    **{"floor": "floor", "ceil": "ceiling", "trunc": "TruncToInt", "round": "RoundToInt", "ite": "Where"},
    **{"Eq": "Equality", "Ne": "Unequality", "inf": "oo", "int_oo": "oo"},
}


class _Parser:
    """Python's operators and calls, which guards and sympy's ``srepr`` have in common."""

    def __init__(self) -> None:
        self._calls: dict[Call, Call] = {}
        self._variables: dict[str, Expr] = {}

    def parse(self, text: str) -> Expr:
        limits.check(len(text), limits.EXPRESSION_TEXT, "The length of an expression")
        self._variables = {}
        try:
            return self._parse_flat(self._flatten(text))
        except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, RecursionError, MemoryError):
            raise FormatError(f"The expression {text[:200]!r} is not in the grammar of sizes.") from None

    def _flatten(self, text: str) -> str:
        """Parse each distinct part in parentheses once, from the inside out, and put a variable in its place.

        torch repeats a shared part wherever it is used, and may nest deeper than Python's parser can.
        """
        names: dict[str, str] = {}
        opened: list[list[str]] = [[]]
        copied = subscripts = 0
        for match in _BRACKET.finditer(text):
            token = match[0]
            if token in ("[", "]"):
                subscripts += 1 if token == "[" else -1
            elif subscripts or token[0] in "'\"":
                continue
            elif token[-1] == "(":
                limits.check(len(opened), 4 * limits.EXPRESSION.depth, "The nesting of an expression's text")
                opened[-1].append(text[copied : match.start()])
                opened.append([])
                copied = match.start()
            elif token[0] == ")":
                part = "".join(opened.pop()) + text[copied : match.end()]
                copied = match.end()
                if part not in names:
                    names[part] = f"{_PART}{len(names)}"
                    self._variables[names[part]] = self._parse_flat(part)
                opened[-1].append(f" {names[part]} ")
        (outermost,) = opened
        return "".join(outermost) + text[copied:]

    def _parse_flat(self, text: str) -> Expr:
        limits.check(len(text), 100 * limits.EXPRESSION.arguments, "The length of a part of an expression")
        return self.convert(ast.parse(text.strip(), mode="eval").body)

    def special(self, node: ast.expr) -> Expr | None:
        raise NotImplementedError

    def convert(self, node: ast.expr) -> Expr:
        match node:
            # The variables of _flatten, and those that expressions.to_python assigns.
            case ast.Name(name) if name in self._variables:
                return self._variables[name]
            case ast.NamedExpr(ast.Name(name), assigned) if name.startswith(expressions.VARIABLE):
                self._variables[name] = self.convert(assigned)
                return self._variables[name]
            case ast.Subscript(ast.Tuple([*_, last]), ast.UnaryOp(ast.USub(), ast.Constant(1))):
                return self.convert(last)
        special = self.special(node)
        return self._shared(self._convert_common(node) if special is None else special)

    def _shared(self, expr: Expr) -> Expr:
        """One object for equal calls, which makes them quick to compare."""
        return self._calls.setdefault(expr, expr) if isinstance(expr, Call) else expr

    def _convert_common(self, node: ast.expr) -> Expr:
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
            case ast.BinOp():
                return self._chain(node)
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

    def _chain(self, node: ast.expr) -> Expr:
        """Python nests a long sum to the left, too deep to convert by recursion."""
        steps = []
        while isinstance(node, ast.BinOp):
            steps.append(node)
            node = node.left
        result = self.convert(node)
        for step in reversed(steps):
            right = self.convert(step.right)
            if isinstance(step.op, ast.Sub):
                result = self._shared(Call("Add", (result, self._shared(_negate(right)))))
            else:
                result = _joined(_OPERATORS[type(step.op)], (result, right))
        return result

    def call(self, function: str, args: list[ast.expr]) -> Expr:
        return _joined(function, tuple(map(self.convert, args)))


def _joined(function: str, args: tuple[Expr, ...]) -> Call:
    """The call, where a sum that starts with a sum is one, and likewise a product."""
    first = args[0]
    if function in ("Add", "Mul") and isinstance(first, Call) and first.function == function:
        if len(first.args) < limits.TREE.arguments:
            return Call(function, first.args + args[1:])
    return Call(function, args)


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
        super().__init__()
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
            case ast.Call(ast.Name("ExprCondPair"), pair, []):
                return self.call("Piecewise", pair)
            case ast.Call(ast.Name("Piecewise"), pairs, []):
                cases = [case for case in map(self.convert, pairs) if isinstance(case, Call)]
                return Call("Piecewise", tuple(part for case in cases for part in case.args))
        return None


class GuardParser(_Parser):
    """Reads a guard such as ``L['x'].size()[0] % 4 == 0``, turning each path into the index of a leaf."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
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
