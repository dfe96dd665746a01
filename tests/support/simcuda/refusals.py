"""What CUDA's kernels refuse, as read in torch's source. tests/gpu/test_claims.py tries each row on a real GPU.

A row takes a call's arguments by name, and the GPU's compute capability. It gives a reason, or something false.
"""

import os

import torch

HALVES = (torch.float16, torch.bfloat16)


def first(a):
    return next(iter(a.values()))


def integers(a, sm):
    return not (first(a).is_floating_point() or first(a).is_complex()) and "not implemented for integers"


def halves(a, sm):
    return first(a).dtype in HALVES and "not implemented for half precision"


def before_ampere(a, sm):
    return sm < 80 and "needs an Ampere GPU or newer"


def bfloat16_before_ampere(a, sm):
    return first(a).dtype == torch.bfloat16 and before_ampere(a, sm)


def other_dtype(*names):
    def row(a, sm):
        dtypes = {a[name].dtype for name in names if a[name] is not None}
        return len(dtypes | {first(a).dtype}) > 1 and f"expected {first(a).dtype} but found {dtypes}"

    return row


def last_stride(a, sm):
    return (
        any(a[name].stride(-1) != 1 for name in ("query", "key", "value"))
        and "last dimension must be contiguous"
    )


def loose_group_norm(a, sm):
    return torch.__version__ < "2.14" and not a["input"].is_contiguous() and "expected a contiguous input"


def int_mm(a, sm):
    (rows, inner), columns = a["self"].shape, a["mat2"].size(1)
    if rows <= 16:
        return "self.size(0) needs to be greater than 16"
    if not inner or not columns or inner % 8 or columns % 8:
        return "the other sizes need to be multiples of 8"
    return a["self"].stride(1) != 1 and "CUBLAS_STATUS_NOT_SUPPORTED"


def scaled_mm(a, sm):
    if sm < 89:
        return "needs a compute capability of 8.9 or more"
    if a["mat2"].size(0) % 16 or a["mat2"].size(1) % 16:
        return "the sizes of mat2 must be divisible by 16"
    return (
        a["mat2"].stride(0) != 1 and "only multiplication of row-major and column-major matrices is supported"
    )


def bool_extremes(a, sm):
    return a["self"].dtype == torch.bool and a["reduce"] != "sum" and "not implemented for bool"


def rows(names, *checks):
    return dict.fromkeys(names.split(), checks)


REFUSALS = {
    **rows(
        "_scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention", before_ampere, last_stride
    ),
    **rows(
        "_scaled_dot_product_efficient_attention",
        bfloat16_before_ampere,
        other_dtype("attn_bias"),
        last_stride,
    ),
    **rows("native_layer_norm", other_dtype("weight", "bias")),
    **rows("native_group_norm", other_dtype("weight", "bias"), loose_group_norm),
    **rows("mm bmm addmm baddbmm addbmm addmv dot vdot avg_pool2d avg_pool3d", integers),
    **rows(
        "max_pool2d_with_indices max_pool3d_with_indices _slow_conv2d_forward slow_conv_dilated2d", integers
    ),
    **rows("upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa", integers),
    **rows("mm.dtype bmm.dtype", bfloat16_before_ampere),
    **rows("igamma igammac histc", halves),
    **rows("_int_mm", int_mm),
    **rows("_scaled_mm", scaled_mm),
    **rows("scatter_reduce", bool_extremes),
    **rows("cudnn_convolution cudnn_convolution_transpose", integers),
}


def refusal(op, arguments, device):
    name = op.overloadpacket.__name__.removesuffix("_")
    if "cudnn" in name and os.environ.get("SIMCUDA_LIBRARY", "cudnn") != "cudnn":
        return "ATen not compiled with cuDNN support"
    checks = REFUSALS.get(op.__name__) or REFUSALS.get(name, ())
    major, minor = torch.cuda.get_device_capability(device) if checks else (0, 0)
    return next(filter(None, (check(arguments, 10 * major + minor) for check in checks)), None)
