"""An ExportedProgram whose ``module()`` checks its calls, and keeps its dtypes, as a loaded module does."""

import copy
import inspect
import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx.node import Argument, map_aggregate
from torch.overrides import TorchFunctionMode

from loader.bridge import inert, operators, pytrees, transforms
from loader.bridge.build import unlifted
from loader.bridge.build.pickling import GraphModule
from loader.bridge.build.program import has_inputs_as_built, user_placeholders
from loader.bridge.catalog import TorchCatalog
from loader.collector import paused_gc
from loader.errors import checking_torch
from loader.format import trees
from loader.module import control, inputs
from loader.module.assumptions import Assumptions, require_faithful
from loader.module.forward import compile_checks
from loader.passes.defaults import Defaults, Pin
from loader.passes.editing import Context
from loader.records import Graph, Items, Program, Signature, Tree, user_inputs
from loader.weights.memory import dtype_of

# Calling these two operators imports dynamo, only to keep it out of the region.
_REGIONS = {
    name: control.REPLACEMENTS[name]
    for name in ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")
}


class ExportedProgram(torch.export.ExportedProgram):
    """What ``load`` and ``move`` return."""

    record: Program

    def module(self, check_guards: bool = True) -> torch.fx.GraphModule:
        if check_guards:
            require_faithful(self.record)
        with paused_gc(), checking_torch():
            assumptions = Assumptions(self.record, inert.path)
            is_as_loaded = has_inputs_as_built(self, self.record)
            is_quick = check_guards and is_as_loaded and unlifted.can_unlift(self)
            module = unlifted.unlift(self, Guards(self.record)) if is_quick else super().module(check_guards)
            _add_unused(module, self.state_dict)
            defaults = Defaults(self.record, Context(None, TorchCatalog()))
            if is_quick or defaults:
                _state_dtypes(module, self.record.graph, defaults)
                unlifted.recompile(module, _REGIONS if is_quick else {})
            if check_guards and (is_as_loaded or self._takes_inputs_of(assumptions)):
                _guard(module, self.record, assumptions)
        return module

    def _takes_inputs_of(self, assumptions: Assumptions) -> bool:
        """A pass may have changed the inputs since the load, and the record would then be stale."""
        values = [node.meta.get("val") for node in user_placeholders(self)]
        found = {i: (v.dtype, str(v.device)) for i, v in enumerate(values) if isinstance(v, torch.Tensor)}
        return found == {i: (tensor.dtype, tensor.device) for i, tensor in assumptions.tensors.items()}


class Guards(torch.nn.Module):
    """Checks the inputs' shapes from within the graph, so that a copy or a new export of it keeps the checks."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = _inputs_alone(program)
        assumptions = Assumptions(self._program)
        # A pass over the graph may change the inputs' dtypes and devices.
        assumptions.tensors = {}
        self._check = compile_checks(self._program, assumptions)

    def forward(self, *leaves: object) -> None:
        for leaf in leaves:
            if isinstance(leaf, torch.fx.Proxy):
                # A symbolic trace has no shapes to check, so its graph gets this call.
                tracer: Any = leaf.tracer
                tracer.create_proxy("call_module", tracer.path_of_module(self), leaves, {})
                return
        self._check(None, *leaves)

    def __reduce__(self) -> tuple[type, tuple[Program]]:
        return Guards, (self._program,)


def _inputs_alone(program: Program) -> Program:
    """A program that takes the leaves of the inputs by position, and computes nothing."""
    nodes = user_inputs(program)
    names = [re.sub(r"\W+", "_", path).rstrip("_") for path in trees.input_paths(program.signature)]
    in_tree = Tree("tuple", (Tree("tuple", (trees.LEAF,) * len(nodes)), Tree("dict", (), Items(()))))
    return Program(
        Graph(tuple(nodes), Items(())),
        program.values,
        tuple(spec for spec in program.inputs if spec.kind == "user_input"),
        (),
        Signature(in_tree, Tree("tuple"), tuple(inert.argument_names(names))),
        program.dialect,
        symbols=program.symbols,
        ranges=program.ranges,
        guards=program.guards,
    )


def _add_unused(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """torch leaves out what a strict export's graph does not use, and the model's checkpoint would then not fit."""
    for name, tensor in state.items():
        holder, key = unlifted.holder_of(module, name)
        if key in holder._parameters or key in holder._buffers:
            continue
        if isinstance(tensor, torch.nn.Parameter):
            holder._parameters[key] = tensor
        else:
            holder._buffers[key] = tensor


def _state_dtypes(module: torch.fx.GraphModule, graph: Graph, defaults: Defaults) -> None:
    """As ``Defaults.stated`` does, but to the graph as it is now."""
    pins = defaults.pins(graph)
    originals = {node.name: node.op for node in graph.nodes if node.name in pins}
    for node in list(module.graph.nodes):
        if node.name in pins and node.target is operators.resolve(originals[node.name]):
            for pin in pins[node.name]:
                _apply(pin, node)
    for name, child in graph.subgraphs.items():
        attribute = inert.path(name.replace(".", "_"))
        if isinstance(shared := getattr(module, attribute, None), torch.fx.GraphModule):
            # The program holds this very subgraph too.
            setattr(module, attribute, own := GraphModule(shared, copy.deepcopy(shared.graph)))
            own.meta.update(shared.meta)
            _state_dtypes(own, child, defaults)


def _apply(pin: Pin, node: torch.fx.Node) -> None:
    old = node.args[pin.slot] if isinstance(pin.slot, int) else node.kwargs.get(pin.slot)
    dtype = dtype_of(str(pin.dtype))
    new: Argument = dtype
    if pin.via:
        via = operators.resolve(pin.via)
        with node.graph.inserting_before(node):
            new = map_aggregate(old, lambda arg: unlifted.call_with_meta(via, arg, node, dtype=dtype))
    elif old is not None:
        return
    node.target = operators.resolve(pin.op)
    if isinstance(pin.slot, int):
        node.update_arg(pin.slot, new)
    else:
        node.update_kwarg(pin.slot, new)


class _AskingTensors(TorchFunctionMode):
    """Calls the methods in place of the operators that ``vmap`` has no rule for."""

    def __torch_function__(
        self, op: control.Function, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return control.QUERIES.get(str(op), op)(*args, **(kwargs or {}))


def _guard(module: torch.fx.GraphModule, program: Program, assumptions: Assumptions) -> None:
    checks = compile_checks(program, assumptions)
    signature = inspect.signature(checks)
    keywords = {
        inert.keyword(str(key)): str(key) for key in trees.labels(program.signature.in_tree.children[1])
    }
    # Each GraphModule has a class of its own. Hooks could not see a failure, to explain it.
    call: control.Function = type(module)._call_impl

    def guarded_call(self: Any, /, *args: object, **kwargs: object) -> object:
        if not self.validate_inputs or transforms.is_symbolic_trace():
            return call(self, *args, **kwargs)
        named = {keywords.get(key, key): value for key, value in kwargs.items()}
        try:
            leaves = checks(self, *args, **named)
        except TypeError:
            inputs.require_arguments(signature, args, named)
            raise
        args, kwargs = pytrees.unflatten(leaves, self._in_spec)
        try:
            with _AskingTensors() if transforms.is_transforming() else nullcontext():
                return call(self, *args, **kwargs)
        except (RuntimeError, TypeError) as error:
            assumptions.explain(error, leaves)
            raise

    type(module)._call_impl = guarded_call  # type: ignore[method-assign, assignment]
