"""Rules that give a kernel its operands in a dtype and a layout that it takes."""

from msgspec.structs import replace

from loader.passes.calls import BoundCall, packet
from loader.passes.devices import refusals
from loader.passes.devices.mapping import kind
from loader.passes.editing import Editor
from loader.records import Arg, Group, Named, Node, TensorInfo, Value, map_arg, operands

_WIDENED = {name for _, name in refusals.REFUSED_DTYPES} | {*refusals.ONE_DTYPE, *refusals.ONE_DTYPE_ON_CPU}


def _widening(editor: Editor, call: BoundCall, target: str) -> dict[str, str]:
    """From each dtype that the target's kernel refuses in this call to a wider one that it takes."""
    name = packet(call.op)
    alike = refusals.ONE_DTYPE_ON_CPU if target == "cpu" else refusals.ONE_DTYPE
    infos = [editor.info(call[parameter]) for parameter in alike.get(name, ())]
    floating = {info.dtype for info in infos if info and "float" in info.dtype}
    if len(floating) > 1:
        refused = floating
    else:
        used = {info.dtype for info in map(editor.info, operands(call.node)) if info}
        refused = used.intersection(refusals.REFUSED_DTYPES.get((target, name), ()))
    return {dtype: wider for dtype in refused if (wider := refusals.wider(name, dtype))}


def _widened(value: Value, dtypes: dict[str, str]) -> Value:
    if isinstance(value, Group):
        return replace(value, items=tuple(_widened(item, dtypes) for item in value.items))
    if not isinstance(value, TensorInfo):
        return value
    # An FFT turns real numbers into complex ones of the same precision, or back.
    twins = {"float16": {"complex32": "complex64"}, "complex32": {"float16": "float32"}}
    for dtype in dtypes:
        dtypes = dtypes | twins.get(dtype, {})
    return replace(value, dtype=dtypes.get(value.dtype, value.dtype))


def widen_refused_dtypes(editor: Editor) -> None:
    """Compute in a wider dtype and round once, as the kernels that take half precision do themselves."""
    job = editor.job
    groups: dict[Arg, dict[str, str]] = {}

    def narrowed(node: Node, value: TensorInfo, dtypes: dict[str, str]) -> Node:
        wide = _widened(value, dtypes)
        return (
            node if wide == value else editor.become("to.dtype", editor.keep(node, wide), Named(value.dtype))
        )

    def visit(node: Node) -> Node:
        value, call, deciding = job.value(node), editor.call(node), editor.deciding(node)
        if node.op == "operator.getitem":
            if node.args[0] in groups and isinstance(value, TensorInfo):
                return narrowed(node, value, groups[node.args[0]])
            return node
        if not value or not deciding or not job.changes_type(deciding.device) or call.written():
            return node
        dtypes = _widening(editor, call, kind(job.target(deciding.device)))
        if not dtypes:
            return node

        def cast(arg: Arg) -> Arg:
            info = editor.info(arg)
            if not info or info.dtype not in dtypes:
                return arg
            return editor.emit("to.dtype", arg, Named(dtypes[info.dtype]), value=_widened(info, dtypes))

        node = replace(
            node,
            args=tuple(map_arg(arg, cast) for arg in node.args),
            kwargs=tuple((name, map_arg(arg, cast)) for name, arg in node.kwargs),
        )
        if isinstance(value, TensorInfo):
            return narrowed(node, value, dtypes)
        groups[node.name] = dtypes
        return replace(node, value=job.values.add(_widened(value, dtypes)))

    if any(map(job.changes_type, job.devices)) and not _WIDENED.isdisjoint(map(packet, editor.ops)):
        editor.rewrite(visit, lambda op: packet(op) in _WIDENED or op == "operator.getitem")


def make_operands_contiguous(editor: Editor) -> None:
    job = editor.job

    def visit(node: Node) -> Node:
        call = editor.call(node)
        for name in refusals.CONTIGUOUS_OPERANDS[packet(node.op)]:
            info, operand = editor.info(call[name]), call[name]
            if (
                not info
                or not job.is_foreign(info.device)
                or packet(editor.nodes[str(operand)].op) == "contiguous"
            ):
                continue
            # These kernels also take, and then return, the layout in which they are fastest.
            takes_channels_last = "batch_norm" in node.op or job.target(info.device) == "cpu"
            if takes_channels_last and name == "input" and len(info.sizes) == 4 and info.strides[1] == 1:
                call.set(name, editor.emit("contiguous", operand, memory_format=Named("channels_last")))
            else:
                call.set(name, editor.emit("contiguous", operand))
        return call.node

    editor.rewrite(visit, lambda op: packet(op) in refusals.CONTIGUOUS_OPERANDS)
