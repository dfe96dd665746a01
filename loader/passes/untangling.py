"""Undo the ways in which export makes a graph refer to a tensor by another name than the model's code did.

Each would have a value cross the boundary of a module that never returned it. What the graph computes stays the same.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from loader.passes.calls import BoundCall, Catalog, packet
from loader.passes.flat import substitute, substituted
from loader.passes.scopes import ModuleCall
from loader.passes.views import RESHAPES, TRANSPOSES
from loader.records import Expr, Node, Program, operands, references, tensor_infos, value_of

_WHOLE_VIEWS = RESHAPES | TRANSPOSES
_MAY_RETURN_SELF = ("to", "type_as", "contiguous")


def _with_nodes(program: Program, nodes: Iterable[Node]) -> Program:
    return replace(program, graph=replace(program.graph, nodes=tuple(nodes)))


def _first(node: Node) -> str:
    return node.args[0] if node.args and type(node.args[0]) is str else ""


def with_direct_state(program: Program, catalog: Catalog) -> Program:
    """After a write to a weight, export refers to the weight by that write."""
    weights = {spec.slot.name for spec in program.inputs if spec.kind != "user_input"}
    same: dict[str, str] = {}
    nodes = []
    for node in program.graph.nodes:
        nodes.append(node := substitute(node, same))
        if (first := _first(node)) in weights and packet(node.op).endswith("_"):
            if BoundCall(node, catalog).written() == [first] and tensor_infos(value_of(program, node)):
                same[node.name] = first
    return _with_nodes(program, nodes)


def without_write_backs(program: Program) -> tuple[Program, set[str]]:
    """Functionalization follows a write to a view by views back to its base, and then makes the view again.

    The second result has the views back that the graph still needs, which are no module's output.
    """
    nodes = {node.name: node for node in program.graph.nodes}

    def sizes(name: str) -> list[tuple[Expr, ...]]:
        return [info.sizes for info in tensor_infos(value_of(program, nodes[name]))]

    def is_view(name: str) -> bool:
        return name in nodes and packet(nodes[name].op) in _WHOLE_VIEWS

    # For each of the model's calls, its first node. For each view back, the written value that it started from.
    starts: dict[object, Node] = {}
    backs: dict[str, str] = {}
    same: dict[str, str] = {}

    def remakes_the_view(node: Node, source: str) -> bool:
        if source not in backs or sizes(node.name) != sizes(backs[source]):
            return False
        back = nodes[source]
        return packet(node.op) == packet(back.op) == "view" and backs[source] == _first(back)

    def leads_back(node: Node, source: str, start: Node) -> bool:
        written = _first(start)
        if is_view(start.name) or not is_view(written):
            return False
        if source in backs:
            return True
        return sizes(source) == sizes(written) and sizes(node.name) == sizes(_first(nodes[written]))

    for name, node in nodes.items():
        function = None if node.origin is None else program.origins[node.origin].torch_fn
        start, source = starts.setdefault(function, node), _first(node)
        if not function or not is_view(name):
            continue
        if remakes_the_view(node, source):
            same[name] = backs[source]
        elif leads_back(node, source, start):
            backs[name] = backs.get(source, source)
    if not backs:
        return program, set()
    kept = [substitute(node, same) for node in program.graph.nodes if node.name not in same]
    result = substituted(program.graph.result, same)
    used = {*references([result]), *(name for node in kept for name in operands(node))}
    kept = [node for node in kept if node.name in used or node.name not in backs]
    graph = replace(program.graph, nodes=tuple(kept), result=result)
    return replace(program, graph=graph), used & backs.keys()


def with_direct_inputs(program: Program, calls: Iterable[ModuleCall]) -> Program:
    """After ``x.to(...)`` has returned ``x`` itself, export refers to ``x`` by that call, also outside the module."""
    nodes = {node.name: node for node in program.graph.nodes}
    idle = {
        name: _first(node)
        for name, node in nodes.items()
        if packet(node.op) in _MAY_RETURN_SELF and True not in node.args and not dict(node.kwargs).get("copy")
        if _first(node) and value_of(program, node) == value_of(program, nodes[_first(node)])
    }
    users: dict[str, list[str]] = {name: [] for name in idle}
    for name, node in nodes.items():
        for operand in idle.keys() & operands(node):
            users[operand].append(name)
    for call in calls:
        inside, origins = set(call.nodes), dict[str, str]()
        for name in filter(idle.__contains__, call.nodes):
            if idle[name] in origins or idle[name] not in inside:
                origins[name] = origins.get(idle[name], idle[name])
        # A module that does nothing else has returned it.
        if any(tensor_infos(value_of(program, nodes[name])) for name in inside - origins.keys()):
            for user in {user for name in origins for user in users[name]} - inside:
                nodes[user] = substitute(nodes[user], origins)
    return _with_nodes(program, nodes.values())
