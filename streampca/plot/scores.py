"""Plots of scores, loadings and control statistics: along the samples, or in the plane of two modes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from streampca.errors import InputError
from streampca.models import PCA
from streampca.models.base import BaseEstimator, LinearModel
from streampca.models.complex_modes import ComplexModel
from streampca.plot.common import (
    BLUE,
    GREY,
    RED,
    Scores,
    check_model,
    check_modes,
    draw_series,
    figure_and_axes,
    mode_title,
    new_figure,
    read_scores,
    safe_text,
    sample_positions,
)
from streampca.plot.names import Names
from streampca.plot.samples import Column, Samples
from streampca.typing import Array

_STATISTICS = {"t2": "Hotelling's T²", "q": "Q"}
_MAX_MARKS = 10_000
_FEW_ARROWS, _MAX_ARROWS = 8, 15
_LONGEST_ARROW, _LETTER = 2.5, 0.11  # in a biplot's units
_BACKING = {"facecolor": "white", "alpha": 0.7, "lw": 0, "pad": 0.5}
_CIRCLE = np.array([np.cos(np.linspace(0, 2 * np.pi, 200)), np.sin(np.linspace(0, 2 * np.pi, 200))])


# Along the samples


def score_series(scores: Scores, modes: Sequence[int] | None = None, *, ax: Axes | None = None) -> Figure:
    """Plot scores against time.

    The horizontal axis is the samples' coordinate, else their `valid_time`, else their position. A series of
    more than 4,000 samples shows its range in each of 2,000 bins, so that a single spike stays visible.

    Parameters
    ----------
    scores : xarray.DataArray, pandas.DataFrame or array-like of shape (n_samples, n_components)
        The result of `transform`. The modes that are drawn are loaded into memory.
    modes : sequence of int, optional
        The modes to draw, counted from 1. The default is the first three.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If `scores` lacks one of the modes.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 2, 1, 1]
    >>> pca = sp.PCA(3).fit(data)
    >>> figure = sp.plot.score_series(pca.transform(data), modes=[1, 2])
    """
    scores = read_scores(scores, modes)
    figure, ax = figure_and_axes(ax, 8, 3.2)
    for index, mode in enumerate(scores["mode"].values):
        draw_series(ax, scores.sel(mode=mode), color=f"C{index}", label=f"mode {mode}")
    ax.axhline(0, color=GREY, lw=0.6, zorder=0)
    ax.set_ylabel("score")
    ax.legend(fontsize="small", frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 0.98))
    return figure


def control_chart(monitored: xr.Dataset, statistic: str | None = None, *, ax: Axes | None = None) -> Figure:
    """Plot Hotelling's T² and the squared residual Q, with their control limits and alarms.

    Parameters
    ----------
    monitored : xarray.Dataset
        The result of `monitor`.
    statistic : {"t2", "q"}, optional
        The statistic to draw. The default is both, one above the other.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on, which needs a `statistic`. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If `monitored` is not a result of `monitor`, or `ax` comes without a `statistic`.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 2, 1, 1]
    >>> pca = sp.PCA(3).fit(data)
    >>> figure = sp.plot.control_chart(pca.monitor(data, alpha=0.01))
    >>> [ax.get_ylabel() for ax in figure.axes]
    ["Hotelling's T²", 'Q']
    """
    if statistic not in _STATISTICS and (statistic is not None or ax is not None):
        raise InputError("one panel shows one statistic: pass statistic='t2' or 'q'")
    if not isinstance(monitored, xr.Dataset) or "t2_limit" not in monitored:
        raise InputError("a control chart needs the result of monitor")
    names = [statistic] if statistic else list(_STATISTICS)
    axes = [figure_and_axes(ax, 8, 3)[1]] if statistic else new_figure(8, 5).subplots(2, sharex=True)
    loaded = monitored[[*names, *(f"{name}_limit" for name in names)]].compute()
    for name, subplot in zip(names, axes, strict=True):
        values, limit = loaded[name], loaded[f"{name}_limit"]
        draw_series(subplot, values, color=BLUE)
        if limit.ndim:  # gaps give each sample a limit of its own
            draw_series(subplot, limit, color=RED, ls="--")
        elif np.isfinite(limit):
            subplot.axhline(float(limit), color=RED, lw=1, ls="--")
        positions, unscored = sample_positions(subplot, values), values.isnull().values.ravel()
        above = np.flatnonzero((values > limit).values)
        if len(marked := _thinned(np.flatnonzero(unscored))):
            foot = subplot.get_xaxis_transform()
            subplot.plot(positions[marked], np.full(len(marked), 0.03), "x", color=RED, ms=4, transform=foot)
        subplot.plot(positions[_thinned(above)], values.values.ravel()[_thinned(above)], ".", color=RED, ms=5)
        title = f"{len(above):,} of {values.size:,} above the limit" if limit.notnull().any() else "no limit"
        title += f", {unscored.sum():,} not scored" * bool(unscored.any())
        subplot.set_title(title, loc="right", fontsize="small")
        subplot.set(ylabel=_STATISTICS[name], ylim=(0, None))
    if len(axes) > 1:
        axes[0].set_xlabel("")
    return figure_and_axes(axes[0])[0]


def _thinned(samples: Array) -> Array:
    """As many of the samples as can be marked, evenly spread."""
    return samples[:: 1 + len(samples) // _MAX_MARKS]


# In the plane of two modes


def score_scatter(
    model: BaseEstimator[Any],
    scores: Scores,
    modes: tuple[int, int] = (1, 2),
    *,
    color: Column | None = None,
    labels: Column | bool | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Figure:
    """Plot the scores of two modes against each other, with the model's Gaussian ellipse.

    More than 10,000 points of one colour are drawn as a histogram.

    Parameters
    ----------
    model : PCA
        A fitted model.
    scores : xarray.DataArray, pandas.DataFrame or array-like of shape (n_samples, n_components)
        The result of `transform`. The modes that are drawn are loaded into memory.
    modes : tuple of two int, default (1, 2)
        The modes on the horizontal and vertical axes, counted from 1.
    color : str or array-like of shape (n_samples,), optional
        What colours the points: the name of a column or coordinate of `scores`, or a value for each sample.
        Text, categories and up to ten whole numbers are groups. Other numbers and times get a colour bar.
    labels : str, bool or array-like of shape (n_samples,), optional
        What names the points, given as `color` is; True for their index. By default up to 60 samples show
        any names that they have. Where names do not all fit, the outermost are written.
    level : float, default 0.95
        The fraction of Gaussian data with the model's covariance that the ellipse holds.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If `modes` are not two different modes of the model, or `level` is not between 0 and 1.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 2, 1, 1]
    >>> pca = sp.PCA(3).fit(data)
    >>> figure = sp.plot.score_scatter(pca, pca.transform(data), modes=(1, 3), level=0.99)
    """
    check_model(model)
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level}")
    samples = _samples(model, scores, modes, color, labels)
    figure, ax = _plane_axes(model, modes, ax, large=samples.names is not None, key=color is not None)
    samples.draw(ax, names := Names(ax))
    correlation = model.score_correlation_[modes[0] - 1, modes[1] - 1] if isinstance(model, PCA) else 0.0
    shear = np.array([[1, 0], [correlation, np.sqrt(1 - correlation**2)]])
    ellipse = _score_std(model, modes)[:, None] * shear @ _CIRCLE * np.sqrt(-2 * np.log1p(-level))
    names.avoid(ellipse.T)
    outline = ax.plot(*ellipse, color=RED, lw=1.2, label=f"{100 * level:g}% ellipse")
    if (groups := ax.get_legend()) is not None:  # the next legend would take its place
        ax.add_artist(groups).set_clip_on(False)
    ax.legend(handles=outline, fontsize="small", frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98))
    return figure


def biplot(
    model: BaseEstimator[Any],
    scores: Scores,
    modes: tuple[int, int] = (1, 2),
    *,
    color: Column | None = None,
    labels: Column | bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot the scores and the loadings of two modes together.

    The scores are scaled to unit variance. The 15 longest loadings are drawn as arrows, whose scale is at
    the top and the right. For standardised data they are the features' correlations with the scores.

    Parameters
    ----------
    model : PCA
        A fitted model.
    scores : xarray.DataArray, pandas.DataFrame or array-like of shape (n_samples, n_components)
        The result of `transform`. The modes that are drawn are loaded into memory.
    modes : tuple of two int, default (1, 2)
        The modes on the horizontal and vertical axes, counted from 1.
    color : str or array-like of shape (n_samples,), optional
        What colours the points: the name of a column or coordinate of `scores`, or a value for each sample.
        Text, categories and up to ten whole numbers are groups. Other numbers and times get a colour bar.
    labels : str, bool or array-like of shape (n_samples,), optional
        What names the points, given as `color` is; True for their index. By default up to 60 samples show
        any names that they have. Where names do not all fit, the outermost are written.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If `modes` are not two different modes of the model.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import streampca as sp
    >>> values = np.random.default_rng(0).normal(size=(200, 3)).cumsum(axis=1)
    >>> table = pd.DataFrame(values, columns=["length", "width", "weight"])
    >>> pca = sp.PCA(2, standardize=True).fit(table)
    >>> figure = sp.plot.biplot(pca, pca.transform(table))
    """
    check_model(model)
    if not isinstance(model, LinearModel):
        raise InputError(f"a {type(model).__name__} has no loadings for a biplot: plot its scores alone")
    samples = _samples(model, scores, modes, color, labels)
    deviations, chosen = _score_std(model, modes), np.subtract(modes, 1)
    samples = replace(samples, points=samples.points / np.where(deviations > 0, deviations, 1))
    figure, ax = _plane_axes(model, modes, ax, large=samples.names is not None, key=color is not None)
    arrows = model.components_[chosen].T * np.sqrt(model.explained_variance_[chosen])
    stretch, names = _LONGEST_ARROW / (np.nanmax(np.hypot(*arrows.T)) or 1), Names(ax)
    _draw_arrows(ax, model, arrows * stretch, names)
    samples.draw(ax, names, arrows=True)
    scale = (lambda position: position / stretch, lambda loading: loading * stretch)
    top, right = ax.secondary_xaxis("top", functions=scale), ax.secondary_yaxis("right", functions=scale)
    for axis in (top.xaxis, right.yaxis):
        axis.set_label_text("loading", color=RED, size="small")
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axis.set_tick_params(colors=RED, labelsize="small")
    ax.margins(0.08)
    ax.set_aspect("equal", adjustable="datalim")
    return figure


def correlation_circle(
    model: BaseEstimator[Any], modes: tuple[int, int] = (1, 2), *, ax: Axes | None = None
) -> Figure:
    """Plot each feature's correlation with the scores of two modes, inside the unit circle.

    Up to 15 features are drawn as arrows. More are drawn as points, with arrows for the 15 longest if the
    features have names.

    Parameters
    ----------
    model : PCA
        A fitted model.
    modes : tuple of two int, default (1, 2)
        The modes on the horizontal and vertical axes, counted from 1.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If `modes` are not two different modes of the model.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import streampca as sp
    >>> values = np.random.default_rng(0).normal(size=(200, 3)).cumsum(axis=1)
    >>> table = pd.DataFrame(values, columns=["length", "width", "weight"])
    >>> pca = sp.PCA(2, standardize=True).fit(table)
    >>> figure = sp.plot.correlation_circle(pca)
    """
    check_model(model)
    if not isinstance(model, PCA):
        raise InputError(f"a {type(model).__name__} has no correlations to draw: fit a PCA")
    _check_plane(model, modes)
    figure, ax = _plane_axes(model, modes, ax, large=model.n_features_in_ > _FEW_ARROWS)
    names = Names(ax)
    loadings = model.loadings("correlation").sel(mode=list(modes))
    fields = loadings.values() if isinstance(loadings, xr.Dataset) else [loadings]
    arrows = np.concatenate([field.values.reshape(2, -1) for field in fields], axis=1).T
    if len(arrows) > _MAX_ARROWS:
        Samples(arrows[np.isfinite(arrows).all(axis=1)]).draw(ax, names)
    if len(arrows) <= _MAX_ARROWS or hasattr(model, "feature_names_in_"):
        _draw_arrows(ax, model, arrows, names)
    ax.plot(*_CIRCLE, color=GREY, lw=0.8)
    ax.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    return figure


def _check_plane(model: BaseEstimator[Any], modes: tuple[int, int]) -> None:
    numbers = check_modes(modes, model.n_components_)
    if len(numbers) != 2 or numbers[0] == numbers[1]:
        raise InputError(f"a plane needs two different modes, not {numbers}")


def _plane_axes(
    model: BaseEstimator[Any], modes: tuple[int, int], ax: Axes | None, *, large: bool, key: bool = False
) -> tuple[Figure, Axes]:
    """Axes for the plane of two modes, labelled and with lines through the origin."""
    figure, ax = figure_and_axes(ax, 5.6 + 1.8 * large + 1.2 * key, 5.2 + 1.8 * large)
    ax.axhline(0, color="#cccccc", lw=0.6, zorder=0)
    ax.axvline(0, color="#cccccc", lw=0.6, zorder=0)
    ax.set(xlabel=mode_title(model, modes[0]), ylabel=mode_title(model, modes[1]))
    ax.spines[["top", "right"]].set_visible(False)
    return figure, ax


def _samples(
    model: BaseEstimator[Any],
    scores: Scores,
    modes: tuple[int, int],
    color: Column | None,
    labels: Column | bool | None,
) -> Samples:
    if isinstance(model, ComplexModel):
        raise InputError(f"the scores of a {type(model).__name__} are complex: draw them as series")
    _check_plane(model, modes)
    return Samples.of(read_scores(scores, modes), color, labels)


def _score_std(model: BaseEstimator[Any], modes: tuple[int, int]) -> Array:
    """The standard deviations of two modes' scores."""
    return np.asarray(np.sqrt(model._fitted.score_variances[np.subtract(modes, 1)]))


def _draw_arrows(ax: Axes, model: BaseEstimator[Any], arrows: Array, names: Names) -> None:
    """Draw the longest of the features' (p, 2) arrows, with their names."""
    lengths = np.nan_to_num(np.hypot(*arrows.T))
    columns = model._fitted.layout.feature_names()
    for feature in np.argsort(-lengths)[: min(_MAX_ARROWS, np.count_nonzero(lengths))]:
        tip = arrows[feature]
        style = {"arrowstyle": "->", "color": RED, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", tuple(tip), (0, 0), arrowprops=style)
        names.avoid(np.linspace(0, 1, 30)[:, None] * tip)
        name = model._fitted.layout.describe(feature) if columns is None else columns[feature]
        text = safe_text(name, 45)
        ax.update_datalim([tip + tip / lengths[feature] * [_LETTER * min(len(text), 16), 2 * _LETTER]])
        names.add(text, tip, outwards=True, color=RED, size="small", bbox=_BACKING)
