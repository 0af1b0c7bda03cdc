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

_GAPS = np.array([2.5, 10, 17, 26, 38, 54])  # points to a name; beyond the first, a line leads to it
_SIDES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1], [1, 1], [-1, 1], [1, -1], [-1, -1]])
_DIRECTIONS = _SIDES / np.hypot(*_SIDES.T)[:, None]
_MAX_OBSTACLES, _LINE_POINTS = 2000, 12


class Names(Artist):
    """The names on one Axes. It places them just before each drawing, when the layout is known.

    Each name in turn takes the nearest free spot, and is hidden if there is none.
    """

    zorder = 2.5  # drawn before the text that it moves

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax = ax
        self._names: list[tuple[Annotation, Array, float]] = []
        self._obstacles = np.empty((0, 2))
        self.set_in_layout(False)
        ax.add_artist(self)

    def avoid(self, points: Array) -> None:
        """Keep names off these (n, 2) points, where there is a choice."""
        self._obstacles = np.concatenate([self._obstacles, points[:: len(points) // _MAX_OBSTACLES + 1]])

    def add(
        self, text: str, point: Array, *, outwards: bool = False, optional: bool = False, **style: Any
    ) -> None:
        """Name a point.

        `outwards` prefers the side away from the origin, as an arrow's tip does. An `optional` name is hidden
        unless it has a clear spot close by.
        """
        name = self._ax.annotate(
            text, tuple(point), (0, 0), textcoords="offset points", ha="center", va="center", **style
        )
        name.set_in_layout(False)
        costs = 1 - _DIRECTIONS @ point / np.hypot(*point) if outwards else np.arange(len(_SIDES)) / 20
        self._names.append((name, costs, 3 if optional else np.inf))

    def draw(self, renderer: RendererBase) -> None:
        unit, to_pixels = np.asarray(renderer.points_to_pixels(1.0)), self._ax.transData.transform
        frame, obstacles = self._ax.bbox.get_points() / unit, to_pixels(self._obstacles) / unit
        boxes, lines = np.empty((0, 4)), np.empty((0, _LINE_POINTS, 2))  # of the names that are placed
        named = to_pixels(np.array([name.xy for name, _, _ in self._names]).reshape(-1, 2)) / unit
        for number, (name, side_costs, highest_cost) in enumerate(self._names):
            name.set_visible(True)
            half = name.get_window_extent(renderer).size / unit / 2 + [1.5, 0.5]
            point = named[number]
            # For each spot: the line from the point, and the centre and half size of the name.
            leads = np.linspace(
                point, point + (_GAPS[:, None, None] * _DIRECTIONS).reshape(-1, 2), _LINE_POINTS, axis=1
            )
            centres = leads[:, -1] + np.tile(_SIDES, (len(_GAPS), 1)) * half
            spots = np.column_stack([centres, np.broadcast_to(half, centres.shape)])
            costs = (
                (np.arange(len(_GAPS))[:, None] + side_costs).ravel()
                + 3 * np.sqrt(_touching(spots, obstacles, 2).sum(axis=1).clip(max=4))
                + 6 * _touching(spots, lines.reshape(-1, 2), 0).any(axis=1)
                + 6
                * _touching(boxes, leads.reshape(-1, 2), 0).any(axis=0).reshape(len(spots), -1).any(axis=1)
                + 100 * ((centres - half < frame[0]) | (centres + half > frame[1])).any(axis=1)
            )
            # A name that lies nearer to another's point than to its own would be read as that one's.
            gaps = np.linalg.norm((np.abs(centres[:, None] - named) - half).clip(0), axis=2)
            costs += 1.5 * (gaps.min(axis=1) < gaps[:, number] - 0.5)
            costs[_touching(spots, boxes[:, :2], boxes[:, 2:]).any(axis=1)] = np.inf
            best = int(costs.argmin())
            name.set_visible(bool(costs[best] < highest_cost))
            if name.get_visible():
                name.xyann = tuple(centres[best] - point)
                boxes = np.vstack([boxes, spots[best]])
                lines = np.vstack([lines, leads[[best]]]) if best >= len(_SIDES) else lines
        segments = list(lines[:, [0, -1]] * unit)
        LineCollection(segments, colors="#888888", linewidths=0.5, figure=self._ax.figure).draw(renderer)


def _touching(boxes: Array, points: Array, margins: Array | float) -> Array:
    """Whether each box, as its centre and half size, comes within the margin of each point."""
    return np.asarray((np.abs(boxes[:, None, :2] - points) < boxes[:, None, 2:] + margins).all(axis=2))
