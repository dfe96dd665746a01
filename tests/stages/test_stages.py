"""Stages of a pipeline: chained in one process, and under torchrun."""

import copy
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import loader
from tests.support import models
from tests.support.oracle import IRS, ROOT, SECOND, Function, assert_same, in_ir, to
from tests.support.servers import serve_store


def chained(stages, *args, **kwargs):
    for stage in stages:
        result = stage(*to(args, stage.device), **kwargs)
        args, kwargs = result if isinstance(result, tuple) else (result,), {}
        assert all(torch.is_tensor(arg) for arg in args)
    return list(args)


def stages_of(path, count, *args, **options):
    return [loader.load_stage(path, index, count, *args, **options) for index in range(count)]


def weight_bytes(module):
    return sum(parameter.nbytes for parameter in module.parameters())


@pytest.mark.parametrize("name", models.FAMILIES)
def test_the_stages_of_a_family_give_eagers_output_at_other_shapes(name, saved, request):
    eager = models.build(name, request.config.getoption("pretrained")).float()
    path = saved(models.export(eager, models.inputs(name, eager, 2, 8)))
    inputs = models.inputs(name, eager, 3, 5)
    expected = pytree.tree_leaves(eager(**inputs))
    for count in (1, 2, 5):
        stages = stages_of(path, count)
        assert_same(chained(stages, **inputs), expected, atol=1e-4, rtol=1e-4)
        assert {key for stage in stages for key, _ in stage.named_parameters()} <= eager.state_dict().keys()


class Awkward(nn.Module):
    """Writes to its input, its state and its residual stream, and needs sizes that no tensor shows any more."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(4))

    def forward(self, x, repeats):
        batch, length = x.shape[:2]
        hidden = x.mul_(2).flatten(0, 1).clone()
        for layer in self.layers:
            hidden += layer(hidden.t().sin().t())
        return {"y": hidden.view(batch, length, 4).repeat(repeats, 1, 1), "none": None, "sum": hidden.sum()}


@pytest.mark.parametrize("ir", IRS)
@torch.no_grad()
def test_writes_and_sizes_survive_the_cuts(ir, saved):
    eager, shapes = Awkward(), ({0: Dim.AUTO, 1: Dim.AUTO}, Dim.DYNAMIC)
    path = saved(in_ir(torch.export.export(eager, (torch.randn(2, 3, 4), 4), dynamic_shapes=shapes), ir))
    stages = [loader.load_stage(path, index, 4, SECOND if index == 2 else "cpu") for index in range(4)]
    assert len({weight_bytes(stage) for stage in stages}) == 1
    for _ in range(2):
        x = torch.randn(5, 2, 4)
        result, expected = stages[0](given := x.clone(), 3), eager(x, 3)
        assert_same(
            (chained(stages[1:], *result), given), ([expected["y"], expected["sum"]], x), atol=1e-4, rtol=1e-4
        )
    state = {key: value.cpu() for stage in stages for key, value in stage.state_dict().items()}
    assert_same(dict(sorted(state.items())), dict(sorted(eager.state_dict().items())), atol=1e-4, rtol=1e-4)


def test_a_stage_takes_a_dtype_and_a_checkpoint_and_can_be_saved(saved):
    make, x = lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), torch.randn(2, 4)
    path, tuned = saved(torch.export.export(make(), (x,))), make()
    stages = stages_of(path, 2, dtype="float64", weights=tuned.state_dict())
    stages = [loader.load_module(saved(stage)) for stage in stages]
    assert_same(chained(stages, x.double()), [copy.deepcopy(tuned).double()(x.double())])


def test_no_token_reaches_a_later_stage(saved):
    eager = models.build("whisper")
    inputs = models.inputs("whisper", eager, 2, 8)
    first, *later = stages_of(saved(models.export(eager, inputs)), 3)
    passed = first(**inputs)
    for stage in later:
        passed = stage(*(torch.full_like(t, 10**6) if t.dtype == torch.int64 else t for t in passed))
        passed = passed if isinstance(passed, tuple) else (passed,)
    assert_same(passed[0], eager(**inputs).logits)


@pytest.mark.parametrize("wide", [0, 2, 4])
def test_every_stage_has_weights_though_one_tensor_dominates(wide, saved):
    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, :4]

    layers = [Wide(4, 5000) if index == wide else nn.Linear(4, 4) for index in range(5)]
    eager = nn.Sequential(nn.Tanh(), layers[0], nn.Tanh(), nn.Sequential(*layers[1:]), nn.Tanh(), nn.Tanh())
    x = torch.randn(2, 4)
    path = saved(torch.export.export(eager, (x,)))
    for count in range(2, 8):
        stages = stages_of(path, count)
        assert sum(weight_bytes(stage) > 0 for stage in stages) == min(count, 5)
        assert_same(chained(stages, x), [eager(x)])


def test_a_counter_does_not_bar_every_cut(saved):
    def function(s, x):
        s.buffer += 1
        return s.b(s.a(x * s.buffer))

    eager, x = Function(function, a=nn.Linear(2, 2), b=nn.Linear(2, 2), buffer=torch.ones(2)), torch.ones(2)
    stages = stages_of(saved(torch.export.export(copy.deepcopy(eager), (x,))), 2)
    for _ in range(2):
        assert_same(chained(stages, x), [eager(x)])


def test_impossible_stages_are_refused(saved):
    def function(s, x):
        return s.b(s.a(s.buffer.add_(1) + x)) * s.buffer

    eager = Function(function, a=nn.Linear(2, 2), b=nn.Linear(2, 2), buffer=torch.ones(2))
    path = saved(torch.export.export(eager, (torch.ones(2),)))
    with pytest.raises(loader.UsageError, match="at most 1 for this program, and is 2"):
        loader.load_stage(path, 0, 2)
    for index, count in ((2, 2), (-1, 2), (0, 0), ("0", 1)):
        with pytest.raises(loader.UsageError, match="index from 0 to count - 1"):
            loader.load_stage(path, index, count)


WIDE = {
    "gpt2": {"n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": 2000},
    "t5": {"d_model": 256, "d_ff": 1024, "num_layers": 2, "num_heads": 4, "vocab_size": 2000},
}


@pytest.mark.servers
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", WIDE)
def test_the_guides_script_runs_under_torchrun(name, count, tmp_path, request, monkeypatch):
    pretrained = request.config.getoption("pretrained")
    if not pretrained and (name, count) != ("t5", 2):
        pytest.skip("each rank takes seconds to start, so the other cases run with --pretrained")
    family = (models.FAMILIES | models.OTHERS)[name]
    monkeypatch.setitem(models.OTHERS, name, family._replace(small=WIDE[name]))
    model = models.build(name, pretrained)
    example, inputs = models.inputs(name, model, 2, 8), tuple(models.inputs(name, model, 6, 5).values())
    eager, shapes = (
        models.FirstOutput(model, list(example)),
        (tuple(models.dynamic_shapes(example).values()),),
    )
    loader.save(
        torch.export.export(eager, tuple(example.values()), dynamic_shapes=shapes), tmp_path / "model"
    )
    torch.save(inputs, tmp_path / "inputs.pt")
    [script] = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "stages.md").read_text(), re.DOTALL)
    (tmp_path / "pipeline.py").write_text(script)
    monkeypatch.setenv("LOADER_CACHE_SIZE", "0")
    with serve_store(tmp_path) as server:
        address = f"{server.url}/model"
        for index in range(count):
            server.sent.clear()
            held = weight_bytes(loader.load_stage(address, index, count))
            print(name, count, index, held, sum(server.sent.values()) / held)
            assert held < weight_bytes(eager) * 1.6 / count or pretrained
            assert sum(server.sent.values()) <= 1.1 * held
        launch = ["-m", "torch.distributed.run", "--nproc-per-node", str(count), "--master-addr", "127.0.0.1"]
        launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        result = subprocess.run(
            [sys.executable, *launch, "pipeline.py", address, "inputs.pt", "output.pt"],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=500,
        )
    assert result.returncode == 0, result.stderr
    assert_same(torch.load(tmp_path / "output.pt"), eager(*inputs), atol=1e-3, rtol=1e-3)
