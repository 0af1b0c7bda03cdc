"""The design matrix of mean, climatology, harmonics and trend, and the facts about samples behind it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import comb

import numpy as np

from streampca.block import AnyBlock, Index, as_slice, positions
from streampca.linalg.blas import subtract_product
from streampca.typing import Array

_DESIGN_VALUES = 1 << 18  # of the design matrix at a time, where it is only multiplied
_ZERO_WAVE = 1e-12  # a sine this small is a rounded zero, which must not be scaled up into a regressor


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
    phases : ndarray or None
        The share of its year that has passed at each sample's time, for the harmonics.
    in_base : ndarray of bool or None
        Whether each sample lies in the base period.
    """

    groups: Array | None = None
    times: Array | None = None
    weights: Array | None = None
    decay: Array | None = None
    phases: Array | None = None
    in_base: Array | None = None

    def take(self, rows: Index) -> SampleMetadata:
        """Return the metadata of these rows."""
        if self.groups is self.times is self.weights is self.phases is self.in_base is None:
            return self
        return SampleMetadata(*[None if part is None else part[rows] for part in vars(self).values()])

    def weights_at(self, rows: Index) -> Array | None:
        """Return the weights of these rows, or None if there are no weights."""
        return None if self.weights is None else self.weights[rows]

    def drop_zero_weight(self, block: AnyBlock) -> AnyBlock:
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
        taken = SampleMetadata(self.groups, self.times, self.weights, phases=self.phases).take(rows)
        return replace(taken, weights=decay if taken.weights is None else taken.weights * decay, decay=decay)

    def weights_at(self, rows: Index) -> Array | None:
        return self.take(rows).weights

    @property
    def weighted(self) -> bool:
        return True


@dataclass(frozen=True)
class Design:
    """The regressors: ones, an indicator for each climatology group, annual harmonics, and powers of time.

    Time enters as ``(time - origin) / unit``, so that its powers stay well conditioned.

    Attributes
    ----------
    n_groups : int
        Of all the members together. Each member has an equal run of them, so a new one renumbers none.
    harmonics : int
        Each member has a cosine and a sine for each.
    n_members : int
        The models or ensemble members that have a climatology of their own.
    has_base : bool
        Whether the samples of a base period are also regressed by themselves.
    """

    center: bool = True
    n_groups: int = 0
    degree: int = 0
    origin: float = 0.0
    unit: float = 1.0
    harmonics: int = 0
    n_members: int = 1
    has_base: bool = False

    @property
    def width(self) -> int:
        """The number of regressors."""
        return self.cycle_width + self.degree

    @property
    def cycle_width(self) -> int:
        """The number of regressors before those of the trend."""
        return self.center + self.n_groups + 2 * self.harmonics * self.n_members

    @property
    def groups_per_member(self) -> int:
        return self.n_groups // self.n_members or 1

    def is_described_by(self, samples: SampleMetadata) -> bool:
        """Return whether the metadata has the groups, phases and base period that this design needs."""
        return not (
            (self.n_groups and samples.groups is None)
            or (self.harmonics and samples.phases is None)
            or (self.has_base and samples.in_base is None)
        )

    def with_members(self, count: int) -> Design:
        """Return the design of this many members."""
        return replace(self, n_groups=self.n_groups // self.n_members * count, n_members=count)

    def columns_in(self, other: Design, members: Array) -> Array:
        """Return the place of each column in a design in which this one's members have these numbers."""
        groups, waves = (
            (members[:, None] * count + np.arange(count)).ravel()
            for count in (self.groups_per_member, 2 * self.harmonics)
        )
        trend = np.arange(other.cycle_width, other.width)
        return np.concatenate([[0], 1 + groups, 1 + other.n_groups + waves, trend])

    def runs(self, samples: SampleMetadata, count: int) -> Iterator[tuple[slice, Array]]:
        """Yield runs of `count` samples with their design matrix, so that many groups take little room."""
        step = max(_DESIGN_VALUES // max(self.width, 1), 64)
        for start in range(0, count, step):
            run = slice(start, min(start + step, count))
            yield run, self.columns(samples.take(run), run.stop - start)

    def subtract(self, values: Array, samples: SampleMetadata, coefficients: Array) -> None:
        """Subtract in place from each sample's values what the (width, p) coefficients give for it."""
        for run, regressors in self.runs(samples, len(values)):
            if len(used := np.flatnonzero(regressors.any(axis=0))) > len(coefficients) // 2:
                subtract_product(values[run], regressors, coefficients)
            else:  # a few samples lie in a few groups, and need not read the others' coefficients
                for some in np.split(used, np.flatnonzero(np.diff(used) > 1) + 1):
                    subtract_product(values[run], regressors[:, some], coefficients[as_slice(some)])

    def columns(self, samples: SampleMetadata, count: int) -> Array:
        """Return the unweighted (count, width) design matrix of `count` samples."""
        columns = np.zeros((count, self.width))
        columns[:, :1] = 1
        if self.n_groups:
            assert samples.groups is not None
            columns[np.arange(count), 1 + samples.groups] = 1
        if self.harmonics:
            assert samples.phases is not None
            angles = 2 * np.pi * samples.phases[:, None] * np.arange(1, self.harmonics + 1)
            waves = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
            waves[np.abs(waves) < _ZERO_WAVE] = 0
            pooled = samples.groups is None or self.n_members == 1
            groups = np.zeros(count, int) if pooled else np.asarray(samples.groups, int)
            first = 1 + self.n_groups + groups // self.groups_per_member * waves.shape[1]
            np.put_along_axis(columns, first[:, None] + np.arange(waves.shape[1]), waves, axis=1)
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
