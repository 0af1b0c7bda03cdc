"""A source against a manifest: each sample is known and equal, known but different, new, or waiting."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from streampca.errors import InputError
from streampca.graph import Executor
from streampca.manifest.copies import Overlaps
from streampca.manifest.files import FileEntry, FileStamps, Link
from streampca.manifest.fingerprints import projection
from streampca.manifest.keys import SampleKeys
from streampca.manifest.locating import Locator
from streampca.manifest.manifest import Manifest
from streampca.manifest.matching import DIFFERENT, EQUAL, HOLE, UNPROVEN, Matcher
from streampca.manifest.scan import BLANK, GAPPY, Scan
from streampca.manifest.unfinished import Expectation, boxes_of, newest, unfinished
from streampca.readers import Source
from streampca.readers.unwritten import with_unwritten
from streampca.runs import PAGE
from streampca.typing import Array

_INHERITED = 16  # a flag beside those of `matching`
# What a sample is. Those from KNOWN on are the model's: as absorbed; with other values; as release 0.1.0
# absorbed them; or once their copy in another file has been added.
NEW, UNWRITTEN, RECENT, SKIPPED, KNOWN, REVISED, ADOPTED, COPY = map(np.uint8, range(8))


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


@dataclass(frozen=True)
class Request:
    """How an update is to go.

    Attributes:
        lag: how much of the source's newest part is left for later, in steps or, if `timed`, in seconds.
        keep: whether samples that differ from the absorbed ones are passed over, and not refused.
        reread_waiting: whether unchanged files are read too, to learn which of their samples wait.
        drops_gaps: whether the model leaves out samples that have gaps.
        has_no_gaps: whether it is certain that none of the model's samples had any.
        verify: whether the rows marked are just the model's samples, by their moments; None if unknown.
    """

    expectation: Expectation | None
    drops_gaps: bool
    has_no_gaps: bool
    verify: Callable[[SampleKeys, Array], bool | None]
    lag: float | None = None
    timed: bool = False
    keep: bool = False
    reread_waiting: bool = False


class Comparison:
    """Reads what may have changed, and sorts the samples. `stack` keeps any scratch file until it closes.

    Attributes:
        keys: of the source, which shows its unwritten parts as the fill value.
        status: for each sample, one of `NEW` to `COPY`.
        stale: the parts that were read.
        settled: the links of those stores whose start was not.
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
        executor: Executor,
        stack: ExitStack,
    ) -> None:
        self.manifest, self.request = manifest.flush(), request
        self.keys = keys = SampleKeys.of(with_unwritten(source))
        self.stamps = FileStamps(keys)
        self.status = np.full(source.n_samples, KNOWN)
        self.n_revised = self.n_unproven = self.n_refilled = self.n_waiting = 0
        self.stale: list[int] = []
        self.settled: dict[int, tuple[Link, ...]] = {}
        if not source.n_samples:
            return
        _check_identifiable(manifest, keys)
        read = self._choose_rows()
        self.n_waiting += self._cut_lines()
        if not self.stale:
            return
        features = np.arange(source.n_features) if order is None else order
        orders = [features, *(each[features] for each in manifest.feature_orders)]
        vectors = [projection(source.n_features)[each] for each in orders]
        boxes = boxes_of(keys, self.stamps, read, request.expectation, order, executor, stack)
        self.scan = Scan(keys, read, boxes, vectors, executor, stack)
        self.matcher, flags = Matcher(keys, self.scan, read), np.zeros(len(read), np.uint8)
        self.locator = Locator(manifest, self.matcher, self.stamps, self.stale, flags)
        self.locator.run()
        self._sort(flags, read, unfinished(keys, source, self.stamps, self.scan, executor))

    @property
    def known(self) -> Array:
        return np.asarray(self.status >= KNOWN)

    @property
    def new(self) -> Array:
        return np.asarray(self.status == NEW)

    def _choose_rows(self) -> Array:
        """The rows to read: those of parts that may have changed, less the settled start of a store."""
        keys, stamps, manifest = self.keys, self.stamps, self.manifest
        read = np.zeros(len(self.status), bool)
        for part in range(len(keys.parts)):
            rows = keys.part_rows(part)
            entry = manifest.files.get(stamps.names[part]) if stamps.names else None
            unread = entry and entry.stamp and not (entry.waiting and self.request.reread_waiting)
            # Rows that the reader dropped as repeats of another file's come back when that is deleted.
            if (
                entry
                and unread
                and entry.stamp == stamps.stamp(part)
                and rows.stop - rows.start <= entry.length
            ):
                self.n_waiting += entry.waiting
                continue
            if manifest.inherited and not entry and stamps.names and manifest.inherited.is_intact(keys, part):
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
        read[rows].reshape(shape)[settled] = False
        self.settled[part] = entry.links

    def _cut_lines(self) -> int:
        """The last lines with no line end, but for those that a fit has taken as they were."""
        entries = (self.manifest.files.get(name) for name in self.stamps.names)
        pairs = zip(self.keys.source.parts, entries, strict=True)
        return sum(
            part.cut_line and not (entry and entry.count > part.stop - part.start) for part, entry in pairs
        )

    def _sort(self, flags: Array, read: Array, unwritten: Array) -> None:
        request, status = self.request, self.status
        if self.manifest.inherited is not None:
            self._flag_inherited(flags, read)
        pages = [slice(start, start + PAGE) for start in range(0, len(status), PAGE)]
        for page in pages:
            own, unusable = flags[page], self.scan.flags[page] & (BLANK | GAPPY * request.drops_gaps) > 0
            if request.has_no_gaps:  # a gap has the fingerprint of a zero
                own[(self.scan.flags[page] & GAPPY > 0) & (own & EQUAL > 0)] = DIFFERENT
            cases = {
                KNOWN: ~read[page] | (own & EQUAL > 0),
                REVISED: own & (DIFFERENT | UNPROVEN) > 0,
                ADOPTED: own == _INHERITED,
                SKIPPED: unusable & (own & HOLE > 0),
                UNWRITTEN: unwritten[page],
            }
            status[page] = np.select(list(cases.values()), list(cases), NEW)
            self.n_unproven += int(np.count_nonzero(cases[KNOWN] & (own & UNPROVEN > 0)))
        self.n_revised = int(np.count_nonzero(status == REVISED))
        if self.n_revised and not request.keep:
            raise self._revision(status == REVISED, flags)
        if request.lag is not None:
            recent = newest(self.keys, status != UNWRITTEN, request.lag, request.timed)
            np.putmask(status, recent & self.new, RECENT)
        # Elsewhere the reader has compared repeated times.
        if len(self.stale) > 1 and (self.keys.table or self.keys.scale is None):
            status[Overlaps(self.locator, self.new).repeats()] = COPY
        for page in pages:
            self.n_waiting += int(np.count_nonzero((status[page] == UNWRITTEN) | (status[page] == RECENT)))
            self.n_refilled += int(np.count_nonzero((status[page] == NEW) & (flags[page] & HOLE > 0)))
        if not request.keep:
            self._check_none_lost()

    def _flag_inherited(self, flags: Array, read: Array) -> None:
        """Samples with no fingerprints can be checked only all together, by their moments."""
        inherited = self.manifest.inherited
        assert inherited is not None
        claimed = inherited.claims(self.keys, self.stale, read & (flags == 0), self.manifest.files)
        if not claimed.any():
            return
        same = self.request.verify(self.keys, ~read | (flags & EQUAL > 0) | claimed)
        if same is None:
            if not self.request.keep:
                inherited.check_unverified(self.keys, self.stale, claimed)
            self.n_unproven += int(np.count_nonzero(claimed))
        flags[claimed] = DIFFERENT if same is False else _INHERITED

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
            or self.status.min(initial=KNOWN) < SKIPPED
            or self.keys.source.notes.get("repeated_times")
        ):
            return
        held = {
            part: np.count_nonzero(self.status[self.keys.part_rows(part)] >= KNOWN) for part in self.stale
        }
        held = {part: count + self.stamps.parts[part].cut_line for part, count in held.items()}
        if sum(held.values()) < sum(entry.count for entry in entries.values()):
            part = next(part for part, entry in entries.items() if held[part] < entry.count)
            raise InputError(
                f"{self.stamps.shown(part)} has changed: it lacks samples that the model took from it, which "
                "cannot be taken out. Restore it, fit afresh, or pass revised='keep' to keep them"
            )
