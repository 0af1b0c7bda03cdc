"""Serial correlation: how many independent samples a persistent series is worth.

A series is taken to be red noise: samples that are d steps apart have the correlation rho**d. Each sample's
place in time is its *tick*. Ticks of consecutive samples differ by 1, and those of different ensemble members
by so much that they are independent.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dtbtrs

from streampca.block import as_slice
from streampca.typing import Array

# The values of rho that are tabulated, as their inverse hyperbolic tangents.
_GRID = np.arange(-8, 19) / 5
_RHO = np.tanh(_GRID)


def consecutive_pairs(ticks: Array) -> tuple[Array, Array]:
    """Return the positions of the earlier and of the later sample of each consecutive pair."""
    order = np.argsort(ticks, kind="stable")
    linked = np.diff(ticks[order]) == 1
    return order[:-1][linked], order[1:][linked]


def lag_one(differences: Array, pairs: Array | int, squares: Array, count: Array | int) -> Array:
    """Estimate rho from the summed squares of a series' anomalies, and of their consecutive differences."""
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = 1 - differences / pairs / (2 * squares / count)
    return np.asarray(np.clip(np.where(np.isfinite(estimate), estimate, 0), -1, 1))


def _inner(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", first, second))


class _Correlation:
    """The correlation matrix R of red noise at some ticks."""

    def __init__(self, ticks: Array) -> None:
        order = np.argsort(ticks, kind="stable")
        self.order, self.back = as_slice(order), as_slice(np.argsort(order))
        self.steps, self.which = np.unique(np.diff(ticks[order]), return_inverse=True)

    def _band(self, rho: float) -> Array:
        """The bidiagonal matrix whose inverse is the lower triangle of R, less its diagonal of ones."""
        band = np.zeros((2, len(self.which) + 1), order="F")
        band[1, :-1] = (-(rho**self.steps))[self.which]
        return band

    def times(self, rho: float, series: Array) -> Array:
        """Return ``R @ series``."""
        band, series = self._band(rho), series[self.order]
        past, future = (dtbtrs(band, series, "L", way, "U")[0] for way in "NT")
        return np.asarray((past + future - series)[self.back])

    def squares(self, rho: float) -> float:
        """Return the sum of the squares of R."""
        ones = np.ones((len(self.which) + 1, 1))
        return float(2 * dtbtrs(self._band(rho**2), ones, "L", "N", "U")[0].sum() - len(ones))


@dataclass(frozen=True, eq=False)
class RedNoise:
    """What becomes of red noise at some times once regressors are removed, for each tabulated rho.

    The noise's squared correlation with an index has the mean
    ``inflation / (count - rank * absorbed + 2 * coupling)``, to second order.

    Attributes
    ----------
    count, pairs, rank : int
        The numbers of samples, of consecutive pairs and of regressors.
    estimate : ndarray of shape (n_rho,)
        What `lag_one` makes of the expected sums: less than rho, as regressors take the slowest variations.
    absorbed : ndarray of shape (n_rho,)
        The variance that a regressor removes, relative to what it would from white noise.
    inflation : ndarray of shape (n_indices, n_rho)
        The variance of the noise's product with each index, relative to that for white noise.
    coupling : ndarray of shape (n_indices, n_rho)
        How much more than usual the noise's own variance is, where that product is large.
    """

    count: int
    pairs: int
    rank: int
    estimate: Array
    absorbed: Array
    inflation: Array
    coupling: Array

    @classmethod
    def of(
        cls, ticks: Array, regressors: Array, shares: Array, indices: Array, remove: Callable[[Array], Array]
    ) -> RedNoise:
        """Tabulate for orthonormal regressors, each of which stands for `shares` of them.

        `remove` takes all the regressors out of some series, as it has out of the indices.
        """
        matrix, (earlier, later), count = _Correlation(ticks), consecutive_pairs(ticks), len(ticks)
        earlier_rows, later_rows = as_slice(earlier), as_slice(later)
        indices = np.asfortranarray(indices / np.linalg.norm(indices, axis=0))
        regressors = np.asfortranarray(regressors)
        changes = regressors[later_rows] - regressors[earlier_rows]
        absorbed, lost = np.empty((2, len(_RHO)))
        inflation, coupling = np.empty((2, indices.shape[1], len(_RHO)))
        for at, rho in enumerate(_RHO):
            product = matrix.times(rho, regressors)
            absorbed[at] = _inner(regressors, product) @ shares
            lost[at] = _inner(changes, product[later_rows] - product[earlier_rows]) @ shares
            if indices.size:
                usual = (matrix.squares(rho) - _inner(product, product) @ shares) / (count - absorbed[at])
                product = remove(matrix.times(rho, indices))
                inflation[:, at] = _inner(indices, product)
                coupling[:, at] = _inner(product, product) / inflation[:, at] - usual
        pairs, rank = len(later), round(shares.sum())
        estimate = lag_one(2 * pairs * (1 - _RHO) - lost, pairs, count - absorbed, count)
        return cls(count, pairs, rank, np.maximum.accumulate(estimate), absorbed / rank, inflation, coupling)

    def unbiased(self, estimate: Array, count: Array | int, rank: Array | int) -> Array:
        """Correct estimates of rho, from series that have only `count` samples and `rank` regressors."""
        bias = np.interp(estimate, self.estimate, self.estimate - _RHO) * (self.pairs > 0)
        return np.asarray(
            np.clip(estimate - bias * (rank / count) / (self.rank / self.count), _RHO[0], _RHO[-1])
        )

    def effective_size(self, estimate: Array, count: Array, pairs: Array, rank: Array) -> Array:
        """Return the number of independent samples whose correlation with each index would vary as much.

        The arguments describe each series, which may lack some samples. The result is (n_indices, n_series).
        """
        at = np.arctanh(self.unbiased(estimate, count, rank))
        # Scattered gaps part the neighbours, while a record that is merely shorter keeps them.
        kept = np.minimum(pairs / count / (max(self.pairs, 1) / self.count), 1)

        def factor(table: Array) -> Array:
            return np.asarray(1 + kept * np.expm1(np.interp(at, _GRID, np.log(table))))

        left = count - rank * factor(self.absorbed)
        sizes = [
            (left + 2 * kept * np.interp(at, _GRID, coupling)) / factor(inflation)
            for inflation, coupling in zip(self.inflation, self.coupling, strict=True)
        ]
        return np.asarray(1 + np.clip(sizes, 0, count - rank))


def independent_share(series: Array, ticks: Array) -> Array:
    """Return, for each column, the share of its samples that count as independent in its variance.

    For a long record with no gaps that is (1 - rho²) / (1 + rho²).
    """
    (earlier, later), count = consecutive_pairs(ticks), len(ticks)
    noise = RedNoise.of(ticks, np.full((count, 1), count**-0.5), np.ones(1), series[:, :0], np.asarray)
    matrix, shares = _Correlation(ticks), []
    for column in series.T:
        anomalies = column - column.mean(dtype=float)
        changes = anomalies[later] - anomalies[earlier]
        rho = noise.unbiased(lag_one(changes @ changes, len(later), anomalies @ anomalies, count), count, 1)
        shares.append(count / matrix.squares(float(rho)))
    return np.minimum(shares, 1)
