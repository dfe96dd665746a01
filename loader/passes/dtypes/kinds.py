"""How operators behave in half precision. An operator that is not listed here is computed in float32."""

from loader.passes.calls import BoundCall, packet


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


HEAVY = _names(
    """mm bmm addmm baddbmm addbmm mv addmv matmul linalg_matmul linear bilinear einsum tensordot
    linalg_multi_dot _addmm_activation _grouped_mm convolution _convolution convolution_backward
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cudnn_convolution
    embedding_bag _embedding_bag _embedding_bag_forward_only
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable
    _scaled_dot_product_attention_math_for_mps _native_multi_head_attention _transformer_encoder_layer_fwd"""
)
"""Narrow, whatever their operands are. Their kernels accumulate in float32."""

BATCH_NORMS = _names(
    """batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _native_batch_norm_legit_functional cudnn_batch_norm miopen_batch_norm"""
)
NORMS = BATCH_NORMS | _names("layer_norm group_norm instance_norm rms_norm")
FUSED = NORMS | _names(
    """softmax _softmax _safe_softmax relu relu6 gelu silu mish elu selu celu leaky_relu prelu _prelu_kernel
    hardswish hardsigmoid glu tanh sigmoid erf dropout native_dropout feature_dropout max_pool1d max_pool2d
    max_pool3d max_pool2d_with_indices max_pool3d_with_indices avg_pool1d avg_pool2d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d normal uniform bernoulli"""
)
"""As wide as their widest operand. Their kernels compute in float32 and round once."""

PROMOTING = _names("add sub mul div true_divide")
"""These take operands of several dtypes."""
CLAMPS = _names("clamp clamp_min clamp_max clip hardtanh")
COMPARISONS = _names("eq ne lt le gt ge")
FILLS = _names(
    "where masked_fill index_fill fill full full_like new_full scalar_tensor scatter constant_pad_nd pad"
)
"""Their scalar becomes an element of the result."""
PLAIN = (
    PROMOTING
    | CLAMPS
    | COMPARISONS
    | _names(
        """where masked_fill rsub neg abs sign maximum minimum isnan isinf isfinite isneginf isposinf any all
        logical_not amax amin max min argmax argmin sort argsort topk clone lift_fresh_copy embedding gather
        index _unsafe_index index_select masked_select take_along_dim repeat repeat_interleave tile flip roll
        tril triu constant_pad_nd pad pixel_shuffle pixel_unshuffle im2col nonzero zero squeeze
        unsqueeze t transpose as_strided detach resize resize_as set"""
    )
)
"""Exact, or rounded once: as wide as their widest operand, unless a scalar needs more range."""

JOINS = _names("cat concat concatenate stack hstack vstack")
"""As narrow as their narrowest operand, which may be a whole cache."""
UPDATES = _names(
    """copy fill index_put _unsafe_index_put index_copy index_fill scatter masked_scatter slice_scatter
    select_scatter diagonal_scatter as_strided_scatter as_strided_copy"""
)
"""In the precision of the tensor that they update."""
RANDOM = _names("rand randn rand_like randn_like")
"""Drawn in the new dtype, since rounding would take a uniform number to 1."""

CASTS = _names("to _to_copy type_as prims.convert_element_type")
QUERIES = _names(
    """sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous is_same_size item
    _local_scalar_dense is_nonzero _assert_async _assert_tensor_metadata"""
)
"""These take a tensor of any dtype, and return none."""
PERIODIC = _names("sin cos tan polar")
"""A small relative error in a large angle is a large error in the result."""
BIT_VIEWS = ("aten.view.dtype", "aten.view_copy.dtype", "prims.view_of_dtype.default")

_FIXED = (
    "float_power",
    "chalf",
    "_flash_attention_",
    "_efficient_attention_",
    "_cudnn_attention_",
    "_scaled_mm",
    "_scaled_grouped_mm",
    "_weight_int",
    "_cslt_",
    "_sparse_semi_",
    "_dyn_quant",
    "fbgemm_",
    "_fused_moving_avg",
    "fused_moving_avg",
)
_REGIONS = _names(
    """wrap wrap_with_set_grad_enabled wrap_with_autocast hints_wrapper strict_mode cond switch while_loop
    scan map_impl associative_scan invoke_subgraph"""
)


def name_of(op: str) -> str:
    """The same for an operator's overloads, and for its form that works in place."""
    return packet(op).removesuffix("_")


def is_region(op: str) -> bool:
    """Whether it does nothing with its operands but to hand them to its subgraphs."""
    return op.startswith("higher_order.") and op.removeprefix("higher_order.") in _REGIONS


def is_fixed(call: BoundCall) -> bool:
    """Whether the call keeps its recorded dtypes, because nothing says which others it takes."""
    op = call.node.op
    if op.startswith("higher_order."):
        return not is_region(op)
    if call.schema is None:
        return False
    return not op.startswith(("aten.", "prims.")) or "quantize" in op or packet(op).startswith(_FIXED)


def takes_halves(name: str) -> bool:
    return any(name in kind for kind in (HEAVY, FUSED, PLAIN, JOINS, UPDATES, RANDOM))
