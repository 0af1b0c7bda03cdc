"""One pass: fold blocks into states, and merge the states in a tree."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from math import ceil
from threading import Event
from time import monotonic
from typing import Any
from uuid import uuid4

import dask.threaded
from dask.optimization import cull

from streampca.errors import InputError
from streampca.graph.cluster import on_workers
from streampca.graph.detach import detach
from streampca.graph.executor import Executor
from streampca.graph.progress import progress_bar
from streampca.graph.scheduling import registered_callbacks
from streampca.graph.side_sum import SideSum
from streampca.graph.tasks import State, Step, add_constant, add_tree, chunk_keys, merge, run_loads
from streampca.graph.tiling import Load

_FEWEST_ROUNDS = 16
_ROUND_SECONDS = 30


def _in_threads(
    loads: Sequence[Load], inputs: Mapping[Hashable, Any], step: Any, executor: Executor, label: str
) -> Generator[tuple[Any, int]]:
    """The state and the length of each run of loads. Only a checkpoint needs more than one run."""
    name, stopped = f"{label.replace(' ', '-')}-{uuid4().hex}", Event()
    with (
        progress_bar(executor.progress, label, len(loads)) as update,
        executor.running(),
        ThreadPoolExecutor(executor.lanes) as pool,
    ):

        def go_on() -> bool:
            update(advance=1)
            return not stopped.is_set()

        def run(part: Sequence[Load]) -> Any:
            # Loads that read for themselves share one state a lane. Dask's chunks come one task at a time.
            lanes = len(part) if inputs else min(executor.lanes, len(part))
            graph = dict(inputs)
            operands = add_constant(graph, name, step)
            leaves = [
                (partial(run_loads, group, executor.lane_spare, go_on), operands, *chunk_keys(group))
                for group in (part[lane::lanes] for lane in range(lanes))
            ]
            root: Any = add_tree(graph, name, leaves)
            with registered_callbacks() as callbacks:
                return dask.threaded.get(cull(graph, [root])[0], root, pool=pool, callbacks=callbacks)

        # Each round would compute again whatever Dask's chunks share, so those take few.
        most = ceil(len(loads) / _FEWEST_ROUNDS) if executor.checkpoint else len(loads)
        done, length = 0, 1 if executor.checkpoint and not inputs else most
        try:
            while part := loads[done : done + ceil(length / executor.lanes) * executor.lanes]:
                began = monotonic()
                yield run(part), len(part)
                done += len(part)
                if not inputs:
                    length = min(most, ceil(len(part) * _ROUND_SECONDS / (monotonic() - began + 1e-3)))
        finally:
            stopped.set()


def fold(
    loads: Sequence[Load],
    inputs: Mapping[Hashable, Any],
    step: Step[State],
    executor: Executor,
    label: str,
    side_sum: SideSum | None = None,
) -> State | None:
    """Run `step(state, block)` over every load, starting from None, and `merge` the states.

    Which blocks meet in which order depends only on the lanes and workers, so like runs give the same bits.

    Args:
        inputs: the Dask graph that holds the loads' keys.
        side_sum: is given every block too.
    """
    state: State | None
    try:
        if side_sum is None:
            state = _fold(loads, inputs, step, executor, label)
        else:
            state = side_sum.take(_fold(loads, inputs, side_sum.around(step), executor, label))
    except InputError:
        executor.check_inputs()  # a change explains whatever else was found
        raise
    executor.check_inputs()
    return state


def _fold(
    loads: Sequence[Load], inputs: Mapping[Hashable, Any], step: Step[State], executor: Executor, label: str
) -> State | None:
    if not loads:
        return None
    local = executor.client is None
    if len(loads) == 1 and not inputs and local and not executor.progress and not executor.checkpoint:
        return step(None, loads[0]())
    entry = executor.checkpoint and executor.checkpoint.entry(loads, step)
    state: State | None
    state, done = entry.restore() if entry else (None, 0)
    if not (rest := loads[done:]):
        return state
    if inputs and len(loads) >= executor.lanes * executor.workers and (apart := detach(rest, inputs)):
        rest, inputs = apart, {}
    try:
        with closing((_in_threads if local else on_workers)(rest, inputs, step, executor, label)) as rounds:
            for part, count in rounds:
                state, done = merge(state, part), done + count
                del part
                if entry and entry.due():
                    entry.save(state, done)
    finally:
        if entry:
            entry.save(state, done)
    return state
