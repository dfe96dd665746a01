"""Decide where each call of a graph runs, and bring its operands there.

A tensor has one home. Whatever writes to it runs there, and so does each view of memory that is still to be written.
So other devices only ever hold copies to read, which a write makes stale.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from loader.passes.aliases import Aliases, may_alias, subgraphs_of
from loader.passes.calls import BoundCall, packet
from loader.passes.devices import layout, literals
from loader.passes.names import is_within
from loader.passes.placement import regions
from loader.passes.placement.draft import GIVEN, Draft, Home, Ledger
from loader.passes.placement.paths import Callers, Place, Places
from loader.passes.placement.weights import Weight
from loader.records import (
    Arg,
    Device,
    GeneratorInfo,
    Graph,
    Group,
    Named,
    Node,
    State,
    Text,
    fetched,
    flatten,
    map_arg,
    operands,
)

# These change only how their operand sees its memory.
_VIEWS_IN_PLACE = frozenset(
    """t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ detach_ requires_grad_ resize_
    resize_as_ set_""".split()
)
# Each result is a view of the operand at its position.
_VIEWS_OF_EACH = ("broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d")
_JOINS = ("cat", "concat", "stack", "clone", "_to_copy")
_TRANSFERS = ("to", "type_as", "prims.device_put")


class Setting(Struct, frozen=True):
    """What holds for all graphs of a program."""

    ledger: Ledger
    places: Places
    callers: Callers
    weights: Mapping[str, Weight]
    """By name."""
    homes: Mapping[Weight, Place]
    states: Mapping[str, State]


class Source(Struct, frozen=True):
    """What is known of a placeholder."""

    home: Home
    weight: Weight | None = None
    state: State | None = None


class Placer:
    """``sources`` goes by placeholder, and the others are at ``place``. ``is_whole`` runs every call there."""

    def __init__(
        self,
        setting: Setting,
        graph: Graph,
        sources: Mapping[str, Source],
        scope: str = "",
        place: Place = None,
        is_whole: bool = False,
    ) -> None:
        self._setting, self._graph = setting, graph
        self._ledger, self._job = setting.ledger, setting.ledger.job
        self._scope, self._place, self._is_whole = scope, place, is_whole
        self._aliases = Aliases(
            self._job, graph, graph is self._job.program.graph, separate=self._recorded_copies()
        )
        self.draft = Draft(self._ledger, graph, self._aliases)
        self._subgraphs: dict[str, Graph] = {}
        self._generators = set[str]()
        self._written_back: dict[Arg, list[str]] = {}
        ops = {node.op for node in graph.nodes}
        self._naming_devices = {op for op in ops if literals.may_name_device(op, self._job.catalog)}
        self._reading_strides = set(filter(layout.reads_own_strides, ops))
        readers = (node for node in graph.nodes if node.op in self._reading_strides)
        self._with_strides = {self._aliases.root(name) for node in readers for name in operands(node)[:1]}
        for node in graph.nodes:
            if node.op == "placeholder":
                self._hold(node, sources.get(node.name, Source(place)))
            elif node.op == "get_attr":
                self._fetch(node)
            elif node.op == "operator.getitem" and type(node.args[0]) is str:
                self._pick(node)
            elif graph.subgraphs and (children := subgraphs_of(node, graph, self.draft.recorded)):
                self._region(node, children)
            else:
                self._call(node)

    def finish(self, result: Arg) -> Graph:
        subgraphs = dict(self._subgraphs)
        for name, child in self._graph.subgraphs.items():
            if name not in subgraphs:
                unused = Placer(self._setting, child, {}, self._scope, self._place, is_whole=True)
                subgraphs[name] = unused.finish(child.result)
        return replace(self._graph, nodes=tuple(self.draft.nodes), result=result, subgraphs=subgraphs)

    def _recorded_copies(self) -> set[str]:
        """The model's own transfers between devices. The device rules keep them copies where that matters."""
        if len(self._job.devices) == 1:
            return set()
        devices = {node.name: [info.device for info in self._job.results(node)] for node in self._graph.nodes}
        transfers = (node for node in self._graph.nodes if packet(node.op) in _TRANSFERS)
        return {node.name for node in transfers if devices[node.name] != devices[operands(node)[0]]}

    def _add(self, node: Node, home: Home) -> None:
        draft = self.draft
        if type(self._job.value(node)) is GeneratorInfo:
            self._generators.add(node.name)
            draft.homes[node.name] = home
        elif info := draft.info(node.name):
            draft.homes[node.name] = home = home or self._job.target(info.device)
        elif self._job.results(node):
            draft.homes[node.name] = home
        draft.add(node, home)

    def _hold(self, node: Node, source: Source) -> None:
        self._add(node, source.home)
        if source.weight:
            self.draft.weights[node.name] = source.weight
        if source.state:
            self.draft.states[node.name] = source.state

    def _fetch(self, node: Node) -> None:
        name = self._graph.attributes.get(fetched(node))
        self._hold(node, Source(None) if name is None else source_of(self._setting, name))

    def _pick(self, node: Node) -> None:
        group, index = node.args
        home = self.draft.homes.get(str(group))
        if isinstance(home, tuple) and type(index) is int:
            home = home[index]
        if group in self._written_back and type(index) is int:
            original = self._written_back[group][index]
            node, home = replace(node, op="aten.alias.default", args=(original,)), self.draft.homes[original]
        if weight := self.draft.weights.get(str(group)):
            self.draft.weights[node.name] = weight
        if self.draft.recorded[str(group)].op == "higher_order.with_effects" and index == 0:
            # A token is no tensor at run time.
            self.draft.add(node, home)
        else:
            self._add(node, home)

    def _call(self, node: Node) -> None:
        draft = self.draft
        tensors = [name for name in operands(node) if name in draft.homes]
        if self._views_each(node, tensors):
            return
        new, place = node, self._choose(node, tensors)
        is_foreign = any(draft.homes[name] != place for name in tensors)
        if place == GIVEN or is_foreign:
            call = BoundCall(node, self._job.catalog)
            is_foreign = self._spare_transfers(call, place) and is_foreign
            new = call.node
        if node.op in self._naming_devices or new is not node:
            new = self._with_devices(BoundCall(new, self._job.catalog), place)
        if is_foreign:
            self._require_strides(node, tensors, place)
            new = draft.with_operands_on(new, place)
        weights = [draft.weights[name] for name in tensors if name in draft.weights]
        if weights and len(weights) == len(tensors):
            draft.weights[node.name] = max(weights, key=lambda weight: weight.nbytes)
        self._add_writing(new, place, self._aliases.written.get(node.name, ()))

    def _choose(self, node: Node, tensors: list[str]) -> Place:
        homes, written = self.draft.homes, self._aliases.written.get(node.name)
        if self._generators and (generators := self._generators.intersection(tensors)):
            return self._home(min(generators))
        if written and written[0] in homes:
            if homes[written[0]] != GIVEN or packet(node.op) in _VIEWS_IN_PLACE:
                return self._home(written[0])
        elif (bases := self._aliases.sources.get(node.name)) and bases[0] in homes and self._is_tied(node):
            return self._home(bases[0])
        elif len(tensors) == 1 and node.op.startswith("aten.") and not self._job.results(node):
            # It only asks for a size or a number.
            return self._home(tensors[0])
        elif node.op in self._reading_strides and tensors and homes[tensors[0]] != GIVEN:
            return self._home(tensors[0])
        return self._by_scope(node, tensors)

    def _home(self, name: str) -> Place:
        home = self.draft.homes[name]
        return None if isinstance(home, tuple) else home

    def _is_tied(self, node: Node) -> bool:
        """Whether anything could tell this view from a view of a copy."""
        memory = self._aliases[node.name]
        is_shown = memory.outputs > (0 if memory.external else 1)
        return self._is_written_later(node) or is_shown or self._aliases.root(node.name) in self._with_strides

    def _is_written_later(self, node: Node) -> bool:
        return self._aliases[node.name].last_write > self.draft.positions[node.name]

    def _by_scope(self, node: Node, tensors: list[str]) -> Place:
        if self._is_whole:
            return self._place
        draft, places = self.draft, self._setting.places
        scope = self._setting.callers.of(node, self._scope)
        if not places.is_split(scope):
            return places(scope)
        # A module that lies on several devices may reach for its children's weights, as attention does.
        owned = [
            name
            for name in tensors
            if name in draft.weights and any(is_within(path, scope) for path in draft.weights[name].names)
        ]
        if owned and GIVEN not in (draft.homes[name] for name in owned):
            return self._home(max(owned, key=lambda name: draft.weights[name].nbytes))
        # Between two of its children, a residual sum or a view should not make a detour.
        computed = [name for name in tensors if draft.homes[name] != GIVEN]
        if computed and self._is_light(node.op):
            return self._home(max(computed, key=draft.positions.__getitem__))
        return places(scope)

    def _is_light(self, op: str) -> bool:
        schema = self._job.catalog.schema(op)
        if schema is None or not op.startswith("aten.") or packet(op) == "einsum":
            return False
        return schema.pointwise or may_alias(op, self._job.catalog) or packet(op) in _JOINS

    def _views_each(self, node: Node, tensors: list[str]) -> bool:
        """Add the call if its results are views of operands that must stay on their several devices."""
        bases = self._aliases.sources.get(node.name, ())
        if len(bases) < 2 or len({self.draft.homes.get(name) for name in bases}) < 2:
            return False
        if packet(node.op) in _VIEWS_OF_EACH:
            if self._is_tied(node):
                self._add(node, tuple(self.draft.homes[name] for name in tensors))
            return self._is_tied(node)
        is_update = node.name in self._aliases.written and packet(node.op) != "set_"
        if self._is_written_later(node) and not is_update:
            self._job.block(
                f"{node.op} joins tensors of several devices in memory that the program writes to"
            )
        return False

    def _spare_transfers(self, call: BoundCall, place: Place) -> bool:
        """Rewrite a call that takes only the device, dtype or shape of an operand. False if none need move now."""
        node, name = call.node, packet(call.node.op)
        result = self.draft.info(node.name)
        if name == "_assert_tensor_metadata" and place == GIVEN:
            call.set("device", None)
        elif result and name in _TRANSFERS and (place == GIVEN or len(operands(node)) > 1):
            options = tuple((key, call[key]) for key in ("copy", "memory_format") if call[key])
            device = () if place == GIVEN else (Device(result.device),)
            op = "aten.to.device" if device else "aten.to.dtype"
            call.node = replace(
                node, op=op, args=(node.args[0], *device, Named(result.dtype)), kwargs=options
            )
        elif result and (name.startswith("new_") or name.endswith("_like")) and node.op.startswith("aten."):
            if "device" in call and len(set(operands(node)) & self.draft.homes.keys()) == 1:
                call.set("device", Device(result.device))
                return False
        return True

    def _with_devices(self, call: BoundCall, place: Place) -> Node:
        node, results = call.node, self._job.results(call.node)
        for parameter, arg in call:
            if "Device" in parameter.type and type(arg) in (Text, int) and results:
                call.set(parameter.name, Device(results[0].device))

        def virtual(arg: Arg) -> Arg:
            if type(arg) is not Device:
                return arg
            # A bare "cuda" meant the device that was current then, which the result shows.
            shown = (info.device for info in results if info.device.partition(":")[0] == arg.name)
            return Device(self._ledger.virtual(next(shown, arg.name), place))

        args = tuple(map_arg(arg, virtual) for arg in call.node.args)
        kwargs = tuple((key, map_arg(arg, virtual)) for key, arg in call.node.kwargs)
        return replace(node, args=args, kwargs=kwargs)

    def _require_strides(self, node: Node, tensors: list[str], place: Place) -> None:
        if place == GIVEN or node.op not in self._reading_strides:
            return
        info = self.draft.info(tensors[0])
        if info and self.draft.homes[tensors[0]] != place and self.draft.copy_of(info) != info:
            self._job.block(f"{node.op} reads the strides of a tensor that would be copied to its device")

    def _add_writing(self, node: Node, home: Home, written: Sequence[str]) -> None:
        """Add a call. What it writes to the copy of an operand goes back to the operand's home."""
        draft = self.draft
        if not written:
            self._add(node, home)
            return
        copies = dict(zip(operands(draft.recorded[node.name]), operands(node), strict=True))
        stale = [name for name in dict.fromkeys(written) if copies[name] != name]
        returned = self._aliases.sources.get(node.name, [])
        if returned and returned[0] in stale and draft.info(node.name):
            stale.remove(returned[0])
            done = draft.add(replace(node, name=self._ledger.fresh(node.name)), home)
            back = replace(node, op="aten.copy_.default", args=(returned[0], done), kwargs=())
            self._add(back, draft.homes[returned[0]])
        else:
            self._add(node, home)
            if stale and returned and not node.op.startswith("higher_order."):
                self._written_back[node.name] = returned
        for name in stale:
            back = Node(self._ledger.fresh(name), "aten.copy_.default", (name, copies[name]))
            draft.add(replace(back, value=draft.recorded[name].value), draft.homes[name])
        for name in written:
            draft.forget_copies(name)

    def _region(self, node: Node, children: Mapping[str, Graph]) -> None:
        """Operands that reach a subgraph as they are stay at home, and cross inside it where they must."""
        draft, positions = self.draft, regions.untouched(node, children.values())
        scope = self._setting.callers.of(node, self._scope)
        place = self._place if self._is_whole else self._setting.places(scope)
        is_block = positions is not None and regions.is_block(node.op)
        home: Home = place
        args = [
            arg if index in (positions or ()) else map_arg(arg, lambda item: draft.on(item, place))
            for index, arg in enumerate(node.args)
        ]
        kwargs = tuple((key, map_arg(arg, lambda item: draft.on(item, place))) for key, arg in node.kwargs)
        for name, child in children.items():
            sources = {
                inner: Source(draft.homes[arg], draft.weights.get(arg), draft.states.get(arg))
                for inner, arg in regions.passed(node, child, positions).items()
                if type(arg) is str and arg in draft.homes
            }
            placer = Placer(self._setting, child, sources, scope, place, self._is_whole or positions is None)
            result = child.result
            if is_block:
                homes = tuple(placer.draft.homes.get(str(arg)) for arg in flatten([result]))
                first = homes[0] if homes else place
                home = homes if type(self._job.value(node)) is Group else first
            else:
                result = map_arg(result, lambda arg: placer.draft.on(arg, place))  # noqa: B023
            args = self._with_subgraph(node, args, name, placer.finish(result))
        new = replace(node, args=tuple(args), kwargs=kwargs)
        self._add_writing(new, home, self._aliases.written.get(node.name, ()))

    def _with_subgraph(self, node: Node, args: list[Arg], name: str, placed: Graph) -> list[Arg]:
        """Calls that shared a subgraph may be on different devices, so each later one gets its own."""
        if name not in self._subgraphs:
            self._subgraphs[name] = placed
            return args
        own, recorded = self._ledger.fresh("placed"), self.draft.recorded
        self._subgraphs[own] = placed
        self.draft.nodes.append(Node(own, "get_attr", (Text(own),)))

        def renamed(arg: Arg) -> Arg:
            is_it = arg in recorded and recorded[str(arg)].op == "get_attr"
            return own if is_it and fetched(recorded[str(arg)]) == name else arg

        args = [map_arg(arg, renamed) for arg in args]
        if node.op == "higher_order.invoke_subgraph":
            # Compilers cache a subgraph under this name.
            args[1] = Text(own)
        return args


def source_of(setting: Setting, name: str) -> Source:
    weight = setting.weights[name]
    return Source(setting.homes[weight], weight, setting.states[name])
