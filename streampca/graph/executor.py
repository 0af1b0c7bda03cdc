"""What a computation may use: memory, threads or a cluster, and the terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol
from uuid import uuid4

import dask
import psutil
import xarray as xr
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from streampca.errors import InputError
from streampca.graph.cgroups import memory_limits
from streampca.graph.progress import cluster_progress, progress_bar
from streampca.graph.scheduling import local_lanes
from streampca.graph.side_sum import SideSum
from streampca.lapack import blas_threads
from streampca.netcdf_lock import netcdf_lock
from streampca.readers import Source
from streampca.shared_settings import SharedSetting, keeping_warning_filters
from streampca.typing import Array

_SMALL_SIDE = 1024
_LARGE_GRAPH = "distributed.admin.large-graph-warning-threshold"


@cache
def machine_memory() -> int:
    return int(min([psutil.virtual_memory().total, *memory_limits()]))


def threads_for(side: int) -> Any:
    """BLAS threads gain little on square matrices this small, and then spin against whatever runs next."""
    return blas_threads(1) if side <= _SMALL_SIDE else nullcontext()


def _file_cache_size() -> int:
    return int(xr.get_options()["file_cache_maxsize"])  # type: ignore[no-untyped-call]


def _resize_file_cache(size: int) -> None:
    with netcdf_lock():  # xarray closes the files that no longer fit, and takes no lock to do so
        xr.set_options(file_cache_maxsize=size)  # type: ignore[no-untyped-call]


_file_cache = SharedSetting(_file_cache_size, _resize_file_cache)
_large_graph = SharedSetting(
    lambda: dask.config.get(_LARGE_GRAPH), lambda size: dask.config.set({_LARGE_GRAPH: size})
)


def sending_operands() -> AbstractContextManager[Any]:
    """Operands ride in the graph, not by `scatter`, so that they outlive any worker. Dask would warn."""
    return _large_graph.set("1TB")


def parse_memory(memory: int | float | str) -> int:
    with suppress(ValueError, TypeError, OverflowError, AttributeError):
        if not isinstance(memory, bool) and (size := parse_bytes(memory)) > 0:
            return int(size)
    raise InputError(f"memory={memory!r} is not a size: give bytes, or text such as '512MB'")


def _active_client() -> Any:
    if "distributed" in sys.modules and dask.config.get("scheduler", None) is not None:
        client = getattr(dask.base.get_scheduler(), "__self__", None)
        if isinstance(client, sys.modules["distributed"].Client):
            return client
    return None


def _workers(client: Any) -> list[dict[str, Any]]:
    """A cluster with none yet is given a task, which makes an adaptive one start some."""
    while not (workers := client.scheduler_info(n_workers=-1)["workers"]):
        client.submit(int, key=f"wait-for-a-worker-{uuid4().hex}").result()
    return list(workers.values())


class Entry(Protocol):
    """One pass's place in a checkpoint: the state of its first so many loads."""

    def restore(self) -> tuple[Any, int]: ...

    def due(self) -> bool: ...

    def save(self, state: Any, done: int) -> None: ...


class Journal(Protocol):
    def entry(self, loads: Sequence[Any], step: Any) -> Entry: ...


@dataclass(frozen=True)
class Executor:
    """Attributes:
    memory: bytes that this process, or each worker, may grow by.
    cores: the threads that share this memory.
    lanes: how many of them hold data at once. The others serve as BLAS threads.
    client: the `distributed.Client` that runs the graphs, or None for threads.
    workers: how many processes have such memory and cores.
    spare: the part of `memory` that a pass leaves for reading ahead. None takes an eighth.
    checkpoint: where passes keep their progress.
    open_files: how many files xarray may keep open, where their caches would crowd the budget.
    check_inputs: raises if the files that are being read have changed. Each pass ends with it.
    side_sum: what the first pass over all the values is to sum besides.
    """

    memory: int
    cores: int
    lanes: int
    progress: bool | None = None
    client: Any = None
    workers: int = 1
    spare: int | None = None
    checkpoint: Journal | None = None
    open_files: int | None = None
    check_inputs: Callable[[], None] = lambda: None
    side_sum: SideSum | None = None

    @classmethod
    def detect(
        cls, memory: int | float | str | None, progress: bool | None, *, local: bool = False
    ) -> Executor:
        """`local` keeps the work in this process, where data in memory already is."""
        client, count = None if local else _active_client(), 1
        if client is not None:
            workers = _workers(client)
            limit = min(worker["memory_limit"] or machine_memory() for worker in workers)
            cores, count = max(worker["nthreads"] for worker in workers), len(workers)
        else:
            limit = machine_memory()
            serial = dask.config.config.get("scheduler") in ("sync", "synchronous", "single-threaded")
            cores = 1 if serial else dask.config.config.get("num_workers") or CPU_COUNT
        budget = limit // 4 if memory is None else parse_memory(memory)
        return cls(budget, cores, cores, progress, client, count)

    def in_lanes(self, lanes: int, spare: int | None = None) -> Executor:
        """For passes that take turns between NumPy's and SciPy's BLAS, whose idle threads spin."""
        return replace(self, cores=max(lanes, self.cores // 2), lanes=lanes, spare=spare)

    @property
    def own_memory(self) -> int:
        """The budget of this process. A cluster's client has one apart from the workers'."""
        return self.memory if self.client is None else max(self.memory, machine_memory() // 4)

    @property
    def lane_spare(self) -> int:
        return (self.memory // 8 if self.spare is None else self.spare) // self.lanes

    @classmethod
    def reading(cls, source: Source, memory: int | float | str | None, progress: bool | None) -> Executor:
        """For passes over `source`."""
        executor = cls.detect(memory, progress, local=source.local)
        keep = source.file_cache and max(executor.cores + 1, executor.memory // (4 * source.file_cache))
        if 0 < keep < len(source.paths):
            executor = replace(executor, open_files=keep)
        return replace(executor, check_inputs=source.watch) if source.inputs else executor

    @contextmanager
    def reading_all(self, kept: Array | None) -> Iterator[SideSum | None]:
        """For a pass over every value, which uses the rows `kept`: the side sum, if it is still due."""
        if (side_sum := self.side_sum) is None or side_sum.complete:
            yield None
            return
        side_sum.total, side_sum.kept = None, kept
        yield side_sum
        side_sum.complete = True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Share the cores between lanes and BLAS. A client leaves half to any workers on its machine."""
        with keeping_warning_filters(), ExitStack() as stack:
            stack.enter_context(
                blas_threads(self.cores // self.lanes if self.client is None else CPU_COUNT // 2)
            )
            if self.open_files:
                stack.enter_context(_file_cache.set(min(self.open_files, _file_cache_size())))
            yield

    @contextmanager
    def computing(self, label: str) -> Iterator[None]:
        """For Dask collections that are computed inside, on `own_threads`: these lanes, and a bar."""
        if self.client is not None:
            with (
                keeping_warning_filters(),
                sending_operands(),
                cluster_progress(self.client, self.progress, label),
            ):
                yield
            return
        with (
            self.running(),
            progress_bar(self.progress, label, None) as update,
            local_lanes(self.lanes, update),
        ):
            yield
