"""Give every contender the same start."""

import mmap

PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


def wake_memory(size):
    """A virtual machine's idle memory goes back to its host, and whoever touches it next waits a second per GiB."""
    with mmap.mmap(-1, size + 2**28, **PRIVATE) as block:
        if hasattr(mmap, "MADV_HUGEPAGE"):
            block.madvise(mmap.MADV_HUGEPAGE)
        block[:: mmap.PAGESIZE] = bytes(-(-len(block) // mmap.PAGESIZE))
