"""Maps in a projection, and their coastlines. Only this module needs cartopy."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from http.client import HTTPException
from typing import Any
from zipfile import BadZipFile

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap
from matplotlib.path import Path
from matplotlib.patheffects import withStroke

from streampca.errors import InputError, require
from streampca.plot.cells import Box, Cells, Stations, centres
from streampca.plot.common import GREY, MASKED
from streampca.plot.views import FLATTEST, View, degree_ticks, latitude_label, longitude_label, values_at
from streampca.typing import Array

cartopy = require("cartopy", "maps")
crs = require("cartopy.crs", "maps")
feature = require("cartopy.feature", "maps")

_DEGREES = crs.PlateCarree()
_PIXELS_PER_INCH = 250
_MAX_PIXELS = 2000  # along a side
_CENTRED = {"ha": "center", "va": "center"}
_SCALES = ("110m", "50m", "10m")


class ProjectedMap(View):
    """A map on cartopy's axes.

    Each pixel takes the colour of the cell under it. Unlike cells that are projected as polygons, that leaves
    no seam or streak at a pole, a fold or the edge of the map.
    """

    def __init__(self, cells: Cells, projection: object, coastlines: bool | str) -> None:
        self.cells, self.box = cells, cells.box
        self.projection = (
            projection if isinstance(projection, crs.Projection) else _named(projection, self.box)
        )
        if isinstance(self.projection, crs.NorthPolarStereo):
            self.box = replace(self.box, south=max(self.box.south, 0))
        elif isinstance(self.projection, crs.SouthPolarStereo):
            self.box = replace(self.box, north=min(self.box.north, 0))
        if self.box.height < 0:
            raise InputError("the data lies in the other hemisphere from this projection: choose 'auto'")
        self.coastlines = _coastlines(coastlines, self.box) if coastlines else None
        longitude, latitude = np.meshgrid(*self.box.lattice(240, 120))
        covered = cells.find(longitude, latitude) >= 0
        self._fills_box = covered.mean() > 0.95
        if isinstance(cells, Stations):
            self.stations = self._project(cells.longitude, cells.latitude)
        self.limits = self._limits(longitude, latitude, covered)
        self.aspect = float(np.ptp(self.limits[1]) / np.ptp(self.limits[0]))
        self._stretched = isinstance(self.projection, crs.PlateCarree) and self.aspect < FLATTEST
        self.aspect = FLATTEST if self._stretched else self.aspect
        self._raster: tuple[object, Array] | None = None

    def _project(self, longitude: Array, latitude: Array) -> Array:
        """The (2, n) positions on the axes, with NaN for a point that is out of sight."""
        points = self.projection.transform_points(_DEGREES, longitude.ravel(), latitude.ravel())[:, :2].T
        return np.where(np.isfinite(points).all(0), points, np.nan)

    def _outline(self) -> Array:
        """The positions of the box's edge. Around a pole, that is one parallel."""
        box = self.box
        # The meridian at the edge of a map could fall on either side of it.
        x, y = np.linspace(box.west + 1e-6, box.east - 1e-6, 181), np.linspace(box.south, box.north, 181)
        if box.circles_globe and isinstance(self.projection, crs.Stereographic):
            return self._project(x, np.full(181, min(box.south, box.north, key=abs)))
        longitude = np.concatenate([x, np.full(181, x[-1]), x[::-1], np.full(181, x[0])])
        return self._project(longitude, np.concatenate([np.full(181, y[0]), y, np.full(181, y[-1]), y[::-1]]))

    def _limits(self, longitude: Array, latitude: Array, covered: Array) -> Array:
        """The ranges of x and y that hold the cells, as the rows of an array."""
        if self.stations is not None:
            points, margin = self.stations, 0.08
        elif self._fills_box or not covered.any():
            points, margin = np.hstack([self._project(longitude, latitude), self._outline()]), 0
        else:
            points, margin = self._project(longitude[covered], latitude[covered]), 0.015
        whole = np.array([self.projection.x_limits, self.projection.y_limits], float)
        points = points[:, np.isfinite(points[0])]
        if points.size and isinstance(self.projection, crs.Orthographic) and self.box.circles_globe:
            return whole  # A square around a cap would cut the globe's outline.
        if points.size:
            pad = margin * (np.ptp(points, axis=1).max() or np.ptp(whole) / 20)
            low, high = np.clip([points.min(1) - pad, points.max(1) + pad], whole[:, 0], whole[:, 1])
            if (low < high).all():
                limits = np.column_stack([low, high])
                near_edge = np.abs(limits - whole) < 0.01 * (high - low)[:, None]
                return np.where(near_edge, whole, limits)
        raise InputError("the data lies outside this projection's map: choose the projection 'auto'")

    def frame(self, ax: Any) -> None:
        """Cut the axes to the region, as a fan or a disc where that is its shape, and add a graticule."""
        ax.set(xlim=self.limits[0], ylim=self.limits[1])
        if self._stretched:
            ax.set(aspect="auto", box_aspect=self.aspect)
        box, outline = self.box, self._outline()
        polar = isinstance(self.projection, crs.NorthPolarStereo | crs.SouthPolarStereo)
        conic = isinstance(self.projection, crs.LambertConformal) and not box.circles_globe
        cut = (polar or conic) and self._fills_box and np.isfinite(outline).all()
        if cut:
            ax.set_boundary(Path(np.vstack([outline.T, outline.T[:1]]), closed=True), ax.transData)
        meridians = np.array(degree_ticks(box.width, 7).tick_values(box.west, box.east))
        ticks = degree_ticks(box.height, 3 if self._stretched else 6 if box.height > 120 else 5)
        parallels = np.array(ticks.tick_values(box.south, box.north))
        parallels = parallels[np.abs(parallels) < 90]
        round_pole = polar and box.circles_globe
        sides: Any = "x" if round_pole else {"bottom": "x", "left": "y"}
        if cut and not round_pole:
            self._label_arc(ax, meridians)
            self._label_side(ax, parallels, box.west)
            sides = False
        elif isinstance(self.projection, crs.Orthographic | crs.Mollweide) and box.circles_globe:
            sides = False  # The meridians meet at the edge.
        elif isinstance(self.projection, crs.Robinson | crs.EqualEarth) and box.circles_globe:
            self._label_side(ax, parallels, self.projection.proj4_params["lon_0"] - 180)
            sides = {"bottom": "x"}
        lines = ax.gridlines(
            draw_labels=sides,
            xlocs=np.unique(180 - (180 - meridians) % 360),
            ylocs=parallels,
            x_inline=False,
            y_inline=False,
            rotate_labels=False,
            color=GREY,
            linewidth=0.3,
            alpha=0.6,
        )
        lines.xlabel_style = lines.ylabel_style = {"size": "small"}
        if round_pole:
            inner = parallels[np.abs(parallels - box.centre[1]) < 0.45 * box.height]
            for latitude, point in zip(inner, self._project(np.full(len(inner), 150), inner).T, strict=True):
                halo = [withStroke(linewidth=1.5, foreground="white")]
                ax.annotate(latitude_label(latitude), point, size="x-small", path_effects=halo, **_CENTRED)

    def _label_arc(self, ax: Any, meridians: Array) -> None:
        """Label the long arc of a fan."""
        box = self.box
        arc = min(box.south, box.north, key=abs)
        for x in meridians[(meridians >= box.west) & (meridians <= box.east)]:
            self._label_edge(ax, longitude_label(x), [x, x], [arc, arc + 0.01 * (box.centre[1] - arc)])

    def _label_side(self, ax: Any, parallels: Array, west: float) -> None:
        """Label the western side, leaving room for the title."""
        box = self.box
        for y in parallels[(parallels >= box.south) & (parallels <= box.north - 0.08 * box.height)]:
            self._label_edge(ax, latitude_label(y), [west + 1e-3, west + 0.01 * box.width], [y, y])

    def _label_edge(self, ax: Any, text: str, longitude: list[float], latitude: list[float]) -> None:
        """Write beside a point of the edge, away from a second one. Cartopy's labels need a straight edge."""
        edge, inside = self._project(np.array(longitude), np.array(latitude)).T
        offset = (edge - inside) / np.hypot(*(edge - inside)) * [19, 11]
        ax.annotate(
            text, edge, offset, textcoords="offset points", size="small", annotation_clip=False, **_CENTRED
        )

    def draw(self, ax: Any, values: Array, colours: dict[str, Any]) -> ScalarMappable:
        if self.coastlines is not None:
            ax.add_feature(self.coastlines, edgecolor="#222222", facecolor="none", linewidth=0.5)
        if ax.get_autoscale_on():
            ax.set(xlim=self.limits[0], ylim=self.limits[1])
        if self.stations is not None:
            return self._draw_stations(ax, values, colours)
        (left, right), (bottom, top) = self._window(ax)
        ax.apply_aspect()
        inches = ax.bbox.size / ax.figure.dpi
        columns, rows = np.clip(inches * _PIXELS_PER_INCH, 100, _MAX_PIXELS).astype(int)
        if self._raster is None or self._raster[0] != (left, right, bottom, top):
            pixels = np.meshgrid(centres(left, right, columns), centres(bottom, top, rows))
            self._raster = (left, right, bottom, top), self.find(*pixels)
        numbers = self._raster[1]
        image = values_at(values, numbers)
        show = partial(
            ax.imshow,
            extent=(left, right, bottom, top),
            transform=self.projection,
            origin="lower",
            aspect=ax.get_aspect(),
            interpolation="nearest",
        )
        # Masked cells are grey, but what lies outside the grid is left clear.
        if (masked := (numbers >= 0) & np.isnan(image)).any():
            show(np.ma.masked_equal(masked.view(np.uint8), 0), cmap=ListedColormap([MASKED]))
        clear = colours["cmap"].with_extremes(bad="none")
        artist: ScalarMappable = show(image, **colours | {"cmap": clear})
        return artist

    def _window(self, ax: Any) -> Array:
        """The part of the data's range that the axes show, or all of it if they show none."""
        shown = np.sort([ax.get_xlim(), ax.get_ylim()])
        window = np.clip(shown, self.limits[:, :1], self.limits[:, 1:])
        return np.asarray(window if (window[:, 0] < window[:, 1]).all() else shown)

    def find(self, x: Array, y: Array) -> Array:
        points = _DEGREES.transform_points(self.projection, x, y)
        points[~np.isfinite(points)] = np.nan
        return self.cells.find(points[..., 0], points[..., 1])


def _lambert(longitude: float, box: Box) -> Any:
    latitude = box.centre[1]
    if abs(latitude) < 5:
        raise InputError("a Lambert conformal map cannot be centred on the equator: choose 'plate-carree'")
    return crs.LambertConformal(
        longitude,
        latitude,
        standard_parallels=(latitude - box.height / 4, latitude + box.height / 4),
        cutoff=max(box.south - 30, -60) if latitude > 0 else min(box.north + 30, 60),
    )


_PROJECTIONS = {
    "plate-carree": lambda longitude, box: crs.PlateCarree(longitude),
    "robinson": lambda longitude, box: crs.Robinson(longitude),
    "mollweide": lambda longitude, box: crs.Mollweide(longitude),
    "equal-earth": lambda longitude, box: crs.EqualEarth(longitude),
    "mercator": lambda longitude, box: crs.Mercator(longitude),
    "orthographic": lambda longitude, box: crs.Orthographic(longitude, _middle_latitude(box)),
    "lambert-conformal": _lambert,
    "north-polar-stereo": lambda longitude, box: crs.NorthPolarStereo(longitude),
    "south-polar-stereo": lambda longitude, box: crs.SouthPolarStereo(longitude),
}


def _middle_latitude(box: Box) -> float:
    return float(np.copysign(90, box.centre[1])) if box.is_polar else box.centre[1]


def _named(text: object, box: Box) -> Any:
    """The projection for "NAME" or "NAME:LONGITUDE". Without a longitude, it is centred on the box."""
    given, colon, meridian = str(text).partition(":")
    # The names of cartopy's classes, such as PlateCarree, will do too.
    known = {name.replace("-", ""): name for name in ("auto", *_PROJECTIONS)}
    if (name := known.get(given.lower().replace("-", "").replace("_", ""))) is None:
        raise InputError(f"unknown projection {text!r}: choose from {', '.join(known.values())}")
    name = _suited_to(box) if name == "auto" else name
    longitude = box.centre[0]
    if box.circles_globe:
        longitude = 0 if "polar" in name or box.is_polar else 10 * round(longitude / 10)
    try:
        longitude = float(meridian) if colon else longitude
    except ValueError:
        longitude = np.nan
    if not abs(longitude) <= 720:
        raise InputError(f"{meridian!r} is not a central longitude: write degrees east, as in {name}:-30")
    return _PROJECTIONS[name](180 - (180 - longitude) % 360, box)  # type: ignore[no-untyped-call]


def _suited_to(box: Box) -> str:
    latitude = box.centre[1]
    if box.is_polar or (abs(latitude) >= 70 and box.width > 90):
        return "north-polar-stereo" if latitude > 0 else "south-polar-stereo"
    if box.circles_globe and box.height > 140:
        return "robinson"
    if max(box.width, box.height) < 10 and abs(latitude) < 70:
        return "mercator"
    if abs(latitude) >= 35 and box.width <= 180 and box.south * box.north > 0:
        return "lambert-conformal"
    return "plate-carree"


def _coastlines(scale: bool | str, box: Box) -> Any:
    """Natural Earth's coastlines. They are read now, as cartopy would wait until the figure is saved."""
    if scale is not True and scale not in _SCALES:
        raise InputError(f"cannot draw coastlines={scale!r}: give True, False or one of {', '.join(_SCALES)}")
    size = max(box.width, box.height)
    wanted = scale if isinstance(scale, str) else "110m" if size > 90 else "50m" if size > 12 else "10m"
    at_hand = [other for other in _SCALES[::-1] if scale is True and _is_on_disk(other)]
    for choice in (wanted, *at_hand):
        lines = feature.NaturalEarthFeature("physical", "coastline", choice)
        try:
            lines.geometries()
        except (OSError, HTTPException, BadZipFile, require("shapefile", "maps").ShapefileException) as error:
            reason = error
        else:
            return lines
    folder = os.path.join(cartopy.config["data_dir"], "shapefiles", "natural_earth", "physical")
    raise InputError(
        f"cartopy could neither read nor download the coastlines ({reason}): connect to the internet once, "
        f"or unpack Natural Earth's ne_{wanted}_coastline.zip into {folder}, or draw without coastlines"
    ) from reason


def _is_on_disk(scale: str) -> bool:
    downloader = cartopy.io.Downloader.from_config(("shapefiles", "natural_earth"))
    file = {"config": cartopy.config, "category": "physical", "name": "coastline", "resolution": scale}
    paths = downloader.pre_downloaded_path(file), downloader.target_path(file)
    return any(path is not None and path.exists() for path in paths)
