"""A GraphModule that is pickled as its graph. Pickles name the classes of this file."""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

from loader.bridge import operators
from loader.bridge.build.program import append

_KEPT = ("stack_trace", "nn_module_stack", "torch_fn")


class _Name:
    """A node or an operator, neither of which can be pickled."""

    def __init__(self, name: str, is_node: bool) -> None:
        self.name, self.is_node = name, is_node


class _Row(NamedTuple):
    name: str
    op: str
    call: Any
    """The target, the arguments and the keyword arguments."""
    meta: dict[str, object]


def _by_name(item: Any) -> Any:
    if isinstance(item, fx.Node):
        return _Name(item.name, is_node=True)
    if isinstance(item, torch._ops.OpOverload | torch._ops.HigherOrderOperator):
        return _Name(operators.name_of(item), is_node=False)
    return item


class GraphModule(fx.GraphModule):
    """fx pickles the code and traces it again, which fails on control flow and silently drops autocast regions."""

    def __reduce__(self) -> tuple[Any, ...]:
        rows = [
            _Row(
                node.name,
                node.op,
                map_aggregate((_by_name(node.target), node.args, node.kwargs), _by_name),
                {key: node.meta[key] for key in _KEPT if key in node.meta},
            )
            for node in self.graph.nodes
        ]
        return _blank, (), vars(self) | {"_graph": (rows, self.graph._codegen)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows, codegen = state["_graph"]
        graph, nodes = fx.Graph(), dict[str, fx.Node]()
        graph._codegen = codegen
        graph._graph_namespace._used_names.update(row.name for row in rows)

        def found(item: Any) -> Any:
            if not isinstance(item, _Name):
                return item
            return nodes[item.name] if item.is_node else operators.resolve(item.name)

        for row in rows:
            node = fx.Node(graph, row.name, row.op, *map_aggregate(row.call, found))
            nodes[row.name] = append(graph, node, row.meta)
        super().__setstate__(state)
        self.graph = graph


def _blank() -> GraphModule:
    return GraphModule({}, fx.Graph())
