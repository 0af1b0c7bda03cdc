"""Distances of preprocessed samples inside and outside the space of the kept modes."""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Array, Eigensystem
from streampca.errors import InputError

_TILE_ENTRIES = 2**18


def distances(system: Eigensystem, values: Array) -> tuple[Array, Array]:
    """Hotelling's T² and the squared reconstruction error Q of each row, in float64."""
    precision = np.finfo(values.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.square(values @ system.vectors.astype(values.dtype, copy=False).T, dtype=float)
        lengths = np.vecdot(values, values)
        q = lengths - squares.sum(1)
        # That difference is quick, but is lost to rounding close to the modes, and in extreme units.
        sound = (q > lengths * (2e4 * precision.eps)) & (q > precision.tiny / precision.eps**2)
    doubtful = np.flatnonzero(~sound & ~np.isnan(lengths))
    step = max(1, _TILE_ENTRIES // values.shape[1])
    for start in range(0, len(doubtful), step):
        rows = doubtful[start : start + step]
        scores, residual = _split(system, values[rows].astype(float, copy=False))
        squares[rows], q[rows] = scores**2, np.vecdot(residual, residual)
    return squares @ _precisions(system), q


def contributions(system: Eigensystem, values: Array) -> tuple[Array, Array]:
    """Each feature's non-negative part of T² and of Q: two arrays like `values` whose rows sum to them."""
    scores, residual = _split(system, values)
    whitened = (scores * np.sqrt(_precisions(system))) @ system.vectors
    return np.square(whitened, out=whitened), np.square(residual, out=residual)


def noise_variance(system: Eigensystem) -> float:
    """The mean variance of the directions that the kept modes leave out."""
    left_out = system.n_features - system.n_modes
    return system.discarded(system.n_modes)[0] / left_out if left_out else 0.0


def log_likelihood(system: Eigensystem, t2: Array, q: Array) -> Array:
    """The log-density under probabilistic PCA of samples at these distances."""
    left_out = system.n_features - system.n_modes
    noise = noise_variance(system) if left_out else 1.0
    if not _precisions(system).all() or (left_out and noise <= system.values[0] * 1e-26):
        raise InputError("the model has directions of zero variance, so it has no density: keep fewer modes")
    log_volume = np.log(system.values[: system.n_modes]).sum() + left_out * np.log(noise)
    outside = q / noise if left_out else 0
    return np.asarray(-(system.n_features * np.log(2 * np.pi) + log_volume + t2 + outside) / 2)


def _split(system: Eigensystem, values: Array) -> tuple[Array, Array]:
    scores = values @ system.vectors.astype(float, copy=False).T
    residual = scores @ system.vectors
    return scores, np.subtract(values, residual, out=residual)


def _precisions(system: Eigensystem) -> Array:
    kept = system.values[: system.n_modes]
    return np.asarray(1 / np.where(kept > kept[0] * 1e-26, kept, np.inf))
