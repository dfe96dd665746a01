"""Read a ``device_map`` and a ``max_memory``, and ask the devices how much room they have."""

import math
import os
from collections.abc import Mapping

import torch

from loader.bridge.devices import backend_of, destination
from loader.errors import Option, UsageError
from loader.format.limits import parse_bytes
from loader.passes.devices.mapping import kind

# The rest of what is free is left for activations, and for the kernels' own needs.
_SHARE_FOR_WEIGHTS = 0.9


def _device(device: object, option: str) -> str:
    if isinstance(device, str) and device.strip().lower() == "disk":
        raise UsageError(Option(option), ' cannot name "disk": weights are not swapped. Name "cpu" instead.')
    return destination(device, option)


def parse_device_map(device_map: object) -> dict[str, str] | None:
    """None for ``"auto"``. One device stands for everything."""
    if isinstance(device_map, str) and device_map.strip().lower() in ("auto", "sequential"):
        return None
    if isinstance(device_map, str) and device_map.startswith("balanced"):
        raise UsageError(
            Option("device_map"),
            f' has no "{device_map}". Pass "auto", and even out the devices with ',
            Option("max_memory"),
            ".",
        )
    pairs = device_map if isinstance(device_map, Mapping) else {"": device_map}
    if odd := [path for path in pairs if not isinstance(path, str)]:
        raise UsageError(
            Option("device_map"), f' takes module paths such as "encoder" as keys, and got {odd[0]!r}.'
        )
    return {path: _device(device, "device_map") for path, device in pairs.items()}


def parse_max_memory(max_memory: object) -> dict[str, int]:
    if not isinstance(max_memory, Mapping):
        raise UsageError(Option("max_memory"), ' takes a dict such as {0: "10GiB", "cpu": "30GiB"}.')
    limits = {}
    for key, size in max_memory.items():
        is_number = isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < math.inf
        device, amount = _device(key, "max_memory"), int(size) if is_number else parse_bytes(str(size))
        if amount is None:
            raise UsageError(
                Option("max_memory"),
                f' gives {device} {size!r}, which is no size. Pass a number of bytes, or a text such as "10GiB".',
            )
        if device in limits:
            raise UsageError(Option("max_memory"), f" names {device} twice.")
        limits[device] = amount
    # As in accelerate, the GPUs are filled by their numbers.
    return dict(sorted(limits.items(), key=lambda item: (kind(item[0]), int(item[0].partition(":")[2] or 0))))


def accelerators() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    return [f"{accelerator.type}:{index}" for index in range(count) if accelerator]


def room_for_weights(device: str) -> int:
    """What is free on an accelerator, less room to compute."""
    backend = backend_of(kind(device))
    if hasattr(backend, "mem_get_info"):
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        free = backend.mem_get_info(device)[0] + cached
    elif hasattr(backend, "recommended_max_memory"):
        free = backend.recommended_max_memory() - backend.current_allocated_memory()
    else:
        raise UsageError(f"{device} does not say how much memory it has. Pass ", Option("max_memory"), ".")
    return int(free * _SHARE_FOR_WEIGHTS)


def host_memory() -> float:
    """All of it, since the system makes room by dropping its caches."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return math.inf
