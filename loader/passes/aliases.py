"""Which nodes of a graph may share memory, and who can write to it or see it."""

from collections.abc import Collection

from msgspec import Struct

from loader.passes.calls import BoundCall, Catalog, packet
from loader.passes.editing import Job
from loader.records import Graph, Node, fetched, operands, references

# Operators that may return an operand, or a view of one, though their schemas do not say so.
UNDECLARED = frozenset(
    """type_as dropout feature_dropout alpha_dropout feature_alpha_dropout conj_physical atleast_1d
    atleast_2d atleast_3d broadcast_tensors meshgrid cartesian_prod einsum sum_to_size to_dense
    _unsafe_view unsafe_split unsafe_chunk unsafe_split_with_sizes _autocast_to_reduced_precision
    _autocast_to_full_precision data prims.device_put prims.convert_element_type
    export.access_subclass_inner_tensor""".split()
)


def may_alias(op: str, catalog: Catalog) -> bool:
    schema = catalog.schema(op)
    return schema is None or schema.returns_alias or packet(op) in UNDECLARED


class Memory(Struct):
    last_write: int = -1
    external: bool = False
    outputs: int = 0

    @property
    def visible(self) -> bool:
        return self.external or self.outputs > 0


class Aliases:
    """Errs on the side of sharing.

    The nodes in ``separate`` are taken to return new memory, and with ``apart`` no two inputs to overlap.
    """

    def __init__(
        self, job: Job, graph: Graph, is_root: bool, separate: Collection[str] = (), apart: bool = False
    ) -> None:
        self._job, self._graph, self._apart = job, graph, apart
        self._parents: dict[str, str] = {}
        self._memory: dict[str, Memory] = {}
        self._nodes = {node.name: node for node in graph.nodes}
        self.sources: dict[str, list[str]] = {}
        """For each node that does not return new memory, the operands whose memory it returns."""
        self.written: dict[str, list[str]] = {}
        """For each node that writes, the operands that it writes to."""
        owners: dict[object, str] = {}
        specs = {spec.slot.name: spec for spec in job.program.inputs} if is_root else {}
        for position, node in enumerate(graph.nodes):
            self._memory[node.name] = Memory(external=node.op in ("placeholder", "get_attr"))
            if node.op == "placeholder":
                # A caller may pass overlapping tensors, and weights may lie in one storage.
                target = specs[node.name].target if is_root else None
                if job.results(node) and not apart:
                    memory = target and job.storages.get(target, target)
                    self.join(node.name, owners.setdefault(memory, node.name))
                continue
            shared, written = self._effects(node)
            if shared is not None and node.name not in separate:
                self.sources[node.name] = shared
                for name in shared:
                    self.join(node.name, name)
            if written:
                self.written[node.name] = written
            for name in written:
                self[name].last_write = position
        for name in references([graph.result]):
            self[name].outputs += 1

    def root(self, name: str) -> str:
        parents = self._parents
        while name in parents:
            parents[name] = parents.get(parents[name], parents[name])
            name = parents[name]
        return name

    def __getitem__(self, name: str) -> Memory:
        return self._memory[self.root(name)]

    def join(self, new: str, old: str) -> None:
        new, old = self.root(new), self.root(old)
        if new != old:
            a, b = self._memory.pop(new), self._memory[old]
            self._parents[new] = old
            self._memory[old] = Memory(
                max(a.last_write, b.last_write), a.external or b.external, a.outputs + b.outputs
            )

    def _effects(self, node: Node) -> tuple[list[str] | None, list[str]]:
        """The operands whose memory the node may return (None if it returns new memory), and those it writes."""
        if node.op == "operator.getitem":
            return [name for name in references(node.args[:1]) if name in self.sources] or None, []
        if node.op.startswith("functorch."):
            return operands(node)[:1], []
        call = BoundCall(node, self._job.catalog)
        if call.schema is None:
            region = node.op.startswith("higher_order.") and node.op != "higher_order.flex_attention"
            return self._region(node) if region else (None, [])
        written = call.written()
        if packet(node.op) == "set_":
            return operands(node), written
        if self._converts(node) or call["copy"] is True:
            return None, written
        if packet(node.op) in UNDECLARED and (packet(node.op) != "einsum" or len(operands(node)) == 1):
            return operands(node)[: 1 if packet(node.op) == "type_as" else None], written
        if call.schema.returns_alias and call.op == node.op:
            return references([arg for parameter, arg in call if parameter.aliased]), written
        return None, written

    def _converts(self, node: Node) -> bool:
        if packet(node.op) not in ("to", "type_as", "prims.convert_element_type") or not operands(node):
            return False
        before, after = self._job.results(self._nodes[operands(node)[0]]), self._job.results(node)
        return bool(before and after) and before[0].dtype != after[0].dtype

    def _region(self, node: Node) -> tuple[list[str], list[str]]:
        passed = [
            name
            for name in operands(node)
            if self._nodes[name].op != "get_attr" or self._job.results(self._nodes[name])
        ]
        returned, written = list[str](), list[str]()
        for child in subgraphs_of(node, self._graph, self._nodes).values():
            key = "aliases", id(child), self._apart
            if key not in self._job.memo:
                self._job.memo[key] = Aliases(self._job, child, is_root=False, apart=self._apart)
            inner = self._job.memo[key]
            inputs = [inner[n.name] for n in child.nodes if n.op == "placeholder"]
            if not node.op.startswith("higher_order.wrap") or len(inputs) != len(passed):
                # Other operators pass their operands on in ways of their own.
                external = [memory for memory in inner._memory.values() if memory.external]
                whole = Memory(
                    max((memory.last_write for memory in external), default=-1),
                    outputs=sum(memory.outputs for memory in external),
                )
                inputs = [whole] * len(passed)
            returned += [name for name, memory in zip(passed, inputs, strict=True) if memory.outputs]
            written += [name for name, memory in zip(passed, inputs, strict=True) if memory.last_write >= 0]
        return returned, written


def subgraphs_of(node: Node, graph: Graph, nodes: dict[str, Node]) -> dict[str, Graph]:
    """The subgraphs that a node is passed."""
    names = (fetched(nodes[name]) for name in operands(node) if nodes[name].op == "get_attr")
    return {name: graph.subgraphs[name] for name in names if name in graph.subgraphs}
