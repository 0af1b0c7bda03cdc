"""How a model reads the time of each sample, and what its preprocessing needs to know of that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout import Times, sample_groups, sample_times, sample_weights
from streampca.layout.climatology import Member, sample_members, sample_phases, samples_in_period
from streampca.layout.dates import within
from streampca.layout.labels import values_of
from streampca.layout.times import (
    DateGroups,
    as_index,
    changes_groups,
    evenly_spaced,
    find_time,
    group_labels,
    group_type,
    groups_of,
    lack_of_dates,
    lost_bounds,
    only_renames_groups,
    possible_shifts,
    read_as,
    shifts_matter,
    spacing,
    substitute_groups,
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
    climatology : str, tuple of str or None
        The groups of dates whose means are removed, such as "month".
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
    member_names : tuple of str
        The coordinates, such as "model", whose labels tell apart members with climatologies of their own.
    members : tuple
        The labels of those that the model knows, in the order of their numbers.
    harmonics : int
        The option.
    base_period : pair of str, or None
        Its first and last dates.
    given_groups : tuple of int or None
        Where the climatology is given, the groups that it has.
    """

    climatology: DateGroups | None = None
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
    member_names: tuple[str, ...] = ()
    members: tuple[Member, ...] = ()
    harmonics: int = 0
    base_period: tuple[str | None, str | None] | None = None
    given_groups: tuple[int, ...] | None = None

    @property
    def needs_dates(self) -> bool:
        """Whether the baseline depends on where in the calendar each sample lies."""
        return bool(self.climatology or self.harmonics or self.base_period)

    @property
    def groups_per_member(self) -> int:
        return len(group_labels(self.climatology)) if self.climatology else 1

    @property
    def n_groups(self) -> int:
        """The groups of all the members together; 0 if the samples are not grouped."""
        return (
            self.groups_per_member * max(len(self.members), 1) * bool(self.climatology or self.member_names)
        )

    @classmethod
    def of(
        cls, source: Source, climatology: DateGroups | None, purpose: str, **baseline: Any
    ) -> TimeSettings:
        """Decide the settings from a model's first data. `baseline` has other attributes."""
        asked = cls(climatology, purpose, valid=True, **baseline).after(source)
        if source.labels is None or not source.n_samples:
            return asked
        needed = bool(asked.needs_dates or purpose)
        if (time := time_of(source) if needed else find_time(source)) is None:
            return asked
        # A trend alone can count in months.
        times = sample_times(source, asked.needs_dates or purpose != "detrend") if purpose else None
        counted = not holds_dates(time.timestamps) and needed and dates_of(time.timestamps) is not None
        first = values_of(time.timestamps).flat[:_SAMPLED_DATES]
        time_settings = replace(
            asked,
            calendar=None if times is None else times.calendar,
            zone=time_zone(source) if asked.needs_dates else None,
            units=time_units(source),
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
        if self.harmonics and not evenly_spaced(time, self.step, "standard"):
            return False
        if (regrouped := replace(self, purpose="", harmonics=0)._affected(time, self.step)) == "base_period":
            return False
        return not (regrouped and not only_renames_groups(time, self.step, self.climatology or ""))

    def _affected(self, time: SampleTime, step: float) -> str:
        """The option for which it matters if the timestamps are ends or starts of intervals; else ""."""
        if not (shifts := possible_shifts(time, step)):
            return ""
        if self.base_period and shifts_matter(time, shifts, self._in_base):
            return "base_period"
        if self.climatology and changes_groups(time, shifts, self.climatology):
            return "climatology"
        return "harmonics" if self.harmonics else self.purpose

    def _in_base(self, dates: xr.Variable) -> Array:
        assert self.base_period is not None
        return within(as_index(dates), *self.base_period)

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
        if not self.member_names or not source.n_samples or self.given_groups is not None:
            return self
        return replace(self, members=sample_members(source, self.member_names, self.members)[1])

    def read(self, source: Source) -> Source:
        """The source, with its times read as those of the fitted data were."""
        return read_as(source, self.valid, self.position, self.member_names)

    def labelled(self, source: Source) -> Source:
        """The source, with a label for the valid time where its results could not otherwise tell that."""
        if not self.valid or source.labels is None or not source.n_samples:
            return source
        needed = self.climatology or self.harmonics or (self.purpose and self.calendar is not None)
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
        if (
            self.climatology
            and not (self.purpose or self.harmonics)
            and holds_dates(label)
            and label.dims == valid.dims
        ):
            same = np.array_equal(groups_of(label, self.climatology), groups_of(valid, self.climatology))
            return source if same else with_valid_time(source, valid)
        return with_valid_time(source, valid)

    def samples(
        self, source: Source, weights: SampleWeights | None = None, first: int | None = None
    ) -> SampleMetadata:
        """Return each sample's group, time, weight and phase, and whether it is in the base period.

        `first` is the number of the first sample, for data whose positions stand in for times.
        """
        if weights is None and not (self.needs_dates or self.member_names or self.purpose):
            return NO_METADATA
        if not source.n_samples:
            return SampleMetadata(np.empty(0, int), np.empty(0), phases=np.empty(0))
        source = self.read(source)
        groups, times = self._groups(source), None
        if self.purpose:
            found = self.times(source, first)
            # The times of a small batch are kept, and so are copied. A stream that decays takes an array.
            lazy = self.purpose != "half_life" and len(found) > SMALL_BATCH
            times = cast(Array, found) if lazy else found.values
        phases = sample_phases(source, self.zone) if self.harmonics else None
        in_base = samples_in_period(source, self.base_period, self.zone) if self.base_period else None
        if self.needs_dates or (self.purpose and self.calendar is not None):
            self._check_bounds(source)
        return SampleMetadata(groups, times, sample_weights(weights, source), phases=phases, in_base=in_base)

    def _groups(self, source: Source) -> Array | None:
        """Number each sample's group. New members get the numbers that `after` gives them."""
        groups = sample_groups(source, self.climatology, self.zone)[0] if self.climatology else None
        if self.member_names:
            numbers, members = sample_members(source, self.member_names, self.members)
            first = (numbers * self.groups_per_member).astype(
                group_type(len(members) * self.groups_per_member)
            )
            first = np.broadcast_to(first, source.sample_shape).ravel()
            groups = first if groups is None else first + groups
        if groups is not None and self.given_groups is not None:
            self._check_given(source, groups)
        return groups

    def _check_given(self, source: Source, groups: Array) -> None:
        """Refuse samples for which a given climatology has no mean, or may have it under another label."""
        if not (known := np.isin(groups, self.given_groups or ())).all():
            label = self._describe(source, groups, int(known.argmin()))
            raise InputError(
                f"the given `climatology` has no mean for {label}: give one that has, or leave those out"
            )
        if not self.climatology or (time := time_of(source)) is None or time.bounds is None:
            return
        stamps, valid = dates_of(time.timestamps), dates_of(time.valid)
        if stamps is None or valid is None or stamps is valid:
            return
        if not np.array_equal(groups_of(stamps, self.climatology), groups_of(valid, self.climatology)):
            raise InputError(
                f"the values of {time.name!r} lie in other groups than the middles of their bounds, and a "
                f"given `climatology` may follow either: assign those middles as {time.name!r} and make it "
                "from them, or name the groups, as in climatology='month', with a `base_period`"
            )

    def _describe(self, source: Source, groups: Array, row: int) -> str:
        """Name the group of one of the samples, as in "model=a, March"."""
        member, group = divmod(int(groups[row]), self.groups_per_member)
        parts = [group_labels(self.climatology)[group]] if self.climatology else []
        if self.member_names:
            labels = sample_members(source, self.member_names, self.members)[1][member]
            parts[:0] = map("{}={}".format, self.member_names, labels)
        return ", ".join(parts)

    def among_seen(self, source: Source, groups: Array, seen: Array) -> Array:
        """Return the groups by which to score samples, given which the fit has `seen`, or refuse them."""
        seen = np.pad(seen, (0, max(int(groups.max(initial=0)) + 1 - len(seen), 0)))
        if seen[groups].all():
            return groups
        stand_ins = np.arange(len(seen))
        for group, substitute in substitute_groups(self.climatology).items() if self.climatology else ():
            stand_ins[group :: self.groups_per_member] += substitute - group
        found = np.where(seen[groups], groups, stand_ins[groups])
        if not seen[found].all():
            label = self._describe(source, groups, int(seen[found].argmin()))
            raise InputError(
                f"the fit saw no sample of {label}, so its climatology is unknown: fit data that has some"
                + ", or add it with `update`" * bool(self.member_names)
            )
        return found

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
    members = tuple(dict.fromkeys(member for settings in models for member in settings.members))
    return replace(first, valid=valid, converted=converted, position=position, members=members)
