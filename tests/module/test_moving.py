"""Moving a loaded module, also after its caller has changed it."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import loader
from tests.support.cases import load
from tests.support.oracle import SECOND, SECOND_TYPE, assert_behaves, assert_same, to


@pytest.mark.parametrize("name", ["constant", "cond", "regions", "tied"])
def test_a_parent_moves_it_there_and_back(name, saved):
    case, module = load(name, saved)
    parent, (x,), tied = nn.Sequential(module), case.call()[0], len(list(module.parameters()))
    assert parent.to(SECOND)(x.to(SECOND))[0].device == torch.device(SECOND)
    assert_same(parent.cpu()(x), case.module(x), exact=True)
    assert len(list(module.parameters())) == tied


def test_a_change_of_dtype_is_refused_and_changes_nothing(saved):
    case, module = load("tied", saved)
    for change in (module.half, module.double, lambda: module.to(SECOND_TYPE, torch.bfloat16)):
        with pytest.raises(loader.RelocationError, match="dtypes of an exported graph are fixed"):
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
