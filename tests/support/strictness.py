"""Calls that one kind of device takes and another refuses. Each is a function and a maker of its CPU operands."""

import torch
from torch.nn import functional as F

aten = torch.ops.aten
R = torch.randn


def half(*shape):
    return R(shape).half()


def brain(*shape):
    return R(shape).bfloat16()


def ints(*shape, dtype=torch.int8):
    return torch.randint(0 if dtype == torch.uint8 else -100, 100, shape).to(dtype)


def float8(*shape):
    return R(shape).to(torch.float8_e4m3fn)


def masked_attention():
    mask = R(1, 1, 8, 8)
    # A row that is masked throughout, by a number that half precision cannot hold.
    mask[..., 0, :] = torch.finfo(torch.float32).min
    return *(half(1, 2, 8, 64) for _ in range(3)), mask


def scaled(a, b, scale):
    return torch._scaled_mm(a, b, scale, scale * 2, out_dtype=torch.float32)


# The CPU takes these, CUDA does not, and a load to CUDA rewrites them.
REWRITTEN_FOR_CUDA = {
    "layer-norm": (lambda x, w: F.layer_norm(x, [8], w, w), lambda: (brain(3, 8), R(8))),
    "layer-norm-statistics": (
        lambda x, w: aten.native_layer_norm(x, [8], w, w, 0.1)[0],
        lambda: (half(3, 8), R(8)),
    ),
    "group-norm": (lambda x, w: F.group_norm(x, 2, w, w), lambda: (brain(2, 4, 3, 3), R(4))),
    "attention-mask": (F.scaled_dot_product_attention, masked_attention),
    "int-mm-rows": (torch._int_mm, lambda: (ints(3, 16), ints(16, 8))),
    "int-mm-columns": (torch._int_mm, lambda: (ints(20, 5), ints(5, 3))),
    "int-mm-transposed": (lambda a, b: torch._int_mm(a.t(), b), lambda: (ints(16, 24), ints(16, 8))),
    "scaled-mm": (scaled, lambda: (float8(4, 6), float8(5, 6).t(), torch.tensor(0.5))),
    "igamma": (lambda a, b: torch.igamma(a.abs(), b.abs()), lambda: (half(5), half(5))),
    "max-pool": (
        lambda x: F.max_pool2d(x, 2, return_indices=True),
        lambda: (ints(1, 2, 4, 4, dtype=torch.int32),),
    ),
    "any-by-index": (
        lambda x, i: x.scatter_reduce(0, i, ~x, "amax"),
        lambda: (R(4) > 0, torch.tensor([0, 0, 1, 3])),
    ),
}
# These have no exact equivalent there.
REFUSED_ON_CUDA = {
    "matmul": (torch.matmul, lambda: (ints(3, 3).long(), ints(3, 3).long())),
    "in-place": (lambda a, b: a.clone().addmm_(b, b), lambda: (ints(3, 3).int(), ints(3, 3).int())),
    "einsum": (lambda a: torch.einsum("ij,jk->ik", a, a), lambda: (ints(3, 3).long(),)),
    "tensordot": (lambda a: torch.tensordot(a, a, 1), lambda: (ints(3, 3).long(),)),
    "convolution": (F.conv2d, lambda: (ints(1, 2, 4, 4).long(), ints(2, 2, 2, 2).long())),
    "average": (lambda x: F.avg_pool2d(x, 2), lambda: (ints(1, 2, 4, 4).long(),)),
    "resize-bytes": (
        lambda x: F.interpolate(x, size=(3, 3), mode="bilinear", antialias=True),
        lambda: (ints(1, 3, 4, 4, dtype=torch.uint8),),
    ),
    "histogram": (lambda x: torch.histogram(x, 3)[0], lambda: (R(9),)),
}
# CUDA takes these, the CPU does not, and a load to the CPU rewrites them.
REWRITTEN_FOR_CPU = {
    "average-3d": (lambda x: F.avg_pool3d(x, 2), lambda: (half(1, 2, 4, 4),)),
    "smooth-resize": (
        lambda x: F.interpolate(x, size=(3, 3), mode="bilinear", antialias=True),
        lambda: (half(1, 2, 8, 8),),
    ),
    "fft": (lambda x: torch.fft.irfft(torch.fft.rfft(x)), lambda: (half(2, 8),)),
    "batch-norm": (
        lambda x, w, m: F.batch_norm(x, m, m * m + 1, w, w),
        lambda: (half(2, 3, 4), half(3), R(3)),
    ),
}
