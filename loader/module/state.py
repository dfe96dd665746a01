"""Where a loaded module keeps its weights: in empty submodules, under the original names."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from loader.records import Program, State


@functools.cache
def _reserved() -> frozenset[str]:
    return frozenset(dir(torch.nn.Module())) | {"_recipe", "_compiled_call_impl"}


def place(state: State) -> tuple[list[str], str, str]:
    """The path of the submodule, the name of its dict (none for a plain attribute), and the key."""
    if state.kind == "attribute":
        return [], "", state.name if state.name.startswith("#") else f"#{state.name}"
    *path, key = state.name.split(".")
    if state.kind == "constant":
        return path, "", f"{key}#" if key in _reserved() else key
    return path, "_parameters" if state.kind == "parameter" else "_buffers", key


def _holder(root: torch.nn.Module, state: State) -> tuple[torch.nn.Module, dict[str, Any], str]:
    path, table, key = place(state)
    module: Any = root
    for part in path:
        if part not in module._modules:
            module._modules[part] = torch.nn.Module()
            vars(module._modules[part])["training"] = root.training
        module = module._modules[part]
    return module, vars(module)[table] if table else vars(module), key


def install(root: torch.nn.Module, program: Program, objects: Mapping[str, Any]) -> None:
    for state in program.state:
        module, table, key = _holder(root, state)
        table[key] = objects[state.name]
        if state.kind == "transient":
            module._non_persistent_buffers_set.add(key)


def collect(root: torch.nn.Module, program: Program) -> dict[str, Any]:
    places = {state.name: _holder(root, state) for state in program.state}
    return {name: table[key] for name, (_, table, key) in places.items()}
