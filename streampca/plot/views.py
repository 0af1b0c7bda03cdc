"""The ways to draw a field as coloured cells on plain Matplotlib axes."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import MaxNLocator

from streampca.plot.cells import Cells, Rectilinear, Stations, edges, find_between
from streampca.plot.common import GREY, axis_label
from streampca.readers.cf import is_axis, is_level, points_down
from streampca.typing import Array

_MAX_CELLS_PER_AXIS = 1000
FLATTEST = 0.14  # the least height of a map, as a share of its width


class View:
    """How the cells of one grid appear on axes. The panels of several modes share one."""

    aspect: float | None = None  # height over width, where the shape matters
    projection: Any = None
    stations: Array | None = None  # (2, n) positions on the axes, if the cells are drawn as dots

    def frame(self, ax: Axes) -> None:
        """Shape axes that were made for this view. A user's own keep their shape."""
        ax.set_box_aspect(self.aspect)

    def draw(self, ax: Axes, values: Array, colours: dict[str, Any]) -> ScalarMappable:
        """Colour the cells by their values."""
        raise NotImplementedError

    def find(self, x: Array, y: Array) -> Array:
        """The number of the cell at each position on the axes, or -1."""
        raise NotImplementedError

    def _draw_stations(self, ax: Axes, values: Array, colours: dict[str, Any]) -> ScalarMappable:
        assert self.stations is not None
        x, y = self.stations
        return ax.scatter(x, y, 40, values, edgecolors=GREY, lw=0.3, plotnonfinite=True, zorder=2, **colours)


class Section(View):
    """Two dimensions that are not longitude and latitude, each along its own coordinate."""

    def __init__(self, field: xr.DataArray) -> None:
        self.y, self.x = (field[dim] for dim in field.dims)
        self.x_edges, self.y_edges = edges(_monotonic(self.x)), edges(_monotonic(self.y))

    def draw(self, ax: Axes, values: Array, colours: dict[str, Any]) -> ScalarMappable:
        ax.set(xlabel=axis_label(self.x), ylabel=axis_label(self.y))
        if is_axis("longitude", self.x.name, self.x.attrs) and self.x.dtype.kind == "f":
            ax.xaxis.set(major_locator=degree_ticks(np.ptp(self.x_edges)), major_formatter=longitude_label)
            ax.set_xlabel("")
        artist = _draw_cells(ax, self.x_edges, self.y_edges, values, colours)
        if is_level(self.y.name, self.y.attrs) and points_down(self.y.name, self.y.attrs):
            ax.yaxis.set_inverted(True)
        return artist

    def find(self, x: Array, y: Array) -> Array:
        across, up = (np.sign(axis[-1] - axis[0]) for axis in (self.x_edges, self.y_edges))
        return find_between(across * self.x_edges, up * self.y_edges, across * x, up * y)


class PlainMap(View):
    """A map with longitude and latitude as its axes."""

    def __init__(self, cells: Cells) -> None:
        self.cells, box = cells, cells.box
        # Shapes are true at the middle latitude, except that a narrow band is stretched to be legible.
        shrinking = 1 if box.circles_globe else np.cos(np.deg2rad(box.centre[1]))
        self.aspect = float(np.clip(box.height / (box.width * shrinking), FLATTEST, 2))
        if isinstance(cells, Stations):
            self.stations = np.array([cells.longitude, cells.latitude])

    @cached_property
    def _resampled(self) -> Array:
        """The cell at each point of a regular grid, which has no seam or fold."""
        return self.find(*np.meshgrid(*self.cells.box.lattice(720, 360)))

    def draw(self, ax: Axes, values: Array, colours: dict[str, Any]) -> ScalarMappable:
        cells, box = self.cells, self.cells.box
        if isinstance(cells, Stations):
            artist = self._draw_stations(ax, values, colours)
        elif isinstance(cells, Rectilinear):
            artist = _draw_cells(ax, cells.x_edges, cells.y_edges, values, colours)
        else:
            x, y = np.linspace(box.west, box.east, 721), np.linspace(box.south, box.north, 361)
            artist = _draw_cells(ax, x, y, values_at(values, self._resampled), colours)
        ax.set(xlim=(box.west, box.east), ylim=(box.south, box.north))
        ax.xaxis.set(major_locator=degree_ticks(box.width), major_formatter=longitude_label)
        ax.yaxis.set(major_locator=degree_ticks(box.height), major_formatter=latitude_label)
        return artist

    def find(self, x: Array, y: Array) -> Array:
        return self.cells.find(x, y)


def longitude_label(degrees: float, position: int | None = None) -> str:
    return _angle_label((degrees + 180) % 360 - 180, "WE")


def latitude_label(degrees: float, position: int | None = None) -> str:
    return _angle_label(degrees, "SN")


def _angle_label(degrees: float, sides: str) -> str:
    """A label such as 30°W. `sides` has the letters for negative and positive angles."""
    angle = round(degrees, 6)
    return f"{abs(angle):g}°" + (sides[int(angle > 0)] if angle % 180 else "")


def degree_ticks(span: float, most: int | Literal["auto"] = "auto") -> MaxNLocator:
    """Ticks for a range of degrees. Over a wide range, they divide a circle evenly."""
    return MaxNLocator(most, steps=[1, 2, 3, 6, 10] if span > 70 else [1, 2, 5, 10])


def values_at(values: Array, numbers: Array) -> Array:
    """The values of these cells, and NaN for the number -1."""
    return np.where(numbers >= 0, values.ravel()[numbers], np.nan)


def _draw_cells(ax: Axes, x: Array, y: Array, values: Array, colours: dict[str, Any]) -> ScalarMappable:
    """Draw cells between these edges, thinned if there are more than a figure can show."""
    down, across = (-(-size // _MAX_CELLS_PER_AXIS) for size in values.shape)
    x, y = np.append(x[:-1:across], x[-1]), np.append(y[:-1:down], y[-1])
    return ax.pcolormesh(x, y, values[::down, ::across], rasterized=True, **colours)


def _monotonic(axis: xr.DataArray) -> Array:
    """The coordinate if it is monotonic, else the positions along it."""
    if axis.dtype.kind in "iuf":
        values = axis.values.astype(float)
        if (np.diff(values) > 0).all() or (np.diff(values) < 0).all():
            return values
    return np.arange(axis.size)
