"""How a model reads the times of samples, which is settled by its first data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.layout import intervals, sample_groups, sample_times, sample_weights
from streampca.layout.times import (
    find_time,
    groups_of,
    lack_of_dates,
    read_as,
    time_of,
    time_units,
    time_zone,
    with_valid_time,
)
from streampca.preprocess import SampleMetadata
from streampca.readers import Source
from streampca.readers.conventions import has_time_units, holds_dates, named_as_time
from streampca.readers.times import SampleTime, dates_of

_NOTHING_KNOWN = SampleMetadata()


@dataclass(frozen=True)
class TimeSettings:
    """What a model needs to know of each sample's time.

    Attributes:
        purpose: the option that needs times, or "" if none does.
        calendar: of the fitted times; "" for plain numbers, None where samples are merely counted.
        zone: whose clock the climatology follows; None where each date's own does.
        units: of times that are plain numbers; "" where none were stated.
        valid: whether samples are read at their valid time. Otherwise the time label is taken as it stands.
        converted: whether the fitted times, as the model uses them, were other than that label's values.
        position: where the fitted stamps lay within their bounds, from 0 to 1; None without bounds.
        step: the seconds between the fitted stamps; 0 where that is unknown.
        unbounded: whether the fitted stamps may have been either end of bounds that the data had lost.
    """

    climatology: str | None = None
    purpose: str = ""
    calendar: str | None = None
    zone: str | None = None
    units: str = ""
    valid: bool = False
    converted: bool = False
    position: float | None = None
    step: float = 0.0
    unbounded: bool = False

    @classmethod
    def of(cls, source: Source, climatology: str | None, purpose: str) -> TimeSettings:
        if source.labels is None or not source.n_samples:
            return cls(climatology, purpose, valid=True)
        needed = bool(climatology or purpose)
        if (time := time_of(source) if needed else find_time(source)) is None:
            return cls(climatology, purpose, valid=True)
        # A trend alone can count in months.
        times = sample_times(source, bool(climatology) or purpose != "detrend") if purpose else None
        counted = not holds_dates(time.stamps) and needed and dates_of(time.stamps) is not None
        time_settings = cls(
            climatology,
            purpose,
            None if times is None else times.calendar,
            time_zone(source) if climatology else None,
            time_units(source),
            # A counter must not turn into dates when it reaches 200001.
            valid=holds_dates(time.stamps) or has_time_units(time.stamps) or time.bounds is not None,
            converted=time.converted or (needed and time.valid is not time.stamps),
            position=time.position,
            step=intervals.spacing(time) if needed and (counted or holds_dates(time.stamps)) else 0.0,
        )
        return (
            replace(time_settings, unbounded=time_settings._survives_any_shift(time))
            if needed and time.lost_bounds
            else time_settings
        )

    def _survives_any_shift(self, time: SampleTime) -> bool:
        """Whether the lost bounds would move the samples in time, and yet change nothing in the fit."""
        if not self._affected(time, self.step):
            return False
        if self.purpose and not intervals.evenly_spaced(time, self.step, self.calendar):
            return False
        regrouped = replace(self, purpose="")._affected(time, self.step)
        return not (regrouped and not intervals.only_renames_groups(time, self.step, self.climatology or ""))

    def _affected(self, time: SampleTime, step: float) -> str:
        """The option for which it matters if the stamps are ends or starts of intervals; else ""."""
        if not (shifts := intervals.possible_shifts(time, step)):
            return ""
        if self.climatology and intervals.changes_groups(time, shifts, self.climatology):
            return "climatology"
        return self.purpose

    def _check_bounds(self, source: Source) -> None:
        if (time := time_of(source)) is None or not (self.unbounded or time.lost_bounds):
            return
        step = min(filter(None, (self.step, intervals.spacing(time))), default=0.0)
        if not self.unbounded:
            if option := self._affected(time, step):
                raise intervals.lost_bounds(time, option)
        elif time.bounds is not None or not intervals.possible_shifts(time, self.step):
            raise InputError(
                "the model was fitted on times that had lost their bounds, and so may be the starts or the "
                "ends of intervals, which these cannot be compared with: fit the path or the Dataset that "
                "has the bounds, or pass a DataArray that is stamped like the fitted one"
            )

    def check_units(self, units: str) -> None:
        if self.units and units and units != self.units:
            raise InputError(
                f"these times count {units!r}, but the model's count {self.units!r}: convert them to that"
            )

    def read(self, source: Source) -> Source:
        """The source, with its times read as those of the fitted data were."""
        return read_as(source, self.valid, self.position)

    def labelled(self, source: Source) -> Source:
        """The source, with a label for the valid time where its results could not otherwise tell that."""
        if not self.valid or source.labels is None or not source.n_samples:
            return source
        needed = self.climatology or (self.purpose and self.calendar is not None)
        # WRF has its dates as text, and no coordinate along its time axis.
        spelled = source.kind != "dataframe" and any(
            label.dims and label.dtype.kind in "OSUT" and named_as_time(name, {}) and name not in label.dims
            for name, label in source.labels.variables.items()
        )
        if not (needed or spelled) or (time := find_time(source)) is None or time.fault:
            return source
        label = source.labels.variables[time.name]
        valid = time.valid if self.calendar == "" else dates_of(time.valid)
        if valid is None or valid is label or (not needed and label.dtype.kind not in "OSUT"):
            return source
        if self.climatology and not self.purpose and holds_dates(label) and label.dims == valid.dims:
            same = np.array_equal(groups_of(label, self.climatology), groups_of(valid, self.climatology))
            return source if same else with_valid_time(source, valid)
        return with_valid_time(source, valid)

    def samples(self, source: Source, weights: Any = None, first: int | None = None) -> SampleMetadata:
        """`first` numbers the first sample, where the position of samples stands in for their time."""
        if weights is None and not self.climatology and not self.purpose:
            return _NOTHING_KNOWN
        if not source.n_samples:
            return SampleMetadata(np.empty(0, int), np.empty(0))
        source = self.read(source)
        groups = sample_groups(source, self.climatology, self.zone)[0] if self.climatology else None
        times = self._times(source, first) if self.purpose else None
        if self.climatology or (self.purpose and self.calendar is not None):
            self._check_bounds(source)
        return SampleMetadata(groups, times, sample_weights(weights, source))

    def _times(self, source: Source, first: int | None) -> Any:
        if self.calendar is None:
            return np.arange(source.n_samples, dtype=float) + (first or 0)
        times = sample_times(source, months_as_dates=bool(self.calendar))
        if times is not None and times.calendar == self.calendar:
            if not self.calendar:
                self.check_units(time_units(source))
            return times.values
        wanted = f"dates in the calendar {self.calendar!r}" if self.calendar else "numeric times"
        if times is not None and times.calendar:
            way_out = (
                "convert them, as with xarray's convert_calendar" if self.calendar else "fit on dates too"
            )
            fault = f"this data has dates in the calendar {times.calendar!r}: {way_out}"
        else:
            fault = (
                lack_of_dates(source) if self.calendar else "this data has none: give it the same coordinate"
            )
        raise InputError(f"`{self.purpose}` was fitted on {wanted}, but {fault}")


def merged_clock(clocks: Sequence[TimeSettings]) -> TimeSettings:
    """The reading of times under which every model's samples stay where they are."""
    valid, converted = all(each.valid for each in clocks), any(each.converted for each in clocks)
    if converted and not valid:
        raise InputError(
            "one of the models takes its time label as it stands, as those of release 0.1.0 do, and another "
            "reads bounds, leads or spelled dates: fit the first of them again"
        )
    if len({each.unbounded for each in clocks}) > 1:
        raise InputError(
            "one of the models was fitted on times that had lost their bounds: fit it on the path or the "
            "Dataset that has them"
        )
    first = clocks[0]
    position = first.position if all(each.position == first.position for each in clocks) else None
    return replace(first, valid=valid, converted=converted, position=position)
