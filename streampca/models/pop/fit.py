"""Fitting principal oscillation patterns: PCA, and then a regression of each step's scores on the last's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import scipy.linalg
import xarray as xr

from streampca.eigensystem import orientation
from streampca.engine import Executor
from streampca.engine.progress import expect_reading
from streampca.errors import InputError
from streampca.layout.steps import TimeSteps
from streampca.linalg.blas import COLUMNS_AT_ONCE
from streampca.models.complex_modes import ComplexResult
from streampca.models.first_data import open_first_data
from streampca.models.options import ModelOptions, checked_count, executor_for, is_number, one_of, require
from streampca.models.result import FitResult
from streampca.models.transforms.projection import Project
from streampca.readers import Source
from streampca.readers.source import check_selection
from streampca.solvers import Data, Problem, Solution, solve
from streampca.solvers.exact import CovarianceSolver, GramSolver, QRSolver
from streampca.solvers.krylov import KrylovSolver
from streampca.solvers.passes import Passes
from streampca.solvers.solver import FitShape, Solver
from streampca.typing import Array, DataLike, StorageOptions

_TIGHTEST = 1e-10  # the relative error that float64 products reach on all but very weak components
_WEAKEST = 1e-12  # of the first component's variance: a weaker one is rounding
_DEPENDENT = 1e-8  # the reciprocal of a condition number that would leave too few digits


@dataclass(frozen=True, eq=False)
class Dynamics:
    """What one `step`, in `units`, multiplies each score by, and the `adjoints` that give the scores."""

    eigenvalues: Array
    adjoints: Array
    step: float
    units: str


@dataclass(frozen=True, eq=False, kw_only=True)
class POPResult(ComplexResult):
    """Principal oscillation patterns, in descending order of the variance that their scores explain."""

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


class _PreciseKrylovSolver(KrylovSolver):
    """Iterates until the vectors are about as accurate as `tol` asks of the values, which converge faster."""

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        return super().candidates(shape._replace(float32=False))

    def expected_seconds(self, seconds: float) -> float:
        return 1.5 * super().expected_seconds(seconds)

    def solve(self, passes: Passes) -> Solution:
        tol = passes.problem.tol
        passes.problem = replace(passes.problem, tol=min(tol, max(tol**2, _TIGHTEST)))
        return super().solve(passes)


class _POPProblem(Problem):
    solvers: ClassVar = (CovarianceSolver, GramSolver, QRSolver, _PreciseKrylovSolver)


def _lag_products(
    source: Source, result: FitResult, solution: Solution, steps: TimeSteps, executor: Executor
) -> tuple[Array, Array, int]:
    """Sum ``before.T @ before`` and ``before.T @ after`` over the steps of the centred scores.

    Also count the reads of the data that this took.
    """
    import dask.array

    preprocessor, count = result.preprocessor, result.n_modes
    offset = np.zeros(count)
    if preprocessor.offset is not None:
        offset = result.eigensystem.vectors @ (preprocessor.offset * preprocessor.multiplier)
    if solution.scores is None:
        row_map = Project.of(result, None, result.samples(source), np.dtype(float), least_squares=False)
        expect_reading(source, 1)
        scores = executor.map(row_map, source, "lag covariance", lazy=True)
        executor = executor.for_map(source, row_map)
    else:
        scores = dask.array.from_array(solution.scores.reshape(*source.sample_shape, count), name=False)
        executor = executor.local()
    series = np.moveaxis(scores, steps.axis, -2) - offset
    pairs = np.concatenate([series[..., :-1, :], series[..., 1:, :]], axis=-1).rechunk({-1: -1})
    if steps.follows is not None:
        pairs = np.where(steps.follows[..., None], pairs, np.nan)
    chunks = (*(1,) * (pairs.ndim - 1), 2 * count * count)
    sums = pairs.map_blocks(_products_in_block, chunks=chunks, dtype=float).sum(
        axis=tuple(range(pairs.ndim - 1))
    )
    products = executor.compute([sums], "lag covariance")[0].reshape(count, 2 * count)
    return products[:, :count], products[:, count:], solution.scores is None


def _products_in_block(pairs: Array) -> Array:
    rows = pairs.reshape(-1, pairs.shape[-1])
    rows = rows[~np.isnan(rows).any(axis=1)]
    return np.asarray(rows[:, : rows.shape[1] // 2].T @ rows).reshape(*(1,) * (pairs.ndim - 1), -1)


def _eigenmodes(variances: Array, lag0: Array, lag1: Array) -> tuple[Array, Array, Array, Array]:
    """Return each mode's eigenvalue, pattern, adjoint pattern and explained variance, largest first.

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
    planes = (
        np.linalg.qr(np.stack([row.real, row.imag][: 1 + both], axis=1)).Q
        for row, both in zip(left, oscillates, strict=True)
    )
    explained = np.array([variances @ np.vecdot(plane, plane) for plane in planes])
    order = np.argsort(-explained, kind="stable")
    return values[order], patterns[order] * roots, left[order].conj() / roots, explained[order]


def _over_features(rows: Array, vectors: Array) -> Array:
    """Return ``rows @ vectors``, with no complex copy of the real vectors."""
    result = np.empty((len(rows), vectors.shape[1]), complex)
    for start in range(0, vectors.shape[1], COLUMNS_AT_ONCE):
        columns = slice(start, start + COLUMNS_AT_ONCE)
        result[:, columns] = rows @ vectors[:, columns]
    return result


def fit_pop(options: ModelOptions, data: DataLike, storage_options: StorageOptions) -> POPResult:
    """Fit the principal components, and the modes of their dynamics."""
    most, n_pca = options["n_components"], options["n_pca"]
    most = None if most is None else checked_count("n_components", most)
    valid = is_number(n_pca) and (n_pca >= 1 if isinstance(n_pca, int | np.integer) else 0 < n_pca < 1)
    require("n_pca", n_pca, valid, "a count of at least 1, or a fraction between 0 and 1")
    one_of("solver", options["solver"], ("auto", *(kind.name for kind in _POPProblem.solvers)))
    source, inputs, problem = open_first_data({**options, "n_components": n_pca}, data, storage_options)
    check_selection(source, samples=True)
    steps, executor = TimeSteps.of(source, "POP", holes=True), executor_for(options, source)
    if n_pca > (limit := min(source.n_samples - 1, source.n_features)):
        raise InputError(
            f"n_pca={n_pca} is too many for n_samples={source.n_samples} and n_features={source.n_features}: "
            f"give at most {limit}"
        )
    samples = inputs.time_settings.samples(source)
    try:
        solution = solve(Data(source, samples, scores=True), _POPProblem(**vars(problem)), executor)
    except InputError as error:  # the solvers know the option by PCA's name
        error.args = (str(error).replace("n_components=", "n_pca="),)
        raise
    principal = FitResult.from_solution(options, inputs, solution, source.n_samples, source.notes)
    system, variances = principal.eigensystem, principal.variances
    if (rank := np.count_nonzero(variances > _WEAKEST * variances[0])) < len(variances):
        advice = f"set n_pca={rank}" if rank else "give data that varies"
        raise InputError(f"only {rank} of {len(variances)} principal components have any variance: {advice}")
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
