"""A source against a manifest: each sample is known and equal, known but different, new, or waiting."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.graph import Resources
from streampca.manifest.files import FileEntry, FileStamps, Link, joined
from streampca.manifest.fingerprints import projection, tolerance
from streampca.manifest.keys import SampleKeys
from streampca.manifest.locating import Locator
from streampca.manifest.manifest import Manifest
from streampca.manifest.matching import DIFFERENT, EQUAL, HOLE, UNPROVEN, Matcher
from streampca.manifest.scan import BLANK, GAPPY, Scan
from streampca.manifest.segment import StepKeys, position_weights
from streampca.manifest.unfinished import Expectation, boxes_of, newest, unfinished
from streampca.readers import Source
from streampca.readers.unwritten import with_unwritten
from streampca.runs import PAGE

_INHERITED = 16  # a flag beside those of `matching`


def _check_identifiable(manifest: Manifest, keys: SampleKeys) -> None:
    if keys.scale is not None:
        if manifest.calendar not in (None, keys.scale.calendar):
            raise InputError("the model's times are of another calendar or kind than these: convert them")
    elif manifest.calendar is not None:
        raise InputError(
            "the model knows its samples by time, but some of these have none: if they are being written, "
            "wait until that ends; else add them with `partial_fit`"
        )
    elif keys.source.labels is None and not keys.source.paths:
        raise InputError("`update` takes files or labelled data: add a bare array with `partial_fit`")


def _runs(marked: Array) -> list[slice]:
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).tolist()
    return list(map(slice, edges[::2], edges[1::2]))


@dataclass(frozen=True)
class Request:
    """How an update is to go.

    Attributes:
        lag: how much of the source's newest part is left for later, in steps or, if `timed`, in seconds.
        keep: whether samples that differ from the absorbed ones are passed over, and not refused.
        reread_waiting: whether unchanged files are read too, to learn which of their samples wait.
        drops_gaps: whether the model leaves out samples that have gaps.
        verify: whether the rows marked are just the model's samples, by their moments; None if unknown.
    """

    expectation: Expectation | None
    drops_gaps: bool
    verify: Callable[[SampleKeys, Array], bool | None]
    lag: float | None = None
    timed: bool = False
    keep: bool = False
    reread_waiting: bool = False


class Comparison:
    """Reads what may have changed, and sorts the samples. `stack` keeps any scratch file until it closes.

    Attributes:
        keys: of the source, which shows its unwritten parts as the fill value.
        known, new: the samples that the model has, and those to add.
        n_revised, n_waiting, n_unproven: how many differ and were passed over; are left for later; and
            count as known although their values could not be compared.
        n_refilled: how many of the new samples had been left out before.
    """

    def __init__(
        self,
        manifest: Manifest,
        source: Source,
        order: Array | None,
        request: Request,
        resources: Resources,
        stack: ExitStack,
    ) -> None:
        self.manifest, self.request = manifest.flush(), request
        self.keys = keys = SampleKeys.of(with_unwritten(source))
        _check_identifiable(manifest, keys)
        self.stamps = FileStamps(keys)
        self.known, self.new = np.zeros((2, source.n_samples), bool)
        self.n_revised = self.n_unproven = self.n_refilled = self.n_waiting = 0
        self.stale: list[int] = []
        self.settled: dict[int, tuple[Link, ...]] = {}
        read = self._choose_rows()
        self.n_waiting += self._cut_lines()
        if not self.stale:
            return
        features = np.arange(source.n_features) if order is None else order
        orders = [features, *(each[features] for each in manifest.feature_orders)]
        vectors = [projection(source.n_features)[each] for each in orders]
        boxes = boxes_of(keys, self.stamps, read, request.expectation, order, resources, stack)
        self.scan = Scan(keys, read, boxes, vectors, resources, stack)
        self.matcher, flags = Matcher(keys, self.scan, read), np.zeros(len(read), np.uint8)
        self.locator = Locator(manifest, self.matcher, self.stamps, self.stale, flags)
        self.locator.run()
        self._sort(flags, read, unfinished(keys, source, self.stamps, self.scan, resources))

    def _choose_rows(self) -> Array:
        """The rows to read: those of parts that may have changed, less the settled start of a store."""
        keys, stamps, manifest = self.keys, self.stamps, self.manifest
        read = np.zeros(len(self.known), bool)
        for part in range(len(keys.parts)):
            rows = keys.part_rows(part)
            entry = manifest.files.get(stamps.names[part]) if stamps.names else None
            unread = entry and entry.stamp and not (entry.waiting and self.request.reread_waiting)
            if entry and unread and entry.stamp == stamps.stamp(part):
                self.known[rows] = True
                self.n_waiting += entry.waiting
                continue
            if manifest.inherited and not entry and stamps.names and manifest.inherited.is_intact(keys, part):
                self.known[rows] = True
                continue
            self.stale.append(part)
            read[rows] = True
            if entry and entry.settled and stamps.settled(part, entry.settled)[1] == entry.settled_stamp:
                self._leave_settled(part, entry, read)
        return read

    def _leave_settled(self, part: int, entry: FileEntry, read: Array) -> None:
        keys, rows = self.keys, self.keys.part_rows(part)
        if entry.settled * keys.stride > keys.parts[part][0].stop - keys.parts[part][0].start:
            return
        start = entry.settled * keys.stride
        for link in entry.links:  # a block is compared whole
            edges = self.manifest.segments[link.segment].block_edges + link.offset
            if edges[0] < start < edges[-1]:
                start = int(edges[np.searchsorted(edges, start, "right") - 1])
        shape = (-1, *keys.source.sample_shape[1:])
        settled = (*[slice(None)] * keys.axis, slice(0, max(0, start) // keys.stride))
        read[rows].reshape(shape)[settled], self.known[rows].reshape(shape)[settled] = False, True
        self.settled[part] = entry.links

    def _cut_lines(self) -> int:
        """The last lines with no line end, but for those that a fit has taken as they were."""
        entries = (self.manifest.files.get(name) for name in self.stamps.names)
        pairs = zip(self.keys.source.parts, entries, strict=True)
        return sum(
            part.cut_line and not (entry and entry.count > part.stop - part.start) for part, entry in pairs
        )

    def _sort(self, flags: Array, read: Array, unwritten: Array) -> None:
        request, keys = self.request, self.keys
        self.known |= flags & EQUAL > 0
        if (inherited := self.manifest.inherited) is not None:
            flags[inherited.claims(keys, self.stale, read & (flags == 0))] = _INHERITED
            self._check_inherited(flags)
        revised = (flags & (DIFFERENT | UNPROVEN) > 0) & ~self.known
        self.n_revised = int(np.count_nonzero(revised))
        self.n_unproven += int(np.count_nonzero((flags & UNPROVEN > 0) & self.known))
        if self.n_revised and not request.keep:
            raise self._revision(revised, flags)
        self.known |= revised
        self.revised = revised if self.n_revised else None
        self.adopted = (flags == _INHERITED) & ~revised if inherited else None
        unusable = self.scan.flags & (BLANK | GAPPY * request.drops_gaps) > 0
        skipped = unusable & (flags & HOLE > 0) & ~self.known
        self.new = read & ~self.known & ~skipped
        self.waiting = self.new & unwritten
        self.new &= ~unwritten
        self.lagging = None
        if request.lag is not None:
            self.lagging = self.new & newest(keys, self.new | self.known, request.lag, request.timed)
            self.new &= ~self.lagging
            self.waiting |= self.lagging
        self._drop_copies()
        self.n_waiting += int(np.count_nonzero(self.waiting))
        self.n_refilled = int(np.count_nonzero(self.new & (flags & HOLE > 0)))
        if not request.keep:
            self._check_none_lost()

    def _check_inherited(self, flags: Array) -> None:
        """Samples with no fingerprints can be checked only all together, by their moments."""
        assert self.manifest.inherited is not None
        if not (claimed := flags == _INHERITED).any():
            return
        same = self.request.verify(self.keys, self.known | claimed)
        if same is None:
            self.manifest.inherited.check_unverified(self.keys, self.stale, claimed)
            self.n_unproven += int(np.count_nonzero(claimed))
        if same is False:
            flags[claimed] = DIFFERENT
        else:
            self.known |= claimed

    def _part_of(self, row: int) -> int:
        return next(part for part in self.stale if row < self.keys.part_rows(part).stop)

    def _revision(self, revised: Array, flags: Array) -> InputError:
        row = int(revised.argmax())
        name, keys = self.stamps.shown(self._part_of(row)), self.keys
        when = keys.time_of(row)
        where = f"{self.n_revised:,} sample(s)" + (f", from {when} on," if when else "")
        if not (flags[revised] & DIFFERENT).any():
            return InputError(
                f"{name} has {where} that the model has seen, but too few of a long record to be "
                "compared: pass more of the earlier samples, or revised='keep' to take them as seen"
            )
        others = (
            "pass the earlier rows with them, or use `partial_fit`"
            if keys.table or keys.scale is None
            else "give ensemble members a `member` coordinate, or use `partial_fit`"
        )
        beside = self.stamps.unchanged_neighbours(self.manifest.files)
        homes = (
            path
            for path, entry in beside
            if any(link.segment in self.locator.disputed for link in entry.links)
        )
        origin = next((f" from {path}" for path in homes), "")
        return InputError(
            f"{name} has changed: {where} differ from those that the model absorbed{origin}, which cannot "
            "be taken out. Fit afresh, or pass revised='keep' to leave the model's as they are; `lag` lets "
            f"recent samples settle first. If these are other samples, {others}"
        )

    def _check_none_lost(self) -> None:
        """A file that only lost samples is being rewritten, or was cut short."""
        entries = {part: entry for part in self.stale if (entry := self.locator.entries[part])}
        if (
            not entries
            or self.new.any()
            or self.waiting.any()
            or self.keys.source.notes.get("repeated_times")
        ):
            return
        held = {part: np.count_nonzero(self.known[self.keys.part_rows(part)]) for part in self.stale}
        held = {part: count + self.stamps.parts[part].cut_line for part, count in held.items()}
        if sum(held.values()) < sum(entry.count for entry in entries.values()):
            part = next(part for part, entry in entries.items() if held[part] < entry.count)
            raise InputError(
                f"{self.stamps.shown(part)} has changed: it lacks samples that the model took from it, which "
                "cannot be taken out. Restore it, fit afresh, or pass revised='keep' to keep them"
            )

    def _drop_copies(self) -> None:
        """New files that are copies of each other count once."""
        if len(self.stale) < 2 or not (self.keys.table or self.keys.scale is None):
            return  # the reader has compared repeated times
        firsts: dict[tuple[int, ...], list[float]] = {}
        for part in self.stale:
            rows = self.keys.part_rows(part)
            if not (count := rows.stop - rows.start) or not self.new[rows].all():
                continue
            total = np.zeros(2)
            for start in range(0, count, PAGE):
                table = self.scan.table[rows.start + start : min(rows.start + start + PAGE, rows.stop)]
                total += position_weights(np.arange(start, start + len(table))) @ table[:, :2]
            times = () if self.keys.ticks is None else self.keys.ticks[[rows.start, rows.stop - 1]].tolist()
            earlier = firsts.setdefault((count, *times), [])
            slack = total[0] * tolerance(self.matcher.value_type, self.matcher.value_type)
            if total[0] and (np.abs(np.subtract(earlier, total[1])) <= slack).any():
                self.new[rows], self.known[rows] = False, True
            earlier.append(total[1])

    def manifest_after(self, absorbed: Array) -> Manifest:
        """The manifest once the new samples have been offered, and those marked were absorbed."""
        if not self.stale:
            return self.manifest
        manifest, keys = self.manifest.copy(), self.keys
        entered = self.new if self.adopted is None else self.new | self.adopted
        absorbed = absorbed if self.adopted is None else absorbed | self.adopted
        grid = keys.grid(entered)
        for part in self.stale:
            steps, series = keys.parts[part]
            links = joined([*self.settled.get(part, ()), *self.locator.links[part]])
            for own, columns in self._rectangles(grid[steps, series]):
                own = own + steps.start if isinstance(own, np.ndarray) else _shifted(own, steps.start)
                first = (int(own[0]) if isinstance(own, np.ndarray) else own.start) - steps.start
                after = self._segment_before(manifest, links, first)
                number, start = self._enter(manifest, own, columns + series.start, absorbed, after)
                links = joined([*links, Link(number, first - start, start, manifest.segments[number].length)])
            if self.stamps.names:
                manifest.files[self.stamps.names[part]] = self._entry(part, links, absorbed)
        if (latest := keys.newest(absorbed)) is not None and keys.scale is not None:
            manifest.note_time(latest, keys.scale)
        manifest.compact()
        return manifest if entered.any() or manifest.files != self.manifest.files else self.manifest

    def _segment_before(self, manifest: Manifest, links: tuple[Link, ...], step: int) -> int | None:
        """The segment that new samples from this step of a part may lengthen, to keep segments few."""
        ending = [link for link in links if link.stop == manifest.segments[link.segment].length]
        if self.keys.scale is None or self.keys.table:
            return next((link.segment for link in ending if link.offset + link.stop == step), None)
        if ending:
            return ending[-1].segment
        return None if self.stamps.names else manifest.loose_end()

    def _rectangles(self, marked: Array) -> Iterator[tuple[Array | slice, Array]]:
        """The marked cells as steps by series. Steps that no time names must be consecutive."""
        if not marked.any():
            return
        patterns: dict[bytes, list[int]] = {}
        for column in range(marked.shape[1]):
            patterns.setdefault(np.packbits(marked[:, column]).tobytes(), []).append(column)
        named = self.keys.scale is not None and not self.keys.table and self.keys.index.unique
        for columns in patterns.values():
            runs = _runs(marked[:, columns[0]])
            if named and len(runs) > 1:
                yield np.flatnonzero(marked[:, columns[0]]), np.array(columns)
            else:
                yield from ((run, np.array(columns)) for run in runs)

    def _enter(
        self, manifest: Manifest, steps: Array | slice, series: Array, absorbed: Array, after: int | None
    ) -> tuple[int, int]:
        keys = self.keys
        listed = range(keys.n_steps)[steps] if isinstance(steps, slice) else steps

        def prints(positions: slice) -> Array:
            own = listed[positions]
            rows = keys.rows(np.arange(own.start, own.stop) if isinstance(own, range) else own, series)
            return np.where(absorbed[rows], self.scan.table[rows, 1], np.nan)

        times = StepKeys.of(keys.ticks[steps], keys.scale) if keys.ticks is not None and keys.scale else None
        return manifest.add(keys.series[series], times, self.matcher.value_type, len(listed), prints, after)

    def _entry(self, part: int, links: tuple[Link, ...], absorbed: Array) -> FileEntry:
        keys, rows = self.keys, self.keys.part_rows(part)
        held = self.known[rows] | absorbed[rows]
        # Whatever was passed over or put off is looked at again, although the file stays as it is.
        unsettled = ~held if self.revised is None else ~held | self.revised[rows]
        again = any(each is not None and each[rows].any() for each in (self.revised, self.lagging))
        shape = (self.stamps.parts[part].stop - self.stamps.parts[part].start, *keys.source.sample_shape[1:])
        places = unsettled.reshape(prod(shape[: keys.axis]), shape[keys.axis], prod(shape[keys.axis + 1 :]))
        open_places = np.append(places.any(axis=(0, 2)), True)
        entry = FileEntry(
            "" if again else self.stamps.stamp(part),
            int(np.count_nonzero(held)),
            int(np.count_nonzero(self.waiting[rows])),
            links,
            *self.stamps.settled(part, int(open_places.argmax())),
        )
        earlier = self.locator.entries[part]
        if earlier and self.stamps.parts[part].cut_line and earlier.count == entry.count + 1:
            return replace(earlier, stamp=entry.stamp)  # a fit took that line as it was
        return entry


def _shifted(steps: slice, by: int) -> slice:
    return slice(steps.start + by, steps.stop + by)
