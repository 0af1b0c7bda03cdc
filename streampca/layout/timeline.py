"""How samples are spaced in time, and which of them follow each other."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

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


def _counted(steps: Array, usual: float) -> Array:
    """Steps as whole numbers of the usual one."""
    return np.asarray(np.clip(np.rint(steps / usual), 1, _FAR), np.int64)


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

    Attributes
    ----------
    dim : str
        The sample dimension along which they run.
    timeline : Timeline or None
        None where the samples have only their order.
    ticks : ndarray of int, of shape (n_samples,)
        Each sample's place, in steps. Those of consecutive samples differ by 1, and members lie far apart.
    """

    dim: str
    timeline: Timeline | None
    ticks: Array

    @classmethod
    def of(cls, source: Source) -> Series:
        dims, shape, line = source.sample_dims, source.sample_shape, Timeline.of(source)
        if source.n_samples < 3:
            raise InputError(f"a series needs 3 samples, and the data has {source.n_samples}: give more")
        axis, steps = len(dims) - 1, None
        if line is not None and len(line.distinct) > 1:
            grid = line.positions.reshape(shape)
            # A forecast's time changes with its start and with its lead. The finer one makes the series.
            axis = int(
                np.argmin([usual_step(np.abs(np.diff(grid, axis=n))) or np.inf for n in range(len(dims))])
            )
            steps = np.diff(np.moveaxis(grid, axis, -1))
            if not ((steps > 0).all() or (steps < 0).all()):
                _refuse_disorder(source, line, dims[axis])
                steps = None
        series = np.ones((*shape[:axis], *shape[axis + 1 :], shape[axis]), np.int64)
        if steps is not None:
            series[..., 1:] = _counted(np.abs(steps), usual_step(np.abs(steps)))
        series[..., 0] = _FAR
        ticks = np.moveaxis(np.cumsum(series).reshape(series.shape), -1, axis).ravel()
        return cls(dims[axis], None if steps is None else line, ticks)

    def ticks_of(self, rows: Array) -> Array:
        """The ticks of some samples, in their own usual step. Januaries alone follow each other."""
        order = np.argsort(ticks := self.ticks[rows], kind="stable")
        steps = np.diff(ticks[order], prepend=0)
        if 1 < (usual := usual_step(steps[steps < _FAR])) < np.inf:
            ticks[order] = np.cumsum(np.where(steps < _FAR, _counted(steps, usual), _FAR))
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
