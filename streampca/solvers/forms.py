"""The form that a stream's state takes under a budget: rows, R factor, covariance or leading directions."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.block import Block
from streampca.errors import InputError
from streampca.moments import LowRankFactor, RFactor, ScatterMatrix, SufficientStatistics
from streampca.moments.lowrank import SINGLE_ROUNDING
from streampca.preprocess import GapTreatment, SampleMetadata, drop_missing
from streampca.readers import Source
from streampca.solvers.batches import SMALL_BATCH
from streampca.solvers.costs import (
    USABLE,
    enough_memory,
    exact_rows_fit,
    exact_state_fits,
    sketch_fits,
    stream_memory,
    stream_modes,
    stream_room,
)
from streampca.solvers.problem import Problem
from streampca.typing import Array

_RANK_FOR_A_RULE = 512
_COARSE = 1e-5  # a state that may have lost this share of the variance has no use for float64


@dataclass(frozen=True, eq=False)
class Policy:
    """Attributes:
    single: whether new rows may be worked on in float32.
    forgets: whether the state is rescaled, which it is in float64.
    squared: whether new rows are summed as a covariance, although there may be room for an R factor.
    lossy: whether the rows will join a truncated state, so that keeping them all would gain nothing.
    """

    problem: Problem
    memory: int
    float32: bool = False
    forgets: bool = False
    squared: bool = False
    lossy: bool = False

    def exact(self, features: int) -> bool:
        """Whether there is room at least for a covariance, and for its eigenproblem."""
        copies = (
            5
            if isinstance(self.problem.n_components, int) and 8 * self.problem.n_components < features
            else 8
        )
        return self.problem.solver != "incremental" and copies * 8 * features**2 <= self.memory * USABLE

    def precise(self, features: int) -> bool:
        """Whether the exact state can be an R factor, which keeps twice the digits."""
        return not self._wants_covariance and exact_state_fits(features, self.memory)

    @property
    def _wants_covariance(self) -> bool:
        return self.squared or self.problem.solver == "covariance"

    def joining(self, statistics: SufficientStatistics[Any] | None) -> Policy:
        """For a batch's own state, which need be no more precise than the one that it will join."""
        state = statistics and statistics.residuals
        squared = isinstance(state, ScatterMatrix) and bool(state.float32_diagonal.any())
        lossy = isinstance(state, LowRankFactor) and state.lost > 0
        return replace(self, float32=self.coarse(statistics), squared=squared, lossy=lossy)

    def tries_squares(self, statistics: SufficientStatistics[Any] | None, source: Source) -> bool:
        """Whether a batch is first summed as a covariance, and taken again if that proves ill-conditioned.

        One that must be read is risked only after others have passed.
        """
        state, features = statistics and statistics.residuals, source.n_features
        if not (self.exact(features) and self.precise(features)):
            return False
        if not RFactor.worth_squaring(source.n_samples, features):
            return False
        if isinstance(state, RFactor):
            return not state.hard and (source.in_memory or state.rounding > 0)
        return source.in_memory and state is None

    def _room(self, features: int) -> int:
        return stream_room(features, self.problem, self.memory)

    def _keeps_whole(self, state: LowRankFactor, features: int) -> bool:
        if state.lost or self.lossy or self.problem.solver == "incremental":
            return False
        return exact_rows_fit(len(state), features, self.problem, self.memory)

    def rank(self, features: int, itemsize: int = 8) -> int:
        """The rank to keep where no exact state fits."""
        wanted, modes = self.problem.n_components, stream_modes(self.problem)
        room = self._room(features)
        if room < min(modes + 2, features):
            needed = stream_memory(2 * (modes + 2), features, self.problem)
            raise InputError(
                f"a stream of {features} features cannot keep {modes} modes inside its budget: "
                f"set memory={enough_memory(needed)}, or ask for fewer modes"
            )
        room = room * 8 // itemsize
        if isinstance(wanted, int):
            return min(room, max(8 * modes, modes + 64), modes + 400)
        return room if wanted is None else min(room, _RANK_FOR_A_RULE)

    def admit(self, columns: Array) -> None:
        """Refuse features that could not be weighted or held."""
        self.problem.scaling.weights_of(columns)
        if not self.exact(len(columns)):
            self.rank(len(columns))

    def start(self, columns: Array) -> ScatterMatrix | LowRankFactor:
        self.admit(columns)
        if self._wants_covariance and self.exact(len(columns)):
            return ScatterMatrix.empty(len(columns))
        return LowRankFactor()

    def coarse(self, statistics: SufficientStatistics[Any] | None, share: float = _COARSE) -> bool:
        """Whether the state may have lost this share of the variance, and its numbers suit float32."""
        if (
            statistics is None
            or not isinstance(state := statistics.residuals, LowRankFactor)
            or not state.discarded
        ):
            return False
        total = statistics.squares @ state.discarded.multiplier**2
        used = statistics.squares[statistics.squares > 0]
        in_range = min(total, used.min(initial=1)) > 1e-20 and max(total, used.max(initial=1)) < 1e25
        return bool(in_range and state.lost > share * total)

    def compact(self, statistics: SufficientStatistics[Any], slack: float = 2) -> None:
        """Rows are kept as they are while they fit. Then they become a square, or are truncated.

        `slack` is how many times its rank a truncated state may hold.
        """
        state, features = statistics.residuals, len(statistics.columns)
        if not isinstance(state, LowRankFactor):
            return
        if self.exact(features) and not state.lost:
            form = RFactor if self.precise(features) else ScatterMatrix
            if len(state) > (features if form is RFactor else features // 3):
                statistics.residuals = _added(form.empty(features), state)
        elif len(state) > self.rank(features) * slack and not self._keeps_whole(state, features):
            float32 = self.coarse(statistics)
            rank = self.rank(features, 4 if float32 and not self.forgets else 8)
            crowded = sum(part.nbytes for part in state.parts) > 2 * 8 * self._room(features) * features
            if len(state) > rank * (1 if crowded else slack):
                # The bound on the discarded norm grows with each truncation, so they are kept far apart.
                fewer = max(len(state) - rank // 2, 2 * stream_modes(self.problem) + 2)
                state.truncate(
                    min(rank, fewer),
                    self.problem.factors_of(statistics)[1],
                    float32=float32,
                    sketched=sketch_fits(features, self.problem, self.memory),
                )

    def stored(self, statistics: SufficientStatistics[Any]) -> SufficientStatistics[Any]:
        """With a factor in place of any rows, which are samples less their mean. `summary` is not changed."""
        statistics = replace(statistics, residuals=copy(statistics.residuals))
        if self.exact(len(statistics.columns)):
            self.compact(statistics)
        if isinstance(state := statistics.residuals, LowRankFactor):
            # Rows that have been through float32 already lose little more by being stored in it.
            float32 = self.coarse(statistics, 0 if state.rounding >= SINGLE_ROUNDING else _COARSE)
            statistics.residuals = state.factored(self.problem.factors_of(statistics)[1], float32=float32)
        return statistics

    def continued(self, statistics: SufficientStatistics[Any]) -> SufficientStatistics[Any]:
        """A fit's covariance becomes an R factor, so that later rows cannot drown its small eigenvalues."""
        state = statistics.residuals
        if (
            not isinstance(state, ScatterMatrix)
            or state.float32_diagonal.any()
            or not self.precise(len(state.total))
        ):
            return statistics
        return replace(statistics, residuals=RFactor.of_product(state.total))

    def _square_tile(self, features: int) -> int:
        """An R factor pays for its own size with each tile, so it takes many times its rows at once."""
        return 16 * features**2 if self.precise(features) else 0

    def absorb(
        self,
        statistics: SufficientStatistics[Any] | None,
        block: Block,
        samples: SampleMetadata,
        treatment: GapTreatment | None,
    ) -> SufficientStatistics[Any] | None:
        width = block.values.shape[1]
        step = min(max(SMALL_BATCH, 64 * width, self._square_tile(width)), max(width, self.memory // 100))
        if statistics is not None:
            statistics = self.continued(statistics)
        for tile in block.split_rows(step):
            tiles, float32 = (
                [drop_missing(tile, samples, treatment, verify=False)],
                self.float32 or self.coarse(statistics),
            )
            statistics = SufficientStatistics.absorb(
                statistics, tiles, self.problem.design, samples, self.start, float32=float32
            )
            if statistics is not None:
                self.compact(statistics)
        return statistics

    def merge(
        self, first: SufficientStatistics[Any], second: SufficientStatistics[Any]
    ) -> SufficientStatistics[Any]:
        first, second = self.continued(first), self.continued(second)
        form = _common_form(first.residuals, second.residuals)
        first, second = (replace(each, residuals=_as(form, each)) for each in (first, second))
        merged = first.merge(second)
        self.compact(merged)
        return merged


def _added(state: Any, rows: LowRankFactor) -> Any:
    for part in rows.parts:
        state.add(part.astype(np.float64, copy=False))
    return state


def _common_form(*states: Any) -> type:
    """The most exact form that can hold them all."""
    if any(isinstance(state, LowRankFactor) and (state.lost or state.rounding) for state in states):
        return LowRankFactor
    return next(
        form
        for form in (ScatterMatrix, RFactor, LowRankFactor)
        if any(isinstance(state, form) for state in states)
    )


def _as(form: Any, statistics: SufficientStatistics[Any]) -> Any:
    state, size = statistics.residuals, len(statistics.columns)
    if isinstance(state, form):
        return state
    if isinstance(state, ScatterMatrix):
        state.flush()
        rows = RFactor.of_product(state.total).factor
        state = LowRankFactor(
            [np.ascontiguousarray(rows)], rounding=SINGLE_ROUNDING * bool(state.float32_diagonal.any())
        )
    elif isinstance(state, RFactor):
        state = LowRankFactor([np.array(state.factor, order="C")])
    return state if form is LowRankFactor else _added(form.empty(size), state)
