"""A progress bar with the time left, on standard error."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def _shown(show: bool | None) -> bool:
    return sys.stderr.isatty() if show is None else show


@contextmanager
def progress_bar(show: bool | None, label: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a call that takes `advance`, `completed` or `total`. `show=None` means on a terminal only."""
    if not _shown(show):
        yield lambda **_: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=show is None, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda **change: bar.update(task, **change)


def progress_topic(client: Any) -> str:
    return f"streampca-{client.id}"


@contextmanager
def cluster_progress(client: Any, show: bool | None, label: str) -> Iterator[None]:
    """A bar over the loads that workers report meanwhile. A task that runs twice counts once."""
    if not _shown(show):
        yield
        return
    totals: dict[str, int] = {}
    done: dict[tuple[str, int], int] = {}
    with progress_bar(show, label, None) as update:

        def count(event: tuple[float, Any]) -> None:
            name, totals[name], first, loads = event[1]
            update(advance=loads - done.get((name, first), 0), total=sum(totals.values()))
            done[name, first] = loads

        client.subscribe_topic(progress_topic(client), count)
        try:
            yield
            update(completed=1, total=1)  # the last reports may still be on their way
        finally:
            if client.status == "running":
                client.unsubscribe_topic(progress_topic(client))
