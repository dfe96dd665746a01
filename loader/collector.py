"""Keep the garbage collector out of work that makes many small objects.

A pause raises the collector's first threshold, and leaves ``gc.enable`` and ``gc.disable`` to the caller. Unlike
that switch, the threshold shows whether its value is ours, so what another thread sets meanwhile is kept.
"""

import functools
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PAUSED = 2_000_003
_usual = gc.get_threshold()[0]
_thread_wants_pause = ContextVar("loader_pause", default=False)


@functools.cache
def _promote_imports() -> None:
    """The first pause is that of our imports, whose objects stay. Move them to the oldest generation unexamined.

    Only once, since garbage that is moved along waits for a full collection. What the caller has frozen stays so.
    """
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()


def _apply(pause: bool) -> None:
    global _usual
    threshold = gc.get_threshold()[0]
    if pause and 0 < threshold < _PAUSED:
        _usual = threshold
        gc.set_threshold(_PAUSED)
    elif not pause and threshold == _PAUSED:
        _promote_imports()
        gc.set_threshold(_usual)


@contextmanager
def _setting(pause: bool) -> Iterator[None]:
    """Each thread's outermost block ends by resuming, so no order of threads leaves the collector paused."""
    outer = _thread_wants_pause.get()
    try:
        _thread_wants_pause.set(pause)
        _apply(pause)
        yield
    finally:
        _thread_wants_pause.set(outer)
        _apply(outer)


@contextmanager
def paused_gc() -> Iterator[None]:
    """A full collection after ``import torch`` takes 0.1 s, and many short pauses would still bring one on."""
    with _setting(pause=True):
        yield


@contextmanager
def running_gc() -> Iterator[None]:
    """Lift a pause, which holds for all threads, around a transfer or a wait."""
    with _setting(pause=False):
        yield


if hasattr(os, "register_at_fork"):
    # The thread that would end a pause does not exist in a child.
    os.register_at_fork(after_in_child=lambda: _apply(pause=False))
