"""A fit that goes on: batches are added to a state, and the eigenproblem waits until it is asked for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.graph import Resources, cut, fold
from streampca.preprocess import Block, GapsFound, Repair, Samples, positions, screen
from streampca.solvers.gaps import gap_error, naming_infinities, survey
from streampca.solvers.planner import USABLE, enough_memory
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.spectrum import extract, worst_error
from streampca.solvers.stepping import exact_state_fits, finished
from streampca.updaters import Covariance, LowRank, Summary, Triangle

_BUFFERED_VALUES = 1 << 20
_LARGEST_SQUARES = 1e140
_ROWS_HELD = 4  # times the kept rank: the kept rows, as many new ones, their mix, and a batch in work


class MaskChanged(InputError):
    """Raised with a feature, and whether it is the batch that lacks it."""

    @classmethod
    def check(cls, known: Array | None, columns: Array) -> None:
        if known is not None and not np.array_equal(columns, known):
            feature = int(np.setxor1d(columns, known)[0])
            raise cls(feature, feature not in columns)


@dataclass(frozen=True, eq=False)
class _Policy:
    """Which form the state takes, given the budget."""

    problem: Problem
    memory: int

    def rank(self, features: int) -> int:
        """The rank to keep where no exact state fits."""
        wanted = self.problem.n_components
        room = int(self.memory * USABLE / (8 * features) - 16 - 6 * self.problem.design.width) // _ROWS_HELD
        modes = wanted if isinstance(wanted, int) else 32
        if room < min(modes + 2, features):
            needed = (
                8 * features * (_ROWS_HELD * 2 * (modes + 2) + 16 + 6 * self.problem.design.width) / USABLE
            )
            raise InputError(
                f"a stream of {features} features cannot keep {modes} modes inside its budget: "
                f"set memory={enough_memory(needed)}, or ask for fewer modes"
            )
        return room if wanted is None else min(room, max(8 * modes, modes + 64), modes + 400)

    def exact(self, features: int) -> bool:
        return self.problem.solver != "incremental" and exact_state_fits(features, self.memory)

    def start(self, columns: Array) -> Covariance | LowRank:
        if self.problem.solver == "covariance" and self.exact(len(columns)):
            return Covariance.empty(len(columns))
        if not self.exact(len(columns)):
            self.rank(len(columns))
        return LowRank()

    def compact(self, summary: Summary[Any], *, fully: bool = False) -> None:
        """Rows are kept as they are while they are few. Then they become an R factor, or are truncated."""
        state, features = summary.residuals, len(summary.columns)
        if not isinstance(state, LowRank):
            return
        if self.exact(features) and not state.lost:
            if len(state) > features:
                summary.residuals = _added(Triangle.empty(features), state)
        elif len(state) > (rank := self.rank(features)) * (1 if fully else 2):
            state.truncate(rank, self.problem.factors_of(summary)[1])

    def absorb(
        self, summary: Summary[Any] | None, block: Block, samples: Samples, repair: Repair | None
    ) -> Summary[Any] | None:
        width = block.values.shape[1]
        step = min(max(_BUFFERED_VALUES, 64 * width), max(width, self.memory // 200))
        for tile in block.tiles(step):
            summary = Summary.absorb(
                summary, [screen(tile, samples, repair)], self.problem.design, samples, self.start
            )
            if summary is not None:
                self.compact(summary)
        return summary

    def merge(self, first: Summary[Any], second: Summary[Any]) -> Summary[Any]:
        form = _common_form(first.residuals, second.residuals)
        merged = replace(first, residuals=_as(form, first)).merge(
            replace(second, residuals=_as(form, second))
        )
        self.compact(merged)
        return merged


def _added(state: Any, rows: LowRank) -> Any:
    for part in rows.parts:
        state.add(part.astype(np.float64, copy=False))
    return state


def _common_form(*states: Any) -> type:
    """The most exact form that can hold them all."""
    if any(isinstance(state, LowRank) and state.lost for state in states):
        return LowRank
    return next(
        form for form in (Covariance, Triangle, LowRank) if any(isinstance(state, form) for state in states)
    )


def _as(form: Any, summary: Summary[Any]) -> Any:
    state, size = summary.residuals, len(summary.columns)
    if isinstance(state, form):
        return state
    if isinstance(state, Triangle):
        state = LowRank([np.ascontiguousarray(state.factor)])
    elif isinstance(state, Covariance):
        spread = np.sqrt(np.where(summary.squares > 0, summary.squares, 1))
        found = state.decompose(1 / spread)
        state = LowRank(
            [found.vectors(size) * np.sqrt(found.values)[:, None] * spread], rounded=bool(state.single.any())
        )
    return state if form is LowRank else _added(form.empty(size), state)


@dataclass(frozen=True, eq=False)
class _Part:
    """The state of some strips of a large batch."""

    policy: _Policy
    summary: Summary[Any]

    def merge(self, other: _Part) -> _Part:
        return _Part(self.policy, self.policy.merge(self.summary, other.summary))


def reorder(block: Block, order: Array | None) -> Block:
    """A block of whole rows with its columns as the model has them."""
    return (
        block
        if order is None
        else Block(block.values[:, np.argsort(order)], block.rows, slice(0, len(order)))
    )


def _absorb_strip(
    policy: _Policy,
    samples: Samples,
    repair: Repair | None,
    order: Array | None,
    part: _Part | None,
    block: Block,
) -> _Part | None:
    summary = policy.absorb(None if part is None else part.summary, reorder(block, order), samples, repair)
    return None if summary is None else _Part(policy, summary)


def small_batch(data: Data) -> Block | None:
    """The batch as one block, if it is small and in memory already."""
    source = data.source
    first = source.fields[0]
    if (
        len(source.fields) > 1
        or not isinstance(first.array, np.ndarray)
        or first.array.size > _BUFFERED_VALUES
    ):
        return None
    if first.dims[: len(source.sample_dims)] != source.sample_dims:
        return None
    return Block.whole(first.array.reshape(source.n_samples, -1))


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
    summary: Summary[Any] | None = None
    offered: int = 0
    now: float | None = None
    columns: Array | None = None
    buffer: list[tuple[Array, Samples, Array | None]] = field(default_factory=list)
    buffered: int = 0

    def moments(self, data: Data) -> Array | None:
        if self.half_life is None:
            return None
        return (
            data.samples.times if self.timed else self.offered + np.arange(data.source.n_samples, dtype=float)
        )

    def aged(self, samples: Samples, moments: Array | None) -> tuple[Samples, float | None]:
        """The samples with their decay, and the moment to which it runs."""
        if moments is None or self.half_life is None:
            return samples, None
        now = float(moments.max(initial=-np.inf if self.now is None else self.now))
        return samples.forgetting((now - moments) / self.half_life), now

    def _advance(self, now: float | None) -> None:
        if now is not None and self.now is not None and self.half_life and self.summary is not None:
            self.summary.forget(2 ** ((self.now - now) / self.half_life))
        self.now = now

    def add(self, data: Data, order: Array | None, resources: Resources) -> None:
        """Add a batch whose column j is feature `order[j]`. A batch that is refused changes nothing."""
        if self.problem.missing == "mean":
            raise InputError(
                "missing='mean' needs the final means before it can fill a gap, so it cannot be updated: "
                "choose 'drop_samples' or 'drop_features', or fit all the data again"
            )
        if not data.source.n_samples:
            return
        block = small_batch(data) if self.problem.missing == "raise" else None
        if block is None or not self._add_clean(reorder(block, order), data):
            with naming_infinities(data.source, order):
                try:
                    if block is None:
                        self._add_large(data, order, resources)
                    else:
                        self._add_small(reorder(block, order), data, resources)
                except GapsFound:
                    raise gap_error(data, resources) from None
        self.offered += data.source.n_samples
        if self.buffered * 64 >= min(64 * _BUFFERED_VALUES, resources.memory):
            self.flush(resources)

    def _add_clean(self, block: Block, data: Data) -> bool:
        """The short way for a batch with nothing missing, which costs microseconds."""
        if self.columns is None or len(self.columns) != block.values.shape[1]:
            return False
        values = np.array(block.values, np.float64, order="C")
        if not np.vdot(values, values) < _LARGEST_SQUARES:
            return False
        self.buffer.append((values, data.samples, self.moments(data)))
        self.buffered += values.size + 32
        return True

    def _add_small(self, block: Block, data: Data, resources: Resources) -> None:
        block = screen(block, data.samples)
        if not block.values.size:
            return
        values, columns = np.array(block.values, np.float64, order="C"), positions(block.columns)
        if not np.vdot(values, values) < _LARGEST_SQUARES:
            raise InputError("the values exceed 1e70: change their units")
        MaskChanged.check(self.columns, columns)
        if self.columns is None and not (policy := _Policy(self.problem, resources.memory)).exact(
            len(columns)
        ):
            policy.rank(len(columns))
        moments = self.moments(data)
        self.columns = columns
        self.buffer.append(
            (values, data.samples.take(block.rows), None if moments is None else moments[block.rows])
        )
        self.buffered += values.size + 32

    def _repair(self, data: Data, order: Array | None, resources: Resources) -> Repair | None:
        if self.problem.missing == "raise":
            return None
        found = survey(data, resources)
        if order is not None:
            found.in_column = found.in_column[np.argsort(order)]
        repair = found.repair(self.problem.missing, self.problem.design)
        if self.columns is None or not found.in_column.any():
            return repair
        known = np.zeros(len(repair.columns), bool)
        known[self.columns] = True
        if self.problem.missing == "drop_features":
            if not (known & repair.columns).any():
                raise InputError(
                    "missing='drop_features' would leave no feature after this batch: leave it out"
                )
            return replace(repair, columns=known & repair.columns)
        if (extra := np.flatnonzero(repair.columns & ~known)).size:
            raise MaskChanged(int(extra[0]), False)
        return replace(repair, rows=found.in_row == len(self.columns), columns=known)

    def _add_large(self, data: Data, order: Array | None, resources: Resources) -> None:
        source, policy = data.source, _Policy(self.problem, resources.memory)
        self.flush(resources)
        repair = self._repair(data, order, resources)
        samples, now = self.aged(data.samples, self.moments(data))
        features = source.n_features
        roomy = policy.exact(features) and exact_state_fits(features, resources.memory // resources.cores)
        resources = replace(resources, lanes=resources.cores if roomy else 1)
        allowed = resources.memory // (48 * resources.lanes)
        tiling = cut(
            source, "rows", min(4 * _BUFFERED_VALUES, allowed), max_rows=max(1, 2 * allowed // features)
        )
        part = fold(
            tiling.strips,
            tiling.graph,
            partial(_absorb_strip, policy, samples, repair, order),
            resources,
            "update",
        )
        if part is None:
            return
        new = part.summary
        if (
            self.summary is not None
            and self.problem.missing == "drop_features"
            and len(new.columns) < len(self.summary.columns)
        ):
            self.summary = self.summary.select(
                np.searchsorted(self.summary.columns, new.columns), new.columns
            )
        else:
            MaskChanged.check(self.columns, new.columns)
        self._advance(now)
        self.summary = new if self.summary is None else policy.merge(self.summary, new)
        self.columns = new.columns

    def flush(self, resources: Resources) -> None:
        if not self.buffer:
            return
        assert self.columns is not None
        arrays, samples, moments = zip(*self.buffer, strict=True)
        values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        joined = Samples.join(samples, [len(array) for array in arrays])
        joined, now = self.aged(joined, None if self.half_life is None else np.concatenate(moments))
        self.buffer, self.buffered = [], 0
        del arrays
        self._advance(now)
        block = Block(values, slice(0, len(values)), self.columns)
        # Products this small lose more by waking BLAS threads than they gain.
        with replace(
            resources, client=None, lanes=resources.cores if len(self.columns) < 1024 else 1
        ).running():
            self.summary = _Policy(self.problem, resources.memory).absorb(self.summary, block, joined, None)

    def merged(self, other: Stream, order: Array | None, resources: Resources) -> Stream:
        """A new stream of both, whose options have been found to agree. `other`'s feature j is `order[j]` here."""
        self.flush(resources)
        other.flush(resources)
        first, second = (
            replace(stream, summary=_copied(stream.summary), buffer=[]) for stream in (self, other)
        )
        first.offered += second.offered
        if second.summary is None:
            return first
        theirs, design = second.summary, second.problem.design
        if order is not None:
            kept = np.argsort(order[theirs.columns])
            theirs = theirs.select(kept, order[theirs.columns][kept])
        fit = theirs.regression
        theirs.regression = replace(fit, design=fit.design @ design.conversion_to(self.problem.design))
        if first.summary is None:
            return replace(first, summary=theirs, columns=theirs.columns, now=second.now)
        second.summary = theirs
        if first.now is not None and second.now is not None:
            for stream in (first, second):
                stream._advance(max(first.now, second.now))
        ours = first.summary
        if self.problem.missing == "drop_features":
            common = np.intersect1d(ours.columns, theirs.columns)
            ours, theirs = (
                each.select(np.searchsorted(each.columns, common), common) for each in (ours, theirs)
            )
            first.columns = common
        MaskChanged.check(first.columns, theirs.columns)
        first.summary = _Policy(self.problem, resources.memory).merge(ours, theirs)
        return first

    def solution(self, resources: Resources) -> Solution | None:
        """None until a sample with values has been added."""
        self.flush(resources)
        if (summary := self.summary) is None:
            return None
        problem = self.problem
        _Policy(problem, resources.memory).compact(summary, fully=True)
        state = summary.residuals
        rank = max(summary.counts.rows - len(summary.regression.design), 0) * (
            summary.counts.weight > problem.ddof
        )
        if not rank or (isinstance(problem.n_components, int) and rank < problem.n_components):
            problem = replace(problem, n_components=rank)
        multiplier = problem.factors_of(summary)[1]
        system, count, vectors = extract(problem, summary, multiplier, state.decompose(multiplier))
        truncated = isinstance(state, LowRank) and state.lost > 0
        if (
            worst_error(system, count) > problem.tol / 1000
            and not truncated
            and not isinstance(state, Covariance)
        ):
            system, count, vectors = extract(
                problem, summary, multiplier, state.decompose(multiplier, precise=True)
            )
        solver = "incremental" if truncated else "covariance" if isinstance(state, Covariance) else "tsqr"
        return Solution(finished(system, vectors), problem.preprocessor(summary), summary, solver)


def _copied(summary: Summary[Any] | None) -> Summary[Any] | None:
    return None if summary is None else summary.select(np.arange(len(summary.columns)), summary.columns)
