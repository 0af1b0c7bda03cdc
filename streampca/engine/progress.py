"""The progress bar."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from streampca.engine.scheduler import Advance

# The name of a reduction that reads only a fraction of the data, and so is not counted as a pass.
WARM_START = "warm start"


@contextmanager
def progress_bar(show: bool | None, label: str, total: int | None) -> Iterator[Advance]:
    """Show a bar with the time left on standard error. With `show=None`, only on a terminal."""
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda **_: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=show is None, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda **change: bar.update(task, **change)


def expect(passes: int, nbytes: int) -> None:
    """Say that about so many passes, of `nbytes` decoded bytes each, have yet to start."""
