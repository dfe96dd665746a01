"""Generate ``forward``: the original call signature, then checks of structure, shapes, ranges and guards."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from loader.bridge import literals, pytrees
from loader.bridge.catalog import TorchCatalog
from loader.format import expressions, trees
from loader.format.dtypes import is_dense
from loader.module import inputs, routes
from loader.module.assumptions import Assumptions, Expected
from loader.module.body import Body
from loader.module.runner import Runner
from loader.module.source import Source
from loader.passes.flat import flatten, is_returned
from loader.records import (
    Constant,
    Expr,
    Program,
    Symbolic,
    Text,
    Tree,
    Value,
    tensor_infos,
    user_inputs,
    value_of,
)

_NUMBERS = {"int": (int, torch.SymInt), "float": (float, torch.SymFloat), "bool": (bool, torch.SymBool)}


Function = Callable[..., Any]
Detour = Callable[[Any], Function | None]
"""Gives for the module what is to run in place of the graph, on the same leaves, or None."""


def compile_forward(program: Program, detour: Detour | None = None) -> Function:
    """A function of the module and the call's arguments, which checks them and runs the graph."""
    source, runner = Source(), Runner(program)
    source.define("_runner", runner)
    source.define("_is_compiling", torch.compiler.is_compiling)
    source.define("_detour", detour or (lambda _: None))
    _write_run(program, source, "(_runner.trace if _is_compiling() else _runner.run)(_self, _leaves)")
    return _compile(program, source, Assumptions(program), run=True)


def compile_body(program: Program, own_ops: Mapping[str, Function]) -> Function:
    """A function of the module and the inputs' leaves. ``own_ops`` get the module before their arguments."""
    source, flat = Source(), flatten(program)
    Body(source, TorchCatalog(), own_ops).write("_graph", flat)
    route = source.constant(routes.route(flat.weights.values()))
    receiver = "_self, " if own_ops else ""
    _write_run(
        program, source, f"_graph({receiver}*_leaves, *{source.constant(routes.fetch)}(_self, {route}))"
    )
    return source.run()["_run"]


def _write_run(program: Program, source: Source, call: str) -> None:
    """``call`` is code that gives the outputs' leaves."""
    names = [f"_o{index}" for index, output in enumerate(program.outputs) if is_returned(output)]
    tree = program.signature.out_tree
    if trees.count_leaves(tree) != len(names):
        tree = Tree("tuple", (trees.LEAF,) * len(names))
    source.lines += [
        "def _run(_self, *_leaves):",
        f"    [{', '.join(names)}] = {call}",
        f"    return {_structure(tree, iter(names), source)}",
    ]


def _structure(tree: Tree, leaves: Iterator[str], source: Source) -> str:
    if tree.kind == "leaf":
        return next(leaves)
    children = [_structure(child, leaves, source) for child in tree.children]
    items = "".join(f"{child}, " for child in children)
    if tree.kind in ("tuple", "list"):
        return f"({items})" if tree.kind == "tuple" else f"[{items}]"
    keys = [key.value for key in trees.keys(tree) or () if type(key) is Text]
    if tree.kind == "dict" and len(keys) == len(children):
        pairs = zip(keys, children, strict=True)
        return "{" + "".join(f"{source.text(key)}: {child}, " for key, child in pairs) + "}"
    build, context = map(source.constant, pytrees.constructor(tree))
    return f"{build}([{items}], {context})"


def compile_checks(program: Program, assumptions: Assumptions) -> Callable[..., Any]:
    """The same function without the graph. It returns the inputs' leaves as the graph needs them."""
    return _compile(program, Source(), assumptions, run=False)


def _compile(program: Program, source: Source, assumptions: Assumptions, run: bool) -> Callable[..., Any]:
    names = [name for name, _ in trees.parameters(program.signature)]
    # Locals share a namespace with the arguments, whose names are put in after compilation.
    prefix = "_"
    while any(name.startswith(prefix) for name in names):
        prefix += "_"
    _Checks(program, source, prefix).write(assumptions, run)
    source.define("IsNonOverlappingAndDenseIndicator", _dense_indicator)
    function = source.run()["forward"]
    first, *rest = function.__code__.co_varnames
    receiver = first if "self" in names else "self"
    function.__code__ = function.__code__.replace(co_varnames=(receiver, *names, *rest[len(names) :]))
    return function


def _dense_indicator(*geometry: int) -> int:
    return int(is_dense(geometry[: len(geometry) // 2], geometry[len(geometry) // 2 :]))


class _Checks:
    def __init__(self, program: Program, source: Source, prefix: str) -> None:
        self._program, self._source, self._prefix = program, source, prefix
        self._count = 0
        self._leaves: list[str] = []
        self._paths = trees.input_paths(program.signature)
        # Each size that is not a plain number: its expression, its code, and its name for people.
        self._sizes: list[tuple[Expr, str, str]] = []

    def _variable(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"

    def _require(self, condition: str, expectation: str, *found: str) -> None:
        reject, message = self._source.constant(inputs.reject), self._source.text(expectation)
        self._source.lines.append(f"    if not ({condition}): {reject}({', '.join((message, *found))})")

    def write(self, assumptions: Assumptions, run: bool) -> None:
        program, source = self._program, self._source
        parameters = trees.parameters(program.signature)
        module, *names = [self._variable() for _ in range(len(parameters) + 1)]
        # Export does not record where a keyword stood: by position, a value could be meant for another.
        count = len(program.signature.in_tree.children[0].children)
        listed = [*names[:count], "*", *names[count:]] if len(names) > count else names
        source.lines.append(f"def forward({', '.join([module, *listed])}):")
        for name, (path, tree) in zip(names, parameters, strict=True):
            self._unpack(name, path, tree)
        values = [value_of(program, node) for node in user_inputs(program)]
        for leaf, path, value in zip(self._leaves, self._paths, values, strict=True):
            self._check_leaf(leaf, path, value)
        self._check_sizes()
        leaves = "".join(f"{leaf}, " for leaf in self._leaves)
        adapter = source.constant(assumptions)
        if assumptions.tensors:
            usual = " and ".join(
                self._is_like(tensor, assumptions) for tensor in assumptions.tensors.values()
            )
            if assumptions.minds_overlap:
                tensors = ", ".join(self._leaves[index] for index in assumptions.tensors)
                usual += f" and not {adapter}.may_overlap({module}, {tensors})"
            condition = "" if assumptions.at_every_call else f"if not ({usual}): "
            source.lines.append(f"    {condition}[{leaves}] = {adapter}.adapt({module}, {leaves})")
        for guard in program.guards:
            rule = expressions.describe(guard, self._paths.__getitem__)
            mentioned = (self._leaves[index] for index in dict.fromkeys(expressions.atoms(guard)))
            condition = expressions.to_python(guard, self._leaves.__getitem__)
            self._require(condition, f"The program needs {rule}", *mentioned)
        if not run:
            source.lines.append(f"    return [{leaves}]")
            return
        error = self._variable()
        source.lines += [
            "    try:",
            f"        return (_detour({module}) or _run)({module}, {leaves})",
            f"    except (RuntimeError, TypeError) as {error}:",
            f"        {adapter}.explain({error}, ({leaves}))",
            "        raise",
        ]

    def _is_like(self, expected: Expected, assumptions: Assumptions) -> str:
        """Code for a quick test that the input needs no second look."""
        leaf, constant = self._leaves[expected.index], self._source.constant
        tests = [
            f"{leaf}.dtype is {constant(expected.dtype)}",
            f"{leaf}.layout is {constant(expected.layout)}",
        ]
        if expected.is_contiguous:
            tests.append(f"{leaf}.is_contiguous()")
        else:
            tests.append(f"{constant(expected)}.has_strides({leaf})")
        if assumptions.minds_offsets and expected.layout == torch.strided:
            tests.append(f"{leaf}.storage_offset() == {expected.offset}")
        if expected.device == "cpu":
            tests.append(f"{leaf}.is_cpu")
        else:
            tests.append(f"{leaf}.device == {constant(literals.device(expected.device))}")
        return " and ".join(tests)

    def _unpack(self, variable: str, path: str, tree: Tree) -> None:
        if tree.kind == "leaf":
            self._leaves.append(variable)
            return
        children = [self._variable() for _ in tree.children]
        unpacker = self._source.constant(inputs.Unpacker(tree, path))
        self._source.lines.append(f"    [{', '.join(children)}] = {unpacker}.children({variable})")
        for child in zip(children, trees.child_paths(tree, path), tree.children, strict=True):
            self._unpack(*child)

    def _check_leaf(self, leaf: str, path: str, value: Value | None) -> None:
        if isinstance(value, Constant):
            expected = literals.from_arg(value.value)
            same = f"{self._source.constant(inputs.same_constant)}({leaf}, {self._source.constant(expected)})"
            self._require(same, f"{path} was fixed at export and must be {expected!r}", leaf)
        elif isinstance(value, Symbolic):
            types = self._source.constant(_NUMBERS[value.kind])
            self._require(f"isinstance({leaf}, {types})", f"{path} must be of type {value.kind}", leaf)
            self._sizes.append((value.expr, leaf, path))
        elif infos := tensor_infos(value):
            sizes, shape = infos[0].sizes, self._variable()
            pattern = ", ".join(str(size) if isinstance(size, int) else "*" for size in sizes)
            expectation = f"{path} must be a tensor of shape [{pattern}]"
            self._require(f"isinstance({leaf}, torch.Tensor)", expectation, leaf)
            self._source.lines.append(f"    {shape} = {leaf}.shape")
            fixed = "".join(
                f" and {shape}[{dim}] == {size}" for dim, size in enumerate(sizes) if isinstance(size, int)
            )
            self._require(f"len({shape}) == {len(sizes)}{fixed}", expectation, leaf)
            for dim, size in enumerate(sizes):
                if not isinstance(size, int):
                    self._sizes.append((size, f"{shape}[{dim}]", f"{path}.shape[{dim}]"))

    def _check_sizes(self) -> None:
        """The first size that is a symbol, or linear in one, gives its value. The others must agree."""
        code: dict[str, str] = {}
        words: dict[str, str] = {}
        ranges = {bounds.expr: bounds for bounds in self._program.ranges}
        simplest_first = sorted(
            self._sizes, key=lambda s: (not isinstance(s[0], str), not expressions.linear(s[0]))
        )
        for expr, size, path in simplest_first:
            solved = expressions.linear(expr)
            if solved and solved[0] not in code:
                symbol, a, b = solved
                code[symbol] = size if expr == symbol else f"(({size} - ({b})) // ({a}))"
                words[symbol] = path if expr == symbol else f"(({path} - {b}) / {a})"
                if abs(a) != 1:
                    form = f"{path} must be {a} * n + {b} for a whole number n"
                    self._require(f"({size} - ({b})) % ({a}) == 0", form, size)
            elif code.keys() >= set(expressions.atoms(expr)):
                expected = expressions.to_python(expr, code.__getitem__)
                rule = expressions.describe(expr, words.__getitem__)
                self._require(f"{size} == {expected}", f"{path} must equal {rule}", size, expected)
            if bounds := ranges.pop(expr, None):
                lower, upper = bounds.lower or 0, bounds.upper
                # A bound of 2 is only the tracer's assumption. A minimum of 2 that was declared is a guard.
                if lower > 2 or (lower == 1 and isinstance(expr, str)):
                    self._require(f"{size} >= {lower!r}", f"{path} must be at least {lower}", size)
                if upper is not None:
                    self._require(f"{size} <= {upper!r}", f"{path} must be at most {upper}", size)
