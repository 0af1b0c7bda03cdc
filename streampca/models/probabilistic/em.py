"""Expectation-maximisation (EM) for probabilistic PCA, with one pass over the data for each iteration.

With a prior on the loadings it is variational (Ilin and Raiko, 2010): each feature's loadings have a Gaussian
posterior. Two things reduce the number of passes. The scores are whitened at each step (parameter expansion),
and steps are extrapolated by Anderson's method, which is undone where it lowers the objective.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streampca.errors import AccuracyError
from streampca.linalg.blas import subtract_product
from streampca.linalg.eigen import EPSILON
from streampca.models.probabilistic.latent import (
    LatentModel,
    Observed,
    add_outer,
    cross_products,
    inverse_cholesky,
    pack,
    packed_size,
    unpack,
)
from streampca.typing import Array

MIN_NOISE = 1e-12  # as a share of the mean variance: what float64 sums of squares still resolve
_ANDERSON_DEPTH = 6  # the steps that an extrapolation draws on
_BATCH_VALUES = 1 << 17  # in the matrices that the M step factorises at a time


class ObservedTotals(NamedTuple):
    """The total weight of the values that are present, and their weighted sum of squares."""

    weight: float
    squares: float

    @property
    def min_noise(self) -> float:
        """The floor of the noise variance."""
        return MIN_NOISE * self.squares / self.weight


@dataclass(frozen=True, eq=False)
class Estimate:
    """The parameters at one step of EM.

    Attributes
    ----------
    loadings : ndarray of shape (1 + k, p)
        The offset, and then the loadings.
    noise : float
        The variance of the noise.
    covariances : ndarray or None
        The posterior covariance of each feature's `loadings`, packed. None at the start, and with no prior.
    entropy : float
        Half the sum of those covariances' log-determinants.
    last_prior : ndarray of shape (k, k), or None
        The prior covariance under which they were found.
    """

    loadings: Array
    noise: float
    covariances: Array | None = None
    entropy: float = 0.0
    last_prior: Array | None = None

    def latent(self) -> LatentModel:
        """Return the model that the E step uses."""
        if self.covariances is None:
            return LatentModel(self.loadings, self.noise)
        return LatentModel(self.loadings, self.noise, add_outer(self.covariances.copy(), self.loadings))

    def em_prior(self) -> Array:
        """Return the prior covariance of a feature's loadings that maximises the objective."""
        moments = self.loadings @ self.loadings.T
        if self.covariances is not None:
            moments += unpack(self.covariances.sum(axis=1))
        prior = moments[1:, 1:] / self.loadings.shape[1]
        return np.asarray(prior + 8 * EPSILON * (prior.trace() + self.noise) * np.eye(len(prior)))

    def mackay_prior(self) -> Array:
        """Return MacKay's update of the prior covariance.

        It has the fixed points of `em_prior`, and shrinks a needless mode geometrically. But it may lower the
        objective.
        """
        if self.covariances is None or self.last_prior is None:
            return self.em_prior()
        values, axes = np.linalg.eigh(self.em_prior())
        covariance = unpack(self.covariances.mean(axis=1))[1:, 1:]
        posterior, prior = (np.vecdot(axes.T @ matrix, axes.T) for matrix in (covariance, self.last_prior))
        updated = (values - posterior) / np.maximum(1 - posterior / prior, 1e-9)
        floor = np.maximum(values / 10, np.minimum(values, MIN_NOISE * values[-1]))
        return np.asarray((axes * np.clip(updated, floor, 10 * values)) @ axes.T)

    def eigenvalues(self) -> Array:
        """Return the k leading eigenvalues of the model's covariance."""
        return np.linalg.eigvalsh(self.loadings[1:] @ self.loadings[1:].T)[::-1] + self.noise

    def divergence(self) -> float:
        """Return the KL divergence of the loadings' posterior from the prior, plus a constant."""
        if self.covariances is None:
            return 0.0
        return float(self.loadings.shape[1] * np.linalg.slogdet(self.em_prior())[1] / 2 - self.entropy)


@dataclass(eq=False)
class Expectations:
    """The sums of an E step: the normal equations of each feature's regression on the scores.

    Attributes
    ----------
    normal : ndarray of shape (packed_size(1 + k), p)
        For each feature, the scores' packed second moments over the samples that have it.
    right : ndarray of shape (1 + k, p)
        The right-hand sides: the scores times the anomalies.
    overall : ndarray of shape (packed_size(1 + k),)
        The scores' packed second moments over all the samples that have any value.
    log_density : float
        The sum of `Posterior.log_density`.
    """

    normal: Array
    right: Array
    overall: Array
    log_density: float = 0.0

    @classmethod
    def empty(cls, latent: LatentModel) -> Expectations:
        """Return the sums of no samples."""
        size, n_features = latent.loadings.shape
        packed = packed_size(size)
        return cls(np.zeros((packed, n_features)), np.zeros((size, n_features)), np.zeros(packed))

    def add(self, latent: LatentModel, observed: Observed, weights: Array | None) -> None:
        """Infer the scores of some rows, and add them to the sums."""
        posterior = latent.posterior(observed)
        weights = np.ones(len(observed.values)) if weights is None else weights
        if observed.present is not None:
            weights = weights * (observed.total(np.ones(observed.values.shape[1])) > 0)
        moments = posterior.moments()
        total = moments @ weights
        if observed.present is None:
            self.normal += total[:, None]
        else:
            moments *= -weights
            subtract_product(self.normal, moments, observed.present)
        subtract_product(self.right, posterior.scores * -weights, observed.values)
        self.overall += total
        self.log_density += float(posterior.log_density @ weights)

    def merge(self, other: Expectations) -> Expectations:
        """Return the sums over the samples of both."""
        return Expectations(
            self.normal + other.normal,
            self.right + other.right,
            self.overall + other.overall,
            self.log_density + other.log_density,
        )


def _parameter_expansion(overall: Array) -> Array:
    """Return the matrix that takes offset and loadings to those of scores with mean 0 and covariance I."""
    moments = unpack(overall / overall[0])
    mean = moments[0, 1:]
    values, vectors = np.linalg.eigh(moments[1:, 1:] - np.outer(mean, mean))
    matrix = np.eye(len(moments))
    matrix[0, 1:] = mean
    matrix[1:, 1:] = (vectors * np.sqrt(np.maximum(values, EPSILON))) @ vectors.T
    return matrix


def _maximize(sums: Expectations, noise: float, totals: ObservedTotals, prior: Array | None) -> Estimate:
    """Take the M step from the present `noise`. To save memory, the covariances overwrite `sums.normal`."""
    size, n_features = sums.right.shape
    ridge = np.zeros((size, size))
    if prior is not None:
        # Needless modes leave the prior nearly singular. Its inverse by LU would then be far from symmetric,
        # and one triangle of that would shrink the real modes too.
        variances, axes = np.linalg.eigh(prior)
        ridge[1:, 1:] = (axes * (noise / variances)) @ axes.T
    expansion, loadings = _parameter_expansion(sums.overall), np.empty((size, n_features))
    explained = log_determinant = 0.0
    width = max(16, _BATCH_VALUES // size**2)
    for start in range(0, n_features, width):
        columns = slice(start, start + width)
        roots, log_determinants = inverse_cholesky(sums.normal[:, columns] + pack(ridge)[:, None])
        whitened = np.einsum("abn,bn->an", roots, sums.right[:, columns])
        np.einsum("abn,an->bn", roots, whitened, out=loadings[:, columns])
        explained += float(np.vdot(whitened, whitened))
        if prior is not None:
            log_determinant += log_determinants.sum()
            cross_products(expansion @ roots, sums.normal[:, columns], triangular=False)
    residual = totals.squares - explained - np.vdot(ridge, loadings @ loadings.T)
    if prior is None:
        return Estimate(expansion @ loadings, max(residual / totals.weight, totals.min_noise))

    # The loadings' uncertainty adds `noise` to the residual for each effective degree of freedom.
    covariances, inverse = sums.normal, np.linalg.inv(expansion)
    freedom = size * n_features - np.vdot(ridge, inverse @ unpack(covariances.sum(axis=1)) @ inverse.T)
    covariances *= noise
    log_scale = size * np.log(noise) / 2 + np.linalg.slogdet(expansion)[1]
    return Estimate(
        expansion @ loadings,
        max((residual + noise * freedom) / totals.weight, totals.min_noise),
        covariances,
        entropy=n_features * log_scale - log_determinant / 2,
        last_prior=expansion[1:, 1:] @ prior @ expansion[1:, 1:],
    )


class _Anderson:
    """Anderson acceleration: the mix of recent results of EM whose own step would be the shortest."""

    def __init__(self, totals: ObservedTotals) -> None:
        self.unit, self.min_noise = np.sqrt(totals.squares / totals.weight), totals.min_noise
        self.results: list[Array] = []
        self.steps: list[Array] = []

    def _flatten(self, estimate: Estimate) -> Array:
        """Return the loadings and the logarithm of the noise as one vector, in comparable units."""
        weight = np.sqrt(estimate.loadings.shape[1]) / 2
        return np.append(estimate.loadings / self.unit, weight * np.log(estimate.noise))

    def restart(self) -> None:
        """Forget all but the last step."""
        del self.results[:-1], self.steps[:-1]

    def extrapolate(self, before: Estimate, after: Estimate) -> Estimate:
        """Record a step of EM, and return the estimate to try in place of its result."""
        self.results = [*self.results[1 - _ANDERSON_DEPTH :], self._flatten(after)]
        self.steps = [*self.steps[1 - _ANDERSON_DEPTH :], self.results[-1] - self._flatten(before)]
        gram = np.array([[first @ second for first in self.steps] for second in self.steps])
        if len(gram) == 1 or not gram.diagonal().all():
            return after
        shares = np.linalg.solve(gram + 1e-9 * np.diag(gram.diagonal()), np.ones(len(gram)))
        mixed = np.zeros(len(self.results[0]))
        for share, result in zip(shares / shares.sum(), self.results, strict=True):
            mixed += share * result
        log_ratio = 2 * (mixed[-1] - self.results[-1][-1]) / np.sqrt(after.loadings.shape[1])
        noise = max(after.noise * np.exp(np.clip(log_ratio, -3, 3)), self.min_noise)
        return replace(after, loadings=mixed[:-1].reshape(after.loadings.shape) * self.unit, noise=noise)


def em_bytes(n_features: int, n_modes: int) -> tuple[int, int]:
    """Return the bytes that `run_em` holds throughout, and those of one `Expectations`."""
    size, packed = n_modes + 1, packed_size(n_modes + 1)
    shared = 2 * packed + (2 * _ANDERSON_DEPTH + 8) * size + 16
    return 8 * n_features * shared, 8 * n_features * (packed + size)


class EMResult(NamedTuple):
    """What EM has converged to.

    Attributes
    ----------
    latent : LatentModel
        The parameters.
    history : ndarray
        The objective after each step that was kept.
    errors : ndarray of shape (k,)
        An estimate of each eigenvalue's relative error, from how far the last steps moved it.
    passes : int
        The number of E steps.
    """

    latent: LatentModel
    history: Array
    errors: Array
    passes: int


def run_em(
    e_step: Callable[[LatentModel], Expectations],
    start: Estimate,
    totals: ObservedTotals,
    prior: bool,
    tol: float,
    max_iter: int,
) -> EMResult:
    """Iterate until a step gains less than `tol` for each parameter, where sampling noise is about 1/2."""
    anderson = _Anderson(totals)
    # `plain` is the result of the last M step. `trial` is that, or an extrapolation from it.
    trial = plain = start
    history: list[float] = []
    eigenvalues: list[Array] = []
    mackay = prior
    for passes in range(1, max_iter + 1):
        latent = trial.latent()
        sums = e_step(latent)
        objective = sums.log_density + totals.weight * latent.log_normalizer - trial.divergence()
        gain = objective - history[-1] if history else np.inf
        negligible = tol * trial.loadings.size + 16 * EPSILON * totals.squares / trial.noise
        if trial is not plain and not gain >= 0:
            anderson.restart()
            trial = plain
            del latent, sums  # `em_bytes` allows for only one of each
            continue

        eigenvalues.append(trial.eigenvalues())
        # The start has no covariances, so under the prior its objective is of another kind.
        comparable = trial.covariances is not None or not prior
        if comparable and gain >= 0:
            history.append(objective)
        if gain < -negligible and mackay:
            mackay = False
            del history[np.searchsorted(history, objective) :]
        elif gain <= negligible and trial is plain:
            recent = np.array(eigenvalues[-max(3, passes // 4) :])
            return EMResult(latent, np.array(history), 4 * np.ptp(recent, axis=0) / recent[-1] + tol, passes)
        del latent

        covariance = trial.mackay_prior() if mackay else trial.em_prior() if prior else None
        plain = _maximize(sums, trial.noise, totals, covariance)
        extrapolated = anderson.extrapolate(trial, plain) if comparable else plain
        # An extrapolation may gain little by bad luck, so only a plain step can end the iteration.
        trial = extrapolated if gain > negligible else plain
        del sums, extrapolated
    remedy = (
        "or ask for fewer modes" if prior else "ask for fewer modes, or leave prior=True if there are gaps"
    )
    raise AccuracyError(
        f"EM has not converged to tol={tol:g} in max_iter={max_iter} passes: "
        f"raise `max_iter` or `tol`, {remedy}"
    )
