"""Rules for operators and dtypes that the target lacks: replace them, or report them."""

from msgspec.structs import replace

from loader.passes.calls import BoundCall, packet
from loader.passes.devices import refusals
from loader.passes.devices.mapping import kind
from loader.passes.devices.portable import EQUIVALENTS
from loader.passes.editing import Editor
from loader.records import Arg, Node, map_arg, operands, references, tensor_infos

# A vendor's kernel may refuse a size of 1, which a dynamic size can take.
_SMALLEST, _ORDINARY = 1, 8


def _runs(editor: Editor, call: BoundCall, device: str, dynamic_size: int) -> bool:
    tensors = {parameter.name: info for parameter, arg in call if (info := editor.info(arg))}
    return editor.job.catalog.can_run(call.op, device, tensors, dynamic_size)


def replace_vendor_ops(editor: Editor) -> None:
    job = editor.job
    homes: dict[str, str] = {}
    """For each node to replace, the device on which it may still run if it has no equivalent, or else ""."""

    def examine(node: Node) -> Node:
        call, info = editor.call(node), editor.deciding(node)
        if not info or call["half_to_float"] is False or (target := job.target(info.device)) == "meta":
            return node
        vendor, _ = EQUIVALENTS[node.op]
        if kind(target) not in (vendor, kind(info.device)):
            homes[node.name] = ""
        elif not _runs(editor, call, target, _SMALLEST):
            homes[node.name] = target
        return node

    editor.rewrite(examine, EQUIVALENTS.__contains__)
    if homes:
        _replace(editor, homes)


def _replace(editor: Editor, homes: dict[str, str]) -> None:
    users: dict[str, list[Node]] = {}
    for node in editor.graph.nodes:
        for name in operands(node):
            users.setdefault(name, []).append(node)
    needed = {*users, *references([editor.graph.result])}
    dropped: set[str] = set()

    def visit(node: Node) -> Node | None:
        if node.name not in homes:
            return None if node.name in dropped else node
        call = editor.call(node)
        _, equivalent = EQUIVALENTS[node.op]
        results: dict[Arg, str | None] = dict(enumerate(equivalent(editor, call)))
        # The nodes that stand for each result: the call itself if it has one, or else its getitems.
        picks: list[tuple[Node, Arg]] = [(node, 0)]
        if not editor.info(node.name):
            picks = [(user, user.args[-1]) for user in users.get(node.name, ())]
        used = [(pick, index) for pick, index in picks if pick.name in needed]
        if all(
            results.get(index) and (pick is node or pick.op == "operator.getitem") for pick, index in used
        ):
            dropped.update(pick.name for pick, _ in picks)
            for pick, index in used:
                results[index] = _take_place(editor, str(results[index]), pick, dropped)
            return None
        editor.emitted.clear()
        home, info = homes[node.name], editor.deciding(node)
        if info and not (home and _runs(editor, call, home, _ORDINARY)):
            target = home or kind(editor.job.target(info.device))
            editor.job.block(f"{node.op} is used in a way that has no equivalent on {target}")
        return node

    editor.rewrite(visit, lambda op: op in EQUIVALENTS or op == "operator.getitem")


def _take_place(editor: Editor, name: str, original: Node, taken: set[str]) -> str:
    """Give an emitted node the name and the recorded value of the node that it replaces."""
    if name in taken:
        name = editor.emit("alias", name)
    for position, node in enumerate(editor.emitted):
        args = tuple(map_arg(arg, lambda item: original.name if item == name else item) for arg in node.args)
        identity = {"name": original.name, "value": original.value} if node.name == name else {}
        editor.emitted[position] = replace(node, args=args, **identity)
    return original.name


def _refusal(editor: Editor, call: BoundCall, layout: str, target: str) -> str | None:
    """Why the call cannot run on another type of device."""
    # A name that ends in an underscore is the same kernel, working in place.
    key = target, packet(call.op).removesuffix("_")
    if not editor.job.catalog.has_kernel(call.op, target, layout):
        return f"has no kernel for {target}"
    for info in map(editor.info, operands(call.node)):
        if info and info.dtype in refusals.REFUSED_DTYPES.get(key, ()):
            editor.job.context.refused.add(info.dtype)
            return f"does not take {info.dtype} on {target}"
    if key in refusals.REFUSED_ARGUMENTS and (refused := refusals.REFUSED_ARGUMENTS[key](editor, call)):
        return f"does not take {refused} on {target}"
    return None


def report_missing_kernels(editor: Editor) -> None:
    job = editor.job
    targets = {kind(job.target(device)) for device in job.devices if job.changes_type(device)} - {"meta"}
    if editor.is_root and not targets.isdisjoint(refusals.ABSENT_DTYPES):
        for info in (info for value in job.program.values for info in tensor_infos(value)):
            target = kind(job.target(info.device))
            if info.dtype in refusals.ABSENT_DTYPES.get(target, ()):
                job.block(f"{target} has no {info.dtype} tensors", info.dtype)

    def visit(node: Node) -> Node:
        info, call = editor.deciding(node), editor.call(node)
        if not info or (target := job.target(info.device)) == "meta":
            return node
        if job.changes_type(info.device) and (reason := _refusal(editor, call, info.layout, kind(target))):
            job.block(f"{call.op} {reason}")
        elif packet(call.op) in refusals.PARTICULAR and not _runs(editor, call, target, _ORDINARY):
            job.block(f"{call.op} needs another kind of GPU than {target}")
        return node

    def is_suspect(op: str) -> bool:
        if packet(op) in refusals.PARTICULAR:
            return True
        keys = [(target, packet(op).removesuffix("_")) for target in targets]
        listed = any(key in refusals.REFUSED_DTYPES or key in refusals.REFUSED_ARGUMENTS for key in keys)
        doubtful = any(sparse or not job.catalog.has_kernel(op, target, "strided") for target in targets)
        return listed or doubtful or op.startswith("higher_order.")

    sparse = bool(targets) and any(i.layout != "strided" for v in job.program.values for i in tensor_infos(v))
    editor.rewrite(visit, is_suspect)
