"""Programs that were exported on a GPU, real or simulated."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import loader
from tests.support.cases import CASES, LOOSE, attention_block
from tests.support.oracle import (
    IRS,
    Function,
    assert_behaves,
    assert_same,
    both,
    in_ir,
    needs_real_kernels,
    on_cuda,
    ops,
    python,
    to,
)

pytestmark = pytest.mark.gpu
HALF = {"atol": 3e-2, "rtol": 3e-2}


def exported_on_cuda(module, args, ir):
    return in_ir(torch.export.export(on_cuda(module), to(args, "cuda")), ir)


def check_everywhere(path, module, args, **tolerances):
    """Compare with eager on the CPU."""
    for device in ("cpu", "cuda"):
        for loaded in both(path, device):
            assert_behaves(loaded, module, args, device=device, **tolerances)


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("name", CASES)
def test_every_case_goes_from_cuda_to_the_cpu(name, ir, saved):
    case = CASES[name]()
    twin = case._replace(module=on_cuda(case.module), inputs=lambda n: to(case.inputs(n), "cuda"))
    program = in_ir(twin.export(), ir)
    path = saved(program)
    for loaded in (*both(path, "cpu"), loader.move(program, "cpu").module(), loader.load_module(path).cpu()):
        assert_behaves(loaded, case.module, *case.call(), **LOOSE.get(name, {}))


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_fused_attention(backend, dtype, ir, saved):
    module, x = attention_block().to(dtype), torch.randn(2, 16, 128, dtype=dtype)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        program = exported_on_cuda(module, (x,), ir)
    check_everywhere(saved(program), module, (x,), **HALF)
    assert ir != "functional" or any("attention" in op for op in ops(program))


LAYERS = {
    "lstm": (lambda: nn.LSTM(3, 4, 2, bidirectional=True), (5, 2, 3)),
    "projected": (lambda: nn.LSTM(3, 4, proj_size=2), (5, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4, batch_first=True), (2, 5, 3)),
    "rnn": (lambda: nn.RNN(3, 4, nonlinearity="relu"), (5, 2, 3)),
    "lstm-cell": (lambda: nn.LSTMCell(3, 4), (2, 3)),
    "gru-cell": (lambda: nn.GRUCell(3, 4), (2, 3)),
    "batch-norm": (lambda: nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4)), (2, 4, 6, 6)),
    "instance-norm": (lambda: nn.InstanceNorm2d(4, affine=True), (2, 4, 6, 6)),
    "rms-norm": (lambda: nn.RMSNorm(8), (2, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16)),
    "channels-last": (
        lambda: nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten()).to(memory_format=torch.channels_last),
        (2, 4, 6, 6),
    ),
}


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_kernels_of_their_own(name, ir, saved):
    if ir == "core" and name in ("lstm", "projected") and torch.__version__ < "2.13":
        pytest.skip("this torch decomposes an LSTM into one whose state has a dimension too many")
    make, shape = LAYERS[name]
    module, args = make().eval(), (torch.randn(shape),)
    check_everywhere(saved(exported_on_cuda(module, args, ir)), module, args, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_the_dtypes_of_cuda_on_the_cpu(dtype, saved):
    def function(self, x):
        with torch.autocast("cuda", dtype):
            y = self.block(x)
            return y, y.softmax(-1), y.sum(-1), nn.functional.layer_norm(y, [128]), y.exp(), y.relu()

    module, x = Function(function, block=attention_block()).cuda(), torch.randn(2, 16, 128)
    for loaded in both(saved(torch.export.export(module, (x.cuda(),))), "cpu"):
        assert_same(loaded(x), module(x.cuda()), device="cpu", atol=0.1, rtol=0.05)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 cannot export a generator")
def test_a_generator_follows_the_map(saved):
    def module(device):
        generator = torch.Generator(device).manual_seed(5)
        return Function(
            lambda s, x: torch.rand(3, generator=s.generator, device=x.device), generator=generator
        )

    recorded = module("cuda")
    program = torch.export.export(recorded, (torch.ones(3, device="cuda"),))
    recorded.generator.manual_seed(5)
    for device in ("cpu", "cuda"):
        loaded, eager, x = (
            loader.load_module(saved(program), device),
            module(device),
            torch.ones(3).to(device),
        )
        assert_same([loaded(x) for _ in range(3)], [eager(x) for _ in range(3)], exact=True)


def test_a_pt2_that_torch_wrote_from_the_gpu_opens_without_one(tmp_path):
    case = CASES["convolution"]()
    torch.export.save(
        torch.export.export(on_cuda(case.module), to(case.inputs(8)[0], "cuda")), tmp_path / "m.pt2"
    )
    (x,), _ = case.inputs(8)
    torch.save((x, case.module(x).detach()), tmp_path / "io.pt")
    code = """
import os, sys
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import torch, loader
x, y = torch.load(sys.argv[2])
for module in loader.load_module(sys.argv[1], "auto"), loader.load(sys.argv[1], "auto").module():
    torch.testing.assert_close(module(x), y)
"""
    python(code, tmp_path / "m.pt2", tmp_path / "io.pt")


@needs_real_kernels
def test_a_loaded_module_is_captured_in_a_cuda_graph(saved):
    case = CASES["attention"]()
    module, x = loader.load_module(saved(case.export()), "cuda"), torch.randn(8, 4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        module(x)
        with torch.cuda.graph(graph):
            y = module(x)
    x.normal_()
    graph.replay()
    assert_same(y, case.module(x.cpu()), device="cuda")
