"""Running graphs on a `distributed.Client`. No other module of the library knows about one."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import countOf, getitem
from threading import Condition, Event, get_ident
from typing import TYPE_CHECKING, Any, ClassVar
from uuid import uuid4

import dask
import dask.local
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.system import CPU_COUNT
from dask.typing import Key

from streampca.engine.partition import Graph
from streampca.engine.resources import machine_memory
from streampca.engine.scheduler import Advance, Handle, Scheduler
from streampca.errors import InputError, require
from streampca.shared_settings import SharedSetting

if TYPE_CHECKING:
    from distributed import Client

_SYNCHRONOUS = ("sync", "synchronous", "single-threaded", dask.local.get_sync)
_LARGE_GRAPH = "distributed.admin.large-graph-warning-threshold"
_large_graph_warning = SharedSetting(
    lambda: dask.config.get(_LARGE_GRAPH), lambda size: dask.config.set({_LARGE_GRAPH: size})
)


@dataclass(frozen=True)
class Cluster(Scheduler):
    """A `distributed.Client`. Its handles are futures, so results stay on the workers until fetched."""

    client: Client = field(kw_only=True)

    remote: ClassVar[bool] = True

    def capacity(self) -> tuple[int, int, int]:
        """Return the least memory of a worker, the most threads of one, and the number of workers."""
        # A cluster with no workers yet is given a task, which makes an adaptive one start some.
        while not (workers := self.client.scheduler_info(n_workers=-1)["workers"].values()):
            self.client.submit(int, key=f"wait-for-a-worker-{uuid4().hex}").result()
        memory = min(worker["memory_limit"] or machine_memory() for worker in workers)
        return memory, max(worker["nthreads"] for worker in workers), len(workers)

    def slots(self, threads: int) -> int:
        return max(1, sum(min(threads, own) for own in self.client.nthreads().values()))

    def spread(self, graph: Graph, keys: Sequence[Key], threads: int) -> Any:
        # Left alone, the scheduler runs them all on the worker that has their operands.
        slots = [
            name for name, own in sorted(self.client.nthreads().items()) for _ in range(min(threads, own))
        ]
        if not slots or not keys:
            return graph
        workers = {key: slots[number * len(slots) // len(keys)] for number, key in enumerate(keys)}
        placed = MaterializedLayer(
            {key: graph[key] for key in keys},
            {"workers": partial(getitem, workers), "allow_other_workers": True},
        )
        rest = {key: task for key, task in graph.items() if key not in workers}
        return HighLevelGraph({"placed": placed, "rest": rest}, {"placed": set(), "rest": set()})

    def submit(
        self,
        graph: Graph,
        keys: Sequence[Key],
        threads: int,
        advance: Advance | None = None,
        stop: Event | None = None,
    ) -> list[Handle]:
        from distributed import as_completed

        # Operands go in the graph, and not by `scatter`, so that they outlive any worker. Dask would warn.
        with _large_graph_warning.set("1TB"):
            futures: list[Handle] = self.client.get(graph, list(keys), sync=False)
        if advance is None:
            return futures
        try:
            for done, future in enumerate(as_completed(futures, loop=self.client.loop), 1):
                if future.status != "finished":
                    self.fetch(future)  # which raises its error
                advance(completed=done, total=len(futures))
        except BaseException:
            self.release(futures)
            raise
        return futures

    def fetch(self, handle: Handle) -> Any:
        from distributed import KilledWorker

        try:
            return handle.result()
        except KilledWorker:
            raise InputError(
                "workers kept dying, most likely for want of memory: lower `memory`, or give the workers more"
            ) from None

    def release(self, handles: Iterable[Handle]) -> None:
        # At once, as a traceback may hold them. `Client.cancel` can trip an assertion in the scheduler.
        for future in handles:
            future.release()


def active_scheduler(*, local: bool) -> Scheduler:
    """Return the scheduler that Dask's configuration names, which by default is threads.

    Work that is `local` to this process gets threads too, unless the synchronous scheduler is set.
    """
    setting = dask.config.get("scheduler", None)
    if setting in _SYNCHRONOUS:
        return Scheduler(dask.local.get_sync)
    if setting is None or local:  # Dask would raise if the client that it is set to use is out of reach
        return Scheduler()
    get = get_scheduler()
    owner = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(owner, sys.modules["distributed"].Client):
        return Cluster(get, client=owner)
    return Scheduler(get)


@contextmanager
def local_cluster(workers: int) -> Iterator[None]:
    """Run passes on so many new worker processes while inside."""
    distributed = require("distributed", "cluster")
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=max(1, CPU_COUNT // workers),
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # else its health page wants a fixed port
            silence_logs=logging.CRITICAL,  # a task's failure reaches the user as one line
        ) as cluster,
        distributed.Client(cluster),
    ):
        yield


def connect(address: str) -> AbstractContextManager[Any]:
    """Run passes on the cluster at `address` while inside the context that is returned."""
    try:
        client: Client = require("distributed", "cluster").Client(address)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the scheduler ({error}): check --scheduler") from None
    return client


_slots_changed = Condition()
_busy: dict[int, object] = {}  # the worker of each thread that holds a slot, as a process may run several


@contextmanager
def worker_slot(threads: int) -> Iterator[None]:
    """On a worker, wait until fewer than `threads` of its tasks hold blocks. Elsewhere, go straight on."""
    try:
        worker = sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        worker = None
    # A read may compute a chunk of a lazy result, inside a task that has its slot already.
    if worker is None or (thread := get_ident()) in _busy:
        yield
        return
    with _slots_changed:
        _slots_changed.wait_for(lambda: countOf(_busy.values(), worker) < threads)
        _busy[thread] = worker
    try:
        yield
    finally:
        with _slots_changed:
            del _busy[thread]
            _slots_changed.notify_all()
