"""What a model remembers of its first data, so that it can open new data and match it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from streampca.errors import InputError
from streampca.layout import Layout, Times, sample_groups, sample_times, sample_weights
from streampca.layout.align import check_identity, identity
from streampca.layout.times import (
    changes_groups,
    evenly_spaced,
    find_time,
    groups_of,
    lack_of_dates,
    lost_bounds,
    only_renames_groups,
    possible_shifts,
    read_as,
    spacing,
    time_of,
    time_units,
    time_zone,
    with_valid_time,
)
from streampca.preprocess import SampleMetadata
from streampca.readers import Source, read
from streampca.readers.cf import has_time_units, holds_dates, named_as_time
from streampca.readers.lazy import chunk_lengths, index_along
from streampca.readers.source import NoSuchVariable, SeveralVariables
from streampca.readers.times import SampleTime, dates_of
from streampca.solvers.state import SMALL_BATCH
from streampca.typing import Array, DataLike, SampleWeights, StorageOptions

NO_METADATA = SampleMetadata()
_CHECKED_ROWS = 5
_CHEAP_SHARE = 1 / 8  # the share of the data that a fit may read to digest those rows
_TO_ADD = "if it is the same quantity, label it as the model's is; else fit it a model of its own"
_TO_SCORE = (
    "to score another variable, pick it: pass a DataArray, such as sp.open(path, name)[name], or --var"
)


@dataclass(frozen=True, eq=False)
class InputSchema:
    """How a model opens new data and matches it to the fitted features.

    Attributes
    ----------
    layout : Layout
        Which variable and grid point each feature is.
    time_settings : TimeSettings
        How the samples' times are read.
    variables : tuple of str or None
        The variables or table columns that were fitted, for picking them out of new data.
    reader : mapping
        The reader options of the first data, which new paths take too.
    trend_samples : TrendSamples or None
        The fitted samples, where a trend was fitted to their positions.
    """

    layout: Layout
    time_settings: TimeSettings
    variables: tuple[str, ...] | None = None
    reader: Mapping[str, Any] = field(default_factory=dict)
    trend_samples: TrendSamples | None = None

    @cached_property
    def _feature_dims(self) -> tuple[str, ...] | None:
        return self.layout.feature_dims if self.layout.labelled else None

    @cached_property
    def identity(self) -> dict[str, str]:
        return identity(self.layout.variables, self.layout.labels)

    def open(
        self, data: DataLike, storage_options: StorageOptions = None, *, adding: bool = False
    ) -> tuple[Source, Array | None]:
        """Open data, and return it with the model's feature for each column (None if they are in order).

        A variable that the user has picked may be another than the model's, unless `adding` it.
        """
        if isinstance(data, np.ndarray) and len(self.layout.sample_dims) == 1:
            source = read(data)
        else:
            source = self._read_own(data, storage_options)
            picked = source is data or source.kind == "dataarray"
            if self.identity and source.labels is not None and (adding or not picked):
                given = identity([variable.name for variable in source.fields], source.labels.variables)
                check_identity(self.identity, given, _TO_ADD if adding else _TO_SCORE)
        order, source = self.layout.match(source), self.time_settings.read(source)
        if adding:
            return source, order
        if self.trend_samples is not None:
            self.trend_samples.check(source, order)
        return self.time_settings.labelled(source), order

    def reading(self, **options: Any) -> InputSchema:
        """Return the schema with these reader options in place of its own."""
        return replace(self, reader={**self.reader, **options})

    def after(self, source: Source, order: Array | None) -> InputSchema:
        """Return the schema as it is once these samples have been added to the model."""
        if self.trend_samples is None:
            return self
        return replace(self, trend_samples=self.trend_samples.extended(source, order))

    def read(
        self, data: DataLike, variables: str | Sequence[str] | None, storage_options: StorageOptions
    ) -> Source:
        """Open these variables with the fitted data's reader options, without matching them."""
        options = {**self.reader, "storage_options": storage_options, "feature_dims": self._feature_dims}
        return read(data, variables, **options)

    def _read_own(self, data: DataLike, storage_options: StorageOptions) -> Source:
        try:
            return self.read(data, None if hasattr(data, "dtype") else self.variables, storage_options)
        except NoSuchVariable as error:
            if self.variables is None or len(self.variables) > 1:
                raise
            # Either side may have no name, as a table has none. `open` compares those that do.
            with suppress(SeveralVariables):
                return self.read(data, None, storage_options)
            raise InputError(f"{error}; {_TO_SCORE}") from None


@dataclass(frozen=True)
class TimeSettings:
    """How a model reads the time of each sample, as decided from its first data.

    Attributes
    ----------
    climatology : str or None
        The groups whose means are removed, such as "month".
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
    """

    climatology: str | None = None
    purpose: str = ""
    calendar: str | None = None
    zone: str | None = None
    units: str = ""
    valid: bool = False
    converted: bool = False
    position: float | None = None
    step: float = 0.0
    unbounded: bool = False

    @classmethod
    def of(cls, source: Source, climatology: str | None, purpose: str) -> TimeSettings:
        """Decide the settings from a model's first data."""
        if source.labels is None or not source.n_samples:
            return cls(climatology, purpose, valid=True)
        needed = bool(climatology or purpose)
        if (time := time_of(source) if needed else find_time(source)) is None:
            return cls(climatology, purpose, valid=True)
        # A trend alone can count in months.
        times = sample_times(source, bool(climatology) or purpose != "detrend") if purpose else None
        counted = not holds_dates(time.timestamps) and needed and dates_of(time.timestamps) is not None
        time_settings = cls(
            climatology,
            purpose,
            None if times is None else times.calendar,
            time_zone(source) if climatology else None,
            time_units(source),
            # A counter must not turn into dates when it reaches 200001.
            valid=holds_dates(time.timestamps) or has_time_units(time.timestamps) or time.bounds is not None,
            converted=time.converted or (needed and time.valid is not time.timestamps),
            position=time.position,
            step=spacing(time) if needed and (counted or holds_dates(time.timestamps)) else 0.0,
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
        regrouped = replace(self, purpose="")._affected(time, self.step)
        return not (regrouped and not only_renames_groups(time, self.step, self.climatology or ""))

    def _affected(self, time: SampleTime, step: float) -> str:
        """The option for which it matters if the timestamps are ends or starts of intervals; else ""."""
        if not (shifts := possible_shifts(time, step)):
            return ""
        if self.climatology and changes_groups(time, shifts, self.climatology):
            return "climatology"
        return self.purpose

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

    def read(self, source: Source) -> Source:
        """The source, with its times read as those of the fitted data were."""
        return read_as(source, self.valid, self.position)

    def labelled(self, source: Source) -> Source:
        """The source, with a label for the valid time where its results could not otherwise tell that."""
        if not self.valid or source.labels is None or not source.n_samples:
            return source
        needed = self.climatology or (self.purpose and self.calendar is not None)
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
        if self.climatology and not self.purpose and holds_dates(label) and label.dims == valid.dims:
            same = np.array_equal(groups_of(label, self.climatology), groups_of(valid, self.climatology))
            return source if same else with_valid_time(source, valid)
        return with_valid_time(source, valid)

    def samples(
        self, source: Source, weights: SampleWeights | None = None, first: int | None = None
    ) -> SampleMetadata:
        """Return each sample's climatology group, time and weight.

        `first` is the number of the first sample, for data whose positions stand in for times.
        """
        if weights is None and not self.climatology and not self.purpose:
            return NO_METADATA
        if not source.n_samples:
            return SampleMetadata(np.empty(0, int), np.empty(0))
        source = self.read(source)
        groups = sample_groups(source, self.climatology, self.zone)[0] if self.climatology else None
        times = None
        if self.purpose:
            found = self.times(source, first)
            # The times of a small batch are kept, and so are copied. A stream that decays takes an array.
            lazy = self.purpose != "half_life" and len(found) > SMALL_BATCH
            times = cast(Array, found) if lazy else found.values
        if self.climatology or (self.purpose and self.calendar is not None):
            self._check_bounds(source)
        return SampleMetadata(groups, times, sample_weights(weights, source))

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
    return replace(first, valid=valid, converted=converted, position=position)


def _hashed(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _source_digest(source: Source) -> str:
    """A digest of the names of the source's files or Dask arrays; "" if it has neither."""
    if source.files:
        names = [(part.path, part.size, part.version, part.stop) for part in source.files]
        return _hashed(repr(names).encode())
    arrays = [field.array for field in source.fields]
    return (
        _hashed(repr([getattr(array, "name", "") for array in arrays]).encode()) if source.from_dask else ""
    )


def _row_digest(source: Source, order: Array | None, row: int) -> str:
    """A digest of one sample, in float32 and in the model's order, so that it is the same in any format."""
    parts = []
    for variable in source.fields:
        region = (
            index_along(variable.dims.index(source.sample_dims[0]), slice(row, row + 1))
            if source.sample_dims
            else ()
        )
        parts.append(np.ravel(np.asarray(variable.array[region])))
    with np.errstate(over="ignore"):
        values = np.concatenate(parts).astype(np.float32) + np.float32(0)  # the sum turns -0 into 0
    values = values if order is None else values[np.argsort(order)]
    return _hashed(np.where(np.isnan(values), np.float32(np.inf), values).tobytes())


def _rows_are_cheap(source: Source) -> bool:
    """Whether samples are cheap to read: a Dask graph may compute anything, and chunks are read whole."""
    if source.from_dask:
        return False
    if source.in_memory or source.n_samples * source.n_features <= SMALL_BATCH or not source.sample_dims:
        return True
    chunking = (field.chunk_sizes[field.dims.index(source.sample_dims[0])] for field in source.fields)
    longest = max(
        max(chunk_lengths(chunk_sizes, source.n_samples)) if chunk_sizes != 1 else 1
        for chunk_sizes in chunking
    )
    return _CHECKED_ROWS * longest <= max(_CHECKED_ROWS, _CHEAP_SHARE * source.n_samples)


def _unplaced_samples(what: str) -> InputError:
    return InputError(
        f"`detrend` was fitted on samples with no time coordinate, so it cannot place {what}: pass all the "
        "fitted samples, in their order; or fit and score with times, such as a DataFrame whose index is "
        "named 'time', or xarray.DataArray(values, {'time': times}, ('time', 'feature'))"
    )


@dataclass(frozen=True)
class TrendSamples:
    """Identifies the samples of a fit that had no times, so that its trend was fitted to their positions.

    Such a trend applies to no other samples.

    Attributes
    ----------
    count : int
        The number of samples.
    origin : str
        A digest of the names of their files or Dask arrays, or "".
    rows, digests : tuple
        The positions of a few samples, and a digest of each. Empty where they are costly to read.
    """

    count: int
    origin: str = ""
    rows: tuple[int, ...] = ()
    digests: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Source, order: Array | None = None, most: int = _CHECKED_ROWS) -> TrendSamples:
        count, origin = source.n_samples, _source_digest(source)
        if not count or (origin and not _rows_are_cheap(source)):
            return cls(count, origin)
        rows = tuple(sorted({count - 1 - (count - 1) * i // max(1, most - 1) for i in range(most)}))
        return cls(count, origin, rows, tuple(_row_digest(source, order, row) for row in rows))

    def extended(self, source: Source, order: Array | None) -> TrendSamples:
        """Return the identity once these samples are appended. It keeps the first few rows and the last."""
        last = self.of(source, order, most=1)
        rows = (*self.rows[:_CHECKED_ROWS], *(self.count + row for row in last.rows))
        return TrendSamples(self.count + last.count, "", rows, (*self.digests[:_CHECKED_ROWS], *last.digests))

    def check_count(self, source: Source) -> None:
        if source.n_samples not in (0, self.count):
            raise _unplaced_samples(f"{source.n_samples} samples among its {self.count}")

    def check(self, source: Source, order: Array | None) -> None:
        """Refuse any data but the fitted samples, whole and in order."""
        self.check_count(source)
        if not source.n_samples or (self.origin and self.origin == _source_digest(source)):
            return
        if not self.rows:
            raise _unplaced_samples("samples from elsewhere than the files or Dask array that it was given")
        if any(
            _row_digest(source, order, row) != digest
            for row, digest in zip(self.rows, self.digests, strict=True)
        ):
            raise _unplaced_samples("other samples than those")
