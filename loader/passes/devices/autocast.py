"""Rules that keep the dtypes of an autocast region, though each device type has its own casting policy."""

from collections.abc import Mapping

from msgspec.structs import replace

from loader.passes.aliases import subgraphs_of
from loader.passes.devices.mapping import kind
from loader.passes.editing import Editor
from loader.records import Arg, Graph, Named, Node, Text, graphs, map_arg

REGION = "higher_order.wrap_with_autocast"
_CASTABLE = ("float16", "bfloat16", "float32")


def _settings(node: Node) -> tuple[str, str, bool] | None:
    match node:
        case Node(op="higher_order.wrap_with_autocast", args=(Text(device), dtype, enabled, *_)):
            default = "bfloat16" if device == "cpu" else "float16"
            return kind(device), dtype.name if isinstance(dtype, Named) else default, bool(enabled)
    return None


def scopes(editor: Editor) -> dict[str, Mapping[str, str]]:
    """For each subgraph that is an autocast region, the autocasting that is on inside it."""
    found: dict[str, Mapping[str, str]] = {}
    if REGION not in editor.ops:
        return found
    for node in editor.graph.nodes:
        if settings := _settings(node):
            device, dtype, enabled = settings
            scope = {d: t for d, t in editor.autocast.items() if d != device}
            if enabled:
                scope[device] = dtype
            found.update(dict.fromkeys(subgraphs_of(node, editor.graph, editor.nodes), scope))
    return found


def map_regions(editor: Editor) -> None:
    job = editor.job

    def devices_in(graph: Graph) -> set[str]:
        return {info.device for g in graphs(graph) for node in g.nodes for info in job.results(node)}

    def visit(node: Node) -> Node:
        if not (settings := _settings(node)):
            return node
        old, dtype, enabled = settings
        inside = set().union(*map(devices_in, subgraphs_of(node, editor.graph, editor.nodes).values()))
        covered = {device for device in inside if kind(device) == old}
        new, *split = sorted({kind(job.target(device)) for device in covered or [old]})
        intruders = any(kind(job.target(device)) == new for device in inside - covered)
        supported = job.catalog.autocast_dtypes(new)
        if enabled and covered and supported and dtype not in supported and new != old:
            job.block(f"autocast to {dtype} on {old}: {new} can autocast only to {', '.join(supported)}")
        # Where one region cannot cover just the same tensors as before, the explicit casts do all the work.
        enabled = enabled and bool(covered) and dtype in supported and not split and not intruders
        return replace(node, args=(Text(new if supported else "cpu"), Named(dtype), enabled, *node.args[3:]))

    if any(map(job.changes_type, job.devices)):
        editor.rewrite(visit, REGION.__eq__)


def pin_dtypes(editor: Editor) -> None:
    job, catalog = editor.job, editor.job.catalog
    if not editor.autocast or not any(map(job.changes_type, job.devices)):
        return

    def visit(node: Node) -> Node:
        call, results = editor.call(node), job.results(node)
        if not results or not call.schema or call.schema.returns_alias or call.written():
            return node
        dtype, device = results[0].dtype, kind(results[0].device)
        if device not in editor.autocast or dtype not in _CASTABLE:
            return node
        listed = catalog.is_autocast(call.op, device)
        # A composite is autocast through its parts, but the norms keep their statistics in float32.
        lowered = call.schema.composite and dtype == editor.autocast[device] and "norm" not in call.op

        def cast(arg: Arg) -> Arg:
            info = editor.info(arg)
            if not info or info.dtype == dtype or info.dtype not in _CASTABLE or not (listed or info.sizes):
                return arg
            return editor.emit("to.dtype", arg, Named(dtype), value=replace(info, dtype=dtype))

        if (listed or lowered) and call["dtype"] is None:
            for parameter, arg in list(call):
                if (converted := map_arg(arg, cast)) != arg:
                    call.set(parameter.name, converted)
        if editor.info(node.name) and catalog.is_autocast(call.op, kind(job.target(results[0].device))):
            return editor.become("to.dtype", editor.keep(call.node), Named(dtype))
        return call.node

    editor.rewrite(visit)
