"""The Gaussian model `anomaly = offset + scores @ loadings + noise`, seen through data with gaps.

The offset is treated as the loading of one more score, which is always 1 and comes first.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streampca.linalg.blas import subtract_product
from streampca.models.probabilistic.batched import (
    add_outer,
    cross_products,
    inverse_roots,
    packed_rows,
    packed_size,
    upper,
)
from streampca.typing import Array

_CACHED_VALUES = 1 << 18
_FEWEST_ROWS = 64  # for which a product is still worth its reading of the loadings


def tile_rows(features: int, modes: int) -> int:
    return max(_FEWEST_ROWS, _CACHED_VALUES // max(features, 2 * (modes + 1) ** 2))


def row_bytes(features: int, modes: int) -> int:
    """What one row of a tile takes while it is worked on."""
    return 34 * features + 40 * (modes + 1) ** 2


class Observed(NamedTuple):
    """Anomalies with 0 in the gaps, and 1 or 0 for whether each is present; None where all are."""

    values: Array
    present: Array | None

    @classmethod
    def of(cls, anomalies: Array) -> Observed:
        """Overwrites `anomalies`, whose gaps are NaN."""
        found = anomalies == anomalies
        if found.all():
            return cls(anomalies, None)
        present = found.astype(np.float64)
        # Unlike a masked assignment, these two have no branch to mispredict.
        np.fmax(anomalies, np.finfo(np.float64).min, out=anomalies)
        anomalies *= present
        return cls(anomalies, present)

    def total(self, per_feature: Array) -> Array:
        """Each row's sum over the features that it has."""
        if self.present is None:
            return np.full(len(self.values), per_feature.sum())
        return np.asarray(self.present @ per_feature)


class Posterior(NamedTuple):
    """What some rows say of their scores.

    Attributes:
        scores: (1 + k, rows) ones, then the means.
        roots: (k, k, rows or 1), with `root.T @ root` as the covariance.
        log_density: (rows,) of the values that are present, less the term that only counts them.
    """

    scores: Array
    roots: Array
    log_density: Array

    def moments(self) -> Array:
        """The expected outer products of `scores`, packed."""
        size, count = self.scores.shape
        packed = np.zeros((packed_size(size), count))
        cross_products(self.roots, packed[size:, : self.roots.shape[2]], triangular=True)
        if self.roots.shape[2] == 1:
            packed[:, 1:] = packed[:, :1]
        return add_outer(packed, self.scores)


@dataclass(frozen=True, eq=False)
class Latent:
    """Attributes:
    loadings: (1 + k, p) the offset, then the loadings.
    noise: the variance that is left in each feature.
    moments: each feature's expected outer product of `loadings`, packed. None where they are certain.
    """

    loadings: Array
    noise: float
    moments: Array | None = None

    @property
    def log_peak(self) -> float:
        """What each value that is present adds to a log-density."""
        return float(-np.log(2 * np.pi * self.noise) / 2)

    @cached_property
    def _all_moments(self) -> Array:
        if self.moments is None:
            return np.asarray((self.loadings @ self.loadings.T)[upper(len(self.loadings))][:, None])
        return np.asarray(self.moments.sum(axis=1, keepdims=True))

    def _present_moments(self, present: Array | None) -> Array:
        if present is None:
            return self._all_moments.copy()
        if self.moments is not None:
            return np.asarray(self.moments @ present.T)
        return np.concatenate(
            [(self.loadings[row:] * one) @ present.T for row, one in enumerate(self.loadings)]
        )

    def posterior(self, observed: Observed) -> Posterior:
        size, values = len(self.loadings), observed.values
        moments, projections = self._present_moments(observed.present), self.loadings @ values.T
        precision = moments[size:]
        precision /= self.noise
        precision[[span.start for span in packed_rows(size - 1)]] += 1
        roots, log_volume = inverse_roots(precision)
        whitened = np.einsum("abn,bn->an", roots, (projections[1:] - moments[1:size]) / self.noise)
        scores = np.ones((size, len(values)))
        np.einsum("abn,an->bn", roots, whitened, out=scores[1:])
        squares = (np.vecdot(values, values) - 2 * projections[0] + moments[0]) / self.noise
        return Posterior(
            scores, roots, (np.einsum("an,an->n", whitened, whitened) - squares - log_volume) / 2
        )

    def variance(self, posterior: Posterior, predicted: Array) -> Array:
        """(rows, p) of a value that is not seen, around its prediction."""
        size = len(self.loadings)
        products = posterior.moments()
        products *= np.where(np.equal(*upper(size)), 1, 2)[:, None]
        if self.moments is not None:
            expected = products.T @ self.moments
        else:
            expected = np.zeros(predicted.shape)
            for row, span in enumerate(packed_rows(size)):
                subtract_product(expected, -products[span].T, self.loadings[row:] * self.loadings[row])
        expected -= predicted**2
        return np.asarray(np.maximum(expected, 0, out=expected) + self.noise)


@dataclass(eq=False)
class Expectations:
    """The sums of one E step.

    Attributes:
        normal: for each feature, the scores' packed moments over the samples that have it.
        right: (1 + k, p) the scores times the anomalies.
        overall: the scores' packed moments over all the samples that have any value.
    """

    normal: Array
    right: Array
    overall: Array
    log_density: float = 0.0

    @classmethod
    def empty(cls, latent: Latent) -> Expectations:
        size, features = latent.loadings.shape
        return cls(
            np.zeros((packed_size(size), features)), np.zeros((size, features)), np.zeros(packed_size(size))
        )

    def add(self, latent: Latent, observed: Observed, weights: Array | None) -> None:
        posterior = latent.posterior(observed)
        counted = np.ones(len(observed.values)) if weights is None else weights
        if observed.present is not None:
            counted = counted * (observed.total(np.ones(observed.values.shape[1])) > 0)
        moments = posterior.moments()
        total = moments @ counted
        if observed.present is None:
            self.normal += total[:, None]
        else:
            moments *= -counted
            subtract_product(self.normal, moments, observed.present)
        subtract_product(self.right, posterior.scores * -counted, observed.values)
        self.overall += total
        self.log_density += float(posterior.log_density @ counted)

    def merge(self, other: Expectations) -> Expectations:
        return Expectations(
            self.normal + other.normal,
            self.right + other.right,
            self.overall + other.overall,
            self.log_density + other.log_density,
        )
