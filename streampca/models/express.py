"""The short way for a small batch that is laid out like the last, so that its labels need no matching."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.graph import Executor
from streampca.layout.labels import values_of
from streampca.manifest import SampleKeys
from streampca.manifest.fingerprints import value_type
from streampca.manifest.manifest import BatchKind
from streampca.readers.decoding import CODING_ATTRS
from streampca.solvers.batches import SMALL_BATCH
from streampca.typing import Array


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
        dtypes: of the values, and of the dates.
        entry: how the manifest takes the batch.
    """

    kind: type
    shape: tuple[int, ...]
    entry: BatchKind
    executor: Executor
    dtypes: tuple[Any, Any]
    labels: Any = None
    time: Any = None

    @classmethod
    def after(cls, batch: Any, keys: SampleKeys, executor: Executor) -> Express | None:
        """For a batch whose features were in the model's order. None where its like need the long way."""
        source = keys.source
        kind, field = type(batch), source.fields[0]
        if kind not in (np.ndarray, xr.DataArray, pd.DataFrame) or source.sample_dims != field.dims[:1]:
            return None
        shape, dim = batch.shape[1:], field.dims[0]
        if shape != field.array.shape[1:] or source.parts:
            return None
        entry = BatchKind(int(keys.series[0]), keys.scale, value_type(source))
        like = partial(cls, kind, shape, entry, executor)
        dtype = (batch.iloc[:1].to_numpy() if kind is pd.DataFrame else batch).dtype
        if kind is np.ndarray:
            return like((dtype, None))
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
        if keys.scale is None or keys.ticks is None:
            return None if along else like((dtype, None), labels)
        if len(along) != 1 or (dates := along[0].values).dtype.kind != "M" or keys.scale.tagged:
            return None
        return (
            like((dtype, dates.dtype), labels, dim)
            if np.array_equal(dates.view(np.int64), keys.ticks)
            else None
        )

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
        """The batch as a matrix, and the ticks of its dates; None if it is not like the last."""
        kind = type(batch)
        if kind is not self.kind or (shape := batch.shape)[1:] != self.shape or not shape:
            return None
        if not 0 < prod(shape) <= SMALL_BATCH:
            return None
        values, dates, ticks = batch, None, None
        if self.kind is not np.ndarray:
            values, dates = self._of_frame(batch) if self.kind is pd.DataFrame else self._of_labelled(batch)
        if type(values) is not np.ndarray or values.dtype != self.dtypes[0] or values.dtype.kind not in "fiu":
            return None
        if self.time is not None:
            if dates is None or (dates := dates.values).dtype != self.dtypes[1] or np.isnat(dates).any():
                return None
            ticks = dates.view(np.int64).copy()
        return values.reshape(shape[0], -1), ticks
