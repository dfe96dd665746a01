"""An ExportedProgram whose ``module()`` checks its calls, and keeps its dtypes, as a loaded module does."""

import copy
import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx.node import Argument, map_aggregate
from torch.overrides import TorchFunctionMode

from loader.bridge import inert, operators, pytrees, transforms
from loader.bridge.catalog import TorchCatalog
from loader.format import trees
from loader.module import control, inputs
from loader.module.assumptions import Assumptions
from loader.module.forward import compile_checks
from loader.passes.defaults import Defaults, Pin
from loader.passes.editing import Context
from loader.records import Graph, Program
from loader.weights.memory import dtype_of


class ExportedProgram(torch.export.ExportedProgram):
    """What ``load`` and ``move`` return."""

    record: Program

    def module(self, check_guards: bool = True) -> torch.fx.GraphModule:
        module = super().module(check_guards=check_guards)
        _add_unused(module, self.state_dict)
        if defaults := Defaults(self.record, Context(None, TorchCatalog())):
            _state_dtypes(module, self.record.graph, defaults)
        assumptions = Assumptions(self.record, inert.path)
        if check_guards and self._takes_inputs_of(assumptions):
            _guard(module, self.record, assumptions)
        return module

    def _takes_inputs_of(self, assumptions: Assumptions) -> bool:
        """A pass may have changed the inputs since the load, and the record would then be stale."""
        users = {spec.arg.name for spec in self.graph_signature.input_specs if spec.kind.name == "USER_INPUT"}
        values = [
            node.meta.get("val") for node in self.graph.find_nodes(op="placeholder") if node.name in users
        ]
        found = {i: (v.dtype, str(v.device)) for i, v in enumerate(values) if isinstance(v, torch.Tensor)}
        return found == {i: (tensor.dtype, tensor.device) for i, tensor in assumptions.tensors.items()}


def _add_unused(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """torch leaves out what a strict export's graph does not use, and the model's checkpoint would then not fit."""
    present = module.state_dict()
    for name in [name for name in state if name not in present]:
        *path, key = name.split(".")
        holder = module
        for part in path:
            holder = holder._modules.setdefault(part, torch.nn.Module())  # type: ignore[assignment]
        table: dict[str, Any] = (
            holder._parameters if isinstance(state[name], torch.nn.Parameter) else holder._buffers
        )
        table[key] = state[name]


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
            setattr(module, attribute, own := torch.fx.GraphModule(shared, copy.deepcopy(shared.graph)))
            _state_dtypes(own, child, defaults)
    module.recompile()


def _apply(pin: Pin, node: torch.fx.Node) -> None:
    old = node.args[pin.slot] if isinstance(pin.slot, int) else node.kwargs.get(pin.slot)
    dtype = dtype_of(str(pin.dtype))
    new: Argument = dtype
    if pin.via:
        via = operators.resolve(pin.via)
        with node.graph.inserting_before(node):
            new = map_aggregate(old, lambda arg: transforms.call_with_meta(via, arg, node, dtype=dtype))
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
