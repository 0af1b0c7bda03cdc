"""One pass on the workers of a `distributed.Client`.

A pass goes in rounds, each a tree whose root comes to the client. The next round is submitted before this one
ends, so workers never wait; the scheduler holds two rounds whatever the size of the data; a lost worker costs
part of a round; and a new worker is counted in from the next.

Each worker is dealt a branch of the tree, from which idle ones may steal. Left alone, the scheduler gathers
tasks where their operands already are, and ends a pass with one worker busy.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count, pairwise
from math import ceil
from typing import Any
from uuid import uuid4

from dask.optimization import cull

from streampca.errors import InputError
from streampca.graph.detach import sources
from streampca.graph.executor import Executor, sending_operands
from streampca.graph.parcel import Parcel, Shared
from streampca.graph.progress import cluster_progress
from streampca.graph.tasks import Graph, add_constant, add_merges, add_tree, chunk_keys, merge, run_loads
from streampca.graph.tiling import Load, Strip
from streampca.graph.worker import Lanes
from streampca.typing import Array

_TASKS_A_THREAD = 2
_LOADS_A_TASK = 32
_FEWEST_SAVES = 4


def _read(lanes: Lanes, tick: tuple[int, int], group: Parcel, operands: Parcel, *chunks: Array) -> Parcel:
    step, origins = operands.contents
    with lanes.one(*tick):
        state = run_loads(group.open(origins), lanes.spare, None, step, *chunks)
    return Parcel(state, Shared(operands.arrays))


def _merge(operands: Parcel, first: Parcel, second: Parcel) -> Parcel:
    shared = Shared(operands.arrays)
    return Parcel(merge(first.open(shared), second.open(shared)), shared)


def _read_rows(
    lanes: Lanes, tick: tuple[int, int], group: Parcel, step: Any, origins: Parcel, *chunks: Array
) -> Any:
    with lanes.one(*tick):
        return run_loads(group.open(origins.contents), lanes.spare, None, step, *chunks)


def leaf_maker(
    graph: Graph, name: str, strips: Sequence[Strip], step: Hashable, executor: Executor
) -> Callable[[Sequence[Load]], tuple[Any, ...]]:
    """For the graph of a lazy result: makes the task that folds some of the strips, or of their tiles."""
    if executor.client is None:
        return lambda group: (partial(run_loads, group, 0, None), step, *chunk_keys(group))
    origins, numbers = Shared(sources(strips)), count()
    lanes = Lanes.of(executor, name, sum(len(strip.tiles) for strip in strips))
    key = add_constant(graph, f"read-{name}", Parcel(origins))

    def leaf(group: Sequence[Load]) -> tuple[Any, ...]:
        tick = next(numbers), sum(len(load.tiles) if isinstance(load, Strip) else 1 for load in group)
        return partial(_read_rows, lanes, tick, Parcel(group, origins)), step, key, *chunk_keys(group)

    return leaf


def release(futures: Iterable[Any]) -> None:
    """At once, though a traceback may hold them. `Client.cancel` can trip an assertion in the scheduler."""
    for future in futures:
        future.release()


def _rounds(total: int, executor: Executor, longest: int) -> Iterator[dict[str | None, list[range]]]:
    """Each round's groups of loads, all of about one length, dealt to the workers that there are by then."""
    start, saves = 0, _FEWEST_SAVES if executor.checkpoint else 1
    while start < total:
        workers = executor.client.nthreads() or {None: 1}
        lanes = [worker for worker in sorted(workers) for _ in range(min(workers[worker], executor.lanes))]
        tasks, left = _TASKS_A_THREAD * len(lanes), total - start
        size = min(left, max(tasks, min(tasks * longest, ceil(total / saves))))
        size = ceil(left / ceil(left / size))
        tasks = min(tasks, size)
        dealt = defaultdict(list)
        for task, ends in enumerate(pairwise(start + size * task // tasks for task in range(tasks + 1))):
            dealt[lanes[task * len(lanes) // tasks]].append(range(*ends))
        yield dealt
        start += size


def on_workers(
    loads: Sequence[Load], inputs: Mapping[Hashable, Any], step: Any, executor: Executor, label: str
) -> Generator[tuple[Any, int]]:
    """The state and the length of each run of loads, in order."""
    from distributed import KilledWorker

    client, name = executor.client, f"{label.replace(' ', '-')}-{uuid4().hex}"
    origins, lanes = Shared(sources(loads)), Lanes.of(executor, name, len(loads))
    operands, numbers = Parcel((step, origins)), count()
    pending: deque[tuple[Any, int]] = deque()

    def submit(graph: Graph, keys: list[Hashable], worker: str | None = None) -> list[Any]:
        placing = {"workers": worker, "allow_other_workers": True} if worker else {}
        with sending_operands():
            futures: list[Any] = client.get(cull(graph, keys)[0], keys, sync=False, **placing)
        return futures

    def add_branch(graph: Graph, groups: list[range]) -> Hashable:
        leaves = []
        for group in groups:
            part = loads[group.start : group.stop]
            task = partial(_read, lanes, (group.start, len(group)), Parcel(part, origins))
            leaves.append((task, key, *chunk_keys(part)))
        return add_tree(graph, name, leaves, (_merge, key), numbers)

    def deal(held: Any, dealt: dict[str | None, list[range]]) -> Any:
        branches: Graph = {}
        for worker, groups in dealt.items():
            root = add_branch(graph := {key: held}, groups)
            (branches[root],) = submit(graph, [root], worker)
        graph = {key: held, **branches}
        return submit(graph, [add_merges(graph, name, list(branches), (_merge, key), numbers)])[0]

    def oldest() -> tuple[Any, int]:
        future, length = pending[0]
        try:
            state = future.result().open(Shared(operands.arrays))
        except KilledWorker:
            raise InputError(
                f"workers kept dying in the pass '{label}', most likely for want of memory: "
                "lower `memory`, or give the workers more"
            ) from None
        pending.popleft()
        return state, length

    graph = dict(inputs)
    key = add_constant(graph, name, operands)
    try:
        with cluster_progress(client, executor.progress, label):
            if inputs:
                # Chunks that share tasks go in one graph, or each round would run those again.
                rounds = [list(chain(*dealt.values())) for dealt in _rounds(len(loads), executor, 1)]
                roots = submit(graph, [add_branch(graph, groups) for groups in rounds])
                pending.extend(zip(roots, (sum(map(len, groups)) for groups in rounds), strict=True))
            else:
                (held,) = submit(graph, [key])
                for dealt in _rounds(len(loads), executor, _LOADS_A_TASK):
                    pending.append((deal(held, dealt), sum(map(len, chain(*dealt.values())))))
                    if len(pending) > 1:
                        yield oldest()
            while pending:
                yield oldest()
    finally:
        release(future for future, _ in pending)
