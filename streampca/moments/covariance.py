"""The cross-product matrix: the quickest exact state, at half the digits of a QR factor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.lapack import add_cross_product
from streampca.moments.accumulator import SINGLE_EPSILON, Decomposition, symmetric_decomposition
from streampca.preprocess import column_squares
from streampca.typing import Array

_SINGLE_ROWS = 8192  # rows summed in float32 before their sum moves to float64
_PANEL = 64


@dataclass(eq=False)
class ScatterMatrix:
    """The lower triangle of `rows.T @ rows`.

    float32 rows are multiplied in float32. Their diagonal is also summed in a safer way, and the
    difference measures the rounding that this data really suffers, biased or not.

    Attributes:
        single: the part of the diagonal that came from float32 rows, summed safely.
        drift: the same part from the float32 products, less `single`.
        partial: float32 sums. They fill the upper triangle, which OpenBLAS does faster, until `settle`.
    """

    total: Array
    float32_diagonal: Array
    drift: Array
    partial: Array | None = None
    partial_rows: int = 0

    @classmethod
    def empty(cls, size: int) -> ScatterMatrix:
        return cls(np.zeros((size, size)), np.zeros(size), np.zeros(size))

    def add(self, rows: Array, squares: Array | None = None) -> None:
        if rows.dtype != np.float32:
            add_cross_product(self.total, rows)
            return
        if self.partial is None:
            self.partial = np.zeros(self.total.shape, np.float32)
        add_cross_product(self.partial, rows, upper=True)
        squares = column_squares(rows) if squares is None else squares
        self.float32_diagonal += squares
        self.drift -= squares
        self.partial_rows += len(rows)
        if self.partial_rows >= _SINGLE_ROWS:
            self._take(self.partial)
            self.partial.fill(0)
            self.partial_rows = 0

    def _take(self, partial: Array | None) -> None:
        if partial is not None:
            self.total += partial
            self.drift += partial.diagonal()

    def flush(self) -> None:
        """Move everything into the lower triangle of `total`, and free the float32 matrix."""
        self._take(self.partial)
        self.partial, self.partial_rows = None, 0
        for start in range(0, len(self.total), _PANEL) if np.count_nonzero(self.float32_diagonal) else ():
            panel = slice(start, start + _PANEL)
            upper = np.triu(self.total[panel, start:], 1)
            self.total[panel, start:] -= upper
            self.total[start:, panel] += upper.T

    def merge(self, other: ScatterMatrix) -> ScatterMatrix:
        merged = ScatterMatrix(
            self.total + other.total, self.float32_diagonal + other.float32_diagonal, self.drift + other.drift
        )
        merged._take(self.partial)
        merged._take(other.partial)
        return merged

    def rescale(self, factor: float) -> None:
        self.flush()
        for part in (self.total, self.float32_diagonal, self.drift):
            part *= factor**2

    def select(self, columns: Array) -> ScatterMatrix:
        self.flush()
        lower = self.total[np.ix_(columns, columns)]
        if (np.diff(columns) < 0).any():
            lower = np.tril(lower + lower.T - np.diag(lower.diagonal()))
        return ScatterMatrix(lower, self.float32_diagonal[columns], self.drift[columns])

    def decompose(self, multiplier: Array, precise: bool = False, modes: int = 0) -> Decomposition:
        self.flush()
        matrix = self.total.copy()
        if np.count_nonzero(multiplier != 1):
            matrix *= multiplier
            matrix *= multiplier[:, None]
        exact = symmetric_decomposition(matrix)
        if (
            not np.count_nonzero(self.float32_diagonal)
            or not (diagonal := self.float32_diagonal * multiplier**2).any()
        ):
            return exact
        used = diagonal > 0
        rounding = float(np.abs(self.drift[used] / self.float32_diagonal[used]).max()) + SINGLE_EPSILON / 4
        # Copies of a column round alike, so their errors add up where those of others cancel.
        copies = np.unique(np.frexp(self.float32_diagonal[used])[0], return_counts=True)[1].max()

        def errors(vectors: Array) -> Array:
            return np.asarray(
                exact.errors(vectors) + _rounding_errors(exact.values, vectors, diagonal, rounding, copies)
            )

        return exact._replace(errors=errors)


def _rounding_errors(values: Array, vectors: Array, diagonal: Array, rounding: float, copies: int) -> Array:
    """How far eigenvalues move when each entry is off by `rounding` of its size, in no common direction."""
    largest = diagonal.max()
    norm = rounding * (largest * copies + 2 * np.sqrt(values[0] * largest * copies))
    own = np.full(len(values), largest)
    own[: len(vectors)] = np.einsum("ij,ij,j->i", vectors, vectors, diagonal)
    steps = np.concatenate([[np.inf], -np.diff(values), [np.inf]])
    gaps = np.maximum(np.minimum(steps[:-1], steps[1:]), norm)
    return np.asarray(2 * rounding * (values + own * copies) + norm**2 / gaps)
