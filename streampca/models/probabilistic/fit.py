"""Fitting probabilistic PCA: in closed form where the data is complete, and otherwise by EM.

The closed form needs only a PCA, which is tried first and ends at the first gap. One pass then counts the
gaps, a PCA with each gap at its feature's mean gives a start, and each step of EM is one more pass.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from dask.utils import format_bytes

from streampca.block import Block
from streampca.eigensystem import Eigensystem, orientation
from streampca.engine import BlockPlan, Cost, Executor, Footprint, Reduction, enough_memory
from streampca.errors import InputError
from streampca.linalg.eigen import svd
from streampca.models.probabilistic.em import (
    MIN_NOISE,
    EMResult,
    Estimate,
    Expectations,
    ObservedTotals,
    em_bytes,
    run_em,
)
from streampca.models.probabilistic.latent import (
    FittedLatentModel,
    LatentModel,
    Observed,
    modelled,
    row_bytes,
    sub_block_rows,
)
from streampca.preprocess import BlockPreprocessor, GapsFound, Preprocessor
from streampca.readers import Source
from streampca.solvers.fit import first_plan, least_memory, run_plan
from streampca.solvers.gaps import explaining_faults, plan_gap_treatment
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.spectrum import check_before_reading
from streampca.typing import Array

_START_TOL = 0.05  # the relative error allowed in the eigenvalues that EM starts from
_TYPICAL_PASSES = 20  # of EM, for the choice between ways to read the data
# Graphs, threads and BLAS buffers take this much, which the planner's margin covers only for a larger model.
_MIN_SHARED_BYTES = 3_500_000


def solve_probabilistic(
    data: Data, problem: Problem, executor: Executor, *, prior: bool, max_iter: int, always_iterate: bool
) -> tuple[Solution, FittedLatentModel]:
    """Fit the model. The solution's eigensystem is that of the model's covariance."""
    source = data.source
    check_before_reading(data, problem)
    with explaining_faults(data, executor):
        if not always_iterate:
            # Complete data need not have room for EM. But a refusal names a figure that does for gaps too.
            if least_memory(source, problem, executor) > executor.memory:
                _check_budget(source, problem, executor)
            with suppress(GapsFound):
                solution = run_plan(data, problem, executor, first_plan(source, problem, executor))
                return solution, closed_form(solution.eigensystem, solution.preprocessor)
        if not isinstance(problem.n_components, int):
            raise InputError(
                f"n_components={problem.n_components!r} needs the spectrum of complete data, which EM "
                "does not find: give a count, or n_components='cv'"
            )
        _check_budget(source, problem, executor)
        return _solve_by_em(data, problem, executor, prior, max_iter)


# The closed form


def closed_form(system: Eigensystem, pre: Preprocessor) -> FittedLatentModel:
    """Return Tipping and Bishop's maximum of the likelihood, from the PCA of complete data."""
    noise, n_modes = _noise_variance(system, pre), system.n_modes
    lengths = np.sqrt(np.maximum(system.values[:n_modes] - noise, 0))
    loadings = _with_zero_offset(system.vectors[:, pre.multiplier > 0] * lengths[:, None])
    return FittedLatentModel(LatentModel(loadings, noise), np.eye(n_modes), np.empty(0))


def _noise_variance(system: Eigensystem, pre: Preprocessor) -> float:
    """Return the mean of the eigenvalues that the modes leave out."""
    n_features, n_modes = np.count_nonzero(pre.multiplier), system.n_modes
    if not system.total_variance:
        raise InputError("the data has no variance to model: check `dim` and `variables`")
    if n_modes >= n_features:
        raise InputError(
            f"{n_modes} mode(s) of n_features={n_features} leave none for the noise: ask for fewer modes"
        )
    floor = MIN_NOISE * system.total_variance / n_features
    return float(max(system.discarded(n_modes)[0] / (n_features - n_modes), floor))


def _with_zero_offset(loadings: Array) -> Array:
    return np.pad(loadings, ((1, 0), (0, 0)))


# Memory


def _mean_filling(problem: Problem) -> Problem:
    """Return the problem of the rough PCA that EM starts from."""
    return replace(problem, missing="mean", tol=_START_TOL)


def em_plan(source: Source, problem: Problem, executor: Executor) -> BlockPlan:
    """Plan the passes of EM. Files are read only once, into a copy, where the budget has room for it."""
    n_features, n_modes = source.n_features, problem.expected_modes(source.n_features)
    shared, state = em_bytes(n_features, n_modes)
    preprocessors = 4 * 8 * n_features * problem.design.width
    footprint = Footprint(
        "rows",
        sub_block=sub_block_rows(n_features, n_modes) * n_features,
        per_value=0,
        per_line=row_bytes(n_features, n_modes),
        state=state,
        shared=max(shared + preprocessors, _MIN_SHARED_BYTES),
        cost=Cost(passes=_TYPICAL_PASSES, products=_TYPICAL_PASSES, per_value=n_modes**2 / 2e10),
    )
    return executor.plan(source, footprint)


def needed_memory(source: Source, problem: Problem, executor: Executor) -> float:
    """Return the least budget that holds every stage of a fit."""
    return max(
        least_memory(source, problem, executor),
        least_memory(source, _mean_filling(problem), executor),
        em_plan(source, problem, executor).memory,
    )


def _check_budget(source: Source, problem: Problem, executor: Executor) -> None:
    if (needed := needed_memory(source, problem, executor)) > executor.memory:
        raise InputError(
            f"n_components={problem.n_components} of {source.n_samples} samples by "
            f"{source.n_features} features does not fit a budget of {format_bytes(executor.memory)}: "
            f"set memory={enough_memory(needed)}, ask for fewer modes, or use smaller chunks"
        )


# EM


def _solve_by_em(
    data: Data, problem: Problem, executor: Executor, prior: bool, max_iter: int
) -> tuple[Solution, FittedLatentModel]:
    filled, counts = _solve_mean_filled(data, problem, executor)
    pre, start, totals = _starting_point(problem, filled, counts)
    prior = prior and filled.filled_gaps > 0

    plan = em_plan(data.source, problem, executor)
    max_rows = plan.sub_block // data.source.n_features
    add_block = partial(_add_block, modelled(pre).for_blocks(data.samples), max_rows)
    # The products between passes are thin, and lose more by waking BLAS threads than they gain.
    with executor.partition(data.source, plan) as partition, executor.dense_algebra(len(start.loadings)):

        def e_step(latent: LatentModel) -> Expectations:
            reduction = Reduction("EM", partial(add_block, latent), init=partial(Expectations.empty, latent))
            sums = executor.following(plan).reduce(reduction, partition)
            assert sums is not None
            return sums

        result = run_em(e_step, start, totals, prior, problem.tol, max_iter)

    latent = result.latent
    if not prior:
        # The likelihood divides by n, and the closed form by n - ddof.
        correction = filled.statistics.counts.weight / problem.divisor(filled.statistics.counts)
        latent.loadings[1:] *= np.sqrt(correction)
        latent = replace(latent, noise=latent.noise * correction)
    # The objective is reported for the data in its own units, as `score_samples` is.
    history = result.history + counts[pre.multiplier > 0] @ np.log(modelled(pre).multiplier)
    return _em_solution(filled, pre, result._replace(latent=latent, history=history))


def _solve_mean_filled(data: Data, problem: Problem, executor: Executor) -> tuple[Solution, Array]:
    """Return the PCA with each gap at its mean, and the total weight of the values that each feature has."""
    problem = _mean_filling(problem)
    treatment, missing = plan_gap_treatment(data, problem, executor)
    filled = run_plan(data, problem, executor, first_plan(data.source, problem, executor), treatment)
    filled.statistics.scatter = None  # EM has no use for it, and needs the memory
    assert missing.sums is not None
    counts = missing.sums[1, 0, filled.statistics.columns]
    return replace(filled, passes=1 + filled.passes, filled_gaps=missing.gaps), counts


def _starting_point(
    problem: Problem, filled: Solution, counts: Array
) -> tuple[Preprocessor, Estimate, ObservedTotals]:
    """Derive the scaling and the first estimate from the mean-filled PCA.

    Filling shrinks each feature by its share of gaps, which is undone here.
    """
    statistics, system, pre = filled.statistics, filled.eigensystem, filled.preprocessor
    variance = statistics.squares / np.where(counts > problem.ddof, counts - problem.ddof, counts)
    scale, multiplier = problem.scaling.factors(
        pre.columns, statistics.regression, variance, system.n_samples
    )
    multiplier *= pre.multiplier > 0
    kept = multiplier > 0
    totals = ObservedTotals(float(counts[kept].sum()), float(statistics.squares @ multiplier**2))

    noise = _noise_variance(system, pre)
    # Loadings that are exactly zero would stay so.
    lengths = np.sqrt(np.maximum(system.values[: system.n_modes] - noise, noise / 100))
    rescaling = pre.inverse_multiplier() * multiplier * system.n_samples / counts
    loadings = system.vectors * lengths[:, None] * rescaling
    # Filling the gaps added noise. Too little of it costs no pass, whereas too much can hide a weak mode.
    share_present = totals.weight / (system.n_samples * kept.sum())
    start = Estimate(_with_zero_offset(loadings[:, kept]), max(noise * share_present, totals.min_noise))
    return replace(pre, scale=scale, multiplier=multiplier), start, totals


def _add_block(
    preprocessor: BlockPreprocessor, max_rows: int, latent: LatentModel, sums: Expectations, block: Block
) -> Expectations:
    for batch in preprocessor.iter_rows(block, max_rows):
        sums.add(latent, Observed.of(batch.anomalies), batch.weights)
    return sums


def _em_solution(filled: Solution, pre: Preprocessor, result: EMResult) -> tuple[Solution, FittedLatentModel]:
    """Move the offset into the mean, and find the principal axes of the model's covariance."""
    latent, kept = replace(result.latent), pre.multiplier > 0  # the copy has cached no sums of the offset
    size, n_features = latent.loadings.shape
    shift = np.zeros(len(kept))
    shift[kept] = latent.loadings[0] / pre.multiplier[kept]
    if latent.moments is not None:
        latent.moments[:size] -= latent.loadings[0] * latent.loadings
    latent.loadings[0] = 0

    axes, lengths, rotation = svd(latent.loadings[1:].T)
    signs = orientation(axes.T)
    vectors, variance = np.zeros((size - 1, len(kept))), np.zeros(len(kept))
    vectors[:, kept] = (axes * signs).T
    variance[kept] = np.vecdot(latent.loadings.T, latent.loadings.T) + latent.noise
    n_discarded = n_features - len(lengths)
    system = replace(
        filled.eigensystem,
        values=lengths**2 + latent.noise,
        errors=result.errors,
        vectors=vectors,
        feature_variance=variance,
        tail_sum=n_discarded * latent.noise,
        tail_squares=n_discarded * latent.noise**2,
    )
    solution = replace(
        filled,
        eigensystem=system,
        preprocessor=replace(pre, origin=pre.origin + shift, mean=pre.mean + shift),
        solver="em",
        precision="float64",
        passes=filled.passes + result.passes,
    )
    return solution, FittedLatentModel(latent, rotation.T * signs, result.history)
