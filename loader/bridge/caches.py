"""The key-value caches of transformers among inputs and outputs, whether or not they are registered as pytrees.

transformers has two ways to flatten one. Its exporters describe every attribute in the context, and name the class
``module:Class``. Its ExecuTorch integration gives a list of keys and a list of values, and names it ``module.Class``.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn

import torch
from msgspec import Struct

from loader.errors import InputError, printable

_MODULE = "transformers.cache_utils"
_CONTAINERS = {
    *(f"builtins:{name}" for name in ("tuple", "list", "set", "frozenset", "dict")),
    *("collections:OrderedDict", "collections:defaultdict"),
}
# It says which layers an empty cache would grow, and a graph has its layers already.
_UNUSED = "layer_class_to_replicate"
_LISTS = {"key_cache": "keys", "value_cache": "values"}


class Part(Struct, frozen=True):
    """A cache or something inside it, as an exporter's context describes it."""

    kind: Literal["leaf", "constant", "device", "dtype", "type", "sequence", "mapping", "object"]
    value: Any = None
    """The number of a leaf, a constant itself, or the name of a class, device or dtype."""
    children: dict[Any, "Part"] = {}

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def is_described(name: str) -> bool:
    return ":" in name


def path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def parse(context: object, count: int) -> Part | None:
    """None unless the context describes an object with so many leaves."""
    try:
        root = _parse(context)
        leaves = sorted(part.value for part in root.walk() if part.kind == "leaf")
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return root if root.kind == "object" and leaves == list(range(count)) else None


def _parse(context: Any) -> Part:
    def each(pairs: Any) -> dict[Any, Part]:
        parts = [(key, _parse(item)) for key, item in pairs]
        if len(dict(parts)) < len(parts):
            raise ValueError("one item hides another")
        return dict(parts)

    if isinstance(context, list):
        return Part("sequence", "builtins:list", each(enumerate(context)))
    if context is None or isinstance(context, int | float | str):
        return Part("constant", context)
    match context.get("_t", "dict"):
        case "dict":
            return Part("mapping", "builtins:dict", each(context.items()))
        case "items":
            return Part("mapping", "builtins:dict", each(context["v"]))
        case "map":
            factory = _parse(context.get("f"))
            is_plain = factory.kind == "constant" or (factory.kind == "type" and factory.value in _CONTAINERS)
            return Part("mapping", str(context["p"]) if is_plain else "", each(context["v"].items()))
        case "seq":
            return Part("sequence", str(context["p"]), each(enumerate(context["v"])))
        case "obj":
            return Part("object", str(context["p"]), each(context["s"].items()))
        case "tensor" | "sym" if type(context["i"]) is int:
            return Part("leaf", context["i"])
        case "size":
            return Part("constant", torch.Size(context["v"]))
        case "device":
            return Part("device", str(context["s"]))
        case "dtype" | "layout" if isinstance(vars(torch)[context["n"]], torch.dtype | torch.layout):
            return Part("dtype", vars(torch)[context["n"]])
        case "type":
            return Part("type", str(context["p"]))
    raise ValueError


def is_harmless(root: Part, cls: type) -> bool:
    """Whether transformers may rebuild it. That imports and calls whatever the context names."""

    def is_cache(path: str) -> bool:
        module, _, name = path.partition(":")
        found = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
        return found is cls or (
            isinstance(found, type) and any(base.__module__ == _MODULE for base in found.__mro__)
        )

    return all(
        is_cache(part.value) if part.kind in ("object", "type") else part.value in _CONTAINERS
        for part in root.walk()
        if part.kind in ("object", "type", "sequence", "mapping")
    )


class Attributes:
    """Stands for an object inside a cache, such as a layer."""

    __slots__ = ("__dict__", "__stands_for__")

    def __init__(self, path: str, attributes: Mapping[str, object]) -> None:
        self.__stands_for__ = path
        vars(self).update(attributes)

    def __repr__(self) -> str:
        return f"{self.__stands_for__.rpartition(':')[2]}({', '.join(map(str, vars(self)))})"


def view(part: Part, leaves: Sequence[Any]) -> Any:
    """Plain data with the cache's attributes. A class is given by its name."""
    if part.kind == "leaf":
        return leaves[part.value]
    if part.kind not in ("object", "sequence", "mapping"):
        return part.value
    children = {key: view(child, leaves) for key, child in part.children.items()}
    if part.kind == "sequence":
        return list(children.values())
    if part.kind == "mapping":
        return children
    # The program may run on another device, or in another dtype, than it was recorded with.
    if isinstance(keys := children.get("keys"), torch.Tensor):
        children |= {name: getattr(keys, name) for name in ("device", "dtype") if name in children}
    return Attributes(part.value, children)


def leaves_of(root: Part, cache: object, count: int, path: str) -> list[object]:
    """The leaves of a real cache or a view. All else in it that the graph was traced with must be the same."""
    leaves: list[object] = [None] * count
    _take(root, cache, leaves, path)
    return leaves


def _take(part: Part, value: Any, leaves: list[object], path: str) -> None:
    kind, children = part.kind, part.children
    if kind == "leaf":
        if value is None:
            _refuse(f"{path} must hold a tensor, and is None")
        leaves[part.value] = value
    elif kind == "object":
        _take_attributes(part, value, leaves, path)
    elif kind == "sequence":
        if not isinstance(value, list | tuple | set | frozenset) or len(value) != len(children):
            _refuse(f"{path} must have {len(children)} items, and is {_brief(value)}")
        for (index, child), item in zip(children.items(), value, strict=True):
            _take(child, item, leaves, f"{path}[{index}]")
    elif kind == "mapping":
        if not isinstance(value, Mapping) or value.keys() != children.keys():
            _refuse(f"{path} must have the keys {list(children)}, and is {_brief(value)}")
        for key, child in children.items():
            _take(child, value[key], leaves, f"{path}[{key!r}]")
    elif kind in ("constant", "type"):
        given = path_of(value) if isinstance(value, type) else value
        if isinstance(given, torch.Tensor) or given != part.value:
            _refuse(f"{path} was fixed at export and must be {part.value!r}, and is {_brief(given)}")


def _take_attributes(part: Part, value: Any, leaves: list[object], path: str) -> None:
    found = value.__stands_for__ if type(value) is Attributes else path_of(type(value))
    if found != part.value:
        _refuse(f"{path} must be a {part.value}, and is a {found}")
    attributes = vars(value)
    for name, child in part.children.items():
        # The tensors themselves are checked for their devices and dtypes.
        if child.kind in ("device", "dtype") or name == _UNUSED:
            continue
        if name not in attributes:
            _refuse(f"{path} must have the attribute {name}")
        if not _are_both_unused(name, child, attributes[name]):
            _take(child, attributes[name], leaves, f"{path}.{name}")


def _are_both_unused(name: str, recorded: Part, given: object) -> bool:
    """``DynamicCache()`` has no layers until it is filled, and ``DynamicCache(config=...)`` has empty ones."""
    if (
        name not in ("layers", "is_updated")
        or not isinstance(given, list | dict)
        or (given and recorded.children)
    ):
        return False
    if isinstance(given, dict):
        return not any(given.values()) and not any(flag.value for flag in recorded.children.values())
    is_empty = all(getattr(layer, "keys", True) is None for layer in given)
    return is_empty and not any(part.kind == "leaf" for part in recorded.walk())


def _brief(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list | tuple) else repr(value)[:200]


def _refuse(problem: str) -> NoReturn:
    raise InputError(
        printable(
            f"{problem}. Pass a cache that is filled like the example at export. "
            "If a value must change between calls, export with a cache that keeps it in a tensor."
        )
    )


def is_listed(name: str, keys: Sequence[object] | None) -> bool:
    """Whether this is a DynamicCache that was flattened to its keys and its values."""
    return name == f"{_MODULE}.DynamicCache" and keys is not None and list(keys) == list(_LISTS)


def lists_of(cache: Any, context: Any, path: str) -> list[list[object]] | None:
    """The keys and the values of a real DynamicCache, or None for any other object."""
    if path_of(type(cache)) != f"{_MODULE}:DynamicCache" or not hasattr(cache, "layers"):
        return None
    windows = [getattr(layer, "sliding_window", None) for layer in cache.layers]
    # Older releases recorded only the names of the two lists.
    recorded = context[1] if isinstance(context[1], list) else [None] * len(windows)
    if windows != recorded and any(windows + recorded):
        _refuse(f"{path} must have layers with the sliding windows {recorded}, and has {windows}")
    if any(
        type(layer).__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
        for layer in cache.layers
    ):
        _refuse(f"{path} has layers that hold more than keys and values")
    held = [[getattr(layer, name) for layer in cache.layers] for name in _LISTS.values()]
    return [[tensor for tensor in tensors if tensor is not None] for tensors in held]
