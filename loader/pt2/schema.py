"""The parts of torch's schema that we read. A union is a dict with one key."""

from typing import Any

from msgspec import Raw, Struct

from loader.records import Layout

MAJOR = 8
# That of torch 2.7. torch 2.6 has the same major number.
FIRST_MINOR = 7
Union = dict[str, Any]
Bounds = dict[str, int | float | None]

DTYPES = {
    **dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split(), 1)),
    **dict(enumerate(["complex32", "complex64", "complex128", "bool", "bfloat16"], 9)),
    **dict(enumerate(["uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"], 28)),
    **dict(enumerate(["float8_e8m0fnu", "uint32", "uint64"], 33)),
}
LAYOUTS: dict[int, Layout] = {
    1: "sparse_coo",
    2: "sparse_csr",
    3: "sparse_csc",
    4: "sparse_bsr",
    5: "sparse_bsc",
    7: "strided",
}
MEMORY_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}
POSITIONAL = 1


class TensorMeta(Struct, gc=False):
    dtype: int
    sizes: list[Union]
    requires_grad: bool
    device: dict[str, Any]
    strides: list[Union]
    storage_offset: Union
    layout: int


class NamedArgument(Struct, gc=False):
    name: str
    arg: Union
    kind: int | None = None


class Node(Struct, gc=False):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Union]
    metadata: dict[str, str]
    is_hop_single_tensor_return: bool | None = None
    name: str | None = None


class Graph(Struct, gc=False):
    inputs: list[Union]
    outputs: list[Union]
    nodes: list[Node]
    # Left undecoded, because a large graph repeats a few dozen of them thousands of times.
    tensor_values: dict[str, Raw]
    sym_int_values: dict[str, Union]
    sym_bool_values: dict[str, Union]
    sym_float_values: dict[str, Union] = {}
    is_single_tensor_return: bool = False


class GraphSignature(Struct):
    input_specs: list[Union]
    output_specs: list[Union]


class CallSignature(Struct):
    inputs: list[Union]
    outputs: list[Union]
    in_spec: str
    out_spec: str
    forward_arg_names: list[str] | None = None


class CallEntry(Struct):
    fqn: str
    signature: CallSignature | None = None


class GraphModule(Struct):
    graph: Graph
    signature: GraphSignature
    module_call_graph: list[CallEntry]
    metadata: dict[str, str] = {}
    treespec_namedtuple_fields: dict[str, dict[str, list[str]]] = {}


class ExportedProgram(Struct):
    schema_version: dict[str, int]
    graph_module: GraphModule
    range_constraints: dict[str, Bounds]
    torch_version: str = "of an unknown version"
    verifiers: list[str] = []
    guards_code: list[str] = []


class Payload(Struct, gc=False):
    path_name: str
    is_param: bool
    use_pickle: bool
    tensor_meta: TensorMeta | None


class Payloads(Struct):
    config: dict[str, Payload]
