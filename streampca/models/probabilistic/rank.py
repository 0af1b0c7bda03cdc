"""Choosing the number of modes of data with gaps, by how well each model predicts held-out values.

Each number that is tried gets a fit of its own, which never sees those values. The numbers double until that
no longer helps, and bisection then finds the smallest that predicts as well as any.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np
from dask.utils import format_bytes

from streampca.block import Block, positions
from streampca.engine import Executor, Reduction, enough_memory
from streampca.errors import AccuracyWarning, InputError
from streampca.models.probabilistic.fit import em_plan, needed_memory, solve_probabilistic
from streampca.models.probabilistic.holdout import N_FOLDS, Fold
from streampca.models.probabilistic.latent import LatentModel, Observed, modelled
from streampca.preprocess import BlockPreprocessor
from streampca.solvers.gaps import count_missing, explaining_faults
from streampca.solvers.problem import Data, Problem
from streampca.typing import Array

_MAX_RANK = 64  # the work of EM grows as the square of the rank
_FEWEST_DOUBLED = 4  # a second mode alone may gain too little to show
_TRIAL_TOL = 1e-3  # predictions settle long before the parameters do
_ENOUGH_HELD_OUT = 2000  # with fewer values in a fold, further folds take a turn
_ROUNDING = 1e-9  # as a share of one mode's error, for data with no noise
_GROUPS = 32  # of the held-out values, whose spread gives the standard error
_STANDARD_ERRORS = 2
_NEGLIGIBLE = 1e-4  # as a share of the error: EM's tolerance leaves such differences between equal models


def cross_validate(
    data: Data, problem: Problem, executor: Executor, *, prior: bool, max_iter: int
) -> tuple[int, int]:
    """Return the number of modes to fit, and the passes that choosing it took."""
    source = data.source
    with explaining_faults(data, executor):
        n_values = int(count_missing(data, executor).in_column.sum())
    n_folds = min(N_FOLDS, ceil(_ENOUGH_HELD_OUT * N_FOLDS / max(n_values, 1)))
    folds = [Fold(number, problem.seed) for number in range(n_folds)]
    problem = replace(problem, tol=max(problem.tol, _TRIAL_TOL))
    max_rank = max(1, min(_MAX_RANK, source.n_features - 1, source.n_samples - 2))
    trials = _Trials(data, problem, executor, folds, prior, max_iter, max_rank)
    errors = {1: trials.errors(1)}
    while rank := _next_rank(errors, trials.max_rank):
        errors[rank] = trials.errors(rank)
    if (rank := _smallest_as_good(errors)) == _MAX_RANK:
        warnings.warn(
            f"n_components='cv' tries at most {_MAX_RANK} modes, and more may predict better: to fit more, "
            "give a count",
            AccuracyWarning,
            stacklevel=3,
        )
    return rank, 1 + trials.passes


def _next_rank(errors: dict[int, Array], max_rank: int) -> int | None:
    """Return the rank to try after those whose errors are known, or None if the best is among them."""
    best, top = _smallest_as_good(errors), max(errors)
    if top < max_rank and (best == top or top < _FEWEST_DOUBLED):
        return min(2 * top, max_rank)
    below = max((rank for rank in errors if rank < best), default=0)
    above = min((rank for rank in errors if rank > best), default=best)
    if best - below > 1:
        return (below + best) // 2
    return (best + above) // 2 if above - best > 1 else None


def _smallest_as_good(errors: dict[int, Array]) -> int:
    """Return the smallest rank whose error exceeds the least by no more than chance would explain."""
    least = min(errors.values(), key=np.sum)

    def as_good(rank: int) -> bool:
        excess = errors[rank] - least
        chance = _STANDARD_ERRORS * np.sqrt(len(excess)) * excess.std(ddof=1)
        return bool(excess.sum() <= chance + _NEGLIGIBLE * least.sum() + _ROUNDING * errors[1].sum())

    return min(filter(as_good, errors))


@dataclass(eq=False)
class _Trials:
    """Fits that each leave out a fold, and their errors on it.

    Attributes
    ----------
    max_rank : int
        The most modes that can be tried. A fit lowers it, if it finds samples or features that do not count.
    passes : int
        The passes made so far.
    """

    data: Data
    problem: Problem
    executor: Executor
    folds: list[Fold]
    prior: bool
    max_iter: int
    max_rank: int
    passes: int = 0

    def errors(self, rank: int) -> Array:
        """Return the summed squared error in each group of the held-out values."""
        return np.asarray(np.sum([self._fold_errors(rank, fold) for fold in self.folds], axis=0))

    def _fold_errors(self, rank: int, fold: Fold) -> Array:
        data, executor, problem = self.data, self.executor, replace(self.problem, n_components=rank)
        training = replace(data, source=fold.hidden_in(data.source))
        if needed_memory(training.source, problem, executor) > executor.memory:
            most = needed_memory(training.source, replace(problem, n_components=self.max_rank), executor)
            raise InputError(
                f"n_components='cv' has to try {rank} mode(s), which do not fit a budget of "
                f"{format_bytes(executor.memory)}: set memory={enough_memory(most)}, which is enough for any "
                "that it tries, or give a count"
            )
        solution, model = solve_probabilistic(
            training, problem, executor, prior=self.prior, max_iter=self.max_iter, always_iterate=True
        )
        pre, plan = modelled(solution.preprocessor), em_plan(data.source, problem, executor)
        freedom = solution.statistics.counts.rows - solution.eigensystem.n_regressors
        self.max_rank = min(self.max_rank, len(pre.columns) - 1, freedom - 1)
        self.passes += solution.passes + 1

        max_rows = plan.sub_block // data.source.n_features
        update = partial(_add_errors, pre.for_blocks(data.samples), max_rows, model.latent, fold)
        reduction: Reduction[Array] = Reduction("held-out values", update, np.add, partial(np.zeros, _GROUPS))
        with executor.partition(data.source, plan) as partition:
            return np.asarray(executor.following(plan).reduce(reduction, partition))


def _add_errors(
    preprocessor: BlockPreprocessor, max_rows: int, latent: LatentModel, fold: Fold, sums: Array, block: Block
) -> Array:
    """Predict a block's held-out values from the rest of their rows, and add up the squared errors."""
    for batch in preprocessor.iter_rows(block, max_rows):
        anomalies = batch.anomalies
        keys = fold.keys(positions(block.rows)[batch.rows, None], preprocessor.columns)
        rows, columns = held_out = np.nonzero(fold.holds(keys) & ~np.isnan(anomalies))
        groups, errors = (keys[held_out] >> 16) % _GROUPS, anomalies[held_out]
        del keys
        anomalies[held_out] = np.nan
        errors -= (latent.posterior(Observed.of(anomalies)).scores.T @ latent.loadings)[rows, columns]
        weights = 1 if batch.weights is None else batch.weights[rows]
        sums += np.bincount(groups, weights * errors**2, _GROUPS)
    return sums
