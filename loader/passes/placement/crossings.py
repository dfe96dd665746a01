"""The last pass of a placed program: the transfers whose work is known only at the call get their final form.

Until here they are calls of ``to``, which every other pass understands. A module calls this library's own operators.
An ExportedProgram keeps to torch's, so that any tool can take it.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from loader.passes.editing import Context, Crossing, Editor, Job
from loader.records import Contents, Device, Graph, Named, Node, Origin, Program, Scope, TensorInfo

_OPERATORS: dict[Crossing, str] = {
    "input": "loader.arrive.default",
    "weight": "loader.replica.default",
    "output": "loader.depart.default",
}
_PROMOTING = ("float16", "bfloat16", "float32", "float64")


def settle(contents: Contents, context: Context, has_mixed_gpus: bool) -> Contents:
    # These rewrites are no news to a user.
    quiet = replace(context, rewrites=context.rewrites.copy())
    programs = {}
    for name, program in contents.programs.items():
        job = Job(_with_root_origin(program) if context.purpose == "module" else program, quiet)
        graph = _settled(job, program.graph, context.crossings[name], context.first_inputs[name])
        if has_mixed_gpus and context.purpose == "module":
            graph = _attending_by_device(graph)
        programs[name] = replace(job.program, graph=graph, values=tuple(job.values.items))
    return replace(contents, programs=programs)


def _with_root_origin(program: Program) -> Program:
    """For the outputs' way back, which takes the first input and must not seem a part of the last layer."""
    origin = Origin((), (len(program.scopes),))
    return replace(
        program, scopes=(*program.scopes, Scope("L__self__", "", "")), origins=(*program.origins, origin)
    )


def _attending_by_device(graph: Graph) -> Graph:
    usual, own = "aten.scaled_dot_product_attention.default", "loader.attention.default"
    nodes = tuple(replace(node, op=own) if node.op == usual else node for node in graph.nodes)
    return replace(
        graph, nodes=nodes, subgraphs={k: _attending_by_device(g) for k, g in graph.subgraphs.items()}
    )


def _example(editor: Editor, output: Node, first: str | None) -> str:
    """An empty tensor with the output's dtype, on the first input's device."""
    [info] = editor.job.results(output)
    empty = TensorInfo(info.dtype, info.device, (0,), (1,))
    if info.dtype not in _PROMOTING:
        return editor.emit("new_empty", first, [0], dtype=Named(info.dtype), value=empty)
    # Under the caller's autocast the dtype is not the recorded one, so a scalar takes it from the output itself.
    flags = editor.emit("new_empty", first, [0], dtype=Named("bool"), value=replace(empty, dtype="bool"))
    scalar = TensorInfo(info.dtype, "cpu", (), ())
    zero = editor.emit("new_zeros", output.args[0], [], device=Device("cpu"), value=scalar)
    return editor.emit("add.Tensor", flags, zero, value=empty)


def _settled(job: Job, graph: Graph, crossings: Mapping[str, Crossing], first: str | None) -> Graph:
    editor = Editor(job, graph, {}, is_root=False)

    def visit(node: Node) -> Node:
        crossing = crossings.get(node.name)
        if crossing and job.context.purpose == "module":
            where = first if crossing == "output" else editor.call(node)["device"]
            origin = len(job.program.origins) - 1 if crossing == "output" else None
            return Node(node.name, _OPERATORS[crossing], (node.args[0], where), node.value, origin)
        if crossing != "output":
            return node
        return editor.become("to.other", node.args[0], _example(editor, node, first))

    editor.rewrite(visit, "aten.to.dtype_layout".__eq__)
    subgraphs = {name: _settled(job, child, crossings, first) for name, child in graph.subgraphs.items()}
    return replace(editor.graph, subgraphs=subgraphs)
