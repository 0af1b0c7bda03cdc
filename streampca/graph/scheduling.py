"""Options for Dask's local schedulers, passed as arguments since Dask's settings are process-wide."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import dask.multiprocessing
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.system import CPU_COUNT

# The number of threads, and the callbacks, of the call that this thread is in.
_lanes: ContextVar[tuple[int, tuple[Any, ...]]] = ContextVar("lanes", default=(0, ()))
_callbacks_in_use = threading.Lock()


def _count_task(
    update: Callable[..., None], key: Any, result: Any, graph: Any, state: Any, worker: Any
) -> None:
    done = len(state["finished"])
    update(completed=done, total=done + sum(len(state[name]) for name in ("ready", "waiting", "running")))


@contextmanager
def local_lanes(count: int, update: Callable[..., None]) -> Iterator[None]:
    """Have `own_threads` use `count` threads, and report finished tasks to a progress bar's `update`."""
    posttask = None, None, None, partial(_count_task, update), None
    token = _lanes.set((count, (posttask,)))
    try:
        yield
    finally:
        _lanes.reset(token)


def local_threads() -> int:
    """How many threads `own_threads` starts."""
    return _lanes.get()[0] or int(dask.config.get("num_workers", None) or CPU_COUNT)


@contextmanager
def registered_callbacks() -> Iterator[list[Any]]:
    """The user's Dask callbacks, such as a profiler, which serve one scheduler at a time.

    A scheduler that is given none unregisters them while it runs, and two that overlap lose them for good.
    """
    free = _callbacks_in_use.acquire(blocking=False)
    try:
        yield list(Callback.active) if free else []
    finally:
        if free:
            _callbacks_in_use.release()


@contextmanager
def own_threads(arrays: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """Scheduler options under which no thread is still at work when a failure is cleaned up."""
    get = get_scheduler(collections=arrays)
    if hasattr(get, "__self__"):  # a cluster's client
        yield {}
        return
    with registered_callbacks() as registered:
        options: dict[str, Any] = {"callbacks": [*registered, *_lanes.get()[1]]}
        if get is dask.multiprocessing.get:
            options["num_workers"] = local_threads()
        if get is not dask.threaded.get or dask.config.get("pool", None):
            yield options
            return
        with ThreadPoolExecutor(local_threads()) as pool:
            yield options | {"pool": pool}
