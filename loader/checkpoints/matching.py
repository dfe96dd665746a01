"""The ``weights=`` argument: match what it offers to a program's weights, and make sources of that."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from msgspec.structs import replace

from loader.bridge import tensors
from loader.checkpoints.names import keys_for
from loader.checkpoints.offers import Checkpoint, Offer
from loader.errors import Option, WeightsError, bullets
from loader.format import shards, table
from loader.format.dtypes import ITEMSIZE, REAL_PART, nbytes
from loader.records import Contents, Piece, Storage, View
from loader.terminal import Progress
from loader.weights import memory, storing
from loader.weights.reading import allocate
from loader.weights.sources import Bases, Devices, Source, Stored
from loader.weights.storing import Cast, NamedView, Role
from loader.weights.writing import PieceReader

_LISTED = 50
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_Group = dict[NamedView, Offer]
"""The offers for the views of one storage."""


class _Match(NamedTuple):
    """A piece of a storage, the view that it was made from, and the offer that fills it."""

    view: View
    piece: Piece
    offer: Offer
    cast: Cast | None
    """From the dtype of the offer's place, if that is another."""


def supply(
    checkpoint: Checkpoint, contents: Contents, absent: Collection[int], strict: bool, whole: Contents
) -> list[Source]:
    """Sources for all of the state dict, for the ``absent`` storages, and for what else is offered.

    ``contents`` may be a selection from ``whole``, whose other programs' keys are no surprise.
    """
    persistent = (s.tensor for program in contents.programs.values() for s in program.state if s.persistent)
    required = {*absent, *table.storages_of(contents.tensors, persistent)}
    offered, unexpected = _pair(checkpoint, contents, whole)
    groups: dict[int, _Group] = {index: {} for index in required}
    for named, offer in offered:
        if named.view.storage in required or _is_wanted(named, offer, strict):
            groups.setdefault(named.view.storage, {})[named] = offer
    covers = {index: storing.cover(group) for index, group in groups.items()}
    problems = _problems(storing.state_views(contents), groups, covers)
    if problems or (strict and unexpected):
        raise _refusal(problems, unexpected, strict)
    casts = _convert_offers(groups.values(), contents)
    matches = {
        index: [
            _Match(named.view, piece, groups[index][named], casts.get(named)) for named, piece in cover.chosen
        ]
        for index, cover in covers.items()
    }
    given = _Given(contents.storages, matches)
    for index, group in groups.items():
        if not _agree(index, group, given):
            raise WeightsError(
                f"The program ties {[named.name for named in group][:20]} together, and weights= "
                "gives them different values. Pass one of them, or export the model untied."
            )
    return [_straight_from_files(contents.storages, matches), given]


def _pair(
    checkpoint: Checkpoint, contents: Contents, whole: Contents
) -> tuple[list[tuple[NamedView, Offer]], dict[str, Offer]]:
    """The views that have an offer, and the offers that no program takes."""
    names = {named.name for named in storing.state_views(contents)}
    known = {named.name for named in storing.state_views(whole)}
    offered, unexpected = [], dict[str, Offer]()
    for name, program in contents.programs.items():
        offers = checkpoint(name)
        views = storing.state_views(replace(contents, programs={name: program}))
        # A method's weights may sit under its name, which the artifact of that program leaves out.
        apart = {named.name for named in views if named.name.startswith(f"{name}.")}
        is_apart = bool(apart) and all(
            named.name in apart or storing.is_literal(named.name) for named in views
        )
        keys = keys_for(names, offers) | (keys_for(apart, offers) if is_apart else {})
        offered += [(named, offers[keys[named.name]]) for named in views if named.name in keys]
        expected = {*keys.values(), *keys_for(known, offers).values()}
        for key, offer in offers.items():
            # The model's own state dict holds what get_extra_state returns, and export keeps none of it.
            if key not in expected and not offer.spare and key.rpartition(".")[2] != "_extra_state":
                unexpected[key] = offer
    return offered, unexpected


def _is_wanted(named: NamedView, offer: Offer, strict: bool) -> bool:
    """For a tensor outside the state dict that has values of its own."""
    if offer.spare and storing.is_literal(named.name):
        return False
    # To load_state_dict this key is unexpected, so without strict it cannot be a reason to fail.
    return strict or _fits(named.view, offer)


def _fits(view: View, offer: Offer) -> bool:
    is_convertible = any(view.dtype in kind and offer.dtype in kind for kind in (_FLOATS, REAL_PART))
    return (view.dtype == offer.dtype or is_convertible) and view.sizes == offer.sizes


def _convert_offers(groups: Iterable[_Group], contents: Contents) -> dict[NamedView, Cast]:
    """Put offers in the program's dtypes in place of those in other ones, and say how each differs."""
    states = (state for program in contents.programs.values() for state in program.state)
    parameters = {state.name for state in states if state.kind == "parameter"}
    casts = {}
    for group in groups:
        for named, offer in group.items():
            if offer.dtype != named.view.dtype:
                old, new = (REAL_PART.get(dtype, dtype) for dtype in (offer.dtype, named.view.dtype))
                role: Role = "parameter" if named.name in parameters else "buffer"
                casts[named] = Cast(old, new, new, role, named.name)
                group[named] = _converted(offer, named.view.dtype, casts[named])
    return casts


def _converted(offer: Offer, dtype: str, cast: Cast) -> Offer:
    """Its place still holds the old dtype."""
    from loader.weights import converting

    def values() -> torch.Tensor:
        given = offer.values().detach().resolve_conj().resolve_neg()
        result = torch.empty(given.shape, dtype=memory.dtype_of(dtype), device=given.device)
        source, target = (torch.view_as_real(t) if t.is_complex() else t for t in (given, result))
        if not converting.convert(source, target, cast):
            raise converting.overflow(cast)
        return result

    return replace(offer, dtype=dtype, values=values)


def _problems(
    views: Sequence[NamedView], groups: Mapping[int, _Group], covers: Mapping[int, storing.Cover]
) -> dict[str, str]:
    problems = {}
    for named in views:
        name, view = named
        if view.storage not in groups:
            continue
        offer = groups[view.storage].get(named)
        if offer is None and not covers[view.storage].holds(view):
            problems[name] = "missing"
        elif offer is not None and not _fits(view, offer):
            is_tensor = offer.kind == "tensor"
            found = f"{offer.dtype} {list(offer.sizes)}" if is_tensor else f"{offer.dtype}, not a tensor"
            problems[name] = f"expected {view.dtype} {list(view.sizes)}, found {found}"
    return problems


def _refusal(problems: Mapping[str, str], unexpected: Mapping[str, Offer], strict: bool) -> WeightsError:
    lines = [f"{name}: {problem}" for name, problem in problems.items()]
    lines += [f"{key}: unexpected, the program has no such weight" for key in list(unexpected)[:_LISTED]]
    if len(unexpected) > _LISTED:
        lines.append(f"and {len(unexpected) - _LISTED:,} more unexpected keys")
    missing = {name for name, problem in problems.items() if problem == "missing"}
    remedy = _remedy(missing, unexpected, strict)
    return WeightsError(Option("weights"), f" does not fit the program:{bullets(lines)}\n", *remedy)


def _remedy(missing: Collection[str], unexpected: Mapping[str, Offer], strict: bool) -> list[object]:
    # A training script keeps the model under a name of its own, as a prefix such as "model." or as a key.
    prefixed = keys_for(unexpected, missing)
    if len(prefixed) > len(missing) / 2:
        key = min(prefixed)
        return [
            f"The checkpoint has {key!r} where the program has {prefixed[key]!r}. "
            "Load it, remove that prefix from its keys, and pass the dict."
        ]
    nests = [key for key, offer in unexpected.items() if offer.kind == "tensors"]
    if missing and nests:
        return [f"The checkpoint has dicts of tensors under {nests[:10]}. Load it, and pass the model's."]
    remedy: list[object] = ["Pass the weights of the model that was exported."]
    if missing and unexpected:
        # transformers renames and fuses weights as it reads its checkpoints.
        remedy.append(
            " If these are its weights under other names, load them into the model with its own library, "
            "such as by from_pretrained, and pass that model's state dict."
        )
    elif strict and unexpected:
        remedy += [
            " If the unexpected keys do not change what it computes, pass ",
            Option("strict", False),
            ".",
        ]
    return remedy


def _agree(storage: int, group: _Group, given: "_Given") -> bool:
    """Whether the offers for the views of one storage give the same values wherever the views meet."""
    distinct: dict[View, Offer] = {}
    for named, offer in group.items():
        if not _same(distinct.setdefault(storing.elements(named.view), offer), offer):
            return False
    if not storing.may_overlap(distinct):
        return True
    # They share elements in another shape, as a weight and its transpose do.
    base = given.fill(storage, memory.CPU)
    return all(_equal(tensors.view_of(base, view), offer.values()) for view, offer in distinct.items())


def _same(first: Offer, second: Offer) -> bool:
    if first.values is second.values:
        return True
    if not first.place or not second.place or first.place[1].dtype != second.place[1].dtype:
        return _equal(first.values(), second.values())
    size = nbytes(first.place[1])
    for start in range(0, size, shards.BLOCK):
        count = min(shards.BLOCK, size - start)
        a, b = (file.read(piece.start + start, count) for file, piece in (first.place, second.place))
        if a != b:
            return False
    return True


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not first.numel() or torch.equal(_bits(first), _bits(second).to(first.device))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return memory.bits(tensor.detach().resolve_conj().resolve_neg())


def _straight_from_files(storages: Sequence[Storage], matches: Mapping[int, list[_Match]]) -> Stored:
    """The storages whose every piece lies in a file just as it is needed."""
    placed, files = [replace(storage, pieces=None) for storage in storages], {}
    casts = {}
    for index, group in matches.items():
        pieces = []
        for view, piece, offer, _ in group:
            if offer.place and storing.is_plain(view, piece):
                file, stored = offer.place
                files[stored.shard] = file
                pieces.append(replace(stored, offset=piece.offset, strides=piece.strides))
        if len(pieces) < len(group) or len({match.cast and match.cast.old for match in group}) > 1:
            continue
        size = storages[index].nbytes
        if group and (cast := group[0].cast):
            casts[index], size = cast, size // ITEMSIZE[cast.new] * ITEMSIZE[cast.old]
        placed[index] = replace(placed[index], nbytes=size, pieces=tuple(pieces))
    return Stored(placed, lambda _: files, casts)


class _Given:
    """The source that copies offered tensors into place, one at a time."""

    def __init__(self, storages: Sequence[Storage], matches: Mapping[int, list[_Match]]) -> None:
        self._storages, self._matches = storages, matches

    def holds(self, storage: int) -> bool:
        return storage in self._matches

    def load(self, devices: Devices, mmap: bool, progress: Progress) -> AbstractContextManager[Bases]:
        return nullcontext({index: self.fill(index, device) for index, device in devices.items()})

    def fill(self, index: int, device: torch.device) -> torch.Tensor:
        pieces = tuple(match.piece for match in self._matches[index])
        base = allocate(replace(self._storages[index], pieces=pieces), device)
        memory.prefer_huge_pages([base])
        for view, _, offer, _ in self._matches[index]:
            raw = _bits(tensors.toggle_bits(offer.values(), view.conj, view.neg))
            # torch refuses to write to an element twice, as an expanded view would.
            once = tuple(slice(None) if stride else slice(1) for stride in view.strides)
            memory.elements(base, view)[once].copy_(raw[once])
        return base

    def reader(self, storages: Collection[int], progress: Progress) -> storing.Reader:
        filled = functools.lru_cache(1)(self.fill)

        def elements(planned: storing.Planned) -> torch.Tensor:
            for view, piece, offer, _ in self._matches[planned.storage]:
                is_wanted = storing.geometry(piece) == storing.geometry(planned.piece)
                if is_wanted and storing.is_plain(view, piece):
                    return _bits(offer.values())
            return memory.elements(filled(planned.storage, memory.CPU), planned.piece)

        return PieceReader(elements)
