"""The tensor table in its new dtypes, and the casts that take each storage there."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from loader.format import table
from loader.format.dtypes import ITEMSIZE
from loader.passes.aliases import Aliases
from loader.passes.dtypes.flow import Flow
from loader.passes.dtypes.precisions import DtypeMap, precision_of, widened, with_precision
from loader.passes.editing import Context, Job
from loader.records import Contents, Entry, Program, Sparse, View, fetched, graphs, tensor_infos
from loader.weights.storing import Cast, Role


class Wish(NamedTuple):
    """What one use of an entry of the tensor table asks for."""

    name: str
    tensor: int
    role: Role
    nominal: str
    """The precision that the model would have there."""
    precision: str


def wishes(job: Job, flow: Flow, dtypes: DtypeMap, tensors: Sequence[Entry]) -> list[Wish]:
    program, found = job.program, []
    recorded, written = _recorded_precisions(job), _written(job)
    for state in program.state:
        if (old := recorded.get(state.name)) is None:
            continue
        nominal = precision = dtypes.get(old, old)
        if state.name in flow.fixed_state:
            nominal = precision = old
        elif state.name in flow.wide_state and state.name not in written and nominal != old:
            precision = widened(nominal)
        role: Role = "parameter" if state.kind == "parameter" else "buffer"
        found.append(Wish(state.name, state.tensor, role, nominal, precision))
    for index in table.example_tensors(program):
        if old := _precision(tensors, index):
            new = dtypes.get(old, old)
            found.append(Wish("an example input", index, "example", new, new))
    return found


def _recorded_precisions(job: Job) -> dict[str, str | None]:
    """By the weight's name. The table of a module that was converted before holds other ones."""
    program = job.program
    nodes = {spec.target: node for spec, node in zip(program.inputs, program.graph.nodes, strict=False)}
    for graph in graphs(program.graph):
        for node in graph.nodes if graph.attributes else ():
            if node.op == "get_attr" and fetched(node) in graph.attributes:
                nodes[graph.attributes[fetched(node)]] = node
    return {
        name: precision_of(info.dtype)
        for name, node in nodes.items()
        for info in tensor_infos(job.value(node))
        if name is not None
    }


def _written(job: Job) -> set[str | None]:
    program = job.program
    aliases = Aliases(job, program.graph, is_root=True, apart=True)
    written = {spec.target for spec in program.inputs if aliases[spec.slot.name].last_write >= 0}
    return written | {output.target for output in program.outputs if output.kind.endswith("_mutation")}


def _floating_view(tensors: Sequence[Entry], index: int) -> View | None:
    """The tensor itself, or the values of a sparse one. Tensor subclasses stay as they are."""
    if type(tensors[index]) not in (View, Sparse):
        return None
    return next((view for _, _, view in table.views(tensors, "", index) if precision_of(view.dtype)), None)


def _precision(tensors: Sequence[Entry], index: int) -> str | None:
    view = _floating_view(tensors, index)
    return precision_of(view.dtype) if view else None


def convert_table(contents: Contents, wanted: Iterable[Wish], context: Context) -> Contents:
    """The casts are left in the context."""
    by_storage: dict[int, list[Wish]] = {}
    for wish in wanted:
        if view := _floating_view(contents.tensors, wish.tensor):
            by_storage.setdefault(view.storage, []).append(wish)
    views: dict[int, dict[int, View]] = {}
    for index, entry in enumerate(contents.tensors):
        if type(entry) is View:
            views.setdefault(entry.storage, {})[index] = entry
    tensors, storages = list(contents.tensors), list(contents.storages)
    for storage, group in by_storage.items():
        # Of names that share memory, one that is heavy or written decides.
        wish = min(group, key=lambda wish: (wish.precision != wish.nominal, wish.role != "parameter"))
        changed = {
            index: replace(view, dtype=with_precision(view.dtype, wish.precision))
            for index, view in views[storage].items()
        }
        steps = {(precision_of(views[storage][i].dtype), precision_of(v.dtype)) for i, v in changed.items()}
        if len(steps) > 1:
            if changed != views[storage]:
                context.obstacles[f"{wish.name} shares its memory with a tensor of another dtype"] = None
            continue
        old, new = map(str, steps.pop())
        if old != new or wish.nominal != wish.precision:
            reach = wish.nominal if new == wish.precision else new
            context.casts[storage] = Cast(old, new, reach, wish.role, wish.name)
            count = storages[storage].nbytes // ITEMSIZE[old]
            storages[storage] = replace(storages[storage], nbytes=count * ITEMSIZE[new])
            for index, view in changed.items():
                tensors[index] = view
    return replace(contents, tensors=tuple(tensors), storages=tuple(storages))


def precisions_by_name(contents: Contents, program: Program) -> dict[str, str]:
    found = {state.name: _precision(contents.tensors, state.tensor) for state in program.state}
    return {name: precision for name, precision in found.items() if precision}
