"""``device_map="auto"``: fill the accelerators in the order in which the programs use their weights."""

from collections.abc import Mapping, Sequence

from loader.passes.names import is_within, lineage
from loader.passes.placement.paths import Places
from loader.passes.placement.weights import Survey, Weight


def fill(survey: Survey, sizes: Sequence[int], budgets: Mapping[str, float]) -> dict[Weight, str]:
    """``sizes`` goes by storage. ``budgets`` has the accelerators in order, and "cpu", which takes what is left."""
    accelerators = [device for device in budgets if device != "cpu"]
    room, homes = dict(budgets), dict[Weight, str]()
    # The accelerators before this one are full. To top them up with later, small weights would add transfers.
    first = 0
    for unit in _units(survey):
        size = sum(sizes[index] for weight in unit for index in weight.storages)
        while first < len(accelerators) and _is_full(
            room[accelerators[first]], budgets[accelerators[first]], size
        ):
            first += 1
        order = [*accelerators[first:], "cpu", *accelerators[:first]]
        device = next((device for device in order if size <= room[device]), "cpu")
        room[device] -= size
        homes |= dict.fromkeys(unit, device)
    return homes


def _is_full(room: float, budget: float, size: int) -> bool:
    """A unit that is too large for the device, or that would leave half of it idle, says nothing of later ones."""
    return room < size <= budget and room < budget / 2


def _units(survey: Survey) -> list[list[Weight]]:
    """The weights that one call needs, or the caches that one module fills.

    An unused weight stays with another of its module, or else comes last.
    """
    units: dict[object, list[Weight]] = {}
    pending = dict.fromkeys(survey.distinct())
    for position, step in enumerate(survey.steps):
        for weight in step.weights:
            if weight in pending and (not weight.follows_user or weight.user == step.scope):
                del pending[weight]
                units.setdefault(step.scope if weight.follows_user else position, []).append(weight)
    by_owner = {_owner(weight): unit for unit in units.values() for weight in unit}
    for weight in pending:
        # A large one would take the others off their accelerator.
        unit = by_owner.get(_owner(weight), [])
        is_small = weight.nbytes <= sum(other.nbytes for other in unit[:1])
        (unit if unit and is_small else units.setdefault(weight, [])).append(weight)
    return list(units.values())


def _owner(weight: Weight) -> str:
    return weight.names[0].rpartition(".")[0]


def placement_of(survey: Survey, homes: Mapping[Weight, str], default: str) -> dict[str, str]:
    """A short placement that gives the weights these homes. Without weights, all goes to ``default``."""
    devices = _module_devices(survey, homes, next(iter(homes.values()), default))
    placement = {
        path: device
        for path, device in devices.items()
        if not path or device != devices[path.rpartition(".")[0]]
    }
    places = Places(placement)
    for weight, device in homes.items():
        if weight.place(places) != device:
            placement |= dict.fromkeys(weight.names, device)
    return placement


def _module_devices(survey: Survey, homes: Mapping[Weight, str], current: str) -> dict[str, str]:
    """A module runs with the first weight that it uses, or else the first inside it, or else with the latest one."""
    using, holding, passing = dict[str, str](), dict[str, str](), {"": current}
    seen = set[Weight]()
    for step in survey.steps:
        for weight in step.weights:
            # A table that is handed to every layer does not draw them all to its device.
            is_own = any(is_within(name, step.scope) for name in weight.names)
            if weight.user == step.scope if weight.follows_user else is_own or weight not in seen:
                current = homes[weight]
                using.setdefault(step.scope, current)
                _note(holding, step.scope, current)
            seen.add(weight)
        _note(passing, step.scope, current)
    for weight, device in homes.items():
        for name in weight.names:
            _note(holding, name.rpartition(".")[0], device)
    return passing | holding | using


def _note(devices: dict[str, str], path: str, device: str) -> None:
    """For the module and its parents, where they have no device yet."""
    if path not in devices:
        for parent in reversed(list(lineage(path))):
            devices.setdefault(parent, device)
