"""Call a loaded program with named tensors, as the command line and MLflow do."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from loader import pipeline
from loader.artifact.addresses import Location
from loader.bridge import pytrees
from loader.bridge.build.program import example_inputs
from loader.bridge.literals import from_arg
from loader.bridge.tensors import Assembler
from loader.errors import InputError, bullets
from loader.format import trees
from loader.format.table import example_tensors
from loader.module.loaded import LoadedModule
from loader.passes.editing import Purpose
from loader.pipeline import Request
from loader.plan import Plan
from loader.products import ModuleProduct
from loader.records import Constant, Program, user_inputs, value_of
from loader.report import Leaf, signature_of
from loader.weights.memory import dtype_of


@dataclass(frozen=True)
class Harness:
    """A module whose inputs and outputs go by the names that ``inspect`` shows, such as ``batch['ids']``."""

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

    @functools.cached_property
    def inputs(self) -> list[Leaf]:
        return signature_of(self.program)[0]

    @functools.cached_property
    def dtypes(self) -> dict[str, str | None]:
        """For each input that the caller gives. A number has None."""
        return {leaf.name: leaf.dtype for leaf in self.inputs if leaf.kind != "constant"}

    def in_own_dtype(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Convert a tensor for a floating input, whose dtype may be one that NumPy lacks."""
        dtype = self.dtypes.get(name)
        if dtype is None or "float" not in dtype or tensor.is_complex():
            return tensor
        return tensor.to(dtype_of(dtype))

    def _arguments(self, given: Mapping[str, torch.Tensor]) -> tuple[Any, dict[str, Any]]:
        wanted = list(self.dtypes)
        problems = [f"{name} is missing" for name in wanted if name not in given]
        fixed = {leaf.name: leaf.value for leaf in self.inputs if leaf.kind == "constant"}
        for name in given:
            if name in fixed:
                problems.append(f"{name} was fixed at export as {fixed[name]}, so leave it out")
            elif name not in wanted:
                problems.append(f"{name} is not an input")
        if problems:
            raise InputError(f"The program takes the tensors {wanted}:{bullets(problems)}")
        values = (value_of(self.program, node) for node in user_inputs(self.program))
        leaves = [
            from_arg(value.value) if isinstance(value, Constant) else _placed(given[leaf.name], leaf)
            for leaf, value in zip(self.inputs, values, strict=True)
        ]
        return pytrees.unflatten(leaves, pytrees.to_spec(self.program.signature.in_tree))


def dense(value: Any) -> torch.Tensor:
    """An input or an output as a strided tensor. torch would round a Python float to its default dtype."""
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return tensor.detach().to_dense()


def by_name(
    args: Sequence[object], kwargs: Mapping[str, object], inputs: Sequence[Leaf]
) -> dict[str, object]:
    """The inputs that a harness takes, of those that the arguments of a call hold. ``args`` may be flattened."""
    wanted = [leaf.name for leaf in inputs if leaf.kind != "constant"]
    names = [leaf.name for leaf in inputs]
    if kwargs or any(isinstance(arg, Mapping | tuple | list) for arg in args):
        names = list(dict.fromkeys(re.split(r"[.\[]", name)[0] for name in names))
    elif len(args) != len(names):
        names = wanted
    found = {}
    pending = [*zip(names, args, strict=False), *kwargs.items()]
    for path, value in pending:
        if path in wanted:
            found[path] = value
        elif isinstance(value, Mapping):
            pending += [(f"{path}[{key!r}]", item) for key, item in value.items()]
        elif isinstance(value, tuple | list):
            pending += [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    return found


def _placed(tensor: torch.Tensor, leaf: Leaf) -> torch.Tensor | float:
    if leaf.kind != "tensor" and tensor.numel() != 1:
        raise InputError(f"{leaf.name!r} must be one number, and got a tensor of shape {list(tensor.shape)}.")
    return tensor.to(leaf.device) if leaf.kind == "tensor" else tensor.item()


class _HarnessProduct:
    purpose: ClassVar[Purpose] = "module"
    wants_examples: ClassVar[bool] = False

    def __init__(self, plan: Plan) -> None:
        self._module = ModuleProduct(plan)
        [self._program] = plan.contents.programs.values()

    def finish(self, tensors: Assembler) -> Harness:
        program, inputs = self._program, None
        if self.wants_examples and program.examples and tensors.has(example_tensors(program)):
            inputs = example_inputs(program.examples, tensors)
        return Harness(self._module.finish(tensors), program, inputs)


class _ExamplesProduct(_HarnessProduct):
    wants_examples: ClassVar[bool] = True


def load_harness(source: Location, request: Request, with_examples: bool) -> Harness:
    return pipeline.load(source, request, _ExamplesProduct if with_examples else _HarnessProduct)
