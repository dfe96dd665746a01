"""``ExportedProgram.module()``, without reading any node's value. torch's own imports sympy and dynamo."""

import copy
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx._utils import first_call_function_nn_module_stack
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo
from torch.fx.graph_module import _copy_attr
from torch.fx.traceback import NodeSource, NodeSourceAction
from torch.utils import _pytree as pytree

from loader.bridge import operators
from loader.bridge.build.deferred import Deferred
from loader.bridge.build.metadata import COSTLY
from loader.bridge.build.pickling import GraphModule
from loader.bridge.build.program import append
from loader.bridge.tensors import plain_torch
from loader.passes.flat import is_rebinding
from loader.records import Arg, Items, Node

GUARDS = "_guards_fn"
"""torch's tools know the submodule that checks the inputs by this name."""


def can_unlift(program: ExportedProgram) -> bool:
    """Effect tokens take a pass of torch's to remove, and torch leaves the guards out for some of its callers."""
    if any(spec.kind == InputKind.TOKEN for spec in program.graph_signature.input_specs):
        return False
    torch_unlift = sys.modules.get("torch.export._unlift")
    return getattr(torch_unlift, "_ok_to_generate_guards_fn", lambda: True)()


def unlift(program: ExportedProgram, guards: torch.nn.Module) -> fx.GraphModule:
    """The program as it is now, holding its weights. It has no code until the caller's ``recompile``."""
    module = GraphModule({}, fx.Graph())
    _add_weights(module, program)
    graph = _unlifted_graph(program)
    for node in program.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            _copy_attr(program.graph_module, module, node.target)
    # The property would generate code at once.
    module._graph, graph.owning_module = graph, module
    module.meta.update(program.graph_module.meta)
    vars(module).update(
        range_constraints=program.range_constraints,
        validate_inputs=True,
        train=functools.partial(_refuse_mode, "train"),
        eval=functools.partial(_refuse_mode, "eval"),
    )
    if placeholders := graph.find_nodes(op="placeholder"):
        # Or the call would be removed as dead code.
        vars(guards)["_is_impure"] = True
        module.add_module(GUARDS, guards)
        with graph.inserting_after(placeholders[-1]):
            call = graph.call_module(GUARDS, tuple(placeholders))
        call.meta["nn_module_stack"] = first_call_function_nn_module_stack(graph)
    return module


def _refuse_mode(method: str, mode: bool = True) -> NoReturn:
    raise NotImplementedError(f"Calling {method}() is not supported yet.")


def holder_of(root: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    """The submodule for a dotted name, made if it is missing, and the name's last part."""
    *path, key = name.split(".")
    for part in path:
        child = root._modules.get(part)
        if child is None:
            child = root._modules[part] = torch.nn.Module()
        root = child
    return root, key


def _add_weights(module: torch.nn.Module, program: ExportedProgram) -> None:
    constants, detached = dict(program.constants), dict[int, torch.Tensor]()
    for spec in program.graph_signature.input_specs:
        if spec.target is None:
            continue
        holder, key = holder_of(module, spec.target)
        if spec.kind == InputKind.PARAMETER:
            holder.register_parameter(key, program.state_dict[spec.target])
        elif spec.kind == InputKind.BUFFER and spec.persistent:
            holder.register_buffer(key, program.state_dict[spec.target])
        elif spec.kind == InputKind.BUFFER:
            holder.register_buffer(key, constants.pop(spec.target), persistent=False)
    for name, value in constants.items():
        if isinstance(value, torch.Tensor) and value.requires_grad:
            warnings.warn(f"{name!r} is not a parameter, so the module holds it detached.", stacklevel=5)
            value = detached.setdefault(id(value), value.detach())
        setattr(*holder_of(module, name), value)


def _unlifted_graph(program: ExportedProgram) -> fx.Graph:
    old, signature = program.graph, program.graph_signature
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    namespace = graph._graph_namespace
    namespace._used_names.update(node.name for node in old.nodes)
    targets = dict(
        zip(old.find_nodes(op="placeholder"), (s.target for s in signature.input_specs), strict=True)
    )
    weights: dict[str, fx.Node] = {}
    for node in old.nodes:
        if node.op == "output":
            break
        if target := targets.get(node):
            name = namespace.create_name(graph._target_to_str(target), None)
            made = weights[target] = fx.Node(graph, name, "get_attr", target, (), {})
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            made = fx.Node(graph, node.name, node.op, node.target, args, kwargs, node.type)
        copies[node] = append(graph, made, _derived_meta(node))

    inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
    results = pytree.tree_leaves(fx.map_arg(old.output_node().args, copies.__getitem__))
    sources: dict[fx.Node, fx.Node] = {}
    returned = []
    for spec, result in zip(signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            sources[inputs[str(spec.target)]] = result
        elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            sources[weights[str(spec.target)]] = result
        else:
            returned.append(result)
    assignments, written = [], {}
    for target, source in sources.items():
        assignments.append(graph.call_function(torch.ops.aten.copy_.default, (target, source)))
        # As in eager code, returning what was written to an input returns that input.
        if target.op == "placeholder" and source.op == "call_function":
            written[source] = assignments[-1]
    output = graph.output(tuple(written.get(result, result) for result in returned))
    _add_copies(graph, [node.name for node in assignments])
    output.meta = _derived_meta(old.output_node())
    graph._codegen = _PyTreeCodeGen(_call_info(program))
    return graph


def _add_copies(graph: fx.Graph, assignments: list[str]) -> None:
    """Of all that the final writes would spoil."""
    copying = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    rebindings = [node.name for node in copying if is_rebinding(node.name, str(node.target))]
    rebindings = [name for name in rebindings if name not in assignments]
    if not rebindings and not assignments:
        return
    from loader.passes.writes import needed_copies

    nodes = {node.name: node for node in graph.nodes}
    for needed in needed_copies(list(map(_outlined, graph.nodes)), rebindings, assignments):
        with graph.inserting_before(nodes[needed.before]):
            clone = graph.call_function(torch.ops.aten.clone.default, (nodes[needed.operand],))
        nodes[needed.user].replace_input_with(nodes[needed.operand], clone)


def _outlined(node: fx.Node) -> Node:
    """The node as a record, with None for each argument that is no node."""

    def outline(arg: object) -> Arg:
        if isinstance(arg, list | tuple):
            return Items(tuple(map(outline, arg)))
        return arg.name if isinstance(arg, fx.Node) else None

    op = "operator.getitem" if node.target is operator.getitem else str(node.target)
    return Node(node.name, op if node.op == "call_function" else node.op, tuple(map(outline, node.args)))


def _derived_meta(node: fx.Node) -> dict[str, Any]:
    meta = copy.copy(node.meta)
    meta["from_node"] = [NodeSource(node, "ExportedProgram.module()", NodeSourceAction.CREATE)]
    return meta


def _call_info(program: ExportedProgram) -> _PyTreeInfo:
    in_spec, out_spec = program.call_spec
    args, kwargs = in_spec.children()
    names = program.module_call_graph[0].signature.forward_arg_names
    return _PyTreeInfo(
        names or [*(f"arg_{i}" for i in range(args.num_children)), *kwargs.context], in_spec, out_spec
    )


def call_with_meta(op: Callable[..., object], arg: Any, user: fx.Node, **kwargs: Any) -> fx.Node:
    """A new call on behalf of ``user``, with the metadata that torch's passes expect."""

    @functools.cache
    def compute() -> dict[str, object]:
        # The reader may be a trace in progress, which must not record this.
        with (
            torch._C.DisableTorchFunction(),
            plain_torch(),
            detect_fake_mode(user.meta["val"]) or nullcontext(),
        ):
            return {"val": op(arg.meta["val"] if isinstance(arg, fx.Node) else arg, **kwargs)}

    node = user.graph.call_function(op, (arg,), kwargs)
    node.meta = Deferred({"nn_module_stack": user.meta.get("nn_module_stack", {})}, compute, COSTLY)
    return node


def _unless_compiling(op: Callable[..., object], plain: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        return (op if torch.compiler.is_compiling() else plain)(*args, **kwargs)

    return call


def recompile(module: fx.GraphModule, substitutes: Mapping[str, Callable[..., object]]) -> None:
    """Generate code, at every depth, that calls the substitutes of some operators unless a compiler is tracing it.

    The graphs keep the operators, and so does the code as it is shown.
    """
    modules = [child for child in module.modules() if isinstance(child, fx.GraphModule)]
    ops = {name: operators.resolve(name) for name in substitutes}
    functions = {name: _unless_compiling(ops[name], plain) for name, plain in substitutes.items()}
    calls = [
        (node, name)
        for child in modules
        for name, op in ops.items()
        for node in child.graph.find_nodes(op="call_function", target=op)
    ]
    try:
        for node, name in calls:
            node.target = functions[name]
        for child in modules:
            for variable, value in child.recompile().globals.items():
                for name in (name for name, function in functions.items() if function is value):
                    child._code = child._code.replace(f" = {variable}(", f" = torch.ops.{name}(")
    finally:
        for node, name in calls:
            node.target = ops[name]
