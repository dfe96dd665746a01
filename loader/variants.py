"""Variants: several graphs of one program, each exported for a kind of device. A load takes one of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch.export import ExportedProgram

from loader.bridge.devices import MapLocation, available_map, parse_map
from loader.bridge.tensors import has_values
from loader.errors import DeviceUnavailableError, LoaderError, UsageError, bullets
from loader.format import trees
from loader.passes.devices.mapping import devices_of, kind
from loader.records import Contents, Program

Variants = ExportedProgram | Sequence[ExportedProgram]


def variants_of(contents: Contents, name: str) -> dict[str, Program]:
    """By their keys in the contents. The first has the program's own name."""
    return {key: program for key, program in contents.programs.items() if name in (key, program.variant_of)}


def select_variants(contents: Contents, keys: Mapping[str, str]) -> Contents:
    """``keys`` has the key of a variant for the name of each program that is wanted."""
    programs = {name: replace(contents.programs[key], variant_of=None) for name, key in keys.items()}
    return replace(contents, programs=programs)


def candidates[T](variants: Mapping[T, Program], map_location: MapLocation) -> list[T]:
    """The variant that was recorded on the target's type of device, or else all of them."""
    native, named = [], []
    for key, program in variants.items():
        # A program for an accelerator may keep some of its work on the CPU.
        device = min(devices_of(program) - {"cpu"}, default="cpu")
        target = parse_map(map_location, [device])
        if kind(target(device)) == kind(device) and (map_location is not None or _is_present(device)):
            native.append(key)
            if device in target.pairs or kind(device) in target.pairs:
                named.append(key)
    # A dict that names a variant's device asks for that variant.
    return named[:1] or native[:1] or list(variants)


def _is_present(device: str) -> bool:
    try:
        available_map(None, [device], "")
    except DeviceUnavailableError:
        return False
    return True


def first_that_works[T](keys: Sequence[T], attempt: Callable[[T], object]) -> T:
    """If none works, the first: the caller then meets its error."""
    if len(keys) > 1:
        for key in keys:
            try:
                attempt(key)
            except LoaderError:
                continue
            return key
    return keys[0]


def by_key(programs: Mapping[str, Variants]) -> tuple[dict[str, ExportedProgram], dict[str, str]]:
    """Each variant under a key of its own, and for those after the first the name of their program."""
    keyed, owners = {}, {}
    for name, given in programs.items():
        listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        if not listed:
            raise UsageError(f"The list of variants for {name!r} is empty.")
        keyed[name] = listed[0]
        for number, variant in enumerate(listed[1:], 1):
            key = f"{name}#{number}"
            while key in programs or key in keyed:
                key += "#"
            keyed[key], owners[key] = variant, name
    return keyed, owners


def linked(contents: Contents, owners: Mapping[str, str]) -> Contents:
    """Mark each variant after the first with the name of its program."""
    programs = dict(contents.programs)
    for key, name in owners.items():
        own, first = programs[key].signature, programs[name].signature
        if trees.parameters(own) != trees.parameters(first) or own.out_tree != first.out_tree:
            raise UsageError(
                f"The variants of {name!r} take or return different arguments. "
                "Export them with the same structure of inputs, or save them as a dict of programs."
            )
        programs[key] = replace(programs[key], variant_of=name)
    return replace(contents, programs=programs)


def require_one_model(programs: Mapping[str, ExportedProgram], owners: Mapping[str, str]) -> None:
    """``module.to`` takes a weight that variants have in two dtypes for one weight, so it must be one."""
    seen: dict[tuple[str, str], torch.Tensor] = {}
    differing = []
    for key, program in programs.items():
        buffers = {
            name: program.constants.get(name) for name in program.graph_signature.non_persistent_buffers
        }
        for name, tensor in {**buffers, **program.state_dict}.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and has_values(tensor):
                first = seen.setdefault((owners.get(key, key), name), tensor)
                if first.dtype != tensor.dtype and first.shape == tensor.shape and not _agree(first, tensor):
                    differing.append(name)
    if differing:
        raise UsageError(
            f"The variants have other values for these weights, beyond their dtypes:{bullets(differing[:20])}\n"
            "Export them from one model, or save them as a dict of programs."
        )


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    limits = torch.finfo(a.dtype), torch.finfo(b.dtype)
    rtol, atol = max(limit.eps for limit in limits), max(limit.smallest_normal for limit in limits)
    return torch.allclose(a.to("cpu", torch.float32), b.to("cpu", torch.float32), rtol, atol, equal_nan=True)
