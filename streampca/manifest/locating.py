"""Finding where in a source the manifest's segments lie: by their times, or else by their values."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from streampca.errors import InputError
from streampca.manifest.keys import FileSignatures, TimeIndex, pages
from streampca.manifest.manifest import HEAD_STEPS, Link, Manifest, Segment, overlapping, time_ranges
from streampca.manifest.matching import (
    DIFFERENT,
    EQUAL,
    FingerprintIndex,
    Match,
    Matcher,
    SegmentIndex,
    SeriesPairs,
    find_pattern,
    informative,
)
from streampca.manifest.scan import relative_tolerance
from streampca.model_file.records import PAGE
from streampca.typing import Array

_SINGLE_SERIES = SeriesPairs(np.zeros(1, int), np.zeros(1, int))


def copy_or_new_error(name: str) -> InputError:
    return InputError(
        f"{name} has the same values as another file, but they are too few or too alike to show that it is "
        "a copy: if it is one, leave it out; else add it with `partial_fit`"
    )


def _covered(links: Iterable[Link], number: int, positions: slice) -> Array:
    """For these positions of segment `number`, whether one of the links holds them."""
    covered = np.zeros(positions.stop - positions.start, bool)
    for link in links:
        if link.segment == number:
            covered[max(0, link.start - positions.start) : max(0, link.stop - positions.start)] = True
    return covered


class SegmentMap:
    """Where the manifest's segments have been found in a source. `locate_segments` fills it in.

    Attributes
    ----------
    changed
        The numbers of the parts that were scanned.
    entries, old_links
        For each part, what the manifest has for its path, and the links of that entry.
    flags
        For each sample, the flags of `matching`; 0 if it is aligned with no absorbed sample.
    links
        For each scanned part, the absorbed samples that it holds now.
    links_by_segment
        For each segment, its links to all the parts, scanned or not.
    differing
        The numbers of the segments that some samples differ from.
    min_run
        The longest run of equal samples that the search by value has needed as evidence of a copy.
    """

    def __init__(
        self, manifest: Manifest, matcher: Matcher, signatures: FileSignatures, changed: list[int]
    ) -> None:
        self.manifest, self.matcher, self.keys = manifest, matcher, matcher.keys
        self.signatures, self.changed = signatures, changed
        self.entries = manifest.entries_for(signatures)
        self.old_links = [entry.links if entry else () for entry in self.entries]
        self.flags = np.zeros(self.keys.source.n_samples, np.uint8)
        self.links: dict[int, list[Link]] = defaultdict(list)
        self.links_by_segment: dict[int, list[Link]] = defaultdict(list)
        self.differing: set[int] = set()
        self.min_run = 1
        self._first_steps = [part.steps.start for part in self.keys.parts]
        self._sibling_links: list[Link] | None = None
        for part in set(range(len(self.entries))).difference(changed):
            self.mark_present(self.old_links[part])

    def mark_present(self, links: Iterable[Link]) -> None:
        for link in links:
            self.links_by_segment[link.segment].append(link)

    def part_at(self, step: int) -> int:
        return bisect_right(self._first_steps, step) - 1

    def accept(self, number: int, match: Match) -> None:
        """Take the matched samples to be those of segment `number`, whether they are equal or revised."""
        self.matcher.set_flags(match, self.flags)
        if match.n_different:
            self.differing.add(number)
        file_per_series = len(self.keys.series) > 1 and self.keys.axis  # then each file holds every step
        for positions, steps in match.alignment():
            parts = np.searchsorted(self._first_steps, steps, "right") - 1
            parts = np.zeros_like(steps) if file_per_series else parts
            for part in np.unique(parts).tolist():
                first, last = np.flatnonzero(parts == part)[[0, -1]]
                offset = int(steps[first] - positions[first]) - self._first_steps[part]
                link = Link(number, offset, int(positions[first]), int(positions[last]) + 1)
                self.links[part].append(link)
                self.mark_present([link])

    def read_sibling_links(self) -> list[Link]:
        """The links of the absorbed files that are not in the source, but lie unchanged in its folders."""
        if self._sibling_links is None:
            paths, siblings = set(self.keys.source.paths), self.manifest.unchanged_siblings(self.signatures)
            self._sibling_links = [
                link for path, entry in siblings if path not in paths for link in entry.links
            ]
        return self._sibling_links

    def index_segments(self, numbers: Iterable[int]) -> list[SegmentIndex]:
        """Index these segments, in groups whose fingerprints can be compared with each other."""
        groups: dict[tuple[str, int], dict[int, Segment]] = defaultdict(dict)
        for number in numbers:
            segment = self.manifest.segments[number]
            groups[segment.value_type, segment.feature_order][number] = segment
        return [
            SegmentIndex(segments, relative_tolerance(self.matcher.value_type, value_type))
            for (value_type, _), segments in groups.items()
        ]

    def segments_starting_at(self, steps: slice, index: SegmentIndex) -> list[int]:
        """The indexed segments that begin with the same values as these steps."""
        head = slice(steps.start, min(steps.start + HEAD_STEPS, steps.stop))
        return index.starting_with(*self.matcher.fingerprints(head, index.example))


class _Overlap(NamedTuple):
    """Segment `number` has times in the range of some of the source's steps, whose times are in `times`."""

    number: int
    steps: slice
    times: TimeIndex


class _TimeSearch:
    """Matches segments to the steps that have their times.

    In gridded data, other values at a known time are a revision. Tables, such as one for each station, may
    share their times. A row at a known time with other values is then a *conflict*: it is a new sample if
    the absorbed one is still to be found, and otherwise a revision.
    """

    def __init__(self, found: SegmentMap) -> None:
        self.found, self.keys, self.matcher = found, found.keys, found.matcher
        self.segments = found.manifest.segments
        self.keeps_duplicates = self.keys.source.options.get("duplicates") == "keep"
        self.may_share_times = self.keys.is_table or self.keeps_duplicates
        self.conflicts: list[_Overlap] = []
        self.partial_matches: list[tuple[_Overlap, Match]] = []

    @cached_property
    def _ranges(self) -> Array:
        return time_ranges(self.segments)

    @cached_property
    def _indexes(self) -> list[SegmentIndex]:
        return self.found.index_segments(range(len(self.segments)))

    def run(self) -> list[int]:
        """Match what unique times identify. Returns the segments left for the search by value."""
        ambiguous = []
        for steps, index in self._time_indexes():
            for number in self._candidates(steps, index):
                overlap, segment = _Overlap(number, steps, index), self.segments[number]
                assert segment.times is not None
                if index.unique and segment.times.interval:
                    self._match(overlap)
                elif len(self.keys.series) == 1 == len(segment.series):
                    ambiguous.append(number)
                    self.conflicts.append(overlap)
                elif any(labelled for _, labelled in self.matcher.series_pairs(segment)):
                    self.conflicts.append(overlap)
        return ambiguous

    def _time_indexes(self) -> Iterator[tuple[slice, TimeIndex]]:
        """One index for the whole source; or where its files may share times, one for each scanned part."""
        keys = self.keys
        if keys.has_unique_times:
            yield slice(0, keys.n_steps), keys.index
        elif keys.ticks is not None and keys.scale is not None:
            for part in self.found.changed:
                if (steps := keys.parts[part].steps).stop > steps.start:
                    yield steps, TimeIndex(keys.ticks[steps], keys.scale)

    def _candidates(self, steps: slice, index: TimeIndex) -> Iterator[int]:
        """The segments to compare with these steps. The caller must match each before it asks for the next.

        Many tables may have the same dates. So a table is compared with its own segments first, and with
        others only for the rows that are then left.
        """
        ends = index.ticks[[0, -1]]
        if index.order is None and len(index.ticks) == self.keys.n_steps:
            scanned = self.keys.step_mask(self.matcher.scanned)
            ends = index.ticks[[scanned.argmax(), -1 - scanned[::-1].argmax()]]
        if not self.keys.is_table:
            yield from self._segments_between(ends, index)
            return
        if entry := self.found.entries[self.found.part_at(steps.start)]:
            own = {link.segment for link in entry.links}
        else:
            own = {
                number for group in self._indexes for number in self.found.segments_starting_at(steps, group)
            }
        yield from sorted(own.intersection(self._segments_between(ends, index)))
        yield from (number for number in self._segments_at_unmatched(steps, index) if number not in own)

    def _segments_between(self, ends: Array, index: TimeIndex) -> list[int]:
        """The segments whose range of times overlaps that between two ticks."""
        margin = index.scale.with_float32_precision(int(ends[1])).precision
        low, high = ends * index.scale.unit
        numbers = overlapping(self._ranges, low - margin, high + margin)
        return [number for number in numbers if self.matcher.has_comparable_times(self.segments[number])]

    def _segments_at_unmatched(self, steps: slice, index: TimeIndex) -> list[int]:
        """The segments whose range of times overlaps that of a table's rows that are not yet matched."""
        assert self.keys.ticks is not None
        ticks, unmatched = self.keys.ticks[steps], self.found.flags[steps] & EQUAL == 0
        if not unmatched.any():
            return []
        first = ticks[unmatched.argmax()]
        ends = [ticks.min(where=unmatched, initial=first), ticks.max(where=unmatched, initial=first)]
        return self._segments_between(np.array(ends), index)

    def _match(self, overlap: _Overlap) -> None:
        number, steps, index = overlap
        segment, matcher = self.segments[number], self.matcher
        times = segment.times
        assert times is not None
        # Dates may have gone through float32 without saying so. Equal values at nearly equal times show it,
        # so the looser precision is tried first.
        spaced = times.scale.calendar and min(times.interval, index.interval) < np.inf
        loose = times.scale.with_float32_precision(times.greatest) if spaced else times.scale
        for series, labelled in matcher.series_pairs(segment):
            for scale in dict.fromkeys((loose, times.scale)):
                match = matcher.compare(
                    segment, matcher.align_by_time(segment, scale, index, steps.start), series
                )
                if not match.n_different and (match.n_equal or not match.n_unverified):
                    break
            if not labelled:  # then only the values can show that it is the same series
                if match.n_equal and match.n_equal >= match.n_different:
                    self.found.accept(number, match)
            elif not (match.n_different and self.may_share_times):
                self.found.accept(number, match)
            elif match.n_equal:
                self.partial_matches.append((overlap, match))
            else:
                self.conflicts.append(overlap)

    def resolve_partial_matches(self) -> None:
        """Where only some rows equal a segment's, decide between a revision and chance, as in counts."""
        found = self.found
        for overlap, match in self.partial_matches:
            had_it = any(
                link.segment == overlap.number for link in found.old_links[found.part_at(overlap.steps.start)]
            )
            rows = [self.keys.rows(steps, match.series.source).ravel() for _, steps in match.alignment()]
            matched_elsewhere = np.count_nonzero(found.flags[np.concatenate(rows)] & EQUAL) > match.n_equal
            by_chance = match.n_different > match.n_equal and match.segment.has_repeats
            if not had_it and (matched_elsewhere or by_chance):
                self.conflicts.append(overlap)
            else:
                found.accept(overlap.number, match)

    def resolve_conflicts(self) -> None:
        """Flag as different the rows at the times of absorbed samples that have been found nowhere."""
        found, keys, conflicts = self.found, self.keys, self.conflicts
        if keys.is_table:
            tables = {steps.start: (steps, index) for _, steps, index in conflicts}
            relevant = {start: set(self._segments_at_unmatched(*table)) for start, table in tables.items()}
            conflicts = [overlap for overlap in conflicts if overlap.number in relevant[overlap.steps.start]]
        if self.may_share_times and any(map(self._times_not_found, conflicts)):
            found.mark_present(found.read_sibling_links())
        for overlap in conflicts:
            number, steps, index = overlap
            if self.keeps_duplicates and keys.source.files and not found.entries[found.part_at(steps.start)]:
                continue  # a new file, which is allowed to repeat times
            assert keys.ticks is not None
            for missing in self._times_not_found(overlap):
                found.differing.add(number)
                for page in pages(steps.start, steps.stop):
                    shared = np.flatnonzero(missing.find(keys.ticks[page], index.scale, index.interval) >= 0)
                    rows = keys.rows(shared + page.start, np.arange(len(keys.series)))
                    found.flags[rows] |= np.uint8(DIFFERENT) * self.matcher.scanned[rows]

    def _times_not_found(self, overlap: _Overlap) -> list[TimeIndex]:
        """The segment's times that the source has although it lacks their samples, a page at a time."""
        number, steps, index = overlap
        found, segment, part = self.found, self.segments[number], self.found.part_at(steps.start)
        times = segment.times
        assert times is not None
        result = []
        for page in segment.pages():
            had, has, anywhere = (
                _covered(links, number, page)
                for links in (found.old_links[part], found.links[part], found.links_by_segment[number])
            )
            # A file that had the samples itself must still have them, even if a copy is elsewhere.
            ticks = times.ticks[page][~np.where(had, has, anywhere)]
            if len(ticks := ticks[index.find(ticks, times.scale, times.interval) >= 0]):
                result.append(TimeIndex(ticks, times.scale))
        return result


class _ValueSearch:
    """Matches segments to a single series by their fingerprints, where times are absent or repeat."""

    def __init__(self, found: SegmentMap) -> None:
        self.found, self.keys, self.matcher = found, found.keys, found.matcher
        self.segments = found.manifest.segments

    def run(self, numbers: list[int]) -> None:
        """Look for these segments: where each part had them, then from its start on, and then anywhere."""
        found = self.found
        replaced = self._match_in_place(set(numbers))
        indexes = found.index_segments(numbers)
        found.min_run = max((index.min_run for index in indexes), default=1)
        for part in found.changed:
            self._match_from_start(part, indexes)
            for index in indexes:
                self._match_anywhere(part, index)
        # Other values where samples were are a revision, unless the samples have moved to another file, or
        # the file is a rolling window that has moved on.
        for part, link, match in replaced:
            old, new = (
                {link.alignment for link in links} for links in (found.old_links[part], found.links[part])
            )
            present = _covered(
                found.links_by_segment[link.segment], link.segment, slice(link.start, link.stop)
            )
            if new <= old and (match.n_equal or not (self.keys.scale or present.all())):
                found.accept(link.segment, match)

    def _compare_at(self, number: int, offset: int, within: slice) -> Match | None:
        """Compare a segment, laid over the source from step `offset` on; None if their labels disagree."""
        segment = self.segments[number]
        if not any(self.matcher.series_pairs(segment)):
            return None
        alignment = self.matcher.align_by_offset(segment, offset, within)
        return None if alignment is None else self.matcher.compare(segment, alignment, _SINGLE_SERIES)

    def _evidence(self, match: Match) -> int:
        """How many of the matched samples are informative, counting only the first two pages."""
        steps = np.concatenate([np.empty(0, int), *(steps for _, steps in islice(match.alignment(), 2))])
        return len(informative(*self.matcher.fingerprints(steps, match.segment)))

    def _match_in_place(self, numbers: set[int]) -> list[tuple[int, Link, Match]]:
        """Accept the recorded links that still hold. Returns those where other values now stand."""
        replaced = []
        for part in self.found.changed:
            steps = self.keys.parts[part].steps
            for link in self.found.old_links[part]:
                offset = steps.start + link.offset
                within = slice(offset + link.start, min(steps.stop, offset + link.stop))
                if link.segment not in numbers or not (
                    match := self._compare_at(link.segment, offset, within)
                ):
                    continue
                if match.n_different:
                    replaced.append((part, link, match))
                elif match.n_equal:
                    if link.stop < match.segment.n_steps:  # the file may have caught up with a longer copy
                        longer = self._compare_at(link.segment, offset, slice(within.start, steps.stop))
                        match = longer if longer and not longer.n_different else match
                    self.found.accept(link.segment, match)
        return replaced

    def _match_from_start(self, part: int, indexes: list[SegmentIndex]) -> None:
        """Match whole segments, one after the other, from the start of a part."""
        found, steps = self.found, self.keys.parts[part].steps
        start = steps.start
        while start < steps.stop and self.matcher.scanned[start] and not found.flags[start] & EQUAL:
            matches, ambiguous = {}, False
            for index in indexes:
                for number in found.segments_starting_at(slice(start, steps.stop), index):
                    match, segment = self._compare_at(number, start, steps), self.segments[number]
                    if not match or match.n_equal < segment.n_samples:
                        continue
                    if not self.matcher.has_comparable_times(segment):
                        # A few equal samples may be chance, unless they are all that the part holds.
                        fills_part = segment.n_steps == steps.stop - steps.start
                        if segment.n_samples < HEAD_STEPS and not fills_part:
                            continue
                        # Little evidence will do for a file that has moved, but not for a second copy.
                        if self._evidence(match) < index.min_run and self._is_present(number):
                            ambiguous |= fills_part
                            continue
                    matches[number] = match
            if not matches:
                if ambiguous:
                    raise copy_or_new_error(self.keys.part_name(part))
                return
            longest = max(matches, key=lambda number: self.segments[number].n_samples)
            found.accept(longest, matches[longest])
            start += self.segments[longest].n_steps

    def _is_present(self, number: int) -> bool:
        """Whether a part of the source, or a file beside it, holds some of this segment."""
        return bool(self.found.links_by_segment[number]) or any(
            link.segment == number for link in self.found.read_sibling_links()
        )

    def _candidates(self, part: int, segments: SegmentIndex) -> Iterator[tuple[slice, int, FingerprintIndex]]:
        """Yield a page of a part, a segment that shares a value with its unmatched rows, and their index."""
        rows = self.keys.parts[part].rows
        for page in pages(rows.start, rows.stop, 2 * PAGE):
            unmatched = self.matcher.scanned[page] & (self.found.flags[page] & EQUAL == 0)
            if len(steps := np.flatnonzero(unmatched) + page.start):
                index = FingerprintIndex(*self.matcher.fingerprints(steps, segments.example), steps)
                yield from ((page, number, index) for number in segments.sharing(index))

    def _match_anywhere(self, part: int, segments: SegmentIndex) -> None:
        """Try each offset that equal fingerprints suggest, and accept those with enough evidence."""
        tried, min_run = set(), segments.min_run
        for page, number, index in self._candidates(part, segments):
            segment = self.segments[number]
            offsets = self._offsets_of_runs(segment, page, min_run) if min_run > 1 else []
            for offset in offsets + index.likely_offsets(segment, page):
                if (number, offset) in tried:
                    continue
                tried.add((number, offset))
                match, forked = self._compare_up_to_fork(part, number, offset, min_run)
                if match and match.n_unverified and not forked:  # its blocks may span several files
                    across = self._compare_at(number, offset, slice(0, self.keys.n_steps))
                    match = across if across and across.agrees else match
                if match and (forked or self._is_copy(match, index, min_run)):
                    self.found.accept(number, match)

    def _offsets_of_runs(self, segment: Segment, page: slice, length: int) -> list[int]:
        """For data with no unique values: seek the segment's end in the page, and the page's start in it."""
        fingerprints, tolerances = self.matcher.fingerprints(page, segment)
        anchors, loosest = segment.anchors, np.full(len(segment.anchors), tolerances.max())
        results = []
        if len(last := informative(anchors, loosest)[-length:]) == length:
            results.append(find_pattern(segment.block_edges[last], anchors[last], fingerprints, tolerances))
        if segment.edges is None and len(first := informative(fingerprints, tolerances)[:length]) == length:
            results.append(-find_pattern(first, fingerprints[first], anchors, loosest))
        # Only periodic values give many offsets, and those show nothing.
        few = (offsets.tolist() for offsets in results if len(offsets) <= HEAD_STEPS)
        return [page.start + offset for offsets in few for offset in offsets]

    @cached_property
    def _file_ends(self) -> dict[int, set[int]]:
        """For each segment, the positions at which some recorded file stops holding it."""
        ends = defaultdict(set)
        for entry in self.found.manifest.files.values():
            for link in entry.links:
                ends[link.segment].add(link.stop)
        return ends

    def _compare_up_to_fork(
        self, part: int, number: int, offset: int, min_run: int
    ) -> tuple[Match | None, bool]:
        """Compare a segment with a part, and say whether the part is a fork of it.

        A fork is a copy of a recorded file that has since gained other samples than the original. Its match
        stops where that file ended.
        """
        steps = self.keys.parts[part].steps
        match = self._compare_at(number, offset, steps)
        if match is not None and not match.n_different:
            return match, False
        alignment = number, offset - steps.start
        own_end = max(
            (link.stop for link in self.found.old_links[part] if link.alignment == alignment), default=0
        )
        # Past the fork, samples are equal only by chance.
        n_agreeing = match.n_equal - match.n_different * match.segment.has_repeats if match else 0
        for end in sorted(self._file_ends[number], reverse=True):
            if end < own_end or not steps.start < offset + end < steps.stop:
                continue
            if not (prefix := self._compare_at(number, offset, slice(steps.start, offset + end))):
                continue
            if prefix.n_equal < max(1, n_agreeing):
                break
            if not prefix.n_different and self._evidence(prefix) >= min_run:
                return prefix, True
            if match is None or prefix.n_equal >= match.n_equal:
                match = prefix
        return match, False

    def _is_copy(self, match: Match, index: FingerprintIndex, min_run: int) -> bool:
        """Whether a match is too good to be chance."""
        if match.n_equal < match.n_different:
            return False
        if self.matcher.has_comparable_times(match.segment):
            return True
        if min_run > 1:
            return self._evidence(match) - 2 * match.n_different >= min_run
        if match.n_equal + match.n_unverified > 1:
            return True
        return not (match.n_different or index.has_repeats(match.segment))

    def refuse_shuffled(self, numbers: list[int]) -> None:
        """Raise if the rows that are still unmatched hold samples of these segments in another order."""
        for segments, part in product(self.found.index_segments(numbers), self.found.changed):
            for _, number, index in self._candidates(part, segments):
                if shared := index.count_shared(self.segments[number], discrete=segments.min_run > 1):
                    raise InputError(
                        f"{self.keys.part_name(part)} has changed, or repeats samples: at least {shared} of "
                        "those that the model has are in it, but in another order or among others, so its "
                        "new ones cannot be told: add just those with `partial_fit`, or fit afresh"
                    )


def locate_segments(
    manifest: Manifest, matcher: Matcher, signatures: FileSignatures, changed: list[int]
) -> SegmentMap:
    """Find the absorbed samples in the parts that were scanned."""
    found, segments = SegmentMap(manifest, matcher, signatures, changed), manifest.segments
    by_time, by_value = _TimeSearch(found), _ValueSearch(found)
    untimed = [number for number, segment in enumerate(segments) if not matcher.has_comparable_times(segment)]
    ambiguous = by_time.run()
    if len(matcher.keys.series) == 1:
        by_value.run(
            [number for number in dict.fromkeys(untimed + ambiguous) if len(segments[number].series) == 1]
        )
    by_time.resolve_partial_matches()
    by_time.resolve_conflicts()
    by_value.refuse_shuffled(untimed)
    return found
