"""What kernels refuse though they exist, which the dispatcher's tables do not show.

The rows come from torch's source and from the dtypes that its OpInfo declares for each device.
"""

import re
from collections.abc import Callable

from loader.passes.calls import BoundCall
from loader.passes.editing import Editor
from loader.records import Items, Text

_INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
_HALVES = ("float16", "bfloat16", "complex32")
_FFTS = " ".join(
    f"fft_{stem}fft{rank}" for stem in ("", "i", "r", "ir", "h", "ih") for rank in ("", "2", "n")
)
_PRODUCTS = """mm bmm addmm baddbmm addbmm mv addmv dot vdot inner matmul linalg_matmul linear bilinear tensordot
    linalg_multi_dot"""
_CONVOLUTIONS = (
    "convolution _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
_MAX_POOLS = "max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices"
_SMOOTH_RESIZES = "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"

_ROWS = [
    ("cuda", _INTEGERS, f"{_PRODUCTS} {_CONVOLUTIONS} {_MAX_POOLS} avg_pool1d avg_pool2d avg_pool3d"),
    ("cuda", ("uint8",), _SMOOTH_RESIZES),
    ("cuda", _HALVES, "igamma igammac histc"),
    ("cuda", ("bool",), "scatter_reduce"),
    ("cpu", _HALVES, f"{_FFTS} _fft_r2c _fft_c2r _fft_c2c stft istft avg_pool3d"),
    ("cpu", _HALVES, "_upsample_bilinear2d_aa _upsample_bicubic2d_aa multi_margin_loss"),
    ("cpu", _HALVES, "multilabel_margin_loss multilabel_margin_loss_forward"),
    ("cpu", ("float16",), "rrelu"),
    ("cpu", _INTEGERS, "histc"),
    ("cpu", ("bool",), "abs trace"),
    ("cpu", ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), "scatter"),
    ("cpu", ("complex64", "complex128"), "nansum nanmean"),
    ("mps", _INTEGERS, f"{_CONVOLUTIONS} linear"),
    ("mps", ("uint8",), "upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"),
    ("mps", _HALVES, "conv_transpose3d stft"),
    ("mps", ("complex64",), "cholesky_solve linalg_qr"),
]
REFUSED_DTYPES = {(device, name): dtypes for device, dtypes, names in _ROWS for name in names.split()}
"""By device type and operator, the dtypes that no operand may have."""
ABSENT_DTYPES = {"mps": ("float64", "complex128")}

_WIDER = {"float16": "float32", "bfloat16": "float32", "complex32": "complex64", "bool": "int64"}
# Picking the greatest is exact in any dtype that holds the values.
_WIDER_FOR_PICKING = {**dict.fromkeys(("int8", "uint8", "int16"), "float32"), "int32": "float64"}


def wider(name: str, dtype: str) -> str | None:
    """A dtype in which the operator gives the same result, once that is rounded back."""
    return _WIDER_FOR_PICKING.get(dtype) if name in _MAX_POOLS.split() else _WIDER.get(dtype)


_STATISTICS = ("weight", "bias", "running_mean", "running_var")
ONE_DTYPE = {
    **dict.fromkeys(
        ("layer_norm", "native_layer_norm", "group_norm", "native_group_norm"), ("input", "weight", "bias")
    ),
    "scaled_dot_product_attention": ("query", "attn_mask"),
    "_scaled_dot_product_flash_attention_for_cpu": ("query", "attn_mask"),
}
"""The floating operands that must share a dtype on an accelerator. The CPU takes float32 beside half precision."""
ONE_DTYPE_ON_CPU = dict.fromkeys(
    ("batch_norm", "instance_norm", "native_batch_norm", "_native_batch_norm_legit_no_training"), _STATISTICS
)

CONTIGUOUS_OPERANDS = {
    "native_group_norm": ("input",),
    "_weight_norm_interface": ("v", "g"),
    "_pdist_forward": ("self",),
    "_weight_int8pack_mm": ("self",),
    "cudnn_batch_norm": ("input",),
    "miopen_batch_norm": ("input",),
}
"""Operands that the kernel needs contiguous on some device or release, though the trace's did not."""

PARTICULAR = frozenset(
    """_flash_attention_forward _efficient_attention_forward _cudnn_attention_forward _cudnn_ctc_loss
    _weight_int4pack_mm _cslt_sparse_mm _sparse_semi_structured_linear _sparse_semi_structured_mm
    _sparse_semi_structured_addmm _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward""".split()
)
"""Operators with no portable equivalent that only some GPUs run."""


def _integer_contraction(editor: Editor, call: BoundCall) -> str | None:
    """einsum multiplies matrices where it sums over an index that two operands share."""
    equation, tensors = call["equation"], call["tensors"]
    first = editor.info(tensors.items[0]) if isinstance(tensors, Items) and tensors.items else None
    if not isinstance(equation, Text) or not first or first.dtype not in _INTEGERS:
        return None
    inputs, _, output = equation.value.partition("->")
    letters = [letter for term in inputs.split(",") for letter in set(re.findall("[a-zA-Z]", term))]
    sums = any(letters.count(letter) > 1 and letter not in output for letter in set(letters))
    return f"a product of {first.dtype} matrices" if sums else None


def _uneven_bins(editor: Editor, call: BoundCall) -> str | None:
    info, wanted = editor.info(call["self"]), call["output_size"]
    if not info or not isinstance(wanted, Items):
        return None
    for old, new in zip(reversed(info.sizes), reversed(wanted.items), strict=False):
        if type(old) is int and type(new) is int and min(old, new) and max(old, new) % min(old, new):
            return f"a size of {old} for {new} bins"
    return None


REFUSED_ARGUMENTS: dict[tuple[str, str], Callable[[Editor, BoundCall], str | None]] = {
    ("cuda", "einsum"): _integer_contraction,
    ("mps", "adaptive_avg_pool1d"): _uneven_bins,
    ("mps", "adaptive_avg_pool2d"): _uneven_bins,
    ("mps", "_adaptive_avg_pool2d"): _uneven_bins,
}
"""By device type and operator, a function that says what the kernel would refuse in a call."""
