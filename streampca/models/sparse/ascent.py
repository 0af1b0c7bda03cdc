"""Raising the adjusted variance of modes that keep their numbers of loadings, by truncated power steps.

The elastic net picks features that predict the principal scores, and so avoids correlated ones, though those
add most to a mode's variance. It may then hold less than simple thresholding does: the principal axes, cut
down to their largest loadings. A step here is kept only if it adds variance, which makes that a lower bound.
"""

from __future__ import annotations

import numpy as np

from streampca.models.sparse.alternation import Operator, SparseModes, Sparsity, adjusted_variances, largest
from streampca.typing import Array

_SHORTEST_STEP = 2.0**-10  # as a share of the power method's
_ROUNDING = 1e-12  # variances that differ by less than this share are equal
_JITTER = 1e-10  # lets the scores' covariance be factorised where a mode repeats an earlier one


def truncated(vectors: Array, like: Array) -> Array:
    """Keep as many of each row's largest entries as its row of `like` has nonzero, at unit length."""
    result = np.zeros(vectors.shape)
    for row, vector, count in zip(result, vectors, np.count_nonzero(like, axis=1), strict=True):
        sizes = np.abs(vector)
        # Copies of a feature differ only by rounding, which must not choose between them.
        kept, _ = largest((sizes / sizes.max()).astype(np.float32), count)
        row[kept] = vector[kept]
    return np.asarray(result / np.linalg.norm(result, axis=1, keepdims=True))


def total_adjusted_variance(covariance: Operator, loadings: Array) -> float:
    """Return the sum of the modes' adjusted variances."""
    return float(adjusted_variances(loadings, covariance(loadings)).sum())


def ascend_if_needed(
    covariance: Operator, modes: SparseModes, thresholded: Array, sparsity: Sparsity
) -> SparseModes:
    """Return modes that hold at least the variance of `thresholded`: `modes` itself, if it does."""
    floor = (1 - _ROUNDING) * total_adjusted_variance(covariance, thresholded)
    if total_adjusted_variance(covariance, modes.loadings) >= floor:
        return modes
    modes = ascend(covariance, modes, sparsity)
    if total_adjusted_variance(covariance, modes.loadings) >= floor:
        return modes
    return ascend(covariance, modes._replace(loadings=thresholded), sparsity)


def ascend(covariance: Operator, modes: SparseModes, sparsity: Sparsity) -> SparseModes:
    """Take steps that add variance, until none does or they change no mode's by more than `tol` of it."""
    loadings, steps, length = modes.loadings, 0, 1.0
    images = covariance(loadings)
    variances, direction = adjusted_variances(loadings, images), _power_step(loadings, images)
    while length >= _SHORTEST_STEP and steps < sparsity.max_iter:
        trial = truncated(loadings + length * direction, loadings)
        images = covariance(trial)
        gains = adjusted_variances(trial, images) - variances
        if not gains.sum() > _ROUNDING * variances.sum():
            length /= 2
            continue
        loadings, variances, steps = trial, variances + gains, steps + 1
        if (np.abs(gains) <= sparsity.tol * variances).all():
            break
        direction, length = _power_step(loadings, images), min(2 * length, 1.0)
    return modes._replace(loadings=loadings, steps=modes.steps + steps)


def _power_step(loadings: Array, images: Array) -> Array:
    """Return the gradient of the summed adjusted variance, along each mode's unit sphere.

    Each row is divided by twice its mode's variance. For one mode, that is a step of the power method.
    """
    gram = loadings @ images.T
    lower = np.linalg.cholesky(gram + _JITTER * np.diag(gram.diagonal()))
    # This takes scores to what is left of them once those of the earlier modes are regressed out.
    residuals = np.linalg.inv(lower / lower.diagonal())
    return np.asarray((residuals.T @ residuals / lower.diagonal()[:, None] ** 2) @ images - loadings)
