"""Where a loaded module keeps its weights: in empty submodules, under the original names."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from loader.records import Program, State

Route = tuple[tuple[tuple[int, str], ...], tuple[tuple[int, str, str], ...]]
"""Each submodule as its parent and its name; each weight as its module, the name of its dict and its key.

Modules are numbered in order, after the root. A plain attribute has no dict.
"""


@functools.cache
def _reserved() -> frozenset[str]:
    return frozenset(dir(torch.nn.Module())) | {"_recipe", "_compiled_call_impl"}


def route(states: Iterable[State]) -> Route:
    modules: dict[tuple[int, str], int] = {}
    places = []
    for state in states:
        if state.kind == "attribute":
            places.append((0, "", state.name if state.name.startswith("#") else f"#{state.name}"))
            continue
        *path, key = state.name.split(".")
        module = 0
        for part in path:
            module = modules.setdefault((module, part), len(modules) + 1)
        if state.kind == "constant":
            places.append((module, "", f"{key}#" if key in _reserved() else key))
        else:
            places.append((module, "_parameters" if state.kind == "parameter" else "_buffers", key))
    return tuple(modules), tuple(places)


def fetch(root: torch.nn.Module, route: Route) -> list[Any]:
    modules: list[Any] = [root]
    for parent, name in route[0]:
        modules.append(modules[parent]._modules[name])
    return [
        getattr(modules[index], table)[key] if table else getattr(modules[index], key)
        for index, table, key in route[1]
    ]


def collect(root: torch.nn.Module, program: Program) -> dict[str, Any]:
    return dict(zip([state.name for state in program.state], fetch(root, route(program.state)), strict=True))


def install(root: torch.nn.Module, program: Program, objects: Mapping[str, Any]) -> None:
    submodules, places = route(program.state)
    modules: list[Any] = [root]
    for parent, name in submodules:
        siblings = modules[parent]._modules
        if name not in siblings:
            siblings[name] = torch.nn.Module()
            vars(siblings[name])["training"] = root.training
        modules.append(siblings[name])
    for state, (index, table, key) in zip(program.state, places, strict=True):
        attributes = vars(modules[index])
        (attributes[table] if table else attributes)[key] = objects[state.name]
        if state.kind == "transient":
            modules[index]._non_persistent_buffers_set.add(key)
