"""An ExportedProgram whose ``module()`` checks shape guards where torch would skip them."""

from functools import partial
from typing import Any

import torch

from loader.bridge import inert
from loader.module.forward import compile_forward
from loader.records import Program


def _check(forward: Any, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    forward(module, *args, **kwargs)


def program_class(program: Program, has_examples: bool) -> type[torch.export.ExportedProgram]:
    """torch checks guards only if it has example inputs, and can safely paste the inputs' text."""
    if not program.guards or (has_examples and inert.guards_are_safe(program)):
        return torch.export.ExportedProgram

    class ExportedProgram(torch.export.ExportedProgram):
        def module(self, check_guards: bool = True) -> torch.fx.GraphModule:
            module = super().module(check_guards=check_guards)
            if check_guards:
                module.register_forward_pre_hook(
                    partial(_check, compile_forward(program, None)), with_kwargs=True
                )
            return module

    return ExportedProgram
