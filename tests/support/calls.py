"""Compare a module's later calls, which run a lean function, with calls that run the graph as recorded."""

import collections
import itertools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from loader.module.runner import PATIENCE

WARM = PATIENCE + 1
"""The last of this many like calls runs a lean function."""


class watched(TorchFunctionMode):
    """Changes nothing, and yet a mode must see each recorded operator."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_function__(self, op, types, args=(), kwargs=None):
        self.ops.append(str(op))
        return op(*args, **(kwargs or {}))


def warmed(module, *args, **kwargs):
    for _ in range(WARM):
        module(*args, **kwargs)
    return module


def operators_called(module, *args):
    """The operators that a call starts itself, with their counts. The profiler changes no call's way."""
    with torch.autograd.profiler.profile() as profile:
        module(*args)
    events = (event for event in profile.function_events if event.cpu_parent is None)
    return collections.Counter(event.name.removeprefix("aten::") for event in events)


def _bits(tensor):
    values = tensor.detach().cpu().resolve_conj().resolve_neg().flatten()
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


def _sharing(tensors):
    pairs = itertools.combinations(tensors, 2)
    return [(a is b, torch._C._is_alias_of(a, b)) for a, b in pairs if a.numel() and b.numel()]


def assert_identical(actual, expected):
    """The same structure, bits and strides, and the same tensors share memory."""
    (actual, structure), (expected, wanted) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert structure == wanted
    for a, b in zip(actual, expected, strict=True):
        if isinstance(b, torch.Tensor):
            facts = [(t.dtype, t.device, t.shape, t.stride(), t.requires_grad) for t in (a, b)]
            assert facts[0] == facts[1]
            assert _bits(a) == _bits(b), f"{a} should be {b}"
        else:
            assert repr(a) == repr(b)
    tensors = [[item for item in items if isinstance(item, torch.Tensor)] for items in (actual, expected)]
    assert _sharing(tensors[0]) == _sharing(tensors[1])
