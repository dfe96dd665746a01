"""Rules for moves between devices, and for what must stay on the host."""

from msgspec.structs import replace

from loader.passes.aliases import Aliases
from loader.passes.calls import packet
from loader.passes.devices.mapping import HOST, kind
from loader.passes.editing import Editor
from loader.records import Arg, Device, Node, TensorInfo, map_arg, operands

_TRANSFERS = ("to", "type_as", "prims.device_put")
# These accept operands on any two devices.
_ACROSS = (
    *_TRANSFERS,
    *"copy_ copy _foreach_copy_ _foreach_copy prims.copy_to operator.getitem".split(),
    *"view_as expand_as reshape_as broadcast_tensors atleast_1d atleast_2d atleast_3d".split(),
)
_HOST_PARAMETERS = ("batch_sizes", "tensor_indices_or_sections")
_HOST_RESULTS = {"_pack_padded_sequence": 1, "_pad_packed_sequence": 1}
_PINNING = ("cuda", "xpu", "mtia", "hpu", "npu", "mps")


def keep_copies(editor: Editor) -> None:
    target, merged = editor.job.target, {}
    if len(set(map(target, editor.job.devices))) == len(editor.job.devices):
        return
    ops = {op for op in editor.ops if packet(op) in _TRANSFERS}
    for position, node in enumerate(editor.graph.nodes):
        if node.op in ops and (call := editor.call(node))["copy"] is not True:
            source = call.first("self", "a")
            before, after = editor.info(source), editor.info(node.name)
            if before and after and before.device != after.device and before.dtype == after.dtype:
                if target(before.device) == target(after.device):
                    merged[node.name] = position, str(source), _same_layout(before, after)
    if not merged:
        return
    aliases = Aliases(editor.job, editor.graph, editor.is_root, separate=merged)

    def visit(node: Node) -> Node:
        if node.name not in merged:
            return node
        position, source, same_layout = merged[node.name]
        old, new = aliases[source], aliases[node.name]
        is_written_later = max(old.last_write, new.last_write) >= position
        if same_layout and not is_written_later and not (old.visible and new.visible):
            aliases.join(node.name, source)
            return node
        layout = editor.call(node)["memory_format"]
        return editor.become("clone", source, **({"memory_format": layout} if layout else {}))

    editor.rewrite(visit, ops.__contains__)


def _same_layout(a: TensorInfo, b: TensorInfo) -> bool:
    return all(size == 1 or x == y for size, x, y in zip(a.sizes, a.strides, b.strides, strict=False))


def _takes(editor: Editor, op: str, *parameters: str) -> bool:
    schema = editor.job.catalog.schema(op)
    return schema is not None and not schema.positions.keys().isdisjoint(parameters)


def wait_for_host_copies(editor: Editor) -> None:
    target = editor.job.target

    def visit(node: Node) -> Node:
        call = editor.call(node)
        before, after = editor.info(call.first("src", "self", "a")), editor.info(node.name)
        if call["non_blocking"] is True and before and after and kind(after.device) != "cpu":
            if target(after.device) == "cpu" != target(before.device):
                call.set("non_blocking", False)
        return call.node

    editor.rewrite(visit, lambda op: _takes(editor, op, "non_blocking"))


def feed_from_host(editor: Editor) -> None:
    job = editor.job
    if not any(map(job.leaves_host, job.devices)):
        return

    def to_host(arg: Arg) -> Arg:
        info = editor.info(arg)
        if info is None or not job.leaves_host(info.device):
            return arg
        return editor.emit("_to_copy", arg, device=Device(HOST), value=replace(info, device=HOST))

    def visit(node: Node) -> Node:
        call = editor.call(node)
        names = [name for name in _HOST_PARAMETERS if name in call]
        if packet(call.op) == "_pack_padded_sequence":
            names.append("lengths")
        # Scalars and indices on the CPU may meet tensors of any device; on another device they may not.
        targets = {job.target(info.device) for info in map(editor.info, operands(node)) if info}
        if len(targets) > 1 and packet(call.op) not in _ACROSS:
            names = [parameter.name for parameter, _ in call if not parameter.written]
        for name in names:
            if (moved := map_arg(call[name], to_host)) != call[name]:
                call.set(name, moved)
        return call.node

    editor.rewrite(visit, lambda op: len(job.devices) > 1 or _takes(editor, op, "lengths", *_HOST_PARAMETERS))


def fetch_from_host(editor: Editor) -> None:
    job = editor.job
    if not any(map(job.leaves_host, job.devices)):
        return

    def is_host_result(node: Node) -> bool:
        if node.op == "operator.getitem":
            group, index = node.args
            return type(group) is str and _HOST_RESULTS.get(packet(editor.nodes[group].op), -1) == index
        # With neither a tensor nor a device to go by, an operator answers on the CPU.
        return packet(node.op) == "_shape_as_tensor" or not any(map(editor.info, operands(node)))

    def visit(node: Node) -> Node:
        info = editor.info(node.name)
        if info is None or not job.leaves_host(info.device) or not is_host_result(node):
            return node
        on_host = editor.keep(node, replace(info, device=HOST))
        return editor.become("_to_copy", on_host, device=Device(info.device))

    def wanted(op: str) -> bool:
        schema = job.catalog.schema(op)
        blind = schema and not any("Tensor" in p.type or "Device" in p.type for p in schema.parameters)
        return bool(blind) or op in ("operator.getitem", "aten._shape_as_tensor.default")

    editor.rewrite(visit, wanted)


def drop_pinning(editor: Editor) -> None:
    job = editor.job
    moved = any(job.target(device) != device for device in job.devices)

    def visit(node: Node) -> Node:
        call, info = editor.call(node), editor.info(node.name)
        pins = packet(node.op) in ("pin_memory", "_pin_memory")
        if not pins and call["pin_memory"] is not True:
            return node
        useful = any(kind(job.target(d)) in _PINNING for d in job.devices) if moved else job.catalog.can_pin()
        if useful and info and job.target(info.device) == "cpu":
            return node
        if pins:
            return editor.become("clone", call["self"])
        call.set("pin_memory", False)
        return call.node

    editor.rewrite(visit, lambda op: "pin_memory" in op or _takes(editor, op, "pin_memory"))
