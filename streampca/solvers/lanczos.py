"""The basis of a block Lanczos iteration, which is all that the randomized solver holds of a large matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from streampca.engine import Team
from streampca.linalg.blas import matmul_in_place
from streampca.solvers.solver import NotConverged
from streampca.typing import Array

_MOST_ROUNDS = 12  # of orthogonalisation; two are usual
_SHORT_VECTOR = 1 << 15  # so few float32 terms do not average their rounding away, and cost little in float64
_KEPT = 0.5  # of every direction's square: a step that keeps less magnifies the errors of the basis
_UNRESOLVED = 30  # times the precision: a Gram matrix says nothing of directions that are weaker


class RitzPairs(NamedTuple):
    """The best modes in the span of the used vectors, by falling value.

    Attributes
    ----------
    values : ndarray of shape (used,)
    vectors : ndarray of shape (used, used)
        As combinations of the used vectors, one a row.
    residuals : ndarray of shape (used, pending)
        As combinations of the pending vectors.
    """

    values: Array
    vectors: Array
    residuals: Array


class LanczosBasis:
    """Orthonormal vectors W, and the relation `W[:used] @ A == relation @ W` with a symmetric matrix A.

    The products of the vectors that are `used` lie in the span of all of them, so none is stored. The rest
    are pending: they span the residuals, and are the next to be multiplied. Each step is a sweep of a team
    of threads over tiles of columns, whose products are added in float64.

    Attributes
    ----------
    rows : ndarray of shape (capacity, size)
        W, followed by free rows into which a product is written.
    relation : ndarray of shape (used, total)
        The products, in the coordinates of W.
    restarts : int
        How many times the basis has been shrunk.
    condition : float
        The most by which a mixing of products has magnified their rounding.
    """

    def __init__(self, rows: Array, team: Team, random: np.random.Generator) -> None:
        self.rows, self.team, self.random = rows, team, random
        self.relation, self.restarts, self.condition = np.empty((0, 0)), 0, 1.0
        self._arithmetic = np.dtype(np.float64) if self.size <= _SHORT_VECTOR else rows.dtype

    @property
    def size(self) -> int:
        """The length of a vector."""
        return int(self.rows.shape[1])

    @property
    def used(self) -> int:
        """The number of vectors whose products are known."""
        return len(self.relation)

    @property
    def total(self) -> int:
        """The number of vectors."""
        return int(self.relation.shape[1])

    @property
    def pending(self) -> int:
        """The number of vectors that are yet to be multiplied."""
        return self.total - self.used

    def ritz_pairs(self) -> RitzPairs:
        """Solve the eigenproblem in the span of the used vectors."""
        small = self.relation[:, : self.used]
        values, vectors = np.linalg.eigh((small + small.T) / 2)
        vectors = np.ascontiguousarray(vectors.T[::-1])
        return RitzPairs(np.maximum(values[::-1], 0), vectors, vectors @ self.relation[:, self.used :])

    def sweep(self, function: Callable[[slice], object]) -> None:
        """Call the function on each tile of the columns."""
        self.team.map(function, self.team.tiles(self.rows.shape))

    def _multiply(self, left: Array, right: Array) -> Array:
        return left.astype(self._arithmetic, copy=False) @ right.astype(self._arithmetic, copy=False)

    def products(self, left: Array, right: Array, factors: Array | None = None) -> Array:
        """Return `(left * factors) @ right.T` in float64, for rows as long as the vectors."""

        def multiply(tile: slice) -> Array:
            part = left[:, tile] if factors is None else left[:, tile] * factors[tile].astype(left.dtype)
            return self._multiply(part, right[:, tile].T)

        return self.team.sum(multiply, self.team.tiles(self.rows.shape))

    def combination(self, weights: Array) -> Array:
        """Return `weights @ W` as a new array."""
        weights, vectors = weights.astype(self.rows.dtype), self.rows[: weights.shape[1]]
        result = np.empty((len(weights), self.size), self.rows.dtype)
        self.sweep(lambda tile: np.matmul(weights, vectors[:, tile], out=result[:, tile]))
        return result

    def fill_randomly(self, rows: Array) -> None:
        """Fill rows with independent values of mean 0 and variance 1."""

        def fill(job: tuple[Array, int]) -> None:
            row, seed = job
            np.random.default_rng(seed).random(out=row, dtype=row.dtype)
            row -= 0.5
            row *= 12**0.5

        jobs = zip(rows, self.random.integers(1 << 62, size=len(rows)), strict=True)
        self.team.map(fill, jobs)

    def move(self, start: int, count: int, to: int) -> None:
        """Copy so many rows to another place, which may overlap."""
        source, target = self.rows[start : start + count], self.rows[to : to + count]
        if start != to:
            self.sweep(lambda tile: np.copyto(target[:, tile], source[:, tile]))

    def reserve(self, capacity: int) -> None:
        """Make room for so many rows."""
        if capacity > len(self.rows):
            grown = np.empty((capacity, self.size), self.rows.dtype)
            grown[: self.total] = self.rows[: self.total]
            self.rows = grown

    def start(self, given: int, count: int) -> Array:
        """Begin afresh with `count` pending vectors: the first `given` rows, and then random ones.

        Returns the coordinates of those rows in the new vectors.
        """
        self.relation = np.empty((0, 0))
        self.fill_randomly(self.rows[given:count])
        return self._append(count)[:given]

    def perturb(self, share: float) -> None:
        """Add to each vector a random one of about this length, and begin afresh with the sums."""
        # Windows on one long vector are as good as independent ones, and far quicker to make.
        noise = np.empty((1, 2 * self.size), self.rows.dtype)
        self.fill_randomly(noise)
        noise *= share / self.size**0.5
        offsets = self.random.choice(self.size, self.total, replace=False)

        def add(number: int) -> None:
            self.rows[number] += noise[0, offsets[number] :][: self.size]

        self.team.map(add, range(self.total))
        self.start(self.total, self.total)

    def widen(self, count: int) -> None:
        """Add random vectors until `count` are pending, or there are no more directions."""
        if (extra := min(count - self.pending, self.size - self.total)) > 0:
            self.fill_randomly(self.rows[self.total : self.total + extra])
            self._append(extra)

    def extend(self, count: int, mixing: Array) -> None:
        """Take in the first `count` free rows, where `mixing @ rows` are the products of the next vectors."""
        # By symmetry, the products lie along only those used vectors whose own products lie along these.
        coupled = self.relation[:, self.used : self.used + count].any(axis=1)
        products = mixing @ self._append(count, int(coupled.argmax()) if coupled.any() else 0)
        self.relation = np.concatenate([self.relation, products])
        self.condition = max(self.condition, float(np.linalg.cond(mixing)))

    def _append(self, count: int, skipped: int = 0) -> Array:
        """Turn the first `count` free rows into pending vectors. Return those rows' coordinates in W."""
        total = self.total
        if total + count > self.size:
            given = self.rows[total : total + count].astype(np.float64)
            self.rows[total : self.size] = null_space(self.rows[:total].astype(np.float64)).T
            coordinates = given @ self.rows[: self.size].T
        else:
            coordinates = self._orthonormalize(total, count, skipped)
        self.relation = np.pad(self.relation, ((0, 0), (0, coordinates.shape[1] - total)))
        return np.asarray(coordinates)

    def _orthonormalize(self, total: int, count: int, skipped: int) -> Array:
        """Repeat block Gram-Schmidt and a whitening by the Gram matrix, until nothing is left to cancel.

        The first round leaves out the first `skipped` vectors, along which the rows hold only rounding.
        """
        rows, precision = self.rows[: total + count], float(np.finfo(self.rows.dtype).eps)
        new, tiles = rows[total:], self.team.tiles(self.rows.shape)
        coordinates = np.eye(count, total + count, total)
        gram = np.pad(self.products(new, rows[skipped:]), ((0, 0), (skipped, 0)))
        lengths = np.sqrt(gram[:, total:].diagonal())
        coordinates[lengths == 0] = 0  # or a row of zeros would lay claim to the rounding of the others
        for rounds in range(_MOST_ROUNDS):
            along, norms = gram[:, :total], np.sqrt(gram[:, total:].diagonal())
            divisors = np.where(norms > 0, norms, 1)
            strengths, directions = np.linalg.eigh(
                (gram[:, total:] - along @ along.T) / np.outer(divisors, divisors)
            )
            roots = np.sqrt(np.maximum(strengths, _UNRESOLVED * precision))
            done = strengths[0] > _KEPT and not skipped
            whitening = (directions / roots).T / divisors
            # The coordinates follow the step as it is really taken, with its factors rounded.
            step = np.concatenate([-whitening @ along, whitening], axis=1).astype(self._arithmetic)
            coordinates[:, total:] = np.linalg.solve(
                step[:, total:].T * divisors[:, None], (coordinates[:, total:] * divisors).T
            ).T
            coordinates[:, :total] -= coordinates[:, total:] @ step[:, :total]

            def take_step(tile: slice, step: Array = step[:, skipped:], measure: bool = not done) -> Array:
                new[:, tile] = self._multiply(step, rows[-step.shape[1] :, tile])
                return self._multiply(new[:, tile], rows[:, tile].T) if measure else np.zeros(())

            gram, skipped = self.team.sum(take_step, tiles), 0
            if done:
                return coordinates
            # A direction that holds only rounding may never leave the span of the rest, as where features are
            # constant. The longer it resists, the more of it is taken for rounding.
            held = np.abs(coordinates[:, total:]) * np.sqrt(gram[:, total:].diagonal())
            rounding = precision / 8 * 2**rounds * lengths[:, None]
            if (empty := (held <= rounding).all(axis=0) & (strengths < 1e-3)).any():
                for row in np.flatnonzero(empty):
                    self.fill_randomly(new[row : row + 1])
                coordinates[:, total:][:, empty], gram = 0, self.products(new, rows)
        raise NotConverged(np.inf)

    def prefer(self, residuals: Array) -> None:
        """Rotate the pending vectors so that the first ones hold the most of these combinations of them."""
        rotation = np.linalg.svd(residuals)[2].astype(self.rows.dtype)
        pending = self.rows[self.used : self.total]
        self.sweep(lambda tile: matmul_in_place(pending[:, tile], rotation))
        self.relation[:, self.used :] = np.linalg.solve(rotation.T, self.relation[:, self.used :].T).T

    def restart(self, keep: Array) -> None:
        """Shrink the used vectors to their orthonormal combinations `keep`, which are Ritz vectors."""
        used, pending, rounded = self.used, self.pending, keep.astype(self.rows.dtype)
        self.sweep(lambda tile: matmul_in_place(self.rows[:used, tile], rounded))
        self.move(used, pending, len(keep))
        relation, self.restarts = keep @ self.relation, self.restarts + 1
        self.relation = np.concatenate([relation[:, :used] @ keep.T, relation[:, used:]], axis=1)
