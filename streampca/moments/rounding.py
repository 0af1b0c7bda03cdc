"""The rounding of a scatter matrix that is summed in float32: how to keep it random, and what it does.

Random errors mostly cancel, within an entry and between the entries that make up an eigenvalue. They are not
random where a product repeats, where a column copies another, or where a few rows dwarf the rest.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streampca.linalg.blas import add_cross_product
from streampca.linalg.eigen import FLOAT32_EPSILON
from streampca.typing import Array

_RUN, _SUMMED_ROWS = 128, 1024  # in a careful product: the rows of one call, and those summed in float32
_MIXED_ROWS = 16
_PANEL_ROWS = 64  # at a time, so that no (p, p) temporary is needed
_MANTISSA = (1 << 23) - 1
_NEAR = 1 << 10  # mantissas this close give products that a long sum rounds in the same direction
_OUTLIER = 200  # times the sum of squares that the other rows would have
_PEERS = 32  # the smaller columns whose rounding counts towards that of a column


def _some_rows(rows: Array) -> Array:
    return rows[:: len(rows) // 12 + 1]


def has_outliers(rows: Array, squares: Array) -> bool:
    """Return whether a few rows hold nearly all of `squares`, so that a float32 sum would drop the rest."""
    some = _some_rows(rows)
    sizes = np.sort(np.einsum("ij,ij->i", some, some, dtype=np.float64))[:-1]
    return bool(_OUTLIER * len(rows) * sizes.sum() < len(sizes) * squares.sum())


def add_float64_product(total: Array, rows: Array) -> Array:
    """Add `rows.T @ rows` to the upper triangle of `total` in float64, and return the diagonal's gain."""
    before = total.diagonal().copy()
    for start in range(0, len(rows), _RUN):
        add_cross_product(total, rows[start : start + _RUN].astype(np.float64), upper=True)
    return np.asarray(total.diagonal() - before)


def rounds_alike(rows: Array, squares: Array) -> bool:
    """Return whether float32 rows often repeat a product, or have columns that copy one another.

    `squares` are the columns' sums of squares. A few rows are enough to tell.
    """
    some = _some_rows(rows)
    # Products may repeat where values do not, as in standardized features of two values.
    products = np.abs(some[:, 1:] * some[:, :-1])
    repeated = np.abs(products[1:] - products[:-1]) < _NEAR / _MANTISSA * products[1:]  # zeros do not round
    if 100 * np.count_nonzero(repeated) > repeated.size:
        return True
    # Multiples by a power of two round alike too, so only the mantissas are compared.
    order = np.argsort(np.frexp(squares)[0])
    some = some.take(order, axis=1)
    mantissas = some.view(np.int32) & _MANTISSA
    near = (np.abs(mantissas[:, 1:] - mantissas[:, :-1]) < _NEAR) & (some[:, 1:] != 0)
    return bool(near.sum(axis=0).max(initial=0) > len(some) // 3)


@lru_cache(maxsize=2)
def _dither(size: int) -> tuple[Array, Array]:
    """Return a fixed orthogonal matrix with no pattern in its entries, and a factor for each column."""
    random = np.random.default_rng(0)
    mixing = np.linalg.qr(random.standard_normal((_MIXED_ROWS, _MIXED_ROWS)))[0]
    return mixing.astype(np.float32), random.uniform(0.7, 1.4, size).astype(np.float32)


def add_careful_product(total: Array, rows: Array, work: Array) -> Array:
    """Add `rows.T @ rows` to the upper triangle of the float64 `total`, and return what its diagonal gained.

    The float32 rows are dithered, by an orthogonal mix and by a factor for each column that is then undone.
    With the short sums, this has a third of the rounding of a plain product of random values, and takes a
    quarter more time. `work` is a float32 array like `total`, which is zero before and after.
    """
    size = len(total)
    mixing, factors = _dither(size)
    inverse, gained = 1 / factors.astype(np.float64), np.zeros(size)
    buffer = np.empty((_RUN, size), np.float32)
    for first in range(0, len(rows), _SUMMED_ROWS):
        for start in range(first, min(first + _SUMMED_ROWS, len(rows)), _RUN):
            run = rows[start : start + _RUN]
            whole, groups = len(run) // _MIXED_ROWS * _MIXED_ROWS, (-1, _MIXED_ROWS, size)
            dithered = buffer[: len(run)]
            np.matmul(mixing, run[:whole].reshape(groups), out=dithered[:whole].reshape(groups))
            dithered[whole:] = run[whole:]
            dithered *= factors
            add_cross_product(work, dithered, upper=True)
        gained += work.diagonal()
        for start in range(0, size, _PANEL_ROWS):
            panel = np.s_[start : start + _PANEL_ROWS, start:]
            part = work[panel] * inverse[start:]
            part *= inverse[panel[0], None]
            total[panel] += part
            work[panel] = 0
    return gained * inverse**2


class Float32Rounding(NamedTuple):
    """What the errors on a scatter matrix's diagonal show of the rounding of all its entries.

    Attributes
    ----------
    diagonal : ndarray of shape (p,)
        The part of the scaled diagonal that came from float32 rows.
    relative : ndarray of shape (p,)
        An upper estimate of the relative rounding of each column's products.
    signed : ndarray of shape (p,)
        The relative error that was measured in each column.
    bias : float
        The size of the trace's error, in which random errors cancel.
    """

    diagonal: Array
    relative: Array
    signed: Array
    bias: float

    @classmethod
    def of(cls, diagonal: Array, error: Array, multiplier: Array) -> Float32Rounding:
        """Measure it from the unscaled diagonal and its error.

        One column's error may be small by chance, so each takes that of all the larger columns and of some
        smaller ones. The rest are left out, since nearly constant columns round worst and matter least.
        """
        order = np.argsort(-diagonal, kind="stable")[: np.count_nonzero(diagonal)]
        measured, counts = np.abs(error[order] / diagonal[order]), np.arange(1, len(order) + 1)
        # The fewer they are, the further their spread may be under the true one.
        spread = (3.5 + 8 / np.sqrt(counts)) * np.sqrt(np.cumsum(measured**2) / counts)
        worst, relative = np.maximum(np.maximum.accumulate(measured), spread), np.zeros(len(diagonal))
        relative[order] = worst[np.minimum(counts + _PEERS, len(order)) - 1]
        signed = np.divide(error, diagonal, out=np.zeros(len(diagonal)), where=diagonal > 0)
        return cls(diagonal * multiplier**2, relative, signed, abs(float(error @ multiplier**2)))

    def errors(self, values: Array, vectors: Array) -> Array:
        """Estimate from above how far each eigenvalue has moved, given the leading eigenvectors."""
        entries = self.relative * self.diagonal
        largest = entries.max()
        along, variance = np.full(len(values), largest), np.full(len(values), self.diagonal.max())
        along[: len(vectors)] = np.einsum("ij,ij,j->i", vectors, vectors, entries)
        variance[: len(vectors)] = np.einsum("ij,ij,j->i", vectors, vectors, self.diagonal)
        norm = largest + 2 * np.sqrt(values[0] * self.relative.max()) * np.sqrt(largest)
        second = np.minimum(_second_order(values, np.sqrt(along) * np.sqrt(largest)), norm)
        # A sum that holds an outlier drops small products, and then the other modes share all of the loss.
        rest = np.cumsum(values[::-1])[::-1]
        lost = self.bias * np.divide(values, rest, out=np.ones(len(values)), where=rest > 0)
        # Columns that copy one another share the error of their sums of squares, and so of their scales.
        shared = np.zeros(len(values))
        shared[: len(vectors)] = np.abs(np.einsum("ij,ij,j->i", vectors, vectors, self.signed))
        # The residuals were themselves rounded to float32 before they were multiplied.
        residuals = FLOAT32_EPSILON * (values + np.sqrt(values) * np.sqrt(variance) / 2)
        return np.asarray(2 * (np.maximum(along, shared * values) + lost) + second + residuals)


def _second_order(values: Array, coupling: Array) -> Array:
    """Sum each value's squared `coupling` over its gap to every other. No term exceeds the coupling."""
    total, offset, coupling = np.zeros(len(values)), 1, coupling + np.finfo(float).tiny
    while offset < len(values):  # the gap at each power of two stands for those up to the next
        gaps = values[:-offset] - values[offset:]
        for side in slice(-offset), slice(offset, None):
            total[side] += offset * coupling[side] * (coupling[side] / (gaps + coupling[side]))
        offset *= 2
    return total
