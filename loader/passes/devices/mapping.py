"""Device names, and the map between them."""

from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from loader.records import (
    Arg,
    Constant,
    Contents,
    Device,
    Generator,
    Group,
    Program,
    TensorInfo,
    Value,
    Wrapper,
    WrapperInfo,
    map_arg,
    tensor_infos,
)

HOST = "host"
"""The CPU, for a rule that needs it whatever the map says. Every map sends it to "cpu"."""


def kind(device: str) -> str:
    return device.partition(":")[0]


def placed(recorded: str, device: str) -> str:
    """A virtual device: of the recorded kind, which the rules go by, and sent to ``device`` by every map."""
    return f"{recorded}{'' if ':' in recorded else ':'}@{device}"


def canonical(device: str, index: int = 0) -> str:
    """The name as a tensor reports it: with an index, except on the CPU and meta."""
    if kind(device) in ("cpu", "meta", HOST):
        return kind(device)
    return device if ":" in device else f"{device}:{index}"


class DeviceMap(Struct, frozen=True):
    """Keys of ``pairs`` are devices or bare types. Devices that match none go to ``default``, or stay."""

    default: str | None = None
    pairs: Mapping[str, str] = {}

    def __call__(self, device: str) -> str:
        if device == HOST:
            return "cpu"
        if "@" in device:
            return device.partition("@")[2]
        device = canonical(device)
        return self.pairs.get(device) or self.pairs.get(kind(device)) or self.default or device


def devices_of(program: Program) -> set[str]:
    return {info.device for value in program.values for info in tensor_infos(value)}


def move_literal(arg: Arg, target: Callable[[str], str]) -> Arg:
    return map_arg(arg, lambda item: Device(target(item.name)) if type(item) is Device else item)


def move_value(value: Value, target: Callable[[str], str]) -> Value:
    if isinstance(value, TensorInfo):
        return replace(value, device=target(value.device))
    if isinstance(value, Group):
        return replace(value, items=tuple(move_value(item, target) for item in value.items))
    if isinstance(value, WrapperInfo):
        inner = tuple((name, move_value(item, target)) for name, item in value.inner)
        outer, context = move_value(value.outer, target), move_literal(value.context, target)
        return replace(value, outer=outer, inner=inner, context=context)
    return Constant(move_literal(value.value, target)) if isinstance(value, Constant) else value


def move_table(contents: Contents, target: Callable[[str], str]) -> Contents:
    """The tensor table on its new devices. The programs are left as they are."""
    tensors = list(contents.tensors)
    for index, entry in enumerate(tensors):
        if type(entry) is Generator:
            # The state of one device's algorithm means nothing to another's, which starts from the seed.
            state = entry.state if kind(target(entry.device)) == kind(entry.device) else b""
            tensors[index] = Generator(target(entry.device), entry.seed, state)
        elif type(entry) is Wrapper:
            tensors[index] = replace(entry, context=move_literal(entry.context, target))
    moved = {device: target(device) for device in {storage.device for storage in contents.storages}}
    storages = (
        s if moved[s.device] == s.device else replace(s, device=moved[s.device]) for s in contents.storages
    )
    return Contents(contents.programs, tuple(tensors), tuple(storages))
