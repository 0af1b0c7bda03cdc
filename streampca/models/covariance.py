"""Fitting from a covariance matrix, where the samples are not to be had."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.layout import Layout
from streampca.models.fitted import FitResult, InputSchema
from streampca.models.model import Model
from streampca.models.options import resolve
from streampca.moments import Counts, ScatterMatrix, SufficientStatistics
from streampca.preprocess import Regression
from streampca.readers import read
from streampca.solvers import Problem, Solution
from streampca.solvers.spectrum import check_counts, extract, finished

_ROUNDED = 1e-3  # published matrices are rounded, which may leave eigenvalues this far below zero


def covariance_summary(
    model: Model, matrix: Any, n_samples: float
) -> tuple[InputSchema, Problem, SufficientStatistics[ScatterMatrix]]:
    """The state that samples with this covariance and zero mean would have left."""
    options = model.get_params()
    for name in ("climatology", "detrend", "half_life", "window"):
        if options.get(name):
            raise InputError(f"`{name}` needs the samples, which a covariance matrix lacks: use `fit`")
    if not isinstance(n_samples, Real) or not 0 < float(n_samples) < np.inf:
        raise InputError(
            f"n_samples={n_samples!r} is not valid: give the number of samples behind the matrix"
        )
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
    values, layout = np.array(array[:, :], np.float64), Layout.of(source)
    if not np.isfinite(values).all():
        raise InputError("the covariance matrix holds NaN or inf: leave those features out")
    spread = np.sqrt(np.abs(values.diagonal()))
    correlation = values / np.where(spread > 0, spread, 1) / np.where(spread > 0, spread, 1)[:, None]
    if np.abs(correlation - correlation.T).max() > 1e-5:
        raise InputError(
            "the covariance matrix is not symmetric: check that its rows and columns are in one order"
        )
    if (values.diagonal() < 0).any() or np.linalg.eigvalsh(correlation)[0] < -_ROUNDED * np.sqrt(len(values)):
        raise InputError(
            "the matrix is not positive semidefinite, so it is no covariance: check how it was made"
        )
    problem, time_settings = resolve(options, source, layout)
    size, regressors = len(values), int(problem.design.center)
    counts = Counts(int(np.ceil(float(n_samples))), float(n_samples), float(n_samples))
    check_counts(problem, counts.rows, counts.weight, size, regressors)
    values *= problem.divisor(counts)
    root = np.full((regressors, regressors), np.sqrt(counts.weight))
    regression = Regression(np.zeros(size), root, np.zeros((regressors, size)))
    state = replace(ScatterMatrix.empty(size), total=np.tril(values))
    return (
        InputSchema(layout, time_settings),
        problem,
        SufficientStatistics(np.arange(size), counts, regression, values.diagonal().copy(), state),
    )


def fit_covariance(model: Model, matrix: Any, n_samples: float) -> FitResult:
    inputs, problem, statistics = covariance_summary(model, matrix, n_samples)
    multiplier = problem.factors_of(statistics)[1]
    system, _, vectors = extract(problem, statistics, multiplier, statistics.residuals.decompose(multiplier))
    # The matrix itself holds nothing below its own rounding.
    lost = ~np.isfinite(system.errors)
    system = replace(system, values=np.where(lost, 0, system.values), errors=np.where(lost, 0, system.errors))
    solution = Solution(
        finished(system, vectors), problem.preprocessor(statistics), statistics, "covariance", passes=0
    )
    return model._describe(inputs, solution, statistics.counts.rows, {})
