"""Finding the features that lie nearest to a point, which is given by its coordinates."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.layout.align import label_period
from streampca.layout.features import Layout
from streampca.layout.labels import Coordinate, Grid, format_label
from streampca.layout.sphere import gaps_on_circle, in_degrees, unit_vectors
from streampca.readers.cf import axis_meant, axis_names, is_axis, is_horizontal, is_position
from streampca.readers.source import format_names
from streampca.typing import Array

# A value for each of some coordinates, and perhaps for "variable"; or the name of a column or a variable.
Point: TypeAlias = Mapping[str, Any] | Hashable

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
    given = {name: own[name] for name in values.keys() & _numeric(own)}
    pair = [name for axis in ("longitude", "latitude") for name in axis_names(axis, given)[:1]]
    if len(pair) == 2 and set(own[pair[0]].dims) & set(own[pair[1]].dims):
        lons, lats = np.broadcast_arrays(
            *(in_degrees(own[name].expand_dims(grid.sizes), own[name].attrs) for name in pair)
        )
        lon, lat = (_number(name, values.pop(name)) for name in pair)
        mask &= _nearest_on_sphere(lons, lats, lon, lat)
    for name, value in values.items():
        label = own.get(name) or counters[name]
        if len(label.dims) > 1 and label.values.dtype.kind == "f":
            raise InputError(f"{name!r} alone gives no point of this grid: give both latitude and longitude")
        matches = _nearest_labels(name, label, value, exact=name in counters)
        mask &= Coordinate(label.dims, matches).expand_dims(grid.sizes)
    if not mask.any():
        raise InputError(f"no feature has all of {dict(wanted)}: give the coordinates of one")
    return mask


def _numeric(labels: Mapping[str, Coordinate]) -> dict[str, Coordinate]:
    return {name: label for name, label in labels.items() if label.values.dtype.kind in "fiu"}


def _coordinate_name(key: str, labels: Mapping[str, Coordinate], grid: Grid) -> str:
    """The coordinate that `key` means. "lat", "lon" and "level" stand for whatever the data calls them."""
    if key in labels:
        return key
    if (axis := axis_meant(key)) and len(names := axis_names(axis, _numeric(labels))) == 1:
        return str(names[0])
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
    positions = in_degrees(label.values, label.attrs if is_position(name, label.attrs) else {})
    shown, target = positions, value
    if periodic := label_period(name, label) is not None:
        # The circle is cut in the middle of its widest gap, which is the outside of a regional grid.
        starts, gaps = gaps_on_circle(positions)
        cut = starts[gaps.argmax()] + gaps.max() / 2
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


def _distances(cells: Array, point: Array) -> Array:
    """The chords from one unit vector to others. They are infinite where a position is missing."""
    return np.asarray(np.nan_to_num(np.linalg.norm(cells - point, axis=-1), nan=np.inf))


def _nearest_on_sphere(lons: Array, lats: Array, lon: float, lat: float) -> Array:
    """A mask of the cells of a curvilinear or unstructured grid that are nearest to a point, in degrees."""
    cells = unit_vectors(lons.ravel(), lats.ravel())
    distances = _distances(cells, unit_vectors(lon, lat))
    nearest = distances.argmin()
    others = _distances(cells, cells[nearest])
    step = others.min(where=others > 1e-9, initial=np.inf)
    if distances[nearest] > (_REACH * step if np.isfinite(step) else 1e-6):
        last = min(_NEIGHBOURS, len(cells)) - 1
        near = np.isfinite(distances) & (distances <= np.partition(distances, last)[last])
        if not _surround(cells[near], lon, lat):
            raise InputError(
                f"lat={lat:g}, lon={lon:g} is outside the model's grid: choose a point in it, such as the "
                f"nearest, lat={lats.flat[nearest]:g}, lon={lons.flat[nearest]:g}"
            )
    return np.asarray(distances <= distances[nearest] * _TIE).reshape(lons.shape)


def _surround(cells: Array, lon: float, lat: float) -> bool:
    """Whether cells lie on all sides of a point, so that no half of the compass is empty."""
    east, north = cells @ unit_vectors(lon + 90, 0), cells @ unit_vectors(lon, lat + 90)
    gaps = gaps_on_circle(np.rad2deg(np.arctan2(east, north)))[1]
    return bool(len(gaps) and gaps.max() < 180)
