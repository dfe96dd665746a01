"""The fake tensors and symbolic numbers of node metadata. Importing this module imports sympy and dynamo."""

import math
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import source as sources
from torch._guards import SLoc
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export.graph_signature import CustomObjArgument
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.utils._traceback import CapturedTraceback

from loader import records
from loader.bridge import literals, operators, wrappers
from loader.bridge.build.symbolic import Expressions, value_range
from loader.bridge.signatures import GENERATOR
from loader.format import expressions
from loader.records import INFERRED, Expr, Graph, Node, Program, TensorInfo, Value
from loader.weights.memory import dtype_of

_Number = torch.SymInt | torch.SymFloat | torch.SymBool
_KINDS: dict[str, tuple[type[_Number], type]] = {
    "int": (torch.SymInt, int),
    "float": (torch.SymFloat, float),
    "bool": (torch.SymBool, bool),
}
# The length of a base whose view starts at an offset that depends on data. For an exact one, torch
# would set out to prove that a sum of all the earlier parts is not negative, for each part of a split.
_AMPLE = 2**48


class Fakes:
    """One program's shape environment, and each node's ``val`` in it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._expr = Expressions(program.symbols)
        self._env = symbolic_shapes.ShapeEnv(assume_static_by_default=True)
        self._mode = FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=self._env
        )
        self._hints: dict[sympy.Symbol, sympy.Number] = {}
        self._numbers: dict[tuple[Expr, str], _Number] = {}
        self._made: dict[int, dict[str, object]] = {}
        self._nodes = {
            id(graph): {node.name: node for node in graph.nodes} for graph in records.graphs(program.graph)
        }
        unbound = self._declare_symbols()
        recorded = dict(self._env.var_to_range)
        if unbound:
            self._replay(program.graph, unbound)
        self._install_guards()
        # Deciding a guard can narrow a range that the original left as it was.
        self._env.var_to_range.update(recorded)

    def meta(self, graph: Graph, node: Node) -> dict[str, object]:
        if id(node) not in self._made:
            if node.value == INFERRED:
                self._made[id(node)] = {"val": self._infer(graph, node)}
            elif node.value is not None:
                with self._env.suppress_guards():
                    self._made[id(node)] = {"val": self._value(self._program.values[node.value], node.name)}
        return self._made.get(id(node), {})

    def argument(self, graph: Graph, arg: records.Arg) -> object:
        nodes = self._nodes[id(graph)]
        return literals.from_arg(
            arg, {name: self.meta(graph, nodes[name]).get("val") for name in records.references([arg])}
        )

    def _declare_symbols(self) -> set[sympy.Symbol]:
        env, unbound = self._env, set()
        # Finding the caller's location, as torch does, would import most of its compiler.
        stack, nowhere = CapturedTraceback.extract(), SLoc(None, None)
        for name, record in self._program.symbols.items():
            symbol = self._expr.symbols[name]
            env.var_to_range[symbol] = value_range(record, symbol)
            env.var_to_stack[symbol] = stack
            env.var_to_range_sloc[symbol] = symbolic_shapes.ValueRangesSLoc(nowhere, nowhere)
            prefix = name.rstrip("0123456789")
            if prefix in ("u", "zuf"):
                unbound.add(symbol)
                counter = "unbacked_symint_counter" if prefix == "u" else "unbacked_symfloat_counter"
                setattr(env, counter, max(getattr(env, counter), int(name[len(prefix) :]) + 1))
            elif record.hint is not None:
                number = sympy.Integer if isinstance(record.hint, int) else sympy.Float
                self._hints[symbol] = env.backed_var_to_val[symbol] = number(record.hint)
        return unbound

    def _replay(self, graph: Graph, unbound: set[sympy.Symbol]) -> None:
        """Bind each data-dependent symbol where it first appears, and learn what the graph asserts of it."""
        for child in graph.subgraphs.values():
            self._replay(child, unbound)
        mentions: dict[int | None, set[sympy.Symbol]] = {}
        for node in graph.nodes:
            if node.value not in mentions:
                exprs = records.value_exprs(records.value_of(self._program, node))
                mentions[node.value] = {
                    self._expr.symbols[name] for e in exprs for name in expressions.atoms(e)
                }
            binds = node.op != "placeholder" or graph is self._program.graph
            if binds and not unbound.isdisjoint(mentions[node.value]):
                meta = self.meta(graph, node)
                find = symbolic_shapes._free_unbacked_symbols_with_path
                if bindings := find(meta["val"], (), shape_env=self._env, pending=unbound, simplify=True):
                    meta["unbacked_bindings"] = bindings
            if node.op == "aten._assert_scalar.default" and graph is self._program.graph:
                condition = self.argument(graph, node.args[0])
                if isinstance(condition, torch.SymBool):
                    self._env.guard_or_defer_runtime_assert(condition.node.expr, "")

    def _install_guards(self) -> None:
        """Programs derived from this one take their guards from the environment, by the symbols' sources."""
        inputs = records.user_inputs(self._program)
        for index, node in enumerate(inputs):
            leaf = sources.GetItemSource(sources.LocalSource("flat_args"), index)
            value = records.value_of(self._program, node)
            places: list[tuple[Expr, sources.Source]] = []
            if isinstance(value, records.Symbolic):
                places.append((value.expr, leaf))
            elif isinstance(value, TensorInfo):
                for dim, size in enumerate(value.sizes):
                    places.append(
                        (size, sources.TensorPropertySource(leaf, sources.TensorProperty.SIZE, dim))
                    )
            for size, source in places:
                if isinstance(size, str):
                    self._env.var_to_sources.setdefault(self._expr.symbols[size], []).append(source)
        for guard in self._program.guards:
            leaves = {
                f"x{i}": self.meta(self._program.graph, inputs[i])["val"] for i in expressions.atoms(guard)
            }
            # The source holds operators and numbers only. Deciding it on symbolic sizes records the guard.
            code = expressions.to_python(guard, "x{}".format)
            bool(eval(code, {**symbolic_shapes.SYMPY_INTERP, "math": math, **leaves}))

    def _infer(self, graph: Graph, node: Node) -> object:
        args = [self.argument(graph, arg) for arg in node.args]
        kwargs = {name: self.argument(graph, arg) for name, arg in node.kwargs}
        with self._mode, self._env.suppress_guards(), enable_python_dispatcher():
            return operators.resolve(node.op)(*args, **kwargs)

    def _has_hint(self, expr: Expr) -> bool:
        return all(self._expr.symbols[name] in self._hints for name in expressions.atoms(expr))

    def _number(self, expr: Expr, kind: str = "int") -> Any:
        if (expr, kind) not in self._numbers:
            wrapper, python_type = _KINDS[kind]
            made = self._expr(expr)
            hint = python_type(made.xreplace(self._hints)) if self._has_hint(expr) else None
            self._numbers[expr, kind] = wrapper(SymNode(made, self._env, python_type, hint))
        return self._numbers[expr, kind]

    def _sizes(self, exprs: tuple[Expr, ...]) -> list[Any]:
        return [expr if isinstance(expr, int) else self._number(expr) for expr in exprs]

    def _value(self, value: Value, name: str) -> object:
        if isinstance(value, TensorInfo):
            return self._tensor(value)
        if isinstance(value, records.Symbolic):
            return self._number(value.expr, value.kind)
        if isinstance(value, records.Group):
            items = [self._value(item, name) for item in value.items]
            return items if value.kind == "list" else tuple(items)
        if isinstance(value, records.WrapperInfo):
            outer, parts = value.outer, {part: self._value(item, name) for part, item in value.inner}
            geometry = self._sizes(outer.sizes), self._sizes(outer.strides)
            with self._mode:
                return wrappers.put_together(
                    value.cls, value.context, parts, dtype_of(outer.dtype), *geometry
                )
        if isinstance(value, records.Constant):
            return literals.from_arg(value.value)
        return CustomObjArgument(name, GENERATOR)

    def _tensor(self, info: TensorInfo) -> FakeTensor:
        sizes, strides, dtype = self._sizes(info.sizes), self._sizes(info.strides), dtype_of(info.dtype)
        if info.layout != "strided":
            meta = _sparse(info.layout, sizes, dtype)
        elif info.offset == 0:
            meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
        else:
            (offset,) = self._sizes((info.offset,))
            if self._has_hint(info.offset):
                reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
                length = torch.sym_max(offset + reach + 1, offset)
            else:
                length = _AMPLE
            meta = torch.empty(length, dtype=dtype, device="meta").as_strided(sizes, strides, offset).detach()
        return FakeTensor(self._mode, meta.requires_grad_(info.requires_grad), literals.device(info.device))


def _sparse(layout: str, sizes: list[Any], dtype: torch.dtype) -> torch.Tensor:
    if layout == "sparse_coo":
        return torch.empty(sizes, dtype=dtype, layout=torch.sparse_coo, device="meta")
    blocks = (1, 1) if layout in ("sparse_bsr", "sparse_bsc") else ()
    options = {"dtype": dtype, "layout": vars(torch)[layout], "device": "meta"}
    return torch.ops.aten._sparse_compressed_tensor_with_dims(0, 0, sizes, blocks, torch.int64, **options)
