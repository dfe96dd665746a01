"""A graph under construction, in which any tensor can be had in another precision."""

from msgspec.structs import replace

from loader.format.interning import Table
from loader.passes.calls import packet
from loader.passes.devices import layout
from loader.passes.dtypes.precisions import LIMITS, precision_of, with_precision
from loader.passes.editing import Job
from loader.records import Arg, Graph, Named, Node, TensorInfo, Value


class Draft:
    def __init__(self, job: Job, graph: Graph, table: Table[Value]) -> None:
        self._job, self._table = job, table
        self._taken = {node.name for node in graph.nodes}
        self._casts: dict[tuple[str, str, bool], str] = {}
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Value | None] = {}

    def add(self, node: Node, value: Value | None) -> str:
        self.nodes[node.name] = replace(node, value=None if value is None else self._table.add(value))
        self.values[node.name] = value
        return node.name

    def fresh(self, stem: str) -> str:
        name, serial = stem, 0
        while name in self._taken:
            serial += 1
            name = f"{stem}_{serial}"
        self._taken.add(name)
        return name

    def emit(self, op: str, source: str, *args: Arg, value: TensorInfo, **kwargs: Arg) -> str:
        """A call of an aten operator, with ``source`` as its first argument."""
        name, origin = self.fresh(f"{source}_{value.dtype}"), self.nodes[source].origin
        return self.add(Node(name, f"aten.{op}", (source, *args), None, origin, tuple(kwargs.items())), value)

    def info(self, arg: Arg) -> TensorInfo | None:
        value = self.values.get(arg) if type(arg) is str else None
        return value if type(value) is TensorInfo else None

    def precision(self, arg: Arg) -> str | None:
        info = self.info(arg)
        return precision_of(info.dtype) if info else None

    def forget_casts(self) -> None:
        """After a write, they may be stale."""
        self._casts.clear()

    def cast(self, arg: Arg, precision: str, is_mask: bool = False) -> Arg:
        """With ``is_mask``, a finite number stays finite: a row of nothing but -inf has no softmax."""
        info = self.info(arg)
        if info is None or (dtype := with_precision(info.dtype, precision)) == info.dtype:
            return arg
        key = str(arg), dtype, is_mask
        if key not in self._casts:
            self._casts[key] = self._cast(self.nodes[str(arg)], info, dtype, is_mask)
        return self._casts[key]

    def _cast(self, node: Node, info: TensorInfo, dtype: str, is_mask: bool) -> str:
        precision = str(precision_of(dtype))
        # A copy would fill in the repeats of an expansion, and lose the padding that aligns a mask's rows.
        if packet(node.op) == "expand" or (is_mask and packet(node.op) == "slice"):
            base = str(self.cast(node.args[0], precision, is_mask))
            if self.copy_of(before := self.info(node.args[0]) or info).strides == before.strides:
                view = replace(node, name=self.fresh(f"{node.name}_{dtype}"), args=(base, *node.args[1:]))
                offset = info.offset if before.offset == 0 else 0
                return self.add(view, replace(info, dtype=dtype, offset=offset))
        name, copy = node.name, self.copy_of(info)
        if is_mask and LIMITS[precision].max < LIMITS[info.dtype].max:
            flags = replace(copy, dtype="bool", requires_grad=False)
            infinite = self.emit("eq.Scalar", name, Named("-inf"), value=flags)
            clamped = self.emit("clamp.default", name, -LIMITS[precision].max, value=copy)
            name = self.emit("where.self", infinite, name, clamped, value=copy)
        return self.emit("_to_copy.default", name, dtype=Named(dtype), value=replace(copy, dtype=dtype))

    def copy_of(self, info: TensorInfo) -> TensorInfo:
        return layout.copy_of(info, self._job.program.symbols)
