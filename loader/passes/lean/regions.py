"""Put the nodes of a region in its place, where it switches off what is off already."""

from msgspec.structs import replace

from loader.passes.aliases import subgraphs_of
from loader.passes.flat import substitute, substituted
from loader.records import Arg, Graph, Items, Node, fetched, operands, references

GRAD_MODE, AUTOCAST = "higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast"
# The positions of the switch and of the subgraph among the arguments.
_POSITIONS = {GRAD_MODE: (0, 1), AUTOCAST: (2, 4)}


def inline(graph: Graph, ops: tuple[str, ...]) -> Graph:
    """``ops`` names the kinds of region whose switch is off outside."""
    if not graph.subgraphs:
        return graph
    known = {node.name: node for node in graph.nodes}
    others = [node for node in graph.nodes if node.op != "operator.getitem"]
    used_whole = {name for node in others for name in operands(node)}.union(references([graph.result]))
    nodes: list[Node] = []
    renamed: dict[str, Arg] = {}
    for node in graph.nodes:
        node = substitute(node, renamed)
        if (
            node.op == "operator.getitem"
            and type(items := node.args[0]) is Items
            and type(node.args[1]) is int
        ):
            renamed[node.name] = items.items[node.args[1]]
            continue
        children = subgraphs_of(known[node.name], graph, known) if node.op in ops else {}
        if len(children) != 1 or node.args[_POSITIONS[node.op][0]] is not False or node.name in used_whole:
            nodes.append(node)
            continue
        child = inline(next(iter(children.values())), ops)
        if any(inner.op == "get_attr" for inner in child.nodes) or type(child.result) is not Items:
            nodes.append(node)
            continue
        inputs = [inner.name for inner in child.nodes if inner.op == "placeholder"]
        names = dict(zip(inputs, node.args[_POSITIONS[node.op][1] + 1 :], strict=True))
        for inner in child.nodes[len(inputs) :]:
            names[inner.name] = name = f"#{node.name}.{inner.name}"
            nodes.append(replace(substitute(inner, names), name=name))
        renamed[node.name] = substituted(child.result, names)
    used = {name for node in nodes for name in operands(node)}
    nodes = [n for n in nodes if n.op != "get_attr" or n.name in used or fetched(n) in graph.attributes]
    wanted = {fetched(node) for node in nodes if node.op == "get_attr"}
    subgraphs = {name: child for name, child in graph.subgraphs.items() if name in wanted}
    return Graph(tuple(nodes), substituted(graph.result, renamed), subgraphs, graph.attributes)
