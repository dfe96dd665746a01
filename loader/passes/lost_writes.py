"""Refuse a functional graph in which a write of the model's has visibly been lost.

A dropout that is switched off returns its very operand, and so may ``type_as`` and ``einsum``. Functionalization takes
the result for a new tensor. So a write to one of the two never reaches the other, as it does in the model.
"""

from msgspec import Struct

from loader.errors import UnsupportedError, printable
from loader.passes.calls import packet
from loader.passes.views import LISTS_OF_VIEWS, MAYBE_VIEWS
from loader.records import Node, Program, operands, references, tensor_infos, value_of

_VIEWS = MAYBE_VIEWS | LISTS_OF_VIEWS | {"operator.getitem"}
# What a write to their first operand becomes, whichever method made it.
_UPDATES = ("copy", "index_put", "slice_scatter", "select_scatter", "diagonal_scatter")
_FILLS = ("zero_", "fill_")


class _Line(Struct, eq=False):
    """What the graph takes for one tensor: its views, and its values after each write."""

    siblings: "list[_Line]"
    """All the lines that are one tensor in the model, with this one."""
    split_by: Node | None = None
    missed: Node | None = None
    """The first write that went to a sibling."""


def require_all_writes(program: Program) -> None:
    nodes = {node.name: node for node in program.graph.nodes}
    lines: dict[str, _Line] = {}
    for node in program.graph.nodes:
        names = operands(node)
        if not names:
            continue
        if _returns_operand(program, node, nodes[names[0]]):
            first = lines.get(names[0]) or _new_line(lines, names[0])
            lines[node.name] = _Line(first.siblings, node, first.missed)
            first.siblings.append(lines[node.name])
        elif packet(node.op) in _VIEWS:
            lines[node.name] = lines.get(names[0]) or _new_line(lines, names[0])
        else:
            for name in _read(node):
                _require_current(program, lines.get(name), _function(program, node)[0])
            if target := _written(program, node):
                line = lines[node.name] = lines.get(target) or _new_line(lines, target)
                for sibling in line.siblings:
                    if sibling is not line and sibling.missed is None:
                        sibling.missed = node
    # The caller's own tensors are not among these: the program's results are right without that write.
    weights = [spec.slot.name for spec in program.inputs if spec.kind != "user_input"]
    for name in (*references([program.graph.result]), *weights):
        _require_current(program, lines.get(_shown(program, nodes, name)), "")


def _shown(program: Program, nodes: dict[str, Node], name: str) -> str:
    """A result that lies in an input's or a weight's memory shows what the graph's final writes put there."""
    base = nodes[name]
    while operands(base) and packet(base.op) != "clone":
        operand = nodes[operands(base)[0]]
        if packet(base.op) not in _VIEWS and not _returns_operand(program, base, operand):
            break
        base = operand
    return base.name if base.op == "placeholder" else name


def _new_line(lines: dict[str, _Line], name: str) -> _Line:
    line = lines[name] = _Line([])
    line.siblings.append(line)
    return line


def _function(program: Program, node: Node) -> tuple[str, str]:
    """The model's call that the node came from, such as ``add__2``, and its function, such as ``add_``."""
    recorded = None if node.origin is None else program.origins[node.origin].torch_fn
    return (recorded[0], recorded[1].rpartition(".")[2]) if recorded else ("", "")


def _returns_operand(program: Program, node: Node, operand: Node) -> bool:
    name = packet(node.op)
    if name == "clone":
        return "dropout" in _function(program, node)[1]
    if name not in ("type_as", "einsum"):
        return False
    before, after = (tensor_infos(value_of(program, item)) for item in (operand, node))
    if not before or not after:
        return False
    if name == "type_as":
        return (before[0].dtype, before[0].device) == (after[0].dtype, after[0].device)
    # With one operand and no sum, it is a transpose.
    return len(operands(node)) == 1 and len(before[0].sizes) == len(after[0].sizes)


def _read(node: Node) -> list[str]:
    """The operands whose values the node needs."""
    name = packet(node.op)
    if name.startswith(("sym_", "new_", "_assert_tensor_metadata")) or name.endswith("_like"):
        return []
    return operands(node)[:1] if name == "type_as" else operands(node)


def _written(program: Program, node: Node) -> str | None:
    """The operand that the model wrote this node's value to."""
    name, function = packet(node.op), _function(program, node)[1]
    if function != "__setitem__" and (not function.endswith("_") or function.endswith("__")):
        return None
    if name == "where" and function in ("masked_fill_", "__setitem__", "copy_"):
        return operands(node)[-1]
    if name in _UPDATES or function == f"{name}_" or (function in _FILLS and name in ("full_like", "fill")):
        return operands(node)[0]
    return None


def _require_current(program: Program, line: _Line | None, reader: str) -> None:
    """The call that writes may take several nodes, and read in any of them."""
    if line is None or line.missed is None or _function(program, line.missed)[0] == reader:
        return
    split = line.split_by or next(sibling.split_by for sibling in line.siblings if sibling.split_by)
    cause, write = (printable(_function(program, node)[1] or node.op) for node in (split, line.missed))
    raise UnsupportedError(
        f"The graph does not compute what the model does. There, {cause} returns its operand's own memory, so a "
        f"later {write}{_place(program, line.missed)} changes both tensors. run_decompositions made it change only "
        "one. Save the program without run_decompositions, or write that step without changing a tensor in place."
    )


def _place(program: Program, node: Node) -> str:
    frames = () if node.origin is None else program.origins[node.origin].frames
    if not frames:
        return ""
    frame = program.frames[frames[-1]]
    return f" ({printable(frame.file)}:{frame.line})"
