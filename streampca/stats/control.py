"""How unusual a sample is: Hotelling's T², the squared residual Q, and their control limits.

T² is a sample's distance inside the space of the kept modes, and Q its distance from that space. The limits
hold for fresh samples, at any ratio of samples to features.

Given the eigenvalues of Gaussian data, one sample's coordinates on the eigenvectors are the root
eigenvalues times a random unit vector. So leave-one-out distances can be drawn without the data:
draw a sample, remove it from the diagonal scatter matrix, and score it against what is left.
With several samples for each feature, the moments of those distances can be worked out instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
from scipy.special import chdtri, expit, fdtrc, fdtri, logit, ndtri

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.linalg.eigen import ZERO_SHARE
from streampca.stats.rank import degrees_of_freedom, numerical_rank, sorted_shape
from streampca.typing import Array

_DRAWS = 2**14
_DRAWS_AT_ONCE = 2**9
_RAREST_DRAWN = 0.005
_SPARE_SAMPLES = 5
# Moments take the place of draws for so many samples a feature, with ten to spare, and so few features.
_TALL, _MOST_FEATURES = 4, 256
# The unit circle's upper half, at the angles 2 atan(exp(node)), which are dense near the poles around 1.
_NODES = np.arange(-14, 14, 0.7)
_CIRCLE, _CIRCLE_WEIGHTS = np.exp(2j * np.arctan(np.exp(_NODES))), 0.7 / np.pi / np.cosh(_NODES)


def precisions(system: Eigensystem) -> Array:
    """The weight of each squared score in T², which is zero for a mode with no variance."""
    kept = system.values[: system.n_modes]
    return np.asarray(1 / np.where(kept > kept[:1] * ZERO_SHARE, kept, np.inf))


def contributions(system: Eigensystem, anomalies: Array, scores: Array) -> Array:
    """Each feature's non-negative part of T² and of Q, with shape (rows, 2, p)."""
    whitened = (scores * np.sqrt(precisions(system))) @ system.vectors
    return np.asarray(np.stack([whitened, anomalies - scores @ system.vectors], axis=1) ** 2)


def log_density(system: Eigensystem) -> tuple[float, float]:
    """The peak and the weight in probabilistic PCA's log-density, `peak - (T² + Q * weight) / 2`."""
    k, left_out = system.n_modes, system.n_features - system.n_modes
    noise = system.discarded(k)[0] / left_out if left_out > 0 else 1.0
    if not precisions(system).all() or (left_out and noise <= system.values[0] * ZERO_SHARE):
        raise InputError("the model has directions of zero variance, so it has no density: keep fewer modes")
    log_volume = np.log(system.values[:k]).sum() + left_out * np.log(noise)
    return -(system.n_features * np.log(2 * np.pi) + log_volume) / 2, 1 / noise if left_out else 0.0


@dataclass(frozen=True)
class Limits:
    """The values that fresh samples exceed at rate alpha. Where one is NaN, `reason` says why."""

    t2: float
    q: float
    reason: str = ""


def check_alpha(alpha: float) -> None:
    """Refuse what is not a rate."""
    if not (isinstance(alpha, float | Real) and 0 < alpha < 1):
        raise InputError(f"alpha is a rate of false alarms between 0 and 1, not {alpha!r}")


def control_limits(system: Eigensystem, alpha: float) -> Limits:
    """The values of T² and Q that fresh Gaussian samples exceed at rate `alpha`."""
    check_alpha(alpha)
    dof, k = degrees_of_freedom(system), system.n_modes
    found = numerical_rank(system) if system.complete else sorted_shape(system)[0]
    if not found or dof < min(k, found) + _SPARE_SAMPLES:
        reason = f"{dof} degrees of freedom are too few to set limits for {k} modes: keep fewer modes"
        return Limits(np.nan, np.nan, reason)
    # A fresh anomaly also carries the error of the fitted mean, and of the fitted scale.
    inflation = 1 + system.n_regressors / system.n_effective
    if k >= found:
        reason = "the kept modes hold all of the variance, so Q has no limit: keep fewer modes"
        return Limits(inflation * _hotelling(system, found, alpha), np.nan, reason)
    spectrum = system.values[:found] if system.complete else _with_tail(system, found)
    if spectrum is None:
        reason = "the spread of the discarded eigenvalues is not known: refine the model to get limits"
        return Limits(np.nan, np.nan, reason)
    tall = dof >= _TALL * (found + 10) and found <= _MOST_FEATURES
    t2, q = (limits_by_moments if tall else limits_by_draws)(system, spectrum, alpha)
    return Limits(inflation * t2, inflation * q)


def equal_noise_limits(system: Eigensystem, alpha: float) -> Limits:
    """The limits of a model that takes its discarded eigenvalues to be equal."""
    dof, k = degrees_of_freedom(system), system.n_modes
    if dof < k + _SPARE_SAMPLES:
        return control_limits(system, alpha)  # which says why there are none
    inflation, left_out = 1 + system.n_regressors / system.n_effective, system.n_varying - k
    # Fitting k loadings to each feature makes its own residuals smaller, and those of fresh samples larger.
    noise = system.discarded(k)[0] / left_out * (dof + k) / (dof - k)
    return Limits(
        inflation * _hotelling(system, k, alpha), inflation * noise * float(chdtri(left_out, alpha))
    )


def limits_by_draws(system: Eigensystem, spectrum: Array, alpha: float) -> tuple[float, float]:
    """The limits of T² and Q about a known mean, from draws of leave-one-out distances."""
    dof, k = degrees_of_freedom(system), system.n_modes
    t2, q = _leave_one_out(spectrum, k, dof)
    t2 *= _divisor(system) * (dof - 1) / dof
    q *= _divisor(system) * (dof / (dof - 2) if system.standardized else 1)
    t2_limit = _limit(t2, partial(_hotelling, system, k), alpha)
    q_limit = _limit(q, partial(_pearson, spectrum[k:]), alpha)
    # For modes inside the noise the draws depend on chance gaps between eigenvalues. No kept mode has much
    # less variance than the mean of the discarded ones, which gives a floor.
    least_variance = 0.9 * system.discarded(k)[0] / (system.n_varying - k) * dof / (dof - k)
    return max(t2_limit, least_variance * np.mean(1 / spectrum[:k]) * chdtri(k, alpha)), q_limit


def limits_by_moments(system: Eigensystem, spectrum: Array, alpha: float) -> tuple[float, float]:
    """The same limits for tall data, in microseconds, so that a stream can have them after every sample.

    The distances' means are those of an average left-out sample. Their spread follows from the variance of
    fresh samples along each fitted mode, which is its eigenvalue after nonlinear shrinkage.
    """
    dof, k, radius = degrees_of_freedom(system), system.n_modes, float(spectrum[system.n_modes])
    values, divisor = spectrum / radius, _divisor(system)
    (t2,), (q,) = downdated_distances(values, values[:, None] / dof)
    pull = 1 / (values - values[:, None] * (1 + 1j * dof**-0.5))
    fresh = values / np.abs(1 - (pull @ values - pull.diagonal() * values) / dof) ** 2
    # Fresh scores are also slightly correlated. Among the many discarded modes, noise in `fresh` stands in
    # for about half of that.
    q *= divisor * radius * (dof / (dof - 2) if system.standardized else 1)
    q_limit = q * _pearson(fresh[k:] / fresh[k:].sum(), alpha, 0.5 / dof)
    # The F distribution has the right far tail, so it is only rescaled, and not at all if it is close.
    weights, reached = fresh[:k] / values[:k], max(alpha, 0.01)
    t2 *= divisor * dof / (dof - 2) * _pearson(weights / weights.sum(), reached, 1 / dof)
    spare = dof - k + 1
    close = 0.75 < fdtrc(k, spare, t2 * spare / (k * divisor)) / reached < 1.25
    return _hotelling(system, k, alpha) * (1 if close else t2 / _hotelling(system, k, reached)), q_limit


def _divisor(system: Eigensystem) -> float:
    """What the scatter matrix was divided by to give the covariance."""
    return system.n_effective * (1 - system.ddof / system.n_samples)


def _hotelling(system: Eigensystem, k: int, alpha: float) -> float:
    """The classical limit for T² of `k` modes, from the F distribution."""
    spare = degrees_of_freedom(system) - k + 1
    return float(_divisor(system) * k / spare / fdtri(spare, k, alpha))


def _pearson(variances: Array, alpha: float, coupling: float = 0) -> float:
    """The limit for a sum of squared normals, by Pearson's three-moment fit.

    `coupling` is the mean of their squared correlations.
    """
    unit = float(variances[0])
    shares = variances / unit
    first, second, third = float(shares.sum()), float(shares @ shares), float(shares**2 @ shares)
    second, third = second + coupling * first**2, third + 3 * coupling * first * second
    dof = second**3 / third**2
    return unit * (first + third / second * (float(chdtri(dof, alpha)) - dof))


def _limit(draws: Array, formula: Callable[[float], float], alpha: float) -> float:
    """The formula's limit if the draws agree with it, as it has no noise, and else their quantile."""
    if 0.0075 < np.mean(draws > formula(0.01)) < 0.0125:
        return formula(alpha)
    # Beyond the reach of the draws the tail is taken as exponential, as a sum of squares' is.
    reached = max(alpha, _RAREST_DRAWN)
    start = np.quantile(draws, 1 - reached)
    return float(start + (draws[draws >= start].mean() - start) * np.log(reached / alpha))


def _with_tail(system: Eigensystem, count: int) -> Array | None:
    """Extend the known eigenvalues to `count`, with smaller ones that have the tail's sum and variance.

    Returns None if the tail's variance is unknown and would matter.
    """
    known = system.values[:count]
    unknown, top = count - len(known), known[-1]
    if unknown <= 1:
        return np.append(known, np.full(unknown, system.tail_sum))
    mean = system.tail_sum / unknown
    variance = system.tail_squares / unknown - mean**2
    # Sampling spreads even equal variances by this much.
    least = mean**2 * unknown / sorted_shape(system)[1] / 2
    if variance <= 1e-9 * mean**2:
        # A flat tail is an estimate that failed. That is harmless only if the known values outweigh it.
        variance = mean * (top - mean) / 2
        if unknown * variance > 0.25 * system.discarded(system.n_modes)[1]:
            return None
    tail = _log_normal_below(top, mean, max(variance, least), unknown)
    return np.sort(np.append(known, tail))[::-1]


def _log_normal_below(top: float, mean: float, variance: float, count: int) -> Array:
    """Log-normal quantiles, softly capped, with this mean and variance: spectra have long upper tails."""
    normal = ndtri((np.arange(count) + 0.5) / count)
    top = max(top, mean + 1.2 * variance / mean)

    middle = logit(mean / top)

    def quantiles(log_width: float) -> Array:
        spread = np.exp(log_width) * normal
        shift = _bisect(
            lambda shift: top * expit(shift + spread).mean() < mean,
            middle - spread[-1],
            middle + spread[-1],
            26,
        )
        return np.asarray(top * expit(shift + spread))

    log_width = _bisect(lambda guess: quantiles(guess).var() < variance, np.log(1e-4), np.log(60), 16)
    return np.maximum(quantiles(log_width), mean * 1e-9)


def _bisect(too_low: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """The point where `too_low` becomes false, or the nearer end if it never changes."""
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (middle, high) if too_low(middle) else (low, middle)
    return high


def _leave_one_out(spectrum: Array, k: int, dof: int) -> tuple[Array, Array]:
    """Draws of T² and Q of a left-out sample, for a scatter matrix with eigenvalues `spectrum`."""
    radius = float(spectrum[k])
    values, counts = _binned(spectrum / radius)
    rng = np.random.default_rng(0)
    squares = np.empty((len(counts), _DRAWS), np.float32)
    for row, count in zip(squares, counts, strict=True):
        row[:] = rng.standard_gamma(count / 2, _DRAWS)
    totals = squares.sum(0, float) + rng.standard_gamma((dof - len(spectrum)) / 2, _DRAWS)
    parts = (slice(start, start + _DRAWS_AT_ONCE) for start in range(0, _DRAWS, _DRAWS_AT_ONCE))
    t2, q = np.hstack(
        [downdated_distances(values, squares[:, part] / totals[part] * values[:, None]) for part in parts]
    )
    return t2, q * radius


def _binned(values: Array) -> tuple[Array, Array]:
    """Pool eigenvalues that are close, relative to their distance from 1, to bound the cost."""
    distance = np.log(values)
    keys = np.sign(distance) * np.ceil(np.log1p(np.abs(distance) * 1e3) / 0.15)
    _, bins, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.bincount(bins, values) / counts, counts


def downdated_distances(values: Array, squares: Array) -> tuple[Array, Array]:
    """T² and Q of each sample x against the modes above 1 of diag(values) - x x'.

    One of `values` is 1, so by interlacing the unit circle separates the kept modes from the rest, and
    both distances are means over it of x' (diag(values) - x x' - z)^-1 x. `squares` holds x**2 in columns.
    """
    resolvent = (squares.T @ (1 / (values[:, None] - _CIRCLE)).view(float)).view(complex)
    resolvent /= 1 - resolvent
    return (resolvent @ _CIRCLE_WEIGHTS).real, -(resolvent @ (_CIRCLE_WEIGHTS * _CIRCLE)).real
