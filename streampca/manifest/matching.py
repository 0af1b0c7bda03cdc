"""Comparing fingerprints: of a segment with the samples aligned to it, and by search in sorted indexes.

Different samples may well be equal, as in counts. So one equal fingerprint does not always show a copy: the
more often values repeat by chance, the longer the run of equal samples that it takes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil, log
from typing import NamedTuple, TypeAlias

import numpy as np

from streampca.block import Index, positions
from streampca.manifest.keys import SampleKeys, TimeIndex, TimeScale
from streampca.manifest.manifest import HEAD_STEPS, Segment, add_to_blocks, block_of, position_weights
from streampca.manifest.scan import FingerprintTable, relative_tolerance, value_type
from streampca.typing import Array

# Flags of a source's sample that is aligned with a position in a segment.
EQUAL = 1  # its block has the recorded sum
DIFFERENT = 2  # its block has another sum
UNVERIFIED = 4  # the source holds only part of its block, so there is no sum to compare
HOLE = 8  # the sample at that position was left out

_MIN_SHARED = 3  # fewer equal samples in another order are ignored
_CHANCE_MARGIN = 4  # times as many equal samples as the data's own repeats would give
_DISCRETE_SHARE = 0.02  # data is taken to be discrete if more of its values repeat
_FALSE_MATCH_RATE = 1e-9  # the chance that a run which is taken for a copy is none

# Yields positions in a segment with the source's steps that are aligned to them, a page at a time.
Alignment: TypeAlias = Callable[[], Iterator[tuple[Array, Array]]]


class SeriesPairs(NamedTuple):
    """Indices of series in a segment, and of the corresponding series in a source."""

    segment: Array
    source: Array


@dataclass(frozen=True, eq=False)
class Match:
    """The result of comparing a segment with the source's samples that are aligned to it.

    Attributes
    ----------
    verdicts : (blocks, series)
        `EQUAL`, `DIFFERENT` or `UNVERIFIED`.
    n_equal, n_different, n_unverified
        How many samples have each verdict.
    """

    segment: Segment
    alignment: Alignment
    series: SeriesPairs
    verdicts: Array
    n_equal: int
    n_different: int
    n_unverified: int

    @property
    def agrees(self) -> bool:
        """Whether some samples are equal and none differ."""
        return bool(self.n_equal and not self.n_different)


class Matcher:
    """Aligns segments with a source, and compares their fingerprints. `scanned` masks the rows read."""

    def __init__(self, keys: SampleKeys, table: FingerprintTable, scanned: Array) -> None:
        self.keys, self.table, self.scanned = keys, table, scanned
        self.value_type = value_type(keys.source)

    def fingerprints(self, rows: Index, like: Segment | None = None) -> tuple[Array, Array]:
        """These rows' fingerprints and their tolerances, for comparison with a segment or with each other."""
        table = self.table[rows]
        other_type, order = (self.value_type, 0) if like is None else (like.value_type, like.feature_order)
        return table[..., 1 + order], table[..., 0] * relative_tolerance(self.value_type, other_type)

    def has_comparable_times(self, segment: Segment) -> bool:
        ours, theirs = self.keys.scale, segment.times
        return ours is not None and theirs is not None and ours.tagged == theirs.scale.tagged

    def series_pairs(self, segment: Segment) -> Iterator[tuple[SeriesPairs, bool]]:
        """The series that may be the same in a segment and the source, and whether their labels say so."""
        ours = self.keys.series
        _, in_segment, in_source = np.intersect1d(segment.series, ours, return_indices=True)
        if len(in_source):
            yield SeriesPairs(in_segment, in_source), True
        elif not ours.any() or not segment.series.any():  # one side may have lost its label
            for pair in np.ndindex(len(segment.series), len(ours)):
                yield SeriesPairs(np.array(pair[:1]), np.array(pair[1:])), False

    def align_by_time(self, segment: Segment, scale: TimeScale, index: TimeIndex, first: int) -> Alignment:
        """Pair the steps that have equal times. `index` holds the source's times from step `first` on."""

        def alignment() -> Iterator[tuple[Array, Array]]:
            assert segment.times is not None
            for page in segment.pages():
                steps = index.find(segment.times.ticks[page], scale, segment.times.interval)
                found = np.flatnonzero(steps >= 0)
                yield found + page.start, steps[found] + first

        return alignment

    def align_by_offset(self, segment: Segment, offset: int, within: slice) -> Alignment | None:
        """Pair each position with step `position + offset`, within some steps; None if their times differ."""
        low, high = max(0, within.start - offset), min(segment.n_steps, within.stop - offset)
        ranges = [slice(max(low, page.start), min(high, page.stop)) for page in segment.pages()]
        ranges = [page for page in ranges if page.start < page.stop]
        if self.has_comparable_times(segment):
            times, ticks, scale = segment.times, self.keys.ticks, self.keys.scale
            assert times and ticks is not None and scale
            tolerance = self.keys.index.tolerance(times.scale, times.interval)
            for page in ranges:
                whole, fraction = times.scale.convert(times.ticks[page], scale)
                ours = ticks[page.start + offset : page.stop + offset]
                if (np.abs(ours - whole - fraction) > tolerance).any():
                    return None
        return lambda: ((positions(page), positions(page) + offset) for page in ranges)

    def compare(self, segment: Segment, alignment: Alignment, series: SeriesPairs) -> Match:
        """Sum the aligned samples' fingerprints over the segment's blocks, and compare with its own sums."""
        edges = segment.block_edges
        totals = np.zeros((len(edges) - 1, 3, len(series.segment)))
        for where, steps in alignment():
            rows = self.keys.rows(steps, series.source)
            counted = self.scanned[rows] & ~segment.is_hole(where, series.segment)
            if counted.any():
                weights = position_weights(where)[:, None] * counted
                fingerprints, tolerances = self.fingerprints(rows, segment)
                terms = np.stack([counted, fingerprints * weights, tolerances * weights], axis=1)
                add_to_blocks(totals, edges, where, terms)
        counts, sums, tolerances = totals.swapaxes(0, 1)
        verdicts = np.where(np.abs(sums - segment.sums[:, series.segment]) <= tolerances, EQUAL, DIFFERENT)
        verdicts[counts < segment.block_counts()[:, series.segment]] = UNVERIFIED
        tallies = (int(counts[verdicts == verdict].sum()) for verdict in (EQUAL, DIFFERENT, UNVERIFIED))
        return Match(segment, alignment, series, verdicts.astype(np.uint8), *tallies)

    def set_flags(self, match: Match, flags: Array) -> None:
        """Flag the matched rows. An unverified block counts as equal if all the verified ones are."""
        segment, edges = match.segment, match.segment.block_edges
        verdicts = match.verdicts | EQUAL if match.agrees else match.verdicts
        for where, steps in match.alignment():
            rows = self.keys.rows(steps, match.series.source)
            found = np.where(
                segment.is_hole(where, match.series.segment), HOLE, verdicts[block_of(edges, where)]
            )
            flags[rows] |= found * self.scanned[rows]


def informative(fingerprints: Array, tolerances: Array) -> Array:
    """The indices of samples that are neither zero nor equal to the one before. Only those show a copy."""
    like_previous = np.abs(np.diff(fingerprints, prepend=np.nan)) <= tolerances
    return np.flatnonzero((np.abs(fingerprints) > tolerances) & ~like_previous)


def find_pattern(indices: Array, pattern: Array, fingerprints: Array, tolerances: Array) -> Array:
    """The offsets at which `fingerprints[indices + offset]` equal `pattern`.

    After the first index, NaN matches anything.
    """
    offsets = np.flatnonzero(np.abs(fingerprints - pattern[0]) <= tolerances) - indices[0]
    offsets = offsets[(offsets + indices.min() >= 0) & (offsets + indices.max() < len(fingerprints))]
    for index, value in zip(indices[1:], pattern[1:], strict=False):
        if len(offsets):
            offsets = offsets[~(np.abs(fingerprints[offsets + index] - value) > tolerances[offsets + index])]
    return np.asarray(offsets)


def min_run_length(fingerprints: Array, tolerances: Array, copies: int = 1) -> int:
    """How many consecutive samples must be equal to show a copy, in data that has these sorted fingerprints.

    Up to `copies` occurrences of a value do not count as a repeat by chance.
    """
    starts = np.flatnonzero(np.diff(fingerprints, prepend=-np.inf) > tolerances)
    counts = np.diff(starts, append=len(fingerprints))
    repeated = (counts > copies) & (np.abs(fingerprints) > tolerances)[starts]
    if not repeated.any():
        return 1
    share = float(repeated.mean())
    if_independent = ceil(log(_FALSE_MATCH_RATE) / log(min(0.5, share / len(starts))))
    # In a discrete series neighbours are alike, and so agree far more often than independent samples.
    return max(if_independent, HEAD_STEPS if share > _DISCRETE_SHARE else 2)


class FingerprintIndex:
    """Sorted fingerprints, each with its tolerance and its step, in which others can be looked up."""

    def __init__(self, fingerprints: Array, tolerances: Array, steps: Array) -> None:
        order = np.argsort(fingerprints)
        self.fingerprints, self.tolerances, self.steps = fingerprints[order], tolerances[order], steps[order]

    def __len__(self) -> int:
        return len(self.fingerprints)

    def _tolerances_at(self, wanted: Array) -> Array:
        after = np.searchsorted(self.fingerprints, wanted)
        return np.maximum(*(self.tolerances.take(index, mode="clip") for index in (after, after - 1)))

    def find(self, wanted: Array) -> tuple[Array, Array]:
        """For each wanted fingerprint, the first entry that equals it, and how many do."""
        tolerances = self._tolerances_at(wanted)
        first = np.searchsorted(self.fingerprints, wanted - tolerances)
        return first, np.searchsorted(self.fingerprints, wanted + tolerances, "right") - first

    def counts(self, wanted: Array) -> Array:
        return self.find(wanted)[1]

    @cached_property
    def n_equal_pairs(self) -> int:
        return int(self.counts(self.fingerprints).sum() - len(self)) // 2

    def _index_anchors(self, segment: Segment) -> FingerprintIndex:
        present = ~np.isnan(segment.anchors)
        anchors = segment.anchors[present]
        return FingerprintIndex(anchors, self._tolerances_at(anchors), segment.block_edges[:-1][present])

    def _count_anchors(self, segment: Segment) -> int:
        return int(np.count_nonzero(self.counts(segment.anchors))) if len(self) else 0

    def likely_offsets(self, segment: Segment, within: slice) -> list[int]:
        """The steps at which a segment may start, the likeliest first.

        Each anchor that is unique on both sides votes for an offset, which needs half of the possible votes.
        """
        if not self._count_anchors(segment):
            return []
        anchors = self._index_anchors(segment)
        first, counts = self.find(anchors.fingerprints)
        unique = (anchors.counts(anchors.fingerprints) == 1) & (counts <= 1)
        hits = unique & (counts == 1)
        voters = np.sort(anchors.steps[unique])
        hit_positions, hit_offsets = anchors.steps[hits], self.steps[first[hits]] - anchors.steps[hits]
        order = np.lexsort((hit_positions, hit_offsets))
        offsets, starts, votes = np.unique(hit_offsets[order], return_index=True, return_counts=True)
        # A single vote is set against all the anchors in the overlap; several, against those that they span.
        overlap = np.searchsorted(voters, [within.start - offsets, within.stop - offsets])
        spanned = np.searchsorted(voters, hit_positions[order][[starts, starts + votes - 1]])
        spanned[1] += 1
        possible = np.diff(np.where(votes > 1, spanned, overlap), axis=0)[0]
        best = np.argsort(-votes, kind="stable")
        return list(offsets[best][(2 * votes >= possible)[best]].tolist())

    def has_repeats(self, segment: Segment) -> bool:
        """Whether any fingerprint occurs twice, either here or in the segment."""
        return bool(self.n_equal_pairs or self._index_anchors(segment).n_equal_pairs)

    def count_shared(self, segment: Segment, *, discrete: bool = False) -> int:
        """How many of the segment's anchors are here, in any order; 0 if chance explains them."""
        if (shared := self._count_anchors(segment)) < _MIN_SHARED:
            return 0
        anchors = self._index_anchors(segment)
        sizes, repeats = (
            np.array([len(anchors), len(self)], float),
            self.n_equal_pairs + anchors.n_equal_pairs,
        )
        by_chance = 2 * repeats / (sizes @ (sizes - 1)) * sizes.prod()
        return shared if shared > _CHANCE_MARGIN * by_chance + HEAD_STEPS * bool(repeats or discrete) else 0


class SegmentIndex:
    """The anchors of many segments in one sorted array, so that a search need not try each segment in turn.

    Attributes
    ----------
    example
        Any of the segments. It stands for their common value type and feature order.
    min_run
        The `min_run_length` of their anchors.
    """

    def __init__(self, segments: dict[int, Segment], tolerance: float) -> None:
        self.example, self._numbers = next(iter(segments.values())), np.array(list(segments), int)
        self._heads = np.full((len(segments), HEAD_STEPS), np.nan)
        for row, segment in zip(self._heads, segments.values(), strict=True):
            head = segment.anchors[:HEAD_STEPS][np.diff(segment.block_edges[: HEAD_STEPS + 1]).cumprod() == 1]
            row[: len(head)] = head
        anchors = np.concatenate([segment.anchors for segment in segments.values()])
        owners = np.repeat(self._numbers, [len(segment.anchors) for segment in segments.values()])
        order = np.argsort(anchors)[: np.count_nonzero(~np.isnan(anchors))]
        self._anchors, self._owners = anchors[order], owners[order]
        self.min_run = min_run_length(self._anchors, tolerance * np.abs(self._anchors))

    def starting_with(self, fingerprints: Array, tolerances: Array) -> list[int]:
        """The numbers of the segments that begin with these fingerprints."""
        near = np.flatnonzero(~(np.abs(self._heads[:, 0] - fingerprints[0]) > tolerances[0]))
        differs = np.abs(self._heads[near, : len(fingerprints)] - fingerprints) > tolerances
        return list(self._numbers[near[~differs.any(axis=1)]].tolist())

    def sharing(self, index: FingerprintIndex) -> list[int]:
        """The numbers of the segments that have an anchor in `index`."""
        low = np.searchsorted(self._anchors, index.fingerprints - index.tolerances)
        high = np.searchsorted(self._anchors, index.fingerprints + index.tolerances, "right")
        ranges = set(zip(low[high > low].tolist(), high[high > low].tolist(), strict=True))
        return sorted({number for start, stop in ranges for number in self._owners[start:stop].tolist()})
