"""The structure of inputs and outputs, to and from torch's pytree specs."""

import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from typing import Any, cast

from msgspec.structs import replace
from torch.utils import _pytree as pytree

from loader.bridge import caches
from loader.bridge.classes import find_class, qualified
from loader.bridge.literals import from_arg, to_arg
from loader.bridge.standins import Fields, Row, fields_class, row_class
from loader.errors import UnsupportedError
from loader.format import trees
from loader.records import Arg, Items, Text, Tree

_BUILTIN: dict[str, Any] = {
    **{"tuple": tuple, "list": list, "dict": dict},
    **{"ordereddict": OrderedDict, "defaultdict": defaultdict, "deque": deque},
}
_KINDS: dict[Any, Any] = {cls: kind for kind, cls in _BUILTIN.items()}
# Any other factory would be a function that the file chooses, so it is left out.
_FACTORIES: dict[Arg, type] = {
    Text(cls.__name__): cls for cls in (list, dict, set, tuple, int, float, str, bool)
}

flatten = pytree.tree_flatten
unflatten = pytree.tree_unflatten


def class_name(cls: type) -> str:
    if issubclass(cls, Fields | Row):
        return cls.__stands_for__
    registered = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    name = registered.serialized_type_name if registered else None
    return name if name and name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND else qualified(cls)


def to_tree(spec: pytree.TreeSpec) -> Tree:
    if spec.is_leaf():
        return trees.LEAF
    children, cls, context = tuple(map(to_tree, spec.children())), spec.type, spec.context
    if cls is defaultdict:
        factory = next((name for name, known in _FACTORIES.items() if known is context[0]), None)
        return Tree("defaultdict", children, Items((factory, to_arg(context[1]))))
    if cls in _KINDS:
        return Tree(_KINDS[cls], children, to_arg(context))
    if cls is namedtuple:
        return Tree("namedtuple", children, to_arg(list(context._fields)), class_name(context))
    if cls.__module__ == "torch.fx.immutable_collections":
        return Tree("list" if issubclass(cls, list) else "dict", children, to_arg(context))
    if cls not in pytree.SUPPORTED_NODES:
        raise UnsupportedError(f"an object of the class {qualified(cls)}")
    try:
        tree = Tree("class", children, to_arg(context), class_name(cls))
    except UnsupportedError:
        dump = pytree.SUPPORTED_SERIALIZED_TYPES[cls].to_dumpable_context
        if dump is None:
            raise
        return Tree("class", children, to_arg(dump(context)), class_name(cls), dumped=True)
    if trees.keys(tree) is None:
        return tree
    if dataclasses.is_dataclass(cls):
        declared = tuple(field.name for field in dataclasses.fields(cls))
    else:
        declared = cls.__absent__ if issubclass(cls, Fields) else ()
    present = trees.labels(tree)
    return replace(tree, absent=tuple(name for name in declared if name not in present))


def _registered(name: str) -> type | None:
    """The real class that is registered under the name. Of several, the latest."""
    named = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)
    if named and not issubclass(named, Fields | Row):
        return None if named in _KINDS else named
    short = name.replace(":", ".").rpartition(".")[2]
    for cls in reversed(list(pytree.SUPPORTED_NODES)):
        real = isinstance(cls, type) and cls not in _KINDS and not issubclass(cls, Fields | Row)
        if real and cls.__name__ == short and name in (class_name(cls), qualified(cls)):
            # transformers has two ways to register a cache, and one cannot read the other's context.
            if caches.is_described(name) == caches.is_described(class_name(cls)):
                return cls
    return None


def _is_rebuilt_by_transformers(cls: type) -> bool:
    registered = pytree.SUPPORTED_NODES.get(cls)
    return str(getattr(registered and registered.unflatten_fn, "__module__", "")).startswith(
        "transformers.exporters"
    )


def node_type(tree: Tree) -> tuple[Any, Any]:
    """The type and context of the spec for a tree's root."""
    if tree.kind == "defaultdict":
        items = cast(Items, tree.context).items
        return defaultdict, [_FACTORIES.get(items[0]), from_arg(items[-1])]
    context = from_arg(tree.context)
    if tree.kind in _BUILTIN:
        return _BUILTIN[tree.kind], context
    cls = _registered(tree.cls)
    if tree.kind == "namedtuple":
        fields = tuple(context)

        def is_generated(cls: type) -> bool:
            return cls.__bases__ == (tuple,) and getattr(cls, "_fields", None) == fields

        cls = cls if getattr(cls, "_fields", None) == fields else find_class(tree.cls, tuple, is_generated)
        return namedtuple, cls or row_class(tree.cls, fields)
    if cls and _is_rebuilt_by_transformers(cls):
        root = caches.parse(context, len(tree.children))
        cls = cls if root and caches.is_harmless(root, cls) else None
    if cls is None:
        names = tuple(trees.labels(tree)) if trees.keys(tree) else None
        return fields_class(tree.cls, names, tree.absent), context
    restore = pytree.SUPPORTED_SERIALIZED_TYPES[cls].from_dumpable_context if tree.dumped else None
    return cls, restore(context) if restore else context


def to_spec(tree: Tree) -> pytree.TreeSpec:
    if tree.kind == "leaf":
        return pytree.treespec_leaf()
    cls, context = node_type(tree)
    return pytree.TreeSpec(cls, context, list(map(to_spec, tree.children)))


def constructor(tree: Tree) -> tuple[Callable[[list[Any], Any], Any], Any]:
    """A function of the children and the context that builds the tree's root, and that context."""
    cls, context = node_type(tree)
    return pytree.SUPPORTED_NODES[cls].unflatten_fn, context


def open_registered(value: Any) -> tuple[list[Any], Any] | None:
    """The children and context of an instance of a registered class."""
    registered = pytree.SUPPORTED_NODES.get(type(value))
    return registered.flatten_fn(value) if registered else None
