"""Zou, Hastie and Tibshirani's alternation between sparse loadings and orthonormal axes. Modes are rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from streampca.errors import AccuracyError, InputError
from streampca.linalg.eigen import svd
from streampca.models.sparse.lasso import Lasso
from streampca.typing import Array

Map: TypeAlias = Callable[[Array], Array]

_MARGIN = 100  # the last step is this much under `tol`, as the steps that would follow add up
_CHOOSING_STEPS = 200  # as many as elasticnet takes in all
_GRID = 2.0**-10  # of a step's size


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Attributes:
    amounts: each mode's penalty, or if `counted` its number of loadings.
    ridge: None where it follows from the data.
    """

    amounts: Array
    counted: bool
    ridge: float | None
    tol: float
    max_iter: int

    def not_converged(self) -> AccuracyError:
        return AccuracyError(
            f"the sparse loadings have not converged to tol={self.tol:g} in max_iter={self.max_iter} steps: "
            "raise `max_iter` or `tol`, or ask for fewer modes"
        )


class Thresholding:
    """The elastic net's limit as the ridge grows. It maps axes, times the covariance, to loadings."""

    def __init__(self, sparsity: Sparsity) -> None:
        self.sparsity = sparsity
        self.levels = sparsity.amounts / 2
        self.signs: Array = np.empty((0, 0))

    def __call__(self, images: Array) -> Array:
        sparsity = self.sparsity
        if not sparsity.counted:
            return np.asarray(images - np.clip(images, -self.levels[:, None], self.levels[:, None]))
        self.signs = np.zeros(images.shape)
        for mode, (image, count) in enumerate(zip(images, sparsity.amounts, strict=True)):
            sizes, rest = np.abs(image), len(image) - count
            level = np.partition(sizes, rest - 1)[rest - 1] if rest > 0 else 0.0
            # Copies of a feature may tie for the last place, and the first ones take it.
            tied = np.flatnonzero(sizes == level)
            chosen = np.concatenate([np.flatnonzero(sizes > level), tied])[:count]
            self.levels[mode], self.signs[mode, chosen] = level * (1 - 1e-9), np.sign(image[chosen])
        return self.held()(images)

    def held(self) -> Map:
        """With the features, signs and levels of the last call."""
        kept, shifts = np.abs(self.signs), self.signs * self.levels[:, None]
        return lambda images: images * kept - shifts


class ElasticNet:
    """Each mode's regression of its scores on the features. `matrix` has the ridge on its diagonal."""

    def __init__(self, matrix: Array, sparsity: Sparsity) -> None:
        self.matrix, self.sparsity = matrix, sparsity
        self.lassos: list[Lasso] = []

    def __call__(self, images: Array) -> Array:
        sparsity, matrix = self.sparsity, self.matrix
        if not self.lassos:
            rough, lengths = Thresholding(sparsity), np.linalg.norm(images, axis=1)
            starts = zip(
                rough(images) / lengths[:, None], np.maximum(rough.levels, 1e-14 * lengths), strict=True
            )
            self.lassos = [Lasso(matrix, guess, level, matrix.size // len(images)) for guess, level in starts]
        counts = sparsity.amounts.tolist() if sparsity.counted else [None] * len(images)
        return np.array(list(map(Lasso.solve, self.lassos, images, counts)))

    def held(self) -> Map:
        """With the features, signs and levels of the last call."""
        return lambda images: np.array(list(map(Lasso.solve_held, self.lassos, images)))


class Modes(NamedTuple):
    axes: Array
    loadings: Array
    steps: int


def _nearest_orthonormal(rows: Array) -> Array:
    overlap = rows @ rows.T
    lengths = np.sqrt(overlap.diagonal())
    values, vectors = np.linalg.eigh(overlap / lengths / lengths[:, None])
    if values[0] > 1e-3:
        # Rows that are far from parallel lose no digits to their cross-product, which is much quicker.
        left, _, right = svd(lengths[:, None] * vectors * np.sqrt(values))
        return np.asarray(left @ right @ (vectors / np.sqrt(values)).T / lengths @ rows)
    left, _, right = svd(rows.T)
    return np.asarray(right.T @ left.T)


def _snapped(loadings: Array, lengths: Array, change: float) -> Array:
    """Unit loadings at their relative lengths, on a grid that is much finer than the last `change`.

    Retuning can be chaotic, and would magnify rounding until chunks or threads decided the features.
    The grid wipes rounding out at each step, and shrinks as the steps converge.
    """
    shares = lengths / lengths.max()
    grid = np.ldexp(_GRID, np.frexp(shares * max(change, 1e-16))[1])
    return np.asarray(np.rint(loadings * (shares / grid)) * grid)


def _steps(
    covary: Map, regress: Map, axes: Array, tol: float, limit: int, *, momentum: bool
) -> tuple[Modes, bool]:
    """The modes, and whether they have converged.

    Only the penalty turns the axes within their span, so plain steps creep. Momentum carries them along,
    and is dropped whenever a step opposes it.
    """
    ahead, streak = axes, 0
    earlier = np.zeros(axes.shape)
    for steps in range(1, limit + 1):
        images = covary(ahead)
        loadings = regress(images)
        lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
        if not lengths.all():
            mode = int(lengths.argmin())
            raise InputError(
                f"the penalty leaves mode {mode + 1} with no loading: give it well under "
                f"{2 * np.abs(images[mode]).max():.3g}, or set `n_nonzero` instead"
            )
        loadings /= lengths
        change = float(np.abs(loadings - earlier).max())
        scaled = loadings * lengths if momentum else _snapped(loadings, lengths, change)
        following = _nearest_orthonormal(covary(scaled))
        step, travel = following - ahead, following - axes
        if max(np.abs(step).max(), change) <= tol / _MARGIN:
            return Modes(following, loadings, steps), True
        streak = streak + 1 if momentum and np.vdot(step, travel) > 0 else 0
        ahead = following + max(streak - 1, 0) / (streak + 2) * travel
        axes, earlier = following, loadings
    return Modes(axes, earlier, limit), False


def alternate(covary: Map, regress: Thresholding | ElasticNet, axes: Array, *, choose: bool = True) -> Modes:
    """Unit-length loadings at a fixed point. `covary` multiplies rows by the covariance.

    A penalty that is retuned to a count at each step lowers no objective, and may cycle for ever. So it is
    retuned only while the features are chosen, which `choose=False` leaves as `regress` last had them.
    """
    sparsity = regress.sparsity
    tol, limit = sparsity.tol, sparsity.max_iter
    if sparsity.counted and choose:
        modes, done = _steps(covary, regress, axes, tol, min(limit, _CHOOSING_STEPS), momentum=False)
        if done:
            return modes
        axes, limit = modes.axes, limit - _CHOOSING_STEPS
    modes, done = _steps(
        covary, regress.held() if sparsity.counted else regress, axes, tol, limit, momentum=True
    )
    if not done:
        raise sparsity.not_converged()
    return modes._replace(steps=modes.steps + sparsity.max_iter - limit)


def adjusted_variances(loadings: Array, images: Array) -> Array:
    """The variance of each mode's scores once those of the earlier modes are regressed out."""
    values, vectors = np.linalg.eigh(loadings @ images.T)
    return np.asarray(np.linalg.qr((vectors * np.sqrt(np.maximum(values, 0))).T).R.diagonal() ** 2)
