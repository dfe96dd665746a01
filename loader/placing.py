"""From the arguments ``device_map`` and ``max_memory`` to a plan, with every error before a weight is read."""

import difflib
import math
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from msgspec import Struct

from loader.bridge import budgets
from loader.bridge.catalog import TorchCatalog
from loader.bridge.devices import MapLocation, require_present
from loader.bridge.tensors import Assembler
from loader.errors import DeviceUnavailableError, Option, UsageError, bullets, printable
from loader.format.dtypes import ITEMSIZE
from loader.passes.devices.mapping import DeviceMap
from loader.passes.editing import Purpose
from loader.passes.placement import filling
from loader.passes.placement.paths import known_paths
from loader.passes.placement.weights import Survey
from loader.plan import Dtype, Plan, make_plan, resolve_dtypes
from loader.records import Contents, Program, View
from loader.variants import candidates

# Each attempt learns of weights that a dtype or a second device makes larger than they were taken to be.
_ATTEMPTS = 20


class Spread(Struct, frozen=True):
    """The two arguments, checked. Without a ``placement``, one is to be found within the ``limits``."""

    placement: Mapping[str, str] | None
    limits: Mapping[str, int]

    @staticmethod
    def parse(device_map: object, max_memory: object) -> "Spread":
        if device_map is None:
            raise UsageError(Option("max_memory"), " needs a ", Option("device_map", "auto"), ".")
        placement = budgets.parse_device_map(device_map)
        if max_memory is not None:
            return Spread(placement, budgets.parse_max_memory(max_memory))
        present = budgets.accelerators() if placement is None else []
        return Spread(placement, {device: budgets.room_for_weights(device) for device in present})

    def devices(self) -> list[str]:
        """Those that it may use, with the accelerators first."""
        named = [*self.limits, "cpu"] if self.placement is None else list(self.placement.values())
        return sorted(dict.fromkeys(named), key="cpu".__eq__)

    def rest(self, map_location: MapLocation) -> MapLocation:
        """The ``map_location`` for what no path names. A module goes on from there when it is moved."""
        if self.placement is None:
            return self.devices()[0]
        return self.placement.get("", map_location)

    def require_present(self, label: str) -> None:
        option = Option("max_memory" if self.placement is None else "device_map")
        for device in self.devices():
            require_present(
                device, f"'{printable(label)}' would be loaded on {device}", ["Change ", option, "."]
            )

    def candidates(self, variants: Mapping[str, Program], map_location: MapLocation) -> list[str]:
        """The variant for the first device comes first. It may not run on the other devices, so the rest follow."""
        first = candidates(variants, next(iter(self.devices()), map_location))
        return list(dict.fromkeys([*first, *variants]))

    def require_known(self, contents: Contents, whole: Contents) -> None:
        """The ``whole`` has all programs and variants, since one placement may be written for any of them."""
        if not self.placement:
            return
        paths = {
            path
            for c in (contents, whole)
            for program in c.programs.values()
            for path in known_paths(program)
        }
        if unknown := [path for path in self.placement if path not in paths]:
            raise UsageError(
                Option("device_map"),
                f" names modules that the program does not have:{bullets(_hint(p, paths) for p in unknown[:20])}\n",
                "Use the paths of the exported model, as in the keys of its state_dict.",
            )

    def plan(
        self,
        contents: Contents,
        target: DeviceMap | None,
        tracer: str,
        purpose: Purpose,
        dtype: Dtype,
        reads: bool,
    ) -> Plan:
        """``reads`` says that the weights are to be read into this machine's memory."""
        limits = {"cpu": budgets.host_memory() if reads else math.inf, **self.limits}
        if self.placement is None:
            plan = _fitted(contents, tracer, purpose, dtype, {d: limits[d] for d in self.devices()})
        else:
            plan = make_plan(contents, target, tracer, purpose, dtype, self.placement)
            limits = dict(self.limits)
        _require_values(plan)
        if _excess(plan, limits):
            raise _no_room(plan, limits)
        return plan


def make_replicas(plan: Plan, tensors: Assembler) -> None:
    """Copy the weights that several devices use now, so that the first call is as quick as any."""
    from loader.bridge import crossings

    states = {state.tensor: state for program in plan.contents.programs.values() for state in program.state}
    for index, device in plan.replicas:
        weight = tensors.get(index, states[index].kind == "parameter")
        try:
            crossings.replica(weight, torch.device(device))
        except torch.OutOfMemoryError as error:
            raise DeviceUnavailableError(
                f"{device} has no room for a copy of {printable(states[index].name)}."
            ) from error


def _hint(path: str, paths: Collection[str]) -> str:
    # A wrapper that was exported in the model's place puts its own name in front.
    similar = sorted((p for p in paths if p.endswith(f".{path}")), key=len)
    similar = similar or difflib.get_close_matches(path, paths, 1)
    return f"{path} (did you mean {similar[0]}?)" if similar else path


def _require_values(plan: Plan) -> None:
    devices = {*(plan.placement or {}).values(), *plan.memory()}
    if "meta" in devices and len(devices) > 1:
        raise UsageError(
            Option("device_map"),
            ' leaves a part on "meta", which has no values to pass to the other devices. Give "" a real device.',
        )


def _excess(plan: Plan, limits: Mapping[str, float]) -> dict[str, float]:
    memory = plan.memory()
    return {
        device: memory[device] - limit for device, limit in limits.items() if memory.get(device, 0) > limit
    }


def _no_room(plan: Plan, limits: Mapping[str, float]) -> DeviceUnavailableError:
    memory = plan.memory()
    lines = (
        f"{device} would hold {memory.get(device, 0):,} bytes, and has room for {int(limit):,}"
        for device, limit in limits.items()
        if limit < math.inf
    )
    return DeviceUnavailableError(
        f"The weights do not fit:{bullets(lines)}\nGive them more devices or more room with ",
        Option("max_memory"),
        ", or make them smaller with ",
        Option("dtype"),
        ".",
    )


def _fitted(
    contents: Contents, tracer: str, purpose: Purpose, dtype: Dtype, limits: Mapping[str, float]
) -> Plan:
    """The first plan that keeps to the limits, or the last one that was tried."""
    survey, room, first = Survey(contents, TorchCatalog()), dict(limits), next(iter(limits))
    sizes = _expected_sizes(contents, dtype, first, purpose)
    for _ in range(_ATTEMPTS):
        homes = filling.fill(survey, sizes, room)
        placement = filling.placement_of(survey, homes, first)
        plan = make_plan(contents, DeviceMap(placement[""]), tracer, purpose, dtype, placement)
        excess, actual = _excess(plan, limits), [storage.nbytes for storage in plan.contents.storages]
        if excess and actual != sizes:
            sizes = actual
            continue
        held = Counter[str]()
        for weight, device in homes.items():
            held[device] += sum(sizes[index] for index in weight.storages)
        if not excess or held["cpu"] > room["cpu"]:
            break
        # The rest are copies of weights that live elsewhere.
        room |= {device: held[device] - over for device, over in excess.items()}
    return plan


def _expected_sizes(contents: Contents, dtype: Dtype, device: str, purpose: Purpose) -> list[int]:
    """By storage. Which small weights stay wide is known only once there is a plan."""
    sizes = [storage.nbytes for storage in contents.storages]
    if dtype is None:
        return sizes
    for name, dtypes in resolve_dtypes(contents, dtype, [DeviceMap(device)], purpose).items():
        for state in contents.programs[name].state:
            if type(view := contents.tensors[state.tensor]) is View and view.dtype in dtypes:
                count = contents.storages[view.storage].nbytes // ITEMSIZE[view.dtype]
                sizes[view.storage] = count * ITEMSIZE[dtypes[view.dtype]]
    return sizes
