"""Eigenvalues and eigenvectors of cross-product matrices, with bounds on their rounding errors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from streampca.linalg.blas import apply_tridiagonal_reflectors, matmul_in_place
from streampca.typing import Array

EPSILON = float(np.finfo(np.float64).eps)
FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
ZERO_SHARE = 1e-26  # of the largest eigenvalue: a smaller one is rounding, even in an SVD
_SMALL_SIDE = 64  # up to which all the eigenvectors cost no more than the calls that select some
_BISECTION_MARGIN = 1e-7  # of the largest eigenvalue


class Decomposition(NamedTuple):
    """The eigenvalues of a positive semidefinite (p, p) matrix, with vectors and errors on demand.

    The number of vectors to keep may depend on the values, so they are computed later.

    Attributes
    ----------
    values : ndarray of shape (m,)
        The known eigenvalues, in descending order.
    vectors : callable
        Given k, returns the first k eigenvectors as an array of shape (k, p).
    errors : callable
        Given some leading eigenvectors, returns upper estimates of the absolute errors of all m values.
    tail_squares : float or None
        The sum of squares of the eigenvalues that are missing from `values`; None if none is.
    """

    values: Array
    vectors: Callable[[int], Array]
    errors: Callable[[Array], Array]
    tail_squares: float | None = None


def symmetric_decomposition(matrix: Array) -> Decomposition:
    """Decompose a positive semidefinite matrix, given as a C-ordered lower triangle that is overwritten.

    Every eigenvalue has the same absolute error, a small multiple of `EPSILON` times the largest.
    """
    size = len(matrix)
    ascending, vectors = _full_eigh(matrix) if size <= _SMALL_SIDE else _tridiagonal_eigh(matrix)
    values = np.maximum(ascending[::-1], 0)
    errors = np.full(size, symmetric_rounding(size) * values[0])
    return Decomposition(values, vectors, lambda _: errors)


def symmetric_rounding(size: int) -> float:
    """Return the rounding error of a factorization of a symmetric matrix, relative to its norm."""
    return float((16 + 2 * size**0.5) * EPSILON)


def _checked(results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the results of a LAPACK wrapper without their status, or raise if that reports a failure."""
    if results[-1]:
        raise np.linalg.LinAlgError("the eigenvalues did not converge")
    return results[:-1]


def _full_eigh(matrix: Array) -> tuple[Array, Callable[[int], Array]]:
    """Return the ascending eigenvalues, and a function that copies the leading eigenvectors."""
    values, columns = _checked(lapack.dsyevd(matrix.T, overwrite_a=1))
    return values, lambda count: columns.T[::-1][:count].copy()


def _tridiagonal_eigh(matrix: Array) -> tuple[Array, Callable[[int], Array]]:
    """Return the ascending eigenvalues, and a function that computes the leading eigenvectors.

    Most of the cost is the reduction to tridiagonal form. `scipy.linalg.eigh` would do it twice: once for
    all the values, and again for a subset of the vectors.
    """
    size = len(matrix)
    unit = float(matrix.diagonal().max()) or 1.0
    matrix /= unit
    packed, diagonal, off_diagonal, tau, _ = lapack.dsytrd(matrix.T, lower=0, lwork=64 * size, overwrite_a=1)
    (values,) = _checked(lapack.dsterf(diagonal, off_diagonal))

    def vectors(count: int) -> Array:
        if not count:
            return np.empty((0, size))
        rows = np.array(_tridiagonal_vectors(diagonal, off_diagonal, values, count).T[::-1], order="C")
        apply_tridiagonal_reflectors(packed, tau, rows)
        return rows

    return values * unit, vectors


def _tridiagonal_vectors(diagonal: Array, off_diagonal: Array, values: Array, count: int) -> Array:
    """Return the eigenvectors of the last `count` of the ascending `values`, as columns in that order."""
    if count <= len(values) // 8:  # inverse iteration slows down on many vectors that cluster
        with suppress(np.linalg.LinAlgError):
            return _inverse_iteration(diagonal, off_diagonal, values, count)
    # Divide and conquer needs more memory, but copes with any cluster.
    _, columns = _checked(lapack.dstevd(diagonal, off_diagonal))
    return np.asarray(columns[:, -count:])


def _inverse_iteration(diagonal: Array, off_diagonal: Array, values: Array, count: int) -> Array:
    """Find a few eigenvectors, once bisection has told which diagonal block each value belongs to."""
    # The values are selected by range: by index, LAPACK fails where equal ones straddle the last index.
    margin = _BISECTION_MARGIN * max(values[-1], 1)
    low, high = values[-count] - margin, values[-1] + margin
    found, near, blocks, splits = _checked(
        lapack.dstebz(diagonal, off_diagonal, 1, low, high, 0, 0, 0.0, "B")
    )
    largest = np.sort(np.argsort(near[:found])[-count:])
    blocks[:count] = blocks[largest]
    (columns,) = _checked(lapack.dstein(diagonal, off_diagonal, near[largest], blocks, splits))
    return np.asarray(columns[:, np.argsort(near[largest])])


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the thin SVD, by divide and conquer, or by QR iteration where close values defeat that."""
    try:
        left, singular, right = np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:
        left, singular, right = scipy.linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")
    return left, singular, right


def singular_decomposition(factor: Array) -> Decomposition:
    """Decompose `factor.T @ factor` without forming it, so that small values keep twice as many digits."""
    # LAPACK is twice as quick on a tall matrix as on its transpose.
    if len(factor) < factor.shape[1]:
        columns, singular, _ = svd(factor.T)
        rows = columns.T
    else:
        _, singular, rows = svd(factor)
    shift = 16 * EPSILON * singular[0]
    errors = (2 * singular + shift) * shift + 64 * EPSILON * singular**2
    return Decomposition(singular**2, lambda count: np.ascontiguousarray(rows[:count]), lambda _: errors)


def orthonormalize(rows: Array) -> Array:
    """Return the orthonormal rows that Gram-Schmidt would make of `rows`, which may be overwritten.

    Rows that are nearly orthogonal already take Cholesky QR, which is several times quicker than
    Householder QR and, for them, as accurate.
    """
    norms = np.sqrt(np.vecdot(rows, rows))
    if len(rows) and norms.all():
        rows /= norms[:, None]
        overlap = rows @ rows.T
        if np.abs(overlap - np.eye(len(rows))).sum(axis=1).max() < 0.5:
            return np.ascontiguousarray(matmul_in_place(rows, np.linalg.inv(np.linalg.cholesky(overlap))))
    columns, triangle = scipy.linalg.qr(rows.T, mode="economic", overwrite_a=True, check_finite=False)
    columns *= np.where(triangle.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(columns.T)
