"""Moving a loaded module, also after its caller has changed it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import loader
from tests.support.cases import load
from tests.support.oracle import SECOND, SECOND_TYPE, assert_behaves, assert_same, to
from tests.support.precision import cast

CLOSE = {"atol": 5e-2, "rtol": 5e-2}


@pytest.mark.parametrize("name", ["constant", "cond", "regions", "tied"])
def test_a_parent_moves_it_there_and_back(name, saved):
    case, module = load(name, saved)
    parent, (x,), tied = nn.Sequential(module), case.call()[0], len(list(module.parameters()))
    assert parent.to(SECOND)(x.to(SECOND))[0].device == torch.device(SECOND)
    assert_same(parent.cpu()(x), case.module(x), exact=True)
    assert len(list(module.parameters())) == tied


@pytest.mark.parametrize("name", ["constant", "cond", "tied"])
def test_a_parent_changes_its_dtype_and_device(name, saved):
    case, module = load(name, saved)
    parent, (x,), parameters = nn.Sequential(module), case.call()[0], list(module.parameters())
    expected = case.module(x)
    parent.to(SECOND, torch.float64)
    assert_same(parent(x.to(SECOND, torch.float64)), cast(expected, torch.float64), device=SECOND, **CLOSE)
    assert_same(parent.cpu().float()(x), expected, exact=True)
    assert_same(parent.half()(x.half()), cast(expected, torch.float16), **CLOSE)
    assert_same(parent.bfloat16()(x.bfloat16()), cast(expected, torch.bfloat16), **CLOSE)
    assert [parameter.dtype for parameter in module.parameters()] == [torch.bfloat16] * len(parameters)


def test_a_new_dtype_survives_pickling_and_can_change_again(saved):
    case, module = load("tied", saved)
    (x,), _ = case.call()
    module(x).sum().backward()
    parameters = list(module.parameters())
    module.double()
    assert all(
        a is b and a.grad.dtype == torch.float64 for a, b in zip(parameters, module.parameters(), strict=True)
    )
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert_same(twin(x.double()), module(x.double()), exact=True)
        assert_same(twin.float()(x), case.module(x), exact=True)


def test_a_dtype_that_is_not_floating_is_refused_and_changes_nothing(saved):
    case, module = load("tied", saved)
    for change in (lambda: module.type(torch.int32), lambda: module.to(torch.float8_e5m2)):
        with pytest.raises(loader.RelocationError, match="of an exported graph cannot become"):
            change()
    assert_behaves(module.float().share_memory(), case.module, *case.call())
    assert all(parameter.is_shared() for parameter in module.parameters())


def test_what_the_caller_attached_follows(saved):
    module = load("tied", saved)[1]
    module.head, module.scale = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), nn.Parameter(torch.ones(1))
    module.net.register_buffer("mean", torch.ones(2))
    module.to(SECOND).eval()
    assert {str(tensor.device) for tensor in module.state_dict().values()} == {SECOND}
    assert not module.head[1].training
    assert module.train().head[1].training and not module.training


@pytest.mark.parametrize("start", ["meta", SECOND])
@pytest.mark.parametrize("end", ["cpu", SECOND])
def test_weights_that_were_assigned_move_with_the_graph(start, end, saved):
    case, module = load("regions", saved, start)
    module.load_state_dict(to(case.module.state_dict(), "cpu"), assign=True)
    assert_behaves(module.to(end), case.module, *case.call(), device=end, atol=2e-2, rtol=2e-2)


def test_values_are_never_invented_for_meta(saved):
    module = load("constant", saved, "meta")[1]
    for move in (module.cpu, lambda: module.to_empty(device="cpu")):
        with pytest.raises(loader.RelocationError, match=r"no values to move:\s+- table"):
            move()


def test_the_graph_follows_the_map_location_of_torch_load(saved):
    target = SECOND if SECOND_TYPE == "cuda" else "meta"
    case, module = load("regions", saved)
    torch.save(module, stream := io.BytesIO())
    loaded = torch.load(io.BytesIO(stream.getvalue()), target, weights_only=False)
    assert {str(y.device) for y in loaded(*to(case.call()[0], target))} == {target}


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    ],
)
def test_pruning_and_parametrizations_take_effect(change, saved):
    case, module = load("attention", saved)
    change(module.linear), change(case.module.linear)
    (x,), _ = case.call()
    assert_same(module(x), case.module(x))
    assert list(module.cpu().state_dict()) == list(case.module.state_dict())
