"""The graph of a pass: tasks that each reduce some blocks, and a tree that combines their states."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import Event
from typing import Any
from uuid import uuid4

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from streampca.block import Block
from streampca.engine.cluster import worker_slot
from streampca.engine.panels import TEAM
from streampca.engine.partition import Graph, Inputs, Read
from streampca.engine.reduction import Reduction, RowMap
from streampca.engine.scheduler import Advance
from streampca.engine.team import thread_team
from streampca.linalg.blas import blas_threads
from streampca.readers.lazy import reusing_buffers
from streampca.typing import Array

_MOST_AHEAD = 4  # blocks that a task reads ahead


@dataclass(frozen=True, eq=False)
class TaskLimits:
    """What one task may use.

    Attributes
    ----------
    threads : int
        The tasks that may hold blocks at once in a process.
    blas_threads : int or None
        The BLAS threads that the task sets for itself. None where the executor has set them.
    read_ahead : int
        The bytes with which a task may read its next blocks while it works.
    stop : Event, optional
        In this process only: set once another task has failed, or the user has interrupted.
    advance : callable, optional
        In this process only: moves the progress bar.
    team : tuple of int, optional
        In a pass over panels: the threads that compute, and those that read.
    """

    threads: int
    blas_threads: int | None = None
    read_ahead: int = 0
    stop: Event | None = None
    advance: Advance | None = None
    team: tuple[int, int] | None = None

    def go_on(self) -> bool:
        """Report a block as done, and return whether to start on the next."""
        if self.advance is not None:
            self.advance(advance=1)
        return self.stop is None or not self.stop.is_set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Keep a task within these limits."""
        with ExitStack() as stack:
            stack.enter_context(reusing_buffers())
            if self.blas_threads is not None:
                stack.enter_context(worker_slot(self.threads))
                stack.enter_context(blas_threads(self.blas_threads))
            yield


@dataclass(frozen=True, eq=False, repr=False)  # a failed task is logged, and the inputs may hold credentials
class Operands:
    """All that the tasks of a pass share. It is a task of its own, so that it goes to each worker once."""

    reduction: Reduction[Any]
    inputs: Inputs
    limits: TaskLimits
    row_map: RowMap | None = None
    token: str = field(default_factory=lambda: uuid4().hex)

    def __dask_tokenize__(self) -> str:
        """Spare Dask a hash of the arrays, which may be hundreds of megabytes."""
        return self.token


def _read_ahead(reads: Sequence[Read], inputs: Inputs, room: int) -> Generator[Block]:
    """Yield the blocks in order, with as many of the next ones on their way as `room` bytes hold."""
    waiting, largest = deque(reads), 1
    coming: deque[Future[Block]] = deque()

    def take() -> Block:
        nonlocal largest
        block = coming.popleft().result() if coming else waiting.popleft()(inputs)
        largest = max(largest, 2 * block.values.nbytes)  # encoded and decoded
        while waiting and len(coming) < min(_MOST_AHEAD, room // largest):
            coming.append(pool.submit(waiting.popleft(), inputs))
        return block

    with ThreadPoolExecutor(_MOST_AHEAD) as pool:
        while waiting or coming:
            yield take()


def _reduce_blocks(reads: Sequence[Read], operands: Operands, *chunks: Array) -> Any:
    reduction, limits, inputs = operands.reduction, operands.limits, operands.inputs
    with limits.applied(), ExitStack() as stack:
        if limits.team and TEAM not in inputs:
            inputs = {**inputs, TEAM: stack.enter_context(thread_team(*limits.team))}
        if limits.read_ahead and not chunks:
            blocks = _read_ahead(reads, inputs, limits.read_ahead)
        else:
            remaining = iter(chunks)
            blocks = (read(inputs, *(next(remaining) for _ in read.keys)) for read in reads)
        stack.callback(blocks.close)
        state = reduction.start()
        for _ in reads:  # no name holds a block while the next one is read
            state = reduction.update(state, next(blocks))
            if not limits.go_on():
                break
    return state


def _combine(operands: Operands, first: Any, second: Any) -> Any:
    return operands.reduction.join(first, second)


def _identity(value: Any) -> Any:
    return value


class GraphBuilder:
    """Adds the tasks of one pass to `graph`, under keys that start with `name`."""

    def __init__(self, name: str, operands: Operands, graph: Graph) -> None:
        self.name, self.graph, self._numbers = name, dict(graph), count()
        self.operands = f"operands-{name}"
        # Inside a partial, Dask neither searches the operands for keys nor copies them into other tasks.
        self.graph[self.operands] = Task(self.operands, partial(_identity, operands))

    def add(self, prefix: str, function: Callable[..., Any], *keys: Key) -> Key:
        """Add a task that calls `function` on the results of `keys`, and return its key."""
        key = f"{prefix}{self.name}", next(self._numbers)
        self.graph[key] = Task(key, function, *map(TaskRef, keys))
        return key

    def add_reads(self, reads: Sequence[Read], prefix: str = "") -> Key:
        """Add a task that reduces these blocks to one state."""
        chunks = [key for read in reads for key in read.keys]
        return self.add(prefix, partial(_reduce_blocks, reads), self.operands, *chunks)

    def add_tree(self, states: list[Key]) -> Key:
        """Add a binary tree that combines these states, and return its root."""
        while len(states) > 1:
            pairs, odd = zip(states[::2], states[1::2], strict=False), states[len(states) // 2 * 2 :]
            states = [*(self.add("merge-", _combine, self.operands, *pair) for pair in pairs), *odd]
        return states[0]
