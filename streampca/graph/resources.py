"""What a computation may use: memory, threads or a cluster, and the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import dask
import psutil
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from threadpoolctl import ThreadpoolController

from streampca.errors import InputError
from streampca.graph.progress import task_progress

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def machine_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def parse_memory(memory: int | float | str) -> int:
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(memory, bool) and (size := parse_bytes(memory)) > 0:
            return int(size)
    raise InputError(f"memory={memory!r} is not a size: give bytes, or text such as '512MB'")


def _active_client() -> Any:
    if "distributed" in sys.modules and dask.config.get("scheduler", None) is not None:
        client = getattr(dask.base.get_scheduler(), "__self__", None)
        if isinstance(client, sys.modules["distributed"].Client):
            return client
    return None


@dataclass(frozen=True)
class Resources:
    """Attributes:
    memory: bytes that this process, or each worker, may grow by.
    cores: the threads that share this memory.
    lanes: how many of them hold data at once. The others serve as BLAS threads.
    client: the `distributed.Client` that runs the graphs, or None for threads.
    """

    memory: int
    cores: int
    lanes: int
    progress: bool | None = None
    client: Any = None

    @classmethod
    def detect(
        cls, memory: int | float | str | None, progress: bool | None, *, local: bool = False
    ) -> Resources:
        """`local` keeps the work in this process, where data in memory already is."""
        client = None if local else _active_client()
        if client is not None:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
            limit = min(
                (worker["memory_limit"] or machine_memory() for worker in workers), default=machine_memory()
            )
            cores = max((worker["nthreads"] for worker in workers), default=1)
        else:
            limit = machine_memory()
            serial = dask.config.config.get("scheduler") in ("sync", "synchronous", "single-threaded")
            cores = 1 if serial else dask.config.config.get("num_workers") or CPU_COUNT
        return cls(limit // 4 if memory is None else parse_memory(memory), cores, cores, progress, client)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Share the cores between lanes and BLAS, whose limits are process-wide."""
        if self.client is not None:
            yield
            return
        blas = _blas().limit(limits=max(1, self.cores // self.lanes), user_api="blas")
        with blas:
            yield

    @contextmanager
    def computing(self, label: str) -> Iterator[None]:
        """For Dask collections that are computed inside: these lanes, and a progress bar."""
        with self.running(), dask.config.set(num_workers=self.lanes), task_progress(self.progress, label):
            yield
