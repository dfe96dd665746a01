"""The table of rules, and the one traversal that applies it at every depth."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from loader.format.table import weight_storages
from loader.passes.devices import autocast, kernels, layout, literals, operands, packing, transfers
from loader.passes.devices.mapping import move_literal, move_table, move_value
from loader.passes.editing import Context, Editor, Job
from loader.records import Constant, Contents, Graph, Program, Slot

# In order. docs/relocation.md says what each one does.
RULES: dict[str, Callable[[Editor], None]] = {
    "pinned-memory": transfers.drop_pinning,
    "autocast-dtypes": autocast.pin_dtypes,
    "autocast-regions": autocast.map_regions,
    "packed-weights": packing.report_foreign_packing,
    "operand-dtypes": operands.widen_refused_dtypes,
    "vendor-ops": kernels.replace_vendor_ops,
    "missing-kernels": kernels.report_missing_kernels,
    "operand-layouts": operands.make_operands_contiguous,
    "copies": transfers.keep_copies,
    "blocking-copies": transfers.wait_for_host_copies,
    "strides": layout.keep_views_valid,
    "host-results": transfers.fetch_from_host,
    "host-arguments": transfers.feed_from_host,
    "device-literals": literals.map_literals,
}
# These depend on the machine, even where no device changes its name.
_ALWAYS = ("pinned-memory", "packed-weights", "vendor-ops", "missing-kernels", "operand-layouts", "strides")


def relocate(contents: Contents, context: Context) -> Contents:
    if context.target is None:
        return contents
    programs = {}
    for name, program in contents.programs.items():
        programs[name] = _relocated(Job(program, context, weight_storages(contents.tensors, program)))
    return replace(move_table(contents, context.target), programs=programs)


def _relocated(job: Job) -> Program:
    program, target = job.program, job.target
    moves = any(target(device) != device for device in job.devices)
    rules = list(RULES) if moves else _ALWAYS

    def apply(graph: Graph, scope: Mapping[str, str], is_root: bool) -> Graph:
        editor = Editor(job, graph, scope, is_root)
        scopes = autocast.scopes(editor)
        for rule in rules:
            editor.rule = rule
            RULES[rule](editor)
        subgraphs = {
            name: apply(child, scopes.get(name, scope), False) for name, child in graph.subgraphs.items()
        }
        return replace(editor.graph, subgraphs=subgraphs)

    def move_slot(slot: Slot) -> Slot:
        return slot if slot.constant is None else replace(slot, constant=move_literal(slot.constant, target))

    program = replace(program, graph=apply(program.graph, {}, True))
    program = replace(program, values=tuple(job.values.items))
    if moves:
        examples = program.examples
        if examples:
            leaves = tuple(
                move_value(leaf, target) if isinstance(leaf, Constant) else leaf for leaf in examples.leaves
            )
            examples = replace(examples, leaves=leaves)
        program = replace(
            program,
            values=tuple(move_value(value, target) for value in job.values.items),
            inputs=tuple(
                replace(s, slot=move_slot(s.slot)) if s.slot.constant else s for s in program.inputs
            ),
            outputs=tuple(replace(spec, slot=move_slot(spec.slot)) for spec in program.outputs),
            examples=examples,
        )
    return program
