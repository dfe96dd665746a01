"""A .pt2 from a torch that is too old or too new says so, and is not called damaged."""

import json
import math

import pytest

import loader
from tests.support.editing import members, write_zip
from tests.support.oracle import FIXTURES

GRAPH = "serialized_exported_program.json"
TOO_OLD = "before torch 2.7 cannot be read. Export the model again with torch 2.7 or newer"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"schema_version": 2}, f"schema 2, from an older torch.*{TOO_OLD}"),
        ({"schema_version": 1, "graph_module": {"mask": -math.inf}}, TOO_OLD),
        ({"schema_version": {"major": 5, "minor": 1}}, f"schema 5.*{TOO_OLD}"),
        (
            {"schema_version": {"major": 8, "minor": 2}, "torch_version": "2.6.0+cu124", "mask": -math.inf},
            f"from torch 2.6.0.*{TOO_OLD}",
        ),
        ({"schema_version": {"major": 9, "minor": 0}}, "schema 9.*Upgrade loader"),
    ],
)
def test_another_schema_is_named(fields, message, tmp_path):
    files = members(FIXTURES / "pt2" / "torch-2.7.pt2")
    program = json.loads(files[GRAPH])
    del program["torch_version"]
    write_zip(path := tmp_path / "old.pt2", files | {GRAPH: json.dumps(program | fields)})
    for use in (loader.inspect, loader.load, loader.load_module):
        with pytest.raises(loader.UnsupportedError, match=message):
            use(path)


def test_damage_to_a_current_schema_is_still_damage(tmp_path):
    files = members(FIXTURES / "pt2" / "torch-2.7.pt2")
    write_zip(path := tmp_path / "cut.pt2", files | {GRAPH: files[GRAPH][100:]})
    with pytest.raises(loader.FormatError, match="is not valid"):
        loader.inspect(path)
