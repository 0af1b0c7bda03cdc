"""A team of threads, which split one piece of work between them and wait for each other at its end."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import ceil, prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from streampca.linalg.blas import blas_threads
from streampca.readers.lazy import reusing_buffers
from streampca.typing import Array

T = TypeVar("T")
R = TypeVar("R")

TILE_VALUES = 1 << 19  # in a tile, which then stays in the cache from one product to the next
WIDE_TILE = 2048  # columns, below which the sums over the tiles of a product begin to cost
_NARROWEST_TILE = 256


# Calls a function once on each of some threads, and waits for them all.
OnEachThread = Callable[[Callable[[], None]], None]


def _share_out(
    threads: OnEachThread, function: Callable[[T], R], items: Iterable[T], take: Callable[[R], None]
) -> None:
    """Let the threads help themselves to the items, and give `take` the results in order.

    A future for each item would wake the calling thread each time, which then takes a core and the GIL.
    """
    waiting, lock, taken = deque(enumerate(items)), threading.Lock(), 0
    results: dict[int, R] = {}

    def work() -> None:
        nonlocal taken
        try:
            while True:
                try:
                    number, item = waiting.popleft()
                except IndexError:
                    return
                results[number] = function(item)
                with lock:
                    while taken in results:
                        take(results.pop(taken))
                        taken += 1
        finally:
            waiting.clear()  # so that a failure stops the others

    try:
        threads(work)
    finally:
        waiting.clear()


class Team:
    """Threads that work on shared arrays. Make one with `thread_team`.

    Attributes
    ----------
    threads : int
        How many of them compute at once.
    """

    def __init__(self, threads: int, computing: OnEachThread, reading: OnEachThread) -> None:
        self.threads, self._computing, self._reading = threads, computing, reading
        self._memory = np.empty(0, np.uint8)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call the function on each item, and return the results in order."""
        results: list[R] = []
        _share_out(self._computing, function, items, results.append)
        return results

    def sum(self, function: Callable[[T], Array], items: Iterable[T]) -> Array:
        """Call the function on each item, and add up the results in order, in float64."""
        total: Any = None

        def add(result: Array) -> None:
            nonlocal total
            with np.errstate(invalid="ignore"):  # an infinity is for the caller to report
                total = np.array(result, np.float64) if total is None else np.add(total, result, out=total)

        _share_out(self._computing, function, items, add)
        return np.asarray(total)

    def read(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Do as `map` on the threads that may hold decoded chunks."""
        results: list[R] = []
        _share_out(self._reading, function, items, results.append)
        return results

    def tiles(self, shape: tuple[int, ...]) -> list[slice]:
        """Cut the columns of a matrix into runs of equal width, as many for each thread."""
        rows, columns = shape
        count = ceil(columns / max(TILE_VALUES // max(rows, 1), WIDE_TILE))
        if rows * columns > TILE_VALUES // 4:
            count = min(ceil(count / self.threads) * self.threads, ceil(columns / _NARROWEST_TILE))
        width = 16 * ceil(columns / count / 16)
        return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]

    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an uninitialised array, in the memory of the last one if that is large enough."""
        if (size := prod(shape) * np.dtype(dtype).itemsize) > len(self._memory):
            self.free_buffer()
            self._memory = np.empty(size, np.uint8)
        return self._memory[:size].view(dtype).reshape(shape)

    def free_buffer(self) -> None:
        """Give up the memory of `buffer`."""
        self._memory = np.empty(0, np.uint8)


def _in_this_thread(work: Callable[[], None]) -> None:
    work()


ONE_THREAD = Team(1, _in_this_thread, _in_this_thread)  # whichever calls it, so not for its `buffer`


@contextmanager
def _threads(count: int, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[OnEachThread]:
    """Start so many threads, each of which stays inside a `context` until the end."""
    if count == 1:
        yield _in_this_thread
        return
    own, everyone = threading.local(), threading.Barrier(count)

    def enter() -> None:
        own.stack = ExitStack()
        own.stack.enter_context(context())

    def leave() -> None:
        everyone.wait()  # so that each thread is given one of these calls
        own.stack.close()

    def on_each_thread(work: Callable[[], None]) -> None:
        futures = [pool.submit(work) for _ in range(count)]
        wait(futures)
        for future in futures:
            future.result()

    with ThreadPoolExecutor(count, initializer=enter) as pool:
        try:
            yield on_each_thread
        finally:
            try:
                on_each_thread(leave)
            finally:
                everyone.abort()


@contextmanager
def _computing() -> Iterator[None]:
    with blas_threads(1), reusing_buffers():
        yield


@contextmanager
def thread_team(threads: int, readers: int = 1) -> Iterator[Team]:
    """Start a team. Its `readers` are threads of their own, so that only they keep read buffers."""
    with (
        _threads(threads, _computing) as computing,
        _threads(readers, reusing_buffers) as reading,
    ):
        yield Team(threads, computing, reading)
