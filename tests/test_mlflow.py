"""The MLflow flavor, against a real tracking server and a real model server."""

import importlib
import json
import os
import re
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch

import loader
from tests.support.cases import CASES
from tests.support.oracle import (
    FIXTURES,
    ROOT,
    SECOND,
    SECOND_TYPE,
    all_weights,
    assert_same,
    export,
    export_on_fake,
    python,
)
from tests.support.servers import process

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
mlflow = pytest.importorskip("mlflow")
X = torch.randn(3, 4)


@pytest.mark.servers
def test_register_a_cuda_model_then_load_and_serve_it_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    module = CASES["tied"]().module
    command, address = (
        [sys.executable, "-m", "mlflow"],
        ["--host", "127.0.0.1", "--port", "{port}", "--workers", "1"],
    )
    with process(
        [*command, "server", "--backend-store-uri", f"sqlite:///{tmp_path}/mlflow.db", *address], "/health"
    ) as tracking:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking)
        with mlflow.start_run():
            loader.mlflow.log_model(
                export_on_fake(module, (X,)),
                "model",
                weights=all_weights(module),
                registered_model_name="tied",
            )
        assert_same(loader.mlflow.load_model("models:/tied/1", map_location="cpu").module()(X), module(X))
        with process(
            [*command, "models", "serve", "-m", "models:/tied/1", "--env-manager", "local", *address], "/ping"
        ) as served:
            body = json.dumps({"inputs": X.tolist()}).encode()
            with urllib.request.urlopen(
                urllib.request.Request(f"{served}/invocations", body, {"Content-Type": "application/json"})
            ) as reply:
                assert_same(torch.tensor(json.load(reply)["predictions"]), module(X))


def test_model_config_takes_a_device_map(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4, bias=False))
    path = str(tmp_path / "model")
    loader.mlflow.save_model(torch.export.export(module, (X,)), path)
    for config in (
        {"device_map": {"0": SECOND, "": "cpu"}},
        {"device_map": "auto", "max_memory": {SECOND: 64}},
    ):
        served = mlflow.pyfunc.load_model(path, model_config=config)
        for loaded in (served.get_raw_model(), loader.mlflow.load_module(path, **config)):
            assert [str(weight.device) for weight in loaded.parameters()] == [SECOND, "cpu"]
        assert_same(torch.from_numpy(served.predict(X.numpy())), module(X))


def test_signature_requirements_and_device(tmp_path):
    rows = {0: torch.export.Dim("rows")}
    function = lambda s, x, table, k: {"sum": (x + table["ids"]).bfloat16(), "scaled": x * k}
    ids = torch.ones(3, 1, dtype=torch.long)
    loader.mlflow.save_model(
        export(function, X, {"ids": ids}, 2, dynamic=(rows, {"ids": rows}, None)), tmp_path / "model"
    )
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"), model_config={"device": SECOND_TYPE})
    specs = [(spec.name, spec.type.name, spec.shape) for spec in model.metadata.signature.inputs.inputs]
    assert specs == [("args_0", "float32", (-1, 4)), ("args_1['ids']", "int64", (-1, 1))]
    result = model.predict(
        {"args_0": np.ones((5, 4), np.float32), "args_1['ids']": np.ones((5, 1), np.int64)}
    )
    assert {name: array.sum() for name, array in result.items()} == {
        "output['sum']": 40,
        "output['scaled']": 40,
    }
    with pytest.raises(loader.DeviceUnavailableError):
        mlflow.pyfunc.load_model(str(tmp_path / "model"), model_config={"device": "cuda:99"})


WITHOUT_THE_LIBRARY = """
import importlib.util, sys, numpy, mlflow.pyfunc
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
sys.path[:] = [entry for entry in sys.path if entry not in ("", sys.argv[2])]
model = mlflow.pyfunc.load_model(sys.argv[1], model_config={"device": "cpu"})
import helper, loader
assert loader.__file__.startswith(sys.argv[1]), loader.__file__
print(model.predict(numpy.ones((3, 4), numpy.float32)).tolist())
"""


def test_a_model_carries_the_library_and_requires_only_its_dependencies(small, tmp_path):
    (tmp_path / "helper.py").touch()
    loader.mlflow.save_model(small, tmp_path / "model", code_paths=[str(tmp_path / "helper.py")])
    for name in ("requirements.txt", "conda.yaml", "python_env.yaml"):
        assert "loader" not in (tmp_path / "model" / name).read_text()
    required = re.findall(r"(\S+)==", (tmp_path / "model" / "requirements.txt").read_text())
    declared = (ROOT / "pyproject.toml").read_text().partition("dependencies = [")[2].partition("]")[0]
    assert set(required) == {"mlflow", *re.findall(r'"([\w-]+)', declared)}
    printed = python(WITHOUT_THE_LIBRARY, tmp_path / "model", ROOT)
    assert_same(torch.tensor(json.loads(printed.splitlines()[-1])), small.module()(torch.ones(3, 4)))
    with pytest.raises(loader.UsageError, match="name of this library"):
        loader.mlflow.save_model(small, tmp_path / "other", code_paths=[str(tmp_path / "loader.py")])


@pytest.mark.parametrize("options", [{}, {"examples": True}])
def test_example_values_are_logged_only_on_request(options, small, tmp_path):
    loader.mlflow.save_model(small, tmp_path, **options)
    secret = small.example_inputs[0][0].numpy().tobytes()
    assert any(secret in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()) == bool(options)
    assert_same(loader.mlflow.load_model(tmp_path).module()(X), small.module()(X))


@pytest.mark.parametrize("kind", ["artifact", "pt2"])
def test_a_file_is_logged_without_a_load_and_opens_as_a_module(kind, tmp_path):
    source = FIXTURES / ("format-1/cuda-transformer" if kind == "artifact" else "pt2/torch-2.11.pt2")
    loader.mlflow.save_model(source, tmp_path)
    module = loader.mlflow.load_module(tmp_path, map_location="cpu", mmap=True)
    original = loader.load(source, "cpu")
    args, kwargs = original.example_inputs
    assert isinstance(module, loader.LoadedModule) and not loader.inspect(tmp_path / "data").examples
    assert_same(module(*args, **kwargs), original.module()(*args, **kwargs))


def test_a_model_of_the_pytorch_flavor_opens_on_another_device(tmp_path):
    model, options = torch.nn.Linear(4, 2), {"pip_requirements": [], "input_example": X.numpy()}
    mlflow.pytorch.save_model(model, tmp_path / "pt2", serialization_format="pt2", **options)
    for loaded in (
        loader.mlflow.load_module(tmp_path / "pt2", SECOND),
        loader.mlflow.load_model(tmp_path / "pt2", SECOND).module(),
    ):
        assert_same(loaded(X.to(SECOND)), model(X), device=SECOND)
    mlflow.pytorch.save_model(model, tmp_path / "pickle", serialization_format="pickle", pip_requirements=[])
    with pytest.raises(loader.FormatError, match="pickled module"):
        loader.mlflow.load_module(tmp_path / "pickle")


@pytest.mark.parametrize("how", ["load_model", "load_module"])
def test_code_paths_can_be_imported_after_a_load(how, small, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / f"for_{how}.py").write_text("ANSWER = 42")
    loader.mlflow.save_model(small, tmp_path / "model", code_paths=[str(tmp_path / f"for_{how}.py")])
    getattr(loader.mlflow, how)(tmp_path / "model")
    assert importlib.import_module(f"for_{how}").ANSWER == 42


@pytest.mark.parametrize("form", ["tensor", "tuple of one", "dict", "tuple"])
def test_tensors_as_the_input_example(form, tmp_path):
    one = form in ("tensor", "tuple of one")
    program = export(lambda s, x: x * 2, X) if one else export(lambda s, x, y: x + y, X, X.clone())
    given = X.clone().requires_grad_()
    examples = {
        "tensor": given,
        "tuple of one": (given,),
        "dict": {"args_0": X, "args_1": X},
        "tuple": (X, X),
    }
    loader.mlflow.save_model(program, tmp_path, input_example=examples[form])
    model = mlflow.pyfunc.load_model(str(tmp_path), model_config={"device": "cpu"})
    assert_same(torch.from_numpy(model.predict(model.input_example)), X * 2)


def test_the_client_of_a_server_reads_why_its_input_is_refused(tmp_path):
    from fastapi.testclient import TestClient
    from mlflow.pyfunc import scoring_server

    rows = {0: torch.export.Dim("rows", max=7)}
    loader.mlflow.save_model(export(lambda s, x: x * 2, X, dynamic=(rows,)), tmp_path)
    model = mlflow.pyfunc.load_model(str(tmp_path), model_config={"device": "cpu"})
    with pytest.raises(loader.InputError, match="7") as error:
        model.predict(np.ones((9, 4), np.float32))
    reply = TestClient(scoring_server.init(model)).post("/invocations", json={"inputs": [[1.0] * 4] * 9})
    assert reply.status_code == 400 and str(error.value) in reply.json()["message"]


def test_mistakes_in_a_config_or_an_input_are_named(tmp_path):
    program = export(lambda s, x: x + 1, X)
    with pytest.raises(loader.UsageError, match=r"'decode'. Pass one of \['model'\]"):
        loader.mlflow.save_model(program, tmp_path / "model", model_config={"name": "decode"})
    loader.mlflow.save_model(program, tmp_path / "model", signature=False)
    with pytest.raises(loader.InputError, match="array of numbers"):
        mlflow.pyfunc.load_model(str(tmp_path / "model"), model_config={"device": "cpu"}).predict(["text"])


def test_the_arguments_of_a_call_as_the_input_example(tmp_path):
    function = lambda s, x, table, k: (x - table["b"]) * k + table["a"][0]
    args = (X, {"a": [X + 1], "b": X * 3}, 2)
    program = export(function, *args)
    reordered = {"b": X * 3, "a": [X + 1]}
    forms = [
        program.example_inputs,
        (X, reordered),
        ((X,), {"args_1": reordered}),
        {"args_1": reordered, "args_0": X},
        (X.numpy(), (X + 1).numpy(), (X * 3).numpy()),
    ]
    for index, form in enumerate(forms):
        loader.mlflow.save_model(program, tmp_path / str(index), input_example=form)
        model = mlflow.pyfunc.load_model(str(tmp_path / str(index)), model_config={"device": "cpu"})
        assert_same(torch.from_numpy(model.predict(model.input_example)), function(None, *args))


def test_a_failed_save_can_be_tried_again(small, tmp_path):
    with pytest.raises(loader.UsageError, match="input_example does not fit"):
        loader.mlflow.save_model(small, tmp_path, input_example={"other": X})
    with pytest.warns(UserWarning, match=r"\['map_location'\] in model_config will have no effect"):
        config = {
            "map_location": "cpu",
            "device": torch.device("cpu"),
            "dtype": {torch.float32: torch.float64},
        }
        loader.mlflow.save_model(small, tmp_path, model_config=config)
    assert mlflow.pyfunc.load_model(str(tmp_path)).predict(X.numpy()).dtype == np.float64


def test_serving_loses_no_digits_and_no_imaginary_parts(tmp_path):
    function = lambda s, x: ((x.double() / 3).sum().item(), x.to_sparse())
    loader.mlflow.save_model(export(function, X), tmp_path, signature=False)
    model = mlflow.pyfunc.load_model(str(tmp_path), model_config={"device": "cpu"})
    number, matrix = model.predict(X.clone().requires_grad_()).values()
    assert number.item() == function(None, X)[0] and np.array_equal(matrix, X.numpy())
    with pytest.raises(loader.InputError, match="complex64"):
        model.predict(X.numpy() + 1j)
