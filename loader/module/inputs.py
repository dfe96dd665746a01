"""What a loaded module does with its arguments at a call: take them apart, and explain what is wrong."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from loader.bridge import pytrees
from loader.bridge.literals import from_arg
from loader.errors import InputError, printable
from loader.format import trees
from loader.records import TensorInfo, Tree
from loader.weights.memory import name_of


def _summary(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if isinstance(value, tuple | list | deque):
        return f"a {type(value).__name__} of length {len(value)}"
    return repr(value)[:200]


def reject(expectation: str, *found: Any) -> NoReturn:
    raise InputError(printable(f"{expectation}, and got {' and '.join(map(_summary, found))}."))


def same_constant(value: Any, expected: Any) -> bool:
    if isinstance(value, torch.Tensor) or isinstance(value, float) != isinstance(expected, float):
        return False
    return value == expected or (isinstance(value, float) and math.isnan(value) and math.isnan(expected))


class Unpacker:
    """Gives the children of one container among the inputs, in the recorded order."""

    def __init__(self, tree: Tree, path: str) -> None:
        self._tree, self._count = tree, len(tree.children)
        keys = trees.keys(tree)
        self._keys = None if keys is None else [from_arg(key) for key in keys]
        self._context = pytrees.node_type(tree)[1] if tree.kind == "class" else None
        shape = f"of length {self._count}" if keys is None else f"with the keys {self._keys}"
        self._expectation = f"{path} must be a {tree.cls or tree.kind} {shape}"

    def children(self, value: Any) -> Sequence[Any]:
        kind, keys = self._tree.kind, self._keys
        if (
            kind == "class"
            and (opened := pytrees.open_registered(value))
            and pytrees.class_name(type(value)) == self._tree.cls
        ):
            if opened[1] == self._context and len(opened[0]) == self._count:
                return opened[0]
        elif keys is None or (kind == "namedtuple" and isinstance(value, tuple)):
            fits = isinstance(value, tuple | list | deque) and len(value) == self._count
            if fits and (keys is None or list(getattr(value, "_fields", keys)) == keys):
                return value
        elif isinstance(value, Mapping):
            if len(value) == self._count and all(key in value for key in keys):
                return [value[key] for key in keys]
        # The caller's own dataclass need not be registered.
        elif kind == "class" and dataclasses.is_dataclass(value):
            filled = [
                f.name
                for f in dataclasses.fields(value)
                if f.name in keys or getattr(value, f.name) is not None
            ]
            if sorted(filled) == sorted(keys):
                return [getattr(value, key) for key in keys]
        reject(self._expectation, value)


def explain(
    error: Exception, expected: Sequence[tuple[str, TensorInfo | None]], leaves: Sequence[Any]
) -> None:
    """After a call has failed, name an input whose device or dtype is not the program's."""
    pairs = [
        (printable(path), info, leaf) for (path, info), leaf in zip(expected, leaves, strict=True) if info
    ]
    for path, info, leaf in pairs:
        if str(leaf.device) != info.device:
            remedy = f'Pass {path}.to("{info.device}"), or move the module.'
            raise InputError(
                f"{path} is on {leaf.device}, and the program expects it on {info.device}. {remedy}"
            ) from error
    for path, info, leaf in pairs:
        if name_of(leaf.dtype) != info.dtype:
            raise InputError(
                f"{path} has the dtype {name_of(leaf.dtype)}, and the program was exported for {info.dtype}."
            ) from error
