"""The labels that identify samples, and finding those samples again among the labels of a file."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.labels import format_label, values_of
from streampca.layout.storage import as_text
from streampca.layout.times import find_time
from streampca.manifest.keys import TimeIndex, is_member, to_ticks
from streampca.readers import Source
from streampca.readers.cf import VALID_TIME_NAMES, holds_dates, is_lead
from streampca.typing import Array
from streampca.writers.encoding import flat_coords, label_values

ROW = "streampca_row"  # the dimension of samples that have been flattened
Labels = Mapping[Hashable, xr.Variable]


@dataclass(frozen=True, eq=False)
class Samples:
    """The samples of the data, labelled as their scores are.

    Attributes
    ----------
    scores : xarray.DataArray
        The labels and attributes of the scores. Its values mean nothing.
    time : str
        The label that gives the samples' times.
    keys : tuple of str
        The labels that together identify a sample.
    encoding : mapping
        How the times were stored, which decides how nearly equal times must agree.
    """

    scores: xr.DataArray
    time: Hashable
    keys: tuple[Hashable, ...]
    encoding: Mapping[Hashable, Any]

    @classmethod
    def of(cls, source: Source, scores: xr.DataArray, stored: tuple[Hashable, ...]) -> Samples:
        """Find what identifies the samples. `stored` names the labels that the output has already."""
        found = find_time(source)
        if found is not None and found.error:
            raise InputError(found.error)
        if source.labels is None or found is None or found.name not in flat_coords(scores):
            raise InputError(
                "append=True knows samples by their times, and these have none: pass data with a "
                "time coordinate, or a table with a column of dates"
            )
        time: Hashable = found.name
        # Scores have a valid time only where it says more than their time axis, so it may come and go.
        if time in VALID_TIME_NAMES and stored and time not in stored:
            time = next((dim for dim in scores[time].dims if holds_dates(scores[dim].variable)), time)
        if absent := set(VALID_TIME_NAMES).intersection(stored).difference(scores.coords):
            scores = scores.assign_coords(dict.fromkeys(absent, found.valid.to_base_variable()))
        if not scores[time].ndim:
            scores = scores.expand_dims(time)
        dims = scores.dims[:-1]
        keys: list[Hashable] = []
        for dim in dims:
            if isinstance(index := scores.indexes.get(dim), pd.MultiIndex):
                keys.extend(index.names)
            elif scores[time].dims != (dim,):
                keys.append(dim)
                scores = scores if dim in scores.coords else scores.assign_coords({dim: scores[dim].values})
            if scores[time].dims == (dim,):
                keys.append(time)
        for name, label in flat_coords(scores).items():
            if is_member(name, label) or (found.converted and is_lead(name, label)):
                keys.append(name)
        return cls(scores, time, tuple(dict.fromkeys(keys)), source.labels.variables[time].encoding)

    @property
    def dims(self) -> tuple[Hashable, ...]:
        return self.scores.dims[:-1]

    @property
    def labels(self) -> Labels:
        return {name: label for name, label in flat_coords(self.scores).items() if name != "mode"}

    def dated_rows(self) -> Array:
        """Return the rows that have a time. One that a writer has only announced may lack it."""
        rows = np.arange(prod(self.scores.shape[:-1]))
        return np.flatnonzero(~pd.isna(values_of(self.at(rows, self.time))))

    def at(self, rows: Array, name: Hashable) -> xr.Variable:
        """Return a label's value for each of these rows."""
        label, index = self.labels[name], np.unravel_index(rows, self.scores.shape[:-1])
        if not label.ndim:
            return xr.Variable(ROW, np.repeat(label.values, len(rows)), label.attrs, label.encoding)
        return label.isel({dim: xr.Variable(ROW, index[self.dims.index(dim)]) for dim in label.dims})

    def describe(self, row: int) -> str:
        """Name a sample for a message, as in "time=2001-03-01, member=2"."""
        values = {name: values_of(self.at(np.array([row]), name))[0] for name in self.keys}
        return ", ".join(f"{name}={format_label(value)}" for name, value in values.items())

    def numbered(self, rows: Array, stored: Mapping[Hashable, Array]) -> tuple[Array, Array]:
        """Number these rows, and the entries of a file, so that equal numbers mean equal labels.

        `stored` has the file's flat values of the labels to compare.
        """
        codes = []
        for name, theirs in stored.items():
            own, distinct = pd.factorize(plain_values(self.at(rows, name)), use_na_sentinel=False)
            entries, values = pd.factorize(theirs, use_na_sentinel=False)
            found = self._find(name, converted(name, values, distinct), distinct)
            codes.append(np.concatenate([own, found[entries]]))
        numbers = codes[0]
        for more in codes[1:]:
            numbers = pd.factorize((numbers + 1) * (more.max() + 2) + more)[0]
        return numbers[: len(rows)], numbers[len(rows) :]

    def _find(self, name: Hashable, values: Array, distinct: Array) -> Array:
        """The position of each value among the distinct ones, or -1. Times may differ by their rounding."""
        if not (name == self.time and len(values) and (distinct.dtype.kind != "O" or _is_cftime(distinct))):
            return np.asarray(pd.Index(distinct).get_indexer(pd.Index(values)))
        found, dated = np.full(len(values), -1), ~pd.isna(values)
        if dated.any():
            index = TimeIndex(*to_ticks(xr.Variable(ROW, distinct), self.encoding))
            theirs = to_ticks(xr.Variable(ROW, values[dated]), {})
            found[dated] = index.find(*theirs, TimeIndex(*theirs).interval)
        return found


def plain_values(label: xr.Variable) -> Array:
    """Return a label's values as numbers, dates in UTC, or text."""
    return label_values(values_of(label))[0]


def _is_cftime(values: Array) -> bool:
    return bool(values.size) and isinstance(values.flat[0], cftime.datetime)


def _calendar(dates: Array) -> str:
    name = dates.flat[0].calendar if _is_cftime(dates) else "standard"
    return "standard" if "gregorian" in name else str(name)


def _parse_date(text: str, like: cftime.datetime) -> Any:
    """Read a date in the calendar of another."""
    day, _, time = text.replace("T", " ").partition(" ")
    year, month, number = map(int, day.rsplit("-", 2))
    start = like.replace(year=year, month=month, day=number, hour=0, minute=0, second=0, microsecond=0)
    return start + pd.Timedelta(time or 0).to_pytimedelta()


def converted(name: Hashable, values: Array, like: Array) -> Array:
    """Convert the flat values of a file's label, which may be text, to the kind of the data's."""
    kind = like.dtype.kind
    if not len(values):
        return like[:0]
    try:
        if kind == "M" or _is_cftime(like):
            if _is_cftime(values) and _calendar(values) != _calendar(like):
                raise ValueError(f"its calendar is {_calendar(values)}, and theirs {_calendar(like)}")
            if values.dtype.kind == "M" and _calendar(like) != "standard":
                raise ValueError(f"its calendar is standard, and theirs {_calendar(like)}")
            if values.dtype.kind == kind == "M" or (_is_cftime(values) and _is_cftime(like)):
                return values
            text = as_text(values)
            if kind == "M":
                return np.asarray(pd.to_datetime(text, utc=True, format="ISO8601").tz_localize(None))
            return np.array([_parse_date(date, like.flat[0]) for date in text])
        if kind == "m":
            if values.dtype.kind in "iuf":
                raise ValueError("it holds plain numbers, and theirs durations")
            return np.asarray(pd.to_timedelta(values))
        if kind in "iuf":
            if values.dtype.kind in "Mm":
                raise ValueError("it holds dates or durations, and theirs plain numbers")
            if values.dtype.kind in "iuf":
                return values
            return np.where(values == "", "nan", values).astype(like.dtype)
        return np.asarray(as_text(values) == "True") if kind == "b" else as_text(values)
    except (ValueError, TypeError, OverflowError) as error:
        reason = str(error).splitlines()[0].partition(". You might")[0]
        raise InputError(
            f"the output's {name!r} cannot be compared with that of these samples ({reason}): convert them "
            "to its calendar or type, or choose another output"
        ) from None
