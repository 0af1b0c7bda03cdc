"""The executor, which runs every pass over data."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil, prod
from threading import Event
from typing import Any, Protocol
from uuid import uuid4

import dask
import dask.local
import numpy as np
import xarray as xr
from dask.core import flatten
from dask.optimization import cull
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from streampca.block import Block
from streampca.engine.cache import BlockCache
from streampca.engine.cluster import Cluster, active_scheduler
from streampca.engine.mapping import MapPlan, fill_rows
from streampca.engine.memory import SMALL, BlockPlan, Footprint, best_plan
from streampca.engine.panels import CACHE, fed_panels, thin_panels
from streampca.engine.partition import (
    Graph,
    Partition,
    Read,
    Tiling,
    inlined,
    merged_graph,
    tiling,
    whole_block,
)
from streampca.engine.progress import expect, progress_bar
from streampca.engine.rechunk import lazily_rechunked, shuffled, spilled
from streampca.engine.reduction import FusedSum, Reduction, RowMap, State
from streampca.engine.resources import Resources, machine_memory, parse_memory
from streampca.engine.scheduler import Advance, Handle, Scheduler
from streampca.engine.sparse import sparse_tiling
from streampca.engine.spill import clear_abandoned, scratch_root, spill_store
from streampca.engine.tasks import GraphBuilder, Operands, TaskLimits
from streampca.engine.team import Team, thread_team
from streampca.engine.waves import computed_in_waves
from streampca.errors import InputError
from streampca.linalg.blas import blas_threads
from streampca.netcdf_lock import netcdf_lock
from streampca.readers import Source
from streampca.shared_settings import SharedSetting, keeping_warning_filters
from streampca.typing import Array

_BLOCKS_A_TASK = 32  # where a pass goes in waves, which bounds the work that a failure loses
_PANELS_A_TASK = 128  # more, as the state that each task sends is about the size of a panel
_MIN_WAVES = 16  # in a pass that has a checkpoint, or whose Dask chunks a cluster computes
_SMALL_MATRIX = 1024  # the side up to which BLAS threads gain little, and then spin against what runs next


def _file_cache_size() -> int:
    return int(xr.get_options()["file_cache_maxsize"])  # type: ignore[no-untyped-call]


def _resize_file_cache(size: int) -> None:
    with netcdf_lock():  # xarray closes the files that no longer fit, and takes no lock to do so
        xr.set_options(file_cache_maxsize=size)  # type: ignore[no-untyped-call]


_file_cache = SharedSetting(_file_cache_size, _resize_file_cache)


def _do_nothing(*_: object) -> None:
    pass


class SavedPass(Protocol):
    """One pass's place in a checkpoint, which holds the state of its first so many blocks."""

    def restore(self) -> tuple[Any, int]:
        """Return the state, and the number of blocks in it."""

    def due(self) -> bool:
        """Return whether enough time has passed to save again."""

    def save(self, state: Any, done: int) -> None:
        """Keep the state of the first `done` blocks."""


@dataclass(frozen=True)
class Executor:
    """Runs passes over data within a budget, on Dask's threads, a cluster or any scheduler that is set.

    Attributes
    ----------
    memory : int
        The bytes by which this process, or each worker of a cluster, may grow.
    cores : int
        The threads that share that memory.
    threads : int
        How many of them hold blocks at once. The others serve BLAS.
    progress : bool or None
        Whether to show progress bars. None shows them on a terminal.
    scheduler : Scheduler
        What runs the graphs.
    workers : int
        How many processes have such memory and cores.
    spare : int
        The part of `memory` that the plan in hand leaves, which may be used to read ahead.
    checkpoint : callable, optional
        Gives the `SavedPass` for a reduction over some reads.
    open_files : int, optional
        How many files xarray may keep open, where their caches would crowd the budget.
    check_inputs : callable
        Raises if the files that are being read have changed. Each pass ends with it.
    fused_sum : FusedSum, optional
        What the first `full_pass` is to sum besides its own state.
    summing : bool
        Whether this executor is inside that pass.
    team : tuple of int, optional
        For passes over panels: the threads of the one task in each process that compute, and those that read.
    """

    memory: int
    cores: int
    threads: int
    progress: bool | None = None
    scheduler: Scheduler = Scheduler()  # noqa: RUF009  # it is immutable
    workers: int = 1
    spare: int = 0
    checkpoint: Callable[[Reduction[Any], Sequence[Read]], SavedPass] | None = None
    open_files: int | None = None
    check_inputs: Callable[[], None] = lambda: None
    fused_sum: FusedSum | None = None
    summing: bool = False
    team: tuple[int, int] | None = None

    @classmethod
    def detect(
        cls,
        memory: float | str | None,
        progress: bool | None,
        source: Source | None = None,
        *,
        local: bool = False,
    ) -> Executor:
        """Make an executor for passes over `source`, from the options of a model and Dask's configuration.

        The work stays in this process if it is to be `local`, or if no other can read the source.
        """
        scheduler = active_scheduler(local=local or (source is not None and source.local))
        if isinstance(scheduler, Cluster):
            limit, cores, workers = scheduler.capacity()
        else:
            serial = scheduler.get is dask.local.get_sync
            limit, cores, workers = machine_memory(), serial or dask.config.get("num_workers", None), 1
        cores, budget = int(cores or CPU_COUNT), limit // 4 if memory is None else parse_memory(memory)
        executor = cls(budget, cores, cores, progress, scheduler, workers)
        if source is None or not (source.paths or source.inputs):
            return executor
        keep = source.file_cache and max(cores + 1, budget // (4 * source.file_cache))
        executor = replace(executor, open_files=keep if 0 < keep < len(source.paths) else None)
        return replace(executor, check_inputs=source.change_guard) if source.inputs else executor

    @cached_property
    def resources(self) -> Resources:
        """What a plan may use."""
        scheduler, resumable = self.scheduler, self.checkpoint is not None
        return Resources(
            self.memory, self.cores, self.workers, scheduler.remote, scheduler.shares_memory, resumable
        )

    def local(self) -> Executor:
        """Return an executor whose tasks run in this process."""
        return self if self.scheduler.shares_memory else replace(self, scheduler=Scheduler(), workers=1)

    # BLAS threads and other settings of the process

    @contextmanager
    def running(self) -> Iterator[None]:
        """Share the cores between the threads and BLAS. On a cluster, leave half to any local workers."""
        with keeping_warning_filters(), ExitStack() as stack:
            own = CPU_COUNT // 2 if self.scheduler.remote else self.cores // self.threads
            stack.enter_context(blas_threads(own))
            if self.open_files:
                stack.enter_context(_file_cache.set(min(self.open_files, _file_cache_size())))
            yield

    def dense_algebra(self, side: int) -> AbstractContextManager[Any]:
        """Limit BLAS to one thread between passes, if the matrices there have a small `side`."""
        return blas_threads(1) if side <= _SMALL_MATRIX else nullcontext()

    def progress_bar(self, label: str, total: int | None = None) -> AbstractContextManager[Advance]:
        """Show a progress bar, if the options ask for one."""
        return progress_bar(self.progress, label, total)

    def expect(self, passes: int, nbytes: int) -> None:
        """Tell the progress bar that about so many passes, of `nbytes` decoded each, have yet to start."""
        expect(passes, nbytes)

    def task_limits(self, partition: Partition, stop: Event, advance: Advance | None) -> TaskLimits:
        """Return what each task of a pass over `partition` may use."""
        read_ahead = self.spare // self.threads if partition.over_network and not self.team else 0
        if self.scheduler.shares_memory:
            return TaskLimits(self.threads, None, read_ahead, stop, advance, self.team)
        return TaskLimits(self.threads, self.cores // self.threads, read_ahead, team=self.team)

    @contextmanager
    def thread_team(self) -> Iterator[Team]:
        """Start a team in this process, for work on large arrays and for local passes over panels."""
        threads, readers = (CPU_COUNT, 1) if self.scheduler.remote else self.team or (self.threads, 1)
        with blas_threads(1), thread_team(threads, readers) as team:
            yield team

    # Planning and partitioning

    def plan(self, source: Source, footprint: Footprint) -> BlockPlan:
        """Return the quickest way to read `source` that fits the budget.

        If none fits, the plan needs little more than the least, and its `memory` is a budget that would do.
        """
        return best_plan(source, footprint, self.resources)

    def following(self, plan: BlockPlan) -> Executor:
        """Return an executor that keeps to the threads and the memory of `plan`."""
        spare = max(self.memory - plan.memory, 0)
        if plan.readers and not plan.sparse_rows:
            return replace(self, cores=1, threads=1, spare=spare, team=(plan.threads, plan.readers))
        # Passes take turns between NumPy's BLAS and SciPy's, whose idle threads spin.
        cores = max(plan.threads, self.cores // 2)
        return replace(self, cores=cores, threads=plan.threads, spare=spare, team=None)

    @contextmanager
    def partition(self, source: Source, plan: BlockPlan, rows: Array | None = None) -> Iterator[Partition]:
        """Cut a source into the blocks of `plan`, for any number of passes.

        Given a boolean mask `rows`, blocks that hold none of those rows may be left out.
        """
        if not source.in_memory:  # a run that needs no scratch itself still tidies up after a killed one
            clear_abandoned(scratch_root())
        if plan.readers:
            max_rows = plan.sub_block // source.n_features if plan.rechunk == "reread" else None
            panels = thin_panels(
                self._sparse_tiling(source, plan)
                if plan.sparse_rows
                else tiling(source, "rows", plan.block, whole=False, max_rows=max_rows)
            )
            with self._cache(plan) as inputs:
                yield replace(panels, inputs={**panels.inputs, **inputs})
        elif plan.sparse_rows:
            yield self._sparse_tiling(source, plan).regions(rows)
        elif plan.axis is None:
            yield tiling(source, "rows", plan.block, whole=False).regions(rows)
        elif plan.copies:
            copying = replace(self.following(plan), checkpoint=None, summing=False)
            with spill_store(on_disk=plan.rechunk == "disk") as store:
                yield spilled(source, plan.axis, plan.block, store, copying.reduce)
        elif plan.rechunk == "workers":
            yield shuffled(source, plan.axis, plan.block)
        elif plan.axis == "rows" and source.from_dask and plan.memory > self.memory:
            yield self._thin_rows(source).joined(rows)
        else:
            max_rows = max(1, plan.block // source.n_features) if plan.rechunk == "reread" else None
            yield tiling(source, plan.axis, plan.block, max_rows=max_rows).joined(rows)

    def _sparse_tiling(self, source: Source, plan: BlockPlan) -> Tiling:
        return sparse_tiling(source, plan.block, plan.sparse_rows, plan.threads * self.workers)

    @contextmanager
    def _cache(self, plan: BlockPlan) -> Iterator[dict[str, BlockCache]]:
        """Yield the inputs that give a partition the plan's cache, if it has one."""
        if not plan.cache:
            yield {}
            return
        cache = BlockCache(plan.cache, on_disk=plan.scratch > 0)
        with ExitStack() as stack:
            stack.callback(cache.clear)
            if self.scheduler.remote:
                # A result on each worker refers to its cache, which so lasts no longer than this client.
                keys: list[Key] = [f"cache-{uuid4().hex}" for _ in range(self.scheduler.slots(1))]
                graph = {key: Task(key, partial(list, [cache])) for key in keys}
                stack.callback(
                    self.scheduler.release, replace(self, threads=1).submit(graph, keys, spread=keys)
                )
            yield {CACHE: cache}

    def _thin_rows(self, source: Source) -> Tiling:
        """Cut Dask chunks that are too thick for the budget, for a pass that cannot use a rechunked copy."""
        max_rows = self.resources.rows_within_budget(8 * source.n_features)
        cut = partial(tiling, axis="rows", size=max_rows * source.n_features, max_rows=max_rows)
        with suppress(InputError):  # with no scratch disk, Dask holds the chunks
            source = lazily_rechunked(source, cut(source).lengths, self.resources)
        return cut(source)

    def small_block(self, source: Source, limit: int) -> Block | None:
        """Read a source of at most `limit` values with no graph. Return None if it needs a pass."""
        return whole_block(source, limit) if self.scheduler.shares_memory else None

    # Reducing

    @contextmanager
    def full_pass(self, kept: Array | None) -> Iterator[Executor]:
        """Yield an executor for reductions that together read every value once, and use the rows `kept`.

        The first such pass also takes the `fused_sum`.
        """
        if (fused_sum := self.fused_sum) is None or fused_sum.complete:
            yield self
            return
        fused_sum.total, fused_sum.kept = None, kept
        yield replace(self, summing=True)
        fused_sum.complete = True

    def reduce(
        self, reduction: Reduction[State], data: Source | Partition, rows: Array | None = None
    ) -> State | None:
        """Fold every block into one state, in one pass.

        Which blocks meet in which order depends only on the numbers of threads and workers, so that like runs
        give the same bits.

        Parameters
        ----------
        reduction : Reduction
            What to do to the blocks.
        data : Source or Partition
            A source is first cut into blocks that suit the reduction's footprint.
        rows : ndarray of bool, optional
            For a source, the only rows that matter. Blocks may hold others too.

        Returns
        -------
        state or None
            None if the reduction has no `init`, and no block gave a state.
        """
        if isinstance(data, Source):
            if not data.n_samples:
                return reduction.start()
            plan = self.plan(data, reduction.footprint)
            with self.partition(data, plan, rows) as partition:
                return self.following(plan).reduce(reduction, partition)
        with self.checking_inputs():
            if self.summing and self.fused_sum is not None:
                return self.fused_sum.take(self._resume(self.fused_sum.fused_with(reduction), data))
            return self._resume(reduction, data)

    @contextmanager
    def checking_inputs(self) -> Iterator[None]:
        """End a pass by making sure that its files have not changed."""
        try:
            yield
        except InputError:
            self.check_inputs()  # a change explains whatever else was found
            raise
        self.check_inputs()

    def _resume(self, reduction: Reduction[State], partition: Partition) -> State | None:
        """Reduce the blocks that no checkpoint holds yet."""
        reads, at_hand = partition.reads, self.scheduler.shares_memory and not partition.graph
        if len(reads) == 1 and at_hand and not (self.progress or self.checkpoint or self.team):
            return reduction.update(reduction.start(), reads[0](partition.inputs))
        saved = self.checkpoint(reduction, reads) if self.checkpoint and reads else None
        state: State | None
        state, done = saved.restore() if saved else (None, 0)
        if done == len(reads):
            return state if reads else reduction.start()
        partition = partition.select(reads[done:])
        if partition.graph and self.team and self.scheduler.shares_memory:
            readers = self.team[1]
            compute = partial(replace(self, cores=readers, threads=readers).in_waves, partition.graph)
            partition = fed_panels(partition, readers, compute)
        elif partition.graph and len(reads) >= self.threads * self.workers:
            partition = inlined(partition)
        try:
            with closing(self._waves(reduction, partition)) as waves:
                for part, count in waves:
                    state, done = reduction.join(state, part), done + count
                    del part
                    if saved and saved.due():
                        saved.save(state, done)
        finally:
            if saved:
                saved.save(state, done)
        return state

    def _task_groups(self, partition: Partition, consecutive: bool) -> Iterator[list[Sequence[Read]]]:
        """Yield the reads of each task of each wave.

        A wave has a task for each thread that there is by then, so that a new worker joins in with the next.
        Threads in this process take all their blocks in one wave, unless progress is to be saved.
        """
        reads, start, remote = partition.reads, 0, self.scheduler.remote
        min_waves = 2 if remote and not self.team else 1
        most = _PANELS_A_TASK if self.team and not self.checkpoint else _BLOCKS_A_TASK
        if self.checkpoint or (remote and partition.graph):
            min_waves = _MIN_WAVES
        while left := len(reads) - start:
            slots = self.scheduler.slots(self.threads)
            per_task = ceil(len(reads) / (min_waves * slots))
            if (remote or self.checkpoint) and not partition.graph:
                per_task = min(per_task, most)
            waves_left = ceil(left / (slots * per_task))
            wave = reads[start : start + slots * ceil(left / (waves_left * slots))]  # all of about one size
            # Chunks that Dask computes must come one task at a time, or it would hold them all.
            tasks = len(wave) if partition.graph else min(slots, len(wave))
            if consecutive:
                yield [wave[len(wave) * i // tasks : len(wave) * (i + 1) // tasks] for i in range(tasks)]
            else:
                yield [wave[task::tasks] for task in range(tasks)]
            start += len(wave)

    def _waves(
        self, reduction: Reduction[State], partition: Partition
    ) -> Generator[tuple[State | None, int]]:
        """Run a pass, and yield the state and the number of blocks of each wave, in order."""
        scheduler, stopped = self.scheduler, Event()
        pending: deque[tuple[Handle, int]] = deque()
        with self.progress_bar(reduction.name, len(partition.reads)) as advance, self.running():

            def finish_oldest() -> tuple[State | None, int]:
                state, count = scheduler.fetch(pending[0][0]), pending.popleft()[1]
                advance(advance=0 if scheduler.shares_memory else count)
                return state, count

            operands = Operands(reduction, partition.inputs, self.task_limits(partition, stopped, advance))
            builder = GraphBuilder(
                f"{reduction.name.replace(' ', '-')}-{uuid4().hex}", operands, partition.graph
            )
            base, shared = dict(builder.graph), []
            if scheduler.remote:  # every wave uses the one copy that the cluster keeps
                (base[builder.operands],) = shared = self.submit(base, [builder.operands])
            waves = self._task_groups(partition, reduction.consecutive)
            # Chunks that share tasks go to a cluster in one graph, or each wave would compute those again.
            batches = [list(waves)] if scheduler.remote and partition.graph else ([wave] for wave in waves)
            try:
                for batch in batches:
                    builder.graph = dict(base)
                    tasks = [list(map(builder.add_reads, wave)) for wave in batch]
                    roots = [builder.add_tree(wave) for wave in tasks]
                    spread = () if partition.graph else tasks[0]  # Dask puts a task beside its chunks
                    handles = self.submit(builder.graph, roots, stop=stopped, spread=spread)
                    pending.extend(zip(handles, (sum(map(len, wave)) for wave in batch), strict=True))
                    del handles
                    # A cluster has the next wave before this one ends, so that its workers never wait.
                    while len(pending) > (1 if scheduler.remote else 0):
                        yield finish_oldest()
                while pending:
                    yield finish_oldest()
            finally:
                scheduler.release([*shared, *(handle for handle, _ in pending)])

    def submit(
        self,
        graph: Graph,
        keys: list[Key],
        advance: Advance | None = None,
        stop: Event | None = None,
        spread: Sequence[Key] = (),
    ) -> list[Handle]:
        """Start on `keys`, as `Scheduler.submit` does, with the tasks `spread` shared between the workers."""
        graph = self.scheduler.spread(cull(graph, keys)[0], spread, self.threads)
        return self.scheduler.submit(graph, keys, self.threads, advance, stop)

    def in_waves(self, graph: Graph, waves: Sequence[Sequence[Key]]) -> Generator[list[Any]]:
        """Yield the results of each wave of keys in turn, and run no task twice."""

        def submit(graph: Graph, keys: list[Key]) -> list[Handle]:
            with self.running():
                return self.submit(graph, keys)

        return computed_in_waves(self.scheduler, submit, graph, waves)

    # Mapping

    def for_map(self, source: Source, row_map: RowMap) -> Executor:
        """Return the executor with which to `compute` a lazy result of `map`."""
        if not source.n_samples:
            return self
        return replace(self, threads=MapPlan.of(source, row_map, self.resources, lazy=True).threads)

    def map(self, row_map: RowMap, source: Source, name: str, *, lazy: bool) -> Any:
        """Apply a function to each sample.

        Parameters
        ----------
        row_map : RowMap
            The function.
        source : Source
            The samples.
        name : str
            Names the progress bar and the Dask tasks.
        lazy : bool
            Whether to return a Dask array. Only data in memory may be mapped at once.

        Returns
        -------
        ndarray or dask.array.Array of shape (*source.sample_shape, *row_map.shape)
            The results.
        """
        shape, width = (*source.sample_shape, *row_map.shape), prod(row_map.shape)
        if not source.n_samples:
            return np.empty(shape, row_map.dtype)
        # For so few values, threads would cost more than they save.
        few = min(max(self.memory // 128, SMALL), 8 * SMALL)
        if not lazy and source.n_samples * width <= few and (block := whole_block(source, few)):
            return row_map.finish(row_map.step(None, block)).reshape(shape)

        plan = MapPlan.of(source, row_map, self.resources, lazy=lazy)
        if lazy:  # whoever computes it may not know to limit BLAS, so its tasks do
            return plan.lazy_result(name, TaskLimits(plan.threads, self.cores // plan.threads))
        executor = replace(self.local(), threads=plan.threads)
        return executor.map_blocks(row_map, plan.tiling().joined(), source.n_samples, name).reshape(shape)

    def map_blocks(self, row_map: RowMap, partition: Partition, n_samples: int, name: str) -> Array:
        """Apply a function to blocks of whole rows in this process, and return a row for each sample."""
        out = np.empty((n_samples, prod(row_map.shape)), row_map.dtype)
        self.reduce(Reduction(name, partial(fill_rows, row_map, out)), partition)
        return out

    def compute(self, arrays: Sequence[Any], label: str) -> list[Array]:
        """Compute Dask arrays whose results are small, such as sums or the flags that a write returns."""
        graph = merged_graph(arrays)
        keys = [key for array in arrays for key in flatten(array.__dask_keys__())]
        # Given one last task, Dask works through neighbouring chunks together. Given many, it jumps about,
        # and holds each chunk that a rechunk has used in part until it comes back for the rest.
        last = f"{label}-done-{uuid4().hex}"
        graph[last] = Task(last, _do_nothing, *map(TaskRef, keys))
        keys.append(last)
        with self.progress_bar(label) as advance, self.running():
            handles = dict(zip(keys, self.submit(graph, keys, advance), strict=True))

        def assemble(keys: Any) -> Any:
            return (
                list(map(assemble, keys)) if isinstance(keys, list) else self.scheduler.fetch(handles[keys])
            )

        try:
            return [np.block(assemble(array.__dask_keys__())).reshape(array.shape) for array in arrays]
        finally:
            self.scheduler.release(handles.values())
