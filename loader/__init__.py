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
)
from loader.version import VERSION

if TYPE_CHECKING:
    from loader.api.conversion import convert
    from loader.api.inspection import inspect, verify
    from loader.api.loading import load, load_all, load_module
    from loader.api.moving import move
    from loader.api.publishing import push_to_hub
    from loader.api.saving import save

__version__ = VERSION
__all__ = [
    "DeviceUnavailableError",
    "FormatError",
    "InputError",
    "LoaderError",
    "NotFoundError",
    "RelocationError",
    "StorageError",
    "UnsupportedError",
    "UntrustedError",
    "UsageError",
    "WeightsError",
    "convert",
    "inspect",
    "load",
    "load_all",
    "load_module",
    "move",
    "push_to_hub",
    "save",
    "verify",
]

# Functions are imported when first used, so that inspect and verify never import torch.
_HOMES = {
    **dict.fromkeys(("load", "load_all", "load_module"), "loading"),
    "move": "moving",
    **dict.fromkeys(("inspect", "verify"), "inspection"),
    "save": "saving",
    "convert": "conversion",
    "push_to_hub": "publishing",
}


def __getattr__(name: str) -> Any:
    if name == "mlflow":
        return importlib.import_module("loader.mlflow")
    if name not in _HOMES:
        raise AttributeError(f"module 'loader' has no attribute {name!r}")
    with paused_gc():
        return getattr(importlib.import_module(f"loader.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
