"""Large sparse batches for a stream that keeps only its leading modes.

Adding their rows would make them dense, only for most of each to be discarded. So such a batch is fitted on
its own, at the cost of its stored values, and joins the stream as a merged model would.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from streampca.engine import Executor
from streampca.errors import InputError
from streampca.moments import LowRankFactor
from streampca.solvers.conclude import kept_rank
from streampca.solvers.fit import least_memory, solve
from streampca.solvers.problem import Data
from streampca.solvers.state import StatePolicy, Statistics, exact_rows_fit
from streampca.typing import Array

_ROWS_A_MODE = 4  # that is kept, below which truncating the dense rows is as quick
_TOL = 1e-5  # far below what the truncation loses


def fitted_statistics(
    data: Data, order: Array | None, policy: StatePolicy, earlier: Statistics | None, executor: Executor
) -> Statistics | None:
    """Fit a batch whose column j is feature `order[j]`. Return None if its rows must be added instead."""
    source, problem, modes = data.source, policy.problem, policy.problem.n_components
    if (
        source.sparse is None
        or not isinstance(modes, int)
        or source.n_samples < _ROWS_A_MODE * kept_rank(modes)
    ):
        return None
    if earlier is None or not earlier.scatter.truncated:
        rows = source.n_samples + (0 if earlier is None else earlier.scatter.n_rows)
        if policy.square_fits(source.n_features) or exact_rows_fit(
            rows, source.n_features, problem, policy.memory
        ):
            return None
    # A batch alone may not determine a climatology, and gaps are treated by the stream's mask.
    plain = problem.design.width <= 1 and not problem.has_extra_rows and problem.missing == "raise"
    if (
        not plain
        or source.n_features < kept_rank(modes)
        or (order is not None and problem.scaling.weights is not None)
    ):
        return None
    problem = replace(problem, solver="randomized", tol=_TOL)
    held = earlier.scatter.nbytes if earlier and isinstance(earlier.scatter, LowRankFactor) else 0
    executor = replace(executor, memory=executor.memory - held)
    if least_memory(source, problem, executor) > executor.memory:
        return None
    with suppress(InputError):  # a batch may be too few samples, or too light, to be fitted alone
        statistics = solve(data, problem, executor).statistics
        if order is None:
            return statistics
        columns = order[statistics.columns]
        return replace(
            statistics.select(np.argsort(columns), np.sort(columns)), row_ranges=statistics.row_ranges
        )
    return None
