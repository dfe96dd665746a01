"""A Python binding stands in for an operator only where it dispatches that very call."""

import pytest
import torch

from loader.bridge import bindings, operators
from loader.records import Items, Node

VALUES = {"x": torch.float32, "y": torch.float32, "mask": torch.bool}


def find(op, *args):
    node = Node("call", f"aten.{op}", args)
    binding = bindings.find(node, {name: bindings.stand_in(dtype, 2) for name, dtype in VALUES.items()})
    return binding.function, binding.form(node).args


@pytest.mark.parametrize(
    ("call", "function", "args"),
    [
        (("add.Tensor", "x", "y"), torch.Tensor.add, ("x", "y")),
        (("view.default", "x", Items((4, 1))), torch.Tensor.view, ("x", 4, 1)),
        # The method of this name takes the condition second.
        (("where.self", "mask", "x", "y"), torch.where, ("mask", "x", "y")),
        (("linear.default", "x", "y"), torch.nn.functional.linear, ("x", "y")),
    ],
)
def test_a_binding_is_found(call, function, args):
    assert find(*call) == (function, args)


@pytest.mark.parametrize("call", [("mul.Scalar", "x", 2), ("slice.Tensor", "x", 0, 1)])
def test_a_binding_that_takes_another_overload_or_is_missing_is_not(call):
    assert find(*call) == (operators.resolve(f"aten.{call[0]}")._op, call[1:])


def test_the_search_runs_no_kernel():
    state = torch.get_rng_state()
    assert find("bernoulli_.float", "x", 0.25)[0] is torch.Tensor.bernoulli_
    assert torch.equal(torch.get_rng_state(), state)
