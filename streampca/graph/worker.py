"""What a task observes on a worker: its share of the memory and of the BLAS threads."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Condition
from typing import Any

from streampca.graph.progress import progress_topic
from streampca.graph.resources import Resources, blas_threads

_changed = Condition()
_at_work: list[Any] = []  # the worker of each task that holds a lane; one process may run several workers
_settings = ExitStack()
_keeper = ThreadPoolExecutor(1)  # only the thread that set a process-wide BLAS limit can lift it

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """Dask starts workers with a glibc setting under which every tile is mapped and zeroed anew.

    Meanwhile, this restores the limits that glibc would have reached by itself.
    """
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdigit() or "MALLOC_MMAP_THRESHOLD_" in os.environ or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    mallopt = libc.mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    try:
        yield
    finally:
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        mallopt(_M_TRIM_THRESHOLD, int(trim))
        libc.malloc_trim(0)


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
    def of(cls, resources: Resources, name: str, total: int) -> Lanes:
        return cls(resources.lanes, resources.lane_spare, progress_topic(resources.client), name, total)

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
            if not _at_work:
                _keeper.submit(lambda: _settings.enter_context(blas_threads(helpers))).result()
                if loads > 1:
                    _settings.enter_context(_reusing_memory())
            _at_work.append(worker)
        try:
            with blas_threads(helpers):  # under OpenMP, each thread has its own limit
                yield
        finally:
            with _changed:
                _at_work.remove(worker)
                if not _at_work:
                    _keeper.submit(_settings.close).result()
                _changed.notify_all()
        worker.log_event(self.topic, [self.name, self.total, first, loads])
