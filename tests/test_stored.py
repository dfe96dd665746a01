"""Pickled modules and MLflow models that earlier releases wrote open, and give eager's outputs."""

import os
import pickle
import shutil
import sys

import pytest
import safetensors.torch
import torch

import loader
from tests.support.oracle import FIXTURES, SECOND, assert_same

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
RELEASES = sorted(path.parent for path in FIXTURES.glob("stored/*/expected.safetensors"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def calls(release):
    """The inputs and outputs of eager's calls, in order."""
    stored = safetensors.torch.load_file(release / "expected.safetensors")
    for call in range(2):
        yield [stored[f"{call}.{name}"] for name in ("x", "shift", "y", "state")]


def assert_replays(module, release, device="cpu"):
    for x, shift, y, state in calls(release):
        assert_same(module(x.to(device), shift=shift.to(device)), {"y": y, "state": state}, device=device)


@pytest.mark.parametrize("device", ["cpu", SECOND])
@pytest.mark.parametrize("name", ["module.pkl", "module.pt"])
def test_a_pickled_module(name, device, release):
    if name == "module.pkl":
        module = pickle.loads((release / name).read_bytes())
    else:
        module = torch.load(release / name, weights_only=False)
    assert_replays(module.to(device), release, device)
    assert module.first.weight is module.second.weight
    assert_same(module.second(torch.zeros(1, 4, device=device))[0], module.second.bias)
    with pytest.raises(loader.InputError, match="64"):
        module(torch.ones(65, 4, device=device), shift=torch.ones(4, device=device))


def test_an_mlflow_model(release, tmp_path, monkeypatch):
    mlflow, folder = pytest.importorskip("mlflow"), release / "mlflow"
    if not folder.exists():
        shutil.unpack_archive(release / "mlflow.zip", folder := tmp_path)
    # MLflow puts the library that the model carries on the path.
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert_replays(loader.mlflow.load_model(folder).module(), release)
    served = mlflow.pyfunc.load_model(str(folder), model_config={"device": "cpu"})
    for x, shift, *expected in calls(release):
        outputs = served.predict({"x": x.numpy(), "shift": shift.numpy()})
        assert_same([torch.from_numpy(array) for array in outputs.values()], expected)
