"""A graph under construction, in which any tensor can be had on another device."""

import math

from msgspec.structs import replace

from loader.format.interning import Table
from loader.passes.aliases import Aliases
from loader.passes.calls import packet
from loader.passes.devices import layout
from loader.passes.devices.mapping import move_value, placed
from loader.passes.editing import Crossing, Job
from loader.passes.placement.paths import Place
from loader.passes.placement.weights import Weight
from loader.passes.views import OF_ANY_STRIDES
from loader.records import (
    Arg,
    Device,
    Graph,
    Group,
    Node,
    State,
    TensorInfo,
    Value,
    graphs,
    map_arg,
    tensor_infos,
)

GIVEN = "given"
"""The home of an input and its views: whichever device the caller passes it on."""
Home = Place | tuple["Home", ...]
"""Where a value lies. The items of a group may each have their own."""
# The other overload of narrow takes a second tensor.
_FREE_VIEWS = ("aten.narrow.default", "aten.detach.default")


class Ledger:
    """What the drafts of one program share. The records say that the inputs are on the ``entry`` device."""

    def __init__(self, job: Job, entry: str, crossings: dict[str, Crossing]) -> None:
        self.job, self.entry, self.crossings = job, entry, crossings
        self.values = Table[Value]()
        self._indices: dict[tuple[int, Home], int] = {}
        self._taken = {node.name for graph in graphs(job.program.graph) for node in graph.nodes}
        self._serial = 0

    def fresh(self, stem: str) -> str:
        while True:
            self._serial += 1
            if (name := f"{stem}_{self._serial}") not in self._taken:
                return name

    def virtual(self, recorded: str, place: Place) -> str:
        return placed(recorded, self.entry if place == GIVEN else place or self.job.target(recorded))

    def value(self, index: int | None, home: Home) -> int | None:
        """The number of a recorded value at that home."""
        if index is None:
            return None
        if (index, home) not in self._indices:
            self._indices[index, home] = self.values.add(self._at(self.job.program.values[index], home))
        return self._indices[index, home]

    def _at(self, value: Value, home: Home) -> Value:
        if not isinstance(home, tuple):
            place = home
            return move_value(value, lambda old: self.virtual(old, place)) if tensor_infos(value) else value
        if not isinstance(value, Group):
            return self._at(value, home[0])
        return replace(value, items=tuple(map(self._at, value.items, home)))


class Draft:
    def __init__(self, ledger: Ledger, graph: Graph, aliases: Aliases) -> None:
        self._ledger, self._job, self._aliases = ledger, ledger.job, aliases
        self.recorded = {node.name: node for node in graph.nodes}
        self.positions = {name: position for position, name in enumerate(self.recorded)}
        self.nodes: list[Node] = []
        self.homes: dict[str, Home] = {}
        """For each tensor, group and generator so far."""
        self.states: dict[str, State] = {}
        """The nodes that are a weight."""
        self.weights: dict[str, Weight] = {}
        """Also the nodes that are computed from weights alone."""
        self._copies: dict[str, dict[tuple[str, str], str]] = {}

    def add(self, node: Node, home: Home) -> str:
        """``node`` has a recorded value."""
        self.nodes.append(replace(node, value=self._ledger.value(node.value, home)))
        return node.name

    def info(self, name: str) -> TensorInfo | None:
        """What was recorded of a node that is one tensor."""
        value = self._job.value(self.recorded[name])
        infos = [] if type(value) is Group else tensor_infos(value)
        return infos[0] if infos else None

    def forget_copies(self, name: str) -> None:
        """After a write to this node's memory, they are stale."""
        self._copies.pop(self._aliases.root(name), None)

    def on(self, arg: Arg, place: Place) -> Arg:
        """The argument, or its copy on that device. A tensor is copied to each device once between writes."""
        if type(arg) is not str or self.homes.get(arg, place) == place or place == GIVEN:
            return arg
        info = self.info(arg)
        if info is None or (device := place or self._job.target(info.device)) == self.homes[arg]:
            return arg
        copies = self._copies.setdefault(self._aliases.root(arg), {})
        if (arg, device) not in copies:
            copies[arg, device] = self._copy(self.recorded[arg], info, device)
        return copies[arg, device]

    def with_operands_on(self, node: Node, place: Place) -> Node:
        def moved(arg: Arg) -> Arg:
            return self.on(arg, place)

        args = tuple(map_arg(arg, moved) for arg in node.args)
        return replace(node, args=args, kwargs=tuple((key, map_arg(arg, moved)) for key, arg in node.kwargs))

    def _copy(self, node: Node, info: TensorInfo, device: str) -> str:
        if self._is_better_viewed_there(node, info):
            view = self.with_operands_on(node, device)
            return self.add(replace(view, name=self._ledger.fresh(node.name), origin=None), device)
        if self.homes[node.name] == GIVEN:
            return self.cross(node.name, device, "input")
        if (state := self.states.get(node.name)) and not self.weights[node.name].is_written:
            self._job.context.replicas[state.tensor, device] = None
            return self.cross(node.name, device, "weight")
        return self.cross(node.name, device, None)

    def cross(self, name: str, device: str, crossing: Crossing | None) -> str:
        """A ``crossing`` may turn out at the call to need no copy, so later passes must take it for a view."""
        ledger, node = self._ledger, self.recorded[name]
        [info] = self._job.results(node)
        op = "aten.to.dtype_layout" if crossing else "aten._to_copy.default"
        kwargs = (("device", Device(ledger.virtual(info.device, device))),)
        made = self.add(Node(ledger.fresh(f"{name}_to"), op, (name,), node.value, None, kwargs), device)
        if crossing:
            ledger.crossings[made] = crossing
        if (dense := self.copy_of(info)) != info:
            value = ledger.values.add(replace(dense, device=ledger.virtual(info.device, device)))
            self.nodes[-1] = replace(self.nodes[-1], value=value)
        self._job.context.rewrites["transfers", op] += 1
        return made

    def _is_better_viewed_there(self, node: Node, info: TensorInfo) -> bool:
        """A copy would fill in the repeats of an expansion, and lose the padding that aligns a mask's rows.

        The copy of a weight serves all of its views, and all calls.
        """
        is_free = packet(node.op) in OF_ANY_STRIDES or node.op in _FREE_VIEWS
        if not is_free or self._aliases[node.name].last_write > self.positions[node.name]:
            return False
        if node.name not in self.weights and self.copy_of(info).strides == info.strides:
            return False
        base = self.info(str(node.args[0]))
        return base is not None and self._count(base) <= 2 * self._count(info)

    def copy_of(self, info: TensorInfo) -> TensorInfo:
        return layout.copy_of(info, self._job.program.symbols)

    def _count(self, info: TensorInfo) -> float:
        return math.prod(layout.magnitude(size, self._job.program.symbols) for size in info.sizes)
