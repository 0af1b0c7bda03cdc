"""Putting given patterns, or a single field such as a mean, in the order of a model's features."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.features import Layout
from streampca.layout.labels import Coordinate, Grid
from streampca.layout.subsetting import cut_to_model
from streampca.layout.weights import as_reals
from streampca.readers import Source, read
from streampca.readers.cf import axis_names
from streampca.readers.source import format_names
from streampca.typing import Array

_MODE_NAME = re.compile(r"(mode|pc|eof)[ _]?\d+", re.IGNORECASE)


def on_features(layout: Layout, given: Any, name: str) -> Array:
    """Return fields as a matrix of shape (n_fields, n_features). `name` stands for them in messages.

    Labelled fields are matched by coordinate, and may cover more than the model does. They may have one
    dimension that it lacks, along which they count.
    """
    if isinstance(given, pd.Series | pd.DataFrame) and layout.labelled and len(layout.feature_dims) == 1:
        table = given.to_frame().T if isinstance(given, pd.Series) else modes_in_rows(given)
        (dim,) = layout.feature_dims
        given = xr.DataArray(table.to_numpy(), {dim: table.columns.to_numpy()}, (f"{dim}_field", dim))
    if isinstance(given, xr.Dataset):
        fields = _variables(layout, given, name)
    elif isinstance(given, xr.DataArray) and layout.labelled:
        if len(layout.grids) > 1:
            raise InputError(f"{name} is one variable: give a Dataset of {format_names(layout.variables)}")
        fields = [given]
    else:
        return _by_position(layout, given, name)
    if not layout.labelled:
        return _by_position(layout, fields[0], name)
    parts = [_by_label(layout, grid, field, name) for grid, field in zip(layout.grids, fields, strict=True)]
    if len({len(part) for part in parts}) > 1:
        raise InputError(f"the variables of {name} differ in their number of modes: select the same ones")
    return np.concatenate(parts, axis=1)


def modes_in_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of patterns with one in each row, as they are unless its columns are named as modes."""
    named = all(_MODE_NAME.fullmatch(str(name)) for name in table.columns)
    return table.T if named or table.columns.name == "mode" else table


def as_floats(values: Any, name: str) -> Array:
    """Return a new float64 array, with NaN where the values are masked."""
    if isinstance(values, str | os.PathLike):
        raise InputError(f"{name} is a path: open it first, as with xarray.open_dataset or streampca.load")
    with suppress(InputError):
        floats = np.array(as_reals(values.values if hasattr(values, "dims") else values, name), np.float64)
        if not np.isinf(floats).any():
            return floats
    raise InputError(f"{name} must be finite real numbers, but this {type(values).__name__} holds others")


def as_matrix(source: Source, name: str) -> Array:
    """Read all of a source that has one sample dimension, as a matrix of shape (n_samples, n_features)."""
    parts = []
    for field in source.fields:
        values = as_floats(np.asarray(field.array[(slice(None),) * field.array.ndim]), name)
        parts.append(
            np.moveaxis(values, field.dims.index(source.sample_dims[0]), 0).reshape(source.n_samples, -1)
        )
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _variables(layout: Layout, given: xr.Dataset, name: str) -> list[xr.DataArray]:
    """The field for each of the model's variables. A single one may go by any name."""
    if all(variable in given.data_vars for variable in layout.variables):
        return [given[variable] for variable in layout.variables]
    most = max((field.ndim for field in given.data_vars.values()), default=0)
    fields = [field for field in given.data_vars.values() if field.ndim == most]
    if len(fields) == len(layout.grids) == 1:
        return fields
    raise InputError(
        f"{name} has the variables {format_names(given.data_vars)}, but the model has "
        f"{format_names(layout.variables)}: rename or select to match"
    )


def _by_position(layout: Layout, given: Any, name: str) -> Array:
    values = as_floats(given, name)
    shapes = [(layout.n_features,), *([layout.grids[0].shape] if len(layout.grids) == 1 else [])]
    if values.shape not in shapes and values.shape[1:] not in shapes:
        raise InputError(
            f"{name} has shape {values.shape}, but one field of the model has shape {shapes[-1]}"
        )
    return values.reshape(-1, layout.n_features)


def _by_label(layout: Layout, grid: Grid, field: xr.DataArray, name: str) -> Array:
    """Match one variable's fields to its grid, as data to be scored is."""
    field = _with_axis_names(field, layout.labels).drop_attrs(deep=False)  # patterns have units of their own
    # The model may hold one level of several.
    for dim in field.indexes.keys() - set(grid.dims):
        if (
            (label := layout.labels.get(str(dim)))
            and not label.dims
            and label.values[()] in field.indexes[dim]
        ):
            field = field.sel({dim: label.values[()]})
    field = field.squeeze([dim for dim, size in field.sizes.items() if size == 1 and dim not in grid.dims])
    along = [dim for dim in field.dims if dim not in grid.dims]
    if len(along) > 1 or any(size > 1 and dim not in field.dims for dim, size in grid.sizes.items()):
        raise InputError(
            f"{name} has the dimensions {field.dims}, but the model's features have {grid.dims}: "
            "rename or select to match"
        )
    # The labels of the modes are dropped, as CDO's are times that repeat.
    field = field.drop_vars([key for key, label in field.coords.items() if set(along) & set(label.dims)])
    dim = along[0] if along else "_".join(("field", *grid.dims))
    own = replace(layout, grids=(grid,), kind="dataarray")
    source = cut_to_model(read(field if along else field.expand_dims(dim), dim=dim), own)
    try:
        order = own.match(source)
    except InputError as error:
        raise InputError(f"{name} must hold all the model's features, but {error}") from None
    values = as_matrix(source, name)
    return values if order is None else values[:, np.argsort(order)]


def _with_axis_names(field: xr.DataArray, labels: Mapping[str, Coordinate]) -> xr.DataArray:
    """The field, with its latitude and longitude called what the model calls them."""
    for axis in ("latitude", "longitude"):
        ours, theirs = axis_names(axis, labels), axis_names(axis, field.coords)
        if len(ours) == len(theirs) == 1 and ours[0] not in (*field.coords, *field.dims):
            field = field.rename({theirs[0]: ours[0]})
    return field
