"""Take ExportedPrograms apart into records."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from loader import records
from loader.bridge import hardware, operators, pytrees, signatures
from loader.bridge.capture.live import Live
from loader.bridge.capture.values import ValueRecorder
from loader.bridge.classes import qualified
from loader.bridge.literals import is_negative_number, to_arg
from loader.bridge.tensors import Gatherer
from loader.errors import FormatError, UnsupportedError, UsageError, bullets
from loader.format.interning import Origins
from loader.format.parsing import GuardParser
from loader.passes.calls import packet
from loader.passes.devices import packing
from loader.passes.devices.mapping import canonical
from loader.records import Arg, Contents, Graph, Node, Program, State, Text

# A lone surrogate cannot be encoded, and a tensor that escaped from torch.func has no storage to ask for.
_PROBLEMS = (UnsupportedError, FormatError, UnicodeEncodeError, NotImplementedError)


def capture(programs: Mapping[str, ExportedProgram], copy: bool) -> tuple[Contents, Live]:
    """The records, and the source of their weights. With ``copy``, that never hands out the programs' own memory."""
    if not programs:
        raise UsageError("The dict of programs is empty.")
    for program in programs.values():
        if not isinstance(program, ExportedProgram):
            raise _no_program(program)
    gatherer, problems = Gatherer(), list[str]()
    captured = {name: _Capture(program, gatherer, problems).run() for name, program in programs.items()}
    if problems:
        raise UnsupportedError(
            f"The program holds what cannot be stored without pickle:{bullets(problems[:50])}\n"
            "Replace each with tensors, plain values or a custom operator, and export again."
        )
    whole = {name: program for name, program in captured.items() if program}
    contents = Contents(whole, tuple(gatherer.tensors), gatherer.storages)
    return contents, Live(contents, gatherer, copy)


def _no_program(given: object) -> UsageError:
    remedy = ""
    if type(given).__name__ == "LoadedModule":
        remedy = " A loaded module is saved on its own, and moved with its to()."
    elif isinstance(given, torch.nn.Module):
        remedy = " Export it first: torch.export.export(module, args)."
    elif isinstance(given, torch.Tensor):
        remedy = " A state dict has no graph: export the model with torch.export.export(module, args)."
    return UsageError(f"Expected a torch.export.ExportedProgram, and got {type(given).__name__}.{remedy}")


def examples(
    inputs: Any, signature: records.Signature, devices: list[str | None], gatherer: Gatherer
) -> records.Examples | None:
    """``devices`` are those of the graph's inputs, which the examples are recorded on wherever they lie."""
    if inputs is None:
        return None
    args, kwargs = inputs
    leaves, spec = pytrees.flatten((tuple(args), dict(kwargs or {})))
    tree = pytrees.to_tree(spec)

    def record(leaf: Any, device: str | None) -> int | records.Constant:
        if isinstance(leaf, torch.Tensor | torch.Generator):
            return gatherer.add(leaf, device, example=True)
        # A dynamic int is kept in a wrapper.
        return records.Constant(to_arg(leaf.val if type(leaf).__name__ == "_IntWrapper" else leaf))

    if tree != signature.in_tree:
        devices = [None] * len(leaves)
    return records.Examples(tree, tuple(map(record, leaves, devices)))


class _Capture:
    """Notes each problem and goes on, so that one error can list them all."""

    def __init__(self, program: ExportedProgram, gatherer: Gatherer, problems: list[str]) -> None:
        self.program, self.gatherer, self.problems = program, gatherer, problems
        self.values, self.origins = ValueRecorder(), Origins()
        self.state: dict[str, State] = {}
        self._ops: dict[Any, str] = {}

    def run(self) -> Program | None:
        specs = self.program.graph_signature.input_specs
        devices = [self._device(node) for node in self.program.graph.nodes if node.op == "placeholder"]
        placed = list(zip(specs, devices, strict=True))
        self._weights({spec.target: device for spec, device in placed})
        graph = self._graph(self.program.graph_module, "")
        try:
            return self._program(graph, [device for spec, device in placed if spec.kind.name == "USER_INPUT"])
        except _PROBLEMS as error:
            self.problems.append(f"the inputs and outputs: {error}")
            return None

    def _program(self, graph: Graph, input_devices: list[str | None]) -> Program:
        program, specs = self.program, self.program.graph_signature
        (_, signature), *modules = [
            (entry.fqn, signatures.to_signature(entry.signature) if entry.signature else None)
            for entry in program.module_call_graph
        ]
        if signature is None:
            raise UnsupportedError("the program has no call signature")
        return Program(
            graph=graph,
            inputs=tuple(signatures.to_record(records.Input, spec) for spec in specs.input_specs),
            outputs=tuple(signatures.to_record(records.Output, spec) for spec in specs.output_specs),
            signature=signature,
            dialect=program.dialect,
            state=tuple(self.state.values()),
            modules=tuple(modules),
            ranges=tuple(self.values.range(*item) for item in program.range_constraints.items()),
            guards=(*map(GuardParser(signature).parse, program._guards_code), *self._declared_minimums()),
            examples=examples(program.example_inputs, signature, input_devices, self.gatherer),
            custom=self._custom(program.graph_module.meta),
            values=tuple(self.values.table.items),
            symbols=dict(sorted(self.values.symbols.items())),
            **self.origins.fields(),
        )

    def _declared_minimums(self) -> list[records.Expr]:
        """``Dim("n", min=2)`` has the same range as ``Dim.AUTO``, where 2 is only the tracer's assumption."""
        specs, guards = self.program.graph_signature.input_specs, list[records.Expr]()
        placeholders = zip(specs, self.program.graph.find_nodes(op="placeholder"), strict=True)
        values = [node.meta.get("val") for spec, node in placeholders if spec.kind.name == "USER_INPUT"]
        for index, value in enumerate(values):
            if not isinstance(value, torch.Tensor) or value.is_nested:
                continue
            for dim, size in enumerate(value.shape):
                if not isinstance(size, torch.SymInt):
                    continue
                env, bounds = size.node.shape_env, self.program.range_constraints.get(size.node.expr)
                sources = env.var_to_sources.get(size.node.expr, ())
                if (
                    bounds
                    and bounds.lower == 2
                    and any(s.name in env.source_name_to_debug_name for s in sources)
                ):
                    # sympy's GreaterThan is "at least".
                    guards.append(records.Call("GreaterThan", (records.Call("size", (index, dim)), 2)))
        return guards

    def _device(self, node: torch.fx.Node) -> str | None:
        """The graph's device wins over a weight's, which changes if the model is moved after its export."""
        value = node.meta.get("val")
        return canonical(str(value.device)) if isinstance(value, torch.Tensor) else None

    def _weights(self, devices: Mapping[str | None, str | None]) -> None:
        program = self.program
        transient = set(program.graph_signature.non_persistent_buffers)
        kinds: dict[str, Any] = {}
        for name, item in program.state_dict.items():
            kinds[name] = "parameter" if isinstance(item, torch.nn.Parameter) else "buffer"
        for name in program.constants:
            kinds.setdefault(name, "transient" if name in transient else "constant")
        kinds |= {name: "buffer" for name in program.graph_signature.buffers if kinds.get(name) == "constant"}
        items = {**program.constants, **program.state_dict}
        for name, kind in kinds.items():
            try:
                item = getattr(items[name], "real_obj", items[name])
                self.state[name] = State(name, kind, self.gatherer.add(item, devices.get(name)))
            except _PROBLEMS as error:
                self.problems.append(f"the {'buffer' if kind == 'transient' else kind} {name!r}: {error}")

    def _graph(self, module: torch.fx.GraphModule, path: str) -> Graph:
        nodes, subgraphs, attributes = [], {}, {}
        result: Arg = None
        for node in module.graph.nodes:
            try:
                if node.op == "output":
                    result = to_arg(node.args[0])
                    continue
                if node.op == "get_attr" and node.target not in subgraphs:
                    fetched = torch.fx.graph_module._get_attr(module, node.target)
                    name = f"{path}{node.target}"
                    if isinstance(fetched, torch.fx.GraphModule):
                        subgraphs[node.target] = self._graph(fetched, f"{name}.")
                    else:
                        attributes[node.target] = name = f"#{name}"
                        self.state[name] = State(name, "attribute", self.gatherer.add(fetched))
                if not is_negative_number(node):
                    nodes.append(self._node(node))
            except _PROBLEMS as error:
                self.problems.append(f"the node {path}{node.name}: {error}")
        return Graph(tuple(nodes), result, subgraphs, attributes)

    def _node(self, node: torch.fx.Node) -> Node:
        meta = node.meta
        value = self.values.add(meta["val"]) if "val" in meta else None
        scopes = (meta.get("nn_module_stack") or {}).items()
        modules = [
            (key, path, cls if isinstance(cls, str) else qualified(cls)) for key, (path, cls) in scopes
        ]
        if node.op == "call_function" and node.target not in self._ops:
            self._ops[node.target] = operators.name_of(node.target)
        if packet(self._ops.get(node.target, "")) in packing.PACKED:
            note = {packing.NOTE: hardware.packing(self._device(node) or "cpu")}
            meta = {**meta, "custom": note | (meta.get("custom") or {})}
        origin = self.origins.add(
            meta.get("stack_trace") or "", modules, meta.get("torch_fn"), self._custom(meta)
        )
        if node.op == "placeholder":
            return Node(node.name, node.op, (), value, origin)
        if node.op == "get_attr":
            return Node(node.name, node.op, (Text(str(node.target)),), value, origin)
        if node.op != "call_function":
            raise UnsupportedError(f"a {node.op} of {node.target}")
        kwargs = tuple([(name, to_arg(arg)) for name, arg in node.kwargs.items()])
        return Node(node.name, self._ops[node.target], tuple(map(to_arg, node.args)), value, origin, kwargs)

    def _custom(self, meta: Mapping[str, Any]) -> Arg:
        return to_arg(meta["custom"]) if meta.get("custom") else None
