"""A dict whose costly entries are computed when someone first reads them."""

from collections.abc import Callable, Collection
from typing import Any

Method = Callable[..., object]


class Deferred(dict[Any, Any]):
    """``compute`` gives the entries for ``keys`` (None for any key), and must give the same ones each time."""

    __slots__ = ("_compute", "_computed", "_keys")

    def __init__(
        self, known: Any = (), compute: Callable[[], Any] | None = None, keys: Collection[str] | None = None
    ) -> None:
        super().__init__(known)
        self._compute, self._keys = compute, keys
        self._computed: dict[Any, Any] | None = None

    def _fill(self) -> None:
        if compute := self._compute:
            self._computed = compute()
            dict.update(self, self._computed)
            self._compute = None

    def is_as_computed(self) -> bool:
        """Whether nobody has changed the costly entries. This does not compute them."""
        if self._computed is None:
            return self._compute is not None
        now = {key: value for key, value in self.items() if self._keys is None or key in self._keys}
        return now.keys() == self._computed.keys() and all(now[key] is self._computed[key] for key in now)

    def __copy__(self) -> "Deferred":
        twin = Deferred(dict.items(self), self._compute, self._keys)
        twin._computed = self._computed
        return twin

    def __reduce_ex__(self, _: object) -> tuple[type, tuple[object]]:
        return dict, (dict(self.items()),)


def _by_key(method: Method) -> Method:
    def wrapper(self: Deferred, key: object, *args: object) -> object:
        if self._compute and (self._keys is None or key in self._keys):
            self._fill()
        return method(self, key, *args)

    return wrapper


def _in_bulk(method: Method) -> Method:
    def wrapper(self: Deferred, *args: object, **kwargs: object) -> object:
        for operand in (self, *args):
            if isinstance(operand, Deferred):
                operand._fill()
        return method(self, *args, **kwargs)

    return wrapper


for _name in ("__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(Deferred, _name, _by_key(getattr(dict, _name)))
# With __iter__ overridden, dict(d), {**d} and other.update(d) all go through these too.
for _name in """__iter__ __reversed__ __len__ __repr__ __eq__ __ne__ __or__ __ror__ __ior__
    keys values items copy update clear popitem""".split():
    setattr(Deferred, _name, _in_bulk(getattr(dict, _name)))
