"""A loaded module as records again, for ``save``."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from loader.bridge import hooks
from loader.bridge.capture.live import Live
from loader.errors import UnsupportedError, bullets
from loader.module.loaded import LoadedModule
from loader.passes.devices.mapping import canonical
from loader.passes.names import child_path
from loader.plan import Plan
from loader.records import tensor_infos, value_of
from loader.weights.memory import name_of

_DEEDS = {
    "masked": "has hooks",
    "hooked": "has hooks or another forward",
    "replaced": "was replaced",
    "removed": "was removed",
}


def plan_for_file(module: LoadedModule) -> tuple[Plan, Live]:
    """With the present weights, devices and dtypes. Of the example inputs only the shapes are known."""
    outline = module._outline
    objects = outline.holders.collect()
    if differences := list(dict.fromkeys([*_structural_changes(module), *_misfits(module, objects)])):
        raise UnsupportedError(
            f"The module is no longer what its graph describes:{bullets(differences[:20])}\n"
            "Undo that (remove the hooks, or call prune.remove), or save what torch.export.export(module, args) "
            "makes of it."
        )
    return outline.recipe.plan(objects, {}, purpose="file")


def metadata_of(module: LoadedModule) -> Mapping[str, object]:
    """As the caller may have changed it, unless the model has that name for something else."""
    own = vars(module).get("metadata")
    return own if isinstance(own, Mapping) else module._outline.recipe.metadata


def _structural_changes(module: LoadedModule) -> Iterator[str]:
    holders = module._outline.holders
    if any(hooks.own_hooks(module)) or "forward" in vars(module):
        yield f"the module {_DEEDS['hooked']}"
    for path, change in sorted(module._changes()):
        if change in _DEEDS:
            yield f"{path} {_DEEDS[change]}"
    for path, holder in holders.living().items():
        for name in holder._modules.keys() - holders.skeleton.children.get(path, {}).keys():
            yield f"{child_path(path, name)} was added"
    for path, _, key in holders.added_weights():
        yield f"{child_path(path, key)} was added"


def _misfits(module: LoadedModule, objects: Mapping[str, Any]) -> Iterator[str]:
    outline = module._outline
    for name in outline.holders.skeleton.states.keys() - objects.keys():
        yield f"{name} was removed"
    for program in outline.graphs.programs.values():
        for spec, node in zip(program.inputs, program.graph.nodes, strict=False):
            infos, item = tensor_infos(value_of(program, node)), objects.get(str(spec.target))
            if infos and isinstance(item, torch.Tensor):
                info = infos[0]
                found = f"{name_of(item.dtype)} {list(item.shape)} on {canonical(str(item.device))}"
                if found != (wanted := f"{info.dtype} {list(info.sizes)} on {info.device}"):
                    yield f"{spec.target} is {found}, and the graph takes {wanted}"
