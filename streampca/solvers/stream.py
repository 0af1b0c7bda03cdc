"""A fit that goes on: batches are added to sufficient statistics, which are solved only on demand.

A small batch is checked and copied into a buffer, which joins the statistics as one block. A large one is
reduced to statistics of its own in a pass, and those are combined with the stream's.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca.block import Block, positions
from streampca.engine import Executor
from streampca.errors import InputError
from streampca.moments import ScatterMatrix
from streampca.moments.statistics import runs
from streampca.preprocess import DecayingSamples, GapTreatment, SampleMetadata, drop_missing
from streampca.solvers.gaps import count_missing, explaining_faults
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.sparse_batch import fitted_statistics
from streampca.solvers.state import SMALL_BATCH, StatePolicy, Statistics, check_design_fits, in_model_order
from streampca.typing import Array

_SQUARES = (1e-120, 1e140)  # the range in which a small batch's sum of squares is sure to be usable
_CLEAN_SQUARES = (1e-120, 1e60)  # and that in which it holds no undecoded fill value
_UNTHREADED = 64  # up to this side, limiting the BLAS threads takes more time than it saves


class MaskChanged(InputError):
    """Raised with a feature that is masked on one side only, and whether it is the new data that lacks it."""

    @classmethod
    def check(cls, known: Array | None, columns: Array) -> None:
        """Raise unless the unmasked `columns` of new data are those `known`."""
        if known is not None and not np.array_equal(columns, known):
            feature = int(np.setxor1d(columns, known)[0])
            raise cls(feature, feature not in columns)


def rows_dealt_with(taken: list[Array] | None, data: Data) -> Array | None:
    """Mark the samples that are in the runs `taken`, or weigh nothing. Return None if that is all of them."""
    count = data.source.n_samples
    if taken is None or sum(int((spans[:, 1] - spans[:, 0]).sum()) for spans in taken) == count:
        return None
    edges = np.zeros(count + 1, np.int8)
    for spans in taken:
        edges[spans[:, 0]] += 1
        edges[spans[:, 1]] -= 1
    marked = np.cumsum(edges[:-1], dtype=np.int8) > 0
    for start in range(0, count, SMALL_BATCH):
        rows = slice(start, min(start + SMALL_BATCH, count))
        if (weights := data.samples.weights_at(rows)) is not None:
            marked[rows] |= weights == 0
    return marked


@dataclass(eq=False)
class Stream:
    """The state of a model that keeps, or gradually forgets, every sample.

    Attributes
    ----------
    problem : Problem
        The options.
    half_life : float or None
        In samples, or in the unit of the samples' times if `timed`.
    timed : bool
        Whether samples age by their times, and not by their order.
    statistics : SufficientStatistics or None
        Of the samples so far, apart from those in the buffer.
    offered : int
        The samples that have been given, empty ones included.
    now : float or None
        The time or position to which the weights in `statistics` have decayed.
    columns : ndarray or None
        The unmasked features.
    buffer : list of tuple
        For each small batch: its unmasked values, its metadata, and the times or positions by which it ages.
    buffered : int
        The size of the buffer, in values.
    """

    problem: Problem
    half_life: float | None = None
    timed: bool = False
    statistics: Statistics | None = None
    offered: int = 0
    now: float | None = None
    columns: Array | None = None
    buffer: list[tuple[Array, SampleMetadata, Array | None]] = field(default_factory=list)
    buffered: int = 0

    def policy(self, executor: Executor) -> StatePolicy:
        """Return the policy for the state under the executor's budget."""
        return StatePolicy(self.problem, executor.memory, forgets=self.half_life is not None)

    def _algebra(self, executor: Executor) -> AbstractContextManager[Any]:
        """Limit the BLAS threads for work on the state, whose side is its rank if it keeps rows."""
        features = 0 if self.columns is None else len(self.columns)
        if features <= _UNTHREADED and self.buffered <= _UNTHREADED**2:
            return nullcontext()
        rows = features if self.statistics is None else self.statistics.scatter.n_rows
        return executor.dense_algebra(min(features, 4 * rows))

    # Forgetting

    def aged(self, data: Data) -> tuple[SampleMetadata, float | None]:
        """Return the samples with their decay, and the time or position to which it runs."""
        samples = data.samples
        return self._aged(samples, samples.times if self.timed else self.offered, data.source.n_samples)

    def _aged(
        self, samples: SampleMetadata, times: Array | int | None, count: int
    ) -> tuple[SampleMetadata, float | None]:
        if times is None or self.half_life is None:
            return samples, None
        latest = times.max(initial=-np.inf) if isinstance(times, np.ndarray) else times + count - 1
        now = float(latest if self.now is None else max(latest, self.now))
        return DecayingSamples(**vars(samples), timeline=times, now=now, half_life=self.half_life), now

    def _decay_to(self, now: float | None, statistics: Statistics | None) -> None:
        if now is not None and self.now is not None and self.half_life and statistics is not None:
            statistics.forget(2 ** ((self.now - now) / self.half_life))

    # Adding samples

    def add(self, data: Data, order: Array | None, executor: Executor) -> list[Array] | None:
        """Add a batch whose column j is feature `order[j]`. A batch that is refused changes nothing.

        Return the runs of rows that had values, or None for all.
        """
        if self.problem.missing == "mean":
            raise InputError(
                "missing='mean' needs the final means before it can fill a gap, so it cannot be updated: "
                "choose 'drop_samples' or 'drop_features', or fit all the data again"
            )
        if not data.source.n_samples:
            return None
        problem = self.problem.holding(data.samples)
        samples = self.offered + data.source.n_samples
        check_design_fits(problem, samples, data.source.n_features, executor.memory)
        if (
            problem is not self.problem
        ):  # members with no samples change no result, should the batch be refused
            self.renumber_members(np.arange(self.problem.design.n_members), problem.design.n_members)
        if self.full(executor.memory):  # first, so that a flush which fails leaves the batch out
            self.flush(executor)
        block = executor.small_block(data.source, SMALL_BATCH) if self.problem.missing == "raise" else None
        if block is not None:
            block = in_model_order(block, order)
            if self.add_clean(block.values, data.samples):
                return None
        with explaining_faults(data, executor, order):
            if block is None:
                taken = self._add_large(data, order, executor)
            else:
                taken = self._add_small(block, data, executor)
        self.offered += data.source.n_samples
        return taken

    def renumber_members(self, numbers: Array, count: int) -> None:
        """Give the members these numbers, in a design of `count` members. The buffer is left as it is."""
        old, statistics = self.problem.design, self.statistics
        new = old.with_members(count)
        if statistics is not None:
            statistics = replace(statistics, regression=statistics.regression.with_members(old, new, numbers))
        self.problem, self.statistics = replace(self.problem, design=new), statistics

    def full(self, memory: int) -> bool:
        """Return whether the buffer should be flushed."""
        return self.buffered >= SMALL_BATCH or 64 * self.buffered >= memory

    def add_clean(self, values: Array, samples: SampleMetadata) -> bool:
        """Buffer rows if they lack the masked features and nothing else, which takes microseconds to tell."""
        if (columns := self.columns) is None or not self.problem.design.is_described_by(samples):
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
        self._append(rows, samples, self._times(samples, count))
        self.offered += count
        return True

    def _add_small(self, block: Block, data: Data, executor: Executor) -> list[Array]:
        """Buffer rows after the full checks, which also name any fault."""
        block = drop_missing(block, data.samples)
        if not block.values.size:
            return []
        values, columns = np.array(block.values, np.float64, order="C"), positions(block.columns)
        if values.any() and not _SQUARES[0] < np.vdot(values, values) < _SQUARES[1]:
            raise InputError("the values are above 1e70 or below 1e-60: change their units")
        MaskChanged.check(self.columns, columns)
        if self.columns is None:
            self.policy(executor).check_features(columns)
        self.columns, times = columns, self._times(data.samples, data.source.n_samples)
        self._append(values, data.samples.take(block.rows), None if times is None else times[block.rows])
        return [runs(block.rows)]

    def _times(self, samples: SampleMetadata, count: int) -> Array | None:
        if self.half_life is None:
            return None
        return samples.times if self.timed else self.offered + np.arange(count, dtype=float)

    def _append(self, values: Array, samples: SampleMetadata, times: Array | None) -> None:
        self.buffer.append((values, samples, times))
        self.buffered += values.size + 32  # which allows for the Python objects

    def flush(self, executor: Executor) -> None:
        """Move the buffer into the statistics. It works on a copy, so that an interrupt loses nothing."""
        if self.buffer:
            with self._algebra(executor):
                self._absorb_buffer(self.policy(executor))

    def _absorb_buffer(self, policy: StatePolicy) -> None:
        assert self.columns is not None
        arrays, metadata, times = zip(*self.buffer, strict=True)
        values, samples = arrays[0] if len(arrays) == 1 else np.concatenate(arrays), metadata[0]
        if any(other is not samples for other in metadata) or any(
            part is not None for part in vars(samples).values()
        ):
            samples = SampleMetadata.join(metadata, [len(array) for array in arrays])
        joined_times = None if self.half_life is None else np.concatenate(times)
        self.buffer = [(values, samples, joined_times)]
        del arrays
        samples, now = self._aged(samples, joined_times, len(values))
        statistics = self.statistics and self.statistics.copy()
        self._decay_to(now, statistics)
        block = Block(values, slice(0, len(values)), self.columns)
        statistics = policy.absorb_buffer(samples, statistics, block)
        if statistics is not None:
            statistics.row_ranges = []
        self.statistics, self.now, self.buffer, self.buffered = statistics, now, [], 0

    def gap_treatment(self, data: Data, order: Array | None, executor: Executor) -> GapTreatment | None:
        """Apply the option `missing` to a batch, whose mask may not add to the stream's features."""
        if self.problem.missing == "raise":
            return None
        counts = count_missing(data, executor)
        if order is not None:
            counts.in_column = counts.in_column[np.argsort(order)]
        treatment = counts.treatment(self.problem.missing, self.problem.design)
        if self.columns is None or not counts.in_column.any():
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
        return replace(treatment, rows=counts.in_row == len(self.columns), columns=known)

    def _add_large(self, data: Data, order: Array | None, executor: Executor) -> list[Array]:
        source, policy = data.source, self.policy(executor)
        self.flush(executor)
        treatment = self.gap_treatment(data, order, executor)
        samples, now = self.aged(data)
        if self.statistics is not None and source.n_samples > 64:
            policy.compact(self.statistics, slack=1)  # makes room for the batch's own state
        footprint = policy.footprint(source.n_features, executor.cores)

        def statistics_under(policy: StatePolicy) -> Statistics | None:
            reduction = replace(policy.reduction(samples, treatment, order), footprint=footprint)
            with executor.full_pass(None if treatment is None else treatment.rows) as reading:
                return reading.reduce(reduction, source)

        own = policy.for_batch(self.statistics)
        squaring = own.tries_covariance(self.statistics, source)
        statistics = fitted_statistics(Data(source, samples), order, policy, self.statistics, executor)
        squaring &= statistics is None
        statistics = statistics or statistics_under(replace(own, covariance=True) if squaring else own)
        if squaring and statistics is not None:
            assert isinstance(statistics.scatter, ScatterMatrix)
            with executor.dense_algebra(source.n_features):
                factor = statistics.scatter.cholesky()
            statistics = None if factor is None else replace(statistics, scatter=factor)
            statistics = statistics or statistics_under(own)
        if statistics is None:
            return []
        taken, statistics.row_ranges = statistics.row_ranges, []
        self._combine(statistics, now, executor)
        return taken

    def _combine(self, theirs: Statistics, now: float | None, executor: Executor) -> None:
        """Add the statistics of other samples, whose weights have decayed to `now`."""
        if (ours := self.statistics) is not None:
            if self.problem.missing == "drop_features" and not np.array_equal(ours.columns, theirs.columns):
                common = np.intersect1d(ours.columns, theirs.columns)
                ours, theirs = (
                    part.select(np.searchsorted(part.columns, common), common) for part in (ours, theirs)
                )
            MaskChanged.check(ours.columns, theirs.columns)
            ours = ours.copy() if self.half_life else ours
            self._decay_to(now, ours)
            with self._algebra(executor):
                theirs = self.policy(executor).combine(ours, theirs)
        self.statistics, self.columns, self.now = theirs, theirs.columns, now

    # Merging

    def copy(self, executor: Executor, order: Array | None = None) -> Stream:
        """Return a stream with its own state, whose feature `order[j]` is this one's j."""
        self.flush(executor)
        if (statistics := self.statistics) is None:
            return replace(self, buffer=[])
        columns = statistics.columns if order is None else order[statistics.columns]
        statistics = statistics.select(np.argsort(columns), np.sort(columns))
        return replace(self, statistics=statistics, columns=statistics.columns, buffer=[])

    def merge(self, other: Stream, executor: Executor) -> None:
        """Add, and use up, a `copy` of a stream whose options and features agree with this one's."""
        self.offered += other.offered
        if other.statistics is not None:
            now = other.now if self.now is None or other.now is None else max(self.now, other.now)
            other._decay_to(now, other.statistics)
            self._combine(other.statistics, now, executor)

    # Using the state

    def for_saving(self, executor: Executor) -> Stream:
        """Return an equivalent stream that holds no sample. It shares arrays, so only store it."""
        self.flush(executor)
        if (statistics := self.statistics) is None:
            return self
        with self._algebra(executor):
            return replace(self, statistics=self.policy(executor).for_saving(statistics), buffer=[])

    def solution(self, executor: Executor) -> Solution | None:
        """Solve for the samples so far. Return None until one with values has been added."""
        policy = self.policy(executor)
        if self.statistics is None or self.statistics.scatter.keeps_rows:  # its side is yet to grow
            self.flush(executor)
        with self._algebra(executor):
            if self.buffer:
                self._absorb_buffer(policy)
            return None if self.statistics is None else policy.solve(self.statistics)
