"""Classes that stand in for a model's input and output classes where the process lacks them."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from loader.bridge import caches


class Fields(Mapping[Any, Any]):
    """The fields of an object, by attribute, key and index. Those that held None read as None.

    A field hides a method of its name, such as ``values``. So nothing here calls one, and all else that
    the class holds has a name in double underscores, which no field gets as an attribute.
    """

    __stands_for__: str = ""
    __names__: tuple[Any, ...] | None = None
    __absent__: tuple[str, ...] = ()

    def __init__(self, values: Sequence[Any], context: Any) -> None:
        self.__values__, self.__context__ = tuple(values), context
        self.__keys__ = self.__names__ or tuple(range(len(values)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return self.__values__[key]
        if key not in self.__keys__:
            raise KeyError(key)
        return self.__values__[self.__keys__.index(key)]

    def __contains__(self, key: object) -> bool:
        return key in self.__keys__

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__keys__)

    def __len__(self) -> int:
        return len(self.__values__)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return {key: self[key] for key in self} == {key: other[key] for key in other}

    def to_tuple(self) -> tuple[Any, ...]:
        return self.__values__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={self[key]!r}' for key in self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        identity = self.__stands_for__, self.__names__, self.__absent__
        return _make_fields, (identity, self.__values__, self.__context__)


class Described(Fields):
    """A cache of transformers, whose context gives its attributes: ``cache.layers[0].keys``."""

    def __view__(self) -> object:
        root = caches.parse(self.__context__, len(self.__values__))
        return caches.view(root, self.__values__) if root else None

    def __getattr__(self, name: str) -> Any:
        attributes = {} if _is_special(name) else getattr(self.__view__(), "__dict__", {})
        if name not in attributes:
            raise AttributeError(f"This stand-in for a {type(self).__name__} has no attribute {name!r}.")
        return attributes[name]


def _class_name(name: str) -> str:
    short = name.replace(":", ".").rpartition(".")[2]
    return short if short.isidentifier() else "Fields"


def _is_special(name: str) -> bool:
    return name.startswith("__") or name == "_abc_impl"


@functools.cache
def fields_class(name: str, names: tuple[Any, ...] | None, absent: tuple[str, ...]) -> type[Fields]:
    attributes: dict[Any, object] = dict.fromkeys(absent)
    attributes |= {field: property(operator.itemgetter(index)) for index, field in enumerate(names or ())}
    public = {key: item for key, item in attributes.items() if isinstance(key, str) and not _is_special(key)}
    own = {"__stands_for__": name, "__names__": names, "__absent__": absent, "__module__": __name__}
    cls = type(_class_name(name), (Described if caches.is_described(name) else Fields,), public | own)
    pytree._private_register_pytree_node(
        cls,
        lambda fields: (list(fields.__values__), fields.__context__),
        lambda values, context: cls(list(values), context),
        # Under the real name, so that torch.export.save writes what it would have for the original.
        serialized_type_name=name,
        flatten_with_keys_fn=lambda f: ([(pytree.MappingKey(key), f[key]) for key in f], f.__context__),
    )
    return cls


def _make_fields(identity: tuple[Any, ...], values: Sequence[Any], context: Any) -> Fields:
    return fields_class(*identity)(values, context)


class _SameFields(type):
    """torch compares namedtuple classes to match inputs, and the caller's own class must pass."""

    def __eq__(cls: Any, other: object) -> bool:
        return getattr(other, "_fields", None) == cls._fields

    __hash__ = type.__hash__


class Row(tuple[Any, ...], metaclass=_SameFields):
    """A namedtuple, made without the ``eval`` that ``collections.namedtuple`` runs on its names."""

    __stands_for__: str = ""
    _fields: tuple[str, ...] = ()
    _field_defaults: Mapping[str, Any] = {}

    def __new__(cls, *values: Any) -> "Row":
        return super().__new__(cls, values)

    @classmethod
    def _make(cls, values: Sequence[Any]) -> "Row":
        return cls(*values)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else super().__getitem__(key)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self._asdict().items())})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_row, (self.__stands_for__, self._fields, tuple(self))


def _is_field(name: str) -> bool:
    """A namedtuple's field starts with an underscore only where it was renamed to its position."""
    return not name.startswith("_") or name[1:].isdigit()


@functools.cache
def row_class(name: str, fields: tuple[str, ...]) -> type[Row]:
    getters = {f: property(operator.itemgetter(i)) for i, f in enumerate(fields) if _is_field(f)}
    cls: Any = _SameFields(
        _class_name(name),
        (Row,),
        {**getters, "__stands_for__": name, "_fields": fields, "__module__": __name__},
    )
    pytree._register_namedtuple(cls, serialized_type_name=name)
    return cls


def _make_row(name: str, fields: tuple[str, ...], values: Sequence[Any]) -> Row:
    return row_class(name, fields)(*values)
