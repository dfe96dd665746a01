"""The kernels that CUDA has and the CPU lacks, or has for fewer dtypes. They take and give CPU tensors."""

import warnings

import torch
from torch.utils._pytree import tree_map_only

from tests.support import cells

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)


def attention(op):
    """The result has the strides that CUDA's kernel gives, as torch's meta kernel knows them."""

    def function(*args, **kwargs):
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        q, k, v = (given[name].float() for name in ("query", "key", "value"))
        mask = None if given.get("attn_bias") is None else given["attn_bias"].float()
        if given.get("is_causal"):
            from_end = op is aten._scaled_dot_product_flash_attention.default
            hidden = torch.full((q.size(-2), k.size(-2)), -torch.inf, dtype=q.dtype, device="cpu")
            hidden = hidden.triu(1 + from_end * (k.size(-2) - q.size(-2)))
            mask = hidden if mask is None else hidden + mask
        options = {"scale": given.get("scale"), "enable_gqa": q.size(-3) != k.size(-3)}
        out = aten._scaled_dot_product_attention_math(q, k, v, mask, given.get("dropout_p", 0.0), **options)[
            0
        ]
        args, kwargs = tree_map_only(torch.Tensor, lambda t: blank(t, "meta"), (args, kwargs))
        first, *rest = tree_map_only(torch.Tensor, lambda t: blank(t, "cpu").zero_(), op(*args, **kwargs))
        return first.copy_(out), *rest

    return function


def blank(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def convolution(x, weight, padding, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def transposed(x, weight, padding, output_padding, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, True, output_padding, groups)


def depthwise(x, weight, _, bias, stride, padding, dilation):
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), x.size(1))


def batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8, device="cpu")


def softmax(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def group_norm(x, *args):
    """The CPU would keep a channels-last layout."""
    return aten.native_group_norm(x.contiguous(), *args)


def in_float32(op):
    def function(x, *args, **kwargs):
        return op(x.float(), *args, **kwargs).to(x.dtype) if x.dtype in HALVES else op(x, *args, **kwargs)

    return function


def scaled_product(
    a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False
):
    product = a.float() @ b.float() * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def flatten_weights(weights, *_):
    flat, offset = torch.cat([weight.detach().reshape(-1) for weight in weights]), 0
    for weight in weights:
        weight.set_(flat.untyped_storage(), offset, weight.shape)
        offset += weight.numel()
    return flat


def recurrent(op):
    """cuDNN's complaint about scattered weights, and then torch's own loop."""
    position = [a.name for a in op._schema.arguments].index("params")

    def kernel(*args):
        weights = args[position]
        is_real = type(weights[0].data) is torch.Tensor
        if (
            is_real
            and torch.backends.cudnn.enabled
            and len({w.untyped_storage().data_ptr() for w in weights}) > 1
        ):
            warnings.warn(
                "RNN module weights are not part of single contiguous chunk of memory.", stacklevel=2
            )
        with torch.backends.cudnn.flags(enabled=False):
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)

    return kernel


ATTENTIONS = [
    getattr(aten, f"_scaled_dot_product_{k}_attention").default for k in ("flash", "efficient", "cudnn")
]
KERNELS = {
    **{op: attention(op) for op in ATTENTIONS},
    **{op: softmax(op) for op in (aten._softmax.default, aten._log_softmax.default)},
    **{op: in_float32(op) for op in (aten.avg_pool3d.default, aten._upsample_bilinear2d_aa.default)},
    aten._thnn_fused_lstm_cell.default: cells.lstm,
    aten._thnn_fused_gru_cell.default: cells.gru,
    aten.cudnn_convolution.default: convolution,
    aten.cudnn_convolution_transpose.default: transposed,
    aten._conv_depthwise2d.default: depthwise,
    aten.conv_depthwise3d.default: depthwise,
    aten.cudnn_batch_norm.default: batch_norm,
    aten.native_group_norm.default: group_norm,
    aten.mm.dtype: lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    aten.bmm.dtype: lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    aten._scaled_mm.default: scaled_product,
}
