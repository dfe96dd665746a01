"""The module that ``load_module`` returns, and how it answers to ``to``, ``train`` and copying."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from loader.bridge import rnn, tensors
from loader.bridge.catalog import TorchCatalog
from loader.collector import paused_gc
from loader.errors import RelocationError, bullets
from loader.format.dtypes import span
from loader.module import inputs, moving
from loader.module.forward import compile_forward
from loader.module.recipe import Recipe  # Pickles of 0.1 look for it here.
from loader.module.state import Holders, weights_of
from loader.module.training import training_ops
from loader.module.variants import Choices
from loader.passes.devices.mapping import canonical
from loader.records import Program, View
from loader.weights.memory import dtype_of
from loader.weights.sources import materialize


class LoadedModule(torch.nn.Module):
    """What ``load_module`` returns: a module with the original's ``state_dict`` keys, arguments and outputs.

    A call raises ``InputError`` for inputs that the program was not exported for. ``to``, ``cuda``, ``half`` and
    their like rewrite the graph along with the weights, or raise ``RelocationError`` and change nothing.

    Example:
        >>> model = loader.load_module("model", "cpu").to("cuda")
        >>> output = model(x.cuda())
    """

    _recipe: Recipe
    _spares: dict[int, tensors.Weight]

    @staticmethod
    def empty(recipe: Recipe, planned: Program) -> "LoadedModule":
        """The module without its weights."""
        module = _module_class(recipe, planned)()
        module._recipe = recipe
        module.training = bool(training_ops(recipe.program, TorchCatalog()))
        return module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except TypeError:
            # A hook may change the arguments.
            if not self._forward_pre_hooks:
                inputs.require_arguments(inspect.signature(type(self).forward), args, kwargs)
            raise

    def train(self, mode: bool = True) -> "LoadedModule":
        """The graph keeps the mode that it was traced in, and ``training`` says which that was."""
        if not mode and self.training:
            active = training_ops(self._recipe.program, TorchCatalog())
            raise RelocationError(
                f"The program was exported in training mode, which is fixed in its graph:{bullets(active)}\n"
                "Call eval() on the original model, and export it again."
            )
        for module in Holders(self, self._recipe.program).added_modules():
            module.train(mode)
        return self

    @paused_gc()
    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "LoadedModule":
        """``to``, ``cuda``, ``cpu`` and ``half`` all end here, also those of a parent."""
        objects = Holders(self, self._recipe.program).collect()
        recipe = self._recipe
        moves, dtypes = moving.destinations(
            fn, recipe.program, recipe.devices.values(), recipe.dtypes, objects
        )
        if dtypes != recipe.dtypes or any(old != new for old, new in moves.items()):
            self._move(objects, moves, dtypes)
        elif "cpu" in moves and fn(torch.empty(1, device="cpu")).is_shared():
            for item in objects.values():
                if isinstance(item, torch.Tensor):
                    item.share_memory_()
        Holders(self, self._recipe.program).apply_to_added(fn)
        return self

    def _keep_variants(self, choices: Choices, spares: dict[int, tensors.Weight]) -> None:
        self._recipe, self._spares = replace(self._recipe, choices=choices), spares

    def _move(self, objects: Mapping[str, Any], moves: Mapping[str, str], dtypes: Mapping[str, str]) -> None:
        """Relocate the graph, or change over to the target's variant of it, and bring the weights along."""
        before = self._recipe
        recipe, spares = replace(before.moved(moves), dtypes=dtypes), None
        if before.choices and recipe.devices != before.devices:
            recipe = recipe.for_its_device()
        if before.choices and recipe.choices and recipe.choices.current != before.choices.current:
            objects, spares = before.choices.exchange(recipe.choices.current, objects, self._spares)
            moves = dict.fromkeys(
                (canonical(str(item.device)) for item in objects.values()), min(moves.values())
            )
        with tensors.plain_torch():
            plan, live = recipe.plan(objects, moves, converts=dtypes != before.dtypes or spares is not None)
            wanted = plan.contents
            with materialize(wanted, [live]) as bases:
                cls = _module_class(recipe, plan.contents.programs[""])
            moved = weights_of(wanted.programs[""], tensors.Assembler(wanted.tensors, bases))
            for name, old in objects.items():
                if isinstance(old, torch.nn.Parameter) and old.grad is not None:
                    moved[name].grad = old.grad.to(moved[name].device, moved[name].dtype)
        # Nothing has changed so far, and nothing can fail from here on.
        kept = {id(old): moving.refill(old, moved[name]) for name, old in objects.items()}
        if spares is not None:
            Holders(self, before.program).clear()
            self._spares = spares
        self.__class__, self._recipe = cls, recipe
        Holders(self, recipe.program).install({name: kept[id(old)] for name, old in objects.items()})

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        # Pickle and deepcopy give each tensor its own memory, so those that share any are noted.
        objects = Holders(self, self._recipe.program).collect()
        gatherer, indices = moving.gather(objects)
        groups: dict[int, dict[int, View]] = {}
        for index in set(indices.values()):
            if type(view := gatherer.tensors[index]) is View and index in gatherer.live:
                groups.setdefault(view.storage, {})[index] = view
        names = {index: name for name, index in indices.items()}
        shared = []
        for storage, views in groups.items():
            if len(views) > 1:
                # torch.save refuses one storage under two dtypes.
                last = max(views.values(), key=lambda view: span(view)[1])
                base = gatherer.base(storage).view(dtype_of(last.dtype))
                shared.append((base, {names[index]: view for index, view in views.items()}))
        tracers = {device: _tracer(device) for device in self._recipe.devices.values()}
        attributes = {name: item for name, item in self.__getstate__().items() if name != "_recipe"}
        return _rebuild, (self._recipe, tracers), (attributes, shared)

    def __setstate__(self, saved: Any) -> None:
        attributes, shared = saved
        super().__setstate__(attributes)
        objects = Holders(self, self._recipe.program).collect()
        for base, views in shared:
            for name, view in views.items():
                objects[name].data = tensors.view_of(base, view)
        rnn.flatten_weights(self._recipe.program, objects)
        self.__class__ = _module_class(self._recipe, self._recipe.plan(objects, {})[0].contents.programs[""])


def _module_class(recipe: Recipe, planned: Program) -> type[LoadedModule]:
    # Pruning takes a weight out of the module's tables, and the graph must still fetch it.
    forward = compile_forward(replace(planned, state=recipe.program.state, examples=recipe.program.examples))
    return type("LoadedModule", (LoadedModule,), {"forward": forward, "__module__": __name__})


@functools.cache
def _tracer(device: str) -> torch.Tensor:
    """A tensor that ends up wherever the map_location of torch.load sends the device.

    It is kept, because multiprocessing passes on its memory only after pickling has ended.
    """
    with tensors.plain_torch():
        return torch.zeros(1, device=device)


def _rebuild(recipe: Recipe, tracers: Mapping[str, torch.Tensor]) -> LoadedModule:
    module = object.__new__(LoadedModule)
    vars(module)["_recipe"] = recipe.moved({old: canonical(str(t.device)) for old, t in tracers.items()})
    return module
