"""Sparse matrices of any format as a `SparseArray`.

CSR is read where it lies. The entries of a large CSC or COO matrix are sorted by row once, through a scratch
file, because each run of rows would otherwise take a search of the whole matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from math import isqrt
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from streampca.readers.decoding import check_real, float_type
from streampca.readers.lazy import LazyArray
from streampca.readers.scratch import Once, ScratchFile
from streampca.readers.sparse import Csr, CsrArray, RowRuns, SparseArray, damaged, from_sparse
from streampca.typing import Array

Entries: TypeAlias = Callable[[int], Iterator[tuple[Array, Array, Array]]]
"""Given about how many to take at once, yields the values, rows and columns of a matrix's entries."""

CONVERTED_AT_ONCE = 1 << 21  # stored values of a matrix in memory, whose copy then fits any budget
PAGE = 1 << 19  # entries that are sorted at once
_BUCKET_ROWS = 1 << 16  # NumPy sorts 16-bit numbers in linear time


def _pages(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _coo_entries(data: Any, rows: Any, columns: Any, size: int) -> Iterator[tuple[Array, Array, Array]]:
    return ((data[page], rows[page], columns[page]) for page in _pages(data.shape[0], size))


def _csc_entries(
    data: Any, rows: Any, indptr: Any, error: Exception, size: int
) -> Iterator[tuple[Array, Array, Array]]:
    indptr = indptr[:].astype(np.int64)
    if indptr[0] or indptr[-1] > data.shape[0] or (np.diff(indptr) < 0).any():
        raise error
    for page in _pages(int(indptr[-1]), size):
        first, last = np.searchsorted(indptr, [page.start, page.stop - 1], "right") - 1
        counts = np.diff(np.clip(indptr[first : last + 2], page.start, page.stop))
        yield data[page], rows[page], np.repeat(np.arange(first, last + 1), counts)


def _frame_entries(frame: pd.DataFrame, positions: Array, size: int) -> Iterator[tuple[Array, Array, Array]]:
    """Whole columns at a time, until they hold `size` entries."""
    waiting, count = [], 0
    for number, position in enumerate(positions):
        column = frame.iloc[:, position].array
        waiting.append((column.sp_values, column.sp_index.indices, np.full(column.npoints, number)))
        count += column.npoints
        if count >= size or number == len(positions) - 1:
            values, rows, columns = map(np.concatenate, zip(*waiting, strict=True))
            waiting, count = [], 0
            yield values, rows, columns


class SortedEntries(SparseArray):
    """A matrix whose entries come in any order. On first use they are written to a scratch file as CSR.

    Parameters
    ----------
    entries : callable
        See `Entries`.
    shape : tuple of int
        Of the matrix.
    dtype : numpy.dtype
        Of the stored values.
    what : str
        The matrix, for messages.
    scratch : ScratchFile
        The files of one source share one, as a process may have only so many open.
    files : sequence of LazyArray
        The arrays that `entries` reads; none if the matrix is in memory.
    """

    portable = False

    def __init__(
        self,
        entries: Entries,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        what: str,
        scratch: ScratchFile,
        files: Sequence[LazyArray] = (),
    ) -> None:
        self.shape, self.dtype, self.files, self.in_memory = shape, float_type(dtype), files, not files
        self.indptr = Once(partial(_row_pointers, entries, shape, what, scratch))
        self.sorted = Once(partial(_sorted, entries, self.indptr, shape, self.dtype, what, scratch))

    @property
    def children(self) -> Sequence[LazyArray]:
        return self.files

    def with_children(self, arrays: Sequence[LazyArray]) -> LazyArray:
        return self

    @cached_property
    def runs(self) -> RowRuns:
        return RowRuns.of(self.indptr(), self.most_runs)

    def rows(self, start: int, stop: int) -> Csr:
        return self.sorted().rows(start, stop)


def _row_pointers(entries: Entries, shape: tuple[int, ...], what: str, scratch: ScratchFile) -> LazyArray:
    counts = np.zeros(shape[0] + 1, np.int64)
    for _, rows, columns in entries(PAGE):
        if len(rows) and not all(
            index.min() >= 0 and index.max() < size
            for index, size in zip((rows, columns), shape, strict=True)
        ):
            raise damaged(what, shape)
        np.add.at(counts[1:], rows, 1)
    indptr = scratch.allocate(len(counts), counts.dtype)
    indptr.write(0, np.cumsum(counts, out=counts))
    return indptr


def _sorted(
    entries: Entries,
    pointers: Once[LazyArray],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    what: str,
    scratch: ScratchFile,
) -> CsrArray:
    """An external bucket sort: deal the entries out to runs of rows, then sort each run in its place."""
    indptr = pointers()[:]
    count = int(indptr[-1])
    size = max(PAGE, 32 * isqrt(count))  # so that a write to a bucket averages a thousand entries or more
    starts = np.searchsorted(indptr, np.arange(0, count, size), "right") - 1
    edges = np.unique(np.concatenate([starts, np.arange(0, shape[0], _BUCKET_ROWS), [shape[0]]]))
    bucket_of = np.repeat(np.arange(len(edges) - 1, dtype=np.min_scalar_type(len(edges))), np.diff(edges))
    data = scratch.allocate(count, dtype)
    indices = scratch.allocate(count, np.dtype(np.int32 if shape[1] < 2**31 else np.int64))
    offsets = ScratchFile().allocate(count, np.dtype(np.uint16))  # of each entry's row within its bucket
    filled = indptr[edges[:-1]]
    for values, rows, columns in entries(size):
        buckets = bucket_of[rows]
        order, counts = np.argsort(buckets, kind="stable"), np.bincount(buckets, minlength=len(filled))
        ends = np.cumsum(counts)
        for bucket in np.flatnonzero(counts):
            own, start = order[ends[bucket] - counts[bucket] : ends[bucket]], int(filled[bucket])
            data.write(start, values[own])
            indices.write(start, columns[own])
            offsets.write(start, rows[own] - edges[bucket])
        filled += counts
    for start, stop in pairwise(indptr[edges].tolist()):
        order = np.argsort(offsets[start:stop], kind="stable")
        for vector in (data, indices):
            vector.write(start, vector[start:stop][order])
    return CsrArray(data, indices, pointers(), shape, what)


def from_parts(
    layout: str, parts: Sequence[Any], shape: Sequence[int], what: str, scratch: ScratchFile
) -> SparseArray:
    """A matrix from its three vectors, which lie in memory or in a file.

    They are data, indices and indptr if `layout` is "csr" or "csc", and data, rows and columns for "coo".
    """
    shape, (data, second, third) = tuple(map(int, shape)), parts
    check_real(data.dtype, what)
    if len(shape) != 2 or any(part.ndim != 1 for part in parts):
        raise damaged(what, shape)
    length = data.shape[0] if layout == "coo" else shape[layout == "csc"] + 1
    if (second.shape, third.shape) != (data.shape, (length,)) or {second.dtype.kind, third.dtype.kind} - {
        *"iu"
    }:
        raise damaged(what, shape)
    if layout == "csr":
        return CsrArray(data, second, third, shape, what)
    entries = (
        partial(_coo_entries, *parts)
        if layout == "coo"
        else partial(_csc_entries, data, second, third, damaged(what, shape))
    )
    files = [part for part in parts if isinstance(part, LazyArray)]
    return SortedEntries(entries, shape, data.dtype, what, scratch, files)


def as_sparse_array(matrix: Any, what: str) -> SparseArray:
    """A two-dimensional matrix of SciPy's or pydata sparse, whose values that are not stored are zeros."""
    layout = matrix.format
    if layout == "gcxs":
        layout = "csr" if tuple(matrix.compressed_axes) == (0,) else "csc"
    elif not hasattr(matrix, "toarray"):  # pydata sparse converts by compiling, which takes seconds
        matrix, layout = matrix.asformat("coo"), "coo"
    elif layout not in ("csc", "coo") or matrix.nnz <= CONVERTED_AT_ONCE:
        return from_sparse(matrix, what)
    indices = matrix.coords if layout == "coo" else (matrix.indices, matrix.indptr)
    return from_parts(layout, (matrix.data, *indices), matrix.shape, what, ScratchFile())


def from_sparse_columns(frame: pd.DataFrame, positions: Array, dtype: np.dtype[Any]) -> SparseArray:
    """Some columns of a DataFrame, which are all sparse with zero for their fill value."""
    entries, shape = partial(_frame_entries, frame, positions), (len(frame), len(positions))
    return SortedEntries(entries, shape, dtype, "the DataFrame", ScratchFile())
