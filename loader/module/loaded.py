"""The module itself: moving it, copying it, and its training flag."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from loader.bridge import rnn, tensors
from loader.bridge.catalog import TorchCatalog
from loader.collector import paused_gc
from loader.errors import RelocationError, bullets
from loader.module import state
from loader.module.forward import compile_forward
from loader.module.training import training_ops
from loader.records import Contents, Program, View, tensor_infos, value_of
from loader.relocation import rules
from loader.relocation.devices import DeviceMap, canonical, move_table
from loader.weights.memory import dtype_of


class Recipe(Struct, frozen=True):
    """The program as recorded, and where each recorded device is now. Every move starts from the record."""

    program: Program
    storages: Mapping[str, int]
    devices: Mapping[str, str]

    def __deepcopy__(self, _: object) -> "Recipe":
        return self

    def relocated(self, catalog: TorchCatalog) -> Program:
        result = rules.attempt(self.program, self.storages, DeviceMap(None, self.devices), catalog)
        rules.refuse(result.obstacles)
        return result.program


class LoadedModule(torch.nn.Module):
    """A loaded program with the original's ``state_dict`` keys, call signature and output structure."""

    _recipe: Recipe

    @staticmethod
    def empty(recipe: Recipe, relocated: Program, catalog: TorchCatalog) -> "LoadedModule":
        """The module without its weights."""
        module = _subclass(relocated, catalog)()
        module._recipe = recipe
        module.training = bool(training_ops(recipe.program, catalog))
        return module

    def train(self, mode: bool = True) -> "LoadedModule":
        """The graph keeps the mode that it was traced in, and ``training`` says which that was."""
        if not mode and self.training:
            active = training_ops(self._recipe.program, TorchCatalog())
            raise RelocationError(
                f"The program was exported in training mode, which is fixed in its graph:{bullets(active)}\n"
                "Call eval() on the original model, and export it again."
            )
        return self

    @paused_gc()
    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "LoadedModule":
        """``to``, ``cuda``, ``cpu`` and ``half`` all end here, also those of a parent."""
        recipe, catalog = self._recipe, TorchCatalog()
        moves = _probe(fn, recipe)
        objects = state.collect(self, recipe.program)
        if all(old == new for old, new in moves.items()):
            probe = torch.empty(1, device="cpu")
            if "cpu" in moves and fn(probe).is_shared():
                for item in objects.values():
                    if isinstance(item, torch.Tensor):
                        item.share_memory_()
            return self
        target = DeviceMap(None, moves)
        recipe = replace(recipe, devices={old: target(now) for old, now in recipe.devices.items()})
        relocated = recipe.relocated(catalog)
        cls = _subclass(relocated, catalog)
        moved = _moved(objects, target)
        rnn.flatten_weights(relocated, moved, catalog)
        # Nothing has changed so far, and nothing can fail from here on.
        kept = {id(old): _refill(old, moved[name]) for name, old in objects.items()}
        state.install(self, recipe.program, {name: kept[id(old)] for name, old in objects.items()})
        self.__class__, self._recipe = cls, recipe
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        # Pickle and deepcopy give each tensor its own memory, so those that share any are noted.
        objects = state.collect(self, self._recipe.program)
        gatherer, indices = _gather(objects)
        groups: dict[int, dict[int, View]] = {}
        for index in set(indices.values()):
            if type(view := gatherer.tensors[index]) is View and index in gatherer.live:
                groups.setdefault(view.storage, {})[index] = view
        names = {index: name for name, index in indices.items()}
        shared = [
            (gatherer.base(s), {names[i]: v for i, v in g.items()}) for s, g in groups.items() if len(g) > 1
        ]
        return _rebuild, (self._recipe,), (self.__getstate__(), shared)

    def __setstate__(self, saved: Any) -> None:
        attributes, shared = saved
        super().__setstate__(attributes)
        objects = state.collect(self, self._recipe.program)
        for base, views in shared:
            for name, view in views.items():
                objects[name].data = tensors.view_of(base, view)
        rnn.flatten_weights(self._recipe.program, objects, TorchCatalog())


def _subclass(program: Program, catalog: TorchCatalog) -> type[LoadedModule]:
    return type(
        "LoadedModule",
        (LoadedModule,),
        {"forward": compile_forward(program, catalog), "__module__": __name__},
    )


def _rebuild(recipe: Recipe) -> LoadedModule:
    catalog = TorchCatalog()
    return object.__new__(_subclass(recipe.relocated(catalog), catalog))


def _probe(fn: Callable[[torch.Tensor], torch.Tensor], recipe: Recipe) -> dict[str, str]:
    """Where ``fn`` sends each device. Raises if it would change a dtype."""
    inputs = (
        value_of(recipe.program, node) for node in recipe.program.graph.nodes if node.op == "placeholder"
    )
    dtypes = {info.dtype for value in inputs for info in tensor_infos(value)}
    moves = {}
    for device in set(recipe.devices.values()):
        for name in sorted(dtypes) or ["uint8"]:
            probe = torch.empty(0, dtype=dtype_of(name), device=device)
            try:
                result = fn(probe)
            except NotImplementedError:
                result = None
            if result is None or (device == "meta" and not result.is_meta):
                raise RelocationError(
                    "A module on meta has no values to move. Load it again with another map_location."
                )
            if result.dtype != probe.dtype:
                raise RelocationError(
                    f"The dtypes of an exported graph are fixed, so its {name} tensors cannot become {result.dtype}. "
                    "Convert the original model, and export it again."
                )
            moves[device] = canonical(str(result.device))
    return moves


def _gather(objects: Mapping[str, Any]) -> tuple[tensors.Gatherer, dict[str, int]]:
    gatherer = tensors.Gatherer()
    return gatherer, {name: gatherer.add(item) for name, item in objects.items()}


def _moved(objects: Mapping[str, Any], target: DeviceMap) -> dict[str, Any]:
    with tensors.plain_torch():
        gatherer, indices = _gather(objects)
        table = move_table(Contents({}, tuple(gatherer.tensors), gatherer.storages), target)
        get = tensors.Assembler(table.tensors, gatherer.moved(table.storages, copy=False)).get
        moved = {
            name: get(index, isinstance(objects[name], torch.nn.Parameter)) for name, index in indices.items()
        }
        for name, new in moved.items():
            if isinstance(new, torch.nn.Parameter) and objects[name].grad is not None:
                new.grad = objects[name].grad.to(new.device)
    return moved


def _refill(old: Any, new: Any) -> Any:
    """Keep a parameter's identity where torch can, since optimizers hold on to it."""
    if isinstance(old, torch.nn.Parameter) and tensors.can_swap_data(old, new):
        old.grad = None
        old.data = new.data
        old.grad = new.grad
        return old
    return new
