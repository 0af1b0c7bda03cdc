"""How the control limits of T² and Q change for a sample that is scored on only some of its features.

Its Q covers fewer residuals, and so is smaller. Its scores carry the error of least squares, so its T² is
larger. Each statistic is taken as a scaled chi-squared variable with the right mean and variance (Box's
approximation), and its limit moves as that variable's quantile does.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from streampca.eigensystem import Eigensystem
from streampca.stats.control import precisions
from streampca.typing import Array

_SINGULAR = 1e-9


@dataclass(frozen=True, eq=False)
class GapLimits:
    """Gives the factors by which gaps multiply the limits at the rate `alpha`.

    A model knows each feature's residual variance, but not the residuals' correlations. So the factors are
    exact for equal, independent noise, and otherwise go by the mean variance of the features in question.

    Attributes
    ----------
    terms : ndarray of shape (p, 2)
        Each feature's residual variance, and 1 if it varies.
    precisions : ndarray of shape (k,)
        What T² multiplies the squared scores by.
    unevenness : float
        The inverse of Q's degrees of freedom, less what it would be for equal noise.
    """

    terms: Array
    precisions: Array
    unevenness: float
    alpha: float

    @classmethod
    def of(cls, system: Eigensystem, alpha: float) -> GapLimits:
        """Prepare the factors for a model."""
        k, variance = system.n_modes, system.feature_variance
        explained = np.einsum("k,kp,kp->p", system.values[:k], system.vectors, system.vectors)
        total, squares = system.discarded(k)
        unevenness = max(squares / total**2 - 1 / max(system.n_varying - k, 1), 0) if total**2 else 0.0
        terms = np.column_stack([np.maximum(variance - explained, 0), variance > 0])
        return cls(terms, precisions(system), unevenness, alpha)

    def factors(self, lacking: Array, gram: Array) -> Array:
        """Return (rows, 2) factors for T² and Q. That of Q is NaN where no residual is left.

        `lacking` holds the sums of `terms` over each row's gaps, and `gram` the modes' products there.
        """
        (variance, count), (lost, gaps), k = self.terms.sum(axis=0), lacking.T, len(self.precisions)
        if (dof := count - k) < 1 or not variance:
            return np.ones((len(lacking), 2))
        # A feature's residual has the variance of its noise, times its share that lies outside the modes.
        outside, left = gaps - np.trace(gram, axis1=1, axis2=2), np.maximum(dof - gaps, 0)
        noise_lacking = lost / np.maximum(outside, _SINGULAR)
        noise_present = np.maximum(variance - lost, 0) / np.maximum(dof - outside, _SINGULAR)
        q_dof = 1 / (1 / np.where(left > 0, left, np.nan) + self.unevenness)
        q = self._quantile(left * noise_present, q_dof)
        q /= self._quantile(variance, 1 / (1 / dof + self.unevenness))

        # The scores' errors have the covariance noise * (G⁻¹ - I), with G the normal matrix. They come from
        # the features that are lacking if those are few, and from those that are present if those are.
        noise = noise_present + left / dof * (noise_lacking - noise_present)
        shares, axes = np.linalg.eigh(np.eye(k) - gram)
        excess = np.divide(1 - shares, shares, out=np.zeros_like(shares), where=shares > _SINGULAR)
        axes *= np.sqrt(self.precisions)[:, None]
        covariance = np.eye(k) + (axes * (noise[:, None] * excess)[:, None]) @ axes.swapaxes(1, 2)
        mean, squares = np.trace(covariance, axis1=1, axis2=2), np.square(covariance).sum(axis=(1, 2))
        return np.column_stack([self._quantile(mean, mean**2 / squares) / self._quantile(k, k), q])

    def _quantile(self, mean: Array | float, dof: Array | float) -> Array:
        return np.asarray(mean * chdtri(dof, self.alpha) / dof)
