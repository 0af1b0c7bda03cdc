"""A block of the data matrix, dense or sparse, with its position in the whole."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias, TypeVar

import numpy as np

from streampca.linalg.sparse import Csr, by_columns, even_cuts, row_view
from streampca.typing import Array

Index: TypeAlias = slice | Array
"""Rows or columns of the data matrix: a slice with a start and a stop, or an array of positions."""


def positions(index: Index) -> Array:
    """Return an index as an array of positions."""
    return np.arange(index.start, index.stop) if isinstance(index, slice) else index


def as_slice(index: Array) -> Index:
    """Return positions as a slice if they are consecutive."""
    consecutive = len(index) and (np.diff(index) == 1).all()
    return slice(int(index[0]), int(index[-1]) + 1) if consecutive else index


def rows_at_a_time(width: int, values: int, stretch: int = 16) -> int:
    """Count the rows that have about `values` values, and so stay in the processor's cache.

    A product is slow on fewer than 32 rows, so long ones may come to `stretch` times as many values.
    """
    width = max(width, 1)
    return max(values // width, min(32, stretch * values // width), 1)


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows and columns of the data matrix.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_columns)
        May be a view of the user's data, so nothing may write to it.
    rows, columns : slice or ndarray
        Where the values lie in the whole matrix.
    weights : ndarray of shape (n_rows,) or None
        The sample weights. The blocks that the methods make from this one have none.
    """

    values: Array
    rows: Index
    columns: Index
    weights: Array | None = None

    @classmethod
    def whole(cls, values: Array) -> Block:
        """Return the block that is all of a matrix."""
        return cls(values, slice(0, len(values)), slice(0, values.shape[1]))

    def keep_rows(self, keep: Array) -> Block:
        """Return the rows where the boolean `keep` is true."""
        if keep.all():
            return self
        return Block(self.values[keep], positions(self.rows)[keep], self.columns)

    def keep_columns(self, keep: Array) -> Block:
        """Return the columns where the boolean `keep` is true."""
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        return Block(self.values.take(kept, axis=1, mode="wrap"), self.rows, positions(self.columns)[kept])

    def split_rows(self, elements: int, multiple: int = 1) -> Iterator[Block]:
        """Yield views of consecutive rows, of nearly equal sizes and at most about `elements` values."""
        if self.values.size <= elements:
            yield self
            return
        count, n_blocks = len(self.values), -(-self.values.size // elements)
        step = -(-count // (n_blocks * multiple)) * multiple
        for start in range(0, count, step):
            stop = min(start + step, count)
            rows: Index
            if isinstance(self.rows, slice):
                rows = slice(self.rows.start + start, self.rows.start + stop)
            else:
                rows = self.rows[start:stop]
            yield Block(self.values[start:stop], rows, self.columns)

    def split_columns(self, elements: int, multiple: int = 1) -> Iterator[Block]:
        """Yield views of consecutive columns, as `split_rows` does of rows."""
        for transposed in Block(self.values.T, self.columns, self.rows).split_rows(elements, multiple):
            yield Block(transposed.values.T, transposed.columns, transposed.rows)


@dataclass(frozen=True, eq=False)
class SparseBlock:
    """Some whole rows of a sparse data matrix. Only a pass whose footprint has `sparse_rows` is given these.

    Attributes
    ----------
    values : csr_array of floats
        May be a view of the user's data, so nothing may write to it. A stored NaN is a missing value.
    rows : slice or ndarray
        Where they lie in the whole matrix.
    """

    values: Csr
    rows: Index

    @property
    def n_rows(self) -> int:
        return int(self.values.shape[0])

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    @property
    def columns(self) -> slice:
        return slice(0, self.width)

    def summed(self) -> SparseBlock:
        """Return the same with no value stored twice."""
        # Two transposes take less time than a sort.
        if self.values.has_canonical_format or (columns := by_columns(self.values)).nnz == self.values.nnz:
            return self
        return SparseBlock(by_columns(columns), self.rows)

    def take(self, start: int, stop: int) -> SparseBlock:
        """Return a view of some consecutive rows."""
        rows = self.rows
        rows = slice(rows.start + start, rows.start + stop) if isinstance(rows, slice) else rows[start:stop]
        return SparseBlock(row_view(self.values, start, stop), rows)

    def keep_rows(self, keep: Array) -> SparseBlock:
        """Return the rows where the boolean `keep` is true."""
        return self if keep.all() else SparseBlock(self.values[keep], positions(self.rows)[keep])

    def split(self, most_stored: int, most_rows: int) -> Iterator[SparseBlock]:
        """Yield views of consecutive rows, with at most about so many stored values and so many rows."""
        if self.values.nnz <= most_stored and self.n_rows <= most_rows:
            yield self
            return
        edges = even_cuts(np.arange(self.n_rows + 1), self.values.indptr, most_stored, most_rows)
        yield from (self.take(*pair) for pair in pairwise(edges.tolist()))

    def split_rows(self, elements: int) -> Iterator[SparseBlock]:
        """Yield views of consecutive rows that have at most about so many values, stored or not."""
        return self.split(elements, max(elements // self.width, 1))

    def finite_rows(self) -> Array:
        """Mark the rows that hold neither NaN nor an infinity."""
        marked, finite = np.ones(self.n_rows, bool), np.isfinite(self.values.data)
        if not finite.all():
            marked[np.searchsorted(self.values.indptr, np.flatnonzero(~finite), "right") - 1] = False
        return marked

    def split_finite(self) -> tuple[SparseBlock, SparseBlock]:
        """Return those rows, and the others. What handles gaps takes the others as `dense_blocks`."""
        finite = self.finite_rows()
        return self.keep_rows(finite), self.take(0, 0) if finite.all() else self.keep_rows(~finite)

    def dense_blocks(self, elements: int) -> Iterator[Block]:
        """Yield consecutive rows as dense blocks of about `elements` values, or of one row."""
        for part in self.split_rows(elements) if self.n_rows else ():
            yield Block(part.values.toarray(), part.rows, self.columns)


AnyBlock = TypeVar("AnyBlock", Block, SparseBlock)
