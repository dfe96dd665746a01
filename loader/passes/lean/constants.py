"""Compute once what depends on no input and no weight."""

from msgspec.structs import replace

from loader.passes.calls import packet
from loader.passes.flat import Flat
from loader.passes.lean.draft import Draft, Sharing, become, nbytes
from loader.passes.views import VIEWS
from loader.records import Graph, Items, Named, Node, operands

_BINARY = frozenset(name + suffix for name in ("add", "sub", "mul", "div") for suffix in ("", "_"))
_COMPARISONS = frozenset("eq ne lt le gt ge".split())
_FLOAT32_MAX = 3.4e38
_INFINITIES = (Named("inf"), Named("-inf"))


def hoist_scalars(draft: Draft) -> None:
    """At each call, a CPU kernel makes a tensor of a Python number, and then one of the other operand's dtype.

    Kernels for narrower floats, and those of other devices, use the number itself.
    """

    def visit(node: Node) -> Node:
        name = packet(node.op)
        if not (name in _BINARY or name in _COMPARISONS) or not node.op.endswith((".Tensor", ".Scalar")):
            return node
        if len(node.args) != 2 or node.kwargs:
            return node
        info, number = draft.info(node.args[0]), node.args[1]
        is_small = isinstance(number, int | float) and type(number) is not bool and abs(number) < _FLOAT32_MAX
        if not info or info.device != "cpu" or info.dtype not in ("float32", "float64"):
            return node
        if not is_small and number not in _INFINITIES:
            return node
        return become(node, f"{name}.Tensor", node.args[0], draft.scalar(number, info.dtype))

    draft.rewrite(visit)


def split_off(draft: Draft, sharing: Sharing, largest: int, budget: int) -> Flat:
    """Returns a graph without inputs, whose results the draft now takes as placeholders of the same names.

    No tensor in it takes over ``largest`` bytes, and all together at most ``budget``.
    """
    constant: dict[str, Node] = {}
    for node in draft.graph.nodes:
        info = draft.info(node.name)
        if not info or node.name not in draft.fixed or not constant.keys() >= set(operands(node)):
            continue
        if draft.kind(node) != "pure" or sharing.may_change(node.name) or sharing.aliases[node.name].visible:
            continue
        size = 0 if packet(node.op) in VIEWS else nbytes(info)
        if size <= min(largest, budget):
            constant[node.name] = node
            budget -= size
    rest = [node for node in draft.graph.nodes if node.name not in constant]
    used = tuple(dict.fromkeys(name for node in rest for name in operands(node) if name in constant))
    draft.graph = replace(draft.graph, nodes=(*[Node(name, "placeholder") for name in used], *rest))
    return Flat(Graph(tuple(constant.values()), Items(used)))
