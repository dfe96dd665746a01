"""What the simulator and the tables of refusals say of CUDA. On a real GPU, this checks them against the hardware."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.oracle import assert_same, to
from tests.support.simcuda.refusals import REFUSALS, refusal
from tests.support.strictness import REFUSED_ON_CUDA, REWRITTEN_FOR_CUDA, R, brain, float8, half, ints

pytestmark = pytest.mark.gpu
aten = torch.ops.aten
DEVICES = [f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2))]


@pytest.mark.parametrize("name", REWRITTEN_FOR_CUDA | REFUSED_ON_CUDA)
def test_the_cpu_takes_what_cuda_refuses(name):
    function, make = (REWRITTEN_FOR_CUDA | REFUSED_ON_CUDA)[name]
    function(*make())
    # Which attention kernel torch tries first depends on the GPU and the release.
    with pytest.raises(RuntimeError), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        function(*to(make(), "cuda"))
        torch.cuda.synchronize()


def attention(make, *rest):
    return [(*(make(1, 2, 8, 64) for _ in range(3)), *rest)]


def columns(make):
    return lambda *shape: make(*shape[:-2], shape[-1], shape[-2]).mT


def each(function, makers=(R, ints)):
    return [function(make) for make in makers]


# For each row of the simulator's table, calls on both sides of it.
TRIALS = {
    "_scaled_dot_product_flash_attention.default": attention(half) + attention(columns(half)),
    "_scaled_dot_product_cudnn_attention.default": attention(half, None, False),
    "_scaled_dot_product_efficient_attention.default": [
        *attention(brain, None, False),
        *attention(half, half(1, 2, 8, 8), False),
        *attention(half, R(1, 2, 8, 8), False),
        *attention(columns(half), None, False),
    ],
    "native_layer_norm.default": each(lambda m: (m(2, 4), [4], R(4), R(4), 0.1), (R, half)),
    "native_group_norm.default": each(
        lambda m: (m(2, 4, 3), R(4), R(4), 2, 4, 3, 2, 0.1), (R, half, columns(R))
    ),
    "mm.default": each(lambda m: (m(2, 2), m(2, 2))),
    "bmm.default": each(lambda m: (m(1, 2, 2), m(1, 2, 2))),
    "addmm.default": each(lambda m: (m(2, 2), m(2, 2), m(2, 2))),
    **dict.fromkeys(("baddbmm.default", "addbmm.default"), each(lambda m: (m(2, 2), m(1, 2, 2), m(1, 2, 2)))),
    "addmv.default": each(lambda m: (m(2), m(2, 2), m(2))),
    **dict.fromkeys(("dot.default", "vdot.default"), each(lambda m: (m(2), m(2)))),
    **dict.fromkeys(
        ("avg_pool2d.default", "max_pool2d_with_indices.default"), each(lambda m: (m(1, 4, 4), [2, 2]))
    ),
    **dict.fromkeys(
        ("avg_pool3d.default", "max_pool3d_with_indices.default"), each(lambda m: (m(1, 2, 2, 2), [2] * 3))
    ),
    "_slow_conv2d_forward.default": each(
        lambda m: (m(1, 1, 2, 2), m(1, 1, 2, 2), [2, 2], None, [1, 1], [0, 0])
    ),
    "cudnn_convolution.default": each(
        lambda m: (m(1, 1, 2, 2), m(1, 1, 2, 2), [0, 0], [1, 1], [1, 1], 1, False, False, False),
        (R, lambda *shape: ints(*shape).long()),
    ),
    "cudnn_convolution_transpose.default": each(
        lambda m: (m(1, 1, 2, 2), m(1, 1, 2, 2), [0, 0], [0, 0], [1, 1], [1, 1], 1, False, False, False),
        (R, lambda *shape: ints(*shape).long()),
    ),
    "slow_conv_dilated2d.default": each(lambda m: (m(1, 1, 2, 2), m(1, 1, 2, 2), [2, 2])),
    **{
        f"{name}.default": each(lambda m: (m(1, 1, 4, 4), [2, 2], False))
        for name in (
            "upsample_bilinear2d",
            "upsample_bicubic2d",
            "_upsample_bilinear2d_aa",
            "_upsample_bicubic2d_aa",
        )
    },
    "mm.dtype": each(lambda m: (m(8, 8), m(8, 8), torch.float32), (half, brain)),
    "bmm.dtype": each(lambda m: (m(1, 8, 8), m(1, 8, 8), torch.float32), (half, brain)),
    **dict.fromkeys(
        ("igamma.default", "igammac.default"), each(lambda m: (m(2).abs(), m(2).abs()), (R, half))
    ),
    "histc.default": each(lambda m: (m(9),), (R, half)),
    "_int_mm.default": [
        (ints(m, k), columns(ints)(k, n)) for m, k, n in [(17, 8, 8), (16, 8, 8), (17, 4, 8), (17, 8, 4)]
    ],
    "_scaled_mm.default": [
        (float8(16, k), make(k, 16), R(()), R(()), None, None, torch.float32)
        for k, make in [(16, columns(float8)), (8, columns(float8)), (16, float8)]
    ],
    "scatter_reduce.two": [(x, 0, torch.tensor([0, 0]), x, "amax") for x in (R(2), R(2) > 0)],
}


def test_each_row_of_the_simulator_is_tried():
    tried = {*TRIALS, *(name.partition(".")[0] for name in TRIALS)}
    assert not REFUSALS.keys() - tried


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TRIALS)
def test_a_kernel_refuses_just_what_the_simulator_says(name, device):
    op = getattr(getattr(aten, name.split(".")[0]), name.split(".")[1])
    for args in to(TRIALS[name], device):
        given = {
            p.name: args[i] if i < len(args) else p.default_value for i, p in enumerate(op._schema.arguments)
        }
        if refusal(op, given, torch.device(device)):
            with pytest.raises(RuntimeError):
                op(*args)
        else:
            op(*args)
        torch.cuda.synchronize(device)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_has_the_strides_that_the_simulator_gives_it(backend):
    q = half(2, 8, 2, 64).transpose(1, 2)
    with sdpa_kernel([getattr(SDPBackend, backend), SDPBackend.MATH]):
        result = torch.nn.functional.scaled_dot_product_attention(*[q.cuda()] * 3)
    assert result.stride() == q.stride()
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q)
    assert_same(result, expected, device="cuda", atol=1e-2, rtol=1e-2)


def test_work_on_another_stream_is_not_seen_without_a_wait():
    x, side = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
        x.fill_(1)
    assert not x.cpu().any()
    side.synchronize()
    assert x.cpu().all()
