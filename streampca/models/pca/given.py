"""Making a model from published patterns and their variances, without the samples."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.patterns import as_floats, as_matrix, modes_in_rows, on_features
from streampca.layout.selection import Selection
from streampca.models.inputs import InputSchema
from streampca.models.options import ModelOptions, is_number, resolve
from streampca.models.pca.result import PCAResult
from streampca.models.result import Report
from streampca.preprocess import Preprocessor
from streampca.readers import Source, read
from streampca.readers.source import as_names, format_names
from streampca.typing import Array

# The options that need no samples.
OPTIONS = ("whiten", "variables", "dim", "sel", "months", "average", "missing", "memory", "progress")

# As eofs, xeofs, NCL and others name it. CDO writes its modes along time.
_MODE_DIMS = ("mode", "modes", "eof", "eofs", "evn", "component", "components", "pc", "time")
_OBLIQUE = 0.1  # rounding or regridding leaves no larger cosine between two EOFs
_ROUNDED = 1e-3  # a cosine that needs no other explanation


def given_result(options: ModelOptions, patterns: Any, explained_variance: Any, mean: Any) -> PCAResult:
    """Return the result that `PCA.from_components` describes."""
    n_variances = as_floats(explained_variance, "`explained_variance`").size
    source = _read_patterns(patterns, options["variables"], n_variances)
    _check_stated_scaling(source, options["weights"])
    selection = Selection.of(options)
    source, values = _selected(source, selection)
    layout = _data_layout(source, options, mean)
    problem, time_settings = resolve(options, source, layout)
    columns = _unmasked(layout, values)
    weights = problem.scaling.weights_of(columns)
    vectors = _unit_length(values[:, columns] * (weights > 0))
    _check_orthogonal(vectors, weights)
    variances, centre = _variances(explained_variance, source), _mean(layout, mean, columns)
    preprocessor = Preprocessor(
        columns=columns,
        design=problem.design,
        origin=centre,
        coefficients=np.zeros((1, len(columns))),
        mean=centre,
        scale=np.ones(len(columns)),
        multiplier=weights,
        groups_seen=np.zeros(0, bool),
    )
    system = Eigensystem(
        values=variances,
        errors=np.full(len(variances), np.nan),
        vectors=vectors,
        feature_variance=np.full(len(columns), np.nan),
        n_samples=np.nan,
        n_effective=np.nan,
        tail_sum=np.nan,
        tail_squares=np.nan,
    )
    report = Report("given", passes=0, masked_features=layout.n_features - len(columns))
    names = layout.variables if len(layout.grids) > 1 else as_names(options["variables"], "variables")
    reader = {"dim": layout.sample_dims} if layout.labelled and options["dim"] is not None else {}
    inputs = InputSchema(layout, replace(time_settings, valid=True), names, reader, selection=selection)
    return PCAResult.of(options, inputs, preprocessor, system, report).with_given_modes(system)


def _read_patterns(patterns: Any, variables: Any, n_variances: int) -> Source:
    """Open the patterns as data whose samples are the modes."""
    if isinstance(patterns, pd.Series):
        patterns = patterns.to_frame().T
    if isinstance(patterns, pd.DataFrame):
        return read(modes_in_rows(patterns), variables)
    if not isinstance(patterns, xr.DataArray | xr.Dataset):
        return read(np.atleast_2d(as_floats(patterns, "`patterns`")))
    dims = {str(dim).lower(): dim for dim in patterns.dims}
    if (dim := next((dims[name] for name in _MODE_DIMS if name in dims), None)) is None:
        if n_variances > 1:
            raise InputError(
                f"`patterns` has no dimension of modes among {format_names(patterns.dims)}: rename it to "
                "'mode', or give one pattern with one variance"
            )
        patterns = patterns.expand_dims(dim := "mode")
    if isinstance(patterns, xr.DataArray):
        return read(patterns, dim=dim)
    named = set(as_names(variables, "variables") or ()) & patterns.data_vars.keys()
    return read(patterns, variables if named else None, dim=dim)


def _check_stated_scaling(source: Source, weights: Any) -> None:
    """Refuse our own outputs where their attribute `scaling` shows that the scores would be wrong."""
    scaling = str(source.fields[0].attrs.get("scaling", ""))
    scaled = " weighted by " in scaling or " standardised " in scaling
    if weights is None and scaled and scaling.startswith("unit length"):
        raise InputError(
            f"the patterns have {scaling}: give the same `weights`, divided by any standard deviations; or "
            "weights=1 for data that is scaled already"
        )
    # Among several regression maps, their angles show whether they have been weighted since.
    if weights is not None and source.n_samples == 1 and scaling.startswith("covariance of each unweighted"):
        raise InputError(
            "the pattern is a regression map, in the data's units: multiply it by the weights, and then "
            "call .drop_attrs(deep=False)"
        )
    if source.n_samples == 1 and scaling.startswith("correlation of each"):
        raise InputError(
            "the pattern is a correlation map: give the model's components(); or multiply it by the standard "
            "deviation of the weighted anomalies, and then call .drop_attrs(deep=False)"
        )


def _data_layout(source: Source, options: ModelOptions, mean: Any) -> Layout:
    """The layout of the data that will be scored, which has neither the patterns' name nor their units."""
    layout, names = Layout.of(source), as_names(options["variables"], "variables")
    grids = []
    for grid in layout.grids:
        field = mean.get(grid.name) if isinstance(mean, xr.Dataset) else mean
        attrs = {key: value for key, value in grid.attrs.items() if key in ("grid_mapping", "cell_measures")}
        if isinstance(field, xr.DataArray) and "units" in field.attrs:
            attrs["units"] = field.attrs["units"]
        grids.append(replace(grid, attrs=attrs))
    kind = layout.kind
    if len(grids) == 1 and kind in ("dataarray", "dataset"):
        if names and len(names) > 1:
            raise InputError(
                f"`patterns` is one variable, but variables={list(names)}: give a Dataset of them"
            )
        grids, kind = [replace(grids[0], name=names[0] if names else "data")], "dataarray"
    usual = ("time",) if kind in ("dataarray", "dataset") else ("sample",)
    return replace(
        layout, grids=tuple(grids), sample_dims=as_names(options["dim"], "dim") or usual, kind=kind
    )


def _selected(source: Source, selection: Selection | None) -> tuple[Source, Array]:
    """The patterns within `sel`, and their values. It may cut off only what they mask."""
    if not source.n_samples:
        raise InputError("`patterns` has no modes: give at least one")
    values = as_matrix(source, "`patterns`")
    if selection is None or not selection.criteria:
        return source, values
    inside = selection.cells(source)
    if inside.n_samples == source.n_samples:
        kept = as_matrix(inside, "`patterns`")
        if np.count_nonzero(~np.isnan(kept)) == np.count_nonzero(~np.isnan(values)):
            return inside, kept
    raise InputError(
        "`sel` leaves out part of the patterns, whose variances would then not hold: widen it, or leave out "
        "the region, as a model finds its cells in a larger grid by itself"
    )


def _unmasked(layout: Layout, values: Array) -> Array:
    missing = np.isnan(values)
    if (partly := missing.any(axis=0) & ~missing.all(axis=0)).any():
        raise InputError(
            f"only some of the patterns are NaN in {layout.describe(int(partly.argmax()))}: mask all alike"
        )
    return np.flatnonzero(~missing[0])


def _unit_length(vectors: Array) -> Array:
    if not (lengths := np.linalg.norm(vectors, axis=1, keepdims=True)).all():
        raise InputError(f"pattern {lengths.argmin() + 1} is zero or NaN everywhere: leave it out")
    return np.asarray(vectors / lengths)


def _cosines(vectors: Array) -> Array:
    """The size of the cosine between each two vectors of unit length."""
    return np.asarray(np.abs(np.triu(vectors @ vectors.T, 1)))


def _check_orthogonal(vectors: Array, weights: Array) -> None:
    """Refuse patterns that are not EOFs in the weighted space."""
    cosines = _cosines(vectors)
    if (largest := cosines.max()) <= _ROUNDED:
        return
    if _cosines(_unit_length(vectors * weights)).max() < largest / 10:
        raise InputError(
            "the patterns are orthogonal only once they are weighted, as regression maps in the data's units "
            "are: multiply them by the weights, which for 'coslat' are the square root of cos(latitude)"
        )
    if largest > _OBLIQUE:
        first, second = np.unravel_index(cosines.argmax(), cosines.shape)
        raise InputError(
            f"patterns {first + 1} and {second + 1} are not orthogonal (their cosine is {largest:.2f}): give "
            "the EOFs of the weighted data, whole and unrotated, with one in each row"
        )


def _variances(given: Any, source: Source) -> Array:
    """The variance of each pattern. Where both have labels for the modes, they are matched by those."""
    (dim,) = source.sample_dims
    if (
        isinstance(given, xr.DataArray)
        and dim in given.indexes
        and source.labels is not None
        and dim in source.labels.indexes
    ):
        wanted, known = source.labels.indexes[dim], given.indexes[dim]
        if not known.is_unique or not wanted.isin(known).all():
            raise InputError(
                f"`explained_variance` has {dim} {format_names(known)}, but `patterns` has "
                f"{format_names(wanted)}: label them alike"
            )
        given = given.sel({dim: wanted})
    variances = as_floats(given, "`explained_variance`").ravel()
    if len(variances) != source.n_samples:
        raise InputError(
            f"there are {source.n_samples} patterns and {len(variances)} values of `explained_variance`: "
            "give one for each, with the modes along the first axis of an array"
        )
    if not (variances >= 0).all():
        raise InputError("`explained_variance` is negative or NaN for a mode: give the eigenvalues")
    return variances


def _mean(layout: Layout, mean: Any, columns: Array) -> Array:
    if mean is None or is_number(mean):
        mean = np.full(layout.n_features, 0.0 if mean is None else mean)
    if len(fields := on_features(layout, mean, "`mean`")) != 1:
        raise InputError(
            f"`mean` holds {len(fields)} fields: give one, or subtract them from the data instead"
        )
    if (missing := np.isnan(centre := fields[0, columns])).any():
        raise InputError(
            f"`mean` is NaN in {layout.describe(columns[missing.argmax()])}, where the patterns have values: "
            "mask both alike"
        )
    return np.asarray(centre)
