"""Where in a source the manifest's segments lie."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice, product

import numpy as np

from streampca.errors import InputError
from streampca.manifest.files import FileEntry, FileStamps, Link
from streampca.manifest.fingerprints import tolerance
from streampca.manifest.keys import TimeIndex
from streampca.manifest.manifest import Manifest
from streampca.manifest.matching import DIFFERENT, EQUAL, Match, Matcher
from streampca.manifest.search import PrintIndex, SegmentIndex, changes, run_offsets
from streampca.manifest.segment import HEAD, Segment, time_ranges
from streampca.runs import PAGE
from streampca.typing import Array

_ONE_SERIES = (np.zeros(1, int), np.zeros(1, int))


def _covered(links: list[Link], start: int, stop: int) -> Array:
    """For these positions of a segment, whether one of its links holds them."""
    found = np.zeros(stop - start, bool)
    for link in links:
        found[max(0, link.start - start) : max(0, link.stop - start)] = True
    return found


def copy_or_new_error(name: str) -> InputError:
    return InputError(
        f"{name} has the same values as another file, but they are too few or too alike to show that it is "
        "a copy: if it is one, leave it out; else add it with `partial_fit`"
    )


class Locator:
    """Flags the samples of the parts that were read.

    Attributes:
        flags: for each sample, those of `matching`.
        entries: what the manifest had for the path of each part.
        links: for each part, the absorbed samples that it holds.
        held: for each segment, those links of all the parts, read or not.
        disputed: the segments that some samples differ from.
        rivals: segments whose times some steps may have with other values, with those steps and their index.
        shortest_run: of equal samples that shows a copy, among those that were sought by value.
    """

    def __init__(
        self, manifest: Manifest, matcher: Matcher, stamps: FileStamps, stale: list[int], flags: Array
    ) -> None:
        self.manifest, self.matcher, self.keys, self.stamps = manifest, matcher, matcher.keys, stamps
        self.stale, self.flags = stale, flags
        self.entries: list[FileEntry | None] = [manifest.files.get(name) for name in stamps.names] or [None]
        self.links: dict[int, list[Link]] = defaultdict(list)
        self.held: dict[int, list[Link]] = defaultdict(list)
        for part in set(range(len(self.entries))).difference(stale):
            self._hold(self.entries[part])
        self.disputed: set[int] = set()
        self.rivals: list[tuple[int, slice, TimeIndex]] = []
        self.shortest_run = 1
        self._doubtful: list[tuple[int, slice, TimeIndex, Match]] = []
        self._starts = [steps.start for steps, _ in self.keys.parts]

    def _hold(self, entry: FileEntry | None) -> None:
        for link in entry.links if entry else ():
            self.held[link.segment].append(link)

    def run(self) -> None:
        keys, segments = self.keys, dict(enumerate(self.manifest.segments))
        searched = {number: each for number, each in segments.items() if not self.matcher.shares_clock(each)}
        unnamed = dict(searched)
        if keys.ticks is not None:
            for steps, index in self._time_indexes():
                for number in self._at_times(steps, index):
                    segment = segments[number]
                    assert segment.keys is not None
                    if index.unique and segment.keys.step:
                        self._match_times(number, steps, index)
                    elif len(keys.series) == 1 == len(segment.series):
                        unnamed[number] = segment
                        self.rivals.append((number, steps, index))
                    elif any(named for _, named in self.matcher.series_pairs(segment)):
                        self.rivals.append((number, steps, index))
        if len(keys.series) == 1:
            self._search({number: each for number, each in unnamed.items() if len(each.series) == 1})
        self._settle_doubts()
        self._settle_rivals()
        self._refuse_shuffled(searched)

    def _time_indexes(self) -> Iterator[tuple[slice, TimeIndex]]:
        """Of the whole source; or of each part, where files share times."""
        keys = self.keys
        assert keys.ticks is not None and keys.scale is not None
        if not keys.table and keys.index.unique:
            yield slice(0, keys.n_steps), keys.index
            return
        for part in self.stale:
            if (steps := keys.parts[part][0]).stop > steps.start:
                yield steps, TimeIndex(keys.ticks[steps], keys.scale)

    @cached_property
    def _ranges(self) -> Array:
        return time_ranges(self.manifest.segments)

    @cached_property
    def _all_indexed(self) -> list[SegmentIndex]:
        return self._indexed(dict(enumerate(self.manifest.segments)))

    def _at_times(self, steps: slice, index: TimeIndex) -> Iterator[int]:
        """The segments to compare with these steps, each before the next is asked for.

        Many tables may have the same dates. So a table meets its own segments first, and others only for
        the rows that those leave.
        """
        ticks = index.ticks[[0, -1]]
        if index.order is None and len(index.ticks) == self.keys.n_steps:
            read = self.keys.steps_with(self.matcher.read)
            ticks = index.ticks[[read.argmax(), -1 - read[::-1].argmax()]]
        if not self.keys.table:
            yield from self._overlapping(ticks, index)
            return
        if entry := self.entries[self._part_at(steps)]:
            own = {link.segment for link in entry.links}
        else:
            head = slice(steps.start, min(steps.start + HEAD, steps.stop))
            starting = (each.starting(*self.matcher.prints(head, each.example)) for each in self._all_indexed)
            own = set(chain(*starting))
        yield from sorted(own.intersection(self._overlapping(ticks, index)))
        yield from (number for number in self._at_unplaced_times(steps, index) if number not in own)

    def _at_unplaced_times(self, steps: slice, index: TimeIndex) -> list[int]:
        assert self.keys.ticks is not None
        ticks, unplaced = self.keys.ticks[steps], self.flags[steps] & EQUAL == 0
        if not unplaced.any():
            return []
        first = ticks[unplaced.argmax()]
        ends = [ticks.min(where=unplaced, initial=first), ticks.max(where=unplaced, initial=first)]
        return self._overlapping(np.array(ends), index)

    def _overlapping(self, ticks: Array, index: TimeIndex) -> list[int]:
        """The segments that have times between two ticks."""
        low, high = (
            ticks * 10.0**index.scale.exponent
            + np.array([-1, 1]) * index.scale.as_if_single(int(ticks[1])).precision
        )
        numbers = np.flatnonzero((self._ranges[:, 0] <= high) & (self._ranges[:, 1] >= low)).tolist()
        return [number for number in numbers if self.matcher.shares_clock(self.manifest.segments[number])]

    def _accept(self, number: int, match: Match) -> None:
        self.matcher.mark(match, self.flags)
        if match.different:
            self.disputed.add(number)
        by_members = len(self.keys.series) > 1 and self.keys.axis  # then each file holds every step
        for positions, steps in match.pairs():
            owners = np.zeros_like(steps) if by_members else np.searchsorted(self._starts, steps, "right") - 1
            for part in np.unique(owners).tolist():
                first, last = np.flatnonzero(owners == part)[[0, -1]]
                offset = int(steps[first] - positions[first]) - self._starts[part]
                self.links[part].append(
                    link := Link(number, offset, int(positions[first]), int(positions[last]) + 1)
                )
                self.held[number].append(link)

    def _match_times(self, number: int, steps: slice, index: TimeIndex) -> None:
        segment = self.manifest.segments[number]
        keys, matcher = segment.keys, self.matcher
        assert keys is not None
        # Dates may not say that they went through float32. Equal values at nearly equal times then show it.
        spaced = keys.scale.calendar and min(keys.step, index.step) < np.inf
        near = keys.scale.as_if_single(keys.high) if spaced else keys.scale
        for series, named in matcher.series_pairs(segment):
            match = matcher.compare(segment, matcher.by_time(segment, near, index, steps.start), series)
            if match.different or (match.unproven and not match.equal):
                match = matcher.compare(
                    segment, matcher.by_time(segment, keys.scale, index, steps.start), series
                )
            if not named:
                if match.equal and match.equal >= match.different:
                    self._accept(number, match)
            elif not (match.different and self._may_share_times):
                self._accept(number, match)
            elif match.equal:
                self._doubtful.append((number, steps, index, match))
            else:
                self.rivals.append((number, steps, index))

    def _settle_doubts(self) -> None:
        """Only some rows equal a segment's at their times: by revision, or by chance, as in counts."""
        for number, steps, index, match in self._doubtful:
            entry = self.entries[self._part_at(steps)]
            had = {link.segment for link in entry.links} if entry else set()
            rows = np.concatenate([self.keys.rows(own, match.series[1]).ravel() for _, own in match.pairs()])
            known_otherwise = np.count_nonzero(self.flags[rows] & EQUAL) > match.equal
            by_chance = match.different > match.equal and match.segment.has_repeats
            if number not in had and (known_otherwise or by_chance):
                self.rivals.append((number, steps, index))
            else:
                self._accept(number, match)

    @property
    def _may_share_times(self) -> bool:
        return self.keys.table or self.keys.source.options.get("duplicates") == "keep"

    @cached_property
    def _neighbours(self) -> list[FileEntry]:
        """Of the absorbed files that lie unchanged beside the source's."""
        own = set(self.keys.source.paths)
        return [
            entry for path, entry in self.stamps.unchanged_neighbours(self.manifest.files) if path not in own
        ]

    def _settle_rivals(self) -> None:
        """Rows at a segment's times are other samples only if its own are known to be still there."""
        source = self.keys.source
        if self.keys.table:
            indexes = {steps.start: (steps, index) for _, steps, index in self.rivals}
            relevant = {start: set(self._at_unplaced_times(*each)) for start, each in indexes.items()}
            self.rivals = [each for each in self.rivals if each[0] in relevant[each[1].start]]
        if self._may_share_times and any(self._absent_ticks(*rival) for rival in self.rivals):
            for entry in self._neighbours:
                self._hold(entry)
        for number, steps, index in self.rivals:
            unseen = source.parts and self.entries[self._part_at(steps)] is None
            if unseen and source.options.get("duplicates") == "keep":
                continue
            assert self.keys.ticks is not None
            for absent in self._absent_ticks(number, steps, index):
                self.disputed.add(number)
                for start in range(steps.start, steps.stop, PAGE):
                    ticks = self.keys.ticks[start : min(start + PAGE, steps.stop)]
                    shared = np.flatnonzero(absent.find(ticks, index.scale, index.step) >= 0)
                    rows = self.keys.rows(shared + start, np.arange(len(self.keys.series)))
                    self.flags[rows] |= np.uint8(DIFFERENT) * self.matcher.read[rows]

    def _part_at(self, steps: slice) -> int:
        return bisect_right(self._starts, steps.start) - 1

    def _absent_ticks(self, number: int, steps: slice, index: TimeIndex) -> list[TimeIndex]:
        """The segment's times that are in `index`, although the source lacks their samples."""
        segment, part, found = self.manifest.segments[number], self._part_at(steps), []
        entry, links = self.entries[part], self.held[number]
        had, has = (
            [each for each in own if each.segment == number]
            for own in (entry.links if entry else (), self.links[part])
        )
        assert segment.keys is not None
        for start, stop in segment.pages():
            # A copy elsewhere does not speak for the file that had the samples itself.
            held = np.where(
                _covered(had, start, stop), _covered(has, start, stop), _covered(links, start, stop)
            )
            ticks = segment.keys.ticks.between(start, stop)[~held]
            if len(ticks := ticks[index.find(ticks, segment.keys.scale, segment.keys.step) >= 0]):
                found.append(TimeIndex(ticks, segment.keys.scale))
        return found

    def _indexed(self, segments: dict[int, Segment]) -> list[SegmentIndex]:
        kinds: dict[tuple[str, int], dict[int, Segment]] = defaultdict(dict)
        for number, segment in segments.items():
            kinds[segment.value_type, segment.feature_order][number] = segment
        return [
            SegmentIndex(each, tolerance(self.matcher.value_type, kind)) for (kind, _), each in kinds.items()
        ]

    def _unplaced(self, rows: slice) -> Array:
        return np.flatnonzero(self.matcher.read[rows] & (self.flags[rows] & EQUAL == 0)) + int(rows.start)

    def _candidates(self, part: int, known: SegmentIndex) -> Iterator[tuple[slice, int, PrintIndex]]:
        """Each page of a part, each segment that shares a value with its unplaced rows, and their index."""
        rows = self.keys.part_rows(part)
        for start in range(rows.start, rows.stop, 2 * PAGE):
            if len(places := self._unplaced(page := slice(start, min(start + 2 * PAGE, rows.stop)))):
                index = PrintIndex(*self.matcher.prints(places, known.example), places)
                yield from ((page, number, index) for number in known.sharing(index))

    def _overlay(self, number: int, offset: int, within: slice) -> Match | None:
        segment = self.manifest.segments[number]
        if not any(self.matcher.series_pairs(segment)):
            return None
        pairs = self.matcher.by_offset(segment, offset, within)
        return None if pairs is None else self.matcher.compare(segment, pairs, _ONE_SERIES)

    def _search(self, segments: dict[int, Segment]) -> None:
        """First where each part had its segments, then from its start on, and then anywhere."""
        unmoved = []
        for part in self.stale:
            steps, entry = self.keys.parts[part][0], self.entries[part]
            for link in entry.links if entry else ():
                offset = steps.start + link.offset
                within = slice(offset + link.start, min(steps.stop, offset + link.stop))
                if link.segment in segments and (match := self._overlay(link.segment, offset, within)):
                    if match.equal and not match.different:
                        if link.stop < match.segment.length:  # the file may have caught up with a copy
                            whole = self._overlay(link.segment, offset, slice(within.start, steps.stop))
                            match = whole if whole and not whole.different else match
                        self._accept(link.segment, match)
                    elif match.different:
                        unmoved.append((part, link, match))
        indexes = self._indexed(segments)
        self.shortest_run = max((each.shortest_run for each in indexes), default=1)
        for part in self.stale:
            self._follow_heads(part, indexes)
            for known in indexes:
                self._follow_values(part, known)
        for part, link, match in unmoved:
            entry = self.entries[part]
            assert entry is not None
            rolled = not {each[:2] for each in self.links[part]} <= {each[:2] for each in entry.links}
            moved = self.keys.scale or _covered(self.held[link.segment], link.start, link.stop).all()
            # Other values stand where the samples were, unless those have moved or the file has rolled on.
            if not rolled and (match.equal or not moved):
                self._accept(link.segment, match)

    @cached_property
    def _file_ends(self) -> dict[int, set[int]]:
        """For each segment, the positions at which a file stopped holding it."""
        ends = defaultdict(set)
        for entry in self.manifest.files.values():
            for link in entry.links:
                ends[link.segment].add(link.stop)
        return ends

    def _overlay_or_fork(self, part: int, number: int, offset: int, fewest: int) -> tuple[Match | None, bool]:
        """The segment over a part, and whether that is a copy which grew apart after a known file's end."""
        steps, entry = self.keys.parts[part][0], self.entries[part]
        match = self._overlay(number, offset, steps)
        if match is not None and not match.different:
            return match, False
        own = [
            link.stop for link in (entry.links if entry else ()) if link[:2] == (number, offset - steps.start)
        ]
        # Past the fork, samples are equal only by chance.
        agreeing = match.equal - match.different * match.segment.has_repeats if match else 0
        for end in sorted(self._file_ends[number], reverse=True):
            if end < max(own, default=0) or not steps.start < offset + end < steps.stop:
                continue
            if not (before := self._overlay(number, offset, slice(steps.start, offset + end))):
                continue
            if before.equal < max(1, agreeing):
                break
            if not before.different and self._evidence(before) >= fewest:
                return before, True
            match = before if match is None or before.equal >= match.equal else match
        return match, False

    def _follow_heads(self, part: int, indexes: list[SegmentIndex]) -> None:
        """Whole segments, one after the other, from the start of a part."""
        steps = self.keys.parts[part][0]
        start = steps.start
        while start < steps.stop and self.matcher.read[start] and not self.flags[start] & EQUAL:
            matches, ambiguous = [], False
            for known in indexes:
                head = self.matcher.prints(slice(start, min(start + HEAD, steps.stop)), known.example)
                for number in known.starting(*head):
                    match, segment = self._overlay(number, start, steps), self.manifest.segments[number]
                    if not match or match.equal < segment.count:
                        continue
                    whole = segment.length == steps.stop - steps.start
                    if not self.matcher.shares_clock(segment):
                        # Few equal samples may be chance, unless they are all that the part holds.
                        if segment.count < HEAD and not whole:
                            continue
                        if self._evidence(match) < known.shortest_run and self._is_held(number):  # not moved
                            ambiguous |= whole
                            continue
                    matches.append((segment.count, number, match))
            if not matches:
                if ambiguous:
                    raise copy_or_new_error(self.stamps.shown(part))
                return
            _, number, match = max(matches, key=lambda each: each[0])
            self._accept(number, match)
            start += match.segment.length

    def _is_held(self, number: int) -> bool:
        beside = (link.segment for entry in self._neighbours for link in entry.links)
        return bool(self.held[number]) or number in beside

    def _run_offsets(self, segment: Segment, page: slice, fewest: int) -> list[int]:
        """Where no sample stands out: the segment's end within the page, or the page's start within it."""
        prints, slack = self.matcher.prints(page, segment)
        anchors, loosest = segment.anchors, np.full(len(segment.anchors), slack.max())
        found = []
        if len(last := changes(anchors, loosest)[-fewest:]) == fewest:
            found.append(run_offsets(segment.block_edges[last], anchors[last], prints, slack))
        if segment.edges is None and len(first := changes(prints, slack)[:fewest]) == fewest:
            found.append(-run_offsets(first, prints[first], anchors, loosest))
        # Only periodic values give many.
        return [page.start + offset for each in found if len(each) <= HEAD for offset in each.tolist()]

    def _follow_values(self, part: int, known: SegmentIndex) -> None:
        tried, fewest = set(), known.shortest_run
        for page, number, index in self._candidates(part, known):
            segment = self.manifest.segments[number]
            runs = self._run_offsets(segment, page, fewest) if fewest > 1 else []
            for offset in runs + index.offsets(segment, page):
                if (number, offset) in tried:
                    continue
                tried.add((number, offset))
                match, forked = self._overlay_or_fork(part, number, offset, fewest)
                if match and match.unproven and not forked:  # its blocks may span several files
                    across = self._overlay(number, offset, slice(0, self.keys.n_steps))
                    match = across if across and across.equal and not across.different else match
                if match and (forked or self._is_copy(match, index, fewest)):
                    self._accept(number, match)

    def _evidence(self, match: Match) -> int:
        """How many of the matched samples, among the first, are evidence of a copy."""
        steps = np.concatenate([np.empty(0, int), *(steps for _, steps in islice(match.pairs(), 2))])
        return len(changes(*self.matcher.prints(steps, match.segment)))

    def _is_copy(self, match: Match, index: PrintIndex, fewest: int) -> bool:
        if match.equal < match.different:
            return False
        if self.matcher.shares_clock(match.segment):
            return True
        if fewest > 1:
            return self._evidence(match) - 2 * match.different >= fewest
        return match.equal + match.unproven > 1 or not (match.different or index.has_repeats(match.segment))

    def _refuse_shuffled(self, segments: dict[int, Segment]) -> None:
        for known, part in product(self._indexed(segments), self.stale):
            for _, number, index in self._candidates(part, known):
                if shared := index.shared_with(segments[number], discrete=known.shortest_run > 1):
                    raise InputError(
                        f"{self.stamps.shown(part)} has changed, or repeats samples: at least {shared} of "
                        "those that the model has are in it, but in another order or among others, so its "
                        "new ones cannot be told: add just those with `partial_fit`, or fit afresh"
                    )
