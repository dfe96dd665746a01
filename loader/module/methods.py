"""Several programs as the methods of one module, in which a name stands for one weight."""

import itertools
from collections.abc import Mapping

import torch
from msgspec.structs import replace

from loader.errors import Option, UsageError
from loader.module.state import FORWARD, with_weight_names
from loader.records import Contents, Program, State
from loader.weights.storing import is_literal


def joined(contents: Contents) -> Contents:
    """Where programs use one name for different weights, each program's weights go under its own name."""
    for name in contents.programs:
        if name != FORWARD and (not name or "." in name or name.startswith("_") or _is_taken(name)):
            raise UsageError(
                f"The program {name!r} cannot be a method of a module. Pass ",
                Option("name"),
                f" with one of {list(contents.programs)}, or save the programs under other names.",
            )
    programs = _with_own_literals(contents.programs)
    apart = {name: _under(name, program) for name, program in programs.items()}
    # The module's own call keeps its names if it can.
    beside_forward = apart | {name: programs[name] for name in programs.keys() & {FORWARD}}
    chosen = next((option for option in (programs, beside_forward) if _agree(option, contents)), apart)
    first: dict[str, State] = {}
    return replace(
        contents,
        programs={
            name: replace(program, state=tuple(first.setdefault(s.name, s) for s in program.state))
            for name, program in chosen.items()
        },
    )


def _is_taken(name: str) -> bool:
    return name == "training" or hasattr(torch.nn.Module, name)


def _agree(programs: Mapping[str, Program], contents: Contents) -> bool:
    meanings: dict[str, object] = dict.fromkeys(programs, "module")
    for state in (state for program in programs.values() for state in program.state):
        entry = contents.tensors[state.tensor]
        # Two objects may show the same memory, which a generator does not have.
        meaning = state.kind, entry if hasattr(entry, "storage") else state.tensor
        if meanings.setdefault(state.name, meaning) != meaning:
            return False
        parents = itertools.accumulate(state.name.split(".")[:-1], "{}.{}".format)
        if any(meanings.setdefault(parent, "module") != "module" for parent in parents):
            return False
    return True


def _with_own_literals(programs: Mapping[str, Program]) -> dict[str, Program]:
    """Export numbers the tensors in each program's code from zero."""
    taken = {state.name for program in programs.values() for state in program.state}
    owners: dict[str, int] = {}
    numbers = itertools.count()

    def fresh(state: State) -> str:
        if not is_literal(state.name) or owners.setdefault(state.name, state.tensor) == state.tensor:
            return state.name
        names = (f"{state.name.rstrip('0123456789')}{number}" for number in numbers)
        return next(name for name in names if name not in taken)

    return {
        name: with_weight_names(program, {state.name: fresh(state) for state in program.state})
        for name, program in programs.items()
    }


def _under(name: str, program: Program) -> Program:
    def inside(path: str) -> str:
        return f"{name}.{path}" if path else name

    return replace(
        with_weight_names(program, {s.name: inside(s.name) for s in program.state if s.kind != "attribute"}),
        scopes=tuple(replace(scope, path=inside(scope.path)) for scope in program.scopes),
        modules=((name, None), *((inside(path), signature) for path, signature in program.modules)),
    )
