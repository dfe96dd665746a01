"""What a loaded module does with its arguments at a call: take them apart, and explain what is wrong."""

import dataclasses
import inspect
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from loader.bridge import caches, pytrees
from loader.bridge.literals import from_arg
from loader.bridge.standins import Described
from loader.errors import InputError, printable
from loader.format import trees
from loader.records import Tree


def _summary(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if isinstance(value, tuple | list | deque):
        return f"a {type(value).__name__} of length {len(value)}"
    return repr(value)[:200]


def reject(expectation: str, *found: object) -> NoReturn:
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
        self._path = path
        is_described = tree.kind == "class" and caches.is_described(tree.cls)
        self._cache = caches.parse(self._context, self._count) if is_described else None
        self._is_listed = tree.kind == "class" and caches.is_listed(tree.cls, self._keys)
        shape = f"of length {self._count}" if keys is None else f"with the keys {self._keys}"
        self._expectation = f"{path} must be a {tree.cls or tree.kind} {shape}"

    def children(self, value: object) -> Sequence[object]:
        kind, keys = self._tree.kind, self._keys
        if self._cache and not isinstance(value, tuple | list):
            return self._cache_leaves(self._cache, value)
        if self._is_listed and (lists := caches.lists_of(value, self._context, self._path)):
            return lists
        opened = pytrees.open_registered(value) if kind == "class" else None
        if opened and pytrees.class_name(type(value)) == self._tree.cls:
            if opened[1] == self._context and len(opened[0]) == self._count:
                return opened[0]
        elif keys is None or (kind == "namedtuple" and isinstance(value, tuple)):
            is_named_alike = keys is None or list(getattr(value, "_fields", keys)) == keys
            if isinstance(value, tuple | list | deque) and len(value) == self._count and is_named_alike:
                return value
        elif isinstance(value, Mapping):
            if len(value) == self._count and all(key in value for key in keys):
                return [value[key] for key in keys]
        # The caller's own dataclass need not be registered.
        elif kind == "class" and dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            filled = [name for name in names if name in keys or getattr(value, name) is not None]
            if sorted(filled) == sorted(keys):
                return [getattr(value, key) for key in keys]
        self._reject(value)

    def _cache_leaves(self, cache: caches.Part, value: object) -> Sequence[object]:
        # As in eager, None stands for an empty cache.
        if value is None and not self._count:
            return []
        if isinstance(value, Described):
            if value.__context__ == self._context:
                return value.__values__
            value = value.__view__()
        return caches.leaves_of(cache, value, self._count, self._path)

    def _reject(self, value: object) -> NoReturn:
        cls = type(value)
        if self._tree.kind != "class" or cls.__name__ != self._tree.cls.rpartition(".")[2]:
            reject(self._expectation, value)
        if opened := pytrees.open_registered(value):
            problem = f"got a {pytrees.class_name(cls)} of {len(opened[0])} items, laid out as {repr(opened[1])[:200]}"
            remedy = "Pass one that is filled like the example at export."
        else:
            problem = f"got a {cls.__name__}, whose class this process has not registered as a pytree"
            remedy = "Register it as the exporting process did, before the call."
        raise InputError(printable(f"{self._expectation}, and {problem}. {remedy}"))


class ArgumentError(InputError, TypeError):
    """Python's own error for such a call is a TypeError."""


def require_arguments(
    signature: inspect.Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """``signature`` starts with the module itself."""
    own = signature.replace(parameters=list(signature.parameters.values())[1:])
    try:
        own.bind(*args, **kwargs)
    except TypeError as error:
        given = f"{len(args)} by position and {list(kwargs) or 'none'} by keyword"
        raise ArgumentError(
            printable(
                f"The program takes the arguments {own}, and got {given}: {error}. Pass them as it was exported."
            )
        ) from None
