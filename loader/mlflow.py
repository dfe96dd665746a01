"""An MLflow flavor: ``save_model``, ``log_model``, ``load_model`` and ``load_module``, and pyfunc on any device."""

import importlib.metadata
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from loader.errors import FormatError, InputError, UsageError, import_extra, printable

mlflow = import_extra("mlflow", "mlflow")

import numpy as np
import torch
import yaml
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.models.utils import _save_example
from mlflow.types import Schema, TensorSpec
from mlflow.utils import environment, model_utils

from loader import running
from loader.api import loading, saving
from loader.api.conversion import convert
from loader.api.inspection import inspect
from loader.api.publishing import is_program
from loader.artifact.addresses import Location
from loader.bridge.devices import MapLocation
from loader.module.loaded import LoadedModule
from loader.pipeline import Request
from loader.report import Leaf, signature_of
from loader.version import VERSION
from loader.weights.memory import dtype_of, name_of

FLAVOR_NAME = "loader"
_DATA = "data"
_CODE = "code"
_ENVIRONMENTS = {"conda_env": "conda.yaml", "python_env": "python_env.yaml"}
# MLflow lets a caller override only the keys that were saved, so all are.
_CONFIG = {"device": "auto", **dict.fromkeys(("name", "trusted", "dtype", "device_map", "max_memory"))}
_LIBRARY = Path(__file__).resolve().parent
_DEPENDENCIES = (
    "torch",
    "safetensors",
    "numpy",
    "msgspec",
    "xxhash",
    "zlib-ng",
    "filelock",
    "typer",
    "rich",
    "tenacity",
)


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
    program: saving.Programs | Location,
    path: str | Path,
    *,
    examples: bool = False,
    mlflow_model: Model | None = None,
    signature: ModelSignature | Literal[False] | None = None,
    input_example: Any = None,
    conda_env: dict[str, Any] | str | None = None,
    pip_requirements: Sequence[str] | str | None = None,
    extra_pip_requirements: Sequence[str] | str | None = None,
    code_paths: Sequence[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
    **save_options: Any,
) -> None:
    """Write an MLflow model folder. The arguments that are not listed here are those of MLflow's own flavors.

    Args:
        program: What ``loader.save`` takes; or where an artifact or a .pt2 is, which is converted and not loaded.
        path: A folder that is empty or does not exist yet.
        examples: True also stores the values of the program's example inputs.
        signature: In place of the one that comes from the program. False stores none.
        input_example: Also tensors, as a tuple of arguments, a dict of keywords, or ``program.example_inputs``.
        model_config: What pyfunc loads with: ``device``, ``name``, ``trusted``, ``dtype``, ``device_map`` and
            ``max_memory``.
        save_options: Further keywords for ``loader.save``, such as ``weights``, or for ``loader.convert``.

    Raises:
        LoaderError: Any error of ``loader.save`` or ``loader.convert``.

    Example:
        >>> loader.mlflow.save_model(program, "mlflow-model", model_config={"device": "cpu"})
    """
    folder = Path(path).expanduser().absolute()
    for code_path in map(Path, code_paths or ()):
        if code_path.stem == _LIBRARY.name and code_path.resolve() != _LIBRARY:
            raise UsageError(f"code_paths holds {code_path}, which has the name of this library. Rename it.")
    environment._validate_env_arguments(conda_env, pip_requirements, extra_pip_requirements)
    config = _config(model_config or {})
    write: Callable[..., None] = saving.save if is_program(program) else convert
    with _filling(folder):
        write(program, folder / _DATA, examples=examples, **save_options)
        programs = inspect(folder / _DATA).programs
        if config["name"] is None:
            config["name"] = next(iter(programs))
        served = programs.get(config["name"])
        if served is None:
            raise UsageError(
                f"model_config names the program {config['name']!r}. Pass one of {list(programs)}."
            )
        model = mlflow_model or Model()
        if signature is None:
            signature = ModelSignature(_schema(served.inputs), _schema(served.outputs))
        model.signature, model.metadata = signature or None, metadata or model.metadata
        is_named = bool(signature and signature.inputs and signature.inputs.has_input_names())
        _save_example(model, _example(input_example, served.inputs, is_named), str(folder))
        _copy_code(code_paths, folder)
        _write_description(model, config, folder)
        _write_environments(folder, conda_env, pip_requirements, extra_pip_requirements)


@contextmanager
def _filling(folder: Path) -> Iterator[None]:
    """MLflow refuses a folder that is not empty, so a failure must not leave anything in it."""
    model_utils._validate_and_prepare_target_save_path(str(folder))
    try:
        yield
    except BaseException:
        for path in list(folder.iterdir()):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        raise


def _config(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UsageError(f"model_config takes a dict, with keys among {list(_CONFIG)}.")
    if unknown := [key for key in given if key not in _CONFIG]:
        warnings.warn(
            f"{unknown} in model_config will have no effect. Its keys are {list(_CONFIG)}.", stacklevel=3
        )
    return _CONFIG | _for_yaml(given)


def _for_yaml(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_for_yaml(key): _for_yaml(item) for key, item in value.items()}
    if isinstance(value, torch.dtype):
        return name_of(value)
    return str(value) if isinstance(value, torch.device) else value


def _write_description(model: Model, config: dict[str, Any], folder: Path) -> None:
    model.add_flavor(
        FLAVOR_NAME, data=_DATA, loader_version=VERSION, pytorch_version=str(torch.__version__), code=_CODE
    )
    mlflow.pyfunc.add_to_model(
        model, loader_module=__name__, data=_DATA, code=_CODE, model_config=config, **_ENVIRONMENTS
    )
    model.model_size_bytes = sum(file.stat().st_size for file in (folder / _DATA).iterdir())
    model.save(str(folder / "MLmodel"))


def _write_environments(folder: Path, conda_env: object, pip: object, extra_pip: object) -> None:
    if conda_env is None:
        defaults = get_default_pip_requirements()
        conda, requirements, constraints = environment._process_pip_requirements(defaults, pip, extra_pip)
    else:
        conda, requirements, constraints = environment._process_conda_env(conda_env)
    (folder / _ENVIRONMENTS["conda_env"]).write_text(yaml.safe_dump(conda), "utf-8")
    (folder / "requirements.txt").write_text("\n".join(requirements), "utf-8")
    if constraints:
        (folder / "constraints.txt").write_text("\n".join(constraints), "utf-8")
    environment._PythonEnv.current().to_yaml(str(folder / _ENVIRONMENTS["python_env"]))


def log_model(
    program: saving.Programs | Location,
    name: str | None = None,
    *,
    artifact_path: str | None = None,
    **options: Any,
) -> ModelInfo:
    """Log to the active run. Takes the keywords of ``save_model`` and of ``Model.log``.

    Returns:
        MLflow's ``ModelInfo``, whose ``model_uri`` the loaders here take.

    Example:
        >>> info = loader.mlflow.log_model(program, "model", registered_model_name="bert")
    """
    return Model.log(
        artifact_path=artifact_path, name=name, flavor=sys.modules[__name__], program=program, **options
    )


def load_model(
    model_uri: str, map_location: MapLocation = None, *, dst_path: str | None = None, **options: Any
) -> torch.export.ExportedProgram:
    """Load a model of this flavor, or of MLflow's PyTorch flavor in its "pt2" format, as an ExportedProgram.

    Args:
        model_uri: Any address that MLflow takes, such as ``"models:/bert/1"``, or a model's folder.
        map_location: As for ``loader.load``.
        dst_path: The local folder to which MLflow downloads the model.
        options: Further keywords for ``loader.load``.

    Raises:
        LoaderError: Any error of ``loader.load``.
        MlflowException: MLflow cannot resolve the address.

    Example:
        >>> program = loader.mlflow.load_model("models:/bert/1", "cpu")
    """
    return loading.load(_fetch(model_uri, dst_path), map_location, **options)


def load_module(
    model_uri: str, map_location: MapLocation = None, *, dst_path: str | None = None, **options: Any
) -> LoadedModule:
    """As ``load_model``, but a callable nn.Module. Further keywords go to ``loader.load_module``.

    Example:
        >>> model = loader.mlflow.load_module("models:/bert/1", "auto")
    """
    return loading.load_module(_fetch(model_uri, dst_path), map_location, **options)


def _fetch(model_uri: str, dst_path: str | None) -> Path:
    """The model's artifact or .pt2 on this machine. Its ``code_paths`` can be imported from now on."""
    folder = Path(mlflow.artifacts.download_artifacts(str(model_uri), dst_path=dst_path))
    flavors = Model.load(str(folder)).flavors
    if FLAVOR_NAME in flavors:
        flavor, data = flavors[FLAVOR_NAME], folder / _DATA
    elif "pytorch" in flavors:
        flavor, data = flavors["pytorch"], folder / _DATA / "model.pt2"
        if not data.is_file():
            raise FormatError(
                "The MLflow model is a pickled module, which holds no graph. Open it with mlflow.pytorch.load_model, "
                'or log it with serialization_format="pt2" or with loader.mlflow.log_model.'
            )
    else:
        raise FormatError(
            f"The MLflow model has no {FLAVOR_NAME!r} or 'pytorch' flavor. Log it with loader.mlflow.log_model."
        )
    # The library is imported already, and a worker that inherits sys.path must not get the model's copy instead.
    if any(path.name != _LIBRARY.name for path in (folder / _CODE).glob("*")):
        model_utils._add_code_from_conf_to_system_path(str(folder), flavor)
    return data


def _example(example: Any, inputs: Sequence[Leaf], is_named: bool) -> Any:
    """The arguments of a call become the arrays that a served model takes. MLflow's own forms stay as they are."""
    args = example
    kwargs: Mapping[str, object] = {}
    match example:
        case tuple([tuple(), Mapping()]):
            args, kwargs = example
        case tuple([data, Mapping() as params]) if not _has_tensors(params):
            return _example(data, inputs, is_named), params
        case tuple():
            pass
        case _ if not _has_tensors(example):
            return example
        case Mapping():
            args, kwargs = (), example
        case torch.Tensor():
            args = (example,)
    names = [leaf.name for leaf in inputs if leaf.kind != "constant"]
    found = running.by_name(args, kwargs, inputs)
    if len(found) < len(names) or len(args) > len(inputs):
        raise UsageError(f"input_example does not fit the program. Pass a dict with the keys {names}.")
    arrays = {name: _array(found[name]) for name in names}
    return arrays[names[0]] if len(names) == 1 and not is_named else arrays


def _has_tensors(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_has_tensors, value)) if isinstance(value, tuple | list) else torch.is_tensor(value)


def _numpy_dtype(name: str) -> np.dtype:
    """bfloat16 and float8, which NumPy lacks, travel as float32."""
    return np.dtype("float32" if name.startswith(("bfloat", "float8")) else name)


def _schema(leaves: Sequence[Leaf]) -> Schema | None:
    numbers = {"int": "int64", "float": "float64", "bool": "bool"}
    specs = []
    for leaf in leaves:
        if dtype := leaf.dtype or numbers.get(leaf.kind):
            shape = [size if isinstance(size, int) else -1 for size in leaf.shape or ()]
            specs.append((_numpy_dtype(dtype), shape, leaf.name))
    if not specs:
        return None
    # A lone tensor goes unnamed, so that callers pass and get a bare array.
    return Schema(
        [TensorSpec(dtype, shape, name if len(specs) > 1 else None) for dtype, shape, name in specs]
    )


class _ServedInputError(MlflowException, InputError):
    """A model server passes only an MlflowException's text on to its client."""


class _Predictor:
    def __init__(self, harness: running.Harness) -> None:
        self._harness = harness
        _, outputs = signature_of(harness.program)
        self._outputs = [leaf.name for leaf in outputs if leaf.kind != "constant"]

    def get_raw_model(self) -> torch.nn.Module:
        return self._harness.module

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        try:
            return self._predict(model_input)
        except InputError as error:
            raise _ServedInputError.invalid_parameter_value(str(error)) from error

    def _predict(self, model_input: Any) -> Any:
        names = list(self._harness.dtypes)
        if not isinstance(model_input, Mapping):
            if len(names) != 1:
                raise InputError(f"The model takes a dict of arrays, with the keys {names}.")
            model_input = {names[0]: model_input}
        given = {name: self._tensor(name, array) for name, array in model_input.items()}
        results = self._harness(given)
        arrays = {name: _array(results[name]) for name in self._outputs}
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays

    def _tensor(self, name: str, array: Any) -> torch.Tensor:
        try:
            # A copy, because the program may write to its input.
            tensor = array.detach().clone() if torch.is_tensor(array) else torch.from_numpy(np.array(array))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name!r} must be an array of numbers: {printable(error)[:200]}") from None
        return self._harness.in_own_dtype(name, tensor)


def _array(value: object) -> np.ndarray:
    tensor = running.dense(value)
    dtype = dtype_of(_numpy_dtype(name_of(tensor.dtype)).name)
    return tensor.to("cpu", dtype, copy=True).numpy(force=True)


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> _Predictor:
    config = {**_CONFIG, **(model_config or {})}
    request = Request(config["device"], **{key: config[key] for key in _CONFIG if key != "device"})
    return _Predictor(running.load_harness(path, request, with_examples=False))
