"""Find out what a conversion such as ``to`` asks for, and move a module's weights with their sharing."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from loader.bridge import tensors
from loader.errors import Option, RelocationError, bullets, printable
from loader.format.dtypes import span
from loader.module.layers import grow
from loader.module.outline import Outline, graphs_for
from loader.module.recipe import Recipe
from loader.module.state import Holders, Skeleton, weights_of
from loader.passes.devices.mapping import canonical, kind
from loader.passes.dtypes.precisions import LIMITS, main_precision
from loader.passes.names import is_within
from loader.records import View
from loader.weights.memory import dtype_of, name_of
from loader.weights.sources import materialize

DtypeMap = Mapping[str, str]
Conversion = Callable[[torch.Tensor], torch.Tensor]


def convert(outline: Outline, path: str, fn: Conversion) -> None:
    """Do what ``fn`` does to a tensor to the module at the path."""
    before, objects = outline.recipe, outline.holders.collect()
    inside = {name: item for name, item in objects.items() if is_within(name, path)}
    is_whole = not path or (len(inside) == len(objects) and outline.holders.get("") is None)
    places = before.places if is_whole else _places_of(before, path)
    moves, dtypes = _destinations(fn, before, places, inside)
    if dtypes == before.dtypes and all(old == new for old, new in moves.items()):
        if "cpu" in moves and fn(torch.empty(1, device="cpu")).is_shared():
            for item in inside.values():
                if isinstance(item, torch.Tensor):
                    item.share_memory_()
    elif is_whole:
        _move(outline, replace(before.moved(moves), dtypes=dtypes), objects, moves)
    elif dtypes != before.dtypes:
        raise RelocationError(
            f"The graph has one dtype throughout, so {printable(path)} cannot change its own. "
            "Convert the whole module."
        )
    else:
        _move(outline, before.placed(path, moves), objects, {})
    outline.holders.apply_to_added(fn, path)


def _places_of(recipe: Recipe, path: str) -> set[str]:
    placement = recipe.placement or {}
    above = max((name for name in placement if is_within(path, name)), key=len, default=None)
    below = {device for name, device in placement.items() if is_within(name, path)}
    return below | (set(recipe.devices.values()) if above is None else {placement[above]})


def _move(outline: Outline, recipe: Recipe, objects: Mapping[str, Any], moves: Mapping[str, str]) -> None:
    """Relocate the graphs, or change over to the target's variant, and bring the weights along."""
    before, spares = outline.recipe, None
    root: Any = outline.holders.get("")
    changes_kind = set(map(kind, recipe.places)) != set(map(kind, before.places))
    if recipe.others and recipe.has_variants and changes_kind:
        raise RelocationError(
            "The methods of this module have variants for other devices, and hold only those that were loaded. "
            "Load it again with that ",
            Option("map_location"),
            ".",
        )
    if root is not None and before.choices and recipe.places != before.places:
        recipe = recipe.for_its_device()
    skeleton = outline.holders.skeleton
    if before.choices and recipe.choices and recipe.choices.current != before.choices.current:
        objects, spares = before.choices.exchange(recipe.choices.current, objects, vars(root)["_spares"])
        places = (canonical(str(item.device)) for item in objects.values())
        moves, skeleton = dict.fromkeys(places, min(moves.values())), Skeleton(recipe.programs.values())
    with tensors.plain_torch():
        plan, live = recipe.plan(
            objects, moves, converts=recipe.dtypes != before.dtypes or spares is not None
        )
        with materialize(plan.contents, [live]) as bases:
            graphs = graphs_for(recipe, plan.contents.programs, skeleton)
        moved, assembler = dict[str, Any](), tensors.Assembler(plan.contents.tensors, bases)
        for program in plan.contents.programs.values():
            moved |= weights_of(program, assembler)
        for name, old in objects.items():
            if isinstance(old, torch.nn.Parameter) and old.grad is not None:
                moved[name].grad = old.grad.to(moved[name].device, moved[name].dtype)
    # Nothing has changed so far, and nothing can fail from here on.
    if not outline.is_forked:
        if before.placement:
            from loader.bridge import crossings

            crossings.forget(objects.values())
        kept = {id(old): _refill(old, moved[name]) for name, old in objects.items()}
        moved = {name: kept[id(old)] for name, old in objects.items()}
    outline.recipe, outline.graphs = recipe, graphs
    if spares is not None:
        outline.holders.clear()
        outline.holders, vars(root)["_spares"] = Holders(skeleton, outline.holders.living()), spares
        grow(root)
    if root is not None:
        root._take_graphs()
    outline.holders.install(moved)


def _destinations(
    fn: Conversion, recipe: Recipe, devices: Iterable[str], objects: Mapping[str, Any]
) -> tuple[dict[str, str], DtypeMap]:
    """Where ``fn`` sends the graph's devices and those of the weights, which a caller may have replaced.

    The second result is the recipe's map of dtypes once ``fn`` has converted each program's main one.
    """
    places, dtypes = {item.device for item in objects.values()}, recipe.dtypes
    moves = {}
    for device in {*devices, *(canonical(str(place)) for place in places)}:
        result = _probe(fn, device, "uint8")
        moves[device] = canonical(str(result.device))
        if result.dtype != torch.uint8:
            raise _refusal("integers", result.dtype)
    if not moves:
        return moves, dtypes
    for main in set(filter(None, map(main_precision, recipe.programs.values()))):
        result = _probe(fn, min(moves), dtypes.get(main, main))
        if name_of(result.dtype) not in LIMITS:
            raise _refusal("floating tensors", result.dtype)
        dtypes = {old: new for old, new in {**dtypes, main: name_of(result.dtype)}.items() if old != new}
    if moves.get("meta", "meta") != "meta" and torch.device("meta") in places:
        empty = [name for name, item in objects.items() if item.device.type == "meta"]
        raise RelocationError(
            f"These weights are on meta, and have no values to move:{bullets(empty[:20])}\n"
            "Load the module again with another map_location, and with weights= if they come from elsewhere."
        )
    return moves, dtypes


def _probe(fn: Conversion, device: str, dtype: str) -> torch.Tensor:
    probe = torch.empty(0, dtype=dtype_of(dtype), device=device)
    try:
        return fn(probe)
    except NotImplementedError:
        # Nothing can be copied out of meta, and a tensor on the CPU would go to the same place.
        return fn(torch.empty_like(probe, device="cpu"))


def _refusal(what: str, dtype: torch.dtype) -> RelocationError:
    return RelocationError(
        f"The {what} of an exported graph cannot become {name_of(dtype)}. Use half(), bfloat16(), float() or "
        "double(), or convert the original model and export it again."
    )


def shared_memory(objects: Mapping[str, Any]) -> list[tuple[torch.Tensor, dict[str, View]]]:
    """Pickle and deepcopy give each tensor its own memory, so those that share any are noted with their base."""
    gatherer = tensors.Gatherer()
    names = {gatherer.add(item): name for name, item in objects.items()}
    groups: dict[int, dict[str, View]] = {}
    for index, name in names.items():
        if type(view := gatherer.tensors[index]) is View and index in gatherer.live:
            groups.setdefault(view.storage, {})[name] = view
    shared = []
    for storage, views in groups.items():
        if len(views) > 1:
            # torch.save refuses one storage under two dtypes.
            last = max(views.values(), key=lambda view: span(view)[1])
            shared.append((gatherer.base(storage).view(dtype_of(last.dtype)), views))
    return shared


def _refill(old: Any, new: Any) -> Any:
    """Keep a parameter's identity where torch can, since optimizers hold on to it."""
    if isinstance(old, torch.nn.Parameter) and tensors.can_swap_data(old, new):
        old.grad = None
        old.data = new.data
        old.grad = new.grad
        return old
    return new
