"""Eigensystems from a float64 SVD, and data with a known spectrum."""

from dataclasses import replace

import numpy as np

from streampca.block import Block
from streampca.eigensystem import Eigensystem


def eigensystem(data, k=None, *, standardize=False, ddof=1):
    n = len(data)
    centred = data - data.mean(0)
    if standardize:
        centred = centred / centred.std(0, ddof=ddof)
    if k == 0:
        singular, vectors = np.linalg.svd(centred, compute_uv=False), centred
    else:
        _, singular, vectors = np.linalg.svd(centred, full_matrices=False)
    return Eigensystem(
        values=singular**2 / (n - ddof),
        errors=1e-14 * singular[0] / np.maximum(singular, 1e-300),
        vectors=vectors[:k],
        feature_variance=centred.var(0, ddof=ddof),
        n_samples=n,
        n_effective=n,
        ddof=ddof,
        standardized=standardize,
    )


def truncated(system, m):
    rest, squares = system.discarded(m)
    known = {name: getattr(system, name)[:m] for name in ("values", "errors", "vectors")}
    return replace(system, **known, tail_sum=rest, tail_squares=squares)


def planted(rng, n, p, count=5):
    """White noise with `count` directions of 8 down to 4 times the Marchenko-Pastur edge."""
    variances = np.linspace(8, 4, count) * (1 + np.sqrt(p / n)) ** 2
    directions = np.linalg.qr(rng.standard_normal((p, count)))[0].T
    return rng.standard_normal((n, p)) + rng.standard_normal((n, count)) * np.sqrt(variances - 1) @ directions


def passes_over(data, size, weights=None):
    """A function that runs a fresh state over each block of `size` rows, and merges the states."""

    def run(new_state):
        total = new_state()
        for start in range(0, len(data), size):
            rows = np.arange(start, min(start + size, len(data)))
            state = new_state()
            state.update(
                Block(
                    columns=slice(0, data.shape[1]),
                    values=data[rows],
                    rows=rows,
                    weights=None if weights is None else weights[rows],
                )
            )
            total = total.merge(state)
        return total

    return run


def distances(system, anomalies):
    """T² and Q by their definitions."""
    scores = anomalies @ system.vectors.T
    residual = anomalies - scores @ system.vectors
    return (scores**2 / system.values[: system.n_modes]).sum(1), (residual**2).sum(1)
