"""Longitudes and latitudes as places on a circle and on a sphere."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streampca.layout.labels import in_radians
from streampca.typing import Array


def in_degrees(angles: ArrayLike, attrs: Mapping[Any, Any]) -> Array:
    """A coordinate's values in float64 degrees."""
    values = np.asarray(angles, np.float64)
    return np.asarray(np.rad2deg(values)) if in_radians(attrs) else values


def unit_vectors(longitude: Array | float, latitude: Array | float) -> Array:
    """Points in degrees as vectors along a last axis, whose distances ignore the date line and the poles."""
    east, north = np.deg2rad(longitude), np.deg2rad(latitude)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)


def gaps_on_circle(degrees: Array) -> tuple[Array, Array]:
    """The distinct angles, ascending from 0 to 360, and the gap that follows each of them."""
    ordered = np.unique(degrees[np.isfinite(degrees)] % 360)
    return ordered, np.diff(ordered, append=ordered[:1] + 360)
