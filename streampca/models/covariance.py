"""Fitting from a covariance matrix, without the samples."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.labels import labels_along
from streampca.layout.patterns import as_matrix, on_features
from streampca.models.inputs import InputSchema
from streampca.models.options import ModelOptions, resolve
from streampca.moments import Counts, ScatterMatrix, SufficientStatistics
from streampca.preprocess import Regression
from streampca.readers import Source, read
from streampca.readers.source import as_names
from streampca.solvers import Problem, Solution
from streampca.solvers.spectrum import check_counts, extract, finished
from streampca.typing import Array, DataLike, StorageOptions

_ROUNDED = 1e-3  # published matrices are rounded, which may leave eigenvalues this far below zero
_NEED_SAMPLES = (
    *("sel", "months", "average", "climatology", "harmonics"),
    *("base_period", "detrend", "half_life", "window"),
)


def solve_covariance(
    options: ModelOptions,
    matrix: DataLike,
    n_samples: float,
    mean: DataLike | None,
    storage_options: StorageOptions,
) -> tuple[InputSchema, Solution]:
    """Solve for the modes of `n_samples` samples that have this covariance and this mean, or none."""
    for name in _NEED_SAMPLES:
        if (value := options.get(name)) is not None and (not np.isscalar(value) or value):
            raise InputError(
                f"`{name}` needs the samples, which a covariance matrix lacks: leave it out, or fit them"
            )
    if not isinstance(n_samples, Real) or not 0 < float(n_samples) < np.inf:
        raise InputError(
            f"n_samples={n_samples!r} is not valid: give the number of samples behind the matrix"
        )
    columns = options["variables"] if isinstance(matrix, pd.DataFrame | str | os.PathLike) else None
    source = read(matrix, columns, storage_options=storage_options)
    layout, values = Layout.of(source), _read_covariance(source)
    problem, time_settings = resolve(options, source, layout)
    if mean is not None and not problem.design.center:
        raise InputError("center=False subtracts no mean: leave out either it or `mean`")
    centre = np.zeros(len(values)) if mean is None else _read_mean(mean, layout, storage_options)
    statistics = _statistics_of(values, centre, float(n_samples), problem)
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
    picked = source.kind in ("path", "dataframe") and layout.feature_dims == ("feature",)
    names = as_names(options["variables"], "variables") if picked else None
    labels = as_names(options.get("labels"), "labels")
    return InputSchema(layout, time_settings, names, {"labels": labels} if labels else {}), solution


def rows_named_as_columns(source: Source) -> Array | None:
    """The row that has each column's name, if a table has one for each, as a covariance matrix does."""
    if source.labels is None or len(source.fields) > 1 or len(source.fields[0].dims) != 2:
        return None
    columns = source.labels.indexes.get(source.fields[0].dims[1])
    for names in _row_names(source) if columns is not None else ():
        if names.is_unique and ((rows := names.get_indexer(columns)) >= 0).all():
            return np.asarray(rows)
    return None


def _row_names(source: Source) -> Iterator[pd.Index]:
    """Each of the labels of a table's rows."""
    if source.labels is not None:
        for label in labels_along(source.labels, source.sample_dims).values():
            if label.dims:
                yield label.to_index()


def _read_covariance(source: Source) -> Array:
    """Return the matrix as a new array, if it is a valid covariance."""
    array = source.fields[0].array
    rows = rows_named_as_columns(source)
    # Names may pick a part of a larger matrix. Mere row numbers say nothing about a table of samples.
    picked = rows is not None and Layout.of(source).feature_names() is not None
    if len(source.fields) > 1 or len(array.shape) != 2 or not (picked or array.shape[0] == array.shape[1]):
        raise InputError(f"a covariance matrix is square, but this has shape {tuple(array.shape)}")
    values = np.array(array[:, :], np.float64)
    values = values if rows is None else values[rows]
    gaps, above = np.isnan(values), ~np.tri(len(values), dtype=bool)
    if np.array_equal(gaps, above) or np.array_equal(gaps, above.T):  # as journals print it
        values = np.where(gaps, values.T, values)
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
    return values


def _read_mean(mean: DataLike, layout: Layout, storage_options: StorageOptions) -> Array:
    """Return the mean in the order of the features."""
    if isinstance(mean, str | os.PathLike):
        source = read(mean, storage_options=storage_options)
        if min(source.n_samples, source.n_features) != 1:
            raise InputError("`mean` must have one value for each feature: give one row, or one column")
        one_row = source.n_features > 1
        names = Layout.of(source).feature_names() if one_row else next(_row_names(source), None)
        mean = as_matrix(source, "`mean`").ravel()
        mean = mean if names is None else pd.Series(mean, names)
    fields = on_features(layout, mean, "`mean`")
    if len(fields) != 1 or np.isnan(fields).any():
        raise InputError("`mean` must have one value for each feature: give one row, with no NaN")
    return np.asarray(fields[0])


def _statistics_of(
    covariance: Array, mean: Array, n_samples: float, problem: Problem
) -> SufficientStatistics[ScatterMatrix]:
    """Return the sufficient statistics that the samples would have left. `covariance` is overwritten."""
    size, regressors = len(covariance), int(problem.design.center)
    counts = Counts(int(np.ceil(n_samples)), n_samples, n_samples)
    check_counts(problem, counts.rows, counts.weight, size, regressors)
    covariance *= problem.divisor(counts)
    root = np.full((regressors, regressors), np.sqrt(counts.weight))
    regression = Regression(mean, root, np.zeros((regressors, size)))
    scatter = replace(ScatterMatrix.empty(size), total=np.tril(covariance))
    return SufficientStatistics(np.arange(size), counts, regression, covariance.diagonal().copy(), scatter)
