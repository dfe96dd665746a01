"""One vendor's operators, exported on fake tensors of that vendor, against the portable eager call."""

import pytest
import torch
from torch.nn import functional as F

import loader
from loader.passes.devices.portable import EQUIVALENTS
from tests.support.oracle import SECOND_TYPE, Function, assert_same, both, export, export_on_fake, ops

aten = torch.ops.aten
R = torch.randn
sdpa = F.scaled_dot_product_attention
QKV = [(2, 2, 8, 8)] * 3
CONV = [(2, 4, 5, 5), (4, 4, 3, 3)]


def causal(rows, columns, diagonal=0):
    return torch.zeros(rows, columns).masked_fill(torch.ones(rows, columns).tril(diagonal) == 0, -torch.inf)


def cudnn_rnn(mode, x, h, *weights):
    return aten._cudnn_rnn(
        x, weights, 4, None, h, h if mode == 2 else None, mode, 3, 0, 1, True, 0.0, False, False, [], None
    )


def rnn_shapes(gates):
    return [(2, 5, 4), (1, 2, 3), (3 * gates, 4), (3 * gates, 3), (3 * gates,), (3 * gates,)]


def cell_shapes(gates):
    return [(2, 4), (2, 3), *rnn_shapes(gates)[2:]]


# The shapes of the inputs, the vendor's call, and the oracle.
ON_CUDA = {
    "flash": (
        QKV,
        lambda *t: aten._scaled_dot_product_flash_attention(*t, 0.0, True, scale=0.3)[0],
        lambda *t: sdpa(*t, is_causal=True, scale=0.3),
    ),
    "flash-uneven-grouped": (
        [(2, 4, 3, 8), *QKV[1:]],
        lambda *t: aten._scaled_dot_product_flash_attention(*t, 0.0, True)[0],
        lambda *t: sdpa(*t, causal(3, 8, 5), enable_gqa=True),
    ),
    "efficient": (
        [*QKV, QKV[0]],
        lambda *t: (
            aten._scaled_dot_product_efficient_attention(*t, False, 0.0, True)[0]
            .transpose(1, 2)
            .view(2, 8, 16)
        ),
        lambda *t: sdpa(*t[:3], t[3] + causal(8, 8)).transpose(1, 2).reshape(2, 8, 16),
    ),
    "cudnn-attention": (QKV, lambda *t: aten._scaled_dot_product_cudnn_attention(*t, None, False)[0], sdpa),
    "batch-norm": (
        [CONV[0], (4,), (4,), (4,)],
        lambda x, w, b, m: aten.cudnn_batch_norm(x, w, b, m, m * m, False, 0.1, 1e-3)[0],
        lambda x, w, b, m: F.batch_norm(x, m, m * m, w, b, eps=1e-3),
    ),
    "convolution": (
        CONV,
        lambda x, w: aten.cudnn_convolution(x, w, [1, 1], [2, 2], [1, 1], 1, False, False, False),
        lambda x, w: F.conv2d(x, w, None, 2, 1),
    ),
    "transposed": (
        CONV,
        lambda x, w: aten.cudnn_convolution_transpose(
            x, w, [1, 1], [1, 1], [2, 2], [1, 1], 1, False, False, False
        ),
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
    ),
    "add-relu": (
        [*CONV, (2, 4, 3, 3), (4,)],
        lambda x, w, z, b: aten.cudnn_convolution_add_relu(x, w, z, 2.0, b, [1, 1], [0, 0], [1, 1], 1),
        lambda x, w, z, b: (F.conv2d(x, w, b) + 2 * z).relu(),
    ),
    "depthwise": (
        [CONV[0], (8, 1, 3, 3)],
        lambda x, w: aten._conv_depthwise2d(x, w, [3, 3], None, [1, 1], [0, 0], [1, 1]),
        lambda x, w: F.conv2d(x, w, groups=4),
    ),
    "lstm": (
        rnn_shapes(4),
        lambda *t: cudnn_rnn(2, *t)[:3],
        lambda x, h, *w: torch.lstm(x, (h, h), w, True, 1, 0.0, False, False, True),
    ),
    "gru": (
        rnn_shapes(3),
        lambda *t: cudnn_rnn(3, *t)[:2],
        lambda x, h, *w: torch.gru(x, h, w, True, 1, 0.0, False, False, True),
    ),
    "lstm-cell": (
        cell_shapes(4),
        lambda x, h, a, b, *bias: aten._thnn_fused_lstm_cell(x @ a.t(), h @ b.t(), h, *bias)[:2],
        lambda x, h, *w: torch.lstm_cell(x, (h, h), *w),
    ),
    "gru-cell": (
        cell_shapes(3),
        lambda x, h, a, b, *bias: aten._thnn_fused_gru_cell(x @ a.t(), h @ b.t(), h, *bias)[0],
        torch.gru_cell,
    ),
    "mm": (
        [(3, 3)],
        lambda x: aten.mm.dtype(x.half(), x.half(), torch.float32),
        lambda x: x.half().float() @ x.half().float(),
    ),
    "addmm": (
        [(3, 3)],
        lambda x: aten.addmm.dtype(x, x.half(), x.half(), torch.float32),
        lambda x: x + x.half().float() @ x.half().float(),
    ),
    "softmax": ([(3, 3)], lambda x: aten._softmax(x.half(), 1, True), lambda x: x.half().float().softmax(1)),
    "dropout": (
        [(3, 3)],
        lambda x: aten._fused_dropout(x, 1.0),
        lambda x: (x, torch.ones(3, 3, dtype=torch.uint8)),
    ),
    "grid": (
        [CONV[0], (2, 3, 3, 2)],
        aten.cudnn_grid_sampler,
        lambda x, g: F.grid_sample(x, g, align_corners=True),
    ),
    "affine": (
        [(2, 2, 3)],
        lambda t: aten.cudnn_affine_grid_generator(t, 2, 1, 3, 4),
        lambda t: F.affine_grid(t, (2, 1, 3, 4), True),
    ),
}
# torch cannot trace these without help, because they have no fake kernel.
SHAPE_RULES = {
    "_masked_scale": lambda x, *_: torch.empty_like(x),
    "cudnn_convolution": lambda x, *_: x.new_empty(2, 4, 3, 3),
    "cudnn_convolution_transpose": lambda x, *_: x.new_empty(2, 4, 10, 10),
    "cudnn_convolution_add_relu": lambda x, *_: x.new_empty(2, 4, 3, 3),
    "_conv_depthwise2d": lambda x, *_: x.new_empty(2, 8, 3, 3),
    "_thnn_fused_gru_cell": lambda x, y, h, *_: (torch.empty_like(h), h.new_empty(2, 15)),
    "cudnn_grid_sampler": lambda x, *_: x.new_empty(2, 4, 3, 3),
    "cudnn_affine_grid_generator": lambda x, *_: x.new_empty(2, 3, 4, 2),
}
library = torch.library.Library("aten", "IMPL")
for name, rule in SHAPE_RULES.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
        library.impl(name, rule, "Meta")


@pytest.mark.parametrize("name", ON_CUDA)
def test_cuda_op_runs_on_the_cpu(name, saved):
    shapes, vendor, oracle = ON_CUDA[name]
    args = tuple(R(shape) for shape in shapes)
    if name == "addmm" and torch.__version__ < "2.12":
        pytest.skip("this torch cannot trace addmm.dtype")
    program = export_on_fake(Function(lambda s, *t: vendor(*t)), args)
    assert not EQUIVALENTS.keys().isdisjoint(ops(program))
    for loaded in both(saved(program), "cpu"):
        for _ in range(3):
            assert_same(loaded(*args), oracle(*args), atol=1e-4, rtol=1e-4)


def mkldnn_layer(x, h, *weights, reverse):
    return aten.mkldnn_rnn_layer(x, *weights, h, h, reverse, [], 2, 3, 1, True, False, False, False)[:3]


ON_CPU = {
    "flash": (
        [*QKV, QKV[0]],
        lambda *t: aten._scaled_dot_product_flash_attention_for_cpu(*t[:3], 0.0, True, attn_mask=t[3])[0],
    ),
    "lstm": ([(5, 2, 4), (2, 3), *rnn_shapes(4)[2:]], lambda *t: mkldnn_layer(*t, reverse=False)),
    "lstm-reversed": ([(5, 2, 4), (2, 3), *rnn_shapes(4)[2:]], lambda *t: mkldnn_layer(*t, reverse=True)),
}


@pytest.mark.parametrize("name", ON_CPU)
def test_cpu_op_runs_on_a_second_device(name, saved):
    shapes, vendor = ON_CPU[name]
    args = tuple(R(shape) for shape in shapes)
    with torch.no_grad():
        for loaded in both(saved(export(lambda s, *t: vendor(*t), *args)), SECOND_TYPE):
            assert_same(
                loaded(*(t.to(SECOND_TYPE) for t in args)),
                vendor(*args),
                device=SECOND_TYPE,
                atol=1e-4,
                rtol=1e-4,
            )


def test_a_result_without_an_equivalent_is_an_obstacle(saved):
    def function(self, *t):
        return aten._scaled_dot_product_efficient_attention(*t, None, True)[1], aten._masked_scale(
            t[0], t[0].byte(), 2.0
        )

    program = export_on_fake(Function(function), tuple(R(shape) for shape in QKV))
    with pytest.raises(
        loader.RelocationError,
        match=r"(?s)efficient_attention.*no equivalent.*_masked_scale.*no kernel for cpu",
    ):
        loader.load(saved(program), "cpu")
