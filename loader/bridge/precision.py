"""The ``dtype=`` argument: what it may be, and what it means for a program on its target."""

from collections.abc import Collection, Mapping

import torch

from loader.bridge import hardware
from loader.errors import Option, UsageError
from loader.passes.devices import autocast
from loader.passes.devices.mapping import DeviceMap
from loader.passes.dtypes.precisions import LIMITS, WIDE, DtypeMap, main_precision, precision_of
from loader.passes.dtypes.programs import with_scalar_values
from loader.records import Named, Program, graphs, has_inferred_values, tensor_infos
from loader.weights.memory import name_of

_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}


def _precision(dtype: object) -> str:
    name = name_of(dtype) if isinstance(dtype, torch.dtype) else str(dtype).strip().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in LIMITS:
        raise UsageError(
            Option("dtype"),
            f' takes "auto", one of {", ".join(LIMITS)}, or pairs of those from recorded dtypes to new ones, '
            f"and got {dtype!r}. Complex dtypes follow their real ones, and integers stay.",
        )
    return name


def parse(dtype: object) -> str | DtypeMap:
    """``"auto"``, a precision, or a map. A text may spell a map as ``float64=float32,float16=float32``."""
    if isinstance(dtype, str) and "=" in dtype:
        dtype = dict(pair.partition("=")[::2] for pair in dtype.split(","))
    if isinstance(dtype, Mapping):
        return {_precision(old): _precision(new) for old, new in dtype.items()}
    return "auto" if isinstance(dtype, str) and dtype == "auto" else _precision(dtype)


def _used(program: Program) -> set[tuple[str, str]]:
    """Each precision with each device that it is on."""
    infos = (info for value in program.values for info in tensor_infos(value))
    return {(precision, info.device) for info in infos if (precision := precision_of(info.dtype))}


def resolve(wanted: str | DtypeMap, program: Program, target: DeviceMap, for_here: bool) -> DtypeMap:
    """Only the precisions that the program has, and that change."""
    used = _used(program)
    if wanted == "auto":
        wanted = {old: WIDE for old, device in used if not hardware.is_native(old, target(device), for_here)}
    elif isinstance(wanted, str):
        # Autocast leaves float64 alone, so a model built in it has no region in half precision.
        olds = {main_precision(program), *(_autocast_dtypes(program) if wanted == "float64" else ())}
        wanted = {old: wanted for old in olds if old}
    precisions = {precision for precision, _ in used}
    return {old: new for old, new in sorted(wanted.items()) if old != new and old in precisions}


def _autocast_dtypes(program: Program) -> set[str]:
    regions = (node for graph in graphs(program.graph) for node in graph.nodes if node.op == autocast.REGION)
    return {dtype.name for node in regions if node.args[2] and type(dtype := node.args[1]) is Named}


def avoiding(
    refused: Collection[str], programs: Mapping[str, Program], dtypes: Mapping[str, DtypeMap]
) -> str | None:
    """A ``dtype=`` under which none of the ``refused`` dtypes is left, where one is. ``dtypes`` were tried."""
    precisions = set(map(precision_of, refused)) - {None, WIDE}
    if not precisions:
        return None
    wanted = {str(precision): WIDE for precision in precisions}
    used = set[str]()
    for name, program in programs.items():
        wanted |= {old: WIDE if new in precisions else new for old, new in dtypes.get(name, {}).items()}
        used.update(precision for precision, _ in _used(program))
    pairs = {old: new for old, new in sorted(wanted.items()) if old != new and old in used}
    mains = {main_precision(program) for program in programs.values()}
    if set(pairs.values()) <= {WIDE} and mains.union([WIDE]) == {*pairs, WIDE}:
        return WIDE
    return ",".join(f"{old}={new}" for old, new in pairs.items()) or None


def with_all_values(program: Program) -> Program:
    """A file that was converted for another device has nodes whose dtypes were not recorded."""
    program = with_scalar_values(program)
    if not has_inferred_values(program):
        return program
    from loader.bridge.build import inferred

    return inferred.with_all_values(program)
