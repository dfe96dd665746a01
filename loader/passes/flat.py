"""A program as one graph from its inputs and weights to what it returns, with its writes as nodes."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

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
PUT_SLICE = "generated.put_slice"
SAFE_SOFTMAX = "generated.safe_softmax"
WITH_STRIDES = "generated.with_strides"

_COPY = "aten.copy_.default"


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


def is_rebinding(name: str, op: str) -> bool:
    """Whether the node is one of those that export appends for ``self.buffer = value``."""
    return op == _COPY and name.startswith("copy__default")


def _assignments(program: Program) -> list[Node]:
    """For the outputs of a functional graph that stand for writes."""
    weights = {spec.target: spec.slot.name for spec in program.inputs if spec.target}
    writes: list[Node] = []
    for output, source in results(program):
        if output.kind.endswith("_mutation"):
            op = ASSIGN_PARAMETER if output.kind == "parameter_mutation" else _COPY
            target = str(output.target)
            if output.kind != "user_input_mutation":
                target = weights[target]
            writes.append(Node(f"#write{len(writes)}", op, (target, source)))
    return writes


def _with_copies(nodes: Sequence[Node], rebindings: list[str], assignments: list[str]) -> list[Node]:
    """With copies of all that the final writes would spoil. The last node stands for the result."""
    from loader.passes.writes import needed_copies

    clones: dict[str, dict[str, Node]] = {}
    replacements: dict[str, dict[str, Arg]] = {}
    for copy in needed_copies(nodes, rebindings, assignments):
        clone = Node(f"#{copy.operand}_before_{copy.before}", "aten.clone.default", (copy.operand,))
        clones.setdefault(copy.before, {})[clone.name] = clone
        replacements.setdefault(copy.user, {})[copy.operand] = clone.name
    complete: list[Node] = []
    for node in nodes:
        complete += clones.get(node.name, {}).values()
        complete.append(substitute(node, replacements[node.name]) if node.name in replacements else node)
    return complete


def _returned(program: Program) -> list[Arg]:
    """As in eager code, returning what was written to an input returns that input.

    A buffer is not returned so, because the next call would write over what may have been a tensor of the caller's.
    """
    inputs = {spec.slot.name for spec in program.inputs}
    written: dict[Arg, Arg] = {
        arg: output.target
        for output, arg in results(program)
        if output.kind == "user_input_mutation" and arg not in inputs
    }
    return [written.get(arg, arg) for output, arg in results(program) if is_returned(output)]


def flatten(program: Program) -> Flat:
    assignments, returned = _assignments(program), _returned(program)
    body, assigning = [*program.graph.nodes, *assignments], [node.name for node in assignments]
    rebindings = [node.name for node in body if is_rebinding(node.name, node.op)]
    if rebindings or assignments:
        *body, result = _with_copies(
            [*body, Node("#result", "output", tuple(returned))], rebindings, assigning
        )
        returned = list(result.args)

    fetched = {target for graph in graphs(program.graph) for target in graph.attributes.values()}
    attributes = {state: f"#attribute{index}" for index, state in enumerate(sorted(fetched))}
    nodes = [*(Node(name, "placeholder") for name in attributes.values()), *body]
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
    return Flat(graph, leaves, weights, attributes, tuple(assigning))


def substituted(arg: Arg, new: Mapping[str, Arg]) -> Arg:
    """The argument with other things in place of some of the nodes that it refers to."""
    if type(arg) is Items:
        return Items(tuple([substituted(item, new) for item in arg.items]), arg.kind)
    return new.get(arg, arg) if type(arg) is str else arg


def substitute(node: Node, new: Mapping[str, Arg]) -> Node:
    args = tuple([substituted(arg, new) for arg in node.args])
    kwargs = node.kwargs and tuple([(key, substituted(arg, new)) for key, arg in node.kwargs])
    return Node(node.name, node.op, args, node.value, node.origin, kwargs)
