"""The submodules of a loaded module. The graph runs through them only once something has been done to them."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from loader.bridge import hooks
from loader.collector import paused_gc
from loader.errors import printable
from loader.module.outline import Outline
from loader.module.watch import Change, Changes, Watch
from loader.passes.names import child_path

# Set one of these, and a call of the layer may do something else.
_CALL_ATTRIBUTES = frozenset(("forward", "__class__", "_modules", *hooks.TABLES))


class Member(torch.nn.Module):
    """What a loaded module and its layers have in common."""

    _outline: Outline
    _path: str = ""
    _watch: Watch | None = None

    def _changes(self) -> Changes:
        watch = self._watch
        if watch is None or not watch.holds():
            watch = vars(self)["_watch"] = Watch(
                self, self._path, self._outline.holders.skeleton, self._judge
            )
        return watch.changes

    def _judge(self, module: torch.nn.Module, path: str) -> Change | None:
        if not isinstance(module, Layer) or module._outline is not self._outline or module._path != path:
            return "replaced"
        cls = type(module)
        is_plain = cls.forward is Layer.forward and cls.__call__ is Layer.__call__
        if not is_plain or "forward" in vars(module):
            return "hooked"
        present = [hook for table in hooks.own_hooks(module) for hook in table.values()]
        if not present:
            return None
        return "masked" if all(map(hooks.only_computes_a_weight, present)) else "hooked"

    def _note_edit(self) -> None:
        Watch.edits += 1
        self._outline.revision = str(Watch.edits)

    def _check_setting(self, name: str, value: object) -> None:
        skeleton, path = self._outline.holders.skeleton, child_path(self._path, name)
        if path not in skeleton.states and path not in skeleton.children and not name.startswith("_"):
            self._outline.graphs.parts.check_setting(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        old = self._parameters.get(name)
        is_resized = old is not None and getattr(value, "shape", old.shape) != old.shape
        if is_resized or name in self._outline.holders.skeleton.children.get(self._path, ()):
            self._note_edit()
        super().__setattr__(name, value)

    @paused_gc()
    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """``to``, ``cuda``, ``cpu`` and ``half`` all end here, also those of a parent."""
        from loader.module import moving

        self._outline.holders.add(self._path, self)
        moving.convert(self._outline, self._path, fn)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: item for name, item in super().__getstate__().items() if name not in ("_watch", "_whole")
        }

    def _saved_state(self) -> Any:
        return Member.__getstate__(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Without this, a parametrized module would be copied by its dict, and unknown to its outline."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._saved_state(), memo))
        return twin


class Layer(Member):
    """A module of the original model: its weights, and its part of the graph."""

    _whole: Member | None = None
    """Set where a method of the loaded module has this layer's name."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._outline.graphs.parts.run(self, args, kwargs)

    def _require_boundary(self) -> None:
        self._outline.graphs.parts.require_boundary(self._path)
        self._note_edit()

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._require_boundary()
        return super().register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        if not hooks.only_computes_a_weight(hook):
            self._require_boundary()
        self._note_edit()
        return super().register_forward_pre_hook(hook, **options)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        self._check_setting(name, param)
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            self._require_boundary()
        elif name in _CALL_ATTRIBUTES:
            self._note_edit()
        else:
            self._check_setting(name, value)
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> "Layer":
        """The graph keeps the mode that it was traced in."""
        self._outline.graphs.parts.check_setting(self, "training", mode)
        for module in self._outline.holders.added_modules(self._path):
            set_mode(module, mode)
        return self

    def _get_name(self) -> str:
        recorded = self._outline.graphs.parts.class_of(self._path)
        return f"Loaded{printable(recorded.rpartition('.')[2]) or type(self).__name__}"

    @property
    def in_features(self) -> int:
        """The usual way to size a new head asks the old one."""
        return self._linear_size(1)

    @property
    def out_features(self) -> int:
        return self._linear_size(0)

    def _linear_size(self, dim: int) -> int:
        if self._outline.graphs.parts.torch_class(self._path) is not torch.nn.Linear:
            raise AttributeError
        return cast(torch.Tensor, self.weight).shape[dim]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._outline.holders.add(self._path, self)


class Indexed(torch.nn.Module):
    """Indexing, for what was a Sequential, a ModuleList or a ModuleDict, or a list of parameters."""

    def _entries(self) -> dict[str, Any]:
        return self._modules or self._parameters

    def _name(self, key: int | str) -> str:
        return key if isinstance(key, str) else list(self._entries())[key]

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return torch.nn.Sequential(*list(self._entries().values())[key])
        return self._entries()[self._name(key)]

    def __setitem__(self, key: int | str, value: object) -> None:
        setattr(self, self._name(key), value)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._entries())

    def __iter__(self) -> Iterator[Any]:
        entries = self._entries()
        return iter(entries.values() if "0" in entries else entries)


class Container(Layer, Indexed):
    pass


def set_mode(module: torch.nn.Module, mode: bool) -> None:
    """Of a module that the caller has attached, but not of the layers that it wraps."""
    if not any(isinstance(inner, Layer) for inner in module.modules()):
        module.train(mode)
    elif not isinstance(module, Layer):
        module.training = mode
        for child in module.children():
            set_mode(child, mode)


def grow(root: Member) -> None:
    """Give the module the layers that it never had, and adopt the plain modules that a pickle has in their place."""
    outline = root._outline
    holders, skeleton = outline.holders, outline.holders.skeleton
    called = {scope.path for program in outline.recipe.programs.values() for scope in program.scopes}
    made: dict[str, Any] = {"": root}
    holders.add("", root)
    for parent, children in skeleton.children.items():
        if parent not in made:
            continue
        for name, path in children.items():
            inner = skeleton.children[path]
            is_indexed = "0" in inner or f"{path}.0" in skeleton.states or (inner and path not in called)
            layer: Any = made[parent]._modules.get(name)
            if holders.is_new(path):
                if layer is None:
                    layer = made[parent]._modules[name] = torch.nn.Module()
                    vars(layer)["training"] = root.training
                if type(layer) is torch.nn.Module:
                    object.__setattr__(layer, "__class__", Container if is_indexed else Layer)
                    vars(layer).update(_outline=outline, _path=path)
                    holders.add(path, layer)
            if layer is not None and holders.get(path) is layer:
                made[path] = layer
