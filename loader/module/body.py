"""Generate the function that runs a graph."""

import keyword
from collections.abc import Iterator, Mapping

from loader import records
from loader.bridge import transforms
from loader.bridge.literals import from_arg
from loader.module import control
from loader.module.source import Source
from loader.passes.calls import Catalog
from loader.passes.flat import Flat
from loader.records import Arg, Graph, Items, Node

_INDENT = "    "


class Body:
    """Writes a function of a graph's inputs and weights, which returns its results.

    With ``own_ops``, that function takes the module first, and passes it on to them. ``bindings`` has what to call
    for single nodes, in place of their operators. Subgraphs become nested functions, so they can reach the weights.
    """

    def __init__(
        self,
        source: Source,
        catalog: Catalog,
        own_ops: Mapping[str, control.Function] | None = None,
        bindings: Mapping[str, control.Function] | None = None,
    ) -> None:
        self._source, self._catalog = source, catalog
        self._own_ops, self._bindings = own_ops or {}, bindings or {}
        self._callees: dict[str, str] = {}
        self._count = 0

    def write(self, function: str, flat: Flat, constants: Mapping[str, object] | None = None) -> None:
        """``constants`` has the values of further placeholders."""
        lines, indent = self._source.lines, _INDENT
        names = {name: self._variable() for name in flat.given}
        parameters = ["_self", *names.values()] if self._own_ops else names.values()
        lines.append(f"def {function}({', '.join(parameters)}):")
        fetched = {state: names[name] for state, name in flat.attributes.items()}
        names |= {name: self._source.constant(value) for name, value in (constants or {}).items()}
        if any(node.op.startswith("functorch.") for g in records.graphs(flat.graph) for node in g.nodes):
            lines.append(f"{indent}with {self._source.constant(transforms.Unwinding)}():")
            indent += _INDENT
        self._statements(flat.graph, names, fetched, indent)

    def _variable(self) -> str:
        self._count += 1
        return f"_v{self._count}"

    def _statements(self, graph: Graph, names: dict[str, str], fetched: dict[str, str], indent: str) -> None:
        """``names`` holds the variables of the graph's inputs, and gets those of its other nodes."""
        attributes = {name: fetched[target] for name, target in graph.attributes.items()}
        attributes |= {
            name: self._function(child, fetched, indent) for name, child in graph.subgraphs.items()
        }
        calls = []
        for node in graph.nodes:
            if node.op == "get_attr":
                names[node.name] = attributes[records.fetched(node)]
            elif node.op != "placeholder":
                uses: list[str] = []
                # A subgraph's nodes may have the names of the root's.
                binding = self._bindings.get(node.name) if indent == _INDENT else None
                calls.append((node.name, self._call(node, binding, uses), uses))
        kept = [*names, *records.references([graph.result])]
        self._source.lines += [indent + line for line in self._assignments(calls, names, kept)]
        self._source.lines.append(f"{indent}return {self._arg(graph.result, names, [])}")

    def _function(self, graph: Graph, fetched: dict[str, str], indent: str) -> str:
        function = self._variable()
        names = {node.name: self._variable() for node in graph.nodes if node.op == "placeholder"}
        self._source.lines.append(f"{indent}def {function}({', '.join(names.values())}):")
        self._statements(graph, names, fetched, indent + _INDENT)
        return function

    def _assignments(
        self, calls: list[tuple[str, str, list[str]]], names: dict[str, str], kept: list[str]
    ) -> Iterator[str]:
        """Each call is a node's name, its code with ``{}`` for its operands, and those operands.

        A tensor that is not ``kept`` is released after its last use: its variable is taken over, or else deleted.
        """
        last_use = {name: index for index, (_, _, uses) in enumerate(calls) for name in uses}
        last_use.update(dict.fromkeys(kept, len(calls)))
        free: list[str] = []
        for index, (name, template, uses) in enumerate(calls):
            line = template.format(*[names[used] for used in uses])
            dead = [names[used] for used in dict.fromkeys(uses) if last_use[used] == index]
            if name in last_use:
                reusable = dead or free
                names[name] = reusable.pop() if reusable else self._variable()
                line = f"{names[name]} = {line}"
            yield f"{line}; del {', '.join(dead)}" if dead else line
            free += dead

    def _call(self, node: Node, binding: control.Function | None, uses: list[str]) -> str:
        schema = self._catalog.schema(node.op)
        args = ["_self"] if node.op in self._own_ops else []
        for arg in node.args:
            # Nearly all arguments are one of the first two kinds.
            if type(arg) is str:
                uses.append(arg)
                args.append("{}")
            else:
                args.append(str(arg) if type(arg) is int else self._arg(arg, None, uses, schema is not None))
        if node.op == "operator.getitem" and type(node.args[0]) is str:
            return f"{args[0]}[{args[1]}]"
        for key, arg in node.kwargs:
            value = self._arg(arg, None, uses, schema is not None)
            # A name that the schema has is torch's own text.
            plain = schema and key in schema.positions and not keyword.iskeyword(key)
            args.append(f"{key}={value}" if plain else f"**dict((({self._source.text(key)}, {value}),))")
        return f"{self._source.constant(binding) if binding else self._callee(node.op)}({', '.join(args)})"

    def _callee(self, op: str) -> str:
        if op not in self._callees:
            self._callees[op] = self._source.constant(self._own_ops.get(op) or control.callee(op))
        return self._callees[op]

    def _arg(
        self, arg: Arg, names: dict[str, str] | None, uses: list[str], any_sequence: bool = False
    ) -> str:
        """Without ``names``, a reference becomes ``{}`` and is noted in ``uses``."""
        if type(arg) is str:
            uses.append(arg)
            return "{}" if names is None else names[arg]
        if arg is None or isinstance(arg, int | float):
            return repr(arg)
        if type(arg) is not Items or arg.kind in ("complex", "bytes", "size"):
            return self._source.constant(from_arg(arg), (repr(arg),) if type(arg) is Items else arg)
        items = "".join([self._arg(item, names, uses, any_sequence) + ", " for item in arg.items])
        # The dispatcher takes a tuple for a list, and a constant tuple costs nothing at a call.
        if arg.kind == "tuple" or (arg.kind == "list" and any_sequence):
            return f"({items})"
        if arg.kind == "dict":
            return f"{self._source.constant(_paired)}({items})"
        return f"[{items}]" if arg.kind == "list" else f"slice({items})"


def _paired(*items: object) -> dict[object, object]:
    return dict(zip(items[::2], items[1::2], strict=True))
