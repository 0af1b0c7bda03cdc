"""Robust PCA: one read of the data, and then one pass over the kept iterates for each iteration.

The problem is the same for a matrix and its transpose, so strips are cut along the longer side, and the
vectors of the partial SVDs run over the shorter one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from streampca.block import Block, positions
from streampca.eigensystem import Eigensystem
from streampca.errors import AccuracyError, InputError
from streampca.graph import Executor, Side, scratch_space
from streampca.graph.iterates import Iterates, Lines, iterates
from streampca.graph.progress import progress_bar
from streampca.graph.whole import WholeStrips
from streampca.models.robust.pursuit import Iteration, quickening, tile_rows
from streampca.moments.accumulator import orthonormalize
from streampca.preprocess import Design, GapsFound, Preprocessor, SampleMetadata, Scaling, drop_missing
from streampca.readers import Source
from streampca.solvers.costs import USABLE, enough_memory
from streampca.solvers.gaps import FILL_FIRST, gap_error, naming_infinities
from streampca.solvers.planner import SMALL
from streampca.solvers.problem import Data, Problem
from streampca.solvers.spectrum import check_counts, finished
from streampca.typing import Array

_SPARE = 12  # vectors beyond the rank, which show whether it has grown
_RESOLVED = 3e-7  # cross-products tell no smaller singular value from zero, relative to the largest
_LARGEST_STRIP = 1 << 20
_TILE_BYTES = 32  # temporaries for each value of a tile


class Pursued(NamedTuple):
    """The low-rank part's modes, and how the iteration ended."""

    eigensystem: Eigensystem
    preprocessor: Preprocessor
    penalty: float
    iterations: int
    residual: float
    dual_residual: float


@dataclass(frozen=True)
class _Plan:
    """Attributes:
    memory: for everything but the partial SVDs, whose size is not known before the rank is.
    """

    strips: WholeStrips
    lanes: int
    on_disk: bool
    memory: int


def _whole_product(block: int, size: int) -> bool:
    return 4 * block >= size


def _svd_memory(block: int, size: int, lanes: int) -> int:
    if _whole_product(block, size):
        return 8 * size**2 * (lanes + 5)
    return 8 * size * block * (2 * lanes + 6)


def _plan(source: Source, item: int, executor: Executor) -> _Plan:
    """Strips take a quarter of the budget, and iterates in memory leave half of it for the rank to grow."""
    n, p, room = source.n_samples, source.n_features, executor.memory * USABLE
    side: Side = "rows" if n >= p else "columns"
    size, kept, work, needs = min(n, p), n * p * (item + 8), 2 * item + 12, []
    tile, standing = tile_rows(size) * size, 24 * n + 96 * p
    for lanes in range(1 if n * p <= SMALL else executor.cores, 0, -1):
        quarter, each = room / (4 * lanes), work + 3 * item
        fitting = int(max(quarter / (each + _TILE_BYTES), (quarter - _TILE_BYTES * tile) / each))
        elements = max(size, min(_LARGEST_STRIP, -(-n * p // (lanes * executor.workers)) + size, fitting))
        strips = WholeStrips.within(2 * quarter, source, side, elements, work, executor)
        memory = standing + lanes * (strips.lane + _TILE_BYTES * min(tile, strips.lane // work))
        needs.append(memory + _svd_memory(2 * _SPARE, size, lanes))
        if needs[-1] > room or (lanes > 1 and memory > room / 2):
            continue
        reserve = min(room / 2, _svd_memory(size, size, lanes))
        if executor.client is not None or max(memory + reserve, needs[-1]) + kept <= room:
            return _Plan(strips, lanes, False, memory + kept * (executor.client is None))
        if (scratch := kept + strips.turn * n * p * item) > scratch_space():
            raise InputError(
                f"the iterates need {format_bytes(scratch)} of scratch: point Dask's `temporary-directory` "
                f"at a disk with room, or set memory={enough_memory(4 * (kept + min(needs)) / USABLE)}"
            )
        return _Plan(strips, lanes, True, memory)
    raise InputError(
        f"{n} samples by {p} features cannot be split in a budget of {format_bytes(executor.memory)}: "
        f"set memory={enough_memory(2 * min(needs) / USABLE)}, or use smaller chunks"
    )


class _Census(NamedTuple):
    """The lines that have values, their places across, and the range of magnitudes besides zero."""

    lines: int
    across: Array
    smallest: float
    largest: float

    def merge(self, other: _Census) -> _Census:
        if not np.array_equal(self.across, other.across):
            raise GapsFound
        smallest, largest = min(self.smallest, other.smallest), max(self.largest, other.largest)
        return _Census(self.lines + other.lines, self.across, smallest, largest)


def _keep(side: Side, scaling: Scaling, state: _Census | None, block: Block) -> tuple[_Census | None, Lines]:
    block = drop_missing(block, SampleMetadata())
    if scaling.weights is not None:
        block = replace(block, values=block.values * scaling.weights_of(positions(block.columns)))
    block = block if side == "rows" else Block(block.values.T, block.columns, block.rows)
    lines = Lines(np.ascontiguousarray(block.values), positions(block.rows))
    if not lines.values.size:
        return state, lines
    sizes = np.abs(lines.values, dtype=np.float64)
    smallest = sizes.min(where=sizes > 0, initial=np.inf)
    census = _Census(len(sizes), positions(block.columns), float(smallest), float(sizes.max()))
    return census if state is None else state.merge(census), lines


class _Carried(NamedTuple):
    pieces: list[tuple[Array, Array]]

    def merge(self, other: _Carried) -> _Carried:
        return _Carried(self.pieces + other.pieces)


def _carry_over(vectors: Array, state: _Carried | None, lines: Lines, iterate: Array) -> _Carried:
    state = state or _Carried([])
    state.pieces.append((lines.places, vectors @ iterate.T))
    return state


@dataclass(eq=False)
class _Pursuit:
    store: Iterates
    census: _Census
    problem: Problem
    plan: _Plan
    budget: int

    def probes(self, known: Array, rank: int, block: int, random: np.random.Generator) -> Array | None:
        size = len(self.census.across)
        carried = (self.plan.strips.side == "columns") * 24 * rank * self.census.lines
        needed = self.plan.memory + max(_svd_memory(block, size, self.plan.lanes), carried)
        if needed > self.budget * USABLE:
            raise InputError(
                f"the low-rank part has reached a rank near {rank}, which the budget cannot hold: "
                f"set memory={enough_memory(2 * needed / USABLE)} or more, or lower `penalty`"
            )
        if _whole_product(block, size):
            return None
        if len(known) == block:
            return known
        return orthonormalize(np.concatenate([known, random.standard_normal((block - len(known), size))]))

    def run(
        self, penalty: float, max_iter: int, progress: bool | None
    ) -> tuple[Array, Array, int, float, float]:
        """L's singular values and vectors, the iterations, and the relative primal and dual residuals."""
        size, tol = len(self.census.across), self.problem.tol
        random, block = np.random.default_rng(self.problem.seed), 2 * _SPARE
        singular, leading = self.store.sweep(
            Iteration(self.probes(np.empty((0, size)), 0, block, random))
        ).singular()
        threshold, dual = singular[0], 0.0
        with progress_bar(progress, "pursuit", None) as advance:
            for iteration in range(1, max_iter + 1):
                rank = int(np.count_nonzero(singular > threshold))
                # While the partial SVD may be missing modes, it widens and the threshold waits.
                cramped = len(singular) < size and len(singular) - rank < _SPARE // 2
                block = rank + max(_SPARE, rank // 2 if cramped else rank // 5, 2 * _SPARE - rank)
                ratio = 1.0 if cramped else max(1 / quickening(dual), _RESOLVED * singular[0] / threshold)
                known, above = leading(min(block, len(singular))), singular[:rank]
                scale = max(float(np.linalg.norm(above - threshold)), self.census.smallest)
                step = Iteration(
                    self.probes(known, rank, block, random), known[:rank], 1 - threshold / above,
                    ratio, penalty * threshold * ratio,
                )  # fmt: skip
                del leading
                state = self.store.sweep(step)
                threshold *= ratio
                primal, dual = state.residual**0.5 / scale, (state.residual / state.multiplier) ** 0.5
                singular, leading = state.singular()
                del state, step, known
                advance(advance=1)
                if primal <= tol and not cramped:
                    lowered = singular[singular > threshold + tol * scale] - threshold
                    return lowered, leading(len(lowered)), iteration, primal, dual
        raise AccuracyError(
            f"the pursuit did not converge in {max_iter} iterations (its residual is {primal:.1g}, and "
            f"tol={tol:g}): raise `max_iter` or `tol`"
        )


def _pursue(
    source: Source, problem: Problem, penalty: float | None, max_iter: int, plan: _Plan, executor: Executor
) -> Pursued:
    side, executor = plan.strips.side, executor.in_lanes(plan.lanes)
    with iterates(executor, on_disk=plan.on_disk) as store, executor.running():
        with plan.strips.of(source, executor) as tiling:
            census = store.fill(tiling, partial(_keep, side, problem.scaling))
        shape = (0, 0) if census is None else (census.lines, len(census.across))
        n, p = shape if side == "rows" else shape[::-1]
        check_counts(problem, n, n, p, 0)
        if not 1e-70 < census.largest < 1e70:
            raise InputError(
                "the values are all zero, under 1e-70 or over 1e70: check the data and its units"
            )
        penalty = penalty or max(n, p) ** -0.5
        pursuit = _Pursuit(store, census, problem, plan, executor.memory)
        singular, vectors, *ending = pursuit.run(penalty, max_iter, executor.progress)
        columns = census.across
        if side == "columns":
            places, parts = zip(*store.sweep(partial(_carry_over, vectors)).pieces, strict=True)
            columns, order = np.unique(np.concatenate(places), return_index=True)
            vectors = np.concatenate(parts, axis=1).take(order, axis=1)
            del parts
            vectors = orthonormalize(vectors) if len(vectors) else vectors
    iterations, primal, dual = ending
    values = singular**2 / (n - 1)
    errors = np.full(len(values), 2 * max(primal, dual))
    system = Eigensystem(values, errors, vectors, np.einsum("k,kp,kp->p", values, vectors, vectors), n, n, 0)
    zeros, weights = np.zeros(p), problem.scaling.weights_of(columns)
    pre = Preprocessor(
        columns, Design(center=False), zeros, np.empty((0, p)), zeros, np.ones(p), weights, np.empty(0, bool)
    )
    return Pursued(finished(system, vectors), pre, penalty, int(iterations), primal, dual)


def pursue(
    source: Source, problem: Problem, penalty: float | None, max_iter: int, executor: Executor
) -> Pursued:
    """Raises AccuracyError unless M - L - S falls to `problem.tol` of L."""
    check_counts(problem, source.n_samples, source.n_samples, source.n_features, 0)
    plan = _plan(source, source.item_size if problem.scaling.weights is None else 8, executor)
    with naming_infinities(source):
        try:
            return _pursue(source, problem, penalty, max_iter, plan, executor)
        except GapsFound:
            raise gap_error(Data(source, SampleMetadata()), executor, FILL_FIRST) from None
