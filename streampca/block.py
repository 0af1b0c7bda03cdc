"""A block of the data matrix, with its position in the whole."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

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

    def split_rows(self, elements: int) -> Iterator[Block]:
        """Yield views of consecutive rows, of nearly equal sizes and at most about `elements` values."""
        if self.values.size <= elements:
            yield self
            return
        count, n_blocks = len(self.values), -(-self.values.size // elements)
        step = -(-count // n_blocks)
        for start in range(0, count, step):
            stop = min(start + step, count)
            rows: Index
            if isinstance(self.rows, slice):
                rows = slice(self.rows.start + start, self.rows.start + stop)
            else:
                rows = self.rows[start:stop]
            yield Block(self.values[start:stop], rows, self.columns)

    def split_columns(self, elements: int) -> Iterator[Block]:
        """Yield views of consecutive columns, as `split_rows` does of rows."""
        for transposed in Block(self.values.T, self.columns, self.rows).split_rows(elements):
            yield Block(transposed.values.T, transposed.columns, transposed.rows)
