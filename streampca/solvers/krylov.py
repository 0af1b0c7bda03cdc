"""Randomized block Krylov iteration that stops on a two-sided bound."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.lapack import subtract_product
from streampca.moments import (
    Decomposition,
    LowRankFactor,
    ProductAndRows,
    RayleighRitz,
    RFactor,
    ScatterProduct,
)
from streampca.moments.accumulator import matmul_in_place, orthonormalize
from streampca.moments.statistics import A
from streampca.selection import MoreModesNeeded
from streampca.solvers.bounds import Bounds, bounds_from
from streampca.solvers.costs import USABLE, block_size, enough_memory
from streampca.solvers.sides import Gathered, Passes
from streampca.solvers.spectrum import count_modes, spectrum_of, with_errors, worst_error
from streampca.typing import Array

_PROBES = 8  # random vectors that estimate the sum of the squared eigenvalues that are not found
_GLANCE_SHARE = 20  # each of the first looks reads one strip in this many
_GLANCES = (1, 9, 5)  # the strip at which each of them starts
_KEPT_RANDOM = 4


class NotConverged(Exception):
    """Raised with the error at which the iteration gave up."""


def _narrowed(vectors: Array, known: Array, axis: Array) -> Array:
    """`vectors` run over `known`, which holds `axis` unless the data has gaps that the pass will report."""
    if len(known) == len(axis):
        return vectors
    return vectors.take(np.searchsorted(known, axis), axis=1, mode="clip")


def _product(kind: Callable[[Array], A], vectors: Array, known: Array, axis: Array) -> A:
    return kind(_narrowed(vectors, known, axis))


def _restriction(vectors: Array, multiplier: Array) -> RayleighRitz:
    return RayleighRitz(vectors, multiplier, RFactor.empty(len(vectors)))


class Krylov:
    """Attributes:
    state: what the first pass by rows has kept for a stream: all the residuals, or their sketch.
    """

    def __init__(self, passes: Passes) -> None:
        self.passes, self.problem = passes, passes.reader.problem
        self.random = np.random.default_rng(self.problem.seed)
        self.axis = np.arange(passes.shape[passes.by_rows])
        self.pending = np.ones(len(self.axis))
        self.basis = self.image = np.empty((0, 0))
        self.gathered: Gathered[Any] | None = None
        self.used = 0
        self.noise = 0.0
        self.probes: tuple[Array, Array] | None = None
        self.state: LowRankFactor | Array | None = None

    def _gather(self, operand: Array) -> Gathered[Any]:
        """The first pass. By columns, a last pass makes the state instead."""
        passes = self.passes
        gathered: Gathered[Any]
        if passes.by_rows and passes.keeps_residuals(passes.shape[0], len(self.axis)):
            gathered = passes.gather(partial(_product, ProductAndRows.of, operand, self.axis), double=True)
            both = gathered.statistics.residuals
            gathered.statistics.residuals, self.state = both.product, both.rows
        elif passes.by_rows and passes.plan.sketch:
            gathered = passes.gather(partial(_product, ScatterProduct.sketching, operand, self.axis))
            self.state = gathered.statistics.residuals.sketch.copy()
        else:
            gathered = passes.gather(partial(_product, ScatterProduct.of, operand, self.axis))
        return gathered

    def _apply(self, vectors: Array, part: slice | None = None) -> tuple[Gathered[Any], Array, Array] | None:
        """One pass: the vectors as they stand under the mask and scale that it found, and their image."""
        unit = self.pending.max() or 1.0
        operand = vectors * (self.pending / unit)
        if (gathered := self.gathered) is not None:
            product = self.passes.multiply(gathered, operand)
        else:
            start = partial(_product, ScatterProduct.of, operand, self.axis)
            gathered = self._gather(operand) if part is None else self.passes.glance(start, part)
            if gathered is None:
                return None
            product, gathered.statistics.residuals = gathered.statistics.residuals, None
            self.gathered = gathered if part is None else None
            operand = _narrowed(operand, self.axis, gathered.axis)
        pending = gathered.pending
        if not np.isfinite(product.image).all():
            raise NotConverged(np.inf)
        if len(gathered.axis) != len(self.axis) or not np.allclose(pending, self.pending, rtol=1e-15, atol=0):
            vectors = operand * np.divide(unit, pending, out=np.zeros(len(pending)), where=pending > 0)
        twice = np.vecdot(operand, product.image)
        if part is None and product.energy.any():
            large = product.energy > 1e-4 * product.energy.max()
            self.noise = max(self.noise, float(np.abs(twice[large] / product.energy[large] - 1).max()))
        self.axis, self.pending = gathered.axis, pending
        return gathered, vectors, np.multiply(product.image, pending * unit, out=product.image)

    def _fresh(self, vectors: Array, count: int) -> Array:
        """`count` orthonormal directions outside the basis: those of `vectors`, then random ones."""
        size = len(self.axis)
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
        """The given modes, or what power steps on a few strips make of random vectors.

        Some stay random, or a mode that lives only in other strips could never be found.
        """
        if start is not None:
            return self._fresh(np.nan_to_num(start), count)
        vectors: Array = self.random.standard_normal((count, len(self.axis))) / np.sqrt(len(self.axis))
        strips = len(self.passes.tiling.strips)
        for first in _GLANCES[: strips // 5] if strips > max(_GLANCES) else ():
            if (applied := self._apply(vectors, slice(first, None, _GLANCE_SHARE))) is not None:
                vectors = self._fresh(applied[2][: count - _KEPT_RANDOM], min(count, len(self.axis)))
        return vectors

    def _extend(self, block: Array) -> tuple[Gathered[Any], Array | None]:
        """One pass. Returns also a block to start again from, if what was learnt spoilt this one."""
        probing = self.probes is None and self.passes.made > 0
        count = len(block)
        if probing:
            block = np.concatenate([block, self.random.standard_normal((_PROBES, block.shape[1]))])
        applied = self._apply(block)
        assert applied is not None
        gathered, vectors, image = applied
        if probing:
            self.probes = vectors[count:].copy(), image[count:].copy()
        vectors, image = vectors[:count], image[:count]
        if not self.used:
            strengths, directions = np.linalg.eigh(vectors @ vectors.T)
            if not strengths[0] > 1e-2 * strengths[-1]:
                return gathered, self._fresh(image, min(count, len(self.axis)))
            mixing = (directions / np.sqrt(strengths)).T
            vectors, image = matmul_in_place(vectors, mixing), matmul_in_place(image, mixing)
        self._reserve(count)
        self.basis[self.used : self.used + count], self.image[self.used : self.used + count] = vectors, image
        self.used += count
        return gathered, None

    def _reserve(self, count: int) -> None:
        size = len(self.axis)
        capacity = min(size, self.passes.plan.basis_blocks * count)
        if capacity <= len(self.basis):
            return
        needed = 8 * size * (2 * capacity + 8 * count) / USABLE
        if self.used and needed > self.passes.executor.own_memory:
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

    def sketch_beyond(self, bounds: Bounds, rows: Array) -> Array | None:
        """An unscaled sketch of what the leading Nystrom modes lack, which `rows` are, unscaled too.

        They are the data's projection on some orthonormal scores, so it is the data's sketch less theirs,
        which takes its place.
        """
        if not isinstance(self.state, np.ndarray):
            return None
        sketch, count = self.state, len(rows)
        weights = bounds.weights[:count] * np.sqrt(bounds.values[:count, None] + bounds.shift)
        subtract_product(sketch, (sketch * self.pending) @ self.basis[: self.used].T @ weights.T, rows)
        return sketch

    def _tail_squares(self, bounds: Bounds, known: int) -> float:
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

    def _resolve_small(self, gathered: Gathered[Any], bounds: Bounds, known: int) -> Decomposition:
        """One more pass that squares nothing, which certifies modes too small for the products."""
        # Small modes' vectors are noise, which would take the place of the true ones in the span.
        vectors = orthonormalize(bounds.ritz @ self.image[: self.used])
        state = self.passes.again(gathered, partial(_restriction, vectors, gathered.pending))
        inside = state.inside.decompose(np.ones(len(vectors)), precise=True)
        errors = (inside.errors(vectors) + state.outside)[:known]
        return Decomposition(
            inside.values[:known], lambda count: inside.vectors(count) @ vectors, lambda _: errors, 0.0
        )

    def run(
        self, limit: int, start: Array | None
    ) -> tuple[Gathered[Any], Decomposition, Decomposition, Bounds]:
        """Iterate for at most `limit` passes.

        Returns:
            The first pass, the known modes, all the modes of the basis, and their bounds.
        """
        problem = self.problem
        modes = problem.expected_modes(min(self.passes.shape))
        block = self._first_block(block_size(modes, len(self.axis)), start)
        error = before = np.inf
        stuck = 0
        while self.passes.made < limit:
            gathered, again = self._extend(block)
            if again is not None:
                block = again
                continue
            statistics, size = gathered.statistics, len(self.axis)
            width = block_size(modes, size)
            trace = float(statistics.squares @ gathered.multiplier**2)
            held = self.basis[: self.used], self.image[: self.used]
            bounds = bounds_from(*held, width, trace, self.noise, float32=self.passes.plan.float32)
            found = self._decomposition(bounds, known := min(modes, self.used))
            if isinstance(problem.n_components, str):
                found = self._decomposition(bounds, known, self._tail_squares(bounds, known))
            system = spectrum_of(problem, statistics, gathered.multiplier, found)
            try:
                count = count_modes(problem, system)
            except MoreModesNeeded:
                # The first pass's values are too low to say how many are needed.
                modes = min(size, modes * (2 if self.used > width or self.used == size else 1))
            else:
                decisive = known if isinstance(problem.n_components, str) else count
                system = with_errors(problem, statistics, system, found.errors(block))
                error = worst_error(system, min(decisive, count + 1))
                everything = self._decomposition(bounds, self.used)
                if error <= problem.tol and (self.probes is not None or bounds.exhausted):
                    tail = self._tail_squares(bounds, known)
                    return gathered, found._replace(tail_squares=tail), everything, bounds
                settled = (
                    bounds.truncation <= np.maximum(problem.tol * bounds.values / 4, bounds.rounding.sum())
                )[:count]
                stuck = stuck + 1 if settled.all() and error > problem.tol else 0
                if stuck > 1 or self.used == size:
                    if self.passes.plan.float32:
                        break
                    found = self._resolve_small(gathered, bounds, known)
                    return gathered, found, everything, bounds
            # Where one more pass should do, only the leading modes' residuals are worth multiplying.
            nearly = error * (error / before) <= 2 * problem.tol < error < before < np.inf
            width = block_size(modes, size)
            block, before = (
                self._next_block(bounds, width, min(width, modes + 12) if nearly else width),
                error,
            )
        raise NotConverged(error)

    def _next_block(self, bounds: Bounds, width: int, count: int) -> Array:
        """The residuals of `count` Ritz vectors. A full basis first shrinks to its best part."""
        size = len(self.axis)
        self._reserve(width)
        block = bounds.ritz[:count] @ self.image[: self.used]
        if self.used + width > len(self.basis) and len(self.basis) < size:
            keep = bounds.ritz[: max(len(self.basis) - 2 * width, 2 * width)]
            matmul_in_place(self.basis[: self.used], keep)
            matmul_in_place(self.image[: self.used], keep)
            self.used = len(keep)
        basis = self.basis[: self.used]
        subtract_product(block, block @ basis.T, basis)
        return self._fresh(block, min(count, size - self.used))
