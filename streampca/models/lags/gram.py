"""The lagged fit of wide data from the Gram matrix of its samples.

The Gram matrix of the windows is a sum of shifted blocks of that, one for each lag. So the large product and
the reading cost what they do without lags.
"""

from __future__ import annotations

import operator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np

from streampca.block import Block, positions
from streampca.engine import Executor, Footprint, Reduction, Resources
from streampca.errors import AccuracyError, InputError
from streampca.linalg.eigen import FLOAT32_EPSILON, Decomposition, orthonormalize, symmetric_rounding
from streampca.models.lags.lagging import lagged_features, too_short
from streampca.models.lags.steps import LagSeries
from streampca.moments import Counts, LowRankFactor, ScatterMatrix, SufficientStatistics
from streampca.preprocess import BlockPreprocessor, Design, GapTreatment, Regression
from streampca.readers import Source
from streampca.solvers import Data, Plan, Problem, Solution, first_plan, solve
from streampca.solvers.conclude import inherit_errors, truncated_state
from streampca.solvers.exact import GramSolver
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.precision import float32_holds_residuals
from streampca.solvers.problem import split
from streampca.solvers.solver import FitShape, NotConverged
from streampca.solvers.spectrum import check_counts, extract, finished, worst_error
from streampca.solvers.state import exact_rows_fit
from streampca.typing import Array

_SPARE_MODES = 8  # that the state keeps for later updates
_SAMPLES_A_LAG = 4000  # beyond so many, iterating on the lagged view is quicker
Piece = tuple[Array, Array, Array, Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class GramSolution(Solution):
    """A solution for the windows, with the `moments` of the samples."""

    moments: SufficientStatistics[Any]


def _decompose_windows(gram: ScatterMatrix, members: Array) -> Decomposition:
    """Sum the blocks of a Gram matrix at each lag's `members`, centre the sum, and decompose it."""
    summed, ones = gram.select(members[0]), np.ones(members.shape[1])
    for rows in members[1:]:
        summed = summed.merge(gram.select(rows))
    matrix = summed.to_dense(ones)
    # A far sample that is in no window moves the samples' mean, and then centring cancels digits.
    cancelled = symmetric_rounding(len(ones)) * abs(matrix.sum()) / len(ones)
    matrix -= matrix.mean(axis=0)
    matrix -= matrix.mean(axis=1, keepdims=True)
    summed.total = np.tril(matrix)
    del matrix
    found = summed.decompose(ones)
    return found._replace(errors=lambda vectors: found.errors(vectors) + cancelled)


@dataclass(frozen=True, eq=False)
class _Projection:
    """Multiplies blocks of columns by vectors over the windows, at every lag.

    Attributes
    ----------
    vectors : ndarray of shape (lags * rank, n)
        For each lag, the vectors at the samples that it takes, and zero elsewhere.
    taken : ndarray of shape (lags, n)
        One at those samples.
    """

    treatment: GapTreatment
    preprocessor: BlockPreprocessor
    vectors: Array
    taken: Array
    sub_block: int

    def add(self, pieces: list[Piece], block: Block) -> list[Piece]:
        """Add the block's columns, with their products, sums and sums of squares."""
        left_out = np.flatnonzero(~self.taken.all(axis=0))
        lacking = 1.0 - self.taken[:, left_out]
        for part in block.split_columns(self.sub_block):
            if (part := self.treatment.apply(part, self.preprocessor.samples)).values.size:
                values = self.preprocessor.select(part.columns).apply(part)
                # The samples' own sums are known, so only those that a lag leaves out are summed.
                few = values[left_out].astype(np.float64)
                pieces.append(
                    (positions(part.columns), self.vectors @ values, lacking @ few, lacking @ few**2)
                )
        return pieces


class _LaggedGramSolver(GramSolver):
    """Decomposes the Gram matrix of the windows, and projects its vectors back to each lag's features."""

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        problem = cast(_LaggedProblem, shape.problem)
        n, lagged, rank = shape.n_samples, shape.n_features * len(problem.lags), shape.modes + _SPARE_MODES
        rows = lagged * (rank * self.itemsize + 16)
        plain = super().estimate(shape._replace(modes=0, sketch=False), resources)
        results = rows + max(rows, 8 * lagged * (shape.modes + 12))
        results += 8 * n * len(problem.lags) * (rank + 3)  # the vectors at each lag
        return plain._replace(final=plain.final + max(32 * n * n, results), collected=rows)

    def solve(self, passes: Passes) -> Solution:
        problem = cast(_LaggedProblem, passes.problem)
        assert problem.steps is not None
        first, shared = self.first_pass(passes)
        moments: SufficientStatistics[Any] = first.statistics
        steps, span = problem.steps, problem.lags[-1]
        present = np.zeros(passes.shape[0], bool)
        present[first.index] = True
        if not (complete := steps.by_time(steps.windows(span, 0.0, present)[0])).any():
            raise too_short(problem.lags)
        numbers = steps.by_time(np.cumsum(present) - 1)
        members = np.array([np.roll(numbers, lag, -1)[complete] for lag in problem.lags])
        places = lagged_features(np.searchsorted(moments.columns, problem.scaling.ends), len(problem.lags))
        count, size, wanted = members.shape[1], places.size, problem.n_components
        check_counts(problem, count, count, size, 1)
        assert isinstance(wanted, int)

        found = _decompose_windows(moments.scatter, members)
        moments.scatter = LowRankFactor([])  # which frees the matrix
        vectors = found.vectors(rank := min(wanted + _SPARE_MODES, count - 1))
        if wanted > rank:
            raise NotConverged(np.inf)
        values, errors = found.values, found.errors(vectors[:wanted]) + shared * found.values
        error = (errors[:wanted] / np.maximum(values[:wanted], np.finfo(float).tiny)).max()
        if error > problem.tol:
            raise NotConverged(error)
        found = found._replace(vectors=lambda k: vectors[:k], errors=lambda _: errors)

        rows, statistics, multiplier = self._project(passes, first, members, places, vectors)
        inner = replace(problem, design=Design(), given=None)
        system = extract(inner, statistics, multiplier, found)[0]
        if (error := worst_error(system, wanted)) > problem.tol:
            raise NotConverged(error)
        of_windows = FirstPass(statistics, np.ones(size), multiplier, members[0], np.ones(count))
        norm = values[rank] + passes.float32 * 8 * FLOAT32_EPSILON * values[0]
        statistics.scatter = truncated_state(of_windows, rows, values, float(norm), None)
        inherit_errors(statistics.scatter, of_windows, values[:wanted], errors[:wanted])
        system = finished(system, orthonormalize(rows[:wanted] * multiplier))
        inner = replace(inner, scaling=replace(inner.scaling, standardize=False))
        preprocessor = inner.preprocessor(statistics, (of_windows.scale, multiplier))
        precision = "float32" if passes.float32 else "float64"
        plain = split(moments)[0]
        return GramSolution(system, preprocessor, statistics, passes.label, precision, moments=plain)

    def _project(
        self, passes: Passes, first: FirstPass[Any], members: Array, places: Array, vectors: Array
    ) -> tuple[Array, SufficientStatistics[Any], Array]:
        """Make the second pass. Return `vectors` times the unscaled windows, their moments and multiplier."""
        problem = cast(_LaggedProblem, passes.problem)
        moments, (n, p), (n_lags, count) = first.statistics, passes.shape, members.shape
        plain = problem.preprocessor(moments, (first.scale, first.multiplier))
        float32 = passes.float32 and float32_holds_residuals(moments, first.multiplier)
        dtype = np.float32 if float32 else np.float64
        shifted = np.zeros((n_lags, len(vectors), len(first.index)), dtype)
        taken, centred = np.zeros((n_lags, len(first.index))), vectors - vectors.mean(axis=1, keepdims=True)
        for number, samples in enumerate(members):
            shifted[number][:, samples], taken[number, samples] = centred, 1
        kept = GapTreatment(
            np.isin(np.arange(n), first.index), np.isin(np.arange(p), moments.columns), problem.design
        )
        preprocessor = plain.centred().for_blocks(passes.data.samples, dtype, scale=False)
        step = _Projection(
            kept, preprocessor, shifted.reshape(-1, taken.shape[1]), taken, passes.blocks.sub_block
        )
        passes.made += 1
        pieces = passes.executor.reduce(
            Reduction("components", step.add, operator.add, list), passes.partition
        )

        rows = np.empty((len(vectors), places.size), dtype)
        mean, squares = np.empty(places.size), np.empty(places.size)
        level = plain.mean  # of what the windows hold, over all the samples
        if problem.subtracts:
            level = np.zeros_like(level) if plain.offset is None else plain.offset
        while pieces:
            columns, products, sums, lacking = pieces.pop()
            own = np.searchsorted(moments.columns, columns)
            where = places[:, own]
            rows[:, where] = products.reshape(n_lags, len(vectors), -1).swapaxes(0, 1)
            mean[where] = level[own] - sums / count
            squares[where] = np.maximum(moments.squares[own] - lacking - sums**2 / count, 0)
        multiplier, columns = np.empty(places.size), np.empty(places.size, int)
        multiplier[places] = first.multiplier
        columns[places] = lagged_features(problem.scaling.ends, n_lags)[:, moments.columns]
        regression = Regression(mean, np.full((1, 1), count**0.5), np.zeros((1, places.size)))
        counts = Counts(count, float(count), float(count))
        return rows, SufficientStatistics(columns, counts, regression, squares, LowRankFactor([])), multiplier


@dataclass(frozen=True, eq=False, kw_only=True)
class _LaggedProblem(Problem):
    solvers: ClassVar[tuple[type[Any], ...]] = (_LaggedGramSolver,)

    lags: tuple[int, ...]
    steps: LagSeries | None = None
    subtracts: bool = False


def plan(source: Source, problem: Problem, lags: tuple[int, ...], executor: Executor) -> Plan | None:
    """Return the plan of this route, or None where it does not suit or does not fit the budget."""
    n, p, modes = source.n_samples, source.n_features, problem.n_components
    suits = problem.solver == "gram" or (problem.solver == "auto" and n <= min(p, _SAMPLES_A_LAG * len(lags)))
    if not (suits and problem.design.center and isinstance(modes, int) and modes + _SPARE_MODES < min(n, p)):
        return None
    if exact_rows_fit(n, p * len(lags), problem, executor.memory):  # the view then leaves an exact state
        return None
    with suppress(InputError):
        return first_plan(source, _LaggedProblem(**vars(problem), lags=lags), executor)
    return None


def solve_by_gram(
    data: Data, problem: Problem, lags: tuple[int, ...], steps: LagSeries, subtracts: bool, executor: Executor
) -> GramSolution | None:
    """Solve by this route. Return None if the lagged view must be solved instead."""
    if plan(data.source, problem, lags, executor) is None:
        return None
    try:
        found = solve(
            data, _LaggedProblem(**vars(problem), lags=lags, steps=steps, subtracts=subtracts), executor
        )
    except AccuracyError:
        return None
    assert isinstance(found, GramSolution)
    return found
