"""Call a loaded program with named tensors, as the command line and MLflow do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from loader.api.inspection import Leaf, signature_of
from loader.api.products import MODULE, Finish, Product, Stage
from loader.bridge import pytrees
from loader.bridge.build import example_inputs
from loader.bridge.literals import from_arg
from loader.bridge.tensors import Assembler
from loader.errors import InputError, bullets
from loader.format import trees
from loader.module.loaded import LoadedModule
from loader.records import Constant, Program, user_inputs, value_of


@dataclass(frozen=True)
class Runner:
    """Inputs and outputs go by the names that ``inspect`` shows, such as ``batch['ids']``."""

    module: LoadedModule
    program: Program
    examples: tuple[Any, dict[str, Any]] | None

    def __call__(self, given: Mapping[str, torch.Tensor] | None) -> dict[str, Any]:
        """Without inputs, run the stored examples."""
        if given is None and self.examples is None and user_inputs(self.program):
            raise InputError(
                "The artifact holds no example inputs. Give it inputs, with --inputs FILE.safetensors."
            )
        args, kwargs = self.examples if given is None and self.examples else self._arguments(given or {})
        with torch.no_grad():
            outputs = pytrees.flatten(self.module(*args, **kwargs))[0]
        return dict(zip(trees.leaf_paths(self.program.signature.out_tree, "output"), outputs, strict=True))

    def _arguments(self, given: Mapping[str, torch.Tensor]) -> tuple[Any, dict[str, Any]]:
        inputs = signature_of(self.program)[0]
        wanted = [leaf.name for leaf in inputs if leaf.kind != "constant"]
        problems = [f"{name} is missing" for name in wanted if name not in given]
        problems += [f"{name} is not an input" for name in given if name not in wanted]
        if problems:
            raise InputError(f"The program takes the tensors {wanted}:{bullets(problems)}")
        values = (value_of(self.program, node) for node in user_inputs(self.program))
        leaves = [
            from_arg(value.value) if isinstance(value, Constant) else _placed(given[leaf.name], leaf)
            for leaf, value in zip(inputs, values, strict=True)
        ]
        return pytrees.unflatten(leaves, pytrees.to_spec(self.program.signature.in_tree))


def _placed(tensor: torch.Tensor, leaf: Leaf) -> Any:
    if leaf.kind != "tensor" and tensor.numel() != 1:
        raise InputError(f"{leaf.name!r} must be one number, and got a tensor of shape {list(tensor.shape)}.")
    return tensor.to(leaf.device) if leaf.kind == "tensor" else tensor.item()


def _start(stage: Stage) -> Finish:
    program, finish_module = stage.moved.programs[stage.name], MODULE.start(stage)

    def finish(objects: dict[str, Any], examples: Assembler | None) -> Runner:
        inputs = example_inputs(program.examples, examples) if program.examples and examples else None
        return Runner(finish_module(objects, None), program, inputs)

    return finish


def runner(with_examples: bool) -> Product:
    return Product(_start, with_examples)
