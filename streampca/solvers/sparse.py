"""Sparse PCA from the state that a fit or a stream leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from dask.utils import format_bytes

from streampca.eigensystem import Array, orientation
from streampca.errors import InputError
from streampca.graph import Resources
from streampca.preprocess import Block
from streampca.solvers.alternation import (
    ElasticNet,
    Modes,
    Sparsity,
    Thresholding,
    adjusted_variances,
    alternate,
)
from streampca.solvers.costs import USABLE, enough_memory
from streampca.solvers.fitting import solve
from streampca.solvers.planner import candidate_plans
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.rereading import Rereading, RowAnomalies
from streampca.solvers.stepping import check_before_reading
from streampca.updaters import Covariance, LowRank, Product, Summary, Triangle

_RIDGE = 1e-6
_MATRICES = 7  # of p by p: the state, the covariance, the modes' factors, and one factor's update
_VECTORS = 14  # for each mode, in the alternation
_BASIS = 8  # vectors for each mode, in a pass over wide data
_DOUBLE_TOL = 1e-7  # a `tol` that rules out float32 products, whose rounding would exceed the ridge
_CHOOSING_PASSES, _MOST_PASSES = 8, 100
_FIRST_TOL = 1e-3
_THREADED_VALUES = 1 << 22  # smaller products lose more by waking BLAS threads than they gain


@dataclass(frozen=True, eq=False)
class SparseSolution(Solution):
    """With sparse loadings as the vectors, and adjusted variances as the values."""

    steps: int = 0


def _regresses(sparsity: Sparsity, samples: int, features: int) -> bool:
    return samples >= features if sparsity.ridge is None else bool(np.isfinite(sparsity.ridge))


def _net_bytes(features: int, modes: int) -> float:
    return 8 * features * (_MATRICES * features + _VECTORS * modes) / USABLE


def _refusal(features: int, needed: float, resources: Resources, way_out: str) -> InputError:
    return InputError(
        f"sparse modes of {features} features do not fit a budget of {format_bytes(resources.memory)}: "
        f"set memory={enough_memory(needed)}, or {way_out}"
    )


def _truncated(summary: Summary[Any]) -> bool:
    return isinstance(summary.residuals, LowRank) and (
        summary.residuals.lost > 0 or summary.residuals.rounded
    )


def _covariance(state: Covariance | Triangle | LowRank, scale: Array) -> Array:
    if isinstance(state, Covariance):
        state.settle()
        matrix = state.total + np.tril(state.total, -1).T
    else:
        rows = state.factor if isinstance(state, Triangle) else np.concatenate(state.parts, dtype=np.float64)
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


def sparsify(solution: Solution, sparsity: Sparsity, resources: Resources) -> SparseSolution:
    summary, system, modes = solution.summary, solution.eigensystem, len(sparsity.amounts)
    state, features = summary.residuals, len(summary.columns)
    if modes > features or system.n_samples <= system.ddof:
        _check_rank(system.values, modes)
    scale = solution.preprocessor.multiplier / np.sqrt(system.n_samples - system.ddof)
    regresses = _regresses(sparsity, summary.counts.rows, features)
    dense = regresses or not isinstance(state, LowRank)
    if dense and (_truncated(summary) or _net_bytes(features, modes) > resources.memory):
        raise _refusal(features, 1.5 * _net_bytes(features, modes), resources, "ridge=inf")
    covary: Callable[[Array], Array]
    small = features * min(features, summary.counts.rows) < _THREADED_VALUES
    with replace(resources, client=None, lanes=resources.cores if small else 1).running():
        if dense:
            matrix = _covariance(state, scale)
            values, columns = scipy.linalg.eigh(matrix, subset_by_index=(features - modes, features - 1))
            values, axes, covary = values[::-1], np.ascontiguousarray(columns.T[::-1]), matrix.__rmatmul__
        else:
            values, axes, covary = system.values, system.vectors, partial(_through, state.parts, scale)
        _check_rank(values, modes)
        if regresses:
            return _sparse_solution(
                solution, sparsity, *_by_elastic_net(matrix, axes, sparsity), "elastic net"
            )
        found = alternate(covary, Thresholding(sparsity), axes)
    result = _sparse_solution(solution, sparsity, found, covary(found.loadings), "thresholding")
    if _truncated(summary):
        # Any variance may lack as much as the stream's largest discarded eigenvalue.
        lost = state.lost / (system.n_samples - system.ddof)
        result.eigensystem.errors[:] += lost / np.maximum(result.eigensystem.values, 1e-16 * values[0])
    return result


def _multiply(
    anomalies: RowAnomalies, fills: bool, basis: Array, state: Product | None, block: Block
) -> Product:
    state = state or Product.of(basis)
    for values, weights in anomalies(block):
        if (gaps := np.isnan(values)).any():
            values[gaps if fills else gaps.any(axis=1)] = 0
        state.add(values if weights is None else values * np.sqrt(weights)[:, None])
    return state


def _rereading(data: Data, modes: int) -> Rereading:
    features = data.source.n_features
    basis = 8 * features * _BASIS * modes
    return Rereading(data.source, 4 * basis + 8 * features * (6 * modes + 24), 2 * basis, 26 * features)


def _by_passes(
    data: Data, problem: Problem, solution: Solution, sparsity: Sparsity, resources: Resources
) -> SparseSolution:
    """Soft thresholding where the rows are not kept.

    Each pass multiplies a few vectors by the covariance, which gives an approximation (Nyström's) that is
    exact for them. The alternation runs on that, and its result is among the next pass's vectors.
    """
    system, modes = solution.eigensystem, len(sparsity.amounts)
    _check_rank(system.values, modes)
    scale = solution.preprocessor.multiplier / np.sqrt(system.n_samples - system.ddof)
    covary = partial(_through, solution.summary.residuals.parts, scale)
    # The alternation need be no more exact than the approximation is.
    regress = Thresholding(replace(sparsity, tol=max(sparsity.tol, _FIRST_TOL)))
    found = alternate(covary, regress, system.vectors)
    recent = [found]
    with _rereading(data, modes).passes(resources, max(64, (1 << 19) // system.n_features)) as (run, rows):
        anomalies = RowAnomalies(solution.preprocessor, data.samples, rows)
        for passes in range(1, min(_MOST_PASSES, sparsity.max_iter) + 1):
            stacked = [system.vectors, covary(found.axes), *(part for each in recent for part in each[:2])]
            del covary
            basis = scipy.linalg.qr(np.concatenate(stacked).T, mode="economic", overwrite_a=True)[0].T
            images = run(partial(_multiply, anomalies, problem.missing == "mean", basis), "threshold").image
            values, vectors = np.linalg.eigh(basis @ images.T)
            kept = values > 1e-14 * values[-1]
            mixing = vectors[:, kept] / np.sqrt(values[kept] * (system.n_samples - system.ddof))
            covary = partial(_through, [mixing.T @ images], 1.0)
            del basis, images, stacked
            # The path decides which features are chosen, so it is taken anew as the approximation improves.
            choose = sparsity.counted and passes <= _CHOOSING_PASSES
            found = alternate(covary, regress, system.vectors if choose else found.axes, choose=choose)
            change = float(np.abs(found.loadings - recent[-1].loadings).max())
            if change <= sparsity.tol / 4 and regress.sparsity.tol == sparsity.tol:
                solution = replace(solution, passes=solution.passes + passes)
                return _sparse_solution(solution, sparsity, found, covary(found.loadings), "thresholding")
            regress.sparsity = replace(sparsity, tol=max(sparsity.tol, min(change / 100, _FIRST_TOL)))
            recent = [*recent[-2:], found]
    raise sparsity.not_converged()


def _check_budget(data: Data, problem: Problem, resources: Resources, own: float, way_out: str) -> None:
    needed = max(own, min(plan.memory for plan in candidate_plans(data.source, problem, resources, ())))
    if needed > resources.memory:
        raise _refusal(data.source.n_features, needed, resources, way_out)


def solve_sparse(data: Data, problem: Problem, sparsity: Sparsity, resources: Resources) -> SparseSolution:
    check_before_reading(data, problem)
    source, modes, passes = data.source, len(sparsity.amounts), 0
    features = source.n_features
    if not _regresses(sparsity, source.n_samples, features):
        _check_budget(data, problem, resources, _rereading(data, modes).least_memory, "ask for fewer modes")
        solution = solve(data, problem, resources)
        if not _truncated(solution.summary):
            return sparsify(solution, sparsity, resources)
        # A mask may leave fewer features than samples.
        passes, features = solution.passes, len(solution.summary.columns)
        if not _regresses(sparsity, solution.summary.counts.rows, features):
            return _by_passes(data, problem, solution, sparsity, resources)
        del solution
    problem = replace(problem, n_components=1, solver="covariance", tol=_DOUBLE_TOL)
    _check_budget(data, problem, resources, _net_bytes(features, modes), "ridge=inf")
    solution = solve(data, problem, resources)
    return sparsify(replace(solution, passes=passes + solution.passes), sparsity, resources)
