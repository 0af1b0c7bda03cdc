"""When a fit may multiply in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.linalg.eigen import FLOAT32_EPSILON
from streampca.moments import SufficientStatistics
from streampca.preprocess.regression import FLOAT32_CANCELLATION, FLOAT32_RANGE, column_squares
from streampca.readers import Source
from streampca.solvers.problem import Problem
from streampca.typing import Array

_FLOAT32_FROM = 2e9  # the multiplications from which float32 is worth the risk of a second pass
_SAMPLE_SHARE = 0.03  # of the multiplications of a pass, that a sample may cost
_SAMPLE_OVERHEAD = 5e8  # the multiplications that take as long as starting on a sample


def float32_may_pay(source: Source, problem: Problem) -> bool:
    """Whether the products dominate, the data has no more digits, and the modes may keep theirs."""
    n, p = source.n_samples, source.n_features
    return (
        n * p * min(n, p) >= _FLOAT32_FROM
        and problem.tol >= 4e-7
        and not problem.has_extra_rows  # float32 would spoil these small differences of large cycles
        and (has_few_modes(source, problem) or can_sample(source, problem))
        and not isinstance(problem.n_components, str)
        and all(field.packed or np.can_cast(field.array.dtype, np.float32) for field in source.fields)
    )


def has_few_modes(source: Source, problem: Problem) -> bool:
    """Whether only leading modes count, for which float32 is usually enough."""
    side = min(source.n_samples, source.n_features)
    return 4 * problem.expected_modes(side) <= side


def sample_lines(source: Source, problem: Problem) -> int:
    """Return the rows or columns that show roughly how weak the last wanted mode is."""
    return 5 * problem.expected_modes(min(source.n_samples, source.n_features)) // 4 + 80


def can_sample(source: Source, problem: Problem) -> bool:
    """Whether the spectrum of so many lines costs little beside the products of a pass."""
    side, length = sorted((source.n_samples, source.n_features))
    lines = sample_lines(source, problem)
    return (
        isinstance(problem.n_components, int)
        and not source.from_dask  # a few of its blocks may need all of its graph
        and _SAMPLE_SHARE * length * side**2 >= _SAMPLE_OVERHEAD + lines**2 * (2 * side + 8 * lines)
    )


def float32_holds_residuals(statistics: SufficientStatistics[Any], multiplier: Array) -> bool:
    """Whether float32 holds the residuals, and keeps enough of them once climatology and trend are gone."""
    squares, fitted = statistics.squares, statistics.regression.data
    if len(fitted) > 1 and (column_squares(fitted) > FLOAT32_CANCELLATION * squares).any():
        return False
    # Packed values may lie closer together than float32 can place their mean.
    rounded = (FLOAT32_EPSILON * statistics.regression.mean() * multiplier) ** 2
    if statistics.counts.weight * rounded.sum() > squares @ multiplier**2:
        return False
    sizes = (squares.max(), squares[squares > 0].min(initial=1), (squares * multiplier**2).max())
    return all(FLOAT32_RANGE[0] < size < FLOAT32_RANGE[1] for size in sizes)
