"""A stand-in's field may have the name of one of its methods."""

import collections
import copy
import dataclasses
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import loader
from loader.bridge.standins import Fields, Row
from tests.support.editing import members, write_zip
from tests.support.oracle import assert_same, both, export

NAMES = ["values", "keys", "items", "get", "to_tuple", "count", "index"]


def without_its_class(path):
    """Rename the class in the artifact, so that this process has none of that name."""
    files = members(path / "graph.zip")
    files["contents.json"] = files["contents.json"].replace(b"Present", b"Missing")
    write_zip(path / "graph.zip", files)
    return path


def dataclass(name, fields):
    cls = dataclasses.make_dataclass(name, fields)
    torch.export.register_dataclass(cls, serialized_type_name=f"tests.{name}")
    return cls


@pytest.mark.parametrize(
    ("kind", "name"),
    [("class", name) for name in (*NAMES, "_values", "_keys", "_context", "_cls", "_names", "_absent")]
    + [("namedtuple", name) for name in NAMES],
)
def test_a_field_wins_over_a_method(kind, name, saved):
    make = dataclass if kind == "class" else collections.namedtuple
    cls, x = make(f"Present_{kind}_{name}", ["first", name]), torch.ones(2)
    program = export(lambda s, given: cls(given.first + 1, getattr(given, name) * 2), cls(x, x + 2))
    path = without_its_class(saved(program))
    (given,), _ = loader.load(path).example_inputs
    assert isinstance(given, Fields | Row)
    for loaded in (*both(path), *both(saved(loader.load(path)))):
        result = loaded(loaded(given))
        mapped = pytree.tree_map_with_path(lambda _, leaf: leaf.clone(), result)
        for twin in (result, mapped, pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
            assert_same([getattr(twin, name), twin[name], twin[1], twin.first], [x * 12] * 3 + [x * 3])
        assert repr(result).endswith(f"(first=tensor([3., 3.]), {name}=tensor([12., 12.]))")
        assert result == copy.copy(result)
        if kind == "class" and name != "keys":
            assert_same(dict(result), {"first": x * 3, name: x * 12})


def test_a_field_that_held_none_wins_too(saved):
    cls = dataclass("PresentOptional", ["first", "values"])
    path = without_its_class(saved(export(lambda s, x: cls(x + 1, None), torch.ones(2))))
    for loaded in both(path):
        result = loaded(torch.ones(2))
        assert result.values is None and list(result.keys()) == ["first"]
