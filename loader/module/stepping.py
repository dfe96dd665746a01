"""Run a graph node by node. That needs no generated code, so it is the quickest way to a first output."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from loader.bridge import transforms
from loader.bridge.catalog import TorchCatalog
from loader.bridge.literals import from_arg
from loader.module import control
from loader.module.body import Body
from loader.module.source import Source
from loader.passes.flat import Flat
from loader.records import Items, Node, operands, references

Watch = Callable[[Node, dict[str, Any]], None]
"""Is called after each node, with the values of the node and of its operands."""


class Steps:
    def __init__(self, flat: Flat) -> None:
        graph = flat.graph
        self._flat, self._given = flat, flat.given
        self._fetches = [node for node in graph.nodes if node.op == "get_attr"]
        self._calls = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
        self._callees = {op: control.callee(op) for op in {node.op for node in self._calls}}
        self._fetch = self._compile_fetches() if self._fetches else None
        # A value is released after its last use.
        needed = set(references([graph.result]))
        self._released: list[set[str]] = []
        for node in reversed(self._calls):
            self._released.append(last := {node.name, *operands(node)} - needed)
            needed |= last
        self._released.reverse()

    def _compile_fetches(self) -> control.Function:
        """Subgraphs may run many times, and torch may trace them, so they are generated code from the start."""
        flat, source = self._flat, Source()
        names = Items(tuple(node.name for node in self._fetches))
        graph = replace(flat.graph, nodes=tuple(self._fetches), result=names)
        only = Flat(graph, tuple(flat.attributes.values()), attributes=flat.attributes)
        Body(source, TorchCatalog()).write("_fetch", only)
        return source.run()["_fetch"]

    def run(self, given: Sequence[object], watch: Watch | None = None) -> Sequence[Any]:
        values: dict[str, Any] = dict(zip(self._given, given, strict=True))
        if self._fetch:
            fetched = self._fetch(*[values[name] for name in self._flat.attributes.values()])
            values.update(zip([node.name for node in self._fetches], fetched, strict=True))
        with transforms.Unwinding():
            for node, released in zip(self._calls, self._released, strict=True):
                values[node.name] = self._callees[node.op](
                    *[values[arg] if type(arg) is str else from_arg(arg, values) for arg in node.args],
                    **{key: from_arg(arg, values) for key, arg in node.kwargs} if node.kwargs else {},
                )
                if watch:
                    watch(node, values)
                for name in released:
                    del values[name]
        return from_arg(self._flat.graph.result, values)
