"""Buffers and constants that a graph writes to cannot require gradients.

A cache that was filled before or during an export carries the flag, and would be loaded as a leaf that refuses writes.
"""

from msgspec.structs import replace

from loader.passes.aliases import Aliases
from loader.passes.editing import Context, Job
from loader.records import Contents, Program, View


def written_weights(program: Program, context: Context) -> set[str | None]:
    job = Job(program, context)
    aliases = Aliases(job, program.graph, is_root=True, apart=True)
    written = {spec.target for spec in program.inputs if aliases[spec.slot.name].last_write >= 0}
    return written | {output.target for output in program.outputs if output.kind == "buffer_mutation"}


def detach_written_state(contents: Contents, context: Context) -> Contents:
    flagged = {
        state.tensor: view
        for program in contents.programs.values()
        for state in program.state
        if state.kind != "parameter"
        and type(view := contents.tensors[state.tensor]) is View
        and view.requires_grad
    }
    if not flagged:
        return contents
    storages = set()
    for program in contents.programs.values():
        written = written_weights(program, context)
        storages |= {
            flagged[s.tensor].storage for s in program.state if s.name in written and s.tensor in flagged
        }
    tensors = list(contents.tensors)
    for index, view in flagged.items():
        if view.storage in storages:
            tensors[index] = replace(view, requires_grad=False)
    return replace(contents, tensors=tuple(tensors))
