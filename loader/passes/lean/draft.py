"""A graph on its way to a lean function, and what holds for every call that is like the one that was watched."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from loader.format import expressions
from loader.format.dtypes import ITEMSIZE, row_major
from loader.passes.aliases import Aliases, may_alias
from loader.passes.calls import BoundCall, Catalog, aten, packet
from loader.passes.devices import layout
from loader.passes.editing import Context, Editor, Job
from loader.passes.flat import (
    BATCH_NORM_IN_PLACE,
    PUT_SLICE,
    SAFE_SOFTMAX,
    WITH_STRIDES,
    Flat,
    substitute,
    substituted,
)
from loader.records import (
    Arg,
    Device,
    Named,
    Node,
    Program,
    TensorInfo,
    fetched,
    operands,
    references,
    value_exprs,
    value_of,
)

Number = int | float | bool
Kind = Literal["input", "pure", "effect", "opaque"]
"""A pure call may be repeated or left out. One with an effect writes or draws. An opaque one might do anything."""

SIZE_QUERIES = ("aten.sym_size.int", "aten.sym_numel.default")
_ARITHMETIC = ("operator.", "math.", "builtins.", "torch.", "symbolic.")
# Data decides the sizes of their results too, though they lack the tags. Export hides that where a model pins a size.
_COMPOSITES_BY_DATA = frozenset(
    f"aten.{name}"
    for name in """where.default nonzero_numpy.default argwhere.default repeat_interleave.self_Tensor
    repeat_interleave.Tensor one_hot.default tensor_split.tensor_indices_or_sections narrow.Tensor
    _pack_padded_sequence.default _pad_packed_sequence.default""".split()
)
_BY_DATA = frozenset(("dynamic_output_shape", "data_dependent_output"))
_TRANSFERS = ("aten.to.", "aten._to_copy.", "aten.copy_.", "aten.copy.")
_SWITCHED_OFF = (False, 0)


class Seen(Struct):
    """What a node returned. The sizes and strides are numbers."""

    info: TensorInfo | None = None
    number: Number | None = None
    is_operand: bool = False
    """It is the very object that the first operand is."""
    shares_memory: bool = False
    """With any operand. Some operators return theirs and do not declare it."""
    shift: int | None = None
    """If it lies in the first operand's storage: how many elements after that operand."""
    is_native_convolution: bool = False
    """torch chose its own kernel for two dimensions, and no library's."""


class Same(Struct):
    """In place of a node: what its users get instead."""

    arg: Arg


class Draft:
    """Dtypes and devices are those of the watched call. So are the sizes, or the number, of the ``fixed`` nodes.

    ``varying`` names the inputs whose sizes and strides may differ in other calls.
    """

    def __init__(
        self, program: Program, flat: Flat, seen: dict[str, Seen], varying: Collection[str], catalog: Catalog
    ) -> None:
        self.flat, self.graph, self.catalog = flat, flat.graph, catalog
        self.nodes = {node.name: node for node in flat.graph.nodes}
        self.seen = {name: Seen() for name in self.nodes.keys() - seen.keys()} | seen
        self._job = Job(program, Context(None, catalog))
        self._editor = Editor(self._job, flat.graph, {}, is_root=True)
        self._kinds: dict[str, Kind | None] = {}
        self._by_data: dict[int | None, bool] = {}
        self._emitted: list[Node] = []
        self.fixed = {name for name in flat.given if seen[name].info and name not in varying}
        self.uncertain: set[str] = set()
        """Nodes whose strides a kernel was free to choose. It may choose others once a setting has changed."""
        for node in flat.graph.nodes:
            if self._is_fixed(node):
                self.fixed.add(node.name)
                if self._is_uncertain(node):
                    self.uncertain.add(node.name)
        used = {name for node in flat.graph.nodes for name in operands(node)}
        used.update(references([flat.graph.result]))
        # The graph runs these for no result, and so perhaps for an error.
        self._checks = {
            node.name
            for node in flat.graph.nodes
            if node.name not in used and not may_alias(node.op, catalog)
        }

    def kind(self, node: Node) -> Kind:
        if node.op not in self._kinds:
            self._kinds[node.op] = self._kind_of(node.op)
        if kind := self._kinds[node.op]:
            return kind
        call = self.call(node)
        draws = call.schema is not None and "nondeterministic_seeded" in call.schema.tags
        return "effect" if call.written() or (draws and not draws_nothing(call)) else "pure"

    def _kind_of(self, op: str) -> Kind | None:
        """None if the arguments decide."""
        if op in ("placeholder", "get_attr"):
            return "input"
        if op in (BATCH_NORM_IN_PLACE, PUT_SLICE):
            return "effect"
        if op.startswith(_ARITHMETIC) or op in (SAFE_SOFTMAX, WITH_STRIDES):
            return "pure"
        schema = self.catalog.schema(op)
        if schema is None or not op.startswith("aten."):
            return "opaque"
        # These update statistics, and nothing in their schemas says so.
        if packet(op).startswith(("batch_norm_update_stats", "batch_norm_gather_stats")):
            return "opaque"
        if any(parameter.written for parameter in schema.parameters):
            return "effect"
        return (
            None if "nondeterministic_seeded" in schema.tags or "running_mean" in schema.positions else "pure"
        )

    def _is_fixed(self, node: Node) -> bool:
        if node.op == "placeholder":
            return False
        if node.op == "get_attr":
            return fetched(node) in self.graph.subgraphs
        if not self.fixed.issuperset(operands(node)) or self._has_size_from_data(node):
            return False
        seen, schema = self.seen[node.name], self.catalog.schema(node.op)
        if seen.number is not None:
            # A size that data or a custom operator chose is asked for in order to check it.
            if node.op in SIZE_QUERIES:
                return self.kind(self._maker(str(node.args[0]))) != "opaque"
            return node.op.startswith(_ARITHMETIC) and node.op != "operator.getitem"
        if node.op in _COMPOSITES_BY_DATA:
            return False
        if node.op == "aten.index.Tensor":
            indices = filter(None, map(self.info, operands(node)[1:]))
            return all(index.dtype not in ("bool", "uint8") for index in indices)
        if self.kind(node) == "opaque" and value_of(self._job.program, node) is None:
            return False
        return schema is None or schema.tags.isdisjoint(_BY_DATA)

    def _is_uncertain(self, node: Node) -> bool:
        if self.kind(node) == "opaque":
            return True
        if self.uncertain.isdisjoint(operands(node)):
            return layout.may_differ(node.op, self._job) and not layout.is_settled(self._editor, node)
        return not layout.is_settled(self._editor, node)

    def _has_size_from_data(self, node: Node) -> bool:
        if node.value not in self._by_data:
            program = self._job.program
            symbols = {s for e in value_exprs(value_of(program, node)) for s in expressions.atoms(e)}
            self._by_data[node.value] = any(program.symbols[symbol].hint is None for symbol in symbols)
        return self._by_data[node.value]

    def _maker(self, name: str) -> Node:
        node = self.nodes[name]
        return self._maker(str(node.args[0])) if node.op == "operator.getitem" else node

    def call(self, node: Node) -> BoundCall:
        return BoundCall(node, self.catalog)

    def info(self, arg: Arg) -> TensorInfo | None:
        return self.seen[arg].info if type(arg) is str and arg in self.seen else None

    def made_by(self, arg: Arg, *ops: str) -> BoundCall | None:
        """The call that gives the argument, if it is to one of these operators."""
        node = self.nodes.get(arg) if type(arg) is str else None
        return self.call(node) if node and node.op in ops else None

    def users(self, nodes: Sequence[Node]) -> dict[str, list[Node]]:
        """The graph's result counts as a node whose operator is ``output``."""
        found: dict[str, list[Node]] = defaultdict(list)
        for node in (*nodes, Node("", "output", (self.graph.result,))):
            for name in operands(node):
                found[name].append(node)
        return found

    def needed(self, nodes: Sequence[Node]) -> list[Node]:
        """Without the pure calls whose users have all gone."""
        names = set(references([self.graph.result]))
        kept = []
        for node in reversed(nodes):
            if node.name in names or node.name in self._checks or self.kind(node) != "pure":
                names.update(operands(node))
                kept.append(node)
        return kept[::-1]

    def prune(self) -> None:
        self.graph = replace(self.graph, nodes=tuple(self.needed(self.graph.nodes)))

    def memory(self) -> Aliases:
        """What an opaque call has seen counts as external and as written, as do all inputs once one is written."""
        nodes = [replace(node, value=None) if node.value is not None else node for node in self.graph.nodes]
        converted = {node.name for node in nodes if self._converts(node)}
        aliases = Aliases(self._job, replace(self.graph, nodes=tuple(nodes)), False, converted, apart=True)
        for position, node in enumerate(nodes):
            is_opaque = self.kind(node) == "opaque"
            is_undeclared = self.seen[node.name].shares_memory and node.name not in aliases.sources
            # The results of one call may overlap each other.
            if is_opaque or is_undeclared or node.op in (WITH_STRIDES, "operator.getitem"):
                for name in operands(node):
                    aliases.join(node.name, name)
            if is_opaque:
                aliases[node.name].external, aliases[node.name].last_write = True, position
            elif node.op.startswith(_TRANSFERS) and self.call(node)["non_blocking"]:
                # The copy may still be under way when the next node runs.
                for name in (node.name, *operands(node)):
                    aliases[name].external = True
        return aliases

    def _converts(self, node: Node) -> bool:
        if not node.op.startswith(("aten.to.", "aten.type_as.")):
            return False
        before, after = self.info(node.args[0]), self.info(node.name)
        return bool(before and after and (before.dtype, before.device) != (after.dtype, after.device))

    def rewrite(self, visit: Callable[[Node], Node | Same | None]) -> None:
        """Replace each call by what ``visit`` emits, and then what it returns. None drops the call."""
        nodes: list[Node] = []
        renamed: dict[str, Arg] = {}
        for node in self.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                nodes.append(node)
                continue
            if renamed and not renamed.keys().isdisjoint(operands(node)):
                node = substitute(node, renamed)
            result = visit(node)
            if self._emitted:
                nodes += self._emitted
                self._emitted = []
            if isinstance(result, Same):
                renamed[node.name] = result.arg
            elif result:
                nodes.append(result)
                self.nodes[node.name] = result
        self.graph = replace(self.graph, nodes=tuple(nodes), result=substituted(self.graph.result, renamed))

    def emit(self, op: str, *args: Arg, seen: Seen, fixed: bool, **kwargs: Arg) -> str:
        name = f"#{len(self.nodes)}"
        self.nodes[name] = Node(name, op, args, kwargs=tuple(kwargs.items()))
        self._emitted.append(self.nodes[name])
        self.seen[name] = seen
        if fixed:
            self.fixed.add(name)
        return name

    def scalar(self, number: Arg, dtype: str) -> str:
        """Emit the number as a tensor on the CPU."""
        seen = Seen(TensorInfo(dtype, "cpu", (), ()))
        return self.emit(
            "aten.scalar_tensor.default",
            number,
            dtype=Named(dtype),
            device=Device("cpu"),
            seen=seen,
            fixed=True,
        )

    def in_place_form(self, node: Node) -> str | None:
        """The operator that writes the node's result to its first operand."""
        schema = self.catalog.schema(node.op)
        if schema is None or not node.op.startswith("aten.") or may_alias(node.op, self.catalog):
            return None
        op = f"aten.{packet(node.op)}_.{node.op.rpartition('.')[2]}"
        # This one alone would round the number to a half-precision operand's dtype.
        if op == "aten.mul_.Scalar":
            return "aten.mul_.Tensor"
        other = self.catalog.schema(op)
        return op if other and other.positions == schema.positions else None


class Sharing:
    """The questions that passes ask about memory."""

    def __init__(self, draft: Draft) -> None:
        self.aliases = aliases = draft.memory()
        memories = (aliases[node.name] for node in draft.graph.nodes)
        # The caller's tensors and the weights may overlap in any way.
        self._external_is_written = any(memory.external and memory.last_write >= 0 for memory in memories)

    def may_change(self, name: str) -> bool:
        memory = self.aliases[name]
        return memory.last_write >= 0 or (memory.external and self._external_is_written)

    def is_returned(self, name: str) -> bool:
        return self.aliases[name].outputs > 0

    def is_exposed(self, name: str) -> bool:
        """Whether the caller gets two tensors in this memory, and can tell how they are related."""
        memory = self.aliases[name]
        return memory.outputs + memory.external > 1


def draws_nothing(call: BoundCall) -> bool:
    """Dropout that is switched off, also as a part of attention."""
    name = packet(call.op)
    if name.endswith("dropout"):
        return name != "native_dropout" and (call["train"] is False or call["p"] in _SWITCHED_OFF)
    return "attention" in name and "dropout_p" in call and call["dropout_p"] in _SWITCHED_OFF


def become(node: Node, op: str, *args: Arg, **kwargs: Arg) -> Node:
    return Node(node.name, aten(op), args, kwargs=tuple(kwargs.items()))


def is_alike(a: TensorInfo, b: TensorInfo) -> bool:
    """Whether no kernel could tell them apart, but by their addresses."""
    return (a.dtype, a.device, a.sizes, a.strides) == (b.dtype, b.device, b.sizes, b.strides)


def has_usual_kernels(info: TensorInfo) -> bool:
    """On other devices, ``linear`` and the like may have kernels of their own."""
    return info.device.partition(":")[0] in ("cpu", "cuda")


def is_row_major(info: TensorInfo) -> bool:
    """Also in the dimensions of size 1, by whose strides kernels sometimes choose."""
    return info.strides == row_major(numbers(info.sizes))


def numbers(values: tuple[object, ...]) -> tuple[int, ...]:
    """The sizes or strides of a tensor that was seen."""
    return cast(tuple[int, ...], values)


def nbytes(info: TensorInfo) -> int:
    return math.prod(numbers(info.sizes)) * ITEMSIZE.get(info.dtype, 1)
