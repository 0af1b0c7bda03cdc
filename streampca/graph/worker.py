"""What a task observes on a worker: its share of the memory and of the BLAS threads."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from threading import Condition
from typing import Any

from streampca.graph.executor import Executor
from streampca.graph.progress import progress_topic
from streampca.lapack import blas_threads
from streampca.shared_settings import SharedSetting

_changed = Condition()
_at_work: list[Any] = []  # the worker of each task that holds a lane; one process may run several workers

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIM_VARIABLE = "MALLOC_TRIM_THRESHOLD_"
_REUSING = 32 << 20, 64 << 20


def _set_malloc_thresholds(thresholds: tuple[int, int]) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, thresholds[0])
    libc.mallopt(_M_TRIM_THRESHOLD, thresholds[1])
    if thresholds != _REUSING:
        libc.malloc_trim(0)


_malloc_thresholds = SharedSetting(
    lambda: (128 << 10, int(os.environ[_TRIM_VARIABLE])), _set_malloc_thresholds
)


def _reusing_memory() -> AbstractContextManager[None]:
    """Dask starts workers with a glibc setting under which every tile is mapped and zeroed anew.

    Meanwhile, this restores the limits that glibc would have reached by itself.
    """
    trim = os.environ.get(_TRIM_VARIABLE, "")
    if not trim.isdigit() or "MALLOC_MMAP_THRESHOLD_" in os.environ or platform.libc_ver()[0] != "glibc":
        return nullcontext()
    return _malloc_thresholds.set(_REUSING)


@dataclass(frozen=True)
class Lanes:
    """Attributes:
    count: how many of a worker's threads may hold data at once.
    spare: bytes for each to read ahead with.
    topic, name, total: where progress is told, the pass, and its loads.
    """

    count: int
    spare: int
    topic: str
    name: str
    total: int

    @classmethod
    def of(cls, executor: Executor, name: str, total: int) -> Lanes:
        return cls(executor.lanes, executor.lane_spare, progress_topic(executor.client), name, total)

    @contextmanager
    def one(self, first: int, loads: int) -> Iterator[None]:
        """Wait for a lane, and report these loads once they are done."""
        from distributed import get_worker

        try:
            worker = get_worker()
        except ValueError:  # a lazy result may be computed by threads after all
            yield
            return
        helpers = worker.state.nthreads // self.count
        with _changed:
            _changed.wait_for(lambda: _at_work.count(worker) < self.count)
            _at_work.append(worker)
        try:
            with blas_threads(helpers), _reusing_memory() if loads > 1 else nullcontext():
                yield
        finally:
            with _changed:
                _at_work.remove(worker)
                _changed.notify_all()
        worker.log_event(self.topic, [self.name, self.total, first, loads])
