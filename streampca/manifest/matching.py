"""Finding a segment's samples in a source: by their times, or else by their values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from streampca.manifest.fingerprints import tolerance, value_type
from streampca.manifest.keys import SampleKeys, TimeIndex, TimeScale
from streampca.manifest.scan import Scan
from streampca.manifest.segment import Segment, add_to_blocks, position_weights
from streampca.runs import PAGE
from streampca.typing import Array

# Flags of a source's sample. It equals an absorbed one; has the place of one, but other values; lies in a
# block that the source holds only part of; has the place of one that was left out.
EQUAL, DIFFERENT, UNPROVEN, HOLE = 1, 2, 4, 8
Pairs = Callable[[], Iterator[tuple[Array, Array]]]


@dataclass(frozen=True, eq=False)
class Match:
    """Samples of a segment, set beside samples of the source.

    Attributes:
        pairs: gives positions in the segment with the source's steps for them, a page at a time.
        series: the segment's series, and the source's for them.
        verdicts: (blocks, series) `EQUAL`, `DIFFERENT` or `UNPROVEN`.
        equal, different, unproven: how many samples have each verdict.
    """

    segment: Segment
    pairs: Pairs
    series: tuple[Array, Array]
    verdicts: Array
    equal: int
    different: int
    unproven: int


class Matcher:
    """Compares the samples of a source that have been read with segments."""

    def __init__(self, keys: SampleKeys, scan: Scan, read: Array) -> None:
        self.keys, self.scan, self.read = keys, scan, read
        self.value_type = value_type(keys.source)

    def prints(self, rows: Array | slice, segment: Segment) -> tuple[Array, Array]:
        """The fingerprints of these rows as the segment has them, and by how much they may be off."""
        table = self.scan.table[rows]
        slack = table[..., 0] * tolerance(self.value_type, segment.value_type)
        return table[..., 1 + segment.feature_order], slack

    def shares_clock(self, segment: Segment) -> bool:
        """Whether the segment's times can be compared with the source's."""
        ours, theirs = self.keys.scale, segment.keys
        return ours is not None and theirs is not None and ours.tagged == theirs.scale.tagged

    def series_pairs(self, segment: Segment) -> Iterator[tuple[tuple[Array, Array], bool]]:
        """The series that may be the same, and whether their labels say so."""
        ours = self.keys.series
        _, theirs_at, ours_at = np.intersect1d(segment.series, ours, return_indices=True)
        if len(ours_at):
            yield (theirs_at, ours_at), True
        elif not ours.any() or not segment.series.any():  # a label may have been dropped on the way
            for pair in np.ndindex(len(segment.series), len(ours)):
                yield (np.array(pair[:1]), np.array(pair[1:])), False

    def by_time(self, segment: Segment, scale: TimeScale, index: TimeIndex, first: int) -> Pairs:
        """Steps with equal times, where `index` holds the source's from step `first` on."""

        def pairs() -> Iterator[tuple[Array, Array]]:
            assert segment.keys is not None
            for start, stop in segment.pages():
                ticks = segment.keys.ticks.between(start, stop)
                steps = index.find(ticks, scale, segment.keys.step)
                found = np.flatnonzero(steps >= 0)
                yield found + start, steps[found] + first

        return pairs if segment.length > PAGE else partial(iter, list(pairs()))

    def by_offset(self, segment: Segment, offset: int, within: slice) -> Pairs | None:
        """The segment laid over the source from step `offset` on; None where their times disagree."""
        low, high = max(0, within.start - offset), min(segment.length, within.stop - offset)
        pages = [(max(low, start), min(high, stop)) for start, stop in segment.pages()]
        pages = [(start, stop) for start, stop in pages if start < stop]
        if self.shares_clock(segment):
            assert segment.keys and self.keys.ticks is not None and self.keys.scale
            slack = self.keys.index.tolerance(segment.keys.scale, segment.keys.step)
            for start, stop in pages:
                whole, fraction = segment.keys.scale.converted(
                    segment.keys.ticks.between(start, stop), self.keys.scale
                )
                if (np.abs(self.keys.ticks[start + offset : stop + offset] - whole - fraction) > slack).any():
                    return None
        return lambda: ((np.arange(*page), np.arange(*page) + offset) for page in pages)

    def compare(self, segment: Segment, pairs: Pairs, series: tuple[Array, Array]) -> Match:
        edges = segment.block_edges
        totals = np.zeros((len(edges) - 1, 3, len(series[0])))
        for positions, steps in pairs():
            rows = self.keys.rows(steps, series[1])
            counted = self.read[rows] & ~segment.is_hole(positions, series[0])
            if counted.any():
                weights = position_weights(positions)[:, None] * counted
                prints, slack = self.prints(rows, segment)
                add_to_blocks(
                    totals, edges, positions, np.stack([counted, prints * weights, slack * weights], 1)
                )
        counts, sums, slack = totals.swapaxes(0, 1)
        verdicts = np.where(np.abs(sums - segment.sums[:, series[0]]) <= slack, EQUAL, DIFFERENT)
        verdicts[counts < segment.block_counts()[:, series[0]]] = UNPROVEN
        tally = (int(counts[verdicts == each].sum()) for each in (EQUAL, DIFFERENT, UNPROVEN))
        return Match(segment, pairs, series, verdicts.astype(np.uint8), *tally)

    def mark(self, match: Match, flags: Array) -> None:
        """Set the flags of the source's rows. Part of a block passes where the blocks around it agree."""
        verdicts, edges = match.verdicts, match.segment.block_edges
        if match.equal and not match.different:
            verdicts = verdicts | EQUAL
        for positions, steps in match.pairs():
            rows = self.keys.rows(steps, match.series[1])
            own = verdicts[np.searchsorted(edges, positions, "right") - 1]
            own = np.where(match.segment.is_hole(positions, match.series[0]), HOLE, own)
            flags[rows] |= own * self.read[rows]
