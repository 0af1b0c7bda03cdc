"""The plot of the modes of two fields, side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr
from matplotlib.figure import Figure

from streampca.plot.common import check_model, check_modes, new_figure
from streampca.plot.panels import MapOptions, PanelGrid, panels_of
from streampca.plot.patterns import units_label

if TYPE_CHECKING:
    from streampca.models.coupled.estimator import CoupledModel

_MAX_MODES, _MAX_VARIABLES = 3, 2


def coupled(
    model: CoupledModel,
    modes: Sequence[int] | None = None,
    *,
    which: str = "homogeneous",
    kind: str = "correlation",
    projection: Any = None,
    coastlines: bool | str = False,
) -> Figure:
    """Plot the patterns of MCA or CCA: a row for each mode, with x on the left and y on the right.

    A field of several variables shows its first two.

    Parameters
    ----------
    model : MCA or CCA
        A fitted model.
    modes : sequence of int, optional
        The modes to draw, counted from 1. The default is the first three.
    which : {"homogeneous", "heterogeneous"}, default "homogeneous"
        As in the model's `patterns`.
    kind : {"correlation", "covariance", "components"}, default "correlation"
        The `patterns` of that kind, or the `components`.
    projection, coastlines : optional
        As in `component`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> values = np.random.default_rng(0).normal(size=(100, 9))
    >>> figure = sp.plot.coupled(sp.MCA(2).fit(values[:, :5], values[:, 5:]))
    >>> len(figure.axes)
    4
    """
    check_model(model, fields=2)
    count, options = model.n_components_, MapOptions(projection, coastlines)
    modes = check_modes(range(1, min(_MAX_MODES, count) + 1) if modes is None else modes, count)
    both = model.components() if kind == "components" else model.patterns(which, kind)
    shares, correlations = model.squared_covariance_fraction_, model.correlations_
    titles = [f"Mode {mode} ({shares[mode - 1]:.1%}, r = {correlations[mode - 1]:.2f})" for mode in modes]
    columns = []
    for side, patterns, own in zip("xy", both, model._coupled.fields, strict=True):
        fields = (
            patterns.items() if isinstance(patterns, xr.Dataset) else [(own.layout.variables[0], patterns)]
        )
        for name, field in list(fields)[:_MAX_VARIABLES]:
            label = units_label(field) if kind == "covariance" else kind.removesuffix("s")
            note = side if name in ("data", side) else f"{side}: {name}"
            columns.append(panels_of(field.sel(mode=modes), titles, label, options, note))
    panels = [panel for row in zip(*columns, strict=True) for panel in row]
    grid = PanelGrid(panels, options, len(columns))
    # The layout that closes up a grid of like maps leaves wide margins around maps of two shapes.
    grid.draw(figure := new_figure(grid.width, grid.height))
    return figure
