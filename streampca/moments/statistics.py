"""The sufficient statistics of a fit, accumulated from blocks of whole rows or of whole columns.

The data Y, of shape (n, p) and with each row times the root of its weight, is regressed on a design that
holds the mean, climatology and trend. The residuals are X. A fit needs only the counts, the regression,
and the scatter matrix `X.T @ X` or the Gram matrix `X @ X.T`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from streampca.block import Block, Index, positions
from streampca.linalg.blas import subtract_product
from streampca.moments.lowrank import LowRankFactor
from streampca.moments.scatter import Accumulator, RFactor, Scatter, ScatterMatrix
from streampca.preprocess import (
    BaselineMap,
    Design,
    GapsFound,
    Regression,
    SampleMetadata,
    column_squares,
    regress_block,
)
from streampca.preprocess.regression import FLOAT32_RANGE, Basis, independent_rows, weighted_basis
from streampca.typing import Array

A = TypeVar("A", bound=Accumulator)
S = TypeVar("S", bound=Scatter)

_FEW_ROWS = 8  # for each regressor: a block this short is worth reducing to its degrees of freedom


def runs(rows: Index) -> Array:
    """Return the start and stop of each run of consecutive rows, with shape (n_runs, 2)."""
    if isinstance(rows, slice):
        return np.array([[rows.start, rows.stop]])
    breaks = np.flatnonzero(np.diff(rows) != 1)
    return np.column_stack([rows[np.append(0, breaks + 1)], rows[np.append(breaks, -1)] + 1])


def common_form(*states: Scatter) -> type[Scatter]:
    """Return the form to which these states are converted before they merge.

    Only a low-rank factor can keep the error bounds of one that is not exact. Otherwise it is the least
    precise form among them, whose errors the result would have anyway.
    """
    if all(state.exact for state in states):
        for form in (ScatterMatrix, RFactor):
            if any(isinstance(state, form) for state in states):
                return form
    return LowRankFactor


@dataclass(frozen=True)
class Counts:
    """The number of samples, and the sums of their weights.

    Attributes
    ----------
    rows : int
        The number of samples.
    weight : float
        The sum of their weights, each of which includes its decay where a stream forgets.
    decayed : float
        The sum of each weight times its decay.
    """

    rows: int = 0
    weight: float = 0.0
    decayed: float = 0.0

    @classmethod
    def of(cls, rows: int, samples: SampleMetadata) -> Counts:
        """Count a block of `rows` samples."""
        if samples.weights is None:
            return cls(rows, float(rows), float(rows))
        weight = float(samples.weights.sum())
        return cls(rows, weight, weight if samples.decay is None else float(samples.weights @ samples.decay))

    def __add__(self, other: Counts) -> Counts:
        return Counts(self.rows + other.rows, self.weight + other.weight, self.decayed + other.decayed)

    @property
    def effective(self) -> float:
        """Kish's effective sample size, where a sample weight counts repeats and decay does not."""
        return self.weight * (self.weight / self.decayed)


@dataclass(eq=False)
class SufficientStatistics(Generic[A]):
    """All that a fit needs to know of the samples so far: their regression, and the residuals' scatter.

    Each block is regressed on its own. Combining the regressions of two blocks gives a few more residual
    rows, which carry the difference between their fits. With those added, the scatter matrix is that of
    one regression on all the samples.

    Attributes
    ----------
    columns : ndarray of shape (p,)
        The unmasked features, which every block must share.
    counts : Counts
        The number and the weight of the samples.
    regression : Regression
        The least-squares fit of the design to every feature.
    squares : ndarray of shape (p,)
        The diagonal of `X.T @ X`, which is exact whatever `scatter` discards.
    scatter : Accumulator
        `X.T @ X` in some form, or its product with some vectors.
    row_ranges : list of ndarray
        The `runs` of the rows that the present pass has absorbed.
    """

    columns: Array
    counts: Counts
    regression: Regression
    squares: Array
    scatter: A
    row_ranges: list[Array] = field(default_factory=list)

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
        """Add blocks of whole rows, without their masked values, in place. None stands for no samples yet.

        `start` makes the accumulator, given the unmasked columns. `float32` allows residuals in that dtype.
        Raises GapsFound if the blocks differ in their columns.
        """
        fits = [] if statistics is None else [statistics.regression]
        for block in blocks:
            if not block.values.size:
                continue
            columns, metadata = positions(block.columns), samples.take(block.rows)
            basis = weighted_basis(design, metadata, len(block.values))
            state = start(columns) if statistics is None else statistics.scatter
            if statistics is not None and not np.array_equal(columns, statistics.columns):
                raise GapsFound
            values, squares, fit = regress_block(block, basis, metadata.weights, float32=float32)
            if statistics is None:
                statistics = SufficientStatistics(columns, Counts(), fit, np.zeros(len(columns)), state)
            statistics.counts += Counts.of(len(values), metadata)
            statistics.row_ranges.append(runs(block.rows))
            statistics.squares += squares
            # Combining adds a row for each regressor, which would double a factor that is fed single rows.
            if isinstance(state, LowRankFactor) and len(values) <= _FEW_ROWS * len(basis.rows):
                values = independent_rows(values, basis)
            state.add(values, squares)
            del values  # before the next block's residuals are allocated
            # Regressions are combined together, once they hold a quarter of a block's memory.
            fits.append(fit)
            if sum(len(part.data) for part in fits) * len(columns) > block.values.size // 4:
                fits = [statistics._combine_regressions(fits)]
        if statistics is not None:
            statistics._combine_regressions(fits)
        return statistics

    def absorb_row(self, values: Array, samples: SampleMetadata) -> bool:
        """Do as `absorb` does for one row with no gaps, if only a mean is removed. Return whether it is."""
        fit, counts = self.regression, Counts.of(1, samples)
        if fit.design.shape != (1, 1) or fit.base is not None or not (fit.design.item() and counts.weight):
            return False
        self.regression, residual = fit.with_sample(values, counts.weight)
        self.counts += counts
        self.squares += residual[0] ** 2
        self.scatter.add(residual)
        return True

    def _combine_regressions(self, fits: list[Regression]) -> Regression:
        self.regression, between = Regression.combine(fits)
        if len(between):
            self.squares += column_squares(between)
            self.scatter.add(between)
        return self.regression

    def merge(self, other: SufficientStatistics[A]) -> SufficientStatistics[A]:
        """Return the statistics of the samples of both, whose residuals must have one form."""
        if not np.array_equal(self.columns, other.columns):
            raise GapsFound
        merged = replace(
            self,
            counts=self.counts + other.counts,
            squares=self.squares + other.squares,
            scatter=self.scatter.merge(other.scatter),
            row_ranges=self.row_ranges + other.row_ranges,
        )
        merged._combine_regressions([self.regression, other.regression])
        return merged

    def forget(self, decay: float) -> None:
        """Multiply every weight so far by `decay`."""
        root = decay**0.5
        self.counts = Counts(self.counts.rows, self.counts.weight * decay, self.counts.decayed * decay**2)
        self.regression = self.regression.scaled(root)
        self.squares = self.squares * decay
        self.scatter.rescale(root)

    def copy(self: SufficientStatistics[S]) -> SufficientStatistics[S]:
        """Return statistics that can absorb samples, or forget, without changing these."""
        return replace(
            self, squares=self.squares.copy(), scatter=self.scatter.copy(), row_ranges=list(self.row_ranges)
        )

    def with_form(self: SufficientStatistics[S], form: type[Scatter]) -> SufficientStatistics[Scatter]:
        """Return the same statistics with their scatter matrix in another form. They share arrays."""
        residuals = form.from_scatter(self.scatter, len(self.columns))
        return SufficientStatistics(
            self.columns, self.counts, self.regression, self.squares, residuals, self.row_ranges
        )

    def select(self: SufficientStatistics[S], kept: Array, columns: Array) -> SufficientStatistics[S]:
        """Return the statistics of the features at positions `kept`, in that order, numbered `columns`."""
        regression, residuals = self.regression.select(kept), self.scatter.select(kept)
        return SufficientStatistics(columns, self.counts, regression, self.squares[kept], residuals)


@dataclass(eq=False, kw_only=True)
class AnomalyStatistics(SufficientStatistics[A]):
    """The statistics of centred anomalies that are not the residuals, for a solver and not for updates.

    Attributes
    ----------
    residuals : SufficientStatistics
        Those of the residuals, from which updates go on.
    rows : ndarray of shape (rank, p)
        What the anomalies have besides the residuals, along the design's basis. See `preprocess/baseline.py`.
    """

    residuals: SufficientStatistics[A]
    rows: Array

    @classmethod
    def of(cls, residuals: SufficientStatistics[A], rows: Array, *, add: bool) -> AnomalyStatistics[A]:
        """Join the two parts. Only with `add` does the accumulator take the rows, in a copy."""
        scatter = residuals.scatter
        if add:
            scatter = scatter.copy() if isinstance(scatter, LowRankFactor) else deepcopy(scatter)
            scatter.add(rows)
        squares = residuals.squares + column_squares(rows)
        own = (
            residuals.columns,
            residuals.counts,
            residuals.regression,
            squares,
            scatter,
            residuals.row_ranges,
        )
        return cls(*own, residuals=residuals, rows=rows)


ExtraRowsOf: TypeAlias = Callable[[BaselineMap, Array, Regression], Array]
"""Gives the `rows` of some features' `Baseline`, from their columns and regression."""
MultiplierOf: TypeAlias = Callable[[Array, Regression, Array, Counts], Array]
"""Gives some features' multiplier from their columns, regression, residual sums of squares and counts."""


@dataclass(eq=False)
class ColumnStatistics(Generic[A]):
    """The statistics of wide data, accumulated from blocks of whole columns.

    Such a block holds all that is needed to regress and scale its features. With Z its scaled residuals,
    the (n, n) Gram matrix is the sum of `Z @ Z.T` over the blocks: the scatter matrix of the transpose.

    Attributes
    ----------
    rows : ndarray of shape (n,)
        The samples that are not empty, which every block must share.
    counts : Counts
        Their number and weight.
    basis : Basis
        An orthonormal basis of the design over those samples.
    features : list of tuple
        Each block's columns, regression and residual sums of squares.
    gram : Accumulator
        Has been given each `Z.T`.
    baseline : BaselineMap or None
        Where the anomalies are not the residuals, and so take their place in Z, what gives the difference.
    """

    rows: Array
    counts: Counts
    basis: Basis
    features: list[tuple[Array, Regression, Array]]
    gram: A
    baseline: BaselineMap | None = None

    @staticmethod
    def absorb(
        statistics: ColumnStatistics[A] | None,
        blocks: Iterable[Block],
        design: Design,
        samples: SampleMetadata,
        start: Callable[[Array], A],
        multiplier_of: MultiplierOf,
        extra_rows_of: ExtraRowsOf | None = None,
        *,
        float32: bool,
    ) -> ColumnStatistics[A] | None:
        """Add blocks of whole columns, without their masked values, in place. None stands for none yet.

        `start` makes the accumulator, given the rows that are not empty. `float32` allows residuals in that
        dtype, and does not go with `extra_rows_of`. Raises GapsFound if the blocks differ in their rows.
        """
        for block in blocks:
            if not block.values.size:
                continue
            rows, columns = positions(block.rows), positions(block.columns)
            metadata = samples.take(block.rows)
            if statistics is None:
                basis = weighted_basis(design, metadata, len(rows))
                statistics = ColumnStatistics(rows, Counts.of(len(rows), metadata), basis, [], start(rows))
            elif not np.array_equal(rows, statistics.rows):
                raise GapsFound
            values, squares, fit = regress_block(block, statistics.basis, metadata.weights, float32=float32)
            total = squares
            if extra_rows_of is not None:
                statistics.baseline = statistics.baseline or BaselineMap.of(design, fit)
                extra = extra_rows_of(statistics.baseline, columns, fit)
                subtract_product(values, statistics.basis.vectors, -extra)
                total = squares + column_squares(extra)
            multiplier = multiplier_of(columns, fit, total, statistics.counts)
            if (multiplier != 1).any():
                # Squares that set a scale need float64: a Gram matrix's diagonal cannot show their rounding.
                other = multiplier_of(columns, fit, 4 * total, statistics.counts)
                if values.dtype == np.float32 and (other != multiplier).any():
                    squares = np.einsum("ij,ij->j", values, values, dtype=np.float64)
                    multiplier = multiplier_of(columns, fit, squares, statistics.counts)
                if not FLOAT32_RANGE[0] < (squares * multiplier**2).max() < FLOAT32_RANGE[1]:
                    values = values.astype(np.float64, copy=False)
                values *= multiplier.astype(values.dtype)
            statistics.gram.add(values.T)
            del values  # before the next block's residuals are allocated
            statistics.features.append((columns, fit, squares))
        return statistics

    def merge(self, other: ColumnStatistics[A]) -> ColumnStatistics[A]:
        """Return the statistics of the features of both."""
        if not np.array_equal(self.rows, other.rows):
            raise GapsFound
        return replace(self, features=self.features + other.features, gram=self.gram.merge(other.gram))

    def statistics(self) -> SufficientStatistics[A]:
        """Join the blocks' features in order. The result's `scatter` is the scaled Gram matrix, `gram`."""
        columns = np.sort(np.concatenate([part[0] for part in self.features]))
        origin, squares = np.empty(len(columns)), np.empty(len(columns))

        def unfilled(basis: Basis) -> Regression:
            base = None if basis.base is None else unfilled(basis.base)
            data = np.empty((len(basis.rows), len(columns)))
            return Regression(origin, basis.rows, data, basis.centred, base)

        regression = unfilled(self.basis)
        for block_columns, fit, block_squares in self.features:
            where = np.searchsorted(columns, block_columns)
            origin[where], regression.data[:, where], squares[where] = fit.origin, fit.data, block_squares
            if regression.base is not None and fit.base is not None:
                regression.base.data[:, where] = fit.base.data
        self.features = [(columns, regression, squares)]  # with a climatology, the pieces are large
        return SufficientStatistics(columns, self.counts, regression, squares, self.gram, [runs(self.rows)])
