"""Drawing samples as points, coloured by group or by value, and with their names."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import cycle
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.dates import AutoDateFormatter, AutoDateLocator, date2num
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from streampca.errors import InputError
from streampca.layout.labels import Coordinate, format_label
from streampca.plot.common import BLUE, MASKED, safe_text
from streampca.plot.names import Names
from streampca.readers.source import format_names
from streampca.typing import Array

# The name of a label of the scores, or a value for each sample.
Column: TypeAlias = str | xr.DataArray | pd.Series | ArrayLike

_MAX_POINTS, _MAX_COLOURED_POINTS = 10_000, 50_000
_MAX_NAMES, _NAMED_BY_DEFAULT = 150, 60
_MAX_CODES = 10
# For a few groups, Okabe and Ito's colours, which suit colour-blind readers. Grey is kept for the rest.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#333333")
_MANY_COLOURS = [to_hex(colormaps["tab20"](i)) for i in (*range(0, 20, 2), *range(1, 20, 2)) if i // 2 != 7]
_PALE = ListedColormap(colormaps["Blues"](np.linspace(0.15, 0.65, 64)))  # on which arrows can be read
_MARKERS = "o^sDvP"
_MARGIN = 6  # font sizes from the axes to a key, which leaves room for a second scale


@dataclass(frozen=True, eq=False)
class Samples:
    """Points of shape (n, 2), with the value that colours each, and its name."""

    points: Array
    colours: pd.Series[Any] | None = None
    names: pd.Series[Any] | None = None

    @classmethod
    def of(cls, scores: xr.DataArray, color: Column | None, labels: Column | bool | None) -> Samples:
        """Take those samples that have scores, from scores of shape (*samples, 2)."""
        samples, points = scores.isel(mode=0, drop=True), scores.values.reshape(-1, 2)
        if labels is None or labels is True:
            labels = _own_names(samples, required=bool(labels))
        colours = None if color is None else _column(samples, color, "color")
        names = None if labels is False else _column(samples, labels, "labels")
        kept = np.isfinite(points).all(axis=1)
        return cls(points[kept], *(None if column is None else column[kept] for column in (colours, names)))

    def draw(self, ax: Axes, names: Names, *, arrows: bool = False) -> None:
        """Draw the points and their names. `arrows` leaves those legible, and room for their scale."""
        if self.colours is not None:
            _draw_coloured(ax, self.points, self.colours, arrows)
        elif len(self.points) <= _MAX_POINTS:
            ax.scatter(*self.points.T, color=BLUE, **_dots(len(self.points)))
        else:
            counts, x_edges, y_edges = np.histogram2d(self.points[:, 0], self.points[:, 1], 150)
            shown = np.ma.masked_equal(counts.T, 0)
            shades = _PALE if arrows else "viridis_r"
            mesh = ax.pcolormesh(x_edges, y_edges, shown, norm="log", cmap=shades, rasterized=True)
            ax.figure.colorbar(mesh, ax=ax, label="count", pad=0.02)
        names.avoid(self.points)
        if self.names is None or not len(self.points):
            return
        # The outermost come first, as they are the ones that a reader asks about.
        points = self.points / np.where((spread := self.points.std(axis=0)) > 0, spread, 1)
        rows = np.argsort(-np.hypot(*points.T), kind="stable")
        rows = rows[(self.names.notna() & (self.names != "")).to_numpy(bool)[rows]][:_MAX_NAMES]
        if few := len(rows) <= _NAMED_BY_DEFAULT:  # all should fit, so the most crowded choose first
            closeness = np.exp(-4 * np.linalg.norm(points[rows, None] - points[rows], axis=2)).sum(axis=1)
            rows = rows[np.argsort(-closeness, kind="stable")]
        for row in rows:
            names.add(
                _text(self.names.iloc[row]),
                self.points[row],
                optional=not few,
                color="#333333",
                size="x-small",
            )


def _own_names(samples: xr.DataArray, required: bool) -> Column | bool:
    """What names the samples. Unless it is `required`, that is only text, and only for a few."""
    if samples.ndim != 1:
        if required:
            raise InputError("samples along several dimensions have no one name: give `labels` a coordinate")
        return False
    own = samples[samples.dims[0]]
    if required:
        return own
    if samples.size <= _NAMED_BY_DEFAULT:
        for label in (own, *samples.coords.values()):
            index = pd.Index(np.ravel(label.values))
            if label.ndim and index.inferred_type == "string" and index.is_unique:
                return label
    return False


def _column(samples: xr.DataArray, given: Column | bool, option: str) -> pd.Series[Any]:
    """The value of an option for each sample, in the order of the flattened samples."""
    if isinstance(given, str):
        if given not in samples.coords:
            known = f"theirs are {format_names(samples.coords)}" if samples.coords else "they have none"
            raise InputError(
                f"the scores have no label {given!r} ({known}): give `{option}` the column itself, as in "
                f"table[{given!r}], or name it in the model's `labels`"
            )
        given = samples[given]
    if isinstance(given, xr.DataArray) and set(given.dims) <= set(samples.dims):
        for dim in given.dims:
            rows = _rows(given.indexes.get(dim), samples.indexes.get(dim), option)
            given = given.isel({dim: rows})
        if all(size == samples.sizes[dim] for dim, size in given.sizes.items()):
            if isinstance(given.data, pd.Categorical) and samples.ndim == 1:  # it keeps the groups' order
                return pd.Series(given.data, name=given.name)
            flat = Coordinate.of(given.variable).broadcast_flat({str(d): n for d, n in samples.sizes.items()})
            return pd.Series(flat, name=given.name)
    elif isinstance(given, pd.Series) and samples.ndim == 1:
        given = given.iloc[_rows(given.index.to_flat_index(), samples.indexes.get(samples.dims[0]), option)]
    if np.shape(given) not in (samples.shape, (samples.size,)):
        raise InputError(
            f"`{option}` has shape {np.shape(given)}, but the samples have {samples.shape}: give one value "
            "for each, or the name of a label of the scores"
        )
    name = getattr(given, "name", None)
    own = isinstance(given, pd.Series | pd.Categorical | list) and np.ndim(given) == 1
    return pd.Series(given if own else np.ravel(np.asarray(given)), name=name).reset_index(drop=True)


def _rows(own: pd.Index | None, wanted: pd.Index | None, option: str) -> Array | slice:
    """The rows of a column that belong to the samples: by label where both have one, else by position."""
    if own is None or wanted is None or own.equals(wanted):
        return slice(None)
    if own.is_unique and ((rows := own.get_indexer(wanted)) >= 0).all():
        return np.asarray(rows)
    raise InputError(
        f"`{option}` is indexed otherwise than the scores: give it their index, or pass its bare values"
    )


def _text(value: object) -> str:
    """A group's or a sample's name. A file's whole numbers are read as floats."""
    if isinstance(value, pd.Timestamp):
        value = value.tz_localize(None).to_datetime64()
    whole = isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) < 1e16
    return safe_text(f"{value:.0f}" if whole else format_label(value), 30)


def _dots(count: int) -> dict[str, Any]:
    size, alpha = (22, 0.8) if count < 300 else (12, 0.6) if count < 1000 else (4, 0.6)
    return {"s": size, "alpha": alpha, "lw": 0, "rasterized": count > _MAX_POINTS}


def _is_scale(values: pd.Series[Any]) -> bool:
    """Whether the values are times or quantities. A few whole numbers are taken for codes of groups."""
    if values.dtype.kind not in "iuf":
        return bool(values.dtype.kind == "M")
    distinct = values.dropna().unique()
    return len(distinct) > _MAX_CODES or bool((distinct % 1 != 0).any())


def _draw_coloured(ax: Axes, points: Array, values: pd.Series[Any], arrows: bool) -> None:
    """Draw the points in the colours of their values, with a key."""
    title = "" if values.name is None else safe_text(values.name)
    if len(points) > _MAX_COLOURED_POINTS:
        note = f"a random {_MAX_COLOURED_POINTS:,} of {len(points):,} samples"
        ax.set_title(note, loc="left", fontsize="small")
        ax.update_datalim(points)
        chosen = np.random.default_rng(0).choice(len(points), _MAX_COLOURED_POINTS, replace=False)
        points, values = points[chosen], values.iloc[chosen]
    if _is_scale(values):
        _draw_scale(ax, points, values, title)
    else:
        _draw_groups(ax, points, values, title, arrows)


def _draw_scale(ax: Axes, points: Array, values: pd.Series[Any], title: str) -> None:
    style, dated = _dots(len(points)), values.dtype.kind == "M"
    if dated:
        numbers = date2num(values.dt.tz_localize(None).to_numpy())  # type: ignore[no-untyped-call]
    else:
        numbers = values.to_numpy(np.float64, na_value=np.nan)
    known = np.isfinite(numbers)
    if not known.all():
        ax.scatter(*points[~known].T, color=MASKED, **style)
    dots = ax.scatter(points[known, 0], points[known, 1], c=numbers[known], cmap="viridis", **style)
    bar = ax.figure.colorbar(dots, ax=ax, label=title, pad=0.02, shrink=0.8)
    if dated:
        bar.locator = AutoDateLocator()  # type: ignore[no-untyped-call]
        bar.formatter = AutoDateFormatter(bar.locator)  # type: ignore[no-untyped-call]


def _draw_groups(ax: Axes, points: Array, values: pd.Series[Any], title: str, arrows: bool) -> None:
    groups = pd.Categorical(values).remove_unused_categories()
    codes, style = np.asarray(groups.codes), _dots(len(points))
    sizes = np.bincount(codes[codes >= 0], minlength=len(groups.categories))
    shown = np.sort(np.argsort(-sizes, kind="stable")[: len(_MANY_COLOURS)])
    colours = _COLOURS if len(shown) <= len(_COLOURS) else _MANY_COLOURS
    entries = [
        (_text(groups.categories[code]), codes == code, colour, marker)
        for code, colour, marker in zip(shown, colours, cycle(_MARKERS))
    ]
    if rest := len(sizes) - len(shown):
        entries.append((f"{rest:,} more", (codes >= 0) & ~np.isin(codes, shown), MASKED, "o"))
    if (codes < 0).any():
        entries.append(("missing", codes < 0, MASKED, "X"))
    # Small groups are drawn last, so that large ones do not hide them.
    for text, rows, colour, marker in sorted(
        entries, key=lambda entry: (entry[2] != MASKED, -entry[1].sum())
    ):
        ax.scatter(*points[rows].T, color=colour, marker=marker, label=text, **style)
    ax.legend(
        [Line2D([], [], color=colour, marker=marker, ls="", mew=0) for _, _, colour, marker in entries],
        [text for text, *_ in entries],
        title=title,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        borderaxespad=_MARGIN if arrows else 0.5,
        alignment="left",
        fontsize="small",
        frameon=False,
    )
