"""Tools that work through submodules give eager's results on a loaded module, or raise."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import loader
from tests.module.test_layers import assert_trains_alike, pair
from tests.support.oracle import SECOND, SECOND_TYPE, assert_same

X = torch.randn(3, 4)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()


@pytest.fixture
def chain(saved):
    eager = nn.Sequential(*(Residual() for _ in range(3)))
    return loader.load_module(saved(torch.export.export(eager, (X,)))), eager


@pytest.mark.parametrize("how", ["cpu", "disk", "dispatch"])
@torch.no_grad()
def test_accelerate_offloads(how, chain, tmp_path, monkeypatch):
    # The second device of a CPU build has no allocator to empty.
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    accelerate, (module, eager) = pytest.importorskip("accelerate"), chain
    if how == "cpu":
        accelerate.cpu_offload(module, torch.device("cpu"))
    elif how == "disk":
        accelerate.disk_offload(module, tmp_path, torch.device("cpu"))
    else:
        accelerate.dispatch_model(module, {"0": "cpu", "1": "disk", "2": "disk"}, offload_dir=tmp_path)
    assert module[1].linear.weight.is_meta
    assert_same(module(X), eager(X))


def test_accelerate_stops_at_an_unclear_layer(saved):
    module, hooks = pair(saved)[0], pytest.importorskip("accelerate.hooks")
    with pytest.raises(loader.LoaderError, match="preserve_module_call_signature"):
        hooks.add_hook_to_module(module.mix, hooks.ModelHook())


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path / 'group'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_fsdp_shards_each_block(saved, process_group):
    from torch.distributed.fsdp import fully_shard

    (module, eager), mesh = pair(saved), dist.init_device_mesh("cpu", (1,))
    for part in (*module.blocks, module):
        fully_shard(part, mesh=mesh)
    x = torch.randn(3, 7, 3)
    for model in (module, eager):
        model(x)[:, 0].sum().backward()
    assert_same([p.grad.full_tensor() for p in module.parameters()], [p.grad for p in eager.parameters()])


def test_the_splitter_of_pipelining_finds_the_blocks(chain):
    from torch.distributed.pipelining import SplitPoint, pipeline

    module, eager = chain
    pipe = pipeline(module, (X,), split_spec={"1": SplitPoint.BEGINNING})
    assert pipe.num_stages == 2
    assert_same(pipe(X)[0], eager(X))


@pytest.mark.skipif(SECOND_TYPE == "sim", reason="checkpointing asks the accelerator for its autocast")
def test_checkpointing_recomputes_a_block(saved):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    module, eager = pair(saved)
    for model in (module, eager):
        model.blocks[0].mlp = checkpoint_wrapper(model.blocks[0].mlp)
    assert_trains_alike(module, eager)


@pytest.mark.parametrize("ir", ["training", "core"])
def test_a_layer_is_placed_by_its_own_to_and_gathered_by_the_modules(ir, saved):
    (module, eager), x = pair(saved, ir), torch.randn(3, 7, 3)
    devices = lambda m: {name for name, p in m.named_parameters() if str(p.device) == SECOND}
    module.blocks.to(SECOND), module.blocks[1].mlp.cpu()
    assert devices(module) == {
        n for n, _ in eager.named_parameters() if n.startswith(("blocks.0", "blocks.1.norm"))
    }
    assert_same(module(x), eager(x))
    assert_same(module(x.to(SECOND)), eager(x), device=SECOND)
    seen = []
    module.blocks[1].register_forward_hook(lambda *call: seen.append(call[2]))
    for twin in (copy.deepcopy(module), loader.fork(module)):
        assert_same(twin.double()(x.double()), eager(x).double(), atol=1e-5, rtol=1e-5)
        assert devices(twin) == devices(module)
    assert len(seen) == 2
    assert len(devices(module.to(SECOND))) == len(list(eager.parameters()))
    assert_same(module(x.to(SECOND)), eager(x), device=SECOND)
    assert not devices(module.cpu())
    assert_same(module(x), eager(x))


def test_a_placed_module_is_saved_as_it_is_placed(saved):
    (module, eager), x = pair(saved), torch.randn(3, 7, 3)
    module.head.to(SECOND)
    again = loader.load_module(path := saved(module))
    assert (str(again.head.weight.device), str(again.embed.weight.device)) == (SECOND, "cpu")
    for loaded in (again, again.double().float(), loader.load_module(path, "cpu")):
        assert_same(loaded(x), eager(x))
