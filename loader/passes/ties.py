"""Export uses one name of a tied parameter throughout, where each layer of the model uses its own."""

from msgspec.structs import replace

from loader.records import Arg, Input, Node, Program, Slot, map_arg, operands


def with_own_names(program: Program) -> Program:
    """So that a layer which is given a new parameter uses it, and the layer that it was tied to does not."""
    by_tensor: dict[int, list[str]] = {}
    for state in program.state:
        if state.kind == "parameter":
            by_tensor.setdefault(state.tensor, []).append(state.name)
    groups = {name: group for group in by_tensor.values() if len(group) > 1 for name in group}
    tied = {spec.slot.name: str(spec.target) for spec in program.inputs if spec.target in groups}
    if not tied or any(output.kind == "parameter_mutation" for output in program.outputs):
        return program
    count = len(program.inputs)
    inputs, placeholders = list(program.inputs), {node.name: node for node in program.graph.nodes[:count]}
    slots = {target: name for name, target in tied.items()}
    taken = {node.name for node in program.graph.nodes}

    def own(arg: Arg, path: str) -> Arg:
        if type(arg) is not str or arg not in tied:
            return arg
        names = groups[tied[arg]]
        # The weight of the calling layer, or else the one nearest below it.
        below = [name for name in (tied[arg], *names) if not path or name.startswith(f"{path}.")]
        nearest = min(below, key=lambda name: name.count("."), default=tied[arg])
        if nearest not in slots:
            slot = f"{arg}_{len(inputs)}"
            while slot in taken:
                slot += "_"
            slots[nearest], placeholders[slot] = slot, replace(placeholders[arg], name=slot)
            inputs.append(Input("parameter", Slot("tensor", slot), nearest))
        return slots[nearest]

    def visit(node: Node) -> Node:
        if node.origin is None or tied.keys().isdisjoint(operands(node)):
            return node
        scopes = program.origins[node.origin].scopes
        path = program.scopes[scopes[-1]].path if scopes else ""
        return replace(node, args=tuple(map_arg(arg, lambda a: own(a, path)) for arg in node.args))

    body = [visit(node) for node in program.graph.nodes[count:]]
    graph = replace(program.graph, nodes=(*placeholders.values(), *body))
    return replace(program, graph=graph, inputs=tuple(inputs))
