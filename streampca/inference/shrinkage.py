"""Eigenvalues corrected for the spreading that sampling causes. The total variance stays as it is."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.spectra import degrees_of_freedom
from streampca.sums import GroupSums, RunPass
from streampca.typing import Array


def shrink(system: Eigensystem, method: str, run: RunPass | None = None) -> Eigensystem:
    if not isinstance(method, str):
        raise InputError("the first argument of `shrink` is a method: choose ledoit_wolf, oas or spiked")
    if method == "spiked":
        return _spiked(system)
    if method == "oas":
        return _towards_mean(system, oas_intensity(system))
    if method != "ledoit_wolf":
        raise InputError(f"unknown shrinkage {method!r}: choose ledoit_wolf, oas or spiked")
    if run is None:
        raise InputError("Ledoit-Wolf needs fourth moments: call shrink('ledoit_wolf', data), or use 'oas'")
    return _towards_mean(system, ledoit_wolf_intensity(system, run))


def oas_intensity(system: Eigensystem) -> float:
    squares = system.discarded(0)[1] / system.total_variance**2
    return _fraction(squares + 1, (system.n_effective + 1) * (squares - 1 / system.n_features))


def ledoit_wolf_intensity(system: Eigensystem, run: RunPass) -> float:
    state = run(partial(GroupSums, partial(_length_moments, system.total_variance), (2,)))
    second, fourth = state.sums[0] / state.count if state.count else (0, 0)
    if not second:
        raise InputError("Ledoit-Wolf needs samples that vary: pass the data that the model was fitted to")
    squares = system.discarded(0)[1] / system.total_variance**2
    return _fraction((fourth / second**2 - squares) / system.n_effective, squares - 1 / system.n_features)


def unbiased_spikes(system: Eigensystem) -> Array:
    """The population variances that the kept eigenvalues point to, if all else is white noise."""
    k, dof = system.n_modes, degrees_of_freedom(system)
    kept = system.values[:k].astype(float)
    if k >= min(dof, system.n_varying):
        return kept
    noise = system.discarded(k)[0] / (system.n_varying - k) * dof / (dof - k)
    return _invert_spikes(kept, noise, (system.n_varying - k) / dof) if noise else kept


def _invert_spikes(values: Array, noise: float, ratio: float) -> Array:
    """A spike s shows as s (1 + ratio noise / (s - noise)). What is inside the bulk is noise."""
    middle = (values / noise + 1 - ratio) / 2
    spikes = middle + np.sqrt(np.maximum(middle**2 - values / noise, 0))
    return np.asarray(
        np.where(values > noise * (1 + np.sqrt(ratio)) ** 2, noise * spikes, np.minimum(noise, values))
    )


def _spiked(system: Eigensystem) -> Eigensystem:
    dof, p = degrees_of_freedom(system), system.n_varying
    values = system.values[: min(dof, p)].astype(float)
    # Take modes as spikes while the next one stands above the bulk of those that remain.
    k = np.arange(len(values))
    remaining = np.cumsum(values[::-1])[::-1] + system.tail_sum
    above = values > remaining / ((dof - k) * (p - k)) * (np.sqrt(dof - k) + np.sqrt(p - k)) ** 2
    if above.all():
        raise InputError(f"all {len(values)} known modes stand above the noise: fit more modes, then shrink")
    count = int(np.argmin(above))
    spikes = unbiased_spikes(replace(system, vectors=np.empty((count, 0))))
    noise = (system.total_variance - spikes.sum()) / (p - count)
    shrunk = np.zeros(len(system.values))
    shrunk[:p] = np.maximum(np.pad(spikes, (0, len(shrunk) - count)), noise)[:p]
    unknown = max(0, p - len(shrunk))
    return replace(system, values=shrunk, tail_sum=unknown * noise, tail_squares=unknown * noise**2)


def _towards_mean(system: Eigensystem, intensity: float) -> Eigensystem:
    keep, lift = 1 - intensity, intensity * system.total_variance / system.n_features
    unknown = system.n_features - len(system.values)
    return replace(
        system,
        values=keep * system.values + lift,
        tail_sum=keep * system.tail_sum + unknown * lift,
        tail_squares=keep**2 * system.tail_squares + 2 * keep * lift * system.tail_sum + unknown * lift**2,
    )


def _length_moments(unit: float, group: int, samples: Array) -> Array:
    lengths = np.vecdot(samples, samples) / unit
    return np.array([lengths.sum(), lengths @ lengths])


def _fraction(part: float, whole: float) -> float:
    return float(np.clip(part / whole, 0, 1)) if whole > 0 else 1.0
