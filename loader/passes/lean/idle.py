"""Leave out calls that do nothing, and calls that were made before."""

import math

import msgspec

from loader.passes.calls import packet
from loader.passes.lean.draft import Draft, Same, Sharing, draws_nothing, is_alike, nbytes
from loader.passes.views import VIEWS
from loader.records import Node, operands

_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")


def drop_identities(draft: Draft) -> None:
    """Not even autograd sees these: they return their operand itself, or check its dtype and device."""

    def visit(node: Node) -> Node | Same | None:
        name = packet(node.op)
        if name == "_assert_tensor_metadata":
            call = draft.call(node)
            return None if call["size"] is None and call["stride"] is None else node
        if not draft.seen[node.name].is_operand:
            return node
        call = draft.call(node)
        is_cast = name in ("to", "type_as") and call["memory_format"] is None
        return Same(node.args[0]) if is_cast or (name.endswith("dropout") and draws_nothing(call)) else node

    draft.rewrite(visit)


def state_numbers(draft: Draft) -> None:
    """Write fixed sizes, and what is computed from them, as literals."""

    def visit(node: Node) -> Node | Same | None:
        number = draft.seen[node.name].number
        has_literal = math.isfinite(number) if type(number) is float else number is not None
        if has_literal and node.name in draft.fixed:
            return Same(number)
        # It has passed once with these very numbers.
        return None if packet(node.op) in _CHECKS and not operands(node) else node

    draft.rewrite(visit)


def drop_copies(draft: Draft, sharing: Sharing) -> None:
    """A copy is as good as the original if it is laid out alike, and neither is written or seen from outside."""

    def visit(node: Node) -> Node | Same:
        if node.op != "aten.clone.default" or type(source := node.args[0]) is not str:
            return node
        copy, original = draft.info(node.name), draft.info(source)
        if not (copy and original and is_alike(copy, original)) or original.offset != 0:
            return node
        # With a memory format, the copy's layout holds whatever the original's. Later passes count on that.
        if draft.call(node)["memory_format"] is not None and source in draft.uncertain:
            return node
        if source not in draft.fixed or sharing.aliases[source].visible:
            return node
        if sharing.may_change(source) or sharing.may_change(node.name) or sharing.is_returned(node.name):
            return node
        return Same(source)

    draft.rewrite(visit)


def merge_repeats(draft: Draft, sharing: Sharing, largest: int) -> None:
    """A result is kept for its next use only if it takes no memory, or at most ``largest`` bytes."""
    made: dict[bytes, str] = {}

    def can_serve_twice(node: Node) -> bool:
        seen = draft.seen[node.name]
        if draft.kind(node) != "pure" or sharing.is_exposed(node.name):
            return False
        if seen.number is not None:
            return not node.op.startswith("aten.") or node.op.startswith("aten.sym_")
        if packet(node.op) in VIEWS:
            return True
        if node.name not in draft.fixed or not seen.info or nbytes(seen.info) > largest:
            return False
        return not sharing.is_returned(node.name) and not any(
            map(sharing.may_change, (node.name, *operands(node)))
        )

    def visit(node: Node) -> Node | Same:
        if not can_serve_twice(node):
            return node
        # The encoding tells 1, 1.0 and True apart, and 0.0 from -0.0.
        first = made.setdefault(msgspec.msgpack.encode((node.op, node.args, node.kwargs)), node.name)
        return node if first == node.name else Same(first)

    draft.rewrite(visit)
