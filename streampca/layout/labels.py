"""Coordinates held as plain arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.readers.conventions import is_position, tells_dates
from streampca.readers.decoding import plain_attrs
from streampca.readers.frames import exact_values
from streampca.readers.places import may_identify, unrepeated

# These too describe how the input was stored, or name variables that results do not carry.
_UNCARRIED = frozenset(
    {
        *("_ChunkSizes", "actual_range", "unpacked_valid_range", "least_significant_digit"),
        *("bounds", "climatology", "ancillary_variables"),
    }
)


@dataclass(frozen=True, eq=False)
class Label:
    """One coordinate. That of a MultiIndex holds tuples, and names its `levels`."""

    dims: tuple[str, ...]
    values: NDArray[Any]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    levels: tuple[str, ...] = ()

    @classmethod
    def of(cls, variable: xr.Variable) -> Label:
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

    def spread(self, sizes: Mapping[str, int]) -> NDArray[Any]:
        """The values at every point of a grid that has at least these dimensions, flattened."""
        order = [self.dims.index(dim) for dim in sizes if dim in self.dims]
        shape = [size if dim in self.dims else 1 for dim, size in sizes.items()]
        return np.broadcast_to(self.values.transpose(order).reshape(shape), tuple(sizes.values())).ravel()


@dataclass(frozen=True, eq=False)
class Grid:
    """The feature side of one variable."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: Mapping[str, Any]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))


def values_of(variable: xr.Variable) -> NDArray[Any]:
    """A coordinate as a NumPy array. Times with a zone are given in UTC."""
    if isinstance(variable.dtype, pd.DatetimeTZDtype):
        return np.asarray(variable.to_index().tz_convert(None))
    if not isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "iub" and variable.ndim == 1:
        return exact_values(variable.to_index())
    return variable.values


def without_storage(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: value for key, value in plain_attrs(attrs).items() if key not in _UNCARRIED}


def in_radians(attrs: Mapping[Any, Any]) -> bool:
    return str(attrs.get("units")).lower().startswith("rad")


def labels_along(labels: xr.Dataset | xr.Coordinates, dims: Collection[str]) -> dict[str, Label]:
    """The coordinates that span no other dimension."""
    within = set(dims)
    return {
        str(name): Label.of(variable)
        for name, variable in labels.variables.items()
        if within.issuperset(variable.dims)
    }


def feature_labels(labels: xr.Dataset, dims: Collection[str], samples: Collection[str]) -> dict[str, Label]:
    """The coordinates of the features, with those that a file repeats for every sample."""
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
            found[str(name)] = Label.of(step)
    return found


def renamed(labels: Mapping[str, Label], names: Mapping[str, str]) -> dict[str, Label]:
    def swap(old: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    return {
        names.get(name, name): replace(label, dims=swap(label.dims), levels=swap(label.levels))
        for name, label in labels.items()
    }


def to_coordinates(labels: Mapping[str, Label]) -> xr.Coordinates:
    """Copies, so that editing a result cannot change a model."""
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


def show(value: Any) -> str:
    """A label as a message gives it."""
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    if isinstance(value, float | np.floating):
        return f"{value:.7g}"
    return " ".join(str(value).splitlines())


def describe_point(labels: Mapping[str, Label], sizes: Mapping[str, int], flat: int) -> str:
    """Such as "lat=10.5, lon=200". A dimension with no coordinate gives its position."""
    at = dict(zip(sizes, np.unravel_index(flat, tuple(sizes.values())), strict=True)) if sizes else {}
    parts = {dim: str(position) for dim, position in at.items()}
    for name, label in labels.items():
        if label.dims and set(label.dims) <= at.keys() and (name in at or is_position(name, label.attrs)):
            parts[name] = show(label.values[tuple(at[dim] for dim in label.dims)])
    return ", ".join(f"{name}={value}" for name, value in parts.items())
