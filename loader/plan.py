"""Decide what is to be done, before any weight is read: select, check, and run the passes."""

from collections.abc import Callable, Iterable, Mapping

import torch
from msgspec import Struct
from msgspec.structs import replace

from loader.bridge import wrappers
from loader.bridge.catalog import TorchCatalog, check_calls
from loader.errors import Option, RelocationError, UnsupportedError, UsageError, bullets
from loader.format import allowlist
from loader.format.table import storages_of
from loader.passes.defaults import state_dtypes
from loader.passes.devices.mapping import DeviceMap, devices_of
from loader.passes.devices.rules import relocate
from loader.passes.editing import Context, Purpose
from loader.passes.state import detach_written_state
from loader.records import Contents, Generator
from loader.weights.memory import name_of
from loader.weights.storing import used_tensors

Trusted = Iterable[str] | None

PASSES: list[Callable[[Contents, Context], Contents]] = [detach_written_state, state_dtypes, relocate]


class Plan(Struct, frozen=True):
    """The selected programs as ``recorded``, and the ``contents`` that the passes made of them."""

    recorded: Contents
    contents: Contents
    target: DeviceMap | None
    tracer: str
    """The version of torch that traced the programs."""
    rewrites: Mapping[tuple[str, str], int]
    """How many calls of each operator each rule changed."""
    obstacles: list[str]

    def approved(self) -> "Plan":
        if self.obstacles:
            raise RelocationError(
                f"The program would not compute the same on these devices:{bullets(self.obstacles)}\nChoose another ",
                Option("map_location"),
                ", or export the model on the target's device type.",
            )
        return self


def select(contents: Contents, names: Iterable[str], examples: bool = True) -> Contents:
    """The tensor table keeps its numbers, and so also the entries that only other programs use."""
    programs = {name: contents.programs[name] for name in names}
    if not examples:
        programs = {name: replace(program, examples=None) for name, program in programs.items()}
    return replace(contents, programs=programs)


def used_devices(contents: Contents) -> set[str]:
    """The devices of the programs and of their own tensors."""
    used = used_tensors(contents)
    found = {contents.storages[index].device for index in storages_of(contents.tensors, used)}
    found.update(entry.device for index in used if type(entry := contents.tensors[index]) is Generator)
    return found.union(*map(devices_of, contents.programs.values()))


def check(contents: Contents, trusted: Trusted, tracer: str, purpose: Purpose) -> None:
    """Refuse programs from a file that need trust, or something that this process lacks."""
    if trusted is not None and not isinstance(trusted, Iterable):
        raise UsageError('trusted= takes the names of operators or namespaces, such as ["torchvision"].')
    names = [trusted] if isinstance(trusted, str) else [str(name) for name in trusted or ()]
    called = called_by(contents)
    check_calls(contents.programs.values(), called, names, tracer)
    check_portable(called)
    if purpose != "file":
        for program in contents.programs.values():
            wrappers.require_classes(program)


def called_by(contents: Contents) -> set[str]:
    return set[str]().union(*map(allowlist.targets, contents.programs.values()))


def check_portable(called: set[str]) -> None:
    if any(name.startswith("higher_order.triton_kernel_wrapper") for name in called):
        raise UnsupportedError(
            "The program launches a Triton kernel by its number in the exporting process. "
            "Wrap the launch in torch.library.triton_op, and export again."
        )


def make_plan(contents: Contents, target: DeviceMap | None, tracer: str, purpose: Purpose) -> Plan:
    """Without a ``target``, not even the rules that depend on this machine touch the devices."""
    catalog = TorchCatalog(tracer, for_here=purpose != "file")
    context = Context(target, catalog, purpose, name_of(torch.get_default_dtype()))
    changed = contents
    for run in PASSES:
        changed = run(changed, context)
    return Plan(contents, changed, target, tracer, context.rewrites, list(context.obstacles))
