"""The ``weights=`` argument: a state dict or a checkpoint, in place of a program's own weights."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from loader.artifact import addresses
from loader.artifact.addresses import Options
from loader.bridge import tensors
from loader.errors import NotFoundError, UsageError, WeightsError, bullets
from loader.format import shards, table
from loader.format.dtypes import nbytes
from loader.records import Contents, Piece, Storage, View
from loader.storage.files import File
from loader.weights import checkpoints, memory, plan
from loader.weights.checkpoints import Match, Offer
from loader.weights.reading import allocate, read_storages

Weights = Mapping[str, Any] | str | os.PathLike[str] | None


@dataclass
class Supply:
    """``storages`` is the table with the supplied ones pointing at the checkpoint's files, if it has files."""

    storages: list[Storage]
    matches: dict[int, list[Match]] = field(default_factory=dict)
    files: dict[int, File] = field(default_factory=dict)
    given: dict[str, torch.Tensor] = field(default_factory=dict)

    def fill(self, index: int, device: torch.device) -> torch.Tensor:
        """A storage, made from the supplied values."""
        if self.files:
            with read_storages(self.storages, {index: device}, self.files, False, None) as bases:
                return bases[index]
        base = allocate(self.storages[index], device)
        for match in self.matches[index] if device.type != "meta" else ():
            _write(base, match.named.view, self.given[match.keys[0]])
        return base


def _write(base: torch.Tensor, view: View, values: torch.Tensor) -> None:
    target = memory.strided(base, view, memory.carrier(view.dtype))
    source = memory.bits(
        tensors.toggle_bits(values.detach(), view.conj, view.neg).resolve_conj().resolve_neg()
    )
    once = tuple(slice(None) if stride else slice(1) for stride in view.strides)
    target[once].copy_(source[once])


def _required(contents: Contents, storages: Collection[int]) -> set[int]:
    persistent = (s.tensor for program in contents.programs.values() for s in program.state if s.persistent)
    return set(storages) | table.storages_of(contents.tensors, persistent)


def supply(
    weights: Weights, contents: Contents, absent: Collection[int], options: Options, stack: ExitStack
) -> Supply:
    """Match the supplied weights to all of the state dict, and to the ``absent`` storages, which have no values."""
    result = Supply(list(contents.storages))
    if weights is None:
        return result
    pieces: dict[str, Piece] = {}
    if isinstance(weights, Mapping):
        result.given = dict(_plain_tensors(weights))
        offers = {name: Offer(memory.name_of(t.dtype), tuple(t.shape)) for name, t in result.given.items()}
    elif isinstance(weights, str | os.PathLike):
        first = 1 + max(
            (piece.shard for storage in contents.storages for piece in storage.pieces or ()), default=0
        )
        result.files, pieces = checkpoints.open_checkpoint(
            _local(addresses.parse(weights, ""), options), first, stack
        )
        offers = {name: Offer(piece.dtype, piece.sizes) for name, piece in pieces.items()}
    else:
        raise UsageError(
            f"weights= takes a state dict or the path of a checkpoint, and got {type(weights).__name__}."
        )
    result.matches = checkpoints.match(plan.state_views(contents), _required(contents, absent), offers)
    for index, matches in result.matches.items():
        for match in matches:
            first_key, *others = dict.fromkeys(match.keys)
            if not all(_same(result, pieces, first_key, key) for key in others):
                raise checkpoints.untied(match.keys)
        filled = tuple(_placed(pieces[m.keys[0]], m) if pieces else m.piece for m in matches)
        result.storages[index] = replace(result.storages[index], pieces=filled)
    return result


def _plain_tensors(weights: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, item in weights.items():
        if isinstance(item, torch.Tensor):
            parts = tensors.parts_of(item)
            if parts is not None:
                yield from _plain_tensors({f"{name}#{part}": tensor for part, tensor in parts.items()})
            elif tensors.has_values(item):
                yield str(name), item


def _placed(stored: Piece, match: Match) -> Piece:
    if not plan.is_plain(match.named.view, match.piece):
        raise WeightsError(
            f"{match.named.name!r} is an expanded, conjugated or negated view. Pass weights= as a state dict."
        )
    return replace(stored, offset=match.piece.offset, strides=match.piece.strides)


def _same(result: Supply, pieces: Mapping[str, Piece], *keys: str) -> bool:
    if not pieces:
        a, b = (result.given[key] for key in keys)
        return torch.equal(
            *(memory.bits(t.detach().resolve_conj().resolve_neg().to(a.device)) for t in (a, b))
        )
    first, second = (pieces[key] for key in keys)
    size = nbytes(first)
    for start in range(0, size, shards.BLOCK):
        blocks = {
            result.files[p.shard].read(p.start + start, min(shards.BLOCK, size - start))
            for p in (first, second)
        }
        if len(blocks) > 1:
            return False
    return True


def _local(location: Path | str, options: Options) -> Path:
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


def require_values(contents: Contents, absent: Collection[int], remedy: str) -> None:
    if absent and (
        names := [named.name for named in plan.state_views(contents) if named.view.storage in absent]
    ):
        raise WeightsError(
            f"These weights have no values, because the program had fake or meta tensors:{bullets(dict.fromkeys(names))}\n{remedy}"
        )
