"""The labels by which samples are known: a time for each step, and a tag for each series."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, log2, log10, prod
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.labels import Label
from streampca.layout.samples import sample_sizes
from streampca.layout.times import as_index, calendar_of, find_time, stamp_label
from streampca.readers import Source
from streampca.readers.conventions import holds_dates, is_time
from streampca.readers.labels import STORED_AS
from streampca.runs import PAGE
from streampca.typing import Array

_MEMBER_NAMES = {"member", "member_id", "realization", "number", "ensemble", "ens", "run", "variant_label"}
_EXPONENTS = {"s": 0, "ms": -3, "us": -6, "ns": -9}
_EPOCH = "seconds since 1970-01-01"
_DATE_ROUNDING = 1e-6  # seconds; of dates that were once float64 days, whatever they say of their storage
_SECONDS_TO_1900 = 2.2e9
_LARGEST = np.iinfo(np.int64).max


def tag(text: str) -> int:
    """A 61-bit hash that stands for a label."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True) >> 3


@dataclass(frozen=True)
class TimeScale:
    """What the integer ticks of a time axis mean.

    Attributes:
        calendar: of dates, which count from 1970 in seconds; "" for plain numbers.
        exponent: a tick is ten to this power, of a second or of the numbers' own unit.
        precision: the rounding of the times as they were stored, in the same unit.
        tagged: whether each tick has its series' tag added, as the samples form no grid of steps by series.
    """

    calendar: str
    exponent: int
    precision: float
    tagged: bool = False

    def as_if_single(self, tick: int) -> TimeScale:
        """With the precision that times near this one have in float32, were they counted from 1900."""
        largest = abs(tick) * 10.0**self.exponent + _SECONDS_TO_1900 * bool(self.calendar)
        return replace(self, precision=max(self.precision, largest * 2.0**-23))

    def converted(self, ticks: Array, other: TimeScale) -> tuple[Array, Array | float]:
        """Ticks of this scale as whole and fractional ticks of another."""
        if (shift := self.exponent - other.exponent) == 0:
            return ticks, 0.0
        factor = 10 ** min(abs(shift), 18)
        if shift > 0:
            return np.clip(ticks, -(_LARGEST // factor), _LARGEST // factor) * factor, 0.0
        return ticks // factor, ticks % factor / factor


def _date_precision(encoding: Mapping[Any, Any], seconds: float) -> float:
    """Floats that count from an origin are the coarser, the further the dates lie from it."""
    precision = _DATE_ROUNDING
    for stored in encoding.get(STORED_AS, [encoding]):
        if (dtype := np.dtype(stored.get("dtype", int))).kind == "f" and "units" in stored:
            calendar = stored.get("calendar", "standard")
            with suppress(ValueError):  # cftime knows no nanoseconds
                origin = cftime.date2num(cftime.num2date(0, stored["units"], calendar), _EPOCH, calendar)
                precision = max(precision, abs(seconds - origin) * float(np.finfo(dtype).eps))
    return precision


def _ticks(label: xr.Variable, encoding: Mapping[Any, Any]) -> tuple[Array, TimeScale]:
    values, calendar, exponent = label.values.ravel(), "", -6
    if holds_dates(label):
        calendar = calendar_of(index := as_index(label))
        if isinstance(index, xr.CFTimeIndex):
            values = np.asarray(cftime.date2num(values, f"micro{_EPOCH}", index[0].calendar), "m8[us]")
        else:
            values = np.asarray(index.tz_convert(None) if index.tz else index)
    if values.dtype.kind in "Mm":
        unit = np.datetime_data(values.dtype)[0]
        ticks = (values if unit in _EXPONENTS else values.astype(f"{values.dtype.kind}8[s]")).view(np.int64)
        exponent = _EXPONENTS.get(unit, 0)
        ends = (_date_precision(encoding, ticks[end] * 10.0**exponent) for end in (0, -1))
        # In powers of two, so that the batches of one feed have one scale.
        return ticks, TimeScale(calendar, exponent, 2.0 ** ceil(log2(max(ends))))
    if values.dtype.kind != "f":
        return values.astype(np.int64, copy=False), TimeScale("", 0, 0.0)
    largest = max(values.max(), -values.min())
    exponent = max(ceil(log10(largest or 1.0)), -30) - 15
    ticks = np.rint(values.astype(np.float64) * 10.0**-exponent).astype(np.int64)
    return ticks, TimeScale("", exponent, max(float(np.spacing(largest)), 2 * 10.0**exponent))


def time_names(source: Source) -> set[str]:
    """The labels of the samples that hold times."""
    return {
        str(name)
        for name, label in (() if source.labels is None else source.labels.variables.items())
        if set(source.sample_dims).issuperset(label.dims)
        and (label.dims or source.n_samples == 1)
        and is_time(name, label)
    }


def _on_grid(source: Source, dims: tuple[str, ...], values: Array) -> Array:
    """Values along `dims`, shaped to broadcast over the sample dimensions."""
    sizes = sample_sizes(source)
    order = [dims.index(dim) for dim in sizes if dim in dims]
    return values.transpose(order).reshape([size if dim in dims else 1 for dim, size in sizes.items()])


def series_tags(source: Source) -> Array:
    """What tells apart samples of one time: the member, and the place on the other sample dimensions."""
    assert source.labels is not None
    sizes, variables, timed = sample_sizes(source), source.labels.variables, time_names(source)
    labels = {
        str(name): Label.of(variable)
        for name, variable in variables.items()
        if name not in timed
        and sizes.keys() >= set(variable.dims)
        and (
            (name in sizes and len(sizes) > 1)
            or name in _MEMBER_NAMES
            or variable.attrs.get("standard_name") == "realization"
        )
    }
    spanned = {dim for name in (*labels, *timed) for dim in variables[name].dims}
    labels |= {dim: Label((dim,), np.arange(size)) for dim, size in sizes.items() if dim not in spanned}
    total = np.zeros([1] * len(sizes), np.int64)
    for name, label in labels.items():
        codes, distinct = pd.factorize(label.values.ravel(), use_na_sentinel=False)
        tags = np.array([tag(f"{name}={value}") for value in pd.Index(distinct, tupleize_cols=False)])
        total = total + _on_grid(source, label.dims, tags[codes].reshape(label.values.shape))
    return total


def grid_places(rows: Array, n_steps: int, inner: int) -> tuple[Array, Array]:
    """The step and the series of each row. See `SampleKeys`."""
    outer, beside = np.divmod(rows, inner)
    outer, steps = np.divmod(outer, n_steps)
    return steps, outer * inner + beside


def _least_rise(ticks: Array) -> float:
    rises = (np.diff(ticks[at : at + PAGE + 1]).min() for at in range(0, len(ticks) - 1, PAGE))
    return float(min(rises, default=np.inf))


class TimeIndex:
    """Ticks, in which those of another scale can be looked up."""

    def __init__(self, ticks: Array, scale: TimeScale) -> None:
        self.scale, self.order, self.ticks = scale, None, ticks
        if (rise := _least_rise(ticks)) < 0:
            self.order = np.argsort(ticks, kind="stable")
            self.ticks = ticks[self.order]
            rise = _least_rise(self.ticks)
        self.unique, self.step = rise > 0, rise * 10.0**scale.exponent

    def tolerance(self, scale: TimeScale, step: float) -> float:
        """In ticks: the coarser of the two precisions, but well under the steps that part two samples."""
        if scale.tagged:
            return 0.0
        steps = (each / 4 for each in (step, self.step) if each > 0)
        return min(max(scale.precision, self.scale.precision), *steps, np.inf) / 10.0**self.scale.exponent

    def find(self, ticks: Array, scale: TimeScale, step: float) -> Array:
        """The place of each of these times; -1 where it is absent. `step` is the least between them."""
        whole, fraction = scale.converted(ticks, self.scale)
        after = np.searchsorted(self.ticks, whole, "right")
        places = np.clip([after - 1, after], 0, len(self.ticks) - 1)
        distances = np.abs((self.ticks[places] - whole) - fraction, dtype=float)
        nearest = np.where(distances[0] <= distances[1], *places)
        nearest = nearest if self.order is None else self.order[nearest]
        return np.where(distances.min(axis=0) <= self.tolerance(scale, step), nearest, -1)


@dataclass(frozen=True, eq=False)
class SampleKeys:
    """A source's samples as a grid of steps by series.

    Where they have no times, or times that form no such grid, each sample is a step of one series.

    Attributes:
        axis: the sample dimension along which the source grows.
        series: a tag for each; 0 for one that has no label.
        ticks: the key of each step; None without times.
        times: the time of each step, which is its tick unless that is tagged.
    """

    source: Source
    axis: int
    series: Array
    ticks: Array | None = None
    times: Array | None = None
    scale: TimeScale | None = None

    @classmethod
    def of(cls, source: Source) -> SampleKeys:
        untagged = np.zeros(1, np.int64)
        try:
            label = stamp_label(source) if source.n_samples and time_names(source) else None
            if label is None:
                return cls(source, 0, untagged)
            time = find_time(source)
            assert source.labels is not None and time is not None
            ticks, scale = _ticks(label, source.labels.variables[time.name].encoding)
        except InputError:
            return cls(source, 0, untagged)
        tags, shape = series_tags(source), source.sample_shape
        times = _on_grid(source, tuple(map(str, label.dims)), ticks.reshape(label.shape))
        if len(ticks) == source.n_samples and (tags == tags.flat[0]).all():
            axis = int(np.argmax(shape)) if max(shape, default=1) == source.n_samples > 1 else 0
            return cls(source, axis, tags.ravel()[:1], times.ravel(), times.ravel(), scale)
        if label.ndim == 1 and tags.shape[axis := source.sample_dims.index(str(label.dims[0]))] == 1:
            series = np.broadcast_to(tags, (*shape[:axis], 1, *shape[axis + 1 :])).ravel()
            if len(np.unique(series)) == len(series) and TimeIndex(ticks, scale).unique:
                return cls(source, axis, series, ticks, ticks, scale)
        tagged = TimeScale(scale.calendar, -6, 0.0, tagged=True)
        times = np.broadcast_to(scale.converted(times, tagged)[0], shape)
        return cls(source, 0, untagged, (times + tags).ravel(), times.ravel(), tagged)

    @property
    def n_steps(self) -> int:
        return self.source.n_samples // len(self.series)

    @property
    def table(self) -> bool:
        """Whether the samples are rows of a table, of which any number may share a time."""
        return self.source.kind in ("path", "dataframe") and self.source.fields[0].dims[1:] == ("feature",)

    @cached_property
    def index(self) -> TimeIndex:
        assert self.ticks is not None and self.scale is not None
        return TimeIndex(self.ticks, self.scale)

    @cached_property
    def inner(self) -> int:
        """How many series lie side by side in the source's rows."""
        return prod(self.source.sample_shape[self.axis + 1 :]) if len(self.series) > 1 else 1

    @cached_property
    def stride(self) -> int:
        """The steps in one place of the growing dimension."""
        return prod(self.source.sample_shape[self.axis + 1 :]) // self.inner

    def rows(self, steps: Array, series: Array) -> Array:
        """The source's row for each of these steps and series."""
        outer, inner = np.divmod(series, self.inner)
        return np.asarray((outer * self.n_steps + steps[:, None]) * self.inner + inner)

    def newest(self, rows: Array | None) -> int | None:
        """The latest time among the rows marked; None stands for all."""
        if self.times is None or (rows is not None and not rows.any()):
            return None
        where = True if rows is None else self.steps_with(rows)
        return int(self.times.max(where=where, initial=-_LARGEST))

    def time_of(self, row: int) -> str:
        """As people write it; "" without times."""
        if self.times is None or self.scale is None:
            return ""
        step = grid_places(np.array(row), self.n_steps, self.inner)[0]
        return time_text(int(self.times[step]) * 10.0**self.scale.exponent, self.scale.calendar)

    def steps_with(self, rows: Array) -> Array:
        """For each step, whether it has any of the rows marked."""
        return rows if len(self.series) == 1 else np.asarray(self.grid(rows).any(axis=1))

    def grid(self, values: Array) -> Array:
        """One value for each row, as (steps, series). It is a view where there is one series."""
        return values.reshape(-1, self.n_steps, self.inner).swapaxes(0, 1).reshape(self.n_steps, -1)

    @cached_property
    def parts(self) -> list[tuple[slice, slice]]:
        """The steps and series of each file; or of the whole source, where it is not known by files."""
        steps, series, parts = slice(0, self.n_steps), slice(0, len(self.series)), self.source.parts
        if not parts or not self.source.sample_dims:
            return [(steps, series)] * max(1, len(parts))
        each = prod(self.source.sample_shape[1:])
        if self.axis == 0 or len(self.series) == 1:
            each //= len(self.series)
            return [(slice(part.start * each, part.stop * each), series) for part in parts]
        each //= self.n_steps
        return [(steps, slice(part.start * each, part.stop * each)) for part in parts]

    def part_rows(self, number: int) -> slice:
        if not self.source.parts or not self.source.sample_dims:
            return slice(0, self.source.n_samples)
        part, each = self.source.parts[number], prod(self.source.sample_shape[1:])
        return slice(part.start * each, part.stop * each)


def time_text(time: float, calendar: str) -> str:
    """A time in seconds or in plain numbers, as people write it."""
    if not calendar:
        return f"{time:.12g}"
    calendar = "proleptic_gregorian" if calendar == "standard" else calendar
    return str(cftime.num2date(round(time), _EPOCH, calendar)).removesuffix(" 00:00:00")
