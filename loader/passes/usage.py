"""What a graph does with each input, which decides what becomes of one that differs from the example."""

from msgspec import Struct

from loader.passes.aliases import Aliases, subgraphs_of
from loader.passes.calls import Catalog, packet
from loader.passes.devices import layout
from loader.passes.editing import Context, Editor, Job
from loader.records import Node, Program, graphs, operands, references, user_inputs

ABSOLUTE_VIEWS = ("as_strided", "as_strided_copy", "as_strided_scatter", "prims.as_strided")


class Usage(Struct, frozen=True):
    written: bool
    needs_strides: bool
    needs_offset: bool
    """A decomposition has put the example's place in its storage into the graph."""
    is_moved: bool
    """The model sends it to a device itself, which export leaves out if the example was there already."""


def is_arrival(node: Node) -> bool:
    """Whether it is one of the calls with which a placed program takes an input from any device."""
    return node.origin is None and node.op in ("aten.to.dtype_layout", "loader.arrive.default")


def used_inputs(program: Program) -> list[Node]:
    """The caller's inputs that the graph computes with or returns."""
    used = {name for node in program.graph.nodes for name in operands(node)}
    used.update(references([program.graph.result]))
    return [node for node in user_inputs(program) if node.name in used]


def input_usage(program: Program, catalog: Catalog) -> list[Usage]:
    job = Job(program, Context(None, catalog))
    editor = Editor(job, program.graph, {}, is_root=True)
    aliases = Aliases(job, program.graph, is_root=True, apart=True)
    names = [node.name for node in user_inputs(program)]
    # For each node, the inputs on whose strides its own depend, and those from which alone it is computed.
    strides_from = {name: {name} for name in names}
    computed_from = {name: {name} for name in names}
    need_strides, need_offset, moved = set[str](), set[str](), set[str]()
    for node in program.graph.nodes:
        tensors = [name for name in operands(node) if job.results(editor.nodes[name])]
        reached = set[str]().union(*(strides_from.get(name, ()) for name in tensors))
        if reached and _needs_strides(editor, node):
            need_strides |= reached
        if reached and not layout.is_settled(editor, node):
            strides_from[node.name] = reached
        if packet(node.op) in ABSOLUTE_VIEWS and not _is_called_by_model(program, node):
            need_offset.update(map(aliases.root, references(node.args[:1])))
        if tensors and not is_arrival(node) and all(name in computed_from for name in tensors):
            computed_from[node.name] = set[str]().union(*(computed_from[name] for name in tensors))
            if node.op == "aten._assert_tensor_metadata.default" and editor.call(node)["device"]:
                moved |= computed_from[node.name]
    assigned = {output.target for output in program.outputs if output.kind == "user_input_mutation"}
    return [
        Usage(
            written=name in assigned or aliases[name].last_write >= 0,
            needs_strides=name in need_strides,
            needs_offset=aliases.root(name) in need_offset,
            is_moved=name in moved,
        )
        for name in names
    ]


def _needs_strides(editor: Editor, node: Node) -> bool:
    children = subgraphs_of(node, editor.graph, editor.nodes).values() if editor.graph.subgraphs else ()
    inner = (inner.op for child in children for graph in graphs(child) for inner in graph.nodes)
    return layout.needs_strides(node.op) or any(map(layout.needs_strides, inner))


def _is_called_by_model(program: Program, node: Node) -> bool:
    function = None if node.origin is None else program.origins[node.origin].torch_fn
    return bool(function and "as_strided" in function[0])
