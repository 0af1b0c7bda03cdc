"""Rules that score each rank by the likelihood of probabilistic PCA."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import gammaln

from streampca.eigensystem import Eigensystem
from streampca.selection.truncation import MoreModesNeeded
from streampca.spectra import degrees_of_freedom, rank, shares, sides
from streampca.typing import Array


def aic(system: Eigensystem) -> int:
    return _best_rank(system, lambda values, n: _log_likelihood(values, n) - _n_parameters(len(values)))


def bic(system: Eigensystem) -> int:
    return _best_rank(
        system, lambda values, n: _log_likelihood(values, n) - _n_parameters(len(values)) * np.log(n) / 2
    )


def minka(system: Eigensystem) -> int:
    return _best_rank(system, _laplace_evidence)


def _best_rank(system: Eigensystem, score: Callable[[Array, float], Array]) -> int:
    """Maximise `score(eigenvalues, n)` over ranks from 0. Wide data swaps samples and features."""
    short, long = sides(system)
    if not system.complete and len(system.values) < short:
        raise MoreModesNeeded(
            f"this rule needs all {short} eigenvalues and {len(system.values)} are known: fit with an exact "
            "solver, or use the rule 'parallel' or 'marchenko_pastur'"
        )
    found = rank(system)
    if found <= short / 2:  # No noise at all. A few exact dependencies only lower the dimension.
        return found
    tall = degrees_of_freedom(system) >= system.n_varying
    return int(np.argmax(score(shares(system)[:found], long + 1 if tall else long)))


def _noise(values: Array) -> Array:
    return np.asarray(np.cumsum(values[::-1])[::-1] / np.arange(len(values), 0, -1))


def _before(terms: Array) -> Array:
    """Entry k is the sum of the first k terms."""
    return np.concatenate([[0], np.cumsum(terms[:-1])])


def _log_likelihood(values: Array, n: float) -> Array:
    discarded = np.arange(len(values), 0, -1)
    return np.asarray(-n / 2 * (_before(np.log(values)) + discarded * np.log(_noise(values))))


def _n_parameters(p: int) -> Array:
    k = np.arange(p)
    return p * k - k * (k - 1) / 2 + 1


def _laplace_evidence(values: Array, n: float) -> Array:
    """Minka's approximation for every rank, in O(p^2) by carrying the Hessian's terms along."""
    p = len(values)
    k = np.arange(p)
    noise, logs = _noise(values), np.log(values)
    gaps_below, gaps_above, gaps_to_noise = np.zeros((3, p))
    with np.errstate(divide="ignore", invalid="ignore"):
        for i in range(p - 1):
            gaps = np.log(values[i] - values[i + 1 :])
            gaps_below[i] = gaps.sum()
            gaps_above[i + 1 :] += gaps - logs[i] - logs[i + 1 :]
            gaps_to_noise[i + 1 :] += np.log(1 / noise[i + 1 :] - 1 / values[i])
        angles = p * k - k * (k + 1) / 2
        hessian = _before(gaps_below + gaps_above) + (p - k) * gaps_to_noise + angles * np.log(n)
        prior = _before(gammaln((p - k) / 2) - (p - k) / 2 * np.log(np.pi) - np.log(2))
        volume = (angles + k) / 2 * np.log(2 * np.pi) - k / 2 * np.log(n)
        evidence = _log_likelihood(values, n) + prior + volume - hessian / 2
    # A rank that splits or holds tied eigenvalues has a singular Hessian, and no approximation.
    return np.where(np.isfinite(evidence), evidence, -np.inf)
