"""A block bootstrap of the kept eigenvalues, from one pass.

The pass sums the products of the scores over blocks of neighbouring samples. Replicates resample those
sums, which gives the eigenvalues within the space of the kept modes.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.special import stdtrit

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.inference.asymptotic import Intervals, log_normal_intervals, tail_probability
from streampca.inference.shrinkage import unbiased_spikes
from streampca.sums import GroupSums, RunPass
from streampca.typing import Array

_MIN_BLOCKS = 5
_MAX_BLOCKS = 512
_MAX_MODES = 256
_REPLICATES = 500
_STATE_ENTRIES = 2**21


def bootstrap(system: Eigensystem, run: RunPass, level: float, n_effective: float | None = None) -> Intervals:
    """Blocks are n^(1/3) samples long, or five times the span of one effective sample if that is more."""
    probability = tail_probability(level)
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
    state = run(partial(GroupSums, term, (k + 1, k), n_blocks, n // n_blocks))
    sums = np.array([state.sums[block] for block in sorted(state.sums)])
    kept = system.values[:k]
    relative = _relative_errors(sums) * np.sqrt(len(sums) / (len(sums) - 1))
    error, lower, upper = log_normal_intervals(kept, relative, stdtrit(len(sums) - 1, probability))
    # Noise in the discarded directions lifts a sample eigenvalue, and no resampling within the modes sees it.
    return Intervals(error, np.maximum(lower - (kept - unbiased_spikes(system)), 0), upper)


def _block_sums(vectors: Array, scale_weights: Array | None, block: int, samples: Array) -> Array:
    """The scores' products, over a row that tracks the variances by which a replicate would be rescaled."""
    scores = samples @ vectors.T
    if scale_weights is None:
        return np.vstack([scores.T @ scores, np.full(len(vectors), len(samples))])
    return np.vstack([scores.T @ scores, scale_weights @ np.einsum("ij,ij->j", samples, samples)])


def _relative_errors(sums: Array) -> Array:
    rng = np.random.default_rng(0)
    logs = []
    for _ in range(_REPLICATES // 20):
        counts = rng.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), 20)
        totals = np.tensordot(counts, sums, 1)
        scale = np.sqrt(np.where(totals[:, -1] > 0, totals[:, -1], np.inf))
        values = np.linalg.eigvalsh(totals[:, :-1] / scale[:, None] / scale[..., None])[:, ::-1]
        logs.append(np.log(np.maximum(values, values[:, :1] * 1e-15 + np.finfo(float).tiny)))
    return np.asarray(np.concatenate(logs).std(0, ddof=1))
