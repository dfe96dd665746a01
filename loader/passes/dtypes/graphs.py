"""Rewrite a graph in its new dtypes.

Each call gets one precision, and its floating operands are cast to that. So the dtype of every result is known
without asking torch. A value's nominal precision is what the map makes of the recorded one.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from loader.format.interning import Table
from loader.passes.aliases import Aliases, may_alias, subgraphs_of
from loader.passes.calls import BoundCall, packet
from loader.passes.devices import autocast, refusals
from loader.passes.devices.mapping import kind
from loader.passes.dtypes import kinds, scalars
from loader.passes.dtypes.casting import Draft
from loader.passes.dtypes.flow import Flow, passed_to, subgraph_uses
from loader.passes.dtypes.precisions import (
    HALVES,
    LIMITS,
    WIDE,
    DtypeMap,
    is_complex,
    precision_of,
    widened,
    with_precision,
)
from loader.passes.editing import Job
from loader.records import (
    Arg,
    Device,
    Graph,
    Group,
    Named,
    Node,
    TensorInfo,
    Value,
    WrapperInfo,
    fetched,
    flatten,
    map_arg,
    operands,
    tensor_infos,
)

_MASKS = ("attn_mask", "attn_bias")
# The position of the values that a loop hands from one pass to the next.
_CARRIED = {"higher_order.while_loop": 2, "higher_order.scan": 1}


class Change(Struct):
    """What the graphs of one program share."""

    job: Job
    dtypes: DtypeMap
    flow: Flow
    weights: Mapping[str, str]
    """The precision of each weight in the new tensor table."""
    table: Table[Value]

    def nominal(self, recorded: str) -> str:
        return self.dtypes.get(recorded, recorded)

    def count(self, rule: str, op: str) -> None:
        self.job.context.rewrites[rule, op] += 1


def _widest(precisions: Sequence[str]) -> str:
    if set(precisions) == set(HALVES):
        return WIDE
    return min(precisions, key=lambda precision: LIMITS[precision].eps)


def _map_operands(node: Node, change: Callable[[Arg], Arg]) -> Node:
    args = tuple(map_arg(arg, change) for arg in node.args)
    return replace(node, args=args, kwargs=tuple((key, map_arg(arg, change)) for key, arg in node.kwargs))


class Rewriter:
    """``inputs`` gives the precision of each placeholder that does not have its nominal one."""

    def __init__(self, change: Change, graph: Graph, inputs: Mapping[str, str | None]) -> None:
        self._change, self._job, self._graph = change, change.job, graph
        self._recorded = {node.name: node for node in graph.nodes}
        self._positions = {name: position for position, name in enumerate(self._recorded)}
        self._uses = subgraph_uses(graph)
        self._subgraphs: dict[str, Graph] = {}
        self.draft = Draft(change.job, graph, change.table)
        for node in graph.nodes:
            if node.op == "placeholder":
                self.draft.add(node, self._retyped(self._job.value(node), inputs.get(node.name)))
            elif node.op == "get_attr":
                weight = graph.attributes.get(fetched(node), "")
                self.draft.add(node, self._retyped(self._job.value(node), change.weights.get(weight)))
            else:
                self._rewrite(BoundCall(node, self._job.catalog))

    def finish(self, precisions: Sequence[str | None] = ()) -> Graph:
        """The results get these precisions in turn, and otherwise their nominal ones."""
        wanted = iter(precisions)

        def cast(arg: Arg) -> Arg:
            precision = next(wanted, None) or self._nominal(arg)
            return self.draft.cast(arg, precision) if precision else arg

        result = map_arg(self._graph.result, cast)
        subgraphs = {
            name: self._subgraphs.get(name) or self._unchanged(child)
            for name, child in self._graph.subgraphs.items()
        }
        return replace(
            self._graph, nodes=tuple(self.draft.nodes.values()), result=result, subgraphs=subgraphs
        )

    def _unchanged(self, graph: Graph) -> Graph:
        draft = Draft(self._job, graph, self._change.table)
        for node in graph.nodes:
            draft.add(node, self._job.value(node))
        subgraphs = {name: self._unchanged(child) for name, child in graph.subgraphs.items()}
        return replace(graph, nodes=tuple(draft.nodes.values()), subgraphs=subgraphs)

    @functools.cached_property
    def _aliases(self) -> Aliases:
        return Aliases(self._job, self._graph, self._graph is self._job.program.graph, apart=True)

    def _was(self, arg: Arg) -> str | None:
        """The recorded precision of the tensor that an argument refers to."""
        value = self._job.value(self._recorded[arg]) if type(arg) is str else None
        return precision_of(value.dtype) if type(value) is TensorInfo else None

    def _nominal(self, arg: Arg) -> str | None:
        recorded = self._was(arg)
        return recorded and self._change.nominal(recorded)

    def _retyped(self, value: Value | None, precision: str | None = None) -> Value | None:
        """In that precision, or else in its nominal one."""
        if type(value) is Group:
            return replace(value, items=tuple(self._retyped(item, precision) or item for item in value.items))
        if type(value) is TensorInfo and (recorded := precision_of(value.dtype)):
            return replace(
                value, dtype=with_precision(value.dtype, precision or self._change.nominal(recorded))
            )
        return value

    def _rewrite(self, call: BoundCall) -> None:
        node, draft = call.node, self.draft
        name, value = kinds.name_of(node.op), self._job.value(node)
        floating = [operand for operand in operands(node) if draft.precision(operand)]
        has_result = any(precision_of(info.dtype) for info in tensor_infos(value))
        values = (value, *(draft.values[operand] for operand in operands(node)))
        if node.op == "operator.getitem" and type(group := draft.values.get(str(node.args[0]))) is Group:
            picked = tensor_infos(group.items[node.args[1]]) if type(node.args[1]) is int else []
            precisions = (precision_of(info.dtype) for info in picked)
            precision = next(filter(None, precisions), None)
            draft.add(node, self._retyped(value, precision) if precision else value)
        elif kinds.is_region(node.op):
            self._region(node)
        elif name in kinds.QUERIES:
            if (info := draft.info(call["a"])) and call["dtype"] is not None:
                call.set("dtype", Named(info.dtype))
            draft.add(call.node, value)
        elif kinds.is_fixed(call) or any(type(item) is WrapperInfo for item in values):
            self._as_recorded(call)
        elif not floating and not has_result:
            if call.written():
                draft.forget_casts()
            draft.add(node, value)
        elif node.op in kinds.BIT_VIEWS:
            self._bit_view(call)
        elif name in kinds.CASTS:
            self._cast(call)
        elif not floating and "dtype" not in call:
            self._as_recorded(call)
        elif floating and self._is_view(call):
            self._view(call, floating[0])
        else:
            self._compute(call, floating)

    def _is_view(self, call: BoundCall) -> bool:
        if call.schema is None:
            return True
        has_one_operand = len(operands(call.node)) == 1 and packet(call.op) not in ("einsum", "sum_to_size")
        may_be_view = call.schema.returns_alias or (has_one_operand and may_alias(call.op, self._job.catalog))
        return (may_be_view or packet(call.op) == "_unsafe_view") and not call.written()

    def _view(self, call: BoundCall, base: str) -> None:
        node, precision = call.node, str(self.draft.precision(base))
        if node.op == "functorch._make_dual":
            node = replace(node, args=tuple(self.draft.cast(arg, precision) for arg in node.args))
        if packet(node.op) == "view_as_complex" and precision in HALVES and precision != self._was(base):
            if self._is_written_after(node):
                self._job.block(f"{node.op} needs a copy in {WIDE}, and the program writes to the view")
            precision = WIDE
            node = replace(node, args=(self.draft.cast(base, precision),))
        self.draft.add(node, self._retyped(self._job.value(node), precision))

    def _is_written_after(self, node: Node) -> bool:
        return self._aliases[node.name].last_write > self._positions[node.name]

    def _bit_view(self, call: BoundCall) -> None:
        node, base = call.node, call.node.args[0]
        before, after = self._job.results(self._recorded[str(base)])[0], self._job.results(node)[0]
        if before.dtype == after.dtype and (info := self.draft.info(base)):
            call.set("dtype", Named(info.dtype))
            self.draft.add(call.node, replace(after, dtype=info.dtype))
        elif self.draft.precision(base) == self._was(base) == self._nominal(base):
            self.draft.add(node, after)
        elif self._was(base) == self._nominal(base) and not self._is_written_after(node):
            self._as_recorded(call)
        else:
            self._job.block(f"{node.op} reads the bits of a {before.dtype} tensor as {after.dtype}")
            self.draft.add(node, after)

    def _cast(self, call: BoundCall) -> None:
        node, draft, source = call.node, self.draft, str(call.node.args[0])
        result, before = self._job.results(node)[0], self._job.results(self._recorded[source])[0]
        if not (recorded := precision_of(result.dtype)):
            draft.add(node, result)
            return
        precision, nominal = draft.precision(source), self._change.nominal(recorded)
        if recorded != self._was(source) or not precision:
            # The model chose a half precision, or it computes with positions, or it rounds what is exact.
            is_chosen = recorded == nominal or (recorded in HALVES and precision is not None)
            precision = nominal if is_chosen else widened(nominal)
        value = replace(result, dtype=with_precision(result.dtype, precision))
        if node.op in ("aten.type_as.default", "aten.to.other") and draft.info(node.args[1]):
            node = replace(
                node, op="aten.to.device", args=(source, Device(result.device), Named(value.dtype))
            )
            call = BoundCall(replace(node, kwargs=tuple(_copy_options(call))), self._job.catalog)
        elif call["dtype"] is not None:
            call.set("dtype", Named(value.dtype))
        info = draft.info(source)
        if info and packet(node.op) != "_to_copy":
            was_copy, is_copy = before.dtype != result.dtype, info.dtype != value.dtype
            if was_copy and not is_copy:
                if self._is_shared_visibly(node, source):
                    copy = draft.emit("clone.default", source, value=draft.copy_of(info))
                    call.node = replace(call.node, args=(copy, *call.node.args[1:]))
                elif info.device == value.device and call["memory_format"] is None and not call["copy"]:
                    value = info
        draft.add(call.node, value)

    def _is_shared_visibly(self, node: Node, source: str) -> bool:
        """Whether anyone could tell if the node returned the memory of ``source``."""
        old, new = self._aliases[source], self._aliases[node.name]
        is_written = max(old.last_write, new.last_write) > self._positions[node.name]
        return is_written or (new.outputs > 0 and old.visible)

    def _as_recorded(self, call: BoundCall) -> None:
        written = call.written()
        node = _map_operands(call.node, self._recorded_operand)
        if node != call.node:
            self._change.count("recorded-dtypes", call.op)
        self._add_writing(call.node, node, self._job.value(node), written)

    def _recorded_operand(self, arg: Arg) -> Arg:
        recorded = self._was(arg)
        return self.draft.cast(arg, recorded) if recorded else arg

    def _add_writing(self, old: Node, new: Node, value: Value | None, written: list[str]) -> None:
        """Add a call. What it writes to a cast of an operand is copied back."""
        draft = self.draft
        casts = dict(zip(operands(old), operands(new), strict=True))
        stale = [name for name in written if casts[name] != name]
        schema = self._job.catalog.schema(old.op)
        returns_it = bool(stale) and schema is not None and schema.returns_alias and type(value) is TensorInfo
        if returns_it and type(value) is TensorInfo:
            done = draft.add(replace(new, name=draft.fresh(new.name)), draft.values[casts[stale[0]]])
            draft.add(
                Node(old.name, "aten.copy_.default", (stale[0], done), None, old.origin),
                draft.values[stale[0]],
            )
        else:
            draft.add(new, value)
            for name in stale:
                if info := draft.info(name):
                    draft.emit("copy_.default", name, casts[name], value=info)
        if written:
            draft.forget_casts()

    def _compute(self, call: BoundCall, floating: list[str]) -> None:
        old, name, value = call.node, kinds.name_of(call.op), self._job.value(call.node)
        precisions = [precision_of(info.dtype) for info in tensor_infos(value)]
        recorded = next(filter(None, precisions), None) or _widest([str(self._was(arg)) for arg in floating])
        nominal, written = self._change.nominal(recorded), call.written()
        numbers = self._follow_numbers(call, nominal)
        precision = self._choose(call, floating, recorded, numbers)
        if precision != nominal and name not in kinds.PLAIN:
            self._change.count("wide-dtypes", call.op)
        for parameter, number in list(scalars.numbers(call)):
            if precision == WIDE != recorded and abs(number) > LIMITS[WIDE].max:
                self._job.block(f"{call.op} computes with {number}, which {WIDE} cannot hold")
            elif precision == WIDE != recorded and 0 < abs(number) < LIMITS[WIDE].tiny:
                call.set(parameter.name, math.copysign(LIMITS[WIDE].tiny, number))
        self._cast_operands(call, floating, precision)
        value = self._results(call, recorded, precision)
        results = tensor_infos(value)
        for parameter, arg in list(call):
            if type(arg) is Named and precision_of(arg.name):
                call.set(parameter.name, Named(with_precision(arg.name, precision)))
            elif (
                parameter.name == "dtype" and arg is None and "device" in call and results and any(precisions)
            ):
                call.set("dtype", Named(results[0].dtype))
        if call["half_to_float"]:
            call.set("half_to_float", False)
        self._add_writing(old, call.node, value, written)

    def _follow_numbers(self, call: BoundCall, nominal: str) -> list[float]:
        found = []
        for parameter, number in list(scalars.numbers(call)):
            found.append(scalars.followed(number, kinds.name_of(call.op), self._change.dtypes, nominal))
            if found[-1] != number:
                call.set(parameter.name, found[-1])
                self._change.count("limits", call.op)
        return found

    def _choose(self, call: BoundCall, floating: list[str], recorded: str, numbers: list[float]) -> str:
        """The precision in which the call computes."""
        draft, name, nominal = self.draft, kinds.name_of(call.op), self._change.nominal(recorded)
        if written := [precision for precision in map(draft.precision, call.written()) if precision]:
            precision = written[0]
            is_as_traced = precision == self._was(call.written()[0])
            is_fragile = not self._runs_in(call, precision) or (
                name in kinds.PLAIN and not all(scalars.fits(number, precision) for number in numbers)
            )
            return widened(precision) if is_fragile and not is_as_traced else precision
        if nominal not in HALVES or nominal == recorded:
            return nominal
        if not self._runs_in(call, nominal) or (id(self._graph), call.node.name) in self._change.flow.wide:
            return WIDE
        is_wide = [draft.precision(operand) != nominal for operand in floating]
        if name in kinds.HEAVY or name in kinds.RANDOM:
            return nominal
        if name in kinds.JOINS:
            return WIDE if all(is_wide) else nominal
        if name not in kinds.FUSED and not all(scalars.fits(number, nominal) for number in numbers):
            return WIDE
        if name in kinds.UPDATES:
            return WIDE if is_wide[0] or self._accumulates(call) else nominal
        return WIDE if any(is_wide) or not floating or self._is_fragile(call) else nominal

    def _accumulates(self, call: BoundCall) -> bool:
        return bool(call["accumulate"]) or call["reduce"] is not None

    def _is_fragile(self, call: BoundCall) -> bool:
        """A square leaves the range of float16, and positions are not exact in either half."""
        if kinds.name_of(call.op) not in kinds.PROMOTING | kinds.COMPARISONS:
            return False
        names = operands(call.node)
        dtypes = [info.dtype for info in map(self.draft.info, names) if info]
        return len(set(names)) < len(names) or any("int" in dtype for dtype in dtypes)

    def _runs_in(self, call: BoundCall, precision: str) -> bool:
        if precision not in HALVES:
            return True
        name = kinds.name_of(call.op)
        infos = [*self._job.results(call.node), *filter(None, map(self.draft.info, operands(call.node)))]
        for info in infos:
            refused = refusals.REFUSED_DTYPES.get((kind(self._job.target(info.device)), name), ())
            if is_complex(info.dtype) or info.layout != "strided" or precision in refused:
                return False
        return kinds.takes_halves(name)

    def _cast_operands(self, call: BoundCall, floating: list[str], precision: str) -> None:
        draft, name = self.draft, kinds.name_of(call.op)
        infos = {operand: info for operand in floating if (info := draft.info(operand))}
        decides = any(info.sizes and precision_of(info.dtype) == precision for info in infos.values())
        is_in_place = bool(call.written()) and draft.precision(call.written()[0]) == precision

        def cast(is_mask: bool, arg: Arg) -> Arg:
            if arg not in infos:
                return arg
            own = str(draft.precision(arg))
            is_promoted = not infos[str(arg)].sizes or (own in HALVES and precision not in HALVES)
            if name in kinds.PROMOTING and (is_in_place or (decides and is_promoted)):
                return arg
            return draft.cast(arg, precision, is_mask)

        for parameter, arg in list(call):
            # Of these operands, only the shape is read, or the kernel converts them itself.
            if ("device" in call and "dtype" in call and parameter.name == "self") or (
                name == "copy" and parameter.name == "src"
            ):
                continue
            is_mask = parameter.name in _MASKS or (name == "baddbmm" and parameter.name == "self")
            if (converted := map_arg(arg, functools.partial(cast, is_mask))) != arg:
                call.set(parameter.name, converted)

    def _results(self, call: BoundCall, recorded: str, precision: str) -> Value | None:
        value, name = self._job.value(call.node), kinds.name_of(call.op)
        if type(value) is not Group or precision not in HALVES:
            return self._retyped(value, precision)
        # Beside a result in half precision, these kernels return their statistics in float32.
        on_cpu = self._job.target(tensor_infos(value)[0].device) == "cpu"
        wide: tuple[int, ...] = ()
        if name.startswith("_scaled_dot_product") and "math" not in name:
            wide = (1,)
        elif name in kinds.BATCH_NORMS and not on_cpu:
            wide = (1, 2)
        if precision == recorded and not self._is_mixed(call):
            return value
        items = (
            self._retyped(item, WIDE if i in wide else precision) or item
            for i, item in enumerate(value.items)
        )
        return replace(value, items=tuple(items))

    def _is_mixed(self, call: BoundCall) -> bool:
        return len(set(filter(None, map(self._was, operands(self._recorded[call.node.name]))))) > 1

    def _region(self, node: Node) -> None:
        draft, value = self.draft, self._job.value(node)
        children = subgraphs_of(node, self._graph, self._recorded)
        passed = {name: passed_to(node, child, self._graph, self._uses) for name, child in children.items()}
        is_private = all(self._uses[name] == 1 for name in children) and "associative" not in node.op
        if not is_private:
            node = _map_operands(node, self._nominal_operand)
        wanted: list[str | None] = []
        if is_private and node.op in _CARRIED:
            wanted = [draft.precision(arg) for arg in flatten([node.args[_CARRIED[node.op]]])]
        for name, child in children.items():
            inputs = {inner: draft.precision(arg) for inner, arg in passed[name].items() if is_private}
            rewriter = Rewriter(self._change, child, inputs)
            if is_private and len(children) == 1 and node.op not in (*_CARRIED, "higher_order.map_impl"):
                wanted = [rewriter.draft.precision(arg) for arg in flatten([child.result])]
            self._subgraphs[name] = rewriter.finish(wanted)
        if node.op == autocast.REGION:
            # The casts that it made are in the graph now.
            dtype = node.args[1]
            if type(dtype) is Named and self._change.nominal(dtype.name) in HALVES:
                dtype = Named(self._change.nominal(dtype.name))
            node = replace(node, args=(node.args[0], dtype, False, *node.args[3:]))
        precisions = iter(wanted)
        if type(value) is Group:
            value = replace(
                value, items=tuple(self._retyped(i, next(precisions, None)) or i for i in value.items)
            )
        else:
            value = self._retyped(value, next(precisions, None))
        draft.add(node, value)
        draft.forget_casts()

    def _nominal_operand(self, arg: Arg) -> Arg:
        nominal = self._nominal(arg)
        return self.draft.cast(arg, nominal) if nominal else arg


def _copy_options(call: BoundCall) -> list[tuple[str, Arg]]:
    return [(name, call[name]) for name in ("non_blocking", "copy", "memory_format") if call[name]]
