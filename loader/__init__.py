"""Save torch.export programs without pickle, and load them fast on any device."""

import importlib
from typing import TYPE_CHECKING, Any

from loader.collector import paused_gc
from loader.errors import (
    DeviceUnavailableError,
    FormatError,
    InputError,
    LoaderError,
    NotFoundError,
    RelocationError,
    StorageError,
    UnsupportedError,
    UntrustedError,
    UsageError,
    WeightsError,
    checking_torch,
)
from loader.version import VERSION

if TYPE_CHECKING:
    from loader.api.conversion import convert
    from loader.api.forking import fork
    from loader.api.inspection import inspect, verify
    from loader.api.loading import load, load_all, load_module
    from loader.api.moving import move
    from loader.api.publishing import push_to_hub
    from loader.api.saving import save
    from loader.api.staging import load_stage
    from loader.module.loaded import LoadedModule
    from loader.report import Leaf, ProgramReport, Report, WeightGroup

__version__ = VERSION
__all__ = [
    "DeviceUnavailableError",
    "FormatError",
    "InputError",
    "Leaf",
    "LoadedModule",
    "LoaderError",
    "NotFoundError",
    "ProgramReport",
    "RelocationError",
    "Report",
    "StorageError",
    "UnsupportedError",
    "UntrustedError",
    "UsageError",
    "WeightGroup",
    "WeightsError",
    "convert",
    "fork",
    "inspect",
    "load",
    "load_all",
    "load_module",
    "load_stage",
    "move",
    "push_to_hub",
    "save",
    "verify",
]

# Functions are imported when first used, so that inspect and verify never import torch.
_HOMES = {
    **dict.fromkeys(("load", "load_all", "load_module"), "api.loading"),
    **dict.fromkeys(("inspect", "verify"), "api.inspection"),
    **dict.fromkeys(("Leaf", "ProgramReport", "Report", "WeightGroup"), "report"),
    "fork": "api.forking",
    "load_stage": "api.staging",
    "move": "api.moving",
    "save": "api.saving",
    "convert": "api.conversion",
    "push_to_hub": "api.publishing",
    "LoadedModule": "module.loaded",
}


def __getattr__(name: str) -> Any:
    if name == "mlflow":
        return importlib.import_module("loader.mlflow")
    if name not in _HOMES:
        raise AttributeError(f"module 'loader' has no attribute {name!r}")
    with paused_gc(), checking_torch():
        return getattr(importlib.import_module(f"loader.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
