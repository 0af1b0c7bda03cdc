"""A function of each sample, over any chunking: as a lazy Dask array, or at once for data in memory."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, Protocol
from uuid import uuid4

import numpy as np

from streampca.block import Block
from streampca.graph.cluster import leaf_maker
from streampca.graph.executor import Executor
from streampca.graph.fold import fold
from streampca.graph.tasks import add_constant, add_tree
from streampca.graph.thinning import thinned
from streampca.graph.tiling import cut, smallest_strip, whole_block
from streampca.readers import Source
from streampca.typing import Array

_STRIP_BYTES = 32 << 20
_SMALL_ELEMENTS = 1 << 18
_FEW_TASKS = 256
_STRIPS_HELD = 6  # by a lane: the input, its decoding, the output, its encoding, and temporaries


class RowJob(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """Of each sample's result."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def additive(self) -> bool:
        """Whether `step` takes tiles of some of the columns, into a state that has `merge`.

        Otherwise it is called once, with whole rows.
        """

    @property
    def part_bytes(self) -> int:
        """What the states hold for each sample, besides its result, where `step` takes such tiles."""

    def step(self, state: Any, block: Block) -> Any: ...

    def finish(self, state: Any) -> Array:
        """(rows, *shape), or flat. A job may also have `fill(block, out)`, which does both steps in place."""


@dataclass(frozen=True, eq=False)
class WholeRowJob:
    """The rest of a `RowJob` whose `step` takes whole rows, and gives their results."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    additive = False
    part_bytes = 0

    def finish(self, state: Array) -> Array:
        return state


def _step(job: RowJob) -> Any:
    return job.step


def _finish(shape: tuple[int, ...], job: RowJob, state: Any) -> Array:
    return job.finish(state).reshape(shape)


def _fill(job: RowJob, out: Array, _: None, block: Block) -> None:
    if hasattr(job, "fill") and isinstance(block.rows, slice):
        job.fill(block, out[block.rows])
    else:
        out[block.rows] = job.finish(job.step(None, block)).reshape(-1, out.shape[1])


def row_resources(source: Source, job: RowJob, executor: Executor) -> Executor:
    """As many lanes as the budget allows, given the chunks that must be read."""
    chunk = 8 * max(smallest_strip(source, None) // 2, prod(job.shape), 1)
    return replace(executor, lanes=max(1, min(executor.cores, executor.memory // (3 * chunk))))


def map_rows(source: Source, job: RowJob, executor: Executor, label: str, *, lazy: bool) -> Any:
    """The job's results, shaped (*sample shape, *job.shape). Only data in memory may be mapped at once."""
    shape, width = (*source.sample_shape, *job.shape), prod(job.shape)
    if not source.n_samples:
        return np.empty(shape, job.dtype)
    few = min(max(executor.memory // 128, _SMALL_ELEMENTS), 8 * _SMALL_ELEMENTS)  # threads would cost more
    if not lazy and source.n_samples * width <= few and (block := whole_block(source, few)):
        return _finish(shape, job, job.step(None, block))
    executor = row_resources(source, job, executor)
    allowed = executor.memory // (executor.lanes * _STRIPS_HELD)
    itemsize = source.item_size
    elements = max(1, min(allowed, _STRIP_BYTES if lazy else _STRIP_BYTES // 4) // max(itemsize, 4))
    # Thin strips stay in the cache. Only large data needs thick ones, to keep its tasks few.
    elements = min(elements, max(source.n_samples * source.n_features // _FEW_TASKS, 8 * _SMALL_ELEMENTS))
    split = lazy and job.additive and smallest_strip(source, "rows") * itemsize > allowed
    row_bytes = width * job.dtype.itemsize + (0 if job.additive else source.n_features * itemsize)
    row_bytes += job.part_bytes if split else 0
    limit = max(1, min(allowed, 4 * _STRIP_BYTES) // max(row_bytes, 1))
    if width > source.n_features:
        # A large result gives every lane some strips, however little it is made from.
        share = -(-source.n_samples // (2 * executor.lanes))
        limit = min(limit, max(share, _STRIP_BYTES // 4 // (width * job.dtype.itemsize)))
    tiling = cut(source, "rows", elements, whole=not split, max_rows=limit)
    if not job.additive and (thin := thinned(source, tiling.lengths, executor)) is not source:
        tiling = cut(thin, "rows", elements, max_rows=limit)
    if not lazy:
        out = np.empty((source.n_samples, width), job.dtype)
        fold(tiling.strips, {}, partial(_fill, job, out), replace(executor, client=None), label)
        return out.reshape(shape)

    import dask.array

    name, graph = f"{label}-{uuid4().hex}", tiling.graph
    from_dask = bool(graph)
    operands, step = add_constant(graph, name, job), f"prepare-{name}"
    graph[step] = (_step, operands)
    leaf = leaf_maker(graph, name, tiling.strips, step, executor)
    places = product(*(enumerate(lengths) for lengths in tiling.lengths))
    for strip, place in zip(tiling.strips, places, strict=True):
        groups = [[strip]] if not split else [[tile] for tile in strip.tiles] if from_dask else [strip.tiles]
        key: Hashable = (name, *(number for number, _ in place), *(0 for _ in job.shape))
        finish = partial(_finish, (*(length for _, length in place), *job.shape))
        graph[key] = (finish, operands, add_tree(graph, f"read-{name}", [leaf(group) for group in groups]))
    chunks = (*tiling.lengths, *((size,) for size in job.shape))
    return dask.array.Array(graph, name, chunks, meta=np.empty((0,) * len(shape), job.dtype))
