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

from streampca.eigensystem import Array
from streampca.graph import Cut, Resources, Shuffled, fold
from streampca.graph.side_sum import SideSum
from streampca.preprocess import Block, Regression, Repair, Samples, screen
from streampca.preprocess.regression import weighted_basis
from streampca.solvers.costs import USABLE, exact_rows_fit, exact_state_fits
from streampca.solvers.planner import Plan
from streampca.solvers.problem import Problem
from streampca.solvers.settled import Settled, suits_single
from streampca.solvers.spectrum import check_counts
from streampca.updaters import Counts, Panels, Product, Summary
from streampca.updaters.summary import A

_FEW_VALUES = 1 << 20  # so few residuals are always kept whole
_STEADY = 32  # a squared mean of so many variances


@dataclass(frozen=True, eq=False)
class Gathered(Generic[A]):
    """Attributes:
    scale, multiplier: each feature's.
    axis: the features or samples that the accumulator runs over.
    pending: the multiplier along `axis` that the accumulator has yet to be given.
    """

    summary: Summary[A]
    scale: Array
    multiplier: Array
    axis: Array
    pending: Array


@dataclass(frozen=True, eq=False)
class Reader:
    """What each task needs to turn a strip into clean tiles."""

    problem: Problem
    samples: Samples
    repair: Repair | None
    tile: int
    single: bool

    def by_rows(
        self, start: Callable[[Array], A], summary: Summary[A] | None, block: Block
    ) -> Summary[A] | None:
        tiles = (screen(tile, self.samples, self.repair, verify=False) for tile in block.tiles(self.tile))
        return Summary.absorb(summary, tiles, self.problem.design, self.samples, start, single=self.single)

    def by_columns(
        self, start: Callable[[Array], A], panels: Panels[A] | None, block: Block
    ) -> Panels[A] | None:
        tiles = (screen(tile, self.samples, self.repair, verify=False) for tile in block.panels(self.tile))
        return Panels.absorb(
            panels, tiles, self.problem.design, self.samples, start, self._multiplier, single=self.single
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
    resources: Resources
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
        return (self.resources.memory - self.plan.memory) * USABLE

    def keeps_residuals(self, n: int, p: int) -> bool:
        """Whether the fit leaves an exact state, by keeping all of `n` by `p` residuals."""
        problem, budget = self.reader.problem, self.resources.memory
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
        return self.resources.client is None and not self.resources.checkpoint

    def _fold(self, strips: list[Any], step: Any, label: str, side_sum: SideSum | None = None) -> Any:
        return fold(strips, self.tiling.graph, step, self.resources, label, side_sum)

    def glance(self, start: Callable[[Array], A], part: slice) -> Gathered[A] | None:
        """Like `gather`, of some of the strips only. None where they hold no values."""
        return self._gather(self.tiling.strips[part], start, "first look")

    def gather(self, start: Callable[[Array], A], *, double: bool = False) -> Gathered[A]:
        """One pass into the accumulator that `start` makes for the unmasked features or samples.

        `double` gives it float64 rows, whatever the plan's precision.
        """
        self.made += 1
        repair = self.reader.repair
        passes = replace(self, reader=replace(self.reader, single=False)) if double else self
        with self.resources.reading_all(None if repair is None else repair.rows) as side_sum:
            gathered = passes._gather(self.tiling.strips, start, self.plan.solver, side_sum)
        problem = self.reader.problem
        if gathered is None:
            check_counts(problem, 0, 0, 0, 0)
        assert gathered is not None
        summary = gathered.summary
        check_counts(
            problem,
            summary.counts.rows,
            summary.counts.weight,
            len(summary.columns),
            len(summary.regression.design),
        )
        return gathered

    def _gather(
        self, strips: list[Any], start: Callable[[Array], A], label: str, side_sum: SideSum | None = None
    ) -> Gathered[A] | None:
        problem = self.reader.problem
        if self.by_rows:
            if (summary := self._fold(strips, partial(self.reader.by_rows, start), label, side_sum)) is None:
                return None
            scale, multiplier = problem.factors_of(summary)
            return Gathered(summary, scale, multiplier, summary.columns, multiplier)
        apart = problem.scaling.standardize == "variable"
        total = None
        for _, group in groupby(strips, lambda strip: apart and strip.first_column):
            if (
                panels := self._fold(list(group), partial(self.reader.by_columns, start), label, side_sum)
            ) is None:
                continue
            if apart:
                scale, multiplier = problem.factors_of(panels.summary())
                panels.gram.rescale(multiplier.any() / scale[0])
            total = panels if total is None else total.merge(panels)
        if total is None:
            return None
        summary = total.summary()
        return Gathered(summary, *problem.factors_of(summary), total.rows, np.ones(len(total.rows)))

    def _settled(self, gathered: Gathered[Any], single: bool) -> Settled:
        reader, summary, (n, p) = self.reader, gathered.summary, self.shape
        dtype = np.float32 if single and suits_single(summary, gathered.multiplier) else np.float64
        fit, design = summary.regression, reader.problem.design_of(summary)
        columns, origin, offsets = np.zeros(p, bool), np.zeros(p, dtype), np.zeros((design.width, p), dtype)
        columns[summary.columns], origin[summary.columns] = True, fit.mean()
        coefficients = fit.coefficients()
        coefficients[:1] += fit.origin - origin[summary.columns]
        offsets[:, summary.columns] = coefficients
        rows = multiplier = None
        if not self.by_rows:
            rows, multiplier = np.zeros(n, bool), np.zeros(p)
            rows[gathered.axis], multiplier[summary.columns] = True, gathered.multiplier
        elif summary.counts.rows == n:
            rows = np.ones(n, bool)
        repair = reader.repair or Repair(np.ones(n, bool), columns, design)
        repair = replace(repair, rows=repair.rows if rows is None else rows, columns=columns)
        return Settled(repair, design, reader.samples, origin, offsets, multiplier, reader.tile, rows is None)

    def again(self, gathered: Gathered[Any], start: Callable[[], A], settled: Settled | None = None) -> A:
        """Another pass like the one that gave `gathered`, into a new accumulator."""
        self.made += 1
        step = partial((settled or self._settled(gathered, single=False)).accumulate, start)
        state: A = self._fold(self.tiling.strips, step, self.plan.solver)
        return state

    def multiply(self, gathered: Gathered[Any], vectors: Array) -> Product:
        """`again` for a product. A small mean is taken off afterwards, which spares each tile two sweeps."""
        summary, settled = gathered.summary, self._settled(gathered, self.plan.single)
        mean, weight = summary.regression.mean(), summary.counts.weight
        plain = self.by_rows and settled.design.width <= 1 and not settled.samples.weighted
        # A feature that hardly leaves its mean rounds the same way in every row.
        steady = (weight * mean**2 > _STEADY * summary.squares).any()
        if not plain or steady or (weight * mean**2 - summary.squares) @ gathered.multiplier**2 > 0:
            return self.again(gathered, partial(Product.of, vectors), settled)
        settled = replace(settled, offsets=None, tile=2 * settled.tile)
        product = self.again(gathered, partial(Product.of, vectors), settled)
        product.remove(np.sqrt(weight) * mean)
        return product

    def carry_over(self, gathered: Gathered[Any], vectors: Array | None) -> Array:
        """`vectors @ residuals`, unscaled, for vectors over the samples; for none, the residuals."""
        self.made += 1
        settled = self._settled(gathered, self.reader.single and vectors is not None)
        columns, resources = gathered.summary.columns, self.resources
        if vectors is not None:
            # Vectors that are orthogonal to the design regress it out as they multiply.
            own = settled.samples.take(gathered.axis)
            basis = weighted_basis(settled.design, own, len(gathered.axis)).vectors
            vectors = vectors - vectors @ basis @ basis.T
            vectors = (vectors if own.weights is None else vectors * np.sqrt(own.weights)).astype(
                settled.origin.dtype
            )
            needed = 3 * resources.lanes * len(columns) * vectors[:, :1].nbytes  # two totals and their sum
            if isinstance(self.tiling, Shuffled) and needed <= resources.memory:
                mixing, stored = np.zeros((len(vectors), self.shape[0]), vectors.dtype), self.tiling.stored
                mixing[:, gathered.axis] = vectors
                tiles = [tile for strip in stored.strips for tile in strip.tiles]
                total = fold(
                    tiles, stored.graph, partial(settled.mix_tiles, mixing, columns), resources, "components"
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
