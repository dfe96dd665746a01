"""Choose how a call runs the graph: node by node at first, and by generated code once calls recur."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from loader import records
from loader.bridge import transforms
from loader.bridge.catalog import TorchCatalog
from loader.bridge.literals import from_arg
from loader.format import allowlist
from loader.module import control, routes
from loader.module.body import Body
from loader.module.source import Source
from loader.module.stepping import Steps
from loader.passes.flat import Flat, flatten
from loader.records import Program

if TYPE_CHECKING:
    from loader.module.lean import Lean

PATIENCE = 4
"""The call at which code is first generated. The wait doubles with each lean function, which bounds their cost."""
_MOST_SPECIAL, _MOST_GENERAL, _MOST_SETTINGS, _MOST_SHAPES = 6, 4, 16, 1024


class _Shelf:
    """The lean functions for one state of torch's settings, and the counts of the calls that want another."""

    def __init__(self) -> None:
        self.special: list[Lean] = []
        self.general: list[Lean] = []
        self._shapes = Counter[Hashable]()
        self._unserved = self._special_tries = self._general_tries = 0

    def wants_special(self, leaves: Sequence[object]) -> bool:
        if self._special_tries >= _MOST_SPECIAL:
            return False
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes.clear()
        shapes = tuple([getattr(leaf, "shape", None) for leaf in leaves])
        self._shapes[shapes] += 1
        if self._shapes[shapes] < PATIENCE << self._special_tries:
            return False
        self._special_tries += 1
        self._shapes[shapes] = self._unserved = 0
        return True

    def wants_general(self) -> bool:
        self._unserved += 1
        if self._general_tries >= _MOST_GENERAL or self._unserved < 2 * PATIENCE << self._general_tries:
            return False
        self._general_tries += 1
        self._unserved = 0
        return True


class Runner:
    """Runs one program for any number of modules and threads. It keeps nothing of a module or of a call's values.

    Threads may both make the same function, or miscount. Either costs only time.
    """

    def __init__(self, program: Program) -> None:
        _check_names(program)
        self._program = program
        self._fetch: Callable[[torch.nn.Module], Sequence[torch.Tensor]] = self._look_up
        self._shelves: dict[Hashable, _Shelf] = {}
        self._plain_calls = 0
        self._plain: control.Function | None = None
        self._compile = transforms.constant_for_compilers(self._compile_plain)

    def run(self, module: torch.nn.Module, leaves: Sequence[object]) -> Sequence[Any]:
        """The outputs' leaves."""
        given = (*leaves, *self._fetch(module))
        settings = transforms.settings()
        if settings is None:
            return self._run_plain(given)
        key = settings, *map(type, leaves)
        shelf = self._shelves.get(key)
        if shelf is None:
            if len(self._shelves) >= _MOST_SETTINGS:
                return self._run_plain(given)
            shelf = self._shelves[key] = _Shelf()
        for lean in shelf.special:
            if lean.accepts(given):
                return lean.run(given)
        if transforms.are_plain(leaves):
            if shelf.wants_special(leaves):
                return self._learn(given, shelf.special, any_shape=False)
            for lean in shelf.general:
                if lean.accepts(given):
                    return lean.run(given)
            if shelf.wants_general():
                return self._learn(given, shelf.general, any_shape=True)
        return self._run_plain(given)

    def trace(self, module: torch.nn.Module, leaves: Sequence[object]) -> Sequence[Any]:
        """The same for a compiler, which must see the graph as it was recorded."""
        self._compile()
        assert self._plain is not None
        return self._plain(*leaves, *routes.fetch(module, self._route))

    @functools.cached_property
    def _flat(self) -> Flat:
        return flatten(self._program)

    @functools.cached_property
    def _steps(self) -> Steps:
        return Steps(self._flat)

    def _look_up(self, module: torch.nn.Module) -> Sequence[torch.Tensor]:
        return routes.fetch(module, self._find_route())

    def _find_route(self) -> routes.Route:
        # Dynamo cannot follow a cached property.
        if "_route" not in vars(self):
            self._route = routes.route(self._flat.weights.values())
        return self._route

    def _compile_plain(self) -> None:
        if self._plain is None:
            self._find_route()
            source = Source()
            Body(source, TorchCatalog()).write("_graph", self._flat)
            self._plain = source.run()["_graph"]

    def _run_plain(self, given: Sequence[object]) -> Sequence[Any]:
        self._plain_calls += 1
        # Most programs have a lean function by then, and never need this one.
        if self._plain_calls > 2 * PATIENCE:
            self._compile_plain()
        return self._plain(*given) if self._plain else self._steps.run(given)

    def _learn(self, given: Sequence[object], made: list["Lean"], any_shape: bool) -> Sequence[Any]:
        """Run the call, and make a lean function for calls like it."""
        from loader.module.lean import learn

        if transforms.is_capturing():
            return self._run_plain(given)
        outputs, lean = learn(self._program, self._flat, given, any_shape)
        if lean:
            made.append(lean)
        if self._fetch == self._look_up:
            self._fetch = routes.compile_fetch(self._find_route())
        return self._run_plain(given) if outputs is None else outputs


def _check_names(program: Program) -> None:
    """What this torch lacks is an error of the load, though nothing needs it before the first call."""
    nodes = [node for graph in records.graphs(program.graph) for node in graph.nodes]
    for op in {node.op for node in nodes}.difference(allowlist.STRUCTURAL):
        control.callee(op)
    args = set(itertools.chain.from_iterable([node.args for node in nodes]))
    args.update(arg for kwargs in {node.kwargs for node in nodes} for _, arg in kwargs)
    args.update(graph.result for graph in records.graphs(program.graph))
    for arg in records.flatten(args):
        if type(arg) is not str:
            from_arg(arg)
