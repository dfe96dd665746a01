"""Tell whether a graph was traced with training behaviour switched on."""

from collections.abc import Iterable

from loader.passes.calls import BoundCall, Catalog, packet
from loader.records import Node, Program, graphs

_FLAGS = ("train", "training", "use_input_stats", "dropout_p")
_DRAWS = ("bernoulli", "bernoulli_", "rand", "rand_like")


def _is_active(call: BoundCall) -> bool:
    name = packet(call.op)
    if "_with_update" in name:
        return True
    if "dropout_p" in call:
        return bool(call["dropout_p"])
    if call.first(*_FLAGS) is False:
        return False
    if "norm" in name:
        # Without running statistics, a norm does the same in both modes.
        return call["running_mean"] is not None
    if "dropout" in call:
        return bool(call["dropout"]) and call["num_layers"] != 1
    return bool(call["p"]) if "p" in call else "rrelu" in name


def _comes_from_dropout(node: Node, program: Program) -> bool:
    """Some kinds of dropout decompose into a plain random draw."""
    function = program.origins[node.origin].torch_fn if node.origin is not None else None
    return bool(function and "dropout" in function[0])


def modal_ops(ops: Iterable[str], catalog: Catalog) -> set[str]:
    """Those that have an argument for the mode, or a form for each."""
    schemas = {op: catalog.schema(op) for op in ops if op.startswith("aten.")}
    return {
        op
        for op, s in schemas.items()
        if "_with_update" in op or (s and not s.positions.keys().isdisjoint(_FLAGS))
    }


def training_ops(program: Program, catalog: Catalog) -> list[str]:
    """The operators that apply dropout, or normalise by the statistics of the batch."""
    nodes = [node for graph in graphs(program.graph) for node in graph.nodes]
    ops = {node.op for node in nodes}
    flagged, draws = modal_ops(ops, catalog), {op for op in ops if packet(op) in _DRAWS}
    active = {node.op for node in nodes if node.op in flagged and _is_active(BoundCall(node, catalog))}
    return sorted(
        active | {node.op for node in nodes if node.op in draws and _comes_from_dropout(node, program)}
    )
