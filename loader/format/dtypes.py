"""Element types, and the arithmetic of strided views."""

import math
from collections.abc import Sequence

from loader.records import Piece, View

# Name in torch: bytes per element, and name in safetensors where it has one.
DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    **{f"int{bits}": (bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    "bfloat16": (2, "BF16"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "complex64": (8, "C64"),
    "complex32": (4, None),
    "bcomplex32": (4, None),
    "complex128": (16, None),
    "bits16": (2, None),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"), (1, None)),
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2"), (1, None)),
    **{f"{sign}int{bits}": (1, None) for sign in ("", "u") for bits in range(1, 8)},
}
# Checkpoints also use these newer names, which shards avoid so that any release of safetensors opens them.
DTYPE_OF_CODE = {code: name for name, (_, code) in DTYPES.items() if code} | {
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
ITEMSIZE = {name: size for name, (size, _) in DTYPES.items()}
REAL_PART = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
# These appear in graphs only: no tensor with such elements is stored.
QUANTIZED = ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")


def nbytes(tensor: View | Piece) -> int:
    return math.prod(tensor.sizes) * ITEMSIZE[tensor.dtype]


def row_major(sizes: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(sizes):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def is_row_major(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    expected = row_major(sizes)
    return strides == expected or all(
        n == 1 or a == b for n, a, b in zip(sizes, strides, expected, strict=True)
    )


def is_dense(sizes: Sequence[int], strides: Sequence[int] | None) -> bool:
    """Whether the elements neither overlap nor leave gaps, in whatever order. No strides mean row-major."""
    step = 1
    for stride, size in sorted(zip(strides or (), sizes, strict=False)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def span(tensor: View | Piece) -> tuple[int, int]:
    """The bytes of the storage from the first element to past the last; empty if there are none."""
    if 0 in tensor.sizes:
        return 0, 0
    if tensor.strides is None:
        reach = math.prod(tensor.sizes)
    else:
        reach = 1 + sum([(n - 1) * step for n, step in zip(tensor.sizes, tensor.strides, strict=True)])
    size = ITEMSIZE[tensor.dtype]
    return tensor.offset * size, (tensor.offset + reach) * size
