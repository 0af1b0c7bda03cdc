"""The sampling error of eigenvalues and eigenvectors: intervals for it, and shrinkage that corrects it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.stats.rank import degrees_of_freedom
from streampca.stats.sums import GroupSums, SumSamples
from streampca.typing import Array

# Large-sample formulas
_MIN_SAMPLES_PER_FEATURE = 5
_MAX_CORRELATION_FEATURES = 200
_BLOCK_ENTRIES = 2**20  # of the correlation matrix, which is formed a block at a time

# The bootstrap
_MIN_BLOCKS = 5
_MAX_BLOCKS = 512
_MAX_MODES = 256
_REPLICATES = 500
_STATE_ENTRIES = 2**21


class Intervals(NamedTuple):
    """The standard error and the confidence bounds of each kept eigenvalue."""

    standard_error: Array
    lower: Array
    upper: Array


def _upper_probability(level: float) -> float:
    """The cumulative probability at the upper end of a two-sided interval."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level}")
    return (1 + level) / 2


def _log_normal_intervals(values: Array, relative: Array, width: float) -> Intervals:
    """Intervals that are symmetric in the logarithm, where a variance's error is closer to normal."""
    return Intervals(values * relative, values * np.exp(-width * relative), values * np.exp(width * relative))


# Large-sample formulas, for Gaussian data


def anderson(system: Eigensystem, level: float) -> Intervals:
    """Anderson's asymptotic intervals, which need many more samples than features."""
    dof = degrees_of_freedom(system)
    if dof < _MIN_SAMPLES_PER_FEATURE * system.n_varying:
        raise InputError(
            f"Anderson's asymptotics need {_MIN_SAMPLES_PER_FEATURE} samples a feature, and there are "
            f"{dof} for {system.n_varying}: use uncertainty('bootstrap', data)"
        )
    kept = system.values[: system.n_modes]
    factor = _correlation_factor(system) if system.standardized else np.ones(len(kept))
    return _log_normal_intervals(kept, np.sqrt(2 * factor / dof), ndtri(_upper_probability(level)))


def north(system: Eigensystem, level: float, sizes: Array | None = None) -> Intervals:
    """Intervals from North's rule of thumb: a relative error of sqrt(2 / n). `sizes` has each mode's n."""
    kept = system.values[: system.n_modes]
    error = kept * np.sqrt(2 / (system.n_effective if sizes is None else sizes))
    margin = ndtri(_upper_probability(level)) * error
    return Intervals(error, np.maximum(kept - margin, 0), kept + margin)


def separated(system: Eigensystem, standard_error: Array) -> Array:
    """North's test: whether each kept mode is further than its error from both of its neighbours."""
    k = system.n_modes
    # An unknown next eigenvalue is at most the root of the tail's sum of squares.
    following = min(system.values[-1], np.sqrt(system.tail_squares))
    gaps = -np.diff(np.concatenate([[np.inf], system.values, [following]])[: k + 2])
    return np.asarray(np.minimum(gaps[:-1], gaps[1:]) > standard_error)


def vector_errors(system: Eigensystem) -> Array:
    """The (k, p) standard errors of the entries of the kept eigenvectors."""
    if system.standardized:
        return np.sqrt(_correlation_vector_variances(system) / degrees_of_freedom(system))
    k, squares = system.n_modes, system.vectors.astype(float) ** 2
    kept, rest = system.values[:k], system.values[k:]
    variances = (kept[:, None] * kept * _inverse_gaps(kept, kept) ** 2) @ squares
    if left_out := system.discarded(k)[0]:
        # The discarded vectors are not known, so each feature takes its share of their joint effect.
        typical = np.array([system.tail_squares / system.tail_sum if system.tail_sum else 0])
        sensitivity = _inverse_gaps(kept, np.append(rest, typical)) ** 2 @ np.append(rest, system.tail_sum)
        variances += np.outer(
            kept * sensitivity / left_out, np.maximum(system.feature_variance - kept @ squares, 0)
        )
    return np.asarray(np.sqrt(variances / degrees_of_freedom(system)))


def _inverse_gaps(values: Array, others: Array) -> Array:
    gaps = values[:, None] - others
    return np.asarray(1 / np.where(gaps == 0, np.inf, gaps))


def _inverse_variances(system: Eigensystem) -> Array:
    return np.asarray(1 / np.where(system.feature_variance > 0, system.feature_variance, np.inf))


def _correlation_factor(system: Eigensystem) -> Array:
    """The factor by which standardising scales each eigenvalue's variance, by the delta method."""
    k, p = system.n_modes, system.n_features
    kept, squares, inverse = system.values[:k], system.vectors.astype(float) ** 2, _inverse_variances(system)
    loadings = system.vectors * np.sqrt(kept[:, None] * inverse)
    unexplained = np.maximum(1 - (loadings**2).sum(0), 0) * (inverse > 0)
    # The discarded modes add to the diagonal exactly, and to the other squared correlations evenly.
    left_out, left_out_squares = system.discarded(k)
    off_diagonal = max(0, left_out_squares - np.sum((unexplained * system.feature_variance) ** 2))
    coupling = off_diagonal / left_out**2 * (squares @ unexplained) ** 2 if left_out else np.zeros(k)
    step = max(1, _BLOCK_ENTRIES // p)
    for start in range(0, p, step):
        rows = slice(start, start + step)
        correlation = loadings[:, rows].T @ loadings
        np.fill_diagonal(correlation[:, rows], 1)
        coupling += np.vecdot(squares[:, rows], squares @ (correlation**2).T)
    return np.asarray(np.maximum(1 - 2 * kept * (squares**2 @ inverse) + coupling, 0))


def _correlation_vector_variances(system: Eigensystem) -> Array:
    """The variances of the eigenvectors of a correlation matrix, times n, by the delta method."""
    if system.n_modes < system.n_varying or system.n_varying > _MAX_CORRELATION_FEATURES:
        raise InputError(
            f"errors of standardised vectors need every mode, of at most {_MAX_CORRELATION_FEATURES} "
            "features: fit with n_components=None, or leave out vectors=True"
        )
    values, vectors = system.values[: system.n_modes], system.vectors.astype(float)
    inverse = _inverse_variances(system)
    squared_correlation = (vectors.T * values @ vectors) ** 2 * np.outer(inverse, inverse)
    variances = np.empty_like(vectors)
    for mode, gaps in enumerate(_inverse_gaps(values, values)):
        value, vector = values[mode], vectors[mode]
        by_scale = vectors.T * (gaps * (value + values) / 2) @ vectors * vector
        by_covariance = vectors.T * (gaps * values * value) @ vectors * (vector * inverse)
        variances[mode] = value * values * gaps**2 @ vectors**2 + np.vecdot(
            by_scale, 2 * by_scale @ squared_correlation - 4 * by_covariance
        )
    return np.asarray(np.maximum(variances, 0))


# The block bootstrap


def bootstrap(
    system: Eigensystem, sum_samples: SumSamples, level: float, n_effective: float | None = None
) -> Intervals:
    """Intervals from a block bootstrap that reads the data once.

    The pass sums the products of the scores over blocks of neighbouring samples. Replicates resample those
    sums, which gives the eigenvalues within the space of the kept modes. Blocks are n^(1/3) samples long, or
    five times the span of one effective sample if that is more.
    """
    probability = _upper_probability(level)
    n, k = round(system.n_samples), system.n_modes
    if k > _MAX_MODES:
        raise InputError(f"the bootstrap takes at most {_MAX_MODES} modes, not {k}: truncate the model first")
    length = max(round(n ** (1 / 3)), 0 if n_effective is None else round(5 * n / n_effective))
    if n < _MIN_BLOCKS * length:
        raise InputError(
            f"{n} samples make fewer than {_MIN_BLOCKS} blocks of {length}: use uncertainty('north')"
        )
    n_blocks = min(n // length, _MAX_BLOCKS, _STATE_ENTRIES // k**2)
    vectors = system.vectors.astype(float, copy=False)
    variances = np.where(system.feature_variance > 0, system.feature_variance, np.inf)
    term = partial(_block_sums, vectors, vectors**2 / variances if system.standardized else None)
    state = sum_samples(partial(GroupSums, term, (k + 1, k), n_blocks, n // n_blocks))
    sums = np.array([state.sums[block] for block in sorted(state.sums)])
    kept = system.values[:k]
    relative = _relative_errors(sums) * np.sqrt(len(sums) / (len(sums) - 1))
    error, lower, upper = _log_normal_intervals(kept, relative, stdtrit(len(sums) - 1, probability))
    # Noise in the discarded directions lifts a sample eigenvalue, and no resampling within the modes sees it.
    return Intervals(error, np.maximum(lower - (kept - _unbiased_spikes(system)), 0), upper)


def _block_sums(vectors: Array, scale_weights: Array | None, block: int, samples: Array) -> Array:
    """The (k, k) products of the scores, and a last row by which a replicate is normalised."""
    scores = samples @ vectors.T
    if scale_weights is None:
        return np.vstack([scores.T @ scores, np.full(len(vectors), len(samples))])
    return np.vstack([scores.T @ scores, scale_weights @ np.einsum("ij,ij->j", samples, samples)])


def _relative_errors(sums: Array) -> Array:
    """The standard deviation of each eigenvalue's logarithm over the replicates."""
    rng = np.random.default_rng(0)
    logs = []
    for _ in range(_REPLICATES // 20):
        counts = rng.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), 20)
        totals = np.tensordot(counts, sums, 1)
        scale = np.sqrt(np.where(totals[:, -1] > 0, totals[:, -1], np.inf))
        values = np.linalg.eigvalsh(totals[:, :-1] / scale[:, None] / scale[..., None])[:, ::-1]
        logs.append(np.log(np.maximum(values, values[:, :1] * 1e-15 + np.finfo(float).tiny)))
    return np.asarray(np.concatenate(logs).std(0, ddof=1))


# Shrinkage


def shrink(system: Eigensystem, method: str, sum_samples: SumSamples | None = None) -> Eigensystem:
    """Correct the eigenvalues for the spreading that sampling causes, keeping their total."""
    if not isinstance(method, str):
        raise InputError("the first argument of `shrink` is a method: choose ledoit_wolf, oas or spiked")
    if method == "spiked":
        return _spiked(system)
    if method == "oas":
        return _towards_mean(system, _oas_intensity(system))
    if method != "ledoit_wolf":
        raise InputError(f"unknown shrinkage {method!r}: choose ledoit_wolf, oas or spiked")
    if sum_samples is None:
        raise InputError("Ledoit-Wolf needs fourth moments: call shrink('ledoit_wolf', data), or use 'oas'")
    return _towards_mean(system, _ledoit_wolf_intensity(system, sum_samples))


def _oas_intensity(system: Eigensystem) -> float:
    """The weight of the mean eigenvalue in oracle approximating shrinkage."""
    squares = system.discarded(0)[1] / system.total_variance**2
    return _clipped_ratio(squares + 1, (system.n_effective + 1) * (squares - 1 / system.n_features))


def _ledoit_wolf_intensity(system: Eigensystem, sum_samples: SumSamples) -> float:
    """The weight of the mean eigenvalue in Ledoit and Wolf's shrinkage."""
    state = sum_samples(partial(GroupSums, partial(_norm_moments, system.total_variance), (2,)))
    second, fourth = state.sums[0] / state.count if state.count else (0, 0)
    if not second:
        raise InputError("Ledoit-Wolf needs samples that vary: pass the data that the model was fitted to")
    squares = system.discarded(0)[1] / system.total_variance**2
    return _clipped_ratio(
        (fourth / second**2 - squares) / system.n_effective, squares - 1 / system.n_features
    )


def _unbiased_spikes(system: Eigensystem) -> Array:
    """The population variances that the kept eigenvalues point to, if all else is white noise."""
    k, dof = system.n_modes, degrees_of_freedom(system)
    kept = system.values[:k].astype(float)
    if k >= min(dof, system.n_varying):
        return kept
    noise = system.discarded(k)[0] / (system.n_varying - k) * dof / (dof - k)
    return _invert_spikes(kept, noise, (system.n_varying - k) / dof) if noise else kept


def _invert_spikes(values: Array, noise: float, ratio: float) -> Array:
    """The spikes that give these sample eigenvalues, or the noise for those inside its bulk.

    A population spike s appears in the sample as s (1 + ratio noise / (s - noise)).
    """
    middle = (values / noise + 1 - ratio) / 2
    spikes = middle + np.sqrt(np.maximum(middle**2 - values / noise, 0))
    return np.asarray(
        np.where(values > noise * (1 + np.sqrt(ratio)) ** 2, noise * spikes, np.minimum(noise, values))
    )


def _spiked(system: Eigensystem) -> Eigensystem:
    """Remove the bias of the modes that stand above the noise, and make the rest equal."""
    dof, p = degrees_of_freedom(system), system.n_varying
    values = system.values[: min(dof, p)].astype(float)
    # Take modes as spikes while the next one stands above the bulk of those that remain.
    k = np.arange(len(values))
    remaining = np.cumsum(values[::-1])[::-1] + system.tail_sum
    above = values > remaining / ((dof - k) * (p - k)) * (np.sqrt(dof - k) + np.sqrt(p - k)) ** 2
    if above.all():
        raise InputError(f"all {len(values)} known modes stand above the noise: fit more modes, then shrink")
    count = int(np.argmin(above))
    spikes = _unbiased_spikes(replace(system, vectors=np.empty((count, 0))))
    noise = (system.total_variance - spikes.sum()) / (p - count)
    shrunk = np.zeros(len(system.values))
    shrunk[:p] = np.maximum(np.pad(spikes, (0, len(shrunk) - count)), noise)[:p]
    unknown = max(0, p - len(shrunk))
    return replace(system, values=shrunk, tail_sum=unknown * noise, tail_squares=unknown * noise**2)


def _towards_mean(system: Eigensystem, intensity: float) -> Eigensystem:
    """Move every eigenvalue towards their mean, by the fraction `intensity`."""
    keep, shift = 1 - intensity, intensity * system.total_variance / system.n_features
    unknown = system.n_features - len(system.values)
    return replace(
        system,
        values=keep * system.values + shift,
        tail_sum=keep * system.tail_sum + unknown * shift,
        tail_squares=keep**2 * system.tail_squares + 2 * keep * shift * system.tail_sum + unknown * shift**2,
    )


def _norm_moments(unit: float, group: int, samples: Array) -> Array:
    """The sums of the second and fourth powers of the samples' norms, scaled against overflow."""
    squared_norms = np.vecdot(samples, samples) / unit
    return np.array([squared_norms.sum(), squared_norms @ squared_norms])


def _clipped_ratio(part: float, whole: float) -> float:
    return float(np.clip(part / whole, 0, 1)) if whole > 0 else 1.0
