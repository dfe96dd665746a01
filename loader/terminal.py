"""Progress: the count of bytes, and its bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from loader.errors import UsageError

Progress = bool | Callable[[int, int], object] | None
Tally = Callable[[int], None]


@contextmanager
def tallying(progress: Progress, total: int, label: str) -> Iterator[Tally]:
    """Turn the ``progress=`` argument into a function that takes each further count of bytes."""
    if progress is True:
        with progress_bar(label) as bar, tallying(bar, total, label) as tally:
            yield tally
        return
    if progress and not callable(progress):
        raise UsageError("progress= takes True, or a function of the bytes done and the bytes in all.")
    done = 0

    def add(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    yield add


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], object] | None]:
    """A bar on standard error if that is a terminal, and otherwise nothing."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = label, progress.BarColumn(), progress.DownloadColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
