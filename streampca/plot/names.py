"""Writing names beside points and arrows, so that none prints over another."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import LineCollection
from matplotlib.text import Annotation

from streampca.typing import Array

_GAPS = np.array([3.0, 9, 16, 25])  # points from a place to its name; beyond the first, a line joins them
_SIDES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1], [1, 1], [-1, 1], [1, -1], [-1, -1]])
_DIRECTIONS = _SIDES / np.hypot(*_SIDES.T)[:, None]
_MAX_OBSTACLES = 2000


class Names(Artist):
    """The names on one Axes. It places them just before each drawing, when the layout is known.

    Each name in turn takes the nearest free spot, and is hidden if there is none.
    """

    zorder = 2.5  # drawn before the text that it moves

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax = ax
        self._names: list[tuple[Annotation, Array]] = []
        self._obstacles = np.empty((0, 2))
        self.set_in_layout(False)
        ax.add_artist(self)

    def avoid(self, points: Array) -> None:
        """Keep names off these (n, 2) points, where there is a choice."""
        self._obstacles = np.concatenate([self._obstacles, points[:: len(points) // _MAX_OBSTACLES + 1]])

    def add(self, text: str, point: Array, *, outwards: bool = False, **style: Any) -> None:
        """Name a point. `outwards` prefers the side away from the origin, as an arrow's tip does."""
        name = self._ax.annotate(
            text, tuple(point), (0, 0), textcoords="offset points", ha="center", va="center", **style
        )
        name.set_in_layout(False)
        costs = 1 - _DIRECTIONS @ point / np.hypot(*point) if outwards else np.arange(len(_SIDES)) / 20
        self._names.append((name, costs))

    def draw(self, renderer: RendererBase) -> None:
        unit, to_pixels = np.asarray(renderer.points_to_pixels(1.0)), self._ax.transData.transform
        frame, obstacles = self._ax.bbox.get_points() / unit, to_pixels(self._obstacles) / unit
        taken, lines = np.empty((0, 4)), []  # the centre and half size of each name that is placed
        for name, side_costs in self._names:
            name.set_visible(True)
            half = name.get_window_extent(renderer).size / unit / 2 + [1, 0]
            point = to_pixels(name.xy) / unit
            near = (point + _GAPS[:, None, None] * _DIRECTIONS).reshape(-1, 2)
            centres = near + np.tile(_SIDES, (len(_GAPS), 1)) * half
            covered = (np.abs(centres[:, None] - obstacles) < half + 1.5).all(axis=2).sum(axis=1)
            costs = (np.arange(len(_GAPS))[:, None] + side_costs).ravel() + 2.5 * np.sqrt(covered)
            clashes = (np.abs(centres[:, None] - taken[:, :2]) < half + taken[:, 2:]).all(axis=2).any(axis=1)
            outside = ((centres - half < frame[0]) | (centres + half > frame[1])).any(axis=1)
            best = int(np.where(clashes, np.inf, costs + 100 * outside).argmin())
            if clashes[best]:
                name.set_visible(False)
                continue
            name.xyann = tuple(centres[best] - point)
            taken = np.vstack([taken, [*centres[best], *half]])
            if best >= len(_SIDES):
                lines.append(np.array([point, near[best]]) * unit)
        LineCollection(lines, colors="#999999", linewidths=0.5, figure=self._ax.figure).draw(renderer)
