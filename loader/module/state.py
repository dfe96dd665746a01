"""Where a loaded module keeps its weights: in empty submodules, under the original names."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from loader.bridge import rnn
from loader.bridge.tensors import Assembler, Weight
from loader.module.routes import route
from loader.records import Program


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

    def clear(self) -> None:
        for table, key in self._places.values():
            table.pop(key, None)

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
