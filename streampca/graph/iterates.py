"""Strips of data, each with an iterate of its shape, kept in memory, on disk or on the workers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from uuid import uuid4

import numpy as np
from dask.optimization import cull

from streampca.block import Block
from streampca.graph.cluster import leaf_maker, release
from streampca.graph.executor import Executor, sending_operands
from streampca.graph.fold import fold
from streampca.graph.scratch import scratch_folder
from streampca.graph.tasks import Graph, add_constant, add_tree, merge
from streampca.graph.tiling import Cut
from streampca.graph.worker import Lanes
from streampca.typing import Array


class Lines(NamedTuple):
    """C-ordered values, and where their lines lie in the whole matrix."""

    values: Array
    places: Array


# Each takes a state, or None at first, and gives one that has `merge`.
Keep: TypeAlias = Callable[[Any, Block], tuple[Any, Lines]]
Sweep: TypeAlias = Callable[[Any, Lines, Array], Any]


def _first_iterate(lines: Lines) -> Array:
    return lines.values.astype(np.float64)


@dataclass(frozen=True, eq=False)
class _InMemory:
    lines: Lines
    iterate: Array

    def visit(self, step: Sweep, state: Any) -> Any:
        return step(state, self.lines, self.iterate)


@dataclass(frozen=True, eq=False)
class _OnDisk:
    """A file of the places, the values and the iterate."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, lines: Lines, folder: Path) -> _OnDisk:
        path = folder / uuid4().hex
        with path.open("wb") as file:
            file.writelines(
                part.data for part in (lines.places.astype(np.int64), lines.values, _first_iterate(lines))
            )
        return cls(path, lines.values.shape, lines.values.dtype)

    def visit(self, step: Sweep, state: Any) -> Any:
        lines = Lines(np.empty(self.shape, self.dtype), np.empty(self.shape[0], np.int64))
        iterate = np.empty(self.shape)
        with self.path.open("r+b") as file:
            if any(file.readinto(part.data) != part.nbytes for part in (lines.places, lines.values, iterate)):
                raise OSError(f"the scratch file {self.path} was cut short")
            state = step(state, lines, iterate)
            file.seek(-iterate.nbytes, 1)
            file.write(iterate.data)
        return state


@dataclass(frozen=True, eq=False)
class _Passing:
    """A load that hands on a slot in place of a block."""

    slot: _InMemory | _OnDisk
    keys: tuple[Hashable, ...] = ()

    def __call__(self, *chunks: Array) -> Any:
        return self.slot


@dataclass(eq=False)
class _Kept:
    state: Any = None
    slots: list[_InMemory | _OnDisk] = field(default_factory=list)

    def merge(self, other: _Kept) -> _Kept:
        return _Kept(merge(self.state, other.state), self.slots + other.slots)


def _keep_here(keep: Keep, folder: Path | None, kept: _Kept | None, block: Block) -> _Kept:
    kept = kept or _Kept()
    kept.state, lines = keep(kept.state, block)
    if lines.values.size:
        kept.slots.append(_OnDisk.of(lines, folder) if folder else _InMemory(lines, _first_iterate(lines)))
    return kept


def _visit(step: Sweep, state: Any, slot: Any) -> Any:
    return slot.visit(step, state)


class LocalIterates:
    def __init__(self, executor: Executor, folder: Path | None) -> None:
        self.executor, self.folder = executor, folder
        self.loads: list[_Passing] = []

    def fill(self, tiling: Cut, keep: Keep) -> Any:
        """Keep what `keep` makes of every strip. Each iterate starts as a float64 copy of that."""
        kept = fold(
            tiling.strips, tiling.graph, partial(_keep_here, keep, self.folder), self.executor, "read"
        )
        assert kept is not None
        self.loads = [_Passing(slot) for slot in kept.slots]
        return kept.state

    def sweep(self, step: Sweep) -> Any:
        """One pass of `step`, which may change the iterates in place."""
        return fold(self.loads, {}, partial(_visit, step), replace(self.executor, progress=False), "sweep")


def _keep_there(keep: Keep, _: None, block: Block) -> tuple[Any, Array, Lines]:
    state, lines = keep(None, block)
    return state, _first_iterate(lines), lines


def _visit_there(lanes: Lanes, number: int, step: Sweep, lines: Lines, iterate: Array) -> tuple[Any, Array]:
    if not iterate.size:
        return None, iterate
    with lanes.one(number, 1):
        iterate = iterate.copy()  # a task may run twice
        return step(None, lines, iterate), iterate


class WorkerIterates:
    """The same, as futures. Only states come back; workers spill to their own disks what they cannot hold."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.lines: list[Any] = []
        self.iterates: list[Any] = []

    def fill(self, tiling: Cut, keep: Keep) -> Any:
        name, graph = f"read-{uuid4().hex}", dict(tiling.graph)
        step = add_constant(graph, name, partial(_keep_there, keep))
        leaf = leaf_maker(graph, name, tiling.strips, step, self.executor)
        state, self.iterates, self.lines = self._submit(
            graph, name, [leaf([strip]) for strip in tiling.strips], 2
        )
        return state.result()

    def sweep(self, step: Sweep) -> Any:
        # Nothing else refers to the old iterates, so each is freed as its successor appears.
        state, self.iterates = self._submit_sweep(step)
        return state.result()

    def _submit_sweep(self, step: Sweep) -> list[Any]:
        name = f"sweep-{uuid4().hex}"
        graph: Graph = {}
        operands, lanes = add_constant(graph, name, step), Lanes.of(self.executor, name, len(self.lines))
        pairs = enumerate(zip(self.lines, self.iterates, strict=True))
        tasks = [(partial(_visit_there, lanes, number), operands, *pair) for number, pair in pairs]
        return self._submit(graph, name, tasks, 1)

    def _submit(self, graph: Graph, name: str, tasks: list[Any], parts: int) -> list[Any]:
        """Each task gives a state, which is merged, and so many further parts, which stay where they are."""
        keys = [(name, number) for number in range(len(tasks))]
        graph.update(zip(keys, tasks, strict=True))
        wanted: list[Any] = [add_tree(graph, f"state-{name}", [(getitem, key, 0) for key in keys])]
        for part in range(1, parts + 1):
            kept = {(f"part{part}-{name}", key[1]): (getitem, key, part) for key in keys}
            graph.update(kept.items())
            wanted.append(list(kept))
        with sending_operands():
            return list(self.executor.client.get(cull(graph, wanted)[0], wanted, sync=False))


Iterates: TypeAlias = LocalIterates | WorkerIterates


@contextmanager
def iterates(executor: Executor, *, on_disk: bool) -> Iterator[Iterates]:
    """An empty store, which is cleared away afterwards whatever happens."""
    if executor.client is not None:
        store = WorkerIterates(executor)
        try:
            yield store
        finally:
            release(store.lines + store.iterates)
        return
    with scratch_folder() if on_disk else nullcontext() as folder:
        yield LocalIterates(executor, folder)
