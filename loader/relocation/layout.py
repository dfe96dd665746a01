"""The rule for kernels that return other strides on the target than the trace saw."""

import math

from msgspec.structs import replace

from loader.records import Call as Expression
from loader.records import Expr, Graph, Named, Node, TensorInfo, graphs, operands, references
from loader.relocation.aliases import Aliases, subgraphs_of
from loader.relocation.calls import packet
from loader.relocation.editing import Editor, Job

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
    "mm addmm bmm baddbmm embedding layer_norm native_layer_norm _softmax _log_softmax".split()
)
# and these, like views, pointwise operators and factories, derive their strides from their operands alike.
_ALIKE = frozenset(
    """linear matmul einsum clone cat stack softmax log_softmax sum mean amax amin lift_fresh_copy repeat
    tril triu where masked_fill index_put slice_scatter select_scatter copy operator.getitem""".split()
)


def _is_exact(node: Node) -> bool:
    # A custom kernel may assume the layout that it was traced with.
    custom = node.op.count(".") == 2 and not node.op.startswith(("aten.", "prims.", "export."))
    wrapped = node.op.startswith(("higher_order.auto_functionalized", "higher_order.with_effects"))
    return (
        custom
        or wrapped
        or packet(node.op) in _EXACT
        or node.op in ("aten.view.dtype", "aten.view_copy.dtype")
    )


def _minds_layout(graph: Graph) -> bool:
    kinds = {node.op: node for g in graphs(graph) for node in g.nodes}
    return any(packet(op) in _SENSITIVE or _is_exact(node) for op, node in kinds.items())


def _may_differ(op: str, job: Job) -> bool:
    schema = job.catalog.schema(op)
    if schema is None:
        return op == "higher_order.flex_attention"
    known = schema.pointwise or schema.returns_alias or "device" in schema.positions
    return not known and packet(op) not in _ALIKE and packet(op) not in _CONTIGUOUS


def _needing_recorded_layout(editor: Editor, aliases: Aliases) -> set[str]:
    """The memory for which it is not enough to turn views into reshapes."""
    names = [] if editor.is_root else references([editor.graph.result])
    kinds = {node.op: node for node in editor.graph.nodes}
    exact = {op for op, node in kinds.items() if _is_exact(node)}
    sensitive = {op for op in kinds if packet(op) in _SENSITIVE}
    for position, node in enumerate(editor.graph.nodes):
        if node.op in exact:
            names += operands(node)
        elif node.op in sensitive:
            names += [
                n
                for n in references(node.args[:1])
                if aliases[n].last_write > position or aliases[n].outputs > 1
            ]
        elif node.op.startswith("higher_order."):
            if any(map(_minds_layout, subgraphs_of(node, editor.graph, editor.nodes).values())):
                names += operands(node)
    return set(map(aliases.root, names))


def keep_views_valid(editor: Editor) -> None:
    job = editor.job
    changing = {device for device in job.devices if job.changes_type(device) and job.target(device) != "meta"}
    sources = {op for op in {node.op for node in editor.graph.nodes} if changing and _may_differ(op, job)}
    if not sources or (editor.is_root and not _minds_layout(editor.graph)):
        return
    aliases = Aliases(job, editor.graph, editor.is_root)
    needy = _needing_recorded_layout(editor, aliases)
    uncertain: set[str] = set()

    def visit(node: Node) -> Node:
        shared = aliases.sources.get(node.name)
        if node.op not in sources and uncertain.isdisjoint(operands(node) if shared is None else shared):
            return node
        results = job.results(node)
        flat = (
            results
            and shared is None
            and all(len(info.sizes) < 2 or info.device not in changing for info in results)
        )
        if flat or packet(node.op) in _CONTIGUOUS or _is_made_contiguous(node, editor):
            return node
        info = editor.info(node.name)
        if (
            info
            and info.layout == "strided"
            and _is_first(shared, editor)
            and aliases.root(node.name) in needy
        ):
            return _restore(node, info, editor)
        uncertain.add(node.name)
        return replace(node, op=_RELAXED[node.op]) if node.op in _RELAXED else node

    editor.rewrite(visit)


def _is_first(shared: list[str] | None, editor: Editor) -> bool:
    """Whether this is the first tensor in its memory whose layout was recorded."""
    return shared is None or any(editor.job.value(editor.nodes[name]) is None for name in shared)


def _is_made_contiguous(node: Node, editor: Editor) -> bool:
    return packet(node.op) in ("contiguous", "clone") and editor.call(node)["memory_format"] == Named(
        "contiguous_format"
    )


def _restore(node: Node, info: TensorInfo, editor: Editor) -> Node:
    """``contiguous`` in the recorded order of dimensions, which copies only if the strides are not those."""
    order = sorted(range(len(info.sizes)), key=lambda dim: -_magnitude(info.strides[dim], editor.job))
    result = editor.keep(node)
    if order == sorted(order):
        return editor.become("contiguous", result)
    dense = editor.emit("contiguous", editor.emit("permute", result, order))
    return editor.become("permute", dense, [order.index(dim) for dim in range(len(order))])


def _magnitude(stride: Expr, job: Job) -> float:
    """Enough of a stride's value to order dimensions by. A stride is a product of sizes."""
    if isinstance(stride, str):
        return job.program.symbols[stride].hint or 2
    if not isinstance(stride, Expression):
        return stride
    args = [_magnitude(arg, job) for arg in stride.args] or [1]
    if stride.function == "Pow":
        return args[0] ** min(max(args[1], 0), 8)
    if stride.function in ("FloorDiv", "CleanDiv"):
        return args[0] // (args[1] or 1)
    if stride.function in ("Add", "Mul"):
        return sum(args) if stride.function == "Add" else math.prod(args)
    return min(args) if stride.function == "Min" else max(args)
