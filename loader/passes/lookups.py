"""Keep indices from crossing between stages.

torch's pipelining finds a stage's shapes by calling it on uninitialised tensors, which are no valid indices.
"""

from msgspec.structs import replace

from loader.passes.aliases import Aliases
from loader.passes.calls import Catalog, packet
from loader.passes.editing import Context, Job
from loader.records import Node, Program, operands, tensor_infos, user_inputs, value_of

_LOOKUPS = frozenset("embedding embedding_bag _embedding_bag index index_select gather".split())


def _indices(node: Node) -> list[str]:
    return operands(node)[1:] if packet(node.op) in _LOOKUPS else []


def with_early_lookups(program: Program, catalog: Catalog) -> Program:
    """A lookup of the inputs in a table, such as a decoder's embedding, goes to the start of the graph."""
    aliases = Aliases(Job(program, Context(None, catalog)), program.graph, is_root=True)
    parameters = {spec.slot.name for spec in program.inputs if spec.kind == "parameter"}
    movable: set[str] = set()  # They need no parameter, and have no effect.
    from_inputs = {node.name for node in user_inputs(program)}
    early: set[str] = set()
    for node in program.graph.nodes:
        schema, used = catalog.schema(node.op), operands(node)
        is_pure = (
            node.op.startswith(("aten.", "operator.", "placeholder")) and aliases[node.name].last_write < 0
        )
        is_random = schema is not None and "nondeterministic_seeded" in schema.tags
        if not is_pure or is_random or not movable.issuperset(used):
            continue
        if not from_inputs.isdisjoint(_indices(node)):
            early.add(node.name)
        elif parameters.isdisjoint(used):
            movable.add(node.name)
            if not from_inputs.isdisjoint(used) and tensor_infos(value_of(program, node)):
                from_inputs.add(node.name)
    for node in reversed(program.graph.nodes):
        if node.name in early:
            early.update(operands(node))
    # The inputs, the early nodes and the rest each keep their order.
    first = early.union(node.name for node in program.graph.nodes if node.op == "placeholder")
    nodes = sorted(program.graph.nodes, key=lambda node: (node.op != "placeholder", node.name not in first))
    return replace(program, graph=replace(program.graph, nodes=tuple(nodes)))


def index_sources(program: Program) -> set[str]:
    """The integer tensors from which indices are computed."""
    found: set[str] = set()
    for node in reversed(program.graph.nodes):
        if node.name in found:
            infos = tensor_infos(value_of(program, node))
            if not any("int" in info.dtype for info in infos):
                found.remove(node.name)
        found.update(operands(node) if node.name in found else _indices(node))
    return found
