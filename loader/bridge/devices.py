"""Read a ``map_location``, and check that its devices exist on this machine."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from loader.errors import DeviceUnavailableError, Option, UsageError, printable
from loader.passes.devices.mapping import DeviceMap, canonical, kind

DeviceLike = str | int | torch.device
MapLocation = DeviceLike | Mapping[Any, DeviceLike] | None
ModuleMap = DeviceLike | Mapping[str, DeviceLike] | None
"""A ``device_map``."""
MaxMemory = Mapping[Any, int | str] | None


def backend_of(device_type: str) -> Any:
    """The module of an accelerator that is present, or None."""
    try:
        module = torch.get_device_module(torch.device(device_type))
    except RuntimeError:
        return None
    return module if module.is_available() else None


def _spelled(device: object, known: Collection[str] = (), option: str = "map_location") -> str:
    """``known`` holds device types to accept though this torch has no backend for them."""
    # In JSON and on a command line, the number of a GPU is text.
    if isinstance(device, str) and device.strip().isdecimal():
        device = int(device)
    if isinstance(device, int) and not isinstance(device, bool):
        accelerator = torch.accelerator.current_accelerator()
        device = f"{accelerator.type if accelerator else 'cuda'}:{device}"
    if not isinstance(device, str | torch.device):
        raise UsageError(
            Option(option),
            f" takes devices, strings, ints or a dict of them, and got {type(device).__name__}.",
        )
    name = str(device).strip().lower()
    try:
        # torch keeps an index in 8 bits, and wraps a larger one around.
        if re.fullmatch(r"\w+(:\d+)?", name) and (kind(name) in known or str(torch.device(name)) == name):
            return name
    except RuntimeError:
        pass
    raise UsageError(
        f'{device!r} is not a device. Write for example "cpu", "cuda", "cuda:1", "meta" or "auto".'
    )


def destination(device: object, option: str = "map_location") -> str:
    """The canonical name of a device that the argument ``option`` gives."""
    if isinstance(device, str) and device.strip().lower() == "auto":
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    name = _spelled(device, (), option)
    if ":" in name or name in ("cpu", "meta"):
        return canonical(name)
    current_device = getattr(backend_of(name), "current_device", None)
    return canonical(name, current_device() if current_device else 0)


def parse_map(map_location: MapLocation, recorded: Collection[str]) -> DeviceMap:
    if map_location is None:
        return DeviceMap()
    if callable(map_location):
        raise UsageError(
            "map_location cannot be a function, because a device in the graph has no storage to pass to it. "
            'For `lambda storage, _: storage` write "cpu"; for `lambda storage, _: storage.cuda(1)` write "cuda:1"; '
            'to choose by the recorded device write a dict, such as {"cuda:0": "cuda:1"}.'
        )
    if not isinstance(map_location, Mapping):
        return DeviceMap(destination(map_location))
    pairs: dict[str, str] = {}
    for key, value in map_location.items():
        name, device = _spelled(key, set(map(kind, recorded))), destination(value)
        if pairs.setdefault(canonical(name) if ":" in name else name, device) != device:
            raise UsageError(Option("map_location"), f" sends {name} to two devices.")
    return DeviceMap(None, pairs)


def require_match(map_location: MapLocation, recorded: Collection[str], label: str) -> None:
    """A loader's dict may be written for any artifact. One that would leave a conversion idle is a mistake."""
    keys = parse_map(map_location, recorded).pairs.keys()
    if keys and keys.isdisjoint({*recorded, *map(kind, recorded)}):
        raise UsageError(
            Option("map_location"),
            f" moves {', '.join(keys)}, but '{printable(label)}' uses only "
            f"{', '.join(sorted(recorded)) or 'no device'}, so nothing would move. "
            "Name a device that it uses, or give one device for everything.",
        )


def available_map(map_location: MapLocation, recorded: Collection[str], label: str) -> DeviceMap:
    target = parse_map(map_location, recorded)
    for source in sorted(recorded):
        device = target(source)
        wanted = f"was saved on {source}" if device == source else f"would be loaded on {device}"
        require_present(device, f"'{printable(label)}' {wanted}")
    return target


def require_present(device: str, need: str, remedy: Sequence[object] = ()) -> None:
    """``need`` starts the message. Without a ``remedy``, it advises a ``map_location``."""
    if device in ("cpu", "meta"):
        return
    backend, name = backend_of(kind(device)), kind(device).upper()
    count = backend.device_count() if backend else 0
    if int(device.partition(":")[2]) < count:
        return
    present = f"only {count} {name} device{'s' * (count > 1)}" if count else f"no {name} device"
    first = Option("map_location", f"{kind(device)}:0" if count else "cpu")
    remedy = remedy or ["Pass ", first, " or ", Option("map_location", "auto"), "."]
    raise DeviceUnavailableError(f"{need}, and this machine has {present}.\n", *remedy)
