"""Sparse PCA from the state that a fit or a stream leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt
from typing import Any

import numpy as np
from dask.utils import format_bytes

from streampca.eigensystem import orientation
from streampca.engine import (
    USABLE,
    BlockPlan,
    Cost,
    Executor,
    Footprint,
    enough_memory,
)
from streampca.errors import AccuracyError, InputError
from streampca.linalg.eigen import symmetric_decomposition
from streampca.models.sparse.alternation import (
    ElasticNet,
    Modes,
    Sparsity,
    Thresholding,
    adjusted_variances,
    alternate,
)
from streampca.models.sparse.anomaly_passes import anomaly_passes
from streampca.moments import LowRankFactor, RFactor, ScatterMatrix, SufficientStatistics
from streampca.solvers.fit import least_memory, solve
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.spectrum import check_before_reading
from streampca.typing import Array

_RIDGE = 1e-6
_MATRICES = 7  # of p by p: the state, the covariance, the modes' factors, and one factor's update
_VECTORS = 14  # for each mode, in the alternation
_BASIS = 8  # vectors for each mode, in a pass over wide data
_DOUBLE_TOL = 1e-7  # a `tol` that rules out float32 products, whose rounding would exceed the ridge
_CHOOSING_PASSES, _MOST_PASSES = 8, 100
_FIRST_TOL = 1e-3
_HELD_VALUES = 1 << 20  # thresholding holds samples, or a covariance, of up to this size
_EXACT_SIDE = 2048  # up to this shorter side, passes start from an exact solver's axes


@dataclass(frozen=True, eq=False)
class SparseSolution(Solution):
    """With sparse loadings as the vectors, and adjusted variances as the values."""

    steps: int = 0


def _regresses(sparsity: Sparsity, samples: int, features: int) -> bool:
    return samples >= features if sparsity.ridge is None else bool(np.isfinite(sparsity.ridge))


def _net_bytes(features: int, modes: int) -> float:
    return 8 * features * (_MATRICES * features + _VECTORS * modes) / USABLE


def _refusal(features: int, needed: float, executor: Executor, way_out: str) -> InputError:
    return InputError(
        f"sparse modes of {features} features do not fit a budget of {format_bytes(executor.memory)}: "
        f"set memory={enough_memory(needed)}, or {way_out}"
    )


def _truncated(statistics: SufficientStatistics[Any]) -> bool:
    return isinstance(statistics.scatter, LowRankFactor) and (
        statistics.scatter.discarded_norm > 0 or statistics.scatter.rounding > 0
    )


def _covariance(state: ScatterMatrix | RFactor | LowRankFactor, scale: Array) -> Array:
    if isinstance(state, ScatterMatrix):
        state.flush()
        matrix = state.total + np.tril(state.total, -1).T
    else:
        rows = state.factor if isinstance(state, RFactor) else np.concatenate(state.parts, dtype=np.float64)
        matrix = rows.T @ rows
    matrix *= scale
    matrix *= scale[:, None]
    return np.asarray(matrix)


def _through(parts: list[Array], scale: Array | float, vectors: Array) -> Array:
    """`vectors` times the cross-product of scaled rows."""
    vectors = vectors * scale
    return np.asarray(sum((vectors @ part.T) @ part for part in parts) * scale)


def _check_rank(values: Array, modes: int) -> None:
    if (rank := np.count_nonzero(values[:modes] > 1e-13 * values[:1].sum())) < modes:
        raise InputError(f"n_components={modes} is too many: the data so far varies in {rank} direction(s)")


def _sparse_solution(
    solution: Solution, sparsity: Sparsity, found: Modes, images: Array, form: str
) -> SparseSolution:
    loadings = found.loadings
    system, values = solution.eigensystem, adjusted_variances(loadings, images)
    system = replace(
        system,
        values=values,
        errors=np.full(len(values), sparsity.tol),
        vectors=loadings * orientation(loadings)[:, None] + 0.0,  # the sum turns -0.0 into 0.0
        tail_sum=max(system.total_variance - float(values.sum()), 0.0),
        tail_squares=0.0,
    )
    return SparseSolution(**vars(replace(solution, eigensystem=system, solver=form)), steps=found.steps)


def _by_elastic_net(matrix: Array, axes: Array, sparsity: Sparsity) -> tuple[Modes, Array]:
    total = matrix.trace()
    # In extreme units, 1e-6 would swamp the variances or be lost in their rounding.
    ridge = min(_RIDGE, _RIDGE * total / len(matrix)) if sparsity.ridge is None else sparsity.ridge
    ridge = max(ridge, 1e-12 * total)
    matrix[np.diag_indices_from(matrix)] += ridge

    def covary(rows: Array) -> Array:
        return np.asarray(rows @ matrix - ridge * rows)

    found = alternate(covary, ElasticNet(matrix, sparsity), axes)
    return found, covary(found.loadings)


def sparsify(solution: Solution, sparsity: Sparsity, executor: Executor) -> SparseSolution:
    statistics, system, modes = solution.statistics, solution.eigensystem, len(sparsity.amounts)
    state, features = statistics.scatter, len(statistics.columns)
    if modes > features or system.n_samples <= system.ddof:
        _check_rank(system.values, modes)
    scale = solution.preprocessor.multiplier / np.sqrt(system.n_samples - system.ddof)
    regresses = _regresses(sparsity, statistics.counts.rows, features)
    dense = regresses or not isinstance(state, LowRankFactor)
    if dense and (_truncated(statistics) or _net_bytes(features, modes) > executor.memory):
        raise _refusal(features, 1.5 * _net_bytes(features, modes), executor, "ridge=inf")
    covary: Callable[[Array], Array]
    with executor.dense_algebra(isqrt(features * min(features, statistics.counts.rows)) // 2):
        if dense:
            matrix = _covariance(state, scale)
            principal = symmetric_decomposition(matrix.copy())
            values, axes, covary = principal.values, principal.vectors(modes), matrix.__rmatmul__
            del principal  # it holds a second matrix
        else:
            values, axes, covary = system.values, system.vectors, partial(_through, state.parts, scale)
        _check_rank(values, modes)
        if regresses:
            return _sparse_solution(
                solution, sparsity, *_by_elastic_net(matrix, axes, sparsity), "elastic net"
            )
        found = alternate(covary, Thresholding(sparsity), axes)
    result = _sparse_solution(solution, sparsity, found, covary(found.loadings), "thresholding")
    if _truncated(statistics):
        # Any variance may lack as much as the stream's largest discarded eigenvalue.
        lost = state.discarded_norm / (system.n_samples - system.ddof)
        result.eigensystem.errors[:] += lost / np.maximum(result.eigensystem.values, 1e-16 * values[0])
    return result


def _held(data: Data) -> bool:
    return data.source.n_features * min(data.source.n_samples, data.source.n_features) <= _HELD_VALUES


def _exact_start(data: Data) -> bool:
    return min(data.source.n_samples, data.source.n_features) <= _EXACT_SIDE


def _pass_plan(data: Data, modes: int, executor: Executor) -> BlockPlan:
    features = data.source.n_features
    basis, shared = 8 * features * _BASIS * modes, 8 * features * (6 * modes + 24)
    footprint = Footprint("rows", max(64 * features, 1 << 19), per_value=26)
    if _held(data):
        footprint = footprint._replace(
            shared=shared + 8 * features * (data.source.n_samples + _VECTORS * modes)
        )
    else:
        cost = Cost(passes=10, products=10, per_value=_BASIS * modes / 2e10)
        footprint = footprint._replace(shared=shared + 4 * basis, state=2 * basis, cost=cost)
    return executor.plan(data.source, footprint)


def _by_passes(
    data: Data, problem: Problem, solution: Solution, sparsity: Sparsity, executor: Executor
) -> SparseSolution:
    """Soft thresholding where the fit has not kept the rows. What it did keep depends on the budget.

    Unless the rows are few, each pass multiplies some vectors by the covariance, which gives an approximation
    that is exact for them. The alternation runs on that, and its result is among the next pass's vectors.
    """
    system, modes = solution.eigensystem, len(sparsity.amounts)
    _check_rank(system.values, modes)
    with anomaly_passes(_pass_plan(data, modes, executor), data, problem, solution, executor) as passes:

        def result() -> SparseSolution:
            counted = replace(solution, passes=solution.passes + passes.made)
            return _sparse_solution(counted, sparsity, found, covary(found.loadings), "thresholding")

        axes = system.vectors
        if _held(data):
            covary = partial(_through, passes.rows(), passes.divisor**-0.5)
            found = alternate(covary, Thresholding(sparsity), axes)
            return result()
        if _exact_start(data):
            factor = axes * np.sqrt(system.values[:modes, None])
        else:
            axes, factor = passes.seeded_axes(modes, (_BASIS * modes, system.n_features), problem.seed)
        covary = partial(_through, [factor], 1.0)
        # The alternation need be no more exact than the approximation is.
        regress = Thresholding(replace(sparsity, tol=max(sparsity.tol, _FIRST_TOL)))
        found = alternate(covary, regress, axes)
        recent = [found]
        for turn in range(min(_MOST_PASSES, sparsity.max_iter)):
            stacked = [axes, covary(found.axes), *(part for each in recent for part in each[:2])]
            del covary, factor
            factor = passes.factor(np.concatenate(stacked))
            covary = partial(_through, [factor], 1.0)
            # The path decides which features are chosen, so it is taken anew as the approximation improves.
            choose = sparsity.counted and turn < _CHOOSING_PASSES
            found = alternate(covary, regress, axes if choose else found.axes, choose=choose)
            change = float(np.abs(found.loadings - recent[-1].loadings).max())
            if change <= sparsity.tol / 4 and regress.sparsity.tol == sparsity.tol:
                return result()
            regress.sparsity = replace(sparsity, tol=max(sparsity.tol, min(change / 100, _FIRST_TOL)))
            recent = [*recent[-2:], found]
    raise sparsity.not_converged()


def _check_budget(data: Data, problem: Problem, executor: Executor, own: float, way_out: str) -> None:
    needed = max(own, least_memory(data.source, problem, executor))
    if needed > executor.memory:
        raise _refusal(data.source.n_features, needed, executor, way_out)


def _principal(data: Data, problem: Problem, modes: int, executor: Executor) -> Solution:
    """The fit that thresholding follows. Where it is to start from that fit's axes, they are exact."""
    source = data.source
    if _exact_start(data):
        solver = "gram" if source.n_samples < source.n_features else "covariance"
        problem = replace(problem, solver=solver, tol=_DOUBLE_TOL)
    elif problem.scaling.standardize:
        problem = replace(problem, tol=_DOUBLE_TOL)  # float32 would leave its rounding in the scales
    _check_budget(
        data, problem, executor, _pass_plan(data, modes, executor).memory, "fit less data or fewer modes"
    )
    try:
        return solve(data, problem, executor)
    except AccuracyError:
        if not _exact_start(data):
            raise
    return solve(data, replace(problem, solver="tsqr"), executor)


def solve_sparse(data: Data, problem: Problem, sparsity: Sparsity, executor: Executor) -> SparseSolution:
    """Each way may end at another optimum, so shape and options choose it, and never the budget."""
    check_before_reading(data, problem)
    source, modes, passes = data.source, len(sparsity.amounts), 0
    features = source.n_features
    small_and_tall = _held(data) and source.n_samples >= features
    if not _regresses(sparsity, source.n_samples, features) and not small_and_tall:
        solution = _principal(data, problem, modes, executor)
        # A mask may leave fewer features than samples.
        passes, features = solution.passes, len(solution.statistics.columns)
        regresses = _regresses(sparsity, solution.statistics.counts.rows, features)
        if (regresses or _held(data)) and _exact_start(data) and not _truncated(solution.statistics):
            return sparsify(solution, sparsity, executor)
        if not regresses:
            return _by_passes(data, problem, solution, sparsity, executor)
        del solution
    problem = replace(problem, n_components=1, solver="covariance", tol=_DOUBLE_TOL)
    way_out = "fit fewer features" if _held(data) else "ridge=inf"
    _check_budget(data, problem, executor, _net_bytes(features, modes), way_out)
    solution = solve(data, problem, executor)
    return sparsify(replace(solution, passes=passes + solution.passes), sparsity, executor)
