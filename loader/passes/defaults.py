"""Calls that take their dtype from the process's default, which a trace assumes and does not record."""

from msgspec import Struct
from msgspec.structs import replace

from loader.format.dtypes import REAL_PART
from loader.passes.calls import BoundCall, packet
from loader.passes.editing import Context, Editor, Job
from loader.records import (
    Arg,
    Contents,
    Graph,
    Items,
    Named,
    Node,
    Program,
    graphs,
    map_arg,
    operands,
    references,
    tensor_infos,
)

_WHOLE = ("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64")
_COMPARISONS = frozenset("eq ne lt le gt ge not_equal less less_equal greater greater_equal".split())
# These give floats for integers in a dtype of their own, or read the integers as bits.
_OWN_DTYPE = ("bincount", "dequantize", "float_power", "_weight_int", "_fake_quantize", "fake_quantize")


class Pin(Struct, frozen=True):
    """How to state a call's dtype: as the argument at ``slot``, or by passing that argument through ``via``."""

    op: str
    slot: int | str
    dtype: str | None
    """None for a comparison of integers with a float, whose result does not show it."""
    via: str | None = None


def _pins(editor: Editor, node: Node) -> list[Pin]:
    call, results, name = editor.call(node), editor.job.results(node), packet(node.op)
    infos = [info for operand in operands(node) for info in editor.job.results(editor.nodes[operand])]
    if not results or call["dtype"] is not None or any(info.dtype not in _WHOLE for info in infos):
        return []
    dtype: str | None = REAL_PART.get(results[0].dtype, results[0].dtype)
    if name in _COMPARISONS and any(type(arg) is float for arg in node.args):
        dtype = None
    elif "float" not in str(dtype) or name.startswith(_OWN_DTYPE):
        return []
    if "dtype" in call:
        return [Pin(node.op, _slot(call, "dtype"), results[0].dtype)]
    if node.op == "aten.where.Scalar":
        return [
            Pin("aten.where.ScalarOther", _slot(call, "self"), results[0].dtype, "aten.scalar_tensor.default")
        ]
    tensors = [
        p.name for p, arg in call if p.name != "condition" and any(map(editor.info, references([arg])))
    ]
    return [Pin(node.op, _slot(call, tensor), dtype, "aten._to_copy.default") for tensor in tensors]


def _slot(call: BoundCall, name: str) -> int | str:
    position = call.position(name)
    return name if position is None else position


def _pins_of(editor: Editor) -> dict[str, list[Pin]]:
    values = editor.job.values.items
    inexact = {i for i, value in enumerate(values) if any(t.dtype not in _WHOLE for t in tensor_infos(value))}
    floating = {node.name for node in editor.graph.nodes if node.value in inexact}
    found = {}
    for node in editor.graph.nodes:
        if not node.op.startswith("aten."):
            continue
        # Nearly every node has a floating first operand, or none among its operands and result.
        first = node.args[0] if node.args else None
        if type(first) is Items and first.items:
            first = first.items[0]
        if type(first) is str and first in floating:
            continue
        may_promote = node.name in floating or any(type(arg) is float for arg in node.args)
        if may_promote and (pins := _pins(editor, node)):
            found[node.name] = pins
    return found


def _with_pin(editor: Editor, node: Node, pin: Pin) -> Node:
    args, kwargs = list(node.args), dict(node.kwargs)
    dtype = str(pin.dtype)

    def converted(old: Arg) -> Arg:
        info, via = editor.info(old), str(pin.via).removeprefix("aten.")
        return editor.emit(via, old, dtype=Named(dtype), value=info and replace(info, dtype=dtype))

    new: Arg = Named(dtype)
    if pin.via:
        new = map_arg(args[pin.slot] if isinstance(pin.slot, int) else kwargs[pin.slot], converted)
    if isinstance(pin.slot, int):
        args[pin.slot] = new
    else:
        kwargs[pin.slot] = new
    return replace(node, op=pin.op, args=tuple(args), kwargs=tuple(kwargs.items()))


class Defaults:
    """The calls of a program that depend on the default dtype, and the one that they were traced under."""

    def __init__(self, program: Program, context: Context) -> None:
        self._job = Job(program, context)
        self._pins = {id(g): _pins_of(Editor(self._job, g, {}, is_root=False)) for g in graphs(program.graph)}
        calls = (pins for by_name in self._pins.values() for pins in by_name.values())
        stated = [pins[0].dtype for pins in calls if pins[0].dtype]
        self.dtype = REAL_PART.get(stated[0], stated[0]) if stated else "float32"

    def __bool__(self) -> bool:
        return any(self._pins.values())

    def pins(self, graph: Graph) -> dict[str, list[Pin]]:
        found = self._pins[id(graph)]
        return {name: [replace(pin, dtype=pin.dtype or self.dtype) for pin in found[name]] for name in found}

    def stated(self) -> Program:
        """The program with each such dtype written into its graph."""
        program = self._job.program
        # An ExportedProgram keeps its graph where it can: its module() states the dtypes.
        is_usual = self.dtype == self._job.context.default_dtype == "float32"
        if not self or (is_usual and self._job.context.purpose == "program"):
            return program
        graph = self._state(program.graph)
        return replace(program, graph=graph, values=tuple(self._job.values.items))

    def _state(self, graph: Graph) -> Graph:
        editor, pins = Editor(self._job, graph, {}, is_root=False), self.pins(graph)

        def visit(node: Node) -> Node:
            for pin in pins.get(node.name, ()):
                node = _with_pin(editor, node, pin)
            return node

        editor.rule = "default-dtypes"
        editor.rewrite(visit, {editor.nodes[name].op for name in pins}.__contains__)
        return replace(editor.graph, subgraphs={name: self._state(g) for name, g in graph.subgraphs.items()})


def state_dtypes(contents: Contents, context: Context) -> Contents:
    if context.purpose == "file":
        return contents
    programs = {name: Defaults(program, context).stated() for name, program in contents.programs.items()}
    return replace(contents, programs=programs)
