"""Sizes that depend on each other in long chains, whose expressions are too large to write as trees."""

import copy
import functools
import io
import json
import math
import pickle

import pytest
import torch

import loader
from fixtures import make_shared
from loader.artifact.reading import with_artifact
from loader.format import codec, expressions, limits
from loader.format.parsing import SreprParser
from loader.records import Call, Symbol
from tests.support.editing import edit, members
from tests.support.oracle import FIXTURES, SECOND_TYPE, Function, assert_behaves, both, export

FEATURE = {"shared-expressions": "0.2.0"}
FIXTURE = FIXTURES / "format-1-shared-expressions" / "chains.zip"


@functools.cache
def chain(name):
    module = Function(lambda self, x: getattr(make_shared, name)(x))
    return module, make_shared.export(module)


def manifest(path):
    return json.loads(members(path / "graph.zip")["manifest.json"])


@pytest.mark.parametrize("name", ["shrink", "pad"])
@pytest.mark.parametrize("way", ["save", "pt2", "move"])
def test_a_long_chain_matches_eager(name, way, saved, tmp_path):
    module, program = chain(name)
    if way == "pt2":
        torch.export.save(program, path := tmp_path / "model.pt2")
    else:
        path = saved(loader.move(program, "cpu") if way == "move" else program)
        assert manifest(path)["requires"] == FEATURE
        assert (path / "graph.zip").stat().st_size < 50_000
    loaded = both(path)
    for callable_ in (*loaded, copy.deepcopy(loaded[1]), pickle.loads(pickle.dumps(loaded[1]))):
        for length in (200, 333):
            assert_behaves(callable_, module, (torch.randn(1, 1, length),))
    moved = loader.load_module(path, SECOND_TYPE)
    assert_behaves(moved, module, (torch.randn(1, 1, 250),), device=SECOND_TYPE)
    (output,) = loader.verify(path).programs["model"].outputs
    assert isinstance(output.shape[2], str) and len(output.shape[2]) < 5000


def test_long_guards_hold_and_survive_another_save(saved):
    path = saved(chain("shrink")[1])
    again = saved(loader.load(path))
    assert loader.inspect(again).programs["model"].guards == loader.inspect(path).programs["model"].guards
    for loaded in both(again):
        # Only the last few steps bring this length down to 1.
        with pytest.raises((loader.InputError, AssertionError), match="needs|Guard failed"):
            loaded(torch.randn(1, 1, 40))


def test_compilers_take_long_guards(saved):
    module, program = chain("shrink")
    path, x = saved(program), torch.randn(1, 1, 300)
    assert_behaves(torch.compile(loader.load_module(path), backend="eager", fullgraph=True), module, (x,))
    assert_behaves(loader.load(path).run_decompositions({}).module(), module, (x,))


@pytest.mark.parametrize(
    "path", [*sorted(FIXTURES.glob("format-1/*.zip")), FIXTURE], ids=lambda path: path.stem
)
def test_the_same_records_give_the_same_bytes(path):
    stored = members(io.BytesIO(members(path)["graph.zip"]))
    contents = with_artifact(path, None, lambda artifact: artifact.contents)
    assert codec.encode(contents) == stored["contents.json"]
    assert codec.required_features(contents) == (FEATURE if path == FIXTURE else {})


def test_a_reader_without_the_feature_names_the_release(monkeypatch):
    monkeypatch.setattr(codec, "FEATURES", {})
    with pytest.raises(loader.UnsupportedError, match=r"'shared-expressions' \(release 0.2.0\)"):
        loader.inspect(FIXTURE)


def test_a_sum_of_many_sizes_that_depend_on_data(saved):
    program = export(
        lambda s, x, k: x.new_ones(torch.sym_sum(k.tolist())), torch.ones(1), torch.ones(501).long()
    )
    for loaded in both(saved(program)):
        assert loaded(torch.ones(1), torch.full((501,), 2)).shape == (1002,)


def ref(index):
    return ["shared", [index]]


def ladder(length, function):
    """A table in which each call takes the one before it: twice, unless the function is Abs."""
    count = 1 if function == "Abs" else 2
    return [["size", [0, 0]], *([function, [ref(index)] * count] for index in range(length))]


@pytest.fixture
def with_table(saved):
    """An artifact whose guards say that the last call of a table is above each of some numbers."""

    def make(table, bounds=(0,)):
        def change(data):
            data["expressions"] = table + [["StrictGreaterThan", [ref(len(table) - 1), b]] for b in bounds]
            data["programs"]["model"]["guards"] = [ref(len(table) + index) for index in range(len(bounds))]

        path = saved(export(lambda s, x: x + 1, torch.ones(3), dynamic=({0: torch.export.Dim.AUTO},)))
        edit(path, change)
        edit(path, lambda data: data.update(requires=FEATURE), "manifest.json")
        return path

    return make


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("table", "factor"), [(ladder(21, "Add"), 2**21), (ladder(998, "Abs"), 1)])
def test_work_follows_the_table_and_not_the_tree(table, factor, with_table, saved):
    path = with_table(table, range(3 * factor - 30, 3 * factor))
    assert len(str(loader.inspect(path))) < 100_000
    loader.convert(path, converted := path.with_name("converted"), "meta")
    assert (converted / "graph.zip").stat().st_size < 50_000
    module = loader.load_module(saved(loader.load(path)))
    assert module(torch.zeros(3)).tolist() == [1, 1, 1]
    with pytest.raises(loader.InputError, match="The program needs"):
        module(torch.zeros(2))


BAD_TABLES = {
    "doubling": (ladder(200, "Add"), [0], "number of terms"),
    "deep": (ladder(200_000, "Abs"), [0], "depth of an expression"),
    "wide": ([["Add", [1] * 10_001]], [0], "number of arguments"),
    "repeated": ([["Add", [1] * 10_000]], range(-300, 0), "input checks repeat"),
    "cycle": ([["Abs", [ref(0)]]], [0], "earlier shared one"),
    "negative": ([["true"], ["Abs", [ref(-1)]]], [0], "earlier shared one"),
    "inline": ([["Abs", [["Abs", [1]]]]], [0], "earlier shared one"),
    "twice": ([["Abs", [1]], ["Abs", [1]]], [0], "listed twice"),
    "code": ([["eval", [1]]], [0], "not in the grammar"),
    "symbol": ([["Abs", ["os"]]], [0], "undeclared symbol"),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", BAD_TABLES)
def test_a_bad_table_is_refused(name, with_table):
    table, bounds, message = BAD_TABLES[name]
    path = with_table(table, bounds)
    for use in (loader.inspect, loader.load, loader.load_module):
        with pytest.raises(loader.FormatError, match=message):
            use(path)


def test_a_table_needs_its_feature(with_table):
    path = with_table(ladder(1, "Add"))
    edit(path, lambda data: data.update(requires={}), "manifest.json")
    with pytest.raises(loader.FormatError, match="unknown field `expressions`"):
        loader.inspect(path)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Abs(" * 900 + "Symbol('s0')" + ")" * 900, 5),
        (" + ".join(["Symbol('s0')"] * 900), 4500),
        ("Add(" + ", ".join(["Symbol('s0')"] * limits.EXPRESSION.arguments) + ")", 50_000),
        (
            "Piecewise(ExprCondPair(Integer(1), Eq(Symbol('s0'), Integer(4))), ExprCondPair(Integer(7), true))",
            7,
        ),
    ],
    ids=["deep", "long", "wide", "cases"],
)
def test_text_past_the_reach_of_pythons_parser(text, value):
    parser = SreprParser()
    expr = parser.parse(text)
    assert isinstance(expr, Call)
    for form in (expr, parser.parse(expressions.to_python(expr, str))):
        expressions.check_all([form], {"s0": Symbol(5, ())})
        assert eval(expressions.to_python(form, str), {"math": math, "s0": 5}) == value
