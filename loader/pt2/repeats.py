"""Make one tensor again of the weights that the components of an export each hold a copy of.

The components are one model or its submodules, and so they had these tensors in common when they were traced.
Equal bytes alone do not show that. A component counts as a part of the largest one only if all of its parameters
are found there under one prefix, each with the same layout, size and CRC.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from loader.records import Contents, Program, View
from loader.weights.storing import is_literal


class _Weight:
    def __init__(self, view: View, kind: str, contents: Contents) -> None:
        storage = contents.storages[view.storage]
        self.storage, self.is_parameter = view.storage, kind == "parameter"
        checksums = [piece.checksum for piece in storage.pieces or ()]
        self.looks = replace(view, storage=0), self.is_parameter, storage.device, storage.nbytes, checksums


Weights = Mapping[str, _Weight]


def _weights(program: Program, contents: Contents) -> Weights:
    return {
        state.name: _Weight(view, state.kind, contents)
        for state in program.state
        if type(view := contents.tensors[state.tensor]) is View
        and contents.storages[view.storage].pieces
        and not is_literal(state.name)
    }


def _prefix(part: Weights, whole: Weights) -> str | None:
    """The path of the submodule of ``whole`` that ``part`` is, if only one can be."""
    parameters = [name for name, weight in part.items() if weight.is_parameter]
    if not parameters:
        return None

    def fits(prefix: str) -> bool:
        return all(
            prefix + name in whole and whole[prefix + name].looks == part[name].looks for name in parameters
        )

    if fits(""):
        return ""
    prefixes = (name.removesuffix(parameters[0]) for name in whole if name.endswith(f".{parameters[0]}"))
    found = list(filter(fits, prefixes))
    return found[0] if len(found) == 1 else None


def _originals(part: Weights, whole: Weights) -> dict[int, int]:
    """For the storages of ``part`` that are copies, those of ``whole``."""
    prefix = _prefix(part, whole)
    if prefix is None:
        return {}
    pairs = {
        (weight.storage, whole[prefix + name].storage)
        for name, weight in part.items()
        if prefix + name in whole and whole[prefix + name].looks == weight.looks
    }
    originals = dict(pairs)
    # One model ties the same weights in each of its components.
    return originals if len(pairs) == len(originals) == len(set(originals.values())) else {}


def share_repeats(contents: Contents) -> Contents:
    """The copies stay in the table, so that ``verify`` still reads them."""
    weights = [_weights(program, contents) for program in contents.programs.values()]
    whole = max(weights, key=lambda named: sum(weight.is_parameter for weight in named.values()))
    originals: dict[int, int] = {}
    for part in weights:
        if part is not whole:
            originals |= _originals(part, whole)
    tensors, programs = list(contents.tensors), {}
    numbers = {
        (tensors[state.tensor], state.kind == "parameter"): state.tensor
        for program in contents.programs.values()
        for state in program.state
    }
    for name, program in contents.programs.items():
        states = []
        for state in program.state:
            if type(view := tensors[state.tensor]) is View and view.storage in originals:
                view = replace(view, storage=originals[view.storage])
                number = numbers.setdefault((view, state.kind == "parameter"), len(tensors))
                if number == len(tensors):
                    tensors.append(view)
                state = replace(state, tensor=number)
            states.append(state)
        programs[name] = replace(program, state=tuple(states))
    return replace(contents, programs=programs, tensors=tuple(tensors))
