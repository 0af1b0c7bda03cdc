"""Rules that compare each eigenvalue with what pure noise of the same shape would give."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import bdtr

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.selection.truncation import leading_run
from streampca.spectra import degrees_of_freedom, rank, shares, sides
from streampca.typing import Array

_TRACY_WIDOM_99 = 2.0234
_MAX_BARTLETT_FEATURES = 64
_BATCH_ENTRIES = 2**19


def marchenko_pastur(system: Eigensystem) -> int:
    """The leading modes above the noise bulk's edge, by more than its Tracy-Widom fluctuation."""
    known = shares(system)
    k = np.arange(len(known))
    short, long = (side - k for side in sides(system))
    rest = np.cumsum(system.values[::-1])[::-1][: len(known)] + system.tail_sum
    a, b = np.sqrt(short - 0.5), np.sqrt(long - 0.5)
    edge = (a + b) ** 2 + _TRACY_WIDOM_99 * (a + b) * np.cbrt(1 / a + 1 / b)
    passed = known > edge * rest / system.total_variance / (short * long)
    if system.complete:
        passed[rank(system) :] = False
    return leading_run(system, passed)


def parallel(
    system: Eigensystem, *, quantile: float = 0.95, replicates: int = 1000, random_state: int | None = 0
) -> int:
    """Horn's rule: the leading modes whose share beats `quantile` of the same mode's shares in noise."""
    if not 0 < quantile < 1:
        raise InputError(f"quantile must lie between 0 and 1, not {quantile}")
    # The null is itself a sample: allow as many exceedances as keep the level with 95% confidence.
    allowed = np.count_nonzero(bdtr(np.arange(replicates), replicates, 1 - quantile) <= 0.05)
    if not allowed:
        raise InputError(f"quantile={quantile} needs replicates={int(3 / (1 - quantile)) + 1} or more")
    known = shares(system)
    seed = np.random.SeedSequence(random_state)
    if system.standardized and system.n_varying <= _MAX_BARTLETT_FEATURES:
        variances = system.feature_variance[system.feature_variance > 0]
        null = correlation_null(degrees_of_freedom(system), variances, replicates, seed)
        return leading_run(system, (null[:, : len(known)] >= known).sum(0) < allowed)
    return _run_in_stages(
        system,
        lambda modes: wishart_exceedances(known[modes], modes, *sides(system), replicates, seed) < allowed,
    )


def _run_in_stages(system: Eigensystem, test: Callable[[Array], Array]) -> int:
    """Test ever more modes until one fails, so that the cost follows the answer."""
    count = len(shares(system))
    passed = np.ones(0, bool)
    while passed.all() and len(passed) < count:
        passed = np.append(passed, test(np.arange(len(passed), min(count, 3 * len(passed) + 24))))
    return leading_run(system, passed)


def correlation_null(dof: int, variances: Array, replicates: int, seed: np.random.SeedSequence) -> Array:
    """(replicates, p) descending shares of independent features that are scaled to `variances`."""
    rng = np.random.default_rng(seed)
    p = len(variances)
    diagonal = np.arange(min(p, dof))
    spectra = []
    for size in _batches(replicates, p * p):
        factor = np.tril(rng.standard_normal((size, p, len(diagonal))))
        factor[:, diagonal, diagonal] = np.sqrt(rng.chisquare(dof - diagonal, (size, len(diagonal))))
        factor *= np.sqrt(variances / variances.sum() / (factor**2).sum(2))[..., None]
        spectra.append(np.linalg.eigvalsh(factor @ factor.mT)[:, ::-1])
    return np.concatenate(spectra)


def wishart_exceedances(
    observed: Array, modes: Array, short: int, long: int, replicates: int, seed: np.random.SeedSequence
) -> Array:
    """For each of `modes` (from 0), in how many white Wishart matrices its share is above `observed`.

    The matrices are drawn in bidiagonal form. The signs of the pivots of B B' - x count the eigenvalues
    above x, so none is ever computed.
    """
    rng = np.random.default_rng(seed)
    steps = np.arange(short)[:, None]
    exceedances = np.zeros(len(modes), int)
    for size in _batches(replicates, short):
        main = rng.chisquare(long - steps, (short, size))
        below = np.zeros((short, size))
        below[1:] = rng.chisquare(short - steps[1:], (short - 1, size))
        diagonal, coupling = main + below, np.roll(main, 1, axis=0) * below
        shift = observed[:, None] * diagonal.sum(0) * (1 - 1e-12)
        pivot, above = np.ones_like(shift), np.zeros(shift.shape, np.int32)
        for step in range(short):
            np.divide(coupling[step], pivot, out=pivot)
            pivot += shift
            np.subtract(diagonal[step], pivot, out=pivot)
            above += pivot > 0
        exceedances += (above > modes[:, None]).sum(1)
    return exceedances


def _batches(replicates: int, entries_each: int) -> list[int]:
    size = max(32, _BATCH_ENTRIES // entries_each)
    return [min(size, replicates - start) for start in range(0, replicates, size)]
