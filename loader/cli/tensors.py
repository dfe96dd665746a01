"""The input and output files of ``loader run``."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from loader.errors import FormatError, StorageError, UsageError, printable
from loader.format import codec
from loader.storage.commit import replacing_file
from loader.storage.files import os_errors
from loader.weights.memory import name_of

_SHOWN = 6


def read(path: Path) -> dict[str, torch.Tensor]:
    try:
        with os_errors("read", path):
            return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise FormatError(f"{printable(path)} is not a safetensors file ({printable(error)}).") from None


def write(results: Mapping[str, Any], path: Path) -> None:
    if path.suffix.lower() != ".safetensors" or codec.SHARD_NAME.fullmatch(path.name):
        raise UsageError("--output takes a new name that ends in .safetensors.")
    numeric = {
        name: torch.as_tensor(value)
        for name, value in results.items()
        if isinstance(value, torch.Tensor | int | float)
    }
    plain = {
        name: t.to_dense().cpu().clone(memory_format=torch.contiguous_format) for name, t in numeric.items()
    }
    try:
        data = safetensors.torch.save(plain)
    except (KeyError, ValueError) as error:
        raise StorageError(f"safetensors cannot hold these outputs: {error}.") from None
    with os_errors("write", path), replacing_file(path, lambda: None) as stream:
        stream.write(data)


def _plain(value: Any) -> Any:
    """A value that JSON can hold."""
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or value is None or isinstance(value, int | str) else str(value)


def summary(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, torch.Tensor):
        return {
            "name": name,
            "dtype": type(value).__name__,
            "shape": None,
            "device": None,
            "values": [_plain(value)],
        }
    first = [] if value.is_meta else value.to_dense().flatten()[:_SHOWN].cpu().tolist()
    described = {"dtype": name_of(value.dtype), "shape": list(value.shape), "device": str(value.device)}
    return {"name": name, **described, "values": list(map(_plain, first))}
