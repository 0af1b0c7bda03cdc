"""The randomized solver for sparse rows.

A sparse product costs in proportion to its vectors, where a dense one is bound by reading. So it pays to make
more passes, each with a block of fewer vectors than there are modes. Such a block cannot find an eigenvalue
more often than it has vectors, so a spectrum that may repeat one so often is left to a block of full width.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, log
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streampca.engine import Cost, Footprint, Resources, Team
from streampca.moments.sketch import SKETCH_ROWS
from streampca.solvers.bounds import SETTLED, Bounds
from streampca.solvers.conclude import has_room_for_scores, kept_rank
from streampca.solvers.krylov import PROBES, Iteration, KrylovSolver, Widths, basis_rows
from streampca.solvers.lanczos import RitzPairs
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.solver import EIGEN_FLOPS, FLOAT32_FLOPS, FitShape, NotConverged, Solver
from streampca.solvers.sparse_product import SparseScatterOperator
from streampca.stats.selection import NEED_ALL_MODES

_NARROW = 24  # vectors in a block
_LEAST_GUARD, _GUARD = 2, 16  # settled modes beyond those sought, the last of which bounds all the others
_VECTORS_A_MODE = 6  # that a narrow iteration typically multiplies
_RESOLVED = 10  # times their residuals, by which a block's worth of values must spread
_MOST_ROWS = 1 << 14  # whose terms SciPy adds one by one
_SPARSE_FLOPS = 1.5e10  # of one core, in float32


class RepeatedEigenvalue(NotConverged):
    """Raised where a narrow block has found one eigenvalue as often as it can."""


def _narrow_rows(blocks: float, modes: int, side: int) -> int:
    """Count the rows of a basis that holds about `blocks` vectors for each mode."""
    return basis_rows(4 + (blocks - 1.5) * (modes + _GUARD) / _NARROW, _NARROW, side)


def _narrow_passes(modes: int) -> int:
    return ceil(_VECTORS_A_MODE * (modes + _GUARD) / _NARROW)


class _NarrowIteration(Iteration):
    """An iteration whose blocks have fewer vectors than there are modes. It keeps no scores."""

    next_check = 0  # the used vectors beyond which the Ritz pairs are next worth finding

    def _plan_basis(self, basis_blocks: float) -> int:
        self.blocks, self.typical_passes = basis_blocks, _narrow_passes(self.modes)
        self.widths = Widths(*[min(_NARROW, self.operator.size)] * 3)
        return self._capacity()

    def _capacity(self) -> int:
        return _narrow_rows(self.blocks, self.modes, self.operator.size)

    def _seek_more_modes(self) -> None:
        self.modes = min(self.basis.size, 2 * self.modes)

    def _next_width(self, steps: int, left: int | None) -> int:
        return self.widths.usual

    def _wants_scores(self) -> bool:
        sample_bytes = 3 * (self.modes + _GUARD) * self.operator.dtype.itemsize
        return not self.passes.data.source.in_memory and has_room_for_scores(self.passes, sample_bytes)

    def _bounds(self, first: FirstPass[Any]) -> Bounds | None:
        basis, most, room = self.basis, self.modes + _GUARD, self._room(self.widths.usual)
        self.passes.expect(max(self.typical_passes - self.passes.made, 1))
        if basis.pending and basis.used <= max(min(self.next_check or 2.5 * most, room), self.modes - 1):
            return None
        held, excess = self._progress(pairs := basis.ritz_pairs())
        if excess <= 1:
            self._check_repeats(pairs)
            return self._bounds_below(first, pairs, held)
        if basis.used > room:
            basis.restart(pairs.vectors[: (most + room) // 2])
        # A pass seldom gains more than a factor of 30, and a check takes a good part of one.
        self.next_check = basis.used + self.widths.usual * int(log(min(excess, 1e6), 30))
        basis.widen(self.widths.usual)
        return None

    def _progress(self, pairs: RitzPairs) -> tuple[int, float]:
        """Count the settled modes that best bound the rest, and estimate the error as a multiple of `tol`."""
        values, tol, modes = pairs.values[: self.modes + _GUARD], self.problem.tol, self.modes
        rounding = 16 * np.finfo(self.operator.dtype).eps * values[0]
        residuals = np.maximum(np.linalg.norm(pairs.residuals[: len(values)], axis=1) - rounding, 0)
        settled = np.logical_and.accumulate(residuals <= SETTLED * values)
        least = min(modes + _LEAST_GUARD, len(values))
        held = least + int(np.argmin(np.where(settled, values + residuals, np.inf)[least - 1 :]))
        gaps = np.maximum(values[:modes] - values[held - 1] - residuals[held - 1], 0) + tol * values[:modes]
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(residuals[:modes] ** 2 / (tol * values[:modes] * gaps))
        return held, max(errors.max(), 0 if settled[least - 1] else 2)

    def _check_repeats(self, pairs: RitzPairs) -> None:
        """Raise if a block's worth of values lie so close that they may stand for more."""
        values, width = pairs.values[: self.modes + _NARROW - 1], self.widths.usual
        if not self.basis.pending or len(values) < width:
            return
        residuals = np.linalg.norm(pairs.residuals[: len(values)], axis=1) * (
            np.arange(len(values)) < self.modes
        )
        rounding = 64 * np.finfo(self.operator.dtype).eps * values[0]
        highest, lowest = values[: 1 - width], values[width - 1 :]
        blurred = highest - lowest <= _RESOLVED * sliding_window_view(residuals, width).max(axis=1) + rounding
        if (blurred & (highest > rounding)).any():
            raise RepeatedEigenvalue(np.inf)


@dataclass(frozen=True)
class SparseKrylovSolver(KrylovSolver):
    """Finds the leading modes of sparse rows, at the cost of their stored values.

    Attributes
    ----------
    narrow : bool
        Whether a block has fewer vectors than there are modes.
    """

    narrow: bool = False

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        if shape.sparse and shape.problem.n_components not in NEED_ALL_MODES:
            for float32 in shape.precisions:
                yield from (cls("rows", float32, blocks) for blocks in (8, 3))
                if shape.modes + _GUARD > _NARROW:
                    yield from (cls("rows", float32, blocks, narrow=True) for blocks in (4, 3))

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        side, itemsize, widths = shape.n_features, self.itemsize, Widths.of(shape.modes, shape.n_features)
        # A flat spectrum, as counts have, takes a wide block twice the passes of a falling one.
        passes, width, widest = 8, widths.usual, widths.first
        rows = basis_rows(self.basis_blocks, width, side)
        if self.narrow:
            passes, width, widest = _narrow_passes(shape.modes), _NARROW, _NARROW
            rows = _narrow_rows(self.basis_blocks, shape.modes, side)
        columns, regressors = widest + max(SKETCH_ROWS * shape.sketch, PROBES), shape.problem.regression_rows
        vector, multiplied = side * itemsize, passes * width
        kept = vector * (kept_rank(shape.modes) + SKETCH_ROWS * shape.sketch)
        held = vector * (rows + 2 * PROBES + SKETCH_ROWS * shape.sketch) + side * (56 + 24 * regressors)
        cost = Cost(
            products=passes,
            per_value=width * itemsize / _SPARSE_FLOPS,
            per_sub_block=side * width * 2e-9,
            final=4 * side * multiplied * min(rows, multiplied) * itemsize / FLOAT32_FLOPS
            + 60 * min(rows, multiplied) ** 3 / EIGEN_FLOPS,
        )
        footprint = self.footprint(shape, state=kept, final=0, cost=cost)
        return footprint._replace(
            panel=1,
            headroom=3 * shape.n_samples * (shape.modes + _GUARD) * itemsize * resources.shares_memory,
            sparse_rows=_MOST_ROWS,
            sub_block=min(max(2 * side * width, 1 << 19), 1 << 22),
            per_value=16 + 4 * itemsize,
            per_line=footprint.per_line + 24 * columns,
            per_thread=vector * columns + 48 * side * max(regressors, 1),
            state=8 * side * (columns + regressors + 1),
            operand=vector * (2 * widest + regressors + 4),
            shared=footprint.shared + held + 100 * min(rows, multiplied) ** 2,
            final=max(vector * kept_rank(shape.modes), footprint.final - held),
        )

    def may_fall_back_to(self, other: Solver, failure: NotConverged) -> bool:
        if not isinstance(other, SparseKrylovSolver):  # dense rows are centred explicitly, and so lose less
            return other.accuracy_rank > 0 or super().may_fall_back_to(other, failure)
        if isinstance(failure, RepeatedEigenvalue):
            return not other.narrow and other.accuracy_rank >= self.accuracy_rank
        return super().may_fall_back_to(other, failure)

    def iteration(self, passes: Passes, team: Team) -> Iteration:
        kind = _NarrowIteration if self.narrow else Iteration
        return kind(SparseScatterOperator(passes, team), team, self.basis_blocks)
