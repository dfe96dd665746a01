"""What a loaded module keeps, so that it can be planned again for other devices and dtypes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from loader.bridge.tensors import Gatherer
from loader.passes.devices import layout
from loader.passes.devices.mapping import DeviceMap, devices_of
from loader.passes.editing import Purpose
from loader.passes.names import is_within
from loader.passes.ties import with_own_names
from loader.plan import Plan, check, make_plan
from loader.records import Contents, Examples, Program, TensorInfo, tensor_infos, user_inputs, value_of
from loader.weights.memory import dtype_of

if TYPE_CHECKING:
    from loader.bridge.capture.live import Live
    from loader.module.variants import Choices


class Recipe(Struct, frozen=True):
    """The program as recorded, and where each recorded device is now. Every move starts from the record."""

    program: Program
    reserved: object
    """Pickles of 0.1 fill this place."""
    devices: Mapping[str, str]
    tracer: str = ""
    dtypes: Mapping[str, str] = {}
    """From recorded floating dtypes to the present ones."""
    choices: "Choices | None" = None
    name: str = "model"
    others: Mapping[str, Program] = {}
    """The further programs of a module that has methods."""
    metadata: Mapping[str, object] = {}
    extra_files: Mapping[str, str | bytes] = {}
    has_variants: bool = False
    placement: Mapping[str, str] | None = None
    """From the paths of modules to the devices that they have been placed on."""

    @property
    def programs(self) -> dict[str, Program]:
        return {self.name: self.program, **self.others}

    @property
    def places(self) -> set[str]:
        placement = self.placement or {}
        return {*placement.values(), *(() if "" in placement else self.devices.values())}

    def __deepcopy__(self, _: object) -> "Recipe":
        return self

    def moved(self, moves: Mapping[str, str]) -> "Recipe":
        devices = {old: moves.get(now, now) for old, now in self.devices.items()}
        placement = self.placement and {path: moves.get(now, now) for path, now in self.placement.items()}
        recipe = replace(self, devices=devices, placement=placement)
        if placement and len(recipe.places) == 1:
            return replace(recipe, devices=dict.fromkeys(devices, min(recipe.places)), placement=None)
        return recipe

    def placed(self, path: str, moves: Mapping[str, str]) -> "Recipe":
        """With only the module at the path moved, to one device."""
        kept = {name: device for name, device in (self.placement or {}).items() if not is_within(name, path)}
        return replace(self, placement={**kept, path: min(moves.values())}).moved({})

    def for_its_device(self) -> "Recipe":
        """With the variant that a load would take for the device that this recipe has been moved to."""
        choices, (device, *others) = self.choices, self.places
        if not choices or others or device == "meta":
            return self
        from loader.variants import candidates, first_that_works

        def graph_of(index: int) -> Contents:
            contents = Contents({"": replace(choices.programs[index], state=(), examples=None)})
            check(contents, choices.trusted, self.tracer, "module")
            return contents

        index = first_that_works(
            candidates(dict(enumerate(choices.programs)), device),
            lambda index: make_plan(graph_of(index), DeviceMap(device), self.tracer, "module").approved(),
        )
        if index == choices.current:
            return self
        from loader.passes.dtypes.precisions import main_precision

        graph_of(index)
        program = choices.programs[index]
        # A dtype that the caller has asked for holds for every variant.
        wanted, main = self.dtypes.get(str(main_precision(self.program))), main_precision(program)
        dtypes = {main: wanted} if main and wanted and main != wanted else {}
        devices = dict.fromkeys(devices_of(program), device)
        return replace(
            self, program=program, devices=devices, dtypes=dtypes, choices=replace(choices, current=index)
        )

    def _contents(self, objects: Mapping[str, Any], examples: bool) -> tuple[Contents, Gatherer]:
        """The programs as recorded, with these weights. Those that a graph uses count as being on its device."""
        programs = {name: with_own_names(program) for name, program in self.programs.items()}
        devices = {
            spec.target: info.device
            for program in programs.values()
            for spec, node in zip(program.inputs, program.graph.nodes, strict=False)
            for info in tensor_infos(value_of(program, node))
        }
        gatherer = Gatherer()
        indices = {name: gatherer.add(item, devices.get(name)) for name, item in objects.items()}
        for name, program in programs.items():
            state = tuple(replace(s, tensor=indices[s.name]) for s in program.state if s.name in indices)
            programs[name] = replace(
                program, state=state, examples=_blank_examples(program, gatherer) if examples else None
            )
        return Contents(programs, tuple(gatherer.tensors), gatherer.storages), gatherer

    def plan(
        self,
        objects: Mapping[str, Any],
        moves: Mapping[str, str],
        converts: bool = False,
        purpose: Purpose = "module",
    ) -> "tuple[Plan, Live]":
        """The plan for the module with these weights, which ``moves`` takes from where they are now.

        ``converts`` says that their dtypes may differ from the recorded ones, even if none is mapped any more.
        """
        from loader.bridge.capture.live import Live

        contents, gatherer = self._contents(objects, examples=purpose == "file")
        target = DeviceMap(None, {**moves, **self.devices})
        dtype = self.dtypes if self.dtypes or converts else None
        plan = make_plan(contents, target, self.tracer, purpose, dtype, self.placement).approved()
        return plan, Live(contents, gatherer, copy=False, casts=plan.casts)


def _blank_examples(program: Program, gatherer: Gatherer) -> Examples | None:
    """The example inputs without their values. They still tell which inputs were one tensor."""
    examples, made = program.examples, dict[int, int]()
    if examples is None or examples.tree != program.signature.in_tree:
        return None
    for leaf, node in zip(examples.leaves, user_inputs(program), strict=True):
        if isinstance(leaf, int) and leaf not in made:
            info = value_of(program, node)
            if type(info) is not TensorInfo or info.layout != "strided":
                return None
            sizes, strides = (
                [int(layout.magnitude(e, program.symbols)) for e in exprs]
                for exprs in (info.sizes, info.strides)
            )
            blank = torch.empty_strided(sizes, strides, dtype=dtype_of(info.dtype), device="meta")
            made[leaf] = gatherer.add(blank, info.device, example=True)
    return replace(
        examples, leaves=tuple(made[leaf] if isinstance(leaf, int) else leaf for leaf in examples.leaves)
    )
