"""Whatever export gives comes back, on the CPU and on a second device."""

import functools
import io

import pytest
import torch

import loader
from tests.support.cases import CASES, LOOSE
from tests.support.oracle import IRS, SECOND, SECOND_TYPE, assert_behaves, both, in_ir

# What torch's own export or run_decompositions cannot do.
NOT_STRICT = {"arithmetic", "scalars", "keys", "dynamic-int", "classes", "regions"}
VARIANTS = [
    (name, ir) for name in CASES for ir in (*IRS, "strict") if ir != "strict" or name not in NOT_STRICT
]


@functools.cache
def exported(name, ir):
    case = CASES[name]()
    return case.export(strict=True) if ir == "strict" else in_ir(case.export(), ir)


def as_bytes(program):
    stream = io.BytesIO()
    loader.save(program, stream)
    return stream.getvalue()


@pytest.mark.parametrize(("name", "ir"), VARIANTS)
def test_matches_eager(name, ir, saved):
    case = CASES[name]()
    for loaded in both(saved(exported(name, ir))):
        assert_behaves(loaded, case.module, *case.call())


@pytest.mark.parametrize(("name", "ir"), VARIANTS)
def test_save_load_save_gives_the_same_bytes(name, ir):
    first = as_bytes(exported(name, ir))
    assert as_bytes(loader.load(io.BytesIO(first))) == first


@pytest.mark.parametrize(("name", "ir"), VARIANTS)
def test_matches_eager_on_a_second_device(name, ir, saved):
    case, path = CASES[name](), saved(exported(name, ir))
    for loaded in (
        *both(path, SECOND),
        loader.move(exported(name, ir), SECOND).module(),
        loader.load_module(path).to(SECOND),
    ):
        assert_behaves(loaded, case.module, *case.call(), device=SECOND, **LOOSE.get(name, {}))


@pytest.mark.parametrize("name", CASES)
def test_loaded_program_decomposes(name, saved):
    case = CASES[name]()
    assert_behaves(
        loader.load(saved(exported(name, "training"))).run_decompositions().module(),
        case.module,
        *case.call(),
    )


@pytest.mark.parametrize(("name", "ir"), VARIANTS)
def test_pt2_matches_eager_wherever_torch_can_write_one(name, ir, tmp_path):
    case, path = CASES[name](), tmp_path / "model.pt2"
    try:
        torch.export.save(exported(name, ir), path)
    except Exception:
        pytest.skip("torch cannot write this program")
    loader.convert(path, tmp_path / "converted")
    for loaded in (*both(path), loader.load_module(tmp_path / "converted")):
        assert_behaves(loaded, case.module, *case.call())
    assert_behaves(
        loader.load_module(path, SECOND_TYPE),
        case.module,
        *case.call(),
        device=SECOND_TYPE,
        **LOOSE.get(name, {}),
    )


@pytest.mark.parametrize("name", CASES)
def test_graph_and_metadata_are_unchanged(name, saved):
    original = exported(name, "training")
    loaded = loader.load(saved(original))
    assert isinstance(loaded, torch.export.ExportedProgram)
    assert loaded.graph_signature == original.graph_signature
    assert str(loaded.range_constraints) == str(original.range_constraints)
    assert loaded.call_spec == original.call_spec
    for new, old in zip(loaded.graph.nodes, original.graph.nodes, strict=True):
        assert (new.op, new.target, str(new.args), str(new.kwargs)) == (
            old.op,
            old.target,
            str(old.args),
            str(old.kwargs),
        )
        assert new.meta.get("nn_module_stack", {}) == old.meta.get("nn_module_stack", {})
        if isinstance(old.meta.get("val"), torch.Tensor):
            geometry = [
                str((v.shape, v.stride(), v.storage_offset(), v.dtype, v.device))
                for v in (new.meta["val"], old.meta["val"])
            ]
            assert geometry[0] == geometry[1]
