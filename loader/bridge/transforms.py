"""vmap appears in a graph as separate calls that enter and leave it."""

import torch


class Unwinding:
    """If a call fails in between, leave the transform: it would otherwise apply to the rest of the thread."""

    def __enter__(self) -> None:
        self._depth = (
            0 if torch.compiler.is_compiling() else torch._C._functorch.get_dynamic_layer_stack_depth()
        )

    def __exit__(self, failure: type | None, *_: object) -> None:
        if failure is not None and not torch.compiler.is_compiling():
            torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(self._depth)
