"""Decide what is to be done, before any weight is read: select, check, and run the passes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from msgspec import Struct
from msgspec.structs import replace

from loader.bridge import wrappers
from loader.bridge.catalog import TorchCatalog, check_calls
from loader.errors import Option, RelocationError, UnsupportedError, UsageError, bullets
from loader.format import allowlist
from loader.format.dtypes import nbytes
from loader.format.table import storages_of, views
from loader.passes.defaults import Defaults, state_dtypes
from loader.passes.devices.mapping import DeviceMap, devices_of
from loader.passes.devices.rules import relocate
from loader.passes.editing import Context, Purpose
from loader.passes.state import detach_written_state
from loader.records import Contents, Generator, has_inferred_values
from loader.weights.memory import name_of
from loader.weights.sources import Recorded, Source
from loader.weights.storing import Casts, used_storages, used_tensors

Trusted = Iterable[str] | None
Dtype = torch.dtype | str | Mapping[torch.dtype, torch.dtype] | Mapping[str, str] | None


def change_dtypes(contents: Contents, context: Context) -> Contents:
    if context.dtypes is None:
        return contents
    from loader.bridge.precision import with_all_values
    from loader.passes.dtypes import programs

    valued = {
        name: with_all_values(p) if context.dtypes[name] else p for name, p in contents.programs.items()
    }
    return programs.change_dtypes(replace(contents, programs=valued), context, context.dtypes)


def place(contents: Contents, context: Context) -> Contents:
    if context.placement is None:
        return contents
    from loader.passes.placement import programs
    from loader.passes.ties import with_own_names

    valued = {}
    for name, program in contents.programs.items():
        if context.dtypes and context.dtypes[name] and context.purpose != "module":
            # The pass for dtypes would otherwise add calls that have no place.
            program = Defaults(program, replace(context, purpose="module")).stated()
        if has_inferred_values(program):
            from loader.bridge.precision import with_all_values

            program = with_all_values(program)
        # A layer that is given a parameter in place of a tied one must get a copy of that.
        valued[name] = with_own_names(program) if context.purpose == "module" else program
    return programs.place(replace(contents, programs=valued), context, context.placement)


def settle_crossings(contents: Contents, context: Context) -> Contents:
    if context.placement is None or context.purpose == "file":
        return contents
    # This import also registers the operators that a placed module calls.
    from loader.bridge import crossings
    from loader.passes.placement.crossings import settle

    gpus = {device for device in used_devices(contents) if device.startswith("cuda")}
    return settle(contents, context, has_mixed_gpus=bool(gpus) and crossings.has_mixed_gpus())


PASSES: list[Callable[[Contents, Context], Contents]] = [
    detach_written_state,
    state_dtypes,
    place,
    change_dtypes,
    relocate,
    settle_crossings,
]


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
    dtypes: Mapping[str, Mapping[str, str]] | None = None
    """For each program, from recorded floating dtypes to new ones."""
    casts: Casts = {}
    refused: Collection[str] = ()
    """The dtypes that obstacles are about."""
    placement: Mapping[str, str] | None = None
    """From module paths to devices. Without "", the rest is where ``target`` sends it."""
    replicas: Collection[tuple[int, str]] = ()
    """Each read-only entry of the tensor table with each further device that uses it."""

    def approved(self) -> "Plan":
        if not self.obstacles:
            return self
        changes_dtypes = any((self.dtypes or {}).values())
        where = "in this dtype, on these devices" if changes_dtypes else "on these devices"
        devices = Option("map_location" if self.placement is None else "device_map")
        remedy: list[object] = [
            "Choose another ",
            devices,
            ", or export the model on the target's device type.",
        ]
        if working := self.working_dtype():
            remedy = ["Pass ", Option("dtype", working), ", or choose another ", devices, "."]
        elif changes_dtypes:
            remedy = [
                "Leave ",
                Option("dtype"),
                " out, or export the model in that dtype, on the target's device type.",
            ]
        raise RelocationError(
            f"The program would not compute the same {where}:{bullets(self.obstacles)}\n", *remedy
        )

    def working_dtype(self) -> str | None:
        """The ``dtype=`` that avoids the dtypes which the target refuses."""
        if not self.refused:
            return None
        from loader.bridge.precision import avoiding

        return avoiding(self.refused, self.recorded.programs, self.dtypes or {})

    def memory(self) -> dict[str, int]:
        """The bytes of the weights on each device, with the copies of those that several devices use."""
        sizes = Counter[str]()
        for index in sorted(used_storages(self.contents, examples=False)):
            sizes[self.contents.storages[index].device] += self.contents.storages[index].nbytes
        for tensor, device in self.replicas:
            sizes[device] += sum(nbytes(view) for _, _, view in views(self.contents.tensors, "", tensor))
        return dict(sizes)

    def converted(self, sources: Iterable[Recorded]) -> list[Source]:
        """Sources of the recorded storages, as sources of the planned ones."""
        return [source.converted(self.casts) if self.casts else source for source in sources]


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


def trusted_names(trusted: Trusted) -> tuple[str, ...]:
    if trusted is not None and not isinstance(trusted, Iterable):
        raise UsageError('trusted= takes the names of operators or namespaces, such as ["torchvision"].')
    return (trusted,) if isinstance(trusted, str) else tuple(str(name) for name in trusted or ())


def check(contents: Contents, trusted: Trusted, tracer: str, purpose: Purpose) -> None:
    """Refuse programs from a file that need trust, or something that this process lacks."""
    called = called_by(contents)
    check_calls(contents.programs.values(), called, trusted_names(trusted), tracer)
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


def make_plan(
    contents: Contents,
    target: DeviceMap | None,
    tracer: str,
    purpose: Purpose,
    dtype: Dtype = None,
    placement: Mapping[str, str] | None = None,
) -> Plan:
    """Without a ``target``, not even the rules that depend on this machine touch the devices.

    ``placement`` goes from module paths to canonical devices. Without "", it leaves the rest to ``target``.
    """
    if placement is not None:
        placement, target = dict(placement), target or DeviceMap()
    catalog = TorchCatalog(tracer, for_here=purpose != "file")
    context = Context(target, catalog, purpose, name_of(torch.get_default_dtype()), placement=placement)
    if dtype is not None:
        targets = [DeviceMap(device) for device in set((placement or {}).values())]
        if "" not in (placement or {}):
            targets.append(target or DeviceMap())
        context.dtypes = resolve_dtypes(contents, dtype, targets, purpose)
    changed = contents
    for run in PASSES:
        changed = run(changed, context)
    obstacles = list(context.obstacles)
    return Plan(
        contents,
        changed,
        target,
        tracer,
        context.rewrites,
        obstacles,
        context.dtypes,
        context.casts,
        context.refused,
        placement,
        list(context.replicas),
    )


def resolve_dtypes(
    contents: Contents, dtype: Dtype, targets: Iterable[DeviceMap], purpose: Purpose
) -> dict[str, dict[str, str]]:
    """For each program, its dtypes that change. ``"auto"`` takes those that suit all of the ``targets``."""
    from loader.bridge import precision

    wanted = precision.parse(dtype)
    dtypes: dict[str, dict[str, str]] = {name: {} for name in contents.programs}
    for target in targets:
        for name, program in contents.programs.items():
            dtypes[name] |= precision.resolve(wanted, program, target, purpose != "file")
    return dtypes
