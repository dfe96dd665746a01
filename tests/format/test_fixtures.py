"""Real artifacts and .pt2 files, kept from the releases that wrote them."""

import ast
import inspect
import json
import os
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import torch
from torch.testing._internal import two_tensor  # noqa: F401
from torch.utils import _pytree as pytree

import loader
from fixtures import make_pt2
from loader import records
from loader.artifact.reading import with_artifact
from tests.support.oracle import FIXTURES, SECOND_TYPE, assert_behaves, assert_same, both, python

# The version matrix adds the artifacts that each torch has just written.
FOLDERS = [
    *FIXTURES.glob("format-*"),
    *map(Path, filter(None, os.environ.get("MORE_FIXTURES", "").split(os.pathsep))),
]
ARTIFACTS = sorted(path for folder in FOLDERS for path in folder.iterdir() if path.name != "expected")
PT2S = sorted(FIXTURES.glob("pt2/*.pt2"))
CUDA_TRANSFORMER = FIXTURES / "format-1" / "cuda-transformer"


@pytest.mark.parametrize("path", ARTIFACTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_artifact_gives_what_eager_gave(path):
    loader.verify(path)
    expected = safetensors.torch.load_file(path.parent / "expected" / f"{path.stem}.safetensors")
    # Before 2.12, torch's own module() refuses a generator.
    old = path.stem == "rare-records" and torch.__version__ < "2.12"
    for loaded in [loader.load_module(path)] if old else both(path, "cpu"):
        args, kwargs = loader.load(path, "cpu").example_inputs
        leaves = pytree.tree_leaves(loaded(*args, **kwargs))
        assert expected
        assert_same([torch.as_tensor(leaves[int(index)]) for index in expected], list(expected.values()))


def test_every_kind_of_record_has_a_fixture():
    seen = set()

    def walk(value):
        seen.add(type(value))
        children = (
            msgspec.structs.astuple(value)
            if isinstance(value, msgspec.Struct)
            else value.values()
            if isinstance(value, dict)
            else value
        )
        for child in children if isinstance(value, msgspec.Struct | dict | tuple) else ():
            walk(child)

    for path in ARTIFACTS:
        walk(with_artifact(path, None, lambda artifact: (artifact.manifest, artifact.contents)))
    kinds = {
        kind for kind in vars(records).values() if isinstance(kind, type) and issubclass(kind, msgspec.Struct)
    }
    assert kinds - seen == {msgspec.Struct, records.Record, records.Tagged}


def schema():
    """Each record's tag, and its fields in order with their types and defaults."""
    kinds = [
        kind
        for kind in vars(records).values()
        if isinstance(kind, type) and kind.__module__ == records.__name__
    ]
    defaults = lambda kind: {
        f.name: "" if f.required else f" = {f.default if f.default is not msgspec.NODEFAULT else {}!r}"
        for f in msgspec.structs.fields(kind)
    }

    def annotations(kind):
        fields = [
            line for line in ast.parse(inspect.getsource(kind)).body[0].body if type(line) is ast.AnnAssign
        ]
        return {
            f.target.id: f.annotation.value
            if type(f.annotation) is ast.Constant
            else ast.unparse(f.annotation)
            for f in fields
        }

    return {
        kind.__name__: [
            kind.__struct_config__.tag,
            *(f"{name}: {annotations(kind)[name]}{default}" for name, default in defaults(kind).items()),
        ]
        for kind in kinds
    }


def test_the_schema_has_not_changed_unnoticed():
    """A released format changes only with a new version or feature, and fixtures for it."""
    expected = json.loads((FIXTURES / "schema-1.json").read_text())
    expected["Program"].append("variant_of: str | None = None")  # The feature "variants".
    expected["Contents"].append("copies: tuple[tuple[Count, Count], ...] = ()")  # The feature "shared-bytes".
    expected["Manifest"][-1:] = ["metadata: dict[str, Any]", "json_metadata: tuple[str, ...] = ()"]
    assert schema() == expected


@pytest.mark.parametrize("path", PT2S, ids=lambda path: path.stem)
@pytest.mark.parametrize("device", ["cpu", SECOND_TYPE])
def test_a_cuda_pt2_of_each_layout_matches_eager(path, device, tmp_path):
    report, extras = loader.verify(path), {}
    assert report.programs["model"].devices == ["cuda:0"] and not report.missing_weights
    loader.convert(path, tmp_path / "converted")
    for source in (path, tmp_path / "converted"):
        for loaded in both(source, device, extra_files=extras):
            assert_behaves(loaded, make_pt2.eager(), *make_pt2.inputs(5), device=device)
        program = loader.load(source, device)
        assert program.state_dict["first.weight"] is program.state_dict["second.weight"]
        assert program.example_inputs[0][0].device.type == device
        assert extras == {"note.txt": "hello"}
    assert_behaves(
        loader.load(path, "cpu").run_decompositions().module(), make_pt2.eager(), *make_pt2.inputs(5)
    )
    assert all(tensor.is_meta for tensor in loader.load(path, "meta").state_dict.values())


def test_loading_cuda_files_on_the_cpu_never_initialises_cuda():
    code = """
import sys, torch, loader
def fail(): raise AssertionError("CUDA was initialised")
torch.cuda._lazy_init = torch.cuda.init = fail
for path in sys.argv[1:]:
    program = loader.load(path, "cpu")
    program.validate()
    loader.load_module(path, "cpu")(*program.example_inputs[0], **program.example_inputs[1])
print(torch.cuda.is_initialized())
"""
    assert python(code, CUDA_TRANSFORMER, PT2S[0], PT2S[-1]) == "False"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_absent_device_names_the_map_location_to_pass():
    with pytest.raises(
        loader.DeviceUnavailableError,
        match='saved on cuda:0, and this machine has no CUDA device.\nPass map_location="cpu"',
    ):
        loader.load(CUDA_TRANSFORMER)
