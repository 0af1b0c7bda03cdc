"""A fit that goes on: batches are added to a state, and the eigenproblem waits until it is asked for."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.block import Block, positions
from streampca.errors import InputError
from streampca.graph import Executor, fold
from streampca.moments import LowRankFactor, RFactor, ScatterMatrix, SufficientStatistics
from streampca.moments.statistics import runs
from streampca.preprocess import DecayingSamples, GapsFound, GapTreatment, SampleMetadata, drop_missing
from streampca.solvers.batches import SMALL_BATCH, MaskChanged, reorder, row_strips, small_block
from streampca.solvers.costs import exact_state_fits
from streampca.solvers.forms import Policy
from streampca.solvers.gaps import gap_error, naming_infinities, survey
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.spectrum import extract, finished, with_rounding, worst_error
from streampca.typing import Array

_SLACK_AT_REST = 1.25  # times its rank that a truncated state may hold once it is solved, and so when saved
_SQUARES = (1e-120, 1e140)  # the range in which a small batch's sum of squares is sure to be usable
_CLEAN_SQUARES = (1e-120, 1e60)  # and in which it holds no undecoded fill value


@dataclass(frozen=True, eq=False)
class _Part:
    """The state of some strips of a large batch."""

    policy: Policy
    statistics: SufficientStatistics[Any]

    def merge(self, other: _Part) -> _Part:
        return _Part(self.policy, self.policy.merge(self.statistics, other.statistics))


def _here(executor: Executor, features: int, statistics: SufficientStatistics[Any] | None = None) -> Executor:
    """In this process. Products of few features or rows lose more to BLAS threads than they gain."""
    state = statistics and statistics.residuals
    thin = features < 1024 or (isinstance(state, LowRankFactor) and len(state) < 256)
    return replace(executor, client=None, lanes=executor.cores if thin else 1)


def _spare(statistics: SufficientStatistics[Any]) -> SufficientStatistics[Any]:
    """A copy that can absorb rows. It shares those of a `LowRank`, which never change."""
    state = type(statistics.residuals)(
        **{name: copy(part) for name, part in vars(statistics.residuals).items()}
    )
    return SufficientStatistics(
        statistics.columns, statistics.counts, statistics.regression, statistics.squares.copy(), state
    )


def _absorb_strip(
    policy: Policy,
    samples: SampleMetadata,
    treatment: GapTreatment | None,
    order: Array | None,
    part: _Part | None,
    block: Block,
) -> _Part | None:
    statistics = policy.absorb(
        None if part is None else part.statistics, reorder(block, order), samples, treatment
    )
    return None if statistics is None else _Part(policy, statistics)


@dataclass(eq=False)
class Stream:
    """Attributes:
    half_life: in samples, or in the unit of the samples' times if `timed`.
    offered: how many samples have been given, empty ones included.
    now: the moment, or the sample, at which the state's weights are whole.
    columns: the unmasked features.
    buffer: small batches, screened and copied, with their moments.
    """

    problem: Problem
    half_life: float | None = None
    timed: bool = False
    statistics: SufficientStatistics[Any] | None = None
    offered: int = 0
    now: float | None = None
    columns: Array | None = None
    buffer: list[tuple[Array, SampleMetadata, Array | None]] = field(default_factory=list)
    buffered: int = 0

    def policy(self, executor: Executor) -> Policy:
        return Policy(self.problem, executor.memory, forgets=self.half_life is not None)

    def moments(self, samples: SampleMetadata, count: int) -> Array | None:
        if self.half_life is None:
            return None
        return samples.times if self.timed else self.offered + np.arange(count, dtype=float)

    def aged(self, data: Data) -> tuple[SampleMetadata, float | None]:
        """The samples with their decay, and the moment to which it runs."""
        samples, count = data.samples, data.source.n_samples
        return self._aged(samples, samples.times if self.timed else self.offered, count)

    def _aged(
        self, samples: SampleMetadata, moments: Array | int | None, count: int
    ) -> tuple[SampleMetadata, float | None]:
        if moments is None or self.half_life is None:
            return samples, None
        latest = moments.max(initial=-np.inf) if isinstance(moments, np.ndarray) else moments + count - 1
        now = float(latest if self.now is None else max(latest, self.now))
        return DecayingSamples(**vars(samples), moments=moments, now=now, half_life=self.half_life), now

    def advance(self, now: float | None) -> None:
        if now is not None and self.now is not None and self.half_life and self.statistics is not None:
            self.statistics.forget(2 ** ((self.now - now) / self.half_life))
        self.now = now

    def add(self, data: Data, order: Array | None, executor: Executor) -> list[Array] | None:
        """Add a batch whose column j is feature `order[j]`. A batch that is refused changes nothing.

        Returns the runs of rows that had values; None for all.
        """
        if self.problem.missing == "mean":
            raise InputError(
                "missing='mean' needs the final means before it can fill a gap, so it cannot be updated: "
                "choose 'drop_samples' or 'drop_features', or fit all the data again"
            )
        if not data.source.n_samples:
            return None
        if self.full(executor.memory):  # first, so that a flush which fails leaves the batch out
            self.flush(executor)
        block = small_block(data.source, executor) if self.problem.missing == "raise" else None
        taken = None
        if block is None or not self.add_clean(reorder(block, order).values, data.samples):
            with naming_infinities(data.source, order):
                try:
                    if block is None:
                        taken = self._add_large(data, order, executor)
                    else:
                        taken = self._add_small(reorder(block, order), data, executor)
                except GapsFound:
                    raise gap_error(data, executor) from None
            self.offered += data.source.n_samples
        return taken

    def full(self, memory: int) -> bool:
        return self.buffered >= SMALL_BATCH or 64 * self.buffered >= memory

    def add_clean(self, values: Array, samples: SampleMetadata) -> bool:
        """Buffer rows if they lack the masked features and nothing else, which costs microseconds."""
        if (columns := self.columns) is None:
            return False
        count, width = values.shape
        dtype = values.dtype if values.dtype.char in "fd" and values.dtype.isnative else np.float64
        if len(columns) == width:
            rows = np.array(values, dtype, order="C")
        elif np.count_nonzero(values != values) == count * (width - len(columns)):
            rows = values.take(columns, axis=1).astype(dtype, copy=False)
        else:
            return False
        if not _CLEAN_SQUARES[0] < float(np.vdot(rows, rows)) < _CLEAN_SQUARES[1]:
            return False
        self.buffer.append((rows, samples, self.moments(samples, count)))
        self.buffered += rows.size + 32
        self.offered += count
        return True

    def _add_small(self, block: Block, data: Data, executor: Executor) -> list[Array]:
        block = drop_missing(block, data.samples)
        if not block.values.size:
            return []
        values, columns = np.array(block.values, np.float64, order="C"), positions(block.columns)
        if values.any() and not _SQUARES[0] < np.vdot(values, values) < _SQUARES[1]:
            raise InputError("the values are above 1e70 or below 1e-60: change their units")
        MaskChanged.check(self.columns, columns)
        if self.columns is None:
            self.policy(executor).admit(columns)
        moments = self.moments(data.samples, data.source.n_samples)
        self.columns = columns
        self.buffer.append(
            (values, data.samples.take(block.rows), None if moments is None else moments[block.rows])
        )
        self.buffered += values.size + 32
        return [runs(block.rows)]

    def _repair(self, data: Data, order: Array | None, executor: Executor) -> GapTreatment | None:
        if self.problem.missing == "raise":
            return None
        found = survey(data, executor)
        if order is not None:
            found.in_column = found.in_column[np.argsort(order)]
        treatment = found.treatment(self.problem.missing, self.problem.design)
        if self.columns is None or not found.in_column.any():
            return treatment
        known = np.zeros(len(treatment.columns), bool)
        known[self.columns] = True
        if self.problem.missing == "drop_features":
            if not (known & treatment.columns).any():
                raise InputError(
                    "missing='drop_features' would leave no feature after this batch: leave it out"
                )
            return replace(treatment, columns=known & treatment.columns)
        if (extra := np.flatnonzero(treatment.columns & ~known)).size:
            raise MaskChanged(int(extra[0]), False)
        return replace(treatment, rows=found.in_row == len(self.columns), columns=known)

    def _add_large(self, data: Data, order: Array | None, executor: Executor) -> list[Array]:
        source, policy = data.source, self.policy(executor)
        self.flush(executor)
        treatment = self._repair(data, order, executor)
        samples, now = self.aged(data)
        features = source.n_features
        roomy = policy.exact(features) and exact_state_fits(features, executor.memory // executor.cores)
        executor = replace(executor, lanes=executor.cores if roomy else 1)
        if self.statistics is not None and not roomy and source.n_samples > 64:
            policy.compact(self.statistics, slack=1)  # makes room for the batch's own state
        tiling = row_strips(source, executor)

        def state_under(own: Policy) -> SufficientStatistics[Any] | None:
            step = partial(_absorb_strip, own, samples, treatment, order)
            with executor.reading_all(None if treatment is None else treatment.rows) as side_sum:
                part = fold(tiling.strips, tiling.graph, step, executor, "update", side_sum)
            return None if part is None else part.statistics

        own = policy.joining(self.statistics)
        squaring = own.tries_squares(self.statistics, source)
        new = state_under(replace(own, squared=True) if squaring else own)
        if squaring and new is not None:
            with _here(executor, features).running():
                new.residuals = RFactor.of_safe_product(new.residuals.total.copy())
            new = state_under(own) if new.residuals is None else new
        if new is None:
            return []
        taken: list[Array] = new.taken
        new.taken = []
        if (
            self.statistics is not None
            and self.problem.missing == "drop_features"
            and len(new.columns) < len(self.statistics.columns)
        ):
            self.statistics = self.statistics.select(
                np.searchsorted(self.statistics.columns, new.columns), new.columns
            )
        else:
            MaskChanged.check(self.columns, new.columns)
        self.advance(now)
        with _here(executor, features).running():
            self.statistics = new if self.statistics is None else policy.merge(self.statistics, new)
        self.columns = new.columns
        return taken

    def flush(self, executor: Executor) -> None:
        """Works on a copy of the state, so that an error or an interrupt loses nothing."""
        if not self.buffer:
            return
        assert self.columns is not None
        arrays, samples, moments = zip(*self.buffer, strict=True)
        values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        joined = samples[0]
        if any(each is not joined for each in samples) or any(
            part is not None for part in vars(joined).values()
        ):
            joined = SampleMetadata.join(samples, [len(array) for array in arrays])
        when = None if self.half_life is None else np.concatenate(moments)
        self.buffer = [(values, joined, when)]
        del arrays
        joined, now = self._aged(joined, when, len(values))
        ahead = Stream(
            self.problem, self.half_life, statistics=self.statistics and _spare(self.statistics), now=self.now
        )
        ahead.advance(now)
        block = Block(values, slice(0, len(values)), self.columns)
        with _here(executor, len(self.columns), self.statistics).running():
            statistics = self.policy(executor).absorb(ahead.statistics, block, joined, None)
        if statistics is not None:
            statistics.taken = []
        self.statistics, self.now, self.buffer, self.buffered = statistics, now, [], 0

    def for_saving(self, executor: Executor) -> Stream:
        """An equivalent stream that holds no sample. It shares arrays with this one, so only store it."""
        self.flush(executor)
        if (statistics := self.statistics) is None:
            return self
        with _here(executor, len(statistics.columns), statistics).running():
            return replace(self, statistics=self.policy(executor).stored(statistics), buffer=[])

    def solution(self, executor: Executor) -> Solution | None:
        """None until a sample with values has been added."""
        self.flush(executor)
        if (statistics := self.statistics) is None:
            return None
        with _here(executor, len(statistics.columns), statistics).running():
            return self._solve(statistics, executor)

    def _solve(self, statistics: SufficientStatistics[Any], executor: Executor) -> Solution:
        problem = self.problem
        self.policy(executor).compact(statistics, _SLACK_AT_REST)
        state = statistics.residuals
        counts, features = statistics.counts, len(statistics.columns)
        if (
            isinstance(state, LowRankFactor) and not state.lost
        ):  # an exact spectrum has a value for each sample
            state.add(np.zeros((max(min(counts.rows, features) - len(state), 0), features)))
        rank = max(counts.rows - len(statistics.regression.design), 0) * (counts.weight > problem.ddof)
        if not rank or (isinstance(problem.n_components, int) and rank < problem.n_components):
            problem = replace(problem, n_components=rank)
        multiplier = problem.factors_of(statistics)[1]
        system, count, vectors = extract(problem, statistics, multiplier, state.decompose(multiplier))
        truncated = isinstance(state, LowRankFactor) and state.lost > 0
        if (
            worst_error(system, count) > problem.tol / 1000
            and not truncated
            and not isinstance(state, ScatterMatrix)
        ):
            system, count, vectors = extract(
                problem, statistics, multiplier, state.decompose(multiplier, precise=True)
            )
        if problem.design.degree:
            shift = statistics.regression.rounding(multiplier) / problem.divisor(counts) ** 0.5
            system = with_rounding(system, shift)
        solver = "incremental" if truncated else "covariance" if isinstance(state, ScatterMatrix) else "tsqr"
        return Solution(finished(system, vectors), problem.preprocessor(statistics), statistics, solver)
