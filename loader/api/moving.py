"""``move``."""

import torch
from torch.export import ExportedProgram

from loader.api.products import PROGRAM, Stage
from loader.bridge import capture, tensors
from loader.bridge.catalog import TorchCatalog
from loader.bridge.devices import MapLocation, available_map
from loader.bridge.live import Live
from loader.collector import paused_gc
from loader.relocation.devices import all_devices
from loader.relocation.rules import relocate
from loader.weights.sources import materialize


def move(program: ExportedProgram, map_location: MapLocation) -> ExportedProgram:
    """A copy of a program on other devices. It shares no memory with the argument, which is untouched."""
    capture.require_program(program)
    catalog = TorchCatalog(str(torch.__version__))
    with paused_gc(), tensors.plain_torch():
        contents, gatherer = capture.capture({"": program})
        target = available_map(map_location, all_devices(contents), "The program")
        moved = relocate(contents, target, catalog)
        stage = Stage(contents, moved, "", target, catalog)
        remedy = "Save the program with weights=, and load that."
        with materialize(moved, [Live(contents, gatherer, copy=True)], remedy) as bases:
            finish = PROGRAM.start(stage)
        return stage.complete(finish, tensors.Assembler(moved.tensors, bases))
