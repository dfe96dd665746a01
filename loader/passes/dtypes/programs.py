"""The pass itself: decide the weights' dtypes, then rewrite each program around them."""

from collections.abc import Mapping

from msgspec.structs import replace

from loader.format.interning import Table
from loader.passes.defaults import Defaults
from loader.passes.devices import refusals
from loader.passes.devices.mapping import kind
from loader.passes.dtypes import weights
from loader.passes.dtypes.flow import Flow
from loader.passes.dtypes.graphs import Change, Rewriter
from loader.passes.dtypes.precisions import DtypeMap
from loader.passes.editing import Context, Job
from loader.records import (
    INFERRED,
    Contents,
    Graph,
    Named,
    Node,
    Program,
    Slot,
    TensorInfo,
    flatten,
    tensor_infos,
)


def change_dtypes(contents: Contents, context: Context, dtypes: Mapping[str, DtypeMap]) -> Contents:
    """``dtypes`` goes by program. Weights in another dtype than their program needs are converted in any case."""
    jobs, flows, wishes = {}, {}, []
    for name, program in contents.programs.items():
        # What took the default dtype must say so, to take another.
        stated = Defaults(program, replace(context, purpose="module")).stated() if dtypes[name] else program
        jobs[name] = Job(with_scalar_values(stated), context)
        flows[name] = Flow(jobs[name])
        wishes += weights.wishes(jobs[name], flows[name], dtypes[name], contents.tensors)
    contents = weights.convert_table(contents, wishes, context)
    programs = dict(contents.programs)
    for name, job in jobs.items():
        if dtypes[name]:
            precisions = weights.precisions_by_name(contents, job.program)
            programs[name] = _rewritten(Change(job, dtypes[name], flows[name], precisions, Table()))
            _report_absent_dtypes(programs[name], job)
    return replace(contents, programs=programs)


def with_scalar_values(program: Program) -> Program:
    """Record the scalars that were made into tensors to state their dtype, which takes no inference."""
    values = Table(program.values)

    def valued(node: Node) -> Node:
        match node:
            case Node(op="aten.scalar_tensor.default", kwargs=(("dtype", Named(dtype)),)) if (
                node.value == INFERRED
            ):
                return replace(node, value=values.add(TensorInfo(dtype, "cpu", (), ())))
        return node

    def complete(graph: Graph) -> Graph:
        subgraphs = {name: complete(child) for name, child in graph.subgraphs.items()}
        return replace(graph, nodes=tuple(map(valued, graph.nodes)), subgraphs=subgraphs)

    graph = complete(program.graph)
    return replace(program, graph=graph, values=tuple(values.items))


def _rewritten(change: Change) -> Program:
    program = change.job.program
    inputs = {s.slot.name: change.weights.get(s.target or "") for s in program.inputs}
    rewriter = Rewriter(change, program.graph, inputs)
    # What is assigned to a weight, or is its gradient, has that weight's dtype.
    graph = rewriter.finish([change.weights.get(output.target or "") for output in program.outputs])
    pairs = zip(flatten([program.graph.result]), flatten([graph.result]), strict=True)
    names = {old: str(new) for old, new in pairs if type(old) is str}

    def renamed(slot: Slot) -> Slot:
        return replace(slot, name=names.get(slot.name, slot.name))

    return replace(
        program,
        graph=graph,
        values=tuple(change.table.items),
        outputs=tuple(replace(output, slot=renamed(output.slot)) for output in program.outputs),
        signature=replace(program.signature, outputs=tuple(map(renamed, program.signature.outputs))),
    )


def _report_absent_dtypes(program: Program, job: Job) -> None:
    for value in program.values:
        for info in tensor_infos(value):
            target = kind(job.target(info.device))
            if info.dtype in refusals.ABSENT_DTYPES.get(target, ()):
                job.block(f"{target} has no {info.dtype} tensors", info.dtype)
