"""A program as plain typed data: what lies between a file and torch.

These classes are also the schema of the file format (docs/format.md), so the order of fields matters.
Only forward references are quoted: msgspec compiles each quoted annotation at the first load in a process.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal, Union, cast, get_args

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Layout = Literal["strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"]
Assumption = Literal["integer", "real", "positive", "nonnegative"]
ASSUMPTIONS: tuple[Assumption, ...] = get_args(Assumption)


class Record(Struct, frozen=True, array_like=True, gc=False):
    pass


class Tagged(Record, frozen=True, tag=str.lower):
    pass


# Arguments. A bare string refers to the node of that name; Text is a string literal.


class Text(Tagged, frozen=True):
    value: str


class Device(Tagged, frozen=True):
    name: str


class Named(Tagged, frozen=True):
    """A dtype, layout or memory format; or inf, -inf, nan or ellipsis."""

    name: str


class Operator(Tagged, frozen=True):
    name: str


class Items(Tagged, frozen=True):
    """A container. The items of a dict alternate between keys and values."""

    items: "tuple[Arg, ...]"
    kind: Literal["list", "tuple", "dict", "size", "slice", "complex", "bytes"] = "list"


class Member(Tagged, frozen=True):
    """A member of an enum."""

    cls: str
    name: str
    value: "Arg"


class Instance(Tagged, frozen=True):
    """An instance of a dataclass."""

    cls: str
    fields: "tuple[tuple[str, Arg], ...]"


Arg = Union[None, bool, int, float, str, Text, Device, Named, Operator, Items, Member, Instance]  # noqa: UP007


# Expressions over sizes. A bare string is a symbol.


class Call(Record, frozen=True, cache_hash=True):
    """One object may be an argument many times over, so walk it with ``expressions.Fold``, not by recursion."""

    function: str
    args: "tuple[Expr, ...]" = ()


Expr = Union[int, str, Call]  # noqa: UP007


class Symbol(Record, frozen=True):
    """``hint`` is the example's value, and None where the value depends on data."""

    hint: int | float | None
    assumptions: tuple[Assumption, ...]
    lower: int | float | None = None
    upper: int | float | None = None


class Range(Record, frozen=True):
    expr: Expr
    lower: int | float | None
    upper: int | float | None


# What tracing saw a node return.


class TensorInfo(Tagged, frozen=True):
    dtype: str
    device: str
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr = 0
    requires_grad: bool = False
    layout: Layout = "strided"


class WrapperInfo(Tagged, frozen=True):
    outer: TensorInfo
    cls: str
    context: Arg
    inner: "tuple[tuple[str, Value], ...]"


class Symbolic(Tagged, frozen=True):
    kind: Literal["int", "float", "bool"]
    expr: Expr


class Constant(Tagged, frozen=True):
    value: Arg


class Group(Tagged, frozen=True):
    items: "tuple[Value, ...]"
    kind: Literal["tuple", "list"] = "tuple"


class GeneratorInfo(Tagged, frozen=True):
    pass


Value = Union[TensorInfo, WrapperInfo, Symbolic, Constant, Group, GeneratorInfo]  # noqa: UP007


# Graphs.

INFERRED = -1
"""In place of a value's index: relocation added this node, and its value follows from its arguments."""


class Node(Record, frozen=True):
    name: str
    op: str
    args: tuple[Arg, ...] = ()
    value: Annotated[int, Meta(ge=INFERRED)] | None = None
    origin: Count | None = None
    kwargs: tuple[tuple[str, Arg], ...] = ()


class Graph(Record, frozen=True):
    """``subgraphs`` and ``attributes`` hold what ``get_attr`` nodes fetch; the latter by state name."""

    nodes: tuple[Node, ...]
    result: Arg
    subgraphs: "dict[str, Graph]" = {}
    attributes: dict[str, str] = {}


class Frame(Record, frozen=True):
    file: str
    line: Count
    function: str


class Scope(Record, frozen=True):
    key: str
    path: str
    cls: str


class Origin(Record, frozen=True):
    """Where a node came from, as indices into the program's frames and scopes."""

    frames: tuple[Count, ...]
    scopes: tuple[Count, ...]
    torch_fn: tuple[str, str] | None = None
    custom: Arg = None


# Signatures.


class Tree(Record, frozen=True):
    """The structure of inputs or outputs. ``absent`` names the fields of a class that hold None."""

    kind: Literal[
        "leaf", "tuple", "list", "dict", "ordereddict", "defaultdict", "deque", "namedtuple", "class"
    ]
    children: "tuple[Tree, ...]" = ()
    context: Arg = None
    cls: str = ""
    absent: tuple[str, ...] = ()
    dumped: bool = False


class Slot(Record, frozen=True):
    kind: Literal["tensor", "int", "float", "bool", "constant", "object", "token"]
    name: str
    constant: Arg = None


class Input(Record, frozen=True):
    kind: Literal["user_input", "parameter", "buffer", "constant_tensor", "custom_obj", "token"]
    slot: Slot
    target: str | None = None


class Output(Record, frozen=True):
    kind: Literal[
        "user_output",
        "loss_output",
        "buffer_mutation",
        "parameter_mutation",
        "user_input_mutation",
        "gradient_to_parameter",
        "gradient_to_user_input",
        "token",
    ]
    slot: Slot
    target: str | None = None


class Signature(Record, frozen=True):
    in_tree: Tree
    out_tree: Tree
    arg_names: tuple[str, ...] | None = None
    inputs: tuple[Slot, ...] = ()
    outputs: tuple[Slot, ...] = ()


class State(Record, frozen=True):
    """A name for an entry of the tensor table. A transient is a buffer that is not persistent."""

    name: str
    kind: Literal["parameter", "buffer", "transient", "constant", "attribute"]
    tensor: Count

    @property
    def persistent(self) -> bool:
        return self.kind in ("parameter", "buffer")


class Examples(Record, frozen=True):
    """Example inputs. A leaf is an index into the tensor table, or a constant."""

    tree: Tree
    leaves: tuple[Count | Constant, ...]


class Program(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    graph: Graph
    values: tuple[Value, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    signature: Signature
    dialect: str
    state: tuple[State, ...] = ()
    modules: tuple[tuple[str, Signature | None], ...] = ()
    symbols: dict[str, Symbol] = {}
    ranges: tuple[Range, ...] = ()
    guards: tuple[Expr, ...] = ()
    examples: Examples | None = None
    origins: tuple[Origin, ...] = ()
    frames: tuple[Frame, ...] = ()
    scopes: tuple[Scope, ...] = ()
    custom: Arg = None
    variant_of: str | None = None
    """The program for which this one may stand, on another kind of device."""


# The tensor table.


class View(Tagged, frozen=True):
    storage: Count
    dtype: str
    sizes: tuple[Count, ...]
    strides: tuple[Count, ...]
    offset: Count = 0
    requires_grad: bool = False
    conj: bool = False
    neg: bool = False


class Sparse(Tagged, frozen=True):
    layout: Layout
    sizes: tuple[Count, ...]
    parts: tuple[tuple[str, Count], ...]
    requires_grad: bool = False
    coalesced: bool = False


class Wrapper(Tagged, frozen=True):
    """A tensor subclass, taken apart by its flatten protocol."""

    cls: str
    context: Arg
    dtype: str
    sizes: tuple[Count, ...]
    strides: tuple[Count, ...]
    parts: tuple[tuple[str, Count], ...]
    requires_grad: bool = False


class Generator(Tagged, frozen=True):
    device: str
    seed: Annotated[int, Meta(ge=0)]
    state: bytes


Entry = Union[View, Sparse, Wrapper, Generator]  # noqa: UP007


class Piece(Record, frozen=True):
    """A tensor of a shard, and the place in a storage that it fills."""

    shard: Count
    start: Count
    key: str
    checksum: str
    dtype: str
    sizes: tuple[Count, ...]
    offset: Count = 0
    strides: tuple[Count, ...] | None = None


class Storage(Record, frozen=True):
    """``pieces`` is None where the program had fake or meta weights. Bytes outside any piece are zero."""

    device: str
    nbytes: Count
    pieces: tuple[Piece, ...] | None = None


class Shard(Record, frozen=True):
    name: str
    nbytes: Count
    header_nbytes: Count = 0
    header_checksum: str = ""


class Contents(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    programs: dict[str, Program]
    tensors: tuple[Entry, ...] = ()
    storages: tuple[Storage, ...] = ()
    copies: tuple[tuple[Count, Count], ...] = ()
    """Only in a file: storages that have the pieces of another, each with that one."""


class Manifest(Struct, frozen=True, omit_defaults=True):
    format: int
    requires: dict[str, str]
    producer: dict[str, str]
    programs: tuple[str, ...]
    shards: tuple[Shard, ...]
    extra_files: tuple[str, ...]
    metadata: dict[str, Any]
    json_metadata: tuple[str, ...] = ()
    """Only in a file: the keys of ``metadata`` whose strings are the JSON of another value."""


def graphs(graph: Graph) -> Iterator[Graph]:
    """The graph and its subgraphs at every depth."""
    yield graph
    for child in graph.subgraphs.values():
        yield from graphs(child)


def flatten(args: Iterable[Arg]) -> list[Arg]:
    """The arguments, with containers opened at every depth."""
    found: list[Arg] = []
    for arg in args:
        if type(arg) is Items:
            found += flatten(arg.items)
        else:
            found.append(arg)
    return found


def arguments(node: Node) -> list[Arg]:
    return flatten(node.args + tuple(arg for _, arg in node.kwargs) if node.kwargs else node.args)


def references(args: Iterable[Arg]) -> list[str]:
    return [arg for arg in flatten(args) if type(arg) is str]


def operands(node: Node) -> list[str]:
    return [arg for arg in arguments(node) if type(arg) is str]


def fetched(node: Node) -> str:
    """The name of the subgraph or constant that a ``get_attr`` node fetches."""
    return cast(Text, node.args[0]).value


def map_arg(arg: Arg, change: Callable[[Arg], Arg]) -> Arg:
    if type(arg) is Items:
        return Items(tuple(map_arg(item, change) for item in arg.items), arg.kind)
    if type(arg) is Instance:
        return Instance(arg.cls, tuple((name, map_arg(item, change)) for name, item in arg.fields))
    return change(arg)


def tensor_infos(value: Value | None) -> list[TensorInfo]:
    if type(value) is TensorInfo:
        return [value]
    if type(value) is WrapperInfo:
        return [value.outer]
    if type(value) is Group:
        return [info for item in value.items for info in tensor_infos(item)]
    return []


def value_exprs(value: Value | None) -> list[Expr]:
    """Every size, stride, offset and symbolic number in a value."""
    found: list[Expr] = []
    pending = [value]
    for item in pending:
        if type(item) is TensorInfo:
            found += (*item.sizes, *item.strides, item.offset)
        elif type(item) is Symbolic:
            found.append(item.expr)
        elif type(item) is Group:
            pending += item.items
        elif type(item) is WrapperInfo:
            pending += (item.outer, *(inner for _, inner in item.inner))
    return found


def user_inputs(program: Program) -> list[Node]:
    """The placeholders that the caller fills, in the order of the input tree's leaves."""
    pairs = zip(program.inputs, program.graph.nodes, strict=False)
    return [node for spec, node in pairs if spec.kind == "user_input"]


def results(program: Program) -> list[tuple[Output, Arg]]:
    """Each output of the graph, with its role."""
    return list(zip(program.outputs, cast(Items, program.graph.result).items, strict=True))


def returned(program: Program) -> list[Arg]:
    """The outputs that the caller gets, without the updates of weights and inputs."""
    return [arg for output, arg in results(program) if output.kind.endswith("_output")]


def has_inferred_values(program: Program) -> bool:
    return any(node.value == INFERRED for graph in graphs(program.graph) for node in graph.nodes)


def value_of(program: Program, node: Node) -> Value | None:
    return None if node.value is None or node.value == INFERRED else program.values[node.value]
