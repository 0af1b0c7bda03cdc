"""The form that a stream's state takes under a budget: rows, R factor, covariance or leading directions."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.preprocess import Block, Repair, Samples, screen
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
from streampca.updaters import Covariance, LowRank, Summary, Triangle
from streampca.updaters.lowrank import SINGLE_ROUNDING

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
    single: bool = False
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

    def joining(self, summary: Summary[Any] | None) -> Policy:
        """For a batch's own state, which need be no more precise than the one that it will join."""
        state = summary and summary.residuals
        squared = isinstance(state, Covariance) and bool(state.single.any())
        lossy = isinstance(state, LowRank) and state.lost > 0
        return replace(self, single=self.coarse(summary), squared=squared, lossy=lossy)

    def tries_squares(self, summary: Summary[Any] | None, source: Source) -> bool:
        """Whether a batch is first summed as a covariance, and taken again if that proves ill-conditioned.

        One that must be read is risked only after others have passed.
        """
        state, features = summary and summary.residuals, source.n_features
        if not (self.exact(features) and self.precise(features)):
            return False
        if not Triangle.worth_squaring(source.n_samples, features):
            return False
        if isinstance(state, Triangle):
            return not state.hard and (source.in_memory or state.rounding > 0)
        return source.in_memory and state is None

    def _room(self, features: int) -> int:
        return stream_room(features, self.problem, self.memory)

    def _keeps_whole(self, state: LowRank, features: int) -> bool:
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

    def start(self, columns: Array) -> Covariance | LowRank:
        self.admit(columns)
        if self._wants_covariance and self.exact(len(columns)):
            return Covariance.empty(len(columns))
        return LowRank()

    def coarse(self, summary: Summary[Any] | None, share: float = _COARSE) -> bool:
        """Whether the state may have lost this share of the variance, and its numbers suit float32."""
        if summary is None or not isinstance(state := summary.residuals, LowRank) or not state.discarded:
            return False
        total = summary.squares @ state.discarded.multiplier**2
        used = summary.squares[summary.squares > 0]
        in_range = min(total, used.min(initial=1)) > 1e-20 and max(total, used.max(initial=1)) < 1e25
        return bool(in_range and state.lost > share * total)

    def compact(self, summary: Summary[Any], slack: float = 2) -> None:
        """Rows are kept as they are while they fit. Then they become a square, or are truncated.

        `slack` is how many times its rank a truncated state may hold.
        """
        state, features = summary.residuals, len(summary.columns)
        if not isinstance(state, LowRank):
            return
        if self.exact(features) and not state.lost:
            form = Triangle if self.precise(features) else Covariance
            if len(state) > (features if form is Triangle else features // 3):
                summary.residuals = _added(form.empty(features), state)
        elif len(state) > self.rank(features) * slack and not self._keeps_whole(state, features):
            single = self.coarse(summary)
            rank = self.rank(features, 4 if single and not self.forgets else 8)
            crowded = sum(part.nbytes for part in state.parts) > 2 * 8 * self._room(features) * features
            if len(state) > rank * (1 if crowded else slack):
                # The bound on the discarded norm grows with each truncation, so they are kept far apart.
                fewer = max(len(state) - rank // 2, 2 * stream_modes(self.problem) + 2)
                state.truncate(
                    min(rank, fewer),
                    self.problem.factors_of(summary)[1],
                    single=single,
                    sketched=sketch_fits(features, self.problem, self.memory),
                )

    def stored(self, summary: Summary[Any]) -> Summary[Any]:
        """With a factor in place of any rows, which are samples less their mean. `summary` is not changed."""
        summary = replace(summary, residuals=copy(summary.residuals))
        if self.exact(len(summary.columns)):
            self.compact(summary)
        if isinstance(state := summary.residuals, LowRank):
            # Rows that have been through float32 already lose little more by being stored in it.
            single = self.coarse(summary, 0 if state.rounding >= SINGLE_ROUNDING else _COARSE)
            summary.residuals = state.factored(self.problem.factors_of(summary)[1], single=single)
        return summary

    def continued(self, summary: Summary[Any]) -> Summary[Any]:
        """A fit's covariance becomes an R factor, so that later rows cannot drown its small eigenvalues."""
        state = summary.residuals
        if not isinstance(state, Covariance) or state.single.any() or not self.precise(len(state.total)):
            return summary
        return replace(summary, residuals=Triangle.of_product(state.total))

    def _square_tile(self, features: int) -> int:
        """An R factor pays for its own size with each tile, so it takes many times its rows at once."""
        return 16 * features**2 if self.precise(features) else 0

    def absorb(
        self, summary: Summary[Any] | None, block: Block, samples: Samples, repair: Repair | None
    ) -> Summary[Any] | None:
        width = block.values.shape[1]
        step = min(max(SMALL_BATCH, 64 * width, self._square_tile(width)), max(width, self.memory // 100))
        if summary is not None:
            summary = self.continued(summary)
        for tile in block.tiles(step):
            tiles, single = [screen(tile, samples, repair, verify=False)], self.single or self.coarse(summary)
            summary = Summary.absorb(summary, tiles, self.problem.design, samples, self.start, single=single)
            if summary is not None:
                self.compact(summary)
        return summary

    def merge(self, first: Summary[Any], second: Summary[Any]) -> Summary[Any]:
        first, second = self.continued(first), self.continued(second)
        form = _common_form(first.residuals, second.residuals)
        first, second = (replace(each, residuals=_as(form, each)) for each in (first, second))
        merged = first.merge(second)
        self.compact(merged)
        return merged


def _added(state: Any, rows: LowRank) -> Any:
    for part in rows.parts:
        state.add(part.astype(np.float64, copy=False))
    return state


def _common_form(*states: Any) -> type:
    """The most exact form that can hold them all."""
    if any(isinstance(state, LowRank) and (state.lost or state.rounding) for state in states):
        return LowRank
    return next(
        form for form in (Covariance, Triangle, LowRank) if any(isinstance(state, form) for state in states)
    )


def _as(form: Any, summary: Summary[Any]) -> Any:
    state, size = summary.residuals, len(summary.columns)
    if isinstance(state, form):
        return state
    if isinstance(state, Covariance):
        state.settle()
        rows = Triangle.of_product(state.total).factor
        state = LowRank([np.ascontiguousarray(rows)], rounding=SINGLE_ROUNDING * bool(state.single.any()))
    elif isinstance(state, Triangle):
        state = LowRank([np.array(state.factor, order="C")])
    return state if form is LowRank else _added(form.empty(size), state)
