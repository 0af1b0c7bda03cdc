"""What the accumulators of `rows.T @ rows` share: their interface, and the eigenproblems they end in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from streampca.lapack import apply_tridiagonal_reflectors, svd
from streampca.typing import Array

EPSILON = float(np.finfo(np.float64).eps)
SINGLE_EPSILON = float(np.finfo(np.float32).eps)
COLUMNS_AT_ONCE = 8192
_TINY = 64  # sides up to which all the vectors cost less than the calls that pick some
_DISTINCT = 1e-7  # of the largest value: gaps at which inverse iteration needs no bisection first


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
    values, vectors = _all_at_once(matrix) if size <= _TINY else _through_tridiagonal(matrix)
    values = np.maximum(values[::-1], 0)
    errors = np.full(size, (16 + 2 * size**0.5) * EPSILON * values.item(0))
    return Decomposition(values, vectors, lambda _: errors)


def _converged(*results: Any) -> Any:
    """The results of a LAPACK wrapper, less its status."""
    if results[-1]:
        raise np.linalg.LinAlgError("the eigenvalues did not converge")
    return results[:-1]


def _all_at_once(matrix: Array) -> tuple[Array, Callable[[int], Array]]:
    values, columns = _converged(*lapack.dsyevd(matrix.T, overwrite_a=1))
    return values, lambda count: columns.T[::-1][:count].copy()


def _clustered_vectors(diagonal: Array, beside: Array, values: Array, count: int) -> Array:
    """Bisection tells which block of the matrix each value belongs to, and inverse iteration follows."""
    # Asked for by their indices, the values cannot be found where equal ones straddle the last index.
    margin = _DISTINCT * max(values[-1], 1)
    low, high = values[-count] - margin, values[-1] + margin
    found, near, blocks, splits = _converged(*lapack.dstebz(diagonal, beside, 1, low, high, 0, 0, 0.0, "B"))
    largest = np.sort(np.argsort(near[:found])[-count:])
    blocks[:count] = blocks[largest]
    (columns,) = _converged(*lapack.dstein(diagonal, beside, near[largest], blocks, splits))
    return np.asarray(columns[:, np.argsort(near[largest])])


def _tridiagonal_vectors(diagonal: Array, beside: Array, values: Array, count: int) -> Array:
    """Columns that end with those of the `count` largest values."""
    size = len(values)
    with suppress(np.linalg.LinAlgError):  # divide and conquer needs more memory, but copes with any cluster
        if count <= size // 8:  # inverse iteration slows down on many vectors that cluster
            return _clustered_vectors(diagonal, beside, values, count)
    return np.asarray(_converged(*lapack.dstevd(diagonal, beside))[1])


def _through_tridiagonal(matrix: Array) -> tuple[Array, Callable[[int], Array]]:
    """One reduction serves all the values and, later, only the vectors that are wanted."""
    size = len(matrix)
    unit = float(np.maximum.reduce(matrix.diagonal())) or 1.0
    matrix /= unit
    packed, diagonal, beside, tau, _ = lapack.dsytrd(matrix.T, lower=0, lwork=64 * size, overwrite_a=1)
    (values,) = _converged(*lapack.dsterf(diagonal, beside))

    def vectors(count: int) -> Array:
        if not count:
            return np.empty((0, size))
        rows = np.array(_tridiagonal_vectors(diagonal, beside, values, count).T[::-1][:count], order="C")
        apply_tridiagonal_reflectors(packed, tau, rows)
        return rows

    return values * unit, vectors


def singular_decomposition(factor: Array) -> Decomposition:
    """Of `factor.T @ factor`, without forming it: small values keep twice as many digits."""
    # LAPACK is quicker on the tall one of a matrix and its transpose.
    if len(factor) < factor.shape[1]:
        columns, singular, _ = svd(factor.T)
        rows = columns.T
    else:
        _, singular, rows = svd(factor)
    shift = 16 * EPSILON * singular[0]
    errors = (2 * singular + shift) * shift + 64 * EPSILON * singular**2
    return Decomposition(singular**2, lambda count: np.ascontiguousarray(rows[:count]), lambda _: errors)


def matmul_in_place(rows: Array, mixing: Array) -> Array:
    """`mixing @ rows` in the memory of `rows`."""
    for start in range(0, rows.shape[1], COLUMNS_AT_ONCE):
        rows[: len(mixing), start : start + COLUMNS_AT_ONCE] = (
            mixing @ rows[:, start : start + COLUMNS_AT_ONCE]
        )
    return rows[: len(mixing)]


def orthonormalize(rows: Array) -> Array:
    """Orthonormal rows, each spanning with those before it what the given ones did. May overwrite them."""
    norms = np.sqrt(np.vecdot(rows, rows))
    if len(rows) and norms.all():
        rows /= norms[:, None]
        overlap = rows @ rows.T
        if np.abs(overlap - np.eye(len(rows))).sum(axis=1).max() < 0.5:
            return np.ascontiguousarray(matmul_in_place(rows, np.linalg.inv(np.linalg.cholesky(overlap))))
    columns, triangle = scipy.linalg.qr(rows.T, mode="economic", overwrite_a=True, check_finite=False)
    columns *= np.where(triangle.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(columns.T)
