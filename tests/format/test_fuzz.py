"""Edited records with valid checksums load, or raise a LoaderError. Use --hypothesis-profile=fuzz for a long run."""

import contextlib
import copy
import functools
import io
import json
import math
import re

import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._export.verifier import SpecViolationError

import loader
from loader.bridge.build.symbolic import Expressions
from loader.format import expressions
from loader.format.parsing import SreprParser
from loader.records import Call, Symbol
from tests.support.cases import CASES
from tests.support.editing import members, places, put, write_zip
from tests.support.oracle import FIXTURES, SECOND_TYPE

NAMES = [
    "tied",
    "derived",
    "guarded",
    "regions",
    "cond",
    "containers",
    "classes",
    "attention",
    "mutation",
    "data-dependent",
]
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    2**31,
    2**63,
    2**70,
    -0.5,
    "",
    "self",
    "cuda:0",
    "meta",
    [],
    {},
    [[]],
    ["items", []],
]


@functools.cache
def original(name, kind):
    """The outer zip's members, the inner zip's (the same for a .pt2), and the JSON members."""
    stream = io.BytesIO()
    if kind == "shared":
        stream.write((FIXTURES / "format-1-shared-expressions" / "chains.zip").read_bytes())
    else:
        program = CASES[name]().export()
        save = torch.export.save if kind == "pt2" else loader.save
        save(program.run_decompositions({}) if len(name) % 2 else program, stream)
    outer = members(stream)
    inner = outer if kind == "pt2" else members(io.BytesIO(outer["graph.zip"]))
    return (
        outer,
        inner,
        {member: json.loads(data) for member, data in inner.items() if member.endswith(".json")},
    )


def zipped(files):
    stream = io.BytesIO()
    write_zip(stream, files)
    return stream.getvalue()


@pytest.mark.parametrize("kind", ["artifact", "pt2", "shared"])
@given(data=st.data(), name=st.sampled_from(NAMES))
def test_edited_records(kind, name, data):
    outer, inner, documents = original("tied" if (name, kind) == ("classes", "pt2") else name, kind)
    documents = copy.deepcopy(documents)
    rng = data.draw(st.randoms(use_true_random=True))
    for _ in range(rng.randint(1, 2)):
        spots = [spot for spot in places(documents) if len(spot[0]) > 1]
        path, old = rng.choice(spots)
        alike = [value for _, value in spots if type(value) is type(old)]
        put(documents, path, copy.deepcopy(rng.choice(rng.choice([ODD, alike, alike]))))
    files = inner | {member: json.dumps(document) for member, document in documents.items()}
    source = io.BytesIO(zipped(files if kind == "pt2" else outer | {"graph.zip": zipped(files)}))
    report, program, module, moved = (
        outcome(use, source)
        for use in (
            loader.verify,
            loader.load,
            loader.load_module,
            lambda s: loader.load_module(s, SECOND_TYPE),
        )
    )
    copied = io.BytesIO()
    conversion = outcome(lambda s: loader.convert(s, copied, "cuda"), source)
    if isinstance(outcome(loader.inspect, source), loader.LoaderError):
        # What is wrong with the records is found before anything is made of them.
        assert all(type(result) is type(report) for result in (program, module, moved, conversion))
        assert isinstance(report, loader.FormatError | loader.UnsupportedError)
    if isinstance(report, loader.LoaderError):
        return
    (described,) = report.programs.values()
    if not isinstance(program, loader.LoaderError):
        assert_as_described(program, described)
    if not isinstance(program, loader.LoaderError) and not isinstance(module, loader.LoaderError):
        assert sorted(map(shape_and_dtype, module.state_dict().values())) == sorted(
            map(shape_and_dtype, program.state_dict.values())
        )
    if not isinstance(conversion, loader.LoaderError):
        (converted,) = loader.verify(copied).programs.values()
        assert converted.guards == described.guards and converted.ranges == described.ranges
        assert [leaf.shape for leaf in converted.inputs] == [leaf.shape for leaf in described.inputs]


def outcome(use, source):
    """The result, or the error once it is known to be a printable sentence of ours."""
    try:
        return use(source)
    except loader.LoaderError as error:
        message = str(error)
        assert type(error) is not loader.LoaderError
        assert message.replace("\n", "").isprintable() and len(message) < 20_000
        assert re.search(r"[a-z]+ [a-z]+ [a-z]+", message) and "Traceback" not in message
        return error


def shape_and_dtype(tensor):
    return list(tensor.shape), str(tensor.dtype)


def assert_as_described(program, described):
    program.graph.lint()
    # torch's verifier has rules that the audit leaves to it, but it must get far enough to apply them.
    with contextlib.suppress(SpecViolationError):
        outcome(torch.export.ExportedProgram.validate, program)
    inputs = [spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    assert len(inputs) == len(described.inputs) == program.call_spec.in_spec.num_leaves
    assert program.call_spec.out_spec.num_leaves >= len(described.outputs)
    assert len(program._guards_code) == len(described.guards)
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for spec, leaf in zip(inputs, described.inputs, strict=True):
        # Shapes that contradict each other show only once they are read.
        value = outcome(lambda node: node.meta["val"], placeholders[spec.arg.name])
        if isinstance(value, torch.Tensor):
            assert (str(value.dtype), str(value.device)) == (f"torch.{leaf.dtype}", leaf.device)
            for size, stated in zip(value.shape, leaf.shape, strict=True):
                assert isinstance(stated, str) or size == stated


SYMBOLS = {name: Symbol(3, ("integer", "positive")) for name in ("s0", "s1")}
positive = st.recursive(
    st.sampled_from(["s0", "s1", 1, 2, 5]),
    lambda inner: st.builds(
        Call, st.sampled_from(["Add", "Mul", "Max", "Min", "CeilDiv"]), st.tuples(inner, inner)
    ),
    max_leaves=4,
)
integer = st.recursive(
    positive | st.integers(-9, 9),
    lambda inner: st.one_of(
        st.builds(Call, st.sampled_from(["Add", "Mul", "Max", "Min"]), st.tuples(inner, inner)),
        st.builds(Call, st.sampled_from(["FloorDiv", "PythonMod"]), st.tuples(inner, positive)),
        st.builds(Call, st.just("Pow"), st.tuples(inner, st.integers(0, 3))),
        st.builds(Call, st.just("Abs"), st.tuples(inner)),
    ),
    max_leaves=5,
)


@given(integer, st.integers(1, 40), st.integers(1, 40))
def test_python_sympy_and_both_parsers_agree(expr, a, b):
    def evaluate(expr):
        expressions.check_all([expr], SYMBOLS)
        return eval(expressions.to_python(expr, str), {"math": math, "torch": torch, "s0": a, "s1": b})

    build, parser = Expressions(SYMBOLS), SreprParser()
    parser.symbols.update(SYMBOLS)
    numbers = Expressions({})
    substituted = numbers(substitute(expr, {"s0": a, "s1": b}))
    assert evaluate(expr) == substituted == evaluate(parser.parse(expressions.to_python(expr, str)))
    assert evaluate(parser.parse(sympy.srepr(build(expr)))) == build(expr).xreplace(
        {build("s0"): a, build("s1"): b}
    )


def substitute(expr, values):
    if isinstance(expr, Call):
        return Call(expr.function, tuple(substitute(arg, values) for arg in expr.args))
    return values.get(expr, expr)


@given(
    st.lists(
        st.sampled_from(
            "Symbol Integer Add Pow max Float Piecewise ( ) , 's0' s0 1 -2 ** . [ ] __class__ lambda : =".split()
        )
    )
)
def test_any_text_parses_into_the_grammar_or_is_refused(tokens):
    parser = SreprParser()
    try:
        expr = parser.parse(" ".join(tokens))
        expressions.check_all([expr], parser.symbols)
    except loader.FormatError:
        return
    assert "__" not in expressions.to_python(expr, lambda _: "x")
