"""The rule for kernels that return other strides on the target than the trace saw."""

import math
from collections.abc import Mapping
from typing import TypeGuard

from msgspec.structs import replace

from loader.format.dtypes import is_dense
from loader.format.expressions import Fold
from loader.passes.aliases import Aliases, may_alias, subgraphs_of
from loader.passes.calls import packet
from loader.passes.devices.refusals import CONTIGUOUS_OPERANDS
from loader.passes.editing import Editor, Job
from loader.records import (
    Call,
    Expr,
    Graph,
    Named,
    Node,
    Symbol,
    TensorInfo,
    Value,
    graphs,
    operands,
    references,
)

_RELAXED = {
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
    "aten.view_as.default": "aten.reshape_as.default",
}
# Whether these return a view or a copy, or work at all, depends on the strides.
_SENSITIVE = frozenset("view _unsafe_view view_as reshape reshape_as flatten ravel contiguous".split())
# These read the strides themselves.
_EXACT = frozenset(
    """as_strided as_strided_ as_strided_copy as_strided_scatter _reshape_alias _reshape_alias_copy
    view_as_complex view_as_complex_copy resize_ resize resize_as_ set_ sym_stride sym_storage_offset
    sym_is_contiguous prims.as_strided prims.as_strided_scatter prims.collapse_view""".split()
)
# On every device these return contiguous results,
_CONTIGUOUS = frozenset(
    "mm addmm bmm baddbmm linear embedding layer_norm native_layer_norm _softmax _log_softmax".split()
)
# and these, like views, pointwise operators and factories, derive their strides from their operands alike.
_ALIKE = frozenset(
    """matmul einsum clone cat stack softmax log_softmax sum mean amax amin lift_fresh_copy repeat
    tril triu where masked_fill index_put slice_scatter select_scatter copy operator.getitem""".split()
)


def reads_own_strides(op: str) -> bool:
    """Whether the operator goes by the strides or the offset of its first operand."""
    return packet(op) in _EXACT or op in ("aten.view.dtype", "aten.view_copy.dtype")


def reads_strides(op: str) -> bool:
    """Whether the operator may compute something else, without an error, from an operand in another layout."""
    # A custom kernel may assume the layout that it was traced with.
    custom = op.count(".") == 2 and not op.startswith(("aten.", "prims.", "export.", "loader."))
    wrapped = op.startswith(("higher_order.auto_functionalized", "higher_order.with_effects"))
    return custom or wrapped or reads_own_strides(op)


def needs_strides(op: str) -> bool:
    """Whether the operator may fail or go wrong if an operand lacks the recorded layout."""
    fused = packet(op).startswith("_scaled_dot_product_")
    return op in _RELAXED or reads_strides(op) or fused or packet(op) in CONTIGUOUS_OPERANDS


def _minds_layout(graph: Graph) -> bool:
    ops = {node.op for inner in graphs(graph) for node in inner.nodes}
    return any(packet(op) in _SENSITIVE or reads_strides(op) for op in ops)


def may_differ(op: str, job: Job) -> bool:
    schema = job.catalog.schema(op)
    if schema is None:
        return op == "higher_order.flex_attention"
    known = schema.pointwise or schema.returns_alias or "device" in schema.positions
    return not known and packet(op) not in _ALIKE and packet(op) not in _CONTIGUOUS


def is_settled(editor: Editor, node: Node) -> bool:
    """Whether the node's result has the recorded strides, whatever its kernel and its operands' strides."""
    name = packet(node.op)
    if name in _CONTIGUOUS:
        return True
    if name in ("contiguous", "clone") and editor.call(node)["memory_format"] == Named("contiguous_format"):
        return True
    results = editor.job.results(node)
    is_flat = bool(results) and all(len(info.sizes) < 2 for info in results)
    return is_flat and not may_alias(node.op, editor.job.catalog)


def _needing_recorded_layout(editor: Editor, aliases: Aliases) -> set[str]:
    """The memory for which it is not enough to turn views into reshapes."""
    names = [] if editor.is_root else references([editor.graph.result])
    exact = set(filter(reads_strides, editor.ops))
    sensitive = {op for op in editor.ops if packet(op) in _SENSITIVE}
    for position, node in enumerate(editor.graph.nodes):
        if node.op in exact:
            names += operands(node)
        elif node.op in sensitive:
            for name in references(node.args[:1]):
                if aliases[name].last_write > position or aliases[name].outputs > 1:
                    names.append(name)
        elif node.op.startswith("higher_order."):
            if any(map(_minds_layout, subgraphs_of(node, editor.graph, editor.nodes).values())):
                names += operands(node)
    return set(map(aliases.root, names))


def _uncertain_devices(job: Job) -> set[str]:
    """The recorded devices whose kernels may now return other strides than the trace saw."""
    devices = set(filter(job.is_foreign, job.devices))
    if job.context.purpose != "file":
        # Fake kernels get the layout of channels-last results wrong, even for the machine that they run on.
        for info in filter(_is_channels_last, job.program.values):
            if job.target(info.device) == "cpu":
                devices.add(info.device)
    return devices


def keep_views_valid(editor: Editor) -> None:
    """Follow each tensor whose strides are uncertain through the graph.

    A view of one becomes a reshape. Where that is not enough, the tensor gets its recorded layout back as soon as it
    is made, and is then certain again.
    """
    job = editor.job
    devices = _uncertain_devices(job)
    kernels = {op for op in editor.ops if may_differ(op, job)} if devices else set()
    if not kernels or (editor.is_root and not _minds_layout(editor.graph)):
        return
    aliases = Aliases(job, editor.graph, editor.is_root) if _can_tell_copies(editor) else None
    exact_memory = _needing_recorded_layout(editor, aliases) if aliases else set()
    uncertain: set[str] = set()

    def visit(node: Node) -> Node:
        starts_here = node.op in kernels and any(info.device in devices for info in job.results(node))
        if (not starts_here and uncertain.isdisjoint(operands(node))) or is_settled(editor, node):
            return node
        info = editor.info(node.name)
        if aliases and aliases.root(node.name) in exact_memory and info and info.layout == "strided":
            if _is_first(aliases.sources.get(node.name), editor):
                return _restore(node, info, editor)
        uncertain.add(node.name)
        return replace(node, op=_RELAXED[node.op]) if node.op in _RELAXED else node

    editor.rewrite(visit)


def _is_channels_last(value: Value) -> TypeGuard[TensorInfo]:
    return type(value) is TensorInfo and len(value.strides) > 3 and value.strides[1] == 1 != value.strides[-1]


def _can_tell_copies(editor: Editor) -> bool:
    """Whether anything could tell a view from a copy. Where nothing can, a load is spared the alias analysis."""
    if not editor.is_root or editor.graph.subgraphs or len(references([editor.graph.result])) > 1:
        return True
    schemas = filter(None, map(editor.job.catalog.schema, editor.ops))
    writes = any(parameter.written for schema in schemas for parameter in schema.parameters)
    return writes or any(map(reads_strides, editor.ops))


def _is_first(shared: list[str] | None, editor: Editor) -> bool:
    """Whether this is the first tensor in its memory whose layout was recorded."""
    return shared is None or any(editor.job.value(editor.nodes[name]) is None for name in shared)


def _restore(node: Node, info: TensorInfo, editor: Editor) -> Node:
    """``contiguous`` in the recorded order of dimensions, which copies only if the strides are not those."""
    order = dimension_order(info, editor.job.program.symbols)
    result = editor.keep(node)
    if order == sorted(order):
        return editor.become("contiguous", result)
    dense = editor.emit("contiguous", editor.emit("permute", result, order))
    return editor.become("permute", dense, [order.index(dim) for dim in range(len(order))])


def dimension_order(info: TensorInfo, symbols: Mapping[str, Symbol]) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(info.sizes)), key=lambda dim: -magnitude(info.strides[dim], symbols))


def copy_of(info: TensorInfo, symbols: Mapping[str, Symbol]) -> TensorInfo:
    """A copy keeps the order of dimensions, and closes the gaps."""
    sizes = [int(magnitude(size, symbols)) for size in info.sizes]
    if info.layout != "strided" or 0 in sizes:
        return replace(info, offset=0)
    if is_dense(sizes, [int(magnitude(stride, symbols)) for stride in info.strides]):
        return replace(info, offset=0)
    strides: list[Expr] = list(info.strides)
    step: Expr = 1
    for dim in reversed(dimension_order(info, symbols)):
        strides[dim], size = step, info.sizes[dim]
        step = step * size if isinstance(step, int) and isinstance(size, int) else Call("Mul", (step, size))
    return replace(info, strides=tuple(strides), offset=0)


def magnitude(size: Expr, symbols: Mapping[str, Symbol]) -> float:
    """Enough of a size's or a stride's value to order dimensions by. A stride is a product of sizes."""
    if isinstance(size, int):
        return size

    def of_atom(atom: int | str) -> float:
        return atom if isinstance(atom, int) else symbols[atom].hint or 2

    return Fold(of_atom, _combine)(size)


def _combine(call: Call, args: list[float]) -> float:
    args = args or [1]
    if call.function == "Pow":
        return args[0] ** min(max(args[1], 0), 8)
    if call.function in ("FloorDiv", "CleanDiv"):
        return args[0] // (args[1] or 1)
    if call.function in ("Add", "Mul"):
        return sum(args) if call.function == "Add" else math.prod(args)
    return min(args) if call.function == "Min" else max(args)
