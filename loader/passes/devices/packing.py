"""The rule for quantized and sparse weights that each backend packs in its own way.

Another backend may have the same operator, and would read the same bytes as other numbers.
"""

import re

from loader.passes.calls import packet
from loader.passes.devices.mapping import kind
from loader.passes.editing import Editor
from loader.records import Items, Node, Text, WrapperInfo

PACKED = frozenset(
    """_weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros
    _dyn_quant_matmul_4bit _mixed_dtypes_linear _cslt_sparse_mm _sparse_semi_structured_linear
    _sparse_semi_structured_mm _sparse_semi_structured_addmm""".split()
)
NOTE = "loader.packed_for"
"""The key in such a node's custom metadata under which a save notes the packing."""
# Tensor subclasses of torch and torchao that hold such weights, and hide the operator from the graph.
_PACKED_CLASSES = (
    r"TilePacked|TensorCoreTiled|Preshuffled|Marlin|Int4(Opaque|CPU|XPU|PlainInt32)|SemiStructured"
)
_REMEDY = "quantize the model on the target, and export it there"


def _noted(editor: Editor, node: Node) -> str | None:
    custom = None if node.origin is None else editor.job.program.origins[node.origin].custom
    if not isinstance(custom, Items) or custom.kind != "dict":
        return None
    note = dict(zip(custom.items[::2], custom.items[1::2], strict=True)).get(Text(NOTE))
    return note.value if isinstance(note, Text) else None


def report_foreign_packing(editor: Editor) -> None:
    job = editor.job

    def check(what: str, device: str, noted: str | None) -> None:
        target = job.target(device)
        if target == "meta":
            return
        if job.changes_type(device):
            job.block(f"{what} packed for {kind(device)}, which {kind(target)} would misread: {_REMEDY}")
        elif noted and (here := job.catalog.packing(target)) not in (None, noted):
            job.block(f"{what} packed for {noted}, which {here} would misread: {_REMEDY}")

    def visit(node: Node) -> Node:
        if info := editor.deciding(node):
            check(f"{node.op} takes weights", info.device, _noted(editor, node))
        return node

    editor.rewrite(visit, lambda op: packet(op) in PACKED)
    if editor.is_root:
        for value in job.program.values:
            if type(value) is WrapperInfo and re.search(_PACKED_CLASSES, value.cls):
                check(f"{value.cls} holds weights", value.outer.device, None)
