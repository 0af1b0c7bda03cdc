"""Searching for a segment's samples by their fingerprints, where no time names them.

Different samples may well be equal, as in counts, so it takes a run of equal samples to show a copy.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from streampca.eigensystem import Array
from streampca.manifest.segment import HEAD, Segment

_FEWEST_SHARED = 3
_BEYOND_CHANCE = 4  # times as many equal samples as the data's own repeats would give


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

    def _of_anchors(self, segment: Segment) -> PrintIndex:
        filled = ~np.isnan(segment.anchors)
        anchors = segment.anchors[filled]
        return PrintIndex(anchors, self._slack_at(anchors), segment.block_edges[:-1][filled])

    def _count_of(self, segment: Segment) -> int:
        return int(np.count_nonzero(self._find(segment.anchors)[1])) if len(self.prints) else 0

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

    def shared_with(self, segment: Segment) -> int:
        """How many of the segment's samples are here, in any order; 0 where chance explains them."""
        if (shared := self._count_of(segment)) < _FEWEST_SHARED:
            return 0
        own = self._of_anchors(segment)
        sizes, repeats = (
            np.array([len(own.prints), len(self.prints)], float),
            self.equal_pairs + own.equal_pairs,
        )
        expected = 2 * repeats / (sizes @ (sizes - 1)) * sizes.prod()
        return shared if shared > _BEYOND_CHANCE * expected + HEAD * bool(repeats) else 0


class Heads:
    """The first fingerprints of segments, which find them even where no sample is unlike the rest."""

    def __init__(self, segments: dict[int, Segment]) -> None:
        self.numbers = np.array(list(segments), int)
        self.prints = np.full((len(segments), HEAD), np.nan)
        for row, segment in zip(self.prints, segments.values(), strict=True):
            head = segment.anchors[:HEAD][np.diff(segment.block_edges[: HEAD + 1]).cumprod() == 1]
            row[: len(head)] = head

    def starting(self, prints: Array, slack: Array) -> list[int]:
        """The segments that begin with these fingerprints."""
        differs = np.abs(self.prints[:, : len(prints)] - prints) > slack
        return list(self.numbers[~differs.any(axis=1)].tolist())
