"""Which modules use each weight, and so where it lives."""

from collections.abc import Mapping

from msgspec import Struct

from loader.format.table import storages_of
from loader.passes.aliases import may_alias, subgraphs_of
from loader.passes.calls import BoundCall, Catalog
from loader.passes.names import is_within
from loader.passes.placement import regions
from loader.passes.placement.paths import Callers, Place, Places
from loader.records import Contents, Graph, Node, State, fetched, operands, results
from loader.weights.storing import is_literal


class Weight(Struct, eq=False):
    """Tensors that must be on one device, because they share memory or a name."""

    names: list[str] = []
    tensors: set[int] = set()
    storages: set[int] = set()
    nbytes: int = 0
    is_parameter: bool = False
    is_written: bool = False
    is_literal: bool = False
    user: str | None = None
    """The innermost module that computes with it."""

    @property
    def follows_user(self) -> bool:
        """A cache is often held far from the layer that fills it, and a literal's name says little."""
        return (self.is_written and not self.is_parameter) or self.is_literal

    def place(self, places: Places) -> Place:
        """Of tied names, the one that the placement names most closely decides."""
        key = max(map(places.key, self.names), key=len)
        if self.follows_user and self.user is not None and is_within(self.user, key):
            return places(self.user)
        return places(key)


class Step(Struct, frozen=True):
    """A call that uses weights, or the first of a run of calls in one module."""

    scope: str
    weights: list[Weight]


class Survey:
    """The weights of all programs by name, and the ``steps`` of the programs in order."""

    def __init__(self, contents: Contents, catalog: Catalog) -> None:
        self._catalog = catalog
        self.weights = _grouped(contents)
        self.steps: list[Step] = []
        self.callers = {name: Callers(program) for name, program in contents.programs.items()}
        for name, program in contents.programs.items():
            inputs = {s.slot.name: self.weights[s.target] for s in program.inputs if s.target}
            self._follow(self.callers[name], program.graph, inputs, "")
            for output, _ in results(program):
                if output.kind in ("buffer_mutation", "parameter_mutation"):
                    self.weights[str(output.target)].is_written = True

    def distinct(self) -> list[Weight]:
        return list(dict.fromkeys(self.weights.values()))

    def _follow(self, callers: Callers, graph: Graph, views: dict[str, Weight], enclosing: str) -> None:
        """``views`` holds the nodes that are a weight or a view of one."""
        nodes = {node.name: node for node in graph.nodes} if graph.subgraphs else {}
        for node in graph.nodes:
            if node.op == "get_attr" and fetched(node) in graph.attributes:
                views[node.name] = self.weights[graph.attributes[fetched(node)]]
            if node.op in ("placeholder", "get_attr"):
                continue
            scope, names = callers.of(node, enclosing), operands(node)
            if nodes and (children := subgraphs_of(node, graph, nodes).values()):
                positions = regions.untouched(node, children)
                for child in children:
                    passed = regions.passed(node, child, positions)
                    inner = {name: views[arg] for name, arg in passed.items() if arg in views}
                    self._follow(callers, child, inner, scope)
                    names = [name for name in names if name not in passed.values()]
            used = [views[name] for name in names if name in views]
            if used and self._only_views(node, names, views):
                used = []
            if used or not self.steps or self.steps[-1].scope != scope:
                self.steps.append(Step(scope, used))
            for weight in used:
                if weight.user is None or _depth(scope) > _depth(weight.user):
                    weight.user = scope

    def _only_views(self, node: Node, names: list[str], views: dict[str, Weight]) -> bool:
        """Also notes what the call writes to, and whether its result is a view of a weight."""
        call = BoundCall(node, self._catalog)
        written = [views[name] for name in call.written() if name in views]
        for weight in written:
            weight.is_written = True
        is_view = names[0] in views and may_alias(node.op, self._catalog)
        if not is_view or node.op.startswith(("higher_order.", "aten.einsum.")):
            return False
        views[node.name] = views[names[0]]
        return not written


def _depth(path: str) -> int:
    return path.count(".") + bool(path)


def _grouped(contents: Contents) -> Mapping[str, Weight]:
    states = [state for program in contents.programs.values() for state in program.state]
    parents: dict[object, object] = {}

    def root(item: object) -> object:
        while item in parents:
            parents[item] = parents.get(parents[item], parents[item])
            item = parents[item]
        return item

    def storages(state: State) -> set[int]:
        return storages_of(contents.tensors, [state.tensor])

    for state in states:
        for other in (("tensor", state.tensor), *storages(state)):
            if root(other) != root(state.name):
                parents[root(other)] = root(state.name)
    groups: dict[object, Weight] = {}
    weights: dict[str, Weight] = {}
    for state in states:
        weight = groups.setdefault(root(state.name), Weight())
        if state.name not in weights:
            weights[state.name] = weight
            weight.names.append(state.name)
        weight.tensors.add(state.tensor)
        weight.storages |= storages(state)
        weight.is_parameter |= state.kind == "parameter"
    for weight in groups.values():
        weight.is_literal = all(map(is_literal, weight.names))
        weight.nbytes = sum(contents.storages[index].nbytes for index in weight.storages)
    return weights
