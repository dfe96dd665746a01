"""An MLflow flavor: ``save_model``, ``log_model`` and ``load_model``, and pyfunc on any device."""

import importlib.metadata
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from loader.errors import FormatError, InputError, UsageError, import_extra

mlflow = import_extra("mlflow", "mlflow")

import numpy as np
import torch
import yaml
from mlflow.models import Model, ModelSignature
from mlflow.models.utils import _save_example
from mlflow.types import Schema, TensorSpec
from mlflow.utils import environment, model_utils

from loader import running
from loader.api import loading, saving
from loader.api.inspection import inspect
from loader.bridge.devices import MapLocation
from loader.pipeline import Request
from loader.report import Leaf, signature_of
from loader.version import VERSION
from loader.weights.memory import dtype_of, name_of

FLAVOR_NAME = "loader"
_DATA = "data"
_CODE = "code"
_LIBRARY = Path(__file__).resolve().parent
_DEPENDENCIES = ("torch", "safetensors", "numpy", "msgspec", "xxhash", "filelock", "typer", "rich")


def get_default_pip_requirements() -> list[str]:
    """What the library needs. A model carries the library itself, whose name on PyPI is not ours."""
    # A local label such as +cpu would tie the model to one kind of machine.
    return [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in _DEPENDENCIES]


def _copy_code(code_paths: Sequence[str] | None, folder: Path) -> None:
    """MLflow puts this folder on ``sys.path`` before it imports the flavor."""
    model_utils._validate_and_copy_code_paths(code_paths, str(folder), _CODE)
    for source in _LIBRARY.rglob("*.py"):
        copy = folder / _CODE / source.relative_to(_LIBRARY.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)


def save_model(
    program: saving.Programs,
    path: str | Path,
    *,
    examples: bool = False,
    mlflow_model: Any = None,
    signature: Any = None,
    input_example: Any = None,
    conda_env: Any = None,
    pip_requirements: Any = None,
    extra_pip_requirements: Any = None,
    code_paths: Sequence[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
    **save_options: Any,
) -> None:
    """Write an MLflow model folder. Further keywords, such as ``weights``, go to ``loader.save``.

    The values of the program's example inputs are left out unless ``examples`` is true.
    """
    folder = Path(path).expanduser().absolute()
    for code_path in map(Path, code_paths or ()):
        if code_path.stem == _LIBRARY.name and code_path.resolve() != _LIBRARY:
            raise UsageError(f"code_paths holds {code_path}, which has the name of this library. Rename it.")
    environment._validate_env_arguments(conda_env, pip_requirements, extra_pip_requirements)
    model_utils._validate_and_prepare_target_save_path(str(folder))
    saving.save(program, folder / _DATA, examples=examples, **save_options)
    programs = inspect(folder / _DATA).programs
    # MLflow lets a caller override only the keys that were saved.
    config = {
        "device": "auto",
        "name": next(iter(programs)),
        "trusted": None,
        "dtype": None,
        **(model_config or {}),
    }
    model = mlflow_model or Model()
    if signature is None:
        signature = ModelSignature(
            _schema(programs[config["name"]].inputs), _schema(programs[config["name"]].outputs)
        )
    model.signature, model.metadata = signature or None, metadata or model.metadata
    _save_example(model, input_example, str(folder))
    _copy_code(code_paths, folder)
    model.add_flavor(
        FLAVOR_NAME, data=_DATA, loader_version=VERSION, pytorch_version=str(torch.__version__), code=_CODE
    )
    files = {"conda_env": "conda.yaml", "python_env": "python_env.yaml"}
    mlflow.pyfunc.add_to_model(
        model, loader_module=__name__, data=_DATA, code=_CODE, model_config=config, **files
    )
    model.model_size_bytes = sum(file.stat().st_size for file in (folder / _DATA).iterdir())
    model.save(str(folder / "MLmodel"))
    if conda_env is None:
        defaults = get_default_pip_requirements()
        conda, requirements, constraints = environment._process_pip_requirements(
            defaults, pip_requirements, extra_pip_requirements
        )
    else:
        conda, requirements, constraints = environment._process_conda_env(conda_env)
    (folder / files["conda_env"]).write_text(yaml.safe_dump(conda), "utf-8")
    (folder / "requirements.txt").write_text("\n".join(requirements), "utf-8")
    if constraints:
        (folder / "constraints.txt").write_text("\n".join(constraints), "utf-8")
    environment._PythonEnv.current().to_yaml(str(folder / files["python_env"]))


def log_model(
    program: saving.Programs, name: str | None = None, *, artifact_path: str | None = None, **options: Any
) -> Any:
    """Log to the active run. Takes the keywords of ``save_model`` and of ``Model.log``."""
    return Model.log(
        artifact_path=artifact_path, name=name, flavor=sys.modules[__name__], program=program, **options
    )


def load_model(
    model_uri: str, map_location: MapLocation = None, *, dst_path: str | None = None, **options: Any
) -> Any:
    """The model as an ExportedProgram. Further keywords go to ``loader.load``."""
    folder = Path(mlflow.artifacts.download_artifacts(str(model_uri), dst_path=dst_path))
    if FLAVOR_NAME not in Model.load(str(folder)).flavors:
        raise FormatError(
            f"The MLflow model has no {FLAVOR_NAME!r} flavor. Log it with loader.mlflow.log_model."
        )
    return loading.load(folder / _DATA, map_location, **options)


def _numpy_dtype(name: str) -> np.dtype:
    """bfloat16 and float8, which NumPy lacks, travel as float32."""
    return np.dtype("float32" if name.startswith(("bfloat", "float8")) else name)


def _schema(leaves: Sequence[Leaf]) -> Any:
    numbers = {"int": "int64", "float": "float64", "bool": "bool"}
    specs = []
    for leaf in leaves:
        if dtype := leaf.dtype or numbers.get(leaf.kind):
            shape = [size if isinstance(size, int) else -1 for size in leaf.shape or ()]
            specs.append((_numpy_dtype(dtype), shape, leaf.name))
    # A lone tensor goes unnamed, so that callers pass and get a bare array.
    return (
        Schema([TensorSpec(dtype, shape, name if len(specs) > 1 else None) for dtype, shape, name in specs])
        if specs
        else None
    )


class _Predictor:
    def __init__(self, runner: running.Runner) -> None:
        self._runner = runner
        inputs, outputs = signature_of(runner.program)
        self._dtypes = {leaf.name: leaf.dtype for leaf in inputs if leaf.kind != "constant"}
        self._outputs = [leaf.name for leaf in outputs if leaf.kind != "constant"]

    def get_raw_model(self) -> torch.nn.Module:
        return self._runner.module

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        if not isinstance(model_input, Mapping):
            if len(self._dtypes) != 1:
                raise InputError(f"The model takes a dict of arrays, with the keys {list(self._dtypes)}.")
            model_input = dict.fromkeys(self._dtypes, model_input)
        given = {name: self._tensor(name, array) for name, array in model_input.items()}
        results = self._runner(given)
        arrays = {name: _array(torch.as_tensor(results[name])) for name in self._outputs}
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays

    def _tensor(self, name: str, array: Any) -> torch.Tensor:
        # A copy, because the program may write to its input.
        tensor, dtype = torch.from_numpy(np.array(array)), self._dtypes.get(name)
        return tensor.to(dtype_of(dtype)) if dtype and "float" in dtype else tensor


def _array(tensor: torch.Tensor) -> np.ndarray:
    return (
        tensor.detach()
        .to("cpu", dtype_of(_numpy_dtype(name_of(tensor.dtype)).name), copy=True)
        .numpy(force=True)
    )


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> _Predictor:
    config = model_config or {}
    request = Request(
        config.get("device", "auto"),
        config.get("name"),
        trusted=config.get("trusted"),
        dtype=config.get("dtype"),
    )
    return _Predictor(running.load_runner(path, request, with_examples=False))
