"""What a loaded program must know of the transforms and tracers that may be running it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch._C import _functorch as functorch
from torch._guards import detect_fake_mode
from torch.fx import _symbolic_trace

T = TypeVar("T")


def is_transforming() -> bool:
    """Whether the caller is inside ``vmap``, ``grad`` or their like."""
    return not torch.compiler.is_compiling() and functorch.peek_interpreter_stack() is not None


def is_symbolic_trace() -> bool:
    """Whether the arguments may be fx proxies, which have no shapes to check."""
    return not torch.compiler.is_compiling() and _symbolic_trace.is_fx_symbolic_tracing()


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor has an address and values, unlike a fake, batched, sparse or wrapped one."""
    if torch.compiler.is_compiling() or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return (
        tensor.layout == torch.strided
        and not tensor.is_meta
        and not functorch.is_functorch_wrapped_tensor(tensor)
    )


def constant_for_compilers(function: Callable[[], T]) -> Callable[[], T]:
    """``torch.compiler.assume_constant_result``, without its import of dynamo."""

    def constant() -> T:
        return function()

    constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return constant


def call_with_meta(op: Any, arg: Any, user: torch.fx.Node, **kwargs: Any) -> torch.fx.Node:
    """A new call on behalf of ``user``, with the metadata that torch's passes expect."""
    node = user.graph.call_function(op, (arg,), kwargs)
    with detect_fake_mode(user.meta["val"]) or nullcontext():
        value = op(arg.meta["val"] if isinstance(arg, torch.fx.Node) else arg, **kwargs)
    node.meta.update(val=value, nn_module_stack=user.meta.get("nn_module_stack", {}))
    return node


class Unwinding:
    """vmap and jvp appear in a graph as separate calls that enter and leave them.

    If a call fails in between, leave the transform: it would otherwise apply to the rest of the thread.
    """

    def __enter__(self) -> None:
        self._depth = 0 if torch.compiler.is_compiling() else functorch.get_dynamic_layer_stack_depth()

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure is None or torch.compiler.is_compiling():
            return
        # torch has a function for this, which pops one level too many in 2.11.
        while functorch.get_dynamic_layer_stack_depth() > self._depth:
            is_vmap = functorch.peek_interpreter_stack().key() == functorch.TransformType.Vmap
            (functorch._vmap_decrement_nesting if is_vmap else functorch._jvp_decrement_nesting)()
