"""What the accumulators of `rows.T @ rows` share: their interface, and the eigenproblems they end in."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from streampca.eigensystem import Array
from streampca.lapack import apply_tridiagonal_reflectors

EPSILON = float(np.finfo(np.float64).eps)
SINGLE_EPSILON = float(np.finfo(np.float32).eps)


class Accumulator(Protocol):
    def add(self, rows: Array, squares: Array | None = None) -> None:
        """Take rows, which it may keep. `squares` are their columns' sums of squares, where known."""

    def merge(self, other: Self) -> Self:
        """A new state; neither is changed."""

    def rescale(self, factor: float) -> None:
        """As if every row so far had been multiplied by `factor`."""


class Decomposition(NamedTuple):
    """Eigenvalues, descending, with vectors and errors on demand.

    Attributes:
        vectors: the first so many eigenvectors, one a row.
        errors: given some leading eigenvectors, upper estimates of all the values' absolute errors.
        tail_squares: the sum of squares of the eigenvalues that are missing from `values`; None if none is.
    """

    values: Array
    vectors: Callable[[int], Array]
    errors: Callable[[Array], Array]
    tail_squares: float | None = None


def symmetric_decomposition(matrix: Array) -> Decomposition:
    """Of the lower triangle of a C-ordered positive semidefinite matrix, which is overwritten."""
    size = len(matrix)
    values, vectors = _all_at_once(matrix) if size <= 256 else _through_tridiagonal(matrix)
    values = np.maximum(values[::-1], 0)
    error = (16 + 2 * np.sqrt(size)) * EPSILON * values[0]
    return Decomposition(values, vectors, lambda _: np.full(size, error))


def _all_at_once(matrix: Array) -> tuple[Array, Callable[[int], Array]]:
    values, columns = np.linalg.eigh(matrix)
    return values, lambda count: columns.T[::-1][:count].copy()


def _through_tridiagonal(matrix: Array) -> tuple[Array, Callable[[int], Array]]:
    """One reduction serves all the values and, later, only the vectors that are wanted."""
    size = len(matrix)
    unit = float(matrix.diagonal().max()) or 1.0
    matrix /= unit
    packed, diagonal, beside, tau, _ = lapack.dsytrd(matrix.T, lower=0, lwork=64 * size, overwrite_a=1)

    def vectors(count: int) -> Array:
        if not count:
            return np.empty((0, size))
        # Inverse iteration is quickest for a few vectors, but slows down on many that cluster.
        few = {"select": "i", "select_range": (size - count, size - 1)} if count <= size // 8 else {}
        driver = "stebz" if few else "stevd"
        columns = scipy.linalg.eigh_tridiagonal(diagonal, beside, lapack_driver=driver, **few)[1]
        rows = np.ascontiguousarray(columns.T[::-1][:count])
        apply_tridiagonal_reflectors(packed, tau, rows)
        return rows

    return scipy.linalg.eigvalsh_tridiagonal(diagonal, beside, lapack_driver="sterf") * unit, vectors


def singular_decomposition(factor: Array) -> Decomposition:
    """Of `factor.T @ factor`, without forming it: small values keep twice as many digits."""
    # LAPACK is quicker on the tall one of a matrix and its transpose.
    if len(factor) < factor.shape[1]:
        columns, singular, _ = np.linalg.svd(factor.T, full_matrices=False)
        rows = columns.T
    else:
        _, singular, rows = np.linalg.svd(factor, full_matrices=False)
    shift = 16 * EPSILON * singular[0]
    errors = (2 * singular + shift) * shift + 64 * EPSILON * singular**2
    return Decomposition(singular**2, lambda count: np.ascontiguousarray(rows[:count]), lambda _: errors)


def orthonormalize(rows: Array) -> Array:
    """Orthonormal rows, each spanning with those before it what the given ones did. May overwrite them."""
    norms = np.sqrt(np.vecdot(rows, rows))
    if len(rows) and norms.all():
        rows /= norms[:, None]
        overlap = rows @ rows.T
        if np.abs(overlap - np.eye(len(rows))).sum(axis=1).max() < 0.5:
            return np.asarray(np.linalg.inv(np.linalg.cholesky(overlap)) @ rows)
    columns, triangle = scipy.linalg.qr(rows.T, mode="economic", overwrite_a=True, check_finite=False)
    columns *= np.where(triangle.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(columns.T)
