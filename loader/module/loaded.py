"""The module that ``load_module`` returns: its methods, its attributes, and how it is copied."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from loader.bridge import rnn, tensors
from loader.bridge.catalog import TorchCatalog
from loader.errors import InputError, RelocationError, bullets
from loader.module import inputs
from loader.module.assumptions import require_faithful
from loader.module.forward import Function
from loader.module.graphs import call_explained
from loader.module.layers import Indexed, Layer, Member, grow, set_mode
from loader.module.outline import Outline, graphs_for, restore
from loader.module.recipe import Recipe  # Pickles of 0.1 look for it here.
from loader.module.state import FORWARD
from loader.module.training import training_ops
from loader.passes.ties import with_own_names
from loader.records import Program
from loader.weights.memory import dtype_of


class LoadedModule(Member):
    """What ``load_module`` returns: a module with the original's ``state_dict`` keys, arguments and outputs.

    A call raises ``InputError`` for inputs that the program was not exported for. ``to``, ``cuda``, ``half`` and
    their like rewrite the graph along with the weights, or raise ``RelocationError`` and change nothing.
    Several programs become its methods. Its layers can be hooked, replaced and called.

    Attributes:
        device: Where its first weight is, or else its graph.
        dtype: Its main floating dtype.
        metadata: What was saved as ``metadata``. A name that the model has itself hides any of these three.

    Example:
        >>> model = loader.load_module("model", "cpu").to("cuda")
        >>> output = model(x.to(model.device))
    """

    _spares: dict[int, tensors.Weight]

    @staticmethod
    def empty(recipe: Recipe, planned: Mapping[str, Program]) -> "LoadedModule":
        """The module without its weights."""
        for program in recipe.programs.values():
            require_faithful(program)
        module, outline = object.__new__(LoadedModule), Outline(recipe)
        torch.nn.Module.__init__(module)
        vars(module).update(_outline=outline, training=bool(_training_ops(recipe)))
        planned = {name: with_own_names(program) for name, program in planned.items()}
        outline.graphs = graphs_for(recipe, planned, outline.holders.skeleton)
        grow(module)
        module._take_graphs()
        return module

    def _take_graphs(self) -> None:
        """Each loaded module has a class of its own, whose methods have the programs' signatures."""
        methods, children = dict(self._outline.graphs.methods), self._outline.holders.skeleton.children[""]
        for name in methods.keys() & children.keys() - {FORWARD}:
            del methods[name]
            if isinstance(layer := self._outline.holders.get(name), Layer):
                vars(layer)["_whole"] = self
        for name in methods.keys() - {FORWARD}:
            methods[name] = _explaining_arguments(methods[name])
        bases = (LoadedModule, Indexed) if "0" in children else (LoadedModule,)
        own = type("LoadedModule", bases, {**methods, "__module__": __name__})
        object.__setattr__(self, "__class__", _rebased(type(self), own))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        names = list(self._outline.recipe.programs)
        raise InputError(f"The module has no program named 'forward'. Call one of its methods: {names}.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except TypeError:
            # A hook may change the arguments.
            if not self._forward_pre_hooks:
                inputs.require_arguments(inspect.signature(type(self).forward), args, kwargs)
            raise

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "device":
                return self._device()
            if name == "dtype":
                return self._dtype()
            if name != "metadata":
                raise
        return vars(self).setdefault(name, copy.deepcopy(dict(self._outline.recipe.metadata)))

    def __setattr__(self, name: str, value: Any) -> None:
        # Wrappers such as torch.compile's pass their own mode on to the module in them.
        if name != "training":
            self._check_setting(name, value)
        super().__setattr__(name, value)

    def _device(self) -> torch.device:
        for tensor in self.parameters():
            return tensor.device
        return torch.device(min(self._outline.recipe.places, key=lambda d: (d == "cpu", d), default="cpu"))

    def _dtype(self) -> torch.dtype | None:
        from loader.passes.dtypes.precisions import main_precision

        recipe = self._outline.recipe
        main = next(filter(None, map(main_precision, recipe.programs.values())), None)
        return dtype_of(recipe.dtypes.get(main, main)) if main else None

    def train(self, mode: bool = True) -> "LoadedModule":
        """The graph keeps the mode that it was traced in, and ``training`` says which that was."""
        if not mode and self.training:
            raise RelocationError(
                "The program was exported in training mode, which is fixed in its graph:"
                f"{bullets(_training_ops(self._outline.recipe))}\n"
                "Call eval() on the original model, and export it again."
            )
        for module in self._outline.holders.added_modules():
            set_mode(module, mode)
        return self

    def _saved_state(self) -> Any:
        from loader.module import moving

        return super()._saved_state(), moving.shared_memory(self._outline.holders.collect())

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return _blank, (), self._saved_state()

    def __setstate__(self, saved: Any) -> None:
        attributes, shared = saved
        super().__setstate__(attributes)
        self._outline.holders.add("", self)
        if "_outline" not in attributes:
            grow(self)
        objects = self._outline.holders.collect()
        for base, views in shared:
            for name, view in views.items():
                objects[name].data = tensors.view_of(base, view)
        for program in self._outline.recipe.programs.values():
            rnn.flatten_weights(program, objects)
        self._take_graphs()


def _rebased(cls: type, own: type) -> type:
    """FSDP and parametrizations derive a class from a module's own, and need it to stay."""
    if cls is LoadedModule or LoadedModule in cls.__bases__:
        return own
    if not issubclass(cls, LoadedModule):
        return cls
    return type(cls.__name__, tuple(_rebased(base, own) for base in cls.__bases__), dict(vars(cls)))


def _explaining_arguments(method: Function) -> Function:
    @functools.wraps(method)
    def explaining(self: LoadedModule, /, *args: object, **kwargs: object) -> object:
        return call_explained(method, self, args, kwargs)

    return explaining


def _training_ops(recipe: Recipe) -> list[str]:
    return sorted(
        {op for program in recipe.programs.values() for op in training_ops(program, TorchCatalog())}
    )


def _blank() -> LoadedModule:
    return object.__new__(LoadedModule)


def _rebuild(recipe: Recipe, tracers: Mapping[str, torch.Tensor]) -> LoadedModule:
    """Pickles of modules whose layers were plain name this function."""
    module = _blank()
    vars(module)["_outline"] = restore(recipe, tracers)
    return module
