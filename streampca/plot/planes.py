"""Samples and variables in the plane of two modes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from streampca.errors import InputError
from streampca.plot.style import BLUE, GREY, RED, check_modes, mode_title, panel, read_scores, text
from streampca.typing import Array

if TYPE_CHECKING:
    from streampca.models import PCA

_MAX_POINTS = 10_000
_MAX_ARROWS = 15
_CIRCLE = np.array([np.cos(np.linspace(0, 2 * np.pi, 200)), np.sin(np.linspace(0, 2 * np.pi, 200))])


def score_scatter(
    model: PCA, scores: Any, modes: tuple[int, int] = (1, 2), *, level: float = 0.95, ax: Axes | None = None
) -> Figure:
    """Two modes' scores, and the ellipse that holds `level` of Gaussian data like the fitted."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level}")
    figure, ax = _plane(model, modes, ax)
    _draw_points(ax, _points(scores, modes))
    correlation = model.score_correlation_[modes[0] - 1, modes[1] - 1]
    shear = np.array([[1, 0], [correlation, np.sqrt(1 - correlation**2)]])
    ellipse = _spread(model, modes)[:, None] * shear @ _CIRCLE * np.sqrt(-2 * np.log1p(-level))
    ax.plot(*ellipse, color=RED, lw=1.2, label=f"{100 * level:g}% ellipse")
    ax.legend(fontsize="small", frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98))
    return figure


def biplot(model: PCA, scores: Any, modes: tuple[int, int] = (1, 2), *, ax: Axes | None = None) -> Figure:
    """Scores of unit variance, with the 15 longest loadings as arrows on a common, arbitrary scale."""
    figure, ax = _plane(model, modes, ax)
    _draw_points(ax, _points(scores, modes) / _spread(model, modes))
    chosen = np.subtract(modes, 1)
    arrows = model.components_[chosen].T * np.sqrt(model.explained_variance_[chosen])
    _draw_arrows(ax, model, arrows * 2.5 / np.nanmax(np.hypot(*arrows.T)))
    ax.margins(0.15)
    ax.set_aspect("equal", adjustable="datalim")
    return figure


def correlation_circle(model: PCA, modes: tuple[int, int] = (1, 2), *, ax: Axes | None = None) -> Figure:
    """Each variable's correlation with two modes' scores. Of named variables, the 15 longest are arrows."""
    figure, ax = _plane(model, modes, ax)
    loadings = model.loadings("correlation").sel(mode=list(modes))
    fields = loadings.values() if isinstance(loadings, xr.Dataset) else [loadings]
    arrows = np.concatenate([field.values.reshape(2, -1) for field in fields], axis=1).T
    if len(arrows) > _MAX_ARROWS:
        _draw_points(ax, arrows)
    if len(arrows) <= _MAX_ARROWS or hasattr(model, "feature_names_in_"):
        _draw_arrows(ax, model, arrows)
    ax.plot(*_CIRCLE, color=GREY, lw=0.8)
    ax.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    return figure


def _plane(model: PCA, modes: tuple[int, int], ax: Axes | None) -> tuple[Figure, Axes]:
    numbers = check_modes(modes, model.n_components_)
    if len(numbers) != 2 or numbers[0] == numbers[1]:
        raise InputError(f"a plane needs two different modes, not {numbers}")
    figure, ax = panel(ax, 5.6, 5.2)
    ax.axhline(0, color="#cccccc", lw=0.6, zorder=0)
    ax.axvline(0, color="#cccccc", lw=0.6, zorder=0)
    ax.set(xlabel=mode_title(model, modes[0]), ylabel=mode_title(model, modes[1]))
    ax.spines[["top", "right"]].set_visible(False)
    return figure, ax


def _points(scores: Any, modes: tuple[int, int]) -> Array:
    return read_scores(scores, modes).values.reshape(-1, 2)


def _spread(model: PCA, modes: tuple[int, int]) -> Array:
    return np.ones(2) if model.whiten else np.sqrt(model.explained_variance_[np.subtract(modes, 1)])


def _draw_points(ax: Axes, points: Array) -> None:
    points = points[np.isfinite(points).all(1)]
    if len(points) <= _MAX_POINTS:
        ax.scatter(points[:, 0], points[:, 1], s=12 if len(points) < 1000 else 4, color=BLUE, alpha=0.6, lw=0)
        return
    counts, across, up = np.histogram2d(points[:, 0], points[:, 1], 150)
    shown = np.ma.masked_equal(counts.T, 0)
    mesh = ax.pcolormesh(across, up, shown, norm="log", cmap="viridis_r", rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="count", pad=0.02)


def _draw_arrows(ax: Axes, model: PCA, arrows: Array) -> None:
    lengths = np.nan_to_num(np.hypot(*arrows.T))
    layout = model._fitted.layout
    names = layout.feature_names()
    placed: list[Array] = []
    for feature in np.argsort(-lengths)[: min(_MAX_ARROWS, np.count_nonzero(lengths))]:
        tip = arrows[feature]
        ax.annotate("", tuple(tip), (0, 0), arrowprops={"arrowstyle": "->", "color": RED, "shrinkA": 0})
        ax.update_datalim([tip])
        # A name that would print over a longer arrow's name is left out.
        if any((np.abs(tip - other) < lengths.max() * np.array([0.45, 0.055])).all() for other in placed):
            continue
        placed.append(tip)
        ax.annotate(
            text(layout.describe(feature) if names is None else names[feature], 45),
            tuple(tip),
            tuple(3 * tip / lengths[feature]),
            textcoords="offset points",
            ha="left" if tip[0] > 0 else "right",
            va="center",
            color=RED,
            size="small",
        )
