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


def float32_may_pay(source: Source, problem: Problem) -> bool:
    """Whether the products dominate, the data has no more digits, and only leading modes count."""
    n, p = source.n_samples, source.n_features
    return (
        n * p * min(n, p) >= _FLOAT32_FROM
        and problem.tol >= 4e-7
        and 4 * problem.expected_modes(min(n, p)) <= min(n, p)
        and not isinstance(problem.n_components, str)
        and all(field.packed or np.can_cast(field.array.dtype, np.float32) for field in source.fields)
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
