"""Distances of preprocessed samples inside and outside the space of the kept modes."""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.typing import Array

_ZERO = 1e-26


def precisions(system: Eigensystem) -> Array:
    """What T² multiplies each squared score by. A mode with no variance counts for nothing."""
    kept = system.values[: system.n_modes]
    return np.asarray(1 / np.where(kept > kept[0] * _ZERO, kept, np.inf))


def contributions(system: Eigensystem, anomalies: Array, scores: Array) -> Array:
    """(rows, 2, p): each feature's non-negative part of T² and of Q."""
    whitened = (scores * np.sqrt(precisions(system))) @ system.vectors
    return np.asarray(np.stack([whitened, anomalies - scores @ system.vectors], axis=1) ** 2)


def log_density(system: Eigensystem) -> tuple[float, float]:
    """Probabilistic PCA's log-density is `peak - (T² + Q * weight) / 2`. Returns the peak and the weight."""
    k, left_out = system.n_modes, system.n_features - system.n_modes
    noise = system.discarded(k)[0] / left_out if left_out > 0 else 1.0
    if not precisions(system).all() or (left_out and noise <= system.values[0] * _ZERO):
        raise InputError("the model has directions of zero variance, so it has no density: keep fewer modes")
    log_volume = np.log(system.values[:k]).sum() + left_out * np.log(noise)
    return -(system.n_features * np.log(2 * np.pi) + log_volume) / 2, 1 / noise if left_out else 0.0
