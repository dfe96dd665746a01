"""Where a loaded module keeps its weights: in empty submodules, under the original names."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from loader.bridge import rnn
from loader.bridge.tensors import Assembler, Weight
from loader.records import Program, State

Route = tuple[tuple[tuple[int, str], ...], tuple[tuple[int, str, str], ...]]
"""Each submodule as its parent and its name; each weight as its module, the name of its dict and its key.

Modules are numbered in order, after the root. A plain attribute has no dict.
"""


@functools.cache
def _reserved() -> frozenset[str]:
    return frozenset(dir(torch.nn.Module())) | {"_recipe", "_compiled_call_impl"}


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


def weights_of(program: Program, tensors: Assembler) -> dict[str, Any]:
    """The program's weights by name, laid out as their kernels want them."""
    objects = {entry.name: tensors.get(entry.tensor, entry.kind == "parameter") for entry in program.state}
    rnn.flatten_weights(program, objects)
    return objects


class Holders:
    """The submodules that hold a program's weights. They are made where they are missing."""

    def __init__(self, root: torch.nn.Module, program: Program) -> None:
        submodules, places = route(program.state)
        self._modules: list[Any] = [root]
        for parent, name in submodules:
            siblings = self._modules[parent]._modules
            if name not in siblings:
                siblings[name] = torch.nn.Module()
                vars(siblings[name])["training"] = root.training
            self._modules.append(siblings[name])
        self._places: dict[str, tuple[dict[str, Any], str]] = {}
        for state, (index, table, key) in zip(program.state, places, strict=True):
            attributes = vars(self._modules[index])
            self._places[state.name] = attributes[table] if table else attributes, key
            if state.kind == "transient" and key not in attributes[table]:
                attributes["_non_persistent_buffers_set"].add(key)

    def collect(self) -> dict[str, Any]:
        return {name: table[key] for name, (table, key) in self._places.items() if key in table}

    def install(self, objects: Mapping[str, Weight]) -> None:
        for name, item in objects.items():
            table, key = self._places[name]
            table[key] = item

    def added_modules(self) -> list[torch.nn.Module]:
        """Those that the caller has attached since, such as a new head."""
        own = set(map(id, self._modules))
        return [child for module in self._modules for child in module.children() if id(child) not in own]

    def apply_to_added(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Convert, as torch would, all that the caller has attached."""
        for child in self.added_modules():
            child._apply(fn)
        own = {(id(table), key) for table, key in self._places.values()}
        for module, name in itertools.product(self._modules, ("_parameters", "_buffers")):
            table = vars(module)[name]
            if added := {key: item for key, item in table.items() if (id(table), key) not in own}:
                stand_in = torch.nn.Module()
                vars(stand_in)[name] = added
                stand_in._apply(fn)
                table.update(added)
