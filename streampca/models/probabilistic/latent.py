"""The Gaussian model `anomaly = offset + scores @ loadings + noise`, and the posterior of its scores.

The offset is treated as the loading of one more score, which is always 1 and comes first. There are k other
scores, and p features.

Where there are gaps, every sample and every feature has a small symmetric matrix of its own. LAPACK would
take those one call at a time. Here they are stored packed: each is a column that holds its upper triangle,
row after row. With the batch as the last axis, each step of a factorisation is one long NumPy loop.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from math import isqrt
from typing import NamedTuple

import numpy as np

from streampca.linalg.blas import subtract_product
from streampca.preprocess import Preprocessor
from streampca.typing import Array

_CACHE_VALUES = 1 << 18  # an array of this size stays in the processor's cache
_MIN_ROWS = 64  # with fewer, a product spends its time on reading the loadings


# Batches of packed symmetric matrices


def packed_size(size: int) -> int:
    """Count the entries in the upper triangle of a (size, size) matrix."""
    return size * (size + 1) // 2


@cache
def _packed_rows(size: int) -> tuple[slice, ...]:
    """Return where each row of the upper triangle lies in a packed matrix."""
    return tuple(slice(*pair) for pair in pairwise(accumulate(range(size, 0, -1), initial=0)))


@cache
def _upper_indices(size: int) -> tuple[Array, Array]:
    rows, columns = np.triu_indices(size)
    return rows, columns


def pack(matrix: Array) -> Array:
    """Return the upper triangle of one symmetric matrix, as a vector."""
    return np.asarray(matrix[_upper_indices(len(matrix))])


def unpack(packed: Array) -> Array:
    """Return the symmetric matrix whose upper triangle is the vector `packed`."""
    size = isqrt(2 * len(packed))
    matrix = np.empty((size, size))
    matrix[_upper_indices(size)] = matrix.T[_upper_indices(size)] = packed
    return matrix


def add_outer(packed: Array, vectors: Array) -> Array:
    """Add to each packed matrix, in place, the outer product of its column of `vectors` with itself."""
    for row, span in enumerate(_packed_rows(len(vectors))):
        packed[span] += vectors[row:] * vectors[row]
    return packed


def inverse_cholesky(packed: Array) -> tuple[Array, Array]:
    """Factorise a batch of positive definite matrices.

    Returns
    -------
    roots : ndarray of shape (size, size, batch)
        The inverses of the lower Cholesky factors, so that `root.T @ root` is the inverse of the matrix.
    log_determinants : ndarray of shape (batch,)
        Those of the matrices.
    """
    size, batch = isqrt(2 * len(packed)), packed.shape[1]
    lower, inverse = np.empty((size, size, batch)), np.zeros((size, size, batch))
    for row, span in enumerate(_packed_rows(size)):
        column = packed[span] - np.einsum("abn,bn->an", lower[row:, :row], lower[row, :row])
        # Rounding must not take a pivot to zero.
        inverse[row, row] = scale = 1 / np.sqrt(np.maximum(column[0], 1e-15 * packed[span.start]))
        np.multiply(column, scale, out=lower[row:, row])
        np.einsum("an,abn->bn", lower[row, :row] * -scale, inverse[:row, :row], out=inverse[row, :row])
    return inverse, -2 * np.log(inverse.diagonal()).sum(axis=1)


def cross_products(roots: Array, out: Array, *, triangular: bool) -> None:
    """Write `root.T @ root` into `out`, packed, for each of a batch that may be lower `triangular`."""
    for row, span in enumerate(_packed_rows(len(roots))):
        nonzero = roots[row:] if triangular else roots
        np.einsum("cn,cbn->bn", nonzero[:, row], nonzero[:, row:], out=out[span])


# The model


def sub_block_rows(n_features: int, n_modes: int) -> int:
    """Return the number of rows whose posterior is best computed at a time."""
    return max(_MIN_ROWS, _CACHE_VALUES // max(n_features, 2 * (n_modes + 1) ** 2))


def row_bytes(n_features: int, n_modes: int) -> int:
    """Return the bytes of temporaries that each of those rows needs."""
    return 34 * n_features + 40 * (n_modes + 1) ** 2


def modelled(pre: Preprocessor) -> Preprocessor:
    """Return the preprocessor of only the features in the model: those whose multiplier is not zero."""
    if (kept := pre.multiplier > 0).all():
        return pre
    names = ("columns", "origin", "coefficients", "mean", "scale", "multiplier")
    return replace(pre, **{name: getattr(pre, name)[..., kept] for name in names})


class Observed(NamedTuple):
    """Some rows of anomalies, in a form that lets matrix products skip their gaps.

    Attributes
    ----------
    values : ndarray of shape (rows, p)
        The anomalies, with 0 in the gaps.
    present : ndarray of shape (rows, p), or None
        1.0 where there is a value, and 0.0 in the gaps. None if there are no gaps.
    """

    values: Array
    present: Array | None

    @classmethod
    def of(cls, anomalies: Array) -> Observed:
        """Convert anomalies whose gaps are NaN, overwriting them."""
        is_number = anomalies == anomalies
        if is_number.all():
            return cls(anomalies, None)
        present = is_number.astype(np.float64)
        # Unlike a masked assignment, these two have no branch to mispredict.
        np.fmax(anomalies, np.finfo(np.float64).min, out=anomalies)
        anomalies *= present
        return cls(anomalies, present)

    def total(self, per_feature: Array) -> Array:
        """Sum `per_feature`, for each row, over the features that it has."""
        if self.present is None:
            return np.full(len(self.values), per_feature.sum())
        return np.asarray(self.present @ per_feature)


class Posterior(NamedTuple):
    """The Gaussian posterior of the scores of some rows.

    Attributes
    ----------
    scores : ndarray of shape (1 + k, rows)
        Ones, and then the means.
    roots : ndarray of shape (k, k, rows) or (k, k, 1)
        Each covariance is `root.T @ root`. Rows with no gaps may all share one.
    log_density : ndarray of shape (rows,)
        That of each row's values, without `LatentModel.log_normalizer` for each of them.
    """

    scores: Array
    roots: Array
    log_density: Array

    def moments(self) -> Array:
        """Return the expected outer product of each row's `scores`, packed."""
        size, n_rows = self.scores.shape
        packed = np.zeros((packed_size(size), n_rows))
        cross_products(self.roots, packed[size:, : self.roots.shape[2]], triangular=True)
        if self.roots.shape[2] == 1:
            packed[:, 1:] = packed[:, :1]
        return add_outer(packed, self.scores)


@dataclass(frozen=True, eq=False)
class LatentModel:
    """The parameters of the model, from which the scores of any rows are inferred.

    Attributes
    ----------
    loadings : ndarray of shape (1 + k, p)
        The offset, and then the loadings. Under the prior, their posterior means.
    noise : float
        The variance of the noise in each feature.
    moments : ndarray or None
        Under the prior, the expected outer product of each feature's `loadings`, packed.
    """

    loadings: Array
    noise: float
    moments: Array | None = None

    @property
    def log_normalizer(self) -> float:
        """The constant that each value that is present adds to a log-density."""
        return float(-np.log(2 * np.pi * self.noise) / 2)

    @cached_property
    def _total_moments(self) -> Array:
        if self.moments is None:
            return pack(self.loadings @ self.loadings.T)[:, None]
        return np.asarray(self.moments.sum(axis=1, keepdims=True))

    def _present_moments(self, present: Array | None) -> Array:
        """Sum the loadings' packed outer products, for each row, over the features that it has."""
        if present is None:
            return self._total_moments.copy()
        if self.moments is not None:
            return np.asarray(self.moments @ present.T)
        loadings = self.loadings
        return np.concatenate([(loadings[row:] * loadings[row]) @ present.T for row in range(len(loadings))])

    def posterior(self, observed: Observed) -> Posterior:
        """Infer the scores of some rows from the values that they have."""
        size, values = len(self.loadings), observed.values
        moments, projections = self._present_moments(observed.present), self.loadings @ values.T
        # The first `size` packed entries involve the offset. The rest are the packed (k, k) matrix.
        precision = moments[size:]
        precision /= self.noise
        precision[[span.start for span in _packed_rows(size - 1)]] += 1
        roots, log_determinants = inverse_cholesky(precision)
        whitened = np.einsum("abn,bn->an", roots, (projections[1:] - moments[1:size]) / self.noise)
        scores = np.ones((size, len(values)))
        np.einsum("abn,an->bn", roots, whitened, out=scores[1:])
        squares = (np.vecdot(values, values) - 2 * projections[0] + moments[0]) / self.noise
        log_density = (np.einsum("an,an->n", whitened, whitened) - squares - log_determinants) / 2
        return Posterior(scores, roots, log_density)

    def predictive_variance(self, posterior: Posterior) -> Array:
        """Return the (rows, p) variance that each value would have about its prediction, were it a gap."""
        size, predicted = len(self.loadings), posterior.scores.T @ self.loadings
        products = posterior.moments()
        products *= pack(2 - np.eye(size))[:, None]  # an entry off the diagonal stands for two
        if self.moments is not None:
            variance = products.T @ self.moments
        else:
            variance = np.zeros(predicted.shape)
            for row, span in enumerate(_packed_rows(size)):
                subtract_product(variance, -products[span].T, self.loadings[row:] * self.loadings[row])
        variance -= predicted**2
        return np.asarray(np.maximum(variance, 0, out=variance) + self.noise)


@dataclass(frozen=True, eq=False)
class FittedLatentModel:
    """A latent model as a fit leaves it, over the `modelled` features.

    Attributes
    ----------
    latent : LatentModel
        The parameters. The offset is zero, as it has been moved into the mean.
    rotation : ndarray of shape (k, k)
        Takes the scores of `latent` to those along the principal axes.
    history : ndarray
        The objective after each step of EM that was kept.
    """

    latent: LatentModel
    rotation: Array
    history: Array
