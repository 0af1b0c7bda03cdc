"""Arithmetic on dates that is the same in every calendar and time zone."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cftime
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.errors import InputError
from streampca.typing import Array

DateIndex: TypeAlias = "pd.DatetimeIndex | xr.CFTimeIndex"

DAY = 86400
EPOCH = "seconds since 1970-01-01"
_FIELDS = {"month": (1, 12), "day": (1, 31), "hour": (0, 23), "minute": (0, 59), "second": (0, 59)}
_CLOCK = r"[ T](\d\d?)(?::(\d\d)(?::(\d\d)(?:\.\d*)?)?)?(?:Z|[+-]\d\d:\d\d)?"
_ZONED = re.compile(r":\d\d(\.\d*)?(Z|[+-]\d\d:\d\d)$")
_LEAP_CYCLE = 1461 * DAY  # four Julian years
_DATE = re.compile(rf"(\d{{1,5}})(?:-(\d\d?)(?:-(\d\d?)(?:{_CLOCK})?)?)?")


def _date_range(date: Any) -> tuple[int, int]:
    """The first and last instants that a date covers, as the digits YYYYMMDDhhmmss."""
    match = _DATE.fullmatch(str(date).strip())
    year, *rest = [int(field) for field in match.groups() if field] if match else [0]
    if not match or any(not low <= n <= high for n, (low, high) in zip(rest, _FIELDS.values(), strict=False)):
        raise InputError(f"{date!r} is not a date: write it as 1991, 1991-03 or 1991-03-15")
    digits, unstated = int(f"{year}" + "".join(f"{field:02d}" for field in rest)), 100 ** (5 - len(rest))
    return digits * unstated, (digits + 1) * unstated - 1


def is_instant(date: Any) -> bool:
    """Whether a date is written to the second."""
    match = _DATE.fullmatch(str(date).strip())
    return match is not None and all(match.groups())


def _range_in(index: DateIndex, date: Any) -> tuple[int, int]:
    """The `_date_range` of a date on the clock of an index. Dates with no zone are in UTC."""
    covered = _date_range(date)
    if isinstance(index, xr.CFTimeIndex) or not _ZONED.search(str(date)):
        return covered
    try:
        return _date_range(pd.Timestamp(date).tz_convert(index.tz))
    except ValueError:
        raise InputError(f"{date!r} is not a date in the data's calendar: give one that is") from None


def within(index: DateIndex, first: Any, last: Any) -> NDArray[np.bool_]:
    """Mark the dates from the start of `first` to the end of `last`, so that "2020" covers all of that year.

    The ends may come in either order, and None leaves one open. Those that state no time zone are in the
    dates' own.
    """
    ends = [
        (never, never) if end is None else _range_in(index, end)
        for end, never in ((first, -np.inf), (last, np.inf))
    ]
    (low, _), (_, high) = ends if ends[0][0] <= ends[1][1] else ends[::-1]
    digits = _digits(index)
    return np.asarray((low <= digits) & (digits <= high))


def among(index: DateIndex, dates: Sequence[Any]) -> NDArray[np.bool_]:
    """Mark the dates that lie within any of these years, months, days or times."""
    starts, ends = np.sort(np.array([_range_in(index, date) for date in dates], np.int64).reshape(-1, 2).T)
    digits = _digits(index)
    return np.asarray(np.searchsorted(starts, digits, "right") > np.searchsorted(ends, digits))


def _digits(index: DateIndex) -> NDArray[np.int64]:
    digits = np.asarray(index.year, np.int64)
    for name in _FIELDS:
        digits = digits * 100 + np.asarray(getattr(index, name))
    return digits


@dataclass(frozen=True)
class Calendar:
    """Converts between dates of one kind, seconds since 1970, and months since the year zero.

    Attributes
    ----------
    name : str or None
        The calendar of cftime's dates; None for NumPy's.
    zone : tzinfo or None
        In which days and months begin.
    """

    name: str | None = None
    zone: Any = None

    @classmethod
    def of(cls, index: DateIndex) -> Calendar:
        return cls(index[0].calendar) if isinstance(index, xr.CFTimeIndex) else cls(None, index.tz)

    @property
    def kind(self) -> str:
        """A name that is the same for calendars whose seconds can be compared."""
        return "standard" if self.name in (None, "gregorian", "proleptic_gregorian") else str(self.name)

    def seconds(self, dates: Any) -> NDArray[np.float64]:
        """Whole seconds, so that times which went through floats are equal again."""
        if self.name:
            return np.rint(np.asarray(cftime.date2num(np.ravel(dates), EPOCH, self.name), np.float64))
        index = pd.DatetimeIndex(dates)
        stamps = np.asarray(index.tz_convert(None) if index.tz else index)
        return np.asarray(np.rint((stamps - np.datetime64(0, "s")) / np.timedelta64(1, "s")))

    def dates(self, seconds: Array) -> DateIndex:
        if self.name:
            return xr.CFTimeIndex(list(cftime.num2date(seconds, EPOCH, self.name)))  # type: ignore[no-untyped-call]
        index = pd.DatetimeIndex(np.rint(seconds).astype(np.int64).astype("M8[s]").astype("M8[us]"))
        return index.tz_localize("UTC").tz_convert(self.zone) if self.zone else index

    def _from_wall_clock(self, dates: Array) -> NDArray[np.float64]:
        index = pd.DatetimeIndex(dates.astype("M8[s]"))
        if self.zone:
            index = index.tz_localize(self.zone, np.ones(len(index), bool), "shift_forward")
        return self.seconds(index)

    def month_starts(self, months: Array) -> NDArray[np.float64]:
        if self.name:
            # The first winter of a record from the year 1 begins in a year that some calendars lack.
            early = (months < 12) & (self.name in ("standard", "gregorian", "julian"))
            numbers = (months + 48 * early).tolist()
            firsts = [cftime.datetime(n // 12, n % 12 + 1, 1, calendar=self.name) for n in numbers]
            return np.asarray(self.seconds(np.array(firsts)) - _LEAP_CYCLE * early)
        return self._from_wall_clock((months - 1970 * 12).astype("M8[M]"))

    def day_starts(self, days: Array) -> NDArray[np.float64]:
        """The seconds at which these days, counted from 1970, begin."""
        return days * float(DAY) if self.name else self._from_wall_clock(days.astype("M8[D]"))

    def months(self, seconds: Array) -> Array:
        """The month that each time lies in."""
        ends = self.dates(np.array([seconds.min(), seconds.max()]))
        first, last = np.asarray(ends.year) * 12 + np.asarray(ends.month) - 1
        starts = self.month_starts(np.arange(first, last + 1))
        return np.asarray(first + np.searchsorted(starts, seconds, "right") - 1)

    def days(self, seconds: Array) -> Array:
        """The day that each time lies in."""
        first, last = int(seconds.min() // DAY) - 1, int(seconds.max() // DAY) + 1
        return np.asarray(
            first + np.searchsorted(self.day_starts(np.arange(first, last + 1)), seconds, "right") - 1
        )
