"""Which time of an index goes with each time of a field, whose stamps and calendar may differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.layout.dates import DAY, Calendar
from streampca.layout.labels import format_label
from streampca.layout.periods import Periods, Steps, steps_of
from streampca.layout.timeline import Timeline
from streampca.models.regression.lag import Lag
from streampca.typing import Array

_UNLIKE = 1.5  # the ratio from which two steps are of different lengths
_PARTS = 16  # of the shortest step, within which irregular times are the same
_YEARS = (1, 9999)


def _calendar(line: Timeline) -> Calendar:
    assert line.calendar is not None
    return line.calendar


def _first_time(line: Timeline, last: bool = False) -> str:
    time = line.distinct[-1:] if last else line.distinct[:1]
    return format_label(line.calendar.dates(time)[0] if line.calendar else time[0]).removesuffix(" 00:00:00")


def _duration(seconds: float) -> str:
    return f"{seconds / DAY:.3g} days" if seconds > DAY else f"{seconds / 3600:.3g} hours"


def _as_dates(line: Timeline) -> Timeline:
    """Read plain numbers as years, for a series that is to be matched with dates."""
    if line.calendar:
        return line
    if (line.times % 1).any() or line.distinct[0] < _YEARS[0] or line.distinct[-1] > _YEARS[1]:
        raise InputError(
            "one of the data and the index has dates, and the other plain numbers: give both dates, or pass "
            "the index as a bare array, which is matched by position"
        )
    return Timeline(Calendar().month_starts(12 * line.times.astype(int)), Calendar())


def _side(line: Timeline) -> int:
    """1 if every stamp is on the first day of a month, -1 if on the last, and else 0."""
    starts, months = _calendar(line).month_starts, line.positions
    return int((line.times - starts(months) < DAY).all()) - int(
        (starts(months + 1) - line.times <= DAY).all()
    )


def _names_years(line: Timeline) -> bool:
    """Whether the stamps are all 1 January or all 31 December, and so may stand for nothing but a year."""
    side = _side(line)
    return bool(side and (line.positions % 12 == (0 if side > 0 else 11)).all())


def _moved(line: Timeline, months: int, calendar: Calendar) -> Array:
    """The same day and hour so many months later in `calendar`; NaN where it has no such day."""
    own = _calendar(line)
    distinct, which = np.unique(own.months(line.times), return_inverse=True)
    times = line.times + (calendar.month_starts(distinct + months) - own.month_starts(distinct))[which]
    return np.where(times < calendar.month_starts(distinct + months + 1)[which], times, np.nan)


def _stretched(times: Array, months: int, calendar: Calendar) -> Array:
    """The times that lie as far through the month that is so many later."""
    reached = np.arange(calendar.months(times).min(), calendar.months(times).max() + 2)
    return np.interp(times, calendar.month_starts(reached), calendar.month_starts(reached + months))


def _in_periods(periods: Periods, times: Array) -> Array:
    """The period of each time, or NaN outside the selected months."""
    chosen = np.isin(periods.calendar.months(times) % 12 + 1, periods.months or range(1, 13))
    return np.where(chosen, periods.of(times), np.nan)


@dataclass(frozen=True, eq=False)
class TimeMatch:
    """Matches the times of an index, moved later by `lag`, with those of a field.

    Attributes
    ----------
    field : Timeline
    unselected : Timeline
        The field's times before any were left out, which have its real step.
    periods : Periods or None
        What the field's samples are the means of.
    """

    field: Timeline
    unselected: Timeline
    periods: Periods | None
    lag: Lag

    @cached_property
    def _shift(self) -> tuple[int, float]:
        """The lag in months, and in seconds or the times' own unit."""
        steps, line = self.lag.steps, self.unselected
        if (self.lag.months or self.lag.seconds) and line.calendar is None:
            raise InputError("`lag` is a duration, but the data has no dates: give a number of steps")
        if self.periods and self.periods.average in ("day", "month"):
            months, seconds = (steps, 0.0) if self.periods.average == "month" else (0, steps * DAY)
        else:
            months, seconds = (steps * int(line.step), 0.0) if line.monthly else (0, steps * line.step)
        return self.lag.months + months, self.lag.seconds + seconds

    def keys(self, index: Timeline, members: Array, values: Array) -> tuple[Array, Array, Array, Array]:
        """Return keys for the field's samples and for the index's rows, which are equal where they match.

        Then come the member and the values of each of those rows, which may be means of the given ones.
        """
        match, given = self, index
        if len(index.distinct) < 3:
            raise InputError(f"the index has {len(index.distinct)} times, and needs 3: give a longer record")
        if bool(index.calendar) != bool(self.field.calendar):
            match = replace(self, field=_as_dates(self.field), unselected=_as_dates(self.unselected))
            index = _as_dates(index)
        if self.periods and index.spacing <= (
            {"day": DAY / _UNLIKE, "month": 26 * DAY}.get(self.periods.average) or self.periods.longest_step
        ):
            match, index, members, values = match._averaged(index, members, values)
        elif index.calendar:
            match._check_steps(index)
        found = match._found(index)
        if found is None:
            field = self.field
            raise InputError(
                f"the index, from {_first_time(given)} to {_first_time(given, True)}, has no time "
                f"{'at this lag ' * any(self.lag)}in common with the data, from {_first_time(field)} to "
                f"{_first_time(field, True)}: give one that covers the same days, months or seasons, or pair "
                "other seasons with a `lag` such as '6 months'"
            )
        months = match._shift[0]
        if index.monthly and months % index.step and replace(match, lag=Lag())._found(index):
            raise InputError(
                f"the index has a value every {index.step:g} months, so it cannot lead by {months}: give a "
                "multiple of that as `lag`, or a monthly index"
            )
        return *found, members, values

    def _check_steps(self, index: Timeline) -> None:
        """Refuse an index whose values stand for longer or shorter times than the field's samples."""
        field, steps = self.field, f"a step of {_duration(index.spacing)}"
        if index.least > _UNLIKE * max(field.spacing, self.unselected.spacing):
            raise InputError(
                f"the index has {steps}, and the data of {_duration(field.spacing)}: bring the data to the "
                "index's steps with `months` and `average`"
            )
        seasonal = self.periods and self.periods.average == "season" and index.monthly
        if self.unselected.least > _UNLIKE * index.spacing and not seasonal:
            raise InputError(
                f"the index has {steps}, and the data of {_duration(self.unselected.spacing)}: average the "
                "index to the data's steps, or select those times. For daily or monthly data, `average` does "
                "that to both"
            )

    def _averaged(
        self, index: Timeline, members: Array, values: Array
    ) -> tuple[TimeMatch, Timeline, Array, Array]:
        """Average the index over the periods that lie `lag` before the field's. Gaps leave a period out."""
        assert self.periods is not None
        periods, (months, seconds) = replace(self.periods, calendar=_calendar(index)), self._shift
        if seconds and index.monthly:
            raise _not_in_months()
        rest = Lag(months=months) if periods.average == "day" else Lag()
        parts = [(np.empty(0), members[:0], values[:0])]
        for rows in pd.Series(members).groupby(members).indices.values():
            rows = rows[np.argsort(index.times[rows])]
            steps = steps_of(periods.calendar, index.times[rows], None, index.spacing)
            ends = (_stretched(end + seconds, months - rest.months, periods.calendar) for end in steps[:2])
            moved = Steps.between(*ends)
            numbers = _in_periods(periods, moved.middle)
            if not (inside := ~np.isnan(numbers)).any():
                continue
            distinct, firsts = np.unique(numbers[inside].astype(int), return_index=True)
            weights = steps.weight[inside, None]
            means = np.add.reduceat(values[rows[inside]] * weights, firsts) / np.add.reduceat(weights, firsts)
            whole = periods.complete(distinct, moved)
            parts.append(
                (periods.middles(distinct)[whole], np.full(whole.sum(), members[rows[0]]), means[whole])
            )
        times, members, values = map(np.concatenate, zip(*parts, strict=True))
        return replace(self, lag=rest), Timeline(times, periods.calendar), members, values

    def _found(self, index: Timeline) -> tuple[Array, Array] | None:
        """The first way of keying the times under which any of them match."""
        if not len(index.times):
            return None
        monthly = self.unselected.monthly and index.monthly
        ways = self._month_keys(index) if monthly else [self._exact_keys(index)]
        return next(((ours, theirs) for ours, theirs in ways if np.isin(ours, theirs).any()), None)

    def _month_keys(self, index: Timeline) -> Iterator[tuple[Array, Array]]:
        """Yield keys for the same month, for the same season, and for the same year."""
        field, (months, seconds) = self.field, self._shift
        if seconds:
            raise _not_in_months()
        ours, theirs = field.positions, index.positions + months
        yearly = min(field.step, index.step) >= 12 and not months % 12
        named = yearly and (_names_years(index) or (_names_years(field) and self.unselected.step >= 12))
        if named and any(_names_years(line) and _side(line) < 0 for line in (field, index)):
            yield ours // 12, theirs // 12  # 31 December names the year that it ends
        if self.periods:
            starts = self.periods.calendar.month_starts
            yield self.periods.of(starts(ours)), _in_periods(self.periods, starts(theirs))
        else:
            yield ours, theirs
            if min(self.unselected.step, index.step) >= 3:
                # A season's stamp is in its middle month, unless it is on its first or last day.
                offsets = {after - before for after in (0, _side(index)) for before in (0, _side(field))}
                for offset in sorted(offsets | ({-1, 1} if yearly else set()), key=abs):
                    yield ours, theirs + offset
        if named:
            yield ours // 12, theirs // 12

    def _exact_keys(self, index: Timeline) -> tuple[Array, Array]:
        """Key steps that divide a day by the one that they lie in, and any others by their time."""
        field, (months, shift), times = self.field, self._shift, index.times
        step = DAY if self.periods else self.unselected.spacing
        if field.calendar and index.calendar:
            names = {calendar.name for calendar in (field.calendar, index.calendar)}
            if len(names) > 1 and "360_day" in names:
                raise InputError(
                    "only one of the data and the index has the 360-day calendar, whose days are those of "
                    "no other: average both by month, or convert one with xarray's convert_calendar"
                )
            if months or len(names) > 1:
                times = _moved(index, months, field.calendar)
            step = min(step, DAY) if min(field.least, index.least) >= DAY else step
            offsets = (field.distinct - field.distinct[0]) / step
            if step >= 1 and DAY % round(step) == 0 and np.abs(offsets - np.rint(offsets)).max() < 1 / _PARTS:
                if shift % (step := round(step)):
                    raise InputError(
                        f"`lag` is not a multiple of the data's step, {_duration(step)}: give one"
                    )
                # A stamp that went through a float may lie just before its step.
                return np.floor(field.times / step + 0.01), np.floor((times + shift) / step + 0.01)
        unit, origin = min(field.least, index.least) / _PARTS, field.distinct[0]
        return np.rint((field.times - origin) / unit), np.rint((times + shift - origin) / unit)


def _not_in_months() -> InputError:
    return InputError(
        "the steps are months, which are not equally long: give `lag` in steps, or as '3 months'"
    )
