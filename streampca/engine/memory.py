"""The memory model: what a pass needs, and the size of block that keeps it inside the budget.

Every pass declares a `Footprint`. `block_plans` lists the ways to read a source for it, each with the largest
blocks that fit, its peak memory and a rough time. Nothing is read to make a plan.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import ceil, log2
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from streampca.engine.partition import Axis, over_network, smallest_block
from streampca.engine.resources import Resources, machine_memory
from streampca.engine.spill import scratch_space
from streampca.readers import Source
from streampca.readers.lazy import RECYCLED_BYTES

# What is done about chunks that lie across the blocks. "memory" and "disk" make a rechunked copy in one read,
# "workers" shuffle the data in each pass, and "reread" decodes a chunk once for each block that cuts it.
Rechunk: TypeAlias = Literal["memory", "disk", "workers", "reread"]
COPIES: tuple[Rechunk, ...] = ("memory", "disk", "workers")
ANY_RECHUNK: tuple[Rechunk, ...] = (*COPIES, "reread")

USABLE = 0.91  # the share of a budget that is planned; the rest is for the allocator, BLAS and objects
SMALL = 1 << 18  # so few values are not worth a second thread
_OVERHEAD_BYTES = 45e6  # what that rest comes to, which is a larger share of a small budget
_MODEST_SCRATCH = 4e9  # bytes, which the page cache is likely to hold, and any disk to have room for
_LARGE_SCRATCH_RISK = 1.5  # times its time that a plan with more counts for
_REGION_VALUES, _REGION_BYTES = 1 << 20, 1500  # what a reader of a panel takes at once, and its description
_PANEL_VALUES = 1 << 22  # for each thread, which makes the waits between a panel's steps rare
_FEW_BLOCKS, _LARGE_BLOCK = 80, 1 << 23  # in a rechunked copy, and the values in one
_READERS_ON_A_NETWORK = 4  # for each thread
_LOST_SCRATCH_RISK = 10  # a fit that resumes must fill its scratch files again
_INDEX_BYTES, _FEW_STORED = 4, 1 << 12  # of a stored value, and the values in the smallest sparse block
_DENSE_COLUMNS = 1.1  # by which a sparse block typically grows once its fullest columns are dense

# Rough rates of one core, in bytes a second, and rough delays. Only their ratios matter.
_DECODE_RATE, _SPILL_RATE, _KEEP_RATE, _COPY_RATE, _NETCDF_RATE = 1.6e9, 0.7e9, 2e9, 9e9, 6e8
_SUB_BLOCK_SECONDS, _TASK_SECONDS, _PANEL_SECONDS = 3e-4, 4e-4, 1e-3
_SPLIT_SECONDS = 8e-9  # to sort a stored value into the dense or the sparse columns
_SHUFFLE_RATE, _SEND_RATE, _SHARD_SECONDS, _WAVE_SECONDS = 2e8, 1e9, 1e-4, 0.05  # on a cluster


class Cost(NamedTuple):
    """The work in some passes, by which plans are compared.

    Attributes
    ----------
    passes : int
        How many times the blocks are read.
    products : int
        How many of those passes accumulate a state.
    itemsize : int
        The bytes of a value in the arithmetic.
    per_value, per_sub_block : float
        The seconds of one core that such a pass spends in BLAS, for each value and for each sub-block.
    final : float
        The seconds of one core after the passes.
    """

    passes: int = 1
    products: int = 1
    itemsize: int = 8
    per_value: float = 0.0
    per_sub_block: float = 0.0
    final: float = 0.0


class Footprint(NamedTuple):
    """The memory that some passes need, in bytes, apart from that for reading.

    A thread reads a block, and works through it one sub-block at a time. A line is a row or a column,
    whichever the blocks hold whole.

    Attributes
    ----------
    axis : {"rows", "columns", None}
        What each block must hold whole. None takes blocks of any shape.
    sub_block : int
        The values that are best worked on at a time. The plan may allow fewer.
    per_value, per_line : float
        The temporaries for each value and for each line of a sub-block.
    per_block_value : float
        The temporaries for each value of a block, for work that does not go by sub-blocks.
    per_thread : float
        Any other temporaries of a thread.
    state : float
        One partial result. Each thread has one, and some more wait to be combined.
    shared : float
        What the calling process holds throughout.
    final : float
        What it needs at most after a pass, besides `shared`.
    collected : float
        A result that is collected from all the blocks, which on a cluster passes through one worker.
    reserve : float
        The share of the budget to leave free, for something that adapts its own size to the budget.
    max_threads : int or None
        The most threads that may hold a state at once.
    rechunk : collection of str
        What may be done where the chunks lie across the blocks.
    cost : Cost
        The work, for the choice between plans that fit.
    panel : int
        For passes over panels, the least number of rows that multiply at full speed. All the threads of a
        process then share one `state`, and `per_value` is for each value of the panel.
    operand : float
        What such a pass sends to each worker of a cluster.
    headroom : float
        What such passes could put to good use, and so is left free if smaller panels or caches can do that.
    sparse_rows : int
        For passes that take a `SparseBlock` where the source is sparse, the most rows in one. The values that
        the other fields count are then the stored ones, and each thread has panels and a `state` of its own.
    """

    axis: Axis | None = "rows"
    sub_block: int = 1 << 20
    per_value: float = 8
    per_line: float = 0
    per_block_value: float = 0
    per_thread: float = 0
    state: float = 0
    shared: float = 0
    final: float = 0
    collected: float = 0
    reserve: float = 0
    max_threads: int | None = None
    rechunk: Collection[Rechunk] = ANY_RECHUNK
    cost: Cost = Cost()
    panel: int = 0
    operand: float = 0
    headroom: float = 0
    sparse_rows: int = 0


@dataclass(frozen=True)
class BlockPlan:
    """A way to read a source for some passes.

    Attributes
    ----------
    axis : {"rows", "columns", None}
        What each block holds whole.
    rechunk : {"memory", "disk", "workers", "reread", None}
        What is done about chunks that lie across the blocks. None makes the blocks as thick as the chunks.
    threads : int
        The blocks in work at once, in each process. The other cores serve BLAS.
    block, sub_block : int
        The values to read, and to work on, at a time.
    memory, scratch : int
        The peak growth in memory, and the size of the scratch files, in bytes.
    seconds : float
        A rough time, for comparing plans.
    readers : int
        In passes over panels, the threads that decode at once. All the `threads` then work on one panel of
        `sub_block` values.
    cache : int
        The bytes of panels that each process may keep from the first pass: in the scratch files if any.
    copies : bool
        Whether the source is read only once, into a copy that serves every pass.
    sparse_rows : int
        If the blocks are sparse, the most rows in one. `block` and `sub_block` then count stored values.
    """

    axis: Axis | None
    rechunk: Rechunk | None
    threads: int
    block: int
    sub_block: int
    memory: int
    scratch: int
    seconds: float
    readers: int = 0
    cache: int = 0
    copies: bool = False
    sparse_rows: int = 0


def small_job(source: Source) -> int:
    """The most values of this source that are not worth a second thread, given what it takes to read them."""
    return ceil(SMALL / source.read_ratio)


def _with_overhead(peak: float) -> float:
    return max(peak / USABLE, min(1.25 * peak, peak + _OVERHEAD_BYTES))


class _Model:
    """The memory and time of a footprint on a source, for a choice of rechunking, threads and sub-block."""

    def __init__(self, source: Source, footprint: Footprint, resources: Resources) -> None:
        self.source, self.footprint, self.resources = source, footprint, resources
        self.values = source.n_samples * source.n_features
        self.itemsize = np.result_type(*(field.array.dtype for field in source.fields)).itemsize
        self.nbytes = self.values * self.itemsize
        self.decoded = self.nbytes * source.read_ratio
        self.small = small_job(source)
        self.line = {"rows": source.n_features, "columns": source.n_samples, None: 1}[footprint.axis]
        self.chunk, self.thinnest = smallest_block(source, None), smallest_block(source, footprint.axis)

    def rechunks(self) -> list[Rechunk | None]:
        resources, source = self.resources, self.source
        possible: list[Rechunk] = []
        if resources.remote:
            possible += ["workers"]
        elif not source.in_memory:
            possible += ["memory"] if resources.shares_memory else []
            possible += ["disk"]
        possible += ["reread"] if self.footprint.axis == "rows" and self.thinnest > self.line else []
        return [None, *(way for way in possible if self.footprint.axis and way in self.footprint.rechunk)]

    def plan(self, rechunk: Rechunk | None, threads: int) -> BlockPlan:
        """Take the largest sub-blocks that fit, or else the smallest."""
        share = max(self.small, self.values // (2 * threads * self.resources.workers))
        sub_block = max(self.line, min(self.footprint.sub_block, self.values, share))
        while (memory := self._memory(rechunk, threads, sub_block)) > self.resources.memory:
            if sub_block == self.line:
                break
            sub_block = max(self.line, sub_block * 2 // 3)
        block, seconds = self._block(rechunk, threads, sub_block), self._seconds(rechunk, threads, sub_block)
        scratch = self.nbytes * (rechunk in ("disk", "workers"))
        seconds *= _LARGE_SCRATCH_RISK if scratch > _MODEST_SCRATCH else 1
        axis, copies = self.footprint.axis, rechunk in ("memory", "disk")
        return BlockPlan(axis, rechunk, threads, block, sub_block, memory, scratch, seconds, copies=copies)

    def has_scratch(self, size: float) -> bool:
        return self.resources.any_scratch or size < 0.9 * scratch_space()

    def may_spill(self, size: float) -> bool:
        """A disk is no quicker than decoding, so a cache there pays only while the page cache holds it."""
        modest = size <= min(_MODEST_SCRATCH, machine_memory() / 2)
        return modest and (self.resources.remote or self.has_scratch(size))  # a worker looks at its own disk

    def serial_seconds(self, reads: float) -> float:
        """Threads cannot share Dask's own work on each task, nor the NetCDF library."""
        tasks = sum(getattr(field.array, "npartitions", 0) for field in self.source.fields)
        return reads * (tasks * _TASK_SECONDS + bool(self.source.file_cache) * self.nbytes / _NETCDF_RATE)

    def _block(self, rechunk: Rechunk | None, threads: int, sub_block: int) -> int:
        in_memory = self.source.in_memory
        if rechunk in ("memory", "disk"):
            # A copy has a piece for each pair of an old and a new block, so those are few if there is room.
            roomy = sub_block >= self.footprint.sub_block
            return sub_block * max(1, roomy * min(self.values // _FEW_BLOCKS, _LARGE_BLOCK) // sub_block)
        if in_memory and self.footprint.cost.products > 1:
            return sub_block
        if not in_memory:
            return min(2 * sub_block, self.values)
        # Each block ends in a merge of its sub-blocks' means, so they are few; and equal, to balance threads.
        most = max(sub_block, min(6 * sub_block, self.resources.memory // (64 * threads)))
        count = threads * ceil(self.values / (threads * most))
        return ceil(self.values / self.line / count) * self.line

    def _read_bytes(self, rechunk: Rechunk | None, threads: int, sub_block: int) -> int:
        """The decoded bytes that a thread reads at once."""
        # Dask keeps a chunk until every block that cuts it is done.
        cut_across = rechunk is not None and not (rechunk == "reread" and self.source.from_dask)
        least = self.chunk if cut_across else self.thinnest
        return max(self._block(rechunk, threads, sub_block), least) * self.itemsize

    def _thread_bytes(self, rechunk: Rechunk | None, read: int, block: int, sub_block: int) -> float:
        """A block is first held beside its encoded or transposed self, and then beside a sub-block's work."""
        footprint, in_memory = self.footprint, self.source.in_memory
        work = sub_block * (self.itemsize + footprint.per_value) + sub_block // self.line * footprint.per_line
        work += block * footprint.per_block_value
        if rechunk == "workers":
            held = 3 * read + work  # a chunk, its shards, and the next block
        elif rechunk in ("memory", "disk"):
            held = max(block * self.itemsize + work, 2 * read)  # the allocator keeps what rechunking took
        elif read < RECYCLED_BYTES and not in_memory:
            held = 2.5 * read + work  # the allocator keeps freed blocks, and they fragment
        else:
            held = read * (1 if in_memory else 2) + work  # its read buffers are kept for the next block
        return held + footprint.per_thread + 2 * self.source.read_buffer

    def _memory(self, rechunk: Rechunk | None, threads: int, sub_block: int) -> int:
        footprint, resources, state = self.footprint, self.resources, self.footprint.state
        read = self._read_bytes(rechunk, threads, sub_block)
        block = self._block(rechunk, threads, sub_block) if rechunk else read // self.itemsize
        busy = threads * self._thread_bytes(rechunk, read, block, sub_block)
        if resources.remote:
            # The calling process has a budget of its own, and counts only where it exceeds that.
            own = footprint.shared + 2 * state + footprint.final
            peak = max(busy + (threads + 1) * state, 3 * state, footprint.collected)
            return ceil(
                max(peak, own * (own > USABLE * resources.own_memory)) / USABLE / (1 - footprint.reserve)
            )
        read *= 1 if self.source.in_memory else 2
        # Dask's chunks may come one task at a time, and then a state waits at each level of the tree.
        one_by_one = self.source.from_dask and rechunk in (None, "reread")
        waiting = ceil(log2(max(2, self.nbytes / read))) if one_by_one else 0
        states = threads + waiting + (threads + waiting > 1) * 2 / 3 + 2 * resources.resumable
        # What the threads have freed is seldom given back at once.
        peak = max(busy + states * state, busy / 2 + footprint.final, threads * read)
        peak += footprint.shared + self.nbytes * (rechunk == "memory")
        return ceil(_with_overhead(peak) / (1 - footprint.reserve))

    def _seconds(self, rechunk: Rechunk | None, threads: int, sub_block: int) -> float:
        cost, resources, source = self.footprint.cost, self.resources, self.source
        copies, sub_blocks = rechunk in ("memory", "disk"), self.values / sub_block
        block = self._block(rechunk, threads, sub_block)
        reads: float = 0 if source.in_memory else 1 if copies else cost.passes
        reads *= max(1, self.thinnest / block) * 1.01 if rechunk == "reread" else 1
        reading = reads * self.decoded / _DECODE_RATE
        if copies:
            reading += self.nbytes / (_SPILL_RATE if rechunk == "disk" else _KEEP_RATE)
        # Only the first pass looks for gaps and fits the mean.
        copied = self.values * cost.itemsize * (1 + cost.passes * (1 + copies))
        copied += ceil(cost.products * sub_blocks * self.footprint.state / 4)
        handling = copied / _COPY_RATE + cost.passes * sub_blocks * _SUB_BLOCK_SECONDS
        busy = threads
        if not resources.remote and reads and not rechunk:  # thick chunks leave too few blocks to share
            busy = min(threads, ceil(self.values / self.thinnest))
        products = cost.products * (self.values * cost.per_value + sub_blocks * cost.per_sub_block)
        seconds = (reading + handling) / busy + products / (busy * (resources.cores / threads) ** 0.8)
        if resources.remote:
            seconds = self._on_cluster(seconds, rechunk, threads, sub_block)
        else:
            seconds += self.serial_seconds(reads)
            seconds *= _LOST_SCRATCH_RISK if rechunk == "disk" and resources.resumable else 1
        return float(seconds + cost.final / resources.cores**0.5)

    def _on_cluster(self, seconds: float, rechunk: Rechunk | None, threads: int, sub_block: int) -> float:
        cost, sending = self.footprint.cost, self.footprint.state / _SEND_RATE
        blocks = self.values / self._block(rechunk, threads, sub_block)
        workers = min(self.resources.workers, ceil(blocks / threads))
        overhead = cost.passes * (_WAVE_SECONDS + (log2(workers * threads) + 3) * sending)
        if rechunk == "workers":
            shards = self.nbytes / self._read_bytes(rechunk, threads, sub_block) / 2
            shuffle = self.nbytes / _SHUFFLE_RATE + blocks * (shards * _SHARD_SECONDS + sending / 4)
            overhead += cost.products * shuffle / (workers * threads)
        return seconds / workers + overhead


class _PanelModel(_Model):
    """The memory and time of passes over panels, for a choice of readers, panel and cache."""

    def plans(self, threads: int) -> list[BlockPlan]:
        source, resources, plans = self.source, self.resources, []
        most = threads * (_READERS_ON_A_NETWORK if over_network(source) else 1)
        # Dask would keep a chunk until every panel that cuts it is done.
        cuts = "reread" in self.footprint.rechunk and self.thinnest > self.line and not source.from_dask
        for readers in (most >> halvings for halvings in range(most.bit_length())):
            plans.append(direct := self._largest(None, threads, readers))
            if cuts and direct.memory > resources.memory:
                plans.append(self._largest("reread", threads, readers))
        if source.in_memory or not (resources.shares_memory or resources.remote):
            return plans
        return plans + [cached for plan in plans for cached in self._cached(plan)]

    def _largest(self, rechunk: Rechunk | None, threads: int, readers: int) -> BlockPlan:
        """Take the largest panels that fit, or else the smallest."""
        wanted = max(self.footprint.panel * self.line, threads * _PANEL_VALUES, self.thinnest * bool(rechunk))
        wanted = min(wanted, self.values)
        while True:
            block = max(min(_REGION_VALUES, wanted // (2 * readers)), min(self.line, _REGION_VALUES))
            region, run = max(block, self.chunk), max(block // self.thinnest, 1) * self.thinnest
            # A panel has as many regions for each reader, so that none waits for the others.
            unit = self.line if rechunk else run * max(1, readers * region // run)
            panel = min(max(round(wanted / unit), 1) * unit, self.values)
            memory = self._peak(threads, readers, region, panel)
            headroom = self.footprint.headroom * (2 * panel > self.footprint.panel * self.line)
            if memory + headroom <= self.resources.memory or wanted <= max(self.line, unit // 4):
                plan = BlockPlan("rows", rechunk, threads, block, panel, memory, 0, 0, readers)
                return replace(plan, seconds=self._time(plan))
            wanted = wanted * 3 // 4

    def _peak(self, threads: int, readers: int, region: int, panel: int) -> int:
        footprint, resources = self.footprint, self.resources
        read = region * self.itemsize
        reading = read * (1 if self.source.in_memory else 2.25 if read < RECYCLED_BYTES else 2)
        reading += (
            min(region, max(SMALL, self.line)) * footprint.per_block_value + 2 * self.source.read_buffer
        )
        busy = panel * footprint.per_value + readers * reading + threads * min(footprint.per_thread, panel)
        own = footprint.shared + _REGION_BYTES * self.values / region
        if not resources.remote:
            busy += footprint.state * (1 + 2 * resources.resumable)
            return ceil(_with_overhead(own + max(busy, readers * reading + footprint.final)))
        own += footprint.operand + max(3 * footprint.state, footprint.final)
        worker = footprint.operand + max(busy + footprint.state, readers * reading + 3 * footprint.state)
        return ceil(max(worker, own * (own > USABLE * resources.own_memory)) / USABLE)

    def _cached(self, plan: BlockPlan) -> Iterator[BlockPlan]:
        """Yield the same plan with a cache in what it leaves of the budget, and with one on disk."""
        size, spare = self.values * self.footprint.cost.itemsize, self.resources.memory - plan.memory
        workers = min(self.resources.workers, ceil(self.values / plan.sub_block))
        share = min(size, ceil(size / workers) + plan.sub_block * self.footprint.cost.itemsize)
        room = min(share, int(spare * USABLE - self.footprint.headroom))
        if room * workers >= size / 8 and room >= plan.sub_block * self.footprint.cost.itemsize:
            memory = min(plan.memory + ceil(room / USABLE), self.resources.memory)
            kept = replace(plan, memory=memory, cache=room, copies=room == share)
            yield replace(kept, seconds=self._time(kept))
        encoded = self.chunk > 1 or over_network(self.source)
        if spare >= 0 and room < share and encoded and self.may_spill(size):
            spilled = replace(plan, scratch=size, cache=size, copies=True)
            yield replace(spilled, seconds=self._time(spilled))

    def _time(self, plan: BlockPlan) -> float:
        cost, resources, panels = self.footprint.cost, self.resources, self.values / plan.sub_block
        cached = min(plan.cache * resources.workers, size := self.values * cost.itemsize)
        made = 1 + (cost.passes - 1) * (1 - cached / size)
        reads = 0 if self.source.in_memory else made * max(1, self.thinnest / plan.sub_block)
        readers = min(plan.readers, max(plan.sub_block, self.thinnest) // max(plan.block, self.chunk)) or 1
        reading = (reads * self.decoded / _DECODE_RATE + made * self.nbytes / _COPY_RATE) / readers
        keeping = cached / (_SPILL_RATE if plan.scratch else _KEEP_RATE)
        products = cost.products * (self.values * cost.per_value + panels * cost.per_sub_block)
        seconds = reading + (keeping + products) / plan.threads + cost.passes * panels * _PANEL_SECONDS
        if resources.remote:
            workers = min(resources.workers, ceil(panels))
            sending = (log2(workers) + 2) * (self.footprint.state + self.footprint.operand) / _SEND_RATE
            seconds = seconds / workers + cost.passes * (_WAVE_SECONDS + sending)
        else:
            seconds += self.serial_seconds(reads)
        return float(seconds + cost.final / resources.cores)


class _SparseModel(_Model):
    """The memory and time of passes over sparse rows, for a choice of threads, block and cache."""

    def __init__(self, source: Source, footprint: Footprint, resources: Resources) -> None:
        super().__init__(source, footprint, resources)
        assert source.sparse is not None
        runs = source.sparse.runs
        self.values, self.longest, self.small = max(runs.stored, 1), runs.longest, SMALL // 8
        self.nbytes = self.values * (self.itemsize + _INDEX_BYTES)

    def plans(self, most: int) -> list[BlockPlan]:
        plans = [self._largest(most >> halvings) for halvings in range(most.bit_length())]
        can_cache = self.footprint.panel and (self.resources.shares_memory or self.resources.remote)
        return plans + [cached for plan in plans if can_cache for cached in self._cached(plan)]

    def _largest(self, threads: int) -> BlockPlan:
        """Take the largest blocks that fit, or else the smallest."""
        footprint, count = self.footprint, self.source.n_samples
        # Dask's values are guessed from one chunk, which may be all but empty.
        most = count * self.source.n_features if self.source.from_dask else self.values
        block, rows = min(footprint.sub_block, most), min(footprint.sparse_rows, count)
        while (memory := self._peak(threads, block, rows)) > self.resources.memory and block > _FEW_STORED:
            block, rows = block * 2 // 3, ceil(rows * 2 / 3)
        readers = int(bool(footprint.panel))
        plan = BlockPlan("rows", None, threads, block, block, memory, 0, 0, readers, sparse_rows=rows)
        return replace(plan, seconds=self._time(plan))

    def _peak(self, threads: int, block: int, rows: int) -> int:
        footprint, resources, source = self.footprint, self.resources, self.source
        # A block may be read encoded, decoded, converted and selected from.
        read = (block + self.longest) * (self.itemsize + _INDEX_BYTES) * (1 if source.in_memory else 3)
        work = block * footprint.per_value + rows * footprint.per_line + footprint.per_thread
        busy = threads * (read + work + 2 * source.read_buffer + footprint.state) + footprint.state
        if resources.remote:
            own = footprint.shared + footprint.operand + max(3 * footprint.state, footprint.final)
            return ceil(max(busy + footprint.operand, own * (own > USABLE * resources.own_memory)) / USABLE)
        busy += footprint.operand + 2 * resources.resumable * footprint.state
        peak = footprint.shared + max(busy, busy / 2 + footprint.final)
        return ceil(_with_overhead(peak) / (1 - footprint.reserve))

    @property
    def cached_bytes(self) -> int:
        return ceil(_DENSE_COLUMNS * self.values * (self.footprint.cost.itemsize + _INDEX_BYTES))

    def _cached(self, plan: BlockPlan) -> Iterator[BlockPlan]:
        """Yield the same plan with a cache in what it leaves of the budget, and with one on disk."""
        size, spare = self.cached_bytes, (self.resources.memory - plan.memory) * USABLE
        share = ceil(size / self.resources.workers)
        # The size is only a guess, so the cache may take more of what the headroom leaves.
        room = int(min(spare, max(share, min(2 * share, spare - self.footprint.headroom))))
        if room > 0:
            kept = replace(plan, memory=plan.memory + int(room / USABLE), cache=room, copies=room >= share)
            yield replace(kept, seconds=self._time(kept))
        if 0 <= room < share and self.may_spill(size):
            spilled = replace(plan, scratch=size, cache=2 * size, copies=True)
            yield replace(spilled, seconds=self._time(spilled))

    def _time(self, plan: BlockPlan) -> float:
        cost, resources, size = self.footprint.cost, self.resources, self.cached_bytes
        cached = min(plan.cache * resources.workers, size)
        made = 1 + (cost.passes - 1) * (1 - cached / size)
        reading = self.values * _SPLIT_SECONDS + (not self.source.in_memory) * self.nbytes / _DECODE_RATE
        blocks = max(self.values / plan.block, self.source.n_samples / plan.sparse_rows)
        products = self.values * cost.per_value + blocks * (cost.per_sub_block + _PANEL_SECONDS)
        # A file's pages are mapped again in each pass.
        keeping = cached * (1 / _SPILL_RATE + cost.passes / _COPY_RATE if plan.scratch else 1 / _KEEP_RATE)
        seconds = (made * reading + keeping + cost.products * products) / plan.threads / resources.workers
        waiting = cost.passes * (_WAVE_SECONDS if resources.remote else 5 * _TASK_SECONDS)
        return float(seconds + waiting + cost.final / resources.cores)


def block_plans(source: Source, footprint: Footprint, resources: Resources) -> list[BlockPlan]:
    """List the ways to read a source for some passes, whether they fit the budget or not."""
    kind = _PanelModel if footprint.panel else _Model
    model = (_SparseModel if footprint.sparse_rows and source.sparse else kind)(source, footprint, resources)
    most = (
        1 if model.values <= model.small else min(resources.cores, footprint.max_threads or resources.cores)
    )
    if isinstance(model, _PanelModel | _SparseModel):
        return model.plans(most)
    plans = []
    for threads in (most >> halvings for halvings in range(most.bit_length())):
        for rechunk in model.rechunks():
            if rechunk is None:
                plans.append(direct := model.plan(None, threads))
            # The speed of a scratch disk is unknown, so it is not used merely to save decoding.
            elif rechunk != "disk" or (direct.memory > resources.memory and model.has_scratch(model.nbytes)):
                plans.append(model.plan(rechunk, threads))
    return plans


def best_plan(source: Source, footprint: Footprint, resources: Resources) -> BlockPlan:
    """Return the quickest plan that fits the budget, or else one that needs little more than the least."""
    plans, budget = block_plans(source, footprint, resources), resources.memory
    if (least := min(plan.memory for plan in plans)) > budget:
        budget = ceil(1.1 * least)  # the very least is for blocks of one line, which are very slow
        plans = block_plans(source, footprint, replace(resources, memory=budget))
    return min(plans, key=lambda plan: (plan.memory > budget, plan.seconds))


def enough_memory(size: float) -> str:
    """Return a value for the option `memory` that covers `size` bytes, as an error message shows it."""
    return f"'{ceil(size / 1e6)}MB'" if size > 2e6 else f"'{ceil(size / 1e3)}kB'"
