"""Bringing the blocks of Dask arrays to this process in order, for a file that only one writer can fill."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import accumulate, pairwise, product
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from dask.core import flatten
from dask.typing import Key

from streampca.engine.executor import Executor
from streampca.engine.partition import merged_graph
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


def _waves(arrays: Sequence[dask.array.Array], slots: int, size: int) -> list[list[_Chunk]]:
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
        if held >= size and len(waves[-1]) >= slots * len(arrays):
            waves.append([])
            held = 0
        waves[-1].append(chunk)
        held += prod(part.stop - part.start for part in chunk.region) * arrays[chunk.array].dtype.itemsize
    return waves


def blocks_in_order(
    executor: Executor, arrays: Sequence[dask.array.Array], label: str
) -> Generator[tuple[int, tuple[slice, ...], Array]]:
    """Yield the number of the array, the region and the values of every chunk, a few computed at a time.

    No task runs twice, and none runs in this process while the caller has control.
    """
    if not arrays:
        return
    graph = merged_graph(arrays)
    size = min(_WAVE_BYTES, executor.memory // 32)
    waves = _waves(arrays, executor.scheduler.slots(executor.threads), size)
    results = executor.in_waves(graph, [[chunk.key for chunk in wave] for wave in waves])
    with executor.progress_bar(label, sum(map(len, waves))) as advance, closing(results):
        for wave in waves:
            for chunk, values in zip(wave, next(results), strict=True):
                advance(advance=1)
                yield chunk.array, chunk.region, np.asarray(values)
