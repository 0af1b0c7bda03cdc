"""Sparse matrices that are read by runs of rows, and views that keep them sparse.

Such a matrix is a `LazyArray` like any other, whose regions are dense. A pass that can work on the stored
values alone asks for `rows` instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from streampca.errors import InputError
from streampca.linalg.sparse import Csr, as_csr
from streampca.readers.decoding import Coding, float_type
from streampca.readers.lazy import LazyArray, Region, edge_overlaps
from streampca.typing import Array

_MOST_RUNS = 1 << 16  # of rows whose stored values are counted, so that the counts take little memory
READ_AT_ONCE = 1 << 18  # stored values, where few of them are wanted


class RowRuns(NamedTuple):
    """Short runs of rows, of which blocks are made.

    Attributes
    ----------
    edges : ndarray of int
        The first row of each run, and then the number of rows.
    before : ndarray of int
        How many stored values are read for all the rows before each edge.
    """

    edges: Array
    before: Array

    @classmethod
    def of(cls, indptr: Any, most: int = _MOST_RUNS) -> RowRuns:
        """Count by the row pointers of a CSR matrix: any array that can be sliced, also one in a file."""
        count = indptr.shape[0] - 1
        step = max(ceil(count / most), 1)
        page = step * ceil(16 * _MOST_RUNS / step)
        before = [np.array(indptr[low : min(low + page, count)][::step]) for low in range(0, count, page)]
        edges = np.append(np.arange(0, count, step), count)
        return cls(edges, np.concatenate([*before, indptr[count : count + 1]]).astype(np.int64))

    @property
    def stored(self) -> int:
        """The number of stored values."""
        return int(self.before[-1] - self.before[0])

    @property
    def longest(self) -> int:
        """The most stored values in one run."""
        return int(np.diff(self.before).max(initial=0))


class SparseArray(LazyArray):
    """A matrix of floats, most of which are zeros that are not stored. A stored NaN is a missing value.

    A subclass sets `shape` and `dtype`, and defines `runs` and `rows`.
    """

    decodes_itself = True
    most_runs = _MOST_RUNS

    @property
    def runs(self) -> RowRuns:
        """Where the matrix may be cut, and how many stored values lie between the cuts."""
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> Csr:
        """Read some consecutive rows. They may share memory with the caller's data, so do not modify them."""
        raise NotImplementedError

    def read_into(self, region: Region, out: Array) -> None:
        (rows, columns), (edges, before) = region, self.runs
        # The rows may store far more values than the region has, as they are read whole.
        inside = slice(np.searchsorted(edges, rows.start, "right") - 1, np.searchsorted(edges, rows.stop))
        cuts = edges[inside][1:][np.diff(before[inside] // max(out.size // 2, READ_AT_ONCE)) > 0]
        for start, stop in pairwise([rows.start, *cuts.tolist(), rows.stop]):
            self._fill(out[start - rows.start : stop - rows.start], self.rows(start, stop), columns)

    @staticmethod
    def _fill(out: Array, part: Csr, columns: slice) -> None:
        part = part if part.shape == out.shape else part[:, columns]
        if out.flags.c_contiguous and out.dtype == part.dtype:
            part.toarray(out=out)
        else:
            out[...] = part.toarray()


def damaged(what: str, shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"the indices of {what} do not describe a sparse matrix of shape {shape}, so it is damaged: make or "
        "copy it again"
    )


class CsrArray(SparseArray):
    """A matrix in compressed sparse rows, whose three arrays lie in memory or in a file.

    Parameters
    ----------
    data, indices, indptr : ndarray or LazyArray
        As SciPy names them.
    shape : tuple of int
        Of the matrix.
    what : str
        The matrix, for messages.
    """

    def __init__(self, data: Any, indices: Any, indptr: Any, shape: tuple[int, ...], what: str) -> None:
        self.parts, self.shape, self.dtype = (data, indices, indptr), tuple(shape), float_type(data.dtype)
        self.coding = Coding(self.dtype, what)
        self.in_memory = all(type(part) is np.ndarray for part in self.parts)
        self.remote = any(part.remote for part in self.children)
        if indptr.shape != (shape[0] + 1,) or data.shape != indices.shape:
            raise self._damaged()

    @property
    def children(self) -> Sequence[LazyArray]:
        return [part for part in self.parts if isinstance(part, LazyArray)]

    def with_children(self, arrays: Sequence[LazyArray]) -> LazyArray:
        others = iter(arrays)
        data, indices, indptr = (next(others) if isinstance(part, LazyArray) else part for part in self.parts)
        return CsrArray(data, indices, indptr, self.shape, self.coding.what)

    @cached_property
    def runs(self) -> RowRuns:
        runs = RowRuns.of(self.parts[2], self.most_runs)
        self._check_pointers(runs.before)
        return runs

    def _damaged(self) -> InputError:
        return damaged(self.coding.what, self.shape)

    def _check_pointers(self, indptr: Array) -> None:
        if indptr[0] < 0 or indptr[-1] > self.parts[0].shape[0] or (indptr[1:] < indptr[:-1]).any():
            raise self._damaged()

    def rows(self, start: int, stop: int) -> Csr:
        data, indices, indptr = self.parts
        # SciPy's products check no index, and would crash on a wrong one.
        self._check_pointers(indptr := indptr[start : stop + 1])
        stored = slice(int(indptr[0]), int(indptr[-1]))
        columns = indices[stored]
        if len(columns) and (columns.min() < 0 or columns.max() >= self.shape[1]):
            raise self._damaged()
        values = self.coding.decoded(data[stored].astype(self.dtype, copy=False))
        return as_csr(values, columns, indptr - indptr[0], self.shape[1])


class SparseSubset(SparseArray):
    """Some rows of a sparse matrix, which ascend, and some of its columns. None stands for all."""

    def __init__(self, array: SparseArray, rows: Array | None, columns: Array | None) -> None:
        self.array, self.kept_rows, self.kept_columns = array, rows, columns
        sizes = zip((rows, columns), array.shape, strict=True)
        self.shape = tuple(size if kept is None else len(kept) for kept, size in sizes)
        self.dtype, self.remote, self.in_memory = array.dtype, array.remote, array.in_memory

    @cached_property
    def runs(self) -> RowRuns:
        """Those of the whole matrix that hold a kept row, since they are read whole."""
        edges, before = self.array.runs
        if self.kept_rows is None:
            return RowRuns(edges, before)
        edges = np.searchsorted(self.kept_rows, edges)
        used = np.diff(edges) > 0
        return RowRuns(np.append(0, edges[1:][used]), np.append(0, np.cumsum(np.diff(before)[used])))

    def _read(self, start: int, stop: int) -> Csr:
        part = self.array.rows(start, stop)
        return part if self.kept_columns is None else part[:, self.kept_columns]

    def rows(self, start: int, stop: int) -> Csr:
        if self.kept_rows is None or start == stop:
            return self._read(start, stop)
        wanted, (edges, before) = self.kept_rows[start:stop], self.array.runs
        # A read skips no rows, so a new one starts wherever those between would be many.
        runs = np.searchsorted(edges, wanted, "right") - 1
        used = np.unique(runs)
        most = max(int((before[used + 1] - before[used]).sum()), READ_AT_ONCE)
        pieces = np.split(wanted, np.flatnonzero(np.diff(before[runs] // most)) + 1)
        parts = (self._read(int(piece[0]), int(piece[-1]) + 1) for piece in pieces)
        return _stacked(
            [
                part if part.shape[0] == len(piece) else part[piece - piece[0]]
                for part, piece in zip(parts, pieces, strict=True)
            ]
        )


class DecodedSparse(SparseArray):
    """A sparse matrix in which a coding marks some of the stored values as missing."""

    def __init__(self, array: SparseArray, coding: Coding) -> None:
        self.array, self.coding, self.shape, self.dtype = array, coding, array.shape, array.dtype
        self.remote, self.in_memory = array.remote, array.in_memory

    @property
    def runs(self) -> RowRuns:
        return self.array.runs

    def rows(self, start: int, stop: int) -> Csr:
        part = self.array.rows(start, stop)
        if not part.has_canonical_format:  # the value of a repeated entry is the sum
            part = part.copy()
            part.sum_duplicates()
        return as_csr(self.coding.decoded(part.data), part.indices, part.indptr, self.shape[1])


class CompressedArray(SparseArray):
    """A dense matrix whose zeros are dropped as it is read, so that it can join sparse ones."""

    def __init__(self, array: LazyArray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, float_type(array.dtype)
        self.remote, self.in_memory = array.remote, array.in_memory

    @cached_property
    def runs(self) -> RowRuns:
        count, width = self.shape
        edges = np.append(np.arange(0, count, max(ceil(count / self.most_runs), 1)), count)
        return RowRuns(edges, edges * width)

    def rows(self, start: int, stop: int) -> Csr:
        from scipy.sparse import csr_array

        return csr_array(self.array[start:stop].astype(self.dtype, copy=False))


class SparseStack(SparseArray):
    """Sparse matrices of the same columns, one below the other."""

    def __init__(self, pieces: Sequence[SparseArray]) -> None:
        self.pieces, self.edges = pieces, [0, *accumulate(piece.shape[0] for piece in pieces)]
        self.shape = self.edges[-1], pieces[0].shape[1]
        self.dtype = np.result_type(*{piece.dtype for piece in pieces})
        self.remote, self.in_memory = pieces[0].remote, all(piece.in_memory for piece in pieces)

    @property
    def children(self) -> Sequence[LazyArray]:
        return self.pieces

    def with_children(self, arrays: Sequence[Any]) -> LazyArray:
        return SparseStack(arrays)

    @cached_property
    def runs(self) -> RowRuns:
        for piece in self.pieces:  # they share the allowance, or many files would take memory for every row
            for array in piece.walk():
                if isinstance(array, SparseArray):
                    array.most_runs = 1 + self.most_runs * piece.shape[0] // max(1, self.shape[0])
        lengths = (np.diff(np.array(piece.runs), axis=1) for piece in self.pieces)
        edges, before = np.concatenate([np.zeros((2, 1), np.int64), *lengths], axis=1).cumsum(axis=1)
        return RowRuns(edges, before)

    def rows(self, start: int, stop: int) -> Csr:
        overlaps = edge_overlaps(slice(start, stop), self.edges)
        parts = [self.pieces[number].rows(inside.start, inside.stop) for number, inside, _ in overlaps]
        return _stacked(parts or [self.pieces[0].rows(0, 0)]).astype(self.dtype, copy=False)


def _stacked(parts: Sequence[Csr]) -> Csr:
    import scipy.sparse

    return parts[0] if len(parts) == 1 else scipy.sparse.vstack(parts, format="csr")


def is_sparse(data: Any) -> bool:
    """Whether an object is a matrix of SciPy's, or an array of pydata sparse."""
    return hasattr(data, "nnz")


def from_sparse(matrix: Any, what: str) -> SparseArray:
    """A matrix of any sparse format, converted in memory. Its values that are not stored are zeros."""
    rows = matrix.to_scipy_sparse().tocsr() if hasattr(matrix, "to_scipy_sparse") else matrix.tocsr()
    return CsrArray(rows.data, rows.indices, rows.indptr, rows.shape, what)
