"""Reading an index, in any form that `transform` returns or writes, or that is usual for a time series."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError, infinite_value
from streampca.layout.labels import labels_along, sample_sizes
from streampca.layout.timeline import Series
from streampca.layout.times import find_time, in_calendar
from streampca.models.transforms.gaps import N_GAPS
from streampca.readers import Source, read
from streampca.readers.cf import named_as_time, time_dim
from streampca.readers.source import SeveralVariables, as_names, check_selection, format_names
from streampca.typing import Array, StorageOptions

_DATE_PARTS = ("year", "month", "day")
_MODE_COLUMN = re.compile(r"mode_(\d+)")


@dataclass(frozen=True, eq=False)
class IndexTable:
    """One index or several, in memory.

    Attributes
    ----------
    source : Source
        Its labels and its files.
    values : ndarray of shape (n_rows, n_indices)
    modes : ndarray of shape (n_indices,), or None
        The labels of the results' dimension `mode`. None for a single series, which gives them none.
    """

    source: Source
    values: Array
    modes: Array | None


def row_labels(source: Source, name: str) -> Array | None:
    """Each sample's value of a coordinate, or its position along a dimension that has none."""
    sizes = sample_sizes(source)
    labels = {} if source.labels is None else labels_along(source.labels, sizes)
    if name in labels and labels[name].dims:
        return labels[name].broadcast_flat(sizes)
    if name in sizes and source.labels is not None and name in source.labels.variables:
        return source.labels.variables[name].values  # keys that were too long to load on opening
    return row_positions(source, name) if name in sizes else None


def row_positions(source: Source, dim: str) -> Array:
    """Each sample's position along a sample dimension."""
    return np.asarray(np.indices(source.sample_shape)[source.sample_dims.index(dim)].ravel())


def _is_table(source: Source) -> bool:
    return source.labels is not None and source.fields[0].dims[1:] == ("feature",)


def _column_names(table: Source) -> set[Any]:
    assert table.labels is not None
    return set(table.labels["feature"].values.tolist())


def _as_readable(index: Any, field: Source) -> Any:
    """Give a series the axis for columns that the readers expect."""
    if isinstance(index, pd.Series):
        return index.to_frame("index")
    if isinstance(index, xr.DataArray | xr.Dataset | pd.DataFrame | Source) or hasattr(index, "__fspath__"):
        return index
    if (values := np.asanyarray(index)).dtype.kind in "USO" and values.size:
        return index
    values = np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else np.asarray(values)
    if len(shape := field.sample_shape) > 1 and values.shape[: len(shape)] == shape:
        values = values.reshape(field.n_samples, *values.shape[len(shape) :])
    if values.ndim not in (1, 2):
        raise InputError(
            f"the index has the shape {values.shape}: give (n_samples,) or (n_samples, n_indices)"
        )
    return values[:, None] if values.ndim == 1 else values


def _opened(
    index: Any, variables: str | Sequence[str] | None, field: Source, storage: StorageOptions
) -> Source:
    """Open an index with its time, and any of the field's sample dimensions, as its sample dimensions."""
    reader = partial(read, index, variables, storage_options=storage)
    if not isinstance(index, xr.DataArray | xr.Dataset):
        reader = partial(reader, duplicates="keep")  # members repeat a time, and matching refuses the rest
    try:
        source = reader(feature_dims=("mode",))
    except SeveralVariables as error:
        raise InputError(
            f"{str(error).removesuffix('variables=')}sp.open(path, name), or with --index-var"
        ) from None
    if variables is not None and _is_table(source):
        # Other columns may tell the time or the member. They may also be unreadable, and of no concern.
        with suppress(InputError):
            whole = _opened(index, None, field, storage)
            return whole if _column_names(source) <= _column_names(whole) else source
    if source.labels is None or _is_table(source):
        return source
    dims = source.fields[0].dims
    timed = time_dim(dims, source.labels.variables, source.labels.coords)
    wanted = tuple(dim for dim in dims if dim == timed or dim in field.sample_dims) or source.sample_dims
    return source if wanted == source.sample_dims else reader(dim=wanted)


def _label_columns(table: IndexTable, field: Source, wanted: Sequence[Any] | None) -> IndexTable:
    """Keep the `wanted` columns of a table, or all. Those that tell the time or the member become labels."""
    source, names = table.source, table.modes
    assert source.labels is not None and names is not None
    known = (*field.sample_dims, *_date_parts([*source.labels.coords, *names]), N_GAPS)
    labelling = np.array(
        [
            (name in known or named_as_time(name, {}, loosely=True)) and name not in (wanted or ())
            for name in names
        ]
    )
    if labelling.all():
        return table
    if not np.isfinite(table.values[:, labelling]).all():
        raise InputError(
            f"the index has gaps in {format_names(names[labelling])}: fill them, or drop those rows"
        )
    columns = {
        names[number]: column if ((column := table.values[:, number]) % 1).any() else column.astype(np.int64)
        for number in np.flatnonzero(labelling)
    }
    labels = source.labels.assign_coords(
        {name: (source.sample_dims, column) for name, column in columns.items()}
    )
    kept = [names.tolist().index(name) for name in wanted or names[~labelling]]
    return IndexTable(_dated(replace(source, labels=labels)), table.values[:, kept], names[kept])


def _date_parts(names: Iterable[Any]) -> list[Any]:
    """The names that stand for the year, the month and any day; or none, unless they give a month."""
    known = {str(name).lower(): name for name in names}
    return [known[part] for part in _DATE_PARTS if part in known] if {"year", "month"} <= {*known} else []


def _dated(source: Source) -> Source:
    """Make a table's time from its year, month and day, unless it has dates as well."""
    assert source.labels is not None
    parts, time = _date_parts(source.labels.coords), find_time(source)
    fields = [source.labels[part].values for part in parts]
    if not parts or (time and time.name not in parts) or any(part.dtype.kind not in "iu" for part in fields):
        return source
    dates = np.array(["{:04d}-{:02d}-{:02d}".format(*date, 15) for date in zip(*fields, strict=True)])
    return replace(source, labels=source.labels.assign_coords(time=(source.sample_dims, dates)))


def _loaded(source: Source) -> IndexTable:
    """Read the values, and name their columns."""
    # An area mean may keep its latitude and longitude, with length 1, as CDO's does.
    shapes = [
        [
            dim
            for dim, size in source.feature_sizes(variable).items()
            if size != 1 or dim in ("mode", "feature")
        ]
        for variable in source.fields
    ]
    if len(shapes[0]) > 1 or (len(shapes) > 1 and any(shapes)):
        others = dict.fromkeys(dim for shape in shapes for dim in shape)
        raise InputError(
            f"the index has the dimensions {format_names(others)} besides its samples, so it is a field: "
            "give a time series, or several along one dimension. The field comes first, and then the index"
        )
    check_selection(source, samples=True)
    columns = []
    for variable in source.fields:
        whole = np.asarray(variable.array[tuple(slice(0, size) for size in variable.array.shape)])
        axes = [variable.dims.index(dim) for dim in source.sample_dims]
        columns.append(np.moveaxis(whole, axes, range(len(axes))).reshape(source.n_samples, -1))
    values, modes = np.hstack(columns, dtype=float), None
    if len(shapes) > 1:
        modes = np.array([variable.name for variable in source.fields])
    elif source.labels is not None and shapes[0] and (dim := shapes[0][0]) in source.labels.indexes:
        modes = source.labels.indexes[dim].to_numpy()
    elif values.shape[1] > 1:
        modes = np.arange(1, values.shape[1] + 1)
    return IndexTable(source, values, modes)


def read_index(
    index: Any, variables: str | Sequence[str] | None, field: Source, series: Series, storage: StorageOptions
) -> IndexTable:
    """Read an index for a field, whose calendar and dimensions say what a table cannot."""
    table = _loaded(_opened(_as_readable(index, field), variables, field, storage))
    if _is_table(table.source) and table.modes is not None:
        table = _label_columns(table, field, as_names(variables, "variables"))
        calendar = series.timeline and series.timeline.calendar
        source = in_calendar(table.source, calendar.name if calendar else None)
        if find_time(source) is None:  # only one calendar has dates, such as 30 February, that others lack
            source = in_calendar(source, "360_day")
        table = IndexTable(source, table.values, _table_modes(np.asarray(table.modes), index))
    if np.isinf(table.values).any():
        raise infinite_value("the index")
    return table


def _table_modes(names: Array, index: Any) -> Array | None:
    """Number the columns that `transform` wrote. Any other single column is a single series."""
    numbers = [int(match[1]) for name in names if (match := _MODE_COLUMN.fullmatch(str(name)))]
    if len(numbers) == len(names):
        return np.array(numbers)
    return (
        names
        if len(names) > 1 or (isinstance(index, pd.DataFrame) and index.columns.name == "mode")
        else None
    )
