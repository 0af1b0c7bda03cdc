"""Coordinates held as plain arrays, and putting the labels of a source's samples on results."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from streampca.errors import require
from streampca.readers.cells import with_cell_names
from streampca.readers.cf import (
    holds_dates,
    is_grid_mapping,
    is_map,
    is_position,
    may_identify,
    tells_dates,
    unrepeated,
)
from streampca.readers.decoding import plain_attrs
from streampca.readers.label_columns import STREAMED, is_streamed
from streampca.readers.source import Source
from streampca.readers.tables import COLUMN_TYPE, exact_values
from streampca.typing import Array

if TYPE_CHECKING:
    import dask.array

# Values of a result, which may be yet to be computed.
ResultArray: TypeAlias = "Array | dask.array.Array"

UNNAMED = "sample"  # what the readers call rows that have no name
# Attributes that describe how the input was stored, or that name variables which results do not carry.
_STORAGE_ATTRS = frozenset(
    {
        *("_ChunkSizes", "actual_range", "unpacked_valid_range", "least_significant_digit"),
        *("bounds", "climatology", "ancillary_variables"),
    }
)


@dataclass(frozen=True, eq=False)
class Coordinate:
    """A NumPy array with named dimensions. That of a MultiIndex holds tuples, and names its `levels`.

    Unlike `xarray.Variable`, it never converts its values, so the labels in a model stay exactly as given.
    """

    dims: tuple[str, ...]
    values: Array
    attrs: Mapping[str, Any] = field(default_factory=dict)
    levels: tuple[str, ...] = ()

    @classmethod
    def of(cls, variable: xr.Variable) -> Coordinate:
        dims = tuple(map(str, variable.dims))
        attrs = without_storage(variable.attrs)
        if variable.dtype == object and isinstance(variable, xr.IndexVariable):
            index = variable.to_index()
            if isinstance(index, pd.MultiIndex):
                return cls(dims, index.to_numpy(), attrs, tuple(map(str, index.names)))
        return cls(dims, values_of(variable), attrs)

    def to_index(self) -> pd.Index:
        if self.levels:
            return pd.MultiIndex.from_tuples(self.values, names=self.levels)
        return pd.Index(self.values, tupleize_cols=False)

    def expand_dims(self, sizes: Mapping[str, int]) -> Array:
        """The values, shaped to broadcast over a grid that has at least these dimensions."""
        order = [self.dims.index(dim) for dim in sizes if dim in self.dims]
        shape = [size if dim in self.dims else 1 for dim, size in sizes.items()]
        return self.values.transpose(order).reshape(shape)

    def broadcast_flat(self, sizes: Mapping[str, int]) -> Array:
        """The values at every point of such a grid, flattened."""
        return np.broadcast_to(self.expand_dims(sizes), tuple(sizes.values())).ravel()

    def take(self, indexers: Mapping[str, Array]) -> Coordinate:
        """Select positions along some of the dimensions. The result has no attributes."""
        values = self.values
        for axis, dim in enumerate(self.dims):
            if dim in indexers:
                values = values.take(indexers[dim], axis)
        return Coordinate(self.dims, values)


@dataclass(frozen=True, eq=False)
class Grid:
    """One variable's name, attributes and feature dimensions."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: Mapping[str, Any]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))


def values_of(variable: xr.Variable) -> Array:
    """Convert a coordinate to a NumPy array. Times with a zone are given in UTC."""
    if isinstance(variable.dtype, pd.DatetimeTZDtype):
        return np.asarray(variable.to_index().tz_convert(None))
    if not isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "iub" and variable.ndim == 1:
        return exact_values(variable.to_index())
    return variable.values


def without_storage(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """The attributes that are still true of a result."""
    return {key: value for key, value in plain_attrs(attrs).items() if key not in _STORAGE_ATTRS}


def in_radians(attrs: Mapping[Any, Any]) -> bool:
    return str(attrs.get("units")).lower().startswith("rad")


def labels_along(labels: xr.Dataset | xr.Coordinates, dims: Collection[str]) -> dict[str, Coordinate]:
    """The coordinates that span only these dimensions, scalars included, but none too large to load."""
    within = set(dims)
    return {
        str(name): Coordinate.of(variable)
        for name, variable in labels.variables.items()
        if within.issuperset(variable.dims) and not is_streamed(variable)
    }


def feature_labels(
    labels: xr.Dataset, dims: Collection[str], samples: Collection[str]
) -> dict[str, Coordinate]:
    """The coordinates of the features, including those that a file repeats for every sample, but no time."""
    found = labels_along(labels, dims)
    for name, variable in labels.variables.items():
        if not variable.dims:
            if name == "time" or tells_dates(variable):
                del found[str(name)]
        elif (
            name not in found
            and {*dims, *samples}.issuperset(variable.dims)
            and may_identify(name, variable, samples)
            and (step := unrepeated(name, variable, samples)) is not None
        ):
            found[str(name)] = Coordinate.of(step)
    return found


def renamed(labels: Mapping[str, Coordinate], names: Mapping[str, str]) -> dict[str, Coordinate]:
    """Rename coordinates, along with the dimensions and levels of those names."""

    def swap(old: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    return {
        names.get(name, name): replace(label, dims=swap(label.dims), levels=swap(label.levels))
        for name, label in labels.items()
    }


def to_coordinates(labels: Mapping[str, Coordinate]) -> xr.Coordinates:
    """Convert to xarray's coordinates. They are copies, so that editing a result cannot change a model."""
    levels = {level for label in labels.values() for level in label.levels}
    coords = xr.Coordinates(
        {
            name: xr.Variable(label.dims, label.values.copy(), dict(label.attrs))
            for name, label in labels.items()
            if not label.levels and name not in levels
        }
    )
    for name, label in labels.items():
        if label.levels:
            coords = coords.assign(xr.Coordinates.from_pandas_multiindex(label.to_index(), name))
            for level in label.levels:
                coords[level].attrs.update(labels[level].attrs)
    return coords


def format_label(value: object) -> str:
    """Format one label for a message."""
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    if isinstance(value, float | np.floating):
        return f"{value:.7g}"
    return " ".join(str(value).splitlines())


def describe_point(labels: Mapping[str, Coordinate], sizes: Mapping[str, int], flat: int) -> str:
    """Name a point of a grid, as in "lat=10.5, lon=200". A dimension with no coordinate gives its index."""
    at = dict(zip(sizes, np.unravel_index(flat, tuple(sizes.values())), strict=True)) if sizes else {}
    parts = {dim: str(position) for dim, position in at.items()}
    for name, label in labels.items():
        if label.dims and set(label.dims) <= at.keys() and (name in at or is_position(name, label.attrs)):
            parts[name] = format_label(label.values[tuple(at[dim] for dim in label.dims)])
    return ", ".join(f"{name}={value}" for name, value in parts.items())


def sample_sizes(source: Source) -> dict[str, int]:
    return dict(zip(source.sample_dims, source.sample_shape, strict=True))


def sample_coordinates(source: Source, without: Collection[str] = ()) -> xr.Coordinates:
    """The coordinates of the samples, less any scalar that is named in `without`."""
    if source.labels is None:
        return xr.Coordinates()
    labels = with_cell_names(source.labels)
    dims, indexes, variables = set(source.sample_dims), labels.xindexes, {}
    for name, variable in labels.variables.items():
        unwanted = not variable.dims and (
            name in without or (is_grid_mapping(variable.attrs) and not is_map(source.labels.variables, dims))
        )
        if dims.issuperset(variable.dims) and not unwanted:
            variables[name] = variable.copy(deep=False)
            variables[name].attrs = without_storage(variable.attrs)
            variables[name].encoding = {
                k: v for k, v in variable.encoding.items() if k in (COLUMN_TYPE, STREAMED)
            }
    return xr.Coordinates(variables, {name: indexes[name] for name in variables if name in indexes})


def mapping_attrs(labels: Mapping[str, Coordinate] | Mapping[Hashable, xr.Variable]) -> dict[str, Any]:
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
    """Name a sample, as in "time=2001-03-01", or "row 7" if there are no labels."""
    if source.labels is None or not (labels := labels_along(source.labels, source.sample_dims)):
        return f"row {row}"
    sizes = sample_sizes(source)
    dates = [
        f"{name}={format_label(label.broadcast_flat(sizes)[row])}"
        for name, label in labels.items()
        if name not in sizes and (label.dims or not sizes) and holds_dates(source.labels.variables[name])
    ]
    return ", ".join(filter(None, [describe_point(labels, sizes, row), *dates[:1]])) or f"row {row}"


def label_samples(
    source: Source, values: ResultArray, trailing: Mapping[str, ArrayLike], name: str
) -> xr.DataArray:
    """Label values of shape (*sample shape, *trailing) with the source's sample coordinates."""
    coords, dims = sample_coordinates(source, without=trailing), source.sample_dims
    if new_names := {dim: f"sample_{dim}" for dim in trailing if dim in dims or dim in coords}:
        labels = coords.to_dataset()
        coords = labels.rename({old: new for old, new in new_names.items() if old in coords}).coords
        dims = tuple(new_names.get(dim, dim) for dim in dims)
    coords = coords.assign({dim: (dim, np.asarray(labels)) for dim, labels in trailing.items()})
    return xr.DataArray(values, coords, (*dims, *trailing), name, mapping_attrs(coords.variables))


def series_like(source: Source, values: ResultArray, name: str) -> Any:
    """Return one value for each sample in the type that matches the source: a Series for a DataFrame."""
    if source.kind == "dataframe":
        return pd.Series(np.asarray(values), sample_index(source), name=name)
    if source.kind == "array":
        return np.asarray(values)
    return values if source.kind == "dask" else label_samples(source, values, {}, name)


def label_frame(source: Source, names: Iterable[str]) -> pd.DataFrame:
    """Those of these coordinates that label the rows of a DataFrame, with its index and in its dtypes."""
    assert source.labels is not None
    variables, columns = source.labels.variables, {}
    for name in names:
        if (
            name in variables
            and variables[name].dims == source.sample_dims
            and name not in source.labels.xindexes
        ):
            columns[name] = pd.Series(
                variables[name].values, dtype=variables[name].encoding.get(COLUMN_TYPE)
            ).array
    index = sample_index(source)
    return pd.DataFrame(columns, pd.RangeIndex(source.n_samples) if index is None else index)


def in_library(frame: pd.DataFrame, library: str) -> Any:
    """Convert a DataFrame of numbers to a table of Polars or pyarrow, which have no index."""
    if library == "pandas":
        return frame
    columns = {str(name): column.to_numpy() for name, column in frame.items()}
    return (
        import_module("polars").DataFrame(columns)
        if library == "polars"
        else require("pyarrow", "parquet").table(columns)
    )


def scores_like(source: Source, values: ResultArray, columns: ArrayLike | None = None) -> Any:
    """Return scores of shape (*sample shape, k) in the source's type. `columns` asks for a DataFrame."""
    if columns is not None and source.kind in ("array", "dataframe") and values.ndim == 2:
        return pd.DataFrame(np.asarray(values), sample_index(source), columns, copy=False)
    if source.kind == "array":
        return np.asarray(values)
    if source.kind == "dask":
        return values
    modes = np.arange(1, values.shape[-1] + 1)
    if source.kind == "dataframe":
        scores = pd.DataFrame(
            np.asarray(values), sample_index(source), pd.Index(modes, name="mode"), copy=False
        )
        for position, (name, column) in enumerate(
            label_frame(source, source.carried).items() if source.carried else ()
        ):
            scores.insert(position, name, column.array)
        return scores
    return label_samples(source, values, {"mode": modes}, "scores")
