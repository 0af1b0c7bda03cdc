"""Loads of Dask chunks that compute those chunks themselves, and so can be grouped like any others."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.core
from dask.task_spec import Alias, TaskRef

from streampca.block import Block
from streampca.graph.tiling import Load
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Detached:
    """Attributes:
    tasks: all that the load's chunks come from.
    common: the values among them that other loads use too, such as the array that is being sliced.
    """

    load: Load
    tasks: dict[Any, Any]
    common: list[Any]
    keys: tuple[Hashable, ...] = ()

    def __call__(self, *chunks: Array) -> Block:
        return self.load(*dask.core.get(self.tasks, list(self.load.keys)))


def detach(loads: Sequence[Load], inputs: Mapping[Any, Any]) -> list[Load] | None:
    """None where a task serves two loads, or a cluster holds a chunk: that is for Dask to arrange."""
    owner: dict[Hashable, int] = {}
    common: set[Hashable] = set()
    graphs = []
    for number, load in enumerate(loads):
        tasks, pending = {}, list(load.keys)
        while pending:
            key = pending.pop()
            if key in tasks:
                continue
            task = inputs.get(key)
            if task is None or isinstance(task, TaskRef) or (isinstance(task, Alias) and task.target == key):
                return None
            needs = dask.core.get_dependencies(inputs, None, task, True)
            if owner.setdefault(key, number) != number:
                if needs or dask.core.istask(task):
                    return None
                common.add(key)
            tasks[key] = task
            pending += needs
        graphs.append(tasks)
    return [
        Detached(load, tasks, [task for key, task in tasks.items() if key in common])
        for load, tasks in zip(loads, graphs, strict=True)
    ]


def tiles_of(load: Load) -> Sequence[Any]:
    load = load.load if isinstance(load, Detached) else load
    return getattr(load, "tiles", [load])


def sources(loads: Iterable[Load]) -> Iterator[Any]:
    """What the loads read from. It may describe thousands of files, so it should travel once."""
    for load in loads:
        yield from load.common if isinstance(load, Detached) else ()
        yield from (array for tile in tiles_of(load) if (array := getattr(tile, "array", None)) is not None)
