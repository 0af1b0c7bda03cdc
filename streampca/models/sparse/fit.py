"""Fitting sparse PCA: how the alternation gets its starting axes and its products with the covariance.

With n samples of p features, there are three ways.

1. From the (p, p) covariance, which takes one pass. The elastic net always needs it, and runs where n >= p or
   the ridge is finite. Soft thresholding uses it where n >= p and p is small.
2. From all the anomalies, held in memory. This is for soft thresholding where n < p and n * p is small. The
   PCA that gives the starting axes has kept them if the budget allowed, or else another pass reads them.
3. From Nyström approximations of the covariance, for all other soft thresholding. Each pass makes one that is
   exact for the latest modes, and the alternation runs on that. The starting axes are those of an exact PCA
   where min(n, p) is moderate, and otherwise come from subspace iteration.

With the default ridge, modes that hold less variance than simple thresholding then go on to `ascent`.

The problem is not convex, and another approximation or start may lead to another optimum. So only the shape
and the options choose the way, and never the budget. For the same reason no result depends on an iterative
PCA's axes or on a truncated state, which do vary with the budget. A stream, which cannot read its data again,
is the exception: `sparsify` works from whatever state it has.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt
from typing import Any, TypeVar

import numpy as np
import scipy.linalg
from dask.utils import format_bytes

from streampca.block import Block
from streampca.eigensystem import Eigensystem, orientation
from streampca.engine import USABLE, BlockPlan, Cost, Executor, Footprint, Partition, Reduction, enough_memory
from streampca.errors import AccuracyError, InputError
from streampca.linalg.eigen import symmetric_decomposition
from streampca.models.sparse.alternation import (
    ElasticNet,
    Operator,
    SparseModes,
    Sparsity,
    Thresholding,
    adjusted_variances,
    alternate,
)
from streampca.models.sparse.ascent import ascend, ascend_if_needed, total_adjusted_variance, truncated
from streampca.moments import Accumulator, LowRankFactor, Scatter, ScatterProduct
from streampca.preprocess import BlockPreprocessor
from streampca.readers import Source
from streampca.solvers.fit import least_memory, solve
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.spectrum import check_before_reading
from streampca.typing import Array

_State = TypeVar("_State", bound=Accumulator)

_ASCENT = "truncated power"
_DEFAULT_RIDGE = 1e-6
_FLOAT64_TOL = 1e-7  # a `tol` that rules out float32 products, whose rounding would exceed the ridge
_SMALL_VALUES = 1 << 20  # soft thresholding holds the anomalies, or the covariance, up to this size
_MAX_EXACT_SIDE = 2048  # the largest min(n, p) for which the starting axes are exact

_DENSE_MATRICES = 7  # of shape (p, p): the state, the covariance, the lassos' factors and one factor's update
_ALTERNATION_VECTORS = 14  # of length p, for each mode
_BASIS_VECTORS = 8  # for each mode, in a Nyström approximation
_FIXED_BYTES = 4 << 20  # graphs, threads and BLAS buffers

_MAX_PASSES = 100
_SELECTION_PASSES = 8  # after these, the features that `n_nonzero` has selected stay as they are
_FIRST_TOL = 1e-3  # of the alternation on the first approximation
_MAX_SUBSPACE_PASSES = 8
_SUBSPACE_TOL = 1e-5  # the relative change in the leading variances at which their axes will do for a start
_MAX_ASCENT_PASSES = 8
_ASCENT_GAIN = 1e-3  # a pass must add this share of the variance, for another to follow
_RANK_TOL = 1e-9  # a unit vector this close to the span of the others is left out of a basis


@dataclass(frozen=True, eq=False)
class SparseSolution(Solution):
    """A solution whose vectors are sparse loadings, and whose values are adjusted variances."""

    steps: int = 0


# Choosing the way


def solve_sparse(data: Data, problem: Problem, sparsity: Sparsity, executor: Executor) -> SparseSolution:
    """Fit sparse modes to data that can be read more than once."""
    check_before_reading(data, problem)
    source, passes = data.source, 0
    n_samples, n_features = source.n_samples, source.n_features
    small = _is_small(source)
    if not _uses_elastic_net(sparsity, n_samples, n_features) and not (small and n_samples >= n_features):
        solution = _starting_pca(data, problem, sparsity.n_modes, executor)
        # A mask may leave fewer features than samples, which calls for the elastic net after all.
        passes, n_features = solution.passes, len(solution.statistics.columns)
        elastic_net = _uses_elastic_net(sparsity, solution.statistics.counts.rows, n_features)
        if (elastic_net or small) and _starts_exactly(source) and solution.statistics.scatter.exact:
            return sparsify(solution, sparsity, executor)
        if not elastic_net:
            return _threshold_by_passes(data, problem, solution, sparsity, executor)
        del solution

    problem = replace(problem, n_components=1, solver="covariance", tol=_FLOAT64_TOL)
    remedy = "fit fewer features" if small else "ridge=inf"
    _check_budget(source, problem, executor, _dense_bytes(n_features, sparsity.n_modes), remedy)
    solution = solve(data, problem, executor)
    return sparsify(replace(solution, passes=passes + solution.passes), sparsity, executor)


def _uses_elastic_net(sparsity: Sparsity, n_samples: int, n_features: int) -> bool:
    return n_samples >= n_features if sparsity.ridge is None else bool(np.isfinite(sparsity.ridge))


def _is_small(source: Source) -> bool:
    return source.n_features * min(source.n_samples, source.n_features) <= _SMALL_VALUES


def _starts_exactly(source: Source) -> bool:
    return min(source.n_samples, source.n_features) <= _MAX_EXACT_SIDE


def _starting_pca(data: Data, problem: Problem, n_modes: int, executor: Executor) -> Solution:
    """Run the PCA that precedes soft thresholding. It gives the preprocessor, and perhaps the start."""
    source, exact = data.source, _starts_exactly(data.source)
    if exact:
        problem = replace(problem, solver="gram" if source.n_samples < source.n_features else "covariance")
    if exact or problem.scaling.standardize:  # float32 would leave its rounding in the axes or the scales
        problem = replace(problem, tol=_FLOAT64_TOL)
    later = _plan_passes(source, n_modes, executor).memory
    _check_budget(source, problem, executor, later, "fit less data or fewer modes")
    try:
        return solve(data, problem, executor)
    except AccuracyError:
        if not exact:
            raise
    return solve(data, replace(problem, solver="tsqr"), executor)


# Memory


def _dense_bytes(n_features: int, n_modes: int) -> float:
    """Return the budget that the alternation needs with a (p, p) covariance."""
    return 8 * n_features * (_DENSE_MATRICES * n_features + _ALTERNATION_VECTORS * n_modes) / USABLE


def _scatter_bytes(scatter: Scatter) -> int:
    return sum(rows.nbytes for rows in scatter.factor_rows()) if scatter.keeps_rows else 8 * scatter.n_rows**2


def _plan_passes(source: Source, n_modes: int, executor: Executor, held: int = 0) -> BlockPlan:
    """Plan the passes of `_threshold_by_passes`, while the process holds `held` bytes besides."""
    vector = 8 * source.n_features
    shared = _FIXED_BYTES + held + vector * (6 * n_modes + 24)  # the PCA's modes and preprocessor stay too
    footprint = Footprint("rows", sub_block=max(64 * source.n_features, 1 << 19), per_value=26)
    if _is_small(source):
        shared += vector * (source.n_samples + _ALTERNATION_VECTORS * n_modes)
        return executor.plan(source, footprint._replace(shared=shared))
    basis = vector * _BASIS_VECTORS * n_modes
    cost = Cost(passes=10, products=10, per_value=_BASIS_VECTORS * n_modes / 2e10)
    return executor.plan(source, footprint._replace(shared=shared + 4 * basis, state=2 * basis, cost=cost))


def _check_budget(source: Source, problem: Problem, executor: Executor, later: float, remedy: str) -> None:
    """Refuse the fit unless the budget holds both the PCA of `problem` and the bytes needed `later`."""
    if (needed := max(later, least_memory(source, problem, executor))) > executor.memory:
        raise _over_budget(source.n_features, needed, executor, remedy)


def _over_budget(n_features: int, needed: float, executor: Executor, remedy: str) -> InputError:
    return InputError(
        f"sparse modes of {n_features} features do not fit a budget of {format_bytes(executor.memory)}: "
        f"set memory={enough_memory(needed)}, or {remedy}"
    )


# From the state of a PCA


def sparsify(solution: Solution, sparsity: Sparsity, executor: Executor) -> SparseSolution:
    """Find sparse modes from the scatter matrix of a fit or a stream, without reading the data."""
    statistics, system, n_modes = solution.statistics, solution.eigensystem, sparsity.n_modes
    scatter: Scatter = statistics.scatter
    if solution.extra_rows is not None:
        scatter = scatter.copy()
        scatter.add(solution.extra_rows)
    n_rows, n_features = statistics.counts.rows, len(statistics.columns)
    if n_modes > n_features or system.n_samples <= system.ddof:
        _check_rank(system.values, n_modes)
    divisor = system.n_samples - system.ddof
    scale = solution.preprocessor.multiplier / np.sqrt(divisor)
    elastic_net = _uses_elastic_net(sparsity, n_rows, n_features)
    dense, needed = elastic_net or not scatter.keeps_rows, _dense_bytes(n_features, n_modes)
    if dense and (not scatter.exact or needed > executor.memory):
        raise _over_budget(n_features, 1.5 * needed, executor, "ridge=inf")

    with executor.dense_algebra(isqrt(n_features * min(n_features, n_rows)) // 2):
        if dense:
            return _from_covariance(solution, sparsity, scatter.to_dense(scale), elastic_net)
        _check_rank(system.values, n_modes)
        covariance = _factored(scatter.factor_rows(), scale)
        result = _from_products(solution, covariance, Thresholding(sparsity), system.vectors)
    # Any variance may lack as much as the largest eigenvalue that a stream has discarded.
    variances = np.maximum(result.eigensystem.values, 1e-16 * system.values[0])
    result.eigensystem.errors[:] += scatter.discarded_norm / divisor / variances
    return result


def _from_covariance(
    solution: Solution, sparsity: Sparsity, matrix: Array, elastic_net: bool
) -> SparseSolution:
    """Alternate on a (p, p) covariance, which is overwritten, from its leading eigenvectors."""
    decomposition = symmetric_decomposition(matrix.copy())
    _check_rank(decomposition.values, sparsity.n_modes)
    axes = decomposition.vectors(sparsity.n_modes)
    del decomposition  # it holds a second matrix
    if not elastic_net:
        return _from_products(solution, matrix.__rmatmul__, Thresholding(sparsity), axes)

    # In extreme units, the default would swamp the variances or be lost in their rounding.
    total = matrix.trace()
    default = min(_DEFAULT_RIDGE, _DEFAULT_RIDGE * total / len(matrix))
    ridge = max(default if sparsity.ridge is None else sparsity.ridge, 1e-12 * total)
    matrix[np.diag_indices_from(matrix)] += ridge

    def covariance(rows: Array) -> Array:
        return np.asarray(rows @ matrix - ridge * rows)

    return _from_products(solution, covariance, ElasticNet(matrix, sparsity), axes)


def _from_products(
    solution: Solution, covariance: Operator, regress: Thresholding | ElasticNet, axes: Array
) -> SparseSolution:
    """Find the modes from the principal `axes`, where products with the covariance need no pass."""
    sparsity = regress.sparsity
    modes = found = alternate(covariance, regress, axes)
    if sparsity.ridge is None:
        modes = ascend_if_needed(covariance, found, truncated(axes, found.loadings), sparsity)
    return _sparse_solution(
        solution, sparsity, modes, covariance, regress.name if modes is found else _ASCENT
    )


def _factored(factor: list[Array], scale: Array | float = 1.0) -> Operator:
    """Return the product with the covariance `F.T @ F`, where F is these blocks of rows times `scale`."""

    def covariance(vectors: Array) -> Array:
        vectors = vectors * scale
        return np.asarray(sum((vectors @ rows.T) @ rows for rows in factor) * scale)

    return covariance


def _check_rank(eigenvalues: Array, n_modes: int) -> None:
    if (rank := np.count_nonzero(eigenvalues[:n_modes] > 1e-13 * eigenvalues[:1].sum())) < n_modes:
        raise InputError(f"n_components={n_modes} is too many: the data so far varies in {rank} direction(s)")


def _sparse_solution(
    solution: Solution,
    sparsity: Sparsity,
    modes: SparseModes,
    covariance: Operator,
    solver: str,
) -> SparseSolution:
    """Put the sparse modes in place of the principal ones."""
    loadings = modes.loadings
    variances = adjusted_variances(loadings, covariance(loadings))
    system = replace(
        solution.eigensystem,
        values=variances,
        errors=np.full(len(variances), sparsity.tol),
        vectors=loadings * orientation(loadings)[:, None] + 0.0,  # the sum makes -0.0 into 0.0
        tail_sum=max(solution.eigensystem.total_variance - float(variances.sum()), 0.0),
        tail_squares=0.0,
    )
    return SparseSolution(**vars(replace(solution, eigensystem=system, solver=solver)), steps=modes.steps)


# From further passes over the data


def _add_anomalies(
    preprocessor: BlockPreprocessor, max_rows: int, fill_gaps: bool, state: _State, block: Block
) -> _State:
    """Add a block's weighted anomalies to `state`. A gap is at its mean, or else drops its sample."""
    for _, _, anomalies, weights in preprocessor.iter_rows(block, max_rows):
        if (gaps := np.isnan(anomalies)).any():
            anomalies[gaps if fill_gaps else gaps.any(axis=1)] = 0
        if weights is not None:
            anomalies *= np.sqrt(weights)[:, None]
        state.add(anomalies)
    return state


@dataclass(eq=False)
class _AnomalyPasses:
    """Passes over the weighted anomalies of a finished PCA, in float64.

    Attributes
    ----------
    divisor : float
        What turns their scatter matrix into the covariance.
    count : int
        The passes made so far.
    """

    executor: Executor
    partition: Partition
    update: Callable[..., Any]
    divisor: float
    count: int = 0

    def _reduce(self, init: Callable[[], _State]) -> _State:
        self.count += 1
        reduction: Reduction[_State] = Reduction("threshold", self.update, init=init)
        state = self.executor.reduce(reduction, self.partition)
        assert state is not None
        return state

    def exact_covariance(self) -> Operator:
        """Read all the anomalies into memory, and return the product with their covariance."""
        return _factored(self._reduce(LowRankFactor).factor_rows(), self.divisor**-0.5)

    def nystroem_factor(self, vectors: Array) -> Array:
        """Return an F for which `F.T @ F` acts as the covariance on `vectors`, which are overwritten."""
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        q, r, _ = scipy.linalg.qr(vectors.T, mode="economic", overwrite_a=True, pivoting=True)
        # Dependent vectors would add directions that only rounding decides.
        basis = q.T[: np.count_nonzero(np.abs(r.diagonal()) > _RANK_TOL)]
        images = self._reduce(partial(ScatterProduct.of, basis)).image
        values, rotation = np.linalg.eigh(basis @ images.T)
        kept = values > 1e-14 * values[-1]
        return np.asarray((rotation[:, kept] / np.sqrt(values[kept] * self.divisor)).T @ images)

    def subspace_iteration(self, n_modes: int, n_features: int, seed: int) -> tuple[Array, Array]:
        """Return approximate principal axes, found from random vectors, and the last `nystroem_factor`."""
        factor = np.random.default_rng(seed).standard_normal((_BASIS_VECTORS * n_modes, n_features))
        last_values = np.zeros(n_modes)
        for _ in range(_MAX_SUBSPACE_PASSES):
            factor = self.nystroem_factor(factor)
            values, rotation = np.linalg.eigh(factor @ factor.T)
            values, rotation = values[::-1][:n_modes], rotation[:, ::-1][:, :n_modes]
            if np.allclose(values, last_values, rtol=_SUBSPACE_TOL, atol=0):
                break
            last_values = values
        return (rotation / np.sqrt(values)).T @ factor, factor


def _threshold_by_passes(
    data: Data, problem: Problem, solution: Solution, sparsity: Sparsity, executor: Executor
) -> SparseSolution:
    """Run soft thresholding after a PCA, on products for which the data is read again."""
    source, system, n_modes = data.source, solution.eigensystem, sparsity.n_modes
    _check_rank(system.values, n_modes)
    plan = _plan_passes(source, n_modes, executor, _scatter_bytes(solution.statistics.scatter))
    if solution.filled_gaps and problem.design.has_base and problem.has_extra_rows:
        raise InputError(
            "sparse modes of so many features cannot fill gaps in a seasonal cycle that has a `base_period`: "
            "choose missing='drop_features' or 'drop_samples', or fill the gaps first"
        )
    preprocessor = solution.preprocessor.centred().for_blocks(data.samples)
    update = partial(
        _add_anomalies, preprocessor, plan.sub_block // source.n_features, problem.missing == "mean"
    )
    # The products between passes are thin, and lose more by waking BLAS threads than they gain.
    with executor.partition(source, plan) as partition, executor.dense_algebra(n_modes):
        passes = _AnomalyPasses(executor.following(plan), partition, update, system.n_samples - system.ddof)
        if _is_small(source):
            result = _from_products(
                solution, passes.exact_covariance(), Thresholding(sparsity), system.vectors
            )
        else:
            seed = None if _starts_exactly(source) else problem.seed
            axes, modes, covariance = _threshold_on_approximations(passes, system, sparsity, seed)
            result = _sparse_solution(solution, sparsity, modes, covariance, Thresholding.name)
            del covariance  # the plan has no room for two factors
            if sparsity.ridge is None and (better := _ascend_by_passes(passes, axes, modes, sparsity)):
                result = _sparse_solution(solution, sparsity, *better, _ASCENT)
        return replace(result, passes=solution.passes + passes.count)


def _threshold_on_approximations(
    passes: _AnomalyPasses, system: Eigensystem, sparsity: Sparsity, seed: int | None
) -> tuple[Array, SparseModes, Operator]:
    """Alternate on one Nyström approximation after another, until a pass no longer changes the loadings.

    The start is the axes of `system`, or with a `seed` those of subspace iteration. Return that start, the
    modes and the last approximation.
    """
    if seed is None:
        axes, factor = system.vectors, system.vectors * np.sqrt(system.values[: sparsity.n_modes, None])
    else:
        axes, factor = passes.subspace_iteration(sparsity.n_modes, system.n_features, seed)
    covariance = _factored([factor])
    # The alternation need be no more exact than the approximation is.
    regress = Thresholding(replace(sparsity, tol=max(sparsity.tol, _FIRST_TOL)))
    modes = alternate(covariance, regress, axes)
    recent = [modes]
    for number in range(min(_MAX_PASSES, sparsity.max_iter)):
        vectors = [axes, covariance(modes.axes)]
        vectors += [part for past in recent for part in (past.axes, past.loadings)]
        del covariance, factor  # the plan has no room for two factors
        factor = passes.nystroem_factor(np.concatenate(vectors))
        covariance = _factored([factor])
        # The path decides which features are selected, so it is taken anew as the approximation improves.
        select = sparsity.by_count and number < _SELECTION_PASSES
        modes = alternate(covariance, regress, axes if select else modes.axes, select=select)
        change = float(np.abs(modes.loadings - recent[-1].loadings).max())
        if change <= sparsity.tol / 4 and regress.sparsity.tol == sparsity.tol:
            return axes, modes, covariance
        regress.sparsity = replace(sparsity, tol=max(sparsity.tol, min(change / 100, _FIRST_TOL)))
        recent = [*recent[-2:], modes]
    raise sparsity.not_converged()


def _ascend_by_passes(
    passes: _AnomalyPasses, axes: Array, modes: SparseModes, sparsity: Sparsity
) -> tuple[SparseModes, Operator] | None:
    """Do as `ascend_if_needed` does, on Nyström approximations. Return None if `modes` need no change.

    An approximation is exact for the loadings that it was made from, and understates the variance of any
    others. So what a step gains on it is a true gain.
    """
    thresholded = truncated(axes, modes.loadings)
    recent = [thresholded, modes.loadings]
    covariance = _factored([passes.nystroem_factor(np.concatenate([axes, *recent]))])
    if (better := ascend_if_needed(covariance, modes, thresholded, sparsity)) is modes:
        return None
    for _ in range(_MAX_ASCENT_PASSES):
        modes, recent = better, [*recent[-3:], better.loadings]
        vectors = np.concatenate([axes, covariance(modes.loadings), *recent])
        del covariance
        covariance = _factored([passes.nystroem_factor(vectors)])
        del vectors
        better = ascend(covariance, modes, sparsity)
        before, after = (total_adjusted_variance(covariance, each.loadings) for each in (modes, better))
        if after <= (1 + _ASCENT_GAIN) * before:
            break
    return modes, covariance
