"""Blocks that are kept between passes, each with an iterate of its own shape that the passes change."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from threading import Event
from typing import Any, TypeAlias
from uuid import uuid4

import numpy as np
from dask.typing import Key

from streampca.block import Block, positions
from streampca.engine.executor import Executor
from streampca.engine.partition import Graph, Partition, inlined
from streampca.engine.reduction import Reduction, State, merge_states
from streampca.engine.scheduler import Advance, Handle
from streampca.engine.spill import Spilled, SpillStore, spill_store
from streampca.engine.tasks import GraphBuilder, Operands
from streampca.typing import Array

_ROWS, _VALUES, _ITERATE = range(3)


@dataclass(frozen=True, eq=False)
class _StoredBlock:
    """The rows, values and float64 iterate of a block."""

    arrays: Spilled
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __sizeof__(self) -> int:
        """Tell Dask how much a worker holds, by which it spills and places its tasks."""
        return sum(array.nbytes for array in self.arrays.arrays)


# What each task returns: a state, and the blocks that it keeps.
_Kept: TypeAlias = tuple[Any, list[_StoredBlock]]


def _store_block(prepare: Callable[..., Any], store: SpillStore, kept: _Kept | None, block: Block) -> _Kept:
    state, blocks = kept or (None, [])
    state, block = prepare(state, block)
    if block.values.size:
        values = np.ascontiguousarray(block.values)
        arrays = store.put([positions(block.rows).astype(np.int64), values, values.astype(np.float64)])
        blocks.append(_StoredBlock(arrays, values.shape, values.dtype))
    return state, blocks


def _update_blocks(in_place: bool, operands: Operands, blocks: list[_StoredBlock]) -> _Kept:
    update: Callable[..., Any] = operands.reduction.update
    state, updated = None, []
    with operands.limits.applied():
        for block in blocks:
            arrays, shape = block.arrays, block.shape
            rows, values = arrays.load(_ROWS, shape[:1], np.int64), arrays.load(_VALUES, shape, block.dtype)
            iterate = arrays.load(_ITERATE, shape, np.float64)
            if not in_place and arrays.path is None:  # a task on a cluster may run twice
                arrays, iterate = replace(arrays, arrays=list(arrays.arrays)), iterate.copy()
            state = update(state, Block(values, rows, slice(0, shape[1])), iterate)
            arrays.replace(_ITERATE, iterate)
            updated.append(replace(block, arrays=arrays))
            if not operands.limits.go_on():
                break
    return state, updated


class Iterates:
    """Blocks with their iterates, in memory, in scratch files, or on the workers of a cluster.

    Only the states of a pass come back to this process. Workers spill what they cannot hold.
    """

    def __init__(self, executor: Executor, store: SpillStore) -> None:
        self._executor, self._store = executor, store
        self._groups: dict[Key, Handle] = {}
        self._stop = Event()  # set by a pass that fails, after which the iterates are of no use

    def fill(
        self, prepare: Callable[[State | None, Block], tuple[State | None, Block]], partition: Partition
    ) -> State | None:
        """Read the source, and keep the block that `prepare(state, block)` returns beside its state.

        Each iterate starts as a float64 copy of that block. The states are merged and returned.
        """
        executor = self._executor
        partition = inlined(partition) if partition.graph else partition
        reads, reduction = partition.reads, Reduction("read", partial(_store_block, prepare, self._store))
        # Workers can spill or hand over only whole results, so on a cluster each block is one.
        tasks = (
            len(reads) if executor.scheduler.remote or partition.graph else min(executor.threads, len(reads))
        )
        with executor.checking_inputs(), executor.progress_bar(reduction.name, len(reads)) as advance:
            builder = self._builder(reduction, partition, partition.graph, advance)
            keys = [builder.add_reads(reads[task::tasks]) for task in range(tasks)]
            state = self._run(builder, keys, spread=() if partition.graph else keys)
            advance(completed=len(reads))  # other processes do not report their blocks
        return state  # type: ignore[no-any-return]

    def sweep(
        self,
        update: Callable[[State | None, Block, Array], State],
        combine: Callable[[State, State], State] = merge_states,
    ) -> State:
        """Make one pass of `update(state, block, iterate)`, which may change the iterate in place."""
        reduction = Reduction("sweep", update, combine)  # type: ignore[arg-type]
        builder = self._builder(reduction, Partition([]), self._groups)
        visit = partial(_update_blocks, not self._executor.scheduler.remote)
        tasks = [builder.add("", visit, builder.operands, key) for key in self._groups]
        return self._run(builder, tasks)  # type: ignore[no-any-return]

    def release(self) -> None:
        """Give up the blocks."""
        self._executor.scheduler.release(self._groups.values())

    def _builder(
        self, reduction: Reduction[Any], partition: Partition, graph: Graph, advance: Advance | None = None
    ) -> GraphBuilder:
        limits = self._executor.task_limits(partition, self._stop, advance)
        operands = Operands(reduction, partition.inputs, limits)
        return GraphBuilder(f"{reduction.name}-{uuid4().hex}", operands, graph)

    def _run(self, builder: GraphBuilder, tasks: Sequence[Key], spread: Sequence[Key] = ()) -> Any:
        root = builder.add_tree([builder.add("state-", itemgetter(0), task) for task in tasks])
        groups = [builder.add("blocks-", itemgetter(1), task) for task in tasks]
        with self._executor.running():
            state, *handles = self._executor.submit(
                builder.graph, [root, *groups], stop=self._stop, spread=spread
            )
        # Nothing else refers to the old iterates, so each is freed as its successor appears.
        self._groups, builder.graph = dict(zip(groups, handles, strict=True)), {}
        try:
            return self._executor.scheduler.fetch(state)
        finally:
            self._executor.scheduler.release([state])


@contextmanager
def stored_iterates(executor: Executor, *, on_disk: bool) -> Iterator[Iterates]:
    """Make an empty `Iterates`, which is cleared away afterwards whatever happens."""
    with spill_store(on_disk=on_disk and not executor.scheduler.remote) as store:
        iterates = Iterates(executor, store)
        try:
            yield iterates
        finally:
            iterates.release()
