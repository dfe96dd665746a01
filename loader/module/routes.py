"""How generated code finds the weights in a module, at each call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from loader.module.source import Source
from loader.records import State

Route = tuple[tuple[tuple[int, str], ...], tuple[tuple[int, str, str], ...]]
"""Each submodule as its parent and its name; each weight as its module, the name of its dict and its key.

Modules are numbered in order, after the root. A plain attribute has no dict.
"""


@functools.cache
def _reserved() -> frozenset[str]:
    own = "_outline _path _watch _whole _spares _compiled_call_impl in_features out_features"
    return frozenset((*dir(torch.nn.Module()), *own.split()))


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


def compile_fetch(route: Route) -> Callable[[torch.nn.Module], Sequence[torch.Tensor]]:
    """``fetch`` for one route, in half the time."""
    source, (submodules, places) = Source(), route
    lines = source.lines = ["def _fetch(_m0):", "    try:"]
    tables: set[str] = set()

    def entry(index: int, table: str, key: str) -> str:
        variable = f"{table}{index}"
        found = variable if variable in tables else f"({variable} := _m{index}.{table})"
        tables.add(variable)
        return f"{found}[{source.text(key)}]"

    for index, (parent, name) in enumerate(submodules, start=1):
        lines.append(f"        _m{index} = {entry(parent, '_modules', name)}")
    lines.append("        return (")
    for index, table, key in places:
        lines.append(f"{entry(index, table, key)}," if table else f"getattr(_m{index}, {source.text(key)}),")
    lines += ["        )", "    except KeyError:", "        pass"]
    lines.append(f"    return {source.constant(fetch)}(_m0, {source.constant(route)})")
    return source.run()["_fetch"]
