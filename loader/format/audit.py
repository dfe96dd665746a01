"""Checks that a program's records make sense, before anything is built from them."""

import keyword
import re
from collections.abc import Container

from loader.errors import FormatError
from loader.format import allowlist, expressions, limits, trees
from loader.format.dtypes import DTYPES, QUANTIZED
from loader.records import (
    Arg,
    Constant,
    Device,
    Examples,
    Graph,
    Group,
    Instance,
    Items,
    Member,
    Named,
    Node,
    Operator,
    Program,
    Range,
    Signature,
    TensorInfo,
    Text,
    Tree,
    Value,
    WrapperInfo,
    graphs,
    references,
    user_inputs,
    value_exprs,
    value_of,
)

NAMED = frozenset(
    (*DTYPES, *QUANTIZED, "inf", "-inf", "nan", "ellipsis")
    + ("strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged")
    + ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
)
DEVICE = re.compile(r"[a-z][a-z_]{0,31}(:(0|[1-9]\d?|1[01]\d|12[0-7]))?", re.ASCII)
_SYMBOL = re.compile(r"[a-z]{1,8}\d{1,9}", re.ASCII)
_STATE_KINDS = {
    "parameter": ("parameter",),
    "buffer": ("buffer", "transient"),
    "constant_tensor": ("constant",),
    "custom_obj": ("constant",),
}


def inconsistent(problem: str, subject: object = "") -> FormatError:
    """``subject`` takes the place of ``{}`` in the problem."""
    return FormatError(f"The records are inconsistent: {problem.format(repr(subject)[:200])}.")


def require(condition: object, problem: str, subject: object = "") -> None:
    """A loop over nodes or tensors tests and raises by itself, which spares it this call."""
    if not condition:
        raise inconsistent(problem, subject)


def is_name(text: str) -> bool:
    """Whether the text is a Python name and nothing more, which makes it inert in fx's generated code."""
    return text.isidentifier() and not keyword.iskeyword(text) and text != "__debug__"


def audit_program(program: Program, tensors: int) -> None:
    """``tensors`` is the length of the tensor table."""
    _audit_symbols(program)
    for value in program.values:
        _audit_value(value, 0)
    _audit_state(program, tensors)
    _audit_graph(program.graph, program, 0)
    limits.check(sum(len(g.nodes) for g in graphs(program.graph)), limits.NODES, "The number of nodes")
    _audit_signature(program)
    _audit_expressions(program)
    if program.examples:
        _audit_examples(program.examples, tensors)
    frames, scopes = len(program.frames), len(program.scopes)
    for origin in program.origins:
        if origin.frames and max(origin.frames) >= frames:
            raise inconsistent("a source location is missing")
        if origin.scopes and max(origin.scopes) >= scopes:
            raise inconsistent("a source location is missing")
        if origin.custom is not None:
            audit_literal(origin.custom)
    audit_literal(program.custom)


def audit_device(name: str) -> None:
    require(DEVICE.fullmatch(name), "{} is not a device", name)


def audit_literal(arg: Arg) -> None:
    _audit_args((arg,), (), None, 0)


def _audit_args(args: tuple[Arg, ...], defined: Container[str], op: str | None, depth: int) -> None:
    """``op`` is the operator that takes the arguments, if any does."""
    for arg in args:
        if type(arg) is str:
            if arg not in defined:
                raise inconsistent("{} is used before it is defined", arg)
        elif arg is None or type(arg) is int:
            continue
        elif type(arg) is Items:
            limits.check(depth, limits.NESTING, "The nesting of an argument")
            if arg.kind != "list":
                require(_well_shaped(arg), "an argument is not a valid {}", arg.kind)
            _audit_args(arg.items, defined, op, depth + 1)
        elif type(arg) is Named:
            require(arg.name in NAMED, "{} is not a dtype, layout or memory format", arg.name)
        elif type(arg) is Device:
            audit_device(arg.name)
        elif type(arg) is Operator:
            require(op and op.startswith("higher_order."), "the operator {} is used as a value", arg.name)
            require(allowlist.TARGET.fullmatch(arg.name), "{} is not an operator's name", arg.name)
            require(arg.name.count(".") == 2, "{} cannot be passed to an operator", arg.name)
        elif isinstance(arg, Member | Instance):
            require(op is None, "an operator is passed an instance of {}", arg.cls)
            limits.check(depth, limits.NESTING, "The nesting of an argument")
            inner = (arg.value,) if isinstance(arg, Member) else tuple(item for _, item in arg.fields)
            _audit_args(inner, defined, op, depth + 1)


def _well_shaped(arg: Items) -> bool:
    items = arg.items
    if arg.kind == "dict":
        return len(items) % 2 == 0 and all(map(_hashable, items[::2]))
    if arg.kind == "slice":
        return len(items) == 3
    if arg.kind == "complex":
        special = (Named("inf"), Named("-inf"), Named("nan"))
        return len(items) == 2 and all(type(item) is float or item in special for item in items)
    if arg.kind == "bytes":
        return all(type(item) is int and 0 <= item < 256 for item in items)
    return arg.kind == "tuple" or all(type(item) is int for item in items)


def _hashable(arg: Arg) -> bool:
    return not isinstance(arg, Items) or (
        arg.kind not in ("list", "dict", "slice") and all(map(_hashable, arg.items))
    )


def _audit_symbols(program: Program) -> None:
    for name, symbol in program.symbols.items():
        require(_SYMBOL.fullmatch(name), "{} is not a symbol's name", name)
        require(
            abs(symbol.hint or 0) < 2**63 or type(symbol.hint) is float, "the hint of {} is too large", name
        )
        _audit_range(Range(name, symbol.lower, symbol.upper))


def _audit_range(bounds: Range) -> None:
    if bounds.lower is not None and bounds.upper is not None and bounds.lower > bounds.upper:
        raise inconsistent("the range of {} is empty", expressions.describe(bounds.expr))


def _audit_expressions(program: Program) -> None:
    sizes = [expr for value in program.values for expr in value_exprs(value)]
    # Most are plain sizes, which need no more checks.
    sizes = [expr for expr in sizes if not isinstance(expr, int) or abs(expr) >= 2**63]
    expressions.check_all([*sizes, *(bounds.expr for bounds in program.ranges)], program.symbols)
    for bounds in program.ranges:
        _audit_range(bounds)
    inputs = user_inputs(program)
    expressions.check_all(program.guards, {}, len(inputs))
    input_sizes = [expr for node in inputs for expr in value_exprs(value_of(program, node))]
    expressions.check_repetition([*program.guards, *input_sizes])


def _audit_value(value: Value, depth: int) -> None:
    limits.check(depth, limits.NESTING, "The nesting of a value")
    if isinstance(value, TensorInfo):
        require(value.dtype in DTYPES or value.dtype in QUANTIZED, "{} is not a dtype", value.dtype)
        audit_device(value.device)
        limits.check(len(value.sizes), limits.DIMENSIONS, "The number of dimensions")
        require(
            len(value.strides) == len(value.sizes) or value.layout != "strided", "strides do not match sizes"
        )
        for expr in (*value.sizes, *value.strides, value.offset):
            if isinstance(expr, int) and not 0 <= expr < 2**63:
                raise inconsistent("{} is not a size", expr)
    elif isinstance(value, Constant):
        audit_literal(value.value)
    elif isinstance(value, Group):
        for item in value.items:
            _audit_value(item, depth + 1)
    elif isinstance(value, WrapperInfo):
        audit_literal(value.context)
        for name, item in (("outer", value.outer), *value.inner):
            audit_attribute(name)
            _audit_value(item, depth + 1)


def audit_attribute(name: str) -> None:
    require(is_name(name) and not name.startswith("__"), "{} cannot name a part of a tensor", name)


def _audit_state(program: Program, tensors: int) -> None:
    require(len({state.name for state in program.state}) == len(program.state), "two weights have one name")
    for state in program.state:
        if state.tensor >= tensors:
            raise inconsistent("the tensor of {} is missing", state.name)
    deepest = max((state.name.count(".") for state in program.state), default=0)
    limits.check(deepest, limits.NAME_PARTS, "The nesting of a weight's name")


def _audit_graph(graph: Graph, program: Program, depth: int) -> None:
    limits.check(depth, limits.NESTING, "The nesting of subgraphs")
    limits.check(len(graph.nodes), limits.NODES, "The number of nodes")
    defined: set[str] = set()
    values, origins = len(program.values), len(program.origins)
    in_body = False
    for node in graph.nodes:
        if node.name in defined or not is_name(node.name) or node.name == "self":
            raise inconsistent("{} cannot name a node", node.name)
        if node.value is not None and node.value >= values:
            raise inconsistent("the value of {} is missing", node.name)
        if node.origin is not None and node.origin >= origins:
            raise inconsistent("the origin of {} is missing", node.name)
        if node.op != "placeholder":
            in_body = True
        elif in_body or node.args or node.kwargs:
            raise inconsistent("the placeholder {} is misplaced", node.name)
        if node.args:
            _audit_args(node.args, defined, node.op, 0)
        if node.kwargs:
            names = {name for name, _ in node.kwargs if name.isidentifier()}
            require(len(names) == len(node.kwargs), "{} has a bad keyword", node.name)
            _audit_args(tuple(arg for _, arg in node.kwargs), defined, node.op, 0)
        if node.op in ("get_attr", "export.access_subclass_inner_tensor.default"):
            _audit_fetch(node, graph)
        defined.add(node.name)
    _audit_args((graph.result,), defined, "output", 0)
    for op in {node.op for node in graph.nodes}.difference(allowlist.STRUCTURAL):
        require(allowlist.TARGET.fullmatch(op), "{} is not an operator's name", op)
    if graph.attributes:
        attributes = {state.name for state in program.state if state.kind == "attribute"}
        require(attributes.issuperset(graph.attributes.values()), "a subgraph's constant is missing")
    for child in graph.subgraphs.values():
        _audit_graph(child, program, depth + 1)


def _audit_fetch(node: Node, graph: Graph) -> None:
    match node:
        case Node(op="get_attr", args=(Text(name),), kwargs=()):
            require((name in graph.subgraphs) != (name in graph.attributes), "{} is not a subgraph", name)
        case Node(op="export.access_subclass_inner_tensor.default", args=(str(), Text(name)), kwargs=()):
            audit_attribute(name)
        case _:
            raise inconsistent("{} has the wrong arguments", node.name)


def _audit_signature(program: Program) -> None:
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    require(len(placeholders) == len(program.inputs), "the inputs do not match the graph")
    kinds: dict[str | None, str] = {state.name: state.kind for state in program.state}
    for spec, node in zip(program.inputs, placeholders, strict=True):
        if spec.slot.name != node.name or node.value is None or node.value < 0:
            raise inconsistent("the input {} does not match the graph", node.name)
        if spec.kind in _STATE_KINDS and kinds.get(spec.target) not in _STATE_KINDS[spec.kind]:
            raise inconsistent("the weight {} is missing", spec.target)
        if spec.slot.constant is not None:
            audit_literal(spec.slot.constant)
    users = {spec.slot.name for spec in program.inputs if spec.kind == "user_input"}
    lifted = {spec.target for spec in program.inputs if spec.kind in _STATE_KINDS}
    result = program.graph.result
    if (
        not isinstance(result, Items)
        or result.kind not in ("tuple", "list")
        or len(result.items) != len(program.outputs)
    ):
        raise inconsistent("the outputs do not match the graph")
    returned = 0
    for output, arg in zip(program.outputs, result.items, strict=True):
        audit_literal(output.slot.constant)
        named = output.slot.kind == "constant" or references([arg]) == [output.slot.name]
        require(named, "the output {} does not match the graph", output.slot.name)
        if output.kind.endswith("_mutation"):
            known = users if output.kind == "user_input_mutation" else lifted
            require(output.target in known, "{} is written but is no input", output.target)
        elif output.kind != "token":
            returned += 1
    for signature in (program.signature, *(s for _, s in program.modules if s)):
        audit_trees(signature)
    require(trees.count_leaves(program.signature.in_tree) == len(users), "the input structure is incomplete")
    joint = any(output.kind.startswith("gradient") for output in program.outputs)
    require(
        joint or trees.count_leaves(program.signature.out_tree) == returned,
        "the output structure is incomplete",
    )


def audit_trees(signature: Signature) -> None:
    _audit_call(signature.in_tree)
    _audit_tree(signature.out_tree, 0)
    for slot in (*signature.inputs, *signature.outputs):
        audit_literal(slot.constant)


def _audit_call(tree: Tree) -> None:
    _audit_tree(tree, 0)
    kinds = [tree.kind] + [child.kind for child in tree.children]
    require(kinds == ["tuple", "tuple", "dict"], "the inputs are not arguments and keywords")
    require(all(type(key) is Text for key in trees.keys(tree.children[1]) or ()), "a keyword is not a string")


def _audit_tree(tree: Tree, depth: int) -> None:
    limits.check(depth, limits.NESTING, "The nesting of inputs or outputs")
    audit_literal(tree.context)
    require(tree.kind != "leaf" or not tree.children, "a leaf has children")
    require(
        tree.kind != "deque" or tree.context is None or type(tree.context) is int, "a deque has no length"
    )
    if tree.kind in (*trees.MAPPINGS, "namedtuple"):
        keys = trees.keys(tree)
        distinct = keys is not None and all(map(_hashable, keys)) and len(set(keys)) == len(keys)
        require(distinct, "the keys of a {} do not match its items", tree.kind)
    for child in tree.children:
        _audit_tree(child, depth + 1)


def _audit_examples(examples: Examples, tensors: int) -> None:
    _audit_call(examples.tree)
    require(trees.count_leaves(examples.tree) == len(examples.leaves), "the example inputs are incomplete")
    for leaf in examples.leaves:
        if isinstance(leaf, Constant):
            audit_literal(leaf.value)
        else:
            require(leaf < tensors, "an example input is missing")
