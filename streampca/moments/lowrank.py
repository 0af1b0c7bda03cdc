"""The incremental SVD: rows that stand in for all the rows, exactly until some are discarded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from streampca.moments.accumulator import (
    SINGLE_EPSILON,
    Decomposition,
    orthonormalize,
    singular_decomposition,
    symmetric_decomposition,
)
from streampca.moments.leakage import shifts
from streampca.moments.sketch import gaussian, norm_bound, variance_bounds
from streampca.typing import Array

_PANEL = 1 << 19  # values scaled at a time
_RESOLVED = 1e-12  # of the largest variance; a Gram matrix gives weaker modes no reliable direction
SINGLE_ROUNDING = 2 * SINGLE_EPSILON  # the `rounding` of rows that were computed in float32


def _panels(parts: list[Array], dtype: type[np.floating]) -> Iterator[tuple[slice, Array]]:
    """Runs of columns of the stacked parts, in one buffer that stays in the cache."""
    count, size = sum(map(len, parts)), parts[0].shape[1]
    step = max(256, min(count, 1024), _PANEL // count)
    buffer = np.empty(count * min(step, size), dtype)
    for start in range(0, size, step):
        columns = slice(start, min(start + step, size))
        panel = buffer[: count * (columns.stop - start)].reshape(count, -1)
        yield columns, np.concatenate([part[:, columns] for part in parts], out=panel)


def _ratios(new: Array, old: Array) -> Array:
    return np.divide(new, old, out=np.zeros(len(new)), where=old > 0)


def relative_rounding(errors: Array, values: Array) -> float:
    """The `rounding` of a `LowRank` that covers these errors in these eigenvalues."""
    return float(_ratios(errors, np.sqrt(values.max()) * np.sqrt(values)).max())


@dataclass(frozen=True, eq=False)
class Discarded:
    """What is known of the positive semidefinite part that some rows' cross-product lacks.

    Attributes:
        multiplier: of the features, under which the rest is measured.
        norm: an upper bound on its largest eigenvalue.
        total, squares: the sum of its eigenvalues, and an estimate of the sum of their squares.
        sketch: a Gaussian sketch of it, over the root of `norm`, so that float32 holds it in any units.
            None where there was no room, which leaves only Weyl's bound.
    """

    multiplier: Array
    norm: float
    total: float
    squares: float
    sketch: Array | None = None

    def with_sketch(self, unscaled: Array) -> Discarded:
        """`unscaled` is a sketch of the discarded rows, and is overwritten."""
        unscaled *= self.multiplier / np.sqrt(self.norm or np.inf)
        return replace(self, sketch=unscaled.astype(np.float32, copy=False))

    def scaled(self, factor: float) -> Discarded:
        """With every eigenvalue multiplied by `factor`."""
        return replace(
            self, norm=self.norm * factor, total=self.total * factor, squares=self.squares * factor**2
        )

    def select(self, columns: Array) -> Discarded:
        sketch = None if self.sketch is None else self.sketch.take(columns, axis=1)
        return replace(self, multiplier=self.multiplier[columns], sketch=sketch)

    def under(self, multiplier: Array) -> Discarded:
        """As measured under another multiplier, but for its sketch."""
        used = self.multiplier > 0
        growth = _ratios(multiplier, self.multiplier)[used] ** 2 if used.any() else np.ones(1)
        greatest, typical = float(growth.max()), float(growth.mean())
        return Discarded(multiplier, self.norm * greatest, self.total * typical, self.squares * typical**2)

    def sketch_factors(self, multiplier: Array) -> Array:
        """The factors that turn the columns of `sketch` into those of a sketch under `multiplier`."""
        return np.asarray(_ratios(multiplier, self.multiplier) * np.sqrt(self.norm))

    def merge(self, other: Discarded) -> Discarded:
        """Under the other one's multiplier, except where that would hide a feature of this one."""
        multiplier = np.where(other.multiplier > 0, other.multiplier, self.multiplier)
        ours = self.under(multiplier)
        # Parts discarded at different times overlap as random directions would.
        squares = ours.squares + other.squares + 2 * ours.total * other.total / len(multiplier)
        merged = Discarded(multiplier, ours.norm + other.norm, ours.total + other.total, squares)
        if self.sketch is None or other.sketch is None or not merged.norm:
            return merged
        factors = [each.sketch_factors(multiplier) / np.sqrt(merged.norm) for each in (self, other)]
        sketch, gram = np.empty_like(self.sketch), np.zeros((len(self.sketch),) * 2)
        for columns, panel in _panels([self.sketch], np.float64):
            panel *= factors[0][columns]
            panel += other.sketch[:, columns] * factors[1][columns]
            sketch[:, columns] = panel
            gram += panel @ panel.T
        # The sum of the norms grows with each truncation, as if they all discarded the same direction.
        if 0 < (share := norm_bound(gram)) < 1:
            sketch /= np.sqrt(share)
            merged = replace(merged, norm=merged.norm * share)
        return replace(merged, sketch=sketch)


def _joined(first: Discarded | None, second: Discarded | None) -> Discarded | None:
    if first is None or not first.norm:
        return second
    return first if second is None or not second.norm else first.merge(second)


@dataclass(eq=False)
class LowRankFactor:
    """Unscaled rows whose cross-product is the true one, less what was `discarded`.

    Attributes:
        parts: the rows, in any number of arrays, which are never changed in place.
        rounding: how far rounding may have moved an eigenvalue, over its geometric mean with the largest.
    """

    parts: list[Array] = field(default_factory=list)
    discarded: Discarded | None = None
    rounding: float = 0.0

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def lost(self) -> float:
        """An upper bound on the largest discarded eigenvalue."""
        return 0.0 if self.discarded is None else self.discarded.norm

    def add(self, rows: Array, squares: Array | None = None) -> None:
        if len(rows):
            self.parts.append(rows)
            self.rounding = max(self.rounding, SINGLE_ROUNDING * (rows.dtype == np.float32))

    def merge(self, other: LowRankFactor) -> LowRankFactor:
        discarded = _joined(self.discarded, other.discarded)
        return LowRankFactor(self.parts + other.parts, discarded, max(self.rounding, other.rounding))

    def rescale(self, factor: float) -> None:
        if factor != 1:
            self.parts = [np.multiply(part, factor, dtype=np.float64) for part in self.parts]
            self.discarded = self.discarded and self.discarded.scaled(factor**2)

    def select(self, columns: Array) -> LowRankFactor:
        discarded = self.discarded and self.discarded.select(columns)
        return LowRankFactor([part[:, columns] for part in self.parts], discarded, self.rounding)

    def _gram(self, multiplier: Array, dtype: type[np.floating] = np.float64) -> Decomposition:
        gram, scaled = np.zeros((len(self), len(self))), (multiplier != 1).any()
        for columns, panel in _panels(self.parts, dtype):
            if scaled:
                panel *= multiplier[columns].astype(dtype)
            gram += panel @ panel.T
        return symmetric_decomposition(gram)

    def _mix(self, mixing: Array, dtype: type[np.floating] = np.float64) -> Array:
        rows, mixing = (
            np.empty((len(mixing), self.parts[0].shape[1]), dtype),
            mixing.astype(dtype, copy=False),
        )
        for columns, panel in _panels(self.parts, dtype):
            np.matmul(mixing, panel, out=rows[:, columns])
        return rows

    def _turned(self, mixing: Array, multiplier: Array, *, float32: bool) -> tuple[list[Array], float]:
        """The `parts` and the `rounding` after a turn to principal directions.

        `single` stores them in float32. They are still summed in float64, as a small new row would be lost
        beside an old one. A row's sum of squares is an eigenvalue, so what rounding does to it is measured.
        """
        if not float32:
            return [self._mix(mixing)], self.rounding
        rows = np.empty((len(mixing), len(multiplier)), np.float32)
        squares, change = np.zeros((2, len(mixing)))
        for columns, panel in _panels(self.parts, np.float64):
            rows[:, columns] = exact = mixing @ panel
            weighted = exact * multiplier[columns] ** 2
            squares += np.vecdot(weighted, exact)
            exact -= rows[:, columns]
            change += 2 * np.vecdot(weighted, exact)
        return [rows], max(self.rounding, SINGLE_ROUNDING) + 2 * relative_rounding(np.abs(change), squares)

    def factored(self, multiplier: Array, *, float32: bool = False) -> LowRankFactor:
        """The same state as singular values times right singular vectors, from which no row can be told.

        `single` stores them in float32.
        """
        if not len(self):
            return self
        mixing = self._gram(multiplier).vectors(len(self))
        parts, rounding = self._turned(mixing, multiplier, float32=float32)
        return LowRankFactor(parts, self.discarded, rounding)

    def truncate(self, rank: int, multiplier: Array, *, float32: bool, sketched: bool) -> None:
        """Keep the `rank` directions of most variance under `multiplier`. `single` works in float32."""
        dtype = np.float32 if float32 else np.float64
        gram = self._gram(multiplier, dtype)
        kept, rest = gram.vectors(rank), gram.values[rank:]
        slack = float(gram.errors(rest[:0])[0] + float32 * 8 * SINGLE_EPSILON * gram.values[0])
        new = Discarded(multiplier, float(rest[0]) + slack, float(rest.sum()), float(rest @ rest))
        if sketched and (not self.lost or (self.discarded and self.discarded.sketch is not None)):
            mixing = gaussian(len(self), gram.values, self.parts[-1][-1])
            new = new.with_sketch(self._mix(mixing - mixing @ kept.T @ kept, dtype))
        discarded = _joined(self.discarded, new)
        del new
        self.parts, self.rounding = self._turned(kept, multiplier, float32=float32)
        self.discarded = discarded

    def _leaks(self, gram: Decomposition, multiplier: Array, norm: float) -> tuple[Array, float]:
        """Bounds on the discarded variance along each principal direction of the rows, and along any."""
        discarded = self.discarded
        if discarded is None or discarded.sketch is None:
            return np.full(len(self), norm), norm
        factors, size = discarded.sketch_factors(multiplier), len(discarded.sketch)
        products, own = np.zeros((size, len(self))), np.zeros((size, size))
        for columns, panel in _panels(self.parts, np.float64):
            sketch = discarded.sketch[:, columns] * factors[columns]
            own += sketch @ sketch.T
            sketch *= multiplier[columns]
            products += sketch @ panel.T
        norm = min(norm, norm_bound(own))
        count = int(np.count_nonzero(gram.values > _RESOLVED * gram.values[0]))
        leaks = np.full(len(self), norm)
        leaks[:count] = variance_bounds(products @ gram.vectors(count).T / np.sqrt(gram.values[:count]))
        return np.minimum(leaks, norm), norm

    def decompose(self, multiplier: Array, precise: bool = False) -> Decomposition:
        if precise:
            result = singular_decomposition(np.concatenate(self.parts) * multiplier)
        else:
            gram = self._gram(multiplier)

            def vectors(count: int) -> Array:
                rows = self._mix(gram.vectors(count))
                rows *= multiplier
                return orthonormalize(rows)

            result = gram._replace(vectors=vectors)
        discarded = self.discarded and self.discarded.under(multiplier)
        lost = discarded.norm if discarded else 0.0
        rounding = self.rounding * np.sqrt(result.values[0]) * np.sqrt(result.values)
        leaks, norm = (None, lost) if precise or not lost else self._leaks(gram, multiplier, lost)

        def errors(vectors: Array) -> Array:
            raised = norm if leaks is None or not norm else shifts(result.values, leaks, norm, len(vectors))
            return np.asarray(result.errors(vectors) + raised + rounding)

        return result._replace(errors=errors, tail_squares=discarded.squares if discarded and lost else None)
