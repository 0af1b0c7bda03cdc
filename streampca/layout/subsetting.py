"""Selecting part of a source by its coordinates: by the option `sel`, or by the cells that a model has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.align import label_period, label_rounding, lookup
from streampca.layout.dates import among, within
from streampca.layout.features import Layout
from streampca.layout.labels import Coordinate, feature_labels, format_label, in_radians
from streampca.layout.times import as_index, find_time
from streampca.readers.cf import holds_dates, is_axis, is_identifier, is_level, is_position, unrepeated
from streampca.readers.source import Source, format_names
from streampca.readers.subset import mask_field, squeeze_field, take
from streampca.readers.times import dates_of
from streampca.typing import Array

_AXES = {"lat": "latitude", "latitude": "latitude", "lon": "longitude", "longitude": "longitude"}
_LISTED = 8  # values that a message lists, in place of their range


def _plain(value: Any) -> Any:
    """A label as a number or as text, which a model file can hold."""
    if isinstance(value, xr.DataArray | np.ndarray):
        value = np.asarray(value)[()]
    if isinstance(value, np.timedelta64):
        value = pd.Timedelta(value)
    if isinstance(value, np.number | np.str_ | np.bool_):
        value = value.item()
    return value if value is None or isinstance(value, str | int | float) else str(value)


def plain_criteria(sel: Any) -> dict[str, Any]:
    """Check the option `sel`, and convert it to values, lists, masks, and ranges with "start" and "stop"."""
    if not isinstance(sel, Mapping) or not all(isinstance(name, str) for name in sel):
        raise InputError(f"sel={sel!r} is not valid: give a dict, such as {{'lat': slice(20, 80)}}")
    criteria: dict[str, Any] = {}
    for name, wanted in sel.items():
        if isinstance(wanted, slice) and wanted.step is None:
            criteria[name] = {"start": _plain(wanted.start), "stop": _plain(wanted.stop)}
        elif wanted is None or isinstance(wanted, slice | Mapping | set | bool) or np.ndim(wanted) > 1:
            raise InputError(
                f"`sel` cannot select {name!r} by that: give a value, a list, a slice with no step, or a "
                "boolean mask along one dimension. To mask a map, give its cells a weight of zero"
            )
        elif not np.ndim(wanted):
            criteria[name] = _plain(wanted)
        elif np.asarray(wanted).dtype != bool:
            criteria[name] = [_plain(value) for value in np.asarray(wanted, _dtype_of(wanted))]
        elif isinstance(wanted, xr.DataArray | pd.Series) and (labels := _labels_of(wanted)) is not None:
            criteria[name] = [_plain(value) for value in labels[np.asarray(wanted)]]
        else:
            criteria[name] = np.array(wanted)
    return criteria


def _dtype_of(values: Any) -> Any:
    return object if isinstance(values, list | tuple) else None


def _labels_of(mask: xr.DataArray | pd.Series) -> Array | None:
    """The labels along a mask, by which it then selects from data in any order."""
    index = mask.index if isinstance(mask, pd.Series) else mask.indexes.get(mask.dims[0])
    plain = index is None or isinstance(index, pd.RangeIndex | pd.MultiIndex) or not index.is_unique
    return None if plain else np.asarray(index, object)


def criteria_as_option(criteria: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `plain_criteria`."""
    return {
        name: slice(wanted["start"], wanted["stop"]) if isinstance(wanted, dict) else wanted
        for name, wanted in criteria.items()
    }


def find_coordinate(source: Source, name: str) -> tuple[str, xr.Variable] | None:
    """The coordinate that a name stands for: its own, or the time, latitude, longitude or level."""
    labels = {} if source.labels is None else source.labels.variables
    time = find_time(source) if source.n_samples else None
    if time is not None and not time.error and name in (time.name, "time", *time.timestamps.dims):
        named_otherwise = name in labels and name != time.name and labels[name].dims != time.timestamps.dims
        if not named_otherwise and (name in (time.name, "time") or name not in labels):
            dates = dates_of(time.valid)
            return time.name, time.valid if dates is None else dates
    if name not in labels:
        found = [
            str(other)
            for other, label in labels.items()
            if set(label.dims) <= {dim for field in source.fields for dim in field.dims}
            and (
                is_axis(_AXES[name], other, label.attrs)
                if name in _AXES
                else name == "level" and is_level(other, label.attrs)
            )
        ]
        if len(found) != 1:
            return None
        (name,) = found
    label = labels[name]
    if label.ndim > 1 and 0 < len(set(label.dims) & set(source.sample_dims)) < label.ndim:
        step = unrepeated(name, label, source.sample_dims)  # as in WRF's files
        label = label if step is None else step
    return name, label


def _in_degrees(name: str, label: Coordinate) -> Coordinate:
    if not (in_radians(label.attrs) and is_position(name, label.attrs)):
        return label
    return replace(label, values=np.degrees(label.values), attrs={**label.attrs, "units": "degrees"})


def _in_range(name: str, label: Coordinate, start: Any, stop: Any) -> Array:
    values, period = label.values, label_period(name, label)
    if values.dtype.kind == "m" and all(isinstance(end, str | None) for end in (start, stop)):
        second = np.timedelta64(1, "s")
        values, start, stop = values / second, *(end and _duration(end) / second for end in (start, stop))
    if values.dtype.kind not in "fiu" or not all(isinstance(end, Real | None) for end in (start, stop)):
        raise InputError(
            f"`sel` cannot take {name!r} from {start!r} to {stop!r}, as it holds {_extent(label.values)}: "
            "give ends of that kind, or a list of values"
        )
    # A coordinate that went through float32 may lie just outside the end that names it.
    slack = label_rounding(values, period) if values.dtype.kind == "f" else 0
    steps = np.diff(np.unique(values[np.isfinite(values)])) if values.ndim == 1 else np.empty(0)
    slack = min(slack, steps.min(initial=np.inf) / 4)
    if period and start is not None and stop is not None:
        if start > stop and values.ndim == 1 and len(values) > 1 and (np.diff(values) < 0).all():
            start, stop = stop, start  # in the order of the coordinate, as xarray takes it
        width = period if stop - start >= period else (stop - start) % period
        return np.asarray((values.astype(float) - start + slack) % period <= width + 2 * slack)
    low, high = sorted((-np.inf if start is None else start, np.inf if stop is None else stop))
    return np.asarray((values >= np.float64(low - slack)) & (values <= np.float64(high + slack)))


def _duration(text: str) -> np.timedelta64:
    try:
        return np.timedelta64(pd.Timedelta(text).value, "ns")
    except ValueError:
        raise InputError(f"{text!r} in `sel` is not a duration: write it as 6h or 2D") from None


def _extent(values: Array) -> str:
    """Describe a coordinate's values for a message."""
    distinct = pd.unique(values[~pd.isna(values)].ravel())
    if len(distinct) <= _LISTED:
        return ", ".join(map(format_label, distinct)) or "no values"
    ends = (distinct.min(), distinct.max()) if distinct.dtype.kind in "fiuMm" else distinct[[0, -1]]
    return "values from {} to {}".format(*map(format_label, ends))


def _chosen(name: str, variable: xr.Variable, wanted: Any, *, complete: bool) -> Coordinate:
    """Mark the points of a coordinate that meet a criterion. If `complete`, each listed value must occur."""
    label = _in_degrees(name, Coordinate.of(variable))
    listed = wanted if isinstance(wanted, list) else [wanted]
    if holds_dates(variable):
        index = as_index(variable)
        marked = (
            within(index, wanted["start"], wanted["stop"])
            if isinstance(wanted, dict)
            else among(index, listed)
        )
        return Coordinate(label.dims, marked.reshape(variable.shape))
    if isinstance(wanted, dict):
        return Coordinate(label.dims, _in_range(name, label, wanted["start"], wanted["stop"]))
    if label.values.dtype.kind == "m":
        listed = [_duration(value) if isinstance(value, str) else value for value in listed]
    values = pd.Index(listed).unique().to_numpy()
    flat = replace(label, values=label.values.ravel(), levels=())
    found = lookup(name, flat, Coordinate((name,), values, label.attrs), ())
    if complete and len(absent := np.setdiff1d(np.arange(len(values)), found)):
        raise InputError(
            f"`sel` asks for {name}={format_label(values[absent[0]])}, but {name!r} holds "
            f"{_extent(label.values)}: give values that it has, or a range"
        )
    return Coordinate(label.dims, (found >= 0).reshape(variable.shape))


def sample_axis(source: Source) -> str | None:
    """The dimension along which time runs; or with no times, the only sample dimension."""
    time = find_time(source) if source.n_samples else None
    dims = source.sample_dims if time is None else time.timestamps.dims
    return str(dims[0]) if len(dims) == 1 else None


def _mask(source: Source, name: str, wanted: Any, *, first: bool, along: bool) -> Coordinate | None:
    """The mask of one criterion, if it does or does not lie `along` the sample axis, as asked."""
    sizes = {dim: size for field in source.fields for dim, size in field.sizes.items()}
    found, axis = find_coordinate(source, name), sample_axis(source)
    positional = isinstance(wanted, np.ndarray)
    if positional and name in sizes:
        dims: tuple[Any, ...] = (name,)
    elif found is not None:
        dims = found[1].dims
    elif first:
        names = () if source.labels is None else source.labels.variables
        raise InputError(
            f"`sel` names {name!r}, but the data's coordinates are {format_names(names)}: use one of those, "
            f"or a boolean mask along one of {format_names(sizes)}"
        )
    else:
        return None  # the data may have been selected already, which matching it to the model will show
    if along != (
        dims == (axis,)
        or (found is not None and holds_dates(found[1]) and set(dims) <= set(source.sample_dims))
    ):
        return None
    if not positional:
        assert found is not None
        mask = _chosen(
            *found, wanted, complete=not along and (first or not set(dims) & set(source.sample_dims))
        )
        if mask.values.any() or (along and not first):
            return mask
        shown = "{start} to {stop}".format(**wanted) if isinstance(wanted, dict) else wanted
        raise InputError(
            f"`sel` finds no {name} of {shown}, as {found[0]!r} holds "
            f"{_extent(_in_degrees(found[0], Coordinate.of(found[1])).values)}: choose among those"
        )
    if [sizes.get(dim) for dim in dims] == [len(wanted)] and (first or not along):
        return Coordinate(dims, wanted)
    if not first and not along:
        return None
    if not first:
        raise InputError(
            f"`sel` has a mask by position along {name!r}, which cannot tell about later samples: select by "
            "value, or pass the model only the samples that you want"
        )
    raise InputError(f"the mask in `sel` has length {len(wanted)}, which is not that of {name!r}: match it")


def wanted_samples(source: Source, criteria: Mapping[str, Any], *, first: bool) -> Coordinate | None:
    """Combine the criteria that lie along time, and so limit only what is fitted. None if there are none."""
    masks = [_mask(source, name, wanted, first=first, along=True) for name, wanted in criteria.items()]
    return _all_of([mask for mask in masks if mask is not None])


def limits_samples(source: Source, criteria: Mapping[str, Any]) -> bool:
    mask = wanted_samples(source, criteria, first=True)
    return mask is not None and not mask.values.all()


def _all_of(masks: list[Coordinate]) -> Coordinate | None:
    if not masks:
        return None
    joint = xr.Variable((), True)
    for mask in masks:
        joint = joint & xr.Variable(mask.dims, mask.values)
    return Coordinate.of(joint)


def select_cells(source: Source, criteria: Mapping[str, Any], *, first: bool) -> Source:
    """Apply the criteria that do not lie along time. A single value removes its dimension.

    On a curvilinear grid this takes the rows and columns that hold wanted cells, and masks their other cells.
    `first` says that the data is a model's first, which must have all that the criteria name.
    """
    groups: list[list[Coordinate]] = []  # of masks that share dimensions
    single = []
    for name, wanted in criteria.items():
        if (mask := _mask(source, name, wanted, first=first, along=False)) is None or not mask.dims:
            continue
        joined = [group for group in groups if any(set(mask.dims) & set(other.dims) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([mask, *(other for group in joined for other in group)])
        if not isinstance(wanted, dict | list | np.ndarray) and len(mask.dims) == mask.values.sum() == 1:
            single.append(mask.dims[0])
    for mask in filter(None, map(_all_of, groups)):
        if not mask.values.any():
            raise InputError(f"no point along {format_names(mask.dims)} meets all of `sel`: widen it")
        source = _take_marked(source, mask)
    for dim in dict.fromkeys(single):
        source = replace(
            source,
            fields=tuple(squeeze_field(field, dim) for field in source.fields),
            sample_dims=tuple(other for other in source.sample_dims if other != dim),
            labels=None if source.labels is None else source.labels.isel({dim: 0}),
            files=() if dim in source.sample_dims[:1] else source.files,
        )
    return source


def _take_marked(source: Source, mask: Coordinate) -> Source:
    axes = range(len(mask.dims))
    indexers = {
        dim: np.flatnonzero(mask.values.any(tuple(other for other in axes if other != axis)))
        for axis, dim in enumerate(mask.dims)
    }
    source, inside = _cut(source, indexers), mask.take(indexers)
    if inside.values.all():
        return source
    fields = (
        mask_field(field, ~inside.expand_dims(field.sizes)) if set(mask.dims) <= set(field.dims) else field
        for field in source.fields
    )
    return replace(source, fields=tuple(fields))


def _cut(source: Source, indexers: Mapping[str, Array]) -> Source:
    """Take these positions, and note them for weights that are given on the whole grid."""
    sizes = {dim: size for field in source.fields for dim, size in field.sizes.items()}
    indexers = {dim: index for dim, index in indexers.items() if len(index) < sizes.get(dim, 0)}
    cut = dict(source.cut)
    for dim in indexers.keys() - source.sample_dims:
        length, before = cut.get(dim, (sizes[dim], np.arange(sizes[dim])))
        cut[dim] = length, before[indexers[dim]]
    return replace(take(source, indexers), cut=cut) if indexers else source


def cut_to_model(source: Source, layout: Layout) -> Source:
    """Cut a larger grid down to a model's cells. One that lacks any is left for matching to refuse."""
    if source.labels is None or not layout.labelled or "dataframe" in (source.kind, layout.kind):
        return source
    known = {dim: size for grid in layout.grids for dim, size in grid.sizes.items()}
    sizes = {dim: size for field in source.fields for dim, size in source.feature_sizes(field).items()}
    if not (larger := [dim for dim in known if sizes.get(dim, 0) > known[dim]]):
        return source
    given, indexers = feature_labels(source.labels, sizes, source.sample_dims), {}
    places = [
        name
        for name, label in layout.labels.items()
        if name in given and name not in known and is_position(name, label.attrs) and label.dims
    ]
    for dim in larger:
        # An index that only counts may start afresh in a larger grid, so positions come before it.
        spanning = [name for name in places if dim in layout.labels[name].dims]
        names = [
            dim,
            *(name for name, label in given.items() if label.dims == (dim,) and is_identifier(label.attrs)),
        ]
        name = next((name for name in names if name in given and name in layout.labels), None)
        found = _find_places(dim, spanning, layout.labels, given) if spanning else None
        if found is None and name is not None:
            found = lookup(name, layout.labels[name], given[name], (layout.labels, given))
        if found is not None and (found >= 0).all() and len(index := np.unique(found)) == known[dim]:
            indexers[dim] = index
    return _cut(source, indexers)


def _find_places(
    dim: str, names: list[str], known: Mapping[str, Coordinate], given: Mapping[str, Coordinate]
) -> Array | None:
    """The index along `dim` of the nearest given point to each known one, which matching then checks."""
    from scipy.spatial import KDTree

    dims = max((known[name].dims for name in names), key=len)
    names = [name for name in names if set(known[name].dims) == set(given[name].dims) == set(dims)]
    if len(names) < 2:
        return None

    def points(labels: Mapping[str, Coordinate]) -> tuple[Array, Array]:
        sizes = dict(zip(labels[names[0]].dims, labels[names[0]].values.shape, strict=True))
        columns = []
        for name in names:
            values = labels[name].broadcast_flat(sizes).astype(float)
            turn = label_period(name, labels[name])
            columns += (
                [f(2 * np.pi * values / turn) * turn / (2 * np.pi) for f in (np.cos, np.sin)]
                if turn
                else [values]
            )
        table, index = (
            np.column_stack(columns),
            Coordinate((dim,), np.arange(sizes[dim])).broadcast_flat(sizes),
        )
        placed = np.isfinite(table).all(axis=1)
        return table[placed], index[placed]

    (ours, _), (theirs, index) = points(known), points(given)
    if not len(ours) or not len(theirs):
        return None
    distances, nearest = KDTree(theirs).query(ours)
    return index[nearest] if distances.max() <= 4 * label_rounding(theirs, None) + 1e-4 else None
