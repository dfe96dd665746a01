"""Take ExportedPrograms apart into records."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram, graph_signature

from loader import records
from loader.bridge import operators, pytrees, wrappers
from loader.bridge.classes import qualified
from loader.bridge.literals import is_negative_number, to_arg
from loader.bridge.tensors import Gatherer
from loader.errors import FormatError, UnsupportedError, UsageError, bullets
from loader.format import expressions
from loader.format.interning import Origins, Table
from loader.format.parsing import GuardParser
from loader.records import Arg, Call, Contents, Expr, Graph, Node, Program, Slot, State, Text, Value
from loader.relocation.devices import canonical
from loader.weights.memory import name_of

SLOTS: dict[str, Any] = {
    "tensor": graph_signature.TensorArgument,
    "int": graph_signature.SymIntArgument,
    "float": graph_signature.SymFloatArgument,
    "bool": graph_signature.SymBoolArgument,
    "token": graph_signature.TokenArgument,
    "constant": graph_signature.ConstantArgument,
    "object": graph_signature.CustomObjArgument,
}
_SLOT_KINDS: dict[type, Any] = {cls: kind for kind, cls in SLOTS.items()}
_SYMBOLIC: dict[type, Any] = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
_CONSTANTS = {"BooleanTrue": Call("true"), "BooleanFalse": Call("false"), "NaN": Call("nan")}
_CONSTANTS |= dict.fromkeys(("Infinity", "IntInfinity"), Call("oo"))
_CONSTANTS |= dict.fromkeys(("NegativeInfinity", "NegativeIntInfinity"), Call("Mul", (-1, Call("oo"))))


def require_program(program: object) -> None:
    if not isinstance(program, ExportedProgram):
        remedy = (
            "Export it first: torch.export.export(module, args)."
            if isinstance(program, torch.nn.Module)
            else ""
        )
        raise UsageError(
            f"Expected a torch.export.ExportedProgram, and got {type(program).__name__}. {remedy}".strip()
        )


def capture(programs: Mapping[str, ExportedProgram]) -> tuple[Contents, Gatherer]:
    """The records, and the live tensors that their table describes."""
    gatherer, problems = Gatherer(), list[str]()
    captured = {name: _Capture(program, gatherer, problems).run() for name, program in programs.items()}
    if problems:
        raise UnsupportedError(
            f"The program holds what cannot be stored without pickle:{bullets(list(dict.fromkeys(problems))[:50])}\n"
            "Replace each with tensors, plain values or a custom operator, and export again."
        )
    return Contents(captured, tuple(gatherer.tensors), gatherer.storages), gatherer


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

    return records.Examples(
        tree, tuple(map(record, leaves, devices if tree == signature.in_tree else [None] * len(leaves)))
    )


def _bound(limit: Any) -> int | float | None:
    if isinstance(limit, int) or limit.is_Integer:
        return int(limit)
    return float(limit) if getattr(limit, "is_Float", False) and math.isfinite(limit) else None


class _Capture:
    def __init__(self, program: ExportedProgram, gatherer: Gatherer, problems: list[str]) -> None:
        self.program, self.gatherer, self.problems = program, gatherer, problems
        self.values, self.origins = Table[Value](), Origins()
        self.symbols: dict[str, records.Symbol] = {}
        self.state: dict[str, State] = {}
        self._expressions: dict[Any, Expr] = {}
        self._ops: dict[Any, str] = {}
        self._shape_env: Any = None

    @contextmanager
    def about(self, what: str) -> Iterator[None]:
        """Note a problem and go on, so that one error can list them all."""
        try:
            yield
        except (UnsupportedError, FormatError) as error:
            self.problems.append(f"{what}: {error}")

    def run(self) -> Program:
        program, specs = self.program, self.program.graph_signature
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        devices = [self._device(node) for node in placeholders]
        self._weights({spec.target: device for spec, device in zip(specs.input_specs, devices, strict=True)})
        graph = self._graph(program.graph_module, "")
        with self.about("the inputs and outputs"):
            (_, signature), *modules = [
                (e.fqn, self._signature(e.signature)) for e in program.module_call_graph
            ]
            if signature is None:
                raise UnsupportedError("the program has no call signature")
            users = [
                d
                for spec, d in zip(specs.input_specs, devices, strict=True)
                if spec.kind.name == "USER_INPUT"
            ]
            ranges = program.range_constraints.items()
            return Program(
                graph=graph,
                inputs=tuple(
                    records.Input(s.kind.name.lower(), self._slot(s.arg), s.target) for s in specs.input_specs
                ),  # type: ignore[arg-type]
                outputs=tuple(
                    records.Output(s.kind.name.lower(), self._slot(s.arg), s.target)
                    for s in specs.output_specs
                ),  # type: ignore[arg-type]
                signature=signature,
                dialect=program.dialect,
                state=tuple(self.state.values()),
                modules=tuple(modules),
                ranges=tuple(
                    records.Range(self._expr(e), _bound(r.lower), _bound(r.upper)) for e, r in ranges
                ),
                guards=tuple(map(GuardParser(signature).parse, program._guards_code)),
                examples=examples(program.example_inputs, signature, users, self.gatherer),
                custom=self._custom(program.graph_module.meta),
                values=tuple(self.values.items),
                symbols=dict(sorted(self.symbols.items())),
                **self.origins.fields(),
            )
        return None  # type: ignore[return-value]  # capture() raises for the problem that was just noted

    def _device(self, placeholder: torch.fx.Node) -> str | None:
        """The graph's device wins over a weight's, which changes if the model is moved after its export."""
        value = placeholder.meta.get("val")
        return canonical(str(value.device)) if isinstance(value, torch.Tensor) else None

    def _weights(self, devices: Mapping[str | None, str | None]) -> None:
        program = self.program
        transient = set(program.graph_signature.non_persistent_buffers)
        kinds = {
            name: "parameter" if isinstance(t, torch.nn.Parameter) else "buffer"
            for name, t in program.state_dict.items()
        }
        kinds |= {
            name: "transient" if name in transient else "constant"
            for name in program.constants
            if name not in kinds
        }
        kinds |= {name: "buffer" for name in program.graph_signature.buffers if kinds.get(name) == "constant"}
        items = {**program.constants, **program.state_dict}
        for name, kind in kinds.items():
            with self.about(f"the {'buffer' if kind == 'transient' else kind} {name!r}"):
                item = getattr(items[name], "real_obj", items[name])
                self.state[name] = State(name, kind, self.gatherer.add(item, devices.get(name)))  # type: ignore[arg-type]

    def _signature(self, signature: Any) -> records.Signature | None:
        if signature is None:
            return None
        names = signature.forward_arg_names
        return records.Signature(
            pytrees.to_tree(signature.in_spec),
            pytrees.to_tree(signature.out_spec),
            None if names is None else tuple(names),
            tuple(map(self._slot, signature.inputs)),
            tuple(map(self._slot, signature.outputs)),
        )

    def _slot(self, argument: Any) -> Slot:
        kind = _SLOT_KINDS[type(argument)]
        return Slot(kind, argument.name, to_arg(argument.value) if kind == "constant" else None)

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
            except UnsupportedError as error:
                self.problems.append(f"the node {path}{node.name}: {error}")
        return Graph(tuple(nodes), result, subgraphs, attributes)

    def _node(self, node: torch.fx.Node) -> Node:
        meta, op, args, kwargs = node.meta, node.op, (), ()
        if op == "call_function":
            if node.target not in self._ops:
                self._ops[node.target] = operators.name_of(node.target)
            op, args = self._ops[node.target], tuple([to_arg(arg) for arg in node.args])  # type: ignore[assignment]
            kwargs = tuple([(name, to_arg(arg)) for name, arg in node.kwargs.items()])  # type: ignore[assignment]
        elif op == "get_attr":
            args = (Text(str(node.target)),)  # type: ignore[assignment]
        elif op != "placeholder":
            raise UnsupportedError(f"a {op} of {node.target}")
        scopes = (meta.get("nn_module_stack") or {}).items()
        modules = [
            (key, path, cls if isinstance(cls, str) else qualified(cls)) for key, (path, cls) in scopes
        ]
        origin = self.origins.add(
            meta.get("stack_trace") or "", modules, meta.get("torch_fn"), self._custom(meta)
        )
        return Node(
            node.name,
            op,
            args,
            self.values.add(self._value(meta["val"])) if "val" in meta else None,
            origin,
            kwargs,
        )

    def _custom(self, meta: Mapping[str, Any]) -> Arg:
        return to_arg(meta["custom"]) if meta.get("custom") else None

    def _value(self, value: Any) -> Value:
        if isinstance(value, torch.Tensor):
            if value.is_nested:
                raise UnsupportedError("a nested tensor")
            strided = value.layout == torch.strided
            info = records.TensorInfo(
                name_of(value.dtype),
                canonical(str(value.device)),
                tuple([self._size(size) for size in value.shape]),
                tuple([self._size(stride) for stride in value.stride()]) if strided else (),
                self._size(value.storage_offset()) if strided else 0,
                value.requires_grad,
                "strided" if strided else name_of(value.layout),  # type: ignore[arg-type]
            )
            if not wrappers.is_wrapper(value):
                return info
            cls, context, parts = wrappers.take_apart(value)
            return records.WrapperInfo(
                info, cls, context, tuple((name, self._value(t)) for name, t in parts.items())
            )
        if type(value) in _SYMBOLIC:
            return records.Symbolic(_SYMBOLIC[type(value)], self._size(value))
        if isinstance(value, list | tuple):
            return records.Group(
                tuple(map(self._value, value)), "list" if isinstance(value, list) else "tuple"
            )
        if isinstance(value, graph_signature.CustomObjArgument | torch.Generator) or hasattr(
            value, "real_obj"
        ):
            return records.GeneratorInfo()
        return records.Constant(to_arg(value))

    def _size(self, size: Any) -> Expr:
        if type(size) is int:
            return size
        node = size.node
        if node._expr not in self._expressions:
            self._shape_env = node.shape_env
            self._expressions[node._expr] = self._expr(node.expr)
        return self._expressions[node._expr]

    def _expr(self, expr: Any) -> Expr:
        function = type(expr).__name__
        if isinstance(expr, int) or (getattr(expr, "is_Integer", False) and function not in _CONSTANTS):
            return int(expr)
        if function in _CONSTANTS:
            return _CONSTANTS[function]
        if expr.is_Symbol:
            return self._symbol(expr)
        if getattr(expr, "is_Float", False):
            return expressions.real(float(expr))
        if getattr(expr, "is_Rational", False):
            return Call("Rational", (expr.p, expr.q))
        if function not in expressions.FUNCTIONS:
            raise UnsupportedError(f"the size expression {expr}")
        args = [part for pair in expr.args for part in pair.args] if function == "Piecewise" else expr.args
        return Call(function, tuple(map(self._expr, args)))

    def _symbol(self, symbol: Any) -> str:
        if symbol.name not in self.symbols:
            env = self._shape_env
            hint = env.backed_var_to_val.get(symbol) if env else None
            bounds = env.var_to_range.get(symbol) if env else None
            stated = symbol._assumptions_orig
            self.symbols[symbol.name] = records.Symbol(
                None if hint is None else _bound(hint),
                tuple(name for name in ("integer", "real", "positive", "nonnegative") if stated.get(name)),  # type: ignore[misc]
                *((_bound(bounds.lower), _bound(bounds.upper)) if bounds else ()),
            )
        return symbol.name
