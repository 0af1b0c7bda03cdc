"""Fitting from a covariance matrix, without the samples."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.layout import Layout
from streampca.models.inputs import InputSchema
from streampca.models.options import ModelOptions, resolve
from streampca.moments import Counts, ScatterMatrix, SufficientStatistics
from streampca.preprocess import Regression
from streampca.readers import Source, read
from streampca.solvers import Problem, Solution
from streampca.solvers.spectrum import check_counts, extract, finished
from streampca.typing import Array, DataLike

_ROUNDED = 1e-3  # published matrices are rounded, which may leave eigenvalues this far below zero


def solve_covariance(
    options: ModelOptions, matrix: DataLike, n_samples: float
) -> tuple[InputSchema, Solution]:
    """Solve for the modes of `n_samples` samples that have this covariance and a mean of zero."""
    for name in ("climatology", "harmonics", "base_period", "detrend", "half_life", "window"):
        if (value := options.get(name)) is not None and (not np.isscalar(value) or value):
            raise InputError(f"`{name}` needs the samples, which a covariance matrix lacks: use `fit`")
    if not isinstance(n_samples, Real) or not 0 < float(n_samples) < np.inf:
        raise InputError(
            f"n_samples={n_samples!r} is not valid: give the number of samples behind the matrix"
        )
    source, values = _read_covariance(matrix)
    layout = Layout.of(source)
    problem, time_settings = resolve(options, source, layout)
    statistics = _statistics_of(values, float(n_samples), problem)
    multiplier = problem.factors_of(statistics)[1]
    system, _, vectors = extract(problem, statistics, multiplier, statistics.scatter.decompose(multiplier))
    # The matrix itself holds nothing below its own rounding.
    unresolved = ~np.isfinite(system.errors)
    system = replace(
        system, values=np.where(unresolved, 0, system.values), errors=np.where(unresolved, 0, system.errors)
    )
    solution = Solution(
        finished(system, vectors), problem.preprocessor(statistics), statistics, "covariance", passes=0
    )
    return InputSchema(layout, time_settings), solution


def _read_covariance(matrix: DataLike) -> tuple[Source, Array]:
    """Return the matrix as a source, for its labels, and as a new array, if it is a valid covariance."""
    if (
        isinstance(matrix, pd.DataFrame)
        and set(matrix.index) == set(matrix.columns)
        and matrix.index.is_unique
    ):
        matrix = matrix.loc[matrix.columns]
    source = read(matrix)
    array = source.fields[0].array
    if len(source.fields) > 1 or len(array.shape) != 2 or source.n_samples != source.n_features:
        raise InputError(f"a covariance matrix is square, but this has shape {tuple(array.shape)}")
    values = np.array(array[:, :], np.float64)
    if not np.isfinite(values).all():
        raise InputError("the covariance matrix holds NaN or inf: leave those features out")
    deviations = np.sqrt(np.abs(values.diagonal()))
    deviations[deviations == 0] = 1
    correlation = values / deviations / deviations[:, None]
    if np.abs(correlation - correlation.T).max() > 1e-5:
        raise InputError(
            "the covariance matrix is not symmetric: check that its rows and columns are in one order"
        )
    if (values.diagonal() < 0).any() or np.linalg.eigvalsh(correlation)[0] < -_ROUNDED * np.sqrt(len(values)):
        raise InputError(
            "the matrix is not positive semidefinite, so it is no covariance: check how it was made"
        )
    return source, values


def _statistics_of(
    covariance: Array, n_samples: float, problem: Problem
) -> SufficientStatistics[ScatterMatrix]:
    """Return the sufficient statistics that the samples would have left. `covariance` is overwritten."""
    size, regressors = len(covariance), int(problem.design.center)
    counts = Counts(int(np.ceil(n_samples)), n_samples, n_samples)
    check_counts(problem, counts.rows, counts.weight, size, regressors)
    covariance *= problem.divisor(counts)
    root = np.full((regressors, regressors), np.sqrt(counts.weight))
    regression = Regression(np.zeros(size), root, np.zeros((regressors, size)))
    scatter = replace(ScatterMatrix.empty(size), total=np.tril(covariance))
    return SufficientStatistics(np.arange(size), counts, regression, covariance.diagonal().copy(), scatter)
