"""What a loaded module keeps of a program's other variants, so that ``module.to`` can change over to one."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from loader.bridge.tensors import Assembler, Weight
from loader.errors import Option, RelocationError, bullets
from loader.format import limits, table
from loader.passes.devices.mapping import DeviceMap, move_table
from loader.records import Contents, Program, State, View
from loader.variants import variants_of
from loader.weights.sources import Source, lacking, materialize

SPARE_BYTES = 64 * limits.MIB
"""A load reads at most this much for the variants that it does not take."""


class Choices(Struct, frozen=True):
    """``weights`` numbers each variant's weights by name. One number is one weight of the model."""

    programs: tuple[Program, ...]
    weights: tuple[dict[str, int], ...]
    current: int
    trusted: tuple[str, ...]

    @staticmethod
    def among(contents: Contents, name: str, taken: str, trusted: tuple[str, ...]) -> "Choices":
        variants = variants_of(contents, name)
        programs = tuple(variants.values())
        return Choices(programs, _number_weights(contents, programs), list(variants).index(taken), trusted)

    def exchange(
        self, index: int, objects: Mapping[str, Weight], spare: Mapping[int, Weight]
    ) -> tuple[dict[str, Weight], dict[int, Weight]]:
        """The weights of another variant by name, and those that are then spare."""
        old, new = self.weights[self.current], self.weights[index]
        pool = {**spare, **{old[name]: item for name, item in objects.items()}}
        # A spare in place of an entry of the state dict would undo whatever the caller has loaded or trained.
        rivals = {
            s.name
            for s in self.programs[index].state
            if s.persistent and old.get(s.name, new[s.name]) != new[s.name]
        }
        if absent := [name for name, number in new.items() if number not in pool or name in rivals]:
            raise RelocationError(
                f"The variant for that device has weights of its own:{bullets(absent[:20])}\nLoad it with that ",
                Option("map_location"),
                ".",
            )
        taken = set(new.values())
        still_spare = {number: item for number, item in pool.items() if number not in taken}
        return {name: pool[number] for name, number in new.items()}, still_spare


def _number_weights(contents: Contents, programs: Sequence[Program]) -> tuple[dict[str, int], ...]:
    known: dict[str, list[tuple[State, int]]] = {}
    numbers: list[dict[str, int]] = []
    count = 0
    for program in programs:
        numbers.append({})
        for state in program.state:
            earlier = known.setdefault(state.name, [])
            number = next((n for other, n in earlier if _is_same(contents, state, other)), count)
            if number == count:
                earlier.append((state, count))
                count += 1
            numbers[-1][state.name] = number
    return tuple(numbers)


def _is_same(contents: Contents, a: State, b: State) -> bool:
    if a.tensor == b.tensor:
        return True
    first, second = ([view for _, _, view in table.views(contents.tensors, "", s.tensor)] for s in (a, b))
    if a.kind != b.kind or not first or len(first) != len(second):
        return False
    is_literal = a.kind in ("constant", "attribute")
    return all(_same_values(contents, x, y, is_literal) for x, y in zip(first, second, strict=True))


def _same_values(contents: Contents, a: View, b: View, is_literal: bool) -> bool:
    pieces = contents.storages[a.storage].pieces, contents.storages[b.storage].pieces
    if a.sizes != b.sizes:
        return False
    if a.dtype != b.dtype or None in pieces:
        # The save has compared them, or weights= gives both.
        return not is_literal and (a.dtype == b.dtype or ("float" in a.dtype and "float" in b.dtype))
    sums = [[piece.checksum for piece in group or ()] for group in pieces]
    # A weight that is stored whole is in row-major order, whatever its strides.
    is_whole = all([piece.sizes for piece in group or ()] == [a.sizes] for group in pieces)
    return sums[0] == sums[1] and (is_whole or (a.offset, a.strides) == (b.offset, b.strides))


def read_spares(contents: Contents, choices: Choices, source: Source) -> dict[int, Weight]:
    """The weights that only other variants have, such as their constants, on the CPU."""
    held = choices.weights[choices.current]
    taken, wanted = set(held.values()), dict[int, State]()
    for program, numbers in zip(choices.programs, choices.weights, strict=True):
        for state in program.state:
            if numbers[state.name] not in taken and not (state.persistent and state.name in held):
                wanted.setdefault(numbers[state.name], state)
    holder = replace(choices.programs[0], state=tuple(wanted.values()), examples=None)
    spares = move_table(replace(contents, programs={"": holder}), DeviceMap("cpu"))
    storages = table.storages_of(contents.tensors, (state.tensor for state in wanted.values()))
    if lacking(spares, [source]) or sum(contents.storages[index].nbytes for index in storages) > SPARE_BYTES:
        return {}
    with materialize(spares, [source]) as bases:
        tensors = Assembler(spares.tensors, bases)
    return {number: tensors.get(state.tensor, state.kind == "parameter") for number, state in wanted.items()}
