"""Call the same kernels with less work on the way: by one operator for several, or by the one that another calls."""

import math
from collections.abc import Callable

from loader.format.dtypes import row_major
from loader.passes.lean.draft import Draft, Seen, Sharing, become, numbers
from loader.records import Items, Named, Node, TensorInfo

_WIDE_FLOATS = ("float32", "float64")
# Elsewhere, linear and the others may have kernels of their own.
_DEVICES = ("cpu", "cuda")


class _Rules:
    """Each rule returns the node that gives the same value and strides, or None."""

    def __init__(self, draft: Draft, sharing: Sharing) -> None:
        self._draft, self._sharing = draft, sharing

    def linear(self, node: Node, _: TensorInfo) -> Node | None:
        """For two matrices, ``linear`` is this very call on the transposed weight."""
        call = self._draft.call(node)
        bias, rows = (call["self"], call["mat1"]) if "mat1" in call else (None, call["self"])
        turned = self._draft.made_by(call["mat2"], "aten.permute.default", "aten.t.default")
        if not turned or node.kwargs or turned["dims"] not in (None, Items((1, 0))):
            return None
        if bias and len(getattr(self._draft.info(bias), "sizes", ())) != 1:
            return None
        return become(node, "linear", rows, turned["self"], *([bias] if bias else []))

    def safe_softmax(self, node: Node, _: TensorInfo) -> Node | None:
        """A softmax that gives zeros for a row of -inf, as attention decomposes."""
        masked, zeros, softmax = node.args
        made = self._draft.made_by(softmax, "aten._softmax.default")
        filled = self._draft.made_by(zeros, "aten.full_like.default")
        if not made or not filled or made["half_to_float"] or filled["dtype"] or filled["self"] != softmax:
            return None
        outer = self._draft.made_by(masked, "aten.logical_not.default")
        reduced = outer and self._draft.made_by(outer["self"], "aten.any.dim")
        inner = reduced and self._draft.made_by(reduced["self"], "aten.logical_not.default")
        compared = inner and self._draft.made_by(inner["self"], "aten.eq.Scalar")
        if not (reduced and inner and compared) or repr(filled["fill_value"]) not in ("0", "0.0"):
            return None
        scores, dim = made["self"], made["dim"]
        if compared.node.args != (scores, Named("-inf")) or (reduced["dim"], reduced["keepdim"]) != (
            dim,
            True,
        ):
            return None
        parts = masked, zeros, softmax, scores, reduced.node.name, inner.node.name, compared.node.name
        if any(self._sharing.may_change(str(part)) for part in parts):
            return None
        self._draft.uncertain.add(node.name)
        return become(node, "_safe_softmax", scores, dim)

    def mean(self, node: Node, result: TensorInfo) -> Node | None:
        """The CPU's kernel is these two calls, and makes a tensor of the count each time."""
        draft, call = self._draft, self._draft.call(node)
        source = draft.info(call["self"])
        if not source or result.device != "cpu" or result.dtype not in _WIDE_FLOATS or call["dtype"]:
            return None
        if node.name not in draft.fixed or 0 in source.sizes:
            return None
        count = math.prod(numbers(source.sizes)) // math.prod(numbers(result.sizes))
        total = draft.emit(
            "aten.sum.dim_IntList", *node.args, seen=Seen(result), fixed=True, **dict(node.kwargs)
        )
        draft.uncertain.add(node.name)
        return become(node, "div.Tensor", total, count)

    def batch_norm(self, node: Node, result: TensorInfo) -> Node | None:
        """The CPU has only one kernel to choose."""
        draft = self._draft
        if result.device != "cpu" or node.name not in draft.fixed or 0 in result.sizes:
            return None
        if draft.kind(node) != "pure":
            return None
        args = [arg for parameter, arg in draft.call(node) if parameter.name != "cudnn_enabled"]
        results = draft.emit("aten.native_batch_norm.default", *args, seen=Seen(), fixed=True)
        return Node(node.name, "operator.getitem", (results, 0))

    def convolution(self, node: Node, _: TensorInfo) -> Node | None:
        """For the smallest images, choosing the kernel takes a quarter of the time."""
        draft, call = self._draft, self._draft.call(node)
        image, weight = draft.info(call["input"]), draft.info(call["weight"])
        if not (
            draft.seen[node.name].is_native_convolution and image and weight and node.name in draft.fixed
        ):
            return None
        if any(info.strides != row_major(numbers(info.sizes)) for info in (image, weight)):
            return None
        kernel = Items(numbers(weight.sizes[2:]))
        args = call["input"], call["weight"], kernel, call["bias"], call["stride"], call["padding"]
        return become(node, "thnn_conv2d", *args)


_RULES: dict[str, Callable[[_Rules, Node, TensorInfo], Node | None]] = {
    "aten.mm.default": _Rules.linear,
    "aten.addmm.default": _Rules.linear,
    "aten.where.self": _Rules.safe_softmax,
    "aten.mean.dim": _Rules.mean,
    "aten.batch_norm.default": _Rules.batch_norm,
    "aten.conv2d.default": _Rules.convolution,
    "aten.convolution.default": _Rules.convolution,
}


def fuse(draft: Draft, sharing: Sharing) -> None:
    rules = _Rules(draft, sharing)

    def visit(node: Node) -> Node:
        result = draft.info(node.name)
        if node.op not in _RULES or not result or result.device.partition(":")[0] not in _DEVICES:
            return node
        return _RULES[node.op](rules, node, result) or node

    draft.rewrite(visit)
