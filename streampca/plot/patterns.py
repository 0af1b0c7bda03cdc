"""Plots of components and of regression maps, as maps, curves or bars according to their features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from streampca.errors import InputError
from streampca.models import PCA
from streampca.models.base import BaseEstimator
from streampca.models.complex_modes import ComplexModel
from streampca.plot.common import check_model, check_modes, mode_title, safe_text
from streampca.plot.panels import SCALES, SIGNIFICANT, MapOptions, PanelGrid, panels_of
from streampca.readers.cf import is_grid_mapping

_MAX_VARIABLES = 4
_MAX_MODES = 4
_KINDS = ("covariance", "correlation", "components")


def component(
    model: BaseEstimator[Any],
    mode: int = 1,
    *,
    variable: str | None = None,
    kind: str | None = None,
    projection: Any = None,
    coastlines: bool | str = False,
    ax: Axes | None = None,
) -> Figure:
    """Plot the pattern of one mode.

    Features on a grid, on a mesh or at stations are drawn as a map on a symmetric colour scale, grey where
    masked. Up to 40 features along one axis are drawn as bars, and more as a curve. Of further dimensions,
    such as depth, the first entry is drawn and named in the title.

    Parameters
    ----------
    model : PCA
        A fitted model.
    mode : int, default 1
        The mode to draw, counted from 1.
    variable : str, optional
        The variable to draw, for a model of several. The default is the first.
    kind : {"covariance", "correlation", "components", "amplitude", "phase"}, optional
        The `loadings` of that kind, or the `components`, which have unit length. The default is
        "covariance", in the data's units, if the data has units and the model has loadings. Complex modes
        have only an "amplitude", the default, and a "phase".
    projection : str or cartopy.crs.Projection, optional
        The map projection, which needs the extra ``streampca[maps]``. "auto" suits it to the region. The
        other names are "plate-carree", "robinson", "mollweide", "equal-earth", "mercator", "orthographic",
        "lambert-conformal", "north-polar-stereo" and "south-polar-stereo". Each is centred on the data, or on
        a longitude that follows it, as in "robinson:-30". The default is plain axes, except for a polar grid.
    coastlines : bool or {"110m", "50m", "10m"}, default False
        Whether to draw coastlines, or their scale. They imply a projection. Cartopy downloads them once.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on, which may be cartopy's. The default is a new figure.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If the model has no such mode or variable, if a projection is asked for features that have no
        position, or if the coastlines cannot be had.

    Examples
    --------
    >>> import numpy as np
    >>> import xarray as xr
    >>> import streampca as sp
    >>> values = np.random.default_rng(0).normal(size=(40, 4, 6))
    >>> coords = {"lat": np.arange(0, 40, 10), "lon": np.arange(0, 60, 10)}
    >>> pca = sp.PCA(3).fit(xr.DataArray(values, coords, ("time", "lat", "lon")))
    >>> figure = sp.plot.component(pca, mode=2)
    >>> figure.savefig("mode2.png")
    """
    check_model(model)
    check_modes([mode], model.n_components_)
    options = MapOptions(projection, coastlines, ax)
    fields = _fields(model, kind)
    if variable == "components" and len(fields) == 1:  # the name that `components()` gives a lone variable
        variable = None
    if variable is not None and variable not in fields:
        raise InputError(f"the model has no variable {variable!r}: choose from {', '.join(fields)}")
    name = variable or next(iter(fields))
    field, label = fields[name]
    titles, note = [mode_title(model, mode)], name if len(fields) > 1 else ""
    return PanelGrid(panels_of(field.sel(mode=[mode]), titles, label, options, note), options).figure()


def components(
    model: BaseEstimator[Any],
    modes: Sequence[int] | None = None,
    *,
    kind: str | None = None,
    projection: Any = None,
    coastlines: bool | str = False,
) -> Figure:
    """Plot the patterns of several modes in a grid.

    Each is drawn as by `component`. A model of several variables gets a column for each of the first four.
    Complex modes get two: their amplitude and their phase.

    Parameters
    ----------
    model : PCA
        A fitted model.
    modes : sequence of int, optional
        The modes to draw, counted from 1. The default is the first four.
    kind, projection, coastlines : optional
        As in `component`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If the model lacks one of the modes.

    Examples
    --------
    >>> import numpy as np
    >>> import xarray as xr
    >>> import streampca as sp
    >>> values = np.random.default_rng(0).normal(size=(40, 4, 6))
    >>> coords = {"lat": np.arange(0, 40, 10), "lon": np.arange(0, 60, 10)}
    >>> pca = sp.PCA(3).fit(xr.DataArray(values, coords, ("time", "lat", "lon")))
    >>> figure = sp.plot.components(pca, modes=[1, 3])
    """
    check_model(model)
    return pattern_grid(model, modes, kind, MapOptions(projection, coastlines)).figure()


def regression(
    result: xr.Dataset,
    mode: int | str | None = None,
    *,
    variable: str | None = None,
    kind: str = "slope",
    stipple: bool = True,
    projection: Any = None,
    coastlines: bool | str = False,
    ax: Axes | None = None,
) -> Figure:
    """Plot a regression or correlation map, stippled where it is significant.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `streampca.regress`, or a file of it that xarray has opened.
    mode : int or str, optional
        The mode to draw, for an index of several. The default is the first four, or with `ax` the first.
    variable : str, optional
        The variable to draw, for a field of several. The default is the first.
    kind : {"slope", "correlation"}, default "slope"
        The statistic to draw. The slope is in the field's units, for one standard deviation of the index.
    stipple : bool, default True
        Whether to put dots where `significant` is true.
    projection, coastlines, ax : optional
        As in `component`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that holds the drawing.

    Raises
    ------
    InputError
        If `result` is not a regression, or has no such mode or variable.

    Examples
    --------
    >>> import numpy as np
    >>> import xarray as xr
    >>> import streampca as sp
    >>> coords = {"lat": np.arange(0, 40, 10), "lon": np.arange(0, 60, 10)}
    >>> slope = xr.DataArray(np.random.default_rng(0).normal(size=(4, 6)), coords, attrs={"units": "K"})
    >>> figure = sp.plot.regression(xr.Dataset({"slope": slope, "significant": abs(slope) > 1}))
    """
    if kind not in ("slope", "correlation"):
        raise InputError(f"cannot draw the kind {kind!r} of a regression: choose slope or correlation")
    names = list(map(str, result.data_vars)) if isinstance(result, xr.Dataset) else []
    suffixes = [name.removeprefix(kind) for name in names if name.startswith(kind)]
    suffixes = [suffix for suffix in suffixes if f"significant{suffix}" in names]
    if not suffixes:
        raise InputError(f"a regression map needs the result of regress, with `{kind}` and `significant`")
    suffix = suffixes[0] if variable is None else f"_{variable}"
    if suffix not in suffixes:
        choices = ", ".join(each[1:] for each in suffixes)
        advice = f"choose from {choices}" if choices else "it has just one, which needs no name"
        raise InputError(f"the regression has no variable {variable!r}: {advice}")
    options = MapOptions(projection, coastlines, ax)
    result = result.set_coords([name for name in result.data_vars if is_grid_mapping(result[name].attrs)])
    field = result[kind + suffix]
    if stipple:  # A file may hold the flags as numbers, with gaps.
        field = field.assign_coords({SIGNIFICANT: result[f"significant{suffix}"].variable == 1})
    field = field.transpose("mode", ...) if "mode" in field.dims else field.expand_dims("mode")
    known = result["mode"].values.ravel().tolist() if "mode" in result.coords else None
    known = known or list(range(1, field.sizes["mode"] + 1))
    if mode is not None and mode not in known:
        raise InputError(f"cannot draw mode {mode!r}: the regression has {', '.join(map(str, known))}")
    modes = known[: _MAX_MODES if ax is None else 1] if mode is None else [mode]
    numbered = "mode" in result.coords or "mode" in result.dims
    titles = [_regression_title(kind, name if numbered else "the index", result.attrs) for name in modes]
    chosen = field.isel(mode=[known.index(name) for name in modes])
    label = units_label(field) if kind == "slope" else kind
    return PanelGrid(panels_of(chosen, titles, label, options, suffix[1:]), options).figure()


def _regression_title(kind: str, index: object, attrs: dict[Any, Any]) -> str:
    verb = "Regression on" if kind == "slope" else "Correlation with"
    lag = safe_text(attrs.get("lag", 0))
    name = safe_text(index if isinstance(index, str) else f"mode {index}")
    return f"{verb} {name}" + ("" if lag == "0" else f", lag {lag}")


def pattern_grid(
    model: BaseEstimator[Any], modes: Sequence[int] | None, kind: str | None, options: MapOptions
) -> PanelGrid:
    """A panel for each of these modes, by default the first few, and for each of the first few variables."""
    count = model.n_components_
    modes = check_modes(range(1, min(_MAX_MODES, count) + 1) if modes is None else modes, count)
    kinds = list(SCALES) if kind is None and isinstance(model, ComplexModel) else [kind]
    of_kinds = [_fields(model, kind) for kind in kinds]
    fields = [(name, found[name]) for name in of_kinds[0] for found in of_kinds][:_MAX_VARIABLES]
    titles = [mode_title(model, mode) for mode in modes]
    n_columns = len(fields) if len(fields) > 1 else None
    columns = [
        panels_of(field.sel(mode=modes), titles, label, options, name if len(of_kinds[0]) > 1 else "")
        for name, (field, label) in fields
    ]
    if (lagging := model._fitted.lagging) and n_columns is None and (only := fields[0][1])[0].ndim > 3:
        # Maps get a column for each of a few lags, with time running to the right.
        chosen = np.unique(np.linspace(0, len(lagging.lags) - 1, _MAX_VARIABLES).round().astype(int))[::-1]
        columns = [
            panels_of(
                only[0].sel(mode=modes, lag=lag),
                [f"{title}, lag {lag}" for title in titles],
                only[1],
                options,
            )
            for lag in np.array(lagging.lags)[chosen]
        ]
        n_columns = len(columns)
    panels = [panel for row in zip(*columns, strict=True) for panel in row]
    return PanelGrid(panels, options, n_columns)


def _fields(model: BaseEstimator[Any], kind: str | None) -> dict[str, tuple[xr.DataArray, str]]:
    """The patterns of each variable by name, with their scale's label. A table's columns are one variable."""
    kinds = tuple(SCALES) if (is_complex := isinstance(model, ComplexModel)) else _KINDS
    if kind is not None and kind not in kinds:
        raise InputError(f"cannot draw the kind {kind!r} of a model: choose from {', '.join(kinds)}")
    if not model._fitted.has_components:
        raise InputError(f"a {type(model).__name__} has no patterns to draw: plot its scores or its summary")
    kind = kind or (kinds[0] if is_complex else None)
    grids = (model._fitted.pattern_layout if isinstance(model, ComplexModel) else model._fitted.layout).grids
    units = {str(grid.attrs.get("units", "")).strip() for grid in grids}
    table = len(grids) > 1 and not any(grid.dims for grid in grids)
    mixed = table and len(units) > 1  # One axis cannot show several units.
    if not isinstance(model, PCA) and kind not in (None, "components", *SCALES):
        raise InputError(f"a {type(model).__name__} has no loadings: draw the kind 'components'")
    if kind is None:
        kind = "covariance" if any(units) and not mixed and isinstance(model, PCA) else "components"
    patterns = (
        model.loadings(kind) if isinstance(model, PCA) and kind != "components" else getattr(model, kind)()
    )
    if isinstance(patterns, xr.DataArray):
        fields = {grids[0].name: patterns}
    elif table:
        columns = patterns.to_dataarray("variable").transpose("mode", ...)
        fields = {"components": columns.assign_attrs(units="" if mixed else units.pop())}
    else:
        fields = {str(name): field for name, field in patterns.items()}
    labels = {"components": "component", "correlation": kind, **dict.fromkeys(SCALES, kind)}
    return {name: (field, labels.get(kind, units_label(field))) for name, field in fields.items()}


def units_label(field: xr.DataArray) -> str:
    """The units as a label. CF writes "1" for none."""
    units = safe_text(field.attrs.get("units", ""))
    return "" if units == "1" else units
