"""Generate the function that runs a program's graph on the leaves of its inputs."""

import keyword
from collections.abc import Iterator, Mapping

from loader import records
from loader.bridge import operators, pytrees, transforms
from loader.bridge.literals import from_arg
from loader.format import trees
from loader.module import control, routes
from loader.module.source import Source
from loader.passes.calls import Catalog
from loader.records import Arg, Graph, Items, Node, Program, Text, Tree

_INDENT = "    "


class Body:
    """Writes ``_run(module, *leaves)``. Subgraphs become nested functions, so they can reach the module."""

    def __init__(
        self, program: Program, source: Source, catalog: Catalog, own_ops: Mapping[str, control.Function]
    ) -> None:
        self._program, self._source, self._catalog, self._own_ops = program, source, catalog, own_ops
        self._callees: dict[str, str] = {}
        self._count = 0

    def write(self) -> None:
        program, lines = self._program, self._source.lines
        names = {spec.slot.name: self._variable() for spec in program.inputs}
        users = [names[spec.slot.name] for spec in program.inputs if spec.kind == "user_input"]
        lines.append(f"def _run({', '.join(['_self', *users])}):")
        targets = {spec.target: names[spec.slot.name] for spec in program.inputs}
        fetched = {entry.name: self._variable() for entry in program.state if entry.kind == "attribute"}
        self._fetch(names, fetched)
        ops = {node.op for graph in records.graphs(program.graph) for node in graph.nodes}
        if any(op.startswith("functorch.") for op in ops):
            lines.append(f"    with {self._source.constant(transforms.Unwinding)}():")
            self._statements(program.graph, names, fetched, 2 * _INDENT)
        else:
            self._statements(program.graph, names, fetched, _INDENT)
        results, written = [], {}
        for output, arg in records.results(program):
            value = self._arg(arg, names, [])
            if output.kind.endswith("_mutation"):
                is_input = output.kind == "user_input_mutation"
                written[value] = names[str(output.target)] if is_input else targets[output.target]
                guard = "with torch.no_grad(): " if output.kind == "parameter_mutation" else ""
                lines.append(f"    {guard}{written[value]}.copy_({value})")
            elif output.kind != "token":
                results.append(value)
        # As in eager code, returning what was written to an input returns that input.
        leaves = [written.get(value, value) for value in results]
        whole = trees.count_leaves(program.signature.out_tree) == len(leaves)
        tree = program.signature.out_tree if whole else Tree("tuple", (trees.LEAF,) * len(leaves))
        lines.append(f"    return {self._structure(tree, iter(leaves))}")

    def _variable(self) -> str:
        self._count += 1
        return f"_v{self._count}"

    def _fetch(self, inputs: dict[str, str], attributes: dict[str, str]) -> None:
        """Weights are looked up at each call, so that replacing one takes effect."""
        weights, source = {variable: name for name, variable in attributes.items()}, self._source
        for spec in self._program.inputs:
            if spec.kind == "token":
                source.lines.append(f"    {inputs[spec.slot.name]} = None")
            elif spec.kind != "user_input":
                weights[inputs[spec.slot.name]] = str(spec.target)
        if weights:
            entries = {entry.name: entry for entry in self._program.state}
            route = source.constant(routes.route([entries[name] for name in weights.values()]))
            source.lines.append(
                f"    [{', '.join(weights)}] = {source.constant(routes.fetch)}(_self, {route})"
            )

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
                calls.append((node.name, self._call(node, uses), uses))
        kept = [*names, *records.references([graph.result])]
        self._source.lines += [indent + line for line in self._assignments(calls, names, kept)]

    def _function(self, graph: Graph, fetched: dict[str, str], indent: str) -> str:
        function, lines = self._variable(), self._source.lines
        names = {node.name: self._variable() for node in graph.nodes if node.op == "placeholder"}
        lines.append(f"{indent}def {function}({', '.join(names.values())}):")
        self._statements(graph, names, fetched, indent + _INDENT)
        lines.append(f"{indent}{_INDENT}return {self._arg(graph.result, names, [])}")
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

    def _call(self, node: Node, uses: list[str]) -> str:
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
        if node.op not in self._callees:
            self._callees[node.op] = self._source.constant(
                self._own_ops.get(node.op) or control.REPLACEMENTS.get(node.op) or operators.resolve(node.op)
            )
        return f"{self._callees[node.op]}({', '.join(args)})"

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

    def _structure(self, tree: Tree, leaves: Iterator[str]) -> str:
        if tree.kind == "leaf":
            return next(leaves)
        children = [self._structure(child, leaves) for child in tree.children]
        items = "".join(f"{child}, " for child in children)
        if tree.kind in ("tuple", "list"):
            return f"({items})" if tree.kind == "tuple" else f"[{items}]"
        keys = trees.keys(tree) or ()
        if tree.kind == "dict" and all(type(key) is Text for key in keys):
            pairs = zip(keys, children, strict=True)
            return "{" + "".join(f"{self._arg(key, None, [])}: {child}, " for key, child in pairs) + "}"
        build, context = map(self._source.constant, pytrees.constructor(tree))
        return f"{build}([{items}], {context})"


def _paired(*items: object) -> dict[object, object]:
    return dict(zip(items[::2], items[1::2], strict=True))
