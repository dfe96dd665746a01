"""Edited records with valid checksums load, or raise a LoaderError. Use --hypothesis-profile=fuzz for a long run."""

import copy
import functools
import io
import json
import math

import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

import loader
from loader.bridge.symbolic import Expressions
from loader.format import expressions
from loader.format.parsing import SreprParser
from loader.records import Call, Symbol
from tests.support.cases import CASES
from tests.support.editing import members, places, put, write_zip
from tests.support.oracle import SECOND_TYPE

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
    program, stream = CASES[name]().export(), io.BytesIO()
    (torch.export.save if kind == "pt2" else loader.save)(
        program.run_decompositions({}) if len(name) % 2 else program, stream
    )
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


@pytest.mark.parametrize("kind", ["artifact", "pt2"])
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
    uses = [
        loader.verify,
        loader.load,
        loader.load_module,
        lambda s: loader.load_module(s, SECOND_TYPE),
        lambda s: loader.convert(s, io.BytesIO(), "cuda"),
    ]
    for use in uses:
        try:
            assert use(source) is not False
        except loader.LoaderError as error:
            assert str(error)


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
        expressions.check(expr, SYMBOLS)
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
        expressions.check(expr, parser.symbols)
    except loader.FormatError:
        return
    assert "__" not in expressions.to_python(expr, lambda _: "x")
