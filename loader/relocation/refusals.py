"""Kernels that exist and yet refuse some dtypes, which the dispatcher's tables do not show."""

_INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
_HALVES = ("float16", "bfloat16", "complex32")
_FFTS = " ".join(
    f"fft_{stem}fft{rank}" for stem in ("", "i", "r", "ir", "h", "ih") for rank in ("", "2", "n")
)


def _rows(device_type: str, dtypes: tuple[str, ...], names: str) -> dict[tuple[str, str], tuple[str, ...]]:
    return {(device_type, name): dtypes for name in names.split()}


# By device type and operator, the dtypes of the first operand.
REFUSED_DTYPES = {
    **_rows("cuda", _INTEGERS, "mm bmm addmm baddbmm addbmm mv addmv dot vdot matmul linear bilinear"),
    **_rows("cuda", _INTEGERS, "convolution conv1d conv2d conv3d"),
    **_rows("cuda", _INTEGERS, "conv_transpose1d conv_transpose2d conv_transpose3d"),
    **_rows("cuda", _INTEGERS, "avg_pool1d avg_pool2d avg_pool3d"),
    **_rows("cuda", _HALVES, "igamma igammac"),
    **_rows("cpu", _HALVES, f"{_FFTS} _fft_r2c _fft_c2r _fft_c2c stft"),
    **_rows("cpu", _HALVES, "avg_pool3d _upsample_bilinear2d_aa multi_margin_loss multilabel_margin_loss"),
    **_rows("cpu", _INTEGERS, "histc"),
}
ABSENT_DTYPES = {"mps": ("float64", "complex128")}
