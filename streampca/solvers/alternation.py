"""Zou, Hastie and Tibshirani's alternation between sparse loadings and orthonormal axes. Modes are rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import AccuracyError, InputError
from streampca.updaters.lasso import Lasso

MARGIN = 100  # the last step is this much under `tol`, as the steps that would follow add up


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Each mode's penalty, or else its count of loadings. A `ridge` of None follows from the data."""

    penalty: Array | None
    counts: Array | None
    ridge: float | None
    tol: float
    max_iter: int

    @property
    def n_modes(self) -> int:
        return len(self.penalty if self.counts is None else self.counts)  # type: ignore[arg-type]

    def thresholds(self, images: Array) -> Array:
        """For each mode, what is taken off the size of every entry."""
        if self.counts is None:
            assert self.penalty is not None
            return self.penalty / 2
        places = zip(np.abs(images), images.shape[1] - 1 - self.counts, strict=True)
        return np.array([np.partition(sizes, at)[at] if at >= 0 else 0.0 for sizes, at in places])

    def shrunk(self, images: Array) -> Array:
        """Soft thresholding: the elastic net's limit as the ridge grows."""
        levels = self.thresholds(images)[:, None]
        shrunk = images - np.clip(images, -levels, levels)
        for mode in np.flatnonzero(~shrunk.any(axis=1)) if self.counts is not None else ():
            # Copies of a feature tie for the last place, and the first ones take it.
            tied = np.flatnonzero(np.abs(images[mode]) == levels[mode])[: self.counts[mode]]  # type: ignore[index]
            shrunk[mode, tied] = images[mode, tied]
        return np.asarray(shrunk)


class ElasticNet:
    """Each mode's regression of its scores on the features. `matrix` has the ridge on its diagonal."""

    def __init__(self, matrix: Array, sparsity: Sparsity) -> None:
        self.matrix, self.sparsity = matrix, sparsity
        self.lassos: list[Lasso] = []

    def __call__(self, images: Array) -> Array:
        sparsity, matrix = self.sparsity, self.matrix
        if not self.lassos:
            sizes = np.abs(images).max(axis=1)
            levels = np.maximum(sparsity.thresholds(images), 1e-12 * sizes)
            guesses = sparsity.shrunk(images) / np.linalg.norm(images, axis=1, keepdims=True)
            room = matrix.size // len(images)
            self.lassos = [Lasso(matrix, *start, room) for start in zip(guesses, levels, strict=True)]
        counts = [None] * len(images) if sparsity.counts is None else sparsity.counts.tolist()
        return np.array(
            [lasso.solve(*task) for lasso, *task in zip(self.lassos, images, counts, strict=True)]
        )


class Alternated(NamedTuple):
    axes: Array
    loadings: Array


def _nearest_orthonormal(rows: Array) -> Array:
    left, _, right = np.linalg.svd(rows.T, full_matrices=False)
    return np.asarray(right.T @ left.T)


def alternate(
    covary: Callable[[Array], Array], regress: Callable[[Array], Array], axes: Array, sparsity: Sparsity
) -> Alternated:
    """Unit-length loadings at a fixed point.

    Only the penalty turns the axes within their span, so plain steps creep. Momentum carries them along,
    and is dropped whenever a step opposes it.

    Args:
        covary: multiplies rows by the covariance.
        regress: gives the sparse loadings for axes that were multiplied so.
    """
    ahead, streak = axes, 0
    earlier = np.zeros(axes.shape)
    for _ in range(1, sparsity.max_iter + 1):
        images = covary(ahead)
        loadings = regress(images)
        lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
        if not lengths.all():
            mode = int(lengths.argmin())
            raise InputError(
                f"the penalty leaves mode {mode + 1} with no loading: give it well under "
                f"{2 * np.abs(images[mode]).max():.3g}, or set `n_nonzero` instead"
            )
        following = _nearest_orthonormal(covary(loadings))
        loadings /= lengths
        step, travel = following - ahead, following - axes
        if max(np.abs(step).max(), np.abs(loadings - earlier).max()) <= sparsity.tol / MARGIN:
            return Alternated(following, loadings)
        streak = streak + 1 if np.vdot(step, travel) > 0 else 0
        ahead = following + max(streak - 1, 0) / (streak + 2) * travel
        axes, earlier = following, loadings
    raise not_converged(sparsity)


def not_converged(sparsity: Sparsity) -> AccuracyError:
    return AccuracyError(
        f"the sparse loadings have not converged to tol={sparsity.tol:g} in max_iter={sparsity.max_iter} steps: "
        "raise `max_iter` or `tol`, or ask for fewer modes"
    )


def adjusted_variances(loadings: Array, images: Array) -> Array:
    """The variance of each mode's scores once those of the earlier modes are regressed out."""
    values, vectors = np.linalg.eigh(loadings @ images.T)
    return np.asarray(np.linalg.qr((vectors * np.sqrt(np.maximum(values, 0))).T, mode="r").diagonal() ** 2)
