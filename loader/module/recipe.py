"""What a loaded module keeps, so that it can be planned again for other devices and dtypes."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from loader.bridge.capture.live import Live
from loader.module import moving
from loader.module.variants import Choices
from loader.passes.devices.mapping import DeviceMap, devices_of
from loader.plan import Plan, check, make_plan
from loader.records import Contents, Program
from loader.variants import candidates, first_that_works


class Recipe(Struct, frozen=True):
    """The program as recorded, and where each recorded device is now. Every move starts from the record."""

    program: Program
    reserved: object
    """Pickles of 0.1 fill this place."""
    devices: Mapping[str, str]
    tracer: str = ""
    dtypes: Mapping[str, str] = {}
    """From recorded floating dtypes to the present ones."""
    choices: Choices | None = None

    def __deepcopy__(self, _: object) -> "Recipe":
        return self

    def moved(self, moves: Mapping[str, str]) -> "Recipe":
        return replace(self, devices={old: moves.get(now, now) for old, now in self.devices.items()})

    def for_its_device(self) -> "Recipe":
        """With the variant that a load would take for the device that this recipe has been moved to."""
        choices, (device, *others) = self.choices, set(self.devices.values())
        if not choices or others or device == "meta":
            return self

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
        return Recipe(program, None, devices, self.tracer, dtypes, replace(choices, current=index))

    def plan(
        self, objects: Mapping[str, Any], moves: Mapping[str, str], converts: bool = False
    ) -> tuple[Plan, Live]:
        """The plan for the module with these weights, which ``moves`` takes from where they are now.

        ``converts`` says that their dtypes may differ from the recorded ones, even if none is mapped any more.
        """
        gatherer, indices = moving.gather(objects)
        state = tuple(replace(s, tensor=indices[s.name]) for s in self.program.state if s.name in indices)
        contents = Contents(
            {"": replace(self.program, state=state, examples=None)},
            tuple(gatherer.tensors),
            gatherer.storages,
        )
        target = DeviceMap(None, {**moves, **self.devices})
        dtype = self.dtypes if self.dtypes or converts else None
        plan = make_plan(contents, target, self.tracer, "module", dtype).approved()
        return plan, Live(contents, gatherer, copy=False, casts=plan.casts)
