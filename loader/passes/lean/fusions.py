"""Call the same kernels with less work on the way: by one operator for several, or by the one that another calls."""

import itertools
import math
from collections.abc import Callable

from msgspec.structs import replace

from loader.format.dtypes import row_major
from loader.passes.calls import aten
from loader.passes.flat import SAFE_SOFTMAX
from loader.passes.lean.draft import (
    Draft,
    Seen,
    Sharing,
    become,
    has_usual_kernels,
    is_alike,
    is_row_major,
    numbers,
)
from loader.passes.lean.views import viewed
from loader.records import Items, Named, Node, TensorInfo, operands

_WIDE_FLOATS = ("float32", "float64")


class _Rules:
    """Each rule returns the node that gives the same value and strides, or None."""

    def __init__(self, draft: Draft, sharing: Sharing) -> None:
        self._draft, self._sharing = draft, sharing
        self._users = draft.users(draft.graph.nodes)
        effects = itertools.accumulate(draft.kind(node) in ("effect", "opaque") for node in draft.graph.nodes)
        self._effects_so_far = dict(zip((node.name for node in draft.graph.nodes), effects, strict=True))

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

    def batched_linear(self, node: Node, result: TensorInfo) -> Node | None:
        """For a contiguous batch, ``linear`` takes the views before and after the product itself."""
        draft, product = self._draft, str(node.args[0])
        call = draft.made_by(product, "aten.linear.default")
        flattened = call and draft.made_by(call["input"], "aten.view.default", "aten._unsafe_view.default")
        if not call or not flattened or node.name not in draft.fixed or len(self._users[product]) > 1:
            return None
        batch, rows, columns = map(draft.info, (flattened["self"], call["input"], product))
        if not batch or not rows or not columns or not all(map(is_row_major, (batch, rows, result))):
            return None
        if call["bias"] and len(getattr(draft.info(call["bias"]), "sizes", ())) != 1:
            return None
        if len(rows.sizes) != 2 or len(batch.sizes) < 3 or 0 in (*batch.sizes, *result.sizes):
            return None
        if batch.sizes[-1] != rows.sizes[-1] or result.sizes != (*batch.sizes[:-1], columns.sizes[-1]):
            return None
        # If only views follow, this one merges with them and costs nothing.
        if all(viewed(draft, user) for user in self._users[node.name]):
            return None
        # The product moves to this node's place.
        passes_a_write = self._effects_so_far[product] != self._effects_so_far[node.name]
        if any(
            map(self._sharing.may_change, [product, *operands(call.node)] if passes_a_write else [product])
        ):
            return None
        call.set("input", flattened["self"])
        draft.seen[node.name] = Seen(result)
        return replace(call.node, name=node.name)

    def safe_softmax(self, node: Node, result: TensorInfo) -> Node | None:
        """A softmax that gives zeros for a row of -inf, as attention decomposes."""
        if len(node.args) != 3 or not is_row_major(result):
            return None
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
        if compared.node.args != (scores, Named("-inf")) or reduced["dim"] != dim or not reduced["keepdim"]:
            return None
        parts = masked, zeros, softmax, scores, reduced.node.name, inner.node.name, compared.node.name
        if any(self._sharing.may_change(str(part)) for part in parts):
            return None
        self._draft.uncertain.add(node.name)
        return Node(
            node.name, SAFE_SOFTMAX if result.device == "cpu" else aten("_safe_softmax"), (scores, dim)
        )

    def attention(self, node: Node, result: TensorInfo) -> Node | None:
        """The CPU's kernels take a mask of floats. Made here, one serves all layers."""
        draft, call = self._draft, self._draft.call(node)
        flags, mask = call["attn_mask"], draft.info(call["attn_mask"])
        if not mask or (mask.dtype, result.device) != ("bool", "cpu") or flags not in draft.fixed:
            return None
        choices = [draft.scalar(number, result.dtype) for number in (0.0, Named("-inf"))]
        info = TensorInfo(result.dtype, "cpu", mask.sizes, row_major(numbers(mask.sizes)))
        call.set("attn_mask", draft.emit("aten.where.self", flags, *choices, seen=Seen(info), fixed=True))
        return call.node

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

    def square(self, node: Node, result: TensorInfo) -> Node | None:
        """The CPU's kernel multiplies too, once it has looked at the exponent."""
        base = self._draft.info(node.args[0])
        if node.args[1:] != (2,) or result.device != "cpu" or result.dtype not in _WIDE_FLOATS:
            return None
        if (
            not base
            or not is_alike(base, result)
            or not is_row_major(result)
            or node.name not in self._draft.fixed
        ):
            return None
        return become(node, "mul.Tensor", node.args[0], node.args[0])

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
        if not (is_row_major(image) and is_row_major(weight)):
            return None
        kernel = Items(numbers(weight.sizes[2:]))
        args = call["input"], call["weight"], kernel, call["bias"], call["stride"], call["padding"]
        return become(node, "thnn_conv2d", *args)


_Rule = Callable[[_Rules, Node, TensorInfo], Node | None]
# Other passes and rules look for the operators that these give.
_FIRST_RULES: dict[str, _Rule] = {
    "aten.mm.default": _Rules.linear,
    "aten.addmm.default": _Rules.linear,
    "aten.where.self": _Rules.safe_softmax,
}
_RULES: dict[str, _Rule] = {
    "aten.view.default": _Rules.batched_linear,
    "aten._unsafe_view.default": _Rules.batched_linear,
    "aten.scaled_dot_product_attention.default": _Rules.attention,
    "aten.mean.dim": _Rules.mean,
    "aten.pow.Tensor_Scalar": _Rules.square,
    "aten.batch_norm.default": _Rules.batch_norm,
    "aten.conv2d.default": _Rules.convolution,
    "aten.convolution.default": _Rules.convolution,
}


def recompose(draft: Draft, sharing: Sharing) -> None:
    """Put together what a decomposition took apart."""
    _apply(_FIRST_RULES, draft, sharing)


def fuse(draft: Draft, sharing: Sharing) -> None:
    _apply(_RULES, draft, sharing)


def _apply(table: dict[str, _Rule], draft: Draft, sharing: Sharing) -> None:
    if not any(node.op in table for node in draft.graph.nodes):
        return
    rules = _Rules(draft, sharing)

    def visit(node: Node) -> Node:
        result = draft.info(node.name)
        if node.op not in table or not result or not has_usual_kernels(result):
            return node
        return table[node.op](rules, node, result) or node

    draft.rewrite(visit)
    draft.prune()
