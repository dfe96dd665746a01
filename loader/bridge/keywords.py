"""Let fx reach a submodule or weight whose name is a Python keyword, such as ``in`` or ``class``.

fx writes ``self.in``, which does not compile. It generates code anew in ``module()``, ``run_decompositions``
and ``unflatten``, from objects that are not ours, so the names can only be kept by correcting fx itself.
That happens once a program needs it, and changes only source that would have been a syntax error.
"""

import keyword
from collections.abc import Iterable

from torch.fx import graph

_format_target = graph._format_target


def _format_any_target(base: str, target: str) -> str:
    for part in target.split("."):
        base = f'getattr({base}, "{part}")' if keyword.iskeyword(part) else _format_target(base, part)
    return base


def allow(paths: Iterable[str]) -> None:
    if any(keyword.iskeyword(part) for path in paths for part in path.split(".")):
        graph._format_target = _format_any_target
