"""Fitting probabilistic PCA: in closed form where the data is complete, and else by EM."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from dask.utils import format_bytes

from streampca.block import Block
from streampca.eigensystem import Eigensystem, orientation
from streampca.engine import (
    BlockPlan,
    Cost,
    Executor,
    Footprint,
    Reduction,
    enough_memory,
)
from streampca.errors import InputError
from streampca.linalg.eigen import svd
from streampca.models.probabilistic.em import LEAST_NOISE, Converged, Estimate, Totals, em_bytes, iterate
from streampca.models.probabilistic.latent import Expectations, Latent, Observed, row_bytes, tile_rows
from streampca.preprocess import BlockPreprocessor, GapsFound, Preprocessor
from streampca.solvers.fit import first_plan, least_memory, run_plan
from streampca.solvers.gaps import explaining_faults, plan_gap_treatment
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.spectrum import check_before_reading
from streampca.typing import Array

_START_TOL = 0.05  # of the eigenvalues that EM starts from


@dataclass(frozen=True, eq=False)
class Generative:
    """A fitted model, over the features whose multiplier is not zero.

    Attributes:
        rotation: (k, k) from the scores of `latent` to those along the principal axes.
        history: the objective after each step of EM that was kept.
    """

    latent: Latent
    rotation: Array
    history: Array


def modelled(pre: Preprocessor) -> Preprocessor:
    """Without the features that a multiplier of zero leaves nothing of."""
    if (kept := pre.multiplier > 0).all():
        return pre
    names = ("columns", "origin", "coefficients", "mean", "scale", "multiplier")
    return replace(pre, **{name: getattr(pre, name)[..., kept] for name in names})


def _noise_of(system: Eigensystem, pre: Preprocessor) -> float:
    """The mean of the eigenvalues that are left out."""
    features, modes = np.count_nonzero(pre.multiplier), system.n_modes
    if not system.total_variance:
        raise InputError("the data has no variance to model: check `dim` and `variables`")
    if modes >= features:
        raise InputError(
            f"{modes} mode(s) of n_features={features} leave none for the noise: ask for fewer modes"
        )
    return float(
        max(system.discarded(modes)[0] / (features - modes), LEAST_NOISE * system.total_variance / features)
    )


def closed_form(system: Eigensystem, pre: Preprocessor) -> Generative:
    """Tipping and Bishop's maximum of the likelihood."""
    noise, modes = _noise_of(system, pre), system.n_modes
    lengths = np.sqrt(np.maximum(system.values[:modes] - noise, 0))
    loadings = np.pad(system.vectors[:, pre.multiplier > 0] * lengths[:, None], ((1, 0), (0, 0)))
    return Generative(Latent(loadings, noise), np.eye(modes), np.empty(0))


def _expect(
    preprocessor: BlockPreprocessor, max_rows: int, latent: Latent, sums: Expectations | None, block: Block
) -> Expectations:
    sums = sums or Expectations.empty(latent)
    for batch in preprocessor.iter_rows(block, max_rows):
        sums.add(latent, Observed.of(batch.anomalies), batch.weights)
    return sums


def _start(problem: Problem, filled: Solution, counts: Array) -> tuple[Preprocessor, Estimate, Totals]:
    """From the PCA of the data with each gap at its mean, which shrinks features by their share of gaps."""
    statistics, system, pre = filled.statistics, filled.eigensystem, filled.preprocessor
    variance = statistics.squares / np.where(counts > problem.ddof, counts - problem.ddof, counts)
    scale, multiplier = problem.scaling.factors(
        pre.columns, statistics.regression, variance, system.n_samples
    )
    noise = _noise_of(system, pre)
    multiplier *= pre.multiplier > 0
    kept = multiplier > 0
    # Loadings that are exactly zero would stay so.
    lengths = np.sqrt(np.maximum(system.values[: system.n_modes] - noise, noise / 100))
    loadings = (
        system.vectors
        * lengths[:, None]
        * (pre.inverse_multiplier() * multiplier * system.n_samples / counts)
    )
    totals = Totals(float(counts[kept].sum()), float(statistics.squares @ multiplier**2))
    # Filling the gaps added noise. Too little of it costs no pass, whereas too much can hide a weak mode.
    share = totals.weight / (system.n_samples * kept.sum())
    start = Estimate(np.pad(loadings[:, kept], ((1, 0), (0, 0))), max(noise * share, totals.least_noise))
    return replace(pre, scale=scale, multiplier=multiplier), start, totals


def _finish(filled: Solution, pre: Preprocessor, found: Converged) -> tuple[Solution, Generative]:
    """Move the offset into the mean, and find the principal axes of the model's covariance."""
    latent = found.latent
    kept, (size, features) = pre.multiplier > 0, latent.loadings.shape
    shift = np.zeros(len(kept))
    shift[kept] = latent.loadings[0] / pre.multiplier[kept]
    pre = replace(pre, origin=pre.origin + shift, mean=pre.mean + shift)
    if latent.moments is not None:
        latent.moments[:size] -= latent.loadings[0] * latent.loadings
    latent.loadings[0] = 0
    axes, lengths, turn = svd(latent.loadings[1:].T)
    signs = orientation(axes.T)
    vectors, variance = np.zeros((size - 1, len(kept))), np.zeros(len(kept))
    vectors[:, kept] = (axes * signs).T
    variance[kept] = np.vecdot(latent.loadings.T, latent.loadings.T) + latent.noise
    rest = features - len(lengths)
    system = replace(
        filled.eigensystem,
        values=lengths**2 + latent.noise,
        errors=found.errors,
        vectors=vectors,
        feature_variance=variance,
        tail_sum=rest * latent.noise,
        tail_squares=rest * latent.noise**2,
    )
    solution = replace(filled, eigensystem=system, preprocessor=pre, solver="em", precision="float64")
    return solution, Generative(replace(latent), turn.T * signs, found.history)


@dataclass(frozen=True, eq=False)
class ProbabilisticFit:
    data: Data
    problem: Problem
    executor: Executor
    prior: bool
    max_iter: int

    @property
    def _filling(self) -> Problem:
        return replace(self.problem, missing="mean", tol=_START_TOL)

    def _em_plan(self) -> BlockPlan:
        source = self.data.source
        features, modes = source.n_features, self.problem.expected_modes(source.n_features)
        shared, state = em_bytes(features, modes)
        footprint = Footprint(
            "rows",
            sub_block=tile_rows(features, modes) * features,
            per_value=0,
            per_line=row_bytes(features, modes),
            state=state,
            shared=shared + 8 * features * 4 * self.problem.design.width,
            cost=Cost(passes=20, products=20, per_value=modes**2 / 2e10),
        )
        return self.executor.plan(source, footprint)

    def _least_memory(self, problem: Problem) -> int:
        return least_memory(self.data.source, problem, self.executor)

    def _check_budget(self, *, gappy: bool) -> None:
        """The figure that a refusal gives does for gaps too."""
        source, budget = self.data.source, self.executor.memory
        if not gappy and self._least_memory(self.problem) <= budget:
            return
        needed = max(self._em_plan().memory, *map(self._least_memory, (self.problem, self._filling)))
        if needed > budget:
            raise InputError(
                f"n_components={self.problem.n_components} of {source.n_samples} samples by "
                f"{source.n_features} features does not fit a budget of {format_bytes(budget)}: "
                f"set memory={enough_memory(needed)}, ask for fewer modes, or use smaller chunks"
            )

    def run(self, *, always_iterate: bool) -> tuple[Solution, Generative]:
        data, problem, executor = self.data, self.problem, self.executor
        check_before_reading(data, problem)
        with explaining_faults(data, executor):
            if not always_iterate:
                self._check_budget(gappy=False)
                with suppress(GapsFound):
                    solution = run_plan(data, problem, executor, first_plan(data.source, problem, executor))
                    return solution, closed_form(solution.eigensystem, solution.preprocessor)
            if not isinstance(problem.n_components, int):
                raise InputError(
                    f"n_components={problem.n_components!r} needs the spectrum of complete data, which EM "
                    "does not find: give a count, and compare `score` on other samples"
                )
            self._check_budget(gappy=True)
            return self._by_em(problem.n_components)

    def _by_em(self, modes: int) -> tuple[Solution, Generative]:
        data, problem, executor = self.data, self._filling, self.executor
        treatment, census = plan_gap_treatment(data, problem, executor)
        filled = run_plan(data, problem, executor, first_plan(data.source, problem, executor), treatment)
        assert census.sums is not None
        counts = census.sums[1, 0, filled.statistics.columns]
        pre, start, totals = _start(problem, filled, counts)
        gaps, filled.statistics.scatter = census.gaps, None
        prior = self.prior and gaps > 0
        del treatment, census
        plan = self._em_plan()
        expect = partial(
            _expect, modelled(pre).for_blocks(data.samples), plan.sub_block // data.source.n_features
        )
        # The products between passes are thin, and lose more by waking BLAS threads than they gain.
        with executor.partition(data.source, plan) as partition, executor.dense_algebra(modes):
            found = iterate(
                lambda latent: executor.following(plan).reduce(Reduction("EM", partial(expect, latent)), partition),  # type: ignore[arg-type, return-value]
                start, totals, prior, self.problem.tol, self.max_iter,
            )  # fmt: skip
        latent = found.latent
        if not prior:
            # The likelihood divides by n, and the closed form by n - ddof.
            growth = filled.statistics.counts.weight / problem.divisor(filled.statistics.counts)
            latent.loadings[1:] *= np.sqrt(growth)
            latent = replace(latent, noise=latent.noise * growth)
        # In the data's own units, as `score_samples` is.
        history = found.history + counts[pre.multiplier > 0] @ np.log(modelled(pre).multiplier)
        filled = replace(filled, passes=1 + filled.passes + found.passes, filled_gaps=gaps)
        return _finish(filled, pre, found._replace(latent=latent, history=history))
