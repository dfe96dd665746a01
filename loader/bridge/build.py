"""Build an ExportedProgram from records."""

import keyword
import operator
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch._export import verifier
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature, graph_signature

from loader import records
from loader.bridge import inert, operators, pytrees
from loader.bridge.capture import SLOTS
from loader.bridge.literals import from_arg
from loader.bridge.metadata import Metadata
from loader.errors import FormatError, UnsupportedError
from loader.format import expressions, trees
from loader.records import Graph, Items, Program, Slot, Text, Tree


class Builder:
    """The graph is built at once and the weights are added later, so that reading them can overlap."""

    def __init__(self, program: Program) -> None:
        inert.check_debug_output(program)
        self._program = program
        self._metadata = Metadata(program)
        self._targets: dict[str, Any] = {}
        self._attributes: list[tuple[torch.nn.Module, str, str]] = []
        self._module = self._graph_module(program.graph)

    def _graph_module(self, record: Graph) -> torch.fx.GraphModule:
        graph, nodes = torch.fx.Graph(), {}
        names = {name: inert.path(name.replace(".", "_")) for name in (*record.subgraphs, *record.attributes)}
        if len(set(names.values())) != len(names):
            raise FormatError("The records are inconsistent: two subgraphs have one name.")
        for node in record.nodes:
            args, kwargs = (), {}
            if node.op == "placeholder":
                kind, target = node.op, node.name
            elif node.op == "get_attr":
                kind, target = node.op, names[node.args[0].value]  # type: ignore[union-attr]
            else:
                if node.op not in self._targets:
                    self._targets[node.op] = operators.resolve(node.op)
                kind, target = "call_function", self._targets[node.op]
                args = tuple([from_arg(arg, nodes) for arg in node.args])  # type: ignore[assignment]
                if node.op == "operator.pow" and args and isinstance(args[0], int | float) and args[0] < 0:
                    args = (_negative_base(graph, record, args[0]), *args[1:])
                if node.kwargs:
                    args, kwargs = _without_keywords(
                        target, args, {name: from_arg(arg, nodes) for name, arg in node.kwargs}
                    )
            nodes[node.name] = _append(
                graph, node.name, kind, target, args, kwargs, self._metadata.of_node(record, node)
            )
        graph.output(from_arg(record.result, nodes)).meta = self._metadata.of_output(record)
        children: dict[str, Any] = {
            names[name]: self._graph_module(child) for name, child in record.subgraphs.items()
        }
        module = torch.fx.GraphModule(children | {names[name]: None for name in record.attributes}, graph)
        self._attributes += [(module, names[name], state) for name, state in record.attributes.items()]
        return module

    def finish(
        self, objects: dict[str, Any], examples: Callable[[int, bool], Any] | None, cls: type[ExportedProgram]
    ) -> ExportedProgram:
        program = self._program
        for module, name, state in self._attributes:
            delattr(module, name)
            (module.register_buffer if isinstance(objects[state], torch.Tensor) else module.__setattr__)(
                name, objects[state]
            )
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
        result._graph_signature = _graph_signature(program, names)
        result._state_dict = {names[s.name]: objects[s.name] for s in program.state if s.persistent}
        result._constants = {
            names[s.name]: objects[s.name] for s in program.state if s.kind in ("transient", "constant")
        }
        result._range_constraints = self._metadata.ranges()
        calls = (("", program.signature), *program.modules)
        result._module_call_graph = [
            ModuleCallEntry(inert.path(name), s and _call_signature(s)) for name, s in calls
        ]
        result._example_inputs = examples and _examples(program, examples)
        result._verifiers = [verifier._VerifierMeta._registry.get(program.dialect, verifier.Verifier)]
        result._guards_code = [
            expressions.to_python(guard, "L['flat_args'][{}]".format) for guard in program.guards
        ]
        return result


def _append(
    graph: torch.fx.Graph, name: str, kind: str, target: Any, args: Any, kwargs: Any, meta: Any
) -> torch.fx.Node:
    """``Graph.create_node`` without its search for a free name, which would rename a node called ``input``."""
    node = torch.fx.Node(graph, name, kind, target, args, kwargs)
    object.__setattr__(node, "meta", meta)
    graph._graph_namespace._used_names.add(name)
    graph._graph_namespace._obj_to_name[node] = name
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def _negative_base(graph: torch.fx.Graph, record: Graph, base: float) -> torch.fx.Node:
    """fx prints ``(-2) ** n`` as ``-2 ** n``, so the base gets a node of its own."""
    graph._graph_namespace._used_names.update(node.name for node in record.nodes)
    node = graph.call_function(operator.neg, (-base,))
    node.meta.update(val=base, nn_module_stack={})
    return node


def _without_keywords(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """fx cannot write ``from=``, so such arguments go by position."""
    for parameter in target._schema.arguments[len(args) :] if hasattr(target, "_schema") else ():
        if parameter.kwarg_only or not any(map(keyword.iskeyword, kwargs)):
            break
        args += (kwargs.pop(parameter.name, parameter.default_value),)
    if any(map(keyword.iskeyword, kwargs)):
        raise UnsupportedError(
            f"fx cannot write the keyword arguments {list(kwargs)} of {target}. Use load_module."
        )
    return args, kwargs


def _argument(slot: Slot) -> Any:
    if slot.kind == "constant":
        return SLOTS[slot.kind](slot.name, from_arg(slot.constant))
    return (
        SLOTS[slot.kind](slot.name, "torch._C.Generator")
        if slot.kind == "object"
        else SLOTS[slot.kind](slot.name)
    )


def _graph_signature(program: Program, names: dict[str, str]) -> graph_signature.ExportGraphSignature:
    persistent = {state.name: state.persistent for state in program.state}
    inputs, outputs = [], []
    for spec in program.inputs:
        target = None if spec.kind in ("user_input", "token") else str(spec.target)
        flag = persistent[str(target)] if spec.kind == "buffer" else None
        kind = graph_signature.InputKind[spec.kind.upper()]
        inputs.append(graph_signature.InputSpec(kind, _argument(spec.slot), target and names[target], flag))
    for output in program.outputs:
        target = output.target and (
            output.target if "user_input" in output.kind else inert.path(output.target)
        )
        outputs.append(
            graph_signature.OutputSpec(
                graph_signature.OutputKind[output.kind.upper()], _argument(output.slot), target
            )
        )
    return graph_signature.ExportGraphSignature(inputs, outputs)


def _call_tree(tree: Tree) -> Tree:
    args, kwargs = tree.children
    keys = Items(tuple(Text(inert.keyword(str(label))) for label in trees.labels(kwargs)))
    return replace(tree, children=(args, replace(kwargs, context=keys)))


def _call_signature(signature: records.Signature) -> ModuleCallSignature:
    names = [name for name, _ in trees.parameters(signature)]
    safe = inert.argument_names(names)
    return ModuleCallSignature(
        list(map(_argument, signature.inputs)),
        list(map(_argument, signature.outputs)),
        pytrees.to_spec(_call_tree(signature.in_tree)),
        pytrees.to_spec(signature.out_tree),
        None if signature.arg_names is None and safe == names else safe,
    )


def example_inputs(
    examples: records.Examples, tensor: Callable[[int, bool], Any]
) -> tuple[Any, dict[str, Any]]:
    leaves = [
        tensor(leaf, False) if isinstance(leaf, int) else from_arg(leaf.value) for leaf in examples.leaves
    ]
    return pytrees.unflatten(leaves, pytrees.to_spec(examples.tree))


def _examples(program: Program, tensor: Callable[[int, bool], Any]) -> Any:
    if program.examples is None:
        return None
    inputs = example_inputs(replace(program.examples, tree=_call_tree(program.examples.tree)), tensor)
    return inputs if inert.guards_are_safe(program) else inert.UnpastedInputs(inputs)
