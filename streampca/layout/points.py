"""Finding the features that lie nearest to a point, which is given by its coordinates."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.layout.features import Layout
from streampca.layout.labels import Coordinate, Grid, format_label, in_radians
from streampca.readers.cf import is_axis, is_horizontal, marked_as_axis
from streampca.readers.source import format_names
from streampca.typing import Array

# A value for each of some coordinates, and perhaps for "variable"; or the name of a column or a variable.
Point: TypeAlias = Mapping[str, Any] | Hashable

_AXES = ("latitude", "longitude")
_TIE = 1 + 1e-6  # distances within this ratio are equal
_NEIGHBOURS = 64  # the nearest cells of a mesh, which must surround a point that is inside it
_REACH = 0.75  # of the way to the next cell: this takes in the corners of a square one


def features_at(layout: Layout, point: Point) -> Array:
    """Return the features nearest to a point: several if it lies between them, or leaves a dimension open."""
    wanted = dict(point) if isinstance(point, Mapping) else _named_point(layout, point)
    if not wanted:
        raise InputError("the point has no coordinates: give some, such as lat and lon")
    names = layout.variables
    if "variable" in wanted and "variable" not in layout.labels:
        if (name := wanted.pop("variable")) not in names:
            raise InputError(f"the model has no variable {name!r}: choose from {format_names(names)}")
        names = (name,)
    found, faults = [], []
    for grid, columns in zip(layout.grids, layout.column_slices, strict=True):
        if grid.name in names:
            try:
                found.append(columns.start + np.flatnonzero(_nearest_cells(grid, layout.labels, wanted)))
            except InputError as error:  # the point may be on another variable's grid
                faults.append(error)
    if not found:
        raise faults[0]
    return np.concatenate(found)


def describe_nearest(layout: Layout, feature: int, candidates: Array) -> str:
    """Name the candidate that is fewest cells from a feature; "" if its variable has none or is no map."""
    for grid, columns in zip(layout.grids, layout.column_slices, strict=True):
        own = candidates[(candidates >= columns.start) & (candidates < columns.stop)]
        if columns.start <= feature < columns.stop and len(own) and len(grid.shape) > 1:
            cells = np.array(np.unravel_index(np.append(own, feature) - columns.start, grid.shape))
            return layout.describe(own[np.square(cells[:, :-1] - cells[:, -1:]).sum(axis=0).argmin()])
    return ""


def _named_point(layout: Layout, name: Any) -> dict[str, Any]:
    if len(layout.grids) > 1 and isinstance(name, str):
        return {"variable": name}
    if len(layout.feature_dims) != 1:
        raise InputError(
            f"{name!r} names no point of a grid: give a value for each of {format_names(layout.feature_dims)}"
        )
    return {layout.feature_dims[0]: name}


def _nearest_cells(grid: Grid, labels: Mapping[str, Coordinate], wanted: Mapping[str, Any]) -> Array:
    """A mask of one variable's cells. A dimension that has no coordinate goes by position."""
    own = {name: label for name, label in labels.items() if set(label.dims) <= set(grid.dims)}
    counters = {
        dim: Coordinate((dim,), np.arange(size)) for dim, size in grid.sizes.items() if dim not in own
    }
    values = {key if key in counters else _coordinate_name(key, own, grid): wanted[key] for key in wanted}
    if len(values) < len(wanted):
        raise InputError(f"{format_names(wanted)} name one coordinate twice: give it once")
    mask = np.ones(grid.shape, bool)
    pair = [next((name for name in values.keys() & own if _is(axis, name, own)), None) for axis in _AXES]
    if pair[0] and pair[1] and set(own[pair[0]].dims) & set(own[pair[1]].dims):
        lats, lons = np.broadcast_arrays(*(_radians(own[name], grid) for name in pair if name))
        lat, lon = (np.deg2rad(_number(name, values.pop(name))) for name in pair if name)
        mask &= _nearest_on_sphere(lats, lons, lat, lon)
    for name, value in values.items():
        label = own.get(name) or counters[name]
        if len(label.dims) > 1 and label.values.dtype.kind == "f":
            raise InputError(f"{name!r} alone gives no point of this grid: give both latitude and longitude")
        matches = _nearest_labels(name, label, value, exact=name in counters)
        mask &= Coordinate(label.dims, matches).expand_dims(grid.sizes)
    if not mask.any():
        raise InputError(f"no feature has all of {dict(wanted)}: give the coordinates of one")
    return mask


def _is(axis: str, name: str, labels: Mapping[str, Coordinate]) -> bool:
    return is_axis(axis, name, labels[name].attrs) and labels[name].values.dtype.kind in "fiu"


def _coordinate_name(key: str, labels: Mapping[str, Coordinate], grid: Grid) -> str:
    """The coordinate that `key` means. "lat" and "lon" stand for whatever the data calls them."""
    if key in labels:
        return key
    for axis in _AXES:
        if is_axis(axis, key, {}):
            names = [name for name in labels if _is(axis, name, labels)]
            names = [name for name in names if labels[name].dims] or names
            names = [name for name in names if marked_as_axis(axis, labels[name].attrs)] or names
            if len(names) == 1:
                return names[0]
    known = dict.fromkeys([*grid.dims, *(name for name, label in labels.items() if label.dims)])
    raise InputError(f"the model has no one coordinate {key!r}: choose from {format_names(known)}")


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = np.nan
    if not np.isfinite(number):
        raise InputError(f"{name}={value!r} is not valid: give one number")
    if is_axis("latitude", name, {}) and abs(number) > 90:
        raise InputError(f"{name}={format_label(number)} is no latitude: give one from -90 to 90")
    return number


def _radians(label: Coordinate, grid: Grid) -> Array:
    return label.expand_dims(grid.sizes).astype(np.float64) * (1 if in_radians(label.attrs) else np.pi / 180)


def _nearest_labels(name: str, label: Coordinate, value: Any, *, exact: bool) -> Array:
    """A mask of the labels nearest to a value. Names, and whole numbers that are no positions, must match."""
    labels = label.values
    if labels.dtype.kind not in "fiu":
        index = pd.Index(labels.ravel(), tupleize_cols=False)
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in index]
        matches = np.array([text == str(value) for text in texts])
        if labels.dtype.kind in "mM" and not matches.any():
            matches = index == value
    elif exact or (labels.dtype.kind != "f" and not is_horizontal(name, label.attrs)):
        matches = labels == _number(name, value)
    else:
        return _nearest_on_axis(name, label, _number(name, value))
    if not matches.any():
        raise InputError(
            f"the model has no {name} {value!r}: choose from {format_names(labels.ravel().tolist())}"
        )
    return np.asarray(matches).reshape(labels.shape)


def _nearest_on_axis(name: str, label: Coordinate, value: float) -> Array:
    """A mask of the numbers nearest to a value, which may lie up to half a step beyond their ends."""
    positions = label.values.astype(np.float64)
    if in_radians(label.attrs) and any(is_axis(axis, name, label.attrs) for axis in _AXES):
        positions = np.rad2deg(positions)
    shown, target = positions, value
    periodic = is_axis("longitude", name, label.attrs) or label.attrs.get("standard_name") == "grid_longitude"
    if periodic:
        # The circle is cut in the middle of its widest gap, which is the outside of a regional grid.
        ranked = np.unique(positions[np.isfinite(positions)] % 360)
        gaps = np.diff(ranked, append=ranked[0] + 360)
        cut = ranked[gaps.argmax()] + gaps.max() / 2
        positions, target = (positions - cut) % 360, (value - cut) % 360
    ranked = np.unique(positions[np.isfinite(positions)])
    steps = np.diff(ranked) if len(ranked) > 1 else np.zeros(1)
    rounding = 1e-6 * np.abs(ranked).max()
    if not ranked[0] - steps[0] / 2 - rounding <= target <= ranked[-1] + steps[-1] / 2 + rounding:
        low, high = (format_label(shown.flat[end(positions)]) for end in (np.nanargmin, np.nanargmax))
        raise InputError(
            f"{name}={format_label(value)} is outside the model's grid: give a value from {low} to {high}"
        )
    distances = np.abs(positions - target)
    if periodic:
        distances = np.minimum(distances, 360 - distances)
    return np.asarray(distances <= np.nanmin(distances) * _TIE)


def _arcs(lats: Array, lons: Array, lat: float, lon: float) -> Array:
    """The angles from a point to others, by the haversine formula. They are infinite where one is missing."""
    half = np.sin((lats - lat) / 2) ** 2 + np.cos(lats) * np.cos(lat) * np.sin((lons - lon) / 2) ** 2
    return np.asarray(np.nan_to_num(2 * np.arcsin(np.sqrt(half.clip(0, 1))), nan=np.inf))


def _nearest_on_sphere(lats: Array, lons: Array, lat: float, lon: float) -> Array:
    """A mask of the cells of a curvilinear or unstructured grid that are nearest to a point, in radians."""
    arcs = _arcs(lats, lons, lat, lon)
    nearest = arcs.argmin()
    cell = lats.flat[nearest], lons.flat[nearest]
    others = _arcs(lats, lons, *cell)
    step = others.min(where=others > 1e-9, initial=np.inf)
    if arcs.min() > (_REACH * step if np.isfinite(step) else 1e-6):
        near = np.isfinite(arcs) & (
            arcs <= np.partition(arcs.ravel(), (n := min(_NEIGHBOURS, arcs.size) - 1))[n]
        )
        if not _surround(lats[near], lons[near], lat, lon):
            raise InputError(
                f"lat={np.rad2deg(lat):g}, lon={np.rad2deg(lon):g} is outside the model's grid: choose a "
                f"point in it, such as the nearest, lat={np.rad2deg(cell[0]):g}, lon={np.rad2deg(cell[1]):g}"
            )
    return np.asarray(arcs <= arcs.min() * _TIE)


def _surround(lats: Array, lons: Array, lat: float, lon: float) -> bool:
    """Whether cells lie on all sides of a point, so that no half of the compass is empty."""
    east = np.sin(lons - lon) * np.cos(lats)
    north = np.cos(lat) * np.sin(lats) - np.sin(lat) * np.cos(lats) * np.cos(lons - lon)
    bearings = np.sort(np.arctan2(east, north))
    return bool(np.diff(bearings, append=bearings[:1] + 2 * np.pi).max() < np.pi)
