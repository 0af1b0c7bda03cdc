"""Averaging a source over days, months, seasons or years."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout.dates import Calendar
from streampca.layout.labels import UNNAMED, format_label
from streampca.layout.periods import MONTHLY, Periods, Steps, steps_of, usual_step
from streampca.layout.times import (
    as_index,
    changes_groups,
    find_time,
    lack_of_dates,
    lost_bounds,
    possible_shifts,
    spacing,
    time_of,
)
from streampca.locations import digest
from streampca.readers.averaged import average_field, insert_steps
from streampca.readers.cf import may_identify, unrepeated
from streampca.readers.lazy import ExpandedArray, as_lazy, index_along, is_dask
from streampca.readers.source import Field, Source, SourceFile, Unfinished
from streampca.readers.subset import take, take_field
from streampca.readers.times import SampleTime, dates_of
from streampca.readers.unwritten import with_unwritten
from streampca.readers.variables import stored_chunks
from streampca.typing import Array

# The runs of steps that are kept for unfinished periods. Each takes the memory of a sample of each series.
_FEWEST_RUNS, _MOST_RUNS, _RUN_BYTES = 8, 512, 16 << 20
_MONTHLY_DAYS = (1, 14, 15, 16, 17, 28, 29, 30, 31)  # on which monthly means are stamped


class Carried(NamedTuple):
    """What earlier data left unfinished of a source's series, such as its ensemble members.

    Attributes
    ----------
    runs : Steps
        The runs of steps that all the series have, in order.
    means : ndarray of shape (runs, series, features)
        Of those runs.
    uneven : sequence of Steps
        All the runs of each series that has others too.
    """

    runs: Steps
    means: Array
    uneven: Sequence[Steps]


Carry: TypeAlias = Callable[[Source, "TimeAxis"], Carried]


def with_time_dimension(source: Source) -> Source:
    """Give a single step, whose time is a scalar, a sample dimension of length one."""
    time = find_time(source)
    if time is None or time.timestamps.dims or source.labels is None:
        return source
    dim, labels = time.name, source.labels
    bounds = labels[dim].attrs.get("bounds", labels[dim].encoding.get("bounds"))
    expanded = {name: labels.variables[name] for name in (dim, bounds) if name in labels.variables}
    expanded = {
        name: xr.Variable((dim, *label.dims), label.values[None], label.attrs, label.encoding)
        for name, label in expanded.items()
    }

    def expand(field: Field) -> Field:
        array = field.array[None] if is_dask(field.array) else ExpandedArray(as_lazy(field.array))
        chunk_sizes = (1, *field.chunk_sizes)
        return replace(field, dims=(dim, *field.dims), array=array, chunk_sizes=chunk_sizes, unchecked=None)

    return replace(
        source,
        fields=tuple(map(expand, source.fields)),
        sample_dims=(dim, *source.sample_dims),
        labels=labels.drop_vars(expanded).assign_coords(expanded),
        files=tuple(replace(file, start=0, stop=1) for file in source.files[:1] if len(source.files) == 1),
    )


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """The sample dimension along which dates run, with the seconds of its valid times and any bounds."""

    dim: str
    time: SampleTime
    calendar: Calendar
    stamps: Array
    bounds: tuple[Array, Array] | None

    @classmethod
    def of(cls, source: Source, option: str) -> TimeAxis:
        """Find the axis, for the `option` that needs it."""
        time = time_of(source)
        if time is None or (dates := dates_of(time.valid)) is None:
            raise InputError(f"`{option}` needs dates, but {lack_of_dates(source)}")
        if dates.ndim != 1:
            raise InputError(
                f"`{option}` needs dates along one dimension, but these span {dates.dims}: pick one value of "
                "the others with `sel`"
            )
        calendar, bounds = Calendar.of(index := as_index(dates)), None
        if time.bounds is not None and dates is time.valid:
            lower, upper = map(calendar.seconds, time.bounds)
            bounds = (lower, upper) if (lower < upper).all() else None
        return cls(str(dates.dims[0]), time, calendar, calendar.seconds(index), bounds)

    def step(self, known: float) -> float:
        """The usual length of a step; `known` if the times do not tell."""
        if self.bounds is None:
            return usual_step(np.unique(self.stamps), known)
        return float(np.median(self.bounds[1] - self.bounds[0]))

    def in_months(self, months: tuple[int, ...]) -> Array:
        """Mark the times that lie in these months, or all of them if none are given."""
        if not months:
            return np.ones(len(self.stamps), bool)
        return np.isin(self.calendar.months(self.stamps) % 12 + 1, months)

    def _could_be_monthly(self) -> bool:
        return self.calendar.dates(self.stamps[:1])[0].day in _MONTHLY_DAYS

    def check_bounds(self, option: str, by_day: bool, step: float) -> None:
        """Refuse times that have lost their bounds, if those could put a step in another day or month."""
        time = self.time
        shifts = possible_shifts(time, spacing(time) or step) if time.lost_bounds else ()
        if shifts and changes_groups(time, shifts, "dayofyear" if by_day else "month"):
            raise lost_bounds(time, option)

    def describe(self, seconds: float) -> str:
        return format_label(self.calendar.dates(np.array([seconds]))[0]).removesuffix(" 00:00:00")

    def steps(self, periods: Periods, known_step: float) -> Steps:
        """The interval of each time, which must be one that these periods can be made of."""
        if len(wrong := np.flatnonzero(np.diff(self.stamps) <= 0)):
            raise InputError(
                f"`average` needs ascending times, but {self.describe(self.stamps[wrong[0] + 1])} follows "
                f"{self.describe(self.stamps[wrong[0]])}: sort the data by time, and drop any repeats"
            )
        step, alone = self.step(known_step), len(self.stamps) == 1 and self.bounds is None
        # A model of monthly means must not take one day's file for the whole month.
        if not step or (alone and step >= MONTHLY[0] and not self._could_be_monthly()):
            raise InputError("`average` cannot tell the length of a single step: give more, or time bounds")
        if step > periods.longest_step:
            raise InputError(
                f"average={periods.average!r} cannot be taken of steps that are {step / 86400:.3g} days "
                "apart, which are too long: leave `average` out"
            )
        steps = steps_of(self.calendar, self.stamps, self.bounds, step)
        if len(wrong := np.flatnonzero(steps.upper[:-1] - steps.lower[1:] >= steps.step[:-1] / 2)):
            remedy = "give the times bounds" if self.bounds is None else "correct the time bounds"
            raise InputError(
                f"the steps at {self.describe(self.stamps[wrong[0]])} and the next are unusually close, "
                f"so `average` cannot tell what to weight them by: {remedy}, or average the data first"
            )
        return steps


def _written_length(source: Source, dim: str) -> int:
    """The length along `dim` without the last steps, if a variable has only NaN or its fill value there."""
    fills = [field.unwritten for field in source.fields]
    if source.options.get("absent_chunks") != "fill":
        for chunks in (chunks for store in stored_chunks(source, dim).values() for chunks in store):
            fills[chunks.field] = chunks.fill
    length = source.fields[0].sizes[dim]
    for field, fill in zip(with_unwritten(source).fields, fills, strict=True):
        axis, most, count = (
            field.dims.index(dim),
            max(1, (1 << 20) * field.sizes[dim] // prod(field.array.shape)),
            1,
        )
        while length:
            start = max(0, length - count)
            values = np.moveaxis(np.asarray(field.array[index_along(axis, slice(start, length))]), axis, 0)
            written = np.flatnonzero(
                ((values == values) & (values != fill)).reshape(len(values), -1).any(axis=1)
            )
            length, count = start + int(written.max(initial=-1)) + 1, min(2 * count, most)
            if len(written):
                break
    return length


def _inserted(source: Source, dim: str, places: Array, means: Array) -> tuple[Field, ...]:
    """The fields with these means, of shape (runs, series, features), inserted as steps."""
    others = {
        name: size for name, size in zip(source.sample_dims, source.sample_shape, strict=True) if name != dim
    }
    ends = list(accumulate(prod(source.feature_sizes(field).values()) for field in source.fields))
    fields = []
    for field, values in zip(source.fields, np.split(means, ends[:-1], axis=-1), strict=True):
        sizes = {dim: len(places), **others, **source.feature_sizes(field)}
        steps = xr.Variable(tuple(sizes), values.reshape(*sizes.values())).transpose(*field.dims).values
        fields.append(insert_steps(field, dim, places, steps))
    return tuple(fields)


def _labels(source: Source, axis: TimeAxis, seconds: Array) -> xr.Dataset:
    """The source's labels, with these times in place of all that lay along time."""
    assert source.labels is not None
    labels, dim = source.labels, axis.dim
    repeated = {
        name: unrepeated(name, label, (dim,))
        for name, label in labels.variables.items()
        if dim in label.dims and may_identify(name, label, source.sample_dims)
    }
    name = axis.time.name if dim == UNNAMED and source.kind != "dataframe" else dim
    dates = axis.calendar.dates(seconds)
    return labels.drop_dims(dim).assign_coords(
        {key: step for key, step in repeated.items() if step is not None}
        | {name: xr.Variable(dim, dates, {"standard_name": "time"})}
    )


def _files(source: Source, dim: str, positions: Array, edges: Array) -> tuple[SourceFile, ...]:
    """The files behind the periods. Those that span several have an entry that changes with any of them."""
    if not source.files or dim != source.sample_dims[0]:
        return source.files if (positions >= 0).all() else ()
    numbers = np.where(
        positions < 0, -1, np.searchsorted([file.stop for file in source.files], positions, "right")
    )
    parts, start = [], 0
    for used, periods in groupby(
        np.unique(run).tolist() for run in np.split(numbers, edges[1:-1]) if len(run)
    ):
        files, stop = [source.files[number] for number in used if number >= 0], start + len(list(periods))
        if len(used) == len(files) == 1:
            parts.append(replace(files[0], start=start, stop=stop))
        else:
            names = dict.fromkeys(
                ["earlier data"] * (used[0] < 0) + [file.path for file in files[:1] + files[-1:]]
            )
            versioned = used[0] >= 0 and all(file.version for file in files)
            version = digest([(file.size, file.version, file.ctime) for file in files]) if versioned else ""
            parts.append(SourceFile(" to ".join(names), 0, version, start, stop))
        start = stop
    return tuple(parts) if len({part.path for part in parts}) == len(parts) else ()


@dataclass(frozen=True, eq=False)
class _Stepwise:
    """Fields whose steps have these intervals, and these positions in the data; -1 for a carried run."""

    fields: tuple[Field, ...]
    steps: Steps
    positions: Array

    def means(self, dim: str, chosen: Array, starts: Array) -> tuple[tuple[Field, ...], Array]:
        """The means of the `chosen` steps, in runs that begin where `starts` marks, and those runs' edges."""
        edges, weights = np.append(np.flatnonzero(starts[chosen]), len(chosen)), self.steps.weight[chosen]
        taken = (take_field(field, {dim: chosen}) for field in self.fields)
        return tuple(average_field(field, dim, edges, weights) for field in taken), edges


def _interleaved(steps: Steps, runs: Steps) -> tuple[Steps, Array, Array, Array]:
    """Put steps and earlier runs in order. The steps replace a run that they cover, and else add to it.

    Also returns which steps and which runs are used, and before which of those steps each run goes.
    """
    used_runs = ~steps.cover(runs.lower, runs.upper)
    runs = runs.take(used_runs)
    used_steps = np.searchsorted(runs.lower, steps.middle) <= np.searchsorted(runs.upper, steps.middle)
    steps = steps.take(used_steps)
    places = np.searchsorted(steps.lower, runs.lower)
    both = Steps(*(np.insert(ours, places, theirs) for ours, theirs in zip(steps, runs, strict=True)))
    return both, used_steps, used_runs, places


def _stepwise(source: Source, dim: str, positions: Array, steps: Steps, carried: Carried | None) -> _Stepwise:
    """The steps at these positions, together with any runs that were carried over."""
    if carried is None:
        return _Stepwise(take(source, {dim: positions}).fields, steps, positions)
    steps, used_steps, used_runs, places = _interleaved(steps, carried.runs)
    source = take(source, {dim: positions[used_steps]})
    fields = _inserted(source, dim, places, carried.means[used_runs]) if len(places) else source.fields
    return _Stepwise(fields, steps, np.insert(positions[used_steps], places, -1))


def _check_even(axis: TimeAxis, periods: Periods, steps: Steps, carried: Carried, unfinished: Array) -> None:
    """Refuse steps that complete an `unfinished` period for only some series, which would lose it."""
    for runs in carried.uneven if len(unfinished) else ():
        if (complete := periods.complete(unfinished, _interleaved(steps, runs)[0])).any():
            middle = axis.describe(periods.middles(unfinished[complete])[0])
            raise InputError(
                f"these steps complete the period around {middle} for only some of their members: pass one "
                "member at a time, or all the steps of that period"
            )


def _unfinished(
    source: Source, axis: TimeAxis, stepwise: _Stepwise, left: Array, starts: Array
) -> Unfinished:
    """The means of the latest runs among the steps that are `left`. `starts` marks each period's first."""
    steps, dim = stepwise.steps, axis.dim
    starts = starts | steps.breaks()
    step_bytes = 8 * source.n_features * source.n_samples // len(axis.stamps)
    kept = min(max(_RUN_BYTES // max(step_bytes, 1), _FEWEST_RUNS), _MOST_RUNS)
    if len(firsts := left[starts[left]]) > kept:
        dropped, left = left[left < firsts[-kept]], left[left >= firsts[-kept]]
        if len(dropped := dropped[stepwise.positions[dropped] < 0]):
            warnings.warn(
                f"only {kept} runs of steps can wait for their periods to be completed, so the one from "
                f"{axis.describe(steps.lower[dropped[0]])} is let go: to add its period, pass all of its "
                "steps",
                stacklevel=2,
            )
    fields, edges = stepwise.means(dim, left, starts)
    intervals = np.column_stack(steps.take(left).joined(edges)) if len(left) else np.empty((0, 4))
    labels = _labels(source, axis, intervals[:, :2].mean(axis=1))
    return Unfinished(
        replace(source, fields=fields, labels=labels, files=()), dim, intervals, axis.calendar.kind
    )


def average(
    source: Source,
    axis: TimeAxis,
    keep: Array,
    periods: Periods,
    known_step: float,
    *,
    growing: bool,
    carry: Carry | None,
) -> Source:
    """Return the means of the complete periods among the steps that `keep` marks, stamped at their middles.

    The other periods are counted in the result's notes, and the latest runs of their steps are its
    `unfinished`.
    """
    positions = np.flatnonzero(keep[: _written_length(source, axis.dim)] if growing else keep)
    own, carried = axis.steps(periods, known_step).take(positions), carry(source, axis) if carry else None
    stepwise = _stepwise(source, axis.dim, positions, own, carried)

    numbers = periods.of(stepwise.steps.middle)
    distinct, which = np.unique(numbers, return_inverse=True)
    complete, starts = periods.complete(distinct, stepwise.steps), np.diff(which, prepend=-1) != 0
    if carried is not None:
        _check_even(axis, periods, own, carried, np.intersect1d(distinct[~complete], periods.of(own.middle)))

    whole = np.flatnonzero(complete[which])
    fields, edges = stepwise.means(axis.dim, whole, starts)
    notes = {} if complete.all() else {"incomplete_periods": int(np.count_nonzero(~complete))}
    return replace(
        source,
        fields=fields,
        labels=_labels(source, axis, periods.middles(distinct[complete])),
        files=_files(source, axis.dim, stepwise.positions[whole], edges),
        notes={**source.notes, **notes},
        unfinished=_unfinished(source, axis, stepwise, np.flatnonzero(~complete[which]), starts),
    )
