"""The design matrix of mean, climatology and trend, and the facts about samples that it is built from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import comb

import numpy as np

from streampca.block import Block, Index, positions
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class SampleMetadata:
    """What is known of each sample besides its values.

    Attributes
    ----------
    groups : ndarray of int or None
        Each sample's climatology group.
    times : ndarray or None
        Each sample's time, for the trend. For very many samples this is only like an array, and computes
        those that `take` asks for.
    weights : ndarray or None
        Each sample's weight, which includes `decay`.
    decay : ndarray or None
        The factor by which each sample has been forgotten.
    """

    groups: Array | None = None
    times: Array | None = None
    weights: Array | None = None
    decay: Array | None = None

    def take(self, rows: Index) -> SampleMetadata:
        """Return the metadata of these rows."""
        if self.groups is None and self.times is None and self.weights is None:
            return self
        return SampleMetadata(*[None if part is None else part[rows] for part in vars(self).values()])

    def weights_at(self, rows: Index) -> Array | None:
        """Return the weights of these rows, or None if there are no weights."""
        return None if self.weights is None else self.weights[rows]

    def drop_zero_weight(self, block: Block) -> Block:
        """Return the block without its rows of zero weight."""
        weights = self.weights_at(block.rows)
        return block if weights is None else block.keep_rows(weights > 0)

    @property
    def weighted(self) -> bool:
        return self.weights is not None

    @staticmethod
    def join(parts: Sequence[SampleMetadata], counts: Sequence[int]) -> SampleMetadata:
        """Concatenate parts of `counts` samples each. Weights that only some parts lack become ones."""
        joined: list[Array | None] = []
        for arrays in zip(*(vars(part).values() for part in parts), strict=True):
            pairs = zip(arrays, counts, strict=True)
            absent = all(array is None for array in arrays)
            joined.append(
                None if absent else np.concatenate([np.ones(n) if a is None else a for a, n in pairs])
            )
        return SampleMetadata(*joined)


@dataclass(frozen=True, eq=False, kw_only=True)
class DecayingSamples(SampleMetadata):
    """Samples whose weights halve with each `half_life` before `now`.

    The decay is computed in `take`, so that it needs no memory for each sample. Unlike that of the result,
    this object's own `weights` does not include it.

    Attributes
    ----------
    timeline : ndarray or int
        Each sample's time, or the number of the first sample where time is counted in samples.
    """

    timeline: Array | int
    now: float
    half_life: float

    def take(self, rows: Index) -> SampleMetadata:
        moments = (
            self.timeline[rows] if isinstance(self.timeline, np.ndarray) else self.timeline + positions(rows)
        )
        decay = np.exp2((moments - self.now) / self.half_life)
        taken = SampleMetadata(self.groups, self.times, self.weights).take(rows)
        return replace(taken, weights=decay if taken.weights is None else taken.weights * decay, decay=decay)

    def weights_at(self, rows: Index) -> Array | None:
        return self.take(rows).weights

    @property
    def weighted(self) -> bool:
        return True


@dataclass(frozen=True)
class Design:
    """The regressors: a column of ones, an indicator for each climatology group, and powers of time.

    Time enters as ``(time - origin) / unit``, so that its powers stay well conditioned.
    """

    center: bool = True
    n_groups: int = 0
    degree: int = 0
    origin: float = 0.0
    unit: float = 1.0

    @property
    def width(self) -> int:
        """The number of regressors."""
        return self.center + self.n_groups + self.degree

    def columns(self, samples: SampleMetadata, count: int) -> Array:
        """Return the unweighted (count, width) design matrix of `count` samples."""
        columns = np.zeros((count, self.width))
        columns[:, :1] = 1
        if self.n_groups:
            assert samples.groups is not None
            columns[np.arange(count), 1 + samples.groups] = 1
        if self.degree:
            assert samples.times is not None
            elapsed = (np.asarray(samples.times) - self.origin) / self.unit
            columns[:, -self.degree :] = np.vander(elapsed, self.degree + 1, increasing=True)[:, 1:]
        return columns

    def centred(self, times: Array, weights: Array, reach: Array | float = 0.0) -> Design:
        """Move the origin to the weighted mean of `times`, with a unit that spans them and `reach` more."""
        times = np.asarray(times)
        heaviest = times[weights.argmax()]  # measured from here, equal times give exactly that time
        origin = float(heaviest + weights @ (times - heaviest) / (weights.sum() or 1))
        return replace(self, origin=origin, unit=float(np.max(np.abs(times - origin) + reach)) or self.unit)

    def conversion_to(self, other: Design) -> Array:
        """Return the matrix that turns these columns into those of a design with another time origin."""
        matrix = np.eye(self.width)
        stretch, shift = self.unit / other.unit, (self.origin - other.origin) / other.unit
        column = [0, *range(self.width - self.degree, self.width)]
        for power in range(1, self.degree + 1):
            for lower in range(power + 1):
                matrix[column[lower], column[power]] = (
                    comb(power, lower) * stretch**lower * shift ** (power - lower)
                )
        return matrix
