"""Components as maps, curves or bars, whichever their features suit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from scipy.spatial import KDTree

from streampca.errors import InputError
from streampca.plot.series import draw_series
from streampca.plot.style import (
    BLUE,
    GREY,
    LAND,
    RED,
    axis_label,
    check_modes,
    mode_title,
    new_figure,
    panel,
    text,
)
from streampca.readers.conventions import is_axis
from streampca.typing import Array

if TYPE_CHECKING:
    from streampca.models import PCA

_MAX_BARS = 40
_MAX_CELLS_A_SIDE = 1000
_MAX_POINTS = 1_000_000
_MAX_STATIONS = 1000
_MAX_VARIABLES = 4
_SCALE = colormaps["RdBu_r"].with_extremes(bad=LAND)


def component(model: PCA, mode: int = 1, *, variable: str | None = None, ax: Axes | None = None) -> Figure:
    """One mode's pattern, of `variable` or else the first. Maps are grey where masked."""
    check_modes([mode], model.n_components_)
    fields = _fields(model)
    if variable is not None and variable not in fields:
        raise InputError(f"the model has no variable {variable!r}: choose from {', '.join(fields)}")
    name = variable or next(iter(fields))
    figure, ax = panel(ax)
    _draw(ax, fields[name].sel(mode=mode), mode_title(model, mode), name if len(fields) > 1 else "")
    return figure


def components(model: PCA, modes: Sequence[int] | None = None) -> Figure:
    """A grid of patterns: of the first four modes by default, and of the first four variables."""
    count = model.n_components_
    modes = check_modes(range(1, min(4, count) + 1) if modes is None else modes, count)
    grid = Patterns(model, modes)
    figure = new_figure(10, grid.height)
    grid.draw(figure)
    return figure


class Patterns:
    """The panels of several modes, laid out for a figure ten inches wide."""

    def __init__(self, model: PCA, modes: Sequence[int]) -> None:
        fields = dict(list(_fields(model).items())[:_MAX_VARIABLES])
        several = len(fields) > 1
        self.panels = [
            (field.sel(mode=mode), mode_title(model, mode), name if several else "")
            for mode in modes
            for name, field in fields.items()
        ]
        strip = not several and _is_strip(self.panels[0][0])
        self.columns = (
            len(fields) if several else 1 if strip else 3 if len(modes) == 3 else min(2, len(modes))
        )
        self.rows = -(-len(self.panels) // self.columns)
        self.height = (1.7 if strip else 2.7) * self.rows

    def draw(self, figure: Figure | SubFigure) -> None:
        for index, content in enumerate(self.panels, 1):
            _draw(figure.add_subplot(self.rows, self.columns, index), *content)


def _is_strip(field: xr.DataArray) -> bool:
    """Whether a map is so much wider than high that it wants the whole width."""
    x, y = _position(field, "longitude"), _position(field, "latitude")
    return x is not None and y is not None and bool(x.max() - x.min() > 4 * (y.max() - y.min()))


def _fields(model: PCA) -> dict[str, xr.DataArray]:
    patterns = model.components()
    if isinstance(patterns, xr.DataArray):
        return {str(patterns.name): patterns}
    if all(field.ndim == 1 for field in patterns.values()):
        return {"components": patterns.to_dataarray("variable").transpose("mode", ...)}
    return {str(name): field for name, field in patterns.items()}


def _draw(ax: Axes, field: xr.DataArray, title: str, variable: str) -> None:
    notes = [text(variable)] if variable else []
    field = field.squeeze() if field.size > 1 else xr.DataArray(field.values.ravel(), dims="feature")
    longitude, latitude = _position(field, "longitude"), _position(field, "latitude")
    horizontal = {dim for axis in (longitude, latitude) if axis is not None for dim in axis.dims}
    for dim in sorted(field.dims, key=lambda dim: dim in horizontal)[:-2]:
        notes.append(text(f"{dim}={field[dim].values[0]}"))
        field = field.isel({dim: 0})
    ax.set_title(", ".join([title, *notes]), loc="left", fontsize="medium")
    limit = float(np.nanmax(np.abs(field.values), initial=0)) or 1
    colours: dict[str, Any] = {"cmap": _SCALE, "vmin": -limit, "vmax": limit, "rasterized": True}
    named = field.ndim == 1 and field[field.dims[0]].dtype.kind not in "iuf"
    placed = longitude is not None and latitude is not None
    if field.ndim == 1 and (not placed or (named and field.size <= _MAX_BARS)):
        _draw_profile(ax, field)
        return
    x, y = (longitude, latitude) if placed else (field[field.dims[1]], field[field.dims[0]])
    assert x is not None and y is not None
    if field.ndim == 2 and len({*x.dims, *y.dims}) == 1:  # Stations by level have no map.
        x, y = field[field.dims[1]], field[field.dims[0]]
    artist = _draw_cells(ax, field, x, y, colours)
    ax.set(xlabel=axis_label(x), ylabel=axis_label(y))
    ax.figure.colorbar(artist, ax=ax, pad=0.015, fraction=0.05, aspect=12)


def _position(field: xr.DataArray, axis: str) -> xr.DataArray | None:
    found = (c for name, c in field.coords.items() if c.ndim and is_axis(axis, name, c.attrs))
    return next((coordinate for coordinate in found if coordinate.dtype.kind in "iuf"), None)


def _draw_profile(ax: Axes, field: xr.DataArray) -> None:
    labels = field[field.dims[0]]
    if field.size <= _MAX_BARS:
        ax.bar(np.arange(field.size), field.values, color=np.where(field.values > 0, RED, BLUE).tolist())
        names = [text(f"{value:.4g}" if isinstance(value, float) else value, 18) for value in labels.values]
        turned: dict[str, Any] = {"rotation": 60, "ha": "right", "rotation_mode": "anchor", "size": "x-small"}
        ax.set_xticks(np.arange(field.size), names, **(turned if len("".join(names)) > 45 else {}))
    else:
        draw_series(ax, field, color=BLUE)
    ax.axhline(0, color=GREY, lw=0.6)
    ax.spines[["top", "right"]].set_visible(False)


def _draw_cells(
    ax: Axes, field: xr.DataArray, x: xr.DataArray, y: xr.DataArray, colours: dict[str, Any]
) -> Any:
    if field.ndim == 2 and x.ndim == y.ndim == 1:
        steps = {dim: slice(None, None, -(-size // _MAX_CELLS_A_SIDE)) for dim, size in field.sizes.items()}
        field, x, y = (array.isel(steps, missing_dims="ignore") for array in (field, x, y))
        cells = field.transpose(*y.dims, *x.dims).values
        return ax.pcolormesh(_ordered(x), _ordered(y), cells, shading="nearest", **colours)
    across, up, values = _spread(x, field).ravel(), _spread(y, field).ravel(), field.values.ravel()
    if field.ndim == 1 and field.size <= _MAX_STATIONS:
        return ax.scatter(across, up, 40, values, edgecolors=GREY, lw=0.3, plotnonfinite=True, **colours)
    return ax.pcolormesh(*_resampled(across, up, values), shading="nearest", **colours)


def _resampled(longitude: Array, latitude: Array, values: Array) -> tuple[Array, Array, Array]:
    """The nearest value at each point of a regular grid, which suits any mesh and has no seam or fold."""
    placed = np.flatnonzero((np.abs(latitude) <= 90) & (np.abs(longitude) <= 720))
    placed = placed[:: -(-len(placed) // _MAX_POINTS)]
    longitude, latitude, values = longitude[placed], latitude[placed], values[placed]
    longitude = min(
        longitude, longitude % 360, (longitude + 180) % 360 - 180, key=lambda each: round(np.ptp(each), -1)
    )
    across = np.linspace(longitude.min(), longitude.max(), 720)
    up = np.linspace(latitude.min(), latitude.max(), 360)
    tree = KDTree(_on_sphere(longitude, latitude))
    spacing = tree.query(tree.data[:: 1 + len(values) // 2000], [min(5, len(values))])[0]
    reach = 1.2 * np.quantile(spacing, 0.95)
    nearest = tree.query(_on_sphere(*np.meshgrid(across, up)), distance_upper_bound=reach)[1]
    return across, up, np.append(values, np.nan)[nearest]


def _on_sphere(longitude: Array, latitude: Array) -> Array:
    east, north = np.deg2rad(longitude), np.deg2rad(latitude)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)


def _spread(axis: xr.DataArray, field: xr.DataArray) -> Array:
    return np.asarray(axis.broadcast_like(field).transpose(*field.dims), float)


def _ordered(axis: xr.DataArray) -> Array:
    """The coordinate if it runs one way, with longitudes carried across their seam, and else positions."""
    if axis.dtype.kind in "iuf":
        values = axis.values.astype(float)
        if is_axis("longitude", axis.name, axis.attrs):
            values = np.unwrap(values, period=360)
        if (np.diff(values) > 0).all() or (np.diff(values) < 0).all():
            return values
    return np.arange(axis.size)
