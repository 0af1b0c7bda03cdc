"""The feature side of a fitted model."""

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
from numpy.typing import NDArray

from streampca.layout import storage
from streampca.layout.align import Positions, check_at_rest, check_shapes, match_layouts
from streampca.layout.labels import (
    Grid,
    Label,
    describe_point,
    feature_labels,
    renamed,
    to_coordinates,
    without_storage,
)
from streampca.layout.samples import mapping_attrs, sample_coordinates, sample_index, without_default_names
from streampca.readers.places import is_grid_mapping, is_map
from streampca.readers.source import Kind, Source


def _linked(attrs: Mapping[str, Any], labels: Mapping[str, Label]) -> dict[str, Any]:
    """A variable's attributes, naming only such other variables as results carry."""
    if not attrs and not labels:
        return {}
    kept = without_storage(attrs)
    for key in ("grid_mapping", "cell_measures"):
        if not all(word in labels for word in str(kept.get(key, "")).split() if not word.endswith(":")):
            del kept[key]
    return kept if "grid_mapping" in kept else kept | mapping_attrs(labels)


@dataclass(frozen=True, eq=False)
class Layout:
    """Which variable and grid point each column of the matrix is."""

    grids: tuple[Grid, ...]
    labels: Mapping[str, Label]
    sample_dims: tuple[str, ...]
    kind: Kind
    labelled: bool

    @classmethod
    def of(cls, source: Source) -> Layout:
        layout = cls._view(source)
        if not layout.labels:
            return layout
        owned = {name: replace(label, values=label.values.copy()) for name, label in layout.labels.items()}
        return replace(layout, labels=owned)

    @classmethod
    def _view(cls, source: Source) -> Layout:
        """A layout that shares the source's coordinate arrays."""
        sizes = [source.feature_sizes(variable) for variable in source.fields]
        labels = {}
        if source.labels is not None:
            dims = {dim for each in sizes for dim in each}
            labels = feature_labels(source.labels, dims, source.sample_dims)
            mappings = [name for name, label in labels.items() if is_grid_mapping(label.attrs)]
            variables = source.labels.variables
            if mappings and is_map(variables, source.sample_dims) and not is_map(variables, dims):
                labels = {name: label for name, label in labels.items() if name not in mappings}
        grids = tuple(
            Grid(field.name, tuple(each), tuple(each.values()), _linked(field.attrs, labels))
            for field, each in zip(source.fields, sizes, strict=True)
        )
        return cls(grids, labels, source.sample_dims, source.kind, source.labels is not None)

    @cached_property
    def segments(self) -> tuple[slice, ...]:
        """Each variable's columns."""
        edges = accumulate((prod(grid.shape) for grid in self.grids), initial=0)
        return tuple(slice(start, stop) for start, stop in pairwise(edges))

    @property
    def n_features(self) -> int:
        return int(self.segments[-1].stop)

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(grid.name for grid in self.grids)

    @property
    def feature_dims(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dim for grid in self.grids for dim in grid.dims))

    def _columns(self) -> Label | None:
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

    def describe(self, column: int) -> str:
        """Such as "sst at lat=10.5, lon=200"."""
        if not self.labelled and len(self.feature_dims) <= 1:
            return f"column {column}"
        if (names := self.feature_names()) is not None:
            return f"column {names[column]!r}"
        grid, segment = next(
            pair for pair in zip(self.grids, self.segments, strict=True) if column < pair[1].stop
        )
        point = describe_point(self.labels, grid.sizes, column - segment.start)
        return f"{grid.name} at {point}" if point else grid.name

    def match(self, source: Source) -> Positions | None:
        """For each column of the source, the model's feature; None where they are in the same order."""
        if self.labelled and source.labels is not None:
            view = self._view(source)
            check_at_rest(self.labels, view.labels, source)
            return match_layouts(self, view)
        check_shapes(self, [tuple(source.feature_sizes(field).values()) for field in source.fields])
        return None

    def match_layout(self, other: Layout) -> Positions | None:
        """For each feature of `other`, this layout's feature; None where they are in the same order."""
        return match_layouts(self, other)

    def split(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """(..., p) as one (..., *feature shape) array for each variable."""
        return [
            values[..., segment].reshape(values.shape[:-1] + grid.shape)
            for grid, segment in zip(self.grids, self.segments, strict=True)
        ]

    def _label(
        self,
        arrays: Sequence[Any],
        dims: tuple[str, ...],
        coords: xr.Coordinates,
        labels: Mapping[str, Label],
        units: bool,
    ) -> list[xr.DataArray]:
        """Label each variable's array, whose first axes are `dims`."""
        ours = {*self.feature_dims, *(name for name, label in labels.items() if label.dims)}
        aside = {name: f"feature_{name}" for name in ours & {*dims, *map(str, coords)}}
        labels = {
            name: label for name, label in renamed(labels, aside).items() if name not in (*dims, *coords)
        }
        results = []
        for grid, array in zip(self.grids, arrays, strict=True):
            own = tuple(aside.get(dim, dim) for dim in grid.dims)
            within = {name: label for name, label in labels.items() if set(label.dims) <= set(own)}
            attrs = {key: value for key, value in grid.attrs.items() if units or key == "grid_mapping"}
            both = to_coordinates(within).assign(coords)
            attrs |= mapping_attrs(coords.variables)
            results.append(xr.DataArray(array, both, (*dims, *own), grid.name, attrs))
        return results

    def unflatten(
        self,
        values: NDArray[Any],
        leading: Mapping[str, Any],
        *,
        name: str | None = None,
        keep_units: bool = False,
    ) -> xr.DataArray | xr.Dataset:
        """(..., p) as (*leading, *feature dims): a DataArray called `name`, or a Dataset of the variables.

        `keep_units` keeps each variable's units and other attributes.
        """
        coords = xr.Coordinates({dim: (dim, np.asarray(labels)) for dim, labels in leading.items()})
        arrays = self._label(self.split(values), tuple(leading), coords, self.labels, keep_units)
        if len(arrays) > 1:
            return xr.Dataset({array.name: array for array in arrays})
        return arrays[0].rename(name) if name else arrays[0]

    def fields_like(self, source: Source, arrays: Sequence[Any], as_kind: bool = True) -> Any:
        """One (*sample shape, *feature shape) array for each variable, as the kind that `source` was."""
        if as_kind and source.kind in ("array", "dask"):
            if len(arrays) > 1:
                arrays = [np.concatenate([a.reshape(*source.sample_shape, -1) for a in arrays], axis=-1)]
            return np.asarray(arrays[0]) if source.kind == "array" else arrays[0]
        if as_kind and source.kind == "dataframe" and [len(grid.dims) for grid in self.grids] == [1]:
            columns = self._columns()
            header = None if columns is None else without_default_names(columns.to_index(), columns.dims[0])
            return pd.DataFrame(np.asarray(arrays[0]), sample_index(source), header, copy=False)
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
    def _file_names(self) -> storage.FileNames:
        return storage.FileNames.of(self)

    def to_dataset(self) -> xr.Dataset:
        """The coordinates, fit for NetCDF4 and Zarr as they are."""
        return storage.coordinates(self, self._file_names)

    def unaltered_labels(self) -> dict[str, NDArray[Any]]:
        """The values of the coordinates in `to_dataset` that a file holds exactly."""
        return storage.unaltered_labels(self, self._file_names)

    def store(
        self, name: str, values: NDArray[Any], leading_dim: str | tuple[str, ...] | None = None
    ) -> dict[str, xr.Variable]:
        """(..., p) as variables on the grids of `to_dataset`: `name`, or `name_<variable>` for several."""
        names = self._file_names
        leading = (leading_dim,) if isinstance(leading_dim, str) else leading_dim or ()
        stored = {}
        for key, grid, array in zip(names.arrays(name), self.grids, self.split(values), strict=True):
            mapping = names.labels.get(grid.attrs.get("grid_mapping", ""))
            dims = (*leading, *(names.labels[dim] for dim in grid.dims))
            stored[key] = xr.Variable(dims, array, {"grid_mapping": mapping} if mapping else None)
        return stored
