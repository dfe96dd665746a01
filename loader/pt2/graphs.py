"""The nodes of a .pt2. torch leaves out getitem and get_attr nodes, which are put back here."""

import functools
import keyword
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from loader.errors import UnsupportedError
from loader.format import allowlist, limits
from loader.format.interning import Origins
from loader.pt2 import schema
from loader.pt2.values import Values, device_name, from_json, named, number, only
from loader.records import Arg, Constant, Device, Graph, Group, Items, Named, Node, Operator, Symbolic, Text

_FUNCTIONS = {name.partition(".")[2]: name for name in allowlist.FUNCTIONS}
_FUNCTION_HOMES = ("_operator.", "math.", "builtins.", "torch.")
_ENUMS: dict[str, Mapping[int, str]] = {
    "as_scalar_type": schema.DTYPES,
    "as_layout": schema.LAYOUTS,
    "as_memory_format": schema.MEMORY_FORMATS,
}
_LISTED = ("tensor", "int", "float", "string", "bool", "sym_int", "sym_bool", "sym_float")
# Each kind of list, and the kind of its items.
_LISTS = {
    **{f"as_{item}s": f"as_{item}" for item in _LISTED},
    "as_optional_tensors": "as_optional_tensor",
    "as_nested_tensors": "as_tensors",
    "as_int_lists": "as_ints",
    "as_float_lists": "as_floats",
}
_WRAPPED = ("as_sym_int", "as_sym_bool", "as_sym_float", "as_optional_tensor")


def operator_name(target: str) -> str:
    if target.startswith("torch.ops."):
        return target.removeprefix("torch.ops.")
    function = _FUNCTIONS.get(target.rpartition(".")[2]) if target.startswith(_FUNCTION_HOMES) else None
    if function is None:
        raise UnsupportedError(
            f"The graph calls the Python function {target[:200]!r}, which no file may name."
        )
    return function


def constant(kind: str, value: Any) -> Arg:
    if kind in ("as_int", "as_bool"):
        return value if isinstance(value, int) else int(value)
    if kind == "as_none":
        return None
    if kind == "as_float":
        return number(value)
    if kind == "as_string":
        return Text(value)
    if kind in _ENUMS:
        return Named(named(_ENUMS[kind], value, kind.removeprefix("as_")))
    if kind == "as_device":
        return Device(device_name(value))
    if kind == "as_complex":
        return Items((number(value["real"]), number(value["imag"])), "complex")
    if kind == "as_custom_obj":
        raise UnsupportedError(
            f"The program holds a {value['class_fqn']!r} object, which only pickle can load."
        )
    raise UnsupportedError(
        f"Arguments of the kind {kind[:100]!r} are unknown. Upgrade loader, from its source."
    )


def unwrap(kind: str, value: Any) -> tuple[str, Any]:
    """A reference as ``("name", name)``, a list as ``("list", items)``, and a constant as it is."""
    if kind in _WRAPPED:
        kind, value = only(value)
    if kind == "as_tensor":
        return "name", value["name"]
    if kind in _LISTS:
        return "list", [(_LISTS[kind], item) for item in value]
    return "name" if kind == "as_name" else kind, value


class GraphReader:
    def __init__(self, graph: schema.Graph, values: Values, origins: Origins, depth: int = 0) -> None:
        limits.check(depth, limits.NESTING, "The nesting of subgraphs")
        limits.check(len(graph.nodes), limits.NODES, "The number of nodes")
        self._graph, self._values, self._origins, self._depth = graph, values, origins, depth
        self._nodes: list[Node] = []
        self._subgraphs: dict[str, Graph] = {}
        self._known = {name: values.tensor(raw) for name, raw in graph.tensor_values.items()}
        tables: dict[Literal["int", "bool", "float"], dict[str, schema.Union]] = {
            "int": graph.sym_int_values,
            "bool": graph.sym_bool_values,
            "float": graph.sym_float_values,
        }
        for kind, table in tables.items():
            for name, union in table.items():
                fixed = only(union)[0] != "as_expr"
                value = Constant(constant(*only(union))) if fixed else Symbolic(kind, values.expr(union))
                self._known[name] = values.table.add(value)
        self._taken = set(self._known)
        self._serial = 0
        self._scope = functools.cache(_split_scope)

    def read(self, input_names: Sequence[str] = ()) -> Graph:
        """``input_names`` are the signature's, which alone names the constant inputs."""
        self._taken.update(input_names)
        for index, union in enumerate(self._graph.inputs):
            kind, value = unwrap(*only(union))
            if kind == "name":
                self._nodes.append(Node(value, "placeholder", (), self._known.get(value)))
            else:
                name = input_names[index] if input_names else self._fresh("arg")
                described = self._values.table.add(Constant(constant(kind, value)))
                self._nodes.append(Node(name, "placeholder", (), described))
        for node in self._graph.nodes:
            self._read_node(node)
        outputs = tuple(self._arg(*only(union)) for union in self._graph.outputs)
        result = outputs[0] if self._graph.is_single_tensor_return else Items(outputs, "tuple")
        return Graph(tuple(self._nodes), result, self._subgraphs)

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken or keyword.iskeyword(name):
            self._serial += 1
            name = f"{stem}_{self._serial}"
        self._taken.add(name)
        return name

    def _arg(self, kind: str, value: Any) -> Arg:
        if kind == "as_tensor":
            return value["name"]
        kind, value = unwrap(kind, value)
        if kind == "name":
            return value
        if kind == "list":
            return Items(tuple([self._arg(*item) for item in value]))
        if kind == "as_operator":
            return Operator(operator_name(value))
        if kind == "as_string_to_argument":
            pairs = [(Text(key), self._arg(*only(item))) for key, item in value.items()]
            return Items(tuple(part for pair in pairs for part in pair), "dict")
        if kind != "as_graph":
            return constant(kind, value)
        graph = msgspec.json.decode(msgspec.json.encode(value["graph"]), type=schema.Graph)
        reader = GraphReader(graph, self._values, self._origins, self._depth + 1)
        self._subgraphs[value["name"]] = reader.read()
        self._nodes.append(Node(self._fresh(value["name"]), "get_attr", (Text(value["name"]),)))
        return self._nodes[-1].name

    def _origin(self, metadata: dict[str, str]) -> int | None:
        modules = []
        if stack := metadata.get("nn_module_stack"):
            modules = [self._scope(item) for item in stack.split(";")]
        name, separator, function = metadata.get("torch_fn", "").partition(";")
        custom = from_json(msgspec.json.decode(metadata["custom"])) if metadata.get("custom") else None
        return self._origins.add(
            metadata.get("stack_trace", ""), modules, (name, function) if separator else None, custom
        )

    def _read_node(self, node: schema.Node) -> None:
        op = operator_name(node.target)
        args, kwargs = [], []
        for item in node.inputs:
            arg = self._arg(*only(item.arg))
            if item.kind == schema.POSITIONAL or not item.name or op in allowlist.FUNCTIONS:
                args.append(arg)
            else:
                kwargs.append((item.name, arg))
        origin = self._origin(node.metadata)
        kind, content = _result(node)
        name = content if kind == "name" else self._fresh(node.name or op.split(".")[1])
        position = len(self._nodes)
        self._nodes.append(Node(name, op))
        has_value = node.outputs or op.startswith("higher_order.")
        value = self._results(name, kind, content, origin) if has_value else None
        self._nodes[position] = Node(name, op, tuple(args), value, origin, tuple(kwargs))

    def _results(self, name: str, kind: str, value: Any, origin: int | None) -> int | None:
        """The index of a node's value. For a list, a getitem node is added for each item that has a name."""
        table = self._values.table
        if kind == "name":
            return self._known.get(value)
        if kind != "list":
            return table.add(Constant(constant(kind, value)))
        items = []
        for index, item in enumerate(value):
            item_kind, content = unwrap(*item)
            picked = content if item_kind == "name" else self._fresh("getitem")
            position = len(self._nodes)
            found = self._results(picked, item_kind, content, origin)
            items.append(Constant(None) if found is None else table.items[found])
            if item_kind == "list" or (item_kind == "name" and not picked.startswith(f"{name}_unused_")):
                self._nodes.insert(position, Node(picked, "operator.getitem", (name, index), found, origin))
        return table.add(Group(tuple(items)))


def _result(node: schema.Node) -> tuple[str, Any]:
    """All that a node returns, in the form that ``unwrap`` gives."""
    outputs = [only(union) for union in node.outputs]
    if len(outputs) == 1:
        kind, content = unwrap(*outputs[0])
        # A higher-order operator may return a tuple of one.
        if node.is_hop_single_tensor_return is not False or kind == "as_none":
            return kind, content
    return "list", outputs


def _split_scope(item: str) -> tuple[str, str, str]:
    """``key,path,class``, where the key and the path may have commas within brackets."""
    rest, _, cls = item.rpartition(",")
    depth = 0
    for position, character in enumerate(rest):
        depth += (character in "[(") - (character in ")]")
        if character == "," and not depth:
            return rest[:position], rest[position + 1 :], cls
    return rest, rest, cls
