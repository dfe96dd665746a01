"""Where a loaded module keeps its weights: in its layers, under the original names."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from loader.bridge import rnn
from loader.bridge.tensors import Assembler, Weight
from loader.format import limits
from loader.module.routes import route
from loader.passes.names import child_path, is_within
from loader.records import Expr, Graph, Program, State, tensor_infos, value_of

FORWARD = "forward"


def weights_of(program: Program, tensors: Assembler) -> dict[str, Any]:
    """The program's weights by name, laid out as their kernels want them."""
    objects = {entry.name: tensors.get(entry.tensor, entry.kind == "parameter") for entry in program.state}
    rnn.flatten_weights(program, objects)
    return objects


def relative(program: Program, path: str) -> Program:
    """With the names that its weights have in the module at the path."""
    if not path:
        return program
    return with_weight_names(program, {s.name: s.name.removeprefix(f"{path}.") for s in program.state})


def with_weight_names(program: Program, names: Mapping[str, str]) -> Program:
    def new(name: str | None) -> str:
        return names.get(str(name), str(name))

    return replace(
        program,
        graph=_with_attributes(program.graph, new),
        state=tuple(replace(state, name=new(state.name)) for state in program.state),
        inputs=tuple(replace(s, target=new(s.target)) if s.target else s for s in program.inputs),
        outputs=tuple(
            replace(s, target=new(s.target)) if s.target and "user_input" not in s.kind else s
            for s in program.outputs
        ),
    )


def _with_attributes(graph: Graph, new: Callable[[str], str]) -> Graph:
    return replace(
        graph,
        attributes={key: new(name) for key, name in graph.attributes.items()},
        subgraphs={key: _with_attributes(child, new) for key, child in graph.subgraphs.items()},
    )


class Skeleton:
    """The original model's tree of modules, and the place of each weight in it."""

    def __init__(self, programs: Iterable[Program]) -> None:
        programs = list(programs)
        self.states: dict[str, State] = {s.name: s for program in programs for s in program.state}
        self.children: dict[str, dict[str, str]] = {"": {}}
        """For each module's path, those of its children by name. Parents come first."""
        for path, _ in (entry for program in programs for entry in program.modules):
            # A further call of a module is listed as path@1.
            if "@" not in path and path.count(".") < limits.NAME_PARTS and path not in self.states:
                self._add(path)
        submodules, places = route(self.states.values())
        paths = [""]
        for parent, name in submodules:
            paths.append(child_path(paths[parent], name))
            self._add(paths[-1])
        self.places = {
            name: (paths[module], table, key)
            for name, (module, table, key) in zip(self.states, places, strict=True)
        }
        """For each weight, its module's path, the name of its dict (none for a plain attribute) and its key."""
        self.sequences = {
            scope.path for p in programs for scope in p.scopes if scope.cls.endswith("container.Sequential")
        }
        self._programs = programs

    @functools.cached_property
    def sizes(self) -> dict[str, dict[str, tuple[Expr, ...]]]:
        """For each module's path, the recorded sizes of its parameters."""
        found: dict[str, dict[str, tuple[Expr, ...]]] = {}
        for program in self._programs:
            for spec, node in zip(program.inputs, program.graph.nodes, strict=False):
                if spec.kind == "parameter" and (infos := tensor_infos(value_of(program, node))):
                    path, _, key = self.places[str(spec.target)]
                    found.setdefault(path, {})[key] = infos[0].sizes
        return found

    def _add(self, path: str) -> None:
        if path not in self.children:
            parent, _, name = path.rpartition(".")
            self._add(parent)
            self.children[parent][name], self.children[path] = path, {}


class Holders:
    """The modules that hold the weights, wherever their owner has put them since.

    The references are weak, so that a model's memory is freed as soon as its owner lets go of it.
    """

    def __init__(self, skeleton: Skeleton, modules: Mapping[str, torch.nn.Module]) -> None:
        self.skeleton = skeleton
        self._modules = {path: weakref.ref(module) for path, module in modules.items()}

    def add(self, path: str, module: torch.nn.Module) -> None:
        self._modules[path] = weakref.ref(module)

    def get(self, path: str) -> torch.nn.Module | None:
        reference = self._modules.get(path)
        return reference() if reference else None

    def is_new(self, path: str) -> bool:
        return path not in self._modules

    def holds(self, weight: str) -> bool:
        return self.get(self.skeleton.places[weight][0]) is not None

    def living(self) -> dict[str, torch.nn.Module]:
        return {path: module for path, ref in self._modules.items() if (module := ref()) is not None}

    def _tables(self) -> dict[str, tuple[dict[str, Any], str]]:
        attributes = {path: vars(module) for path, module in self.living().items()}
        return {
            name: (attributes[path][table] if table else attributes[path], key)
            for name, (path, table, key) in self.skeleton.places.items()
            if path in attributes
        }

    def collect(self) -> dict[str, Any]:
        return {
            name: item
            for name, (table, key) in self._tables().items()
            if (item := table.get(key)) is not None
        }

    def install(self, objects: Mapping[str, Weight]) -> None:
        tables = self._tables()
        for name, item in objects.items():
            table, key = tables[name]
            if self.skeleton.states[name].kind == "transient" and key not in table:
                vars(self.get(self.skeleton.places[name][0]))["_non_persistent_buffers_set"].add(key)
            table[key] = item

    def clear(self) -> None:
        for table, key in self._tables().values():
            table.pop(key, None)

    def added_modules(self, path: str = "") -> list[torch.nn.Module]:
        """Those that the caller has attached within the path, such as a new head."""
        living = self.living()
        own = set(map(id, living.values()))
        parents = (module for name, module in living.items() if is_within(name, path))
        return [child for module in parents for child in module.children() if id(child) not in own]

    def added_weights(self, path: str = "") -> dict[tuple[str, str, str], torch.Tensor]:
        """The parameters and buffers that the caller has attached within the path, by their places."""
        own = set(self.skeleton.places.values())
        return {
            (name, table, key): item
            for name, module in self.living().items()
            if is_within(name, path)
            for table in ("_parameters", "_buffers")
            for key, item in vars(module)[table].items()
            if (name, table, key) not in own
        }

    def apply_to_added(self, fn: Callable[[torch.Tensor], torch.Tensor], path: str = "") -> None:
        """Convert, as torch would, all that the caller has attached."""
        for child in self.added_modules(path):
            child._apply(fn)
        for (name, table, key), item in self.added_weights(path).items():
            stand_in = torch.nn.Module()
            vars(stand_in)[table][key] = item
            stand_in._apply(fn)
            vars(self.get(name))[table][key] = vars(stand_in)[table][key]
