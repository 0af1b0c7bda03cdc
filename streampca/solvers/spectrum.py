"""From a decomposition to an eigensystem: how many modes, which are zero, and whether `tol` is met."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.eigensystem import Eigensystem, orientation
from streampca.errors import InputError
from streampca.layout import describe_sample
from streampca.linalg.eigen import ZERO_SHARE, Decomposition, orthonormalize
from streampca.moments import SufficientStatistics
from streampca.solvers.problem import Data, Problem
from streampca.stats.selection import MoreModesNeeded, select
from streampca.typing import Array

_BOUND_BY_TOL = 0.999e-16  # of the largest eigenvalue: singular values down to 1e-8 of the largest


def check_counts(problem: Problem, rows: int, weight: float, features: int, regressors: int) -> None:
    """Refuse what no solver can do. Called before reading, and again once masks are known."""
    if not rows or not features:
        raise InputError(
            "the data has no samples with values (n_samples=0): check the selection and the missing values"
        )
    if rows == 1:
        raise InputError("a single sample (n_samples=1) has no variance: fit at least two, or check `dim`")
    if weight <= problem.ddof:
        raise InputError(
            f"the samples' total weight is {weight:g}, "
            f"and ddof={problem.ddof:g} leaves no degrees of freedom: "
            "`sample_weight` counts repeats, so scale it up or set ddof=0"
        )
    if rows <= regressors:
        raise InputError(
            f"mean, climatology and trend take all {rows} samples' degrees of freedom: "
            "fit a longer record, or a coarser `climatology` or lower `detrend`"
        )
    if isinstance(problem.n_components, int) and problem.n_components > min(rows, features):
        raise InputError(
            f"n_components={problem.n_components} is too many: "
            f"with n_samples={rows} and n_features={features} "
            f"there are at most {min(rows, features)} modes"
        )


def check_before_reading(data: Data, problem: Problem) -> None:
    """Refuse what the shape and the weights already show to be impossible."""
    source, weights = data.source, data.samples.weights
    if weights is not None and len(weights) and not weights.any():
        raise InputError("every sample weight is zero: give at least two samples a positive weight")
    weight = source.n_samples if weights is None else float(weights.sum())
    check_counts(problem, source.n_samples, weight, source.n_features, 0)
    if (inside := data.samples.in_base) is None:
        return
    counted = np.True_ if weights is None else weights > 0
    if not (inside := inside & counted).any():
        ends = " to ".join(describe_sample(source, row) for row in (0, source.n_samples - 1))
        raise incomplete_base(f"holds none of the samples, which run from {ends}")
    if (groups := data.samples.groups) is not None:
        covered = np.zeros(int(groups.max()) + 1, bool)
        covered[groups[inside]] = True
        if (lacking := counted & ~covered[groups]).any():
            example = describe_sample(source, int(lacking.argmax()))
            raise incomplete_base(f"holds no sample in the climatology's group of {example}")


def incomplete_base(
    fault: str = "has no values for some group of the climatology, or too little of a year for `harmonics`",
) -> InputError:
    """Return the error for a fit whose base period does not determine its baseline."""
    return InputError(
        f"`base_period` {fault}: choose a period that the data covers. To start a model that gets those "
        "samples later, use `partial_fit` or `update`"
    )


def spectrum_of(
    problem: Problem, statistics: SufficientStatistics[Any], multiplier: Array, found: Decomposition
) -> Eigensystem:
    """Turn the eigenvalues of the scatter matrix into those of the covariance, with no vectors or errors."""
    counts, regressors = statistics.counts, problem.n_regressors(statistics.regression)
    divisor = problem.divisor(counts)
    variance = statistics.squares * multiplier**2 / divisor
    values = found.values[: min(counts.rows, len(variance))] / divisor
    rank = max(0, min(counts.rows - regressors, int(np.count_nonzero(variance))))
    values[rank:] = 0
    tail_sum = tail_squares = 0.0
    if found.tail_squares is not None and len(values) < rank:
        tail_sum = max(float(variance.sum() - values.sum()), 0.0)
        # The squares lie between those of a flat tail and of one as steep as the last known value allows.
        flat = tail_sum**2 / (rank - len(values))
        tail_squares = max(min(found.tail_squares / divisor**2, tail_sum**2), flat)
    standardized = problem.scaling.standardize is True and problem.scaling.weights is None
    vectors = np.empty((0, len(variance)))
    return Eigensystem(
        values, np.zeros(len(values)), vectors, variance, counts.weight, counts.effective,
        regressors, problem.ddof, tail_sum, tail_squares, standardized,
    )  # fmt: skip


def count_modes(problem: Problem, system: Eigensystem) -> int:
    """Count the modes to keep, or raise `MoreModesNeeded` if the answer lies beyond the known values."""
    wanted, known = problem.n_components, len(system.values)
    if isinstance(wanted, str):
        return max(1, select(system, wanted))
    if isinstance(wanted, float):
        return max(1, select(system, "cumulative", threshold=wanted))
    if not system.complete and (wanted is None or wanted > known):
        raise MoreModesNeeded(
            f"only {known} modes were kept: ask for no more, or raise `memory` and fit again"
        )
    return known if wanted is None else min(wanted, known)


def with_errors(
    problem: Problem, statistics: SufficientStatistics[Any], system: Eigensystem, absolute: Array
) -> Eigensystem:
    """Add relative errors, and put zero for the values that are certainly negligible."""
    values = system.values
    absolute = absolute[: len(values)] / problem.divisor(statistics.counts)
    absolute[max(0, min(statistics.counts.rows - system.n_regressors, system.n_varying)) :] = 0
    least, negligible = values - absolute, ZERO_SHARE * values[0]
    if least[-1] > negligible and np.count_nonzero(least > 0) == len(least):
        return replace(system, errors=absolute / least)
    zero = np.maximum(values, absolute) <= negligible
    errors = np.divide(absolute, least, out=np.full(len(values), np.inf), where=least > 0)
    return replace(system, values=np.where(zero, 0, values), errors=np.where(zero, 0, errors))


def with_rounding(system: Eigensystem, shift: float) -> Eigensystem:
    """Widen the errors to allow for the square root of each eigenvalue to be off by `shift` more."""
    roots = np.sqrt(system.values)
    share = np.divide(shift, roots, out=np.zeros(len(roots)), where=roots > 0)
    return replace(system, errors=system.errors + share * (2 + share))


def worst_error(system: Eigensystem, count: int) -> float:
    """Return the largest error among the first `count` modes that `tol` binds."""
    values, errors = system.values[:count], system.errors[:count]
    if not count:
        return 0.0
    if values[-1] < (bound := _BOUND_BY_TOL * values[0]):
        with np.errstate(invalid="ignore"):
            errors = errors[~(values * (1 + errors) < bound)]
    return float(np.maximum.reduce(errors))


def extract(
    problem: Problem, statistics: SufficientStatistics[Any], multiplier: Array, found: Decomposition
) -> tuple[Eigensystem, int, Array]:
    """Return the eigenvalues with their errors, the count of modes, and that many of `found`'s vectors."""
    system = spectrum_of(problem, statistics, multiplier, found)
    count = count_modes(problem, system)
    vectors = found.vectors(count)
    return with_errors(problem, statistics, system, found.errors(vectors)), count, vectors


def finished(system: Eigensystem, vectors: Array) -> Eigensystem:
    """Add the vectors, signed by convention. Modes of no variance get fixed, arbitrary directions."""
    rank = np.count_nonzero(system.values[: len(vectors)])
    if rank < len(vectors):
        spare = np.random.default_rng(0).standard_normal(vectors[rank:].shape)
        for _ in range(2):
            spare -= spare @ vectors[:rank].T @ vectors[:rank]
            spare = orthonormalize(spare)
        vectors[rank:] = spare
    vectors *= orientation(vectors)[:, None]
    return replace(system, vectors=vectors)
