"""vmap and jvp appear in a graph as separate calls that enter and leave them."""

import torch
from torch._C import _functorch as functorch


class Unwinding:
    """If a call fails in between, leave the transform: it would otherwise apply to the rest of the thread."""

    def __enter__(self) -> None:
        self._depth = 0 if torch.compiler.is_compiling() else functorch.get_dynamic_layer_stack_depth()

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure is None or torch.compiler.is_compiling():
            return
        # torch has a function for this, which pops one level too many in 2.11.
        while functorch.get_dynamic_layer_stack_depth() > self._depth:
            is_vmap = functorch.peek_interpreter_stack().key() == functorch.TransformType.Vmap
            (functorch._vmap_decrement_nesting if is_vmap else functorch._jvp_decrement_nesting)()
