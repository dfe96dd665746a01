"""Rules for operators and dtypes that the target lacks: replace them, or report them."""

from msgspec.structs import replace

from loader.records import Arg, Node, TensorInfo, map_arg, operands, references, tensor_infos
from loader.relocation.calls import packet
from loader.relocation.devices import HOST, kind
from loader.relocation.editing import Editor
from loader.relocation.portable import EQUIVALENTS
from loader.relocation.refusals import ABSENT_DTYPES, REFUSED_DTYPES


def _deciding(editor: Editor, node: Node) -> TensorInfo | None:
    """The tensor whose device picks the kernel."""
    infos = [info for info in map(editor.info, operands(node)) if info] or editor.job.results(node)
    return max(
        infos, key=lambda info: (info.layout != "strided", info.device not in ("cpu", HOST)), default=None
    )


def replace_vendor_ops(editor: Editor) -> None:
    job = editor.job
    if EQUIVALENTS.keys().isdisjoint(node.op for node in editor.graph.nodes):
        return
    users: dict[str, list[Node]] = {}
    for node in editor.graph.nodes:
        for name in operands(node):
            users.setdefault(name, []).append(node)
    returned = set(references([editor.graph.result]))
    dropped: set[str] = set()

    def visit(node: Node) -> Node | None:
        if node.op == "operator.getitem":
            return None if node.name in dropped else node
        home, equivalent = EQUIVALENTS[node.op]
        call, info = editor.call(node), _deciding(editor, node)
        if (
            not info
            or kind(job.target(info.device)) in (home, kind(info.device), "meta")
            or call["half_to_float"] is False
        ):
            return node
        results: dict[Arg, str | None] = dict(enumerate(equivalent(editor, call)))
        picks = (
            [(node, 0)]
            if editor.info(node.name)
            else [(user, user.args[-1]) for user in users.get(node.name, ())]
        )
        used = [(pick, index) for pick, index in picks if pick.name in users or pick.name in returned]
        if any(
            not results.get(index) or (pick is not node and pick.op != "operator.getitem")
            for pick, index in used
        ):
            job.block(f"{node.op} is used in a way that has no equivalent on {kind(job.target(info.device))}")
            editor.emitted.clear()
            return node
        dropped.update(pick.name for pick, _ in picks)
        for pick, index in used:
            results[index] = _take_place(editor, str(results[index]), pick, dropped)
        return None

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


def report_missing_kernels(editor: Editor) -> None:
    job, catalog = editor.job, editor.job.catalog
    targets = {kind(job.target(device)) for device in job.devices if job.changes_type(device)} - {"meta"}
    for value in job.program.values if editor.is_root else ():
        for info in tensor_infos(value):
            if info.dtype in ABSENT_DTYPES.get(target := kind(job.target(info.device)), ()):
                job.block(f"{target} has no {info.dtype} tensors")

    def visit(node: Node) -> Node:
        info, op = _deciding(editor, node), editor.call(node).op
        if info and job.changes_type(info.device) and (target := kind(job.target(info.device))) in targets:
            if not catalog.has_kernel(op, target, info.layout):
                job.block(f"{op} has no kernel for {target}")
            elif info.dtype in REFUSED_DTYPES.get((target, packet(op)), ()):
                job.block(f"{op} does not take {info.dtype} on {target}")
        return node

    def suspect(op: str) -> bool:
        doubts = (
            (t, packet(op)) in REFUSED_DTYPES or not catalog.has_kernel(op, t, "strided") for t in targets
        )
        return op.startswith("higher_order.") or any(doubts)

    editor.rewrite(visit, suspect)
