"""What the pictures share: colours, axes, titles and the reading of scores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from streampca.errors import InputError

if TYPE_CHECKING:
    from streampca.models import PCA

BLUE, RED, ORANGE, GREY, LAND = "#2166ac", "#b2182b", "#c9700a", "#555555", "#bdbdbd"


def new_figure(width: float, height: float) -> Figure:
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def panel(ax: Axes | None, width: float = 6.4, height: float = 4) -> tuple[Figure, Axes]:
    if ax is None:
        ax = new_figure(width, height).add_subplot()
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    return figure, ax


def text(label: object, longest: int = 40) -> str:
    """A user's label, short enough to fit, and with no dollar sign read as mathematics."""
    line = " ".join(str(label).split())
    return (line if len(line) <= longest else line[: longest - 1] + "…").replace("$", r"\$")


def axis_label(coordinate: xr.DataArray) -> str:
    units = str(coordinate.attrs.get("units", ""))
    units = {"degrees_north": "°N", "degrees_east": "°E"}.get(units, units)
    return text(coordinate.name) + (f" ({text(units)})" if units else "")


def mode_numbers(modes: Any) -> list[int]:
    """One mode or several, as a list."""
    numbers = list(modes) if isinstance(modes, Iterable) else [modes]
    if not numbers or not all(isinstance(mode, Integral) and not isinstance(mode, bool) for mode in numbers):
        raise InputError(f"cannot draw modes {modes!r}: give whole numbers, counted from 1")
    return numbers


def check_modes(modes: Any, count: int) -> list[int]:
    numbers = mode_numbers(modes)
    if not all(1 <= mode <= count for mode in numbers):
        raise InputError(f"cannot draw modes {numbers}: there are {count}, counted from 1")
    return numbers


def mode_title(model: PCA, mode: int) -> str:
    return f"Mode {mode} ({model.explained_variance_ratio_[mode - 1]:.1%})"


def read_scores(scores: Any, modes: Sequence[int] | None = None) -> xr.DataArray:
    """Whatever `transform` gave, as (*sample dims, mode) in memory. The default is the first three modes."""
    if isinstance(scores, xr.Dataset) and "scores" in scores:
        scores = scores["scores"]
    if not (isinstance(scores, xr.DataArray) and "mode" in scores.dims):
        if isinstance(scores, xr.Dataset) or np.ndim(scores) != 2:
            raise InputError("these are not scores: pass the result of transform")
        index = scores.index.to_flat_index() if isinstance(scores, pd.DataFrame) else None
        dim = str(getattr(index, "name", None) or "sample")
        scores = xr.DataArray(scores, None if index is None else {dim: np.asarray(index)}, (dim, "mode"))
    if "mode" not in scores.coords:
        scores = scores.assign_coords(mode=np.arange(1, scores.sizes["mode"] + 1))
    known = scores["mode"].values.tolist()
    modes = None if modes is None else mode_numbers(modes)
    if modes is not None and not set(modes) <= set(known):
        raise InputError(f"cannot draw modes {list(modes)}: the scores have {known[0]} to {known[-1]}")
    chosen: xr.DataArray = scores.sel(mode=known[:3] if modes is None else list(modes))
    return chosen.transpose(..., "mode").compute()
