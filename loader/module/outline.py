"""What a loaded module shares with its layers: the recipe, the code, and who holds which weight."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace

from loader.bridge import tensors
from loader.bridge.catalog import TorchCatalog
from loader.module.graphs import Graphs
from loader.module.recipe import Recipe
from loader.module.state import FORWARD, Holders, Skeleton
from loader.passes.devices.mapping import canonical
from loader.passes.editing import Context
from loader.passes.state import written_weights
from loader.records import Program


class Outline:
    """It has no strong reference to a module, and a layer works on when the whole module is gone."""

    def __init__(self, recipe: Recipe, skeleton: Skeleton | None = None) -> None:
        self.recipe = recipe
        self.holders = Holders(skeleton or Skeleton(recipe.programs.values()), {})
        self.is_forked = False
        self.revision = "0"
        """A text, because a compiler takes a number that changes for a variable, and does not guard on it."""

    @functools.cached_property
    def graphs(self) -> Graphs:
        """A load and a move set this. A copy plans again, for wherever its weights have landed."""
        plan, _ = self.recipe.plan(self.holders.collect(), {})
        return graphs_for(self.recipe, plan.contents.programs, self.holders.skeleton)

    def written(self) -> frozenset[str]:
        """The weights that any method or variant writes to."""
        if self.graphs.written is None:
            recipe, context = self.recipe, Context(None, TorchCatalog())
            programs = [*recipe.programs.values(), *(recipe.choices.programs if recipe.choices else ())]
            names = [name for program in programs for name in written_weights(program, context)]
            names += [o.target for p in programs for o in p.outputs if o.kind == "parameter_mutation"]
            # Only a subgraph uses an attribute, and nothing follows its writes.
            names += [s.name for p in programs for s in p.state if s.kind == "attribute"]
            self.graphs.written = frozenset(filter(None, names))
        return self.graphs.written

    def is_changed_for_compiler(self) -> bool:
        """The compiler guards on the revision, and so looks again after an edit."""
        return self.revision != "" and self._is_changed()

    def _is_changed(self) -> bool:
        root: Any = self.holders.get("")
        return root is None or any(change != "observed" for _, change in root._changes())

    _is_changed._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.recipe, {device: _tracer(device) for device in self.recipe.places})


def graphs_for(recipe: Recipe, planned: Mapping[str, Program], skeleton: Skeleton) -> Graphs:
    # Pruning takes a weight out of the module's tables, and the graph must still fetch it.
    programs = [
        replace(planned[name], state=recorded.state, examples=recorded.examples)
        for name, recorded in recipe.programs.items()
    ]
    return Graphs(dict(zip(recipe.programs if recipe.others else [FORWARD], programs, strict=True)), skeleton)


@functools.cache
def _tracer(device: str) -> torch.Tensor:
    """A tensor that ends up wherever the map_location of torch.load sends the device.

    It is kept, because multiprocessing passes on its memory only after pickling has ended.
    """
    with tensors.plain_torch():
        return torch.zeros(1, device=device)


def restore(recipe: Recipe, tracers: Mapping[str, torch.Tensor]) -> Outline:
    return Outline(recipe.moved({old: canonical(str(t.device)) for old, t in tracers.items()}))
