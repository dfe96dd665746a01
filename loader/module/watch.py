"""Notice what has been done to the layers of a loaded module, at next to no cost for a call."""

from collections.abc import Callable, Mapping
from typing import ClassVar, Literal

import torch

from loader.bridge import hooks
from loader.module.state import Skeleton

Change = Literal["hooked", "observed", "replaced", "removed", "extended", "resized", "masked"]
"""A hooked layer has hooks or another ``forward``. An observed one has only the hooks of all modules, and a
masked one only those that compute a weight anew, which need no call of the layer."""
Changes = frozenset[tuple[str, Change]]
Judge = Callable[[torch.nn.Module, str], Change | None]


class Watch:
    """The changes below one module. They hold for as long as the tables of its layers stay as they are."""

    edits: ClassVar[int] = 0
    """Counts what no table shows, such as a new ``forward``, in any module."""

    def __init__(self, module: torch.nn.Module, path: str, skeleton: Skeleton, judge: Judge) -> None:
        self._edits, self._skeleton = Watch.edits, skeleton
        self._found: dict[str, Change] = {}
        self._tables: list[Mapping[object, object]] = list(hooks.global_hooks())  # type: ignore[arg-type]
        self._further: list[tuple[str, Change]] = []
        self.masked: list[torch.nn.Module] = []
        self._is_observed = any(self._tables)
        self._visit(module, path, judge)
        self._empty = [table for table in self._tables if not table]
        self._tables = [table for table in self._tables if table]
        self._copies = [dict(table) for table in self._tables]
        self.changes: Changes = frozenset((*self._found.items(), *self._further))

    def holds(self) -> bool:
        return self._edits == Watch.edits and not any(self._empty) and self._tables == self._copies

    def _visit(self, module: torch.nn.Module, path: str, judge: Judge) -> None:
        present, expected = module._modules, self._skeleton.children[path]
        self._tables.append(present)  # type: ignore[arg-type]
        if self._is_extended(module, path):
            self._further.append((path, "extended"))
        if self._found.get(path) != "replaced" and self._is_resized(module, path):
            self._further.append((path, "resized"))
        for name, inner in expected.items():
            child = present.get(name)
            if child is None:
                self._found[inner] = "removed"
                continue
            self._tables += hooks.own_hooks(child)  # type: ignore[arg-type]
            if change := judge(child, inner):
                self._found[inner] = change
            if change == "masked":
                self.masked.append(child)
            self._visit(child, inner, judge)
            if self._is_observed:
                self._found.setdefault(inner, "observed")

    def _is_extended(self, module: torch.nn.Module, path: str) -> bool:
        """Whether it has gained a layer that the model would call."""
        expected = self._skeleton.children[path]
        added = module._modules.keys() - expected.keys()
        # The root may be given attributes, whatever it was.
        if path and path in self._skeleton.sequences:
            return bool(added)
        return "0" in expected and any(name.isdigit() for name in added)

    def _is_resized(self, module: torch.nn.Module, path: str) -> bool:
        for key, sizes in self._skeleton.sizes.get(path, {}).items():
            weight = module._parameters.get(key)
            if weight is not None and weight.shape != sizes:
                return True
        return False
