"""How a model reads the time of each sample, and what its preprocessing needs to know of that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from streampca.errors import InputError
from streampca.layout import Times, sample_groups, sample_times, sample_weights
from streampca.layout.labels import values_of
from streampca.layout.times import (
    changes_groups,
    evenly_spaced,
    find_time,
    groups_of,
    lack_of_dates,
    lost_bounds,
    only_renames_groups,
    possible_shifts,
    read_as,
    spacing,
    time_of,
    time_units,
    time_zone,
    with_valid_time,
)
from streampca.preprocess import SampleMetadata
from streampca.readers import Source
from streampca.readers.cf import has_time_units, holds_dates, named_as_time
from streampca.readers.times import SampleTime, dates_of
from streampca.solvers.state import SMALL_BATCH
from streampca.typing import Array, SampleWeights
from streampca.writers.encoding import date_resolution

NO_METADATA = SampleMetadata()
_SAMPLED_DATES = 1000


@dataclass(frozen=True)
class TimeSettings:
    """How a model reads the time of each sample, as decided from its first data.

    Attributes
    ----------
    climatology : str or None
        The groups whose means are removed, such as "month".
    purpose : str
        The option that needs times, or "" if none does.
    calendar : str or None
        The calendar of the fitted times; "" for plain numbers, None where samples are only counted.
    zone : str or None
        The time zone that the climatology follows; None where each date follows its own.
    units : str
        The units of times that are plain numbers; "" where none were stated.
    valid : bool
        Whether samples are read at their valid time. Otherwise the time label is taken as it stands.
    converted : bool
        Whether the fitted times, as the model uses them, differed from that label's values.
    position : float or None
        Where the fitted timestamps lay within their bounds, from 0 to 1; None without bounds.
    step : float
        The seconds between the fitted timestamps; 0 where that is unknown.
    unbounded : bool
        Whether the fitted timestamps may have been either end of bounds that the data had lost.
    resolution : str or None
        The coarsest of "D", "s" and "us" that keeps the fitted dates exact; None where that is unknown.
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
    resolution: str | None = None

    @classmethod
    def of(cls, source: Source, climatology: str | None, purpose: str) -> TimeSettings:
        """Decide the settings from a model's first data."""
        if source.labels is None or not source.n_samples:
            return cls(climatology, purpose, valid=True)
        needed = bool(climatology or purpose)
        if (time := time_of(source) if needed else find_time(source)) is None:
            return cls(climatology, purpose, valid=True)
        # A trend alone can count in months.
        times = sample_times(source, bool(climatology) or purpose != "detrend") if purpose else None
        counted = not holds_dates(time.timestamps) and needed and dates_of(time.timestamps) is not None
        first = values_of(time.timestamps).flat[:_SAMPLED_DATES]
        time_settings = cls(
            climatology,
            purpose,
            None if times is None else times.calendar,
            time_zone(source) if climatology else None,
            time_units(source),
            # A counter must not turn into dates when it reaches 200001.
            valid=holds_dates(time.timestamps) or has_time_units(time.timestamps) or time.bounds is not None,
            converted=time.converted or (needed and time.valid is not time.timestamps),
            position=time.position,
            step=spacing(time) if needed and (counted or holds_dates(time.timestamps)) else 0.0,
            resolution=date_resolution([first]) if len(first) > 1 else None,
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
        if self.purpose and not evenly_spaced(time, self.step, self.calendar):
            return False
        regrouped = replace(self, purpose="")._affected(time, self.step)
        return not (regrouped and not only_renames_groups(time, self.step, self.climatology or ""))

    def _affected(self, time: SampleTime, step: float) -> str:
        """The option for which it matters if the timestamps are ends or starts of intervals; else ""."""
        if not (shifts := possible_shifts(time, step)):
            return ""
        if self.climatology and changes_groups(time, shifts, self.climatology):
            return "climatology"
        return self.purpose

    def _check_bounds(self, source: Source) -> None:
        """Refuse times whose lost bounds, or the fitted times' lost bounds, would change the result."""
        if (time := time_of(source)) is None or not (self.unbounded or time.lost_bounds):
            return
        step = min(filter(None, (self.step, spacing(time))), default=0.0)
        if not self.unbounded:
            if option := self._affected(time, step):
                raise lost_bounds(time, option)
        elif time.bounds is not None or not possible_shifts(time, self.step):
            raise InputError(
                "the model was fitted on times that had lost their bounds, and so may be the starts or the "
                "ends of intervals, which these cannot be compared with: fit the path or the Dataset that "
                "has the bounds, or pass a DataArray that is stamped like the fitted one"
            )

    def check_units(self, units: str) -> None:
        """Refuse numeric times in other units than the fitted ones."""
        if self.units and units and units != self.units:
            raise InputError(
                f"these times count {units!r}, but the model's count {self.units!r}: convert them to that"
            )

    def after(self, source: Source) -> TimeSettings:
        """Return the settings as they are once these samples have been added to the model."""
        return self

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
        if not (needed or spelled) or (time := find_time(source)) is None or time.error:
            return source
        label = source.labels.variables[time.name]
        valid = time.valid if self.calendar == "" else dates_of(time.valid)
        if valid is None or valid is label or (not needed and label.dtype.kind not in "OSUT"):
            return source
        if self.climatology and not self.purpose and holds_dates(label) and label.dims == valid.dims:
            same = np.array_equal(groups_of(label, self.climatology), groups_of(valid, self.climatology))
            return source if same else with_valid_time(source, valid)
        return with_valid_time(source, valid)

    def samples(
        self, source: Source, weights: SampleWeights | None = None, first: int | None = None
    ) -> SampleMetadata:
        """Return each sample's climatology group, time and weight.

        `first` is the number of the first sample, for data whose positions stand in for times.
        """
        if weights is None and not self.climatology and not self.purpose:
            return NO_METADATA
        if not source.n_samples:
            return SampleMetadata(np.empty(0, int), np.empty(0))
        source = self.read(source)
        groups = sample_groups(source, self.climatology, self.zone)[0] if self.climatology else None
        times = None
        if self.purpose:
            found = self.times(source, first)
            # The times of a small batch are kept, and so are copied. A stream that decays takes an array.
            lazy = self.purpose != "half_life" and len(found) > SMALL_BATCH
            times = cast(Array, found) if lazy else found.values
        if self.climatology or (self.purpose and self.calendar is not None):
            self._check_bounds(source)
        return SampleMetadata(groups, times, sample_weights(weights, source))

    def times(self, source: Source, first: int | None = None) -> Times:
        """Return the times of a source that has been through `read`, for the option that needs them."""
        if self.calendar is None:
            return Times(first or 0, (source.n_samples,))
        times = sample_times(source, months_as_dates=bool(self.calendar))
        if times is not None and times.calendar == self.calendar:
            if not self.calendar:
                self.check_units(time_units(source))
            return times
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


def merge_time_settings(models: Sequence[TimeSettings]) -> TimeSettings:
    """Return the settings under which the samples of all these models keep their times."""
    valid, converted = (
        all(settings.valid for settings in models),
        any(settings.converted for settings in models),
    )
    if converted and not valid:
        raise InputError(
            "one of the models takes its time label as it stands, as those of release 0.1.0 do, and another "
            "reads bounds, leads or spelled dates: fit the first of them again"
        )
    if len({settings.unbounded for settings in models}) > 1:
        raise InputError(
            "one of the models was fitted on times that had lost their bounds: fit it on the path or the "
            "Dataset that has them"
        )
    first = models[0]
    position = first.position if all(settings.position == first.position for settings in models) else None
    return replace(first, valid=valid, converted=converted, position=position)
