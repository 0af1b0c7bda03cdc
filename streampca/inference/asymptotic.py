"""Large-sample errors of the kept modes, for Gaussian data."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.spectra import degrees_of_freedom
from streampca.typing import Array

_MIN_SAMPLES_PER_FEATURE = 5
_MAX_CORRELATION_FEATURES = 200
_TILE_ENTRIES = 2**20


class Intervals(NamedTuple):
    standard_error: Array
    lower: Array
    upper: Array


def tail_probability(level: float) -> float:
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level}")
    return (1 + level) / 2


def log_normal_intervals(values: Array, relative: Array, width: float) -> Intervals:
    """Intervals that are symmetric in the logarithm, which a variance's error more nearly is."""
    return Intervals(values * relative, values * np.exp(-width * relative), values * np.exp(width * relative))


def anderson(system: Eigensystem, level: float) -> Intervals:
    dof = degrees_of_freedom(system)
    if dof < _MIN_SAMPLES_PER_FEATURE * system.n_varying:
        raise InputError(
            f"Anderson's asymptotics need {_MIN_SAMPLES_PER_FEATURE} samples a feature, and there are "
            f"{dof} for {system.n_varying}: use uncertainty('bootstrap', data)"
        )
    kept = system.values[: system.n_modes]
    factor = _correlation_factor(system) if system.standardized else np.ones(len(kept))
    return log_normal_intervals(kept, np.sqrt(2 * factor / dof), ndtri(tail_probability(level)))


def north(system: Eigensystem, level: float) -> Intervals:
    kept = system.values[: system.n_modes]
    error = kept * np.sqrt(2 / system.n_effective)
    margin = ndtri(tail_probability(level)) * error
    return Intervals(error, np.maximum(kept - margin, 0), kept + margin)


def separated(system: Eigensystem, standard_error: Array) -> Array:
    """North's test: whether each kept mode is further than its error from both of its neighbours."""
    k = system.n_modes
    # An unknown next eigenvalue is at most the root of the tail's sum of squares.
    following = min(system.values[-1], np.sqrt(system.tail_squares))
    gaps = -np.diff(np.concatenate([[np.inf], system.values, [following]])[: k + 2])
    return np.asarray(np.minimum(gaps[:-1], gaps[1:]) > standard_error)


def vector_errors(system: Eigensystem) -> Array:
    """(k, p) standard errors of the entries of the kept eigenvectors."""
    if system.standardized:
        return np.sqrt(_correlation_vector_variances(system) / degrees_of_freedom(system))
    k, squares = system.n_modes, system.vectors.astype(float) ** 2
    kept, rest = system.values[:k], system.values[k:]
    variances = (kept[:, None] * kept * _inverse_gaps(kept, kept) ** 2) @ squares
    if left_out := system.discarded(k)[0]:
        # The discarded vectors are not known, so each feature takes its share of their joint effect.
        typical = np.array([system.tail_squares / system.tail_sum if system.tail_sum else 0])
        pull = _inverse_gaps(kept, np.append(rest, typical)) ** 2 @ np.append(rest, system.tail_sum)
        variances += np.outer(kept * pull / left_out, np.maximum(system.feature_variance - kept @ squares, 0))
    return np.asarray(np.sqrt(variances / degrees_of_freedom(system)))


def _inverse_gaps(values: Array, others: Array) -> Array:
    gaps = values[:, None] - others
    return np.asarray(1 / np.where(gaps == 0, np.inf, gaps))


def _inverse_variances(system: Eigensystem) -> Array:
    return np.asarray(1 / np.where(system.feature_variance > 0, system.feature_variance, np.inf))


def _correlation_factor(system: Eigensystem) -> Array:
    """What standardising leaves of each eigenvalue's sampling variance, by the delta method."""
    k, p = system.n_modes, system.n_features
    kept, squares, inverse = system.values[:k], system.vectors.astype(float) ** 2, _inverse_variances(system)
    loadings = system.vectors * np.sqrt(kept[:, None] * inverse)
    unexplained = np.maximum(1 - (loadings**2).sum(0), 0) * (inverse > 0)
    # The discarded modes add to the diagonal exactly, and to the other squared correlations evenly.
    left_out, left_out_squares = system.discarded(k)
    spread = max(0, left_out_squares - np.sum((unexplained * system.feature_variance) ** 2))
    coupling = spread / left_out**2 * (squares @ unexplained) ** 2 if left_out else np.zeros(k)
    step = max(1, _TILE_ENTRIES // p)
    for start in range(0, p, step):
        rows = slice(start, start + step)
        correlation = loadings[:, rows].T @ loadings
        np.fill_diagonal(correlation[:, rows], 1)
        coupling += np.vecdot(squares[:, rows], squares @ (correlation**2).T)
    return np.asarray(np.maximum(1 - 2 * kept * (squares**2 @ inverse) + coupling, 0))


def _correlation_vector_variances(system: Eigensystem) -> Array:
    """n times the variances of the eigenvectors of a correlation matrix, by the delta method."""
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
