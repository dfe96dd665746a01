"""A program's signatures, to and from their records."""

from typing import Any

from msgspec.structs import replace
from torch.export import ModuleCallSignature
from torch.export import graph_signature as specs

from loader.bridge import inert, pytrees
from loader.bridge.literals import from_arg, to_arg
from loader.format import trees
from loader.records import Items, Program, Signature, Slot, Text, Tree

GENERATOR = "torch._C.Generator"
_SLOTS: dict[str, Any] = {
    "tensor": specs.TensorArgument,
    "int": specs.SymIntArgument,
    "float": specs.SymFloatArgument,
    "bool": specs.SymBoolArgument,
    "token": specs.TokenArgument,
    "constant": specs.ConstantArgument,
    "object": specs.CustomObjArgument,
}
_SLOT_KINDS: dict[type, Any] = {cls: kind for kind, cls in _SLOTS.items()}


def to_slot(argument: Any) -> Slot:
    kind = _SLOT_KINDS[type(argument)]
    return Slot(kind, argument.name, to_arg(argument.value) if kind == "constant" else None)


def to_record(cls: Any, spec: specs.InputSpec | specs.OutputSpec) -> Any:
    """``cls`` is Input or Output."""
    return cls(spec.kind.name.lower(), to_slot(spec.arg), spec.target)


def to_signature(signature: ModuleCallSignature) -> Signature:
    names = signature.forward_arg_names
    return Signature(
        pytrees.to_tree(signature.in_spec),
        pytrees.to_tree(signature.out_spec),
        None if names is None else tuple(names),
        tuple(map(to_slot, signature.inputs)),
        tuple(map(to_slot, signature.outputs)),
    )


def _argument(slot: Slot) -> specs.ArgumentSpec:
    if slot.kind == "constant":
        return _SLOTS[slot.kind](slot.name, from_arg(slot.constant))
    return _SLOTS[slot.kind](slot.name, GENERATOR) if slot.kind == "object" else _SLOTS[slot.kind](slot.name)


def graph_signature(program: Program, names: dict[str, str]) -> specs.ExportGraphSignature:
    persistent = {state.name: state.persistent for state in program.state}
    inputs, outputs = [], []
    for spec in program.inputs:
        target = None if spec.kind in ("user_input", "token") else str(spec.target)
        flag = persistent[str(target)] if spec.kind == "buffer" else None
        kind = specs.InputKind[spec.kind.upper()]
        inputs.append(specs.InputSpec(kind, _argument(spec.slot), target and names[target], flag))
    for output in program.outputs:
        target = output.target
        if target and "user_input" not in output.kind:
            target = inert.path(target)
        outputs.append(
            specs.OutputSpec(specs.OutputKind[output.kind.upper()], _argument(output.slot), target)
        )
    return specs.ExportGraphSignature(inputs, outputs)


def call_tree(tree: Tree) -> Tree:
    args, kwargs = tree.children
    keys = Items(tuple(Text(inert.keyword(str(label))) for label in trees.labels(kwargs)))
    return replace(tree, children=(args, replace(kwargs, context=keys)))


def call_signature(signature: Signature) -> ModuleCallSignature:
    names = [name for name, _ in trees.parameters(signature)]
    safe = inert.argument_names(names)
    return ModuleCallSignature(
        list(map(_argument, signature.inputs)),
        list(map(_argument, signature.outputs)),
        pytrees.to_spec(call_tree(signature.in_tree)),
        pytrees.to_spec(signature.out_tree),
        None if signature.arg_names is None and safe == names else safe,
    )
