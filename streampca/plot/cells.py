"""Where a field's cells lie on the globe, and which cell covers a given point."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from scipy.spatial import KDTree

from streampca.errors import InputError, require
from streampca.layout.labels import in_radians
from streampca.layout.sphere import gaps_on_circle, in_degrees, unit_vectors
from streampca.readers.cf import axis_names, is_grid_mapping, units_of
from streampca.typing import Array

_MAX_POINTS = 1_000_000
MAX_STATIONS = 1000
_WIDEST_LAND = 90  # degrees of longitude; a wider run of masked cells is the outside of a box
_METRES = {"m": 1, "meter": 1, "metre": 1, "km": 1000, "kilometer": 1000, "kilometre": 1000}
_MAPPED_AXES = {
    "X": ("x", "rlon", "grid_longitude", "projection_x_coordinate", "projection_x_angular_coordinate"),
    "Y": ("y", "rlat", "grid_latitude", "projection_y_coordinate", "projection_y_angular_coordinate"),
}


@dataclass(frozen=True)
class Box:
    """A range of longitude and latitude in degrees. `east` exceeds `west`, across any meridian."""

    west: float
    east: float
    south: float
    north: float

    @property
    def width(self) -> float:
        return self.east - self.west

    @property
    def height(self) -> float:
        return self.north - self.south

    @property
    def centre(self) -> tuple[float, float]:
        return self.west + self.width / 2, self.south + self.height / 2

    @property
    def circles_globe(self) -> bool:
        return self.width > 355

    @property
    def is_polar(self) -> bool:
        """Whether it surrounds one pole, and stays in that hemisphere."""
        one_side = self.south > -5 or self.north < 5
        return self.circles_globe and one_side and max(self.north, -self.south) > 60

    def wrap(self, longitude: Array) -> Array:
        """The same meridians, numbered so that those of the box run from `west` to `east`."""
        start = self.centre[0] - 180
        return np.asarray((longitude - start) % 360 + start)

    def holds(self, longitude: Array, latitude: Array) -> Array:
        across = np.abs(self.wrap(longitude) - self.centre[0]) <= self.width / 2
        return np.asarray(across & (latitude >= self.south) & (latitude <= self.north))

    def lattice(self, columns: int, rows: int) -> tuple[Array, Array]:
        """The centres of equal parts of the box, along each axis."""
        return centres(self.west, self.east, columns), centres(self.south, self.north, rows)


class Cells:
    """The cells of a horizontal field, counted as in its flattened values."""

    box: Box  # around the cells that are not masked

    def find(self, longitude: Array, latitude: Array) -> Array:
        """The number of the cell that covers each point, or -1."""
        raise NotImplementedError


class Rectilinear(Cells):
    """Rows of latitude and columns of longitude, both ascending."""

    def __init__(self, longitude: Array, latitude: Array, valid: Array) -> None:
        self.x_edges, self.y_edges = edges(longitude), edges(latitude).clip(-90, 90)
        columns, rows = np.flatnonzero(valid.any(0)), np.flatnonzero(valid.any(1))
        west, east = self.x_edges[[columns[0], columns[-1] + 1]]
        if np.ptp(self.x_edges) > 359.9 and east - west > 360 - _WIDEST_LAND:
            # Rounded coordinates must leave no seam.
            west, east = self.x_edges[0], self.x_edges[0] + 360
            self.x_edges[-1] = east
        self.box = Box(west, east, *self.y_edges[[rows[0], rows[-1] + 1]])

    def find(self, longitude: Array, latitude: Array) -> Array:
        found = find_between(self.x_edges, self.y_edges, self.box.wrap(longitude), latitude)
        return np.where(self.box.holds(longitude, latitude), found, -1)


class Mesh(Cells):
    """A curvilinear grid or unstructured cells. Each covers the points that are nearest to it."""

    def __init__(self, longitude: Array, latitude: Array, valid: Array) -> None:
        step = int(np.ceil((valid.size / _MAX_POINTS) ** (1 / valid.ndim)))
        thinned = (slice(None, None, step),) * valid.ndim
        numbers = np.arange(valid.size).reshape(valid.shape)[thinned]
        longitude, latitude, valid = longitude[thinned], latitude[thinned], valid[thinned]
        located = np.isfinite(longitude)
        self._grid = unit_vectors(longitude, latitude)
        self._tree = KDTree(self._grid[located], balanced_tree=False, compact_nodes=False)
        spacing = self._spacing(np.arange(0, self._tree.n, 1 + self._tree.n // 2000))
        self._usual_reach = 0.6 * np.quantile(spacing, 0.95)
        if valid.ndim == 2:  # Its cells may be far longer than they are wide.
            diagonals = np.linalg.norm(self._grid[1:, 1:] - self._grid[:-1, :-1], axis=-1)
            self._usual_reach = np.fmax(self._usual_reach, 0.6 * np.nanquantile(diagonals, 0.95))
        self._longest_reach = max(self._usual_reach, 0.6 * spacing.max())
        shown = located & valid if (located & valid).any() else located
        self.box = _box_around(longitude[shown], latitude[shown], np.rad2deg(np.median(spacing)) / 3)
        self._numbers = np.where(self.box.holds(longitude, latitude), numbers, -1)[located]

    def _spacing(self, cells: Array) -> Array:
        """The distance from each of these cells to its eighth neighbour."""
        return np.asarray(self._tree.query(self._tree.data[cells], [min(9, self._tree.n)])[0][:, 0])

    @cached_property
    def _halo(self) -> KDTree | None:
        """A ring of cells just outside a curvilinear grid, which gives the map a clean edge."""
        if self._grid.ndim != 3:
            return None
        sides = [self._grid, self._grid[::-1], self._grid.swapaxes(0, 1), self._grid.swapaxes(0, 1)[::-1]]
        border, inner = (np.concatenate([side[row] for side in sides]) for row in (0, 1))
        steps = (border - inner)[known := np.isfinite(border + inner).all(1)]
        ring = border[known] + steps
        # Where the grid joins itself, as at a seam or a fold, there is no outside.
        outside = self._tree.query(ring)[0] > 0.75 * np.linalg.norm(steps, axis=1)
        return KDTree(ring[outside]) if outside.any() else None

    def find(self, longitude: Array, latitude: Array) -> Array:
        found = np.full(longitude.shape, -1)
        known = np.isfinite(longitude + latitude)
        points = unit_vectors(longitude[known], latitude[known])
        distance, nearest = self._tree.query(points, distance_upper_bound=self._longest_reach)
        covered = np.isfinite(distance)
        far = covered & (distance > self._usual_reach)  # A mesh may be much coarser in places.
        cells, inverse = np.unique(nearest[far], return_inverse=True)
        covered[far] = distance[far] <= 0.6 * self._spacing(cells)[inverse]
        if self._halo is not None:
            beyond = self._halo.query(points[covered], distance_upper_bound=self._longest_reach)[0]
            covered[covered] = distance[covered] <= beyond
        found[known] = np.where(covered, self._numbers.take(nearest, mode="clip"), -1)
        return found


class Stations(Cells):
    """A few points, which cover nothing."""

    def __init__(self, longitude: Array, latitude: Array) -> None:
        located = longitude[np.isfinite(longitude)], latitude[np.isfinite(longitude)]
        tight = _box_around(*located, 0)
        self.box = _box_around(*located, 0.06 * max(tight.width, tight.height) or 1)
        self.longitude, self.latitude = self.box.wrap(longitude), latitude

    def find(self, longitude: Array, latitude: Array) -> Array:
        return np.full(longitude.shape, -1)


def locate(field: xr.DataArray, *, by_grid_mapping: bool) -> Cells | None:
    """The cells of a field that has been through `in_map_order`, or None if it is not a map."""
    x, y = axis_coordinate(field, "longitude"), axis_coordinate(field, "latitude")
    if (x is None or y is None) and by_grid_mapping:
        x, y = _from_grid_mapping(field)
    if x is None or y is None or {*x.dims, *y.dims} != set(field.dims):  # Stations by level are no map.
        return None
    valid = np.isfinite(field.values)
    valid |= not valid.any()
    if field.ndim == 2 and x.ndim == y.ndim == 1 and _ascends(x) and _ascends(y):
        return Rectilinear(_degrees(x), _degrees(y), valid)
    longitude, latitude = (_degrees(axis.broadcast_like(field).transpose(*field.dims)) for axis in (x, y))
    located = (np.abs(latitude) <= 90.001) & (np.abs(longitude) <= 720)  # The others are fill values.
    if not located.any():
        return None
    longitude, latitude = np.where(located, [longitude, latitude.clip(-90, 90)], np.nan)
    if field.ndim == 1 and field.size <= MAX_STATIONS:
        return Stations(longitude, latitude)
    # An idealised model gives all its cells one position.
    spread = np.ptp(longitude[located]) + np.ptp(latitude[located])
    return Mesh(longitude, latitude, valid) if spread else None


def in_map_order(field: xr.DataArray) -> xr.DataArray:
    """Sort an axis of longitude eastwards from the region's western edge, and that of latitude before it."""
    x, y = axis_coordinate(field, "longitude"), axis_coordinate(field, "latitude")
    if x is None or x.ndim != 1 or (y is not None and x.dims[0] in y.dims):
        return field
    longitude, (dim,) = _degrees(x), x.dims
    if not np.isfinite(longitude).all() or len(np.unique(longitude)) < len(longitude):
        return field
    valid = field.notnull().any([other for other in field.dims if other != dim]).values
    west, east = _arc(longitude[valid] if valid.any() else longitude)
    if east - west > 360 - _WIDEST_LAND:
        west, east = _arc(longitude)
    longitude = longitude - 360 * np.floor((longitude - west + 1e-4) / 360)
    order = np.unique(longitude.round(4), return_index=True)[1]  # A column at both 0 and 360 is drawn once.
    renumbered = (dim, longitude[order], x.attrs | {"units": "degrees_east"})
    field = field.isel({dim: order}).assign_coords({x.name: renumbered})
    return field.sortby(y.name).transpose(..., *y.dims, dim) if y is not None and y.ndim == 1 else field


def axis_coordinate(field: xr.DataArray, axis: str) -> xr.DataArray | None:
    """The numeric coordinate that holds the latitude or the longitude, if there is one."""
    numeric = {
        name: label for name, label in field.coords.items() if label.ndim and label.dtype.kind in "iuf"
    }
    for name in axis_names(axis, numeric):
        # An axis may have the name, yet count cells or metres.
        if name in field.dims:
            degrees = _degrees(field[name])
            if np.abs(degrees).max() > 90.001 if axis == "latitude" else np.ptp(degrees) > 375:
                return axis_coordinate(field.drop_vars(name), axis)
        return field[name]
    return None


def mapped_axis(field: xr.DataArray, axis: str) -> xr.DataArray | None:
    """The "X" or "Y" coordinate of a rotated or projected grid, if there is one."""
    for name in field.coords:
        coordinate = field[name]
        named = str(coordinate.attrs.get("standard_name", name)).lower() in _MAPPED_AXES[axis]
        if coordinate.ndim == 1 and (named or coordinate.attrs.get("axis") == axis):
            return coordinate
    return None


def _from_grid_mapping(field: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray] | tuple[None, None]:
    """The longitude and latitude of each cell, from the CF grid mapping."""
    mappings = {name: label.attrs for name, label in field.coords.items() if is_grid_mapping(label.attrs)}
    name = next(iter(mappings)) if len(mappings) == 1 else field.attrs.get("grid_mapping")
    x, y = mapped_axis(field, "X"), mapped_axis(field, "Y")
    if name not in mappings or x is None or y is None:
        return None, None
    pyproj = require("pyproj", "maps")
    try:
        crs = pyproj.CRS.from_cf(mappings[name])
        transformer = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    except (pyproj.exceptions.ProjError, KeyError, ValueError) as error:
        raise InputError(
            f"cannot read the grid mapping {name!r} ({error}): correct its attributes, or give the data "
            "coordinates of latitude and longitude"
        ) from error
    xs, ys = xr.broadcast(*(axis.astype(float) * _unit_scale(axis, crs, mappings[name]) for axis in (x, y)))
    longitude, latitude = transformer.transform(xs.values, ys.values)
    return xr.DataArray(longitude, dims=xs.dims), xr.DataArray(latitude, dims=xs.dims)


def _unit_scale(axis: xr.DataArray, crs: Any, mapping: dict[str, Any]) -> float:
    """The factor that takes a coordinate to the units of its reference system."""
    if in_radians(axis.attrs):  # A satellite's grid is in scanning angles.
        return float(mapping.get("perspective_point_height") or np.rad2deg(1))
    metres = _METRES.get(units_of(axis.attrs).removesuffix("s"))
    return metres / float(crs.axis_info[0].unit_conversion_factor) if metres else 1


def centres(start: float, stop: float, count: int) -> Array:
    """The centres of `count` equal parts of a range."""
    return start + (stop - start) * (np.arange(count) + 0.5) / count


def edges(points: Array) -> Array:
    """The edges of the cells around ascending points."""
    if len(points) == 1:
        return np.asarray(points + np.array([-0.5, 0.5]))
    middle = (points[1:] + points[:-1]) / 2
    return np.concatenate([[2 * points[0] - middle[0]], middle, [2 * points[-1] - middle[-1]]])


def find_between(x_edges: Array, y_edges: Array, x: Array, y: Array) -> Array:
    """The number of the cell that holds each point, counted along the rows, or -1."""
    column, row = np.searchsorted(x_edges, x, "right") - 1, np.searchsorted(y_edges, y, "right") - 1
    inside = (column >= 0) & (column < len(x_edges) - 1) & (row >= 0) & (row < len(y_edges) - 1)
    return np.where(inside, row * (len(x_edges) - 1) + column, -1)


def _arc(longitude: Array) -> tuple[float, float]:
    """The ends of the shortest arc that holds these longitudes. A full circle starts where they do."""
    ordered, gaps = gaps_on_circle(longitude)
    widest = gaps.argmax()
    if len(gaps) > 2 and gaps[widest] <= max(2, 1.5 * np.median(gaps)):
        return float(longitude.min()), float(longitude.min() + 360 - gaps[widest])
    width = 360 - gaps[widest]
    if np.ptp(longitude) <= width + 1e-6:  # The data's own numbering has no jump.
        return float(longitude.min()), float(longitude.max())
    west = (ordered[(widest + 1) % len(ordered)] + 180) % 360 - 180
    return float(west), float(west + width)


def _box_around(longitude: Array, latitude: Array, margin: float) -> Box:
    """The box that holds these points, with a margin in degrees of arc."""
    west, east = _arc(longitude)
    sideways = margin / max(np.cos(np.deg2rad(np.median(latitude))), 0.2)
    if east - west + 2 * sideways > 355:
        west = float(np.round(west / 10) * 10)
        east, sideways = west + 360, 0
    south, north = max(latitude.min() - margin, -90), min(latitude.max() + margin, 90)
    if east - west == 360:  # A pole that the cells closely surround lies in one of them.
        south, north = -90 if south < 2 * margin - 90 else south, 90 if north > 90 - 2 * margin else north
    return Box(west - sideways, east + sideways, south, north)


def _ascends(axis: xr.DataArray) -> bool:
    return axis.size > 1 and bool((np.diff(axis.values) > 0).all())


def _degrees(axis: xr.DataArray) -> Array:
    return in_degrees(axis.values, axis.attrs)
