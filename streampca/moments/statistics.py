"""Everything that a fit needs to know about the samples seen so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from streampca.block import Block, Index, positions
from streampca.moments.accumulator import Accumulator
from streampca.moments.lowrank import LowRankFactor
from streampca.preprocess import Design, GapsFound, Regression, SampleMetadata, column_squares, regress_block
from streampca.preprocess.regression import independent_rows, weighted_basis
from streampca.typing import Array

A = TypeVar("A", bound=Accumulator)

_FEW_ROWS = 8  # for each regressor: so few are worth reducing to their degrees of freedom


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
    def of(cls, rows: int, samples: SampleMetadata) -> Counts:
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
class SufficientStatistics(Generic[A]):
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
        statistics: SufficientStatistics[A] | None,
        blocks: Iterable[Block],
        design: Design,
        samples: SampleMetadata,
        start: Callable[[Array], A],
        *,
        float32: bool = False,
    ) -> SufficientStatistics[A] | None:
        """Add screened blocks of whole rows, in place. `start` makes the accumulator for given columns."""
        fits = [] if statistics is None else [statistics.regression]
        for block in blocks:
            if not block.values.size:
                continue
            columns, own = positions(block.columns), samples.take(block.rows)
            basis = weighted_basis(design, own, len(block.values))
            state = start(columns) if statistics is None else statistics.residuals
            if statistics is not None and not np.array_equal(columns, statistics.columns):
                raise GapsFound
            values, squares, fit = regress_block(block, basis, own.weights, float32=float32)
            if statistics is None:
                statistics = SufficientStatistics(columns, Counts(), fit, np.zeros(len(columns)), state)
            statistics.counts += Counts.of(len(values), own)
            statistics.taken.append(runs(block.rows))
            statistics.squares += squares
            if isinstance(state, LowRankFactor) and len(values) <= _FEW_ROWS * len(basis.rows):
                values = independent_rows(values, basis)
            state.add(values, squares)
            del values
            fits.append(fit)
            if sum(len(part.data) for part in fits) * len(columns) > block.values.size // 4:
                fits = [statistics._join(fits)]
        if statistics is not None:
            statistics._join(fits)
        return statistics

    def _join(self, fits: list[Regression]) -> Regression:
        self.regression, extra = Regression.combine(fits)
        if len(extra):
            self.squares += column_squares(extra)
            self.residuals.add(extra)
        return self.regression

    def merge(self, other: SufficientStatistics[Any]) -> SufficientStatistics[A]:
        if not np.array_equal(self.columns, other.columns):
            raise GapsFound
        residuals = self.residuals.merge(other.residuals)
        merged = SufficientStatistics(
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

    def select(self: SufficientStatistics[Any], kept: Array, columns: Array) -> SufficientStatistics[Any]:
        """Only the features at positions `kept`, in that order, now known as `columns`."""
        return SufficientStatistics(
            columns,
            self.counts,
            self.regression.select(kept),
            self.squares[kept],
            self.residuals.select(kept),
        )
