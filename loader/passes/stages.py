"""Cut a program between its modules into the stages of a pipeline. Every rank finds the same cuts."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from loader.errors import UsageError
from loader.format import trees
from loader.format.dtypes import ITEMSIZE
from loader.passes.aliases import Aliases
from loader.passes.calls import Catalog, aten
from loader.passes.cutting import Cutter, Index, returning
from loader.passes.editing import Context, Job
from loader.passes.flat import substitute
from loader.passes.lookups import index_sources, with_early_lookups
from loader.passes.scopes import Scopes, common
from loader.passes.ties import with_own_names
from loader.passes.untangling import with_direct_state
from loader.records import (
    INFERRED,
    Arg,
    Device,
    Items,
    Named,
    Node,
    Program,
    Signature,
    Symbolic,
    TensorInfo,
    Tree,
    operands,
    references,
    results,
    returned,
    tensor_infos,
)

# Cuts between larger modules are worth a heaviest stage that is heavier by this much.
_TOLERANCE = 1.1


class _Gap(Struct, frozen=True):
    """A place before the node at ``position``, inside ``depth`` calls of modules."""

    position: int
    depth: int
    crossing: tuple[str, ...]
    bytes_before: int


class Stages:
    def __init__(self, program: Program, storages: dict[str, int], catalog: Catalog) -> None:
        """``storages`` tells which weights share memory."""
        program = _without_idle_copies(with_direct_state(with_own_names(program), catalog))
        self._program = program = with_early_lookups(program, catalog)
        self._index = index = Index(program)
        self._scopes = Scopes(program, {path for path, _ in program.modules})
        self._body = [n for n in program.graph.nodes if n.op != "placeholder" and n.name not in index.loose]
        self._positions = {node.name: position for position, node in enumerate(self._body)}
        job = Job(program, Context(None, catalog), storages)
        self._aliases = Aliases(job, program.graph, is_root=True, apart=True)
        self._storages = storages
        self._writes: dict[str, int] = {}
        """For each block of memory, the position of the last write to it."""
        for name in index.nodes:
            if (written := self._aliases[name].last_write) >= 0:
                self._writes[self._aliases.root(name)] = self._positions[program.graph.nodes[written].name]

    def stage(self, number: int, count: int) -> Program:
        gaps, total = self._gaps()
        if len(gaps) < count - 1:
            raise UsageError(
                f"count can be at most {len(gaps) + 1} for this program, and is {count}. A cut lies between two "
                "modules, where only tensors cross and no state is written on both sides."
            )
        cuts = _balanced(gaps, total, count, index_sources(self._program))
        starts = [0, *(cut.position for cut in cuts), len(self._body)]
        outgoing = [arg for arg in returned(self._program) if type(arg) is str]
        # A stage passes on the sizes that later ones cannot measure, so those are cut first.
        sizes: list[str] = []
        for current in range(count - 1, number - 1, -1):
            incoming = cuts[current - 1].crossing if current else None
            program, sizes = self._cut(range(starts[current], starts[current + 1]), incoming, outgoing, sizes)
            outgoing = list(incoming or ())
        return program

    def _last_uses(self) -> dict[str, int]:
        """For each node, the last position that needs it. A size is needed wherever it is used."""
        index = self._index
        last = dict.fromkeys(references(returned(self._program)), len(self._body))
        for node in reversed(self._program.graph.nodes):
            if index.is_check(node.name) or index.is_query(node.name):
                continue
            positions = last if node.name in index.loose else self._positions
            for name in operands(node):
                last[name] = max(last.get(name, -1), positions.get(node.name, -1))
        return last

    def _indivisible(self) -> list[range]:
        """The positions before which a cut would part the uses of a weight or an input that is written."""
        index, root = self._index, self._aliases.root
        slots = {spec.target or spec.slot.name: spec.slot.name for spec in self._program.inputs}
        assigned = {
            slots[str(o.target)]: arg for o, arg in results(self._program) if o.kind.endswith("_mutation")
        }
        owners = {root(name): self._storages.get(str(target), name) for target, name in slots.items()}
        written = {
            owners[root(name)] for name in slots.values() if name in assigned or root(name) in self._writes
        }
        given = set(slots.values()) - index.weights.keys()
        uses: dict[object, list[int]] = {owner: [] for owner in written}
        for name in index.nodes:
            if (owner := owners.get(root(name))) in written:
                used = [*index.users[name], *references([assigned.get(name)])]
                uses[owner] += [self._positions[user] for user in used if user in self._positions]
                if name in given:
                    # Only the first stage has the caller's own tensors.
                    uses[owner].append(0)
        # A write of an input or a weight as it is has no node, and belongs to the first stage.
        for name, source in assigned.items():
            if source not in self._positions:
                for owner in {owners.get(root(name)), owners.get(root(str(source)))} & written:
                    uses[owner].append(0)
        return [range(min(found) + 1, max(found) + 1) for found in uses.values() if found]

    def _gaps(self) -> tuple[list[_Gap], int]:
        """Where a cut may lie, and the bytes of all weights."""
        index, stacks, last = self._index, self._scopes.stacks, self._last_uses()
        forbidden = set[int]().union(*self._indivisible())
        inputs = (spec.slot.name for spec in self._program.inputs if spec.kind == "user_input")
        # A dynamic int travels as a size.
        live = [name for name in inputs if index.is_tensor(name) or not _is_size(index, name)]
        gaps, totals = [], self._running_bytes()
        for position, (before, node) in enumerate(itertools.pairwise(self._body), 1):
            live = [name for name in (*live, before.name) if last.get(name, -1) >= position]
            is_between = stacks[before.name] != stacks[node.name] or not stacks[node.name]
            if is_between and live and position not in forbidden and self._can_cross(live, position):
                depth = len(common([stacks[before.name], stacks[node.name]]))
                gaps.append(_Gap(position, depth, tuple(live), totals[position]))
        return gaps, totals[-1]

    def _can_cross(self, names: Collection[str], position: int) -> bool:
        """Tensors arrive as copies, so two that share memory must not be written to afterwards."""
        values = [self._index.value(name) for name in names]
        shared = Counter(map(self._aliases.root, names))
        return all(type(value) is TensorInfo and value.layout == "strided" for value in values) and all(
            count == 1 or self._writes.get(root, -1) < position for root, count in shared.items()
        )

    def _running_bytes(self) -> list[int]:
        """Of the weights before each position. One that is used again after others counts again."""
        totals, last = [0], dict[object, int]()
        for node in self._body:
            totals.append(totals[-1])
            for name in filter(self._index.weights.__contains__, operands(node)):
                storage = self._storages.get(str(self._index.weights[name].target), name)
                infos = tensor_infos(self._index.value(name))
                size = sum(
                    math.prod(s for s in i.sizes if isinstance(s, int)) * ITEMSIZE[i.dtype] for i in infos
                )
                if storage not in last or totals[-1] - last[storage] > size // 2:
                    totals[-1] += size
                last[storage] = totals[-1]
        return totals

    def _cut(
        self, span: range, incoming: Sequence[str] | None, outgoing: Sequence[str], sizes: Sequence[str]
    ) -> tuple[Program, list[str]]:
        """A stage, and the sizes that it needs from the one before. ``incoming`` is None for the first stage.

        It returns the ``outgoing`` tensors, and then for each of the ``sizes`` a tensor of that length.
        """
        program, index = self._program, self._index
        cutter = Cutter(index, like=program if incoming is None else None)
        copies: dict[str, str] = {}
        for name in incoming or ():
            cutter.take(name)
        for name in incoming or ():
            if self._writes.get(self._aliases.root(name), -1) in span:
                # What a stage receives is a leaf of autograd, and a buffer of the transport.
                copies[name] = cutter.fresh(name)
                cutter.add(Node(copies[name], "aten.clone.default", (name,), index.nodes[name].value))
        for node in self._body[span.start : span.stop]:
            cutter.add(substitute(node, copies))
        leaves: list[Arg] = [copies.get(name, name) for name in outgoing]
        if span.stop < len(self._body):
            leaves = [_emit(cutter, "contiguous", leaf) for leaf in leaves]
            for size in sizes:
                carrier = _emit(
                    cutter, "zeros", Items((size,)), dtype=Named("bool"), device=Device(self._device)
                )
                leaves.append(carrier)
        own = {node.name for node in self._body[span.start : span.stop]}
        writes = [
            (output, arg)
            for output, arg in results(program)
            if output.kind.endswith("_mutation")
            and (arg in own or (incoming is None and arg not in self._positions))
        ]
        for name in references(leaves):
            cutter.need(name)
        for size in cutter.missing:
            expr = cast(Symbolic, index.value(size)).expr
            cutter.measure_instead(size, TensorInfo("bool", self._device, (expr,), (1,)))
        out_tree = trees.LEAF if len(leaves) == 1 else Tree("tuple", (trees.LEAF,) * len(leaves))
        outputs = [*writes, *returning(leaves)]
        if incoming is None:
            stage = cutter.finish(outputs, replace(program.signature, out_tree=out_tree))
            stage = replace(stage, guards=program.guards, examples=program.examples)
        else:
            stage = cutter.finish(outputs, Signature(trees.positional(len(cutter.inputs)), out_tree))
        paths = {scope.path for name in own for scope in self._scopes.stacks[name]}
        modules = tuple((path, None) for path, _ in program.modules if path in paths)
        return replace(stage, modules=modules), cutter.missing

    @property
    def _device(self) -> str:
        infos = (info for node in self._body for info in tensor_infos(self._index.value(node.name)))
        return max((info.device for info in infos), key=lambda device: device != "cpu")


def _without_idle_copies(program: Program) -> Program:
    """For ``self.count += 1``, export ends the graph with a copy of the buffer to itself, which would bar every cut."""
    graph = program.graph
    used = {*references([graph.result]), *(name for node in graph.nodes for name in operands(node))}

    def is_idle(node: Node) -> bool:
        is_copy = node.op == "aten.copy_.default" and len(node.args) > 1
        return is_copy and node.args[0] == node.args[1] and node.name not in used

    return replace(program, graph=replace(graph, nodes=tuple(itertools.filterfalse(is_idle, graph.nodes))))


def _emit(cutter: Cutter, op: str, arg: Arg, **kwargs: Arg) -> str:
    node = Node(cutter.fresh(op), aten(op), (arg,), INFERRED, None, tuple(kwargs.items()))
    cutter.add(node)
    return node.name


def _is_size(index: Index, name: str) -> bool:
    value = index.value(name)
    return type(value) is Symbolic and value.kind == "int"


def _balanced(gaps: Sequence[_Gap], total: int, count: int, indices: set[str]) -> list[_Gap]:
    """Cuts that give parts of about equal weight. ``total`` is the bytes of all weights.

    Of those, the best pass no ``indices``, then leave no stage without weights, and then lie between the
    largest modules.
    """

    def stage_bytes(cuts: list[_Gap]) -> list[int]:
        bounds = [0, *(cut.bytes_before for cut in cuts), total]
        return [end - start for start, end in itertools.pairwise(bounds)]

    def flaws(cuts: list[_Gap]) -> tuple[bool, int]:
        return any(not indices.isdisjoint(cut.crossing) for cut in cuts), stage_bytes(cuts).count(0)

    if count == 1:
        return []
    options = []
    for avoided, depth in itertools.product((indices, set[str]()), sorted({gap.depth for gap in gaps})):
        allowed = [gap for gap in gaps if gap.depth <= depth and avoided.isdisjoint(gap.crossing)]
        if len(allowed) >= count - 1:
            options.append(_evenly(allowed, total, count))
    limit = min(max(stage_bytes(cuts)) for cuts in options) * _TOLERANCE
    return min((cuts for cuts in options if max(stage_bytes(cuts)) <= limit), key=flaws)


def _evenly(gaps: Sequence[_Gap], total: int, count: int) -> list[_Gap]:
    """Each cut is the nearest to an equal share of what is left."""
    # Two cuts with no weight between them would make a stage without weights, so only the better one counts.
    ranked = sorted(gaps, key=lambda gap: (len(gap.crossing), gap.depth))
    by_bytes = {gap.bytes_before: gap for gap in reversed(ranked) if 0 < gap.bytes_before < total}
    sums = sorted(by_bytes)
    if len(sums) < count - 1:
        spare = [gap for gap in ranked if by_bytes.get(gap.bytes_before) is not gap]
        return sorted([*by_bytes.values(), *spare][: count - 1], key=lambda gap: gap.position)
    cuts: list[_Gap] = []
    first = done = 0
    for stages_left in range(count, 1, -1):
        share = done + (total - done) / stages_left
        # Each later cut needs a place of its own.
        places = range(first, len(sums) - (stages_left - 2))
        nearest = min(places, key=lambda place: abs(sums[place] - share))
        first, done = nearest + 1, sums[nearest]
        cuts.append(by_bytes[done])
    return cuts
