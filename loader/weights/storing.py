"""Decide which tensors a shard holds, so that each visible byte is stored and no other. No torch."""

import math
import re
from bisect import bisect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from loader.errors import UsageError
from loader.format import table
from loader.format.dtypes import DTYPES, ITEMSIZE, is_dense, is_row_major, nbytes, span
from loader.format.limits import parse_bytes
from loader.format.trees import leaf_paths
from loader.records import Contents, Piece, View

# A header of this many tensors stays well below the limit of safetensors.
_TENSORS_PER_SHARD = 100_000


class NamedView(NamedTuple):
    name: str
    view: View


class Planned(Struct, frozen=True):
    """A piece to write, and the storage that it is taken from."""

    piece: Piece
    storage: int
    example: bool


Role = Literal["parameter", "buffer", "example"]
MASK = 1e9
"""A number this far from zero stands for infinity, in a mask."""


class Cast(Struct, frozen=True):
    """How a storage changes its real floating dtype. Complex elements count as pairs of real ones."""

    old: str
    new: str
    reach: str
    """The dtype whose limits take the place of the old one's."""
    role: Role
    name: str


Casts = Mapping[int, Cast]
"""By storage."""
Reader = Callable[[Planned, int, int], memoryview]
"""Gives a range of a piece's bytes, valid until the next call."""


class Payload(Struct, frozen=True):
    """Records and their bytes, ready to be written. The storages get their pieces as that happens."""

    contents: Contents
    chosen: Sequence[Planned]
    read: Reader


def named_views(contents: Contents, name: str, tensor: int) -> list[NamedView]:
    return [NamedView(part, view) for part, _, view in table.views(contents.tensors, name, tensor)]


def state_views(contents: Contents) -> list[NamedView]:
    states = [state for program in contents.programs.values() for state in program.state]
    return [named for state in states for named in named_views(contents, state.name, state.tensor)]


def example_views(contents: Contents) -> list[NamedView]:
    found = []
    for program in contents.programs.values():
        if program.examples:
            for path, leaf in zip(
                leaf_paths(program.examples.tree, "inputs"), program.examples.leaves, strict=True
            ):
                if isinstance(leaf, int):
                    found += named_views(contents, path, leaf)
    return found


def used_tensors(contents: Contents, examples: bool = True) -> set[int]:
    used = {state.tensor for program in contents.programs.values() for state in program.state}
    return used.union(*map(table.example_tensors, contents.programs.values())) if examples else used


def used_storages(contents: Contents, examples: bool = True) -> set[int]:
    return table.storages_of(contents.tensors, used_tensors(contents, examples))


def is_literal(name: str) -> bool:
    """Whether export made up this name for a tensor in the code. In another graph it names another tensor."""
    return re.search(r"^#|(^|\.)(lifted_tensor_|_tensor_constant)\d+$", name) is not None


def by_storage(views: Iterable[NamedView]) -> dict[int, list[NamedView]]:
    groups: dict[int, list[NamedView]] = {}
    for named in views:
        groups.setdefault(named.view.storage, []).append(named)
    return groups


def footprint(view: View) -> Piece:
    """The view as a piece, with dimensions that repeat elements (expand, unfold) folded away."""
    sizes, strides = list(view.sizes), view.strides
    if 0 in sizes or is_row_major(sizes, strides):
        return Piece(0, 0, "", "", view.dtype, view.sizes, view.offset)
    inner = None
    for dim in sorted((d for d, size in enumerate(sizes) if size > 1), key=strides.__getitem__):
        if not strides[dim]:
            sizes[dim] = 1
        elif (
            inner is not None
            and strides[dim] % strides[inner] == 0
            and strides[dim] < sizes[inner] * strides[inner]
        ):
            sizes[inner] += (sizes[dim] - 1) * strides[dim] // strides[inner]
            sizes[dim] = 1
        else:
            inner = dim
    return Piece(
        0, 0, "", "", view.dtype, tuple(sizes), view.offset, None if is_row_major(sizes, strides) else strides
    )


def is_plain(view: View, piece: Piece) -> bool:
    """Whether the piece's values are the view's own."""
    return piece.sizes == view.sizes and not view.conj and not view.neg


def geometry(piece: Piece) -> tuple[object, ...]:
    """The same for pieces that fill the same elements of a storage in the same order."""
    return piece.dtype, piece.sizes, piece.offset, piece.strides


def elements(view: View) -> View:
    """The same for views that show the same values."""
    return replace(view, requires_grad=False)


def may_overlap(views: Iterable[View]) -> bool:
    """Whether different views of one storage may have elements in common."""
    spans = sorted(map(span, set(map(elements, views))))
    return any(start < end for (_, end), (start, _) in pairwise(spans))


class Cover:
    """Pieces of one storage that together hold what some views can see. ``cover`` makes one."""

    def __init__(self) -> None:
        self.chosen: list[tuple[NamedView, Piece]] = []
        self._shapes: set[Piece] = set()
        # The spans of the dense pieces. Both their starts and their ends ascend.
        self._filled = [(0, 0)]

    def add(self, named: NamedView, piece: Piece) -> None:
        """Choose the piece unless it lies within those chosen so far, none of which may start after it."""
        start, end = span(piece)
        is_inside = 0 < end <= self._filled[-1][1]
        if is_inside or piece in self._shapes:
            return
        self.chosen.append((named, piece))
        self._shapes.add(piece)
        if end and is_dense(piece.sizes, piece.strides):
            self._filled.append((start, end))

    def holds(self, view: View) -> bool:
        piece = footprint(view)
        start, end = span(piece)
        _, reach = self._filled[bisect(self._filled, (start, math.inf)) - 1]
        return piece in self._shapes or end <= reach


def cover(views: Iterable[NamedView]) -> Cover:
    def order(candidate: tuple[NamedView, Piece]) -> tuple[int, int, int, bool]:
        """In this order a view can only lie within the dense one that reaches furthest so far."""
        named, piece = candidate
        start, end = span(piece)
        return start, -end, -nbytes(piece), not is_plain(named.view, piece)

    result = Cover()
    for named, piece in sorted(((named, footprint(named.view)) for named in views), key=order):
        result.add(named, piece)
    return result


def choose_pieces(contents: Contents, available: Collection[int]) -> list[Planned]:
    """``available`` holds the storages whose values are at hand."""
    chosen = []
    for example, views in (
        (False, state_views(contents)),
        (True, example_views(contents)),
    ):
        keys, own = {"__metadata__"}, {named.name for named in views}
        for storage, group in by_storage(named for named in views if named.view.storage in available).items():
            for named, piece in cover(group).chosen:
                # Another tool would misread a piece that is not the weight itself under the weight's name.
                key = stem = (
                    named.name
                    if is_plain(named.view, piece) and DTYPES[piece.dtype][1]
                    else f"{named.name}#raw"
                )
                count = 1
                while key in keys or (key != named.name and key in own):
                    count += 1
                    key = f"{stem}#{count}"
                keys.add(key)
                piece = Piece(0, 0, key, "", piece.dtype, piece.sizes, piece.offset, piece.strides)
                chosen.append(Planned(piece, storage, example))
    return chosen


def pack(chosen: Sequence[Planned], limit: int | None) -> list[list[Planned]]:
    """Split into shards. A tensor larger than the limit gets a shard of its own."""
    groups: list[list[Planned]] = []
    used = 0
    for planned in chosen:
        size = nbytes(planned.piece)
        if not groups or (limit and (used + size > limit or len(groups[-1]) == _TENSORS_PER_SHARD)):
            groups.append([])
            used = 0
        groups[-1].append(planned)
        used += size
    # Safetensors allows no gaps, so sizes that would misalign their successors go last.
    return [sorted(group, key=lambda p: -_alignment(p.piece)) for group in groups]


def _alignment(piece: Piece) -> int:
    size = nbytes(piece) | 64
    return max(size & -size, ITEMSIZE[piece.dtype])


def parse_size(size: int | str) -> int:
    amount = parse_bytes(str(size))
    if not amount:
        raise UsageError(
            f'{size!r} is not a shard size. Pass a number of bytes, or a text such as "5GB" or "512MiB".'
        )
    return amount
