"""Find out what a conversion such as ``to`` asks for, and move a module's weights with their sharing."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from loader.bridge import tensors
from loader.errors import RelocationError, bullets
from loader.passes.devices.mapping import canonical
from loader.records import Program
from loader.weights.memory import dtype_of, name_of

DtypeMap = Mapping[str, str]
Conversion = Callable[[torch.Tensor], torch.Tensor]


def destinations(
    fn: Conversion, program: Program, devices: Iterable[str], dtypes: DtypeMap, objects: Mapping[str, Any]
) -> tuple[dict[str, str], DtypeMap]:
    """Where ``fn`` sends the graph's devices and those of the weights, which a caller may have replaced.

    The second result is the map of ``dtypes`` once ``fn`` has converted the program's main one.
    """
    from loader.passes.dtypes.precisions import LIMITS, main_precision

    main = main_precision(program)
    places = {item.device for item in objects.values()}
    moves = {}
    for device in {*devices, *(canonical(str(place)) for place in places)}:
        result = _probe(fn, device, "uint8")
        moves[device] = canonical(str(result.device))
        if result.dtype != torch.uint8:
            raise _refusal("integers", result.dtype)
    if main and moves:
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
