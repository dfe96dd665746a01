"""Run one layer's part of the graph, and tell which things that are done to a layer can take effect."""

import functools
import inspect
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from loader.bridge.catalog import TorchCatalog
from loader.bridge.lone import as_lone_output
from loader.bridge.precision import with_all_values
from loader.errors import InputError, RelocationError, UnsupportedError, printable
from loader.module.forward import Function
from loader.module.graphs import Graphs, call_explained
from loader.module.layers import Layer, Member
from loader.module.training import modal_ops
from loader.passes.boundaries import Boundaries, Boundary, side_name, unclear
from loader.passes.names import child_path, is_within
from loader.passes.scopes import is_torchs
from loader.records import arguments

_MODAL = ("torch.nn.modules.dropout.", "torch.nn.modules.batchnorm.", "torch.nn.modules.activation.RReLU")


class Pending(NamedTuple):
    """A call that the graph is making of whatever is in a layer's place."""

    parts: "Parts"
    method: str
    boundary: Boundary
    module: torch.nn.Module
    sides: Sequence[object]


class _Calls(threading.local):
    pending: Pending | None = None


CALLS = _Calls()


class Parts:
    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self._functions: dict[tuple[str, str, int], Function] = {}

    @functools.cached_property
    def methods(self) -> dict[str, Boundaries]:
        paths = set(self.graphs.skeleton.children)
        return {
            name: Boundaries(with_all_values(program), paths, name, TorchCatalog())
            for name, program in self.graphs.programs.items()
        }

    @functools.cached_property
    def _classes(self) -> dict[str, str]:
        return {
            scope.path: scope.cls for program in self.graphs.programs.values() for scope in program.scopes
        }

    def class_of(self, path: str) -> str:
        return self._classes.get(path, "")

    def torch_class(self, path: str) -> type | None:
        name = self.class_of(path)
        return vars(torch.nn).get(name.rpartition(".")[2]) if is_torchs(name) else None

    def boundaries(self, path: str) -> list[tuple[str, Boundary]]:
        return [(name, boundary) for name, method in self.methods.items() for boundary in method.of(path)]

    def has_called_layers(self, path: str) -> bool:
        """As a list of modules has, which is never called itself."""
        called = (inner for method in self.methods.values() for inner in method.scopes.classes)
        return any(is_within(name, path) for name in (*called, *self.methods))

    def require_calls(self, path: str) -> None:
        if not self.boundaries(path) and not self.has_called_layers(path):
            raise traceless(path)

    def require_boundary(self, path: str) -> None:
        """Raise unless a hook on the layer would see each of its calls."""
        self.require_calls(path)
        if twin := self._twin(path):
            raise UnsupportedError(
                f"{printable(path)} and {printable(twin)} have the same weights, and not even "
                "preserve_module_call_signature records whether they are one module. Use a layer around them."
            )

    @functools.cached_property
    def _by_weights(self) -> dict[object, list[str]]:
        weights: dict[str, list[tuple[str, int]]] = {}
        for name, (path, _, key) in self.graphs.skeleton.places.items():
            if (state := self.graphs.skeleton.states[name]).kind == "parameter" and path in self._classes:
                weights.setdefault(path, []).append((key, state.tensor))
        groups: dict[object, list[str]] = {}
        for path, held in weights.items():
            groups.setdefault((self._classes[path], *held), []).append(path)
        return groups

    def _twin(self, path: str) -> str | None:
        """Another name under which one of the methods may have called the same module."""
        together = [
            method.scopes.classes for method in self.methods.values() if path in method.scopes.classes
        ]
        group = next((paths for paths in self._by_weights.values() if path in paths), ())
        return next((p for p in group if p != path and any(p in called for called in together)), None)

    def check_setting(self, layer: Member, name: str, value: object) -> None:
        """The graph has the values that a layer's attributes had at export."""
        path, cls = layer._path, self.torch_class(layer._path)
        if name == "training":
            if value != layer.training and self._has_modes(path):
                raise RelocationError(
                    f"The training mode of {printable(path)} is fixed in the graph. Set it on the original "
                    "model and export again, or replace the layer by one of torch's."
                )
            return
        if cls is None:
            is_fixed = isinstance(value, int | float) and name not in vars(layer)
        else:
            settings = (*getattr(cls, "__constants__", ()), *inspect.signature(cls).parameters, "weight")
            is_fixed = name in settings and not (name in ("weight", "bias") and value is None)
        if is_fixed:
            remedy = "Replace the layer, or set it" if path else "Set it"
            raise UnsupportedError(
                f"Setting {printable(child_path(path, name))} would not change the graph. {remedy} on the "
                "original model and export again. For a note of your own, start its name with _."
            )

    def _has_modes(self, path: str) -> bool:
        if any(cls.startswith(_MODAL) for place, cls in self._classes.items() if is_within(place, path)):
            return True
        catalog = TorchCatalog()
        for method in self.methods.values():
            for place, calls in method.scopes.calls.items():
                if not is_within(place, path):
                    continue
                ops = {method.index.nodes[name].op for call in calls for name in call.nodes}
                if modal_ops(ops, catalog):
                    return True
        return False

    def run(self, layer: Layer, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        pending = CALLS.pending
        if pending and pending.parts is self and pending.boundary.call.path == layer._path:
            return self._run(pending.method, pending.boundary, layer, args, kwargs, pending.sides)
        if layer._whole is not None:
            return call_explained(self.graphs.methods[layer._path], layer._whole, args, kwargs)
        # A layer that stands in for another takes that one's sides, if they are its own too.
        sides: list[str] = []
        values: Sequence[object] = ()
        if pending and pending.module is layer:
            sides, values = pending.boundary.sides, pending.sides
        *others, last = self._candidates(layer._path, sides)
        for method, boundary in others:
            try:
                return self._run(method, boundary, layer, args, kwargs, values)
            except InputError:
                continue
        return self._run(*last, layer, args, kwargs, values)

    def _candidates(self, path: str, sides: list[str]) -> list[tuple[str, Boundary]]:
        """The calls that one from outside the graph may stand for, which differ in what they take."""
        by_inputs: dict[object, tuple[str, Boundary]] = {}
        for method, boundary in self.boundaries(path):
            if boundary.sides and boundary.sides != sides:
                raise unclear(path, "it takes further tensors or sizes, and their order is not recorded")
            program, outputs = boundary.program, self.methods[method].program.outputs
            assigned = (o for o in outputs if o.kind == "buffer_mutation" and is_within(str(o.target), path))
            if any(output not in boundary.writes for output in assigned):
                raise unclear(path, "the graph updates its buffers elsewhere")
            taken = (program.values[n.value or 0] for n in program.graph.nodes if n.op == "placeholder")
            _, first = by_inputs.setdefault((boundary.signature.in_tree, *taken), (method, boundary))
            if _operations(first) != _operations(boundary):
                raise unclear(path, "it did different things in calls that look alike")
        if not by_inputs:
            raise traceless(path)
        return list(by_inputs.values())

    def _run(
        self,
        method: str,
        boundary: Boundary,
        layer: Layer,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        sides: Sequence[object],
    ) -> Any:
        call = boundary.call
        key = method, call.path, call.number
        if key not in self._functions:
            self._functions[key] = self.graphs.compile(boundary.program, call.path, method)
        if boundary.sides:
            kwargs = {**kwargs, **{side_name(position): side for position, side in enumerate(sides)}}
        result = call_explained(self._functions[key], layer, args, kwargs)
        # A Sequential passes one value on, which is a tensor by custom.
        is_chained = self.torch_class(call.path.rpartition(".")[0]) is torch.nn.Sequential
        is_certain = boundary.is_recorded or is_torchs(call.cls) or is_chained
        return result if is_certain else as_lone_output(result, call.path)


def _operations(boundary: Boundary) -> list[object]:
    nodes = (node for node in boundary.program.graph.nodes if node.op not in ("placeholder", "get_attr"))
    return [(node.op, [arg for arg in arguments(node) if type(arg) is not str]) for node in nodes]


def traceless(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(path)} is not in the graph: it was not called as a module, or did nothing, as nn.Identity does. "
        "Not even preserve_module_call_signature shows its place. Assign its weights, or use a layer around it."
    )
