"""How samples are spaced in time, and which of them follow each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.dates import DAY, Calendar
from streampca.layout.labels import sample_sizes
from streampca.layout.times import as_index, time_of
from streampca.readers.cf import named_as_time
from streampca.readers.source import Source
from streampca.readers.times import dates_of
from streampca.typing import Array

_FAR = 1 << 20  # steps, over which no correlation lasts
_HOUR = 3600


def usual_step(steps: Array) -> float:
    """The step of a record that may have more gaps than not."""
    return float(np.quantile(steps, 0.25, method="lower")) if steps.size else np.inf


def count_steps(times: Array, members: Array | None = None, step: float = 0.0) -> tuple[Array, float]:
    """Count the steps to each time from the one before it on the last axis. Return the step too.

    The count is infinite at the start of each of the `members`. A `step` of 0 stands for the usual one.
    """
    counts = np.full(times.shape, np.inf)
    same = True if members is None else members[..., 1:] == members[..., :-1]
    np.subtract(times[..., 1:], times[..., :-1], out=counts[..., 1:], where=same)
    if not step and (intervals := counts[np.isfinite(counts)]).size:
        step = usual_step(np.abs(intervals, out=intervals))
    counts /= step or 1
    return counts, step


def _whole(counts: Array) -> Array:
    """Round counts of steps to whole numbers from 1 to `_FAR`."""
    return np.asarray(np.clip(np.rint(counts), 1, _FAR), np.int64)


@dataclass(frozen=True, eq=False)
class Timeline:
    """Each sample's time.

    Attributes
    ----------
    times : ndarray of shape (n_samples,)
        Seconds since 1970 in `calendar`, or without one, plain numbers.
    """

    times: Array
    calendar: Calendar | None = None

    @classmethod
    def of(cls, source: Source, *, stamps: bool = False) -> Timeline | None:
        """The samples' valid times, or their `stamps` whatever the bounds. None if they have no times."""
        if (time := time_of(source)) is None:
            return None
        label = time.timestamps if stamps else time.valid
        if (dates := dates_of(label)) is None:
            line = cls(label.values.astype(float).ravel())
        else:
            line = cls._of_dates(as_index(dates))
        own = xr.Variable(label.dims, line.times.reshape(label.shape))
        return cls(own.set_dims(sample_sizes(source)).values.ravel(), line.calendar)  # type: ignore[no-untyped-call]

    @classmethod
    def _of_dates(cls, index: pd.DatetimeIndex | xr.CFTimeIndex) -> Timeline:
        if isinstance(index, xr.CFTimeIndex):
            return cls((calendar := Calendar.of(index)).seconds(index.values), calendar)
        # Days and months are those of the dates' own zone, and hours are the same everywhere.
        local, utc = (
            cls(np.asarray((dates - pd.Timestamp(0).as_unit("s")).total_seconds()), Calendar())
            for dates in (index.tz_localize(None), index.tz_convert(None) if index.tz else index)
        )
        return local if utc.least >= DAY - _HOUR else utc

    @cached_property
    def distinct(self) -> Array:
        return np.unique(self.times)

    @cached_property
    def least(self) -> float:
        """The shortest step between two times."""
        return float(np.diff(self.distinct).min(initial=np.inf))

    @cached_property
    def spacing(self) -> float:
        """The usual step between two times."""
        return usual_step(np.diff(self.distinct))

    @cached_property
    def monthly(self) -> bool:
        """Whether the steps are months or several of them, and so are not all equally long."""
        if self.calendar is None or self.least < 27 * DAY:
            return False
        months, steps = self.calendar.months(self.distinct), np.diff(self.distinct)
        # Steps of a fixed length, such as 45 days, drift through the months. Their ends differ by 3 days.
        fixed = len(steps) > 2 and not (steps % self.least).any()
        drifts = fixed and np.ptp(self.distinct - self.calendar.month_starts(months)) > 4 * DAY
        return bool(np.diff(months).all() and not drifts)

    @cached_property
    def positions(self) -> Array:
        """The times in a unit that makes regular steps equal: months since the year zero, if `monthly`."""
        return self.calendar.months(self.times) if self.calendar and self.monthly else self.times

    @cached_property
    def step(self) -> float:
        """The usual step between two `positions`."""
        return usual_step(np.diff(np.unique(self.positions)))


@dataclass(frozen=True, eq=False)
class Series:
    """The samples as series in time: one for each ensemble member.

    `of` takes any spacing. A method that needs even steps chooses its own `axis` and `times`, and checks what
    `steps` finds.

    Attributes
    ----------
    sizes : mapping
        Of the sample dimensions.
    axis : int
        The one along which the series run. It is past the last if the samples have one time.
    times : ndarray of shape (n_samples,) or None
        In any unit. None where the samples have only their order.
    members : ndarray of shape (n_samples,) or None
        A number for each sample's member, where that may change along `axis` too.
    timeline : Timeline or None
        What `of` took the times from.
    """

    sizes: Mapping[str, int]
    axis: int
    times: Array | None = None
    members: Array | None = None
    timeline: Timeline | None = None

    @classmethod
    def of(cls, source: Source) -> Series:
        """Arrange the samples by their times, which may rise or fall, or else by their order."""
        sizes, line = sample_sizes(source), Timeline.of(source)
        if source.n_samples < 3:
            raise InputError(f"a series needs 3 samples, and the data has {source.n_samples}: give more")
        if line is None or len(line.distinct) < 2:
            return cls(sizes, len(sizes) - 1)
        grid = line.positions.reshape(source.sample_shape)
        # A forecast's time changes with its start and with its lead. The finer one makes the series.
        axis = int(np.argmin([usual_step(np.abs(np.diff(grid, axis=n))) or np.inf for n in range(grid.ndim)]))
        series = cls(sizes, axis, line.positions, timeline=line)
        counts = series.steps()[0][..., 1:]
        if (counts > 0).all() or (counts < 0).all():
            return series
        _refuse_disorder(source, line, series.dim)
        return cls(sizes, axis)

    @property
    def dim(self) -> str:
        """The name of `axis`."""
        return list(self.sizes)[self.axis]

    @property
    def has_dim(self) -> bool:
        """Whether time is a dimension of the samples, and not a scalar."""
        return self.axis < len(self.sizes)

    def by_time(self, values: Array) -> Array:
        """Give a value for each sample the samples' shape, with `axis` moved last."""
        shape = (*self.sizes.values(), *[1] * (not self.has_dim))
        return np.moveaxis(values.reshape(shape), self.axis, -1)

    def by_sample(self, values: Array) -> Array:
        """Move the last axis back to its place."""
        return np.moveaxis(values, -1, self.axis)

    def steps(self, step: float = 0.0) -> tuple[Array, float]:
        """Do as `count_steps` does, for the samples `by_time`. With no times, each is one step on."""
        members = None if self.members is None else self.by_time(self.members)
        if self.times is not None:
            return count_steps(self.by_time(self.times), members, step)
        order = np.arange(prod(self.sizes.values()), dtype=float)
        return count_steps(order.reshape(self.by_time(order).shape), members, 1.0)

    @cached_property
    def ticks(self) -> Array:
        """Each sample's place, in whole steps. Consecutive samples differ by 1, and members lie far apart."""
        counts = _whole(np.abs(self.steps()[0]))
        return self.by_sample(np.cumsum(counts).reshape(counts.shape)).ravel()

    def ticks_of(self, rows: Array) -> Array:
        """The ticks of some samples, in their own usual step. Januaries alone follow each other."""
        order = np.argsort(ticks := self.ticks[rows], kind="stable")
        steps = np.diff(ticks[order], prepend=0)
        if 1 < (usual := usual_step(steps[steps < _FAR])) < np.inf:
            ticks[order] = np.cumsum(np.where(steps < _FAR, _whole(steps / usual), _FAR))
        return np.asarray(ticks)


def _refuse_disorder(source: Source, line: Timeline, dim: str) -> None:
    """Raise for times that are out of order, unless they may be mere numbers, such as those of stations."""
    time = time_of(source)
    assert time is not None
    if line.calendar or named_as_time(time.name, time.timestamps.attrs, loosely=True):
        raise InputError(
            f"the times in {time.name!r} repeat or are out of order along {dim!r}, so serial correlation "
            "cannot be measured: sort the data by time, and give ensemble members a dimension of their own"
        )
