"""Leave the batch dimensions merged from one matrix product to the next.

Core ATen merges a tensor's first two dimensions for each ``mm`` and ``bmm``, and splits them again after it. Most
operators in between treat each row alone, and their kernels merge those dimensions anyway.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from loader.passes.flat import SAFE_SOFTMAX, substitute
from loader.passes.lean.draft import (
    Draft,
    Seen,
    Sharing,
    become,
    has_usual_kernels,
    is_alike,
    is_row_major,
    numbers,
)
from loader.passes.lean.views import viewed
from loader.records import Items, Node, TensorInfo, operands

_SOFTMAXES = (
    SAFE_SOFTMAX,
    "aten._safe_softmax.default",
    "aten._softmax.default",
    "aten._log_softmax.default",
)
_REDUCTIONS = ("aten.mean.dim", "aten.sum.dim_IntList")


def keep_merged(draft: Draft, sharing: Sharing) -> bool:
    """Returns whether the graph has changed."""
    stretches = _Stretches(draft, sharing)
    chosen = {name for stretch in stretches.find() if stretches.views_saved(stretch) > 0 for name in stretch}
    merged: dict[str, str] = {}

    def emit(original: str, call: Node, seen: Seen) -> str:
        name = draft.emit(call.op, *call.args, seen=seen, fixed=True, **dict(call.kwargs))
        if original in draft.uncertain:
            draft.uncertain.add(name)
        return name

    def merged_view(name: str) -> str:
        info = _merged(_info(draft, name))
        return emit(name, _reshape(draft.nodes[name], name, info), Seen(info, shares_memory=True, shift=0))

    def visit(node: Node) -> Node:
        if node.name not in chosen:
            return node
        result = _info(draft, node.name)
        taken = {name: merged.get(name) or merged_view(name) for name in _of_full_rank(draft, node)}
        merged[node.name] = emit(node.name, substitute(node, taken), Seen(_merged(result)))
        # Users outside the stretch get this view. It goes if there are none.
        draft.seen[node.name] = Seen(result, shares_memory=True, shift=0)
        return _reshape(node, merged[node.name], result)

    if chosen:
        draft.rewrite(visit)
    return bool(chosen)


class _Stretches:
    """A stretch is a connected set of calls that could all run on merged tensors."""

    def __init__(self, draft: Draft, sharing: Sharing) -> None:
        self._draft, self._sharing = draft, sharing
        self._users = draft.users(draft.graph.nodes)

    def find(self) -> Iterator[set[str]]:
        nodes = self._draft.graph.nodes
        left = {node.name for node in nodes if self._can_merge(node)}
        for node in nodes:
            if node.name not in left:
                continue
            left.remove(node.name)
            stretch = [node.name]
            for name in stretch:
                users = (user.name for user in self._users[name])
                neighbours = left.intersection([*operands(self._draft.nodes[name]), *users])
                left -= neighbours
                stretch += neighbours
            yield set(stretch)

    def _can_merge(self, node: Node) -> bool:
        draft, result = self._draft, self._draft.info(node.name)
        if not result or len(result.sizes) < 3 or 0 in result.sizes or not has_usual_kernels(result):
            return False
        if node.name not in draft.fixed or not _treats_rows_alone(draft, node):
            return False
        if self._sharing.may_change(node.name) or self._sharing.is_returned(node.name):
            return False
        infos = list(filter(None, map(draft.info, operands(node))))
        return all(_lines_up(info, result) for info in infos) and _keeps_strides(infos, result)

    def views_saved(self, stretch: set[str]) -> float:
        """An estimate. A chain of views takes one call, and none if it ends as it starts."""
        draft, saved = self._draft, 0.0
        entering = {name for inner in stretch for name in _of_full_rank(draft, draft.nodes[inner])} - stretch
        for name in entering:
            start = self._start_of_views(name)
            if start == name:
                # One new view serves all stretches.
                saved -= 1 / len(self._users[name])
            elif is_alike(_info(draft, start), _merged(_info(draft, name))):
                saved += 1
        for name in stretch:
            outside = [user for user in self._users[name] if user.name not in stretch]
            if any(not viewed(draft, user) for user in outside):
                saved -= 1
            if any(is_alike(view, _merged(_info(draft, name))) for view in self._views_among(outside)):
                saved += 1
        return saved

    def _start_of_views(self, name: str) -> str:
        while source := viewed(self._draft, self._draft.nodes[name]):
            name = source
        return name

    def _views_among(self, users: Sequence[Node]) -> Iterator[TensorInfo]:
        """And the views of those."""
        for user in users:
            if viewed(self._draft, user):
                yield _info(self._draft, user.name)
                yield from self._views_among(self._users[user.name])


def _treats_rows_alone(draft: Draft, node: Node) -> bool:
    if node.op in _SOFTMAXES:
        return node.args[1:2] == (-1,)
    if node.op in _REDUCTIONS:
        return node.args[1:] == (Items((-1,)), True)
    schema = draft.catalog.schema(node.op)
    if schema is None or draft.kind(node) != "pure" or draft.seen[node.name].shares_memory:
        return False
    # A memory format may need a certain number of dimensions.
    return (schema.pointwise or node.op == "aten._to_copy.default") and draft.call(node)[
        "memory_format"
    ] is None


def _lines_up(operand: TensorInfo, result: TensorInfo) -> bool:
    """Whether broadcasting gives each element the same partner once the dimensions are merged."""
    missing = len(result.sizes) - len(operand.sizes)
    leading = ((1,) * missing + operand.sizes)[:2]
    return leading in ((1, 1), result.sizes[:2])


def _keeps_strides(infos: Sequence[TensorInfo], result: TensorInfo) -> bool:
    """Whether the operands can be merged by a view, and the strides of the result are then beyond doubt."""
    if all(map(is_row_major, (*infos, result))):
        return True
    sizes, strides = numbers(result.sizes), numbers(result.strides)
    can_view = strides[0] == sizes[1] * strides[1]
    return can_view and 1 not in sizes[1:] and len(infos) == 1 and is_alike(infos[0], result)


def _of_full_rank(draft: Draft, node: Node) -> list[str]:
    """The operands that must be merged too. The others are broadcast as they are."""
    rank = len(_info(draft, node.name).sizes)
    return [name for name in operands(node) if (info := draft.info(name)) and len(info.sizes) == rank]


def _merged(info: TensorInfo) -> TensorInfo:
    first, second, *rest = numbers(info.sizes)
    return replace(info, sizes=(first * second, *rest), strides=info.strides[1:])


def _reshape(node: Node, source: str, like: TensorInfo) -> Node:
    return become(node, "reshape", source, Items(numbers(like.sizes)))


def _info(draft: Draft, name: str) -> TensorInfo:
    info = draft.info(name)
    assert info is not None
    return info
