"""The tasks that every pass is made of, in threads or on workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any, TypeAlias, TypeVar

from streampca.block import Block
from streampca.graph.detach import tiles_of
from streampca.graph.tiling import Load
from streampca.readers.buffers import reusing_buffers
from streampca.typing import Array

State = TypeVar("State")
Step: TypeAlias = Callable[[State | None, Block], State | None]
Graph: TypeAlias = dict[Hashable, Any]

_MOST_AHEAD = 4


def _read_ahead(loads: Sequence[Load], spare: int) -> Generator[Block]:
    """The blocks in order, with as many of the next ones on their way as `spare` bytes hold."""
    waiting, largest = deque(loads), 1
    coming: deque[Future[Block]] = deque()

    def take() -> Block:
        nonlocal largest
        block = coming.popleft().result() if coming else waiting.popleft()()
        largest = max(largest, 2 * block.values.nbytes)  # encoded and decoded
        while waiting and len(coming) < min(_MOST_AHEAD, spare // largest):
            coming.append(pool.submit(waiting.popleft()))
        return block

    with ThreadPoolExecutor(_MOST_AHEAD) as pool:
        while waiting or coming:
            yield take()


def run_loads(
    loads: Sequence[Load], spare: int, go_on: Callable[[], bool] | None, step: Step[State], *chunks: Array
) -> State | None:
    """A task changes only the state that it made, so it can safely run twice."""
    if spare and not chunks and any(getattr(tile, "remote", False) for tile in tiles_of(loads[0])):
        blocks = _read_ahead(loads, spare)
    else:
        remaining = iter(chunks)
        blocks = (load(*(next(remaining) for _ in load.keys)) for load in loads)
    state = None
    with closing(blocks), reusing_buffers():
        for _ in loads:
            state = step(state, next(blocks))
            if go_on is not None and not go_on():
                break
    return state


def merge(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return first.merge(second)


def chunk_keys(loads: Sequence[Load]) -> list[Hashable]:
    return [key for load in loads for key in load.keys]


def add_merges(
    graph: Graph, name: str, level: list[Hashable], merger: tuple[Any, ...], numbers: Iterator[int]
) -> Hashable:
    """Add a tree of merges over the keys in `level`. Returns the key of the root."""
    while len(level) > 1:
        pairs, level = zip(level[::2], level[1::2], strict=False), level[len(level) // 2 * 2 :]
        merges: Graph = {(f"merge-{name}", next(numbers)): (*merger, *pair) for pair in pairs}
        graph.update(merges)
        level = [*merges, *level]
    return level[0]


def add_tree(
    graph: Graph,
    name: str,
    leaves: Sequence[Any],
    merger: tuple[Any, ...] = (merge,),
    numbers: Iterator[int] | None = None,
) -> Hashable:
    """Add the tasks `leaves` and a tree of merges. Returns the key of the root."""
    numbers = numbers or count(len(graph))
    tasks: Graph = {(name, next(numbers)): leaf for leaf in leaves}
    graph.update(tasks)
    return add_merges(graph, name, list(tasks), merger, numbers)


def _identity(value: Any) -> Any:
    return value


def add_constant(graph: Graph, name: str, value: Any) -> Hashable:
    """A task of its own, so that a large operand travels to each worker once."""
    graph[f"operands-{name}"] = (partial(_identity, value),)
    return f"operands-{name}"
