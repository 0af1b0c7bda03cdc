"""The time of each sample, and the group of a climatology that it falls in."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from math import prod
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import cftime
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, DTypeLike, NDArray

from streampca.block import Index, positions
from streampca.errors import InputError
from streampca.layout.dates import DAY, EPOCH, Calendar, DateIndex
from streampca.layout.labels import Coordinate, sample_sizes, values_of
from streampca.readers.cf import VALID_TIME_NAMES, holds_dates, time_dim
from streampca.readers.source import Source
from streampca.readers.times import (
    DATES_PER_BLOCK,
    SampleTime,
    as_array,
    dates_of,
    in_blocks,
    later,
    sample_time,
    unadjusted_time,
)
from streampca.typing import Array

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
# Every date of every calendar has its own place: the 360-day calendar has a 30 February.
_MONTH_LENGTHS = (31, 30, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_MONTH_STARTS = np.cumsum((0, *_MONTH_LENGTHS))
_DAYS = tuple(
    f"{day + 1} {month}" for month, days in zip(_MONTHS, _MONTH_LENGTHS, strict=True) for day in range(days)
)
_ISO_DATE = re.compile(r"(\d{4,})-(\d\d)-(\d\d)(?:[ T](\d\d):(\d\d):(\d\d))?")
_HOUR = 3600
_MONTH, _SEASON = 28 * DAY, 89 * DAY  # at their shortest
# Attributes of a source's labels, set by `read_as`.
_UNADJUSTED, _POSITION, MEMBER_NAMES = "unadjusted", "position", "member_names"
# A fit asks several times, and finding the middles of cftime bounds takes seconds for a long record.
_TIME_CACHE: WeakKeyDictionary[Source, SampleTime | None] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Climatology:
    """The groups' names, the function from dates to groups, and a group's least span in seconds."""

    labels: tuple[str, ...]
    group: Callable[[Any], ArrayLike]
    span: int


# One way to group dates, such as "month", or several whose combinations make the groups.
DateGroups: TypeAlias = str | tuple[str, ...]
ORDINAL_DAY = (
    "ordinal day"  # xarray's "dayofyear", in which 1 March is day 60 or 61. Only given means use it.
)
DATE_GROUPS = ("month", "season", "quarter", "dayofyear", "dayofweek", "hour")
ONCE_A_YEAR = ("month", "season", "quarter", "dayofyear", ORDINAL_DAY)
_CLIMATOLOGIES = {
    "month": _Climatology(_MONTHS, lambda dates: dates.month - 1, _MONTH),
    "season": _Climatology(("DJF", "MAM", "JJA", "SON"), lambda dates: dates.month % 12 // 3, _SEASON),
    "quarter": _Climatology(("Q1", "Q2", "Q3", "Q4"), lambda dates: (dates.month - 1) // 3, _SEASON),
    "dayofyear": _Climatology(_DAYS, lambda dates: _MONTH_STARTS[dates.month - 1] + dates.day - 1, DAY),
    ORDINAL_DAY: _Climatology(
        tuple(f"day {day} of the year" for day in range(1, 367)), lambda dates: day_of_year(dates) - 1, DAY
    ),
    "dayofweek": _Climatology(
        ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
        lambda dates: dates.dayofweek if isinstance(dates, xr.CFTimeIndex) else dates.day_of_week,
        DAY,
    ),
    "hour": _Climatology(tuple(f"hour {hour}" for hour in range(24)), lambda dates: dates.hour, _HOUR),
}


def day_of_year(dates: DateIndex) -> Array:
    return np.asarray(dates.dayofyear if isinstance(dates, xr.CFTimeIndex) else dates.day_of_year)


def _as_numbers(stamps: Array) -> NDArray[np.float64]:
    """A new array with dates as seconds since 1970, durations as seconds, and numbers as they are."""
    if stamps.dtype.kind == "M":
        stamps = stamps - np.datetime64(0, "s")
    return (
        np.asarray(stamps / np.timedelta64(1, "s")) if stamps.dtype.kind == "m" else stamps.astype(np.float64)
    )


@dataclass(frozen=True, eq=False)
class Times:
    """Each sample's time, as a vector that is computed when it is indexed, and so takes no memory.

    Attributes
    ----------
    stamps : ndarray or int
        NumPy dates, durations or numbers, which broadcast to `shape`. Where time is counted in samples, the
        number of the first.
    shape : tuple of int
        Of the sample dimensions.
    calendar : str or None
        In which the times are seconds since 1970; "" for plain numbers, and None for a count of samples.
    """

    stamps: Array | int
    shape: tuple[int, ...]
    calendar: str | None = None

    def __len__(self) -> int:
        return prod(self.shape)

    def __getitem__(self, rows: Index) -> NDArray[np.float64]:
        if isinstance(rows, slice):
            rows = slice(*rows.indices(len(self)))
        elif rows.dtype == bool:
            rows = np.flatnonzero(rows)
        if not isinstance(self.stamps, np.ndarray):
            return np.asarray(positions(rows) + float(self.stamps))
        whole = self.stamps.shape == (len(self),)
        return _as_numbers((self.stamps if whole else np.broadcast_to(self.stamps, self.shape).flat)[rows])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[np.float64]:
        return self.values

    @property
    def values(self) -> NDArray[np.float64]:
        """A new array of all the times."""
        return in_blocks(lambda rows: self[rows.start : rows.stop], range(len(self)))

    @property
    def extremes(self) -> tuple[float, float]:
        """The earliest time and the latest."""
        if not isinstance(self.stamps, np.ndarray):
            return float(self.stamps), float(self.stamps + len(self) - 1)
        low, high = _as_numbers(np.array([self.stamps.min(), self.stamps.max()]))
        return float(low), float(high)


def read_as(source: Source, valid: bool, position: float | None, members: tuple[str, ...] = ()) -> Source:
    """Mark a source with the way in which one model reads times, for every later question about them.

    With `valid=False`, timestamps are taken as they stand, whatever their bounds and lead times. `position`
    is where in their intervals the model's timestamps lay. `members` names the coordinates that its
    climatology tells samples of one time apart by. See `TimeSettings`.
    """
    attrs: dict[str, Any] = (
        {_UNADJUSTED: True} if not valid else {} if position is None else {_POSITION: position}
    )
    if members:
        attrs[MEMBER_NAMES] = members
    if source.labels is None or source.labels.attrs == attrs:
        return source
    labels = source.labels.copy()
    labels.attrs = attrs
    return replace(source, labels=labels)


def find_time(source: Source) -> SampleTime | None:
    """Find the samples' time coordinate, without checking that it is usable."""
    if source.labels is None:
        return None
    if source not in _TIME_CACHE:
        finder = unadjusted_time if _UNADJUSTED in source.labels.attrs else sample_time
        _TIME_CACHE[source] = finder(source.labels.variables, sample_sizes(source))
    return _TIME_CACHE[source]


def time_of(source: Source) -> SampleTime | None:
    """Find the samples' time coordinate, and raise if it is ambiguous or has missing values."""
    if (time := find_time(source)) is None:
        return None
    if time.error:
        raise InputError(time.error)
    values = values_of(time.timestamps)
    if absent := np.count_nonzero(~np.isfinite(values) if values.dtype.kind == "f" else pd.isna(values)):
        raise InputError(
            f"{time.name!r} has {absent} missing values: give those samples a time, or drop them"
        )
    return time


def _dates(source: Source, times: xr.Variable) -> xr.Variable | None:
    """The times as dates, if they are dates or the model reads them as such."""
    assert source.labels is not None
    return None if _UNADJUSTED in source.labels.attrs and not holds_dates(times) else dates_of(times)


def as_index(dates: xr.Variable) -> DateIndex:
    """Flatten dates into an index, which must have a single calendar and time zone."""
    if isinstance(dates.dtype, pd.DatetimeTZDtype):
        return pd.DatetimeIndex(dates.to_index())
    values = dates.values.reshape(-1)
    try:
        if isinstance(values[0], cftime.datetime):
            return xr.CFTimeIndex(values)  # type: ignore[no-untyped-call]
        if isinstance(values[0], pd.Period):
            return pd.PeriodIndex(values).to_timestamp()
        return pd.DatetimeIndex(values, copy=False)
    except (TypeError, ValueError):
        raise InputError(
            "the samples' dates are of several calendars or time zones, or mixed with other values: "
            "convert them to one, as with pandas.to_datetime(dates, utc=True)"
        ) from None


def _stamps_of(dates: xr.Variable) -> tuple[Array, str]:
    """Flatten dates to NumPy's in UTC, or else to seconds since 1970, and give their calendar."""
    index = as_index(dates)
    if isinstance(index, xr.CFTimeIndex):
        seconds = cftime.date2num(dates.values.ravel(), EPOCH, index[0].calendar)
        return np.asarray(seconds, np.float64), Calendar.of(index).kind
    return np.asarray(index.tz_convert(None) if index.tz else index), "standard"


def _over_samples(source: Source, variable: xr.Variable, values: Array) -> Array:
    """Shape one value for each element of a coordinate so that they broadcast over the samples."""
    label = Coordinate(tuple(map(str, variable.dims)), values.reshape(variable.shape))
    return label.expand_dims(sample_sizes(source))


def _as_times(source: Source, times: xr.Variable, months_as_dates: bool) -> Times:
    dates = _dates(source, times) if months_as_dates or holds_dates(times) else None
    stamps, calendar = (np.asarray(times.values), "") if dates is None else _stamps_of(dates)
    return Times(_over_samples(source, times, stamps), source.sample_shape, calendar)


def sample_times(source: Source, months_as_dates: bool = False) -> Times | None:
    """The time that each sample is valid for, or None where no coordinate gives it."""
    time = time_of(source)
    return None if time is None else _as_times(source, time.valid, months_as_dates)


def identifying_times(source: Source) -> xr.Variable | None:
    """The timestamps by which `update` knows samples. They ignore bounds, which a DataArray loses."""
    if (time := time_of(source)) is None:
        return None
    assert source.labels is not None
    return time.at_position(source.labels.attrs.get(_POSITION))


def identifying_sample_times(source: Source) -> Times | None:
    """Broadcast `identifying_times` to one time for each sample."""
    label = identifying_times(source)
    return None if label is None else _as_times(source, label, months_as_dates=False)


def time_units(source: Source) -> str:
    """The units of times that are plain numbers, such as "months since 2000-01"; otherwise ""."""
    time = find_time(source)
    if time is None or time.error or time.timestamps.dtype.kind not in "iuf":
        return ""
    return " ".join(str(time.timestamps.attrs.get("units", "")).split())


def time_zone(source: Source) -> str:
    """The zone of the samples' dates, by a name that pandas reads back."""
    time = time_of(source)
    dated = time is not None and time.timestamps.size and holds_dates(time.timestamps)
    zone = getattr(as_index(time.timestamps), "tz", None) if time and dated else None
    if zone is None:
        return "UTC"
    if (offset := zone.utcoffset(None)) is not None:
        return str(dt.timezone(offset))
    name = re.sub(r"^tzfile\('(.*zoneinfo/)?|'\)$", "", str(zone))  # dateutil shows a file's path
    try:
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError):
        raise InputError(
            f"the time zone {zone} has no name: use tz_convert('Europe/Paris') or the like"
        ) from None
    return name


def in_calendar(source: Source, calendar: str | None) -> Source:
    """Read the dates in a table, which cannot state their calendar, as dates in this one."""
    if source.labels is None or not calendar or calendar == "standard":
        return source
    date: Any = partial(cftime.datetime, calendar=calendar)
    dates = {}
    for name, variable in source.labels.variables.items():
        if variable.dims == source.sample_dims and variable.dtype.kind in "MOU":
            found = [_ISO_DATE.match(str(value)) for value in variable.values]
            with suppress(ValueError):  # a date that the calendar lacks is refused with the other times
                parts = [map(int, match.groups(0)) for match in found if match]
                if len(parts) == len(found):
                    dates[name] = variable.dims, [date(*part) for part in parts]
    return replace(source, labels=source.labels.assign_coords(dates))


@cache
def _climatology(names: DateGroups) -> _Climatology:
    if isinstance(names, str):
        if names not in _CLIMATOLOGIES:
            raise InputError(
                f"climatology={names!r} is unknown: use one of {', '.join(map(repr, DATE_GROUPS))}"
            )
        return _CLIMATOLOGIES[names]
    parts = [_climatology(name) for name in names]
    shape = [len(part.labels) for part in parts]
    return _Climatology(
        tuple(map(", ".join, product(*(part.labels for part in parts)))),
        lambda dates: np.ravel_multi_index([np.asarray(part.group(dates)) for part in parts], shape),
        max(part.span for part in parts),
    )


def group_type(count: int) -> type[np.signedinteger]:
    """The dtype for the numbers of this many groups."""
    return np.int16 if count < np.iinfo(np.int16).max else np.int32


def _groups_of(dates: DateIndex, climatology: DateGroups) -> Array:
    scheme = _climatology(climatology)
    return in_blocks(lambda block: np.asarray(scheme.group(block), group_type(len(scheme.labels))), dates)


def groups_of(dates: xr.Variable, climatology: DateGroups) -> Array:
    """The group of each date, by its own time zone, as a flat array."""
    return _groups_of(as_index(dates), climatology)


def sample_groups(source: Source, climatology: DateGroups, zone: str | None = None) -> tuple[Array, int]:
    """Each sample's group, and how many groups there can be. The numbering does not depend on the data.

    Dates are grouped by the local time in `zone`, or without one, in their own zone.
    """
    count = len(group_labels(climatology))
    if not source.n_samples:
        return np.empty(0, np.int16), count
    option = "this `climatology`" if ORDINAL_DAY in climatology else f"climatology={climatology!r}"
    return for_each_sample(source, option, zone, partial(_groups_of, climatology=climatology)), count


def for_each_sample(source: Source, option: str, zone: str | None, of_dates: Callable[[Any], Array]) -> Array:
    """Apply a function of an index of dates to the samples' valid times in `zone`, which `option` needs."""
    time = time_of(source)
    if time is None or (valid := _dates(source, time.valid)) is None:
        raise InputError(f"{option} needs dates, but {lack_of_dates(source)}")
    dates = as_index(valid)
    if zone and isinstance(dates, pd.DatetimeIndex) and (dates.tz or zone != "UTC"):
        # NetCDF and xarray keep times in UTC, but a DataFrame's may as well be local.
        if dates.tz is None and source.kind == "dataframe":
            raise InputError(
                f"the climatology follows the zone {zone}, but these dates have none: use tz_localize"
            )
        dates = (dates if dates.tz else dates.tz_localize("UTC")).tz_convert(zone)
    return np.broadcast_to(_over_samples(source, valid, of_dates(dates)), source.sample_shape).ravel()


def lack_of_dates(source: Source) -> str:
    """Explain, for a message, why the samples have no dates and how to give them some."""
    if (time := find_time(source)) is not None:
        fault = f"{time.name!r} holds plain numbers"
        if units := time_units(source):
            return (
                f"{fault}, as its units {units!r} and calendar give no dates: correct them, or assign dates"
            )
        return f"{fault}: assign dates, or give it units such as 'days since 2000-01-01'"
    dims, labels = source.fields[0].dims, source.labels
    if labels is not None and dims[1:] == ("feature",):
        return (
            "the samples have none: write dates as 2000-01-31, or name a column of dates such as 20000131 in "
            "dim=. A DataFrame keeps its dates in the scores only as its index"
        )
    dim = None if labels is None else time_dim(dims, labels.variables)
    if dim is not None and dim not in source.sample_dims:
        return f"the samples along {source.sample_dims} have none: include {dim!r} in dim="
    return "the samples have none: pass a DataArray with a date coordinate, or a DataFrame indexed by date"


def with_valid_time(source: Source, valid: xr.Variable) -> Source:
    """Label the samples with their valid time, which their results could not otherwise tell."""
    assert source.labels is not None
    taken = {*source.labels.variables, *source.labels.dims}
    name = next((name for name in VALID_TIME_NAMES if name not in taken), VALID_TIME_NAMES[-1])
    attrs = {} if holds_dates(valid) else {k: v for k, v in valid.attrs.items() if k in ("units", "calendar")}
    label = xr.Variable(valid.dims, valid.values, {"standard_name": "time", **attrs})
    return replace(source, labels=source.labels.assign_coords({name: label}))


def group_labels(climatology: DateGroups) -> tuple[str, ...]:
    return _climatology(climatology).labels


def group_label(climatology: DateGroups, group: int) -> str:
    return group_labels(climatology)[group]


def substitute_groups(climatology: DateGroups) -> dict[int, int]:
    """Map each group that a fit may never see to the one that stands in for it."""
    labels = group_labels(climatology)
    day = len(labels) // len(_DAYS)  # the groups in one day
    return {group: group - day for group, label in enumerate(labels) if label.startswith("29 February")}


# A time coordinate may refer to bounds that the data has lost, as a DataArray does. Its values may then be
# the starts or the ends of intervals, and not their middles. The functions below tell whether that matters.


def _steps(stamps: Array) -> Iterator[Array]:
    """Yield the seconds from each stamp to the next, a block at a time."""
    for start in range(0, len(stamps) - 1, DATES_PER_BLOCK):
        yield np.diff(_as_numbers(stamps[start : start + DATES_PER_BLOCK + 1]))


def spacing(time: SampleTime | None) -> float:
    """The shortest step between the timestamps, in seconds; 0 if there is none."""
    if time is None or (dates := dates_of(time.timestamps)) is None:
        return 0.0
    stamps = _stamps_of(dates)[0]
    if (stamps[1:] < stamps[:-1]).any():
        stamps = np.sort(stamps)
    least = min((steps.min(where=steps > 0, initial=np.inf) for steps in _steps(stamps)), default=np.inf)
    return float(least) if least < np.inf else 0.0


def time_of_day(dates: DateIndex) -> Array:
    hour, minute, second = (np.asarray(getattr(dates, name)) for name in ("hour", "minute", "second"))
    return np.asarray(_HOUR * hour + 60 * minute + second)


def possible_shifts(time: SampleTime, step: float) -> Sequence[float]:
    """The seconds from the timestamps to the middles, if they may start or end intervals of `step`."""
    if (dates := dates_of(time.timestamps)) is None:
        return ()
    index, step = as_index(dates), step or _HOUR
    if step < _MONTH:
        between = in_blocks(lambda block: time_of_day(block) % min(step, DAY) != 0, index)
        return () if between.any() else (-step / 2, step / 2)
    day, of_day = np.asarray(index.day), time_of_day(index)
    if (day == np.asarray(index.days_in_month)).all():
        return (-step / 2,)
    midyear = step >= 360 * DAY and np.isin(index.month, (6, 7)).all()
    return (-step / 2, step / 2) if (day == 1).all() and not of_day.any() and not midyear else ()


def changes_groups(time: SampleTime, shifts: Sequence[float], climatology: DateGroups) -> bool:
    """Whether any of these shifts, in seconds, moves a sample to another group."""
    return shifts_matter(time, shifts, partial(groups_of, climatology=climatology))


def shifts_matter(time: SampleTime, shifts: Sequence[float], group: Callable[[xr.Variable], Array]) -> bool:
    """Whether any of these shifts, in seconds, changes what `group` gives for some sample's date."""
    dates = dates_of(time.timestamps)
    assert dates is not None
    plain = xr.Variable(dates.dims, as_array(dates.values))
    groups = group(plain)
    moved = (plain.copy(data=later(plain.values, shift)) for shift in shifts)
    return any(not np.array_equal(group(shifted), groups) for shifted in moved)


def only_renames_groups(time: SampleTime, step: float, climatology: DateGroups) -> bool:
    """Whether shifting every timestamp keeps the same samples together, as with months of monthly data."""
    dates = dates_of(time.timestamps)
    assert dates is not None
    leap_days = (
        ("dayofyear" in climatology or ORDINAL_DAY in climatology)
        and step < _MONTH
        and Calendar.of(as_index(dates)).kind in ("standard", "julian")
    )
    return step >= _climatology(climatology).span and not leap_days


def evenly_spaced(time: SampleTime, step: float, calendar: str | None) -> bool:
    """Whether the middles are all equally far from the timestamps. Numbered months are equally long."""
    dates = dates_of(time.timestamps)
    assert dates is not None
    return (
        not calendar
        or step < _MONTH
        or not any((steps % step).any() for steps in _steps(_stamps_of(dates)[0]))
    )


def lost_bounds(time: SampleTime, option: str) -> InputError:
    """The error for an option whose result depends on bounds that the data has lost."""
    name, bounds = time.name, time.lost_bounds
    place = "encoding" if "bounds" in time.timestamps.encoding else "attrs"
    return InputError(
        f"{name!r} refers to the bounds {bounds!r}, which this data lacks, and its values may be the starts "
        f"or the ends of intervals, so `{option}` cannot place the samples. Pass the path or the Dataset "
        f"that has {bounds!r}, or assign the mean of each pair of bounds as {name!r}. If the values are the "
        f"samples' own times, drop the reference: data[{name!r}].{place}.pop('bounds')"
    )
