"""The Dask scheduler that runs a graph on this machine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Event, Lock
from typing import Any, ClassVar, TypeAlias

import dask
import dask.local
import dask.multiprocessing
import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import DataNode
from dask.typing import Key

from streampca.engine.partition import Graph

# Moves a progress bar, given any of `advance`, `completed` and `total`.
Advance: TypeAlias = Callable[..., None]
# The result of a task, wherever the scheduler keeps it. It can stand under its key in a later graph.
Handle: TypeAlias = Any

_callbacks_in_use = Lock()


@contextmanager
def _registered_callbacks() -> Iterator[list[Any]]:
    """Lend the user's Dask callbacks, such as a profiler, to one graph at a time.

    A scheduler that is given none unregisters them while it runs, and two that overlap lose them for good.
    """
    free = _callbacks_in_use.acquire(blocking=False)
    try:
        yield list(Callback.active) if free else []
    finally:
        if free:
            _callbacks_in_use.release()


def _task_counter(advance: Advance) -> tuple[Any, ...]:
    def after_task(key: Key, result: Any, graph: Graph, state: dict[str, Any], worker: Any) -> None:
        done = len(state["finished"])
        advance(
            completed=done, total=done + sum(len(state[name]) for name in ("ready", "waiting", "running"))
        )

    return None, None, None, after_task, None


@dataclass(frozen=True)
class Scheduler:
    """A Dask `get` function: Dask's threads, or whichever the user has set.

    Attributes
    ----------
    get : callable
        Computes keys of a graph, and returns when they are done.
    """

    get: Callable[..., Any] = dask.threaded.get

    remote: ClassVar[bool] = False

    @property
    def shares_memory(self) -> bool:
        """Whether tasks are known to run in this process."""
        return self.get in (dask.threaded.get, dask.local.get_sync)

    def slots(self, threads: int) -> int:
        """Count the tasks that can run at once, given so many in each process."""
        return threads

    def spread(self, graph: Graph, keys: Sequence[Key], threads: int) -> Any:
        """Return the graph with a hint to share the tasks `keys` evenly between the workers."""
        return graph

    def submit(
        self,
        graph: Graph,
        keys: Sequence[Key],
        threads: int,
        advance: Advance | None = None,
        stop: Event | None = None,
    ) -> list[Handle]:
        """Start on `keys`, and return a handle for each. With `advance`, also wait for them.

        If a task fails, `stop` is set, for the tasks in this process that are still at work.
        """
        options: dict[str, Any] = {}
        with ExitStack() as stack:
            if self.shares_memory or self.get is dask.multiprocessing.get:
                options["num_workers"] = threads
                options["callbacks"] = stack.enter_context(_registered_callbacks())
                options["callbacks"] += [_task_counter(advance)] if advance else []
            if self.get is dask.threaded.get and not dask.config.get("pool", None):
                # Leaving this pool waits for its threads, so none is at work when a failure is cleaned up.
                options["pool"] = stack.enter_context(ThreadPoolExecutor(threads))
            elif self.get is dask.local.get_sync:
                del options["num_workers"]
            try:
                values = self.get(graph, list(keys), **options)
            except dask.multiprocessing.RemoteException as error:
                raise error.exception from error
            except BaseException:
                if stop is not None:
                    stop.set()
                raise
        return list(map(DataNode, keys, values))

    def fetch(self, handle: Handle) -> Any:
        """Wait for a result, and bring it to this process."""
        return handle()

    def release(self, handles: Iterable[Handle]) -> None:
        """Give up results, and any work towards them."""
