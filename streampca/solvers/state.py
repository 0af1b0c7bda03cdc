"""The state from which a model is updated: which form of the scatter matrix it takes under a budget.

Rows are kept as they are while they are few. They then become an R factor, or a covariance if there is no
room for that. With room for neither, they stay whole while they fit, and are then truncated to their leading
directions.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from streampca.block import Block
from streampca.engine import USABLE, Footprint, Reduction, enough_memory
from streampca.errors import InputError
from streampca.moments import (
    LowRankFactor,
    RFactor,
    Scatter,
    ScatterMatrix,
    SufficientStatistics,
    common_form,
)
from streampca.moments.sketch import SKETCH_ROWS
from streampca.preprocess import Design, GapTreatment, SampleMetadata, drop_missing
from streampca.readers import Source
from streampca.solvers.problem import Problem, Solution, split
from streampca.solvers.spectrum import extract, finished, with_rounding, worst_error
from streampca.typing import Array

Statistics: TypeAlias = SufficientStatistics[Scatter]

FEWER_GROUPS = "take fewer groups (`harmonics` can replace 'dayofyear')"
SMALL_BATCH = 1 << 20  # values
_EXACT_BYTES = 256e6  # the most that rows which are kept whole may take
_ROWS_HELD = 5  # times the kept rank: the kept rows, twice as many from a batch, their mix, and temporaries
_SKETCH_HELD = 3 * SKETCH_ROWS // 2  # the float64 rows that two float32 sketches and their sum take
_FACTORS_HELD = 20  # arrays the size of a factor of the design, while two are joined by an SVD
_FEW_ROWS = 256  # whose Gram matrix is quick to decompose
_RANK_FOR_A_RULE = 512
_LOST_SHARE = 1e-5  # a state that may have lost this share of the variance has no use for float64
_SLACK_AT_REST = 1.25  # times its rank that a truncated state may hold once it is solved, and so when saved


def design_bytes(design: Design, n_samples: float = np.inf) -> float:
    """Return the memory that factoring the design takes, which matters only with hundreds of groups."""
    return 8 * (_FACTORS_HELD + 4 * design.has_base) * design.width * min(design.width, n_samples)


def check_design_fits(problem: Problem, n_samples: float, features: int, memory: int) -> None:
    """Refuse a climatology whose regression alone is beyond the budget, before any of it is made."""
    design = problem.design
    factoring, held = design_bytes(design, n_samples), 16 * problem.regression_rows * features
    if design.cycle_width > 1 and factoring + held > memory * USABLE:
        needed = (1.25 * factoring + 4 * held) / USABLE  # with the copies that a pass makes
        raise InputError(
            f"a climatology of {design.cycle_width - 1} terms for {features} features "
            f"does not fit the budget: set memory={enough_memory(needed)}, or {FEWER_GROUPS}"
        )


def r_factor_fits(features: int, memory: int) -> bool:
    """Return whether there is room for an R factor, and for its SVD."""
    return 10 * 8 * features**2 <= memory * USABLE


def exact_rows_fit(rows: int, features: int, problem: Problem, memory: int) -> bool:
    """Return whether there is room to keep so many rows whole, and for their SVD."""
    size = 8 * rows * features
    needed = _ROWS_HELD * size + 8 * (6 * min(rows, features) ** 2 + features * _other_rows(problem))
    return size <= _EXACT_BYTES and needed <= memory * USABLE


def sketch_fits(features: int, problem: Problem, memory: int) -> bool:
    """Return whether a truncated state has room for a sketch of what it discards."""
    return _truncated_bytes(_wanted_modes(problem) + 2, features, problem) <= memory


def budget_for_truncation(features: int, problem: Problem) -> float:
    """Return a budget in which a truncated state holds twice the wanted modes, and a sketch."""
    return _truncated_bytes(2 * (_wanted_modes(problem) + 2), features, problem)


def _other_rows(problem: Problem) -> int:
    """Count the arrays over the features that a state holds besides its rows and their sketch."""
    return 16 + 6 * problem.regression_rows


def _wanted_modes(problem: Problem) -> int:
    return problem.n_components if isinstance(problem.n_components, int) else 32


def _truncated_bytes(rank: int, features: int, problem: Problem) -> float:
    return 8 * features * (_ROWS_HELD * rank + _other_rows(problem) + _SKETCH_HELD) / USABLE


def in_model_order(block: Block, order: Array | None) -> Block:
    """Rearrange a block of whole rows whose column j is the model's feature `order[j]`."""
    if order is None:
        return block
    return Block(block.values[:, np.argsort(order)], block.rows, slice(0, len(order)))


@dataclass(frozen=True, eq=False)
class StatePolicy:
    """Extends, merges and solves sufficient statistics, in the best form that the budget holds.

    Attributes
    ----------
    problem : Problem
        The options.
    memory : int
        The budget.
    forgets : bool
        Whether old samples decay, which is done in float64.
    float32 : bool
        Whether new rows may be worked on in float32.
    covariance : bool
        Whether new rows are summed as a covariance, although there may be room for an R factor.
    truncates : bool
        Whether the rows will join a truncated state, so that keeping them all would gain nothing.
    """

    problem: Problem
    memory: int
    forgets: bool = False
    float32: bool = False
    covariance: bool = False
    truncates: bool = False

    def for_batch(self, statistics: Statistics | None) -> StatePolicy:
        """Return the policy for a batch's state, which need be no more precise than the one it joins."""
        if statistics is None:
            return self
        state = statistics.scatter
        covariance = not state.is_factor and state.has_float32
        return replace(
            self, float32=self._suits_float32(statistics), covariance=covariance, truncates=state.truncated
        )

    def tries_covariance(self, statistics: Statistics | None, source: Source) -> bool:
        """Return whether to sum a batch as a covariance, whose Cholesky factor may then be its R factor.

        If it proves ill-conditioned the batch is taken again, so this is only for one that is in memory.
        """
        state, features = statistics and statistics.scatter, source.n_features
        return (
            source.in_memory
            and RFactor.worth_squaring(source.n_samples, features)
            and self.square_fits(features)
            and self._uses_r_factor(features)
            and not (self.truncates or (isinstance(state, RFactor) and state.ill_conditioned))
        )

    # The choice of form

    def square_fits(self, features: int) -> bool:
        """Return whether there is room at least for a covariance, and for its eigenproblem."""
        modes = self.problem.n_components
        copies = (5 if isinstance(modes, int) and 8 * modes < features else 8) + self.problem.has_extra_rows
        return self.problem.solver != "incremental" and copies * 8 * features**2 <= self.memory * USABLE

    @property
    def _wants_covariance(self) -> bool:
        return self.covariance or self.problem.solver == "covariance"

    def _uses_r_factor(self, features: int) -> bool:
        return not self._wants_covariance and r_factor_fits(features, self.memory)

    def _rows_in_budget(self, features: int) -> int:
        """Return the greatest rank that can be kept in float64."""
        others = _other_rows(self.problem) + _SKETCH_HELD * sketch_fits(features, self.problem, self.memory)
        return int(self.memory * USABLE / (8 * features) - others) // _ROWS_HELD

    def _rank(self, features: int, itemsize: int = 8) -> int:
        """Return the rank to keep where no exact state fits."""
        wanted, modes = self.problem.n_components, _wanted_modes(self.problem)
        if (room := self._rows_in_budget(features)) < min(modes + 2, features):
            needed = budget_for_truncation(features, self.problem)
            raise InputError(
                f"a stream of {features} features cannot keep {modes} modes inside its budget: "
                f"set memory={enough_memory(needed)}, or ask for fewer modes"
            )
        room = room * 8 // itemsize
        if isinstance(wanted, int):
            return min(room, max(8 * modes, modes + 64), modes + 400)
        return room if wanted is None else min(room, _RANK_FOR_A_RULE)

    def _suits_float32(self, statistics: Statistics | None, share: float = _LOST_SHARE) -> bool:
        """Return whether the state may have lost this share of the variance, and its numbers fit float32."""
        if statistics is None or (discarded := statistics.scatter.discarded) is None:
            return False
        total = statistics.squares @ discarded.multiplier**2
        used = statistics.squares[statistics.squares > 0]
        in_range = min(total, used.min(initial=1)) > 1e-20 and max(total, used.max(initial=1)) < 1e25
        return bool(in_range and discarded.norm > share * total)

    def check_features(self, columns: Array) -> None:
        """Refuse features that have no weight, or are too many for any state."""
        self.problem.scaling.weights_of(columns)
        self.problem.given_for(columns)
        if not self.square_fits(len(columns)):
            self._rank(len(columns))

    def start(self, columns: Array) -> Scatter:
        """Make the empty scatter matrix of these features."""
        self.check_features(columns)
        if self._wants_covariance and self.square_fits(len(columns)):
            return ScatterMatrix.empty(len(columns))
        return LowRankFactor()

    def compact(self, statistics: Statistics, slack: float = 2) -> None:
        """Turn rows that have grown too many into a square matrix, or truncate them, in place.

        A truncated state may hold `slack` times its rank.
        """
        state, features, problem = statistics.scatter, len(statistics.columns), self.problem
        if not isinstance(state, LowRankFactor):
            return
        if self.square_fits(features) and not state.truncated:
            form: type[Scatter] = RFactor if self._uses_r_factor(features) else ScatterMatrix
            if len(state) > (features if form.is_factor else features // 3):
                statistics.scatter = form.from_scatter(state, features)
            return
        may_stay_whole = not (state.truncated or self.truncates or problem.solver == "incremental")
        if len(state) <= self._rank(features) * slack or (
            may_stay_whole and exact_rows_fit(len(state), features, problem, self.memory)
        ):
            return
        float32 = self._suits_float32(statistics)
        rank = self._rank(features, 4 if float32 and not self.forgets else 8)
        crowded = state.nbytes > 2 * 8 * self._rows_in_budget(features) * features
        if len(state) > rank * (1 if crowded else slack):
            # The bound on the discarded norm grows with each truncation, so they are kept far apart.
            rank = min(rank, max(len(state) - rank // 2, 2 * _wanted_modes(problem) + 2))
            sketched = sketch_fits(features, problem, self.memory)
            state.truncate(rank, problem.factors_of(statistics)[1], float32=float32, sketched=sketched)

    def _ready_for_more(self, statistics: Statistics) -> Statistics:
        """Turn a fit's covariance into an R factor, so that later rows cannot drown its small eigenvalues."""
        state = statistics.scatter
        if state.is_factor or state.has_float32 or not self._uses_r_factor(len(statistics.columns)):
            return statistics
        return statistics.with_form(RFactor)

    # Adding rows

    def absorb(
        self,
        samples: SampleMetadata,
        treatment: GapTreatment | None,
        order: Array | None,
        statistics: Statistics | None,
        block: Block,
    ) -> Statistics | None:
        """Add a block of whole rows, whose column j is feature `order[j]`. It may work in place."""
        width, design = block.values.shape[1], self.problem.design
        # An R factor pays for its own size with each sub-block, so it takes many times its rows at once.
        size = max(SMALL_BATCH, 64 * width, 16 * width**2 * self._uses_r_factor(width))
        if not self.square_fits(width) or (statistics is not None and statistics.scatter.truncated):
            size = min(size, width * max(width, _FEW_ROWS))  # truncating decomposes a (rows, rows) matrix
        statistics = statistics and self._ready_for_more(statistics)
        # The design matrix of a sub-block may be wider than its values.
        rows = max(1, self.memory // (140 * max(design.width * (1 + design.has_base), 1)))
        size = min(size, max(width, self.memory // 140), width * rows)
        for part in in_model_order(block, order).split_rows(size):
            parts = [drop_missing(part, samples, treatment, verify=False)]
            float32 = self.float32 or self._suits_float32(statistics)
            statistics = SufficientStatistics.absorb(
                statistics, parts, design, samples, self.start, float32=float32
            )
            if statistics is not None:
                self.compact(statistics)
        return statistics

    def absorb_buffer(
        self, samples: SampleMetadata, statistics: Statistics | None, block: Block
    ) -> Statistics | None:
        """Add a stream's buffer, which has no gaps. A lone row joins an R factor with no regression."""
        if (
            len(block.values) == 1
            and statistics is not None
            and isinstance(statistics.scatter, RFactor)
            and self.problem.design.center
            and not (self.problem.design.has_base or self.problem.design.degree)
            and statistics.absorb_row(block.values, samples.take(block.rows))
        ):
            return statistics
        return self.absorb(samples, None, None, statistics, block)

    def combine(self, first: Statistics, second: Statistics) -> Statistics:
        """Return the statistics of the samples of both, whatever their forms."""
        first, second = self._ready_for_more(first), self._ready_for_more(second)
        form = common_form(first.scatter, second.scatter)
        merged = first.with_form(form).merge(second.with_form(form))
        self.compact(merged)
        return merged

    def footprint(self, features: int, cores: int) -> Footprint:
        """Return the footprint of `reduction`. The state sizes itself, so half the budget is left to it."""
        parallel = self.square_fits(features) and r_factor_fits(features, self.memory // cores)
        sub_block = min(3 * SMALL_BATCH, self.memory // (96 * (cores if parallel else 1)))
        return Footprint("rows", sub_block, per_value=16, reserve=1 / 2, max_threads=None if parallel else 1)

    def reduction(
        self, samples: SampleMetadata, treatment: GapTreatment | None, order: Array | None = None
    ) -> Reduction[Statistics]:
        """Return the reduction of blocks of whole rows to their statistics."""
        return Reduction("update", partial(self.absorb, samples, treatment, order), self.combine)

    # Using the state

    def for_saving(self, statistics: Statistics) -> Statistics:
        """Return statistics with a factor in place of any rows, which would give the samples away."""
        if isinstance(statistics.scatter, LowRankFactor):
            statistics = replace(statistics, scatter=statistics.scatter.copy())
            if self.square_fits(len(statistics.columns)):
                self.compact(statistics)
        if not isinstance(state := statistics.scatter, LowRankFactor):
            return statistics
        # Rows that have been through float32 already lose little more by being stored in it.
        float32 = self._suits_float32(statistics, 0 if state.has_float32 else _LOST_SHARE)
        return replace(
            statistics, scatter=state.factored(self.problem.factors_of(statistics)[1], float32=float32)
        )

    def solve(self, statistics: Statistics) -> Solution:
        """Solve the eigenproblem. With too few samples for the wanted modes, give those there are."""
        self.compact(statistics, _SLACK_AT_REST)
        statistics = self.problem.of_anomalies(statistics, add=True)
        problem, state, counts = self.problem, statistics.scatter, statistics.counts
        features = len(statistics.columns)
        if state.keeps_rows and not state.truncated:  # an exact spectrum has a value for each sample
            state.add(np.zeros((max(min(counts.rows, features) - state.n_rows, 0), features)))
        rank = max(counts.rows - problem.n_regressors(statistics.regression), 0) * (
            counts.weight > problem.ddof
        )
        if not rank or (isinstance(problem.n_components, int) and rank < problem.n_components):
            problem = replace(problem, n_components=rank)
        _, multiplier = factors = problem.factors_of(statistics)
        system, count, vectors = extract(problem, statistics, multiplier, state.decompose(multiplier))
        if worst_error(system, count) > problem.tol / 1000 and state.is_factor and not state.truncated:
            precise = state.decompose(multiplier, precise=True)
            system, count, vectors = extract(problem, statistics, multiplier, precise)
        if problem.design.degree or problem.design.harmonics or problem.has_extra_rows:
            system = with_rounding(
                system, statistics.regression.rounding(multiplier) / problem.divisor(counts) ** 0.5
            )
        solver = "incremental" if state.truncated else "tsqr" if state.is_factor else "covariance"
        preprocessor, (residuals, extra) = problem.preprocessor(statistics, factors), split(statistics)
        return Solution(finished(system, vectors), preprocessor, residuals, solver, extra_rows=extra)
