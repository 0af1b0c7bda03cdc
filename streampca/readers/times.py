"""Dates from the forms in which files store them, and the time of each sample.

A sample's time is the middle of its time bounds, or a forecast's start plus its lead.
"""

from __future__ import annotations

import datetime as dt
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import floor, prod
from typing import Any, NamedTuple

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.readers import cf
from streampca.readers.decoding import coding_of
from streampca.readers.label_columns import is_streamed
from streampca.typing import Array

STORED_AS = "streampca_stored_as"  # in the encoding of dates: the dtypes and units that files had
DATES_PER_BLOCK = 1 << 18
TIME_ATTRS = ("units", "calendar")
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d|$)")
_MONTHS_SINCE = re.compile(r"(?:calendar[_ ])?(month|year)s? since (\d+)(?:-(\d+)(?:-(\d+))?)?")
_CALENDAR_SPELLINGS = {"360": "360_day", "365": "noleap", "366": "all_leap"}
_STANDARD = ("standard", "gregorian", "proleptic_gregorian")
# For digits that no attribute declares a date. Six may well be a counter, and ten may be Unix time.
_LIKELY_YEARS = {6: (1800, 2200), 8: (1000, 3000), 10: (1800, 2200), 12: (1000, 3000), 14: (1000, 3000)}
FROM_EACH_FILE = "streampca_from_each_file"  # in the encoding of a label that each file holds one value of


class RawLabel(NamedTuple):
    """A label as loaded from one file: unpacked and masked, but with times still as numbers."""

    dims: tuple[str, ...]
    values: Array
    attrs: dict[str, Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def time_encoding(self) -> tuple[Any, ...]:
        """The units and calendar. Times can be compared as numbers only if these are equal."""
        return tuple(str(self.attrs.get(name)) for name in TIME_ATTRS)


def stored_coding(times: RawLabel) -> dict[str, Any]:
    """The dtype, units and calendar in which a file stores these times."""
    return {
        "dtype": times.values.dtype,
        **{key: times.attrs[key] for key in TIME_ATTRS if key in times.attrs},
    }


def in_blocks(function: Callable[..., Array], *arrays: Any) -> Array:
    """Apply an elementwise function to a block of the arrays at a time, so that its temporaries are small."""
    if not getattr(arrays[0], "ndim", 1) or (count := len(arrays[0])) <= DATES_PER_BLOCK:
        return function(*arrays)
    for start in range(0, count, DATES_PER_BLOCK):
        block = function(*(array[start : start + DATES_PER_BLOCK] for array in arrays))
        if not start:
            result = np.empty((count, *block.shape[1:]), block.dtype)
        result[start : start + len(block)] = block
    return result


def _loaded(dates: xr.Variable) -> Array | pd.DatetimeIndex:
    """Load lazily decoded dates. Decoding them all at once would take several times their size."""
    if dates.dtype.kind != "M":
        return dates.values
    values = in_blocks(lambda block: np.asarray(block.values, dates.dtype), dates)
    # A Dataset would copy an array to index it, but takes an index as it is.
    return (
        pd.DatetimeIndex(values, copy=False) if values.ndim == 1 and len(values) > DATES_PER_BLOCK else values
    )


def decode_label(label: RawLabel, use_cftime: bool | None = None) -> xr.Variable:
    """A label as an xarray variable, with CF times as dates. Times that cannot be decoded stay numbers."""
    variable = xr.Variable(*label)
    if not cf.has_time_units(label) or label.values.dtype.kind not in "fiu":
        return variable
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dates = xr.coders.CFDatetimeCoder(use_cftime=use_cftime).decode(variable)
            encoding = {**dates.encoding, STORED_AS: [stored_coding(label)]}
            return xr.Variable(dates.dims, _loaded(dates), dates.attrs, encoding)
    except (ValueError, OverflowError, TypeError):
        return variable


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
    """ISO 8601 text as dates in UTC. Any other format could be misread, so it gives None."""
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
    """Dates from numbers such as YYYYMM or YYYYMMDDhhmmss, or None. A fraction is of the last field."""
    length = cf.digits_in_units(variable.attrs)
    if not length and (
        cf.units_of(variable.attrs) not in ("", "1") or not (length := _undeclared_length(numbers))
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
    """Convert dates to one of the two types that support arithmetic: NumPy's or cftime's."""
    if dates.dtype.kind == "M" or isinstance(dates.flat[0], cftime.datetime):
        return dates
    if all(type(date) is dt.datetime and date.tzinfo is None for date in dates.flat):
        return dates.astype("M8[us]")  # which, unlike nanoseconds, reach any year
    if isinstance(dates.flat[0], pd.Period):
        return np.asarray(pd.PeriodIndex(dates.ravel()).to_timestamp()).reshape(dates.shape)
    return np.asarray(pd.to_datetime(dates.ravel(), utc=True).tz_localize(None)).reshape(dates.shape)


def later(dates: Array, seconds: Any) -> Array:
    """Add seconds to NumPy or cftime dates."""
    steps = np.rint(np.asarray(seconds) * 1e6).astype("m8[us]")
    return np.asarray(dates + (steps if dates.dtype.kind == "M" else steps.astype(object)))


def add_months(date: Any, months: float) -> Any:
    """Add calendar months to a date. A fraction is a part of the month that the whole months reach."""
    whole = floor(months + 1e-4)  # forgives rounding just below a whole month
    reached = date.year * 12 + date.month - 1 + whole
    first, after = (date.replace(year=n // 12, month=n % 12 + 1, day=1) for n in (reached, reached + 1))
    days = (after - first).days
    return first + dt.timedelta(min(date.day, days) - 1 + days * max(months - whole, 0))


def month_dates(variable: xr.Variable) -> xr.Variable | None:
    """Decode "months since" or "years since", which cftime refuses; None for other units."""
    match = _MONTHS_SINCE.match(cf.units_of(variable.attrs))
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
    if cf.holds_dates(variable):
        return variable
    kind = variable.dtype.kind
    if (
        kind not in "fiuOSUT"
        or not variable.size
        or not (digits or kind not in "fiu" or cf.has_time_units(variable))
    ):
        return None
    if kind in "OSUT":  # the first label rules out most text, which may still be in a file
        first = _text(variable[(0,) * variable.ndim].values.item())
        numeric = digits and first.isdecimal() and (len(first) > 3 or variable.attrs)
        if first and not (numeric or _ISO_DATE.match(first)):
            return None
    values: Any = variable.values
    if kind in "OSUT":
        if (parsed := parse_iso(values)) is not None:
            return xr.Variable(variable.dims, np.asarray(parsed).reshape(variable.shape))
        if not digits or not all(_text(value).isdecimal() for value in values.flat):
            return None
        values = np.array(_texts(values), np.float64)
    elif cf.has_time_units(variable):
        values = coding_of(values.dtype, variable.attrs, repr(name), valid_range=False).decoded(values)
        attrs = {"units": variable.attrs["units"], "calendar": _calendar(variable)}
        decoded = decode_label(RawLabel(tuple(map(str, variable.dims)), values, attrs))
        return decoded if cf.holds_dates(decoded) else None
    try:
        dates = _from_digits(name, values, variable) if not pd.isna(values).any() else None
    except InputError:
        raise
    except (ValueError, OverflowError):  # such as a calendar that cftime does not know
        return None
    return None if dates is None else xr.Variable(variable.dims, dates.reshape(variable.shape))


def add_lead(start: xr.Variable, name: str, lead: xr.Variable) -> xr.Variable:
    """The valid times of a forecast: each start plus each lead."""
    units, start = cf.units_of(lead.attrs).removesuffix("s"), xr.Variable(start.dims, as_array(start.values))
    sizes = {**start.sizes, **lead.sizes}
    both: tuple[Any, Any] = start, lead.to_base_variable()
    dates, spans = (variable.set_dims(sizes).values for variable in both)
    if spans.dtype.kind == "m":
        spans, units = spans / np.timedelta64(1, "s"), "second"
    if units not in (*cf.DURATIONS, "month") or not np.isfinite(spans).all():
        raise InputError(
            f"the lead time {name!r} has missing values or no known units: mend it, such as with "
            "units='hours', or drop it"
        )
    if units != "month":
        return xr.Variable(tuple(sizes), later(dates, spans.astype(np.float64) * cf.DURATIONS[units]))
    starts = dates.astype("M8[us]").astype(object) if dates.dtype.kind == "M" else dates
    ends = np.array(list(map(add_months, starts.flat, spans.ravel().tolist())))
    return xr.Variable(tuple(sizes), as_array(ends).reshape(dates.shape))


def _fractions(timestamps: Array, lower: Array, upper: Array) -> Array:
    """Where each timestamp lies in its interval: 0 at the start, 0.5 inside and 1 at the end."""
    margin = (upper - lower) / 4
    return np.where(timestamps - lower < margin, 0, np.where(upper - timestamps < margin, 1, 0.5))


@dataclass(frozen=True, eq=False)
class SampleTime:
    """The times of the samples, and the label that they come from.

    Attributes
    ----------
    name : str
        The name of the label.
    timestamps : xarray.Variable
        Its values as dates, with any lead added; or as numbers, if they are not exact dates.
    bounds : pair of ndarray, or None
        The lower and upper end of each timestamp's interval. Both equal a timestamp that has no interval.
    lost_bounds : str
        The name of bounds that the label refers to but the data lacks; else empty.
    converted : bool
        Whether `timestamps` differs from the label's own values.
    error : str
        If these times are unreliable, the message for callers that need them to raise.
    """

    name: str
    timestamps: xr.Variable
    bounds: tuple[Array, Array] | None = None
    lost_bounds: str = ""
    converted: bool = False
    error: str = ""

    @property
    def position(self) -> float | None:
        """Where the first timestamp lies in its interval, or None without bounds."""
        if self.bounds is None:
            return None
        return float(
            _fractions(*(np.asarray(times).flat[:1] for times in (self.timestamps.values, *self.bounds)))[0]
        )

    def _like_timestamps(self, values: Any) -> xr.Variable:
        if np.array_equal(values, self.timestamps.values):
            return self.timestamps
        return xr.Variable(self.timestamps.dims, values, self.timestamps.attrs)

    @cached_property
    def valid(self) -> xr.Variable:
        """The middle of each interval. It is `timestamps` itself if they are equal."""
        if self.bounds is None:
            return self.timestamps
        return self._like_timestamps(
            in_blocks(lambda lower, upper: lower + (upper - lower) / 2, *self.bounds)
        )

    def at_position(self, position: float | None) -> xr.Variable:
        """The timestamps, moved to this position in their intervals."""
        if self.bounds is None or position is None:
            return self.timestamps
        same = in_blocks(lambda *times: _fractions(*times) == position, self.timestamps.values, *self.bounds)
        if same.all():
            return self.timestamps
        moved = self.bounds[int(position)] if position in (0, 1) else self.valid.values
        return self._like_timestamps(np.where(same, self.timestamps.values, moved))


def dates_of(times: xr.Variable) -> xr.Variable | None:
    """Times as dates, if they are dates already or count months; else None."""
    return times if cf.holds_dates(times) else month_dates(times)


def _time_evidence(
    name: str, label: xr.Variable, sizes: Mapping[str, int], strict: bool
) -> tuple[bool, bool] | None:
    """Whether a label is named as time, and whether its numbers may be times; None if it cannot be time."""
    named = cf.named_as_time(name, label.attrs, loosely=not strict) or cf.has_time_units(label)
    if not label.dims and not named and prod(sizes.values()) > 1:
        return None
    return named, named or (not strict and tuple(sizes) == (name,) and name != "sample")


def _highest_ranked(ranks: Mapping[str, tuple[Any, ...]]) -> tuple[str, str]:
    """The label of highest rank, and an error message if another ties with it."""
    first, *others = (name for name, rank in ranks.items() if rank == max(ranks.values()))
    if not others:
        return first, ""
    return first, (
        f"both {first!r} and {others[0]!r} could be the time of the samples: "
        "name the right one 'time', or drop the other"
    )


def _sample_labels(labels: cf.Variables, sizes: Mapping[str, int]) -> dict[str, xr.Variable]:
    return {
        str(name): label
        for name, label in labels.items()
        if sizes.keys() >= set(label.dims) and not is_streamed(label)
    }


def unadjusted_time(labels: cf.Variables, sizes: Mapping[str, int]) -> SampleTime | None:
    """The time label's own values, without bounds or leads. Models of release 0.1.0 were fitted on these."""
    ranks = {}
    for name, label in _sample_labels(labels, sizes).items():
        evidence, dates = _time_evidence(name, label, sizes, strict=False), cf.holds_dates(label)
        if evidence and (dates or (label.dtype.kind in "iufm" and evidence[1])):
            if label.encoding.get(FROM_EACH_FILE):
                continue
            standard = str(label.attrs.get("standard_name")) == "time" or name == "valid_time"
            ranks[name] = (
                label.size > 1 and (dates or evidence[0]),
                dates,
                standard,
                name in sizes,
                evidence[0],
            )
    if not ranks:
        return None
    name, fault = _highest_ranked(ranks)
    return SampleTime(name, labels[name], error=fault)


def sample_time(labels: cf.Variables, sizes: Mapping[str, int], *, strict: bool = False) -> SampleTime | None:
    """The time of samples that have these dimensions, or None where no label gives it.

    `strict` leaves out numbers such as "year", which serve a trend but do not identify samples.
    """
    own = _sample_labels(labels, sizes)
    leads = [name for name, label in own.items() if cf.is_lead(name, label)]
    found, ranks = {}, {}
    for name, label in own.items():
        start = cf.is_start(name, label.attrs)
        evidence = _time_evidence(name, label, sizes, strict) or ((False, False) if start and leads else None)
        if evidence is None or (strict and not evidence[0] and not start and not cf.holds_dates(label)):
            continue
        try:
            dates, fault = as_dates(name, label, digits=evidence[1] and name not in leads), ""
        except InputError as error:
            dates, fault = None, str(error)
        if dates is None and not (label.dtype.kind in "iufm" and evidence[1]):
            continue
        timestamps = label if dates is None else dates
        found[name] = SampleTime(name, timestamps, converted=timestamps is not label, error=fault)
        dated, standard = dates_of(timestamps) is not None, str(label.attrs.get("standard_name"))
        ranks[name] = (
            label.size > 1 and (dated or evidence[0]) and name not in leads,
            dated,
            dated and cf.tells_dates(label),
            standard == "time",
            cf.VALID_TIME_NAMES.index(name) if name in cf.VALID_TIME_NAMES and not start else -1,
            name in sizes,
            evidence[0],
        )
    if not ranks:
        return None
    name, tie = _highest_ranked(ranks)
    time = replace(found[name], error=tie) if tie else found[name]
    leads.sort(key=lambda lead: "standard_name" not in own[lead].attrs)
    if leads and _is_start_of(name, leads[0], own) and (start_dates := dates_of(time.timestamps)) is not None:
        lead = _with_bounds(SampleTime(leads[0], own[leads[0]]), labels)
        try:
            return replace(time, timestamps=add_lead(start_dates, lead.name, lead.valid), converted=True)
        except InputError as error:
            return replace(time, error=str(error))
    return _with_bounds(time, labels)


def _is_start_of(name: str, lead: str, labels: cf.Variables) -> bool:
    """Whether a time is the forecast's start, to which the lead has yet to be added."""
    label, dims = labels[name], labels[lead].dims
    if cf.is_start(name, label.attrs) or not set(dims) <= set(label.dims):
        return True
    # ECMWF and WeatherBench call the start "time".
    unmarked = name == "time" and label.attrs.keys().isdisjoint(("standard_name", "axis"))
    return unmarked and not any(cf.is_start(other, label.attrs) for other, label in labels.items())


def _with_bounds(time: SampleTime, labels: cf.Variables) -> SampleTime:
    """Attach the bounds that a time label refers to, or note that they are lost."""
    label = labels[time.name]
    name = next(iter(cf.links(label, ("bounds",))), None)
    if name is None or not label.size:
        return time
    ends = labels.get(name)
    if ends is not None and ends.ndim == label.ndim + 1 and set(label.dims) < set(ends.dims):
        ends = ends.to_base_variable().transpose(*label.dims, ...).compute()
        # Bounds need not repeat the units of their label.
        given = {**label.encoding, **label.attrs, **ends.attrs}
        ends.attrs = {key: given[key] for key in TIME_ATTRS if key in given}
        if cf.holds_dates(time.timestamps):
            try:
                ends = as_dates(name, ends, digits=True)
            except InputError as error:
                return replace(time, error=str(error))
        if ends is not None and ends.shape[-1] == 2:
            try:
                return replace(
                    time, bounds=_enclosing_bounds(time.timestamps.values, *np.moveaxis(ends.values, -1, 0))
                )
            except TypeError:  # of another calendar or type than their timestamps
                pass
    return replace(time, lost_bounds=name)


def _enclosing_bounds(timestamps: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """The lower and upper bounds, with the timestamp in place of any that do not enclose it.

    Such bounds are unwritten, or were left behind when the times were changed.
    """
    lower, upper = np.asarray(first), np.asarray(second)
    if not (ordered := lower < upper).all():
        lower, upper = np.where(ordered, first, second), np.where(ordered, second, first)
    if (holds := in_blocks(_encloses, timestamps, lower, upper)).all():
        dtype = np.result_type(timestamps, lower)
        return lower.astype(dtype, copy=False), upper.astype(dtype, copy=False)
    return np.where(holds, lower, timestamps), np.where(holds, upper, timestamps)


def _encloses(timestamps: Array, lower: Array, upper: Array) -> Array:
    # A month's bounds may end on its last day, and its timestamp come a day later.
    slack = (upper - lower) / 20
    return np.asarray((lower - slack <= timestamps) & (timestamps <= upper + slack))
