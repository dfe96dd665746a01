"""Recognise how a functional graph puts a changed view back into the tensor that it was taken from."""

from loader.passes.calls import packet
from loader.passes.lean.draft import Draft, become, numbers
from loader.passes.views import RESHAPES
from loader.records import Items, Node, operands

SCATTERS = {
    "aten.slice_scatter.default": "aten.slice.Tensor",
    "aten.select_scatter.default": "aten.select.int",
    "aten.diagonal_scatter.default": "aten.diagonal.default",
}
"""Each returns a copy of its first operand, in which this view of it is replaced by its second."""


def as_scatter(draft: Draft, node: Node) -> Node:
    """``select_scatter`` for the ``where`` that it is in core ATen, and any other node as it is."""
    if node.op != "aten.where.self" or len(node.args) != 3:
        return node
    mask, source, base = node.args
    compared = draft.made_by(mask, "aten.eq.Scalar")
    shaped = compared and draft.made_by(compared["self"], "aten.view.default")
    counted = shaped and draft.made_by(shaped["self"], "aten.arange.start_step")
    expanded = draft.made_by(source, "aten.expand.default")
    raised = expanded and draft.made_by(expanded["self"], "aten.unsqueeze.default")
    if not (compared and shaped and counted and raised) or base not in draft.fixed:
        return node
    whole, part, dim, index = draft.info(base), draft.info(raised["self"]), raised["dim"], compared["other"]
    if not whole or not part or type(dim) is not int or not 0 <= dim < len(whole.sizes):
        return node
    length, after = numbers(whole.sizes)[dim], whole.sizes[dim + 1 :]
    is_selection = (
        counted.node.args == (0, length)
        and counted["dtype"] is None
        and shaped["size"] == Items((-1, *[1] * len(after)))
        and type(index) is int
        and index in range(length)
        and (part.dtype, part.sizes) == (whole.dtype, whole.sizes[:dim] + after)
    )
    return become(node, "select_scatter", base, raised["self"], dim, index) if is_selection else node


def scatters_to(draft: Draft, scatter: Node, view: Node) -> bool:
    if view.op != SCATTERS[scatter.op] or view.args[0] != scatter.args[0]:
        return False
    taken, put = ([arg for _, arg in draft.call(node)] for node in (view, scatter))
    return taken[1:] == put[2:]


def undoes(draft: Draft, second: Node, first: Node) -> bool:
    """Whether both are views of all elements, and ``second`` arranges them as they were before ``first``."""
    if len(operands(first)) != 1 or len(operands(second)) != 1 or first.args[0] not in draft.fixed:
        return False
    before, after = draft.info(first.args[0]), draft.info(second.name)
    if not before or not after or (before.dtype, before.sizes) != (after.dtype, after.sizes):
        return False
    if {packet(first.op), packet(second.op)} <= RESHAPES:
        return "aten.view.dtype" not in (first.op, second.op)
    if first.op == second.op == "aten.permute.default":
        there, back = (getattr(node.args[1], "items", ()) for node in (first, second))
        return [there[dim] % len(there) for dim in back] == list(range(len(there)))
    is_repeated = first.op == second.op and first.args[1:] == second.args[1:]
    return is_repeated and packet(first.op) in ("t", "transpose")
