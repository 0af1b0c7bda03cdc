"""A lasso that is solved again and again for nearby targets, by following its piecewise linear path."""

from __future__ import annotations

import numpy as np
from scipy.linalg import cholesky, lapack, qr_delete

from streampca.errors import AccuracyError
from streampca.typing import Array


class Lasso:
    """The exact minimiser `b` of `b @ matrix @ b / 2 - target @ b + penalty * abs(b).sum()`.

    This is the homotopy method. Any sparse vector, such as the first `guess`, is the solution for some
    target. Each solve moves the target in a straight line from there to the one that is wanted, and pays only
    for the features that enter or leave the active set on the way.

    Attributes
    ----------
    matrix : ndarray of shape (p, p)
        Positive definite.
    penalty : float
        The present weight of the 1-norm.
    active, values, signs : ndarray
        The features at which `b` is not zero, and its values and signs there.
    correlations : ndarray of shape (p,)
        `target - matrix @ b`. Their size is `penalty` for the active features, and no more for the others.
    max_cached : int
        The most values that the active set's Cholesky factor may have, if it is to be kept between solves.
    """

    def __init__(self, matrix: Array, guess: Array, penalty: float, max_cached: int) -> None:
        self.matrix, self.penalty, self.max_cached = matrix, penalty, max_cached
        self.active = np.flatnonzero(guess)
        self.values = guess[self.active]
        self.signs = np.sign(self.values)
        self.correlations = penalty * np.sign(guess)
        self._factor: Array | None = None

    def solve(self, target: Array, count: int | None = None) -> Array:
        """Return `b`. Given a `count`, the penalty becomes the lowest with so many active features."""
        self._follow_path(target, self.penalty)
        if count is not None:
            largest = float(np.abs(target).max())
            if len(self.active) > count:
                self._follow_path(target, 2 * largest, count)
            self._follow_path(target, min(1e-12 * largest, self.penalty), count)
        return self._finish(self.values)

    def solve_on_support(self, target: Array) -> Array:
        """Return `b` for the present active set, signs and penalty, whether or not they suit `target`."""
        right = target[self.active] - self.penalty * self.signs
        return self._finish(lapack.dpotrs(self._cholesky(), right)[0])

    def _follow_path(self, target: Array, penalty: float, count: int | None = None) -> None:
        """Move to this target and penalty, or stop where the active set is next about to pass `count`."""
        last_event = 0.0  # the feature that last entered or left, counted from 1 and with its sign
        for _ in range(50 * len(target) + 100):
            # The changes over all the rest of the way, were the active set to stay as it is.
            active, penalty_change = self.active, penalty - self.penalty
            target_change = target - self.correlations - self._product(self.values)
            right = target_change[active] - penalty_change * self.signs
            change = lapack.dpotrs(self._cholesky(), right)[0] if len(active) else right
            drift = target_change - self._product(change)

            # Only a feature that would end beyond its bound can meet it on the way.
            final = self.correlations + drift
            final[active] = 0
            entering = np.flatnonzero(np.abs(final) > penalty * (1 + 1e-12))
            sides = np.sign(final[entering])
            leaving = np.flatnonzero((self.values + change) * self.signs < 0)
            distances = np.concatenate(
                [self.penalty - sides * self.correlations[entering], (self.values * self.signs)[leaving]]
            )
            rates = np.concatenate(
                [sides * drift[entering] - penalty_change, -(change * self.signs)[leaving]]
            )
            shares = np.maximum(distances, 0) / np.maximum(rates, np.finfo(float).tiny)
            events = np.concatenate([(entering + 1) * sides, ((active + 1) * self.signs)[leaving]])
            shares[(events == last_event) & (shares < 1e-12)] = 1  # rounding must not undo that event

            # Go as far as the first event.
            share = min(shares.min(initial=1), 1)
            self.values = self.values + share * change
            self.correlations += share * drift
            self.penalty = penalty - (1 - share) * penalty_change
            if share == 1:
                return
            last_event = events[first := int(shares.argmin())]
            if first >= len(entering):
                self._deactivate(leaving[first - len(entering)])
                if penalty_change > 0 and len(self.active) == count:
                    return
            elif penalty_change < 0 and len(active) == count:
                return
            else:
                self._activate(entering[first], sides[first])
        raise AccuracyError("the lasso cannot tell nearly equal features apart: raise `ridge`")

    def _cholesky(self) -> Array:
        """Return the upper Cholesky factor of the active part of `matrix`."""
        if self._factor is None:
            self._factor = np.asfortranarray(cholesky(self.matrix[np.ix_(self.active, self.active)]))
        return self._factor

    def _activate(self, feature: int, sign: float) -> None:
        """Add a feature to the active set, and a column to the factor."""
        size, column = len(self.active), self.matrix[feature, self.active]
        if size:
            column = lapack.dtrtrs(self._cholesky(), column, trans=1)[0]
        factor, diagonal = np.zeros((size + 1, size + 1), order="F"), self.matrix[feature, feature]
        factor[:size, :size], factor[:size, size] = self._cholesky(), column
        factor[size, size] = np.sqrt(max(diagonal - column @ column, 1e-15 * diagonal))
        self._factor, self.active = factor, np.append(self.active, feature)
        self.values, self.signs = np.append(self.values, 0), np.append(self.signs, sign)

    def _deactivate(self, position: int) -> None:
        """Remove the feature at a position of the active set, and its column of the factor."""
        size = len(self.active)
        _, factor = qr_delete(
            np.eye(size, order="F"), self._cholesky(), position, which="col", check_finite=False
        )
        self._factor = np.asfortranarray(factor[: size - 1])
        kept = np.arange(size) != position
        self.active, self.values, self.signs = self.active[kept], self.values[kept], self.signs[kept]

    def _product(self, values: Array) -> Array:
        """Multiply `matrix` by a vector that has these values on the active set."""
        if 4 * len(values) < len(self.matrix):  # for more rows, copying them costs more than it saves
            return np.asarray(values @ self.matrix[self.active])
        return np.asarray(self._dense(values) @ self.matrix)

    def _dense(self, values: Array) -> Array:
        dense = np.zeros(len(self.matrix))
        dense[self.active] = values
        return dense

    def _finish(self, values: Array) -> Array:
        """End a solve: drop a factor that is too large to keep, and return the values as a dense vector."""
        if len(self.active) ** 2 > self.max_cached:
            self._factor = None
        return self._dense(values)
