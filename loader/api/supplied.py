"""The ``weights=`` argument: a state dict or a checkpoint, in place of a program's own weights."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from loader.artifact import addresses
from loader.artifact.addresses import Options
from loader.bridge import tensors
from loader.errors import NotFoundError, UsageError, WeightsError
from loader.format import shards, table
from loader.format.dtypes import nbytes
from loader.records import Contents, Piece, Storage, View
from loader.storage.files import File
from loader.weights import checkpoints, memory, plan
from loader.weights.checkpoints import Match, Offer
from loader.weights.reading import allocate, read_storages

_CPU = torch.device("cpu")


class Supply:
    """Weights matched to all of the state dict, and to the ``absent`` storages, which have no values.

    In ``storages``, the pieces of a supplied storage lie in ``files``, if the weights came as files.
    """

    def __init__(
        self,
        weights: object,
        contents: Contents,
        absent: Collection[int],
        strict: bool,
        options: Options,
        stack: ExitStack,
    ) -> None:
        self.storages = list(contents.storages)
        self.files: dict[int, File] = {}
        self._given: dict[str, torch.Tensor] = {}
        self._stored: dict[str, Piece] = {}
        self._arena = memory.Arena()
        if isinstance(weights, Mapping):
            self._given = dict(_plain_tensors(weights))
            offers = {key: Offer(memory.name_of(t.dtype), tuple(t.shape)) for key, t in self._given.items()}
        elif isinstance(weights, str | os.PathLike):
            first = 1 + max((piece.shard for s in contents.storages for piece in s.pieces or ()), default=0)
            self.files, self._stored = checkpoints.open_checkpoint(_local(weights, options), first, stack)
            offers = {key: Offer(piece.dtype, piece.sizes) for key, piece in self._stored.items()}
        else:
            raise UsageError(
                f"weights= takes a state dict or a checkpoint's path, and got {type(weights).__name__}."
            )
        persistent = (
            s.tensor for program in contents.programs.values() for s in program.state if s.persistent
        )
        required = {*absent, *table.storages_of(contents.tensors, persistent)}
        views = plan.state_views(contents)
        keys = checkpoints.keys_for({named.name for named in views}, offers)
        self.matches = checkpoints.match(views, required, offers, keys)
        if strict and (unused := sorted(set(offers).difference(keys.values()))):
            raise WeightsError(f"The program lacks {unused[:20]}. Pass strict=False to ignore them.")
        for index, matches in self.matches.items():
            self.storages[index] = replace(self.storages[index], pieces=tuple(map(self._piece, matches)))
        for index, group in plan.by_storage(named for named in views if named.name in keys).items():
            if plan.may_overlap(named.view for named in group):
                self._require_agreement(index, {keys[named.name]: named.view for named in group})

    def _require_agreement(self, index: int, views: Mapping[str, View]) -> None:
        """For views that share elements in another shape, such as a weight and its transpose."""
        base = self.fill(index, _CPU)
        for key, view in views.items():
            if nbytes(view) and not torch.equal(_bits(tensors.view_of(base, view)), _bits(self._whole(key))):
                raise _disagreement(list(views))

    def _whole(self, key: str) -> torch.Tensor:
        if not self.files:
            return self._given[key].cpu()
        piece = self._stored[key]
        return self._read([Storage("cpu", nbytes(piece), (piece,))], 0, _CPU)

    def _read(self, storages: Sequence[Storage], index: int, device: torch.device) -> torch.Tensor:
        with read_storages(storages, {index: device}, self.files, False, None) as bases:
            return bases[index]

    def _piece(self, match: Match) -> Piece:
        first, *others = dict.fromkeys(match.keys)
        if not all(self._same(first, other) for other in others):
            raise _disagreement([first, *others])
        if not self.files:
            return match.piece
        if not plan.is_plain(match.named.view, match.piece):
            raise WeightsError(
                f"{match.named.name!r} is an expanded, conjugated or negated view. Pass a state dict."
            )
        return replace(self._stored[first], offset=match.piece.offset, strides=match.piece.strides)

    def _same(self, first: str, second: str) -> bool:
        if not self.files:
            return torch.equal(
                _bits(self._given[first]), _bits(self._given[second]).to(self._given[first].device)
            )
        pieces, size = (self._stored[first], self._stored[second]), nbytes(self._stored[first])
        for start in range(0, size, shards.BLOCK):
            a, b = (
                self.files[p.shard].read(p.start + start, min(shards.BLOCK, size - start)) for p in pieces
            )
            if a != b:
                return False
        return True

    def as_given(self, match: Match) -> torch.Tensor | None:
        """The caller's own tensor, as a carrier dtype, if its values are just those of the piece."""
        plain = not self.files and plan.is_plain(match.named.view, match.piece)
        return _bits(self._given[match.keys[0]]) if plain else None

    def fill(self, index: int, device: torch.device) -> torch.Tensor:
        """A storage, made from the supplied values."""
        if self.files:
            return self._read(self.storages, index, device)
        base = allocate(self.storages[index], device, self._arena)
        for match in self.matches[index] if device.type != "meta" else ():
            _write(base, match.named.view, self._given[match.keys[0]])
        return base


def _disagreement(keys: list[str]) -> WeightsError:
    return WeightsError(
        f"The program ties {keys[:20]} together, and weights= gives them different values. "
        "Pass one of them, or export the model untied."
    )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return memory.bits(tensor.detach().resolve_conj().resolve_neg())


def _write(base: torch.Tensor, view: View, values: torch.Tensor) -> None:
    target = memory.strided(base, view, memory.carrier(view.dtype))
    once = tuple(slice(None) if stride else slice(1) for stride in view.strides)
    target[once].copy_(_bits(tensors.toggle_bits(values, view.conj, view.neg))[once])


def _plain_tensors(weights: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, item in weights.items():
        if isinstance(item, torch.Tensor):
            parts = tensors.parts_of(item)
            if parts is not None:
                yield from _plain_tensors({f"{name}#{part}": tensor for part, tensor in parts.items()})
            elif tensors.has_values(item):
                yield str(name), item


def _local(weights: object, options: Options) -> Path:
    location = addresses.parse(weights, "read")
    if isinstance(location, Path):
        return location
    if not location.startswith("hf://"):
        raise UsageError("weights= takes a local path or an hf:// address. Download other checkpoints first.")
    from loader.storage.hub import Address

    address = Address.parse(location, options)
    if address.path.endswith(".safetensors"):
        return address.download()
    try:
        return address.child(checkpoints.SINGLE).download()
    except NotFoundError:
        index = address.child(checkpoints.INDEX)
    path = index.download()
    for name in checkpoints.indexed_files(path):
        index.pinned(path).child(name, sibling=True).download()
    return path
