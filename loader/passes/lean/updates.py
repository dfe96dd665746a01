"""Write the updates of a functional graph straight to their buffers, so that a cache is not copied at each call."""

from msgspec import Struct

from loader.passes.aliases import may_alias
from loader.passes.calls import packet
from loader.passes.devices.layout import reads_strides
from loader.passes.flat import PUT_SLICE
from loader.passes.lean.draft import Draft, Same, Seen, is_alike
from loader.passes.lean.scatters import SCATTERS, as_scatter, scatters_to, undoes
from loader.passes.views import VIEWS
from loader.records import Items, Node, operands

# The result of these has the sizes of the first operand, whatever the others'.
_PARTIAL = frozenset(
    "copy index_put index_copy index_add index_fill scatter scatter_add masked_scatter".split()
)
_WHOLE = frozenset("add sub mul fill masked_fill".split())


class _Update(Struct):
    """A node whose value is ``base`` with some elements changed."""

    node: Node
    base: str
    start: str
    """The first value in the line of bases."""
    inner: str | None = None
    """If the node only puts a view of the base back: the last update of that view. In place, it does nothing."""


class _Finder:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._positions = {node.name: index for index, node in enumerate(draft.graph.nodes)}
        self.updates: dict[str, _Update] = {}
        nodes = [as_scatter(draft, node) for node in draft.graph.nodes]
        for node in nodes:
            self._note(node)
        self._users = draft.users(draft.needed(nodes))

    def _note(self, node: Node) -> None:
        draft, updates = self._draft, self.updates
        if not node.args or type(base := node.args[0]) is not str:
            return
        inner = None
        if node.op in SCATTERS and len(node.args) > 1:
            source = updates.get(str(node.args[1]))
            if source and scatters_to(draft, node, draft.nodes[source.start]):
                inner = source.node.name
        elif base in updates and undoes(draft, node, view := draft.nodes[updates[base].start]):
            inner, base = base, str(view.args[0])
        elif not self._can_write(node):
            return
        updates[node.name] = _Update(node, base, updates[base].start if base in updates else base, inner)

    def _can_write(self, node: Node) -> bool:
        draft, name = self._draft, packet(node.op)
        if not (name in _PARTIAL or (name in _WHOLE and node.name in draft.fixed)):
            return False
        before, after = draft.info(node.args[0]), draft.info(node.name)
        is_kept = before and after and (before.dtype, before.sizes) == (after.dtype, after.sizes)
        return bool(is_kept and draft.in_place_form(node))

    def chain(self, assignment: Node) -> list[_Update]:
        """The updates that end in this assignment, if they may all be made in place."""
        target, value = map(str, assignment.args)
        line, before = self._line(value), self._draft.info(target)
        if not line or line[0].base != target or not before:
            return []
        # Readers must find the strides that they found in the copies. The copies of views have others.
        if not all((after := self._draft.info(step.node.name)) and is_alike(before, after) for step in line):
            return []
        chain = list(line)
        for step in chain:
            chain += self._line(step.inner)
        if any(len(self._users[step.node.name]) != 1 for step in chain[len(line) :]):
            return []
        chain.sort(key=lambda step: self._positions[step.node.name])
        returns = {step.node.name for step in chain if step.inner}
        write = None
        for step in reversed(chain):
            if not self._is_read_before(write, step.node.name, returns, assignment):
                return []
            write = write if step.inner else step.node
        return chain if self._is_read_before(write, target, returns, assignment) else []

    def _line(self, value: str | None) -> list[_Update]:
        line = []
        while value is not None and value in self.updates:
            line.append(self.updates[value])
            value = line[-1].base
        return line[::-1]

    def _is_read_before(self, write: Node | None, value: str, returns: set[str], assignment: Node) -> bool:
        """Whether all that reads the value, or a view of it, does so before that write, which is the next."""
        draft, positions = self._draft, self._positions
        pending, met = [value], {value}
        for name in pending:
            for user in self._users[name]:
                if user is assignment or (user.op == "output" and draft.nodes[value].op == "placeholder"):
                    continue
                # x[i] += y ends with a copy of a view to itself.
                is_once = operands(user).count(name) == 1 or user.op == "aten.copy.default"
                if is_once and user.args[0] == name and (user is write or user.name in returns):
                    continue
                if user.op == "output" or not self._only_reads(user):
                    return False
                if packet(user.op) not in VIEWS and write and positions[user.name] >= positions[write.name]:
                    return False
                if user.name not in met and may_alias(user.op, draft.catalog):
                    met.add(user.name)
                    pending.append(user.name)
        return True

    def _only_reads(self, node: Node) -> bool:
        call = self._draft.call(node)
        if node.op.startswith("aten.") and reads_strides(node.op):
            return False
        return node.op == "operator.getitem" or (call.schema is not None and not call.written())


def write_through(draft: Draft) -> list[str]:
    """Returns the placeholders that are now written earlier. The caller sees to it that no other overlaps them."""
    finder = _Finder(draft)
    assignments = [draft.nodes[name] for name in draft.flat.assignments]
    chains = {node.name: finder.chain(node) for node in assignments if node.op == "aten.copy_.default"}
    steps = {step.node.name: step for chain in chains.values() for step in chain}

    def visit(node: Node) -> Node | Same | None:
        if node.name not in steps:
            return None if chains.get(node.name) else node
        step, node = steps[node.name], as_scatter(draft, node)
        if step.inner:
            # A view that is undone stands, by now, for the view that was changed.
            return Same(node.args[0] if node.op in SCATTERS else draft.nodes[str(node.args[0])].args[0])
        if node.op in SCATTERS:
            base, source, *rest = node.args
            part = Seen(draft.info(source))
            view = draft.emit(SCATTERS[node.op], base, *rest, seen=part, fixed=False, **dict(node.kwargs))
            draft.emit("aten.copy_.default", view, source, seen=part, fixed=False)
        else:
            op, seen = str(draft.in_place_form(node)), Seen(draft.info(node.args[0]))
            draft.emit(op, *node.args, seen=seen, fixed=False, **dict(node.kwargs))
        return Same(node.args[0])

    draft.rewrite(visit)
    return [str(node.args[0]) for node in assignments if chains.get(node.name)]


def put_slices(draft: Draft) -> None:
    """Write one step of a cache by a quicker call. No pass may follow, since that call has no schema."""

    def visit(node: Node) -> Node:
        if node.op != "aten.index_put_.default":
            return node
        call = draft.call(node)
        if call["accumulate"] or type(indices := call["indices"]) is not Items:
            return node
        *skipped, last = indices.items
        target, index, values = map(draft.info, (call["self"], last, call["values"]))
        if any(skipped) or not (target and index and values) or not draft.fixed >= {last, call["values"]}:
            return node
        # With a single index, the order of the writes cannot matter.
        if (index.dtype, index.sizes) != ("int64", (1,)) or {target.device, values.device} != {"cpu"}:
            return node
        dim = len(skipped)
        if values.sizes != (*target.sizes[:dim], 1, *target.sizes[dim + 1 :]):
            return node
        return Node(node.name, PUT_SLICE, (call["self"], dim, last, call["values"]))

    draft.rewrite(visit)
