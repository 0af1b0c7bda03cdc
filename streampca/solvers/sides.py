"""The two ways to pass over a matrix: by strips of whole rows, or of whole columns.

Either feeds any accumulator. By rows it sees features, and their scaling is known only afterwards.
By columns it sees samples, already scaled, and one more pass brings its vectors over to the features.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, Generic

import numpy as np

from streampca.eigensystem import Array
from streampca.graph import Cut, Resources, fold
from streampca.preprocess import Block, Design, Regression, Repair, Samples, positions, regress, screen
from streampca.preprocess.regression import Basis, subtract_row, weighted_basis
from streampca.solvers.planner import Plan
from streampca.solvers.problem import Problem
from streampca.solvers.spectrum import check_counts
from streampca.updaters import Counts, Panels, Summary
from streampca.updaters.summary import A


@dataclass(frozen=True, eq=False)
class Gathered(Generic[A]):
    """Attributes:
    multiplier: each feature's.
    axis: the features or samples that the accumulator runs over.
    pending: the multiplier along `axis` that the accumulator has yet to be given.
    """

    summary: Summary[A]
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
        tiles = (screen(tile, self.samples, self.repair) for tile in block.tiles(self.tile))
        return Summary.absorb(summary, tiles, self.problem.design, self.samples, start, single=self.single)

    def panels(self, block: Block) -> list[Block]:
        return (
            [tile.transposed() for tile in block.transposed().tiles(self.tile)] if block.values.size else []
        )

    def by_columns(
        self, start: Callable[[Array], A], panels: Panels[A] | None, block: Block
    ) -> Panels[A] | None:
        tiles = (screen(tile, self.samples, self.repair) for tile in self.panels(block))
        return Panels.absorb(
            panels, tiles, self.problem.design, self.samples, start, self._multiplier, single=self.single
        )

    def _multiplier(self, columns: Array, fit: Regression, squares: Array, counts: Counts) -> Array:
        if self.problem.scaling.standardize == "variable":
            return self.problem.scaling.weights_of(
                columns
            )  # the variable's scale follows once it is all read
        return self.problem.factors(columns, fit, squares, counts)[1]


@dataclass(frozen=True)
class _Pieces:
    pieces: list[tuple[Array, Array]] = field(default_factory=list)

    def merge(self, other: _Pieces) -> _Pieces:
        return _Pieces(self.pieces + other.pieces)


def _carry_over(
    reader: Reader, known: Repair, origin: Array, mixing: Array | Basis, state: _Pieces | None, block: Block
) -> _Pieces:
    state = state or _Pieces()
    for tile in reader.panels(block):
        tile = known.apply(tile, reader.samples)
        if not tile.values.size:
            continue
        if isinstance(mixing, Basis):
            rows = regress(tile.values, mixing, reader.samples.take(tile.rows).weights, single=False).values
        else:
            rows = mixing @ subtract_row(tile.values, origin[tile.columns])
        state.pieces.append((positions(tile.columns), rows))
    return state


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

    def _fold(self, strips: list[Any], step: Any, label: str) -> Any:
        return fold(strips, self.tiling.graph, step, self.resources, label)

    def glance(self, start: Callable[[Array], A], part: slice) -> Gathered[A] | None:
        """Like `gather`, of some of the strips only. None where they hold no values."""
        return self._gather(self.tiling.strips[part], start, "first look")

    def gather(self, start: Callable[[Array], A]) -> Gathered[A]:
        """One pass into the accumulator that `start` makes for the unmasked features or samples."""
        self.made += 1
        gathered = self._gather(self.tiling.strips, start, self.plan.solver)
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

    def _gather(self, strips: list[Any], start: Callable[[Array], A], label: str) -> Gathered[A] | None:
        problem = self.reader.problem
        if self.by_rows:
            if (summary := self._fold(strips, partial(self.reader.by_rows, start), label)) is None:
                return None
            multiplier = problem.factors_of(summary)[1]
            return Gathered(summary, multiplier, summary.columns, multiplier)
        apart = problem.scaling.standardize == "variable"
        total = None
        for _, group in groupby(strips, lambda strip: apart and strip.first_column):
            if (panels := self._fold(list(group), partial(self.reader.by_columns, start), label)) is None:
                continue
            if apart:
                scale, multiplier = problem.factors_of(panels.summary())
                panels.gram.rescale(multiplier.any() / scale[0])
            total = panels if total is None else total.merge(panels)
        if total is None:
            return None
        summary = total.summary()
        return Gathered(summary, problem.factors_of(summary)[1], total.rows, np.ones(len(total.rows)))

    def carry_over(self, gathered: Gathered[Any], vectors: Array | None) -> Array:
        """`vectors @ residuals`, unscaled, for vectors over the samples. With none, the residuals themselves."""
        self.made += 1
        reader, summary = self.reader, gathered.summary
        own = reader.samples.take(gathered.axis)
        basis = weighted_basis(reader.problem.design.columns(own, len(gathered.axis)), own.weights)
        size = summary.squares.max(initial=0)
        dtype = np.float32 if reader.single and vectors is not None and 1e-50 < size < 1e50 else np.float64
        if (
            len(basis.rows) > 1
            and np.vdot(summary.regression.data, summary.regression.data) > 1e3 * summary.squares.sum()
        ):
            dtype = np.float64
        mixing: Array | Basis = basis
        if vectors is not None:
            # Vectors that are orthogonal to the design regress it out as they multiply.
            vectors = vectors - vectors @ basis.vectors @ basis.vectors.T
            mixing = (vectors if own.weights is None else vectors * np.sqrt(own.weights)).astype(dtype)
        rows, columns, origin = (
            np.zeros(self.shape[0], bool),
            np.zeros(self.shape[1], bool),
            np.zeros(self.shape[1], dtype),
        )
        rows[gathered.axis], columns[summary.columns], origin[summary.columns] = (
            True,
            True,
            summary.regression.origin,
        )
        known = replace(reader.repair or Repair(rows, columns, Design()), rows=rows, columns=columns)
        pieces = self._fold(
            self.tiling.strips, partial(_carry_over, reader, known, origin, mixing), "components"
        ).pieces
        place = np.cumsum(columns) - 1
        result = np.empty((len(pieces[0][1]), len(summary.columns)), dtype)
        while pieces:
            where, piece = pieces.pop()
            first, last = place[where[[0, -1]]]
            result[:, slice(first, last + 1) if last - first + 1 == len(where) else place[where]] = piece
        return result
