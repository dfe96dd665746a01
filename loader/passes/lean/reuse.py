"""Let a pointwise operator write over an operand that nothing needs any more."""

from msgspec.structs import replace

from loader.passes.calls import packet
from loader.passes.flat import BATCH_NORM_IN_PLACE
from loader.passes.lean.draft import Draft, Sharing, is_alike, is_row_major, nbytes
from loader.records import Node, TensorInfo, operands

# Each of these has one kernel, wherever the result goes.
_POINTWISE = frozenset(
    """add sub mul div neg relu hardtanh leaky_relu hardswish hardsigmoid silu sigmoid tanh exp sqrt rsqrt
    logical_not""".split()
)
_BATCH_NORMS = ("aten.native_batch_norm.default", "aten._native_batch_norm_legit_no_training.default")
_COMMUTATIVE = ("aten.add.Tensor", "aten.mul.Tensor")


def write_in_place(draft: Draft, sharing: Sharing) -> None:
    aliases = sharing.aliases
    last_use: dict[str, str] = {}
    largest: dict[str, int] = {}
    for node in draft.graph.nodes:
        last_use |= dict.fromkeys(map(aliases.root, operands(node)), node.name)
        if info := draft.info(node.name):
            root = aliases.root(node.name)
            largest[root] = max(largest.get(root, 0), nbytes(info))

    users = draft.users(draft.graph.nodes)

    def is_spare(node: Node, position: int, result: TensorInfo | None) -> bool:
        name = str(node.args[position])
        operand = draft.info(node.args[position])
        if not result or not operand or not is_alike(result, operand) or "complex" in result.dtype:
            return False
        root = aliases.root(name)
        # A part of a larger tensor would keep all of it alive.
        if aliases[name].visible or last_use[root] != node.name or nbytes(operand) != largest[root]:
            return False
        is_apart = all(other == name or aliases.root(other) != root for other in operands(node))
        return is_apart and operand.offset == 0

    def batch_norm(node: Node) -> Node:
        call, taken = draft.call(node), users[node.name]
        if call["training"] or len(taken) != 1 or taken[0].op != "operator.getitem" or taken[0].args[1] != 0:
            return node
        result = draft.info(taken[0].name)
        if not result or result.device != "cpu" or not is_row_major(result) or not is_spare(node, 0, result):
            return node
        dtypes = {info.dtype for info in map(draft.info, operands(node)) if info}
        if dtypes not in ({"float32"}, {"float64"}):
            return node
        names = "input", "weight", "bias", "running_mean", "running_var", "eps"
        return Node(node.name, BATCH_NORM_IN_PLACE, tuple(call[name] for name in names))

    def visit(node: Node) -> Node:
        if node.op in _BATCH_NORMS and node.name in draft.fixed:
            return batch_norm(node)
        op = draft.in_place_form(node) if packet(node.op) in _POINTWISE else None
        if op is None or node.name not in draft.fixed:
            return node
        if is_spare(node, 0, draft.info(node.name)):
            return replace(node, op=op)
        if node.op in _COMMUTATIVE and len(node.args) == 2 and not node.kwargs:
            first, second = map(draft.info, node.args)
            if first and second and first.dtype == second.dtype and is_spare(node, 1, draft.info(node.name)):
                return replace(node, op=op, args=node.args[::-1])
        return node

    draft.rewrite(visit)
