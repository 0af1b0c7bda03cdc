"""Bounds on what a truncation has discarded, and on how far that moves the eigenvalues that are kept.

Dropping rows D takes the positive semidefinite E = `D.T @ D` from the scatter matrix. By Weyl's inequality
no eigenvalue moves by more than the norm of E. But E is nearly orthogonal to the directions v that were
kept, so bounds on `v @ E @ v` give much smaller errors.

Those come from a Gaussian sketch `S = G @ D`, of shape (SKETCH_ROWS, p). Sketches of different rows add up.
For a v that does not depend on G, `|S @ v|**2` is `v @ E @ v` times a chi-square variable with a degree of
freedom for each row of G. The bounds divide by a low quantile of that variable.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace

import numpy as np

from streampca.linalg.blas import column_blocks
from streampca.preprocess import column_squares
from streampca.typing import Array

SKETCH_ROWS = 32
_LOW_QUANTILE = SKETCH_ROWS / 5  # the chi-square variable is under this with probability 3e-7
_TRIAL_SHARES = np.exp2(-np.arange(160) / 4)[:, None]  # of Weyl's bound


def gaussian(count: int, *content: Array) -> Array:
    """Return G for `count` rows. Seeded by their `content`, it repeats in each run and differs for others."""
    seed = [zlib.crc32(np.ascontiguousarray(part).data) for part in content]
    return np.random.default_rng(seed).standard_normal((SKETCH_ROWS, count))


def variance_bounds(images: Array) -> Array:
    """Return probable upper bounds on `v @ E @ v`, given `S @ v` as a column for each v."""
    return column_squares(images) / _LOW_QUANTILE


def norm_bound(gram: Array) -> float:
    """Return a probable upper bound on the largest eigenvalue of E, given `S @ S.T`.

    The many small eigenvalues of E raise all those of `gram` alike, so their mean is taken off.
    """
    values = np.linalg.eigvalsh(gram)
    return float((values[-1] - values).mean() * SKETCH_ROWS / (SKETCH_ROWS - 1) / _LOW_QUANTILE)


def eigenvalue_shifts(values: Array, variances: Array, norm: float, count: int) -> Array:
    """Return upper bounds on how far adding E raises each eigenvalue; beyond the first `count`, Weyl's.

    `variances` bound `v @ E @ v` for each eigenvector v, and `norm` bounds the norm of E. By the inertia of
    a Schur complement, eigenvalue i stays under m if, for some J, the sum over i <= j < J of
    `variances[j] * (1 / (m - values[j]) - 1 / (m - values[J]))` is under `1 - norm / (m - values[J])`.
    The smallest m that passes is found on a geometric grid.
    """
    shifts, trials = np.full(len(values), norm), norm * _TRIAL_SHARES
    for mode in range(min(count, len(values))):
        gaps = trials + np.append(values[mode] - values[mode:], values[mode])
        later = variances[mode:]
        sums = np.cumsum(later / gaps[:, :-1], axis=1) + (norm - np.cumsum(later)) / gaps[:, 1:]
        shifts[mode] = trials[(sums <= 1).any(axis=1)].min(initial=norm)
    return shifts


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Divide two vectors, with zero where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


@dataclass(frozen=True, eq=False)
class Discarded:
    """What is known of E, the part of a scatter matrix that truncation has dropped.

    Attributes
    ----------
    multiplier : ndarray of shape (p,)
        The scaling of the features under which the other attributes describe E.
    norm : float
        An upper bound on the largest eigenvalue of E.
    total, squares : float
        The sum of its eigenvalues, and an estimate of the sum of their squares.
    sketch : float32 ndarray of shape (SKETCH_ROWS, p), or None
        S over the root of `norm`, so that float32 holds it in any units. None where there was no room,
        which leaves only Weyl's bound.
    """

    multiplier: Array
    norm: float
    total: float
    squares: float
    sketch: Array | None = None

    def with_sketch(self, unscaled: Array) -> Discarded:
        """Attach a sketch of the discarded rows before `multiplier`. The argument is overwritten."""
        unscaled *= self.multiplier / np.sqrt(self.norm or np.inf)
        return replace(self, sketch=unscaled.astype(np.float32, copy=False))

    def scaled(self, factor: float) -> Discarded:
        """Return the description of `factor * E`."""
        return replace(
            self, norm=self.norm * factor, total=self.total * factor, squares=self.squares * factor**2
        )

    def select(self, columns: Array) -> Discarded:
        """Keep only some features. The figures for all of them remain upper bounds."""
        sketch = None if self.sketch is None else self.sketch.take(columns, axis=1)
        return replace(self, multiplier=self.multiplier[columns], sketch=sketch)

    def with_multiplier(self, multiplier: Array) -> Discarded:
        """Return the description under another scaling of the features, without the sketch."""
        used = self.multiplier > 0
        growth = divide_or_zero(multiplier, self.multiplier)[used] ** 2 if used.any() else np.ones(1)
        greatest, typical = float(growth.max()), float(growth.mean())
        return Discarded(multiplier, self.norm * greatest, self.total * typical, self.squares * typical**2)

    def sketch_factors(self, multiplier: Array) -> Array:
        """Return the factors that turn the columns of `sketch` into those of S under `multiplier`."""
        return np.asarray(divide_or_zero(multiplier, self.multiplier) * np.sqrt(self.norm))

    def merge(self, other: Discarded) -> Discarded:
        """Describe the sum of both parts, under the other's multiplier wherever that is not zero."""
        multiplier = np.where(other.multiplier > 0, other.multiplier, self.multiplier)
        ours = self.with_multiplier(multiplier)
        # Parts discarded at different times overlap as random directions would.
        squares = ours.squares + other.squares + 2 * ours.total * other.total / len(multiplier)
        merged = Discarded(multiplier, ours.norm + other.norm, ours.total + other.total, squares)
        if self.sketch is None or other.sketch is None or not merged.norm:
            return merged
        factors = [part.sketch_factors(multiplier) / np.sqrt(merged.norm) for part in (self, other)]
        sketch, gram = np.empty_like(self.sketch), np.zeros((len(self.sketch),) * 2)
        for columns, block in column_blocks([self.sketch], np.float64):
            block *= factors[0][columns]
            block += other.sketch[:, columns] * factors[1][columns]
            sketch[:, columns] = block
            gram += block @ block.T
        # The sum of the norms grows with each truncation, as if they all discarded the same direction.
        # The sketch may show a smaller norm.
        if 0 < (share := norm_bound(gram)) < 1:
            sketch /= np.sqrt(share)
            merged = replace(merged, norm=merged.norm * share)
        return replace(merged, sketch=sketch)


def merge_discarded(first: Discarded | None, second: Discarded | None) -> Discarded | None:
    """Merge two discarded parts, either of which may be absent or zero."""
    if first is None or not first.norm:
        return second
    return first if second is None or not second.norm else first.merge(second)
