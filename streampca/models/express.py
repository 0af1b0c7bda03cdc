"""The short way for a small batch that is laid out like the last, so that its labels need no matching."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.eigensystem import Array
from streampca.layout.labels import values_of
from streampca.models.keys import Dated, date_keys
from streampca.readers import Source
from streampca.readers.decoding import CODING_ATTRS
from streampca.solvers.batches import SMALL_BATCH


def _same_label(ours: xr.Variable, theirs: xr.Variable | None) -> bool:
    if ours is theirs or theirs is None:
        return ours is theirs
    return ours.dims == theirs.dims and np.array_equal(values_of(ours), values_of(theirs))


@dataclass(frozen=True, eq=False)
class Express:
    """What the last batch looked like.

    Attributes:
        shape: of one sample.
        labels: a DataFrame's columns; or a DataArray's name, dimensions, attributes and other coordinates.
        time: the name of the one coordinate along the samples, if that holds dates.
        series: what the labels add to a date's key.
    """

    kind: type
    shape: tuple[int, ...]
    labels: Any = None
    time: Any = None
    series: int = 0

    @classmethod
    def after(cls, batch: Any, source: Source, dated: Dated | None) -> Express | None:
        """For a batch whose features were in the model's order. None where its like need the long way."""
        kind, field = type(batch), source.fields[0]
        if kind not in (np.ndarray, xr.DataArray, pd.DataFrame) or source.sample_dims != field.dims[:1]:
            return None
        shape, dim = batch.shape[1:], field.dims[0]
        if shape != field.array.shape[1:] or source.parts:
            return None
        if kind is np.ndarray:
            return cls(kind, shape)
        if kind is pd.DataFrame:
            assert source.labels is not None
            if not batch.columns.equals(source.labels.indexes.get("feature")):  # `variables` reordered them
                return None
            labels, along = batch.columns, [batch.index] * (type(batch.index) is not pd.RangeIndex)
        else:
            coords = dict(batch.coords.variables)
            along = [coords.pop(name) for name in list(coords) if dim in coords[name].dims]
            if (along and dim not in batch.coords) or not batch.attrs.keys().isdisjoint(CODING_ATTRS):
                return None
            labels = batch.name, batch.dims, dict(batch.attrs), coords
        if dated is None:
            return None if along else cls(kind, shape, labels)
        if len(along) != 1 or (keys := date_keys(along[0].values)) is None:
            return None
        return cls(kind, shape, labels, dim, int(dated.keys[0] - keys[0]))

    def _of_frame(self, frame: pd.DataFrame) -> tuple[Any, Any]:
        if not frame.columns.equals(self.labels) or (
            self.time is None and type(frame.index) is not pd.RangeIndex
        ):
            return None, None
        return frame.to_numpy(), frame.index

    def _of_labelled(self, batch: xr.DataArray) -> tuple[Any, Any]:
        variable, dims, attrs, known = self.labels
        coords, given = batch.coords.variables, batch.attrs
        alike = (
            batch.name == variable
            and batch.dims == dims
            and given.keys() == attrs.keys()
            and all(
                value is given[name] or np.array_equal(value, given[name]) for name, value in attrs.items()
            )
            and len(coords) == len(known) + (self.time is not None)
            and all(_same_label(label, coords.get(name)) for name, label in known.items())
        )
        return (batch.data, coords.get(self.time)) if alike else (None, None)

    def rows(self, batch: Any) -> tuple[Array, Array | None] | None:
        """The batch as a matrix, and the keys of its dates; None if it is not like the last."""
        kind = type(batch)
        if kind is not self.kind or (shape := batch.shape)[1:] != self.shape or not shape:
            return None
        if not 0 < prod(shape) <= SMALL_BATCH:
            return None
        values, dates, keys = batch, None, None
        if self.kind is not np.ndarray:
            values, dates = self._of_frame(batch) if self.kind is pd.DataFrame else self._of_labelled(batch)
        if type(values) is not np.ndarray or values.dtype.kind not in "fiu":
            return None
        if self.time is not None:
            if dates is None or (keys := date_keys(dates.values)) is None:
                return None
            keys += self.series
        return values.reshape(shape[0], -1), keys
