"""The time that each sample is valid for: the middle of its bounds, or a forecast's start plus its lead."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.readers import conventions
from streampca.readers.conventions import VALID_TIME_NAMES, Variables, has_time_units, holds_dates
from streampca.readers.dates import add_lead, as_dates, month_dates
from streampca.readers.lazy import Array

FROM_EACH_FILE = "streampca_from_each_file"  # in the encoding of a label that each file holds one value of


@dataclass(frozen=True, eq=False)
class SampleTime:
    """The times of the samples, and where they come from.

    Attributes:
        name: the label that they come from.
        stamps: that label as dates, with any lead added; or as numbers, where it has no exact dates.
        bounds: the lower and upper ends of each stamp's interval. They equal a stamp that has none.
        lost_bounds: the name of bounds that the label refers to, but that the data lacks.
        converted: whether `stamps` are other than the label's own values.
        fault: why these times cannot be relied on, for those callers that need them.
    """

    name: str
    stamps: xr.Variable
    bounds: tuple[Array, Array] | None = None
    lost_bounds: str = ""
    converted: bool = False
    fault: str = ""

    def _fractions(self) -> Array:
        """Where each stamp lies in its interval: 0 at its start, 0.5 within it and 1 at its end."""
        assert self.bounds is not None
        (lower, upper), stamps = self.bounds, self.stamps.values
        margin = (upper - lower) / 4
        return np.where(stamps - lower < margin, 0, np.where(upper - stamps < margin, 1, 0.5))

    @property
    def position(self) -> float | None:
        """Where the first stamp lies in its interval, or None without bounds."""
        return None if self.bounds is None else float(self._fractions().flat[0])

    def _like_stamps(self, values: Any) -> xr.Variable:
        if np.array_equal(values, self.stamps.values):
            return self.stamps
        return xr.Variable(self.stamps.dims, values, self.stamps.attrs)

    @cached_property
    def valid(self) -> xr.Variable:
        """The middle of each interval; `stamps` itself where they are that."""
        if self.bounds is None:
            return self.stamps
        return self._like_stamps(self.bounds[0] + (self.bounds[1] - self.bounds[0]) / 2)

    def stamped_at(self, position: float | None) -> xr.Variable:
        """The stamps, as a file would have them that puts them at this position in their intervals."""
        if self.bounds is None or position is None or (same := self._fractions() == position).all():
            return self.stamps
        moved = self.bounds[int(position)] if position in (0, 1) else self.valid.values
        return self._like_stamps(np.where(same, self.stamps.values, moved))


def dates_of(times: xr.Variable) -> xr.Variable | None:
    """`stamps` or `valid` as dates, where they are dates or count months."""
    return times if holds_dates(times) else month_dates(times)


def _claim(name: str, label: xr.Variable, sizes: Mapping[str, int], strict: bool) -> tuple[bool, bool] | None:
    """Whether a label is named as time, and whether its numbers may be times. None for no claim at all."""
    named = conventions.named_as_time(name, label.attrs, loosely=not strict) or has_time_units(label)
    if not label.dims and not named and prod(sizes.values()) > 1:
        return None
    return named, named or (not strict and tuple(sizes) == (name,) and name != "sample")


def _best(ranks: Mapping[str, tuple[Any, ...]]) -> tuple[str, str]:
    """The label of highest rank, and the fault if another has that rank too."""
    first, *others = (name for name, rank in ranks.items() if rank == max(ranks.values()))
    if not others:
        return first, ""
    return first, (
        f"both {first!r} and {others[0]!r} could be the time of the samples: "
        "name the right one 'time', or drop the other"
    )


def _along(labels: Variables, sizes: Mapping[str, int]) -> dict[str, xr.Variable]:
    return {str(name): label for name, label in labels.items() if sizes.keys() >= set(label.dims)}


def stamped_time(labels: Variables, sizes: Mapping[str, int]) -> SampleTime | None:
    """The values of the time label as they stand. Models of release 0.1.0 were fitted on these."""
    ranks = {}
    for name, label in _along(labels, sizes).items():
        claim, dates = _claim(name, label, sizes, strict=False), holds_dates(label)
        if claim and (dates or (label.dtype.kind in "iufm" and claim[1])):
            if label.encoding.get(FROM_EACH_FILE):
                continue
            standard = str(label.attrs.get("standard_name")) == "time" or name == "valid_time"
            ranks[name] = (label.size > 1 and (dates or claim[0]), dates, standard, name in sizes, claim[0])
    if not ranks:
        return None
    name, fault = _best(ranks)
    return SampleTime(name, labels[name], fault=fault)


def sample_time(labels: Variables, sizes: Mapping[str, int], *, strict: bool = False) -> SampleTime | None:
    """The time of samples that have these dimensions, or None where no label gives it.

    `strict` leaves out numbers such as "year", which serve a trend but do not identify samples.
    """
    own = _along(labels, sizes)
    leads = [name for name, label in own.items() if conventions.is_lead(name, label)]
    found, ranks = {}, {}
    for name, label in own.items():
        start = conventions.is_start(name, label.attrs)
        claim = _claim(name, label, sizes, strict) or ((False, False) if start and leads else None)
        if claim is None or (strict and not claim[0] and not start and not holds_dates(label)):
            continue
        try:
            dates, fault = as_dates(name, label, digits=claim[1] and name not in leads), ""
        except InputError as error:
            dates, fault = None, str(error)
        if dates is None and not (label.dtype.kind in "iufm" and claim[1]):
            continue
        stamps = label if dates is None else dates
        found[name] = SampleTime(name, stamps, converted=stamps is not label, fault=fault)
        dated, standard = dates_of(stamps) is not None, str(label.attrs.get("standard_name"))
        ranks[name] = (
            label.size > 1 and (dated or claim[0]) and name not in leads,
            dated,
            dated and conventions.tells_dates(label),
            standard == "time",
            VALID_TIME_NAMES.index(name) if name in VALID_TIME_NAMES and not start else -1,
            name in sizes,
            claim[0],
        )
    if not ranks:
        return None
    name, tie = _best(ranks)
    time = replace(found[name], fault=tie) if tie else found[name]
    leads.sort(key=lambda lead: "standard_name" not in own[lead].attrs)
    if leads and _is_start_of(name, leads[0], own) and (start_dates := dates_of(time.stamps)) is not None:
        lead = _with_bounds(SampleTime(leads[0], own[leads[0]]), labels)
        try:
            return replace(time, stamps=add_lead(start_dates, lead.name, lead.valid), converted=True)
        except InputError as error:
            return replace(time, fault=str(error))
    return _with_bounds(time, labels)


def _is_start_of(name: str, lead: str, labels: Variables) -> bool:
    """Whether a time is the forecast's start, to which the lead has yet to be added."""
    label, dims = labels[name], labels[lead].dims
    if conventions.is_start(name, label.attrs) or not set(dims) <= set(label.dims):
        return True
    # ECMWF and WeatherBench call the start "time".
    unmarked = name == "time" and label.attrs.keys().isdisjoint(("standard_name", "axis"))
    return unmarked and not any(conventions.is_start(other, each.attrs) for other, each in labels.items())


def _with_bounds(time: SampleTime, labels: Variables) -> SampleTime:
    label = labels[time.name]
    name = next(iter(conventions.links(label, ("bounds",))), None)
    if name is None or not label.size:
        return time
    ends = labels.get(name)
    if ends is not None and ends.ndim == label.ndim + 1 and set(label.dims) < set(ends.dims):
        ends = ends.to_base_variable().transpose(*label.dims, ...).compute()
        # Bounds need not repeat the units of their label.
        given = {**label.encoding, **label.attrs, **ends.attrs}
        ends.attrs = {key: given[key] for key in ("units", "calendar") if key in given}
        if holds_dates(time.stamps):
            try:
                ends = as_dates(name, ends, digits=True)
            except InputError as error:
                return replace(time, fault=str(error))
        if ends is not None and ends.shape[-1] == 2:
            try:
                return replace(time, bounds=_around(time.stamps.values, *np.moveaxis(ends.values, -1, 0)))
            except TypeError:  # of another calendar or type than their stamps
                pass
    return replace(time, lost_bounds=name)


def _around(stamps: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Bounds that do not hold their stamp are unwritten, or were left behind when the times were changed."""
    lower, upper = np.where(first < second, first, second), np.where(first < second, second, first)
    slack = (upper - lower) / 20  # a month's bounds may end on its last day, and its stamp come a day later
    holds = (lower - slack <= stamps) & (stamps <= upper + slack)
    return np.where(holds, lower, stamps), np.where(holds, upper, stamps)
