"""The frozen result of a fit, whichever solver or stream made it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.typing import Array

_AT_ONCE = 1 << 17  # values whose temporaries stay in the cache


@dataclass(frozen=True, eq=False)
class Eigensystem:
    """Eigenvalues and eigenvectors of the covariance of the preprocessed, unmasked features.

    Attributes:
        values: (m,) every known eigenvalue, descending. Exact solvers know all min(n, p).
        errors: (m,) an upper estimate of each value's relative error.
        vectors: (k, p) the kept eigenvectors, one a row, with k <= m.
        feature_variance: (p,) each feature's variance after scaling and weighting.
        n_samples: the number of samples, or the sum of their weights.
        n_effective: the number of equally weighted samples that would be as informative.
        n_regressors: the degrees of freedom spent on mean, climatology and trend.
        ddof: variances were divided by `n_samples - ddof`.
        tail_sum: the sum of the eigenvalues that are not in `values`.
        tail_squares: the sum of their squares, as estimated by a truncated solver.
        standardized: whether each varying feature was scaled to unit variance.
    """

    values: Array
    errors: Array
    vectors: Array
    feature_variance: Array
    n_samples: float
    n_effective: float
    n_regressors: int = 1
    ddof: float = 1
    tail_sum: float = 0.0
    tail_squares: float = 0.0
    standardized: bool = False

    @property
    def n_modes(self) -> int:
        return len(self.vectors)

    @property
    def n_features(self) -> int:
        return len(self.feature_variance)

    @property
    def n_varying(self) -> int:
        return int(np.count_nonzero(self.feature_variance))

    @property
    def total_variance(self) -> float:
        return float(self.feature_variance.sum())

    @property
    def complete(self) -> bool:
        """Whether `values` holds every non-zero eigenvalue."""
        return self.tail_sum == 0

    def changed(self, **fields: Any) -> Eigensystem:
        """Return a copy with the given fields replaced."""
        return replace(self, **fields)

    def discarded(self, k: int) -> tuple[float, float]:
        """The sum, and the sum of squares, of all eigenvalues after the first `k`."""
        rest = self.values[k:]
        return float(rest.sum()) + self.tail_sum, float(rest @ rest) + self.tail_squares


def orientation(vectors: Array) -> Array:
    """The sign for each row that makes its largest entry positive (the first, among near-ties)."""
    step = max(1, _AT_ONCE // max(1, vectors.shape[1]))
    if not vectors.size:
        return np.ones(len(vectors))
    if len(vectors) > step:
        return np.concatenate([orientation(vectors[at : at + step]) for at in range(0, len(vectors), step)])
    sizes = np.abs(vectors)
    first = (sizes >= (1 - 1e-4) * np.maximum.reduce(sizes, axis=1, keepdims=True)).argmax(axis=1)
    return np.asarray(np.copysign(1, vectors[np.arange(len(vectors)), first]))
