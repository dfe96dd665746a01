"""Which call targets a file may name without ``trusted=``."""

import re
from collections.abc import Collection

from loader.errors import Option, UntrustedError, bullets
from loader.records import Operator, Program, arguments, graphs

STRUCTURAL = ("placeholder", "get_attr")


def _under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]


# Python functions that export leaves in graphs. No other function can be named, trusted or not.
FUNCTIONS = frozenset(
    _under("operator", "getitem add sub mul truediv floordiv mod pow neg pos abs lshift rshift")
    + _under("operator", "eq ne lt le gt ge and_ or_ xor not_")
    + _under("math", "ceil floor trunc")
    + _under("builtins", "round")
    + _under("torch", "sym_int sym_float sym_ite sym_max sym_min sym_not sym_sqrt sym_sum")
    + _under("torch", "_sym_sqrt _sym_cos _sym_cosh _sym_sin _sym_sinh _sym_tan _sym_tanh _sym_log2")
    + _under("torch", "_sym_asin _sym_acos _sym_atan")
    + _under("symbolic", "cast_symbool_to_symint_guardless")
    + _under("functorch", "lazy_load_decompositions _vmap_increment_nesting _vmap_decrement_nesting")
    + _under("functorch", "_add_batch_dim _remove_batch_dim _make_dual _unpack_dual _unwrap_for_grad")
    + _under("functorch", "_jvp_increment_nesting _jvp_decrement_nesting _enter_dual_level _exit_dual_level")
)
# Higher-order operators that run nothing but their subgraphs and the operators passed to them.
_HIGHER_ORDER = frozenset(
    _under("higher_order", "cond switch while_loop map_impl scan associative_scan flex_attention out_dtype")
    + _under("higher_order", "wrap_with_set_grad_enabled wrap_with_autocast wrap hints_wrapper strict_mode")
    + _under("higher_order", "invoke_subgraph auto_functionalized auto_functionalized_v2 with_effects")
)
_NAMESPACES = ("aten", "prims", "quantized_decomposed", "torch_nn", "torch_attn")
_OTHERS = ("export.access_subclass_inner_tensor.default",)
# Operators of those namespaces that reach beyond their tensors: files, output, global state,
# raw storage and autograd's engine. Loading also refuses those that exist only in TorchScript.
_REFUSED = re.compile(
    r"""from_file | save | load | _?print | warn | format
    | \w*seed | set_grad_enabled | \w*_rng_state | record_stream | \w*_plan_cache\w* | \w*autocast_(en|dis)abled
    | _reinterpret_tensor | resize_storage_bytes_ | _?backward | _test_\w* | _foobar
    | _?cudnn_init_dropout_state | _nested_view_from_buffer\w*""",
    re.VERBOSE,
)
TARGET = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*){1,2}", re.ASCII)


def targets(program: Program) -> set[str]:
    """Everything that the program calls, including operators passed as arguments."""
    found: set[str] = set()
    for graph in graphs(program.graph):
        for node in graph.nodes:
            found.add(node.op)
            if node.op.startswith("higher_order."):
                found.update(arg.name for arg in arguments(node) if type(arg) is Operator)
    return found.difference(STRUCTURAL)


def is_trusted(target: str, trusted: Collection[str]) -> bool:
    """Whether ``trusted`` names the overload, its operator or its namespace."""
    parts = target.split(".")
    spellings = {name.replace("::", ".").removeprefix("torch.ops.") for name in trusted}
    return any(".".join(parts[:count]) in spellings for count in (1, 2, 3))


def is_allowed(target: str) -> bool:
    if target in FUNCTIONS or target in _HIGHER_ORDER or target in _OTHERS:
        return True
    namespace, name, *overload = target.split(".")
    raw = any("Storage" in part for part in overload)
    return namespace in _NAMESPACES and len(overload) == 1 and not raw and not _REFUSED.fullmatch(name)


def untrusted(names: Collection[str]) -> UntrustedError:
    return UntrustedError(
        f"The program calls operators that are refused by default:{bullets(sorted(names))}\n"
        "If you trust the file, import the libraries that register them and pass ",
        Option("trusted", sorted(names)),
        ".",
    )
