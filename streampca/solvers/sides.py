"""The two ways to pass over a matrix: by strips of whole rows, or of whole columns.

Either feeds any accumulator. By rows it sees features, and their scaling is known only afterwards.
By columns it sees samples, already scaled, and one more pass brings its vectors over to the features.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Generic

import numpy as np

from streampca.block import Block
from streampca.graph import Cut, Executor, Shuffled, fold
from streampca.graph.side_sum import SideSum
from streampca.moments import ColumnStatistics, Counts, ScatterProduct, SufficientStatistics
from streampca.moments.statistics import A
from streampca.preprocess import GapTreatment, Regression, SampleMetadata, drop_missing
from streampca.preprocess.regression import weighted_basis
from streampca.solvers.costs import USABLE, exact_rows_fit, exact_state_fits
from streampca.solvers.planner import Plan
from streampca.solvers.problem import Problem
from streampca.solvers.settled import Settled, suits_single
from streampca.solvers.spectrum import check_counts
from streampca.typing import Array

_FEW_VALUES = 1 << 20  # so few residuals are always kept whole
_STEADY = 32  # a squared mean of so many variances


@dataclass(frozen=True, eq=False)
class Gathered(Generic[A]):
    """Attributes:
    scale, multiplier: each feature's.
    axis: the features or samples that the accumulator runs over.
    pending: the multiplier along `axis` that the accumulator has yet to be given.
    """

    statistics: SufficientStatistics[A]
    scale: Array
    multiplier: Array
    axis: Array
    pending: Array


@dataclass(frozen=True, eq=False)
class Reader:
    """What each task needs to turn a strip into clean tiles."""

    problem: Problem
    samples: SampleMetadata
    treatment: GapTreatment | None
    tile: int
    float32: bool

    def by_rows(
        self, start: Callable[[Array], A], statistics: SufficientStatistics[A] | None, block: Block
    ) -> SufficientStatistics[A] | None:
        tiles = (
            drop_missing(tile, self.samples, self.treatment, verify=False)
            for tile in block.split_rows(self.tile)
        )
        return SufficientStatistics.absorb(
            statistics, tiles, self.problem.design, self.samples, start, float32=self.float32
        )

    def by_columns(
        self, start: Callable[[Array], A], panels: ColumnStatistics[A] | None, block: Block
    ) -> ColumnStatistics[A] | None:
        tiles = (
            drop_missing(tile, self.samples, self.treatment, verify=False)
            for tile in block.split_columns(self.tile)
        )
        return ColumnStatistics.absorb(
            panels, tiles, self.problem.design, self.samples, start, self._multiplier, float32=self.float32
        )

    def _multiplier(self, columns: Array, fit: Regression, squares: Array, counts: Counts) -> Array:
        if self.problem.scaling.standardize == "variable":
            # The variable's scale follows once it is all read.
            return self.problem.scaling.weights_of(columns)
        return self.problem.factors(columns, fit, squares, counts)[1]


@dataclass(eq=False)
class Passes:
    """Makes the passes of one plan, and counts them."""

    plan: Plan
    tiling: Cut
    reader: Reader
    executor: Executor
    shape: tuple[int, int]
    made: int = 0

    @property
    def by_rows(self) -> bool:
        return self.plan.side == "rows"

    @property
    def reads(self) -> int:
        """Of the source, as against a turned copy."""
        return self.made * self.plan.rereads

    @property
    def spare(self) -> float:
        """The bytes of the budget that the plan leaves."""
        return (self.executor.memory - self.plan.memory) * USABLE

    def keeps_residuals(self, n: int, p: int) -> bool:
        """Whether the fit leaves an exact state, by keeping all of `n` by `p` residuals."""
        problem, budget = self.reader.problem, self.executor.memory
        if (
            exact_rows_fit(n, p, problem, budget)
            and 8 * n * p * (1 if self.places_pieces else 2) <= self.spare
        ):
            return True
        small = n * p <= _FEW_VALUES or (not self.by_rows and exact_state_fits(p, budget))
        return small and 16 * n * p <= self.spare

    @property
    def places_pieces(self) -> bool:
        """Whether threads put their results in place, so that those are not held twice."""
        return self.executor.client is None and not self.executor.checkpoint

    def _fold(self, strips: list[Any], step: Any, label: str, side_sum: SideSum | None = None) -> Any:
        return fold(strips, self.tiling.graph, step, self.executor, label, side_sum)

    def glance(self, start: Callable[[Array], A], part: slice) -> Gathered[A] | None:
        """Like `gather`, of some of the strips only. None where they hold no values."""
        return self._gather(self.tiling.strips[part], start, "first look")

    def gather(self, start: Callable[[Array], A], *, double: bool = False) -> Gathered[A]:
        """One pass into the accumulator that `start` makes for the unmasked features or samples.

        `double` gives it float64 rows, whatever the plan's precision.
        """
        self.made += 1
        treatment = self.reader.treatment
        passes = replace(self, reader=replace(self.reader, float32=False)) if double else self
        with self.executor.reading_all(None if treatment is None else treatment.rows) as side_sum:
            gathered = passes._gather(self.tiling.strips, start, self.plan.solver, side_sum)
        problem = self.reader.problem
        if gathered is None:
            check_counts(problem, 0, 0, 0, 0)
        assert gathered is not None
        statistics = gathered.statistics
        check_counts(
            problem,
            statistics.counts.rows,
            statistics.counts.weight,
            len(statistics.columns),
            len(statistics.regression.design),
        )
        return gathered

    def _gather(
        self, strips: list[Any], start: Callable[[Array], A], label: str, side_sum: SideSum | None = None
    ) -> Gathered[A] | None:
        problem = self.reader.problem
        if self.by_rows:
            if (
                statistics := self._fold(strips, partial(self.reader.by_rows, start), label, side_sum)
            ) is None:
                return None
            scale, multiplier = problem.factors_of(statistics)
            return Gathered(statistics, scale, multiplier, statistics.columns, multiplier)
        apart = problem.scaling.standardize == "variable"
        total = None
        for _, group in groupby(strips, lambda strip: apart and strip.first_column):
            if (
                panels := self._fold(list(group), partial(self.reader.by_columns, start), label, side_sum)
            ) is None:
                continue
            if apart:
                scale, multiplier = problem.factors_of(panels.statistics())
                panels.gram.rescale(multiplier.any() / scale[0])
            total = panels if total is None else total.merge(panels)
        if total is None:
            return None
        statistics = total.statistics()
        return Gathered(statistics, *problem.factors_of(statistics), total.rows, np.ones(len(total.rows)))

    def _settled(self, gathered: Gathered[Any], float32: bool) -> Settled:
        reader, statistics, (n, p) = self.reader, gathered.statistics, self.shape
        dtype = np.float32 if float32 and suits_single(statistics, gathered.multiplier) else np.float64
        fit, design = statistics.regression, reader.problem.design_of(statistics)
        columns, origin, offsets = np.zeros(p, bool), np.zeros(p, dtype), np.zeros((design.width, p), dtype)
        columns[statistics.columns], origin[statistics.columns] = True, fit.mean()
        coefficients = fit.coefficients()
        coefficients[:1] += fit.origin - origin[statistics.columns]
        offsets[:, statistics.columns] = coefficients
        rows = multiplier = None
        if not self.by_rows:
            rows, multiplier = np.zeros(n, bool), np.zeros(p)
            rows[gathered.axis], multiplier[statistics.columns] = True, gathered.multiplier
        elif statistics.counts.rows == n:
            rows = np.ones(n, bool)
        treatment = reader.treatment or GapTreatment(np.ones(n, bool), columns, design)
        treatment = replace(treatment, rows=treatment.rows if rows is None else rows, columns=columns)
        return Settled(
            treatment, design, reader.samples, origin, offsets, multiplier, reader.tile, rows is None
        )

    def again(self, gathered: Gathered[Any], start: Callable[[], A], settled: Settled | None = None) -> A:
        """Another pass like the one that gave `gathered`, into a new accumulator."""
        self.made += 1
        step = partial((settled or self._settled(gathered, float32=False)).accumulate, start)
        state: A = self._fold(self.tiling.strips, step, self.plan.solver)
        return state

    def multiply(self, gathered: Gathered[Any], vectors: Array) -> ScatterProduct:
        """`again` for a product. A small mean is taken off afterwards, which spares each tile two sweeps."""
        statistics, settled = gathered.statistics, self._settled(gathered, self.plan.float32)
        mean, weight = statistics.regression.mean(), statistics.counts.weight
        plain = self.by_rows and settled.design.width <= 1 and not settled.samples.weighted
        # A feature that hardly leaves its mean rounds the same way in every row.
        steady = (weight * mean**2 > _STEADY * statistics.squares).any()
        if not plain or steady or (weight * mean**2 - statistics.squares) @ gathered.multiplier**2 > 0:
            return self.again(gathered, partial(ScatterProduct.of, vectors), settled)
        settled = replace(settled, offsets=None, tile=2 * settled.tile)
        product = self.again(gathered, partial(ScatterProduct.of, vectors), settled)
        product.remove(np.sqrt(weight) * mean)
        return product

    def carry_over(self, gathered: Gathered[Any], vectors: Array | None) -> Array:
        """`vectors @ residuals`, unscaled, for vectors over the samples; for none, the residuals."""
        self.made += 1
        settled = self._settled(gathered, self.reader.float32 and vectors is not None)
        columns, executor = gathered.statistics.columns, self.executor
        if vectors is not None:
            # Vectors that are orthogonal to the design regress it out as they multiply.
            own = settled.samples.take(gathered.axis)
            basis = weighted_basis(settled.design, own, len(gathered.axis)).vectors
            vectors = vectors - vectors @ basis @ basis.T
            vectors = (vectors if own.weights is None else vectors * np.sqrt(own.weights)).astype(
                settled.origin.dtype
            )
            needed = 3 * executor.lanes * len(columns) * vectors[:, :1].nbytes  # two totals and their sum
            if isinstance(self.tiling, Shuffled) and needed <= executor.memory:
                mixing, stored = np.zeros((len(vectors), self.shape[0]), vectors.dtype), self.tiling.stored
                mixing[:, gathered.axis] = vectors
                tiles = [tile for strip in stored.strips for tile in strip.tiles]
                total = fold(
                    tiles, stored.graph, partial(settled.mix_tiles, mixing, columns), executor, "components"
                )
                assert total is not None
                return np.asarray(total.values)
        step = partial(settled.mix, vectors)
        result = np.empty(
            (len(gathered.axis if vectors is None else vectors), len(columns)), settled.origin.dtype
        )
        if self.places_pieces:
            self._fold(
                self.tiling.strips,
                lambda _, block: step(None, block).move_into(result, columns),
                "components",
            )
        else:
            self._fold(self.tiling.strips, step, "components").move_into(result, columns)
        return result
