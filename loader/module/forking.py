"""A second module on the same weights, with its own copy of all that the graphs write to."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from loader.bridge import tensors
from loader.errors import UsageError, printable
from loader.format.table import storages_of
from loader.module.layers import Member
from loader.module.loaded import LoadedModule
from loader.module.outline import Outline


def forked(module: LoadedModule) -> LoadedModule:
    old = module._outline
    new = Outline(old.recipe, old.holders.skeleton)
    new.graphs, new.revision = old.graphs, old.revision
    twin = _twin(module, "", old, new, {})
    twin._take_graphs()
    with tensors.plain_torch():
        objects = old.holders.collect()
        copies = _copies(objects, old.written())
        new.holders.install({name: item for name, item in copies.items() if new.holders.holds(name)})
        if spares := vars(module).get("_spares"):
            twin._spares = copy.deepcopy(spares)
    old.is_forked = new.is_forked = True
    return twin


def _twin(module: Any, path: str, old: Outline, new: Outline, made: dict[int, Any]) -> Any:
    """Tables of its own, so that what is done to one module leaves the other alone."""
    if id(module) in made:
        return made[id(module)]
    if "forward" in vars(module):
        raise UsageError(
            f"{printable(path) or 'The module'} has been given a forward of its own, which would run the "
            "original in place of the fork. Fork the module first, and then change each."
        )
    if isinstance(module, LoadedModule) and module._outline is not old:
        return made.setdefault(id(module), forked(module))
    twin = made[id(module)] = object.__new__(type(module))
    for name, item in vars(module).items():
        if name not in ("_watch", "_whole", "_compiled_call_impl"):
            vars(twin)[name] = copy.copy(item) if isinstance(item, dict | set) else item
    if isinstance(module, Member) and module._outline is old:
        vars(twin)["_outline"] = new
        new.holders.add(module._path, twin)
    else:
        # Nothing tells which buffers a module of the caller's writes to.
        twin._buffers.update(copy.deepcopy(module._buffers))
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = _twin(child, f"{path}.{name}".lstrip("."), old, new, made)
    return twin


def _copies(objects: Mapping[str, Any], written: frozenset[str]) -> dict[str, Any]:
    """Of the written weights, of all that share memory with them, and of generators."""
    gatherer = tensors.Gatherer()
    # A cache that was filled outside no_grad would otherwise become a leaf that refuses writes.
    leaves = {
        id(item): item.detach() if getattr(item, "grad_fn", None) else item for item in objects.values()
    }
    indices = {name: gatherer.add(leaves[id(item)]) for name, item in objects.items()}
    storages = {name: storages_of(gatherer.tensors, [index]) for name, index in indices.items()}
    own = set[int]().union(*(storages[name] for name in written & storages.keys()))
    names = [name for name, used in storages.items() if not used or not own.isdisjoint(used)]
    bases = {index: gatherer.base(index).clone() for index in set[int]().union(*(storages[n] for n in names))}
    assembler = tensors.Assembler(gatherer.tensors, bases)
    return {
        name: assembler.get(indices[name], isinstance(objects[name], torch.nn.Parameter)) for name in names
    }
