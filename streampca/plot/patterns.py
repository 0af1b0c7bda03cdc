"""Plots of components, as maps, curves or bars according to their features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import Collection
from matplotlib.figure import Figure, SubFigure
from scipy.spatial import KDTree

from streampca.errors import InputError
from streampca.plot.common import (
    BLUE,
    GREY,
    MASKED,
    RED,
    axis_label,
    check_modes,
    draw_series,
    figure_and_axes,
    mode_title,
    new_figure,
    safe_text,
)
from streampca.readers.cf import is_axis
from streampca.typing import Array

if TYPE_CHECKING:
    from streampca.models import PCA

_MAX_BARS = 40
_MAX_CELLS_PER_AXIS = 1000
_MAX_POINTS = 1_000_000
_MAX_STATIONS = 1000
_MAX_VARIABLES = 4
_COLORMAP = colormaps["RdBu_r"].with_extremes(bad=MASKED)


def component(model: PCA, mode: int = 1, *, variable: str | None = None, ax: Axes | None = None) -> Figure:
    """Plot the pattern of one mode.

    Features on a grid, on a mesh or at stations are drawn as a map on a symmetric colour scale, grey where
    masked. Up to 40 features along one axis are drawn as bars, and more as a curve. Of further dimensions,
    such as depth, the first entry is drawn and named in the title.

    Parameters
    ----------
    model : PCA
        A fitted model.
    mode : int, default 1
        The mode to draw, counted from 1.
    variable : str, optional
        The variable to draw, for a model of several. The default is the first.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If the model has no such mode or variable.

    Examples
    --------
    >>> import numpy as np
    >>> import xarray as xr
    >>> import streampca as sp
    >>> values = np.random.default_rng(0).normal(size=(40, 4, 6))
    >>> coords = {"lat": np.arange(0, 40, 10), "lon": np.arange(0, 60, 10)}
    >>> pca = sp.PCA(3).fit(xr.DataArray(values, coords, ("time", "lat", "lon")))
    >>> figure = sp.plot.component(pca, mode=2)
    >>> figure.savefig("mode2.png")
    """
    check_modes([mode], model.n_components_)
    fields = _fields(model)
    if variable is not None and variable not in fields:
        raise InputError(f"the model has no variable {variable!r}: choose from {', '.join(fields)}")
    name = variable or next(iter(fields))
    figure, ax = figure_and_axes(ax)
    _draw_pattern(ax, fields[name].sel(mode=mode), mode_title(model, mode), name if len(fields) > 1 else "")
    return figure


def components(model: PCA, modes: Sequence[int] | None = None) -> Figure:
    """Plot the patterns of several modes in a grid.

    Each is drawn as by `component`. A model of several variables gets a column for each of the first four.

    Parameters
    ----------
    model : PCA
        A fitted model.
    modes : sequence of int, optional
        The modes to draw, counted from 1. The default is the first four.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If the model lacks one of the modes.

    Examples
    --------
    >>> import numpy as np
    >>> import xarray as xr
    >>> import streampca as sp
    >>> values = np.random.default_rng(0).normal(size=(40, 4, 6))
    >>> coords = {"lat": np.arange(0, 40, 10), "lon": np.arange(0, 60, 10)}
    >>> pca = sp.PCA(3).fit(xr.DataArray(values, coords, ("time", "lat", "lon")))
    >>> figure = sp.plot.components(pca, modes=[1, 3])
    """
    count = model.n_components_
    modes = check_modes(range(1, min(4, count) + 1) if modes is None else modes, count)
    grid = PatternGrid(model, modes)
    figure = new_figure(10, grid.height)
    grid.draw(figure)
    return figure


class PatternGrid:
    """A subplot for each of several modes and variables, laid out for a figure ten inches wide."""

    def __init__(self, model: PCA, modes: Sequence[int]) -> None:
        fields = dict(list(_fields(model).items())[:_MAX_VARIABLES])
        several = len(fields) > 1
        self.subplots = [
            (field.sel(mode=mode), mode_title(model, mode), name if several else "")
            for mode in modes
            for name, field in fields.items()
        ]
        wide = not several and _is_wide_map(self.subplots[0][0])
        if several or wide:
            self.columns = len(fields)
        else:
            self.columns = 3 if len(modes) == 3 else min(2, len(modes))
        self.rows = -(-len(self.subplots) // self.columns)
        self.height = (1.7 if wide else 2.7) * self.rows

    def draw(self, figure: Figure | SubFigure) -> None:
        for index, content in enumerate(self.subplots, 1):
            _draw_pattern(figure.add_subplot(self.rows, self.columns, index), *content)


def _is_wide_map(field: xr.DataArray) -> bool:
    """Whether a map is so much wider than high that it needs the figure's whole width."""
    x, y = _axis_coordinate(field, "longitude"), _axis_coordinate(field, "latitude")
    return x is not None and y is not None and bool(x.max() - x.min() > 4 * (y.max() - y.min()))


def _fields(model: PCA) -> dict[str, xr.DataArray]:
    """The components of each variable by name. The columns of a table count as one variable."""
    patterns = model.components()
    if isinstance(patterns, xr.DataArray):
        return {str(patterns.name): patterns}
    if all(field.ndim == 1 for field in patterns.values()):
        return {"components": patterns.to_dataarray("variable").transpose("mode", ...)}
    return {str(name): field for name, field in patterns.items()}


def _draw_pattern(ax: Axes, field: xr.DataArray, title: str, variable: str) -> None:
    """Draw one mode of one variable. Of dimensions beyond two, the first entry is drawn."""
    notes = [safe_text(variable)] if variable else []
    field = field.squeeze() if field.size > 1 else xr.DataArray(field.values.ravel(), dims="feature")
    longitude, latitude = _axis_coordinate(field, "longitude"), _axis_coordinate(field, "latitude")
    horizontal = {dim for axis in (longitude, latitude) if axis is not None for dim in axis.dims}
    for dim in sorted(field.dims, key=lambda dim: dim in horizontal)[:-2]:
        notes.append(safe_text(f"{dim}={field[dim].values[0]}"))
        field = field.isel({dim: 0})
    ax.set_title(", ".join([title, *notes]), loc="left", fontsize="medium")
    limit = float(np.nanmax(np.abs(field.values), initial=0)) or 1
    colours: dict[str, Any] = {"cmap": _COLORMAP, "vmin": -limit, "vmax": limit, "rasterized": True}
    named = field.ndim == 1 and field[field.dims[0]].dtype.kind not in "iuf"
    located = longitude is not None and latitude is not None
    if field.ndim == 1 and (not located or (named and field.size <= _MAX_BARS)):
        _draw_profile(ax, field)
        return
    x, y = (longitude, latitude) if located else (field[field.dims[1]], field[field.dims[0]])
    assert x is not None and y is not None
    if field.ndim == 2 and len({*x.dims, *y.dims}) == 1:  # Stations by level have no map.
        x, y = field[field.dims[1]], field[field.dims[0]]
    artist = _draw_map(ax, field, x, y, colours)
    ax.set(xlabel=axis_label(x), ylabel=axis_label(y))
    ax.figure.colorbar(artist, ax=ax, pad=0.015, fraction=0.05, aspect=12)


def _axis_coordinate(field: xr.DataArray, axis: str) -> xr.DataArray | None:
    """The numeric coordinate that holds the latitude or the longitude, if there is one."""
    found = (coord for name, coord in field.coords.items() if coord.ndim and is_axis(axis, name, coord.attrs))
    return next((coordinate for coordinate in found if coordinate.dtype.kind in "iuf"), None)


def _draw_profile(ax: Axes, field: xr.DataArray) -> None:
    """Draw a one-dimensional pattern as bars, or as a curve if it is long."""
    labels = field[field.dims[0]]
    if field.size <= _MAX_BARS:
        ax.bar(np.arange(field.size), field.values, color=np.where(field.values > 0, RED, BLUE).tolist())
        names = [
            safe_text(f"{value:.4g}" if isinstance(value, float) else value, 18) for value in labels.values
        ]
        slanted: dict[str, Any] = {
            "rotation": 60,
            "ha": "right",
            "rotation_mode": "anchor",
            "size": "x-small",
        }
        ax.set_xticks(np.arange(field.size), names, **(slanted if len("".join(names)) > 45 else {}))
    else:
        draw_series(ax, field, color=BLUE)
    ax.axhline(0, color=GREY, lw=0.6)
    ax.spines[["top", "right"]].set_visible(False)


def _draw_map(
    ax: Axes, field: xr.DataArray, x: xr.DataArray, y: xr.DataArray, colours: dict[str, Any]
) -> Collection:
    """Draw a regular grid as cells, a few stations as dots, and any other mesh by resampling it."""
    if field.ndim == 2 and x.ndim == y.ndim == 1:
        steps = {dim: slice(None, None, -(-size // _MAX_CELLS_PER_AXIS)) for dim, size in field.sizes.items()}
        field, x, y = (array.isel(steps, missing_dims="ignore") for array in (field, x, y))
        cells = field.transpose(*y.dims, *x.dims).values
        return ax.pcolormesh(_monotonic(x), _monotonic(y), cells, shading="nearest", **colours)
    xs, ys, values = _broadcast(x, field).ravel(), _broadcast(y, field).ravel(), field.values.ravel()
    if field.ndim == 1 and field.size <= _MAX_STATIONS:
        return ax.scatter(xs, ys, 40, values, edgecolors=GREY, lw=0.3, plotnonfinite=True, **colours)
    return ax.pcolormesh(*_resample(xs, ys, values), shading="nearest", **colours)


def _resample(longitude: Array, latitude: Array, values: Array) -> tuple[Array, Array, Array]:
    """Take the nearest value at each point of a regular grid, which has no seam or fold."""
    located = np.flatnonzero((np.abs(latitude) <= 90) & (np.abs(longitude) <= 720))
    located = located[:: -(-len(located) // _MAX_POINTS)]
    longitude, latitude, values = longitude[located], latitude[located], values[located]
    longitude = min(
        longitude,
        longitude % 360,
        (longitude + 180) % 360 - 180,
        key=lambda shifted: round(np.ptp(shifted), -1),
    )
    grid_x = np.linspace(longitude.min(), longitude.max(), 720)
    grid_y = np.linspace(latitude.min(), latitude.max(), 360)
    tree = KDTree(_on_sphere(longitude, latitude))
    spacing = tree.query(tree.data[:: 1 + len(values) // 2000], [min(5, len(values))])[0]
    max_distance = 1.2 * np.quantile(spacing, 0.95)
    nearest = tree.query(_on_sphere(*np.meshgrid(grid_x, grid_y)), distance_upper_bound=max_distance)[1]
    return grid_x, grid_y, np.append(values, np.nan)[nearest]


def _on_sphere(longitude: Array, latitude: Array) -> Array:
    """Unit vectors, whose distances do not depend on the date line or the poles."""
    east, north = np.deg2rad(longitude), np.deg2rad(latitude)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)


def _broadcast(axis: xr.DataArray, field: xr.DataArray) -> Array:
    return np.asarray(axis.broadcast_like(field).transpose(*field.dims), float)


def _monotonic(axis: xr.DataArray) -> Array:
    """The coordinate, with longitudes unwrapped, if it is monotonic; else the positions along it."""
    if axis.dtype.kind in "iuf":
        values = axis.values.astype(float)
        if is_axis("longitude", axis.name, axis.attrs):
            values = np.unwrap(values, period=360)
        if (np.diff(values) > 0).all() or (np.diff(values) < 0).all():
            return values
    return np.arange(axis.size)
