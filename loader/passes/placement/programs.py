"""The pass itself: give each weight its device, and then place each program's calls around them.

Every value gets a virtual device, of the kind that was recorded, so the device rules treat each part of a program as
they treat a whole one.
"""

from collections.abc import Mapping
from typing import cast

from msgspec.structs import replace

from loader.format.table import example_tensors, storages_of, weight_storages
from loader.passes.devices.mapping import DeviceMap, devices_of, move_literal, placed
from loader.passes.editing import Context, Job
from loader.passes.placement.draft import GIVEN, Ledger
from loader.passes.placement.graphs import Placer, Setting, Source, source_of
from loader.passes.placement.paths import Place, Placement, Places
from loader.passes.placement.weights import Survey, Weight
from loader.passes.usage import used_inputs
from loader.records import (
    Arg,
    Contents,
    Generator,
    Items,
    Output,
    Program,
    Slot,
    TensorInfo,
    Wrapper,
    results,
    tensor_infos,
    user_inputs,
    value_of,
)


def place(contents: Contents, context: Context, placement: Placement) -> Contents:
    target = context.target or DeviceMap()
    rest = {target(device) for program in contents.programs.values() for device in devices_of(program)}
    places = Places(placement, min(rest) if len(rest) == 1 else None)
    survey = Survey(contents, context.catalog)
    homes = {weight: weight.place(places) for weight in survey.distinct()}
    homes |= _recorded_homes(contents, survey, homes, target)
    # The inputs go where the first weight is used.
    first = next((step for step in survey.steps if step.weights), None)
    entry = (homes[first.weights[0]] if first else places("")) or min(rest, default="cpu")
    programs = {}
    for name, program in contents.programs.items():
        job = Job(program, context, weight_storages(contents.tensors, program))
        ledger = Ledger(job, entry, context.crossings.setdefault(name, {}))
        states = {state.name: state for state in program.state}
        context.first_inputs[name] = _first_input(program)
        setting = Setting(ledger, places, survey.callers[name], survey.weights, homes, states)
        programs[name] = _placed(setting, has_input=context.first_inputs[name] is not None)
    return _with_table(replace(contents, programs=programs), homes, entry)


def _first_input(program: Program) -> str | None:
    """The input on whose device the outputs are returned.

    An unused one stays unused, since that is how a call knows two inputs whose example was one tensor.
    """
    for node in used_inputs(program):
        value = value_of(program, node)
        if type(value) is TensorInfo and value.layout == "strided":
            return node.name
    return None


def _recorded_homes(
    contents: Contents, survey: Survey, homes: Mapping[Weight, Place], target: DeviceMap
) -> dict[Weight, Place]:
    """For weights without a place. The graph says where they were recorded, and a live table only where they are."""
    found: dict[Weight, Place] = {}
    for program in contents.programs.values():
        for spec, node in zip(program.inputs, program.graph.nodes, strict=False):
            weight, infos = survey.weights.get(spec.target or ""), tensor_infos(value_of(program, node))
            if weight and infos and homes[weight] is None:
                found[weight] = target(infos[0].device)
    return found


def _with_table(contents: Contents, homes: Mapping[Weight, Place], entry: str) -> Contents:
    devices = {index: home for weight, home in homes.items() if home for index in weight.tensors}
    for program in contents.programs.values():
        devices |= {index: entry for index in example_tensors(program) if index not in devices}
    tensors, storages = list(contents.tensors), list(contents.storages)
    for index, device in devices.items():
        if type(item := tensors[index]) is Generator:
            tensors[index] = replace(item, device=placed(item.device, device))
        elif type(item) is Wrapper:
            context = move_literal(item.context, lambda old: placed(old, device))  # noqa: B023
            tensors[index] = replace(item, context=context)
        for number in storages_of(contents.tensors, [index]):
            storage = contents.storages[number]
            storages[number] = replace(storage, device=placed(storage.device, device))
    return replace(contents, tensors=tuple(tensors), storages=tuple(storages))


def _placed(setting: Setting, has_input: bool) -> Program:
    ledger = setting.ledger
    program = ledger.job.program
    # A file is an ordinary program, with its inputs and outputs on one device.
    is_open = ledger.job.context.purpose != "file" and ledger.entry != "meta"
    sources = {node.name: Source(GIVEN if is_open else ledger.entry) for node in user_inputs(program)}
    sources |= {s.slot.name: source_of(setting, s.target) for s in program.inputs if s.target}
    placer = Placer(setting, program.graph, sources)
    for spec in program.inputs:
        if spec.kind == "token":
            placer.draft.homes.pop(spec.slot.name, None)
    items = _results(placer, setting, returns_to_caller=is_open and has_input)
    graph = placer.finish(replace(cast(Items, program.graph.result), items=tuple(items)))

    def renamed(slot: Slot, new: Arg) -> Slot:
        return replace(slot, name=new) if type(new) is str else slot

    pairs = list(zip(program.outputs, items, strict=True))
    names = {output.slot.name: new for output, new in pairs}
    return replace(
        program,
        graph=graph,
        values=tuple(ledger.values.items),
        outputs=tuple(replace(output, slot=renamed(output.slot, new)) for output, new in pairs),
        signature=replace(
            program.signature, outputs=tuple(renamed(s, names.get(s.name)) for s in program.signature.outputs)
        ),
    )


def _results(placer: Placer, setting: Setting, returns_to_caller: bool) -> list[Arg]:
    draft, entry = placer.draft, setting.ledger.entry
    outputs = results(setting.ledger.job.program)
    # Returning what was written to an input returns that input, and a write takes a value from any device.
    done: dict[Arg, Arg] = {arg: arg for output, arg in outputs if output.kind == "user_input_mutation"}

    def result(output: Output, arg: Arg) -> Arg:
        if type(arg) is not str or output.kind == "token" or not (info := draft.info(arg)):
            return arg
        if output.kind in ("buffer_mutation", "parameter_mutation", "gradient_to_parameter"):
            return draft.on(arg, setting.homes[setting.weights[str(output.target)]])
        if arg not in done:
            follows = returns_to_caller and info.layout == "strided"
            done[arg] = draft.cross(arg, entry, "output") if follows else draft.on(arg, entry)
        return done[arg]

    return [result(output, arg) for output, arg in outputs]
