"""The randomized solver: block Lanczos iteration that stops on a two-sided bound.

Each pass multiplies a block of vectors by the scatter matrix. The basis and its products give a Nyström
approximation, whose eigenvalues are lower bounds; `streampca.solvers.bounds` adds the upper ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil, log
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from streampca.engine import USABLE, WIDE_TILE, Cost, Footprint, Resources, Team, enough_memory
from streampca.errors import InputError
from streampca.linalg.blas import column_blocks, matmul_in_place, subtract_product
from streampca.linalg.eigen import Decomposition, orthonormalize
from streampca.moments import LowRankFactor, RayleighRitz, RFactor
from streampca.moments.sketch import SKETCH_ROWS, divide_or_zero
from streampca.preprocess import column_squares
from streampca.solvers.bounds import Bounds, bounds_from
from streampca.solvers.conclude import Subspace, conclude, has_room_for_scores, kept_rank, truncated_state
from streampca.solvers.lanczos import LanczosBasis, RitzPairs
from streampca.solvers.operators import GramOperator, Operator, Product, ScatterOperator
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.problem import Solution, split
from streampca.solvers.solver import FLOAT32_FLOPS, FitShape, NotConverged, Solver
from streampca.solvers.spectrum import count_modes, spectrum_of, with_errors, worst_error
from streampca.solvers.state import design_bytes
from streampca.stats.selection import NEED_ALL_MODES, MoreModesNeeded
from streampca.typing import Array

_TYPICAL_PASSES, _MOST_PASSES = 4, 100
_SPECTRUM_SECONDS = 0.1  # worth spending on an exact solver, which gives every eigenvalue
PROBES = 8  # random vectors that estimate the sum of the squared eigenvalues that are not found
_KEPT_RANDOM = 4  # vectors that a warm start leaves random
_PERTURBATION = 0.01  # the length of the random part of the others
_ABSENT = 1e-6  # of the mean: a feature with a smaller sum of squares is as good as absent from a block
_PANEL_ROWS, _ROW_COPIES = 64, 3
_OTHER_VECTORS = 48  # the least that the plan holds for each feature besides the basis, in vectors
_IN_DESIGN = 1e-8  # a unit vector with a smaller square outside the span of the design counts as inside it
_MOSTLY_ROUNDING = 0.8  # of `tol`: with more, further passes like the others are unlikely to reach it
_WELL_CONDITIONED = 10  # how far a change of scaling may distort the first block


class Widths(NamedTuple):
    """The vectors of a pass, in whole SIMD registers.

    A wide first block opens a gap below the wanted modes. It pays to multiply fewer from then on, as only
    the leading modes have to converge.
    """

    first: int
    usual: int
    narrow: int

    @classmethod
    def of(cls, modes: int, side: int) -> Widths:
        extra = min(max(2.2 * modes, 20), 64), min(max(1.4 * modes, 20), 64), max(modes / 4, 12)
        return cls(*(min(side, 16 * ceil((modes + min(more, extra[0])) / 16)) for more in extra))


def basis_rows(blocks: float, width: int, side: int) -> int:
    """Count the rows of a basis of so many blocks, with room for a sketch or for probes beside a product."""
    least = max(3 * width + 2 * PROBES, 2 * width + SKETCH_ROWS)
    return max(least, min(int(blocks * width), side + width + 2 * PROBES))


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
        width = Widths.of(shape.modes, side).usual
        held = basis_rows(self.basis_blocks, width, side) + 2 * PROBES
        per_value = width * itemsize / FLOAT32_FLOPS
        algebra = 60 * side * min(3 * width, side) * width * itemsize / FLOAT32_FLOPS
        # Sparse data must be made dense for each pass, and has a flat spectrum as a rule.
        cost = Cost(products=_TYPICAL_PASSES, per_value=per_value * (1 + 2 * shape.sparse), final=algebra)
        if self.axis == "columns":
            return self.footprint(
                shape,
                state=(width + PROBES) * side * (8 + 2 * itemsize),
                shared=8 * side * held,
                final=8 * side * (width + 2 * kept_rank(shape.modes)),
                lines=256,
                cost=cost._replace(per_sub_block=64 * side * per_value),  # thin sub-blocks multiply slowly
            )
        vector, regressors, sketch = (
            side * itemsize,
            shape.problem.regression_rows,
            SKETCH_ROWS * shape.sketch,
        )
        kept = vector * (kept_rank(shape.modes) + sketch)
        # The mask, the scaling and the regression, and the baseline twice over in the passes' dtype.
        baseline = side * (56 + regressors * (8 + 2 * itemsize))
        # On one machine the products are summed in the basis itself.
        in_place = resources.shares_memory and not resources.resumable
        widest = Widths.of(shape.modes, side).first if self.basis_blocks > 3 else width
        state = side * 8 * (regressors + 1) + vector * (widest + max(sketch, PROBES)) * (not in_place)
        scores = shape.n_samples * (_TYPICAL_PASSES + 1) * width * itemsize * resources.shares_memory
        footprint = self.footprint(
            shape, state=kept, final=0, cost=cost._replace(per_sub_block=16 * side * per_value)
        )
        factoring = design_bytes(shape.problem.design, shape.n_samples)
        grouped = shape.problem.design.cycle_width > 1  # so that a panel's design matrix counts
        return footprint._replace(
            panel=_PANEL_ROWS,
            # Each row also has its products with the vectors, in a few copies, which count if it is short.
            per_value=itemsize * (1 + width / WIDE_TILE)
            + _ROW_COPIES * 8 * (widest + sketch) / side
            + grouped * footprint.per_line / side,
            per_block_value=(3 if self.float32 else 12) + 24 * (shape.problem.missing != "raise"),
            per_thread=3e6,
            state=state,
            operand=vector * (max(widest, width + PROBES) + regressors + 4),
            shared=footprint.shared + vector * (held + sketch) + baseline + factoring,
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
        last_resort = not self.float32 and failed.accuracy_rank == 1 and failed.name != self.name
        return last_resort or super().can_follow(failed, failure)

    def solve(self, passes: Passes) -> Solution:
        with passes.executor.thread_team() as team:
            first, found, subspace = self.iteration(passes, team).run()
        return conclude(passes, first, found, subspace)

    def iteration(self, passes: Passes, team: Team) -> Iteration:
        """Prepare the iteration."""
        operator = ScatterOperator(passes, team) if passes.by_rows else GramOperator(passes)
        return Iteration(operator, team, self.basis_blocks)


def _rayleigh_ritz(vectors: Array, multiplier: Array) -> RayleighRitz:
    return RayleighRitz(vectors, multiplier, RFactor.empty(len(vectors)))


def _orthonormal(rows: Array, count: int) -> Array:
    return orthonormalize(rows[:count].astype(np.float64))


def _truncated(
    first: FirstPass[Any],
    bounds: Bounds,
    rows: Array,
    sketch: tuple[Array, Array] | None,
    in_design: Array | None,
) -> LowRankFactor:
    """Turn the leading modes into the state for later updates, in place.

    `sketch` has that of the data, and its products with the modes' left singular vectors. Where the anomalies
    have extra rows, `in_design` has those vectors along the basis of the design, one a column.
    """
    rows *= np.sqrt(bounds.values[: len(rows), None]).astype(rows.dtype)
    rows *= divide_or_zero(np.ones(rows.shape[1]), first.multiplier).astype(rows.dtype)
    norm, extra = bounds.beyond(len(rows)), split(first.statistics)[1]
    if in_design is not None and extra is not None:
        # The state is of the residuals, so the left vectors lose their part in the design and are made
        # orthonormal again. With the extra rows it spans the modes, and so lacks no more than they do.
        subtract_product(rows, in_design.T, extra)
        squares, axes = np.linalg.eigh(np.eye(len(rows)) - in_design.T @ in_design)
        mixing = (axes * divide_or_zero(squares > _IN_DESIGN, np.sqrt(np.abs(squares)))).T
        rows, sketch = matmul_in_place(rows, mixing), sketch and (sketch[0], sketch[1] @ mixing.T)
        if squares[0] <= _IN_DESIGN:
            norm, sketch = (norm**0.5 + (_IN_DESIGN * bounds.values[0]) ** 0.5) ** 2, None
    if sketch is not None:
        subtract_product(*sketch, rows)
    return truncated_state(first, rows, bounds.values, norm, sketch and sketch[0])


class _BasisScores:
    """The data times each used vector of a basis. Each pass's rows stay apart, so growing copies nothing."""

    def __init__(self) -> None:
        self.parts: list[Array] = []

    def combination(self, weights: Array) -> Array:
        """Return the data times these combinations of the vectors, one a column."""
        dtype, n_samples = self.parts[0].dtype, self.parts[0].shape[1]
        result, weights = np.empty((n_samples, len(weights)), dtype), weights.T.astype(dtype)
        for samples, block in column_blocks(self.parts, dtype.type):
            np.matmul(block.T, weights, out=result[samples])
        return result

    def restart(self, keep: Array) -> None:
        """Follow `LanczosBasis.restart`, in place."""
        starts = np.cumsum([0, *map(len, self.parts[:-1])])
        kept = [(start, part) for start, part in zip(starts, self.parts, strict=True) if start < len(keep)]
        kept = [(start, part[: len(keep) - start]) for start, part in kept]
        keep = keep.astype(self.parts[0].dtype)
        for samples, block in column_blocks(self.parts, keep.dtype.type):
            for start, part in kept:
                part[:, samples] = keep[start : start + len(part)] @ block
        self.parts = [part for _, part in kept]
        self.parts[-1] = self.parts[-1].copy()  # a view would hold on to the rows that are dropped


class Iteration:
    """A block Lanczos iteration with thick restarts.

    Attributes
    ----------
    modes : int
        The modes that are sought.
    scores : _BasisScores or None
        By rows, while scores are wanted and there is room for them.
    noise : float
        The relative rounding that the products have shown.
    probes : tuple or None
        Random vectors, their products, and the unit of those.
    """

    typical_passes = _TYPICAL_PASSES

    def __init__(self, operator: Operator, team: Team, basis_blocks: float) -> None:
        self.operator, self.passes, self.problem = operator, operator.passes, operator.passes.problem
        self.modes = self.problem.expected_modes(min(self.passes.shape))
        self.scores: _BasisScores | None = None
        rows = np.empty((self._plan_basis(basis_blocks), operator.size), operator.dtype)
        self.basis = LanczosBasis(rows, team, np.random.default_rng(self.problem.seed))
        self.noise = 0.0
        self.probes: tuple[Array, Array, float] | None = None

    def _plan_basis(self, basis_blocks: float) -> int:
        """Choose the widths of the passes, and whether to keep scores. Return the rows of the basis."""
        passes, size = self.passes, self.operator.size
        self.widths = Widths.of(self.modes, size)
        width, side = self.widths.usual, passes.shape[passes.by_rows]
        # The plan has counted the masked features, whose room goes to more vectors.
        planned = basis_rows(basis_blocks, width, side)
        freed = (planned + _OTHER_VECTORS) * (side - size) / size
        self.blocks = min(planned + freed, max(planned, 8 * width)) / width
        rows = basis_rows(self.blocks, width, size)
        if rows < 2 * self.widths.first + width + 2 * self.widths.narrow:  # it would soon be cut back
            self.widths = self.widths._replace(first=width)
        if passes.by_rows and has_room_for_scores(
            passes, _TYPICAL_PASSES * width * self.operator.dtype.itemsize
        ):
            self.scores = _BasisScores()
        return rows

    def _start(self) -> None:
        """Begin with the given modes, or with random vectors after two power steps on a few blocks."""
        basis, operator, width, given = self.basis, self.operator, self.widths.first, self.passes.start
        out = basis.rows[width : 2 * width]
        basis.start(0, 1 if self.passes.by_rows else width)  # by rows the first step is a sketch
        warm = operator.warm_start(0, basis.rows[: basis.total], out)
        if isinstance(operator, ScatterOperator) and given is not None:  # the step has given a baseline
            basis.rows[: min(len(given), width)] = np.nan_to_num(given[:width, operator.baseline.columns])
            basis.start(min(len(given), width), width)
            return
        if warm:
            basis.move(width, width, 0)
            basis.start(width, width)
        if warm and operator.warm_start(1, basis.rows[:width], out):
            self._start_from_products(width)
        else:
            basis.start(0, width)

    def _start_from_products(self, count: int) -> None:
        """Begin afresh from the first free rows, which hold products that are only approximate.

        Those may lack some modes altogether, and the bounds count on every vector having a part in each.
        So a few vectors are random, and the others a little.
        """
        basis = self.basis
        basis.move(basis.total, count, 0)
        basis.start(max(count - _KEPT_RANDOM, 0), count)
        basis.perturb(_PERTURBATION)

    def _multiply(self, count: int, scores: Array | None) -> Product:
        """Put the products of `count` pending vectors in the first free rows. One pass also takes probes."""
        basis, operator = self.basis, self.operator
        used, total, probes = basis.used, basis.total, PROBES * (self.probes is None and basis.used > 0)
        # The probes are multiplied with the block, and so borrow the rows after it.
        borrowed, free = basis.rows[used + count :][:probes], max(total, used + count + probes)
        owners, out = borrowed.copy(), basis.rows[free:][: count + probes + operator.spare_rows]
        basis.fill_randomly(borrowed)
        product = operator.apply(basis.rows[used : used + count + probes], out, scores)
        if probes:
            self.probes = borrowed.copy(), out[count:].copy(), product.unit
            borrowed[...] = owners
            basis.move(free, count, total)
        return product

    def _extend(self, count: int) -> bool:
        """Make a pass over the first `count` pending vectors. Return False if it only made a new start."""
        basis, used, dtype = self.basis, self.basis.used, self.operator.dtype
        # The pass collects its own rows before it hands them over.
        if self.scores and not has_room_for_scores(self.passes, (used + 2 * count) * dtype.itemsize):
            self.scores = None
        scores = np.full((count, self.passes.shape[0]), np.nan, dtype) if self.scores else None
        unit, energy, rescaling = self._multiply(count, scores)
        mixing = np.eye(count) if energy is None or rescaling is None else self._rescale(rescaling)
        if energy is None or mixing is None:
            self._start_from_products(count)
            return False
        basis.extend(count, mixing * unit)
        if self.scores and scores is not None:
            self.scores.parts.append(scores if rescaling is None else matmul_in_place(scores, mixing))
        if rescaling is None and (energy := energy[:count]).any():
            large = energy > 1e-4 * energy.max()
            seen = basis.relation.diagonal()[used:][large] / energy[large]
            self.noise = max(self.noise, float(np.abs(seen - 1).max()))
        return True

    def _rescale(self, rescaling: Array) -> Array | None:
        """Make the first block orthonormal under a new scaling. Return how, or None if it is unusable."""
        basis, first, count = self.basis, self.operator.first, self.basis.total
        assert first is not None
        unit = float(rescaling.max()) or 1.0
        basis.rows[:count] *= (rescaling / unit).astype(basis.rows.dtype)
        coordinates = basis.start(count, count) * unit
        singular = np.linalg.svd(coordinates, compute_uv=False)
        # A mode could hide in features that are absent from both the block and its products.
        absent = first.statistics.squares * first.multiplier > 0
        for rows in basis.rows[:count], basis.rows[count : 2 * count]:
            squares = column_squares(rows)
            absent &= squares <= _ABSENT * squares.mean()
        unusable = absent.any() or singular[-1] * _WELL_CONDITIONED <= singular[0]
        return None if unusable else np.linalg.inv(coordinates)

    def _room(self, count: int) -> int:
        """Count the used vectors that leave room for a pass over `count` more."""
        basis, width = self.basis, self.widths.usual
        self._reserve(self._capacity())
        return len(basis.rows) - max(basis.pending, width) - count - 2 * PROBES * (self.probes is None)

    def _capacity(self) -> int:
        return basis_rows(self.blocks, self.widths.usual, self.basis.size)

    def _next_block(self, bounds: Bounds, count: int) -> int:
        """Make room for a pass over about `count` vectors, put the best ones first, and count them."""
        basis, width, room = self.basis, self.widths.usual, self._room(count)
        if count < basis.pending:
            leading = bounds.ritz[:count] @ basis.relation[:, basis.used :]
            basis.prefer(leading / (bounds.values[:count, None] + bounds.shift))
        if basis.used > room:
            keep = bounds.ritz[: max(room - width, min(room, 2 * width))]
            if self.scores:
                self.scores.restart(keep)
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
        held = float(bounds.values[known:] @ bounds.values[known:])
        if self.probes is None or bounds.exhausted:
            return held
        # What the basis holds is summed exactly, which leaves the probes a part that varies far less.
        (probes, image, unit), basis = self.probes, self.basis
        along = basis.products(probes, basis.rows[: basis.total]) @ bounds.vectors.T * bounds.values
        rest = basis.combination(along[:, :known] / unit @ bounds.vectors[:known])
        rest -= image
        outside = unit**2 * np.trace(basis.products(rest, rest)) - np.sum(along[:, known:] ** 2)
        return float(outside / PROBES + held)

    def _rayleigh_ritz_pass(self, first: FirstPass[Any], bounds: Bounds, known: int) -> Decomposition:
        """Make a pass that squares nothing, to certify modes that are too small for the products."""
        self.scores = None  # they belong to other vectors
        # Small modes' vectors are noise, which would take the place of the true ones in the span.
        images = bounds.ritz[: len(first.index)] @ self.basis.relation
        vectors = orthonormalize(self.operator.restricted(self.basis.combination(images)))
        state = self.passes.again(first, partial(_rayleigh_ritz, vectors, first.pending))
        inside = state.inside.decompose(np.ones(len(vectors)), precise=True)
        errors = (inside.errors(vectors) + state.outside)[:known]
        return Decomposition(
            inside.values[:known],
            lambda count: inside.vectors(count) @ vectors,
            lambda _: errors,
            self._tail_squares(bounds, known),
        )

    def _results(
        self, first: FirstPass[Any], bounds: Bounds, known: int, count: int
    ) -> tuple[Decomposition, Subspace]:
        """Return the certified modes and the rest, neither of which refers to the basis."""
        basis, operator, tail = self.basis, self.operator, self._tail_squares(bounds, known)
        self.probes = None
        basis.team.free_buffer()
        residuals, sketch = operator.residuals, operator.sketch
        rank = min(kept_rank(count) if residuals is None else count, basis.used, len(first.index))
        # The data times these combinations of the basis are the left singular vectors.
        left = bounds.weights[:rank] * np.sqrt(bounds.values[:rank, None] + bounds.shift)
        rows = operator.restricted(basis.combination(bounds.vectors[:rank]))
        state: Callable[[], LowRankFactor] | None = None
        if residuals is not None:
            state = partial(LowRankFactor, residuals)
        elif self.passes.by_rows:

            def along(part: Array) -> Array:
                return np.asarray(basis.products(part, basis.rows[: basis.used], first.multiplier) @ left.T)

            extra = split(first.statistics)[1]
            sketched = None if sketch is None else (sketch, along(sketch))
            state = partial(
                _truncated, first, bounds, rows, sketched, None if extra is None else along(extra)
            )
        scores = self.scores.combination(left[:count]) if self.scores else None
        errors, vectors = bounds.truncation + bounds.rounding, partial(_orthonormal, rows)
        found = Decomposition(bounds.values[:known], vectors, lambda _: errors[:known], tail)
        modes = Decomposition(bounds.values[: len(first.index)], vectors, lambda _: errors, 0.0)
        return found, Subspace(modes, bounds.beyond, state, scores)

    def _projected_results(
        self, first: FirstPass[Any], bounds: Bounds, known: int, count: int, errors: Array
    ) -> tuple[Decomposition, Subspace]:
        """Do as `_results`, with the Ritz pairs from one more pass, which projects the data on some modes."""
        operator, self.scores = self.operator, None
        assert isinstance(operator, ScatterOperator)
        self.passes.expect(1)
        vectors = self.basis.combination(bounds.vectors[: len(errors)])
        scored = has_room_for_scores(self.passes, (2 * len(vectors) + count) * vectors.itemsize)
        scatter, scores = operator.project(vectors, scored=scored)
        overlaps = sum(block @ block.T for _, block in column_blocks([vectors], np.float64))
        values, mixing = scipy.linalg.eigh(scatter, overlaps, check_finite=False)
        values, mixing = values[::-1][:known], mixing.T[::-1]
        if not (
            np.abs(values - bounds.values[:known]) <= (bounds.truncation + bounds.product_rounding)[:known]
        ).all():
            raise NotConverged(np.inf)  # the rounding is more than the bounds have allowed for
        found, subspace = self._results(first, bounds, known, count)
        return (
            found._replace(
                values=values,
                vectors=partial(_orthonormal, matmul_in_place(vectors, mixing[:count].astype(vectors.dtype))),
                errors=lambda _: errors[:known],
            ),
            subspace._replace(
                scores=None if scores is None else scores @ mixing[:count].T.astype(scores.dtype)
            ),
        )

    def _wants_scores(self) -> bool:
        """Return whether to end with a projection for the sake of its scores."""
        return False

    def _certified(
        self, first: FirstPass[Any], bounds: Bounds, known: int, count: int, error: float
    ) -> tuple[Decomposition, Subspace] | None:
        """Return the results if they are within `tol`, or if a projection best brings them there."""
        passes, tol = self.passes, self.problem.tol
        stalled = error > tol and (bounds.rounding > _MOSTLY_ROUNDING * tol * bounds.values)[:count].any()
        if passes.float32 and passes.by_rows and (stalled or self._wants_scores()):
            errors = bounds.after_projection(known)
            if self._count_and_error(first, bounds, known, errors)[1] <= tol:
                return self._projected_results(first, bounds, known, count, errors)
        return self._results(first, bounds, known, count) if error <= tol else None

    def _count_and_error(
        self, first: FirstPass[Any], bounds: Bounds, known: int, errors: Array
    ) -> tuple[int, float]:
        """Count the modes to keep and bound the error of those that decide it, or raise `MoreModesNeeded`."""
        problem, statistics = self.problem, first.statistics
        by_rule = isinstance(problem.n_components, str)
        tail = self._tail_squares(bounds, known) if by_rule else 0.0
        found = Decomposition(bounds.values[:known], np.empty, np.asarray, tail)  # only its values are used
        count = count_modes(problem, system := spectrum_of(problem, statistics, first.multiplier, found))
        system = with_errors(problem, statistics, system, errors)
        return count, worst_error(system, min(known, count + 1) if by_rule else count)

    def _seek_more_modes(self) -> None:
        """Double the modes, unless there are only the first pass's values, which are too low to go by."""
        basis = self.basis
        if basis.used > self.widths.first or basis.used == basis.size:
            self.modes = min(basis.size, 2 * self.modes)
            widths = Widths.of(self.modes, basis.size)
            self.widths = widths._replace(first=widths.usual)

    def _next_width(self, steps: int, left: int | None) -> int:
        """Choose the vectors of the pass after so many `steps`, when about `left` more are needed."""
        early = steps < _TYPICAL_PASSES - 1  # the bound is still too loose to show a rate
        self.passes.expect(max(_TYPICAL_PASSES - steps, 1) if left is None or early else left)
        tapers = self.widths.first > self.widths.usual and (early or left in (1, 2))
        return self.widths.narrow if (left == 1 or tapers) and self.probes is not None else self.widths.usual

    def _bounds(self, first: FirstPass[Any]) -> Bounds | None:
        """Bound the eigenvalues. Return None if another pass like the last is sure to be needed."""
        return self._bounds_below(first, self.basis.ritz_pairs(), self.widths.first)

    def _bounds_below(self, first: FirstPass[Any], pairs: RitzPairs, held: int) -> Bounds:
        trace = float(first.statistics.squares @ first.multiplier**2)
        return bounds_from(self.basis, pairs, held, trace, self.noise, float32=self.passes.float32)

    def _is_too_slow(self) -> bool:
        """Return whether to give way to another solver, which would by now have taken less time."""
        spent = self.passes.made / self.typical_passes
        return spent >= 1.5 and spent >= min(1.5 * self._fallback_cost, _MOST_PASSES / _TYPICAL_PASSES)

    @cached_property
    def _fallback_cost(self) -> float:
        return self.passes.fallback_cost()  # which plans every solver again

    def run(self) -> tuple[FirstPass[Any], Decomposition, Subspace]:
        """Iterate. Return the first pass, the certified modes, and the rest."""
        passes, basis, tol = self.passes, self.basis, self.problem.tol
        self._start()
        error = before = np.inf
        block, stuck, steps = basis.pending, 0, 0
        while not self._is_too_slow():
            if block and not self._extend(block):
                passes.expect(self.typical_passes)
                continue
            first = self.operator.first
            assert first is not None
            if (bounds := self._bounds(first)) is None:
                block = basis.pending
                continue
            known = min(self.modes, basis.used)
            try:
                count, error = self._count_and_error(
                    first, bounds, known, bounds.truncation + bounds.rounding
                )
            except MoreModesNeeded:
                self._seek_more_modes()
            else:
                probed = self.probes is not None or bounds.exhausted
                if probed and (results := self._certified(first, bounds, known, count, error)):
                    return first, *results
                stuck = stuck + 1 if error > tol and bounds.only_rounding_is_left(count, tol) else 0
                # The rounding of all the modes together is a generous limit, so the error must stall too.
                if (stuck > 1 and error >= before / 2) or basis.used == basis.size:
                    if passes.float32:
                        break
                    found = self._rayleigh_ritz_pass(first, bounds, known)
                    return first, found, self._results(first, bounds, known, known)[1]
            left, before, steps = _passes_left(error, before, tol), error, steps + 1
            block = self._next_block(bounds, self._next_width(steps, left))
        raise NotConverged(error, too_slow=self._is_too_slow())


def _passes_left(error: float, before: float, tol: float) -> int | None:
    """Count the passes that would reach `tol` at the rate of the last, if that is known."""
    if not tol < error < before < np.inf:
        return None
    return min(max(ceil(log(2 * tol / error) / log(error / before)), 1), _MOST_PASSES)
