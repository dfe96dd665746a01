"""The tables in which a program keeps each distinct value and source location once."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import msgspec

from loader.records import Arg, Frame, Group, Origin, Scope, Symbolic, TensorInfo, WrapperInfo

_FRAME = r'(?m)^\s*File "(.*)", line (\d{1,9}), in (.*)$'


def _key(item: object) -> Hashable:
    """Constants go by their encoding, since 1, 1.0 and True are equal. Expressions can be too long to encode."""
    if isinstance(item, TensorInfo | Symbolic):
        return item
    if isinstance(item, Group):
        return item.kind, tuple(map(_key, item.items))
    if isinstance(item, WrapperInfo):
        inner = tuple((name, _key(value)) for name, value in item.inner)
        return item.outer, item.cls, _key(item.context), inner
    return msgspec.json.encode(item)


class Table[T]:
    def __init__(self, items: Iterable[T] = ()) -> None:
        self.items = list(items)
        self._indices: dict[Hashable, int] = {}

    def add(self, item: T) -> int:
        index = self._indices.setdefault(_key(item), len(self.items))
        if index == len(self.items):
            self.items.append(item)
        return index


class Origins:
    """Turns torch's node metadata into origins that hold no source text and no absolute path."""

    def __init__(self) -> None:
        self._origins, self._frames, self._scopes = Table[Origin](), Table[Frame](), Table[Scope]()
        self._traces: dict[str, tuple[int, ...]] = {}
        self._modules: dict[tuple[str, str, str], int] = {}

    def add(
        self,
        trace: str,
        modules: Iterable[tuple[str, str, str]],
        torch_fn: tuple[str, str] | None,
        custom: Arg,
    ) -> int | None:
        if trace not in self._traces:
            found = re.findall(_FRAME, trace)
            self._traces[trace] = tuple(
                self._frames.add(Frame(_relative(f), int(n), fn)) for f, n, fn in found
            )
        scopes = tuple([self._modules[m] if m in self._modules else self._scope(m) for m in modules])
        origin = Origin(self._traces[trace], scopes, torch_fn, custom)
        return self._origins.add(origin) if origin != Origin((), ()) else None

    def _scope(self, module: tuple[str, str, str]) -> int:
        key, path, cls = module
        # Some keys start with the module's address, which differs in each process.
        key = re.sub(r"^\d{9,}", lambda _: f"L__self__{path}", key)
        self._modules[module] = self._scopes.add(Scope(key, path, cls))
        return self._modules[module]

    def fields(self) -> dict[str, Any]:
        """The arguments of ``Program`` that hold the tables."""
        return {
            "origins": tuple(self._origins.items),
            "frames": tuple(self._frames.items),
            "scopes": tuple(self._scopes.items),
        }


def _relative(file: str) -> str:
    """The path below site-packages, or else the bare name."""
    file = file.replace("\\", "/")
    if file.startswith("<"):
        return file.partition(">")[0].partition("/")[0] + ">"
    if not re.match(r"/|\w:|\.\.|~", file):
        return file
    _, packages, inside = file.rpartition("-packages/")
    return inside if packages else file.rpartition("/")[2]
