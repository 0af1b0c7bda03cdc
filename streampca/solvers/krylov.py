"""The randomized solver: block Krylov iteration that stops on a two-sided bound.

Each pass multiplies a block of vectors by the scatter matrix. The basis and its image give a Nyström
approximation, whose eigenvalues are lower bounds; `streampca.solvers.bounds` adds the upper ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from streampca.engine import USABLE, Cost, Footprint, Resources, enough_memory
from streampca.errors import InputError
from streampca.linalg.blas import matmul_in_place, subtract_product
from streampca.linalg.eigen import Decomposition, orthonormalize
from streampca.moments import LowRankFactor, ProductAndRows, RayleighRitz, RFactor, ScatterProduct
from streampca.moments.sketch import SKETCH_ROWS
from streampca.moments.statistics import A
from streampca.solvers.bounds import Bounds, bounds_from
from streampca.solvers.conclude import (
    Subspace,
    conclude,
    keeps_residuals,
    kept_rank,
    truncated_state,
)
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.problem import Solution
from streampca.solvers.solver import (
    FLOAT32_FLOPS,
    FitShape,
    NotConverged,
    Solver,
)
from streampca.solvers.spectrum import count_modes, spectrum_of, with_errors, worst_error
from streampca.stats.selection import NEED_ALL_MODES, MoreModesNeeded
from streampca.typing import Array

_TYPICAL_PASSES, _MOST_PASSES = 4, 100
_SPECTRUM_SECONDS = 0.1  # worth spending on an exact solver, which gives every eigenvalue
_PROBES = 8  # random vectors that estimate the sum of the squared eigenvalues that are not found
_WARM_START_SHARE = 20  # each warm start reads one block in this many
_WARM_STARTS = (1, 9, 5)  # the block at which each of them begins
_KEPT_RANDOM = 4  # vectors that a warm start leaves random


def _block_size(modes: int, side: int) -> int:
    """Count the vectors of a pass: enough beyond the wanted ones to open a gap, in whole SIMD registers."""
    return min(side, -(-(modes + min(max(3 * modes, 20), 64)) // 16) * 16)


@dataclass(frozen=True)
class KrylovSolver(Solver):
    """Finds the leading modes in about four passes. It suits data too large for any square matrix.

    Attributes
    ----------
    basis_blocks : int
        The blocks of vectors that the basis holds before it restarts.
    """

    basis_blocks: int = 6

    name = "randomized"

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        for float32 in shape.precisions if shape.problem.n_components not in NEED_ALL_MODES else ():
            yield from (cls(axis, float32, blocks) for axis in shape.axes for blocks in (6, 4, 3))

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        side = self.side(shape)
        block, sketch = _block_size(shape.modes, side), SKETCH_ROWS * (shape.sketch and self.axis == "rows")
        # The first pass makes the sketch, while there is no basis yet.
        unused = 0 if resources.remote else self.basis_blocks * block // (2 * resources.cores)
        per_value = block * self.itemsize / FLOAT32_FLOPS
        return self.footprint(
            shape,
            state=max(block + _PROBES, block + sketch - unused) * side * (8 + 2 * self.itemsize),
            shared=8 * side * (2 * min(self.basis_blocks * block, side) + 2 * block + sketch),
            final=8 * side * (3 * block + kept_rank(shape.modes)),
            lines=256,
            cost=Cost(
                products=_TYPICAL_PASSES,
                per_value=per_value,
                per_sub_block=64 * side * per_value,  # thin sub-blocks multiply slowly
                final=40 * side * min(3 * block, side) ** 2 / FLOAT32_FLOPS * _TYPICAL_PASSES,
            ),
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
        iteration = _Iteration(passes, self.basis_blocks)
        # Between passes, idle BLAS threads would spin on the cores that the next pass needs.
        with passes.executor.running():
            first, found, subspace = iteration.run(limit, passes.start if passes.by_rows else None)
        return conclude(passes, first, found, subspace)


def _restricted(vectors: Array, known: Array, index: Array) -> Array:
    """Keep the entries at `index` of vectors over `known`, which holds it unless the data has a gap."""
    if len(known) == len(index):
        return vectors
    return vectors.take(np.searchsorted(known, index), axis=1, mode="clip")


def _product(kind: Callable[[Array], A], vectors: Array, known: Array, index: Array) -> A:
    return kind(_restricted(vectors, known, index))


def _rayleigh_ritz(vectors: Array, multiplier: Array) -> RayleighRitz:
    return RayleighRitz(vectors, multiplier, RFactor.empty(len(vectors)))


class _Iteration:
    """The basis of a block Krylov iteration, and its image under the scaled scatter matrix.

    Attributes
    ----------
    index, pending : ndarray
        As in `FirstPass`. Until the first pass, nothing is masked or scaled.
    basis, image : ndarray of shape (capacity, len(index))
        Orthonormal vectors and their products, of which the first `used` are filled.
    noise : float
        The relative rounding that the products have shown.
    probes : tuple of ndarray or None
        Random vectors and their products.
    state : LowRankFactor or ndarray or None
        What a first pass by rows has kept for later updates: all the residuals, or their sketch.
    """

    def __init__(self, passes: Passes, basis_blocks: int) -> None:
        self.basis_blocks = basis_blocks
        self.passes, self.problem = passes, passes.problem
        self.random = np.random.default_rng(self.problem.seed)
        self.index = np.arange(passes.shape[passes.by_rows])
        self.pending = np.ones(len(self.index))
        self.basis = self.image = np.empty((0, 0))
        self.first: FirstPass[Any] | None = None
        self.used = 0
        self.noise = 0.0
        self.probes: tuple[Array, Array] | None = None
        self.state: LowRankFactor | Array | None = None

    def _first_pass(self, operand: Array) -> FirstPass[Any]:
        """Make the first pass. By rows it also keeps a state, which by columns the last pass does."""
        passes = self.passes
        first: FirstPass[Any]
        if passes.by_rows and keeps_residuals(passes, passes.shape[0], len(self.index)):
            first = passes.first(partial(_product, ProductAndRows.of, operand, self.index), float64=True)
            both = first.statistics.scatter
            first.statistics.scatter, self.state = both.product, both.rows
        elif passes.by_rows and passes.sketch:
            first = passes.first(partial(_product, ScatterProduct.sketching, operand, self.index))
            self.state = first.statistics.scatter.sketch.copy()
        else:
            first = passes.first(partial(_product, ScatterProduct.of, operand, self.index))
        return first

    def _apply(self, vectors: Array, part: slice | None = None) -> tuple[FirstPass[Any], Array, Array] | None:
        """Make a pass, or a `part` of one. Return also the vectors under its scaling, and their image."""
        unit = self.pending.max() or 1.0
        operand = vectors * (self.pending / unit)
        if (first := self.first) is not None:
            product = self.passes.multiply(first, operand)
        else:
            start = partial(_product, ScatterProduct.of, operand, self.index)
            first = self._first_pass(operand) if part is None else self.passes.subsample(start, part)
            if first is None:
                return None
            product, first.statistics.scatter = first.statistics.scatter, None
            self.first = first if part is None else None
            operand = _restricted(operand, self.index, first.index)
        pending = first.pending
        if not np.isfinite(product.image).all():
            raise NotConverged(np.inf)
        if len(first.index) != len(self.index) or not np.allclose(pending, self.pending, rtol=1e-15, atol=0):
            vectors = operand * np.divide(unit, pending, out=np.zeros(len(pending)), where=pending > 0)
        energy = np.vecdot(operand, product.image)
        if part is None and product.energy.any():
            large = product.energy > 1e-4 * product.energy.max()
            self.noise = max(self.noise, float(np.abs(energy[large] / product.energy[large] - 1).max()))
        self.index, self.pending = first.index, pending
        return first, vectors, np.multiply(product.image, pending * unit, out=product.image)

    def _new_directions(self, vectors: Array, count: int) -> Array:
        """Return `count` orthonormal directions outside the basis: those of `vectors`, then random ones."""
        size = len(self.index)
        vectors = vectors[:count]
        norms = np.sqrt(np.vecdot(vectors, vectors))
        vectors = vectors[norms > 0] / norms[norms > 0, None]
        vectors = np.concatenate([vectors, self.random.standard_normal((count - len(vectors), size))])
        basis = self.basis[: self.used].reshape(self.used, size)
        for _ in range(8):
            subtract_product(vectors, vectors @ basis.T, basis)
            overlap = np.linalg.eigh(vectors @ vectors.T)
            strong = overlap.eigenvalues > 1e-13 * max(overlap.eigenvalues[-1], 1)
            vectors = matmul_in_place(
                vectors, (overlap.eigenvectors[:, strong] / np.sqrt(overlap.eigenvalues[strong])).T
            )
            if not strong.all():
                vectors = np.concatenate([vectors, self.random.standard_normal((count - len(vectors), size))])
            elif overlap.eigenvalues[0] > 0.5 and overlap.eigenvalues[-1] < 2:
                break
        return vectors

    def _first_block(self, count: int, start: Array | None) -> Array:
        """Return the given modes, or random vectors after power steps on a few blocks.

        Some stay random, or a mode that lives only in other blocks could never be found.
        """
        if start is not None:
            return self._new_directions(np.nan_to_num(start), count)
        vectors: Array = self.random.standard_normal((count, len(self.index))) / np.sqrt(len(self.index))
        blocks = len(self.passes.partition.reads)
        for offset in _WARM_STARTS[: blocks // 5] if blocks > max(_WARM_STARTS) else ():
            if (applied := self._apply(vectors, slice(offset, None, _WARM_START_SHARE))) is not None:
                vectors = self._new_directions(
                    applied[2][: count - _KEPT_RANDOM], min(count, len(self.index))
                )
        return vectors

    def _extend(self, block: Array) -> tuple[FirstPass[Any], Array | None]:
        """Make a pass that extends the basis. If its scaling spoilt the block, return one to retry."""
        probing = self.probes is None and self.passes.made > 0
        count = len(block)
        if probing:
            block = np.concatenate([block, self.random.standard_normal((_PROBES, block.shape[1]))])
        applied = self._apply(block)
        assert applied is not None
        first, vectors, image = applied
        if probing:
            self.probes = vectors[count:].copy(), image[count:].copy()
        vectors, image = vectors[:count], image[:count]
        if not self.used:
            strengths, directions = np.linalg.eigh(vectors @ vectors.T)
            if not strengths[0] > 1e-2 * strengths[-1]:
                return first, self._new_directions(image, min(count, len(self.index)))
            mixing = (directions / np.sqrt(strengths)).T
            vectors, image = matmul_in_place(vectors, mixing), matmul_in_place(image, mixing)
        self._reserve(count)
        self.basis[self.used : self.used + count], self.image[self.used : self.used + count] = vectors, image
        self.used += count
        return first, None

    def _reserve(self, count: int) -> None:
        """Make room in the basis for blocks of `count` vectors."""
        size = len(self.index)
        capacity = min(size, self.basis_blocks * count)
        if capacity <= len(self.basis):
            return
        needed = 8 * size * (2 * capacity + 8 * count) / USABLE
        if self.used and needed > self.passes.executor.resources.own_memory:
            raise InputError(
                f"n_components={self.problem.n_components!r} needs more modes than the budget holds: "
                f"set memory={enough_memory(2 * needed)}, or ask for fewer"
            )
        for name in ("basis", "image"):
            grown = np.empty((capacity, size))
            grown[: self.used] = getattr(self, name)[: self.used].reshape(self.used, size)
            setattr(self, name, grown)

    def _vectors(self, bounds: Bounds, count: int) -> Array:
        weights = bounds.weights[:count]
        vectors = weights @ self.image[: self.used]
        subtract_product(vectors, -bounds.shift * weights, self.basis[: self.used])
        return orthonormalize(vectors)

    def _state_by_rows(self, first: FirstPass[Any], bounds: Bounds, count: int) -> LowRankFactor:
        """Return the state for later updates: the residuals if they were kept, or else the leading modes."""
        if isinstance(self.state, LowRankFactor):
            return self.state
        rank, multiplier, sketch = min(kept_rank(count), self.used), first.multiplier, self.state
        rows = self._vectors(bounds, rank)
        rows *= np.sqrt(bounds.values[:rank, None])
        rows *= np.divide(1, multiplier, out=np.zeros(len(multiplier)), where=multiplier > 0)
        if sketch is not None:
            # The rows are the data's projection on some orthonormal scores, so the sketch of what they lack
            # is the data's sketch less theirs.
            weights = bounds.weights[:rank] * np.sqrt(bounds.values[:rank, None] + bounds.shift)
            subtract_product(sketch, (sketch * self.pending) @ self.basis[: self.used].T @ weights.T, rows)
        return truncated_state(first, rows, bounds.values[: self.used], bounds.beyond(rank), sketch)

    def _tail_squares(self, bounds: Bounds, known: int) -> float:
        """Estimate the sum of the squares of the eigenvalues after the first `known`."""
        if self.probes is None:
            return 0.0
        # What the basis holds is summed exactly, which leaves the probes a part that varies far less.
        probes, image = self.probes
        shifted = self.image[: self.used] @ probes.T + bounds.shift * (self.basis[: self.used] @ probes.T)
        along = (bounds.weights @ shifted).T * bounds.values
        rest = image - along[:, :known] @ self._vectors(bounds, known)
        held = bounds.values[known:]
        return float((np.vdot(rest, rest) - np.sum(along[:, known:] ** 2)) / _PROBES + held @ held)

    def _decomposition(self, bounds: Bounds, known: int, tail_squares: float = 0.0) -> Decomposition:
        errors = (bounds.truncation + bounds.rounding)[:known]
        return Decomposition(
            bounds.values[:known], partial(self._vectors, bounds), lambda _: errors, tail_squares
        )

    def _resolve_small(self, first: FirstPass[Any], bounds: Bounds, known: int) -> Decomposition:
        """Make a Rayleigh-Ritz pass, which squares nothing, to certify modes too small for the products."""
        # Small modes' vectors are noise, which would take the place of the true ones in the span.
        vectors = orthonormalize(bounds.ritz @ self.image[: self.used])
        state = self.passes.again(first, partial(_rayleigh_ritz, vectors, first.pending))
        inside = state.inside.decompose(np.ones(len(vectors)), precise=True)
        errors = (inside.errors(vectors) + state.outside)[:known]
        return Decomposition(
            inside.values[:known], lambda count: inside.vectors(count) @ vectors, lambda _: errors, 0.0
        )

    def run(self, limit: int, start: Array | None) -> tuple[FirstPass[Any], Decomposition, Subspace]:
        """Iterate for at most `limit` passes. Return the first pass, the certified modes, and the rest."""
        problem = self.problem
        modes = problem.expected_modes(min(self.passes.shape))
        block = self._first_block(_block_size(modes, len(self.index)), start)
        error = before = np.inf
        stuck = 0
        while self.passes.made < limit:
            first, again = self._extend(block)
            if again is not None:
                block = again
                continue
            statistics, size = first.statistics, len(self.index)
            width = _block_size(modes, size)
            trace = float(statistics.squares @ first.multiplier**2)
            held = self.basis[: self.used], self.image[: self.used]
            bounds = bounds_from(*held, width, trace, self.noise, float32=self.passes.float32)
            found = self._decomposition(bounds, known := min(modes, self.used))
            if isinstance(problem.n_components, str):
                found = self._decomposition(bounds, known, self._tail_squares(bounds, known))
            system = spectrum_of(problem, statistics, first.multiplier, found)
            try:
                count = count_modes(problem, system)
            except MoreModesNeeded:
                # The first pass's values are too low to say how many are needed.
                modes = min(size, modes * (2 if self.used > width or self.used == size else 1))
            else:
                decisive = known if isinstance(problem.n_components, str) else count
                system = with_errors(problem, statistics, system, found.errors(block))
                error = worst_error(system, min(decisive, count + 1))
                state = partial(self._state_by_rows, first, bounds)
                subspace = Subspace(self._decomposition(bounds, self.used), bounds.beyond, state)
                if error <= problem.tol and (self.probes is not None or bounds.exhausted):
                    tail = self._tail_squares(bounds, known)
                    return first, found._replace(tail_squares=tail), subspace
                converged = (
                    bounds.truncation <= np.maximum(problem.tol * bounds.values / 4, bounds.rounding.sum())
                )[:count]
                stuck = stuck + 1 if converged.all() and error > problem.tol else 0
                if stuck > 1 or self.used == size:
                    if self.passes.float32:
                        break
                    found = self._resolve_small(first, bounds, known)
                    return first, found, subspace
            # Where one more pass should do, only the leading modes' residuals are worth multiplying.
            nearly = error * (error / before) <= 2 * problem.tol < error < before < np.inf
            width = _block_size(modes, size)
            block, before = (
                self._next_block(bounds, width, min(width, modes + 12) if nearly else width),
                error,
            )
        raise NotConverged(error, too_slow=self.passes.made >= limit)

    def _next_block(self, bounds: Bounds, width: int, count: int) -> Array:
        """Return the residuals of `count` Ritz vectors. A full basis first shrinks to its best part."""
        size = len(self.index)
        self._reserve(width)
        block = bounds.ritz[:count] @ self.image[: self.used]
        if self.used + width > len(self.basis) and len(self.basis) < size:
            keep = bounds.ritz[: max(len(self.basis) - 2 * width, 2 * width)]
            matmul_in_place(self.basis[: self.used], keep)
            matmul_in_place(self.image[: self.used], keep)
            self.used = len(keep)
        basis = self.basis[: self.used]
        subtract_product(block, block @ basis.T, basis)
        return self._new_directions(block, min(count, size - self.used))
