"""Robust PCA: one read of the data, and then one pass over the kept iterates for each iteration.

The problem is the same for a matrix and its transpose, so strips are cut along the longer side, and the
vectors of the partial SVDs run over the shorter one.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from streampca.block import Block, positions
from streampca.eigensystem import Eigensystem
from streampca.engine import (
    COPIES,
    USABLE,
    Axis,
    BlockPlan,
    Executor,
    Footprint,
    Iterates,
    enough_memory,
    scratch_space,
    stored_iterates,
)
from streampca.errors import AccuracyError, InputError
from streampca.linalg.eigen import orthonormalize
from streampca.models.robust.pursuit import Iteration, quickening, tile_rows
from streampca.preprocess import Design, GapsFound, Preprocessor, SampleMetadata, Scaling, drop_missing
from streampca.readers import Source
from streampca.solvers.gaps import FILL_FIRST, explaining_faults
from streampca.solvers.problem import Data, Problem
from streampca.solvers.spectrum import check_counts, finished
from streampca.typing import Array

_SPARE = 12  # vectors beyond the rank, which show whether it has grown
_RESOLVED = 3e-7  # cross-products tell no smaller singular value from zero, relative to the largest
_LARGEST_BLOCK = 1 << 20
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

    blocks: BlockPlan
    on_disk: bool
    memory: int


def _whole_product(block: int, size: int) -> bool:
    return 4 * block >= size


def _svd_memory(block: int, size: int, threads: int) -> int:
    if _whole_product(block, size):
        return 8 * size**2 * (threads + 5)
    return 8 * size * block * (2 * threads + 6)


def _plan(source: Source, item: int, executor: Executor) -> _Plan:
    """Leave half of the budget for the rank to grow, and keep the iterates in memory if that still holds."""
    n, p, room = source.n_samples, source.n_features, executor.memory * USABLE
    size, kept = min(n, p), n * p * (item + 8)
    footprint = Footprint(
        "rows" if n >= p else "columns",
        sub_block=_LARGEST_BLOCK // 2,
        per_value=0,
        per_block_value=2 * item + 12,
        per_thread=_TILE_BYTES * min(tile_rows(size) * size, n * p, executor.memory // 256),
        shared=24 * n + 96 * p,
        reserve=1 / 2,
        rechunk=COPIES,
    )
    blocks = executor.plan(source, footprint)
    memory = int(blocks.memory * USABLE / 2)
    if (least := memory + _svd_memory(2 * _SPARE, size, blocks.threads)) > room:
        raise InputError(
            f"{n} samples by {p} features cannot be split in a budget of {format_bytes(executor.memory)}: "
            f"set memory={enough_memory(3 * least / USABLE)}, or use smaller chunks"
        )
    if executor.resources.remote:
        return _Plan(blocks, False, memory)
    if max(memory + min(room / 2, _svd_memory(size, size, blocks.threads)), least) + kept <= room:
        return _Plan(blocks, False, memory + kept)
    if (scratch := kept + blocks.scratch) > scratch_space():
        raise InputError(
            f"the iterates need {format_bytes(scratch)} of scratch: point Dask's `temporary-directory` "
            f"at a disk with room, or set memory={enough_memory(4 * (kept + least) / USABLE)}"
        )
    return _Plan(blocks, True, memory)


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


def _keep(
    axis: Axis | None, scaling: Scaling, state: _Census | None, block: Block
) -> tuple[_Census | None, Block]:
    block = drop_missing(block, SampleMetadata())
    if scaling.weights is not None:
        block = replace(block, values=block.values * scaling.weights_of(positions(block.columns)))
    block = block if axis == "rows" else Block(block.values.T, block.columns, block.rows)
    if not block.values.size:
        return state, block
    sizes = np.abs(block.values, dtype=np.float64)
    smallest = sizes.min(where=sizes > 0, initial=np.inf)
    census = _Census(len(sizes), positions(block.columns), float(smallest), float(sizes.max()))
    return census if state is None else state.merge(census), block


def _project_back(
    vectors: Array, pieces: list[tuple[Array, Array]] | None, block: Block, iterate: Array
) -> list[tuple[Array, Array]]:
    return [*(pieces or ()), (positions(block.rows), vectors @ iterate.T)]


@dataclass(eq=False)
class _Pursuit:
    store: Iterates
    census: _Census
    problem: Problem
    plan: _Plan
    budget: int

    def probes(self, known: Array, rank: int, block: int, random: np.random.Generator) -> Array | None:
        size = len(self.census.across)
        carried = (self.plan.blocks.axis == "columns") * 24 * rank * self.census.lines
        needed = self.plan.memory + max(_svd_memory(block, size, self.plan.blocks.threads), carried)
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
        self, penalty: float, max_iter: int, executor: Executor
    ) -> tuple[Array, Array, int, float, float]:
        """L's singular values and vectors, the iterations, and the relative primal and dual residuals."""
        size, tol = len(self.census.across), self.problem.tol
        random, block = np.random.default_rng(self.problem.seed), 2 * _SPARE
        singular, leading = self.store.sweep(
            Iteration(self.probes(np.empty((0, size)), 0, block, random))
        ).singular()
        threshold, dual = singular[0], 0.0
        with executor.progress_bar("pursuit") as advance:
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
    axis, executor = plan.blocks.axis, executor.following(plan.blocks)
    with stored_iterates(executor, on_disk=plan.on_disk) as store, executor.running():
        with executor.partition(source, plan.blocks) as partition:
            census = store.fill(partial(_keep, axis, problem.scaling), partition)
        shape = (0, 0) if census is None else (census.lines, len(census.across))
        n, p = shape if axis == "rows" else shape[::-1]
        check_counts(problem, n, n, p, 0)
        assert census is not None
        if not 1e-70 < census.largest < 1e70:
            raise InputError(
                "the values are all zero, under 1e-70 or over 1e70: check the data and its units"
            )
        penalty = penalty or max(n, p) ** -0.5
        pursuit = _Pursuit(store, census, problem, plan, executor.memory)
        singular, vectors, *ending = pursuit.run(penalty, max_iter, executor)
        columns = census.across
        if axis == "columns":
            places, parts = zip(*store.sweep(partial(_project_back, vectors), operator.add), strict=True)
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
    with explaining_faults(Data(source, SampleMetadata()), executor, remedy=FILL_FIRST):
        return _pursue(source, problem, penalty, max_iter, plan, executor)
