"""One pattern as a panel of a figure: a map, a curve or bars, with its colour bar and stippling."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from streampca.errors import InputError
from streampca.layout.labels import format_label
from streampca.plot.cells import (
    MAX_STATIONS,
    Mesh,
    axis_coordinate,
    centres,
    in_map_order,
    locate,
    mapped_axis,
)
from streampca.plot.common import (
    BLUE,
    GREY,
    MASKED,
    RED,
    draw_series,
    figure_and_axes,
    new_figure,
    safe_text,
    sample_positions,
)
from streampca.plot.views import PlainMap, Section, View, values_at
from streampca.readers.cf import is_level
from streampca.typing import Array

SIGNIFICANT = "streampca_significant"  # the boolean coordinate that marks the cells to stipple
_MAX_BARS = 40
_DOTS_PER_INCH = 12
_COLORMAP = colormaps["RdBu_r"].with_extremes(bad=MASKED)
# The colour scales of complex patterns, by the label of the panel.
SCALES: dict[str, dict[str, Any]] = {
    "amplitude": {"cmap": colormaps["viridis"].with_extremes(bad=MASKED), "vmin": 0},
    "phase": {"cmap": colormaps["twilight_shifted"].with_extremes(bad=MASKED), "vmin": -np.pi, "vmax": np.pi},
}


@dataclass(frozen=True)
class MapOptions:
    """What the user asked of the maps in a figure."""

    projection: Any = None
    coastlines: bool | str = False
    ax: Axes | None = None

    def __post_init__(self) -> None:
        if self.ax is None:
            return
        if not hasattr(self.ax, "projection") and (self.projection is not None or self.coastlines):
            raise InputError(
                "these axes have no projection: leave out `ax`, or make them with one, as in "
                "pyplot.axes(projection=cartopy.crs.Robinson())"
            )
        if self.projection is not None and self.projection != self.needed_projection:
            raise InputError("these axes have a projection already: leave out either `ax` or `projection`")

    @property
    def needed_projection(self) -> Any:
        """The projection that maps must have, or None if plain axes will do."""
        if self.ax is not None:
            return getattr(self.ax, "projection", None)
        return "auto" if self.projection is None and self.coastlines else self.projection


@dataclass(frozen=True)
class Panel:
    """A field of one or two dimensions, ready to draw. `label` goes beside its values' scale."""

    field: xr.DataArray
    title: str
    label: str
    view: View | None

    def draw(self, ax: Axes) -> None:
        ax.set_title(self.title, loc="left", fontsize="medium")
        values, significant = self.field.values, self.field.coords.get(SIGNIFICANT)
        if self.view is None:
            _draw_profile(ax, self.field, significant)
            ax.set_ylabel(self.label)
            return
        limit = float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1
        scale = {"cmap": _COLORMAP, "vmin": -limit, "vmax": limit} | SCALES.get(self.label, {})
        artist = self.view.draw(ax, values, scale)
        _add_colour_bar(ax, artist, self.label)
        if significant is not None:
            marked = significant.transpose(*self.field.dims).values
            _stipple(ax, self.view, np.where(marked, values / limit, np.nan))


def panels_of(
    field: xr.DataArray, titles: Sequence[str], label: str, options: MapOptions, variable: str = ""
) -> list[Panel]:
    """A panel for each entry along the first dimension. Of others beyond two, the first entry is drawn."""
    notes = [safe_text(variable)] if variable else []
    mode, *dims = field.dims
    field = field.squeeze([dim for dim in dims if field.sizes[dim] == 1])
    if field.ndim == 1:
        field = field.expand_dims("feature", -1)
    for dim in _further_dims(field, options):
        notes.append(safe_text(f"{dim}={format_label(field[dim].values[0])}"))
        field = field.isel({dim: 0})
    if is_level(last := field.dims[-1], field[last].attrs):  # The levels of a section lie above each other.
        field = field.transpose(mode, last, ...)
    field = in_map_order(field).compute()
    view = _view_of(field.isel({mode: 0}), options)
    return [
        Panel(field.isel({mode: index}), ", ".join(filter(None, [title, *notes])), label, view)
        for index, title in enumerate(titles)
    ]


def _further_dims(field: xr.DataArray, options: MapOptions) -> list[Hashable]:
    """The dimensions, after the first, that a panel has no room for. The horizontal ones are kept."""
    x, y = axis_coordinate(field, "longitude"), axis_coordinate(field, "latitude")
    if x is None and y is None:
        x, y = mapped_axis(field, "X"), mapped_axis(field, "Y")
    horizontal = {dim for axis in (x, y) if axis is not None for dim in axis.dims}
    dims = sorted(field.dims[1:], key=lambda dim: dim in horizontal)
    # A few stations are drawn against their levels, but a mesh is drawn as a map.
    points = x.size if x is not None and y is not None and len(horizontal) == 1 else 0
    return dims[:-1] if points > (MAX_STATIONS if options.needed_projection is None else 0) else dims[:-2]


def _view_of(field: xr.DataArray, options: MapOptions) -> View | None:
    """The view that suits a field, or None for bars or a curve."""
    projection = options.needed_projection
    named = field.ndim == 1 and field.size <= _MAX_BARS and field[field.dims[0]].dtype.kind not in "iuf"
    cells = None if named and projection is None else locate(field, by_grid_mapping=projection is not None)
    if cells is None:
        return Section(field) if field.ndim == 2 else None
    # Longitude and latitude as axes would smear a polar grid along the top of the map.
    polar = isinstance(cells, Mesh) and cells.box.is_polar and options.ax is None
    if projection is None and not (polar and find_spec("cartopy")):
        return PlainMap(cells)
    from streampca.plot.projections import ProjectedMap

    return ProjectedMap(cells, "auto" if projection is None else projection, options.coastlines)


class PanelGrid:
    """Panels in rows and columns, with the size in inches that they need. The width is at most ten."""

    def __init__(self, panels: Sequence[Panel], options: MapOptions, columns: int | None = None) -> None:
        views = [panel.view for panel in panels if panel.view is not None]
        if options.needed_projection is not None and all(view.projection is None for view in views):
            raise InputError(
                "cannot place these features on a map: they need coordinates of latitude and longitude, or "
                "x and y with a CF grid mapping. Draw them without a projection or coastlines"
            )
        self.panels, self.ax = panels, options.ax
        aspect = max((view.aspect for view in views if view.aspect), default=None)
        wide = aspect is not None and aspect < 0.25
        self.columns = columns or (1 if wide else 3 if len(panels) == 3 else min(2, len(panels)))
        self.rows = -(-len(panels) // self.columns)
        self.width: float = 10 if wide or self.columns > 1 else 7
        height = 4 if len(panels) == 1 else 2.7
        if aspect is not None:  # The margins hold the title, the ticks and the colour bar.
            across = min(self.width / self.columns - 1.6, (height + 0.3) / aspect)
            height = max(across * aspect + 0.65, 1.5)
            self.width = self.columns * (across + 1.6)
        self.height = height * self.rows

    def draw(self, figure: Figure | SubFigure) -> None:
        for index, panel in enumerate(self.panels, 1):
            projection = None if panel.view is None else panel.view.projection
            ax = figure.add_subplot(self.rows, self.columns, index, projection=projection)
            if panel.view is not None:
                panel.view.frame(ax)
            panel.draw(ax)

    def figure(self) -> Figure:
        """Draw on the user's axes, or else in a new figure."""
        if self.ax is None:
            self.draw(figure := new_figure(self.width, self.height, "compressed"))
            return figure
        self.panels[0].draw(self.ax)
        return figure_and_axes(self.ax)[0]


def _add_colour_bar(ax: Axes, artist: ScalarMappable, label: str) -> None:
    ax.apply_aspect()
    inches = ax.bbox.height / ax.figure.dpi
    # Ticks that changed with the bar's height would push the label out of the room that the layout gave it.
    ticks = MaxNLocator(8 if inches > 2.5 else 4, steps=[1, 2, 5, 10], symmetric=label != "amplitude")
    aspect = np.clip(inches / 0.12, 8, 25)
    bar = ax.figure.colorbar(artist, ax=ax, pad=0.025, fraction=0.06, aspect=aspect, label=label, ticks=ticks)
    bar.ax.set_axes_locator(partial(_beside, ax))


def _beside(ax: Axes, bar: Axes, renderer: object) -> Bbox:
    """The place of a colour bar that is as high as its map. Its aspect then sets its width."""
    parent = ax.get_position()
    return Bbox.from_bounds(bar.get_position(original=True).x0, parent.y0, 1, parent.height)


def _stipple(ax: Axes, view: View, shades: Array) -> None:
    """Put dots on the cells that have a shade, from -1 to 1. They are evenly spaced on the page."""
    if view.stations is not None:
        (x, y), size = view.stations, 5.0
    else:
        columns, rows = (max(round(side / ax.figure.dpi * _DOTS_PER_INCH), 2) for side in ax.bbox.size)
        x, y = np.meshgrid(centres(*ax.get_xlim(), 2 * columns), centres(*ax.get_ylim(), 2 * rows))
        staggered = np.indices(x.shape).sum(0) % 2 == 0
        x, y, size = x[staggered], y[staggered], 1.3
        shades = values_at(shades, view.find(x, y))
    marked = np.isfinite(shades)
    colours = np.where(np.abs(shades[marked]) > 0.75, "white", "black").tolist()
    ax.scatter(x[marked], y[marked], size, colours, lw=0, zorder=2.1, label="significant")


def _draw_profile(ax: Axes, field: xr.DataArray, significant: xr.DataArray | None) -> None:
    """Draw a one-dimensional pattern as bars, or as a curve if it is long."""
    labels = field[field.dims[0]]
    if field.size <= _MAX_BARS:
        positions = np.arange(field.size)
        ax.bar(positions, field.values, color=np.where(field.values > 0, RED, BLUE).tolist())
        names = [
            safe_text(f"{value:.4g}" if isinstance(value, float) else value, 18) for value in labels.values
        ]
        slanted: dict[str, Any] = {
            "rotation": 60,
            "ha": "right",
            "rotation_mode": "anchor",
            "size": "x-small",
        }
        ax.set_xticks(positions, names, **(slanted if len("".join(names)) > 45 else {}))
    else:
        draw_series(ax, field, color=BLUE)
        positions = sample_positions(ax, field)
    if significant is not None:
        marked = significant.values.ravel()
        ax.scatter(positions[marked], field.values[marked], 12, "black", lw=0, zorder=3, label="significant")
    ax.axhline(0, color=GREY, lw=0.6)
    ax.spines[["top", "right"]].set_visible(False)
