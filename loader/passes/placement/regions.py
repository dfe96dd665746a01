"""How higher-order operators hand their operands to their subgraphs."""

from collections.abc import Collection

from loader.records import Arg, Graph, Node, flatten

# Positions among the arguments: the first that the subgraphs get, the first that they get just as it is,
# and the end. What lies between the first two, a loop carries or slices.
_PASSING: dict[str, tuple[int, int, int | None]] = {
    "higher_order.wrap": (1, 1, None),
    "higher_order.wrap_with_set_grad_enabled": (2, 2, None),
    "higher_order.wrap_with_autocast": (5, 5, None),
    "higher_order.invoke_subgraph": (2, 2, None),
    "higher_order.cond": (3, 3, 4),
    "higher_order.while_loop": (2, 3, 4),
    "higher_order.map_impl": (1, 2, 3),
    "higher_order.scan": (1, 3, 4),
}


def placeholders(graph: Graph) -> list[str]:
    return [node.name for node in graph.nodes if node.op == "placeholder"]


def is_block(op: str) -> bool:
    """Whether it calls its one subgraph once, and returns just what that does, as a ``with`` block would."""
    return op.startswith("higher_order.wrap")


def untouched(node: Node, children: Collection[Graph]) -> range | None:
    """The positions of the arguments that reach the subgraphs as they are. None if we do not know the operator."""
    if node.op not in _PASSING:
        return None
    start, first, stop = _PASSING[node.op]
    count = len(flatten(node.args[start:stop]))
    if any(len(placeholders(child)) != count for child in children):
        return None
    return range(first, len(node.args) if stop is None else stop)


def passed(node: Node, child: Graph, positions: range | None) -> dict[str, Arg]:
    """For the placeholders that stand for such arguments, the argument."""
    if positions is None:
        return {}
    args = flatten(node.args[positions.start : positions.stop])
    return dict(zip(reversed(placeholders(child)), reversed(args), strict=False))
