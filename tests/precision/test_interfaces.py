"""--dtype, and the key of that name in an MLflow model's configuration."""

import json

import pytest
import torch
from typer.testing import CliRunner

from loader.cli.commands import app


@pytest.fixture
def linear():
    return torch.export.export(torch.nn.Linear(4, 2), (torch.ones(3, 4),))


def command(*args):
    result = CliRunner().invoke(app, [*map(str, args), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_commands_take_a_dtype(linear, saved, tmp_path):
    path = saved(linear)
    planned = command("inspect", path, "--dtype", "bfloat16")["relocation"]
    assert planned["dtypes"] == [{"program": "model", "old": "float32", "new": "bfloat16"}]
    assert planned["memory"] == {"cpu": 20}
    assert "-> bfloat16" in CliRunner().invoke(app, ["inspect", str(path), "--dtype", "bfloat16"]).stdout
    command("convert", path, tmp_path / "half", "--dtype", "float16")
    assert command("run", tmp_path / "half")["outputs"][0]["dtype"] == "float16"
    assert command("run", tmp_path / "half", "--dtype", "auto")["outputs"][0]["dtype"] == "float32"


def test_mlflow_takes_a_dtype(linear, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    from loader.mlflow import save_model

    save_model(linear, tmp_path / "model")
    model = mlflow.pyfunc.load_model(
        str(tmp_path / "model"), model_config={"device": "cpu", "dtype": "float64"}
    )
    assert model.predict(torch.ones(3, 4).numpy()).dtype == "float64"
