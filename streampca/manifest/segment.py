"""A run of absorbed samples, with their keys and the sums of their fingerprints over blocks of steps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streampca.manifest.keys import TimeIndex, TimeScale
from streampca.runs import PAGE, Runs
from streampca.typing import Array

HEAD = 8  # leading steps that always have a block each, by which a copy is found
WEIGHT_PERIOD = 1024
_BLOCKS = 32  # over the length of a long segment, besides the short ones at its ends


def position_weights(positions: Array) -> Array:
    """Factors from 1 to 2, so that a sum changes when two samples of a block change places."""
    return np.asarray(1 + (positions * 633 & (WEIGHT_PERIOD - 1)) / WEIGHT_PERIOD)


def coarse_edges(length: int, among: Array | None = None) -> Array:
    """The edges of a few blocks, from `among` if given. No block is longer than what follows it.

    Sources are offered again with their recent past, which thus has the finest blocks.
    """
    edges, longest = [length], max(1, length // _BLOCKS)
    while (stop := edges[-1]) > 0:
        start = max(stop - min(max(1, length - stop), longest), min(HEAD, stop - 1))
        if among is not None:
            start = int(among[min(np.searchsorted(among, start), np.searchsorted(among, stop) - 1)])
        edges.append(start)
    return np.array(edges[::-1])


def add_to_blocks(sums: Array, edges: Array, positions: Array, values: Array) -> None:
    """Add rows of `values`, at ascending positions, to the rows of `sums` for their blocks."""
    if not len(positions):
        return
    first, last = np.searchsorted(edges, positions[[0, -1]], "right") - 1
    starts = np.searchsorted(positions, edges[first : last + 2])
    filled = np.flatnonzero(np.diff(starts))
    sums[first + filled] += np.add.reduceat(values, starts[filled], axis=0)


@dataclass(frozen=True, eq=False)
class StepKeys:
    """The times of a segment's steps.

    Attributes:
        low, high: the least and the greatest tick.
        step: the least interval between two of the times; 0 where some repeat.
    """

    scale: TimeScale
    ticks: Runs
    low: int
    high: int
    step: float

    @classmethod
    def of(cls, ticks: Array, scale: TimeScale) -> StepKeys:
        index = TimeIndex(ticks, scale)
        return cls(scale, Runs.of(ticks), int(index.ticks[0]), int(index.ticks[-1]), index.step)

    def followed_by(self, later: StepKeys) -> StepKeys:
        ticks = self.ticks
        for page in later.ticks:
            ticks = ticks.extended(page)
        gap = max(0, later.low - self.high) * 10.0**self.scale.exponent
        low, high = min(self.low, later.low), max(self.high, later.high)
        return StepKeys(self.scale, ticks, low, high, min(self.step, later.step, gap))


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive steps of some series.

    Attributes:
        series: the tag of each.
        keys: the times of the steps; None where they have none.
        value_type: how the values were held when they were fingerprinted.
        sums: (blocks, series) the sums of the fingerprints, each times its position's weight.
        edges: where the blocks start and end; None where each step is one.
        firsts: the fingerprint of each block's first sample in the first series; None as for `edges`.
        holes: `step * len(series) + series` of the samples that were left out, as empty or for their gaps.
        feature_order: which of the manifest's orders the features had; 0 for the model's own.
    """

    series: Array
    keys: StepKeys | None
    value_type: str
    sums: Array
    edges: Array | None = None
    firsts: Array | None = None
    holes: Runs = Runs()  # noqa: RUF009
    feature_order: int = 0

    @property
    def length(self) -> int:
        return len(self.sums) if self.edges is None else int(self.edges[-1])

    @property
    def count(self) -> int:
        return self.length * len(self.series) - self.holes.count

    @property
    def block_edges(self) -> Array:
        return np.arange(len(self.sums) + 1) if self.edges is None else self.edges

    @cached_property
    def _holes(self) -> Array:
        return self.holes.array()

    def is_hole(self, positions: Array, series: Array) -> Array:
        """(positions, series)."""
        cells = positions[:, None] * len(self.series) + series
        if not self.holes.count:
            return np.zeros(cells.shape, bool)
        return np.asarray(self._holes[np.searchsorted(self._holes[:-1], cells)] == cells)

    def block_counts(self) -> Array:
        """(blocks, series) the samples that each sum is over."""
        edges, width = self.block_edges, len(self.series)
        counts = np.repeat(np.diff(edges)[:, None], width, axis=1)
        steps, series = np.divmod(self._holes, width)
        np.subtract.at(counts, (np.searchsorted(edges, steps, "right") - 1, series), 1)
        return counts

    @cached_property
    def anchors(self) -> Array:
        """The fingerprint of each block's first sample, by which the segment is found; NaN for a hole."""
        starts = self.block_edges[:-1]
        firsts = self.sums[:, 0] / position_weights(starts) if self.firsts is None else self.firsts
        return np.where(self.is_hole(starts, np.zeros(1, int))[:, 0], np.nan, firsts)

    @cached_property
    def has_repeats(self) -> bool:
        """Whether some samples are equal, so that others may equal them by chance."""
        anchors = np.sort(self.anchors)
        return bool((np.diff(anchors) <= 1e-12 * np.abs(anchors[1:])).any())

    def pages(self) -> list[tuple[int, int]]:
        """Ranges of steps that are small enough to work on at once."""
        size = max(1, PAGE // len(self.series))
        return [(start, min(start + size, self.length)) for start in range(0, self.length, size)]

    def coarsened(self) -> Segment:
        old = self.block_edges
        edges = coarse_edges(self.length, old)
        if len(edges) == len(old):
            return self
        starts = np.searchsorted(old, edges[:-1])
        firsts = np.nan_to_num(self.anchors[starts])
        return replace(self, sums=np.add.reduceat(self.sums, starts, axis=0), edges=edges, firsts=firsts)

    def can_precede(self, series: Array, keys: StepKeys | None, value_type: str) -> bool:
        """Whether such samples can be joined to the end of this segment."""
        if self.feature_order or value_type != self.value_type or not np.array_equal(series, self.series):
            return False
        if keys is None or self.keys is None:
            return keys is self.keys
        # Times that name their samples must go on doing so.
        in_order = keys.low > self.keys.high and keys.step > 0
        return keys.scale == self.keys.scale and (in_order or (len(series) == 1 and not self.keys.step))

    def followed_by(self, later: Segment) -> Segment:
        """`later` has its sums weighted for the positions that it gets here."""
        length, edges, firsts = self.length, None, None
        if self.edges is not None or later.edges is not None:
            edges = np.concatenate([self.block_edges[:-1], later.block_edges + length])
            own = later.sums[:, 0] / position_weights(later.block_edges[:-1] + length)
            firsts = np.nan_to_num(np.append(self.anchors, own if later.firsts is None else later.firsts))
        holes = (
            self.holes.extended(later._holes + length * len(self.series)) if later.holes.count else self.holes
        )
        keys = self.keys and later.keys and self.keys.followed_by(later.keys)
        sums = np.concatenate([self.sums, later.sums])
        return Segment(self.series, keys, self.value_type, sums, edges, firsts, holes)


def time_ranges(segments: list[Segment]) -> Array:
    """The first and the last time of each, widened by their rounding; NaN without times."""
    ranges = np.full((len(segments), 3), np.nan)
    for row, keys in zip(ranges, (each.keys for each in segments), strict=True):
        if keys is not None:
            unit = 10.0**keys.scale.exponent
            row[:] = keys.low * unit, keys.high * unit, keys.scale.precision
    return np.asarray(ranges[:, :2] + [-1, 1] * (ranges[:, 2:] + 1e-14 * np.abs(ranges[:, :2])))
