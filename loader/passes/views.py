"""The operators that return a view of their first operand, by the names that ``packet`` gives."""

RESHAPES = frozenset("view _unsafe_view squeeze unsqueeze alias".split())
"""All of the elements, in the same order."""
TRANSPOSES = frozenset("permute t transpose".split())
"""All of the elements, in another order."""

OF_ANY_STRIDES = TRANSPOSES.union(
    """numpy_T mT swapaxes swapdims movedim moveaxis squeeze unsqueeze alias expand broadcast_to slice select
    diagonal unfold""".split()
)
"""They take one tensor, and give the same elements however it is laid out."""

VIEWS = OF_ANY_STRIDES.union(RESHAPES, "view_as expand_as unflatten as_strided".split())
"""They never copy, and read no values."""

MAYBE_VIEWS = VIEWS.union("reshape reshape_as flatten ravel contiguous narrow detach".split())
"""Also those that copy for some strides, read an index from a tensor, or cut off gradients."""

LISTS_OF_VIEWS = frozenset("split split_with_sizes chunk unbind".split())
