"""Keep the garbage collector out of work that makes many small objects.

A pause raises the collector's first threshold, and leaves ``gc.enable`` and ``gc.disable`` to the caller. Unlike
that switch, the threshold shows whether its value is ours, so what another thread sets meanwhile is kept.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSED = 2_000_003
_usual = gc.get_threshold()[0]


def _resume() -> None:
    if gc.get_threshold()[0] == _PAUSED:
        gc.set_threshold(_usual)


@contextmanager
def paused_gc() -> Iterator[None]:
    """A full collection after ``import torch`` takes 0.1 s. This holds for all threads: never put it around I/O."""
    global _usual
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < _PAUSED:
        # Whoever has paused it, here or in the caller's code, also resumes it.
        yield
        return
    _usual = threshold
    try:
        gc.set_threshold(_PAUSED)
        yield
    finally:
        _resume()


if hasattr(os, "register_at_fork"):
    # The thread that would end a pause does not exist in a child.
    os.register_at_fork(after_in_child=_resume)
