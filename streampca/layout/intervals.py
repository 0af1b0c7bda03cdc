"""Stamps whose bounds are missing, and which may thus be the starts or the ends of their intervals."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout.times import as_index, groups_of, seconds_of
from streampca.readers.dates import as_array, later
from streampca.readers.times import SampleTime, dates_of

_HOUR, _DAY = 3600, 86400
_MONTH = 28 * _DAY
_GROUP_SPANS = {"hour": _HOUR, "dayofweek": _DAY, "dayofyear": _DAY, "month": _MONTH}
_SEASON = 89 * _DAY


def spacing(time: SampleTime | None) -> float:
    """The shortest step between the stamps, in seconds; 0 where there is none."""
    if time is None or (dates := dates_of(time.stamps)) is None:
        return 0.0
    steps = np.diff(np.unique(seconds_of(dates)[0]))
    return float(steps.min()) if len(steps) else 0.0


def possible_shifts(time: SampleTime, step: float) -> Sequence[float]:
    """The seconds from the stamps to the middles, if the stamps may be ends or starts of such steps."""
    if (dates := dates_of(time.stamps)) is None:
        return ()
    index, step = as_index(dates), step or _HOUR
    hour, minute, second, day = (np.asarray(getattr(index, f)) for f in ("hour", "minute", "second", "day"))
    of_day = _HOUR * hour + 60 * minute + second
    if step < _MONTH:
        return () if (of_day % min(step, _DAY)).any() else (-step / 2, step / 2)
    if (day == np.asarray(index.days_in_month)).all():
        return (-step / 2,)
    midyear = step >= 360 * _DAY and np.isin(index.month, (6, 7)).all()
    return (-step / 2, step / 2) if (day == 1).all() and not of_day.any() and not midyear else ()


def changes_groups(time: SampleTime, shifts: Sequence[float], climatology: str) -> bool:
    dates = dates_of(time.stamps)
    assert dates is not None
    plain = xr.Variable(dates.dims, as_array(dates.values))
    groups = groups_of(plain, climatology)
    moved = (plain.copy(data=later(plain.values, shift)) for shift in shifts)
    return any(not np.array_equal(groups_of(each, climatology), groups) for each in moved)


def only_renames_groups(time: SampleTime, step: float, climatology: str) -> bool:
    """Whether a shift of every stamp leaves the same samples together, as with months of monthly data."""
    dates = dates_of(time.stamps)
    assert dates is not None
    leap_days = (
        climatology == "dayofyear" and step < _MONTH and seconds_of(dates)[1] in ("standard", "julian")
    )
    return step >= _GROUP_SPANS.get(climatology, _SEASON) and not leap_days


def evenly_spaced(time: SampleTime, step: float, calendar: str | None) -> bool:
    """Whether the middles are all equally far from the stamps. Months that are counted are equally long."""
    dates = dates_of(time.stamps)
    assert dates is not None
    return not calendar or step < _MONTH or not (np.diff(seconds_of(dates)[0].ravel()) % step).any()


def lost_bounds(time: SampleTime, option: str) -> InputError:
    name, bounds = time.name, time.lost_bounds
    place = "encoding" if "bounds" in time.stamps.encoding else "attrs"
    return InputError(
        f"{name!r} refers to the bounds {bounds!r}, which this data lacks, and its values may be the starts "
        f"or the ends of intervals, so `{option}` cannot place the samples. Pass the path or the Dataset "
        f"that has {bounds!r}, or assign the mean of each pair of bounds as {name!r}. If the values are the "
        f"samples' own times, drop the reference: data[{name!r}].{place}.pop('bounds')"
    )
