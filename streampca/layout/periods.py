"""Which steps make up each day, month, season or year, and whether those periods are complete.

All times here are seconds since 1970 in the data's calendar. A step belongs to the period of its middle.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from streampca.errors import InputError
from streampca.layout.dates import DAY, Calendar
from streampca.typing import Array

AVERAGES = ("day", "month", "season", "year")
_INITIALS = "JFMAMJJASOND"
MONTHLY = (27 * DAY, 32 * DAY)  # the lengths of a step that stands for a calendar month


def checked_months(months: Any) -> tuple[int, ...]:
    """Convert the option `months` to numbers from 1 to 12, in the order given."""
    if isinstance(months, str):
        starts = [start for start in range(12) if (2 * _INITIALS).startswith(months.upper(), start)]
        if len(starts) == 1 and len(months) <= 12:
            return tuple((starts[0] + offset) % 12 + 1 for offset in range(len(months)))
    else:
        numbers = np.ravel(np.array(months, object)).tolist()
        valid = all(
            isinstance(n, Integral) and not isinstance(n, bool) and 1 <= int(n) <= 12 for n in numbers
        )
        if numbers and valid and len(set(numbers)) == len(numbers):
            return tuple(map(int, numbers))
    raise InputError(
        f"months={months!r} does not say which months: give the initials of consecutive ones, such as 'DJF', "
        "or distinct numbers from 1 to 12"
    )


class Steps(NamedTuple):
    """Intervals of time, each one step of the data or the mean of a run of them.

    Attributes
    ----------
    lower, upper : ndarray
        Their ends.
    step : ndarray
        The length of one step of the data there.
    weight : ndarray
        The sum of the lengths of its steps.
    """

    lower: Array
    upper: Array
    step: Array
    weight: Array

    @classmethod
    def between(cls, lower: Array, upper: Array) -> Steps:
        return cls(lower, upper, upper - lower, upper - lower)

    @property
    def middle(self) -> Array:
        return np.asarray((self.lower + self.upper) / 2)

    def take(self, index: Array) -> Steps:
        return Steps(*(column[index] for column in self))

    def breaks(self) -> Array:
        """Mark the first step, and each that follows a gap which could hold the middle of another."""
        gaps = self.lower[1:] - self.upper[:-1] >= np.minimum(self.step[1:], self.step[:-1]) / 2
        return np.append(True, gaps)[: len(self.lower)]

    def joined(self, edges: Array) -> Steps:
        """Make one interval of the steps between each pair of `edges`."""
        starts = edges[:-1]
        sums = np.minimum.reduceat(self.step, starts), np.add.reduceat(self.weight, starts)
        return Steps(self.lower[starts], self.upper[edges[1:] - 1], *sums)

    def cover(self, lower: Array, upper: Array) -> Array:
        """Whether these steps, which are in order, leave no step missing from each of those intervals."""
        if not len(self.lower):
            return np.zeros(len(lower), bool)
        firsts = np.flatnonzero(self.breaks())
        lasts = np.append(firsts[1:], len(self.lower)) - 1
        run = np.searchsorted((self.lower - self.step / 2)[firsts], lower) - 1
        return np.asarray((run >= 0) & ((self.upper + self.step / 2)[lasts][run] >= upper))


def usual_step(stamps: Array, known: float) -> float:
    """The seconds between most of these ascending times. A few times say less than a `known` step does."""
    spacings = np.sort(np.diff(stamps))
    if not len(spacings):
        return known
    step = float(spacings[(len(spacings) - 1) // 2])
    regular = len(spacings) > 1 and spacings[-1] <= 1.5 * spacings[0]
    # Two winters of monthly means may be as few as two steps, far apart.
    return known if known and known < step and (spacings[0] <= 1.5 * known or not regular) else step


def steps_of(calendar: Calendar, stamps: Array, bounds: Sequence[Array] | None, step: float) -> Steps:
    """The interval that each time stands for: that of its bounds, or else one of the usual `step`."""
    if bounds is not None:
        lower, upper = bounds
    elif DAY % step == 0 and not (calendar.zone and step < DAY):
        days = calendar.days(stamps)
        midnight = calendar.day_starts(days)
        lower = midnight if step == DAY else stamps - (stamps - midnight) % step
        upper = calendar.day_starts(days + 1) if step == DAY else lower + step
    else:
        shift = 0 if DAY % step == 0 else step / 2
        lower, upper = stamps - shift, stamps - shift + step
    monthly = (MONTHLY[0] <= upper - lower) & (upper - lower <= MONTHLY[1])
    if monthly.all() and (np.diff(months := calendar.months((lower + upper) / 2)) > 0).all():
        lower, upper = calendar.month_starts(months), calendar.month_starts(months + 1)
    return Steps.between(lower, upper)


@dataclass(frozen=True)
class Periods:
    """The periods of one option `average`, within some `months` of each year. They are numbered in order."""

    calendar: Calendar
    average: str
    months: tuple[int, ...] = ()

    @property
    def longest_step(self) -> float:
        return 1.1 * DAY if self.average == "day" else MONTHLY[1]

    def _offsets(self) -> list[list[int]]:
        """For each period of a year, its months as counted from that year's January."""
        chosen = [month - 1 for month in self.months or range(1, 13)]
        if self.average == "month":
            return [[month] for month in sorted(chosen)]
        if self.average == "year":
            return [sorted(chosen)]
        if not self.months:
            return [[first, first + 1, first + 2] for first in (2, 5, 8, 11)]
        runs = []
        for first in sorted(month for month in chosen if (month - 1) % 12 not in chosen) or chosen[:1]:
            length = next((n for n in range(12) if (first + n) % 12 not in chosen), 12)
            runs.append(list(range(first, first + length)))
        return runs

    def of(self, times: Array) -> Array:
        """The period of each of these times, which lie in `months`."""
        if not len(times):
            return np.empty(0, int)
        if self.average == "day":
            return self.calendar.days(times)
        offsets, table = self._offsets(), np.zeros(12, int)
        for number, run in enumerate(offsets):
            for month in run:
                table[month % 12] = number - len(offsets) * (month >= 12)
        years, months = np.divmod(self.calendar.months(times), 12)
        return np.asarray(years * len(offsets) + table[months])

    def _parts(self, periods: Array) -> tuple[Array, Array, Array]:
        """The starts and ends of the days or months of these periods, and where each period's begin."""
        if not len(periods):
            return np.empty(0), np.empty(0), np.empty(0, int)
        if self.average == "day":
            starts = self.calendar.day_starts
            return starts(periods), starts(periods + 1), np.arange(len(periods))
        offsets = self._offsets()
        years, numbers = np.divmod(periods, len(offsets))
        parts = [12 * year + np.array(offsets[number]) for year, number in zip(years, numbers, strict=True)]
        months, firsts = np.concatenate(parts), np.cumsum([0, *map(len, parts[:-1])])
        return self.calendar.month_starts(months), self.calendar.month_starts(months + 1), firsts

    def middles(self, periods: Array) -> Array:
        lower, upper, firsts = self._parts(periods)
        return np.asarray((lower[firsts] + np.maximum.reduceat(upper, firsts)) / 2)

    def complete(self, periods: Array, steps: Steps) -> Array:
        """Whether the steps cover each of these periods."""
        lower, upper, firsts = self._parts(periods)
        return np.asarray(np.logical_and.reduceat(steps.cover(lower, upper), firsts))
