"""Averaging a source over days, months, seasons or years."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from math import prod
from typing import TypeAlias

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout.dates import Calendar
from streampca.layout.labels import UNNAMED, format_label
from streampca.layout.periods import Periods, Steps, steps_of, usual_step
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

# Given a source and its time axis, the runs of steps that earlier data left unfinished, in order, and their
# means, of shape (runs, series, features).
Carry: TypeAlias = Callable[[Source, "TimeAxis"], "tuple[Steps, Array] | None"]

_KEPT_RUNS = 8  # of steps in unfinished periods; each takes the memory of a sample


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
        if not (step := self.step(known_step)):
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
            signed = used[0] >= 0 and all(file.version for file in files)
            version = digest([(file.size, file.version, file.ctime) for file in files]) if signed else ""
            parts.append(SourceFile(" to ".join(names), 0, version, start, stop))
        start = stop
    return tuple(parts) if len({part.path for part in parts}) == len(parts) else ()


def average(
    source: Source,
    axis: TimeAxis,
    keep: Array,
    period: str,
    months: tuple[int, ...],
    known_step: float,
    growing: bool,
    carry: Carry | None,
) -> Source:
    """Return the means of the complete periods among the steps that `keep` marks, stamped at their middles.

    The other steps are counted in the result's notes, and the latest runs of them are its `unfinished`.
    """
    dim, periods = axis.dim, Periods(axis.calendar, period, months)
    positions = np.flatnonzero(keep[: _written_length(source, dim)] if growing else keep)
    steps = axis.steps(periods, known_step).take(positions)
    stepwise, carried = take(source, {dim: positions}), carry and carry(source, axis)
    fields = stepwise.fields
    if carried:
        # The data takes the place of a run that it holds all of, and otherwise adds to it.
        wanted = np.flatnonzero(~steps.cover(carried[0].lower, carried[0].upper))
        runs, means = carried[0].take(wanted), carried[1][wanted]
        held = np.searchsorted(runs.lower, steps.middle) > np.searchsorted(runs.upper, steps.middle)
        positions, steps = positions[~held], steps.take(~held)
        places = np.searchsorted(steps.lower, runs.lower)
        stepwise = take(source, {dim: positions})
        fields = _inserted(stepwise, dim, places, means) if len(places) else stepwise.fields
        steps = Steps(*(np.insert(ours, places, theirs) for ours, theirs in zip(steps, runs, strict=True)))
        positions = np.insert(positions, places, -1)

    def means_of(chosen: Array, starts: Array, seconds: Callable[[Array], Array]) -> tuple[Source, Array]:
        """The means of the `chosen` steps, in runs that begin at `starts`, and the edges of those runs."""
        edges = np.append(np.flatnonzero(starts[chosen]), len(chosen))
        averaged = (
            average_field(take_field(f, {dim: chosen}), dim, edges, steps.weight[chosen]) for f in fields
        )
        labels = _labels(source, axis, seconds(edges) if len(chosen) else np.empty(0))
        return replace(source, fields=tuple(averaged), labels=labels, files=()), edges

    numbers = periods.of(steps.middle) if len(positions) else positions
    distinct, firsts, which = np.unique(numbers, return_index=True, return_inverse=True)
    complete = periods.complete(distinct, steps) if len(distinct) else np.zeros(0, bool)
    starts, whole = np.isin(np.arange(len(numbers)), firsts), np.flatnonzero(complete[which])
    result, edges = means_of(whole, starts, lambda _: periods.middles(distinct[complete]))

    left = np.flatnonzero(~complete[which])
    starts = starts | steps.breaks()
    if len(run_starts := left[starts[left]]) > _KEPT_RUNS:
        left = left[left >= run_starts[-_KEPT_RUNS]]
    rest, run_edges = means_of(left, starts, lambda edges: steps.take(left).joined(edges).middle)
    intervals = np.column_stack(steps.take(left).joined(run_edges)) if len(left) else np.empty((0, 4))
    notes = {"incomplete_periods": int(np.count_nonzero(~complete))} if not complete.all() else {}
    return replace(
        result,
        files=_files(source, dim, positions[whole], edges),
        notes={**source.notes, **notes},
        unfinished=Unfinished(rest, dim, intervals, axis.calendar.kind),
    )
