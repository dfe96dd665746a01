"""The writes at the end of a functional graph, through each way of running one."""

import copy

import pytest
import torch
from torch import nn

import loader
from tests.support.oracle import IRS, Function, assert_same, both, export, in_ir


def delayed(s, x):
    y = s.buffer_now - s.buffer_before
    s.buffer_before.copy_(s.buffer_now.view(2))
    s.buffer_now.add_(x)
    return y


def remembering(s, x):
    y = x + s.buffer_now
    s.buffer_now.copy_(x)
    return y


def recurrent(s, x):
    y = s.buffer_now + x
    s.buffer_now.copy_(y)
    return y


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("function", [delayed, remembering, recurrent])
@torch.no_grad()
def test_state_and_earlier_outputs_are_eagers(function, ir, saved):
    inner = Function(function, buffer_now=torch.zeros(2), buffer_before=torch.zeros(2))
    eager, inputs = nn.Sequential(nn.Tanh(), inner), list(torch.randn(7, 2))
    path = saved(in_ir(torch.export.export(copy.deepcopy(eager), (inputs[0],)), ir))
    hooked = loader.load_module(path)
    hooked[1].register_forward_hook(lambda *_: None)
    layers = loader.load_module(path)
    for loaded in (*both(path), loader.load_stage(path, 0, 1), hooked, lambda x: layers[1](x.tanh()) + 0):
        twin = copy.deepcopy(eager)
        outputs = [loaded(x) for x in inputs]
        assert_same(outputs, [twin(x) for x in inputs])


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x: torch.where(x > 0)[0].view(2, 2),
        lambda s, x: x.repeat_interleave((x > 0).long()).view(2, 2),
    ],
)
def test_a_size_from_data_is_still_checked_after_many_calls(function, saved):
    four = torch.tensor([1.0, 2, 3, 4, -1, -1])
    module = loader.load_module(saved(export(lambda s, x: function(s, x) * 1, four)))
    for _ in range(6):
        assert_same(module(four), function(None, four))
    with pytest.raises(RuntimeError, match="assertion failed"):
        module(four.abs())


@torch.no_grad()
def test_a_bias_for_each_row_is_not_fused(saved):
    def function(s, x):
        return nn.functional.linear(x.view(-1, 8), s.weight, s.bias).view(2, 2, 3, 5) * 2

    eager = Function(function, weight=nn.Parameter(torch.randn(5, 8)), bias=nn.Parameter(torch.randn(12, 5)))
    module = loader.load_module(saved(torch.export.export(eager, (x := torch.randn(2, 2, 3, 8),))))
    assert_same([module(x) for _ in range(6)], [eager(x)] * 6, exact=True)
