"""Follow values through a program at every depth, to find those that must not be narrowed."""

import math
from collections import Counter
from enum import IntEnum

from loader.passes.aliases import may_alias, subgraphs_of
from loader.passes.calls import BoundCall
from loader.passes.dtypes import kinds
from loader.passes.dtypes.precisions import precision_of
from loader.passes.editing import Job
from loader.records import Arg, Graph, Node, fetched, flatten, operands

Place = tuple[int, str]
"""A node, as the identity of its graph and its name."""
# A buffer with more elements is a frozen weight, and no table of frequencies.
_SMALL = 2**14


class Source(IntEnum):
    """The heaviest floating thing that a value is computed from."""

    POSITIONS = 0
    """None: only sizes, integers and numbers in the code."""
    INPUTS = 1
    WEIGHTS = 2


def passed_to(node: Node, child: Graph, graph: Graph, uses: Counter[str]) -> dict[str, Arg]:
    """The argument of a region that each placeholder of its subgraph stands for, where there is just one."""
    name = next(name for name, candidate in graph.subgraphs.items() if candidate is child)
    if uses[name] > 1 or node.op == "higher_order.associative_scan":
        return {}
    placeholders = [inner.name for inner in child.nodes if inner.op == "placeholder"]
    return dict(zip(reversed(placeholders), reversed(flatten(node.args)), strict=False))


def subgraph_uses(graph: Graph) -> Counter[str]:
    nodes = {node.name: node for node in graph.nodes} if graph.subgraphs else {}
    return Counter(name for node in nodes.values() for name in subgraphs_of(node, graph, nodes))


class Flow:
    """``wide`` holds the nodes to keep wide. ``wide_state`` and ``fixed_state`` name weights."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._states = {state.name: state for state in job.program.state}
        self._sources: dict[Place, Source] = {}
        self._feeds: dict[Place, list[Place]] = {}
        self._weights: dict[Place, str] = {}
        self._angles: list[Place] = []
        self.wide: set[Place] = set()
        self.wide_state: set[str] = set()
        self.fixed_state: set[str] = set()
        """Those that go to a call which keeps its recorded dtypes, such as the scales of quantized data."""
        graph = job.program.graph
        for spec, node in zip(job.program.inputs, graph.nodes, strict=False):
            self._add_input(graph, node, spec.target, spec.kind == "parameter")
        self._follow(graph)
        self._keep_angles()

    def _add_input(self, graph: Graph, node: Node, weight: str | None, is_parameter: bool) -> None:
        place = id(graph), node.name
        infos = [info for info in self._job.results(node) if precision_of(info.dtype)]
        if not infos:
            return
        count = math.prod(size for size in infos[0].sizes if isinstance(size, int))
        is_heavy = is_parameter or (weight is not None and count > _SMALL)
        self._sources[place] = Source.WEIGHTS if is_heavy else Source.INPUTS
        if weight is not None and not is_heavy:
            self._weights[place] = weight
            state = self._states.get(weight)
            # A number in the code, such as torch.tensor(1e-12).
            if count == 1 and state and state.kind in ("constant", "attribute"):
                self.wide_state.add(weight)

    def _link(self, place: Place, feeds: list[Place]) -> None:
        self._feeds.setdefault(place, []).extend(feeds)
        sources = [self._sources.get(feed, Source.POSITIONS) for feed in (place, *feeds)]
        self._sources[place] = max(sources)

    def _follow(self, graph: Graph) -> None:
        nodes, uses = {node.name: node for node in graph.nodes}, subgraph_uses(graph)
        for node in graph.nodes:
            place, name = (id(graph), node.name), kinds.name_of(node.op)
            if node.op == "get_attr" and fetched(node) in graph.attributes:
                self._add_input(graph, node, graph.attributes[fetched(node)], is_parameter=False)
            if node.op in ("placeholder", "get_attr") or name in kinds.QUERIES:
                continue
            call = BoundCall(node, self._job.catalog)
            feeds = [(id(graph), operand) for operand in operands(node)]
            if kinds.is_region(node.op):
                self._follow_region(graph, node, nodes, uses)
                continue
            if (
                node.op == "operator.getitem"
                and (id(graph), f"{node.args[0]}[{node.args[1]}]") in self._feeds
            ):
                feeds = [(id(graph), f"{node.args[0]}[{node.args[1]}]")]
            self._link(place, feeds[:1] if name in kinds.CASTS else feeds)
            for written in call.written():
                self._link((id(graph), written), feeds)
                self._link_bases(graph, nodes[written], nodes)
            if node.origin is None and name == "to" and feeds[0] in self._weights:
                # Placement's copy of a weight stands for the weight.
                self._weights[place] = self._weights[feeds[0]]
            if kinds.is_fixed(call):
                self._fix_weights(graph, node, nodes)
            if name in kinds.PERIODIC or (name == "exp" and "complex" in self._job.results(node)[0].dtype):
                self._angles.append(place)
            elif name in kinds.HEAVY and self._sources[place] == Source.POSITIONS:
                self.wide.add(place)
            elif (name in kinds.HEAVY or name in kinds.NORMS) and self._sources[place] == Source.WEIGHTS:
                # What comes out of a layer is rounded anyway.
                del self._feeds[place]

    def _link_bases(self, graph: Graph, view: Node, nodes: dict[str, Node]) -> None:
        """What is written to a view is in its base too."""
        while operands(view) and may_alias(view.op, self._job.catalog):
            base = nodes[operands(view)[0]]
            self._link((id(graph), base.name), [(id(graph), view.name)])
            view = base

    def _follow_region(self, graph: Graph, node: Node, nodes: dict[str, Node], uses: Counter[str]) -> None:
        """The region's results go by the names ``node[index]``."""
        for child in subgraphs_of(node, graph, nodes).values():
            passed = passed_to(node, child, graph, uses)
            for inner in child.nodes:
                if inner.op != "placeholder":
                    continue
                if not passed:
                    self._sources[id(child), inner.name] = Source.WEIGHTS
                elif type(arg := passed.get(inner.name)) is str:
                    self._link((id(child), inner.name), [(id(graph), arg)])
            self._follow(child)
            for index, result in enumerate(flatten([child.result])):
                if type(result) is str:
                    self._link((id(graph), f"{node.name}[{index}]"), [(id(child), result)])
                    self._link((id(graph), node.name), [(id(child), result)])

    def _fix_weights(self, graph: Graph, node: Node, nodes: dict[str, Node]) -> None:
        places = ((id(graph), operand) for operand in operands(node))
        self.fixed_state.update(self._weights[place] for place in places if place in self._weights)
        for child in subgraphs_of(node, graph, nodes).values():
            self.fixed_state.update(child.attributes.values())

    def _keep_angles(self) -> None:
        pending, seen = list(self._angles), set(self._angles)
        for place in pending:
            if place in self._weights:
                self.wide_state.add(self._weights[place])
            elif place in self._feeds:
                self.wide.add(place)
                pending += [feed for feed in self._feeds[place] if feed not in seen]
                seen.update(self._feeds[place])
