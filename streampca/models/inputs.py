"""What a model remembers of its first data, so that it can open new data and match it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.align import check_identity, identity
from streampca.layout.selection import Selection
from streampca.layout.subsetting import cut_to_model
from streampca.models.time_settings import TimeSettings
from streampca.models.waiting import Waiting
from streampca.readers import Source, read
from streampca.readers.lazy import chunk_lengths, index_along
from streampca.readers.source import AbsentChunks, NoSuchVariable, SeveralVariables
from streampca.solvers.state import SMALL_BATCH
from streampca.typing import Array, DataLike, StorageOptions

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
    selection : Selection or None
        What is selected from raw data, and how it is averaged.
    """

    layout: Layout
    time_settings: TimeSettings
    variables: tuple[str, ...] | None = None
    reader: Mapping[str, Any] = field(default_factory=dict)
    trend_samples: TrendSamples | None = None
    selection: Selection | None = None

    @cached_property
    def _feature_dims(self) -> tuple[str, ...] | None:
        return self.layout.feature_dims if self.layout.labelled else None

    @cached_property
    def identity(self) -> dict[str, str]:
        return identity(self.layout.variables, self.layout.labels)

    def open(
        self,
        data: DataLike,
        storage_options: StorageOptions = None,
        *,
        adding: bool = False,
        fitted: bool = False,
        waiting: Waiting | None = None,
    ) -> tuple[Source, Array | None]:
        """Open, select and average data. Return it with the model's feature for each column, or else None.

        A variable that the user has picked may be another than the model's, unless `adding` it. Only samples
        that are added, or are said to be the `fitted` ones, are limited to a range of time in `sel`. Steps
        that are `waiting` may complete the data's periods.
        """
        source, selection = self.read_checked(data, storage_options, adding=adding), self.selection
        if selection is not None:
            source = selection.cells(source)
        if not adding or (selection is not None and selection.criteria):  # or else a new cell would be lost
            source = cut_to_model(source, self.layout)
        order = self.layout.match(source)
        if selection is not None:
            carry = None if waiting is None else partial(waiting.carried, order)
            growing = self.reader.get("growing", False)
            source = selection.samples(source, fitting=adding or fitted, growing=growing, carry=carry)
        source = self.time_settings.read(source)
        if adding:
            return source, order
        if self.trend_samples is not None:
            self.trend_samples.check(source, order)
        return self.time_settings.labelled(source), order

    def open_growing(
        self,
        data: DataLike,
        storage_options: StorageOptions,
        *,
        adding: bool = False,
        waiting: Waiting | None = None,
    ) -> tuple[Source, Array | None]:
        """Do as `open` does, for data that a writer may still be adding to."""
        inputs = self.reading(growing=True)
        try:
            return inputs.open(data, storage_options, adding=adding, waiting=waiting)
        except AbsentChunks:  # they may be yet to come
            inputs = inputs.reading(absent_chunks="missing")
            return inputs.open(data, storage_options, adding=adding, waiting=waiting)

    def read_checked(self, data: DataLike, storage_options: StorageOptions, *, adding: bool) -> Source:
        """Open raw data, and refuse another variable than the model's as `open` does."""
        if isinstance(data, np.ndarray) and len(self.layout.sample_dims) == 1:
            return read(data, missing_values=self.reader.get("missing_values"))
        source = self._read_own(data, storage_options)
        picked = source is data or source.kind == "dataarray"
        if self.identity and source.labels is not None and (adding or not picked):
            given = identity([variable.name for variable in source.fields], source.labels.variables)
            check_identity(self.identity, given, _TO_ADD if adding else _TO_SCORE)
        return source

    def reading(self, **options: Any) -> InputSchema:
        """Return the schema with these reader options in place of its own."""
        return replace(self, reader={**self.reader, **options})

    def after(self, source: Source, order: Array | None) -> InputSchema:
        """Return the schema as it is once these samples have been added to the model."""
        trend_samples = self.trend_samples and self.trend_samples.extended(source, order)
        return replace(self, time_settings=self.time_settings.after(source), trend_samples=trend_samples)

    def read(
        self, data: DataLike, variables: str | Sequence[str] | None, storage_options: StorageOptions
    ) -> Source:
        """Open these variables with the fitted data's reader options, without matching them."""
        opened = partial(read, data, variables, **self.reader, storage_options=storage_options)
        if (
            self._feature_dims is not None
            and self.selection is not None
            and (dropped := self.selection.dropped)
        ):
            source = opened(feature_dims=(*self._feature_dims, *dropped))
            if set(dropped) <= {dim for variable in source.fields for dim in variable.dims}:
                return source
        return opened(feature_dims=self._feature_dims)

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
