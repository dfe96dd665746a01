"""Open the ``weights=`` argument, whatever its form, as tensors by name."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from msgspec import Struct
from msgspec.structs import replace

from loader.artifact import addresses
from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact
from loader.artifact.reading import open_artifact
from loader.bridge import tensors
from loader.checkpoints import files as checkpoints
from loader.errors import FormatError, UsageError, WeightsError, printable
from loader.format import table
from loader.format.dtypes import nbytes, span
from loader.pt2 import pickles
from loader.records import Piece, Storage, View
from loader.storage.files import File, open_stream
from loader.weights import memory, storing
from loader.weights.reading import read_storages

# Where training scripts put the state dict, beside their optimizer and their epoch.
_NESTS = ("state_dict", "model_state_dict", "model", "module")


class Offer(Struct, frozen=True):
    """What a checkpoint has under one key. Equal offers are one tensor."""

    dtype: str
    sizes: tuple[int, ...]
    values: Callable[[], torch.Tensor]
    place: tuple[File, Piece] | None = None
    """Where the values lie in row-major order, so that they can go straight to their device."""
    spare: bool = False
    """An artifact has it outside its state dict, so a program need not take it."""
    kind: Literal["tensor", "tensors", "other"] = "tensor"
    """A dict of tensors or another object fits no weight, and is only reported. Its ``dtype`` names its class."""


Checkpoint = Callable[[str], Mapping[str, Offer]]
"""Gives the offers for the program of that name."""


@contextmanager
def open_checkpoint(weights: object, options: Options, partly: bool = False) -> Iterator[Checkpoint]:
    """``partly`` is as for ``open_artifact``."""
    with ExitStack() as stack:
        found = _open(weights, options, stack, partly)
        if isinstance(found, dict):
            yield lambda _: found
        else:
            yield _ArtifactOffers(
                stack.enter_context(open_artifact(found, options, partly=partly))
            ).for_program


def _open(weights: object, options: Options, stack: ExitStack, partly: bool) -> dict[str, Offer] | Location:
    """The offers of a checkpoint, or else where the artifact is."""
    if isinstance(weights, Mapping):
        return dict(_in_memory(_state_dict(weights)))
    if not isinstance(weights, str | os.PathLike) and not hasattr(weights, "read"):
        raise UsageError(
            f"weights= takes a state dict, or a checkpoint's path or address, and got {type(weights).__name__}."
            + (" Pass its state dict." if hasattr(weights, "state_dict") else "")
        )
    location = addresses.parse(weights, "read")
    if isinstance(location, str) and addresses.is_single_file(location.partition("?")[0]):
        return location
    is_named = isinstance(location, Path | str)
    files = checkpoints.find(location, options, stack, partly) if is_named else [open_stream(location, stack)]
    if files is None:
        return location
    kinds = []
    for file in files:
        with file.suspected():
            kinds.append(checkpoints.kind_of(file, stack))
    if kinds == ["artifact"]:
        is_at_url = files[0].streams and not str(location).startswith("hf://")
        is_its_own = is_at_url or (isinstance(location, Path) and location.is_file())
        return location if is_its_own else files[0].stream()
    return _in_files(files, kinds)


def _state_dict(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in _NESTS:
        if isinstance(checkpoint.get(key), Mapping):
            return _state_dict(checkpoint[key])
    return checkpoint


def _in_memory(state: Mapping[str, object]) -> Iterator[tuple[str, Offer]]:
    for key, item in state.items():
        if not isinstance(item, torch.Tensor):
            is_nest = isinstance(item, Mapping) and any(map(torch.is_tensor, item.values()))
            yield (
                str(key),
                Offer(type(item).__name__, (), torch.Tensor, kind="tensors" if is_nest else "other"),
            )
        elif (parts := tensors.parts_of(item)) is not None:
            yield from _in_memory({f"{key}#{name}": part for name, part in parts.items()})
        elif tensors.is_freed(item):
            raise tensors.freed_memory([key])
        elif tensors.has_values(item):
            yield str(key), Offer(memory.name_of(item.dtype), tuple(item.shape), item.detach)


def _in_files(files: Sequence[File], kinds: Sequence[str]) -> dict[str, Offer]:
    offers: dict[str, Offer] = {}
    for shard, (file, kind) in enumerate(zip(files, kinds, strict=True)):
        if kind == "safetensors":
            with file.suspected():
                header = checkpoints.read_header(file, shard)
            found = {key: _at(file, piece) for key, piece in header.items()}
        else:
            file.prefetch([(0, file.size)])
            state = pickles.unpickle(file)
            if not isinstance(state, Mapping):
                raise FormatError(
                    f"{printable(file.name)} holds a {type(state).__name__}, and no state dict."
                )
            found = dict(_in_memory(_state_dict(state)))
        if twice := sorted(found.keys() & offers.keys()):
            raise WeightsError(
                f"Several files hold {twice[0]!r}, among them {printable(file.name)}. Pass the one that you mean."
            )
        offers |= found
    return offers


def _at(file: File, piece: Piece) -> Offer:
    def values() -> torch.Tensor:
        storage = Storage("cpu", nbytes(piece), (piece,))
        with read_storages([storage], {0: memory.CPU}, {piece.shard: file}, False, None) as bases:
            return memory.strided(bases[0], piece, memory.dtype_of(piece.dtype))

    return Offer(piece.dtype, piece.sizes, values, (file, piece))


class _ArtifactOffers:
    """The weights of an artifact or a .pt2, found through its tensor table and read with its checksums."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        weights = [pickle for pickle in artifact.pickles if pickle.role != "examples"]
        self._contents, self._sources = pickles.open_sources(artifact, artifact.contents, weights)
        self._offers: dict[View, Offer] = {}
        self._base = functools.lru_cache(1)(self._read)

    def for_program(self, name: str) -> dict[str, Offer]:
        views, persistent = self._views(name)
        stored = self._artifact.contents.storages
        files = self._artifact.files({view.storage for view in views.values() if view.storage < len(stored)})
        offers = {}
        for key, view in views.items():
            if any(source.holds(view.storage) for source in self._sources):
                offer = self._offers.setdefault(view, self._offer(view, files))
                offers[key] = replace(offer, spare=key not in persistent)
        return offers

    def _views(self, name: str) -> tuple[dict[str, View], Collection[str]]:
        """Those of the program of this name, or else of all programs, which must then agree."""
        programs = self._contents.programs
        views: dict[str, View] = {}
        persistent = set()
        chosen = [programs[name]] if name in programs else list(programs.values())
        for program in chosen:
            for state in program.state:
                for key, _, view in table.views(self._contents.tensors, state.name, state.tensor):
                    elements = storing.elements(view)
                    if views.setdefault(key, elements) != elements and not storing.is_literal(key):
                        raise WeightsError(
                            f"{printable(self._artifact.label)} has no program {name!r}, and its programs "
                            f"{list(programs)} have different weights under the name {key!r}. "
                            "Pass loader.load(path, name=...).state_dict as weights=."
                        )
                    if state.persistent:
                        persistent.add(key)
        return views, persistent

    def _offer(self, view: View, files: Mapping[int, File]) -> Offer:
        wanted = storing.footprint(view)
        for piece in self._contents.storages[view.storage].pieces or ():
            # A .pt2 has bytes, which have no dtype or shape until a view gives them one.
            same_bytes = piece.strides is wanted.strides is None and span(piece) == span(wanted)
            if storing.is_plain(view, wanted) and (
                same_bytes or storing.geometry(piece) == storing.geometry(wanted)
            ):
                whole = replace(piece, dtype=view.dtype, sizes=view.sizes, offset=0, strides=None)
                return _at(files[piece.shard], whole)
        return Offer(view.dtype, view.sizes, lambda: tensors.view_of(self._base(view.storage), view))

    def _read(self, storage: int) -> torch.Tensor:
        source = next(source for source in self._sources if source.holds(storage))
        with source.load({storage: memory.CPU}, False, None) as bases:
            return bases[storage]
