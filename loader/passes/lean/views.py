"""Take each view in one step, or in none, with exactly the sizes and strides that the chain of views gave."""

from loader.format.dtypes import is_dense
from loader.passes.calls import packet
from loader.passes.flat import WITH_STRIDES
from loader.passes.lean.draft import Draft, Same, Seen, Sharing, become, is_alike, numbers
from loader.passes.views import LISTS_OF_VIEWS, MAYBE_VIEWS
from loader.records import Arg, Items, Node


def viewed(draft: Draft, node: Node) -> str | None:
    """The operand of which the node was a view, if it is one of the same kind of elements."""
    maker = draft.nodes[str(node.args[0])] if node.op == "operator.getitem" else node
    name = packet(maker.op)
    is_known = name in (MAYBE_VIEWS if maker is node else LISTS_OF_VIEWS)
    # as_strided counts from the start of the storage, and narrow may take its start from a tensor.
    if not is_known or name == "as_strided" or maker.op == "aten.narrow.Tensor":
        return None
    view, source = draft.info(node.name), draft.info(maker.args[0])
    if not view or not source or draft.seen[node.name].shift is None:
        return None
    is_same_kind = (view.dtype, view.requires_grad) == (source.dtype, source.requires_grad)
    return str(maker.args[0]) if is_same_kind else None


def _is_whole(draft: Draft, node: Node) -> bool:
    """Whether the view changes nothing, whatever the sizes."""
    if node.op != "aten.slice.Tensor":
        return node.op == "aten.alias.default"
    call = draft.call(node)
    return call["start"] in (None, 0) and call["end"] in (None, 2**63 - 1) and call["step"] == 1


def collapse(draft: Draft, sharing: Sharing) -> None:
    # For each view: the tensor at the start of its chain, and how many elements after that one it starts.
    origins: dict[str, tuple[str, int]] = {}
    checked: dict[str, str] = {}

    def dependable(name: str) -> str | None:
        """The tensor, with the strides that were seen. They are checked where a kernel was free to choose."""
        info = draft.info(name)
        if name not in draft.uncertain:
            return name
        if not info or sharing.may_change(name) or not is_dense(numbers(info.sizes), numbers(info.strides)):
            return None
        if name not in checked:
            strides = Items(numbers(info.strides), "tuple")
            checked[name] = draft.emit(WITH_STRIDES, name, strides, seen=Seen(info), fixed=True)
        return checked[name]

    def offset(base: str, shift: int) -> Arg:
        """Nothing fixes where in its storage a tensor starts."""
        start = draft.emit("aten.sym_storage_offset.default", base, seen=Seen(number=0), fixed=False)
        return draft.emit("operator.add", start, shift, seen=Seen(number=0), fixed=False)

    def visit(node: Node) -> Node | Same:
        source, seen = viewed(draft, node), draft.seen[node.name]
        if not source or not seen.info or sharing.is_exposed(node.name):
            return node
        if node.name not in draft.fixed:
            return Same(source) if _is_whole(draft, node) else node
        base, shift = origins.get(source) or (dependable(source), 0)
        info = draft.info(base)
        if base is None or info is None or 0 in seen.info.sizes:
            return node
        shift += seen.shift or 0
        if not shift and is_alike(seen.info, info):
            return Same(base)
        origins[node.name] = base, shift
        draft.uncertain.discard(node.name)
        geometry: list[Arg] = [Items(numbers(seen.info.sizes)), Items(numbers(seen.info.strides))]
        if shift:
            geometry.append(offset(base, shift))
        return become(node, "as_strided", base, *geometry)

    draft.rewrite(visit)
