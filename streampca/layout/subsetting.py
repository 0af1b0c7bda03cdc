"""Selecting part of a source by its coordinates: by the option `sel`, or by the cells that a model has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.align import label_period, label_rounding, lookup
from streampca.layout.dates import among, is_instant, within
from streampca.layout.features import Layout
from streampca.layout.labels import Coordinate, feature_labels, format_label, in_radians
from streampca.layout.times import as_index, find_time, lost_bounds, possible_shifts, shifts_matter, spacing
from streampca.readers.cells import DIMS, OBS, VAR
from streampca.readers.cf import holds_dates, is_axis, is_identifier, is_level, is_position, unrepeated
from streampca.readers.source import Source, format_names
from streampca.readers.subset import mask_field, squeeze_field, take
from streampca.readers.times import SampleTime, dates_of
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
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def plain_criteria(sel: Any) -> dict[str, Any]:
    """Check the option `sel`, and convert it to values, lists, masks, and ranges with "start" and "stop"."""
    if not isinstance(sel, Mapping) or not all(isinstance(name, str) for name in sel):
        raise InputError(f"sel={sel!r} is not valid: give a dict, such as {{'lat': slice(20, 80)}}")
    criteria: dict[str, Any] = {}
    for name, wanted in sel.items():
        key, criterion = _plain_criterion(name, wanted)
        if key in criteria:
            raise InputError(f"`sel` selects along {key!r} twice: combine the two into one mask, with &")
        criteria[key] = criterion
    return criteria


def _plain_criterion(name: str, wanted: Any) -> tuple[str, Any]:
    """One entry of `sel`. A labelled mask becomes its marked labels, to select from data in any order."""
    if isinstance(wanted, slice) and wanted.step is None:
        return name, {"start": _plain(wanted.start), "stop": _plain(wanted.stop)}
    if wanted is None or isinstance(wanted, slice | Mapping | set | bool) or np.ndim(wanted) > 1:
        raise InputError(
            f"`sel` cannot select {name!r} by that: give a value, a list, a slice with no step, or a "
            "boolean mask along one dimension. To mask a map, give its cells a weight of zero"
        )
    if not np.ndim(wanted):
        return name, _plain(wanted)
    if (values := np.asarray(wanted)).dtype != bool:
        return name, [_plain(value) for value in (wanted if isinstance(wanted, list | tuple) else values)]
    index, dim = None, name
    if isinstance(wanted, pd.Series):
        index = wanted.index
    elif isinstance(wanted, xr.DataArray):  # its labels are its dimension's, whatever coordinate is named
        index, dim = wanted.indexes.get(wanted.dims[0]), str(wanted.dims[0])
        dim = name if name in DIMS else dim  # a lazy AnnData object has its own names for these
    if index is None or isinstance(index, pd.RangeIndex | pd.MultiIndex) or not index.is_unique:
        return name, values.copy()
    return dim, [_plain(label) for label in np.asarray(index, object)[values]]


def criteria_as_option(criteria: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `plain_criteria`."""
    return {
        name: slice(wanted["start"], wanted["stop"]) if isinstance(wanted, dict) else wanted
        for name, wanted in criteria.items()
    }


def _sizes(source: Source) -> dict[str, int]:
    return {dim: size for field in source.fields for dim, size in field.sizes.items()}


def _labels(source: Source) -> Mapping[Any, xr.Variable]:
    return {} if source.labels is None else source.labels.variables


def _time_named(source: Source, name: str) -> SampleTime | None:
    """The samples' time, if `name` is its own, or is "time" or its dimension and not another coordinate."""
    time = find_time(source) if source.n_samples else None
    if time is None or time.error:
        return None
    dims, label = time.timestamps.dims, _labels(source).get(name)
    if label is None:
        return time if name in ("time", *dims) else None
    return time if name == time.name or (name == "time" and label.dims == dims) else None


def _coordinate_named(source: Source, name: str) -> str | None:
    """The coordinate of this name, or else the only latitude, longitude or level that it stands for."""
    labels, dims = _labels(source), set(_sizes(source))
    if name in labels:
        return name
    on_grid = {str(other): label.attrs for other, label in labels.items() if set(label.dims) <= dims}
    if name in _AXES:
        found = [other for other, attrs in on_grid.items() if is_axis(_AXES[name], other, attrs)]
    else:
        found = [other for other, attrs in on_grid.items() if name == "level" and is_level(other, attrs)]
    return found[0] if len(found) == 1 else None


def _without_repeats(source: Source, name: str) -> xr.Variable:
    """A coordinate of the features, taken once if the data repeats it for each sample, as WRF's does."""
    label = _labels(source)[name]
    if 0 < len(set(label.dims) & set(source.sample_dims)) < label.ndim:
        step = unrepeated(name, label, source.sample_dims)
        return label if step is None else step
    return label


def _in_degrees(name: str, label: Coordinate) -> Coordinate:
    if not (in_radians(label.attrs) and is_position(name, label.attrs)):
        return label
    return replace(label, values=np.degrees(label.values), attrs={**label.attrs, "units": "degrees"})


def _in_range(name: str, label: Coordinate, start: Any, stop: Any) -> Array:
    values, period = label.values, label_period(name, label)
    if values.dtype.kind == "m" and all(isinstance(end, str | None) for end in (start, stop)):
        second = np.timedelta64(1, "s")
        values = values / second
        start, stop = (None if end is None else _duration(end) / second for end in (start, stop))
    if values.dtype.kind not in "fiu" or not all(isinstance(end, Real | None) for end in (start, stop)):
        raise InputError(
            f"`sel` cannot take {name!r} from {start!r} to {stop!r}, as it holds {_extent(label.values)}: "
            "give ends of that kind, or a list of values"
        )
    values, slack = values.astype(float), _slack(values, period)
    low, high = -np.inf if start is None else start, np.inf if stop is None else stop
    if period and np.isfinite([low, high]).all():
        width = period if high - low >= period else (high - low) % period
        return np.asarray((values - low + slack) % period <= width + 2 * slack)
    low, high = sorted((low, high))
    return np.asarray((values >= low - slack) & (values <= high + slack))


def _slack(values: Array, period: float | None) -> float:
    """How far outside the end that names it a coordinate may lie, for having gone through float32."""
    if values.dtype.kind != "f":
        return 0.0
    steps = np.diff(np.unique(values[np.isfinite(values)])) if values.ndim == 1 else np.empty(0)
    return min(label_rounding(values, period), float(steps.min(initial=np.inf)) / 4)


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


def _marked_dates(dates: xr.Variable, wanted: Any) -> Array:
    index = as_index(dates)
    if isinstance(wanted, dict):
        return within(index, wanted["start"], wanted["stop"]).reshape(dates.shape)
    return among(index, _as_list(wanted)).reshape(dates.shape)


def _marked_values(name: str, label: Coordinate, listed: Sequence[Any], *, complete: bool) -> Array:
    """Mark the points that have one of these values. If `complete`, each of them must occur."""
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
    return np.asarray(found >= 0).reshape(label.values.shape)


def _as_list(wanted: Any) -> list[Any]:
    return wanted if isinstance(wanted, list) else [wanted]


def _lists_instants(wanted: Any) -> bool:
    return not isinstance(wanted, dict | np.ndarray) and all(map(is_instant, _as_list(wanted)))


def _times_to_match(source: Source, time: SampleTime, wanted: Any) -> xr.Variable:
    """The valid times; or the time label as it stands, for exact times that were taken from it."""
    if (dates := dates_of(time.valid)) is None:
        return time.valid
    label = _labels(source)[time.name]
    comparable = _lists_instants(wanted) and holds_dates(label) and label.dims == dates.dims
    return label if comparable and _marked_dates(label, wanted).any() else dates


@dataclass(frozen=True, eq=False)
class _Criterion:
    """One entry of `sel`, applied to a source.

    Attributes
    ----------
    name : str
        Of the coordinate in the source.
    wanted
        As `plain_criteria` gives it.
    label : xarray.Variable
        The coordinate's values; or positions, for a mask along a dimension.
    along_time : bool
        Whether it limits only what is fitted.
    """

    name: str
    wanted: Any
    label: xr.Variable
    along_time: bool

    @property
    def by_position(self) -> bool:
        return isinstance(self.wanted, np.ndarray)

    @property
    def is_single(self) -> bool:
        return not isinstance(self.wanted, dict | list | np.ndarray)

    def mask(self, *, complete: bool = False, may_be_empty: bool = False) -> Coordinate:
        """Mark the points that meet it. If `complete`, each value that it lists must occur."""
        name, wanted, label = self.name, self.wanted, _in_degrees(self.name, Coordinate.of(self.label))
        if self.by_position:
            if wanted.shape != self.label.shape:
                raise InputError(
                    f"the mask in `sel` has length {len(wanted)}, which is not that of {name!r}: match it"
                )
            marked = wanted
        elif holds_dates(self.label):
            marked = _marked_dates(self.label, wanted)
        elif isinstance(wanted, dict):
            marked = _in_range(name, label, wanted["start"], wanted["stop"])
        else:
            marked = _marked_values(name, label, _as_list(wanted), complete=complete)
        if not (marked.any() or may_be_empty):
            raise InputError(
                f"`sel` finds no {name} {self._in_words()}, as {name!r} holds {_extent(label.values)}: "
                "choose among those"
            )
        return Coordinate(label.dims, marked)

    def _in_words(self) -> str:
        if isinstance(self.wanted, dict):
            return "of {start} to {stop}".format(**self.wanted)
        if self.by_position or not (listed := _as_list(self.wanted)):
            return "that is marked"
        return "of " + ", ".join(map(str, listed[:_LISTED])) + ", ..." * (len(listed) > _LISTED)


def _annotation(source: Source, name: str, dims: Sequence[str] = DIMS) -> xr.Variable | None:
    """The column of this name, of the cells or of the genes."""
    found = [dim for dim in dims if (dim, name) in source.annotations and name not in _labels(source)]
    if len(found) > 1:
        raise InputError(f"`sel` names {name!r}, which is a column of both cells and genes: give a mask")
    return xr.Variable(found, source.annotations[found[0], name]()) if found else None


def _names_column(source: Source, dim: str, wanted: Any) -> bool:
    """Whether an entry is such as {"var": "highly_variable"}, and does not name one cell or gene."""
    if dim not in DIMS or dim not in _sizes(source) or not isinstance(wanted, str):
        return False
    if (dim, wanted) in source.annotations or (label := _labels(source).get(dim)) is None:
        return True
    return label.dtype.kind in "OUT" and not holds_dates(label) and wanted not in label.values.tolist()


def _boolean_column(source: Source, dim: str, name: str) -> xr.Variable:
    column = _labels(source).get(name, _annotation(source, name, [dim]))
    if column is None:
        columns = format_names(column for along, column in source.annotations if along == dim)
        raise InputError(
            f"`sel` asks for {dim}={name!r}, which is no name along {dim!r} and no column of it: its columns "
            f"are {columns}"
        )
    if column.dims != (dim,) or column.dtype != bool:
        raise InputError(
            f"`sel` takes {name!r} for a mask along {dim!r}, but it holds {_extent(column.values)}: select "
            f"by its values, as in sel={{{name!r}: [...]}}"
        )
    return column


def _marks_cells(source: Source, name: str, wanted: Any) -> bool:
    return name == OBS and source.sample_dims == (OBS,) and _names_column(source, name, wanted)


def _chose_genes(source: Source, name: str, wanted: Any) -> bool:
    """Whether an entry chose genes by a column or by position. Later data is cut to them by their names."""
    if name != VAR:
        return (VAR, name) in source.annotations and (OBS, name) not in source.annotations
    return _names_column(source, name, wanted) or (isinstance(wanted, np.ndarray) and VAR in _labels(source))


def _applied(source: Source, criteria: Mapping[str, Any], *, first: bool) -> Iterator[_Criterion]:
    """Find each criterion's coordinate. Later data may lack one, for having been selected already."""
    sizes, time = _sizes(source), find_time(source) if source.n_samples else None
    time_dims = source.sample_dims if time is None else time.timestamps.dims
    for name, wanted in criteria.items():
        if not first and _chose_genes(source, name, wanted):
            continue
        if _names_column(source, name, wanted):
            label = _boolean_column(source, name, wanted)
            name, wanted = wanted, [True]
        elif name not in sizes and (column := _annotation(source, name)) is not None:
            label, wanted = column, wanted if isinstance(wanted, dict | np.ndarray) else _as_list(wanted)
        elif isinstance(wanted, np.ndarray) and name in sizes:
            label = _labels(source).get(name, xr.Variable(name, np.arange(sizes[name])))
        elif (named := _time_named(source, name)) is not None:
            name, label = named.name, _times_to_match(source, named, wanted)
        elif (found := _coordinate_named(source, name)) is not None:
            name, label = found, _without_repeats(source, found)
        elif first:
            known = [*_labels(source), *(column for _, column in source.annotations)]
            raise InputError(
                f"`sel` names {name!r}, but the data's coordinates are {format_names(known)}: use "
                f"one of those, or a boolean mask along one of {format_names(sizes)}"
            )
        else:
            continue
        dated = holds_dates(label) and set(label.dims) <= set(source.sample_dims)
        yield _Criterion(name, wanted, label, dated or (label.ndim == 1 and label.dims == time_dims))


def wanted_samples(
    source: Source, criteria: Mapping[str, Any], *, first: bool, may_be_empty: bool = False
) -> Coordinate | None:
    """Combine the criteria that lie along time, and so limit only what is fitted. None if there are none."""
    masks = []
    for criterion in _applied(source, criteria, first=first):
        if not criterion.along_time:
            continue
        if criterion.by_position and not first:
            raise InputError(
                f"`sel` has a mask by position along {criterion.name!r}, which cannot tell about later "
                "samples: select by value, or pass the model only the samples that you want"
            )
        masks.append(criterion.mask(may_be_empty=may_be_empty))
        _check_bounds(source, criterion)
    return _all_of(masks) if masks else None


def _check_bounds(source: Source, criterion: _Criterion) -> None:
    """Refuse times that have lost their bounds, if those could move a sample into or out of the selection."""
    time, wanted = _time_named(source, criterion.name), criterion.wanted
    if time is None or not time.lost_bounds or criterion.by_position or _lists_instants(wanted):
        return
    shifts = possible_shifts(time, spacing(time))
    if shifts and shifts_matter(time, shifts, lambda dates: _marked_dates(dates, wanted)):
        raise lost_bounds(time, "sel")


def limits_samples(source: Source, criteria: Mapping[str, Any]) -> bool:
    mask = wanted_samples(source, criteria, first=True)
    return mask is not None and not mask.values.all()


def _all_of(masks: Sequence[Coordinate]) -> Coordinate:
    joint = xr.Variable((), True)
    for mask in masks:
        joint = joint & xr.Variable(mask.dims, mask.values)
    return Coordinate.of(joint)


def select_cells(source: Source, criteria: Mapping[str, Any], *, first: bool) -> Source:
    """Apply the criteria that do not lie along time. A single value removes its dimension.

    On a curvilinear grid this takes the rows and columns that hold wanted cells, and masks their other cells.
    `first` says that the data is a model's first, which must have all that the criteria name.
    """
    masks: list[Coordinate] = []  # no two of which share a dimension
    single: list[str] = []
    # Cells limit only what is fitted, so those that are scored need not have the column that chose them.
    criteria = {name: wanted for name, wanted in criteria.items() if not _marks_cells(source, name, wanted)}
    for criterion in _applied(source, criteria, first=first):
        label = criterion.label
        selected_already = criterion.by_position and not first and criterion.wanted.shape != label.shape
        if criterion.along_time or selected_already:
            continue
        # Later data may hold only some of the members that are listed.
        mask = criterion.mask(complete=first or set(label.dims).isdisjoint(source.sample_dims))
        if criterion.is_single and label.ndim == 1 and mask.values.sum() == 1:
            single.extend(mask.dims)
        sharing = [other for other in masks if set(other.dims) & set(mask.dims)]
        if mask.dims:
            masks = [*(other for other in masks if other not in sharing), _all_of([mask, *sharing])]
    for mask in masks:
        if not mask.values.any():
            raise InputError(f"no point along {format_names(mask.dims)} meets all of `sel`: widen it")
        source = _take_marked(source, mask)
    for dim in dict.fromkeys(single):
        source = _squeezed(source, dim)
    return source


def _squeezed(source: Source, dim: str) -> Source:
    return replace(
        source,
        fields=tuple(squeeze_field(field, dim) for field in source.fields),
        sample_dims=tuple(other for other in source.sample_dims if other != dim),
        labels=None if source.labels is None else source.labels.isel({dim: 0}),
        files=() if dim in source.sample_dims[:1] else source.files,
    )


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
    sizes = _sizes(source)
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
