"""What the solvers of complex modes are asked, and the steps that they share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import scipy.linalg

from streampca.eigensystem import Eigensystem, orientation
from streampca.errors import InputError
from streampca.linalg.blas import column_blocks, matmul_in_place
from streampca.models.hilbert.signals import AnalyticSignal, Signal
from streampca.preprocess import Regression, Scaling
from streampca.solvers import Problem, Solution
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.problem import split
from streampca.solvers.solver import NotConverged
from streampca.solvers.spectrum import check_counts
from streampca.typing import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class SignalProblem(Problem):
    """The options of a fit, and the `signal` that the data stands for."""

    signal: Signal


def signal_of(problem: Problem) -> Signal:
    return cast(SignalProblem, problem).signal


@dataclass(frozen=True, eq=False)
class PairedScaling(Scaling):
    """Gives both parts of a complex feature one scale, so that a shift of phase changes no variance."""

    def factors(
        self, columns: Array, regression: Regression, variance: Array, count: float
    ) -> tuple[Array, Array]:
        if len(columns) % 2 or (columns[::2] + 1 != columns[1::2]).any() or (columns[::2] % 2).any():
            raise InputError("a block has one part of a complex feature without the other: raise `memory`")
        if self.standardize is True:
            variance = np.repeat(variance[::2] + variance[1::2], 2)
        scale, multiplier = super().factors(columns, regression, variance, count)
        # One part alone may seem constant, beside its own large mean.
        scale, multiplier = (part.reshape(-1, 2) for part in (scale, multiplier))
        chosen = np.arange(len(scale)), multiplier.argmax(axis=1)
        return np.repeat(scale[chosen], 2), np.repeat(multiplier[chosen], 2)


@dataclass(eq=False)
class RealVectors:
    """Hands columns to another accumulator as the real vectors of a signal, each of length `side`."""

    inner: Any
    side: int

    @classmethod
    def start(cls, signal: Signal, make: Callable[[int], Any], index: Array) -> RealVectors:
        """Make the accumulator of a first pass, over the samples that have values."""
        if isinstance(signal, AnalyticSignal) and len(index) < np.prod(signal.shape):
            raise empty_sample(int(np.flatnonzero(np.append(index, -1) != np.arange(len(index) + 1))[0]))
        return cls.of(make, signal.columns * len(index))

    @classmethod
    def of(cls, make: Callable[[int], Any], side: int) -> RealVectors:
        return cls(make(side), side)

    def add(self, rows: Array, squares: Array | None = None) -> None:
        self.inner.add(rows.reshape(-1, self.side))

    def merge(self, other: RealVectors) -> RealVectors:
        return RealVectors(self.inner.merge(other.inner), self.side)

    def rescale(self, factor: float) -> None:
        self.inner.rescale(factor)


def empty_sample(row: int) -> InputError:
    return InputError(
        f"the Hilbert transform needs an unbroken series, but sample {row} lacks values: select an unbroken "
        "stretch, or interpolate in time"
    )


def leading_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Return the largest eigenvalues of a Hermitian matrix, and the eigenvectors of its conjugate, as rows.

    The matrix is overwritten.
    """
    size = len(matrix)
    if not np.isfinite(matrix.diagonal()).all():
        raise NotConverged(np.inf)
    wanted = (max(size - count, 0), size - 1)
    values, columns = scipy.linalg.eigh(
        matrix.T, subset_by_index=wanted, overwrite_a=True, check_finite=False
    )
    return np.maximum(values[::-1], 0), np.ascontiguousarray(columns.T[::-1])


def relative_errors(values: Array, errors: Array) -> Array:
    least = values - errors
    return np.asarray(np.divide(errors, least, out=np.full(len(values), np.inf), where=least > 0))


def components_of(passes: Passes, first: FirstPass[Any], left: Array) -> Array:
    """Make the pass that turns left singular vectors into orthonormal components."""
    signal = signal_of(passes.problem)
    weights = (signal.adjoint(left) if isinstance(signal, AnalyticSignal) else left).conj()
    parts = passes.project_anomalies(first, np.concatenate([weights.real, weights.imag]), slice(None))
    components = np.empty((len(left), parts.shape[1] // signal.columns), complex)
    for component, real, imaginary in zip(components, *np.split(parts, 2), strict=True):
        row = real.astype(np.float64) + 1j * imaginary
        row = row if signal.columns == 1 else row[::2] + 1j * row[1::2]
        component[:] = row / np.linalg.norm(row)
    overlap = sum(block @ block.conj().T for _, block in column_blocks([components], cast(Any, complex)))
    return matmul_in_place(components, np.linalg.inv(np.linalg.cholesky(overlap)))


def conclude(
    passes: Passes,
    first: FirstPass[Any],
    values: Array,
    errors: Array,
    trace: float,
    components: Callable[[int], Array],
) -> Solution:
    """Check the absolute `errors` of some leading eigenvalues, and make the solution from `components(k)`."""
    problem, statistics, columns = passes.problem, first.statistics, signal_of(passes.problem).columns
    counts, regressors = statistics.counts, problem.n_regressors(statistics.regression)
    check_counts(problem, counts.rows, counts.weight, len(statistics.columns) // columns, regressors)
    count, divisor, errors = (
        cast(int, problem.n_components),
        problem.divisor(counts),
        relative_errors(values, errors),
    )
    if (error := float(errors[:count].max())) > problem.tol:
        raise NotConverged(error)
    residuals, extra = split(statistics)
    statistics.scatter = residuals.scatter = None
    vectors = components(count)
    vectors *= orientation(vectors)[:, None]
    # The transform about doubles every feature's variance, and only the total is known exactly.
    variance = (statistics.squares * first.multiplier**2).reshape(-1, columns).sum(axis=1)
    variance *= trace / divisor / variance.sum()
    system = Eigensystem(
        values / divisor, errors, vectors, variance, counts.weight, counts.effective, regressors, problem.ddof
    )
    system = replace(system, tail_sum=max(trace - float(values.sum()), 0) / divisor)
    preprocessor = problem.preprocessor(statistics, (first.scale, first.multiplier))
    precision = "float32" if passes.float32 else "float64"
    return Solution(system, preprocessor, residuals, passes.label, precision, extra_rows=extra)
