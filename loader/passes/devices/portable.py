"""Operators of one vendor, written with operators that every device has.

Each function emits the equivalent of a call, and returns its results in order. Those that are left
out or None belong to the vendor's backward pass, and have no equivalent.
"""

from collections.abc import Callable, Sequence
from typing import Any

from loader.passes.calls import BoundCall, aten, packet
from loader.passes.devices.mapping import kind
from loader.passes.editing import Editor
from loader.records import Arg, Device, Expr, Items, Named

Results = Sequence[str | None]
_RNN_MODES: dict[Arg, str] = {0: "rnn_relu", 1: "rnn_tanh", 2: "lstm", 3: "gru"}


def _items(editor: Editor, group: str, count: int) -> list[str]:
    return [editor.emit("operator.getitem", group, index) for index in range(count)]


def _attention(editor: Editor, call: BoundCall) -> Results:
    emit = editor.emit
    query, key, causal = call["query"], call["key"], call["is_causal"]
    mask = call.first("attn_bias", "attn_mask")
    q, k = editor.info(query), editor.info(key)
    if not (q and k and len(q.sizes) == len(k.sizes) >= 3):
        return []
    # Flash attention aligns a causal mask with the last query, and the others with the first.
    from_end = packet(call.op) == "_scaled_dot_product_flash_attention" and q.sizes[-2] != k.sizes[-2]
    if causal and (mask is not None or from_end):
        rows, columns = (emit("sym_size.int", tensor, len(q.sizes) - 2) for tensor in (query, key))
        full = emit("ones", [rows, columns], dtype=Named("bool"), device=Device(q.device))
        allowed = emit("tril", full, emit("operator.sub", columns, rows) if from_end else 0)
        mask = allowed if mask is None else emit("where.ScalarOther", allowed, mask, Named("-inf"))
        causal = False
    grouped = q.sizes[-3] != k.sizes[-3]
    args = query, key, call["value"], mask, call["dropout_p"], causal
    return [emit("scaled_dot_product_attention", *args, scale=call["scale"], enable_gqa=grouped)]


def _convolution(editor: Editor, call: BoundCall) -> Results:
    emit, name = editor.emit, packet(call.op)
    geometry = call["stride"], call["padding"], call["dilation"] or [1]
    transposition = "transpose" in name, call["output_padding"] or [0]
    groups = call["groups"] or 1
    if "groups" not in call and "depthwise" in name:
        groups = emit("sym_size.int", call["self"], 1)
    result = emit(
        "convolution", call["self"], call["weight"], call["bias"], *geometry, *transposition, groups
    )
    if "z" in call:
        result = emit("add.Tensor", result, call["z"], alpha=1 if call["alpha"] is None else call["alpha"])
    return [emit("relu", result) if name.endswith("relu") else result]


def _batch_norm(editor: Editor, call: BoundCall) -> Results:
    return _items(editor, editor.emit("native_batch_norm", *(arg for _, arg in call)), 3)


def _rnn(editor: Editor, call: BoundCall) -> Results:
    mode, weights, sizes = _RNN_MODES.get(call["mode"]), call["weight"], call["batch_sizes"]
    if not mode or not isinstance(weights, Items) or sizes != Items(()):
        return []
    biased = call["weight_stride0"] in (4, 5)
    state = [call["hx"], call["cx"]] if mode == "lstm" else call["hx"]
    options = (call[name] for name in ("num_layers", "dropout", "train", "bidirectional", "batch_first"))
    layer = editor.emit(f"{mode}.input", call["input"], state, weights, biased, *options)
    return _items(editor, layer, 3 if mode == "lstm" else 2)


def _mkldnn_lstm_layer(editor: Editor, call: BoundCall) -> Results:
    emit = editor.emit

    def ordered(sequence: Arg) -> Arg:
        return emit("flip", sequence, [0]) if call["reverse"] else sequence

    states = [call["hx_"], call["cx_"]]
    layered = [emit("reshape", state, [1, -1, call["hidden_size"]]) for state in states]
    weights = [call[f"weight{i}"] for i in range(4 if call["has_biases"] else 2)]
    # One layer in one direction, with no dropout. The kernel takes time first, whatever batch_first says.
    options = call["has_biases"], 1, 0.0, False, False, False
    output, *finals = _items(
        editor, emit("lstm.input", ordered(call["input"]), layered, weights, *options), 3
    )
    reshaped = [emit("reshape_as", new, old) for new, old in zip(finals, states, strict=True)]
    return [str(ordered(output)), *reshaped]


def _gates(editor: Editor, call: BoundCall, side: str) -> Arg:
    gates, bias = call[f"{side}_gates"], call[f"{side}_bias"]
    return gates if bias is None else editor.emit("add.Tensor", gates, bias)


def _lstm_cell(editor: Editor, call: BoundCall) -> Results:
    emit = editor.emit
    gates = emit("add.Tensor", _gates(editor, call, "input"), _gates(editor, call, "hidden"))
    enter, forget, candidate, leave = _items(editor, emit("chunk", gates, 4, 1), 4)
    kept = emit("mul.Tensor", emit("sigmoid", forget), call["cx"])
    cell = emit("add.Tensor", kept, emit("mul.Tensor", emit("sigmoid", enter), emit("tanh", candidate)))
    return [emit("mul.Tensor", emit("sigmoid", leave), emit("tanh", cell)), cell]


def _gru_cell(editor: Editor, call: BoundCall) -> Results:
    emit = editor.emit
    x, h = (
        _items(editor, emit("chunk", _gates(editor, call, side), 3, 1), 3) for side in ("input", "hidden")
    )
    reset, update = (emit("sigmoid", emit("add.Tensor", x[i], h[i])) for i in (0, 1))
    new = emit("tanh", emit("add.Tensor", x[2], emit("mul.Tensor", reset, h[2])))
    return [emit("add.Tensor", new, emit("mul.Tensor", update, emit("sub.Tensor", call["hx"], new)))]


def _widened_product(editor: Editor, call: BoundCall) -> Results:
    tensors = [editor.emit("_to_copy", arg, dtype=call["out_dtype"]) for p, arg in call if p.type == "Tensor"]
    scales: dict[str, Any] = {name: call[name] for name in ("beta", "alpha") if name in call}
    return [editor.emit(packet(call.op), *tensors, **scales)]


def _widened_softmax(editor: Editor, call: BoundCall) -> Results:
    wide = editor.emit("_to_copy", call["self"], dtype=Named("float32"))
    return [editor.emit(packet(call.op), wide, call["dim"], False)]


def _dropout(editor: Editor, call: BoundCall) -> Results:
    keep = call["p"]
    if not isinstance(keep, float) or call["generator"] is not None:
        return []
    output, mask = _items(editor, editor.emit("native_dropout", call["self"], 1 - keep, True), 2)
    return [output, editor.emit("_to_copy", mask, dtype=Named("uint8"))]


def _grid_sampler(editor: Editor, call: BoundCall) -> Results:
    return [editor.emit("grid_sampler_2d", call["self"], call["grid"], 0, 0, True)]


def _affine_grid(editor: Editor, call: BoundCall) -> Results:
    return [editor.emit("affine_grid_generator", call["theta"], [call[size] for size in "NCHW"], True)]


def _add_relu(editor: Editor, call: BoundCall) -> Results:
    return [editor.emit("relu", editor.emit("add.Tensor", call["self"], call["other"], alpha=call["alpha"]))]


def _integer_product(editor: Editor, call: BoundCall) -> Results:
    """cuBLAS wants over 16 rows, other sizes in eights, and a row-major times a column-major matrix."""
    emit, left, right = editor.emit, call["self"], call["mat2"]
    a, b = editor.info(left), editor.info(right)
    if not a or not b or a.dtype != "int8" or len(a.sizes) != 2 or len(b.sizes) != 2:
        return []
    if not editor.job.catalog.has_kernel(call.op, kind(editor.job.target(a.device)), "strided"):
        return []

    def size(tensor: Arg, recorded: Expr, dim: int) -> Arg:
        return recorded if isinstance(recorded, int) else emit("sym_size.int", tensor, dim)

    def to_eights(count: Arg) -> Arg:
        return -count % 8 if isinstance(count, int) else emit("operator.mod", emit("operator.neg", count), 8)

    def padded(matrix: Arg, rows: Arg, columns: Arg) -> Arg:
        return emit(
            "contiguous",
            emit("constant_pad_nd", matrix, [0, columns, 0, rows]) if rows or columns else matrix,
        )

    rows, columns = size(left, a.sizes[0], 0), size(right, b.sizes[1], 1)
    more_rows = max(17 - rows, 0) if isinstance(rows, int) else 17
    more_inner = to_eights(size(left, a.sizes[1], 1))
    transposed = padded(emit("t", right), to_eights(columns), more_inner)
    product = emit("_int_mm", padded(left, more_rows, more_inner), emit("t", transposed))
    return [
        emit("contiguous", emit("slice.Tensor", emit("slice.Tensor", product, 0, 0, rows), 1, 0, columns))
    ]


def _scaled_product(editor: Editor, call: BoundCall) -> Results:
    """For scales by tensor, row or column. Those by block, and a float8 result, are the kernel's own."""
    emit, result, left = editor.emit, editor.info(call.node.name), editor.info(call["self"])
    scales = [editor.info(call[name]) for name in ("scale_a", "scale_b")]
    plain = all(s and s.dtype == "float32" and (len(s.sizes) < 2 or 1 in s.sizes) for s in scales)
    if not result or not left or not plain or "float8" in result.dtype or "float8" not in left.dtype:
        return []
    product = emit("mm", *(emit("_to_copy", call[name], dtype=Named("float32")) for name in ("self", "mat2")))
    product = emit("mul.Tensor", emit("mul.Tensor", product, call["scale_a"]), call["scale_b"])
    if call["bias"] is not None:
        product = emit("add.Tensor", product, call["bias"])
    return [emit("to.dtype", product, Named(result.dtype))]


Equivalent = Callable[[Editor, BoundCall], Results]


_SDPA = "_scaled_dot_product_"
_CUDA_CONVOLUTIONS = """cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu
    miopen_convolution miopen_convolution_transpose miopen_convolution_relu miopen_convolution_add_relu
    miopen_depthwise_convolution _conv_depthwise2d conv_depthwise3d"""
# The device type that takes these operators as any trace has them, and their equivalent elsewhere.
_ROWS: list[tuple[str, Equivalent, str]] = [
    ("cuda", _attention, f"{_SDPA}flash_attention {_SDPA}efficient_attention {_SDPA}cudnn_attention"),
    ("cpu", _attention, f"{_SDPA}flash_attention_for_cpu"),
    ("mps", _attention, f"{_SDPA}attention_math_for_mps"),
    ("xpu", _attention, f"{_SDPA}fused_attention_overrideable"),
    ("cuda", _convolution, _CUDA_CONVOLUTIONS),
    ("cpu", _convolution, "mkldnn_convolution slow_conv3d_forward slow_conv3d"),
    ("mps", _convolution, "_mps_convolution _mps_convolution_transpose"),
    ("cuda", _batch_norm, "cudnn_batch_norm miopen_batch_norm"),
    ("cuda", _rnn, "_cudnn_rnn miopen_rnn"),
    ("cpu", _mkldnn_lstm_layer, "mkldnn_rnn_layer"),
    ("cuda", _lstm_cell, "_thnn_fused_lstm_cell"),
    ("cuda", _gru_cell, "_thnn_fused_gru_cell"),
    ("cuda", _widened_product, "mm.dtype bmm.dtype addmm.dtype baddbmm.dtype"),
    ("cuda", _widened_softmax, "_softmax _log_softmax"),
    ("cuda", _dropout, "_fused_dropout"),
    ("cuda", _grid_sampler, "cudnn_grid_sampler"),
    ("cuda", _affine_grid, "cudnn_affine_grid_generator"),
    ("cpu", _add_relu, "_add_relu.Tensor"),
    ("cpu", _integer_product, "_int_mm"),
    ("", _scaled_product, "_scaled_mm"),
]
EQUIVALENTS = {aten(name): (home, equivalent) for home, equivalent, names in _ROWS for name in names.split()}
