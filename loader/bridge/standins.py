"""Classes that stand in for a model's input and output classes where the process lacks them."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree


class Fields(Mapping[Any, Any]):
    """The fields of an object, by attribute, key and index. Those that held None read as None."""

    _cls: str = ""
    _names: tuple[Any, ...] | None = None
    _absent: tuple[str, ...] = ()

    def __init__(self, values: Sequence[Any], context: Any) -> None:
        self._values, self._context = tuple(values), context
        self._keys = self._names or tuple(range(len(values)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return self._values[key]
        if key not in self._keys:
            raise KeyError(key)
        return self._values[self._keys.index(key)]

    def __getattr__(self, name: str) -> Any:
        if name not in ("_keys", "_values", "_context") and not name.startswith("__"):
            if name in self._keys:
                return self[name]
            if name in self._absent:
                return None
        raise AttributeError(f"{self._cls} has no field {name!r}")

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._values)

    def to_tuple(self) -> tuple[Any, ...]:
        return self._values

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_fields, ((self._cls, self._names, self._absent), self._values, self._context)


def _class_name(name: str) -> str:
    short = name.rpartition(".")[2]
    return short if short.isidentifier() else "Fields"


@functools.cache
def fields_class(name: str, names: tuple[Any, ...] | None, absent: tuple[str, ...]) -> type[Fields]:
    cls = type(
        _class_name(name),
        (Fields,),
        {"_cls": name, "_names": names, "_absent": absent, "__module__": __name__},
    )
    pytree._private_register_pytree_node(
        cls,
        lambda fields: (list(fields._values), fields._context),
        lambda values, context: cls(list(values), context),
        # Under the real name, so that torch.export.save writes what it would have for the original.
        serialized_type_name=name,
        flatten_with_keys_fn=lambda f: ([(pytree.MappingKey(key), f[key]) for key in f], f._context),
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

    _cls: str = ""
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
        return _make_row, (self._cls, self._fields, tuple(self))


@functools.cache
def row_class(name: str, fields: tuple[str, ...]) -> type[Row]:
    getters = {f: property(operator.itemgetter(i)) for i, f in enumerate(fields) if not f.startswith("_")}
    cls: Any = _SameFields(
        _class_name(name), (Row,), {**getters, "_cls": name, "_fields": fields, "__module__": __name__}
    )
    pytree._register_namedtuple(cls, serialized_type_name=name)
    return cls


def _make_row(name: str, fields: tuple[str, ...], values: Sequence[Any]) -> Row:
    return row_class(name, fields)(*values)
