"""The operators with which a placed module moves its inputs, its outputs and the weights that devices share."""

import weakref
from collections.abc import Callable, Iterable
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


def has_mixed_gpus() -> bool:
    return len({torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}) > 1


def attention(query: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """torch picks a kernel for the current GPU, which the query's GPU may be too old to run."""
    with torch.cuda.device_of(query):
        return torch.nn.functional.scaled_dot_product_attention(query, *args, **kwargs)


_SCHEMAS: dict[Callable[..., torch.Tensor], str] = {
    arrive: "(Tensor(a) self, Device device) -> Tensor(a)",
    replica: "(Tensor(a) self, Device device) -> Tensor(a)",
    depart: "(Tensor(a) self, Tensor other) -> Tensor(a)",
    attention: "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
}
_LIBRARY = torch.library.Library("loader", "FRAGMENT")
for _function, _schema in _SCHEMAS.items():
    _LIBRARY.define(_function.__name__ + _schema)
    # The other two keys keep the operator from vmap and from tensor subclasses, which know only torch's own.
    for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "PythonTLSSnapshot"):
        _LIBRARY.impl(_function.__name__, _function, _key)
