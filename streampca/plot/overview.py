"""Plots of a whole model: its scree plot, and a summary on one page."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from streampca.errors import InputError
from streampca.models import PCA
from streampca.models.base import BaseEstimator
from streampca.models.complex_modes import ComplexModel
from streampca.models.options import checked_count
from streampca.plot.common import (
    BLUE,
    GREY,
    ORANGE,
    Scores,
    check_model,
    figure_and_axes,
    has_shares,
    new_figure,
    read_scores,
)
from streampca.plot.panels import MapOptions
from streampca.plot.patterns import pattern_grid
from streampca.plot.samples import Column
from streampca.plot.scores import score_scatter, score_series

_RULES = ("kaiser", "elbow", "broken_stick", "parallel", "bic")


def scree(
    model: BaseEstimator[Any],
    *,
    modes: int | None = None,
    rules: Sequence[str] | None = None,
    n_effective: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot each mode's share of the variance, and the cumulative share.

    Kept modes are dark, with North's standard errors unless the model is derived from another. Dotted lines
    show how many modes each selection rule would keep.

    Parameters
    ----------
    model : PCA
        A fitted model.
    modes : int, optional
        How many modes to show. The default is a few more than were kept, and at most 30.
    rules : sequence of str, optional
        Rules of `PCA.select`. The default is those of "kaiser", "elbow", "broken_stick", "parallel" and
        "bic" that can answer for this model.
    n_effective : float, optional
        The number of independent samples, for the error bars, where neighbours are correlated.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If one of the given `rules` cannot answer for this model, or it is from `PCA.from_components`.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 2, 1, 1]
    >>> pca = sp.PCA(3).fit(data)
    >>> figure = sp.plot.scree(pca, rules=["parallel", "bic"])
    """
    check_model(model)
    if not has_shares(model):
        raise InputError(
            "a scree plot needs the total variance, which a model from `from_components` lacks: fit a model "
            "to data, or plot its `explained_variance_`"
        )
    modes = None if modes is None else checked_count("modes", modes)
    kept = model.n_components_
    system = model.eigensystem_
    total = system.total_variance or 1
    share = system.values[: modes or min(30, max(10, kept + 5))] / total
    choices = _choices(model, rules)
    figure, ax = figure_and_axes(ax)
    numbers = np.arange(1, len(share) + 1)
    colours = [BLUE if number <= kept else "#b5cde3" for number in numbers]
    ax.bar(numbers, share, color=colours, width=0.75, label="kept mode")
    if isinstance(model, PCA) and not model.derivation_:
        error = model.uncertainty("north", n_effective=n_effective)["standard_error"].values[: len(share)]
        error = error / total
        ax.errorbar(
            numbers[:kept], share[:kept], error, fmt="none", color="black", lw=1, label="standard error"
        )
    ax.plot(numbers, np.cumsum(share), ".-", color=ORANGE, lw=1.2, label="cumulative")
    for count in choices:
        ax.axvline(count + 0.5, color=GREY, lw=0.8, ls=":")
    if choices:
        lines = [f"{', '.join(names).replace('_', ' ')}: {count}" for count, names in sorted(choices.items())]
        ax.plot([], [], color=GREY, lw=0.8, ls=":", label="\n".join(lines))
    ax.set(xlabel="mode", ylabel="share of variance", xlim=(0.4, len(share) + 0.6), ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(fontsize="small", loc="center right", edgecolor="none", framealpha=0.9)
    return figure


def _choices(model: BaseEstimator[Any], rules: Sequence[str] | None) -> dict[int, list[str]]:
    """The rules that choose each number of modes. A default rule that cannot answer is left out."""
    choices: dict[int, list[str]] = {}
    if not isinstance(model, PCA):
        if rules:
            raise InputError(f"a {type(model).__name__} has no selection rules: leave out `rules`")
        return choices
    for rule in _RULES if rules is None else rules:
        try:
            count = model.select(rule)
        except InputError:
            if rules is not None:
                raise
        else:
            choices.setdefault(count, []).append(rule)
    return choices


def summary(
    model: BaseEstimator[Any],
    scores: Scores | None = None,
    *,
    color: Column | None = None,
    labels: Column | bool = False,
    kind: str | None = None,
    projection: Any = None,
    coastlines: bool | str = False,
) -> Figure:
    """Plot a model on one page: up to four patterns, the scree plot and, if given, the scores.

    A model from `PCA.from_components` has no scree plot, and a `KernelPCA` no patterns.

    Parameters
    ----------
    model : PCA
        A fitted model.
    scores : xarray.DataArray, pandas.DataFrame or array-like of shape (n_samples, n_components), optional
        The result of `transform`. The first two modes are drawn as a scatter plot, and three as series unless
        the samples are known by names. Of complex scores, only the real parts' series are drawn.
    color, labels : optional
        For the scatter plot, as in `score_scatter`. It has no names by default.
    kind, projection, coastlines : optional
        As in `component`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 2, 1, 1]
    >>> pca = sp.PCA(3).fit(data)
    >>> sp.plot.summary(pca, pca.transform(data)).savefig("summary.pdf")
    """
    check_model(model)
    k = model.n_components_
    scatters = k > 1 and not isinstance(model, ComplexModel)
    if (color is not None or labels is not False) and (scores is None or not scatters):
        raise InputError("`color` and `labels` are for the scatter plot, which needs the scores of two modes")
    scores = None if scores is None else read_scores(scores, range(1, min(k, 3) + 1))
    options = MapOptions(projection, coastlines)
    patterns = [pattern_grid(model, None, kind, options)] if model._fitted.has_components else []
    # Each row of panels under the patterns, with its height in inches and its panels' relative widths.
    middle: list[tuple[Callable[..., Figure], int]] = (
        [(partial(scree, model), 3)] if has_shares(model) else []
    )
    rows = [(3.2, middle)]
    if scores is not None:
        if scatters:
            middle.append(
                (partial(score_scatter, model, scores, color=color, labels=labels), 2 + (color is not None))
            )
        if not scatters or not _are_named(scores):
            rows.append((2.4, [(partial(score_series, scores), 1)]))
    rows = [row for row in rows if row[1]]
    heights = [*(grid.height for grid in patterns), *(height for height, _ in rows)]
    figure = new_figure(10, sum(heights) + 0.4)
    figure.suptitle(_headline(model))
    parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for grid in patterns:
        grid.draw(parts[0])
    for part, (_, panels) in zip(parts[len(patterns) :], rows, strict=True):
        axes = part.subplots(1, len(panels), width_ratios=[width for _, width in panels], squeeze=False)[0]
        for ax, (draw, _) in zip(axes, panels, strict=True):
            draw(ax=ax)
    return figure


def _are_named(scores: xr.DataArray) -> bool:
    """Whether the samples have names, as states do, which no line should join. Dates as text are none."""
    index = scores.indexes.get(scores.dims[0]) if scores.ndim == 2 else None
    return index is not None and index.inferred_type == "string" and not index.str.contains(r"\d").any()


def _headline(model: BaseEstimator[Any]) -> str:
    k, features = model.n_components_, f"{len(model._fitted.preprocessor.columns):,} features"
    modes = f"mode{'s' * (k > 1)}"
    text = f"{k} given {modes} of {features}"
    if has_shares(model):
        share = model.explained_variance_ratio_.sum()
        text = (
            f"{model.n_samples_seen_:,.0f} samples of {features}: {share:.1%} of the variance in {k} {modes}"
        )
    derivation = model.derivation_ if isinstance(model, PCA | ComplexModel) else ""
    return f"{text}, {derivation}" if derivation else text
