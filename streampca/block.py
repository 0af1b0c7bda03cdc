"""A piece of the data matrix that knows where it belongs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from streampca.typing import Array

Index: TypeAlias = slice | Array


def positions(index: Index) -> Array:
    return np.arange(index.start, index.stop) if isinstance(index, slice) else index


@dataclass(frozen=True, eq=False)
class Block:
    """`values` at `rows` and `columns` of the whole matrix. Nothing may change them."""

    values: Array
    rows: Index
    columns: Index
    weights: Array | None = None

    @classmethod
    def whole(cls, values: Array) -> Block:
        return cls(values, slice(0, len(values)), slice(0, values.shape[1]))

    def keep_rows(self, keep: Array) -> Block:
        if keep.all():
            return self
        return Block(self.values[keep], positions(self.rows)[keep], self.columns)

    def keep_columns(self, keep: Array) -> Block:
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        return Block(self.values.take(kept, axis=1, mode="wrap"), self.rows, positions(self.columns)[kept])

    def split_rows(self, elements: int) -> Iterator[Block]:
        """Equal runs of rows of at most about `elements` values, which stay in the cache."""
        count = len(self.values)
        if self.values.size <= elements:
            yield self
            return
        step = -(-count // -(-self.values.size // elements))
        for start in range(0, count, step):
            stop = min(start + step, count)
            rows = self.rows
            part = (
                slice(rows.start + start, rows.start + stop) if isinstance(rows, slice) else rows[start:stop]
            )
            yield Block(self.values[start:stop], part, self.columns)

    def split_columns(self, elements: int) -> Iterator[Block]:
        """The same as `tiles`, in runs of columns."""
        for tile in Block(self.values.T, self.columns, self.rows).split_rows(elements):
            yield Block(tile.values.T, tile.columns, tile.rows)
