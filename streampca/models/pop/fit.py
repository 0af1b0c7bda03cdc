"""Fitting principal oscillation patterns: PCA, and then a regression of each step's scores on the last's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import scipy.linalg
import xarray as xr

from streampca.eigensystem import orientation
from streampca.engine import SMALL, USABLE, Executor, Team, enough_memory
from streampca.engine.progress import expect_reading
from streampca.errors import InputError
from streampca.linalg.blas import COLUMNS_AT_ONCE
from streampca.linalg.eigen import Decomposition
from streampca.models.complex_modes import ComplexResult
from streampca.models.even_steps import TimeSteps
from streampca.models.first_data import open_first_data
from streampca.models.options import ModelOptions, checked_count, executor_for, is_number, one_of, require
from streampca.models.result import FitResult
from streampca.models.transforms.projection import Project
from streampca.readers import Source
from streampca.readers.source import check_selection
from streampca.solvers import Data, Problem, Solution, solve
from streampca.solvers.bounds import Bounds
from streampca.solvers.conclude import Subspace
from streampca.solvers.exact import CovarianceSolver, GramSolver, QRSolver
from streampca.solvers.fit import least_memory
from streampca.solvers.krylov import Iteration, KrylovSolver
from streampca.solvers.operators import GramOperator, ScatterOperator
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.solver import FitShape, Solver
from streampca.typing import Array, DataLike, StorageOptions

_WEAKEST = 1e-12  # of the first component's variance: a weaker one is rounding
_DEPENDENT = 1e-8  # the reciprocal of a condition number that would leave too few digits
_FEATURE_BYTES = 128  # of the mean, scale, variance and their like


@dataclass(frozen=True, eq=False)
class Dynamics:
    """What one `step`, in `units`, multiplies each score by, and the `adjoints` that give the scores."""

    eigenvalues: Array
    adjoints: Array
    step: float
    units: str


@dataclass(frozen=True, eq=False, kw_only=True)
class POPResult(ComplexResult):
    """Principal oscillation patterns, each of which adds the most variance to those before it."""

    dynamics: Dynamics

    @property
    def duals(self) -> Array:
        return self.dynamics.adjoints

    def score_meaning(self) -> str:
        return "not normalised: the real part of their product with components of unit length rebuilds {}"

    def spectrum(self) -> xr.Dataset:
        values, step = self.dynamics.eigenvalues, self.dynamics.step
        with np.errstate(divide="ignore"):
            period = 2 * np.pi * step / np.abs(np.angle(values))
            damping_time = step / (0 - np.log(np.abs(values)))
        attrs = {"units": self.dynamics.units} if self.dynamics.units else {}
        return (
            super()
            .spectrum()
            .assign(period=("mode", period, attrs), damping_time=("mode", damping_time, attrs))
        )


class _PreciseIteration(Iteration):
    """Goes on until the vectors are as accurate as `tol` asks. Their error is the root of the values'."""

    settled = 0

    def _certified(
        self, first: FirstPass[Any], bounds: Bounds, known: int, count: int, error: float
    ) -> tuple[Decomposition, Subspace] | None:
        # The bounds stop falling at the rounding of the values, a pass or two before the vectors do.
        self.settled += bounds.only_rounding_is_left(count, self.problem.tol**2)
        done = self.settled > 2 or self.basis.used == self.basis.size
        return super()._certified(first, bounds, known, count, error) if done else None


class _InFloat64(Solver):
    """Rounding tilts eigenvectors by its size over the gaps between eigenvalues, so float32 is too coarse."""

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        return super().candidates(shape._replace(float32=False))


class _PreciseCovarianceSolver(_InFloat64, CovarianceSolver):
    pass


class _PreciseGramSolver(_InFloat64, GramSolver):
    pass


class _PreciseKrylovSolver(_InFloat64, KrylovSolver):
    def expected_seconds(self, seconds: float) -> float:
        return 1.5 * super().expected_seconds(seconds)

    def iteration(self, passes: Passes, team: Team) -> Iteration:
        operator = ScatterOperator(passes, team) if passes.by_rows else GramOperator(passes)
        return _PreciseIteration(operator, team, self.basis_blocks)


class _POPProblem(Problem):
    solvers: ClassVar = (_PreciseCovarianceSolver, _PreciseGramSolver, QRSolver, _PreciseKrylovSolver)


def _lag_products(
    source: Source, result: FitResult, solution: Solution, steps: TimeSteps, executor: Executor
) -> tuple[Array, Array, int]:
    """Sum ``before.T @ before`` and ``before.T @ after`` over the steps of the centred scores.

    Also count the reads of the data that this took.
    """
    preprocessor, count, scores = result.preprocessor, result.n_modes, solution.scores
    offset = np.zeros(count)
    if preprocessor.offset is not None:
        offset = result.eigensystem.vectors @ (preprocessor.offset * preprocessor.multiplier)
    products = partial(_block_products, offset)
    if scores is None:
        row_map = Project.of(result, None, result.samples(source), np.dtype(float), least_squares=False)
        scores = None if solution.map_rows is None else solution.map_rows(row_map)
    if scores is not None:
        sums = _sum_in_memory(products, scores.reshape(*source.sample_shape, count), steps)
    else:
        expect_reading(source, 1)
        executor = replace(executor, memory=executor.memory // 2)  # each block waits for its neighbour
        lazy = _sum_lazily(products, executor.map(row_map, source, "lag covariance", lazy=True), steps)
        (sums,) = executor.for_map(source, row_map).compute([lazy], "lag covariance")
    lag0, lag1 = sums.reshape(2, count, count)
    return lag0, lag1, scores is None


def _sum_in_memory(products: Callable[..., Array], scores: Array, steps: TimeSteps) -> Array:
    series = np.moveaxis(scores, steps.axis, -2)
    follows = np.broadcast_to(True if steps.follows is None else steps.follows, series[..., 1:, 0].shape)
    arrays = series[..., :-1, :], series[..., 1:, :], follows[..., None]
    pieces = (np.array_split(array, 1 + scores.size // SMALL, axis=-2) for array in arrays)
    return np.asarray(sum(map(products, *pieces)))


def _sum_lazily(products: Callable[..., Array], scores: Any, steps: TimeSteps) -> Any:
    import dask.array

    series = np.moveaxis(scores, steps.axis, -2).rechunk({-1: -1})
    before = series[..., :-1, :]
    arrays = [before, series[..., 1:, :].rechunk(before.chunks)]
    if steps.follows is not None:
        arrays.append(dask.array.from_array(steps.follows[..., None], (*before.chunks[:-1], 1), name=False))
    chunks, axes = (*(1,) * (series.ndim - 1), 2 * series.shape[-1] ** 2), tuple(range(series.ndim - 1))
    return dask.array.map_blocks(products, *arrays, chunks=chunks, dtype=float).sum(axis=axes)


def _block_products(offset: Array, before: Array, after: Array, follows: Array | bool = True) -> Array:
    shape = (*(1,) * (before.ndim - 1), -1)
    counted = (follows & ~np.isnan(before[..., :1] + after[..., :1]))[..., 0]
    before, after = before[counted], after[counted]
    before -= offset
    after -= offset
    return np.stack([before.T @ before, before.T @ after]).reshape(shape)


def _eigenmodes(variances: Array, lag0: Array, lag1: Array) -> tuple[Array, Array, Array, Array]:
    """Return each mode's eigenvalue, pattern, adjoint pattern and explained variance.

    The patterns are rows over the principal components. Of a conjugate pair, one mode stands for both.
    """
    # In whitened scores, the condition numbers tell of the dynamics and not of the variances.
    roots = np.sqrt(variances)
    lag0, lag1 = (matrix / roots / roots[:, None] for matrix in (lag0, lag1))
    strengths = np.linalg.eigvalsh(lag0)
    if strengths[0] <= _DEPENDENT * strengths[-1]:
        raise InputError(
            f"too few samples follow one another for the dynamics of {len(roots)} components: lower `n_pca`"
        )
    values, right = scipy.linalg.eig(np.linalg.solve(lag0, lag1).T)
    if np.linalg.cond(right) * _DEPENDENT > 1:
        raise InputError(
            "two modes are so alike that their scores cannot be told apart: change `n_pca`, or `detrend`"
        )
    kept = values.imag >= 0
    values, patterns, left = values[kept], right.T[kept].astype(complex), np.linalg.inv(right)[kept]
    oscillates = values.imag > 0
    left = np.where(oscillates[:, None], 2 * left, left.real)
    order, explained = _by_added_variance(left, oscillates, variances)
    return values[order], patterns[order] * roots, left[order].conj() / roots, explained


def _by_added_variance(left: Array, oscillates: Array, variances: Array) -> tuple[Array, Array]:
    """Order the modes by forward selection, and give the variance that each adds to a regression on scores.

    Scores may correlate, so the variances that they explain alone would add up to more than the total.
    """
    planes, waiting = np.stack([left.real, left.imag], axis=2), np.ones(len(left), bool)
    order, added = [], []
    while waiting.any():
        bases = np.linalg.qr(planes).Q
        bases[~oscillates, :, 1] = 0
        gains = np.where(waiting, np.square(bases).sum(axis=2) @ variances, -1)
        best = gains.argmax()
        planes -= bases[best] @ (bases[best].T @ planes)
        waiting[best] = False
        order.append(best)
        added.append(gains[best])
    return np.array(order), np.array(added)


def _over_features(rows: Array, vectors: Array) -> Array:
    """Return ``rows @ vectors``, with no complex copy of the real vectors."""
    result = np.empty((len(rows), vectors.shape[1]), complex)
    for start in range(0, vectors.shape[1], COLUMNS_AT_ONCE):
        columns = slice(start, start + COLUMNS_AT_ONCE)
        result[:, columns] = rows @ vectors[:, columns]
    return result


def _check_budget(source: Source, problem: Problem, executor: Executor, n_pca: int, most: int | None) -> None:
    """Refuse a fit that has no room to measure its steps, or to make its patterns and their adjoints."""
    patterns = source.n_features * (_FEATURE_BYTES + 8 * n_pca + 32 * min(n_pca, most or n_pca))
    if (needed := max(TimeSteps.bytes_for(source), patterns / USABLE)) > executor.resources.own_memory:
        needed = max(needed, least_memory(source, problem, executor))
        raise InputError(
            f"the oscillations of {source.n_samples} samples by {source.n_features} features do not fit the "
            f"budget: set memory={enough_memory(needed)}, or ask for fewer modes or a shorter record"
        )


def fit_pop(options: ModelOptions, data: DataLike, storage_options: StorageOptions) -> POPResult:
    """Fit the principal components, and the modes of their dynamics."""
    most, n_pca = options["n_components"], options["n_pca"]
    most = None if most is None else checked_count("n_components", most)
    valid = is_number(n_pca) and (n_pca >= 1 if isinstance(n_pca, int | np.integer) else 0 < n_pca < 1)
    require("n_pca", n_pca, bool(valid), "a count of at least 1, or a fraction between 0 and 1")
    one_of("solver", options["solver"], ("auto", *(kind.name for kind in _POPProblem.solvers)))
    source, inputs, problem = open_first_data({**options, "n_components": n_pca}, data, storage_options)
    check_selection(source, samples=True)
    executor = executor_for(options, source)
    problem = _POPProblem(**vars(problem))
    _check_budget(
        source, problem, executor, problem.expected_modes(min(source.n_samples, source.n_features)), most
    )
    steps = TimeSteps.of(source, "POP", holes=True)
    if n_pca > (limit := min(source.n_samples - 1, source.n_features)):
        raise InputError(
            f"n_pca={n_pca} is too many for n_samples={source.n_samples} and n_features={source.n_features}: "
            f"give at most {limit}"
        )
    samples = inputs.time_settings.samples(source)
    try:
        solution = solve(Data(source, samples, scores=True), problem, executor)
    except InputError as error:  # the solvers know the option by PCA's name
        error.args = (str(error).replace("n_components=", "n_pca="),)
        raise
    principal = FitResult.from_solution(options, inputs, solution, source.n_samples, source.notes)
    system, variances = principal.eigensystem, principal.variances
    if (rank := np.count_nonzero(variances > _WEAKEST * variances[0])) < len(variances):
        advice = f"set n_pca={rank}" if rank else "give data that varies"
        raise InputError(f"only {rank} of {len(variances)} principal components have any variance: {advice}")
    _check_budget(source, problem, executor, len(variances), most)  # a fraction has given a count only now
    lag0, lag1, reads = _lag_products(source, principal, solution, steps, executor)
    del solution
    values, patterns, adjoints, explained = (part[:most] for part in _eigenmodes(variances, lag0, lag1))
    vectors = _over_features(patterns, system.vectors)
    factors = orientation(vectors) / np.linalg.norm(patterns, axis=1)
    vectors *= factors[:, None]
    adjoints = _over_features(adjoints / factors.conj()[:, None], system.vectors)
    errors = np.full(len(values), system.errors[: len(variances)].max())
    rest = max(system.total_variance - explained.sum(), 0)
    system = replace(
        system, values=explained, errors=errors, vectors=vectors, tail_sum=rest, tail_squares=0.0
    )
    report = replace(principal.report, passes=principal.report.passes + reads)
    dynamics = Dynamics(values, adjoints, steps.length, steps.units)
    return POPResult.of(options, inputs, principal.preprocessor, system, report, dynamics=dynamics)
