"""The eigenvalues and eigenvectors that a fit ends in, whichever solver or stream made them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.typing import Array

_BLOCK_VALUES = 1 << 17  # keeps the temporaries of `orientation` small
_NEAR_TIE = 1e-4  # entries this close in relative size count as equal, so that rounding flips no sign


@dataclass(frozen=True, eq=False)
class Eigensystem:
    """Eigenvalues and eigenvectors of the covariance of the preprocessed, unmasked features.

    A fitted model has one as ``eigensystem_``. In the shapes below, p is the number of unmasked
    features, m the number of known eigenvalues, and k <= m the number of modes that were kept.

    Attributes
    ----------
    values : ndarray of shape (m,)
        Every known eigenvalue, in descending order. Exact solvers know all min(n, p) of n samples.
    errors : ndarray of shape (m,)
        An upper estimate of each eigenvalue's relative error.
    vectors : ndarray of shape (k, p)
        The kept eigenvectors, one in each row.
    feature_variance : ndarray of shape (p,)
        Each feature's variance, after scaling and weighting.
    n_samples : float
        The number of samples, or the sum of their weights.
    n_effective : float
        The number of equally weighted samples that would be as informative.
    n_regressors : int
        The degrees of freedom spent on the mean, climatology and trend.
    ddof : float
        Sums of squares were divided by ``n_samples - ddof``.
    tail_sum : float
        The sum of the eigenvalues that are not in `values`.
    tail_squares : float
        The sum of their squares, as estimated by a truncated solver.
    standardized : bool
        Whether each varying feature was scaled to unit variance.

    See Also
    --------
    streampca.PCA : The model that computes one from data.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.array([[3.0, 0.0], [-3.0, 0.0], [0.0, 1.0], [0.0, -1.0], [0.0, 0.0]])
    >>> system = sp.PCA(1).fit(data).eigensystem_
    >>> system.values.round(6)
    array([4.5, 0.5])
    >>> system.vectors.shape
    (1, 2)
    >>> round(system.total_variance, 6), system.complete
    (5.0, True)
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
        """The number of kept eigenvectors, k."""
        return len(self.vectors)

    @property
    def n_features(self) -> int:
        """The number of unmasked features, p."""
        return len(self.feature_variance)

    @property
    def n_varying(self) -> int:
        """The number of features whose variance is not zero."""
        return int(np.count_nonzero(self.feature_variance))

    @property
    def total_variance(self) -> float:
        """The sum of the features' variances, which is that of all eigenvalues, known or not."""
        return float(self.feature_variance.sum())

    @property
    def complete(self) -> bool:
        """Whether `values` holds every non-zero eigenvalue."""
        return self.tail_sum == 0

    def discarded(self, k: int) -> tuple[float, float]:
        """Sum the eigenvalues that keeping `k` modes leaves out, the unknown ones included.

        Parameters
        ----------
        k : int
            The number of leading modes to keep, at most ``len(values)``.

        Returns
        -------
        total : float
            The sum of the other eigenvalues.
        squares : float
            The sum of their squares. It is an estimate unless the eigensystem is `complete`.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.array([[3.0, 0.0], [-3.0, 0.0], [0.0, 1.0], [0.0, -1.0], [0.0, 0.0]])
        >>> np.round(sp.PCA(1).fit(data).eigensystem_.discarded(1), 6)
        array([0.5 , 0.25])
        """
        rest = self.values[k:]
        return float(rest.sum()) + self.tail_sum, float(rest @ rest) + self.tail_squares


def orientation(vectors: Array) -> Array:
    """Return the sign for each row that makes its largest entry positive (the first, among near-ties).

    For complex rows it is the factor of unit size that makes that entry real and positive.
    """
    if not vectors.size:
        return np.ones(len(vectors))
    signs, step = [], max(1, _BLOCK_VALUES // vectors.shape[1])
    for start in range(0, len(vectors), step):
        block = vectors[start : start + step]
        sizes = np.abs(block)
        first = (sizes >= (1 - _NEAR_TIE) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
        largest = block[np.arange(len(block)), first]
        signs.append(np.exp(-1j * np.angle(largest)) if np.iscomplexobj(block) else np.copysign(1, largest))
    return np.concatenate(signs)
