"""The writes at the end of a functional graph, through each way of running one."""

import copy

import pytest
import torch
from torch import nn

import loader
from tests.support.oracle import IRS, Function, assert_behaves, assert_same, both, export, in_ir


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


def shifting(s, x):
    before = s.buffer_now.view(2)
    y = s.buffer_now - s.buffer_before
    s.buffer_now = s.buffer_now + x
    s.buffer_before = before
    return y


def swapping(s, x):
    s.buffer_now, s.buffer_before = s.buffer_before + x, s.buffer_now.add_(1).view(2)
    return s.buffer_now * 2


def returning_the_old_tensor(s, x):
    old = s.buffer_now
    s.buffer_now = old + x
    return old, old[1:]


@pytest.mark.parametrize("function", [shifting, swapping, returning_the_old_tensor])
def test_a_tensor_that_the_model_unbinds_keeps_its_value(function, saved):
    eager, x = Function(function, buffer_now=torch.ones(2), buffer_before=torch.zeros(2)), torch.randn(2)
    for loaded in both(saved(torch.export.export(copy.deepcopy(eager), (x,)))):
        assert_behaves(loaded, eager, (x,))


@pytest.mark.parametrize("ir", IRS)
def test_batch_norm_trains(ir, saved):
    eager, batches = (
        nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3)),
        torch.randn(7, 2, 3, 4, 4),
    )
    path = saved(in_ir(torch.export.export(copy.deepcopy(eager), (batches[0],)), ir))
    for loaded in both(path):
        twin = copy.deepcopy(eager)
        for model in (loaded, twin):
            sum(model(batch).sin().mean() for batch in batches).backward()
        assert_same(dict(loaded.state_dict()), dict(twin.state_dict()))
        assert_same(*([p.grad for p in model.parameters()] for model in (loaded, twin)))


SAME_MEMORY = {
    "dropout": lambda x: nn.functional.dropout(x, training=False),
    "type_as": lambda x: x.type_as(x),
    "einsum": lambda x: torch.einsum("ij->ji", x),
}


def written_to_the_result(s, x, same):
    first = x * 2
    second = same(first.view(2, 2))
    second[1] += 1
    return first + second


def written_to_the_operand(s, x, same):
    first = x * 2
    second = same(first.t())
    first.add_(1)
    return first + second


def written_to_a_buffer(s, x, same):
    return same(s.buffer).add_(x) * 1


@pytest.mark.parametrize("cause", SAME_MEMORY)
@pytest.mark.parametrize("function", [written_to_the_result, written_to_the_operand, written_to_a_buffer])
@torch.no_grad()
def test_a_write_that_the_decomposition_lost_is_refused(function, cause, saved):
    x = torch.ones(2, 2)
    eager = Function(lambda s, x: function(s, x, SAME_MEMORY[cause]), buffer=torch.ones(2, 2))
    program = torch.export.export(copy.deepcopy(eager), (x,))
    assert_behaves(loader.load_module(saved(program)), eager, (x,))
    path = saved(program := in_ir(program, "functional"))
    try:
        assert_behaves(program.module(), eager, (x,))
    except AssertionError:
        for load in (loader.load_module, lambda path: loader.load(path).module()):
            with pytest.raises(loader.UnsupportedError, match=f"{cause} returns its operand"):
                load(path)
    else:
        # Later releases of torch keep some of these writes.
        for loaded in both(path):
            assert_behaves(loaded, eager, (x,))


def test_a_returned_view_of_a_written_input_passes(saved):
    def function(s, x):
        turned = SAME_MEMORY["einsum"](x)
        x.add_(1)
        return turned

    eager, x = Function(function), torch.randn(2, 2)
    for loaded in both(saved(in_ir(torch.export.export(eager, (x.clone(),)), "functional"))):
        assert_behaves(loaded, eager, (x,))


@pytest.mark.parametrize("ir", ["functional", "core"])
def test_writes_that_nothing_reads_by_another_name_pass(ir, saved):
    def function(s, x):
        first = x * 2
        first += 1
        second = SAME_MEMORY["dropout"](first)
        second += first
        second[0] = second[1]
        second.masked_fill_(x > 0, 1.0)
        return second + torch.ones_like(first), x.type_as(first), x.double().type_as(x).add_(1), x + 1

    eager, x = Function(function), torch.randn(2, 2)
    for loaded in both(saved(in_ir(torch.export.export(eager, (x,)), ir))):
        assert_behaves(loaded, eager, (x,))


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
