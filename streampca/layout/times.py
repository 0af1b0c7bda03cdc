"""When each sample was taken, and which group of a climatology it falls in."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.errors import InputError
from streampca.layout.labels import Label, values_of
from streampca.layout.samples import sample_sizes
from streampca.readers.conventions import has_time_units, holds_dates, named_as_time
from streampca.readers.source import Source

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
_CALENDARS = {"gregorian": "standard", "proleptic_gregorian": "standard"}
_ISO_DATE = re.compile(r"(\d{4,})-(\d\d)-(\d\d)(?:[ T](\d\d):(\d\d):(\d\d))?")


@dataclass(frozen=True)
class _Climatology:
    labels: tuple[str, ...]
    group: Callable[[Any], Any]


_CLIMATOLOGIES = {
    "month": _Climatology(_MONTHS, lambda dates: dates.month - 1),
    "season": _Climatology(("DJF", "MAM", "JJA", "SON"), lambda dates: dates.month % 12 // 3),
    "quarter": _Climatology(("Q1", "Q2", "Q3", "Q4"), lambda dates: (dates.month - 1) // 3),
    "dayofyear": _Climatology(_DAYS, lambda dates: _MONTH_STARTS[dates.month - 1] + dates.day - 1),
    "dayofweek": _Climatology(
        ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
        lambda dates: dates.dayofweek if isinstance(dates, xr.CFTimeIndex) else dates.day_of_week,
    ),
    "hour": _Climatology(tuple(f"hour {hour}" for hour in range(24)), lambda dates: dates.hour),
}


@dataclass(frozen=True, eq=False)
class Times:
    """Seconds since 1970 in `calendar`, or plain numbers where `calendar` is ""."""

    values: NDArray[np.float64]
    calendar: str


def _rank(name: str, variable: xr.Variable, source: Source) -> tuple[bool, ...] | None:
    """How good a claim a coordinate has to be the time of the samples; None for no claim."""
    attrs, dates = variable.attrs, holds_dates(variable)
    standard = attrs.get("standard_name") == "time" or name == "valid_time"
    named = named_as_time(name, attrs, loosely=True) or has_time_units(variable)
    axis = name in source.sample_dims
    if not variable.dims and source.n_samples > 1 and not named:
        return None
    sole_axis = source.sample_dims == (name,) and name != "sample"
    if not dates and not (variable.dtype.kind in "iufm" and (named or sole_axis)):
        return None
    varies = variable.size > 1
    return (varies and (dates or named), dates, standard, axis, named)


def _time_coordinate(source: Source) -> tuple[str, xr.Variable] | None:
    if source.labels is None:
        return None
    dims, variables = set(source.sample_dims), source.labels.variables
    ranks = {
        str(name): rank
        for name, variable in variables.items()
        if dims.issuperset(variable.dims) and (rank := _rank(str(name), variable, source))
    }
    if not ranks:
        return None
    first, *others = (name for name, rank in ranks.items() if rank == max(ranks.values()))
    if others:
        raise InputError(
            f"both {first!r} and {others[0]!r} could be the time of the samples: "
            "name the right one 'time', or drop the other"
        )
    if (absent := int(np.count_nonzero(pd.isna(values_of(variables[first]))))) > 0:
        raise InputError(f"{first!r} has {absent} missing values: give those samples a time, or drop them")
    return first, variables[first]


def _dates(variable: xr.Variable) -> pd.DatetimeIndex | xr.CFTimeIndex:
    values = values_of(variable).ravel()
    if isinstance(variable.dtype, pd.DatetimeTZDtype):
        return pd.DatetimeIndex(variable.to_index())
    if isinstance(values[0], cftime.datetime):
        return xr.CFTimeIndex(values)  # type: ignore[no-untyped-call]
    if isinstance(values[0], pd.Period):
        return pd.PeriodIndex(values).to_timestamp()
    return pd.DatetimeIndex(values)


def _per_sample(source: Source, variable: xr.Variable, values: Any, dtype: type) -> NDArray[Any]:
    label = Label(tuple(map(str, variable.dims)), np.array(values, dtype=dtype).reshape(variable.shape))
    return label.spread(sample_sizes(source))


def sample_times(source: Source) -> Times | None:
    """The time of each sample, or None where no coordinate gives it."""
    if (found := _time_coordinate(source)) is None:
        return None
    variable, calendar = found[1], ""
    values: Any = values_of(variable)
    if holds_dates(variable):
        dates = _dates(variable)
        if isinstance(dates, xr.CFTimeIndex):
            calendar = dates[0].calendar
            values = cftime.date2num(values.ravel(), "seconds since 1970-01-01", calendar)
        else:
            calendar = "standard"
            values = (
                np.asarray(dates.tz_convert(None) if dates.tz else dates) - np.datetime64(0, "s")
            ) / np.timedelta64(1, "s")
    elif variable.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    return Times(_per_sample(source, variable, values, np.float64), _CALENDARS.get(calendar, calendar))


def time_units(source: Source) -> str:
    """What times that are plain numbers count, such as "months since 2000-01"; else ""."""
    with suppress(InputError):
        if (found := _time_coordinate(source)) and found[1].dtype.kind in "iuf":
            return " ".join(str(found[1].attrs.get("units", "")).split())
    return ""


def time_zone(source: Source) -> str:
    """The zone of the samples' dates, by a name that pandas reads back."""
    found = _time_coordinate(source)
    zone = (
        getattr(_dates(found[1]), "tz", None) if found and found[1].size and holds_dates(found[1]) else None
    )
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


def _climatology(name: str) -> _Climatology:
    if not isinstance(name, str) or name not in _CLIMATOLOGIES:
        raise InputError(
            f"climatology={name!r} is unknown: use one of {', '.join(map(repr, _CLIMATOLOGIES))}"
        )
    return _CLIMATOLOGIES[name]


def sample_groups(source: Source, climatology: str, zone: str | None = None) -> tuple[NDArray[np.intp], int]:
    """Each sample's group, and how many groups there can be. The numbering does not depend on the data.

    Dates are grouped by the clock of `zone`, or without one, by their own.
    """
    scheme, found = _climatology(climatology), _time_coordinate(source)
    if found is None or not holds_dates(found[1]):
        fault = f"{found[0]!r} holds plain numbers" if found else "the samples have none"
        raise InputError(
            f"climatology={climatology!r} needs dates, but {fault}: give the samples a date coordinate"
        )
    dates = _dates(found[1])
    if zone and isinstance(dates, pd.DatetimeIndex) and (dates.tz or zone != "UTC"):
        # NetCDF and xarray keep times in UTC, but a DataFrame's may as well be local.
        if dates.tz is None and source.kind == "dataframe":
            raise InputError(
                f"the climatology follows the zone {zone}, but these dates have none: use tz_localize"
            )
        dates = (dates if dates.tz else dates.tz_localize("UTC")).tz_convert(zone)
    return _per_sample(source, found[1], scheme.group(dates), np.intp), len(scheme.labels)


def group_label(climatology: str, group: int) -> str:
    return _climatology(climatology).labels[group]


def substitute_groups(climatology: str) -> dict[int, int]:
    """The group to use in place of one that a fit never saw."""
    return {_DAYS.index("29 February"): _DAYS.index("28 February")} if climatology == "dayofyear" else {}
