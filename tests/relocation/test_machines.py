"""Other releases, other CPUs, Triton and MPS. MPS is a mock of the rule in question: no Mac has run these."""

import os
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import loader
from loader.bridge import catalog
from loader.weights import sinks
from tests.support.editing import edit
from tests.support.oracle import (
    IRS,
    SECOND,
    Function,
    assert_behaves,
    assert_same,
    both,
    export,
    export_on_fake,
    in_ir,
    ops,
    python,
)
from tests.support.strictness import REWRITTEN_FOR_CPU, half

aten = torch.ops.aten


def test_group_norm_that_another_release_traced(saved):
    """From 2.14 on, the kernel makes its input contiguous itself, and a trace leaves that out."""
    module = Function(lambda s, x: aten.native_group_norm(x.transpose(1, 2), None, None, 2, 4, 3, 2, 1e-5)[0])
    x = torch.randn(2, 3, 4)
    path = saved(torch.export.export(module, (x,)))
    edit(path, lambda manifest: manifest["producer"].update(torch="2.99.0"), "manifest.json")
    assert "aten.contiguous.default" in ops(loader.load(path))
    for loaded in both(path):
        assert_same(loaded(x), F.group_norm(x.transpose(1, 2), 2))


@pytest.mark.parametrize("name", REWRITTEN_FOR_CPU)
def test_what_the_cpu_refuses_is_computed_in_float32(name, saved):
    function, make = REWRITTEN_FOR_CPU[name]
    args = make()
    with pytest.raises(RuntimeError):
        function(*args)
    for loaded in both(saved(export_on_fake(Function(lambda s, *t: function(*t)), args)), "cpu"):
        assert_same(loaded(*args), function(*(arg.float() for arg in args)).half(), atol=5e-3, rtol=5e-3)


def test_onednn_is_replaced_on_a_cpu_without_it(saved, monkeypatch):
    def function(self, x, h, *weights):
        return aten.mkldnn_rnn_layer(x, *weights, h, h, False, [], 2, 3, 1, True, False, False, False)[0]

    args = [torch.randn(shape) for shape in [(5, 2, 4), (2, 3), (12, 4), (12, 3), (12,), (12,)]]
    path = saved(export(function, *args))
    assert "aten.mkldnn_rnn_layer.default" in ops(loader.load(path))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert "aten.mkldnn_rnn_layer.default" not in ops(loader.load(path))
    assert_same(loader.load_module(path)(*args), function(None, *args), atol=1e-5, rtol=1e-5)


def test_int4_weights_are_an_obstacle_on_mps(saved, tmp_path):
    args = torch.ones(1, 128).bfloat16(), torch.ones(1, 1, 32, 4).int(), torch.ones(4, 8, 2).bfloat16()
    path = saved(export_on_fake(Function(lambda s, x, w, z: aten._weight_int4pack_mm(x, w, 32, z)), args))
    with pytest.raises(loader.RelocationError, match="packed for cuda, which mps would misread: quantize"):
        loader.convert(path, tmp_path / "out", "mps")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs vector instructions")
def test_int4_weights_are_an_obstacle_on_a_cpu_with_other_instructions(saved):
    module = Function(
        lambda s, x: aten._weight_int4pack_mm_for_cpu(x, s.buffer, 32, s.buffer_scales),
        buffer=aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (64, 64), dtype=torch.int32), 2),
        buffer_scales=torch.rand(2, 64, 2),
    )
    args = (torch.randn(2, 64),)
    path = saved(loader.load(saved(torch.export.export(module, args))))
    assert_behaves(loader.load_module(path), module, args)
    code = """
import sys, loader
try: loader.load_module(sys.argv[1])
except loader.RelocationError as error: print(error)
"""
    message = python(code, path, env=os.environ | {"ATEN_CPU_CAPABILITY": "default"})
    assert "which a CPU with DEFAULT kernels would misread" in message


@pytest.mark.parametrize("ir", IRS)
def test_torchao_int8_weights_move(ir, saved):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, x = nn.Sequential(nn.Linear(32, 16)).eval(), torch.randn(2, 32)
    quantize_(model, Int8WeightOnlyConfig())
    for loaded in both(saved(in_ir(torch.export.export(model, (x,)), ir)), SECOND):
        assert_same(loaded(x.to(SECOND)), model(x), device=SECOND, atol=1e-4, rtol=1e-4)


@pytest.fixture
def mps(monkeypatch):
    """A build of torch whose MPS backend has the CPU's kernels, but for those of ``mode``."""
    real = catalog._has_kernel

    def has_kernel(name, key):
        return name != "aten::mode" and real(name, "CPU") if key == "MPS" else real(name, key)

    monkeypatch.setattr(catalog, "_has_kernel", has_kernel)


def test_the_fallback_of_mps_counts_as_a_kernel(mps, saved, tmp_path, monkeypatch):
    path = saved(export(lambda s, x: x.mode(0)[0], torch.randn(3)))
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "0")
    with pytest.raises(loader.RelocationError, match="mode.default has no kernel for mps"):
        loader.convert(path, tmp_path / "out", "mps")
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    loader.convert(path, tmp_path / "out", "mps")
    assert loader.inspect(tmp_path / "out").programs["model"].devices == ["mps:0"]


def test_what_mps_refuses_is_rewritten_or_an_obstacle(mps, saved, tmp_path):
    with pytest.raises(loader.RelocationError, match="a size of 7 for 2 bins on mps"):
        program = export(lambda s, x: F.adaptive_avg_pool2d(x, 2), torch.randn(1, 4, 7))
        loader.convert(saved(program), tmp_path / "out", "mps")
    args = half(1, 1, 2, 2, 2), half(1, 1, 2, 2, 2)
    loader.convert(saved(export(lambda s, x, w: F.conv_transpose3d(x, w), *args)), tmp_path / "out", "mps")
    program = loader.load(tmp_path / "out", "cpu")
    convolution = program.graph.find_nodes(op="call_function", target=aten.conv_transpose3d.input)[0]
    assert convolution.meta["val"].dtype == torch.float32
    assert_same(program.module()(*args), F.conv_transpose3d(*args), atol=1e-2, rtol=1e-2)


@pytest.mark.skipif(SECOND != "sim:0", reason="needs a device that is neither the CPU nor CUDA, as MPS is")
def test_one_thread_at_a_time_gives_work_to_such_a_device(saved, monkeypatch):
    copy, inside, crowds = sinks.TensorSink._copy, set(), []

    def watched(*args):
        inside.add(threading.get_ident())
        time.sleep(0.02)
        crowds.append(len(inside))
        copy(*args)
        inside.remove(threading.get_ident())

    monkeypatch.setattr(sinks.TensorSink, "_copy", watched)
    module = Function(lambda s, x: s.buffer + x, buffer=torch.rand(3000, 2000).t())
    loaded = loader.load_module(saved(torch.export.export(module, (torch.ones(1),))), SECOND)
    assert_same(loaded.buffer, module.buffer, exact=True, device=SECOND)
    assert len(crowds) > 4 and max(crowds) == 1


@pytest.fixture(scope="module")
def kernel():
    triton = pytest.importorskip("triton")
    global tl
    tl = triton.language

    @triton.jit
    def double(source, target):
        tl.store(target, tl.load(source) * 2)

    def launch(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(double)[(1,)](x, out)
        return out

    return launch


def test_a_triton_op_needs_a_kernel_for_the_cpu(kernel, saved):
    op = torch.library.triton_op("tests::double", mutates_args=())(kernel)
    x = torch.ones(1)
    path = saved(export_on_fake(Function(lambda s, x: op(x)), (x,)))
    with pytest.raises(loader.RelocationError, match="tests.double.default has no kernel for cpu"):
        loader.load_module(path, "cpu", trusted="tests")
    op.register_kernel("cpu")(lambda x: x * 2)
    assert_same(loader.load_module(path, "cpu", trusted="tests")(x), x * 2)


def test_a_bare_triton_kernel_is_not_saved(kernel, tmp_path):
    program = export_on_fake(Function(lambda s, x: kernel(x)), (torch.ones(1),))
    with pytest.raises(loader.UnsupportedError, match="torch.library.triton_op"):
        loader.save(program, tmp_path / "model")
    assert not (tmp_path / "model").exists()
