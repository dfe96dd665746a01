"""A device of the same type is not the same device, and kernels refuse what the CPU's take."""

import os

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import loader
from tests.support.cases import attention_block
from tests.support.oracle import (
    IRS,
    T4,
    Function,
    assert_behaves,
    assert_same,
    both,
    export,
    export_on_fake,
    in_ir,
    needs_simulator,
    on_cuda,
    ops,
    python,
    to,
)
from tests.support.strictness import REFUSED_ON_CUDA, REWRITTEN_FOR_CUDA, float8, ints

pytestmark = pytest.mark.gpu
aten = torch.ops.aten
HALF = {"atol": 3e-2, "rtol": 3e-2}
BACKENDS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]


def fused(backend, dtype, dynamic=None):
    module, x = attention_block().to(dtype), torch.randn(2, 16, 128, dtype=dtype)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        program = torch.export.export(
            on_cuda(module), (x.cuda(),), dynamic_shapes=dynamic
        ).run_decompositions()
    assert any(op.startswith("aten._scaled_dot_product") for op in ops(program))
    return module, x, program


@needs_simulator
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("backend", BACKENDS)
def test_fused_attention_stays_just_where_the_gpu_runs_it(backend, dtype, saved):
    module, x, program = fused(backend, dtype)
    path = saved(program)
    kernel = next(op for op in ops(program) if "_scaled_dot_product" in op)
    for loaded in (*both(path, T4), loader.load_module(path).to(T4), loader.move(program, T4).module()):
        # torch picks an attention kernel for the current GPU, in eager code too.
        with torch.cuda.device(T4):
            assert_behaves(loaded, module, (x,), device=T4, **HALF)
    assert kernel in ops(loader.load(path))
    assert (kernel in ops(loader.load(path, T4))) == (
        backend == "EFFICIENT_ATTENTION" and dtype == torch.float16
    )


def test_a_conversion_does_not_depend_on_this_machines_gpus(saved, tmp_path):
    program = fused("FLASH_ATTENTION", torch.float16)[2]
    loader.convert(saved(program), tmp_path / "moved", T4)
    loader.convert(tmp_path / "moved", tmp_path / "back", "cuda:0")
    assert "aten._scaled_dot_product_flash_attention.default" in ops(loader.load(tmp_path / "back"))


ELSEWHERE = """
import sys, torch, loader
for path in sys.argv[1:]:
    args, expected = torch.load(f"{path}.pt", "cuda")
    for module in loader.load_module(path), loader.load(path).module():
        torch.testing.assert_close(module(*args), expected, atol=3e-2, rtol=3e-2)
"""


@needs_simulator
@pytest.mark.parametrize("machine", ["SIMCUDA_SM=75", "SIMCUDA_LIBRARY=rocm", "SIMCUDA_LIBRARY=none"])
def test_cuda_0_of_another_machine(machine, saved):
    def vendor(self, x):
        y = aten.cudnn_batch_norm(x, self.buffer, self.buffer, self.buffer, self.buffer, False, 0.1, 1e-3)[0]
        return y, aten.mm.dtype(x[0, 0].bfloat16(), x[0, 0].bfloat16(), torch.float32)

    made = [fused(backend, torch.float16) for backend in BACKENDS]
    module, x = Function(vendor, buffer=torch.rand(3)).cuda(), torch.randn(2, 3, 4, 4).cuda()
    paths = []
    for eager, example, program in [*made, (module, x, torch.export.export(module, (x,)))]:
        paths.append(saved(program))
        torch.save(((example,), eager(example)), f"{paths[-1]}.pt")
    python(ELSEWHERE, *paths, env=os.environ | dict([machine.split("=")]))


@needs_simulator
def test_what_an_older_gpu_cannot_run_is_rewritten_or_an_obstacle(saved):
    def scaled(self, a, b, scale):
        return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float32)

    args = to((float8(16, 16), float8(16, 16).t(), torch.tensor(0.5)), "cuda")
    for loaded in both(saved(export(scaled, *args)), T4):
        assert_same(loaded(*to(args, T4)), scaled(None, *args), device=T4)
    q = torch.randn(1, 2, 8, 64).half().cuda()
    path = saved(export(lambda s, q: aten._scaled_dot_product_flash_attention(q, q, q)[1], q))
    assert loader.load_module(path)(q).shape == (1, 2, 8)
    with pytest.raises(loader.RelocationError, match="flash_attention.* no equivalent on cuda:1"):
        loader.load_module(path, T4)


@pytest.mark.parametrize("ir", IRS)
@pytest.mark.parametrize("name", REWRITTEN_FOR_CUDA)
def test_what_cuda_refuses_is_rewritten(name, ir, saved):
    function, make = REWRITTEN_FOR_CUDA[name]
    module, args = Function(lambda s, *args: function(*args)), make()
    tolerances = HALF if args[0].dtype in (torch.float16, torch.bfloat16) else {}
    path = saved(in_ir(torch.export.export(module, args), ir))
    for loaded in both(path, "cuda"):
        assert_same(loaded(*to(args, "cuda")), module(*args), device="cuda", **tolerances)


def test_an_integer_product_takes_any_dynamic_sizes(saved):
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = export(lambda s, a, b: torch._int_mm(a, b), ints(24, 16), ints(16, 8), dynamic=(sizes, sizes))
    for loaded in both(saved(program), "cuda"):
        for rows, inner, columns in [(1, 16, 8), (40, 3, 5)]:
            args = ints(rows, inner), ints(inner, columns)
            assert_same(loaded(*to(args, "cuda")), torch._int_mm(*args), device="cuda")


@pytest.mark.parametrize("name", REFUSED_ON_CUDA)
def test_what_has_no_equivalent_is_an_obstacle(name, saved):
    function, make = REFUSED_ON_CUDA[name]
    path = saved(export(lambda s, *args: function(*args), *make()))
    for load in (loader.load, loader.load_module):
        with pytest.raises(loader.RelocationError, match="(does not take .* on|has no kernel for) cuda"):
            load(path, "cuda")


def test_an_integer_einsum_that_multiplies_no_matrices_passes(saved):
    module, x = (
        Function(lambda s, a: torch.einsum("ij,ij->ij", a, a) + torch.einsum("ij->j", a)),
        ints(3, 3).long(),
    )
    assert_behaves(
        loader.load_module(saved(torch.export.export(module, (x,))), "cuda"), module, (x,), device="cuda"
    )


@pytest.mark.skipif(not hasattr(aten, "_upsample_lanczos2d_aa"), reason="this torch lacks the operator")
def test_a_structured_operator_of_the_cpu_alone_is_an_obstacle(saved):
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::_upsample_lanczos2d_aa", "CUDA"):
        pytest.skip("this torch has the kernel")
    path = saved(export(lambda s, x: aten._upsample_lanczos2d_aa(x, [3, 3], False), torch.randn(1, 1, 8, 8)))
    with pytest.raises(loader.RelocationError, match="lanczos2d_aa.default has no kernel for cuda"):
        loader.load_module(path, "cuda")


def test_a_sparse_factory_is_no_obstacle(saved):
    def function(self, indices, values):
        return torch.sparse_coo_tensor(indices, values, (3, 3))

    args = torch.tensor([[0, 2], [1, 0]]), torch.randn(2)
    for loaded in both(saved(export(function, *args)), "cuda"):
        made = loaded(*to(args, "cuda"))
        assert made.is_sparse
        assert_same((made._indices(), made._values()), args, device="cuda")


@pytest.mark.parametrize("ir", IRS)
def test_group_norm_after_a_permute(ir, saved):
    module = Function(lambda s, x: s.norm(x.permute(0, 3, 1, 2)).flatten(1), norm=nn.GroupNorm(2, 4))
    args = (torch.randn(2, 3, 3, 4),)
    for loaded in both(saved(in_ir(torch.export.export(module, args), ir)), "cuda"):
        assert_behaves(loaded, module, args, device="cuda", atol=1e-4, rtol=1e-4)


def test_int4_weights_do_not_go_from_cuda_to_rocm(saved, monkeypatch):
    args = torch.ones(1, 128).bfloat16(), torch.ones(1, 1, 32, 4).int(), torch.ones(4, 8, 2).bfloat16()
    path = saved(export_on_fake(Function(lambda s, x, w, z: aten._weight_int4pack_mm(x, w, 32, z)), args))
    assert "aten._weight_int4pack_mm.default" in ops(loader.load(path))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(loader.RelocationError, match="packed for cuda, which rocm would misread"):
        loader.load_module(path)
