"""Computing the results of a Dask graph a few at a time, and each of its tasks only once."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

from dask.core import get_dependencies
from dask.typing import Key

from streampca.engine.partition import Graph
from streampca.engine.scheduler import Handle, Scheduler


def _assign_tasks(graph: Graph, waves: Sequence[Sequence[Key]]) -> tuple[list[list[Key]], dict[Key, int]]:
    """Give each task to the first wave that needs it, and find the last wave that reads its result."""
    tasks: list[list[Key]] = []
    last_use: dict[Key, int] = {}
    for number, wave in enumerate(waves):
        tasks.append([])
        pending = list(wave)
        while pending:
            key = pending.pop()
            if key not in last_use:
                tasks[-1].append(key)
                pending.extend(needed for needed in get_dependencies(graph, key) if needed in graph)
            last_use[key] = number
    return tasks, last_use


def computed_in_waves(
    scheduler: Scheduler,
    submit: Callable[[Graph, list[Key]], list[Handle]],
    graph: Graph,
    waves: Sequence[Sequence[Key]],
) -> Generator[list[Any]]:
    """Yield the results of each wave of keys, which `submit` starts on.

    A result that a later wave needs is kept until then, by the workers if any.
    """
    tasks, last_use = _assign_tasks(graph, waves)
    kept: Graph = {}
    try:
        for number, wave in enumerate(waves):
            keys = list({*(key for key in tasks[number] if last_use[key] > number), *wave})
            kept |= zip(keys, submit({key: graph[key] for key in tasks[number]} | kept, keys), strict=True)
            yield [scheduler.fetch(kept[key]) for key in wave]
            kept = {key: handle for key, handle in kept.items() if last_use[key] > number}
    finally:
        scheduler.release(kept.values())
