"""The input and output files of ``loader run``."""

import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from loader.artifact import addresses
from loader.checkpoints import files as checkpoints
from loader.errors import FormatError, StorageError, UsageError, printable
from loader.format import codec
from loader.running import dense
from loader.storage.commit import replacing_file
from loader.storage.files import os_errors
from loader.weights.memory import name_of

_SHOWN = 6


def read(path: Path) -> dict[str, torch.Tensor]:
    path = path.expanduser()
    with os_errors("read", path):
        if path.suffix.lower() in (".npy", ".npz"):
            return _read_numpy(path)
        try:
            return safetensors.torch.load(path.read_bytes())
        except safetensors.SafetensorError as error:
            raise FormatError(
                f"{printable(path)} is not a safetensors file ({printable(error)}). "
                "--inputs takes .safetensors, .npy and .npz."
            ) from None


def _read_numpy(path: Path) -> dict[str, torch.Tensor]:
    try:
        with path.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        native = {name: np.asarray(array) for name, array in arrays.items()}
        return {
            name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
            for name, array in native.items()
        }
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FormatError(
            f"{printable(path)} does not hold arrays of numbers ({printable(error)[:100]}). "
            "Write it with numpy.save or numpy.savez."
        ) from None


def named(given: Mapping[str, torch.Tensor], names: Sequence[str]) -> dict[str, torch.Tensor]:
    """NumPy calls arrays without a name arr_0, arr_1 and so on. They fill the inputs in order."""
    by_position = {f"arr_{index}": name for index, name in enumerate(names) if name not in given}
    return {key if key in names else by_position.get(key, key): tensor for key, tensor in given.items()}


def check_output(output: Path, *read_from: str | Path | None) -> None:
    """Refuse to replace an artifact's file, or one that the command reads, under any of its names."""
    output = output.expanduser()
    with os_errors("write", output):
        # Writing follows a symlink.
        for path in (output, output.resolve()):
            if path.suffix.lower() != ".safetensors" or codec.SHARD_NAME.fullmatch(path.name.lower()):
                raise UsageError(
                    "--output takes a name that ends in .safetensors, and is not that of a shard."
                )
        if not output.exists():
            return
        for source in filter(None, read_from):
            if any(path.exists() and path.samefile(output) for path in _files_read(source)):
                raise UsageError(
                    f"--output {printable(output)} would replace a file that this command reads. Choose another name."
                )


def _files_read(source: str | Path) -> list[Path]:
    path = addresses.parse(source, "read")
    if not isinstance(path, Path):
        return []
    if path.name == codec.GRAPH:
        path = path.parent
    with ExitStack() as stack:
        files = checkpoints.find(path, None, stack)
    if files is None:
        return [
            file
            for file in path.iterdir()
            if file.name == codec.GRAPH or codec.SHARD_NAME.fullmatch(file.name)
        ]
    return [path, *(Path(file.name) for file in files)]


def write(results: Mapping[str, object], path: Path) -> None:
    path = path.expanduser()
    numeric = {name: dense(v) for name, v in results.items() if isinstance(v, torch.Tensor | int | float)}
    if any(tensor.is_meta for tensor in numeric.values()):
        raise UsageError("--output needs values, and the outputs on meta have none. Pass another --device.")
    plain = {name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in numeric.items()}
    try:
        data = safetensors.torch.save(plain)
    except (KeyError, ValueError) as error:
        raise StorageError(f"safetensors cannot hold these outputs: {error}.") from None
    with os_errors("write", path), replacing_file(path, lambda: None) as stream:
        stream.write(data)


def _plain(value: object) -> object:
    """A value that JSON can hold."""
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or value is None or isinstance(value, int | str) else str(value)


def summary(name: str, value: object) -> dict[str, object]:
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
