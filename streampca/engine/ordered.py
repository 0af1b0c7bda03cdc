"""Bringing the blocks of Dask arrays to this process in order, for a file that only one writer can fill."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise, product
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from dask.core import flatten, get_dependencies
from dask.typing import Key

from streampca.engine.executor import Executor
from streampca.engine.partition import Graph
from streampca.typing import Array

if TYPE_CHECKING:
    import dask.array

_WAVE_BYTES = 32 << 20


class _Chunk(NamedTuple):
    array: int
    region: tuple[slice, ...]
    key: Key


def chunk_regions(chunks: Sequence[Sequence[int]]) -> Iterator[tuple[slice, ...]]:
    """Yield the region of each chunk, in C order."""
    return product(*([slice(*ends) for ends in pairwise(accumulate(axis, initial=0))] for axis in chunks))


def _waves(arrays: Sequence[dask.array.Array], slots: int) -> list[list[_Chunk]]:
    """Group the chunks into waves that keep the threads busy, and in which the arrays advance together."""
    chunks = [
        _Chunk(number, region, key)
        for number, array in enumerate(arrays)
        for region, key in zip(chunk_regions(array.chunks), flatten(array.__dask_keys__()), strict=True)
    ]
    chunks.sort(key=lambda chunk: [part.start for part in chunk.region])
    waves: list[list[_Chunk]] = [[]]
    held = 0
    for chunk in chunks:
        if held >= _WAVE_BYTES and len(waves[-1]) >= slots * len(arrays):
            waves.append([])
            held = 0
        waves[-1].append(chunk)
        held += prod(part.stop - part.start for part in chunk.region) * arrays[chunk.array].dtype.itemsize
    return waves


def _assign_tasks(graph: Graph, waves: list[list[_Chunk]]) -> tuple[list[list[Key]], dict[Key, int]]:
    """Give each task to the first wave that needs it, and find the last wave that reads its result."""
    tasks: list[list[Key]] = []
    last_use: dict[Key, int] = {}
    for number, wave in enumerate(waves):
        tasks.append([])
        pending = [chunk.key for chunk in wave]
        while pending:
            key = pending.pop()
            if key not in last_use:
                tasks[-1].append(key)
                pending.extend(needed for needed in get_dependencies(graph, key) if needed in graph)
            last_use[key] = number
    return tasks, last_use


def blocks_in_order(
    executor: Executor, arrays: Sequence[dask.array.Array], label: str
) -> Generator[tuple[int, tuple[slice, ...], Array]]:
    """Yield the number of the array, the region and the values of every chunk, a few computed at a time.

    A result that a later wave needs is kept until then, by the workers if any, so no task runs twice.
    No task runs in this process while the caller has control.
    """
    if not arrays:
        return
    scheduler = executor.scheduler
    # Left unfused, as fusing each array's graph would copy the tasks that the arrays share.
    graph = {key: task for array in arrays for key, task in array.__dask_graph__().items()}
    waves = _waves(arrays, scheduler.slots(executor.threads))
    tasks, last_use = _assign_tasks(graph, waves)
    kept: Graph = {}
    with executor.progress_bar(label, sum(map(len, waves))) as advance, ExitStack() as stack:
        stack.callback(lambda: scheduler.release(kept.values()))
        for number, wave in enumerate(waves):
            keys = list({*(key for key in tasks[number] if last_use[key] > number), *(c.key for c in wave)})
            with executor.running():
                kept |= zip(
                    keys,
                    executor.submit({key: graph[key] for key in tasks[number]} | kept, keys),
                    strict=True,
                )
            for chunk in wave:
                advance(advance=1)
                yield chunk.array, chunk.region, np.asarray(scheduler.fetch(kept[chunk.key]))
            kept = {key: handle for key, handle in kept.items() if last_use[key] > number}
