"""Graphs as text for people to read."""

from collections.abc import Iterator

from loader.format import expressions
from loader.records import (
    Arg,
    Graph,
    Instance,
    Items,
    Member,
    Program,
    Symbolic,
    TensorInfo,
    Text,
    Value,
    value_of,
)


def describe_arg(arg: Arg) -> str:
    if isinstance(arg, Items):
        items = ", ".join(map(describe_arg, arg.items))
        return {"list": f"[{items}]", "tuple": f"({items})"}.get(arg.kind, f"{arg.kind}({items})")
    if isinstance(arg, Text):
        return repr(arg.value)
    if isinstance(arg, Member):
        return f"{arg.cls}.{arg.name}"
    if isinstance(arg, Instance):
        return f"{arg.cls}(...)"
    return str(getattr(arg, "name", arg))


def _annotation(value: Value | None) -> str:
    if isinstance(value, TensorInfo):
        return f": {value.dtype}[{', '.join(map(expressions.describe, value.sizes))}] {value.device}"
    return f": {expressions.describe(value.expr)}" if isinstance(value, Symbolic) else ""


def graph_lines(program: Program, graph: Graph, name: str) -> Iterator[str]:
    yield f"graph {name}:"
    for child_name, child in graph.subgraphs.items():
        yield from (f"    {line}" for line in graph_lines(program, child, child_name))
    for node in graph.nodes:
        args = [*map(describe_arg, node.args), *(f"{key}={describe_arg(arg)}" for key, arg in node.kwargs)]
        call = "input" if node.op == "placeholder" else f"{node.op}({', '.join(args)})"
        yield f"    {node.name}{_annotation(value_of(program, node))} = {call}"
    yield f"    return {describe_arg(graph.result)}"
