"""A progress bar with the time left, on standard error."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dask.callbacks import Callback


@contextmanager
def progress_bar(show: bool | None, label: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a call that takes `advance`, `completed` or `total`. `show=None` shows the bar on a terminal only."""
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda **_: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=show is None, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda **change: bar.update(task, **change)


@contextmanager
def task_progress(show: bool | None, label: str) -> Iterator[None]:
    """A bar over the tasks of whatever Dask computes in this process meanwhile."""
    with progress_bar(show, label, None) as update:

        def count(key: Any, result: Any, graph: Any, state: Any, worker: Any) -> None:
            done = len(state["finished"])
            update(
                completed=done, total=done + sum(len(state[name]) for name in ("ready", "waiting", "running"))
            )

        with Callback(posttask=count):
            yield
