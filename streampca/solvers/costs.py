"""The memory and the time that one way of fitting would take, from shape and chunks alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import ceil, log2
from typing import Any, Literal, NamedTuple

import numpy as np

from streampca.graph import Executor, Side, smallest_strip
from streampca.moments.sketch import SKETCH_ROWS
from streampca.readers import Source
from streampca.readers.buffers import RECYCLED_BYTES
from streampca.solvers.problem import Problem

Turn = Literal["memory", "disk", "workers"] | None

USABLE = 0.91  # the rest covers the allocator, BLAS buffers and Python objects
_FIXED_BYTES = 45e6  # the same for a small budget, of which they take a larger share
_EXACT_BYTES = 256e6  # of rows that a stream keeps whole
_ROWS_HELD = 5  # times the kept rank: the kept rows, twice as many from a batch, their mix, and tiles in work
_SKETCH_HELD = 3 * SKETCH_ROWS // 2  # float64 rows that two float32 sketches and their sum take
_RANDOMIZED_PASSES = 4
_RANDOMIZED_SHARE = 0.9  # of those passes' time: it often needs one fewer, and the last is narrow
_LOST_SCRATCH_RISK = 10  # a fit that resumes must fill its scratch again
_SPECTRUM_SECONDS = 0.1  # worth spending on an exact solver, which gives every eigenvalue

# Rough rates of one core, a second. Only their ratios matter.
_DECODED_BYTES, _SPILLED_BYTES, _KEPT_BYTES, _COPIED_BYTES = 1.6e9, 0.7e9, 2e9, 9e9
_SINGLE_FLOPS, _QR_FLOPS, _EIGEN_FLOPS = 2.2e11, 4e10, 2.5e10
_TILE_SECONDS, _TASK_SECONDS, _NETCDF_BYTES = 3e-4, 4e-4, 6e8
_SHUFFLED_BYTES, _SENT_BYTES, _SHARD_SECONDS, _ROUND_SECONDS = 4e8, 5e8, 1e-4, 0.05  # on a cluster


def block_size(modes: int, size: int) -> int:
    """Vectors a Krylov pass: enough beyond the wanted ones to open a gap, in whole SIMD registers."""
    return min(size, -(-(modes + min(max(3 * modes, 20), 64)) // 16) * 16)


def kept_rank(modes: int) -> int:
    """Modes that a truncated fit keeps for later updates."""
    return modes + min(2 * modes, 64) + 4


def exact_state_fits(features: int, memory: int) -> bool:
    """Whether a stream has room for an R factor, and for its SVD."""
    return 10 * 8 * features**2 <= memory * USABLE


def exact_rows_fit(rows: int, features: int, problem: Problem, memory: int) -> bool:
    """Whether a stream keeps so many rows whole. It needs room for their SVD too."""
    size = 8 * rows * features
    needed = _ROWS_HELD * size + 8 * (6 * min(rows, features) ** 2 + features * _other_rows(problem))
    return size <= _EXACT_BYTES and needed <= memory * USABLE


def _other_rows(problem: Problem) -> int:
    """The arrays over the features that a stream holds besides its rows and their sketch."""
    return 16 + 6 * problem.design.width


def stream_modes(problem: Problem) -> int:
    """The modes that a truncated stream must have room for."""
    return problem.n_components if isinstance(problem.n_components, int) else 32


def stream_memory(rank: int, features: int, problem: Problem) -> float:
    """What a stream needs to keep this rank in float64, with a sketch."""
    return 8 * features * (_ROWS_HELD * rank + _other_rows(problem) + _SKETCH_HELD) / USABLE


def sketch_fits(features: int, problem: Problem, memory: int) -> bool:
    """Whether a truncated stream has room for a sketch of what it discards. If not, a fit makes none."""
    return stream_memory(stream_modes(problem) + 2, features, problem) <= memory


def stream_room(features: int, problem: Problem, memory: int) -> int:
    """The greatest rank that a stream can keep in float64."""
    others = _other_rows(problem) + _SKETCH_HELD * sketch_fits(features, problem, memory)
    return int(memory * USABLE / (8 * features) - others) // _ROWS_HELD


def enough_memory(size: float) -> str:
    """A value for `memory` that covers `size`."""
    return f"'{ceil(size / 1e6)}MB'" if size > 2e6 else f"'{ceil(size / 1e3)}kB'"


class Way(NamedTuple):
    """The choices that make a `Plan`, which describes them."""

    solver: str
    side: Side
    float32: bool
    turn: Turn
    lanes: int
    tile: int
    blocks: int
    sketch: bool

    @property
    def kept(self) -> bool:
        return self.turn in ("memory", "disk")

    @property
    def real(self) -> int:
        return 4 if self.float32 else 8

    @property
    def products(self) -> int:
        return _RANDOMIZED_PASSES if self.solver == "randomized" else 1

    @property
    def sweeps(self) -> int:
        return self.products + (self.side == "columns")


class _Needs(NamedTuple):
    """Bytes an accumulator, held throughout, and for the eigenproblem; seconds a value, and at the end."""

    state: float
    standing: float
    final: float
    per_value: float
    finish: float


@dataclass(frozen=True)
class Costs:
    source: Source
    problem: Problem
    executor: Executor

    @cached_property
    def values(self) -> int:
        return self.source.n_samples * self.source.n_features

    @cached_property
    def modes(self) -> int:
        return self.problem.expected_modes(min(self.source.n_samples, self.source.n_features))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(field.array.dtype for field in self.source.fields))

    @cached_property
    def total(self) -> int:
        return self.values * self.dtype.itemsize

    @cached_property
    def _least(self) -> dict[Side | None, int]:
        return {side: smallest_strip(self.source, side) for side in ("rows", "columns", None)}

    @cached_property
    def _locked_seconds(self) -> float:
        """The part of a read that threads cannot share: Dask's tasks, and the NetCDF library."""
        tasks: int = sum(getattr(field.array, "npartitions", 0) for field in self.source.fields)
        return tasks * _TASK_SECONDS + bool(self.source.file_cache) * self.total / _NETCDF_BYTES

    def size(self, side: Side) -> int:
        """The length of the lines that are read whole, and so the side of the accumulator."""
        return self.source.n_features if side == "rows" else self.source.n_samples

    def strip(self, way: Way) -> int:
        if way.kept or (self.source.in_memory and way.solver == "randomized"):
            return way.tile
        if not self.source.in_memory:
            return min(2 * way.tile, self.values)
        # Each strip ends in a merge of its tiles' means, so they are few; and equal, to keep the lanes level.
        most = max(way.tile, min(6 * way.tile, self.executor.memory // (64 * way.lanes)))
        size, count = self.size(way.side), way.lanes * ceil(self.values / (way.lanes * most))
        return ceil(self.values / size / count) * size

    def _strip_bytes(self, way: Way) -> int:
        return max(self.strip(way), self._least[None if way.turn else way.side]) * self.dtype.itemsize

    def _needs(self, way: Way) -> _Needs:
        size, modes = self.size(way.side), self.modes
        if way.solver == "randomized":
            block = block_size(modes, size)
            sketch = SKETCH_ROWS * (way.sketch and way.side == "rows")
            # The first pass makes the sketch, while there is no basis yet.
            unused = 0 if self.executor.client is not None else way.blocks * block // (2 * way.lanes)
            return _Needs(
                state=max(block + 8, block + sketch - unused) * size * (8 + 2 * way.real),
                standing=8 * size * (2 * min(way.blocks * block, size) + 2 * block + sketch),
                final=8 * size * (3 * block + kept_rank(modes)),
                per_value=block
                * way.real
                / _SINGLE_FLOPS
                * (1 + 64 * size / way.tile),  # thin tiles multiply slowly
                finish=40 * size * min(3 * block, size) ** 2 / _SINGLE_FLOPS * _RANDOMIZED_PASSES,
            )
        if way.solver == "tsqr":
            state = 8 * size * (size * (1 + (way.tile >= 3 * size**2)) + 256)
            return _Needs(state, 0, 8 * size**2 * 9, 2 * size / _QR_FLOPS, 10 * size**3 / _EIGEN_FLOPS)
        many = modes > size // 8
        return _Needs(
            state=size**2 * (8 + 4 * way.float32),
            standing=0,
            final=8 * size**2 * (5 if many else 2),
            per_value=size * way.real / 4 / _SINGLE_FLOPS,
            finish=(4 if many else 1.4) * size**3 / _EIGEN_FLOPS,
        )

    def _lane(self, way: Way) -> float:
        """A strip is first held beside its encoded or transposed self, then beside one tile in work."""
        item, regressors, strip = self.dtype.itemsize, self.problem.design.width, self._strip_bytes(way)
        gaps = 2 * 8 * (self.problem.missing != "raise") + 1
        work = way.tile * (item + way.real + gaps) + way.tile // self.size(way.side) * regressors * 32
        if way.turn == "workers":
            lane: float = 3 * strip + work  # a chunk, its shards, and the next strip
        elif way.kept:
            lane = max(way.tile * item + work, 2 * strip)  # what turning took stays with the allocator
        elif (
            strip < RECYCLED_BYTES and not self.source.in_memory
        ):  # the allocator keeps them, and they fragment
            lane = 2.5 * strip + work
        else:
            lane = max(strip * (1 if self.source.in_memory else 2) + work / 2, strip + work)
        return lane + (way.side == "rows") * self.source.n_features * 8 * (6 * regressors + 8)

    def memory(self, way: Way) -> int:
        state, standing, final, *_ = self._needs(way)
        p, regressors, lanes = self.source.n_features, self.problem.design.width, way.lanes
        read, busy = self._strip_bytes(way) * (1 if self.source.in_memory else 2), lanes * self._lane(way)
        pieces = (way.side == "columns") * (2 * self.modes + SKETCH_ROWS * way.sketch) * p * way.real
        results = 8 * p * (2 * self.modes + 3 * regressors + 12) + pieces
        standing += self.source.n_samples * 8 * 3 * (regressors > 1) + self.total * (way.turn == "memory")
        if self.executor.client is not None:
            # The client holds the basis and the results. It binds only where it passes its own budget.
            own = standing + 2 * state + max(final, results)
            peak = max(busy + (lanes + 1) * state, 3 * state, pieces)
            return ceil(max(peak, own * (own > USABLE * self.executor.own_memory)) / USABLE)
        waiting = ceil(log2(max(2, self.total / read))) if self.source.from_dask and not way.turn else 0
        states = lanes + waiting + (lanes + waiting > 1) * 2 / 3 + 2 * bool(self.executor.checkpoint)
        # What the lanes have freed is seldom given back at once.
        peak = max(busy + states * state, busy / 2 + max(final, state + results), lanes * read)
        return ceil(
            max((standing + peak) / USABLE, min(1.25 * (standing + peak), standing + peak + _FIXED_BYTES))
        )

    def seconds(self, way: Way) -> float:
        """Threads that are not lanes still help with the products."""
        needs, tiles = self._needs(way), self.values / way.tile
        reads = 0 if self.source.in_memory else 1 if way.kept else way.sweeps
        reading = reads * self.total / _DECODED_BYTES
        if way.kept:
            reading += self.total / (_SPILLED_BYTES if way.turn == "disk" else _KEPT_BYTES)
        # Only the first sweep screens and regresses.
        copies = (
            self.values * way.real * (1 + way.sweeps * (1 + way.kept))
            + way.products * tiles * needs.state / 4
        )
        handling = copies / _COPIED_BYTES + way.sweeps * tiles * _TILE_SECONDS
        local, lanes = self.executor.client is None, way.lanes
        if local and reads and not way.turn:  # chunks that lie the other way leave too few strips to share
            lanes = min(lanes, ceil(self.values / self._least[way.side]))
        helpers = lanes * (self.executor.cores / way.lanes) ** 0.8
        seconds = (reading + handling) / lanes + way.products * self.values * needs.per_value / helpers
        if not local:
            seconds = self._on_workers(way, seconds, needs.state)
        else:
            seconds += reads * self._locked_seconds
            seconds *= _LOST_SCRATCH_RISK if way.turn == "disk" and self.executor.checkpoint else 1
        seconds += needs.finish / self.executor.cores**0.5
        if way.solver != "randomized":
            return float(seconds)
        return float(seconds * _RANDOMIZED_SHARE * (1 + 0.3 / way.blocks) + _SPECTRUM_SECONDS)

    def _on_workers(self, way: Way, seconds: float, state: float) -> float:
        strips = self.values / self.strip(way)
        busy = min(self.executor.workers, ceil(strips / way.lanes))
        rounds = way.sweeps * (_ROUND_SECONDS + (log2(busy * way.lanes) + 3) * state / _SENT_BYTES)
        if way.turn:
            shards = strips * (
                self.total / self._strip_bytes(way) / 2 * _SHARD_SECONDS + state / _SENT_BYTES / 4
            )
            rounds += (self.total / _SHUFFLED_BYTES + shards) / (busy * way.lanes) * way.products
        return seconds / busy + rounds
