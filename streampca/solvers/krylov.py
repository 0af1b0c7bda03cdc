"""The randomized solver: block Lanczos iteration that stops on a two-sided bound.

Each pass multiplies a block of vectors by the scatter matrix. The basis and its products give a Nyström
approximation, whose eigenvalues are lower bounds; `streampca.solvers.bounds` adds the upper ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil, log
from typing import Any, NamedTuple

import numpy as np

from streampca.engine import USABLE, WIDE_TILE, Cost, Footprint, Resources, Team, enough_memory
from streampca.errors import InputError
from streampca.linalg.blas import matmul_in_place, subtract_product
from streampca.linalg.eigen import Decomposition, orthonormalize
from streampca.moments import LowRankFactor, RayleighRitz, RFactor
from streampca.moments.sketch import SKETCH_ROWS, divide_or_zero
from streampca.solvers.bounds import Bounds, bounds_from
from streampca.solvers.conclude import Subspace, conclude, has_room_for_scores, kept_rank, truncated_state
from streampca.solvers.lanczos import LanczosBasis
from streampca.solvers.operators import GramOperator, Operator, ScatterOperator
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.problem import Solution
from streampca.solvers.solver import FLOAT32_FLOPS, FitShape, NotConverged, Solver
from streampca.solvers.spectrum import count_modes, spectrum_of, with_errors, worst_error
from streampca.stats.selection import NEED_ALL_MODES, MoreModesNeeded
from streampca.typing import Array

_TYPICAL_PASSES, _MOST_PASSES = 4, 100
_SPECTRUM_SECONDS = 0.1  # worth spending on an exact solver, which gives every eigenvalue
_PROBES = 8  # random vectors that estimate the sum of the squared eigenvalues that are not found
_KEPT_RANDOM = 4  # vectors that a warm start leaves random
_PANEL_ROWS = 64
_OTHER_VECTORS = 48  # the least that the plan holds for each feature besides the basis, in vectors
_WELL_CONDITIONED = 10  # how far a change of scaling may distort the first block


class _Widths(NamedTuple):
    """The vectors of a pass, in whole SIMD registers.

    A wide first block opens a gap below the wanted modes. It pays to multiply fewer from then on, as only
    the leading modes have to converge.
    """

    first: int
    usual: int
    narrow: int

    @classmethod
    def of(cls, modes: int, side: int) -> _Widths:
        extra = min(max(2.2 * modes, 20), 64), min(max(1.4 * modes, 20), 64), max(modes / 4, 12)
        return cls(*(min(side, 16 * ceil((modes + min(more, extra[0])) / 16)) for more in extra))


def _capacity(blocks: float, width: int, side: int) -> int:
    """Count the rows of a basis of so many blocks, with room for a sketch or for probes beside a product."""
    least = max(3 * width + 2 * _PROBES, 2 * width + SKETCH_ROWS)
    return max(least, min(int(blocks * width), side + width + 2 * _PROBES))


@dataclass(frozen=True)
class KrylovSolver(Solver):
    """Finds the leading modes in about four passes. It suits data too large for any square matrix.

    Attributes
    ----------
    basis_blocks : int
        The blocks of vectors that the basis holds before it restarts.
    """

    basis_blocks: int = 8

    name = "randomized"

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        for float32 in shape.precisions if shape.problem.n_components not in NEED_ALL_MODES else ():
            yield from (cls(axis, float32, blocks) for axis in shape.axes for blocks in (8, 5, 3))

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        side, itemsize = self.side(shape), self.itemsize
        width = _Widths.of(shape.modes, side).usual
        held = _capacity(self.basis_blocks, width, side) + 2 * _PROBES
        per_value = width * itemsize / FLOAT32_FLOPS
        algebra = 60 * side * min(3 * width, side) * width * itemsize / FLOAT32_FLOPS
        cost = Cost(products=_TYPICAL_PASSES, per_value=per_value, final=algebra)
        if self.axis == "columns":
            return self.footprint(
                shape,
                state=(width + _PROBES) * side * (8 + 2 * itemsize),
                shared=8 * side * held,
                final=8 * side * (width + 2 * kept_rank(shape.modes)),
                lines=256,
                cost=cost._replace(per_sub_block=64 * side * per_value),  # thin sub-blocks multiply slowly
            )
        vector, regressors, sketch = side * itemsize, shape.problem.design.width, SKETCH_ROWS * shape.sketch
        kept = vector * (kept_rank(shape.modes) + sketch)
        # The mask, the scaling and the regression, and the baseline twice over in the passes' dtype.
        baseline = side * (56 + regressors * (8 + 2 * itemsize))
        # On one machine the products are summed in the basis itself.
        in_place = resources.shares_memory and not resources.resumable
        widest = _Widths.of(shape.modes, side).first if self.basis_blocks > 3 else width
        state = side * 8 * (regressors + 1) + vector * (widest + max(sketch, _PROBES)) * (not in_place)
        scores = shape.n_samples * (_TYPICAL_PASSES + 1) * width * itemsize * resources.shares_memory
        footprint = self.footprint(
            shape, state=kept, final=0, cost=cost._replace(per_sub_block=16 * side * per_value)
        )
        return footprint._replace(
            panel=_PANEL_ROWS,
            per_value=itemsize * (1 + width / WIDE_TILE),
            per_block_value=(3 if self.float32 else 12) + 24 * (shape.problem.missing != "raise"),
            per_thread=3e6,
            state=state,
            operand=vector * (max(widest, width + _PROBES) + regressors + 4),
            shared=footprint.shared + vector * (held + sketch) + baseline,
            # The results are made once the basis is gone.
            final=max(vector * kept_rank(shape.modes), footprint.final - vector * (held + sketch) - baseline),
            rechunk=["reread"],
            headroom=scores * (scores < resources.memory / 4),
        )

    def expected_seconds(self, seconds: float) -> float:
        # It often needs a pass fewer, and the last is narrow; but a small basis restarts sooner.
        return seconds * 0.9 * (1 + 0.3 / self.basis_blocks) + _SPECTRUM_SECONDS

    def can_follow(self, failed: Solver, failure: NotConverged) -> bool:
        # Its Rayleigh-Ritz pass can certify zeros that float64 products cannot, so it stays as a last resort.
        last_resort = not self.float32 and failed.digits == 1 and failed.name != self.name
        return last_resort or super().can_follow(failed, failure)

    def solve(self, passes: Passes) -> Solution:
        # It gives way to an exact solver once it has cost as much.
        limit = int(min(max(6, 6 * passes.patience()), _MOST_PASSES))
        with passes.executor.thread_team() as team:
            first, found, subspace = _Iteration(passes, team, self.basis_blocks).run(limit)
        return conclude(passes, first, found, subspace)


def _rayleigh_ritz(vectors: Array, multiplier: Array) -> RayleighRitz:
    return RayleighRitz(vectors, multiplier, RFactor.empty(len(vectors)))


def _orthonormal(rows: Array, count: int) -> Array:
    return orthonormalize(rows[:count].astype(np.float64))


def _truncated(
    first: FirstPass[Any], bounds: Bounds, rows: Array, sketch: tuple[Array, Array] | None
) -> LowRankFactor:
    """Turn the leading modes into the state for later updates, in place.

    `sketch` has that of the data, and its products with the modes' left singular vectors.
    """
    rows *= np.sqrt(bounds.values[: len(rows), None]).astype(rows.dtype)
    rows *= divide_or_zero(np.ones(rows.shape[1]), first.multiplier).astype(rows.dtype)
    if sketch is not None:
        subtract_product(*sketch, rows)
    return truncated_state(first, rows, bounds.values, bounds.beyond(len(rows)), sketch and sketch[0])


class _Iteration:
    """A block Lanczos iteration with thick restarts.

    Attributes
    ----------
    modes : int
        The modes that are sought.
    scores : ndarray of shape (used, n_samples) or None
        By rows, the data times each used vector, if scores are wanted.
    noise : float
        The relative rounding that the products have shown.
    probes : tuple or None
        Random vectors, their products, and the unit of those.
    """

    def __init__(self, passes: Passes, team: Team, basis_blocks: int) -> None:
        self.passes, self.problem = passes, passes.problem
        self.operator: Operator = ScatterOperator(passes, team) if passes.by_rows else GramOperator(passes)
        size, dtype = self.operator.size, self.operator.dtype
        self.modes = self.problem.expected_modes(min(passes.shape))
        self.widths = _Widths.of(self.modes, size)
        width, side = self.widths.usual, passes.shape[passes.by_rows]
        # The plan has counted the masked features, whose room goes to more vectors.
        planned = _capacity(basis_blocks, width, side)
        freed = (planned + _OTHER_VECTORS) * (side - size) / size
        self.blocks = min(planned + freed, max(planned, 8 * width)) / width
        rows = np.empty((_capacity(self.blocks, width, size), size), dtype)
        if len(rows) < 2 * self.widths.first + width + 2 * self.widths.narrow:  # it would soon be cut back
            self.widths = self.widths._replace(first=width)
        self.basis = LanczosBasis(rows, team, np.random.default_rng(self.problem.seed))
        self.scores: Array | None = None
        if passes.by_rows and has_room_for_scores(passes, _TYPICAL_PASSES * width * dtype.itemsize):
            self.scores = np.empty((0, passes.shape[0]), dtype)
        self.noise = 0.0
        self.probes: tuple[Array, Array, float] | None = None

    def _start(self) -> None:
        """Begin with the given modes, or with random vectors after power steps on a few blocks.

        Some stay random, or a mode that lives only in other blocks could never be found.
        """
        basis, operator, width, given = self.basis, self.operator, self.widths.first, self.passes.start
        by_rows = isinstance(operator, ScatterOperator)
        basis.start(0, 1 if by_rows else width)
        for step in range(1 if by_rows and given is not None else 2):
            if not operator.warm_start(step, basis.rows[: basis.total], basis.rows[width : 2 * width]):
                break
            basis.move(width, width, 0)
            basis.start(max(width - _KEPT_RANDOM, 0) if step else width, width)
        else:
            step = 2
        if isinstance(operator, ScatterOperator) and given is not None:
            given = np.nan_to_num(given[:width, operator.baseline.columns])
            basis.rows[: len(given)] = given
            basis.start(len(given), width)
        elif step < 2:
            basis.start(0, width)

    def _extend(self, count: int) -> bool:
        """Make a pass over the first `count` pending vectors. Return False if it only made a new start."""
        basis, operator = self.basis, self.operator
        used, total, probes = basis.used, basis.total, _PROBES * (self.probes is None and basis.used > 0)
        # The probes are multiplied with the block, and so borrow the rows after it.
        borrowed, free = basis.rows[used + count :][:probes], max(total, used + count + probes)
        owners, out = borrowed.copy(), basis.rows[free:][: count + probes + operator.spare_rows]
        basis.fill_randomly(borrowed)
        scores = self._rows_for_scores(used, count)
        unit, energy, stretch = operator.apply(basis.rows[used : used + count + probes], out, scores)
        if probes:
            self.probes = borrowed.copy(), out[count:].copy(), unit
            borrowed[...] = owners
            basis.move(free, count, total)
        mixing = None if energy is None else np.eye(count) if stretch is None else self._stretch(stretch)
        if mixing is None or energy is None:
            basis.move(total, count, 0)
            basis.start(max(count - _KEPT_RANDOM, 0), count)
            return False
        basis.extend(count, mixing * unit)
        if scores is not None and stretch is not None:
            matmul_in_place(scores, mixing)
        if stretch is None and (energy := energy[:count]).any():
            large = energy > 1e-4 * energy.max()
            seen = basis.relation.diagonal()[used:][large] / energy[large]
            self.noise = max(self.noise, float(np.abs(seen - 1).max()))
        return True

    def _rows_for_scores(self, used: int, count: int) -> Array | None:
        """Return the next rows of `scores`, or give the scores up if they outgrow the budget."""
        if self.scores is None or not has_room_for_scores(
            self.passes, (used + 2 * count) * self.scores.itemsize
        ):
            self.scores = None
            return None
        # The allocator grows a large array where it lies, and so the rows are not held twice.
        self.scores.resize((used + count, self.scores.shape[1]), refcheck=False)
        self.scores[used:] = np.nan
        return self.scores[used:]

    def _stretch(self, stretch: Array) -> Array | None:
        """Make the first block orthonormal under a new scaling. Return how, or None if it is spoilt."""
        basis, unit = self.basis, float(stretch.max()) or 1.0
        basis.rows[: basis.total] *= (stretch / unit).astype(basis.rows.dtype)
        coordinates = basis.start(basis.total, basis.total) * unit
        singular = np.linalg.svd(coordinates, compute_uv=False)
        return np.linalg.inv(coordinates) if singular[-1] * _WELL_CONDITIONED > singular[0] else None

    def _next_block(self, bounds: Bounds, count: int) -> int:
        """Make room for a pass over about `count` vectors, put the best ones first, and count them."""
        basis, width = self.basis, self.widths.usual
        self._reserve(_capacity(self.blocks, width, basis.size))
        room = len(basis.rows) - max(basis.pending, width) - count - 2 * _PROBES * (self.probes is None)
        if count < basis.pending:
            leading = bounds.ritz[:count] @ basis.relation[:, basis.used :]
            basis.prefer(leading / (bounds.values[:count, None] + bounds.shift))
        if basis.used > room:
            keep = bounds.ritz[: max(room - width, min(room, 2 * width))]
            if self.scores is not None:
                matmul_in_place(self.scores[: basis.used], keep.astype(self.scores.dtype))
            basis.restart(keep)
        basis.widen(width)
        return min(count, basis.pending)

    def _reserve(self, capacity: int) -> None:
        """Grow the basis for a fraction or a rule that needs more modes than the plan has guessed."""
        basis = self.basis
        if capacity <= len(basis.rows):
            return
        needed = basis.rows[0].nbytes * (len(basis.rows) + capacity + 4 * self.widths.usual) / USABLE
        if needed > self.passes.executor.resources.own_memory:
            raise InputError(
                f"n_components={self.problem.n_components!r} needs more modes than the budget holds: "
                f"set memory={enough_memory(2 * needed)}, or ask for fewer"
            )
        basis.reserve(capacity)

    def _tail_squares(self, bounds: Bounds, known: int) -> float:
        """Estimate the sum of the squares of the eigenvalues after the first `known`."""
        if self.probes is None:
            return 0.0
        # What the basis holds is summed exactly, which leaves the probes a part that varies far less.
        (probes, image, unit), basis = self.probes, self.basis
        along = basis.products(probes, basis.rows[: basis.total]) @ bounds.vectors.T * bounds.values
        rest = basis.combination(along[:, :known] / unit @ bounds.vectors[:known])
        rest -= image
        outside = unit**2 * np.trace(basis.products(rest, rest)) - np.sum(along[:, known:] ** 2)
        return float(outside / _PROBES + bounds.values[known:] @ bounds.values[known:])

    def _resolve_small(self, first: FirstPass[Any], bounds: Bounds, known: int) -> Decomposition:
        """Make a Rayleigh-Ritz pass, which squares nothing, to certify modes too small for the products."""
        # Small modes' vectors are noise, which would take the place of the true ones in the span.
        images = bounds.ritz[: len(first.index)] @ self.basis.relation
        vectors = orthonormalize(self.operator.restricted(self.basis.combination(images)))
        state = self.passes.again(first, partial(_rayleigh_ritz, vectors, first.pending))
        inside = state.inside.decompose(np.ones(len(vectors)), precise=True)
        errors = (inside.errors(vectors) + state.outside)[:known]
        self.scores = None
        return Decomposition(
            inside.values[:known], lambda count: inside.vectors(count) @ vectors, lambda _: errors, 0.0
        )

    def _results(
        self, first: FirstPass[Any], bounds: Bounds, known: int, count: int
    ) -> tuple[Decomposition, Subspace]:
        """Return the certified modes and the rest, neither of which refers to the basis."""
        basis, operator, tail = self.basis, self.operator, self._tail_squares(bounds, known)
        self.probes, state, scores = None, None, None
        basis.team.free_buffer()
        kept = operator.state if isinstance(operator, ScatterOperator) else None
        rank = min(
            count if isinstance(kept, LowRankFactor) else kept_rank(count), basis.used, len(first.index)
        )
        # The data times these combinations of the basis are the left singular vectors.
        left, sketch = bounds.weights[:rank] * np.sqrt(bounds.values[:rank, None] + bounds.shift), None
        if isinstance(kept, np.ndarray):
            sketch = kept, basis.products(kept, basis.rows[: basis.used], first.multiplier) @ left.T
        rows = operator.restricted(basis.combination(bounds.vectors[:rank]))
        if self.scores is not None:
            scores = self.scores[: basis.used].T @ left[:count].T.astype(self.scores.dtype)
        if self.passes.by_rows:
            state = (
                (lambda: kept)
                if isinstance(kept, LowRankFactor)
                else partial(_truncated, first, bounds, rows, sketch)
            )
        errors, vectors = bounds.truncation + bounds.rounding, partial(_orthonormal, rows)
        found = Decomposition(bounds.values[:known], vectors, lambda _: errors[:known], tail)
        modes = Decomposition(bounds.values[: len(first.index)], vectors, lambda _: errors, 0.0)
        return found, Subspace(modes, bounds.beyond, state, scores)

    def run(self, limit: int) -> tuple[FirstPass[Any], Decomposition, Subspace]:
        """Iterate for at most `limit` passes. Return the first pass, the certified modes, and the rest."""
        problem, passes, basis = self.problem, self.passes, self.basis
        self._start()
        error = before = np.inf
        block, stuck, steps = basis.pending, 0, 0
        while passes.made < limit:
            if block and not self._extend(block):
                passes.expect(_TYPICAL_PASSES)
                continue
            first = self.operator.first
            assert first is not None
            statistics, known = first.statistics, min(self.modes, basis.used)
            trace = float(statistics.squares @ first.multiplier**2)
            bounds = bounds_from(
                basis.relation,
                self.widths.first,
                trace,
                self.noise,
                complete=basis.used == basis.size,
                float32=passes.float32,
            )
            tail = self._tail_squares(bounds, known) if isinstance(problem.n_components, str) else 0.0
            errors = (bounds.truncation + bounds.rounding)[:known]
            system = spectrum_of(
                problem,
                statistics,
                first.multiplier,
                Decomposition(bounds.values[:known], np.empty, np.asarray, tail),
            )
            try:
                count = count_modes(problem, system)
            except MoreModesNeeded:
                # The first pass's values are too low to say how many are needed.
                if basis.used > self.widths.first or basis.used == basis.size:
                    self.modes = min(basis.size, 2 * self.modes)
                    self.widths = _Widths.of(self.modes, basis.size)
                    self.widths = self.widths._replace(first=self.widths.usual)
            else:
                decisive = known if isinstance(problem.n_components, str) else count
                error = worst_error(
                    with_errors(problem, statistics, system, errors), min(decisive, count + 1)
                )
                if error <= problem.tol and (self.probes is not None or bounds.exhausted):
                    return first, *self._results(first, bounds, known, count)
                allowed = np.maximum(problem.tol * bounds.values / 4, bounds.rounding.sum())
                converged = (bounds.truncation <= allowed)[:count].all()
                stuck = stuck + 1 if converged and error > problem.tol else 0
                if stuck > 1 or basis.used == basis.size:
                    if passes.float32:
                        break
                    found = self._resolve_small(first, bounds, known)
                    return first, found, self._results(first, bounds, known, known)[1]
            left, before, steps = _passes_left(error, before, problem.tol), error, steps + 1
            early = steps < _TYPICAL_PASSES - 1  # the bound is still too loose to show a rate
            passes.expect(max(_TYPICAL_PASSES - steps, 1) if left is None or early else left)
            tapers = self.widths.first > self.widths.usual and (early or (left or 3) <= 2)
            narrow = (left == 1 or tapers) and self.probes is not None
            block = self._next_block(bounds, self.widths.narrow if narrow else self.widths.usual)
        raise NotConverged(error, too_slow=passes.made >= limit)


def _passes_left(error: float, before: float, tol: float) -> int | None:
    """Count the passes that would reach `tol` at the rate of the last, if that is known."""
    if not tol < error < before < np.inf:
        return None
    return min(max(ceil(log(2 * tol / error) / log(error / before)), 1), _MOST_PASSES)
