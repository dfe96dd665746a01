"""Metadata of any JSON value."""

import enum
import json
import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import loader
from fixtures.make_metadata import METADATA, write
from loader.artifact.reading import with_artifact
from loader.format import codec
from tests.support.editing import members
from tests.support.oracle import FIXTURES

FROZEN = FIXTURES / "format-1-json-metadata" / "described.zip"


class Level(int, enum.Enum):
    HIGH = 3


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def loop():
    items = []
    items.append(items)
    return items


def test_values_come_back_exactly(tmp_path):
    write(tmp_path / "model", METADATA)
    loader.convert(FROZEN, tmp_path / "converted")
    for path in (FROZEN, tmp_path / "model", tmp_path / "converted"):
        # Equality alone would not tell 1 from 1.0 or True, nor 0.0 from -0.0.
        assert repr(loader.inspect(path).metadata) == repr(dict(sorted(METADATA.items())))


def test_subclasses_and_the_largest_values_come_back_equal(tmp_path):
    given = {"a": np.float64(0.1), "b": OrderedDict(c=Level.HIGH), "d": torch.__version__}
    given |= {"deep": nested(31), "large": 1 - 2**2048}
    write(tmp_path, given)
    assert loader.inspect(tmp_path).metadata == given


def test_a_reader_of_strings_opens_every_artifact(tmp_path):
    def manifest(metadata):
        write(tmp_path, metadata)
        return json.loads(members(tmp_path / "graph.zip")["manifest.json"])

    assert list(manifest({"epoch": "3"}))[-2:] == ["extra_files", "metadata"]
    found = manifest({"epoch": 3, "name": "3"})
    assert found["metadata"] == {"epoch": "3", "name": "3"}
    assert (found["requires"], found["json_metadata"]) == ({}, ["epoch"])


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ([1], "must be a dict"),
        ({"loss": [1.0, math.nan]}, r"metadata\['loss'\]\[1\] is nan"),
        ({"loss": -math.inf}, "is -inf"),
        ({"labels": {0: "cat"}}, r"metadata\['labels'\] has the key 0"),
        ({(1, 2): 0, "a": 0}, r"has the key \(1, 2\)"),
        ({"size": (1, 2)}, "is a tuple.*Use a list"),
        ({"step": torch.ones(())}, "is a Tensor"),
        ({"deep": nested(32)}, "nested more than 32"),
        ({"loop": loop()}, "holds itself"),
        ({"large": 2**2048}, "more than 2,048 bits"),
        ({"name": ["\ud800"]}, "surrogate"),
        ({"\ud800": 0}, "surrogate"),
    ],
)
def test_what_would_not_come_back_is_refused(metadata, message, tmp_path):
    with pytest.raises(loader.UsageError, match=message):
        write(tmp_path / "model", metadata)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "metadata",
    [{}, {"a": 1}, {"a": "{"}, {"a": "NaN"}, {"a": "1e999"}, {"a": "[" * 40 + "]" * 40}, {"a": "[" * 10**5}],
)
def test_damaged_metadata_is_a_format_error(metadata):
    manifest = with_artifact(FROZEN, None, lambda artifact: artifact.manifest)
    fields = json.loads(codec.encode(replace(manifest, metadata={})))
    with pytest.raises(loader.FormatError, match="metadata"):
        codec.decode_manifest(json.dumps(fields | {"metadata": metadata, "json_metadata": ["a"]}).encode())
