"""Where torch keeps the hooks that a call of a module runs."""

from collections.abc import Mapping

import torch
from torch.nn.modules import module as modules

TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def own_hooks(module: torch.nn.Module) -> list[Mapping[int, object]]:
    return [vars(module)[table] for table in TABLES]


def global_hooks() -> list[Mapping[int, object]]:
    return [vars(modules)[f"_global{table}"] for table in TABLES]


def only_computes_a_weight(hook: object) -> bool:
    """Those of pruning and weight norm, which do not look at the arguments, and may run any number of times."""
    bases = {(cls.__module__, cls.__name__) for cls in type(hook).__mro__}
    return not bases.isdisjoint(
        (("torch.nn.utils.prune", "BasePruningMethod"), ("torch.nn.utils.weight_norm", "WeightNorm"))
    )
