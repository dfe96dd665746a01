"""Call targets to and from their names."""

import builtins
import functools
import importlib
import math
import operator
from contextlib import suppress
from typing import Any

import torch
from torch._functorch import predispatch

from loader.errors import UnsupportedError
from loader.format import allowlist

_MODULES = {
    "operator": operator,
    "math": math,
    "builtins": builtins,
    "torch": torch,
    "functorch": predispatch,
}
# Parts of torch that register their operators only when they are imported.
_PROVIDERS = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "export": "torch.export.custom_ops",
    "torch_nn": "torch.nn.modules.linear_cross_entropy",
    "torch_attn": "torch.nn.attention.varlen",
}
_BOOL_TO_INT = "cast_symbool_to_symint_guardless"


def _function(name: str) -> Any:
    module, _, attribute = name.partition(".")
    if attribute == _BOOL_TO_INT:
        from torch.fx.experimental import symbolic_shapes

        return symbolic_shapes.cast_symbool_to_symint_guardless
    return vars(_MODULES[module]).get(attribute)


@functools.cache
def _function_names() -> dict[Any, str]:
    return {_function(name): name for name in sorted(allowlist.FUNCTIONS)}


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return f"{target._schema.name.replace('::', '.')}.{target._overloadname}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if target in _function_names():
        return _function_names()[target]
    name = f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"
    raise UnsupportedError(f"a call of the Python function {name}")


def _qualified(name: str) -> tuple[str, str]:
    namespace, packet, overload = name.split(".")
    return f"{namespace}::{packet}", "" if overload == "default" else overload


def is_dispatched(name: str) -> bool:
    """False for operators that exist only in TorchScript's interpreter."""
    try:
        torch._C._dispatch_find_schema_or_throw(*_qualified(name))
    except RuntimeError:
        return False
    return True


def find(name: str) -> Any:
    """The target, or None. A name is looked up in torch's registries, and never walked as attributes."""
    if name in allowlist.FUNCTIONS:
        return _function(name)
    namespace, packet, *overload = name.split(".")
    if not overload:
        return torch._ops._higher_order_ops.get(packet) if namespace == "higher_order" else None
    if namespace in _PROVIDERS and not is_dispatched(name):
        with suppress(ImportError):
            importlib.import_module(_PROVIDERS[namespace])
    try:
        torch._C._get_schema(*_qualified(name))
    except RuntimeError:
        return None
    found = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload[0], None)
    return found if isinstance(found, torch._ops.OpOverload) else None


def resolve(name: str) -> Any:
    found = find(name)
    if found is None:
        raise UnsupportedError(f"torch {torch.__version__} has no operator {name}.")
    return found
