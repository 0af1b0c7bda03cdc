"""Reading a stream's samples again: to see that they are the same, or to solve for them exactly."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from streampca.engine import Executor
from streampca.errors import InputError
from streampca.layout import Layout
from streampca.moments import LowRankFactor
from streampca.solvers.fit import solve
from streampca.solvers.problem import Data, Solution
from streampca.solvers.state import StatePolicy, Statistics
from streampca.solvers.stream import Stream
from streampca.typing import Array

AGREEMENT = 1e-5  # of a feature's spread; above the rounding of a float32 fit


class _DiscardingPolicy(StatePolicy):
    """Throws the residuals away as they come."""

    def start(self, columns: Array) -> LowRankFactor:
        return LowRankFactor()

    def compact(self, statistics: Statistics, slack: float = 2) -> None:
        statistics.scatter = LowRankFactor()


class _MomentsOnly(Stream):
    """A stream that keeps each feature's mean and variance, and no more."""

    def policy(self, executor: Executor) -> StatePolicy:
        return _DiscardingPolicy(self.problem, executor.memory)


def same_samples(known: Statistics, found: Statistics | None) -> bool:
    """Return whether two sets of statistics agree in their weight, and in every feature's mean and spread."""
    if found is None or not np.array_equal(known.columns, found.columns):
        return False
    weight, mean = known.counts.weight, known.regression.mean()
    spread, other = (np.sqrt(statistics.squares / weight) for statistics in (known, found))
    allowed = AGREEMENT * spread + 1e-12 * np.abs(mean)
    differences = np.maximum(np.abs(found.regression.mean() - mean), np.abs(other - spread))
    return bool(abs(found.counts.weight / weight - 1) < 1e-9 and (differences <= allowed).all())


def holds_same_samples(stream: Stream, data: Data, order: Array | None, executor: Executor) -> bool:
    """Read `data` once, and compare it with what the stream has absorbed."""
    stream.flush(executor)
    moments = _MomentsOnly(stream.problem, stream.half_life, stream.timed)
    moments.add(data, order, executor)
    moments.flush(executor)
    return stream.statistics is not None and same_samples(stream.statistics, moments.statistics)


def refine(
    stream: Stream, data: Data, order: Array | None, executor: Executor, start: Array | None
) -> tuple[Stream, Solution]:
    """Fit the same samples again, from the approximate modes `start`. Return a stream and a solution."""
    stream.flush(executor)
    problem, count = stream.problem.holding(data.samples), data.source.n_samples
    refined = Stream(problem, stream.half_life, stream.timed)
    samples, refined.now = refined.aged(data)
    if order is not None:
        scaling = problem.scaling
        ends = np.array([segment.stop for segment in Layout.of(data.source).column_slices])
        weights = None if scaling.weights is None else scaling.weights[order]
        epsilons = scaling.epsilons[np.searchsorted(scaling.ends, order[ends - 1], "right")]
        problem = replace(problem, scaling=replace(scaling, weights=weights, ends=ends, epsilons=epsilons))
        problem = problem if problem.given is None else replace(problem, given=problem.given[:, order])
        start = None if start is None else start[:, order]
    if problem.solver == "incremental":
        problem = replace(problem, solver="auto")
    solution = solve(Data(data.source, samples), problem, executor, start)
    statistics = solution.statistics
    if order is not None:
        kept = np.argsort(order[statistics.columns])
        statistics, system = statistics.select(kept, order[statistics.columns][kept]), solution.eigensystem
        system = replace(
            system, vectors=system.vectors[:, kept], feature_variance=system.feature_variance[kept]
        )
        solution = Solution(
            system, refined.problem.preprocessor(statistics), statistics, solution.solver, solution.precision,
            solution.passes,
        )  # fmt: skip
    if stream.statistics is None or not same_samples(stream.statistics, statistics):
        raise InputError(
            f"these {count} samples are not those that the model has absorbed, as their count, means or "
            "variances differ: give `refine` the same data and `sample_weight`, or `fit` afresh"
        )
    statistics.row_ranges = []
    refined.statistics, refined.columns, refined.offered = statistics, statistics.columns, stream.offered
    return refined, solution
