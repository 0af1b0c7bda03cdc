"""`regress`: maps of the regression of a field on an index, with their significance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from streampca.engine.progress import expect_reading, progress_job
from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.given import is_given
from streampca.layout.periods import Periods
from streampca.layout.timeline import Series
from streampca.models.first_data import open_first_data
from streampca.models.options import executor_for, is_number, require
from streampca.models.regression.index import read_index
from streampca.models.regression.lag import Lag
from streampca.models.regression.matching import Samples, matched
from streampca.models.regression.passes import GivenMeans, check_samples_fit, regression_maps
from streampca.preprocess import Design, SampleMetadata
from streampca.readers import read
from streampca.readers.filesystem import locate
from streampca.readers.source import format_names
from streampca.shared_settings import keeping_warning_filters
from streampca.stats.regression import Maps, Predictors, discoveries
from streampca.typing import Array, DataLike, PathLike, StorageOptions
from streampca.writers import check_output, write

_OPTIONS = {
    **dict.fromkeys(("variables", "dim", "sel", "months", "average", "climatology", "base_period")),
    "harmonics": None,
    "detrend": 0,
    "memory": None,
    "progress": None,
    "overwrite": False,
    "storage_options": None,
}
_LONG_NAMES = {
    "slope": "change in {} for one standard deviation of the index",
    "correlation": "correlation of {} with the index",
    "n_effective": "number of independent samples",
    "p_value": "two-sided p-value, allowing for serial correlation",
    "significant": "significant at the false discovery rate alpha",
}


@keeping_warning_filters()
def regress(
    data: DataLike,
    index: Any,
    *,
    lag: Any = 0,
    alpha: float = 0.05,
    out: PathLike | None = None,
    **preprocessing: Any,
) -> xr.Dataset | None:
    """Map the regression of a field on an index, in one pass and bounded memory.

    Each cell is regressed over the times at which both it and the index have a value. The p-values allow for
    serial correlation, and `significant` controls the false discovery rate over each map.

    Parameters
    ----------
    data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
        The field, in any form that `PCA.fit` takes but an iterator.
    index : path, xarray object, Series, DataFrame or array of shape (n_samples,) or (n_samples, n_indices)
        One time series or several, such as scores that `transform` has returned or written. It is matched to
        the data by time, and a bare array by position. Each series makes a map of its own.
    lag : int, str or timedelta, default 0
        How long the index leads: the field at time t is paired with the index at t - lag. A number of the
        data's steps, or a duration such as "10D", "3 months" or "1 year". It may be negative.
    alpha : float, default 0.05
        The expected share of false discoveries among a map's significant cells.
    out : str or path-like, optional
        Write the maps there instead of returning them. The suffix chooses the format: ".nc", ".zarr", ".csv"
        or ".parquet".
    **preprocessing : dict
        `variables`, `dim`, `sel`, `months`, `average`, `climatology`, `harmonics`, `base_period`, `detrend`,
        `memory` and `progress`, as in `PCA`; and `overwrite` and `storage_options`, as in `PCA.transform`.
        The index is averaged as the field is, and loses the same climatology, harmonics and trend.

    Returns
    -------
    xarray.Dataset or None
        On the field's grid: `slope`, in the field's units for one standard deviation of the index;
        `correlation`; `n_effective`; the two-sided `p_value`; and `significant`. Several indices add a
        leading dimension `mode`, and several variables a suffix, as in `slope_sst`. The coordinates
        `n_samples` and `index_std` count the matched samples and give that standard deviation. None if `out`
        is given.

    Raises
    ------
    InputError
        If the two have too few times in common, or it is unclear which times go together.

    See Also
    --------
    PCA.loadings : The same maps of the fitted field on its own scores, with no further pass.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> rng = np.random.default_rng(0)
    >>> index = rng.normal(size=200)
    >>> data = np.outer(index, [2, 0, -1]) + rng.normal(size=(200, 3))
    >>> maps = sp.regress(data, index)
    >>> maps["significant"].values.tolist()
    [True, False, True]
    >>> maps["slope"].values[[0, 2]].round().tolist()
    [2.0, -1.0]
    """
    return regress_on(data, index, None, lag=lag, alpha=alpha, out=out, **preprocessing)


def regress_on(
    data: DataLike,
    index: Any,
    index_variables: str | Sequence[str] | None,
    *,
    lag: Any,
    alpha: float,
    out: PathLike | None,
    **preprocessing: Any,
) -> xr.Dataset | None:
    """Do as `regress` does, with only these variables or columns of the index."""
    if unknown := preprocessing.keys() - _OPTIONS.keys():
        raise InputError(f"`regress` has no option {min(unknown)!r}: it takes {format_names(_OPTIONS)}")
    require("alpha", alpha, is_number(alpha) and 0 < alpha < 1, "a rate between 0 and 1, such as 0.05")
    if isinstance(data, Iterator):
        raise InputError("`regress` cannot take an iterator: give files or an array")
    options: dict[str, Any] = _OPTIONS | preprocessing
    storage: StorageOptions = options["storage_options"]
    lead = Lag.of(lag)
    with progress_job(options["progress"], "regress"):
        stored = read(data, options["variables"], dim=options["dim"], storage_options=storage)
        source, inputs, problem = open_first_data(options, stored, storage)
        series, selection, periods = Series.of(source), inputs.selection, None
        if selection and selection.average and series.timeline and series.timeline.calendar:
            periods = Periods(series.timeline.calendar, selection.average, selection.months)
        table = read_index(index, index_variables, source, series, storage)
        target = {"overwrite": options["overwrite"], "storage_options": storage}
        target["inputs"] = (*table.source.all_paths, *_climatology_paths(options["climatology"], storage))
        if out is not None:
            for each in (stored, table.source):
                check_output(out, source=each, **target)
        executor, design, given = executor_for(options, source), problem.design, None
        samples = inputs.time_settings.samples(source)
        if problem.given is not None:  # which is subtracted, and leaves its groups nothing to fit
            groups = np.zeros(source.n_samples, int) if samples.groups is None else samples.groups
            given, samples = GivenMeans(problem.given, groups), replace(samples, groups=None)
            design = replace(design, n_groups=0, n_members=1)
        check_samples_fit(
            source.n_samples, table.values.shape[1] + design.width - design.n_groups - 1, executor
        )
        values = matched(table, Samples(source, series, stored, periods), lead)
        modes, predictors = _predictors(values, design, samples, series)
        expect_reading(source, 1)
        maps = regression_maps(source, series.dim, predictors, modes, given, executor, inputs.layout.describe)
        result = _labelled(maps, inputs.layout, table.modes, alpha)
        result = _described(result, table.modes, modes, predictors).assign_attrs(
            alpha=alpha, lag=str(lag) if lead.months or lead.seconds else lead.steps
        )
        if out is None:
            return result
        write(result, out, source=stored, executor=executor.local(), **target)
    return None


def _climatology_paths(option: Any, storage: StorageOptions) -> list[str]:
    """The files of a given climatology, which no output may replace."""
    named = is_given(option) and not isinstance(option, xr.DataArray | xr.Dataset)
    return [file.name for file in locate([option], storage)] if named else []


def _predictors(
    values: Array, design: Design, samples: SampleMetadata, series: Series
) -> tuple[list[Array], list[Predictors]]:
    """Gather the indices that have values for the same samples, and prepare each such set."""
    sets: dict[bytes, list[int]] = {}
    for mode, column in enumerate(values.T):
        sets.setdefault(np.isnan(column).tobytes(), []).append(mode)
    predictors = []
    for modes in sets.values():
        used = ~np.isnan(values[:, modes[0]])
        own = samples.take(rows := np.flatnonzero(used))
        # The groups' constants are summed for each group, and so need no columns.
        groups = np.zeros(len(rows), int) if own.groups is None else own.groups
        runs = [
            np.delete(run, slice(1, 1 + design.n_groups), axis=1) for _, run in design.runs(own, len(rows))
        ]
        columns = np.concatenate(runs) if runs else np.empty((0, 1))
        predictors.append(Predictors.of(used, values[:, modes][rows], groups, columns, series.ticks_of(rows)))
    return list(map(np.array, sets.values())), predictors


def _labelled(maps: Maps, layout: Layout, modes: Array | None, alpha: float) -> xr.Dataset:
    """Put the maps on the field's grids, and test each of them."""
    significant = np.zeros(maps.p_value.shape, bool)
    for columns in layout.column_slices:
        significant[:, columns] = [discoveries(p_values, alpha) for p_values in maps.p_value[:, columns]]
    variables = {}
    for name, values in (maps._asdict() | {"significant": significant}).items():
        fields = layout.unflatten(*((values[0], {}) if modes is None else (values, {"mode": modes})))
        for grid in layout.grids:
            field = fields[grid.name] if isinstance(fields, xr.Dataset) else fields
            field.attrs["long_name"] = _LONG_NAMES[name].format(grid.attrs.get("long_name", grid.name))
            if name == "slope" and "units" in grid.attrs:
                field.attrs["units"] = grid.attrs["units"]
            variables[name if len(layout.grids) == 1 else f"{name}_{grid.name}"] = field
    # A coordinate, such as the slope of the ground, gives way to a statistic of its name.
    taken = {*variables, "n_samples", "index_std"}
    return xr.Dataset(
        {
            key: field.rename({name: f"{name}_label" for name in taken & {*field.coords, *field.dims}})
            for key, field in variables.items()
        }
    )


def _described(
    result: xr.Dataset, labels: Array | None, modes: Sequence[Array], predictors: Sequence[Predictors]
) -> xr.Dataset:
    """Add the number of samples that each index was matched with, and its standard deviation there."""
    order = np.argsort(np.concatenate(modes))
    facts = {
        "n_samples": np.concatenate([np.full(len(own.std), own.noise.count) for own in predictors])[order],
        "index_std": np.concatenate([own.std for own in predictors])[order],
    }
    return result.assign_coords(
        {name: values[0] if labels is None else ("mode", values) for name, values in facts.items()}
    )
