"""Build an ExportedProgram from records."""

import keyword
import operator
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch._export import verifier
from torch.export import ExportedProgram, ModuleCallEntry
from torch.fx.node import Argument

from loader import records
from loader.bridge import inert, operators, pytrees
from loader.bridge.build.deferred import Deferred
from loader.bridge.build.metadata import Metadata
from loader.bridge.literals import from_arg
from loader.bridge.signatures import call_signature, call_tree, graph_signature
from loader.bridge.tensors import Assembler
from loader.errors import UnsupportedError, blaming_the_file
from loader.format import expressions, trees
from loader.format.audit import inconsistent
from loader.records import Graph, Program


class Builder:
    """The graph is built at once and the weights are added later, so that reading them can overlap."""

    def __init__(self, program: Program) -> None:
        inert.check_debug_output(program)
        self._program = program
        self._metadata = Metadata(program)
        self._targets: dict[str, Callable[..., object]] = {}
        self._attributes: list[tuple[torch.nn.Module, str, str]] = []
        with blaming_the_file("fx cannot build the graph"):
            self._module = self._graph_module(program.graph)

    def _graph_module(self, record: Graph) -> torch.fx.GraphModule:
        graph, nodes = torch.fx.Graph(), dict[str, torch.fx.Node]()
        graph._graph_namespace._used_names.update(node.name for node in record.nodes)
        names = {name: inert.path(name.replace(".", "_")) for name in (*record.subgraphs, *record.attributes)}
        if len(set(names.values())) != len(names):
            raise inconsistent("two subgraphs have one name")
        for node in record.nodes:
            if node.op == "placeholder":
                made = torch.fx.Node(graph, node.name, "placeholder", node.name, (), {})
            elif node.op == "get_attr":
                made = torch.fx.Node(graph, node.name, "get_attr", names[records.fetched(node)], (), {})
            else:
                made = self._call(graph, node, nodes)
            nodes[node.name] = append(graph, made, self._metadata.of_node(record, node))
        graph.output(from_arg(record.result, nodes)).meta = self._metadata.of_output(record)
        children = {names[name]: self._graph_module(child) for name, child in record.subgraphs.items()}
        module = torch.fx.GraphModule(children | {names[name]: None for name in record.attributes}, graph)
        self._attributes += [(module, names[name], state) for name, state in record.attributes.items()]
        return module

    def _call(
        self, graph: torch.fx.Graph, node: records.Node, nodes: dict[str, torch.fx.Node]
    ) -> torch.fx.Node:
        if node.op not in self._targets:
            self._targets[node.op] = operators.resolve(node.op)
        target = self._targets[node.op]
        args = tuple([from_arg(arg, nodes) for arg in node.args])
        kwargs = {name: from_arg(arg, nodes) for name, arg in node.kwargs}
        if node.op == "operator.pow" and args and isinstance(args[0], int | float) and args[0] < 0:
            args = (_negative_base(graph, args[0]), *args[1:])
        if any(map(keyword.iskeyword, kwargs)):
            args, kwargs = _without_keywords(target, args, kwargs)
        return torch.fx.Node(graph, node.name, "call_function", target, args, kwargs)

    def finish[P: ExportedProgram](
        self, objects: dict[str, Any], examples: Assembler | None, cls: type[P]
    ) -> P:
        program = self._program
        for module, name, state in self._attributes:
            delattr(module, name)
            if isinstance(value := objects[state], torch.Tensor):
                module.register_buffer(name, value)
            else:
                setattr(module, name, value)
        names = {name: inert.path(name) for name in objects}
        if len(set(names.values())) != len(names):
            raise UnsupportedError(
                "Two weights have the same name once quotes are percent-encoded. Use load_module."
            )
        if program.custom is not None:
            self._module.meta["custom"] = from_arg(program.custom)
        fields = {
            t.cls: trees.labels(t)
            for root in (program.signature.in_tree, program.signature.out_tree)
            for t in trees.subtrees(root)
            if t.kind == "namedtuple"
        }
        self._module.meta["treespec_namedtuple_fields"] = fields
        # The constructor would read every node's value, to validate what the audit has checked.
        result = cls.__new__(cls)
        result._graph_module = self._module
        result._graph_signature = graph_signature(program, names)
        result._state_dict = {names[s.name]: objects[s.name] for s in program.state if s.persistent}
        result._constants = {
            names[s.name]: objects[s.name] for s in program.state if s.kind in ("transient", "constant")
        }
        result._range_constraints = self._metadata.ranges()
        calls = (("", program.signature), *program.modules)
        result._module_call_graph = [
            ModuleCallEntry(inert.path(name), call_signature(s) if s else None) for name, s in calls
        ]
        result._example_inputs = _examples(program, examples) if examples else None
        result._verifiers = [verifier._VerifierMeta._registry.get(program.dialect, verifier.Verifier)]
        result._guards_code = _guards_code(program)
        return result


def _guards_code(program: Program) -> list[str]:
    return [expressions.to_python(guard, "L['flat_args'][{}]".format) for guard in program.guards]


def user_placeholders(exported: ExportedProgram) -> list[torch.fx.Node]:
    users = {spec.arg.name for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"}
    return [node for node in exported.graph.find_nodes(op="placeholder") if node.name in users]


def has_inputs_as_built(exported: ExportedProgram, program: Program) -> bool:
    """Whether the inputs, their values, ranges and guards are still those that were built from the record."""
    nodes, recorded = user_placeholders(exported), records.user_inputs(program)
    if [node.name for node in nodes] != [node.name for node in recorded]:
        return False
    deferred = [node.meta for node in nodes]
    if program.ranges or exported.range_constraints:
        deferred.append(exported.range_constraints)
    is_untouched = all(isinstance(entries, Deferred) and entries.is_as_computed() for entries in deferred)
    return is_untouched and exported._guards_code == _guards_code(program)


def append(graph: torch.fx.Graph, node: torch.fx.Node, meta: dict[str, object]) -> torch.fx.Node:
    """``Graph.create_node`` without its search for a free name, which would rename ``input``."""
    object.__setattr__(node, "meta", meta)
    graph._graph_namespace._obj_to_name[node] = node.name
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def _negative_base(graph: torch.fx.Graph, base: float) -> torch.fx.Node:
    """fx prints ``(-2) ** n`` as ``-2 ** n``, so the base gets a node of its own."""
    node = graph.call_function(operator.neg, (-base,))
    node.meta.update(val=base, nn_module_stack={})
    return node


def _without_keywords(
    target: object, args: tuple[Argument, ...], kwargs: dict[str, Argument]
) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
    """fx cannot write ``from=``, so such arguments go by position."""
    if hasattr(target, "_schema"):
        for parameter in target._schema.arguments[len(args) :]:
            if parameter.kwarg_only or not any(map(keyword.iskeyword, kwargs)):
                break
            args += (kwargs.pop(parameter.name, parameter.default_value),)
    if any(map(keyword.iskeyword, kwargs)):
        raise UnsupportedError(
            f"fx cannot write the keyword arguments {list(kwargs)} of {target}. Use load_module."
        )
    return args, kwargs


def example_inputs(examples: records.Examples, tensors: Assembler) -> tuple[Any, dict[str, Any]]:
    leaves = [
        tensors.get(leaf) if isinstance(leaf, int) else from_arg(leaf.value) for leaf in examples.leaves
    ]
    with blaming_the_file("The example inputs do not fit their classes"):
        return pytrees.unflatten(leaves, pytrees.to_spec(examples.tree))


def _examples(program: Program, tensors: Assembler) -> Any:
    if program.examples is None:
        return None
    inputs = example_inputs(replace(program.examples, tree=call_tree(program.examples.tree)), tensors)
    return inputs if inert.guards_are_safe(program) else inert.UnpastedInputs(inputs)
