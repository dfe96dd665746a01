"""A program as one graph from its inputs and weights to what it returns, with its writes as nodes."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from loader.passes.calls import packet
from loader.records import (
    Arg,
    Graph,
    Items,
    Node,
    Output,
    Program,
    State,
    graphs,
    operands,
    references,
    results,
)

# Operators that only generated code has.
ASSIGN_PARAMETER = "generated.assign_parameter"
BATCH_NORM_IN_PLACE = "generated.batch_norm_in_place"
SAFE_SOFTMAX = "generated.safe_softmax"
WITH_STRIDES = "generated.with_strides"

# Those that a functional graph can have.
VIEWS = frozenset(
    """alias detach view _unsafe_view expand permute t transpose squeeze unsqueeze select slice diagonal unfold
    as_strided split split_with_sizes unbind reshape flatten view_as_real view_as_complex operator.getitem""".split()
)


class Flat(Struct, frozen=True):
    """Names that start with ``#`` are made here, or by later passes. No recorded node can have one."""

    graph: Graph
    leaves: tuple[str, ...] = ()
    """The placeholders that the caller fills."""
    weights: dict[str, State] = {}
    """The placeholders that the module fills. Weights that the graph does not use are left out."""
    attributes: dict[str, str] = {}
    """For each weight that ``get_attr`` nodes fetch, its placeholder."""
    assignments: tuple[str, ...] = ()
    """The nodes at the end of a functional graph that write to its inputs and buffers."""

    @property
    def given(self) -> list[str]:
        return [*self.leaves, *self.weights]


def is_returned(output: Output) -> bool:
    return output.kind != "token" and not output.kind.endswith("_mutation")


def _overwritten(program: Program, sources: Mapping[str, Arg]) -> set[str]:
    """The sources of writes that are the old value of another's target, or a view of it."""
    bases: dict[Arg, Arg] = {}
    for node in program.graph.nodes:
        if node.args and type(node.args[0]) is str and packet(node.op) in VIEWS:
            bases[node.name] = bases.get(node.args[0], node.args[0])
    return {
        str(arg)
        for target, arg in sources.items()
        if (base := bases.get(arg, arg)) in sources and base != target
    }


def flatten(program: Program) -> Flat:
    places = {
        (spec.kind == "user_input", spec.target or spec.slot.name): spec.slot.name for spec in program.inputs
    }
    mutations = [
        (output, arg, places[output.kind == "user_input_mutation", str(output.target)])
        for output, arg in results(program)
        if output.kind.endswith("_mutation")
    ]
    stale = _overwritten(program, {target: arg for _, arg, target in mutations}) if mutations else set()
    copies = [Node(f"#copy_of_{name}", "aten.clone.default", (name,)) for name in sorted(stale)]
    writes: list[Node] = []
    written: dict[Arg, str] = {}
    for output, arg, target in mutations:
        op = ASSIGN_PARAMETER if output.kind == "parameter_mutation" else "aten.copy_.default"
        writes.append(Node(f"#write{len(writes)}", op, (target, f"#copy_of_{arg}" if arg in stale else arg)))
        # As in eager code, returning what was written to an input returns that input. A buffer is not returned
        # so, because the next call would write over what may have been a tensor of the caller's.
        if output.kind == "user_input_mutation" and arg not in places.values():
            written[arg] = target
    returned = [written.get(arg, arg) for output, arg in results(program) if is_returned(output)]

    fetched = {target for graph in graphs(program.graph) for target in graph.attributes.values()}
    attributes = {state: f"#attribute{index}" for index, state in enumerate(sorted(fetched))}
    nodes = [Node(name, "placeholder") for name in attributes.values()] + [
        *program.graph.nodes,
        *copies,
        *writes,
    ]
    # Python runs effects in order already, so a token stands for nothing.
    if tokens := {spec.slot.name: None for spec in program.inputs if spec.kind == "token"}:
        nodes = [substitute(node, tokens) for node in nodes if node.name not in tokens]

    used = {name for node in nodes if node.args or node.kwargs for name in operands(node)}
    used.update(references(returned))
    states = {entry.name: entry for entry in program.state}
    leaves = tuple(spec.slot.name for spec in program.inputs if spec.kind == "user_input")
    weights = {
        spec.slot.name: states[str(spec.target)]
        for spec in program.inputs
        if spec.kind not in ("user_input", "token") and spec.slot.name in used
    }
    weights |= {name: states[state] for state, name in attributes.items()}
    graph = replace(program.graph, nodes=tuple(nodes), result=Items(tuple(returned), "tuple"))
    return Flat(graph, leaves, weights, attributes, tuple(node.name for node in writes))


def substituted(arg: Arg, new: Mapping[str, Arg]) -> Arg:
    """The argument with other things in place of some of the nodes that it refers to."""
    if type(arg) is Items:
        return Items(tuple([substituted(item, new) for item in arg.items]), arg.kind)
    return new.get(arg, arg) if type(arg) is str else arg


def substitute(node: Node, new: Mapping[str, Arg]) -> Node:
    args = tuple([substituted(arg, new) for arg in node.args])
    kwargs = node.kwargs and tuple([(key, substituted(arg, new)) for key, arg in node.kwargs])
    return Node(node.name, node.op, args, node.value, node.origin, kwargs)
