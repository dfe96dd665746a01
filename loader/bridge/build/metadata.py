"""The ``meta`` of a loaded program's nodes. What needs sympy or fake tensors waits until it is read."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from loader.bridge import inert, keywords, literals
from loader.bridge.build.deferred import Deferred
from loader.bridge.tensors import plain_torch
from loader.errors import blaming_the_file
from loader.records import Graph, Node, Program

if TYPE_CHECKING:
    from loader.bridge.build.fakes import Fakes


COSTLY = frozenset(("val", "unbacked_bindings"))
_LOCK = threading.RLock()


class Metadata:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._fakes: Fakes | None = None
        keywords.allow(state.name for state in program.state)
        keywords.allow(scope.path for scope in program.scopes)
        self._frames = [
            f'  File "{inert.text(f.file)}", line {f.line}, in {inert.text(f.function)}\n    ...\n'
            for f in program.frames
        ]
        self._scopes = [(inert.text(s.key), (inert.path(s.path), inert.text(s.cls))) for s in program.scopes]

    def _compute[T](self, action: Callable[["Fakes"], T]) -> T:
        from loader.bridge.build.fakes import Fakes

        # The reader may be a trace in progress, which must not record any of this.
        blame = blaming_the_file("The shapes recorded for the program contradict each other")
        with _LOCK, torch._C.DisableTorchFunction(), plain_torch(), blame:
            self._fakes = self._fakes or Fakes(self._program)
            return action(self._fakes)

    def _value(self, graph: Graph, node: Node) -> dict[str, object]:
        return self._compute(lambda fakes: fakes.meta(graph, node))

    def of_node(self, graph: Graph, node: Node) -> dict[str, object]:
        meta: dict[str, object] = {}
        if node.origin is not None:
            origin = self._program.origins[node.origin]
            if origin.frames:
                meta["stack_trace"] = "".join([self._frames[index] for index in origin.frames])
            if origin.scopes:
                meta["nn_module_stack"] = dict([self._scopes[index] for index in origin.scopes])
            if origin.torch_fn:
                meta["torch_fn"] = inert.text(origin.torch_fn[0]), inert.text(origin.torch_fn[1])
            if origin.custom is not None:
                meta["custom"] = literals.from_arg(origin.custom)
        if node.op != "placeholder":
            meta.setdefault("nn_module_stack", {})
        return meta if node.value is None else Deferred(meta, partial(self._value, graph, node), COSTLY)

    def of_output(self, graph: Graph) -> dict[str, object]:
        return Deferred(
            {}, lambda: {"val": self._compute(lambda fakes: fakes.argument(graph, graph.result))}, COSTLY
        )

    def ranges(self) -> dict[Any, Any]:
        def compute() -> dict[Any, Any]:
            from loader.bridge.build.symbolic import Expressions, value_range

            build = Expressions(self._program.symbols)
            with blaming_the_file("The ranges recorded for the program have no meaning"):
                return {build(r.expr): value_range(r, build(r.expr)) for r in self._program.ranges}

        return Deferred({}, compute) if self._program.ranges else {}
