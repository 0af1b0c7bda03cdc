"""Two-sided bounds on the eigenvalues of an operator that is known on a basis Q.

Its Nyström approximation gives a lower bound on every eigenvalue. What that approximation misses is positive
semidefinite and orthogonal to Q, so adding its norm to the directions outside Q gives an upper bound.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.linalg.eigen import EPSILON, FLOAT32_EPSILON
from streampca.solvers.lanczos import LanczosBasis, RitzPairs
from streampca.typing import Array

_EARLY_MARGIN = 1.5  # on what two blocks have missed, as their last value is still far too low
SETTLED = 1e-3  # a Ritz vector's residual over its value, below which no larger value is still emerging
_PRODUCT_ROUNDING = 16  # times the precision: the rounding in a product, over its length
_EXTRA_MODES = 12  # on which the data may be projected too, to open a gap below the wanted ones


@dataclass(frozen=True, eq=False)
class Bounds:
    """The Nyström approximation from a basis of m vectors, and the errors of its eigenvalues.

    Attributes
    ----------
    ritz : ndarray of shape (m, m)
        The Ritz vectors as combinations of the basis, by falling value.
    values : ndarray of shape (m,)
        The Nyström eigenvalues, which are lower bounds.
    weights : ndarray of shape (m, m)
        The Nyström vectors, as combinations of the images plus `shift` times the basis.
    vectors : ndarray of shape (m, m + r)
        The same as combinations of the basis and of the r vectors that span its residuals.
    shift : float
        Added to the operator to keep rounding out of the divisors.
    truncation, rounding : ndarray of shape (m,)
        The two parts of each lower bound's error.
    product_rounding : ndarray of shape (m,)
        An upper estimate of the length of the rounding in each mode's product, in any direction.
    missed : float
        An upper estimate of the norm of what the approximation lacks.
    exhausted : bool
        Whether the values add up to the total variance, so that none can have been missed.
    factor : ndarray of shape (m + r, m)
        The Nyström vectors times their root values, along the basis and then outside it.
    """

    ritz: Array
    values: Array
    weights: Array
    vectors: Array
    shift: float
    truncation: Array
    rounding: Array
    product_rounding: Array
    missed: float
    exhausted: bool
    factor: Array

    def only_rounding_is_left(self, count: int, tol: float) -> bool:
        """Return whether more passes would do little for the errors of the first `count` values."""
        return bool((self.truncation <= np.maximum(tol * self.values / 4, self.rounding.sum()))[:count].all())

    def after_projection(self, known: int) -> Array:
        """Bound the errors of the Ritz values that a projection of the data on some modes would give.

        Those are the first `known` and a few more, as many as there are errors. The rounding of the products
        has only tilted them, which changes their Ritz values by its square, over the gap to the other modes.
        """
        errors = self.truncation + self.rounding
        others = (self.values + errors)[known : known + _EXTRA_MODES + 1]
        if not len(others):
            return errors
        count = known + int(others.argmin())
        values, gaps = self.values[:count], self.values[:count] - others.min()
        tilt = np.divide(
            self.product_rounding[:count], np.sqrt(np.abs(gaps)), np.full(count, np.inf), where=gaps > 0
        )
        own = FLOAT32_EPSILON * (2 * values + np.sqrt(values * values[0]) / 8)  # of the anomalies
        return np.asarray(own + np.minimum((np.sqrt(self.truncation[:count]) + tilt) ** 2, errors[:count]))

    def beyond(self, rank: int) -> float:
        """Bound the norm of the operator less its first `rank` Nyström modes."""
        rest, size = self.factor[:, rank:], len(self.values)
        matrix = rest @ rest.T + np.diag(np.repeat([0, self.missed + self.shift], [size, len(rest) - size]))
        return max(float(np.linalg.eigvalsh(matrix)[-1]), self.missed + self.shift)


def _upper_bounds(root: Array, outside: Array, missed: float) -> Array:
    """Return the leading eigenvalues of a Nyström approximation with `missed` added outside its basis.

    `root` has the roots of the Ritz values, and `outside` the residuals over those.
    """
    coupling, beyond = root[:, None] * outside, outside.T @ outside + missed * np.eye(outside.shape[1])
    values = np.linalg.eigvalsh(np.block([[np.diag(root**2), coupling], [coupling.T, beyond]]))
    return np.asarray(np.maximum(values[::-1][: len(root)], missed))


def bounds_from(
    basis: LanczosBasis, pairs: RitzPairs, block: int, trace: float, noise: float, *, float32: bool
) -> Bounds:
    """Bound the eigenvalues of an operator with this `trace`, from the relation of a basis.

    The first pass has multiplied `block` vectors, and the products have shown the relative rounding `noise`.
    """
    relation, used, complete = basis.relation, basis.used, basis.used == basis.size
    small, (theta, ritz, residuals) = relation[:, :used], pairs
    # Residuals are squared in the Ritz basis, where a dominant mode cannot drown the others.
    outer = residuals @ residuals.T

    # The operator is symmetric, so the asymmetry that was measured is rounding.
    asymmetry = np.abs(ritz @ (small - small.T) @ ritz.T)
    floor = 16 * EPSILON * theta[0]
    near = np.abs(theta[:, None] - theta) <= 0.75 * np.maximum(theta[:, None], theta)
    rounding = floor + 4 * np.sqrt((asymmetry**2 * near).sum(axis=1)) + 2 * noise * theta
    rounding += float32 * (FLOAT32_EPSILON * theta + FLOAT32_EPSILON / 32 * np.sqrt(theta * theta[0]))
    # A product is rounded in proportion to its own length, and an isolated mode has no asymmetry to show it.
    lengths = basis.condition * np.sqrt(ritz**2 @ np.vecdot(relation, relation))
    precision = FLOAT32_EPSILON if float32 else EPSILON
    rounding += 4 * precision * lengths / basis.size**0.5 / near.sum(axis=1)
    # Each restart rounds the vectors again, and hides the asymmetry that would show it.
    rounding += basis.restarts**0.5 * (floor + float32 * FLOAT32_EPSILON / 4 * theta)
    shift = float(4 * asymmetry.max() + floor) or 1.0

    root = np.sqrt(theta + shift)
    values, mixing = np.linalg.eigh(np.diag(root**2) + outer / root / root[:, None])
    values, mixing = np.maximum(values[::-1] - shift, 0), mixing.T[::-1]
    weights = (mixing / root / np.sqrt(values + shift)[:, None]) @ ritz
    # Where the basis is still far from a mode, the Nyström value magnifies the rounding in it.
    share = (mixing / root) ** 2
    magnified = share @ rounding + 4 * np.sqrt(np.vecdot(share @ asymmetry**2, share))
    rounding = np.maximum(rounding, (values + shift) * magnified)
    rounding += float32 * 2 * FLOAT32_EPSILON * values * np.maximum(values / root**2 - 1, 0)

    # An eigenvalue that a block has missed is hardly larger than the last one that it holds.
    held, unseen = min(block, used), 0.0 if complete else max(trace - values.sum(), 0)
    residual, exhausted = np.sqrt(max(outer[held - 1, held - 1], 0)), bool(unseen <= rounding.sum())
    ceiling, missed = values[held - 1] + residual, 0.0 if complete else unseen + rounding.sum()
    # A single block may lack far more than its last value, so only the trace can certify it.
    if used > block or not exhausted:
        early = block < used <= 2 * block and not basis.restarts
        missed = min(missed, ceiling * (_EARLY_MARGIN if early else 1))
    upper = _upper_bounds(root, outside := residuals / root[:, None], missed + shift)
    if residual < SETTLED * values[held - 1]:
        # In a flat spectrum the later vectors never converge, and would keep the bounds apart for good.
        leading = _upper_bounds(root[:held], outside[:held], ceiling + shift)
        upper[:held] = np.minimum(upper[:held], leading)
    return Bounds(
        ritz,
        values,
        weights,
        weights @ (relation + shift * np.eye(*relation.shape)),
        shift,
        np.maximum(upper - shift - values, 0),
        rounding,
        rounding + _PRODUCT_ROUNDING * precision * lengths,
        float(missed),
        exhausted,
        np.concatenate([(mixing * root).T, (mixing @ outside).T]),
    )
