"""A .pt2's program JSON as a Program, without its weights."""

import re
from contextlib import AbstractContextManager, suppress
from typing import Any

import msgspec

from loader.errors import FormatError, UnsupportedError, blaming_the_file
from loader.format import audit, codec, sharing
from loader.format.interning import Origins
from loader.format.parsing import GuardParser
from loader.format.trees import LEAF, MAPPINGS
from loader.pt2 import schema
from loader.pt2.graphs import GraphReader, constant, unwrap
from loader.pt2.values import Values, from_json, only
from loader.records import Call, Input, Items, Output, Program, Signature, Slot, Text, Tree

_KINDS: dict[str, Any] = {
    **{f"builtins.{name}": name for name in ("tuple", "list", "dict")},
    **{f"collections.{name}": name.lower() for name in ("OrderedDict", "deque")},
    **{f"torch.fx.immutable_collections.immutable_{name}": name for name in ("list", "dict")},
}
_INPUT_KINDS: dict[str, Any] = {"tensor_constant": "constant_tensor", "constant_input": "user_input"}
_VERSION = re.compile(rb'"schema_version": ?(?:(\d{1,9})|\{"major": ?(\d{1,9})(?:, ?"minor": ?(\d{1,9}))?)')
_TORCH_VERSION = re.compile(rb'"torch_version": ?"([\w.+-]{1,50})"')


def malformed(member: str) -> AbstractContextManager[None]:
    """The unions of torch's schema are untyped JSON, so a wrong one shows up as an error of any kind."""
    return blaming_the_file(f"{member} does not follow torch's schema")


def read_program(data: bytes, member: str) -> tuple[Program, str, dict[str, bool]]:
    """The program, the version of torch that wrote it, and whether each buffer is persistent."""
    try:
        exported = codec.decode(data, schema.ExportedProgram, member)
        if exported.schema_version.get("major") != schema.MAJOR:
            raise FormatError(f"{member} does not say which of torch's schemas it follows.")
        with malformed(member):
            specs = exported.graph_module.signature.input_specs
            buffers = [spec["buffer"] for spec in specs if "buffer" in spec]
            persistent = {buffer["buffer_name"]: bool(buffer["persistent"]) for buffer in buffers}
            return _type_checked(_program(exported)), exported.torch_version, persistent
    except FormatError:
        _refuse_other_schemas(data)
        raise


def _refuse_other_schemas(data: bytes) -> None:
    """The version is searched for, because old releases wrote Infinity and NaN, which are not JSON."""
    found = _VERSION.search(data)
    if not found:
        return
    major = int(found[1] or found[2])
    if major == schema.MAJOR and (found[3] is None or int(found[3]) >= schema.FIRST_MINOR):
        return
    release = _TORCH_VERSION.search(data)
    writer = f"torch {release[1].decode()}" if release else "an older torch"
    if major > schema.MAJOR:
        raise UnsupportedError(
            f"It is a .pt2 of schema {major}, from {writer}. Upgrade loader, from its source."
        )
    raise UnsupportedError(
        f"It is a .pt2 of schema {major}, from {writer}, and those from before torch 2.7 cannot be read. "
        "Export the model again with torch 2.7 or newer."
    )


def _type_checked(program: Program) -> Program:
    """Through the decoder once more, which checks the type of everything that came from untyped JSON."""
    packed = msgspec.json.encode(sharing.pack({"": program}))
    programs, table = msgspec.json.decode(packed, type=tuple[dict[str, Program], tuple[Call, ...]])
    return sharing.unpack(programs, table)[""]


def _program(exported: schema.ExportedProgram) -> Program:
    module, values, origins = exported.graph_module, Values(), Origins()
    inputs = tuple(_input(*only(spec), index) for index, spec in enumerate(module.signature.input_specs))
    graph = GraphReader(module.graph, values, origins).read([spec.slot.name for spec in inputs])
    fields = {
        name: definition["field_names"] for name, definition in module.treespec_namedtuple_fields.items()
    }
    (_, signature), *modules = [
        (e.fqn, _signature(e.signature, fields) if e.signature else None) for e in module.module_call_graph
    ]
    if not signature:
        raise ValueError("the program has no signature")
    audit.audit_trees(signature)
    symbols, ranges = values.finish(exported.range_constraints)
    return Program(
        graph=graph,
        values=tuple(values.table.items),
        inputs=inputs,
        outputs=tuple(
            Output(kind, _slot(kind, spec["arg"]), _target(spec))
            for kind, spec in map(only, module.signature.output_specs)
        ),
        signature=signature,
        dialect=exported.verifiers[0] if exported.verifiers else "ATEN",
        modules=tuple(modules),
        symbols=symbols,
        ranges=ranges,
        guards=tuple(map(GuardParser(signature).parse, exported.guards_code)),
        custom=from_json(msgspec.json.decode(module.metadata.get("custom") or "null")),
        **origins.fields(),
    )


def _target(spec: dict[str, Any]) -> str | None:
    return next((value for key, value in spec.items() if key.endswith("_name")), None)


def _slot(role: str, argument: dict[str, Any]) -> Slot:
    if "class_fqn" in argument:
        constant("as_custom_obj", argument)
    if "name" in argument:
        return Slot("token" if role == "token" else "tensor", argument["name"])
    kind, value = unwrap(*only(argument))
    if kind == "name":
        return Slot(only(argument)[0].rpartition("_")[2], value)
    return Slot("constant", "", constant(kind, value))


def _input(kind: str, spec: dict[str, Any], index: int) -> Input:
    if kind == "constant_input":
        slot = Slot("constant", spec["name"], constant(*only(spec["value"])))
    else:
        slot = _slot(kind, spec["arg"])
    named = Slot(slot.kind, slot.name or f"arg{index}", slot.constant)
    return Input(_INPUT_KINDS.get(kind, kind), named, _target(spec))


def _signature(signature: schema.CallSignature, fields: dict[str, list[str]]) -> Signature:
    _, in_spec = msgspec.json.decode(signature.in_spec)
    _, out_spec = msgspec.json.decode(signature.out_spec)
    in_tree, out_tree = _tree(in_spec, fields), _tree(out_spec, fields)
    inputs = tuple(_slot("", item) for item in signature.inputs)
    outputs = tuple(_slot("", item) for item in signature.outputs)
    names = signature.forward_arg_names
    return Signature(in_tree, out_tree, None if names is None else tuple(names), inputs, outputs)


def _tree(spec: dict[str, Any], fields: dict[str, list[str]]) -> Tree:
    name, context = spec["type"], spec["context"]
    if name is None:
        return LEAF
    children = tuple(_tree(child, fields) for child in spec["children_spec"])
    if name == "collections.namedtuple":
        labels = fields.get(context) or [f"_{i}" for i in range(len(children))]
        return Tree("namedtuple", children, from_json(labels), context)
    if name == "collections.defaultdict":
        is_builtin = context["default_factory_module"] == "builtins"
        factory = Text(context["default_factory_name"]) if is_builtin else None
        return Tree("defaultdict", children, Items((factory, from_json(context["dict_context"]))))
    if _KINDS.get(name) in MAPPINGS:
        keys = tuple(from_json(key, "tuple") for key in msgspec.json.decode(context))
        return Tree(_KINDS[name], children, Items(keys))
    with suppress(TypeError, msgspec.DecodeError):
        decoded = from_json(msgspec.json.decode(context))
        if name in _KINDS:
            return Tree(_KINDS[name], children, decoded)
        return Tree("class", children, decoded, name)
    # The class has a form of its own for its context.
    return Tree("class", children, from_json(context), name, dumped=True)
