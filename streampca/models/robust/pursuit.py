"""The mathematics of principal component pursuit: minimise ``|L|_* + penalty * |S|_1`` where ``L + S = M``.

The augmented Lagrangian method, with multiplier Y and step mu, needs to keep only one matrix besides M: the
iterate ``X = M - S + Y / mu``. L is X with its singular values lowered by the threshold ``1 / mu``, and the
next scaled multiplier ``Y / mu`` is ``X - L``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampca.block import Block, rows_at_a_time
from streampca.errors import AccuracyError
from streampca.linalg.eigen import EPSILON, singular_decomposition, symmetric_decomposition
from streampca.moments.product import ScatterProduct
from streampca.moments.scatter import ScatterMatrix
from streampca.typing import Array

_CACHE_VALUES = 1 << 15  # a sub-block of this size stays in the processor's cache, with its temporaries


def rows_in_cache(width: int) -> int:
    """Return the rows of a sub-block: enough for a quick product, and few enough to stay in the cache."""
    return rows_at_a_time(width, _CACHE_VALUES)


def step_growth(dual_residual: float | Array) -> Array:
    """Return the factor by which mu grows, which is near 1 while the relative dual residual is large.

    The usual fixed factor freezes the iterate at a split that adds up to M but may be far from the best one.
    """
    return np.asarray(1 + 0.005 / np.maximum(dual_residual, 0.005 / 0.6))


def update_iterate(
    values: Array, iterate: Array, low_rank: Array, ratio: float | Array, bound: float | Array
) -> tuple[Array, Array]:
    """Take one step of the method on some rows, and write the new X into `iterate`.

    Parameters
    ----------
    values, iterate, low_rank : ndarray of shape (n_rows, n_columns)
        M, X, and the L of that X.
    ratio : float or ndarray of shape (n_rows, 1)
        The new threshold over the old one.
    bound : float or ndarray of shape (n_rows, 1)
        The new threshold times the penalty.

    Returns
    -------
    residual : ndarray
        ``M - L - S``.
    multiplier : ndarray
        The new ``Y / mu``. Its magnitude is `bound` wherever S is not zero.
    """
    old_multiplier = iterate - low_rank
    old_multiplier *= ratio
    # Soft thresholding gives S. What it takes off is the new multiplier, so S itself is never formed.
    multiplier = values - low_rank
    multiplier += old_multiplier
    multiplier.clip(-bound, bound, out=multiplier)
    np.add(low_rank, multiplier, out=iterate)
    return np.subtract(multiplier, old_multiplier, out=old_multiplier), multiplier


class PartialSVD(NamedTuple):
    """A matrix's leading singular values, and a function that returns so many right vectors, as rows."""

    values: Array
    vectors: Callable[[int], Array]


@dataclass(eq=False)
class IterationSums:
    """What one iteration accumulates over the blocks.

    Attributes
    ----------
    scatter : ScatterMatrix or ScatterProduct
        ``X.T @ X`` for the new iterate, or its product with a basis.
    residual_squares, multiplier_squares : float
        The sums of squares of what `update_iterate` returns.
    """

    scatter: ScatterMatrix | ScatterProduct
    residual_squares: float = 0.0
    multiplier_squares: float = 0.0

    def merge(self, other: IterationSums) -> IterationSums:
        """Return the sums over the blocks of both."""
        return IterationSums(
            self.scatter.merge(other.scatter),  # type: ignore[arg-type]  # one pass makes only one kind
            self.residual_squares + other.residual_squares,
            self.multiplier_squares + other.multiplier_squares,
        )

    def svd(self) -> PartialSVD:
        """Decompose the new iterate. The sums are overwritten."""
        if isinstance(self.scatter, ScatterMatrix):
            decomposition = symmetric_decomposition(self.scatter.total)
            return PartialSVD(np.sqrt(decomposition.values), decomposition.vectors)
        # One step of subspace iteration, in Nyström's form. The shift keeps rounding out of the divisor.
        basis, image = self.scatter.vectors, self.scatter.image
        shift = EPSILON * np.sqrt(basis.shape[1]) * self.scatter.energy.max() or 1e-300
        image += shift * basis
        ritz_values, rotation = np.linalg.eigh(image @ basis.T)
        decomposition = singular_decomposition((rotation / np.sqrt(np.maximum(ritz_values, shift))).T @ image)
        return PartialSVD(np.sqrt(np.maximum(decomposition.values - shift, 0)), decomposition.vectors)


@dataclass(frozen=True, eq=False)
class PursuitStep:
    """One iteration on a block, which also accumulates what the next partial SVD needs.

    Attributes
    ----------
    basis : ndarray or None
        Orthonormal rows, by which to multiply the new ``X.T @ X``. None forms that whole matrix.
    vectors, shrinkage : ndarray or None
        L is ``X @ vectors.T * shrinkage @ vectors``. None leaves the iterate as it is.
    ratio, bound : float
        As for `update_iterate`.
    """

    basis: Array | None
    vectors: Array | None = None
    shrinkage: Array | None = None
    ratio: float = 1.0
    bound: float = 0.0

    def __call__(self, sums: IterationSums | None, block: Block, iterate: Array) -> IterationSums:
        """Update a block's iterate in place, and add it to the sums."""
        values, width = block.values, iterate.shape[1]
        sums = sums or IterationSums(
            ScatterMatrix.empty(width) if self.basis is None else ScatterProduct.of(self.basis)
        )
        if self.vectors is not None:
            scores, n_rows = iterate @ self.vectors.T * self.shrinkage, rows_in_cache(width)
            for start in range(0, len(values), n_rows):
                rows = slice(start, start + n_rows)
                residual, multiplier = update_iterate(
                    values[rows], iterate[rows], scores[rows] @ self.vectors, self.ratio, self.bound
                )
                sums.residual_squares += float(np.vdot(residual, residual))
                sums.multiplier_squares += float(np.vdot(multiplier, multiplier))
        sums.scatter.add(iterate)
        return sums


def _row_norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows)))


@dataclass(frozen=True, eq=False)
class RowSplitter:
    """Splits each sample by itself into its two parts, given the SVD of the fitted low-rank part.

    The scores c of a sample m minimise ``sum(c**2 / singular_values) / 2 + penalty * |m - c @ vectors|_1``.
    For the fitted samples these are the conditions of the whole problem's optimum, so its answer comes back.

    Attributes
    ----------
    vectors : ndarray of shape (k, p)
        The right singular vectors of L.
    singular_values : ndarray of shape (k,)
        Those of L.
    penalty : float
        The weight of the sparse part.
    typical_norm : float
        The norm of a typical row of L.
    tol : float
        The residual at which a row is done, relative to the larger of its own low-rank norm and that.
    max_iter : int
        The iterations after which `split` raises AccuracyError.
    """

    vectors: Array
    singular_values: Array
    penalty: float
    typical_norm: float
    tol: float
    max_iter: int

    def split(self, values: Array) -> tuple[Array, Array]:
        """Return the scores, and a mask of where the sparse part is not zero."""
        scores, outliers = np.zeros((len(values), len(self.vectors))), values != 0
        if not scores.size:
            return scores, outliers
        # Each row has a threshold of its own, and leaves the iteration once it has converged.
        typical_value = self.typical_norm / np.sqrt(values.shape[1])
        iterate = values.clip(-typical_value, typical_value)
        active: Array = np.arange(len(values))
        threshold: Array = np.full((len(values), 1), typical_value / self.penalty)
        ratio: Array = np.ones((len(values), 1))
        for _ in range(self.max_iter):
            estimate = iterate @ self.vectors.T * (self.singular_values / (self.singular_values + threshold))
            threshold *= ratio
            bound = self.penalty * threshold
            residual, multiplier = update_iterate(values, iterate, estimate @ self.vectors, ratio, bound)
            error = _row_norms(residual)
            ratio = 1 / step_growth(error / (_row_norms(multiplier) + 1e-300))[:, None]
            if (done := error <= self.tol * np.maximum(_row_norms(estimate), self.typical_norm)).any():
                scores[active[done]] = estimate[done]
                outliers[active[done]] = np.abs(multiplier[done]) == bound[done]
                if done.all():
                    return scores, outliers
                active, values, iterate, threshold, ratio = (
                    array[~done] for array in (active, values, iterate, threshold, ratio)
                )
        raise AccuracyError(
            f"{len(active)} samples were not split to tol={self.tol:g} in {self.max_iter} iterations: "
            "raise `max_iter` or `tol`"
        )

    def scores(self, values: Array) -> Array:
        """Return the scores alone."""
        return self.split(values)[0]
