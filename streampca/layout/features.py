"""The `Layout`: the mapping between labelled variables and the columns of the data matrix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from streampca.errors import InputError
from streampca.layout import storage
from streampca.layout.align import Positions, check_fixed_coordinates, check_shapes, match_grid
from streampca.layout.labels import (
    Coordinate,
    Grid,
    ResultArray,
    describe_point,
    feature_labels,
    in_library,
    mapping_attrs,
    renamed,
    sample_coordinates,
    sample_index,
    to_coordinates,
    without_default_names,
    without_storage,
)
from streampca.readers.cf import is_grid_mapping, is_map
from streampca.readers.source import Kind, Source
from streampca.typing import Array


def _result_attrs(attrs: Mapping[str, Any], labels: Mapping[str, Coordinate]) -> dict[str, Any]:
    """A variable's attributes, without references to variables that its results will not carry."""
    kept = without_storage(attrs)
    for key in ("grid_mapping", "cell_measures"):
        if not all(word in labels for word in str(kept.get(key, "")).split() if not word.endswith(":")):
            del kept[key]
    return kept if "grid_mapping" in kept else kept | mapping_attrs(labels)


@dataclass(frozen=True, eq=False)
class Layout:
    """Which variable and grid point each column of the matrix is.

    Attributes
    ----------
    grids
        The variables. Each is flattened in C order, and they lie side by side in the matrix.
    labels
        The coordinates of the features, by name.
    sample_dims, kind
        As in the source that the layout was made from.
    labelled
        Whether that source had coordinates. Without them, new data is matched by position.
    """

    grids: tuple[Grid, ...]
    labels: Mapping[str, Coordinate]
    sample_dims: tuple[str, ...]
    kind: Kind
    labelled: bool

    @classmethod
    def of(cls, source: Source) -> Layout:
        """The layout of a source, with its own copy of the coordinates."""
        layout = cls._view(source)
        owned = {name: replace(label, values=label.values.copy()) for name, label in layout.labels.items()}
        return replace(layout, labels=owned)

    @classmethod
    def _view(cls, source: Source) -> Layout:
        """A layout that shares the source's coordinate arrays."""
        sizes = [source.feature_sizes(variable) for variable in source.fields]
        labels = {}
        if source.labels is not None:
            dims = {dim for grid_sizes in sizes for dim in grid_sizes}
            labels = feature_labels(source.labels, dims, source.sample_dims)
            mappings = [name for name, label in labels.items() if is_grid_mapping(label.attrs)]
            variables = source.labels.variables
            # A grid mapping belongs to the samples if they are the points of the map.
            if mappings and is_map(variables, source.sample_dims) and not is_map(variables, dims):
                labels = {name: label for name, label in labels.items() if name not in mappings}
        grids = tuple(
            Grid(
                field.name, tuple(grid_sizes), tuple(grid_sizes.values()), _result_attrs(field.attrs, labels)
            )
            for field, grid_sizes in zip(source.fields, sizes, strict=True)
        )
        return cls(grids, labels, source.sample_dims, source.kind, source.labels is not None)

    @cached_property
    def column_slices(self) -> tuple[slice, ...]:
        """The range of columns that each variable takes."""
        edges = accumulate((prod(grid.shape) for grid in self.grids), initial=0)
        return tuple(slice(start, stop) for start, stop in pairwise(edges))

    @property
    def n_features(self) -> int:
        return int(self.column_slices[-1].stop)

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(grid.name for grid in self.grids)

    @property
    def feature_dims(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dim for grid in self.grids for dim in grid.dims))

    def _columns(self) -> Coordinate | None:
        """The labels of the features, where one axis holds them all."""
        if len(self.grids) == 1 and len(self.grids[0].dims) == 1:
            return self.labels.get(self.grids[0].dims[0])
        return None

    def feature_names(self) -> NDArray[np.object_] | None:
        """The names of the columns, where all are strings."""
        columns = self._columns()
        if columns is None or pd.api.types.infer_dtype(columns.values, skipna=False) != "string":
            return None
        return columns.values.astype(object)

    def analysed_names(self) -> list[str]:
        """The names of the variables, or else of a table's columns; none for a bare array."""
        if self.variables != ("data",):
            return list(self.variables)
        return [] if (names := self.feature_names()) is None else list(names)

    def describe(self, column: int) -> str:
        """Name a feature for a message, as in "sst at lat=10.5, lon=200"."""
        if not self.labelled and len(self.feature_dims) <= 1:
            return f"column {column}"
        if (names := self.feature_names()) is not None:
            return f"column {names[column]!r}"
        grid, segment = next(
            pair for pair in zip(self.grids, self.column_slices, strict=True) if column < pair[1].stop
        )
        point = describe_point(self.labels, grid.sizes, column - segment.start)
        return f"{grid.name} at {point}" if point else grid.name

    def match(self, source: Source) -> Positions | None:
        """For each column of the source, the model's feature; None where they are in the same order."""
        if self.labelled and source.labels is not None:
            view = self._view(source)
            check_fixed_coordinates(self.labels, view.labels, source)
            return self.match_layout(view)
        shapes = [tuple(source.feature_sizes(field).values()) for field in source.fields]
        check_shapes([grid.shape for grid in self.grids], shapes)
        return None

    def match_layout(self, other: Layout) -> Positions | None:
        """For each feature of `other`, this layout's feature; None where they are in the same order."""
        if not (self.labelled and other.labelled):
            check_shapes([grid.shape for grid in self.grids], [grid.shape for grid in other.grids])
            return None
        if len(self.grids) == len(other.grids) == 1:  # then `check_identity` compares their names
            return self._match_variable(0, other, other.grids[0])
        if set(self.variables) != set(other.variables):
            raise InputError(
                f"the data has the variables {list(other.variables)}, but the model has "
                f"{list(self.variables)}: rename or select to match"
            )
        numbers = [self.variables.index(name) for name in other.variables]
        orders = [self._match_variable(n, other, grid) for n, grid in zip(numbers, other.grids, strict=True)]
        if self.variables == other.variables and all(order is None for order in orders):
            return None
        columns = [np.arange(self.column_slices[n].start, self.column_slices[n].stop) for n in numbers]
        return np.concatenate(
            [own if order is None else own[order] for own, order in zip(columns, orders, strict=True)]
        )

    def _match_variable(self, number: int, other: Layout, grid: Grid) -> Positions | None:
        ours = self.grids[number]
        table = ours.dims != grid.dims and (
            "dataframe" in (self.kind, other.kind) or self.feature_names() is not None
        )
        return match_grid(ours, self.labels, grid, other.labels, table=table)

    def split(self, values: Array) -> list[Array]:
        """Split values of shape (..., p) into one array of shape (..., *feature shape) for each variable."""
        return [
            values[..., segment].reshape(values.shape[:-1] + grid.shape)
            for grid, segment in zip(self.grids, self.column_slices, strict=True)
        ]

    def _label(
        self,
        arrays: Sequence[ResultArray],
        dims: tuple[str, ...],
        coords: xr.Coordinates,
        labels: Mapping[str, Coordinate],
        units: bool,
    ) -> list[xr.DataArray]:
        """Label each variable's array, whose first axes are `dims` with the coordinates `coords`.

        A feature coordinate whose name those have taken gets the prefix "feature_".
        """
        ours = {*self.feature_dims, *(name for name, label in labels.items() if label.dims)}
        new_names = {name: f"feature_{name}" for name in ours & {*dims, *map(str, coords)}}
        labels = {
            name: label for name, label in renamed(labels, new_names).items() if name not in (*dims, *coords)
        }
        results = []
        for grid, array in zip(self.grids, arrays, strict=True):
            own = tuple(new_names.get(dim, dim) for dim in grid.dims)
            within = {name: label for name, label in labels.items() if set(label.dims) <= set(own)}
            attrs = {key: value for key, value in grid.attrs.items() if units or key == "grid_mapping"}
            both = to_coordinates(within).assign(coords)
            attrs |= mapping_attrs(coords.variables)
            results.append(xr.DataArray(array, both, (*dims, *own), grid.name, attrs))
        return results

    def unflatten(
        self,
        values: Array,
        leading: Mapping[str, ArrayLike],
        *,
        name: str | None = None,
        keep_units: bool = False,
    ) -> xr.DataArray | xr.Dataset:
        """Label values of shape (..., p), as a DataArray called `name`, or a Dataset of several variables.

        `leading` has the labels of the first axes. `keep_units` keeps units and other attributes.
        """
        coords = xr.Coordinates({dim: (dim, np.asarray(labels)) for dim, labels in leading.items()})
        arrays = self._label(self.split(values), tuple(leading), coords, self.labels, keep_units)
        if len(arrays) > 1:
            return xr.Dataset({array.name: array for array in arrays})
        return arrays[0].rename(name) if name else arrays[0]

    def fields_like(self, source: Source, arrays: Sequence[ResultArray], as_kind: bool = True) -> Any:
        """Label one array of shape (*sample shape, *feature shape) for each variable.

        The result has the type that `source` came in, or with `as_kind=False`, is an xarray object.
        """
        if as_kind and source.kind in ("array", "dask"):
            if len(arrays) > 1:
                arrays = [np.concatenate([a.reshape(*source.sample_shape, -1) for a in arrays], axis=-1)]
            return np.asarray(arrays[0]) if source.kind == "array" else arrays[0]
        if as_kind and source.kind == "dataframe" and [len(grid.dims) for grid in self.grids] == [1]:
            columns = self._columns()
            header = None if columns is None else without_default_names(columns.to_index(), columns.dims[0])
            frame = pd.DataFrame(np.asarray(arrays[0]), sample_index(source), header, copy=False)
            return in_library(frame, source.library)
        # Scalars such as `member` tell of the samples at hand, so the fitted data's do not carry over.
        labels = {
            name: label
            for name, label in self.labels.items()
            if label.dims or is_grid_mapping(label.attrs) or source.labels is None
        }
        coords = sample_coordinates(source, without=self.feature_dims)
        if mapping_attrs(coords.variables):
            labels = {name: label for name, label in labels.items() if not is_grid_mapping(label.attrs)}
        fields = self._label(arrays, source.sample_dims, coords, labels, units=True)
        if len(fields) > 1 or (self.kind == "dataset" and fields[0].name not in fields[0].coords):
            return xr.Dataset({field.name: field for field in fields})
        return fields[0]

    @cached_property
    def _file_names(self) -> dict[str, str]:
        return storage.coordinate_names([*self.feature_dims, *self.labels])

    def to_dataset(self) -> xr.Dataset:
        """The coordinates for the root of a model file, in a form that NetCDF4 and Zarr can hold."""
        variables = {
            self._file_names[name]: storage.portable_variable(label, self._file_names)
            for name, label in self.labels.items()
            if not label.levels
        }
        return xr.Dataset(coords=variables)

    def unaltered_labels(self) -> dict[str, Array]:
        """The values of those coordinates in `to_dataset` that a file gives back exactly."""
        return {
            self._file_names[name]: label.values
            for name, label in self.labels.items()
            if storage.round_trips(label.values)
        }

    def store(
        self,
        name: str,
        values: Array | Sequence[ResultArray],
        leading_dim: str | tuple[str, ...] | None = None,
    ) -> dict[str, xr.Variable]:
        """Turn values of shape (..., p), or their `split`, into variables on the grids of `to_dataset`."""
        keys = storage.result_names(name, self.variables)
        leading = (leading_dim,) if isinstance(leading_dim, str) else leading_dim or ()
        arrays = self.split(values) if isinstance(values, np.ndarray) else values
        stored = {}
        for key, grid, array in zip(keys, self.grids, arrays, strict=True):
            mapping = self._file_names.get(grid.attrs.get("grid_mapping", ""))
            dims = (*leading, *(self._file_names[dim] for dim in grid.dims))
            stored[key] = xr.Variable(dims, array, {"grid_mapping": mapping} if mapping else None)
        return stored
