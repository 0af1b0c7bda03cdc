"""One pass: fold blocks into states, and merge the states in a tree."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any, TypeAlias, TypeVar
from uuid import uuid4

import dask.threaded
from dask.optimization import cull

from streampca.eigensystem import Array
from streampca.graph.progress import progress_bar
from streampca.graph.resources import Resources
from streampca.graph.tiling import Load
from streampca.preprocess import Block

State = TypeVar("State")
Step: TypeAlias = Callable[[State | None, Block], State | None]
Graph: TypeAlias = dict[Hashable, Any]


def run_loads(
    loads: Sequence[Load], go_on: Callable[[], bool] | None, step: Step[State], *chunks: Array
) -> State | None:
    """A task changes only the state that it made, so it can safely run twice."""
    state = None
    remaining = iter(chunks)
    for load in loads:
        state = step(state, load(*(next(remaining) for _ in load.keys)))
        if go_on is not None and not go_on():
            break
    return state


def _merge(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return first.merge(second)


def add_tree(
    graph: Graph,
    name: str,
    groups: Sequence[Sequence[Load]],
    step: Hashable,
    go_on: Callable[[], bool] | None = None,
) -> Hashable:
    """Add a task for each group of loads and a tree of merges. Returns the key of the root."""
    level: list[Hashable] = []
    for group in groups:
        level.append((name, len(graph)))
        graph[level[-1]] = (
            partial(run_loads, group, go_on),
            step,
            *(key for load in group for key in load.keys),
        )
    while len(level) > 1:
        pairs, level = zip(level[::2], level[1::2], strict=False), level[len(level) // 2 * 2 :]
        merged: list[Hashable] = []
        for pair in pairs:
            merged.append((f"merge-{name}", len(graph)))
            graph[merged[-1]] = (_merge, *pair)
        level = merged + level
    return level[0]


def _identity(value: Any) -> Any:
    return value


def add_constant(graph: Graph, name: str, value: Any) -> Hashable:
    """A task of its own, so that a large operand travels to each worker once."""
    graph[f"operands-{name}"] = (partial(_identity, value),)
    return f"operands-{name}"


def fold(
    loads: Sequence[Load], inputs: Mapping[Hashable, Any], step: Step[State], resources: Resources, label: str
) -> State | None:
    """Run `step(state, block)` over every load, starting from None, and `merge` the states.

    Which blocks meet in which order is fixed beforehand, so every run gives the same bits.

    Args:
        inputs: the Dask graph that holds the loads' keys.
    """
    if not loads:
        return None
    if len(loads) == 1 and not inputs and resources.client is None and not resources.progress:
        return step(None, loads[0]())
    name = f"{label.replace(' ', '-')}-{uuid4().hex}"
    graph = dict(inputs)
    operands = add_constant(graph, name, step)
    state: State | None
    if resources.client is not None:
        root = add_tree(graph, name, [[load] for load in loads], operands)
        state = resources.client.get(cull(graph, [root])[0], root)
        return state
    # Loads that read for themselves share one state a lane. Dask's chunks come one task at a time.
    lanes = len(loads) if inputs else min(resources.lanes, len(loads))
    stopped = Event()
    with (
        progress_bar(resources.progress, label, len(loads)) as update,
        resources.running(),
        ThreadPoolExecutor(resources.lanes) as pool,
    ):

        def go_on() -> bool:
            update(advance=1)
            return not stopped.is_set()

        root = add_tree(graph, name, [loads[lane::lanes] for lane in range(lanes)], operands, go_on)
        try:
            state = dask.threaded.get(cull(graph, [root])[0], root, pool=pool)
        finally:
            stopped.set()
    return state
