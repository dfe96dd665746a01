"""The operators with which a placed module moves its inputs, its outputs and the weights that devices share."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from loader.bridge import transforms


class _Replica(NamedTuple):
    tensor: torch.Tensor
    version: int
    """Of the weight, when it was copied."""


# By the weight's memory, so that the copies go with it, also when a parameter is given other ``data``.
_REPLICAS: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, _Replica]] = (
    weakref.WeakKeyDictionary()
)


def arrive(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device)


def depart(tensor: torch.Tensor, first_input: torch.Tensor) -> torch.Tensor:
    return tensor.to(first_input.device)


def replica(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The weight on another device. The copy is kept until the weight is written to or replaced."""
    is_plain = transforms.has_memory(weight) and not weight.is_inference()
    if not is_plain or weight.device == device or forward_ad._current_level >= 0:
        return weight.to(device)
    if weight.requires_grad and torch.is_grad_enabled():
        return _Tracked.apply(weight, device)
    return _kept(weight, device)


def _kept(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    replicas = _REPLICAS.setdefault(weight.untyped_storage(), {})
    key = device, weight.dtype, weight.shape, weight.stride(), weight.storage_offset(), weight.is_conj()
    found = replicas.get(key)
    if found is None or found.version != weight._version:
        # The old copy goes first, since the device may have no room for two.
        found = None
        replicas.pop(key, None)
        with torch.inference_mode(False), torch.no_grad():
            found = replicas[key] = _Replica(weight.to(device), weight._version)
    return found.tensor


def forget(weights: Iterable[object]) -> None:
    """Free the copies of these weights. A call that needs one makes it again."""
    for weight in weights:
        if isinstance(weight, torch.Tensor) and transforms.has_memory(weight):
            _REPLICAS.pop(weight.untyped_storage(), None)


class _Tracked(torch.autograd.Function):
    """The kept copy, with its gradient going to the weight itself."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        context.weight = weight
        return _kept(weight, device).detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        # An optimizer comes next, and may write in a way that torch does not count, such as through ``data``.
        forget([context.weight])
        return gradient.to(context.weight.device), None


_LIBRARY = torch.library.Library("loader", "FRAGMENT")
for _function, _where in ((arrive, "Device device"), (replica, "Device device"), (depart, "Tensor other")):
    _LIBRARY.define(f"{_function.__name__}(Tensor(a) self, {_where}) -> Tensor(a)")
    # The other two keys keep the operator from vmap and from tensor subclasses, which know only torch's own.
    for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "PythonTLSSnapshot"):
        _LIBRARY.impl(_function.__name__, _function, _key)
