"""The code of a loaded module for its present devices and dtypes. It holds no weights, so forks share it."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from loader.module import inputs
from loader.module.forward import Function, compile_forward
from loader.module.state import Skeleton, relative
from loader.module.watch import Changes
from loader.records import Program

if TYPE_CHECKING:
    from loader.module.parts import Parts

# A sweep over all layers would otherwise keep a copy of the graph for each.
_MOST_DETOURS = 8


def call_explained(
    function: Function, module: torch.nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> Any:
    try:
        return function(module, *args, **kwargs)
    except TypeError:
        inputs.require_arguments(inspect.signature(function), args, kwargs)
        raise


class Detours:
    """What runs in place of one graph, for each state that the layers have been found in."""

    def __init__(self, graphs: "Graphs", program: Program, path: str, method: str) -> None:
        """The program is the method's, or the part of it that belongs to the layer at ``path``."""
        self._graphs, self._program, self._path, self._method = graphs, program, path, method
        self._known: dict[Changes, Function | None] = {}

    def find(self, module: Any) -> Function | None:
        if torch.compiler.is_dynamo_compiling():
            if not module._outline.is_changed_for_compiler():
                return None
            return torch.compiler.disable(self._uncompiled)(module)
        changes = module._changes()
        if not changes:
            return None
        for layer in module._watch.masked:
            for hook in layer._forward_pre_hooks.values():
                hook(layer, ())
        return self._run_for(changes)

    def _uncompiled(self, module: Any) -> Function | None:
        run = self.find(module)
        return run and torch.compiler.disable(run)

    def _run_for(self, changes: Changes) -> Function | None:
        known = self._known
        if changes in known:
            return known[changes]
        if all(change == "masked" for _, change in changes):
            return None
        from loader.module.detours import compile_detour

        run = compile_detour(self._graphs.parts, self._program, self._path, self._method, changes)
        # A new dict, since other threads may be reading the old one.
        self._known = dict([*known.items(), (changes, run)][-_MOST_DETOURS:])
        return run


class Graphs:
    def __init__(self, planned: Mapping[str, Program], skeleton: Skeleton) -> None:
        """``planned`` has each method's program, in which each layer uses its own name for a tied weight."""
        self.programs = dict(planned)
        self.skeleton = skeleton
        self.written: frozenset[str] | None = None
        self.methods = {name: self.compile(program, "", name) for name, program in self.programs.items()}

    def compile(self, program: Program, path: str, method: str) -> Function:
        can_change = self.skeleton.children[path] or (not path and program.state)
        detour = Detours(self, program, path, method).find if can_change else None
        return compile_forward(relative(program, path), detour)

    @functools.cached_property
    def parts(self) -> "Parts":
        from loader.module.parts import Parts

        return Parts(self)
