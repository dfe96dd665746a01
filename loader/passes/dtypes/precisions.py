"""The floating dtypes, and the map from recorded ones to new ones.

A precision is a real floating dtype. It also stands for the complex dtype that is made of it.
"""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from loader.records import Program, graphs, tensor_infos, value_of

DtypeMap = Mapping[str, str]
"""From recorded precisions to new ones. The others stay."""


class Limits(NamedTuple):
    """As ``torch.finfo`` gives them."""

    max: float
    tiny: float
    eps: float


LIMITS = {
    "float16": Limits(65504.0, 2.0**-14, 2.0**-10),
    "bfloat16": Limits((2 - 2.0**-7) * 2.0**127, 2.0**-126, 2.0**-7),
    "float32": Limits((2 - 2.0**-23) * 2.0**127, 2.0**-126, 2.0**-23),
    "float64": Limits(sys.float_info.max, sys.float_info.min, sys.float_info.epsilon),
}
HALVES = ("float16", "bfloat16")
WIDE = "float32"
"""What is too fragile for a half precision is computed in this one."""
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def precision_of(dtype: str) -> str | None:
    """None for integers and quantized data."""
    return dtype if dtype in LIMITS else _PARTS.get(dtype)


def is_complex(dtype: str) -> bool:
    return dtype in _PARTS


def with_precision(dtype: str, precision: str) -> str:
    """Few kernels take complex halves, so no complex dtype is narrowed below complex64."""
    if precision_of(dtype) in (None, precision):
        return dtype
    if is_complex(dtype):
        return "complex128" if precision == "float64" else "complex64"
    return precision


def widened(precision: str) -> str:
    return WIDE if precision in HALVES else precision


def main_precision(program: Program) -> str | None:
    """That of most parameters; without any, that of most inputs, other weights or else results."""
    placeholders = list(zip(program.inputs, program.graph.nodes, strict=False))
    candidates = (
        [node for spec, node in placeholders if spec.kind == "parameter"],
        [node for spec, node in placeholders if spec.kind == "user_input"],
        [node for _, node in placeholders],
        (node for graph in graphs(program.graph) for node in graph.nodes),
    )
    for nodes in candidates:
        elements = Counter[str]()
        for node in nodes:
            for info in tensor_infos(value_of(program, node)):
                if precision := precision_of(info.dtype):
                    elements[precision] += math.prod(size for size in info.sizes if isinstance(size, int))
        if elements:
            return elements.most_common(1)[0][0]
    return None
