"""Find out what a conversion such as ``to`` asks for, and move a module's weights with their sharing."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from loader.bridge import tensors
from loader.errors import RelocationError, bullets
from loader.passes.devices.mapping import canonical
from loader.records import Program, tensor_infos, value_of
from loader.weights.memory import dtype_of

Conversion = Callable[[torch.Tensor], torch.Tensor]


def destinations(
    fn: Conversion, program: Program, devices: Iterable[str], objects: Mapping[str, Any]
) -> dict[str, str]:
    """Where ``fn`` sends the graph's devices and those of the weights, which a caller may have replaced."""
    inputs = (value_of(program, node) for node in program.graph.nodes if node.op == "placeholder")
    dtypes = {info.dtype for value in inputs for info in tensor_infos(value)}
    places = {item.device for item in objects.values()}
    moves = {
        device: _destination(fn, device, dtype)
        for device in {*devices, *(canonical(str(place)) for place in places)}
        for dtype in sorted(dtypes) or ["uint8"]
    }
    if moves.get("meta", "meta") != "meta" and torch.device("meta") in places:
        empty = [name for name, item in objects.items() if item.device.type == "meta"]
        raise RelocationError(
            f"These weights are on meta, and have no values to move:{bullets(empty[:20])}\n"
            "Load the module again with another map_location, and with weights= if they come from elsewhere."
        )
    return moves


def _destination(fn: Conversion, device: str, dtype: str) -> str:
    probe = torch.empty(0, dtype=dtype_of(dtype), device=device)
    try:
        result = fn(probe)
    except NotImplementedError:
        # Nothing can be copied out of meta, and a tensor on the CPU would go to the same place.
        result = fn(torch.empty_like(probe, device="cpu"))
    if result.dtype != probe.dtype:
        raise RelocationError(
            f"The dtypes of an exported graph are fixed, so its {dtype} tensors cannot become {result.dtype}. "
            "Convert the original model, and export it again."
        )
    return canonical(str(result.device))


def gather(objects: Mapping[str, Any]) -> tuple[tensors.Gatherer, dict[str, int]]:
    gatherer = tensors.Gatherer()
    return gatherer, {name: gatherer.add(item) for name, item in objects.items()}


def refill(old: Any, new: Any) -> Any:
    """Keep a parameter's identity where torch can, since optimizers hold on to it."""
    if isinstance(old, torch.nn.Parameter) and tensors.can_swap_data(old, new):
        old.grad = None
        old.data = new.data
        old.grad = new.grad
        return old
    return new
