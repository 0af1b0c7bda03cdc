"""Searching for a segment's samples by their fingerprints, where no time names them.

Different samples may well be equal, as in counts, so it takes a run of equal samples to show a copy.
"""

from __future__ import annotations

from functools import cached_property
from math import ceil, log

import numpy as np

from streampca.manifest.segment import HEAD, Segment
from streampca.typing import Array

_FEWEST_SHARED = 3
_BEYOND_CHANCE = 4  # times as many equal samples as the data's own repeats would give
_DISCRETE = 0.02  # the share of values that repeat
_NEGLIGIBLE = 1e-9  # the chance of a run that is taken to show a copy


def changes(prints: Array, slack: Array) -> Array:
    """Where samples are neither zero nor like the one before. Only those are evidence of a copy."""
    return np.flatnonzero((np.abs(prints) > slack) & ~(np.abs(np.diff(prints, prepend=np.nan)) <= slack))


def run_offsets(places: Array, wanted: Array, prints: Array, slack: Array) -> Array:
    """The offsets at which `prints[places + offset]` are the `wanted`. A NaN stands for any but the first."""
    offsets = np.flatnonzero(np.abs(prints - wanted[0]) <= slack) - places[0]
    offsets = offsets[(offsets + places.min() >= 0) & (offsets + places.max() < len(prints))]
    for place, value in zip(places[1:], wanted[1:], strict=False):
        if len(offsets):
            offsets = offsets[~(np.abs(prints[offsets + place] - value) > slack[offsets + place])]
    return np.asarray(offsets)


def shortest_run(prints: Array, slack: Array | float, copies: int = 1) -> int:
    """How many samples like these must agree to show a copy: the more, the more of them repeat.

    `prints` ascend, and copies may account for so many of each.
    """
    starts = np.flatnonzero(np.diff(prints, prepend=-np.inf) > slack)
    repeated = (np.diff(starts, append=len(prints)) > copies) & (np.abs(prints) > slack)[starts]
    if not repeated.any():
        return 1
    share = float(repeated.mean())
    independent = ceil(log(_NEGLIGIBLE) / log(min(0.5, share / len(starts))))
    # In a discrete series neighbours are alike, and so agree far more often than independent samples.
    return max(independent, HEAD if share > _DISCRETE else 2)


class PrintIndex:
    """Fingerprints in order, with how far each may be off and its step, so that others can be looked up."""

    def __init__(self, prints: Array, slack: Array, steps: Array) -> None:
        order = np.argsort(prints)
        self.prints, self.slack, self.steps = prints[order], slack[order], steps[order]

    def _slack_at(self, wanted: Array) -> Array:
        after = np.searchsorted(self.prints, wanted)
        return np.maximum(self.slack.take(after, mode="clip"), self.slack.take(after - 1, mode="clip"))

    def _find(self, wanted: Array) -> tuple[Array, Array]:
        """For each, the first entry that is equal, and how many are."""
        slack = self._slack_at(wanted)
        low = np.searchsorted(self.prints, wanted - slack)
        return low, np.searchsorted(self.prints, wanted + slack, "right") - low

    @cached_property
    def equal_pairs(self) -> int:
        return int(self._find(self.prints)[1].sum() - len(self.prints)) // 2

    def counts(self, wanted: Array) -> Array:
        return self._find(wanted)[1]

    def _of_anchors(self, segment: Segment) -> PrintIndex:
        filled = ~np.isnan(segment.anchors)
        anchors = segment.anchors[filled]
        return PrintIndex(anchors, self._slack_at(anchors), segment.block_edges[:-1][filled])

    def _count_of(self, segment: Segment) -> int:
        return int(np.count_nonzero(self.counts(segment.anchors))) if len(self.prints) else 0

    def offsets(self, segment: Segment, within: slice) -> list[int]:
        """The steps at which the segment may start: half of its distinctive samples there must be found."""
        if not self._count_of(segment):
            return []
        own = self._of_anchors(segment)
        low, found = self._find(own.prints)
        distinctive = (own._find(own.prints)[1] == 1) & (found <= 1)
        hits = distinctive & (found == 1)
        places = np.sort(own.steps[distinctive])
        hit_places, hit_offsets = own.steps[hits], self.steps[low[hits]] - own.steps[hits]
        order = np.lexsort((hit_places, hit_offsets))
        offsets, firsts, votes = np.unique(hit_offsets[order], return_index=True, return_counts=True)
        # A lone one must speak for all of the overlap; several, for the stretch that they span.
        overlap = np.searchsorted(places, [within.start - offsets, within.stop - offsets])
        stretch = np.searchsorted(places, hit_places[order][[firsts, firsts + votes - 1]])
        stretch[1] += 1
        possible = np.diff(np.where(votes > 1, stretch, overlap), axis=0)[0]
        best = np.argsort(-votes, kind="stable")
        return list(offsets[best][(2 * votes >= possible)[best]].tolist())

    def has_repeats(self, segment: Segment) -> bool:
        return bool(self.equal_pairs or self._of_anchors(segment).equal_pairs)

    def shared_with(self, segment: Segment, *, discrete: bool = False) -> int:
        """How many of the segment's samples are here, in any order; 0 where chance explains them."""
        if (shared := self._count_of(segment)) < _FEWEST_SHARED:
            return 0
        own = self._of_anchors(segment)
        sizes, repeats = (
            np.array([len(own.prints), len(self.prints)], float),
            self.equal_pairs + own.equal_pairs,
        )
        expected = 2 * repeats / (sizes @ (sizes - 1)) * sizes.prod()
        return shared if shared > _BEYOND_CHANCE * expected + HEAD * bool(repeats or discrete) else 0


class SegmentIndex:
    """The anchors of segments whose fingerprints are comparable, so that a source need not meet each in turn.

    Attributes:
        example: any of the segments.
        shortest_run: see the function.
    """

    def __init__(self, segments: dict[int, Segment], tolerance: float) -> None:
        self.example, self._numbers = next(iter(segments.values())), np.array(list(segments), int)
        self._heads = np.full((len(segments), HEAD), np.nan)
        for row, segment in zip(self._heads, segments.values(), strict=True):
            head = segment.anchors[:HEAD][np.diff(segment.block_edges[: HEAD + 1]).cumprod() == 1]
            row[: len(head)] = head
        anchors = np.concatenate([each.anchors for each in segments.values()])
        owners = np.repeat(self._numbers, [len(each.anchors) for each in segments.values()])
        order = np.argsort(anchors)[: np.count_nonzero(~np.isnan(anchors))]
        self._anchors, self._owners = anchors[order], owners[order]
        self.shortest_run = shortest_run(self._anchors, tolerance * np.abs(self._anchors))

    def starting(self, prints: Array, slack: Array) -> list[int]:
        """The segments that begin with these fingerprints, even where no sample is unlike the rest."""
        near = np.flatnonzero(~(np.abs(self._heads[:, 0] - prints[0]) > slack[0]))
        differs = np.abs(self._heads[near, : len(prints)] - prints) > slack
        return list(self._numbers[near[~differs.any(axis=1)]].tolist())

    def sharing(self, index: PrintIndex) -> list[int]:
        """The segments that have an anchor among these fingerprints."""
        if len(index.prints) > len(self._anchors):
            return list(np.unique(self._owners[index.counts(self._anchors) > 0]).tolist())
        low = np.searchsorted(self._anchors, index.prints - index.slack)
        high = np.searchsorted(self._anchors, index.prints + index.slack, "right")
        spans = set(zip(low[high > low].tolist(), high[high > low].tolist(), strict=True))
        return sorted({number for start, stop in spans for number in self._owners[start:stop].tolist()})
