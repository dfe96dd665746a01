"""Find the files of a checkpoint, here or at an address, and the tensors in safetensors files. No torch."""

import codecs
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from msgspec import Struct

from loader.artifact.addresses import Options
from loader.errors import FormatError, NotFoundError, Option, StorageError, printable
from loader.format import codec, limits, shards
from loader.format.dtypes import DTYPES, nbytes
from loader.records import Piece
from loader.storage.files import ZIP_MAGIC, File, os_errors
from loader.storage.folders import open_paths
from loader.storage.foreign import impostor
from loader.storage.zips import ZipReader

# What transformers looks for in a folder, in its order.
_STANDARD = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_TRAINER_SETTINGS = "training_args.bin"
_SUFFIXES = (".safetensors", ".json", *_PICKLES)
_NO_CHECKPOINT = (
    "is not a safetensors file, a torch.save checkpoint or an artifact. Pass its tensors as a state dict."
)

Siblings = Callable[[Sequence[str]], list[File]]
"""Opens files beside an index, by their names."""


class _Index(Struct):
    weight_map: dict[str, str] | None = None


def find(location: Path | str, options: Options, stack: ExitStack, partly: bool = False) -> list[File] | None:
    """The files of a checkpoint, or None if an artifact is there: its graph archive outranks any other file."""
    if isinstance(location, Path):
        with os_errors("read", location):
            return _local(location, stack)
    if location.startswith("hf://"):
        return _on_hub(location, options, stack, partly)
    return _at_url(location, options, stack)


def _local(path: Path, stack: ExitStack) -> list[File] | None:
    if path.is_dir() and (path / codec.GRAPH).exists():
        return None
    folder, names = (path, _choose(path)) if path.is_dir() else (path.parent, [path.name])

    def inside(names: Sequence[str]) -> list[File]:
        paths = [folder / name for name in names]
        return open_paths(paths, list(map(str, paths)), stack)

    files = inside(names)
    return _follow(names[0], files[0], inside) if len(files) == 1 else files


def _choose(folder: Path) -> list[str]:
    # macOS leaves a "._" twin beside each file on foreign disks.
    present = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))

    def ending(*suffixes: str) -> list[str]:
        return [name for name in present if name.lower().endswith(suffixes)]

    for name in _STANDARD:
        if name in present:
            return [name]
    if len(ending(".safetensors.index.json")) == 1:
        return ending(".safetensors.index.json")
    if ending(".safetensors"):
        return ending(".safetensors")
    # Several pickles without an index are usually several epochs, or a model and its optimizer.
    candidates = ending(".index.json") or [name for name in ending(*_PICKLES) if name != _TRAINER_SETTINGS]
    if len(candidates) == 1:
        return candidates
    if not candidates:
        # A training run keeps each checkpoint in a folder of its own.
        candidates = [name for name in present if any(os.path.isfile(folder / name / f) for f in _STANDARD)]
    raise _no_checkpoint(folder, candidates)


def _no_checkpoint(place: object, candidates: Sequence[str] = ()) -> NotFoundError:
    if candidates:
        problem, remedy = f"the checkpoints {candidates[:10]}", "the one that you mean"
    else:
        problem, remedy = f"neither {codec.GRAPH} nor {_STANDARD[0]}", "the checkpoint's own file"
    return NotFoundError(
        f"{printable(place)} holds {printable(problem)}. Pass {remedy} as ", Option("weights"), "."
    )


def _follow(name: str, file: File, siblings: Siblings) -> list[File]:
    """The file itself, or those that it lists if it is an index."""
    if not name.lower().endswith(".json"):
        return [file]
    label = printable(file.name)
    limits.check(file.size, limits.JSON_BYTES, f"The size of {label} in bytes")
    with file.suspected():
        index: _Index = codec.decode(file.read(0, file.size).removeprefix(codecs.BOM_UTF8), _Index, label)
        if index.weight_map is None:
            raise FormatError(
                f"{label} is not an index of shards: it has no weight_map. Pass the checkpoint's folder."
            )
    names = sorted(set(index.weight_map.values()))
    if any(Path(name).name != name or "\\" in name or name in ("", "..") or "\0" in name for name in names):
        raise FormatError(f"{label} names files outside its folder.")
    return siblings(names)


def _on_hub(url: str, options: Options, stack: ExitStack, partly: bool) -> list[File] | None:
    from loader.storage.hub import Address
    from loader.storage.hubfiles import HubFolder

    address = Address.parse(url, options)
    if address.path.lower().endswith(_SUFFIXES):
        folder = HubFolder(address, stack, partly)
        return _follow(address.path, folder.file, folder.open)
    uncached = None
    for name in (codec.GRAPH, *_STANDARD):
        try:
            folder = HubFolder(address.child(name), stack, partly)
        except NotFoundError:
            continue
        except StorageError as error:
            # Offline, the client cannot tell a file that is absent from one that is not in its cache.
            if not isinstance(error.__context__, FileNotFoundError):
                raise
            uncached = error
        else:
            return None if name == codec.GRAPH else _follow(name, folder.file, folder.open)
    raise uncached or _no_checkpoint(address)


def _at_url(url: str, options: Options, stack: ExitStack) -> list[File] | None:
    from loader.storage.downloads import Downloads
    from loader.storage.remote import Remote

    def files(remote: Remote) -> list[File]:
        def siblings(names: Sequence[str]) -> list[File]:
            return downloads.plain([remote.child(name, sibling=True) for name in names])

        return _follow(remote.name, downloads.plain([remote])[0], siblings)

    downloads = Downloads(url, options, stack)
    remote = downloads.remote
    if remote.name.lower().endswith(_SUFFIXES) or remote.as_file():
        return files(remote)
    for name in (codec.GRAPH, *_STANDARD):
        try:
            remote.child(name).stat()
        except NotFoundError:
            continue
        return None if name == codec.GRAPH else files(remote.child(name))
    raise _no_checkpoint(remote.label)


def kind_of(file: File, stack: ExitStack) -> Literal["safetensors", "pickle", "artifact"]:
    """By content, since suffixes such as .bin and .pt are used for all three."""
    head = file.read(0, 9)
    if head[8:] == b"{" and int.from_bytes(head[:8], "little") <= shards.HEADER_LIMIT:
        return "safetensors"
    if head.startswith(b"\x80"):
        return "pickle"
    problem = impostor(file) or _NO_CHECKPOINT
    if head.startswith(ZIP_MAGIC):
        members = ZipReader(file, stack).members
        # torch.save puts its members in one folder.
        inside = {name.partition("/")[2] for name in members}
        if {"data.pkl", "constants.pkl"} <= inside:
            problem = "is TorchScript. If you trust it, pass torch.jit.load(path).state_dict()."
        elif "data.pkl" in inside:
            return "pickle"
        elif not all(name.endswith(".npy") for name in members):
            return "artifact"
    raise FormatError(f"{printable(file.name)} {problem}")


def read_header(file: File, shard: int) -> dict[str, Piece]:
    """Where each tensor lies in a safetensors file, which gets the number ``shard``."""
    name = printable(file.name)
    length = int.from_bytes(file.read(0, 8), "little")
    try:
        header = shards.decode_header(file.read(8, length))
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from None
    pieces = {}
    for key, entry in header.items():
        start, stop = entry.data_offsets
        dtype, sizes = shards.torch_form(entry)
        piece = pieces[key] = Piece(shard, 8 + length + start, key, shards.UNCHECKED, dtype, sizes)
        if 8 + length + stop > file.size or (dtype in DTYPES and nbytes(piece) != stop - start):
            raise FormatError(
                f"{name} is cut short or damaged at the tensor {key!r}. Copy or download it again."
            )
    return pieces
