"""Zou, Hastie and Tibshirani's alternation between sparse loadings and orthonormal axes.

Each step regresses the scores along the axes on the features, with a penalty that makes the loadings sparse.
It then takes the orthonormal axes that suit those loadings best. Both halves need only products with the
covariance. Axes and loadings are arrays of shape (k, p), and their *images* are their products with it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from streampca.errors import AccuracyError, InputError
from streampca.linalg.eigen import svd
from streampca.models.sparse.lasso import Lasso
from streampca.typing import Array

Operator: TypeAlias = Callable[[Array], Array]

_TOL_MARGIN = 100  # the last step is this many times under `tol`, as the steps that would follow add up
_SELECTION_STEPS = 200  # the most steps that retune the penalties; R's elasticnet takes as many in all
_ROUNDING_GRID = 2.0**-10  # as a share of the last step


@dataclass(frozen=True, eq=False)
class Sparsity:
    """The checked options of sparse PCA.

    Attributes
    ----------
    amounts : ndarray of shape (k,)
        Each mode's penalty, or its number of nonzero loadings.
    by_count : bool
        Whether `amounts` are numbers of loadings, to which the penalties are retuned at each step.
    ridge : float or None
        None leaves it to the shape and the scale of the data, and lets `ascent` improve on the result.
    tol : float
        The error aimed at in each loading.
    max_iter : int
        The most steps.
    """

    amounts: Array
    by_count: bool
    ridge: float | None
    tol: float
    max_iter: int

    @property
    def n_modes(self) -> int:
        return len(self.amounts)

    def not_converged(self) -> AccuracyError:
        """Return the error to raise when the steps run out."""
        return AccuracyError(
            f"the sparse loadings have not converged to tol={self.tol:g} in max_iter={self.max_iter} steps: "
            "raise `max_iter` or `tol`, or ask for fewer modes"
        )


def largest(sizes: Array, count: int) -> tuple[Array, float]:
    """Return the positions of the `count` largest sizes, and the largest of the rest."""
    n_zeros = len(sizes) - count
    threshold = np.partition(sizes, n_zeros - 1)[n_zeros - 1] if n_zeros > 0 else 0.0
    # Copies of a feature may tie for the last place, and the first ones take it.
    tied = np.flatnonzero(sizes == threshold)
    return np.concatenate([np.flatnonzero(sizes > threshold), tied])[:count], float(threshold)


class Thresholding:
    """The regression step by soft thresholding, which is the elastic net's limit as the ridge grows."""

    name = "thresholding"

    def __init__(self, sparsity: Sparsity) -> None:
        self.sparsity = sparsity
        self.thresholds = sparsity.amounts / 2
        self.signs: Array = np.empty((0, 0))

    def __call__(self, images: Array) -> Array:
        """Return the loadings, given the images of the axes."""
        if not self.sparsity.by_count:
            return np.asarray(images - np.clip(images, -self.thresholds[:, None], self.thresholds[:, None]))
        self.signs = np.zeros(images.shape)
        for mode, (image, count) in enumerate(zip(images, self.sparsity.amounts, strict=True)):
            selected, threshold = largest(np.abs(image), count)
            self.thresholds[mode] = threshold * (1 - 1e-9)
            self.signs[mode, selected] = np.sign(image[selected])
        return self.with_fixed_support()(images)

    def with_fixed_support(self) -> Operator:
        """Return the step with the features, signs and thresholds of the last call."""
        support, shifts = np.abs(self.signs), self.signs * self.thresholds[:, None]
        return lambda images: images * support - shifts


class ElasticNet:
    """The regression step as a lasso for each mode. `matrix` is the covariance plus the ridge."""

    name = "elastic net"

    def __init__(self, matrix: Array, sparsity: Sparsity) -> None:
        self.matrix, self.sparsity = matrix, sparsity
        self.lassos: list[Lasso] = []

    def __call__(self, images: Array) -> Array:
        """Return the loadings, given the images of the axes."""
        self.lassos = self.lassos or self._warm_starts(images)
        counts = self.sparsity.amounts.tolist() if self.sparsity.by_count else [None] * len(images)
        return np.array(list(map(Lasso.solve, self.lassos, images, counts)))

    def with_fixed_support(self) -> Operator:
        """Return the step with the features, signs and penalties of the last call."""
        return lambda images: np.array(list(map(Lasso.solve_on_support, self.lassos, images)))

    def _warm_starts(self, images: Array) -> list[Lasso]:
        """Start each lasso from soft thresholding. Their factors together are no larger than `matrix`."""
        thresholding, lengths = Thresholding(self.sparsity), np.linalg.norm(images, axis=1)
        guesses = thresholding(images) / lengths[:, None]
        penalties = np.maximum(thresholding.thresholds, 1e-14 * lengths)
        return [
            Lasso(self.matrix, guess, penalty, max_cached=self.matrix.size // len(images))
            for guess, penalty in zip(guesses, penalties, strict=True)
        ]


class SparseModes(NamedTuple):
    """Orthonormal axes, their sparse loadings of unit length, and the steps that led to them."""

    axes: Array
    loadings: Array
    steps: int


def alternate(
    covariance: Operator, regress: Thresholding | ElasticNet, axes: Array, *, select: bool = True
) -> SparseModes:
    """Alternate from `axes` to a fixed point. `covariance` returns the images of rows.

    Penalties that are retuned to a count at each step lower no objective, and may cycle for ever. So they are
    retuned only in the first steps, which select the features. `select=False` skips those, and keeps the
    features that `regress` last selected.
    """
    sparsity = regress.sparsity
    tol, remaining = sparsity.tol, sparsity.max_iter
    if sparsity.by_count and select:
        limit = min(remaining, _SELECTION_STEPS)
        modes, converged = _iterate(covariance, regress, axes, tol, limit, retuning=True)
        if converged:
            return modes
        axes, remaining = modes.axes, remaining - limit
    fixed = regress.with_fixed_support() if sparsity.by_count else regress
    modes, converged = _iterate(covariance, fixed, axes, tol, remaining, retuning=False)
    if not converged:
        raise sparsity.not_converged()
    return modes._replace(steps=modes.steps + sparsity.max_iter - remaining)


def _iterate(
    covariance: Operator, regress: Operator, axes: Array, tol: float, limit: int, *, retuning: bool
) -> tuple[SparseModes, bool]:
    """Take at most `limit` steps. Return the modes, and whether they have converged.

    Only the penalty rotates the axes within their span, so plain steps are very short. Unless `regress` is
    `retuning`, they get Nesterov's momentum, which is restarted whenever a step opposes it.
    """
    extrapolated, since_restart = axes, 0
    last_loadings = np.zeros(axes.shape)
    for steps in range(1, limit + 1):
        images = covariance(extrapolated)
        loadings = regress(images)
        lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
        if not lengths.all():
            mode = int(lengths.argmin())
            raise InputError(
                f"the penalty leaves mode {mode + 1} with no loading: give it well under "
                f"{2 * np.abs(images[mode]).max():.3g}, or set `n_nonzero` instead"
            )
        loadings /= lengths
        change = float(np.abs(loadings - last_loadings).max())
        scaled = _quantized(loadings, lengths, change) if retuning else loadings * lengths
        new_axes = _nearest_orthonormal(covariance(scaled))
        step, velocity = new_axes - extrapolated, new_axes - axes
        if max(np.abs(step).max(), change) <= tol / _TOL_MARGIN:
            return SparseModes(new_axes, loadings, steps), True
        since_restart = since_restart + 1 if not retuning and np.vdot(step, velocity) > 0 else 0
        extrapolated = new_axes + max(since_restart - 1, 0) / (since_restart + 2) * velocity
        axes, last_loadings = new_axes, loadings
    return SparseModes(axes, last_loadings, limit), False


def _nearest_orthonormal(rows: Array) -> Array:
    """Return the orthonormal factor of the polar decomposition of `rows`."""
    gram = rows @ rows.T
    lengths = np.sqrt(gram.diagonal())
    values, vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
    if values[0] > 1e-3:
        # Rows that are far from parallel lose no digits to their Gram matrix, which is much quicker.
        left, _, right = svd(lengths[:, None] * vectors * np.sqrt(values))
        return np.asarray(left @ right @ (vectors / np.sqrt(values)).T / lengths @ rows)
    left, _, right = svd(rows.T)
    return np.asarray(right.T @ left.T)


def _quantized(loadings: Array, lengths: Array, change: float) -> Array:
    """Scale unit loadings to their relative lengths, and round them to a small share of the last `change`.

    Retuning can be chaotic, and would magnify rounding errors until chunks or threads decided which features
    are selected. The grid removes those errors at each step, and shrinks as the steps converge.
    """
    shares = lengths / lengths.max()
    grid = np.ldexp(_ROUNDING_GRID, np.frexp(shares * max(change, 1e-16))[1])
    return np.asarray(np.rint(loadings * (shares / grid)) * grid)


def adjusted_variances(loadings: Array, images: Array) -> Array:
    """Return the variance of each mode's scores once those of the earlier modes are regressed out."""
    values, vectors = np.linalg.eigh(loadings @ images.T)
    return np.asarray(np.linalg.qr((vectors * np.sqrt(np.maximum(values, 0))).T).R.diagonal() ** 2)
