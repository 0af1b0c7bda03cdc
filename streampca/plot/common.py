"""What the plots share: colours, figures, labels, checks of their arguments, and drawing a series."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from pandas.api.types import is_numeric_dtype

from streampca.errors import InputError
from streampca.models import POP
from streampca.models.base import BaseEstimator
from streampca.models.coupled.estimator import CoupledModel
from streampca.models.transforms.gaps import N_GAPS
from streampca.typing import Array

BLUE, RED, ORANGE, GREY, MASKED = "#2166ac", "#b2182b", "#c9700a", "#555555", "#bdbdbd"
_BINS = 2000  # of a series that has too many points to draw
_MODE_COLUMN = re.compile(r"(mode_|pc|\w*pca)?\d+", re.IGNORECASE)

Scores: TypeAlias = xr.DataArray | xr.Dataset | pd.DataFrame | ArrayLike


def new_figure(width: float, height: float, layout: str = "constrained") -> Figure:
    """A pyplot figure of this size in inches. pyplot is imported late, as it chooses a backend."""
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout=layout)


def figure_and_axes(ax: Axes | None, width: float = 6.4, height: float = 4) -> tuple[Figure, Axes]:
    """The given axes or those of a new figure, with the top-level figure that holds them."""
    if ax is None:
        ax = new_figure(width, height).add_subplot()
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    return figure, ax


def safe_text(label: object, max_length: int = 40) -> str:
    """A user's label, shortened to fit, and with no dollar sign read as mathematics."""
    line = " ".join(str(label).split())
    return (line if len(line) <= max_length else line[: max_length - 1] + "…").replace("$", r"\$")


def axis_label(coordinate: xr.DataArray) -> str:
    """A coordinate's name with its units."""
    units = str(coordinate.attrs.get("units", ""))
    units = {"degrees_north": "°N", "degrees_east": "°E"}.get(units, units)
    return safe_text(coordinate.name) + (f" ({safe_text(units)})" if units else "")


def check_model(model: object, fields: int = 1) -> None:
    """Refuse a first argument that is not a model of so many fields."""
    name = type(model).__name__
    if not isinstance(model, BaseEstimator):
        raise InputError(f"this plot takes a fitted model as its first argument, not a {name}")
    if isinstance(model, CoupledModel) and fields == 1:
        raise InputError(f"{name} has two fields: draw it with `coupled`")
    if not isinstance(model, CoupledModel) and fields == 2:
        raise InputError(f"a {name} has one field: draw it with `components`")


def _mode_numbers(modes: int | Iterable[int]) -> list[int]:
    """One mode or several, as a list."""
    numbers = list(modes) if isinstance(modes, Iterable) else [modes]
    if not numbers or not all(isinstance(mode, Integral) and not isinstance(mode, bool) for mode in numbers):
        raise InputError(f"cannot draw modes {modes!r}: give whole numbers, counted from 1")
    return numbers


def check_modes(modes: int | Iterable[int], count: int) -> list[int]:
    """The modes as a list, if a model with `count` modes has them all."""
    numbers = _mode_numbers(modes)
    if not all(1 <= mode <= count for mode in numbers):
        raise InputError(f"cannot draw modes {numbers}: there are {count}, counted from 1")
    return numbers


def mode_title(model: BaseEstimator[Any], mode: int) -> str:
    """A mode's number, with its share of the variance if that is known."""
    share = f" ({model.explained_variance_ratio_[mode - 1]:.1%})" if has_shares(model) else ""
    if isinstance(model, POP) and np.isfinite(period := model.periods()[mode - 1]):
        return f"Mode {mode}{share}, period {float(period):.3g} {safe_text(period.attrs.get('units', ''))}"
    return f"Mode {mode}{share}"


def has_shares(model: BaseEstimator[Any]) -> bool:
    """Whether the total variance is known, as it is unless the modes were given."""
    return not np.isnan(model.n_samples_seen_)


def read_scores(scores: Scores, modes: Sequence[int] | None = None) -> xr.DataArray:
    """Load these modes, by default the first three, from any result of `transform` as (*samples, mode).

    Of complex scores, that is the real part.
    """
    if isinstance(scores, xr.Dataset) and "scores" in scores:
        scores = scores["scores"]
    if hasattr(scores, "columns") and hasattr(scores, "to_pandas"):  # Polars and Arrow
        scores = scores.to_pandas()
    if isinstance(scores, pd.DataFrame):
        scores = _table_of_scores(scores)
    if not (isinstance(scores, xr.DataArray) and "mode" in scores.dims):
        if isinstance(scores, xr.Dataset) or np.ndim(scores) != 2:
            raise InputError("these are not scores: pass the result of transform")
        scores = xr.DataArray(scores, dims=("sample", "mode"))
    if "mode" not in scores.coords:
        scores = scores.assign_coords(mode=np.arange(1, scores.sizes["mode"] + 1))
    known = scores["mode"].values.tolist()
    modes = None if modes is None else _mode_numbers(modes)
    if modes is not None and not set(modes) <= set(known):
        raise InputError(f"cannot draw modes {list(modes)}: the scores have {known[0]} to {known[-1]}")
    chosen: xr.DataArray = scores.sel(mode=known[:3] if modes is None else list(modes))
    return (chosen.real if chosen.dtype.kind == "c" else chosen).transpose(..., "mode").compute()


def _table_of_scores(table: pd.DataFrame) -> xr.DataArray:
    """Label a table's columns of scores with its index and its other columns."""
    numeric = np.array([is_numeric_dtype(dtype) for dtype in table.dtypes], bool) & (table.columns != N_GAPS)
    named = numeric & np.array([bool(_MODE_COLUMN.fullmatch(str(name))) for name in table.columns], bool)
    is_mode = named if named.any() else numeric
    index = table.index.to_flat_index()
    dim = "sample" if index.name in (None, "mode") else str(index.name)
    levels = [name for name in table.index.names if name is not None and table.index.nlevels > 1]
    columns = [
        *((name, table.index.get_level_values(name)) for name in levels),
        *table.loc[:, ~is_mode].items(),
    ]
    coords: dict[str, Any] = {
        str(name): (dim, column.array if column.dtype == "category" else np.asarray(column))
        for name, column in columns
        if name != "mode"
    }
    coords[dim] = (dim, np.asarray(index))
    return xr.DataArray(table.loc[:, is_mode].to_numpy(), coords, (dim, "mode"))


def draw_series(ax: Axes, series: xr.DataArray, **style: Any) -> tuple[Array, Array]:
    """Draw a series as a line, or as each bin's range if it has many points.

    Returns the positions that were drawn, and the greatest value at each.
    """
    positions, values = sample_positions(ax, series), series.values.ravel()
    ax.spines[["top", "right"]].set_visible(False)
    if len(values) <= 2 * _BINS:
        ax.plot(positions, values, lw=1, marker="." if len(values) < 30 else "", **style)
        return positions, values
    starts = np.linspace(0, len(values), _BINS, endpoint=False, dtype=int)
    highest = np.fmax.reduceat(values, starts)
    ax.fill_between(positions[starts], np.fmin.reduceat(values, starts), highest, lw=0.3, alpha=0.6, **style)
    return positions[starts], highest


def sample_positions(ax: Axes, series: xr.DataArray) -> Array:
    """The horizontal position of each sample: its coordinate if that increases. Also labels the axis."""
    ax.set_xlabel(safe_text(", ".join(map(str, series.dims))))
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
