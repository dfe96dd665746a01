"""The state of a pass, and the editor through which rules change a graph."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from loader.format.interning import Table
from loader.passes.calls import BoundCall, Catalog, aten
from loader.passes.devices.mapping import HOST, DeviceMap, devices_of, kind
from loader.records import (
    INFERRED,
    Arg,
    Graph,
    Items,
    Node,
    Program,
    TensorInfo,
    Value,
    operands,
    tensor_infos,
)
from loader.weights.storing import Cast

Purpose = Literal["module", "program", "file"]
"""What the programs will become. A file may be loaded on any machine, and the others run on this one."""
Crossing = Literal["input", "weight", "output"]
"""What a transfer moves: an input from wherever it is, a read-only weight, or an output to the caller."""


class Context(Struct):
    """What the passes of one plan share."""

    target: DeviceMap | None
    catalog: Catalog
    purpose: Purpose = "module"
    default_dtype: str = "float32"
    rewrites: Counter[tuple[str, str]] = field(default_factory=Counter)
    obstacles: dict[str, None] = {}
    dtypes: Mapping[str, Mapping[str, str]] | None = None
    """For each program, from recorded floating dtypes to new ones."""
    casts: dict[int, Cast] = {}
    """The storages whose dtype has changed."""
    refused: set[str] = set()
    """The dtypes that obstacles are about."""
    placement: Mapping[str, str] | None = None
    """From module paths to devices."""
    crossings: dict[str, dict[str, Crossing]] = {}
    """For each program, the transfers that need no fresh copy at each call, by their names."""
    first_inputs: dict[str, str | None] = {}
    """For each program, the input on whose device its outputs are returned."""
    replicas: dict[tuple[int, str], None] = {}
    """Each read-only entry of the tensor table with each further device that uses it."""


class Job:
    """One program in one pass. ``storages`` tells which weights share memory.

    Rules see the recorded devices: the map is applied to them last.
    """

    def __init__(self, program: Program, context: Context, storages: Mapping[str, int] | None = None) -> None:
        self.program, self.context, self.storages = program, context, storages or {}
        self.target, self.catalog = context.target or DeviceMap(), context.catalog
        self.devices, self.values = devices_of(program), Table(program.values)
        self.memo: dict[object, Any] = {}

    def changes_type(self, device: str) -> bool:
        return kind(self.target(device)) != kind(device)

    def leaves_host(self, device: str) -> bool:
        return kind(device) == "cpu" != self.target(device)

    def is_foreign(self, device: str) -> bool:
        """Whether other kernels will run in place of those that the trace saw on this device."""
        target = self.target(device)
        return target != "meta" and (self.changes_type(device) or self.catalog.may_differ(target))

    def value(self, node: Node) -> Value | None:
        return None if node.value is None or node.value == INFERRED else self.values.items[node.value]

    def results(self, node: Node) -> list[TensorInfo]:
        return tensor_infos(self.value(node))

    def block(self, obstacle: str, dtype: str | None = None) -> None:
        """``dtype`` is one that the target refuses, if that is the cause."""
        self.context.obstacles[obstacle] = None
        if dtype:
            self.context.refused.add(dtype)


class Editor:
    """One graph, under the autocast regions (``{device type: dtype}``) that enclose it."""

    def __init__(self, job: Job, graph: Graph, autocast: Mapping[str, str], is_root: bool) -> None:
        self.job, self.graph, self.autocast, self.is_root = job, graph, autocast, is_root
        self.rule = ""
        self.nodes = {node.name: node for node in graph.nodes}
        self.ops = {node.op for node in graph.nodes}
        self.emitted: list[Node] = []
        self._current: Node
        self._serial = 0

    def call(self, node: Node) -> BoundCall:
        return BoundCall(node, self.job.catalog)

    def info(self, arg: Arg) -> TensorInfo | None:
        """What was recorded of the tensor that an argument refers to."""
        value = self.job.value(self.nodes[arg]) if type(arg) is str else None
        return value if type(value) is TensorInfo else None

    def deciding(self, node: Node) -> TensorInfo | None:
        """The tensor whose device and layout pick the node's kernel."""
        infos = [info for info in map(self.info, operands(node)) if info]
        if not infos or "layout" in self.call(node):
            infos = self.job.results(node) or infos
        return max(
            infos,
            key=lambda info: (info.layout != "strided", kind(info.device) not in ("cpu", HOST)),
            default=None,
        )

    def rewrite(
        self, visit: Callable[[Node], Node | None], wanted: Callable[[str], object] | None = None
    ) -> None:
        """Replace each node whose operator is wanted by what ``visit`` emits, and then what it returns."""
        ops = {op for op in self.ops if wanted is None or wanted(op)}
        if not ops:
            return
        nodes: list[Node] = []
        for node in self.graph.nodes:
            if node.op not in ops:
                nodes.append(node)
                continue
            self._current = node
            result = visit(node)
            if self.emitted or (result is not node and result is not None and result != node):
                self.job.context.rewrites[self.rule, node.op] += 1
                for new in filter(None, (*self.emitted, result)):
                    self.nodes[new.name] = new
                    self.ops.add(new.op)
                nodes += self.emitted
                self.emitted = []
            if result:
                nodes.append(result)
        self.graph = replace(self.graph, nodes=tuple(nodes))

    def keep(self, node: Node, value: Value | None = None) -> str:
        """Emit a node under a new name, so that what follows it can take over the old one."""
        name = node.name
        while name in self.nodes:
            self._serial += 1
            name = f"{self._current.name}_{self._serial}"
        self.nodes[name] = replace(
            node, name=name, value=node.value if value is None else self.job.values.add(value)
        )
        self.emitted.append(self.nodes[name])
        return name

    def emit(self, op: str, *args: Any, value: Value | None = None, **kwargs: Arg) -> str:
        """Add a call before the current node, and give its name. Without a ``value``, that is left to be inferred."""
        return self.keep(replace(self.become(op, *args, **kwargs), value=INFERRED), value)

    def become(self, op: str, *args: Any, **kwargs: Arg) -> Node:
        """The current node as another call. An operator with no namespace is aten's, and lists are wrapped."""
        op = op if op.startswith("operator.") else aten(op)
        wrapped = tuple(Items(tuple(arg)) if isinstance(arg, list) else arg for arg in args)
        return replace(self._current, op=op, args=wrapped, kwargs=tuple(kwargs.items()))
