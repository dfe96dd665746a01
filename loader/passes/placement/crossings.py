"""The last pass of a placed program: the transfers whose work is known only at the call get their final form.

Until here they are calls of ``to``, which every other pass understands. A module calls this library's own operators.
An ExportedProgram keeps to torch's, so that any tool can take it.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from loader.passes.editing import Context, Crossing, Editor, Job
from loader.records import (
    Contents,
    Device,
    Graph,
    Named,
    Node,
    TensorInfo,
)

_OPERATORS: dict[Crossing, str] = {
    "input": "loader.arrive.default",
    "weight": "loader.replica.default",
    "output": "loader.depart.default",
}
_PROMOTING = ("float16", "bfloat16", "float32", "float64")


def settle(contents: Contents, context: Context) -> Contents:
    # These rewrites are no news to a user.
    quiet = replace(context, rewrites=context.rewrites.copy())
    programs = {}
    for name, program in contents.programs.items():
        job = Job(program, quiet)
        graph = _settled(job, program.graph, context.crossings[name], context.first_inputs[name])
        programs[name] = replace(program, graph=graph, values=tuple(job.values.items))
    return replace(contents, programs=programs)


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
            return replace(node, op=_OPERATORS[crossing], args=(node.args[0], where), kwargs=())
        if crossing != "output":
            return node
        return editor.become("to.other", node.args[0], _example(editor, node, first))

    editor.rewrite(visit, "aten.to.dtype_layout".__eq__)
    subgraphs = {name: _settled(job, child, crossings, first) for name, child in graph.subgraphs.items()}
    return replace(editor.graph, subgraphs=subgraphs)
