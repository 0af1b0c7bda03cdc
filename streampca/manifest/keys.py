"""What identifies a source's samples without reading their values: times, series and file signatures."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, log2, log10, prod
from typing import Any, NamedTuple

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.climatology import label_text
from streampca.layout.dates import EPOCH, Calendar
from streampca.layout.labels import Coordinate, sample_sizes
from streampca.layout.times import MEMBER_NAMES, as_index, find_time, identifying_times
from streampca.locations import digest
from streampca.model_file.records import PAGE
from streampca.readers import Source
from streampca.readers.cf import holds_dates, is_time
from streampca.readers.filesystem import describe
from streampca.readers.source import SourceFile
from streampca.readers.subset import take_along
from streampca.readers.times import STORED_AS
from streampca.readers.variables import StoredChunks, stored_chunks
from streampca.typing import Array

_MEMBER_NAMES = {"member", "member_id", "realization", "number", "ensemble", "ens", "run", "variant_label"}
_EXPONENTS = {"s": 0, "ms": -3, "us": -6, "ns": -9}
_DATE_ROUNDING = 1e-6  # seconds; dates may once have been float64 days, whatever their encoding says
_SECONDS_TO_1900 = 2.2e9
_INT64_MAX = np.iinfo(np.int64).max


def pages(start: int, stop: int, size: int = PAGE) -> Iterator[slice]:
    """Split a range into slices that are short enough for temporary arrays not to matter."""
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def label_hash(text: str) -> int:
    """A 61-bit hash that stands for a label. Saved models depend on it."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True) >> 3


@dataclass(frozen=True)
class TimeScale:
    """The meaning of the ticks, which are the integers that a manifest holds times as.

    Attributes
    ----------
    calendar
        The calendar of dates, which count seconds since 1970; "" for times that are plain numbers.
    exponent
        A tick is ten to this power, of a second or of the numbers' own unit.
    precision
        The rounding error of the times as they were stored, in seconds or that unit.
    tagged
        Whether the hash of its series is added to each tick, because the samples form no regular grid.
    """

    calendar: str
    exponent: int
    precision: float
    tagged: bool = False

    @property
    def unit(self) -> float:
        """The length of a tick."""
        return 10.0**self.exponent

    def with_float32_precision(self, tick: int) -> TimeScale:
        """This scale, with the rounding that times near `tick` have as float32 counted from 1900."""
        largest = abs(tick) * self.unit + _SECONDS_TO_1900 * bool(self.calendar)
        return replace(self, precision=max(self.precision, largest * 2.0**-23))

    def convert(self, ticks: Array, other: TimeScale) -> tuple[Array, Array | float]:
        """Express ticks of this scale as whole and fractional ticks of another."""
        if (shift := self.exponent - other.exponent) == 0:
            return ticks, 0.0
        factor = 10 ** min(abs(shift), 18)
        if shift > 0:
            return np.clip(ticks, -(_INT64_MAX // factor), _INT64_MAX // factor) * factor, 0.0
        return ticks // factor, ticks % factor / factor


def time_text(time: float, calendar: str) -> str:
    """Format a time, given in seconds since 1970 or as a plain number, for a message."""
    if not calendar:
        return f"{time:.12g}"
    calendar = "proleptic_gregorian" if calendar == "standard" else calendar
    return str(cftime.num2date(round(time), EPOCH, calendar)).removesuffix(" 00:00:00")


def _date_precision(encoding: Mapping[Hashable, Any], seconds: float) -> float:
    """The rounding error of a date. If it was stored as a float, that grows away from the origin."""
    precision = _DATE_ROUNDING
    for stored in encoding.get(STORED_AS, [encoding]):
        if (dtype := np.dtype(stored.get("dtype", int))).kind == "f" and "units" in stored:
            calendar = stored.get("calendar", "standard")
            with suppress(ValueError):  # cftime knows no nanoseconds
                origin = cftime.date2num(cftime.num2date(0, stored["units"], calendar), EPOCH, calendar)
                precision = max(precision, abs(seconds - origin) * float(np.finfo(dtype).eps))
    return precision


def to_ticks(times: xr.Variable, encoding: Mapping[Hashable, Any]) -> tuple[Array, TimeScale]:
    """Convert dates, durations or numbers to flat ticks."""
    values, calendar = times.values.reshape(-1), ""
    if holds_dates(times):
        calendar = Calendar.of(index := as_index(times)).kind
        if isinstance(index, xr.CFTimeIndex):
            values = np.asarray(cftime.date2num(values, f"micro{EPOCH}", index[0].calendar), "m8[us]")
        else:
            values = np.asarray(index.tz_convert(None) if index.tz else index)
    if values.dtype.kind in "Mm":
        unit = np.datetime_data(values.dtype)[0]
        ticks = (values if unit in _EXPONENTS else values.astype(f"{values.dtype.kind}8[s]")).view(np.int64)
        exponent = _EXPONENTS.get(unit, 0)
        precision = max(_date_precision(encoding, ticks[end] * 10.0**exponent) for end in (0, -1))
        # Rounded to a power of two, so that the batches of one feed have one scale.
        return ticks, TimeScale(calendar, exponent, 2.0 ** ceil(log2(precision)))
    if values.dtype.kind != "f":
        return values.astype(np.int64, copy=False), TimeScale("", 0, 0.0)
    largest = max(values.max(), -values.min())
    exponent = max(ceil(log10(largest or 1.0)), -30) - 15
    ticks = np.rint(values.astype(np.float64) * 10.0**-exponent).astype(np.int64)
    return ticks, TimeScale("", exponent, max(float(np.spacing(largest)), 2 * 10.0**exponent))


def _least_difference(ticks: Array) -> float:
    least = (np.diff(ticks[page.start : page.stop + 1]).min() for page in pages(0, len(ticks) - 1))
    return float(min(least, default=np.inf))


class TimeIndex:
    """Sorted ticks, in which the times of another scale can be looked up.

    Attributes
    ----------
    order
        The permutation that sorted the ticks; None if they were in order.
    interval
        The least interval between two of the times; 0 if some repeat.
    """

    def __init__(self, ticks: Array, scale: TimeScale) -> None:
        self.scale, self.order, self.ticks = scale, None, ticks
        if (least := _least_difference(ticks)) < 0:
            self.order = np.argsort(ticks, kind="stable")
            self.ticks = ticks[self.order]
            least = _least_difference(self.ticks)
        self.unique, self.interval = least > 0, least * scale.unit

    def tolerance(self, scale: TimeScale, interval: float) -> float:
        """How many ticks equal times may differ by: the coarser precision, but well under either interval."""
        if scale.tagged:
            return 0.0
        limits = (least / 4 for least in (interval, self.interval) if least > 0)
        return min(max(scale.precision, self.scale.precision), *limits, np.inf) / self.scale.unit

    def find(self, ticks: Array, scale: TimeScale, interval: float) -> Array:
        """The position of each of these times, or -1. `interval` is the least between two of them."""
        whole, fraction = scale.convert(ticks, self.scale)
        after = np.searchsorted(self.ticks, whole, "right")
        neighbours = np.clip([after - 1, after], 0, len(self.ticks) - 1)
        distances = np.abs((self.ticks[neighbours] - whole) - fraction, dtype=float)
        nearest = np.where(distances[0] <= distances[1], *neighbours)
        nearest = nearest if self.order is None else self.order[nearest]
        return np.where(distances.min(axis=0) <= self.tolerance(scale, interval), nearest, -1)


def _time_names(source: Source) -> set[str]:
    """The names of the samples' coordinates that hold times."""
    return {
        str(name)
        for name, label in (() if source.labels is None else source.labels.variables.items())
        if set(source.sample_dims).issuperset(label.dims)
        and (label.dims or source.n_samples == 1)
        and is_time(name, label)
    }


def is_member(name: Hashable, label: xr.Variable) -> bool:
    """Whether a label names the members of an ensemble."""
    return name in _MEMBER_NAMES or label.attrs.get("standard_name") == "realization"


def _member_text(value: object) -> str:
    """Write a label so that 1 and 1.0 are one member, as they are for a climatology."""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return label_text(value) if whole or isinstance(value, bytes) else format(value)


def series_hashes(source: Source, text: Callable[[object], str] = _member_text) -> Array:
    """Hash what tells apart samples of one time: the member, and the position on other sample dimensions.

    The result broadcasts to the sample shape.
    """
    assert source.labels is not None
    sizes, variables, time_names = sample_sizes(source), source.labels.variables, _time_names(source)
    named = source.labels.attrs.get(MEMBER_NAMES, ())  # by the model's climatology
    labels = {
        str(name): Coordinate.of(variable)
        for name, variable in variables.items()
        if name not in time_names
        and sizes.keys() >= set(variable.dims)
        and ((name in sizes and len(sizes) > 1) or name in named or is_member(name, variable))
    }
    labelled = {dim for name in (*labels, *time_names) for dim in variables[name].dims}
    labels |= {dim: Coordinate((dim,), np.arange(size)) for dim, size in sizes.items() if dim not in labelled}
    return hash_labels(labels, sizes, text)


def hash_labels(
    labels: Mapping[str, Coordinate], sizes: Mapping[str, int], text: Callable[[object], str] = _member_text
) -> Array:
    """Hash the `text` of these labels of each sample. The result broadcasts to `sizes`."""
    total = np.zeros([1] * len(sizes), np.int64)
    for name, label in labels.items():
        codes, distinct = pd.factorize(label.values.ravel(), use_na_sentinel=False)
        hashes = np.array(
            [label_hash(f"{name}={text(value)}") for value in pd.Index(distinct, tupleize_cols=False)]
        )
        total = total + Coordinate(label.dims, hashes[codes].reshape(label.values.shape)).expand_dims(sizes)
    return total


def unravel_rows(rows: Array, n_steps: int, n_inner: int) -> tuple[Array, Array]:
    """The step and the series of each row: the inverse of `SampleKeys.rows`."""
    outer, inner = np.divmod(rows, n_inner)
    outer, steps = np.divmod(outer, n_steps)
    return steps, outer * n_inner + inner


class PartRegion(NamedTuple):
    """The samples that one part of a source holds, as a region of the grid and as rows of the matrix."""

    steps: slice
    series: slice
    rows: slice


@dataclass(frozen=True, eq=False)
class SampleKeys:
    """A source's samples, arranged as a grid of steps by series.

    If the samples have no times, or their times form no such grid, each is a step of a single series.

    Attributes
    ----------
    axis
        The growth axis: the number of the sample dimension along which the source gains samples.
    series
        The hash of each series' labels; 0 for a series that has none.
    ticks
        The key of each step; None without times.
    times
        The time of each step, in ticks. It equals `ticks` unless `scale.tagged`.
    """

    source: Source
    axis: int
    series: Array
    ticks: Array | None = None
    times: Array | None = None
    scale: TimeScale | None = None

    @classmethod
    def of(cls, source: Source) -> SampleKeys:
        unlabelled = np.zeros(1, np.int64)
        try:
            label = identifying_times(source) if source.n_samples and _time_names(source) else None
            if label is None:
                return cls(source, 0, unlabelled)
            time = find_time(source)
            assert source.labels is not None and time is not None
            ticks, scale = to_ticks(label, source.labels.variables[time.name].encoding)
        except InputError:  # faulty times identify nothing
            return cls(source, 0, unlabelled)
        hashes, shape, dims = series_hashes(source), source.sample_shape, tuple(map(str, label.dims))
        times = Coordinate(dims, ticks.reshape(label.shape)).expand_dims(sample_sizes(source))
        # One series, in which every sample has a time.
        if len(ticks) == source.n_samples and (hashes == hashes.flat[0]).all():
            axis = int(np.argmax(shape)) if max(shape, default=1) == source.n_samples > 1 else 0
            return cls(source, axis, hashes.ravel()[:1], times.reshape(-1), times.reshape(-1), scale)
        # Several series on one time axis.
        if len(dims) == 1 and hashes.shape[axis := source.sample_dims.index(dims[0])] == 1:
            series = np.broadcast_to(hashes, (*shape[:axis], 1, *shape[axis + 1 :])).ravel()
            if len(np.unique(series)) == len(series) and TimeIndex(ticks, scale).unique:
                return cls(source, axis, series, ticks, ticks, scale)
        # No grid, as with members that are stacked with time.
        tagged = TimeScale(scale.calendar, -6, 0.0, tagged=True)
        times = np.broadcast_to(scale.convert(times, tagged)[0], shape)
        return cls(source, 0, unlabelled, (times + hashes).ravel(), times.ravel(), tagged)

    @property
    def n_steps(self) -> int:
        return self.source.n_samples // len(self.series)

    @property
    def is_table(self) -> bool:
        """Whether the samples are rows of a table, of which any number may share a time."""
        return self.source.kind in ("path", "dataframe") and self.source.fields[0].dims[1:] == ("feature",)

    @property
    def has_unique_times(self) -> bool:
        """Whether a time and a series identify a sample."""
        return self.scale is not None and not self.is_table and self.index.unique

    @cached_property
    def index(self) -> TimeIndex:
        assert self.ticks is not None and self.scale is not None
        return TimeIndex(self.ticks, self.scale)

    @cached_property
    def n_inner(self) -> int:
        """How many series the dimensions after the growth axis hold. Their rows are adjacent."""
        return prod(self.source.sample_shape[self.axis + 1 :]) if len(self.series) > 1 else 1

    @cached_property
    def steps_per_index(self) -> int:
        """How many steps one index of the growth axis holds: 1, unless the samples form no grid."""
        return prod(self.source.sample_shape[self.axis + 1 :]) // self.n_inner

    @cached_property
    def parts(self) -> list[PartRegion]:
        """The samples of each file; or a single region, if the source is not made of files."""
        source, n_series = self.source, len(self.series)
        whole = PartRegion(slice(0, self.n_steps), slice(0, n_series), slice(0, source.n_samples))
        if not source.files or not source.sample_dims:
            return [whole] * max(1, len(source.files))

        def scaled(part: SourceFile, factor: int) -> slice:
            return slice(part.start * factor, part.stop * factor)

        size = prod(source.sample_shape[1:])  # files are joined along the first sample dimension
        if self.axis == 0 or n_series == 1:
            return [
                PartRegion(scaled(p, size // n_series), whole.series, scaled(p, size)) for p in source.files
            ]
        return [
            PartRegion(whole.steps, scaled(p, size // self.n_steps), scaled(p, size)) for p in source.files
        ]

    def part_name(self, part: int) -> str:
        """What a message calls a part."""
        return self.source.files[part].path if self.source.files else "the data"

    def rows(self, steps: Array, series: Array) -> Array:
        """The source's row for each of these steps and series, with shape (steps, series)."""
        outer, inner = np.divmod(series, self.n_inner)
        return np.asarray((outer * self.n_steps + steps[:, None]) * self.n_inner + inner)

    def to_grid(self, values: Array) -> Array:
        """Reshape one value for each row to (steps, series). With one series, the result is a view."""
        return values.reshape(-1, self.n_steps, self.n_inner).swapaxes(0, 1).reshape(self.n_steps, -1)

    def step_mask(self, row_mask: Array) -> Array:
        """For each step, whether it holds any of the selected rows."""
        return row_mask if len(self.series) == 1 else np.asarray(self.to_grid(row_mask).any(axis=1))

    def before_index(self, values: Array, stop: int) -> Array:
        """Given a value for each row of whole parts, view those before index `stop` of the growth axis."""
        values = values.reshape(-1, *self.source.sample_shape[1:])
        return values[(*[slice(None)] * self.axis, slice(0, stop))]

    def latest_time(self, row_mask: Array | None) -> int | None:
        """The latest time among the selected rows, or among all, in ticks."""
        if self.times is None or (row_mask is not None and not row_mask.any()):
            return None
        where = True if row_mask is None else self.step_mask(row_mask)
        return int(self.times.max(where=where, initial=-_INT64_MAX))

    def format_time(self, row: int) -> str:
        """The time of a row, for a message; "" without times."""
        if self.times is None or self.scale is None:
            return ""
        step = unravel_rows(np.array(row), self.n_steps, self.n_inner)[0]
        return time_text(int(self.times[step]) * self.scale.unit, self.scale.calendar)


def growth_axis_mask(keys: SampleKeys, row_mask: Array) -> Array:
    """For each index of the growth axis, whether it holds any of the selected rows."""
    shape = keys.source.sample_shape or (1,)
    if len(shape) == 1:
        return row_mask
    return np.asarray(row_mask.reshape(prod(shape[: keys.axis]), shape[keys.axis], -1).any(axis=(0, 2)))


def take_on_growth_axis(keys: SampleKeys, source: Source, indices: Array | slice) -> Source:
    """Select the samples at these indices of the growth axis."""
    return take_along(source, source.sample_dims[keys.axis], indices) if source.sample_dims else source


@dataclass(frozen=True, eq=False)
class FileSignatures:
    """Digests of the sizes and modification times of a source's files.

    They decide only which files need reading again, and never which samples a file holds.

    Attributes
    ----------
    path_digests
        For each part, its key in `Manifest.files`.
    stores
        For each Zarr store, by its path, the state of each variable's chunks.
    read_options
        The variables and the reader's options, which decide what values come from the same bytes.
    """

    parts: tuple[SourceFile, ...]
    path_digests: list[str]
    stores: dict[str, list[StoredChunks]]
    read_options: object

    @classmethod
    def read(cls, keys: SampleKeys) -> FileSignatures:
        """List the chunks of any stores. Call it before reading values, as a writer may still be at work."""
        source, stores = keys.source, {}
        if source.files and source.sample_dims:
            stores = stored_chunks(source, source.sample_dims[keys.axis])
        options = [field.name for field in source.fields], sorted(source.options.items())
        return cls(source.files, [digest(part.path) for part in source.files], stores, options)

    def of_part(self, number: int) -> str:
        """The signature of a part; "" if a change to it could not be noticed."""
        part = self.parts[number]
        if (variables := self.stores.get(part.path)) is None:
            return digest(self.read_options, part.size, part.version, part.ctime) if part.version else ""
        listings = [chunks.digests[-1] for chunks in variables]
        return digest(self.read_options, part.size, part.version, listings) if variables[0].listed else ""

    def of_prefix(self, number: int, length: int) -> tuple[int, str]:
        """Round a store's first `length` indices down to whole chunks; give that length and its signature."""
        variables = self.stores.get(self.parts[number].path)
        if variables is None or not variables[0].listed:
            return 0, ""
        length = min(length - length % chunks.length for chunks in variables)
        listings = [
            chunks.digests[min(-(-length // chunks.length), len(chunks.digests) - 1)] for chunks in variables
        ]
        return length, digest(self.read_options, listings)

    def of_local_file(self, path: str) -> str:
        """The signature of a file that need not be among the parts."""
        file = describe(path, None, path)
        return digest(self.read_options, file.size, file.version, file.ctime)

    def sibling_paths(self) -> Iterator[str]:
        """Everything in the local folders that hold the source's files."""
        for folder in {os.path.dirname(part.path) for part in self.parts if os.path.isfile(part.path)}:
            yield from (os.path.join(folder, name) for name in os.listdir(folder))
