"""Scores and control statistics along the samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from streampca.errors import InputError
from streampca.plot.style import BLUE, GREY, RED, axis_label, new_figure, panel, read_scores, text
from streampca.typing import Array

_BINS = 2000
_STATISTICS = {"t2": "Hotelling's T²", "q": "Q"}


def score_series(scores: Any, modes: Sequence[int] | None = None, *, ax: Axes | None = None) -> Figure:
    """The scores of `modes`, by default the first three, against time or position."""
    scores = read_scores(scores, modes)
    figure, ax = panel(ax, 8, 3.2)
    for index, mode in enumerate(scores["mode"].values):
        draw_series(ax, scores.sel(mode=mode), color=f"C{index}", label=f"mode {mode}")
    ax.axhline(0, color=GREY, lw=0.6, zorder=0)
    ax.set_ylabel("score")
    ax.legend(fontsize="small", frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 0.98))
    return figure


def control_chart(monitored: xr.Dataset, statistic: str | None = None, *, ax: Axes | None = None) -> Figure:
    """The result of `monitor`, with its limits and alarms. With `ax`, choose the statistic "t2" or "q"."""
    if statistic not in _STATISTICS and (statistic is not None or ax is not None):
        raise InputError("one panel shows one statistic: pass statistic='t2' or 'q'")
    if not isinstance(monitored, xr.Dataset) or "t2_limit" not in monitored:
        raise InputError("a control chart needs the result of monitor")
    names = [statistic] if statistic else list(_STATISTICS)
    axes = [panel(ax, 8, 3)[1]] if statistic else new_figure(8, 5).subplots(2, sharex=True)
    loaded = monitored[names].compute()
    for name, each in zip(names, axes, strict=True):
        where, highest = draw_series(each, loaded[name], color=BLUE)
        limit = float(monitored[f"{name}_limit"].max())
        if np.isfinite(limit):
            each.axhline(limit, color=RED, lw=1, ls="--")
            each.plot(where[highest > limit], highest[highest > limit], ".", color=RED, ms=5)
        alarms = f"{int((loaded[name] > limit).sum()):,} of {loaded[name].size:,} above the limit"
        each.set_title(alarms if np.isfinite(limit) else "no limit", loc="right", fontsize="small")
        each.set(ylabel=_STATISTICS[name], ylim=(0, None))
    if len(axes) > 1:
        axes[0].set_xlabel("")
    return panel(axes[0])[0]


def draw_series(ax: Axes, series: xr.DataArray, **style: Any) -> tuple[Array, Array]:
    """A line, or each bin's range where there are many points. Returns the places and tops drawn."""
    where, values = _places(ax, series), series.values.ravel()
    ax.spines[["top", "right"]].set_visible(False)
    if len(values) <= 2 * _BINS:
        ax.plot(where, values, lw=1, marker="." if len(values) < 30 else "", **style)
        return where, values
    starts = np.linspace(0, len(values), _BINS, endpoint=False, dtype=int)
    highest = np.fmax.reduceat(values, starts)
    ax.fill_between(where[starts], np.fmin.reduceat(values, starts), highest, lw=0.3, alpha=0.6, **style)
    return where[starts], highest


def _places(ax: Axes, series: xr.DataArray) -> Array:
    """Where the samples go, with the axis labelled to match."""
    ax.set_xlabel(text(", ".join(map(str, series.dims))))
    if series.ndim != 1 or not series.size:
        return np.arange(series.size)
    dim = series.dims[0]
    dated = dim not in series.coords and "valid_time" in series.coords and series["valid_time"].ndim
    coordinate = series["valid_time" if dated else dim]
    values = coordinate.values
    if all(hasattr(value, "calendar") for value in values):
        values = coordinate.dt.decimal_year.values
    if values.dtype.kind not in "iufM" or not (values[1:] > values[:-1]).all():
        return np.arange(series.size)
    if values.dtype.kind == "M":
        locator = AutoDateLocator()  # type: ignore[no-untyped-call]
        ax.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    elif coordinate.dtype.kind != "O":
        ax.set_xlabel(axis_label(coordinate))
    return values
