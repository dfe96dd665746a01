"""What a load can make of a plan: an ExportedProgram, or a module."""

from typing import TYPE_CHECKING, ClassVar, Protocol

from loader.bridge.tensors import Assembler
from loader.format.table import example_tensors
from loader.module.loaded import LoadedModule
from loader.module.recipe import Recipe
from loader.module.state import weights_of
from loader.passes.editing import Purpose
from loader.plan import Plan, select, used_devices

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class Product[T](Protocol):
    """Made while the weights are being read, and finished once they have been."""

    purpose: ClassVar[Purpose]
    wants_examples: ClassVar[bool]

    def __init__(self, plan: Plan) -> None: ...

    def finish(self, tensors: Assembler) -> T: ...


class ProgramProduct:
    """An ExportedProgram for each program of the plan."""

    purpose: ClassVar[Purpose] = "program"
    wants_examples: ClassVar[bool] = True

    def __init__(self, plan: Plan) -> None:
        from loader.bridge.build.program import Builder

        self._programs = plan.contents.programs
        self._builders = {name: Builder(program) for name, program in self._programs.items()}

    def finish(self, tensors: Assembler) -> "dict[str, ExportedProgram]":
        from loader.module.guarded import ExportedProgram

        made = {}
        for name, program in self._programs.items():
            examples = tensors if program.examples and tensors.has(example_tensors(program)) else None
            made[name] = self._builders[name].finish(weights_of(program, tensors), examples, ExportedProgram)
            made[name].record = program
        return dict(made)


class ModuleProduct:
    """One module for all the programs of the plan."""

    purpose: ClassVar[Purpose] = "module"
    wants_examples: ClassVar[bool] = False

    def __init__(self, plan: Plan) -> None:
        recorded = sorted(used_devices(select(plan.recorded, plan.recorded.programs, examples=False)))
        (name, first), *others = plan.recorded.programs.items()
        devices = {device: plan.target(device) if plan.target else device for device in recorded}
        dtypes = {old: new for changes in (plan.dtypes or {}).values() for old, new in changes.items()}
        recipe = Recipe(
            first,
            None,
            devices,
            plan.tracer,
            dtypes,
            name=name,
            others=dict(others),
            placement=plan.placement,
        )
        self._programs = plan.contents.programs
        self._module = LoadedModule.empty(recipe, self._programs)

    def finish(self, tensors: Assembler) -> LoadedModule:
        for program in self._programs.values():
            self._module._outline.holders.install(weights_of(program, tensors))
        return self._module
