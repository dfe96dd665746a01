"""Module paths, and the device that a placement gives each of them."""

from collections.abc import Mapping

from msgspec.structs import replace

from loader.passes.names import lineage
from loader.passes.scopes import Scopes
from loader.records import Graph, Node, Program

Placement = Mapping[str, str]
"""From paths of modules or weights to canonical devices. The longest prefix wins, and "" is the rest."""
Place = str | None
"""A device, or None where ``map_location`` decides by the device that each tensor was recorded on."""


def known_paths(program: Program) -> set[str]:
    """All that a placement can name: the modules, and the weights."""
    paths = {state.name for state in program.state} | {name for name, _ in program.modules}
    if not program.modules:
        paths.update(scope.path for scope in program.scopes)
    return {parent for path in paths for parent in lineage(path)} | {""}


class Callers:
    """The module that made each call of a program."""

    def __init__(self, program: Program) -> None:
        self._scopes = Scopes(replace(program, graph=Graph((), None)), known_paths(program))
        self._paths: dict[int | None, str] = {}

    def of(self, node: Node, enclosing: str) -> str:
        """The innermost one. Within a region, a call that names none has the region's."""
        if node.origin not in self._paths:
            stack = self._scopes.recorded(node)
            self._paths[node.origin] = stack[-1].path if stack else ""
        return self._paths[node.origin] or enclosing


class Places:
    def __init__(self, placement: Placement, rest: Place = None) -> None:
        self._devices: dict[str, Place] = {"": rest, **placement}
        self._split = {parent for path in placement for parent in lineage(path) if parent != path}
        self._keys: dict[str, str] = {}

    def key(self, path: str) -> str:
        """The longest prefix that the placement names."""
        if path not in self._keys:
            self._keys[path] = next(parent for parent in lineage(path) if parent in self._devices)
        return self._keys[path]

    def __call__(self, path: str) -> Place:
        return self._devices[self.key(path)]

    def is_split(self, path: str) -> bool:
        """Whether the placement names something inside this module."""
        return path in self._split
