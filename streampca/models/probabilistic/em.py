"""Expectation-maximisation for probabilistic PCA, one pass an iteration.

With the prior it is variational (Ilin and Raiko, 2010): each feature's loadings have a Gaussian posterior.
Two things cut the passes: the scores are whitened at each step (parameter expansion), and steps are
extrapolated by Anderson's method, which is undone where it lowers the objective.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streampca.errors import AccuracyError
from streampca.linalg.eigen import EPSILON
from streampca.models.probabilistic.batched import (
    add_outer,
    cross_products,
    inverse_roots,
    packed_size,
    unpacked,
    upper,
)
from streampca.models.probabilistic.latent import Expectations, Latent
from streampca.typing import Array

DEPTH = 6  # steps that an extrapolation draws on
LEAST_NOISE = 1e-12  # of the mean variance: what float64 sums of squares still resolve
_PANEL_VALUES = 1 << 17


@dataclass(frozen=True, eq=False)
class Estimate:
    """Attributes:
    spread: each feature's packed covariance of its offset and loadings; None where they count as certain.
    entropy: half the sum of those covariances' log-determinants.
    assumed: the prior covariance that gave `spread`.
    """

    loadings: Array
    noise: float
    spread: Array | None = None
    entropy: float = 0.0
    assumed: Array | None = None

    def latent(self) -> Latent:
        if self.spread is None:
            return Latent(self.loadings, self.noise)
        return Latent(self.loadings, self.noise, add_outer(self.spread.copy(), self.loadings))

    def prior(self) -> Array:
        """The covariance of one feature's loadings that suits these best."""
        moments = self.loadings @ self.loadings.T
        if self.spread is not None:
            moments += unpacked(self.spread.sum(axis=1))
        prior = moments[1:, 1:] / self.loadings.shape[1]
        return np.asarray(prior + 8 * EPSILON * (prior.trace() + self.noise) * np.eye(len(prior)))

    def bold_prior(self) -> Array:
        """MacKay's update has the same fixed points, but shrinks a needless mode geometrically."""
        if self.spread is None or self.assumed is None:
            return self.prior()
        values, axes = np.linalg.eigh(self.prior())
        spread = unpacked(self.spread.mean(axis=1))[1:, 1:]
        spread, assumed = (np.vecdot(axes.T @ matrix, axes.T) for matrix in (spread, self.assumed))
        bold = (values - spread) / np.maximum(1 - spread / assumed, 1e-9)
        least = np.maximum(values / 10, np.minimum(values, LEAST_NOISE * values[-1]))
        return np.asarray((axes * np.clip(bold, least, 10 * values)) @ axes.T)

    def spectrum(self) -> Array:
        return np.linalg.eigvalsh(self.loadings[1:] @ self.loadings[1:].T)[::-1] + self.noise

    def divergence(self) -> float:
        """Of the loadings' posterior from the prior, up to a constant."""
        if self.spread is None:
            return 0.0
        return float(self.loadings.shape[1] * np.linalg.slogdet(self.prior())[1] / 2 - self.entropy)


class Totals(NamedTuple):
    """The weight of the values that are present, and their weighted sum of squares."""

    weight: float
    squares: float

    @property
    def least_noise(self) -> float:
        return LEAST_NOISE * self.squares / self.weight


def _expansion(overall: Array) -> Array:
    """The matrix that takes offset and loadings to those of scores with zero mean and unit covariance."""
    moments = unpacked(overall / overall[0])
    mean = moments[0, 1:]
    values, vectors = np.linalg.eigh(moments[1:, 1:] - np.outer(mean, mean))
    matrix = np.eye(len(moments))
    matrix[0, 1:] = mean
    matrix[1:, 1:] = (vectors * np.sqrt(np.maximum(values, EPSILON))) @ vectors.T
    return matrix


def maximize(sums: Expectations, current: Estimate, totals: Totals, prior: Array | None) -> Estimate:
    """The M step, which uses up `sums`."""
    size, features = sums.right.shape
    ridge = np.zeros((size, size))
    if prior is not None:
        ridge[1:, 1:] = current.noise * np.linalg.inv(prior)
    expansion, loadings = _expansion(sums.overall), np.empty((size, features))
    explained = log_volume = 0.0
    step = max(16, _PANEL_VALUES // size**2)
    for start in range(0, features, step):
        panel = slice(start, start + step)
        roots, volumes = inverse_roots(sums.normal[:, panel] + ridge[upper(size)][:, None])
        whitened = np.einsum("abn,bn->an", roots, sums.right[:, panel])
        np.einsum("abn,an->bn", roots, whitened, out=loadings[:, panel])
        explained += float(np.vdot(whitened, whitened))
        if prior is not None:
            log_volume += volumes.sum()
            cross_products(expansion @ roots, sums.normal[:, panel], triangular=False)
    residual = totals.squares - explained - np.vdot(ridge, loadings @ loadings.T)
    if prior is None:
        return Estimate(expansion @ loadings, max(residual / totals.weight, totals.least_noise))
    # The loadings' spread holds a share of the noise: one part for each that the data, not the prior, fixes.
    back = np.linalg.inv(expansion)
    fixed = size * features - np.vdot(ridge, back @ unpacked(sums.normal.sum(axis=1)) @ back.T)
    noise = max((residual + current.noise * fixed) / totals.weight, totals.least_noise)
    sums.normal *= current.noise
    entropy = features * (size * np.log(current.noise) / 2 + np.linalg.slogdet(expansion)[1]) - log_volume / 2
    return Estimate(
        expansion @ loadings, noise, sums.normal, entropy, expansion[1:, 1:] @ prior @ expansion[1:, 1:]
    )


class _Anderson:
    """The mix of recent steps whose own step would be shortest."""

    def __init__(self, unit: float, least_noise: float) -> None:
        self.unit, self.least_noise = unit, least_noise
        self.images: list[Array] = []
        self.steps: list[Array] = []

    def _vector(self, estimate: Estimate) -> Array:
        weight = np.sqrt(estimate.loadings.shape[1]) / 2
        return np.append(estimate.loadings / self.unit, weight * np.log(estimate.noise))

    def forget(self) -> None:
        del self.images[:-1], self.steps[:-1]

    def __call__(self, before: Estimate, after: Estimate) -> Estimate:
        self.images = [*self.images[1 - DEPTH :], self._vector(after)]
        self.steps = [*self.steps[1 - DEPTH :], self.images[-1] - self._vector(before)]
        overlap = np.array([[first @ second for first in self.steps] for second in self.steps])
        if len(overlap) == 1 or not overlap.diagonal().all():
            return after
        shares = np.linalg.solve(overlap + 1e-9 * np.diag(overlap.diagonal()), np.ones(len(overlap)))
        mixed = np.zeros(len(self.images[0]))
        for share, image in zip(shares / shares.sum(), self.images, strict=True):
            mixed += share * image
        change = 2 * (mixed[-1] - self.images[-1][-1]) / np.sqrt(after.loadings.shape[1])
        noise = max(after.noise * np.exp(np.clip(change, -3, 3)), self.least_noise)
        return replace(after, loadings=mixed[:-1].reshape(after.loadings.shape) * self.unit, noise=noise)


def em_bytes(features: int, modes: int) -> tuple[int, int]:
    """What `iterate` holds throughout, and in one state."""
    packed, size = packed_size(modes + 1), modes + 1
    return 8 * features * (2 * packed + (2 * DEPTH + 8) * size + 16), 8 * features * (packed + size)


class Converged(NamedTuple):
    """Attributes:
    history: the objective after each step that was kept.
    errors: an estimate of each eigenvalue's relative error, from how far it lately moved.
    """

    latent: Latent
    history: Array
    errors: Array
    passes: int


def iterate(
    expect: Callable[[Latent], Expectations],
    start: Estimate,
    totals: Totals,
    prior: bool,
    tol: float,
    limit: int,
) -> Converged:
    """Stops once a step gains less than `tol` for each parameter. Sampling noise is about 1/2 for each."""
    extrapolate = _Anderson(np.sqrt(totals.squares / totals.weight), totals.least_noise)
    trial = plain = start
    history: list[float] = []
    spectra: list[Array] = []
    bold = prior
    for passes in range(1, limit + 1):
        latent = trial.latent()
        sums = expect(latent)
        objective = sums.log_density + totals.weight * latent.log_peak - trial.divergence()
        gain = objective - history[-1] if history else np.inf
        enough = tol * trial.loadings.size + 16 * EPSILON * totals.squares / trial.noise
        if trial is not plain and not gain >= 0:
            extrapolate.forget()
            trial = plain
            del latent, sums
            continue
        spectra.append(trial.spectrum())
        # The start has no spread, so under the prior its objective is of another kind.
        comparable = trial.spread is not None or not prior
        if comparable and gain >= 0:
            history.append(objective)
        if gain < -enough and bold:
            bold = False
            del history[np.searchsorted(history, objective) :]
        elif gain <= enough and trial is plain:
            lately = np.array(spectra[-max(3, passes // 4) :])
            return Converged(latent, np.array(history), 4 * np.ptp(lately, axis=0) / lately[-1] + tol, passes)
        del latent
        plain = maximize(
            sums, trial, totals, trial.bold_prior() if bold else trial.prior() if prior else None
        )
        # An extrapolation may gain little by bad luck, so a plain step has the last word.
        mixed = extrapolate(trial, plain) if comparable else plain
        trial = mixed if gain > enough else plain
        del sums, mixed
    raise AccuracyError(
        f"EM has not converged to tol={tol:g} in max_iter={limit} passes: raise `max_iter` or `tol`, "
        + (
            "or ask for fewer modes"
            if prior
            else "ask for fewer modes, or leave prior=True if there are gaps"
        )
    )
