"""The cheapest way to fit that stays inside the budget, from shape and chunks alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil, log2
from typing import Literal

import dask
import numpy as np
from dask.utils import format_bytes

from streampca.errors import InputError
from streampca.graph import Resources, Side, in_memory, scratch_space, smallest_strip
from streampca.readers import Source
from streampca.selection import NEED_ALL_MODES
from streampca.solvers.problem import Problem

Turn = Literal["memory", "disk", "workers"] | None
Method = tuple[str, bool]  # a solver, and whether its products are float32

_SIDES: tuple[Side, Side] = ("rows", "columns")
USABLE = 0.88  # the rest covers the allocator, BLAS buffers and Python objects
SMALL = 1 << 18  # values that one thread takes in one piece
_RANDOMIZED_PASSES = 4
_RANDOMIZED_RISK = 1.5  # its passes depend on a spectrum that is not known yet
_LOST_SCRATCH_RISK = 10  # a fit that resumes must fill its scratch again

# Rough rates of one core, a second. Only their ratios matter.
_DECODED_BYTES, _SPILLED_BYTES, _COPIED_BYTES = 1.6e9, 0.7e9, 9e9
_SINGLE_FLOPS, _QR_FLOPS, _EIGEN_FLOPS = 1.7e11, 4e10, 2.5e10
_SPECTRUM_SECONDS = 0.2  # worth spending on an exact solver, which gives every eigenvalue
_TILE_SECONDS = 3e-4
_SHUFFLED_BYTES, _SENT_BYTES, _SHARD_SECONDS, _ROUND_SECONDS = 4e8, 5e8, 1e-4, 0.05  # on a cluster


@dataclass(frozen=True)
class Plan:
    """How a fit will run.

    Attributes:
        solver, precision: the method, and the arithmetic of its large products.
        passes: reads of the source. For `randomized` this is typical, not certain.
        memory, scratch: bytes of growth in memory, and of scratch files.
        side: whether it reads strips of whole rows or of whole columns.
        turn: where data that is chunked the other way is kept meanwhile. "workers" turn it in each pass.
        lanes: strips in work at once.
        strip, tile: values read, and values multiplied, at a time.
        basis_blocks: how many blocks `randomized` keeps before it restarts.
        cost: the time, for comparing plans.
    """

    solver: str
    precision: str
    passes: int
    memory: int
    scratch: int
    side: Side
    turn: Turn
    lanes: int
    strip: int
    tile: int
    basis_blocks: int
    cost: float

    @property
    def single(self) -> bool:
        return self.precision == "float32"

    @property
    def rereads(self) -> bool:
        """Whether each pass reads the source."""
        return self.turn in (None, "workers")

    def __str__(self) -> str:
        return (
            f"{self.solver} in {self.precision}: {self.passes} pass{'es' * (self.passes != 1)}, "
            f"{format_bytes(self.memory)} of memory, {format_bytes(self.scratch)} of scratch"
        )


def block_size(modes: int, size: int) -> int:
    """Vectors a Krylov pass: enough beyond the wanted ones to open a gap, in whole SIMD registers."""
    return min(size, -(-max(kept_rank(modes), modes + 20) // 16) * 16)


def kept_rank(modes: int) -> int:
    """Modes that a truncated fit keeps for later updates."""
    return modes + min(2 * modes, 64) + 4


@dataclass(frozen=True)
class _Estimator:
    source: Source
    problem: Problem
    resources: Resources

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.source.n_samples, self.source.n_features

    @cached_property
    def dtype(self) -> np.dtype[np.generic]:
        return np.result_type(*(field.array.dtype for field in self.source.fields))

    @cached_property
    def held(self) -> bool:
        return in_memory(self.source)

    @cached_property
    def from_dask(self) -> bool:
        return not self.held and any(dask.is_dask_collection(field.array) for field in self.source.fields)

    @cached_property
    def free_scratch(self) -> int:
        return scratch_space()

    @cached_property
    def least(self) -> dict[Side | None, int]:
        return {side: smallest_strip(self.source, side) for side in ("rows", "columns", None)}

    def methods(self) -> Iterator[tuple[str, Side, bool]]:
        (n, p), problem = self.shape, self.problem
        modes, narrow = problem.expected_modes(min(n, p)), min(n, p)
        natural: Side = "rows" if p <= n else "columns"
        # float32 is worth its risk of a second pass where products dominate and only leading modes count.
        single = np.can_cast(self.dtype, np.float32) and problem.tol >= 4e-7 and 4 * modes <= narrow
        single = single and n * p * narrow >= 2e9 and not isinstance(problem.n_components, str)
        sides: list[Side] = [natural] if n * p <= SMALL else list(_SIDES)
        for fast in dict.fromkeys([single, False]):
            yield "covariance", "rows", fast
            yield "gram", "columns", fast
            if problem.n_components not in NEED_ALL_MODES:
                yield from (("randomized", side, fast) for side in sides)
        yield from (("tsqr", side, False) for side in sides)

    def variants(self, solver: str, side: Side, single: bool) -> Iterator[Plan]:
        """For each way of reading and each number of lanes, the roomiest plan that fits, or else the smallest."""
        (n, p), resources = self.shape, self.resources
        size = p if side == "rows" else n
        wanted = min(max(size * (8192 if solver == "tsqr" else 2048), 1 << 20), 1 << 23)
        if solver == "randomized":
            wanted = min(max(size * 128, 1 << 20), 1 << 23)
        turns: list[Turn] = [None]
        if resources.client is not None:
            turns.append("workers")
        elif not self.held:
            turns += (
                ["memory", "disk"] if n * p * self.dtype.itemsize < 0.9 * self.free_scratch else ["memory"]
            )
        counts = [1] if n * p <= SMALL else {max(1, resources.cores >> shift) for shift in range(10)}
        direct = False
        for turn in turns:
            if turn == "disk" and direct:
                break  # the speed of a scratch disk is unknown, so it is not used merely to save decoding
            for lanes in counts:
                tile, blocks = min(wanted, n * p, max(SMALL, n * p // (2 * lanes))), 6
                while True:
                    plan = self.estimate(solver, side, single, turn, lanes, tile, blocks)
                    if plan.memory <= resources.memory or (
                        tile <= size and (blocks == 3 or solver != "randomized")
                    ):
                        break
                    shorter = solver == "randomized" and blocks > (
                        3 if 4 * tile < wanted or tile <= size else 4
                    )
                    tile, blocks = (tile, blocks - 1) if shorter else (max(size, tile * 2 // 3), blocks)
                yield plan
                direct = direct or (turn is None and lanes == max(counts) and plan.memory <= resources.memory)

    def estimate(
        self, solver: str, side: Side, single: bool, turn: Turn, lanes: int, tile: int, blocks: int
    ) -> Plan:
        (n, p), problem, item = self.shape, self.problem, self.dtype.itemsize
        size, real = (p if side == "rows" else n), (4 if single else 8)
        modes, regressors = problem.expected_modes(min(n, p)), problem.design.width
        block, total = block_size(modes, size), n * p * item
        tile = max(tile, size)
        kept = turn in ("memory", "disk")
        strip = tile if kept or self.held else min(2 * tile, n * p)

        # Memory: a strip is first held beside its encoded or transposed self, then beside one tile in work.
        least = max(strip, self.least[None if turn else side]) * item
        read = least * (1 if self.held else 2)
        gaps = 2 * 8 * (problem.missing != "raise") + 1
        work = tile * (item + real + gaps) + tile // size * regressors * 32
        lane = strip * item + work if turn else max(read + work / 2, least + work)
        if turn == "workers":
            lane = 3 * least + work  # a chunk, its shards, and the next strip
        if side == "rows":
            lane += p * 8 * (6 * regressors + 8)
        if solver == "randomized":
            state, flops = (block + 8) * size * (8 + 2 * real), 4 * block
            standing = 8 * size * (2 * min(blocks * block, size) + 2 * block)
            final = 8 * size * (3 * block + kept_rank(modes))
            finish = 16 * size * min(4 * block, size) ** 2 / _SINGLE_FLOPS * _RANDOMIZED_PASSES
        elif solver == "tsqr":
            state, flops, standing = 8 * size * (size * (1 + (tile >= 3 * size**2)) + 256), 2 * size, 0
            final, finish = 8 * size**2 * 9, 10 * size**3 / _EIGEN_FLOPS
        else:
            state, flops, standing = size**2 * (8 + 4 * single), size, 0
            many = modes > size // 8 or size <= 256
            final, finish = 8 * size**2 * (5 if many else 2), (4 if many else 1.4) * size**3 / _EIGEN_FLOPS
        waiting = ceil(log2(max(2, total / read))) if self.from_dask and not turn else 0
        states = lanes + waiting + (lanes + waiting > 1) * 2 / 3 + 2 * bool(self.resources.checkpoint)
        results = 8 * p * (2 * modes + 3 * regressors + 12) + (side == "columns") * 2 * modes * p * real
        standing += n * 8 * 3 * (regressors > 1) + (total if turn == "memory" else 0)
        # What the lanes have freed is seldom given back at once.
        peak = max(
            lanes * lane + states * state, lanes * lane / 2 + max(final, state + results), lanes * read
        )
        if self.resources.client is not None:
            # The client holds the basis and the results. It binds only where it passes its own budget.
            own = standing + 2 * state + max(final, results)
            pieces = (side == "columns") * 2 * modes * p * real
            standing, peak = 0, max(lanes * lane + (lanes + 1) * state, 3 * state, pieces)
            peak = max(peak, own) if own > USABLE * self.resources.own_memory else peak

        # Time, in which threads that are not lanes still help with the products.
        sweeps = (_RANDOMIZED_PASSES if solver == "randomized" else 1) + (side == "columns")
        decode = 0 if self.held else total / _DECODED_BYTES
        reading = (
            decode + total / (_SPILLED_BYTES if turn == "disk" else 3 * _SPILLED_BYTES)
            if kept
            else sweeps * decode
        )
        handling = n * p * real * (2 + bool(turn)) / _COPIED_BYTES + n * p / tile * _TILE_SECONDS
        handling += n * p / tile * state / _COPIED_BYTES / 4
        rate = (
            _QR_FLOPS
            if solver == "tsqr"
            else _SINGLE_FLOPS * 4 / real * (0.7 if solver == "randomized" else 1)
        )
        products = n * p * flops / rate * (_RANDOMIZED_PASSES if solver == "randomized" else 1)
        helpers = lanes * (self.resources.cores / lanes) ** 0.8
        cost = (reading + sweeps * handling) / lanes + (products + finish) / helpers
        if self.resources.client is not None:
            busy = min(self.resources.workers, ceil(n * p / strip / lanes))
            sweep = _ROUND_SECONDS + (log2(busy * lanes) + 3) * state / _SENT_BYTES
            if turn:
                shards = n * p / strip * (total / read * _SHARD_SECONDS + state / _SENT_BYTES / 4)
                turning = sweeps - (side == "columns")
                sweep += (total / _SHUFFLED_BYTES + shards) / (busy * lanes) * turning / sweeps
            cost = (cost - finish / helpers) / busy + finish + sweeps * sweep
        elif turn == "disk" and self.resources.checkpoint:
            cost *= _LOST_SCRATCH_RISK
        return Plan(
            solver,
            "float32" if single else "float64",
            (1 if kept else sweeps) + (problem.missing != "raise"),
            ceil((standing + peak) / USABLE),
            total if turn == "disk" else 0,
            side, turn, lanes, strip, tile, blocks,
            cost * _RANDOMIZED_RISK + _SPECTRUM_SECONDS if solver == "randomized" else cost,
        )  # fmt: skip


def candidate_plans(
    source: Source, problem: Problem, resources: Resources, failed: Collection[Method]
) -> list[Plan]:
    """Plans for the methods that are left, whether they fit or not."""
    estimator = _Estimator(source, problem, resources)
    n, p = estimator.shape
    methods = [
        (solver, side, single)
        for solver, side, single in estimator.methods()
        if problem.solver in ("auto", solver) and (solver, single) not in failed
    ]
    if n * p <= SMALL and problem.solver == "auto":
        # Small data always gets its whole spectrum, from one side.
        obvious = [method for method in methods if method[0] in ("covariance" if p <= n else "gram", "tsqr")]
        if obvious and (plan := next(estimator.variants(*obvious[0]))).memory <= resources.memory:
            return [plan]
    return [plan for method in methods for plan in estimator.variants(*method)]


def cheapest(plans: list[Plan], resources: Resources) -> Plan | None:
    fitting = [plan for plan in plans if plan.memory <= resources.memory]
    return min(fitting, key=lambda plan: plan.cost, default=None)


def enough_memory(size: float) -> str:
    """A value for `memory` that covers `size`."""
    return f"'{ceil(size / 1e6)}MB'" if size > 2e6 else f"'{ceil(size / 1e3)}kB'"


def choose_plan(source: Source, problem: Problem, resources: Resources) -> Plan:
    n, p = source.n_samples, source.n_features
    if n * p <= SMALL and problem.solver == "auto" and problem.missing == "raise" and in_memory(source):
        # Comparing plans would take longer than carrying out the obvious one.
        generous = 8 * (16 * n * p + 16 * (n + p) * (problem.design.width + 2))
        if generous <= resources.memory // 2:
            solver, side = ("covariance", _SIDES[0]) if p <= n else ("gram", _SIDES[1])
            return Plan(solver, "float64", 1 + (p > n), generous, 0, side, None, 1, n * p, n * p, 0, 0.0)
    plans = candidate_plans(source, problem, resources, ())
    if not plans:
        raise InputError(f"the rule {problem.n_components!r} needs every eigenvalue: choose another `solver`")
    if (plan := cheapest(plans, resources)) is not None:
        return plan
    modes = problem.expected_modes(min(source.n_samples, source.n_features))
    advice = (
        "set `n_components`" if problem.n_components is None else "ask for fewer modes, or use smaller chunks"
    )
    raise InputError(
        f"{modes} modes of {source.n_samples} samples by {source.n_features} features do not fit a budget of "
        f"{format_bytes(resources.memory)}: set memory={enough_memory(min(plan.memory for plan in plans))}, or {advice}"
    )
