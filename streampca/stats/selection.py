"""Rules for the number of modes to keep.

`select` applies a rule by name. Most rules read only the eigenvalues: the shape of the scree curve, the
likelihood of probabilistic PCA, or a comparison with pure noise. Cross-validation reads the samples again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import bdtr, gammaln

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.linalg.eigen import svd
from streampca.stats.rank import degrees_of_freedom, numerical_rank, sorted_shape, variance_ratios
from streampca.stats.sums import GroupSums, SumSamples
from streampca.typing import Array

_ROUNDING = 1e-12
_TRACY_WIDOM_99 = 2.0234  # the 99th percentile of the Tracy-Widom distribution

# Parallel analysis
_MAX_BARTLETT_FEATURES = 64  # with more, a correlation matrix's null is taken to be a covariance's
_BATCH_ENTRIES = 2**19

# Cross-validation
_MAX_SCATTER_FEATURES = 1024  # with more, subspace iteration makes several passes in place of one
_FIRST_CANDIDATES = 24
_OVERSAMPLING = 8
_POWER_PASSES = 3
_RUNS_PER_FOLD = 8


class MoreModesNeeded(InputError):
    """A rule's answer depends on eigenvalues that a truncated solver has not found."""


def _more_modes_needed(system: Eigensystem) -> MoreModesNeeded:
    return MoreModesNeeded(
        f"this rule needs more than the {len(system.values)} eigenvalues that are known: "
        "fit with a larger n_components, or with the rule's name as n_components"
    )


def _count_leading(system: Eigensystem, passed: Array) -> int:
    """The number of modes before the first that fails a test."""
    if not passed.all():
        return int(np.argmin(passed))
    if not system.complete and len(passed) < sorted_shape(system)[0]:
        raise _more_modes_needed(system)
    return len(passed)


# Rules of thumb on the scree curve


def cumulative(system: Eigensystem, *, threshold: float = 0.9) -> int:
    """The fewest modes that explain `threshold` of the variance."""
    if not 0 < threshold <= 1:
        raise InputError(f"threshold is a fraction of the variance, above 0 and at most 1, not {threshold}")
    reached = np.cumsum(system.values) / system.total_variance >= threshold - _ROUNDING
    if reached.any():
        return int(np.argmax(reached)) + 1
    if not system.complete:
        raise _more_modes_needed(system)
    return int(np.count_nonzero(system.values))


def kaiser(system: Eigensystem) -> int:
    """The modes above the mean eigenvalue."""
    if not system.standardized:
        raise InputError(
            "Kaiser's rule compares a mode with one variable, which needs variables of equal variance: "
            "fit with standardize=True, or use the rule 'parallel'"
        )
    mean = system.total_variance / system.n_varying * (1 + _ROUNDING)
    above = system.values > mean
    return int(above.sum()) if system.tail_sum <= mean else _count_leading(system, above)


def broken_stick(system: Eigensystem) -> int:
    """The leading modes whose share beats that of the matching piece of a stick broken at random."""
    known, count = variance_ratios(system), sorted_shape(system)[0]
    pieces = np.cumsum(1 / np.arange(count, 0, -1))[::-1] / count
    return _count_leading(system, known > pieces[: len(known)])


def elbow(system: Eigensystem) -> int:
    """The modes before the point of the scree curve that lies furthest below its chord."""
    known, count = variance_ratios(system), sorted_shape(system)[0]
    if count < 3:
        return 1
    if system.complete or len(known) == count:
        curve = np.pad(known, (0, count - len(known)))
        return max(1, int(np.argmax(np.linspace(curve[0], curve[-1], count) - curve)))
    # The chord ends between zero and the tail's mean. Both must give one elbow, among the known modes.
    elbows = set()
    for end in (0, system.tail_sum / system.total_variance / (count - len(known))):
        curve = np.append(known, end)
        elbows.add(int(np.argmax(np.linspace(known[0], end, count)[: len(curve)] - curve)))
    if len(elbows) > 1 or len(known) in elbows:
        raise _more_modes_needed(system)
    return max(1, elbows.pop())


# The likelihood of probabilistic PCA


def aic(system: Eigensystem) -> int:
    """The rank that minimises Akaike's information criterion."""
    return _best_rank(system, lambda values, n: _log_likelihood(values, n) - _n_parameters(len(values)))


def bic(system: Eigensystem) -> int:
    """The rank that minimises the Bayesian information criterion."""
    return _best_rank(
        system, lambda values, n: _log_likelihood(values, n) - _n_parameters(len(values)) * np.log(n) / 2
    )


def minka(system: Eigensystem) -> int:
    """The rank with the greatest evidence, by Minka's Laplace approximation."""
    return _best_rank(system, _laplace_evidence)


def _best_rank(system: Eigensystem, score: Callable[[Array, float], Array]) -> int:
    """Maximise `score(eigenvalues, n)` over ranks from 0. Wide data swaps samples and features."""
    short, long = sorted_shape(system)
    if not system.complete and len(system.values) < short:
        raise MoreModesNeeded(
            f"this rule needs all {short} eigenvalues and {len(system.values)} are known: fit with an exact "
            "solver, or use the rule 'parallel' or 'marchenko_pastur'"
        )
    found = numerical_rank(system)
    if found <= short / 2:  # No noise at all. A few exact dependencies only lower the dimension.
        return found
    tall = degrees_of_freedom(system) >= system.n_varying
    return int(np.argmax(score(variance_ratios(system)[:found], long + 1 if tall else long)))


def _noise_variances(values: Array) -> Array:
    """Entry k is the mean of the eigenvalues that a model of rank k discards."""
    return np.asarray(np.cumsum(values[::-1])[::-1] / np.arange(len(values), 0, -1))


def _exclusive_cumsum(terms: Array) -> Array:
    """Entry k is the sum of the first k terms."""
    return np.concatenate([[0], np.cumsum(terms[:-1])])


def _log_likelihood(values: Array, n: float) -> Array:
    """Entry k is the maximised log-likelihood at rank k, up to a constant."""
    discarded = np.arange(len(values), 0, -1)
    return np.asarray(
        -n / 2 * (_exclusive_cumsum(np.log(values)) + discarded * np.log(_noise_variances(values)))
    )


def _n_parameters(p: int) -> Array:
    """Entry k is the number of free parameters at rank k."""
    k = np.arange(p)
    return p * k - k * (k - 1) / 2 + 1


def _laplace_evidence(values: Array, n: float) -> Array:
    """Minka's approximation for every rank, in O(p^2) by carrying the Hessian's terms along."""
    p = len(values)
    k = np.arange(p)
    noise, logs = _noise_variances(values), np.log(values)
    gaps_below, gaps_above, gaps_to_noise = np.zeros((3, p))
    with np.errstate(divide="ignore", invalid="ignore"):
        for i in range(p - 1):
            gaps = np.log(values[i] - values[i + 1 :])
            gaps_below[i] = gaps.sum()
            gaps_above[i + 1 :] += gaps - logs[i] - logs[i + 1 :]
            gaps_to_noise[i + 1 :] += np.log(1 / noise[i + 1 :] - 1 / values[i])
        angles = p * k - k * (k + 1) / 2
        hessian = _exclusive_cumsum(gaps_below + gaps_above) + (p - k) * gaps_to_noise + angles * np.log(n)
        prior = _exclusive_cumsum(gammaln((p - k) / 2) - (p - k) / 2 * np.log(np.pi) - np.log(2))
        volume = (angles + k) / 2 * np.log(2 * np.pi) - k / 2 * np.log(n)
        evidence = _log_likelihood(values, n) + prior + volume - hessian / 2
    # A rank that splits or holds tied eigenvalues has a singular Hessian, and no approximation.
    return np.where(np.isfinite(evidence), evidence, -np.inf)


# Comparison with pure noise of the same shape


def marchenko_pastur(system: Eigensystem) -> int:
    """The leading modes above the noise bulk's edge, by more than its Tracy-Widom fluctuation."""
    known = variance_ratios(system)
    k = np.arange(len(known))
    short, long = (size - k for size in sorted_shape(system))
    rest = np.cumsum(system.values[::-1])[::-1][: len(known)] + system.tail_sum
    a, b = np.sqrt(short - 0.5), np.sqrt(long - 0.5)
    edge = (a + b) ** 2 + _TRACY_WIDOM_99 * (a + b) * np.cbrt(1 / a + 1 / b)
    passed = known > edge * rest / system.total_variance / (short * long)
    if system.complete:
        passed[numerical_rank(system) :] = False
    return _count_leading(system, passed)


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
    known = variance_ratios(system)
    seed = np.random.SeedSequence(random_state)
    if system.standardized and system.n_varying <= _MAX_BARTLETT_FEATURES:
        variances = system.feature_variance[system.feature_variance > 0]
        null = correlation_null(degrees_of_freedom(system), variances, replicates, seed)
        return _count_leading(system, (null[:, : len(known)] >= known).sum(0) < allowed)
    # Test ever more modes until one fails, so that the cost follows the answer.
    passed = np.ones(0, bool)
    while passed.all() and len(passed) < len(known):
        modes = np.arange(len(passed), min(len(known), 3 * len(passed) + 24))
        exceedances = wishart_exceedances(known[modes], modes, *sorted_shape(system), replicates, seed)
        passed = np.append(passed, exceedances < allowed)
    return _count_leading(system, passed)


def correlation_null(dof: int, variances: Array, replicates: int, seed: np.random.SeedSequence) -> Array:
    """Draw (replicates, p) descending variance ratios of independent features scaled to `variances`."""
    rng = np.random.default_rng(seed)
    p = len(variances)
    diagonal = np.arange(min(p, dof))
    spectra = []
    for size in _batch_sizes(replicates, p * p):
        factor = np.tril(rng.standard_normal((size, p, len(diagonal))))
        factor[:, diagonal, diagonal] = np.sqrt(rng.chisquare(dof - diagonal, (size, len(diagonal))))
        factor *= np.sqrt(variances / variances.sum() / (factor**2).sum(2))[..., None]
        spectra.append(np.linalg.eigvalsh(factor @ factor.mT)[:, ::-1])
    return np.concatenate(spectra)


def wishart_exceedances(
    observed: Array, modes: Array, short: int, long: int, replicates: int, seed: np.random.SeedSequence
) -> Array:
    """Count, for each of `modes` (from 0), the white Wishart matrices whose ratio is above `observed`.

    The matrices are drawn in bidiagonal form. The signs of the pivots of B B' - x count the eigenvalues
    above x, so none is ever computed.
    """
    rng = np.random.default_rng(seed)
    steps = np.arange(short)[:, None]
    exceedances = np.zeros(len(modes), int)
    for size in _batch_sizes(replicates, short):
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


def _batch_sizes(replicates: int, entries_per_replicate: int) -> list[int]:
    size = max(32, _BATCH_ENTRIES // entries_per_replicate)
    return [min(size, replicates - start) for start in range(0, replicates, size)]


# Cross-validation


def cross_validate(
    system: Eigensystem, sum_samples: SumSamples, *, folds: int = 5, random_state: int | None = 0
) -> int:
    """The rank that best predicts held-out entries, with every rank scored from the same sums.

    The samples are split into folds, and each fold's basis comes from the other folds. Each entry of a
    held-out sample is then predicted by least squares from that sample's other entries.
    """
    dof, p = degrees_of_freedom(system), system.n_features
    if not 2 <= folds <= dof:
        raise InputError(f"folds must be from 2 to the data's {dof} degrees of freedom, not {folds}")
    # Runs of neighbours stay together, so that serial correlation does not leak into the basis.
    fold_sums = partial(GroupSums, n_groups=folds, run_length=max(1, dof // (folds * _RUNS_PER_FOLD)))
    max_rank = min(system.n_varying - 1, dof * (folds - 1) // folds - 1)
    if max_rank < 1:
        return 0
    if p <= _MAX_SCATTER_FEATURES:
        scatters = list(sum_samples(partial(fold_sums, _scatter, (p, p))).sums.values())
        total = np.sum(scatters, axis=0)
        errors = np.zeros(max_rank + 1)
        for scatter in scatters:
            basis = np.linalg.eigh(total - scatter).eigenvectors[:, ::-1][:, :max_rank]
            errors += prediction_errors(basis, scatter @ basis, np.diag(scatter))
        return _smallest_best_rank(errors)
    rng, candidates = np.random.default_rng(random_state), min(max_rank, _FIRST_CANDIDATES)
    while True:
        start = rng.standard_normal((p, min(p, candidates + _OVERSAMPLING)))
        best = _smallest_best_rank(
            _errors_by_iteration(sum_samples, fold_sums, [start] * folds)[: candidates + 1]
        )
        if best <= 0.75 * candidates or candidates == max_rank:
            return best
        candidates = min(max_rank, 3 * candidates)


def prediction_errors(basis: Array, product: Array, squares: Array) -> Array:
    """The summed squared error at ranks 0 to k, from a (p, k) basis, S @ basis and the diagonal of S."""
    scores = basis.T @ product
    steps = basis * (basis @ (np.triu(scores) + np.triu(scores, 1)) - 2 * product)
    residuals = np.maximum(squares[:, None] + np.cumsum(steps, axis=1), 0)
    # Leaving an entry out of the fit divides its residual by one minus its leverage.
    free = 1 - np.cumsum(basis**2, axis=1)
    errors = np.where(free > 1e-6, residuals / np.maximum(free, 1e-6) ** 2, squares[:, None])
    return np.append(squares.sum(), errors.sum(0))


def _smallest_best_rank(errors: Array) -> int:
    """The smallest rank whose error is the least, to within rounding."""
    return int(np.argmax(errors <= errors.min() + 1e-11 * errors[0]))


def _errors_by_iteration(sum_samples: SumSamples, fold_sums: partial[GroupSums], bases: list[Array]) -> Array:
    """Find each fold's basis by subspace iteration on the other folds, without a p x p matrix."""
    p, width = bases[0].shape
    for _ in range(_POWER_PASSES):
        term = partial(_training_products, bases)
        products = sum_samples(partial(fold_sums, term, (len(bases), p, width), pooled=True)).sums[0]
        bases = [svd(product)[0] for product in products]
    held_out = sum_samples(partial(fold_sums, partial(_held_out_products, bases), (p, width + 1))).sums
    errors = [prediction_errors(bases[fold], sums[:, 1:], sums[:, 0]) for fold, sums in held_out.items()]
    return np.asarray(np.sum(errors, axis=0))


def _scatter(fold: int, samples: Array) -> Array:
    return samples.T @ samples


def _training_products(bases: list[Array], fold: int, samples: Array) -> Array:
    """What these samples add to S @ basis, for each fold that trains on them."""
    products = np.zeros((len(bases), *bases[0].shape))
    for other, basis in enumerate(bases):
        if other != fold:
            np.matmul(samples.T, samples @ basis, out=products[other])
    return products


def _held_out_products(bases: list[Array], fold: int, samples: Array) -> Array:
    """What these samples add to the diagonal of their own fold's S, and to its S @ basis."""
    return np.column_stack([np.einsum("ij,ij->j", samples, samples), samples.T @ (samples @ bases[fold])])


# The rules by name

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "cumulative": cumulative,
    "kaiser": kaiser,
    "elbow": elbow,
    "broken_stick": broken_stick,
    "parallel": parallel,
    "aic": aic,
    "bic": bic,
    "minka": minka,
    "mle": minka,
    "marchenko_pastur": marchenko_pastur,
    "cv": cross_validate,
}
RULES = tuple(_FUNCTIONS)
NEED_DATA = ("cv",)
NEED_ALL_MODES = ("aic", "bic", "minka", "mle")


def check_rule(name: str) -> None:
    """Raise an InputError unless a rule has this name."""
    if name not in RULES:
        raise InputError(f"unknown rule {name!r}: choose one of {', '.join(RULES)}")


def select(system: Eigensystem, rule: str, sum_samples: SumSamples | None = None, /, **options: Any) -> int:
    """The number of modes that `rule` keeps, which is 0 where it finds only noise.

    `sum_samples` makes a pass over the data, for the rules that need one. Raises `MoreModesNeeded` if the
    answer depends on eigenvalues that `system` lacks.
    """
    check_rule(rule)
    function = _FUNCTIONS[rule]
    accepted = function.__kwdefaults__ or {}
    if unknown := options.keys() - accepted:
        raise InputError(
            f"the rule {rule!r} has no option {min(unknown)!r}: it takes {', '.join(accepted) or 'none'}"
        )
    if rule in NEED_DATA and sum_samples is None:
        raise InputError(f"the rule {rule!r} reads the samples again: call select({rule!r}, data)")
    arguments = (system, sum_samples) if rule in NEED_DATA else (system,)
    return function(*arguments, **options) if system.n_varying else 0
