"""The rule that rewrites the devices that a graph names, or leaves to their default."""

from msgspec.structs import replace

from loader.format.audit import DEVICE
from loader.passes.calls import Catalog
from loader.passes.devices.mapping import kind, move_literal
from loader.passes.editing import Editor
from loader.records import Arg, Device, Node, Text, map_arg


def may_name_device(op: str, catalog: Catalog) -> bool:
    if schema := catalog.schema(op):
        return any("Device" in p.type or "Any" in p.type for p in schema.parameters)
    return op.startswith("higher_order.")


def map_literals(editor: Editor) -> None:
    job = editor.job

    def visit(node: Node) -> Node:
        call, results = editor.call(node), job.results(node)

        def target(name: str) -> str:
            # A bare "cuda" meant the device that was current then, which the result shows.
            shown = [info.device for info in results if kind(info.device) == name]
            recorded = shown[0] if shown else name
            moved = job.target(recorded)
            return name if moved == recorded and len(job.devices) == 1 else moved

        def as_device(arg: Arg) -> Arg:
            if type(arg) is Text and DEVICE.fullmatch(arg.value):
                return Device(arg.value)
            return Device(results[0].device) if type(arg) is int and results else arg

        for parameter, arg in call:
            if "Device" not in parameter.type:
                continue
            if arg is not None:
                call.set(parameter.name, map_arg(arg, as_device))
            elif "self" not in call and results and job.leaves_host(results[0].device):
                call.set(parameter.name, Device(results[0].device))
        args = tuple(move_literal(arg, target) for arg in call.node.args)
        kwargs = tuple((name, move_literal(arg, target)) for name, arg in call.node.kwargs)
        return replace(node, args=args, kwargs=kwargs)

    editor.rewrite(visit, lambda op: may_name_device(op, job.catalog))
    editor.graph = replace(editor.graph, result=move_literal(editor.graph.result, job.target))
