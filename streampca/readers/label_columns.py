"""Label columns that stay in their files, because they could be larger than the memory budget."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing  # xarray's guide to backends prescribes this module

from streampca.readers.lazy import chunk_lengths
from streampca.typing import Array

LOADED_BYTES = 16 << 20  # labels that take no more than this, together, are loaded on opening
OBJECT_BYTES = 64  # what Python adds to each value
STREAMED = "streampca_streamed"  # in a label's encoding: how many of its rows to read at a time
_BATCH_BYTES = 4 << 20


class LabelColumn(Protocol):
    """One unread column of one table.

    Attributes
    ----------
    rows : sequence of int
        The lengths of the groups of rows. Each can be read only from its start.
    row_bytes : float
        About what one value takes in memory.
    holds_times : bool
        Whether the values may be dates. These are always loaded, as they identify samples.
    """

    rows: Sequence[int]
    row_bytes: float
    holds_times: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `batches`."""

    def batches(self, group: int, height: int) -> Iterator[Array]:
        """Yield the values of a group in order, about `height` at a time."""

    def load(self) -> pd.Series[Any]:
        """Read the whole column."""


class ConstantColumn:
    """One value for every row: the key of a Hive folder, or the null of a column that a file lacks."""

    def __init__(self, value: Any, n_rows: int, holds_times: bool = False) -> None:
        self.value, self.holds_times = value, holds_times
        self.rows: Sequence[int] = [n_rows]
        self.row_bytes, self.dtype = 8.0, np.dtype(np.int64 if isinstance(value, int) else object)

    def batches(self, group: int, height: int) -> Iterator[Array]:
        return (np.full(length, self.value, self.dtype) for length in chunk_lengths(height, self.rows[0]))

    def load(self) -> pd.Series[Any]:
        return pd.Series(np.full(self.rows[0], self.value, self.dtype))


def batch_rows(row_bytes: float) -> int:
    """How many rows of labels to hold at a time."""
    return max(1, int(_BATCH_BYTES / max(row_bytes, OBJECT_BYTES)))


class _StreamedArray(BackendArray):
    """Columns joined end to end. It keeps its place, so reading in order decodes each row once."""

    def __init__(self, columns: Sequence[LabelColumn]) -> None:
        self.columns, self.height = columns, batch_rows(max(column.row_bytes for column in columns))
        self.groups = [(column, group) for column in columns for group in range(len(column.rows))]
        self.edges = [0, *accumulate(rows for column in columns for rows in column.rows)]
        dtypes = {column.dtype for column in columns}
        self.shape, self.dtype = (self.edges[-1],), dtypes.pop() if len(dtypes) == 1 else np.dtype(object)
        self.lock, self.group, self.start = threading.Lock(), -1, 0
        self.batches: Iterator[Array] = iter(())
        self.batch: Array = np.empty(0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _StreamedArray, (self.columns,)

    def __deepcopy__(self, memo: Any) -> _StreamedArray:
        return self  # xarray copies coordinates freely, and these values cannot be changed

    def _move_to(self, row: int) -> None:
        """Make `batch` the one that holds this row."""
        group, known = bisect_right(self.edges, row) - 1, self.group
        self.group = -1  # so that reading starts afresh after a failure
        if group != known or row < self.start:
            column, number = self.groups[group]
            self.batches = column.batches(number, self.height)
            self.start, self.batch = self.edges[group], np.empty(0)
        while row >= self.start + len(self.batch):
            self.start, self.batch = self.start + len(self.batch), next(self.batches)
        if self.start + len(self.batch) == self.edges[group + 1]:
            self.batches = iter(())  # which closes the file
        self.group = group

    def _take(self, key: tuple[Any]) -> Array:
        (wanted,) = key
        rows = np.arange(*wanted.indices(self.shape[0])) if isinstance(wanted, slice) else np.asarray(wanted)
        order = np.argsort(rows.ravel(), kind="stable")
        ascending, values, done = rows.ravel()[order], np.empty(rows.size, self.dtype), 0
        with self.lock:
            while done < rows.size:
                self._move_to(int(ascending[done]))
                end = int(np.searchsorted(ascending, self.start + len(self.batch)))
                values[order[done:end]] = self.batch[ascending[done:end] - self.start]
                done = end
        return values.reshape(rows.shape)

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._take)


def streamed_label(dim: str, columns: Sequence[LabelColumn]) -> xr.Variable:
    """The columns, end to end, as a coordinate that reads its values when they are used."""
    array = _StreamedArray(columns)
    return xr.Variable((dim,), indexing.LazilyIndexedArray(array), encoding={STREAMED: array.height})


def is_streamed(label: xr.Variable) -> bool:
    """Whether a coordinate may be too large to load."""
    return STREAMED in label.encoding and label.ndim == 1


def label_batches(label: xr.Variable) -> Iterator[Array]:
    """Yield the values of a streamed coordinate in order."""
    height = label.encoding[STREAMED]
    return (label[start : start + height].values for start in range(0, label.size, height))
