"""How generated code finds the weights in a module, at each call."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from loader.records import State

Route = tuple[tuple[tuple[int, str], ...], tuple[tuple[int, str, str], ...]]
"""Each submodule as its parent and its name; each weight as its module, the name of its dict and its key.

Modules are numbered in order, after the root. A plain attribute has no dict.
"""


@functools.cache
def _reserved() -> frozenset[str]:
    return frozenset(dir(torch.nn.Module())) | {
        "_recipe",
        "_spares",
        "_layout",
        "_path",
        "_compiled_call_impl",
    }


def route(states: Iterable[State], rename: Callable[[str], str] = str) -> Route:
    modules: dict[tuple[int, str], int] = {}
    places = []
    for state in states:
        if state.kind == "attribute":
            places.append((0, "", state.name if state.name.startswith("#") else f"#{state.name}"))
            continue
        *path, key = rename(state.name).split(".")
        module = 0
        for part in path:
            module = modules.setdefault((module, part), len(modules) + 1)
        if state.kind == "constant":
            places.append((module, "", f"{key}#" if key in _reserved() else key))
        else:
            places.append((module, "_parameters" if state.kind == "parameter" else "_buffers", key))
    return tuple(modules), tuple(places)


def fetch(root: torch.nn.Module, route: Route) -> list[torch.Tensor]:
    submodules, places = route
    modules: list[Any] = [root]
    for parent, name in submodules:
        modules.append(modules[parent]._modules[name])
    found = []
    for index, table, key in places:
        # Pruning and parametrizations put an attribute in a parameter's place.
        held = getattr(modules[index], table) if table else {}
        found.append(held[key] if key in held else getattr(modules[index], key))
    return found
