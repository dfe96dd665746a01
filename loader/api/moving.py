"""``move``."""

import torch
from torch.export import ExportedProgram

from loader import pipeline
from loader.bridge.capture.program import capture
from loader.bridge.devices import MapLocation, available_map
from loader.bridge.tensors import plain_torch
from loader.collector import paused_gc
from loader.errors import checking_torch
from loader.plan import make_plan, used_devices
from loader.products import ProgramProduct


def move(program: ExportedProgram, map_location: MapLocation) -> ExportedProgram:
    """A copy of a program on other devices. It shares no memory with the argument, which is untouched."""
    with paused_gc(), plain_torch(), checking_torch():
        contents, live = capture({"": program}, copy=True)
        target = available_map(map_location, used_devices(contents), "The program")
        plan = make_plan(contents, target, str(torch.__version__), "program").approved()
        return pipeline.build(plan, [live], ProgramProduct, pipeline.Request())[""]
