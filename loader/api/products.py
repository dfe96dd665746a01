"""What a load can make of relocated records: an ExportedProgram, or a module."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from loader.api.selection import select, used_devices
from loader.bridge import rnn
from loader.bridge.catalog import TorchCatalog
from loader.bridge.tensors import Assembler
from loader.format.table import example_tensors
from loader.module.loaded import LoadedModule, Recipe
from loader.module.state import Holders
from loader.records import Contents
from loader.relocation.devices import DeviceMap
from loader.relocation.rules import storage_numbers

Finish = Callable[[dict[str, Any], Assembler | None], Any]
"""Takes the weights by name, and the source of the example inputs if they have values."""


class Stage(Struct, frozen=True):
    """One program, before and after relocation."""

    recorded: Contents
    moved: Contents
    name: str
    target: DeviceMap
    catalog: TorchCatalog

    def complete(self, finish: Finish, tensors: Assembler) -> Any:
        program = self.moved.programs[self.name]
        objects = {
            entry.name: tensors.get(entry.tensor, entry.kind == "parameter") for entry in program.state
        }
        rnn.flatten_weights(program, objects, self.catalog)
        whole = program.examples and tensors.has(example_tensors(program))
        return finish(objects, tensors if whole else None)


class Product(Struct, frozen=True):
    """``start`` runs while the weights are being read, and what it returns runs once they have been."""

    start: Callable[[Stage], Finish]
    wants_examples: bool


def _start_program(stage: Stage) -> Finish:
    from loader.bridge.build import Builder
    from loader.module.guarded import ExportedProgram

    program = stage.moved.programs[stage.name]
    builder = Builder(program)

    def finish(objects: dict[str, Any], examples: Assembler | None) -> Any:
        result: Any = builder.finish(objects, examples, ExportedProgram)
        result.record = program
        return result

    return finish


def _start_module(stage: Stage) -> Finish:
    own = select(stage.recorded, [stage.name], examples=False)
    program = own.programs[stage.name]
    devices = {device: stage.target(device) for device in used_devices(own)}
    recipe = Recipe(program, storage_numbers(own, program), devices)
    module = LoadedModule.empty(recipe, stage.moved.programs[stage.name], stage.catalog)

    def finish(objects: dict[str, Any], _: Assembler | None) -> LoadedModule:
        Holders(module, program).install(objects)
        return module

    return finish


PROGRAM = Product(_start_program, wants_examples=True)
MODULE = Product(_start_module, wants_examples=False)
