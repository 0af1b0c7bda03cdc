"""The blocks and the graph with which a `RowMap` is applied to every sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import ceil, prod
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
from dask.task_spec import Task, TaskRef

from streampca.block import Block
from streampca.engine.memory import Footprint, best_plan, block_plans, small_job
from streampca.engine.partition import Read, Tiling, tiling
from streampca.engine.rechunk import lazily_rechunked
from streampca.engine.reduction import Reduction, RowMap
from streampca.engine.resources import Resources
from streampca.engine.sparse import sparse_tiling
from streampca.engine.tasks import GraphBuilder, Operands, TaskLimits
from streampca.readers import Source
from streampca.typing import Array

if TYPE_CHECKING:
    import dask.array

_CACHED_BYTES = 8 << 20  # blocks of this size stay in the cache
_LAZY_BYTES = 32 << 20  # those of a large lazy result are larger, to keep its graph small
_RESULT_BYTES = 128 << 20  # the most that one block yields
_FEW_TASKS = 256
_SPARSE_ROWS = 1 << 14


@dataclass(frozen=True, eq=False)
class MapPlan:
    """How a source is cut for a `RowMap`.

    Attributes
    ----------
    threads : int
        The blocks that the budget holds at once.
    block : int
        The values to read at a time.
    whole : bool
        Whether each block holds whole rows. If not, the states of the blocks that share rows are merged.
    max_rows : int
        The most rows in a block, which bounds the size of its result.
    sparse : bool
        Whether the blocks are sparse, so that `block` counts stored values.
    """

    source: Source
    row_map: RowMap
    resources: Resources
    threads: int
    block: int
    whole: bool
    max_rows: int
    sparse: bool = False

    @classmethod
    def of(cls, source: Source, row_map: RowMap, resources: Resources, *, lazy: bool) -> MapPlan:
        """Plan the reading in half of the budget, which leaves the other half to the results."""
        if source.sparse is not None and getattr(row_map, "takes_sparse", False):
            return cls._of_sparse(source, row_map, resources)
        itemsize, width = max(source.item_size, 4), prod(row_map.shape)
        wanted = max(
            source.n_samples * source.n_features // _FEW_TASKS, int(_CACHED_BYTES / 4 / source.read_ratio)
        )
        wanted = min(wanted, (_LAZY_BYTES if lazy else _CACHED_BYTES) // itemsize)
        footprint = Footprint("rows", max(1, wanted // 2), per_value=0, reserve=1 / 2, rechunk=["reread"])
        plans = block_plans(source, footprint, resources)
        if lazy and row_map.additive:
            plans += block_plans(source, footprint._replace(axis=None), resources)
        # Whoever computes a lazy result uses every core, so the plan should too.
        plan = min(
            [plan for plan in plans if plan.memory <= resources.memory]
            or [best_plan(source, footprint._replace(axis=plans[-1].axis), resources)],
            key=lambda plan: (-plan.threads, plan.rechunk == "reread", plan.axis is None),
        )
        block, whole = min(plan.block, wanted), plan.axis is not None

        result_bytes = width * row_map.dtype.itemsize
        threads = (
            resources.cores if source.n_samples * source.n_features <= small_job(source) else plan.threads
        )
        threads = max(1, min(threads, resources.memory // (24 * width or 1)))
        row_bytes = result_bytes + (0 if whole else row_map.part_bytes)
        row_bytes += 0 if row_map.additive else source.n_features * source.item_size
        limits = [
            replace(resources, cores=threads).rows_within_budget(row_bytes),
            _RESULT_BYTES // (row_bytes or 1),
        ]
        if plan.rechunk == "reread":
            limits.append(block // source.n_features)
        # A large result gives every thread some blocks, however small its source.
        if width > source.n_features:
            limits.append(max(ceil(source.n_samples / (2 * threads)), _CACHED_BYTES // result_bytes))
        return cls(source, row_map, resources, threads, block, whole, max(1, min(limits)))

    @classmethod
    def _of_sparse(cls, source: Source, row_map: RowMap, resources: Resources) -> MapPlan:
        per_line = 24 * prod(row_map.shape) + row_map.part_bytes
        footprint = Footprint(per_value=40, per_line=per_line, reserve=1 / 2, sparse_rows=_SPARSE_ROWS)
        plan = best_plan(source, footprint, resources)
        return cls(source, row_map, resources, plan.threads, plan.block, True, plan.sparse_rows, sparse=True)

    def tiling(self) -> Tiling:
        """Cut the source."""
        if self.sparse:
            return sparse_tiling(self.source, self.block, self.max_rows, self.threads)
        cut = partial(tiling, axis="rows", size=self.block, whole=self.whole, max_rows=self.max_rows)
        first = cut(self.source)
        source = lazily_rechunked(self.source, first.lengths, self.resources) if self.whole else self.source
        return first if source is self.source else cut(source)

    def lazy_result(self, name: str, limits: TaskLimits) -> dask.array.Array:
        """Build the Dask array of the results."""
        import dask.array

        row_map, cut, name = self.row_map, self.tiling(), f"{name}-{uuid4().hex}"
        operands = Operands(Reduction(name, row_map.step), cut.empty.inputs, limits, row_map)
        builder = GraphBuilder(name, operands, cut.empty.graph)
        places = product(*(enumerate(lengths) for lengths in cut.lengths))
        for regions, joined, place in zip(cut.groups, cut.joined().reads, places, strict=True):
            tasks: list[Sequence[Read]] = [[joined]]
            if not self.whole:
                tasks = [[region] for region in regions] if cut.empty.graph else [regions]
            state = builder.add_tree([builder.add_reads(reads, "read-") for reads in tasks])
            key = name, *(number for number, _ in place), *(0 for _ in row_map.shape)
            finish = partial(_finish, (*(length for _, length in place), *row_map.shape))
            builder.graph[key] = Task(key, finish, TaskRef(builder.operands), TaskRef(state))
        chunks = (*cut.lengths, *((size,) for size in row_map.shape))
        return dask.array.Array(builder.graph, name, chunks, meta=np.empty((0,) * len(chunks), row_map.dtype))


def _finish(shape: tuple[int, ...], operands: Operands, state: Any) -> Array:
    assert operands.row_map is not None
    return operands.row_map.finish(state).reshape(shape)


def fill_rows(row_map: RowMap, out: Array, _: None, block: Block) -> None:
    """Put the results of a block of whole rows in their place in `out`."""
    if hasattr(row_map, "fill") and isinstance(block.rows, slice):
        row_map.fill(block, out[block.rows])
    else:
        out[block.rows] = row_map.finish(row_map.step(None, block)).reshape(-1, out.shape[1])
