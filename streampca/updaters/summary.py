"""Everything that a fit needs to know about the samples seen so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from streampca.eigensystem import Array
from streampca.preprocess import (
    Block,
    Design,
    GapsFound,
    Index,
    Regression,
    Samples,
    column_squares,
    positions,
    regress_block,
)
from streampca.preprocess.regression import independent_rows, weighted_basis
from streampca.updaters.accumulator import Accumulator
from streampca.updaters.covariance import Covariance
from streampca.updaters.lowrank import LowRank

A = TypeVar("A", bound=Accumulator)

_FEW_ROWS = 8  # for each regressor: so few are worth reducing to their degrees of freedom
_FEW_FEATURES = 128  # features up to which a sweep for their squares costs a fair share of their product


def runs(rows: Index) -> Array:
    if isinstance(rows, slice):
        return np.array([[rows.start, rows.stop]])
    breaks = np.flatnonzero(np.diff(rows) != 1)
    return np.column_stack([rows[np.append(0, breaks + 1)], rows[np.append(breaks, -1)] + 1])


@dataclass(frozen=True)
class Counts:
    """How many rows, their total weight, and the sum of weight times decay, for the effective count."""

    rows: int = 0
    weight: float = 0.0
    decayed: float = 0.0

    @classmethod
    def of(cls, rows: int, samples: Samples) -> Counts:
        if samples.weights is None:
            return cls(rows, float(rows), float(rows))
        weight = float(samples.weights.sum())
        return cls(rows, weight, weight if samples.decay is None else float(samples.weights @ samples.decay))

    def __add__(self, other: Counts) -> Counts:
        return Counts(self.rows + other.rows, self.weight + other.weight, self.decayed + other.decayed)

    @property
    def effective(self) -> float:
        return self.weight * (self.weight / self.decayed)


@dataclass(eq=False)
class Summary(Generic[A]):
    """The regression on the design, and the residuals' cross-product in some form.

    Attributes:
        columns: the unmasked features, which every block must share.
        squares: each feature's residual sum of squares, exact whatever `residuals` discards.
        taken: the (start, stop) of each run of rows that a pass has absorbed.
    """

    columns: Array
    counts: Counts
    regression: Regression
    squares: Array
    residuals: A
    taken: list[Array] = field(default_factory=list)

    @staticmethod
    def absorb(
        summary: Summary[A] | None,
        blocks: Iterable[Block],
        design: Design,
        samples: Samples,
        start: Callable[[Array], A],
        *,
        single: bool = False,
    ) -> Summary[A] | None:
        """Add screened blocks of whole rows, in place. `start` makes the accumulator for given columns."""
        fits = [] if summary is None else [summary.regression]
        for block in blocks:
            if not block.values.size:
                continue
            columns, own = positions(block.columns), samples.take(block.rows)
            basis = weighted_basis(design, own, len(block.values))
            state = start(columns) if summary is None else summary.residuals
            if summary is not None and not np.array_equal(columns, summary.columns):
                raise GapsFound
            measure: Callable[[Array], Array] = column_squares
            if isinstance(state, Covariance) and not single and len(columns) <= _FEW_FEATURES:
                measure = state.add_measuring
            values, squares, fit = regress_block(block, basis, own.weights, single=single, measure=measure)
            if summary is None:
                summary = Summary(columns, Counts(), fit, np.zeros(len(columns)), state)
            summary.counts += Counts.of(len(values), own)
            summary.taken.append(runs(block.rows))
            summary.squares += squares
            if isinstance(state, LowRank) and len(values) <= _FEW_ROWS * len(basis.rows):
                values = independent_rows(values, basis)
            if measure is column_squares:
                state.add(values, squares)
            del values
            fits.append(fit)
            if sum(len(part.data) for part in fits) * len(columns) > block.values.size // 4:
                fits = [summary._join(fits)]
        if summary is not None:
            summary._join(fits)
        return summary

    def _join(self, fits: list[Regression]) -> Regression:
        self.regression, extra = Regression.combine(fits)
        if len(extra):
            self.squares += column_squares(extra)
            self.residuals.add(extra)
        return self.regression

    def merge(self, other: Summary[Any]) -> Summary[A]:
        if not np.array_equal(self.columns, other.columns):
            raise GapsFound
        residuals = self.residuals.merge(other.residuals)
        merged = Summary(
            self.columns, self.counts + other.counts, self.regression, self.squares + other.squares, residuals
        )
        merged.taken = self.taken + other.taken
        merged._join([self.regression, other.regression])
        return merged

    def forget(self, decay: float) -> None:
        """Multiply every weight so far by `decay`."""
        root = decay**0.5
        self.counts = Counts(self.counts.rows, self.counts.weight * decay, self.counts.decayed * decay**2)
        self.regression = self.regression.scaled(root)
        self.squares = self.squares * decay
        self.residuals.rescale(root)

    def select(self: Summary[Any], kept: Array, columns: Array) -> Summary[Any]:
        """Only the features at positions `kept`, in that order, now known as `columns`."""
        return Summary(
            columns,
            self.counts,
            self.regression.select(kept),
            self.squares[kept],
            self.residuals.select(kept),
        )
