"""``move``."""

from collections.abc import Mapping
from typing import cast

import torch
from torch.export import ExportedProgram

from loader import pipeline
from loader.bridge.capture.program import capture
from loader.bridge.devices import MapLocation, MaxMemory, ModuleMap
from loader.bridge.tensors import plain_torch
from loader.collector import paused_gc
from loader.errors import checking_torch
from loader.plan import Dtype, used_devices
from loader.products import ProgramProduct


def move[Programs: (ExportedProgram, dict[str, ExportedProgram])](
    program: Programs,
    map_location: MapLocation = None,
    *,
    dtype: Dtype = None,
    device_map: ModuleMap = None,
    max_memory: MaxMemory = None,
) -> Programs:
    """Copy a program to other devices, or to another dtype.

    Args:
        program: An ExportedProgram, which is left as it is; or a dict of them, which keep what they share.
        map_location: A device for everything, such as ``"cpu"``, ``"cuda:1"``, ``"auto"`` or ``"meta"``; a dict
            from recorded devices to new ones; or None for the recorded devices.
        dtype: The floating dtype to run in, a dict from recorded dtypes to new ones, ``"auto"`` for one that the
            device is good at, or None for the recorded ones.
        device_map: A dict from module paths to devices, in which the longest prefix wins and ``""`` is the rest; or
            ``"auto"``, which fills the accelerators in order and then the CPU. It overrides ``map_location``.
        max_memory: The room for weights on each device, such as ``{0: "10GiB", "cpu": "30GiB"}``.

    Returns:
        A program, or a dict of them, that shares no memory with the argument.

    Raises:
        DeviceUnavailableError, RelocationError: A device is absent or full, or the program cannot run on it.
        UnsupportedError, WeightsError: The program holds Python objects, or weights without values.

    Example:
        >>> program = loader.move(program, "cpu")
    """
    request = pipeline.Request(map_location, dtype=dtype, device_map=device_map, max_memory=max_memory)
    with paused_gc(), plain_torch(), checking_torch():
        contents, live = capture(program if isinstance(program, Mapping) else {"": program}, copy=True)
        target = pipeline.target_of(request, used_devices(contents), "The program")
        tracer = str(torch.__version__)
        plan = pipeline.planned(request, contents, target, tracer, "program", contents).approved()
        moved = pipeline.build(plan, plan.converted([live]), ProgramProduct, request)
    return cast(Programs, moved if isinstance(program, Mapping) else moved[""])
