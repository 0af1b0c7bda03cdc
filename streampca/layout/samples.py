"""The sample side: putting a source's row labels on results."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.layout.labels import (
    describe_point,
    labels_along,
    show,
    without_storage,
)
from streampca.readers.conventions import holds_dates
from streampca.readers.frames import COLUMN_TYPE
from streampca.readers.places import is_grid_mapping, is_map
from streampca.readers.source import Source

UNNAMED = "sample"  # what the readers call rows that have no name


def sample_sizes(source: Source) -> dict[str, int]:
    return dict(zip(source.sample_dims, source.sample_shape, strict=True))


def sample_coordinates(source: Source, without: Collection[str] = ()) -> xr.Coordinates:
    """The coordinates of the samples, less any scalar that is named in `without`."""
    if source.labels is None:
        return xr.Coordinates()
    dims, indexes = set(source.sample_dims), source.labels.xindexes
    variables = {}
    for name, variable in source.labels.variables.items():
        unwanted = not variable.dims and (
            name in without or (is_grid_mapping(variable.attrs) and not is_map(source.labels.variables, dims))
        )
        if dims.issuperset(variable.dims) and not unwanted:
            variables[name] = variable.copy(deep=False)
            variables[name].attrs = without_storage(variable.attrs)
            variables[name].encoding = {k: v for k, v in variable.encoding.items() if k == COLUMN_TYPE}
    return xr.Coordinates(variables, {name: indexes[name] for name in variables if name in indexes})


def mapping_attrs(labels: Mapping[Any, Any]) -> dict[str, Any]:
    """The attribute that names the grid mapping among these labels, if there is just one."""
    mappings = [name for name, label in labels.items() if not label.dims and is_grid_mapping(label.attrs)]
    return {"grid_mapping": mappings[0]} if len(mappings) == 1 else {}


def without_default_names(index: pd.Index, dim: str) -> pd.Index:
    """Drop the names that xarray makes up for an index, or a level, that had none."""
    made_up = {dim, *(f"{dim}_level_{level}" for level in range(index.nlevels))}
    return index.set_names([None if name in made_up else name for name in index.names])


def sample_index(source: Source) -> pd.Index | None:
    """The index of the DataFrame that the source was made from."""
    (dim,) = source.sample_dims
    if source.labels is None or dim not in source.labels.xindexes:
        return None
    return without_default_names(source.labels.indexes[dim], UNNAMED)


def describe_sample(source: Source, row: int) -> str:
    """Such as "time=2001-03-01", or "row 7" where there are no labels."""
    if source.labels is None or not (labels := labels_along(source.labels, source.sample_dims)):
        return f"row {row}"
    sizes = sample_sizes(source)
    dates = [
        f"{name}={show(label.spread(sizes)[row])}"
        for name, label in labels.items()
        if name not in sizes and (label.dims or not sizes) and holds_dates(source.labels.variables[name])
    ]
    return ", ".join(filter(None, [describe_point(labels, sizes, row), *dates[:1]])) or f"row {row}"


def label_samples(source: Source, values: Any, trailing: Mapping[str, Any], name: str) -> xr.DataArray:
    """NumPy or Dask values, shaped (*sample shape, *trailing), with the source's sample coordinates."""
    coords, dims = sample_coordinates(source, without=trailing), source.sample_dims
    if aside := {dim: f"sample_{dim}" for dim in trailing if dim in dims or dim in coords}:
        labels = coords.to_dataset()
        coords = labels.rename({old: new for old, new in aside.items() if old in coords}).coords
        dims = tuple(aside.get(dim, dim) for dim in dims)
    coords = coords.assign({dim: (dim, np.asarray(labels)) for dim, labels in trailing.items()})
    return xr.DataArray(values, coords, (*dims, *trailing), name, mapping_attrs(coords.variables))


def series_like(source: Source, values: Any, name: str) -> Any:
    """One value for each sample, as the kind that the source was."""
    if source.kind == "dataframe":
        return pd.Series(np.asarray(values), sample_index(source), name=name)
    if source.kind == "array":
        return np.asarray(values)
    return values if source.kind == "dask" else label_samples(source, values, {}, name)


def scores_like(source: Source, values: Any, columns: Any = None) -> Any:
    """Scores, shaped (*sample shape, k), as the kind that the source was. `columns` asks for a DataFrame."""
    if columns is not None and source.kind in ("array", "dataframe") and values.ndim == 2:
        return pd.DataFrame(np.asarray(values), sample_index(source), columns, copy=False)
    if source.kind == "array":
        return np.asarray(values)
    if source.kind == "dask":
        return values
    modes = np.arange(1, values.shape[-1] + 1)
    if source.kind == "dataframe":
        return pd.DataFrame(
            np.asarray(values), sample_index(source), pd.Index(modes, name="mode"), copy=False
        )
    return label_samples(source, values, {"mode": modes}, "scores")
