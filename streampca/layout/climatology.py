"""What a climatology needs to know of each sample besides its date's group: its member, phase and period."""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.dates import within
from streampca.layout.labels import Coordinate, format_label, sample_sizes, values_of
from streampca.layout.times import DATE_GROUPS, ONCE_A_YEAR, day_of_year, for_each_sample, time_of_day
from streampca.readers.source import Source
from streampca.readers.times import in_blocks
from streampca.typing import Array

# The labels of one model or ensemble member, as text: one for each coordinate that tells members apart.
Member: TypeAlias = tuple[str, ...]

_CHOICES = (
    f"give one of {', '.join(map(repr, DATE_GROUPS))}, a sample dimension such as 'model', a tuple of those, "
    "or the means themselves as a DataArray or the path of a file"
)


def split_names(option: Any, source: Source) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Check the names in `climatology`. Return those of groups of dates, and those of members."""
    if option is None or option is False or (isinstance(option, str) and not option):
        return (), ()
    names = tuple(option) if isinstance(option, tuple | list) else (option,)
    if not all(isinstance(name, str) for name in names):
        shown = f"<{type(option).__name__}>" if hasattr(option, "shape") else repr(option)
        raise InputError(f"climatology={shown} is not valid: {_CHOICES}")
    members = tuple(sorted(set(names) - set(DATE_GROUPS)))
    for name in members:
        if any(name in field.dims for field in source.fields) and name not in source.sample_dims:
            raise InputError(
                f"`climatology` names {name!r}, which is a dimension of the features: to pool its members as "
                f"samples, give dim={[name, *source.sample_dims]}"
            )
        if name not in source.sample_dims and _member_label(source, name) is None:
            raise InputError(f"climatology={name!r} is unknown: {_CHOICES}")
    return checked_date_groups([name for name in DATE_GROUPS if name in names]), members


def checked_date_groups(names: Sequence[str]) -> tuple[str, ...]:
    """Refuse two ways to divide the year."""
    if len(yearly := [name for name in names if name in ONCE_A_YEAR]) > 1:
        raise InputError(f"`climatology` divides the year by both {yearly[0]!r} and {yearly[1]!r}: keep one")
    return tuple(names)


def label_text(value: object) -> str:
    """Write a member's label in a way that does not depend on the type that a file has given it."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return format_label(value)


def _member_label(source: Source, name: str) -> xr.Variable | None:
    """The coordinate of this name, if it is a scalar or runs along the samples."""
    label = None if source.labels is None else source.labels.variables.get(name)
    return label if label is not None and set(label.dims) <= set(source.sample_dims) else None


def sample_members(
    source: Source, names: Sequence[str], known: Sequence[Member]
) -> tuple[Array, tuple[Member, ...]]:
    """Number each sample's member, in an array that broadcasts over the samples.

    The members are returned too: those that were `known`, and then any new ones.
    """
    codes, texts = [], []
    for name in names:
        if (label := _member_label(source, name)) is None:
            raise InputError(
                f"`climatology` has a mean for each {name!r}, which it matches by label, but these samples "
                f"have no such coordinate: assign it, as with assign_coords({name}=...)"
            )
        found, distinct = pd.factorize(values_of(label).ravel())
        if (found < 0).any():
            raise InputError(f"{name!r} has missing values: give those samples a label, or drop them")
        coordinate = Coordinate(tuple(map(str, label.dims)), found.reshape(label.shape))
        codes.append(coordinate.expand_dims(sample_sizes(source)))
        texts.append([label_text(value) for value in distinct])
    shape = tuple(map(len, texts))
    combined = np.asarray(np.ravel_multi_index(tuple(codes), shape))
    found, distinct = pd.factorize(combined.ravel())
    numbers = {member: number for number, member in enumerate(known)}
    own = [
        numbers.setdefault(tuple(text[code] for text, code in zip(texts, place, strict=True)), len(numbers))
        for place in zip(*np.unravel_index(distinct, shape), strict=True)
    ]
    return np.array(own, np.int32)[found].reshape(combined.shape), tuple(numbers)


def _phases(dates: pd.DatetimeIndex | xr.CFTimeIndex) -> Array:
    if isinstance(dates, pd.DatetimeIndex):
        length = 365 + dates.is_leap_year
    else:
        years, which = np.unique(dates.year, return_inverse=True)
        last_months = (dates[0].replace(year=year, month=12, day=1) for year in years)
        length = np.array([m.dayofyr - 1 + m.daysinmonth for m in last_months])[which]
    return np.asarray((day_of_year(dates) - 1 + time_of_day(dates) / 86400) / length)


def sample_phases(source: Source, zone: str | None) -> Array:
    """The share of its own calendar's year that has passed at each sample's valid time."""
    return for_each_sample(source, "`harmonics`", zone, lambda dates: in_blocks(_phases, dates))


def checked_period(value: Any) -> tuple[str | None, str | None] | None:
    """Return `base_period` as its first and last dates in text. An end that is None is open."""
    if value is None:
        return None
    ends = (value.start, value.stop) if isinstance(value, slice) and value.step is None else value
    kinds = (str, Integral, dt.date, np.datetime64, cftime.datetime, type(None))
    valid = isinstance(ends, tuple | list) and len(ends) == 2 and all(isinstance(end, kinds) for end in ends)
    if not valid or any(isinstance(end, bool) for end in ends):
        raise InputError(
            f"base_period={value!r} is not valid: give the first and the last date, such as ('1991', '2020')"
        )
    first, last = (
        None if end is None else f"{int(end):04d}" if isinstance(end, Integral) else str(end) for end in ends
    )
    return first, last


def samples_in_period(source: Source, period: tuple[str | None, str | None], zone: str | None) -> Array:
    """Whether each sample's valid time lies in the base period."""
    return for_each_sample(source, "`base_period`", zone, lambda dates: within(dates, *period))
