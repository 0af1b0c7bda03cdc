"""A lasso that is solved again and again for nearby targets, by following its piecewise linear path."""

from __future__ import annotations

import numpy as np
from scipy.linalg import cholesky, lapack, qr_delete

from streampca.errors import AccuracyError
from streampca.typing import Array


class Lasso:
    """The `b` that minimises `b @ matrix @ b / 2 - target @ b + level * |b|.sum()`, exactly.

    Any sparse vector is the solution for some target. Each solve walks from there to the target that
    is wanted, and pays only for the features that enter or leave on the way.

    Attributes:
        slack: `target - matrix @ b`, which is `level` in size where `b` is not zero, and less elsewhere.
        room: the most values that the Cholesky factor may hold between solves.
    """

    def __init__(self, matrix: Array, guess: Array, level: float, room: int) -> None:
        self.matrix, self.level, self.room = matrix, level, room
        self.active = np.flatnonzero(guess)
        self.values = guess[self.active]
        self.signs = np.sign(self.values)
        self.slack = level * np.sign(guess)
        self.factor: Array | None = None

    def _upper(self) -> Array:
        if self.factor is None:
            self.factor = np.asfortranarray(cholesky(self.matrix[np.ix_(self.active, self.active)]))
        return self.factor

    def _times(self, values: Array) -> Array:
        if 4 * len(values) < len(self.matrix):
            return np.asarray(values @ self.matrix[self.active])
        return np.asarray(self._dense(values) @ self.matrix)

    def _dense(self, values: Array) -> Array:
        dense = np.zeros(len(self.matrix))
        dense[self.active] = values
        return dense

    def _enter(self, feature: int, sign: float) -> None:
        size, column = len(self.active), self.matrix[feature, self.active]
        if size:
            column = lapack.dtrtrs(self._upper(), column, trans=1)[0]
        factor, own = np.zeros((size + 1, size + 1), order="F"), self.matrix[feature, feature]
        factor[:size, :size], factor[:size, size] = self._upper(), column
        factor[size, size] = np.sqrt(max(own - column @ column, 1e-15 * own))
        self.factor, self.active = factor, np.append(self.active, feature)
        self.values, self.signs = np.append(self.values, 0), np.append(self.signs, sign)

    def _leave(self, place: int) -> None:
        size = len(self.active)
        factor = qr_delete(np.eye(size, order="F"), self._upper(), place, which="col", check_finite=False)[1]
        self.factor = np.asfortranarray(factor[: size - 1])
        kept = np.arange(size) != place
        self.active, self.values, self.signs = self.active[kept], self.values[kept], self.signs[kept]

    def _walk(self, target: Array, level: float, count: int | None = None) -> None:
        """To this target and level, or to where the path is next about to pass `count` features."""
        barred = 0.0  # the feature (from 1, with its sign) whose last move rounding must not undo
        for _ in range(50 * len(target) + 100):
            rise, active = level - self.level, self.active
            push = target - self.slack - self._times(self.values)
            right = push[active] - rise * self.signs
            change = lapack.dpotrs(self._upper(), right)[0] if len(active) else right
            drift = push - self._times(change)
            # Only a feature that would end beyond its bound can meet it on the way.
            final = self.slack + drift
            final[active] = 0
            outside = np.flatnonzero(np.abs(final) > level * (1 + 1e-12))
            sides = np.sign(final[outside])
            inside = np.flatnonzero((self.values + change) * self.signs < 0)
            room = np.concatenate(
                [self.level - sides * self.slack[outside], (self.values * self.signs)[inside]]
            )
            speed = np.concatenate([sides * drift[outside] - rise, -(change * self.signs)[inside]])
            shares = np.maximum(room, 0) / np.maximum(speed, np.finfo(float).tiny)
            moves = np.concatenate([(outside + 1) * sides, ((active + 1) * self.signs)[inside]])
            shares[(moves == barred) & (shares < 1e-12)] = 1
            share = min(shares.min(initial=1), 1)
            self.values = self.values + share * change
            self.slack += share * drift
            self.level = level - (1 - share) * rise
            if share == 1:
                return
            barred = moves[first := int(shares.argmin())]
            if first >= len(outside):
                self._leave(inside[first - len(outside)])
                if rise > 0 and len(self.active) == count:
                    return
            elif rise < 0 and len(active) == count:
                return
            else:
                self._enter(outside[first], sides[first])
        raise AccuracyError("the lasso cannot tell nearly equal features apart: raise `ridge`")

    def solve(self, target: Array, count: int | None = None) -> Array:
        """With `count`, the level moves to the lowest at which so many features are in."""
        self._walk(target, self.level)
        if count is not None:
            largest = float(np.abs(target).max())
            if len(self.active) > count:
                self._walk(target, 2 * largest, count)
            self._walk(target, min(1e-12 * largest, self.level), count)
        return self._result(self.values)

    def solve_held(self, target: Array) -> Array:
        """With the features, signs and level as they are."""
        return self._result(lapack.dpotrs(self._upper(), target[self.active] - self.level * self.signs)[0])

    def _result(self, values: Array) -> Array:
        if len(self.active) ** 2 > self.room:
            self.factor = None
        return self._dense(values)
