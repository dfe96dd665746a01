"""``move``."""

import torch
from torch.export import ExportedProgram

from loader import pipeline
from loader.bridge.capture.program import capture
from loader.bridge.devices import MapLocation, available_map
from loader.bridge.tensors import plain_torch
from loader.collector import paused_gc
from loader.errors import checking_torch
from loader.plan import Dtype, make_plan, used_devices
from loader.products import ProgramProduct


def move(
    program: ExportedProgram, map_location: MapLocation = None, *, dtype: Dtype = None
) -> ExportedProgram:
    """A copy of a program on other devices, or in another dtype. It shares no memory with the argument."""
    with paused_gc(), plain_torch(), checking_torch():
        contents, live = capture({"": program}, copy=True)
        target = available_map(map_location, used_devices(contents), "The program")
        plan = make_plan(contents, target, str(torch.__version__), "program", dtype).approved()
        return pipeline.build(plan, plan.converted([live]), ProgramProduct, pipeline.Request())[""]
