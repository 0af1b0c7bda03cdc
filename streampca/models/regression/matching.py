"""Finding, for each sample of a field, the row of an index that belongs to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.layout.labels import describe_sample, sample_sizes
from streampca.layout.periods import Periods
from streampca.layout.timeline import Series, Timeline
from streampca.layout.times import lost_bounds, possible_shifts, time_of, time_units
from streampca.models.regression.index import IndexTable, row_labels, row_positions
from streampca.models.regression.lag import Lag
from streampca.models.regression.time_match import TimeMatch
from streampca.readers import Source
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Samples:
    """A field's samples.

    Attributes
    ----------
    source : Source
        The field, selected and averaged.
    stored : Source
        The field before that.
    periods : Periods or None
        What it is averaged over.
    """

    source: Source
    series: Series
    stored: Source
    periods: Periods | None

    @cached_property
    def unselected(self) -> Source:
        """The field with all its times, unless the selection has made another kind of time of them."""
        before, after = time_of(self.stored), time_of(self.source)
        return self.stored if before and after and before.valid.ndim == after.valid.ndim else self.source


def matched(index: IndexTable, samples: Samples, lag: Lag) -> Array:
    """Return the (n_samples, n_indices) values of the index for the samples, with NaN where it has none."""
    source, series = samples.source, samples.series
    if series.timeline is None:
        return _by_order(index, samples, lag)
    members = [dim for dim in source.sample_dims if dim != series.dim]
    if index.source.labels is None:
        labels, values = _with_labels(index.values, [source, samples.unselected], series.dim)
        line = Timeline.of(labels)
        assert line is not None
    else:
        labels, values, line = index.source, index.values, _timeline(index.source, samples)
        time = time_of(labels)
        members = [dim for dim in members if time is None or dim != time.name]
    ours, theirs = _codes(source, labels, members)
    if len(repeats := np.flatnonzero(pd.MultiIndex.from_arrays([theirs, line.times]).duplicated())):
        raise _repeated(labels, repeats[0])
    unselected = None if samples.periods else Timeline.of(samples.unselected)
    match = TimeMatch(series.timeline, unselected or series.timeline, samples.periods, lag)
    own_times, times, theirs, values = match.keys(line, theirs, values)
    return _looked_up(values, [theirs, times], [ours, own_times])


def _repeated(labels: Source, row: int) -> InputError:
    return InputError(
        f"the index has several values for {describe_sample(labels, row)}: keep one. If they are those of "
        "ensemble members, name the data's dimension for those in `dim`, or select one member"
    )


def _looked_up(values: Array, keys: Sequence[Array], wanted: Sequence[Array]) -> Array:
    """Find the rows that have the wanted keys. A key of NaN matches nothing."""
    known = np.flatnonzero(~np.isnan(keys[-1]))
    rows = pd.MultiIndex.from_arrays([key[known] for key in keys])
    if rows.has_duplicates:
        raise InputError(
            "the index has several values within one step of the data: average or select it to those steps"
        )
    found = rows.get_indexer(pd.MultiIndex.from_arrays(wanted))
    return np.asarray(np.vstack([values[known], np.full(values.shape[1], np.nan)])[found])


def _codes(ours: Source, theirs: Source, dims: Sequence[str]) -> tuple[Array, Array]:
    """Number the samples of both by their labels along those of `dims` that both have."""
    codes = np.zeros(ours.n_samples + theirs.n_samples, np.int64)
    for dim in dims:
        if (other := row_labels(theirs, dim)) is None:
            continue
        own = row_labels(ours, dim)
        assert own is not None
        if not (_has_label(ours, dim) and _has_label(theirs, dim)):
            own, other = _positions(ours, theirs, dim, other)
        codes = _refined(codes, own, other)
    return codes[: ours.n_samples], codes[ours.n_samples :]


def _has_label(source: Source, name: str) -> bool:
    return source.labels is not None and name in source.labels


def _positions(ours: Source, theirs: Source, dim: str, labels: Array) -> tuple[Array, Array]:
    """Both sides' positions along a dimension that one does not label. The index has these `labels`."""
    size = sample_sizes(ours)[dim]
    if sample_sizes(theirs).get(dim) == size:
        return row_positions(ours, dim), row_positions(theirs, dim)
    # `transform` writes the positions into a table.
    if dim not in theirs.sample_dims and np.isin(labels, np.arange(size)).all():
        return row_positions(ours, dim), labels
    raise InputError(
        f"it is unclear which of the data's {size} entries of {dim!r} go with which of the index's: give "
        f"both the coordinate {dim!r}"
    )


def _refined(codes: Array, ours: Array, theirs: Array) -> Array:
    """Split the codes by one more label. A table holds as text what may have been another type."""
    if (ours.dtype.kind in "OSUT") != (theirs.dtype.kind in "OSUT"):
        ours, theirs = (pd.Index(labels).astype(str).to_numpy() for labels in (ours, theirs))
    labels = pd.Index(ours, tupleize_cols=False).append(pd.Index(theirs, tupleize_cols=False))
    numbers, distinct = pd.factorize(labels, use_na_sentinel=False)
    return np.asarray(codes * len(distinct) + numbers)


def _with_labels(values: Array, sources: Sequence[Source], dim: str) -> tuple[Source, Array]:
    """Give an index that has no labels a row for each sample of the first source that is as long as it."""
    for source in sources:
        if len(values) == source.n_samples:
            return source, values
        if len(values) == sample_sizes(source).get(dim):
            return source, values[row_positions(source, dim)]
    raise InputError(
        f"the index has {len(values)} values and the data {sources[0].n_samples} samples, which with no "
        "times to match them by must be as many: give both a time coordinate, or one value for each sample"
    )


def _by_order(index: IndexTable, samples: Samples, lag: Lag) -> Array:
    """Match samples that have no times: by their labels if both have any, and else by position."""
    source, series, labels = samples.source, samples.series, index.source
    if lag.months or lag.seconds:
        raise InputError("`lag` is a duration, but the data has no dates: give a number of steps")
    name = series.dim if len(labels.sample_dims) > 1 else labels.sample_dims[0]
    if _has_label(source, series.dim) and _has_label(labels, name):
        own, other = row_labels(source, series.dim), row_labels(labels, name)
        assert own is not None and other is not None
        codes = np.concatenate(
            _codes(source, labels, [dim for dim in source.sample_dims if dim != series.dim])
        )
        ours, theirs = np.split(_refined(codes, own, other), [source.n_samples])
        if np.array_equal(ours, theirs):
            values = index.values
        elif len(repeats := np.flatnonzero(pd.Index(theirs).duplicated())):
            raise _repeated(labels, repeats[0])
        elif not np.isin(ours, theirs).any():
            raise InputError(
                f"the index has none of the data's labels, such as {describe_sample(source, 0)}: label both "
                "alike, or pass the index as a bare array, which is matched by position"
            )
        else:
            values = _looked_up(index.values, [theirs], [ours])
    elif len(source.sample_dims) > 1 and set(labels.sample_dims) == set(source.sample_dims):
        ours, theirs = _codes(source, labels, source.sample_dims)
        values = index.values if np.array_equal(ours, theirs) else _looked_up(index.values, [theirs], [ours])
    else:
        values = _with_labels(index.values, [source], series.dim)[1]
    if abs(lag.steps) >= sample_sizes(source)[series.dim]:
        raise InputError(f"lag={lag.steps} is longer than the record: give a shorter one")
    return _looked_up(values, [series.ticks + lag.steps], [series.ticks]) if lag.steps else values


def _timeline(index: Source, samples: Samples) -> Timeline:
    """The times of an index, read as the field's are where they are the same stamps."""
    field = samples.unselected
    if (line := Timeline.of(index)) is None:
        raise InputError(
            "the data has times, but the index has none to match them with: give it a column or coordinate "
            "'time', with dates such as 2000-01-31, or pass a bare array, which is matched by position"
        )
    if len(units := {time_units(field), time_units(index)} - {""}) > 1 and line.calendar is None:
        raise InputError(f"the times count {' and '.join(map(repr, sorted(units)))}: convert them to one")
    ours, theirs, stamps = time_of(field), time_of(index), Timeline.of(field, stamps=True)
    valid = Timeline.of(field)
    assert ours is not None and theirs is not None and stamps is not None and valid is not None
    shared = np.isin(line.distinct, stamps.distinct)
    if not 0.8 < line.spacing / stamps.spacing < 1.25:
        return line
    if theirs.bounds is None and ours.bounds is not None:
        # The scores of such a field have its stamps, and not the bounds that tell what those stand for.
        if shared.all() and (ours.position != 1 or len(shared) == len(stamps.distinct)):
            order = np.argsort(stamps.times)
            return Timeline(
                valid.times[order[np.searchsorted(stamps.times[order], line.times)]], line.calendar
            )
        if shared.any() and ours.position == 1:
            raise InputError(
                f"the data's {ours.name!r} marks the end of each step, and the index has some of the same "
                "stamps, which may be starts or ends: stamp the index in the middle of each step"
            )
    for time, other, step in ((ours, theirs, stamps.spacing), (theirs, ours, line.spacing)):
        alike = shared.any() and other.bounds is None
        if time.lost_bounds and not alike and len(possible_shifts(time, step)) > 1:
            raise lost_bounds(time, "regress")
    return line
