"""Two-sided bounds on the eigenvalues of an operator that is known on a basis Q.

Its Nyström approximation gives a lower bound on every eigenvalue. What that approximation misses is positive
semidefinite and orthogonal to Q, so adding its norm to the directions outside Q gives an upper bound.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.linalg.eigen import EPSILON, FLOAT32_EPSILON
from streampca.typing import Array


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
    missed : float
        An upper estimate of the norm of what the approximation lacks.
    exhausted : bool
        Whether the values add up to the total variance, so that none can have been missed.
    factor : ndarray of shape (2 m, m)
        The Nyström vectors times their root values, along the basis and then outside it.
    """

    ritz: Array
    values: Array
    weights: Array
    vectors: Array
    shift: float
    truncation: Array
    rounding: Array
    missed: float
    exhausted: bool
    factor: Array

    def beyond(self, rank: int) -> float:
        """Bound the norm of the operator less its first `rank` Nyström modes."""
        rest, size = self.factor[:, rank:], len(self.values)
        matrix = rest @ rest.T + np.diag(np.repeat([0, self.missed + self.shift], size))
        return float(np.linalg.eigvalsh(matrix)[-1])


def bounds_from(
    relation: Array, block: int, trace: float, noise: float, *, complete: bool, float32: bool
) -> Bounds:
    """Bound the eigenvalues of an operator with this `trace`, from the `relation` of a `LanczosBasis`.

    Each pass has multiplied `block` vectors, and those products have shown the relative rounding `noise`.
    A basis is `complete` if it spans the whole space.
    """
    used = len(relation)
    small = relation[:, :used]
    theta, ritz = np.linalg.eigh((small + small.T) / 2)
    theta, ritz = np.maximum(theta[::-1], 0), ritz.T[::-1]
    # Residuals are squared in the Ritz basis, where a dominant mode cannot drown the others.
    residuals = ritz @ relation[:, used:]
    outer = residuals @ residuals.T

    # The operator is symmetric, so the asymmetry that was measured is rounding.
    asymmetry = np.abs(ritz @ (small - small.T) @ ritz.T)
    floor = 16 * EPSILON * theta[0]
    near = np.abs(theta[:, None] - theta) <= 0.75 * np.maximum(theta[:, None], theta)
    rounding = floor + 4 * np.sqrt((asymmetry**2 * near).sum(axis=1)) + 2 * noise * theta
    rounding += float32 * (FLOAT32_EPSILON * theta + FLOAT32_EPSILON / 32 * np.sqrt(theta * theta[0]))
    shift = float(4 * asymmetry.max() + floor) or 1.0

    root = np.sqrt(theta + shift)
    values, mixing = np.linalg.eigh(np.diag(root**2) + (scaled := outer / root / root[:, None]))
    values, mixing = np.maximum(values[::-1] - shift, 0), mixing.T[::-1]
    weights = (mixing / root / np.sqrt(values + shift)[:, None]) @ ritz
    # Where the basis is still far from a mode, the Nyström value magnifies the rounding in it.
    share = (mixing / root) ** 2
    magnified = share @ rounding + 4 * np.sqrt(np.vecdot(share @ asymmetry**2, share))
    rounding = np.maximum(rounding, (values + shift) * magnified)
    rounding += float32 * 2 * FLOAT32_EPSILON * values * np.maximum(values / root**2 - 1, 0)

    # An eigenvalue that a block has missed is hardly larger than the last one that it holds.
    last = min(block, used) - 1
    unseen = max(trace - values.sum(), 0)
    missed = min(values[last] + np.sqrt(max(outer[last, last], 0)), unseen + rounding.sum())
    if complete:
        missed = unseen = 0.0
    strengths, directions = np.linalg.eigh(scaled)
    outside = directions * np.sqrt(np.maximum(strengths, 0))
    coupling = root[:, None] * outside
    beyond = np.diag(np.maximum(strengths, 0) + missed + shift)
    upper = np.linalg.eigvalsh(np.block([[np.diag(root**2), coupling], [coupling.T, beyond]]))[::-1] - shift
    return Bounds(
        ritz,
        values,
        weights,
        weights @ (relation + shift * np.eye(*relation.shape)),
        shift,
        np.maximum(upper[:used] - values, 0),
        rounding,
        float(missed),
        bool(unseen <= rounding.sum()),
        np.concatenate([(mixing * root).T, (mixing @ outside).T]),
    )
