"""Bringing the blocks of lazy arrays to this process in order, a few at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
from dask.base import get_scheduler
from dask.core import flatten, get_dependencies
from dask.task_spec import DataNode
from numpy.typing import NDArray

from streampca.graph.scheduling import local_threads, own_threads
from streampca.readers.lazy import Box

_WINDOW_BYTES = 32 * 2**20


def slab_shape(shape: Sequence[int], cells: int) -> tuple[int, ...]:
    """The largest box of at most `cells` that is contiguous in C order."""
    return tuple(
        max(1, min(size, cells // max(1, prod(shape[axis + 1 :])))) for axis, size in enumerate(shape)
    )


def boxes(chunks: Sequence[Sequence[int]]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The index and the extent of each block, in C order."""
    spans = [[slice(*ends) for ends in pairwise(accumulate(axis, initial=0))] for axis in chunks]
    for index in np.ndindex(*map(len, spans)):
        yield index, tuple(span[at] for span, at in zip(spans, index, strict=True))


def _windows(arrays: Sequence[Any], threads: int) -> list[list[tuple[int, Box, Any]]]:
    """Runs of (array, box, key), each enough to keep the threads busy. The arrays advance together."""
    blocks = [
        (which, box, key)
        for which, array in enumerate(arrays)
        for (_, box), key in zip(boxes(array.chunks), flatten(array.__dask_keys__()), strict=True)
    ]
    blocks.sort(key=lambda block: [part.start for part in block[1]])
    windows: list[list[tuple[int, Box, Any]]] = [[]]
    held = 0
    for block in blocks:
        if held >= _WINDOW_BYTES and len(windows[-1]) >= threads * len(arrays):
            windows.append([])
            held = 0
        windows[-1].append(block)
        held += prod(part.stop - part.start for part in block[1]) * arrays[block[0]].dtype.itemsize
    return windows


def _divide(graph: dict[Any, Any], wanted: list[list[Any]]) -> tuple[list[list[Any]], dict[Any, int]]:
    """Give each task to the first window that needs it, and find the last window that reads its result."""
    tasks: list[list[Any]] = []
    last_use: dict[Any, int] = {}
    for window, keys in enumerate(wanted):
        tasks.append([])
        pending = list(keys)
        while pending:
            key = pending.pop()
            if key not in last_use:
                tasks[-1].append(key)
                pending.extend(needed for needed in get_dependencies(graph, key) if needed in graph)
            last_use[key] = window
    return tasks, last_use


def stream(arrays: Sequence[Any]) -> Iterator[tuple[int, Box, NDArray[Any]]]:
    """Yield (which array, box, values) for every block, by the current scheduler.

    A result that a later window needs is kept until then, on the workers if there are any, so no task
    runs twice. No local task runs while the caller has control.
    """
    if not arrays:
        return
    get = get_scheduler(collections=arrays)
    client = getattr(get, "__self__", None)
    threads = sum(client.nthreads().values()) if client else local_threads()
    # Left unfused: fusing each array's graph would copy the tasks that the arrays share.
    graph: dict[Any, Any] = {}
    for array in arrays:
        graph.update(array.__dask_graph__())
    windows = _windows(arrays, threads)
    wanted = [[key for _, _, key in window] for window in windows]
    tasks, last_use = _divide(graph, wanted)
    kept: dict[Any, Any] = {}
    for number, window in enumerate(windows):
        part = {key: graph[key] for key in tasks[number]}
        keys = list({*(key for key in part if last_use[key] > number), *wanted[number]})
        if client:
            kept |= zip(keys, client.get(part | kept, keys, sync=False), strict=True)
        else:
            part |= {key: DataNode(key, value) for key, value in kept.items()}
            with own_threads(arrays) as options:
                kept |= zip(keys, get(part, keys, **options), strict=True)
        del part
        for which, box, key in window:
            yield which, box, np.asarray(kept[key].result() if client else kept[key])
        kept = {key: value for key, value in kept.items() if last_use[key] > number}
