"""Dates and durations, from the forms in which files hold them."""

from __future__ import annotations

import datetime as dt
import re
import warnings
from contextlib import suppress
from math import floor
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.readers.conventions import DURATIONS, digits_in_units, has_time_units, holds_dates, units_of
from streampca.readers.decoding import coding_of
from streampca.readers.labels import Label, decode
from streampca.readers.lazy import Array

_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d|$)")
_MONTHS_SINCE = re.compile(r"(?:calendar[_ ])?(month|year)s? since (\d+)(?:-(\d+)(?:-(\d+))?)?")
_CALENDAR_SPELLINGS = {"360": "360_day", "365": "noleap", "366": "all_leap"}
_STANDARD = ("standard", "gregorian", "proleptic_gregorian")
# For digits that no attribute declares a date. Six may well be a counter, and ten may be Unix time.
_LIKELY_YEARS = {6: (1800, 2200), 8: (1000, 3000), 10: (1800, 2200), 12: (1000, 3000), 14: (1000, 3000)}


def _calendar(variable: xr.Variable) -> str:
    name = str(variable.attrs.get("calendar", "standard")).lower()
    return _CALENDAR_SPELLINGS.get(name, name)


def _text(value: Any) -> str:
    if isinstance(value, str | bytes):
        return (value.decode(errors="replace") if isinstance(value, bytes) else value).strip()
    return "" if pd.isna(value) is True else repr(value)


def _texts(values: Array) -> list[str]:
    return list(map(_text, values.ravel().tolist()))


def parse_iso(values: Array) -> pd.DatetimeIndex | None:
    """ISO 8601 text as dates in UTC. Any other spelling can be misread, and gives None."""
    first = next(filter(None, map(_text, values.flat)), "")
    if not _ISO_DATE.match(first):
        return None
    texts = _texts(values)
    if all(_ISO_DATE.match(text) for text in texts if text):
        with suppress(ValueError):
            spaced = [text or None for text in texts]
            if first[10:11] == "_" and ":" in first:  # as WRF and MPAS write it
                spaced = [text and text.replace("_", " ") for text in spaced]
            return pd.DatetimeIndex(pd.to_datetime(spaced, format="ISO8601", utc=True)).tz_localize(None)
    return None


def _undeclared_length(numbers: Array) -> int:
    """How many digits these numbers have, if they could be dates; else 0."""
    length = len(str(int(numbers.flat[0])))
    if length not in _LIKELY_YEARS or (length != 8 and (numbers % 1).any()):
        return 0
    (first, last), year = _LIKELY_YEARS[length], numbers // 10.0 ** (length - 4)
    return length if first <= year.min() and year.max() < last else 0


def _from_digits(name: str, numbers: Array, variable: xr.Variable) -> Array | None:
    """From YYYYMM to YYYYMMDDhhmmss, where a fraction is a part of the last field."""
    length = digits_in_units(variable.attrs)
    if not length and (
        units_of(variable.attrs) not in ("", "1") or not (length := _undeclared_length(numbers))
    ):
        return None
    whole, part = np.divmod(numbers.ravel().astype(np.float64), 1)
    digits = whole.astype(np.int64) * 10 ** (14 - length) + 10**6 * (length == 6)
    year = digits // 10**10
    month, day, hour, minute, second = (digits // 10**power % 100 for power in (8, 6, 4, 2, 0))
    on_the_clock = (hour <= 24) & (minute < 60) & (second <= 60)
    if not ((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & on_the_clock).all():
        return None
    calendar = _calendar(variable)
    months, which = np.unique(year * 12 + month - 1, return_inverse=True)
    origin = _date(int(months[0]) // 12, 1, 1, calendar)  # its type serves for all the later dates
    firsts = np.array([add_months(origin, number - 12 * origin.year) for number in months.tolist()])
    days = np.array([(add_months(first, 1) - first).days for first in firsts])[which]
    if (day > days).any():
        raise InputError(
            f"{name!r} holds {int(whole[np.argmax(day > days)])}, which is no date in the calendar "
            f"{calendar!r}: correct it, or set its 'calendar' attribute"
        )
    seconds = 86400 * (day - 1) + 3600 * hour + 60 * minute + second
    last_field = {6: 86400 * days, 8: 86400, 10: 3600, 12: 60, 14: 1}[length]
    return later(as_array(firsts)[which], np.rint(seconds + part * last_field))


def _date(year: int, month: int, day: int, calendar: str) -> Any:
    if calendar in _STANDARD and year > 1582:
        return dt.datetime(year, month, day)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a year zero
        return cftime.datetime(year, month, day, calendar=calendar)


def as_array(dates: Array) -> Array:
    """Dates in one of the two types that have arithmetic: NumPy's or cftime's."""
    if dates.dtype.kind == "M" or isinstance(dates.flat[0], cftime.datetime):
        return dates
    if all(type(date) is dt.datetime and date.tzinfo is None for date in dates.flat):
        return dates.astype("M8[us]")  # which, unlike nanoseconds, reach any year
    if isinstance(dates.flat[0], pd.Period):
        return np.asarray(pd.PeriodIndex(dates.ravel()).to_timestamp()).reshape(dates.shape)
    return np.asarray(pd.to_datetime(dates.ravel(), utc=True).tz_localize(None)).reshape(dates.shape)


def later(dates: Array, seconds: Any) -> Array:
    steps = np.rint(np.asarray(seconds) * 1e6).astype("m8[us]")
    return np.asarray(dates + (steps if dates.dtype.kind == "M" else steps.astype(object)))


def add_months(date: Any, months: float) -> Any:
    """Whole months go by the calendar, and a fraction is a part of the month that they reach."""
    whole = floor(months + 1e-4)  # forgives rounding just below a whole month
    reached = date.year * 12 + date.month - 1 + whole
    first, after = (date.replace(year=n // 12, month=n % 12 + 1, day=1) for n in (reached, reached + 1))
    days = (after - first).days
    return first + dt.timedelta(min(date.day, days) - 1 + days * max(months - whole, 0))


def month_dates(variable: xr.Variable) -> xr.Variable | None:
    """The dates of "months since" or "years since", which cftime declines as months differ in length."""
    match = _MONTHS_SINCE.match(units_of(variable.attrs))
    if not match or variable.dtype.kind not in "fiu" or not variable.size:
        return None
    months = variable.values.ravel().astype(np.float64) * (12 if match[1] == "year" else 1)
    with suppress(ValueError, OverflowError):
        origin = _date(int(match[2]), int(match[3] or 1), int(match[4] or 1), _calendar(variable))
        dates = np.array([add_months(origin, count) for count in months.tolist()])
        return xr.Variable(variable.dims, as_array(dates).reshape(variable.shape))
    return None


def as_dates(name: str, variable: xr.Variable, *, digits: bool) -> xr.Variable | None:
    """The dates that a label stands for, or None. `digits` allows numbers such as 20240131."""
    if holds_dates(variable):
        return variable
    kind = variable.dtype.kind
    if (
        kind not in "fiuOSUT"
        or not variable.size
        or not (digits or kind not in "fiu" or has_time_units(variable))
    ):
        return None
    values: Any = variable.values
    if kind in "OSUT":
        if (parsed := parse_iso(values)) is not None:
            return xr.Variable(variable.dims, np.asarray(parsed).reshape(variable.shape))
        if not digits or not all(_text(value).isdecimal() for value in values.flat):
            return None
        values = np.array(_texts(values), np.float64)
    elif has_time_units(variable):
        values = coding_of(values.dtype, variable.attrs, repr(name), valid_range=False).decoded(values)
        attrs = {"units": variable.attrs["units"], "calendar": _calendar(variable)}
        decoded = decode(Label(tuple(map(str, variable.dims)), values, attrs))
        return decoded if holds_dates(decoded) else None
    try:
        dates = _from_digits(name, values, variable) if not pd.isna(values).any() else None
    except InputError:
        raise
    except (ValueError, OverflowError):  # such as a calendar that cftime does not know
        return None
    return None if dates is None else xr.Variable(variable.dims, dates.reshape(variable.shape))


def add_lead(start: xr.Variable, name: str, lead: xr.Variable) -> xr.Variable:
    """Each start plus each lead."""
    units, start = units_of(lead.attrs).removesuffix("s"), xr.Variable(start.dims, as_array(start.values))
    sizes = {**start.sizes, **lead.sizes}
    both: tuple[Any, Any] = start, lead.to_base_variable()
    dates, spans = (each.set_dims(sizes).values for each in both)
    if spans.dtype.kind == "m":
        spans, units = spans / np.timedelta64(1, "s"), "second"
    if units not in (*DURATIONS, "month") or not np.isfinite(spans).all():
        raise InputError(
            f"the lead time {name!r} has missing values or no known units: mend it, such as with "
            "units='hours', or drop it"
        )
    if units != "month":
        return xr.Variable(tuple(sizes), later(dates, spans.astype(np.float64) * DURATIONS[units]))
    starts = dates.astype("M8[us]").astype(object) if dates.dtype.kind == "M" else dates
    ends = np.array(list(map(add_months, starts.flat, spans.ravel().tolist())))
    return xr.Variable(tuple(sizes), as_array(ends).reshape(dates.shape))
