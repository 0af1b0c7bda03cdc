"""Many small symmetric matrices at once, each a column of its packed upper triangle.

LAPACK takes such matrices one call at a time. With the batch as the last axis, each step is one long loop.
"""

from __future__ import annotations

from functools import cache
from itertools import accumulate, pairwise
from math import isqrt

import numpy as np

from streampca.typing import Array


def packed_size(size: int) -> int:
    return size * (size + 1) // 2


@cache
def packed_rows(size: int) -> tuple[slice, ...]:
    """Where each row of the upper triangle lies."""
    return tuple(slice(*pair) for pair in pairwise(accumulate(range(size, 0, -1), initial=0)))


@cache
def upper(size: int) -> tuple[Array, Array]:
    rows, columns = np.triu_indices(size)
    return rows, columns


def unpacked(packed: Array) -> Array:
    """One matrix, whole."""
    size = isqrt(2 * len(packed))
    matrix = np.empty((size, size))
    matrix[upper(size)] = matrix.T[upper(size)] = packed
    return matrix


def add_outer(packed: Array, vectors: Array) -> Array:
    """Add each column's outer product with itself, in place."""
    for row, span in enumerate(packed_rows(len(vectors))):
        packed[span] += vectors[row:] * vectors[row]
    return packed


def inverse_roots(packed: Array) -> tuple[Array, Array]:
    """(size, size, batch) inverses of the lower Cholesky factors, and the matrices' log-determinants."""
    size, batch = isqrt(2 * len(packed)), packed.shape[1]
    lower, inverse = np.empty((size, size, batch)), np.zeros((size, size, batch))
    for row, span in enumerate(packed_rows(size)):
        column = packed[span] - np.einsum("abn,bn->an", lower[row:, :row], lower[row, :row])
        # Rounding must not take a pivot to zero.
        inverse[row, row] = scale = 1 / np.sqrt(np.maximum(column[0], 1e-15 * packed[span.start]))
        np.multiply(column, scale, out=lower[row:, row])
        np.einsum("an,abn->bn", lower[row, :row] * -scale, inverse[:row, :row], out=inverse[row, :row])
    return inverse, -2 * np.log(inverse.diagonal()).sum(axis=1)


def cross_products(roots: Array, out: Array, *, triangular: bool) -> None:
    """Each `root.T @ root`, packed."""
    for row, span in enumerate(packed_rows(len(roots))):
        used = roots[row * triangular :]
        np.einsum("cn,cbn->bn", used[:, row], used[:, row:], out=out[span])
