"""Classifying each sample of a source as known, revised, new or waiting. See the package's overview."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from streampca.engine import Executor
from streampca.errors import InputError
from streampca.manifest.keys import FileSignatures, SampleKeys, pages
from streampca.manifest.locating import SegmentMap, copy_or_new_error, locate_segments
from streampca.manifest.manifest import HEAD_STEPS, FileEntry, Link, Manifest, block_of
from streampca.manifest.matching import (
    DIFFERENT,
    EQUAL,
    HOLE,
    UNVERIFIED,
    FingerprintIndex,
    Matcher,
    find_pattern,
    informative,
    min_run_length,
)
from streampca.manifest.scan import (
    GROUP_MISSING,
    HAS_GAPS,
    FeatureMoments,
    Scan,
    fingerprint_vector,
    scan_samples,
    unwritten_rows,
)
from streampca.model_file.records import PAGE
from streampca.readers import Source
from streampca.readers.unwritten import with_unwritten
from streampca.typing import Array

# The status of a sample. Those from KNOWN on are the model's, or will be once the new ones are added.
NEW = np.uint8(0)
UNWRITTEN = np.uint8(1)  # waits until a writer has filled it
RECENT = np.uint8(2)  # waits, because it is within `lag` of the newest
SKIPPED = np.uint8(3)  # was left out before, as empty or for its gaps, and still cannot be used
KNOWN = np.uint8(4)
REVISED = np.uint8(5)  # known, but with other values
INHERITED = np.uint8(6)  # absorbed by release 0.1.0, and still to be given a fingerprint
COPY = np.uint8(7)  # new, but an earlier file of the source holds it too

_INHERITED_FLAG = 16  # beside the flags of `matching`
# A file is sought by up to 64 informative rows of its first 4096 new ones.
_PROBE_ROWS, _PROBE_LENGTH = 4096, 64


@dataclass(frozen=True)
class UpdateSettings:
    """What a comparison needs to know of the model, and the options of the call.

    Attributes
    ----------
    moments
        Of the model's features; None while it has too few samples for a result.
    drops_gaps
        Whether the model leaves out samples that have gaps.
    has_no_gaps
        Whether it is certain that none of the absorbed samples had a gap.
    verify
        Says by their moments whether the masked rows are exactly the model's samples; None if unknown.
    lag, timed
        How much of the source's newest data waits: seconds if `timed`, and otherwise steps.
    keep
        Whether revised samples are passed over, instead of being refused.
    reread_waiting
        Whether unchanged files are read too, to learn which of their samples are waiting.
    """

    moments: FeatureMoments | None
    drops_gaps: bool
    has_no_gaps: bool
    verify: Callable[[SampleKeys, Array], bool | None]
    lag: float | None = None
    timed: bool = False
    keep: bool = False
    reread_waiting: bool = False


@dataclass(eq=False)
class Comparison:
    """The result of comparing a source with a manifest.

    Attributes
    ----------
    keys
        Of the source, in a form that gives the fill value for unwritten chunks instead of raising.
    status
        For each sample, one of `NEW` to `COPY`.
    segment_map
        Where the absorbed samples are in the source; None if no part needed reading.
    prefix_links
        The recorded links of each store whose unchanged prefix was not read.
    n_revised, n_waiting
        How many samples were passed over as revised, and how many are left for later.
    n_unverified
        How many count as known although their values could not be compared.
    n_refilled
        How many of the new samples had been left out before.
    """

    manifest: Manifest
    keys: SampleKeys
    status: Array
    segment_map: SegmentMap | None = None
    prefix_links: dict[int, tuple[Link, ...]] = field(default_factory=dict)
    n_revised: int = 0
    n_waiting: int = 0
    n_unverified: int = 0
    n_refilled: int = 0

    @property
    def known(self) -> Array:
        return np.asarray(self.status >= KNOWN)

    @property
    def new(self) -> Array:
        return np.asarray(self.status == NEW)


def compare(
    manifest: Manifest,
    source: Source,
    order: Array | None,
    settings: UpdateSettings,
    executor: Executor,
    stack: ExitStack,
) -> Comparison:
    """Read what may have changed in a source, and classify its samples.

    `order` is the model's feature for each column, or None if they are in order. The result may use a
    scratch file, which is deleted when `stack` closes.
    """
    keys = SampleKeys.of(with_unwritten(source))
    signatures = FileSignatures.read(keys)
    result = Comparison(manifest.flush(), keys, np.full(source.n_samples, KNOWN))
    if not source.n_samples:
        return result
    _check_identifiable(manifest, keys)
    changed, wanted = _choose_rows(result, signatures, settings.reread_waiting)
    if not changed:
        return result

    features = np.arange(source.n_features) if order is None else order
    orders = [features, *(merged[features] for merged in manifest.feature_orders)]
    vectors = [fingerprint_vector(source.n_features)[columns] for columns in orders]
    moments = settings.moments and FeatureMoments(*(moment[features] for moment in settings.moments))
    scan = scan_samples(keys, signatures, wanted, vectors, moments, executor, stack)
    found = result.segment_map = locate_segments(
        manifest, Matcher(keys, scan.table, wanted), signatures, changed
    )
    unwritten = unwritten_rows(keys, source, signatures, scan, executor)
    _flag_inherited(result, found, settings)
    _set_status(result, found, scan, unwritten, settings)

    status = result.status
    if result.n_revised and not settings.keep:
        raise _revision_error(found, status == REVISED)
    if settings.lag is not None:
        recent = _within_lag(keys, status != UNWRITTEN, settings.lag, settings.timed)
        np.putmask(status, recent & result.new, RECENT)
    # In arrays that have times, the reader has already compared any repeats.
    if len(changed) > 1 and (keys.is_table or keys.scale is None):
        status[_CopySearch(found, result.new).run()] = COPY
    for page in pages(0, len(status)):
        result.n_waiting += int(np.count_nonzero((status[page] == UNWRITTEN) | (status[page] == RECENT)))
        result.n_refilled += int(np.count_nonzero((status[page] == NEW) & (found.flags[page] & HOLE > 0)))
    if not settings.keep:
        _check_none_lost(found, status)
    return result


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


def _choose_rows(
    result: Comparison, signatures: FileSignatures, reread_waiting: bool
) -> tuple[list[int], Array]:
    """The parts that may have changed, and a mask of their rows, less the unchanged prefix of any store.

    The waiting samples that need no reading are counted in `result`.
    """
    keys, manifest, files = result.keys, result.manifest, result.keys.source.files
    changed, wanted = [], np.zeros(keys.source.n_samples, bool)
    for part, entry in enumerate(manifest.entries_for(signatures)):
        rows = keys.parts[part].rows
        # A last line with no line end waits, unless a fit has taken it.
        if files and files[part].skipped_unterminated_line:
            result.n_waiting += not (entry and entry.n_known > files[part].stop - files[part].start)
        if entry is None:
            if files and manifest.inherited and manifest.inherited.can_skip(keys, part):
                continue
        elif (
            entry.signature
            and not (entry.n_waiting and reread_waiting)
            and entry.signature == signatures.of_part(part)
            # Rows that the reader dropped as repeats of another file's come back when that file is deleted.
            and rows.stop - rows.start <= entry.n_samples
        ):
            result.n_waiting += entry.n_waiting
            continue
        changed.append(part)
        wanted[rows] = True
        if entry and (length := _skippable_prefix(manifest, keys, signatures, part, entry)) is not None:
            keys.before_index(wanted[rows], length)[...] = False
            result.prefix_links[part] = entry.links
    return changed, wanted


def _skippable_prefix(
    manifest: Manifest, keys: SampleKeys, signatures: FileSignatures, part: int, entry: FileEntry
) -> int | None:
    """How far along the growth axis a store need not be read; None if no recorded prefix is unchanged."""
    steps, stop = keys.parts[part].steps, entry.prefix_length * keys.steps_per_index
    if not 0 < stop <= steps.stop - steps.start:
        return None
    if signatures.of_prefix(part, entry.prefix_length)[1] != entry.prefix_signature:
        return None
    for link in entry.links:  # a block can only be compared whole
        edges = manifest.segments[link.segment].block_edges + link.offset
        if edges[0] < stop < edges[-1]:
            stop = int(edges[block_of(edges, stop)])
    return max(0, stop) // keys.steps_per_index


def _flag_inherited(result: Comparison, found: SegmentMap, settings: UpdateSettings) -> None:
    """Flag the samples that have no fingerprints. They can be checked only all together, by their moments."""
    if (inherited := result.manifest.inherited) is None:
        return
    keys, flags, scanned = result.keys, found.flags, found.matcher.scanned
    rows = inherited.find(keys, found.changed, scanned & (flags == 0), result.manifest.files)
    if not rows.any():
        return
    same = settings.verify(keys, ~scanned | (flags & EQUAL > 0) | rows)
    if same is None:
        if not settings.keep:
            inherited.check_unverified(keys, found.changed, rows)
        result.n_unverified += int(np.count_nonzero(rows))
    flags[rows] = DIFFERENT if same is False else _INHERITED_FLAG


def _set_status(
    result: Comparison, found: SegmentMap, scan: Scan, unwritten: Array, settings: UpdateSettings
) -> None:
    """Give each sample the first status that applies to it, and otherwise `NEW`."""
    unusable = GROUP_MISSING | HAS_GAPS if settings.drops_gaps else GROUP_MISSING
    for page in pages(0, len(result.status)):
        flags = found.flags[page]
        if settings.has_no_gaps:  # a gap has the fingerprint of a zero
            flags[(scan.flags[page] & HAS_GAPS > 0) & (flags & EQUAL > 0)] = DIFFERENT
        conditions = {
            KNOWN: ~found.matcher.scanned[page] | (flags & EQUAL > 0),
            REVISED: flags & (DIFFERENT | UNVERIFIED) > 0,
            INHERITED: flags == _INHERITED_FLAG,
            SKIPPED: (scan.flags[page] & unusable > 0) & (flags & HOLE > 0),
            UNWRITTEN: unwritten[page],
        }
        result.status[page] = np.select(list(conditions.values()), list(conditions), NEW)
        result.n_unverified += int(np.count_nonzero(conditions[KNOWN] & (flags & UNVERIFIED > 0)))
        result.n_revised += int(np.count_nonzero(result.status[page] == REVISED))


def _revision_error(found: SegmentMap, revised: Array) -> InputError:
    keys, row = found.keys, int(revised.argmax())
    name = keys.part_name(next(part for part in found.changed if row < keys.parts[part].rows.stop))
    when = keys.format_time(row)
    samples = f"{np.count_nonzero(revised):,} sample(s)" + (f", from {when} on," if when else "")
    if not (found.flags[revised] & DIFFERENT).any():
        return InputError(
            f"{name} has {samples} that the model has seen, but too few of a long record to be "
            "compared: pass more of the earlier samples, or revised='keep' to take them as seen"
        )
    remedy = (
        "pass the earlier rows with them, or use `partial_fit`"
        if keys.is_table or keys.scale is None
        else "give ensemble members a `member` coordinate, or use `partial_fit`"
    )
    origins = (
        f" from {path}"
        for path, entry in found.manifest.unchanged_siblings(found.signatures)
        if any(link.segment in found.differing for link in entry.links)
    )
    return InputError(
        f"{name} has changed: {samples} differ from those that the model absorbed{next(origins, '')}, which "
        "cannot be taken out. Fit afresh, or pass revised='keep' to leave the model's as they are; `lag` "
        f"lets recent samples settle first. If these are other samples, {remedy}"
    )


def _within_lag(keys: SampleKeys, written: Array, lag: float, timed: bool) -> Array:
    """Mask the samples within `lag` of the last one written: in seconds if `timed`, else in steps."""
    if timed:
        if keys.times is None or keys.scale is None or not keys.scale.calendar:
            raise InputError("a duration as `lag` needs samples that have dates: give a number of samples")
        recent = keys.times > (keys.latest_time(written) or 0) - round(lag / keys.scale.unit)
    elif keys.times is not None and (keys.times[1:] <= keys.times[:-1]).any():  # unsorted or repeated
        steps, latest = keys.step_mask(written), keys.times[:0]
        for page in pages(0, len(steps)):
            latest = np.union1d(latest, keys.times[page][steps[page]])[-ceil(lag) :]
        recent = keys.times >= latest.min(initial=keys.times.max())
    else:
        steps = keys.step_mask(written)
        recent = np.zeros(len(steps), bool)
        recent[max(0, len(steps) - int(steps[::-1].argmax()) - ceil(lag)) :] = True
    shape = (len(keys.series) // keys.n_inner, len(recent), keys.n_inner)
    return np.broadcast_to(recent[:, None], shape).reshape(-1)


def _check_none_lost(found: SegmentMap, status: Array) -> None:
    """Refuse files that lost samples and gained none: they are being rewritten, or were cut short."""
    keys = found.keys
    recorded = {part: entry.n_known for part in found.changed if (entry := found.entries[part])}
    if not recorded or status.min(initial=KNOWN) < SKIPPED or keys.source.notes.get("repeated_times"):
        return
    present = {
        part: np.count_nonzero(status[keys.parts[part].rows] >= KNOWN)
        + keys.source.files[part].skipped_unterminated_line
        for part in found.changed
    }
    if sum(present.values()) < sum(recorded.values()):
        part = next(part for part, count in recorded.items() if present[part] < count)
        raise InputError(
            f"{keys.part_name(part)} has changed: it lacks samples that the model took from it, which "
            "cannot be taken out. Restore it, fit afresh, or pass revised='keep' to keep them"
        )


class _CopySearch:
    """Finds the new samples that several files of a single series hold, as a log and its backup do.

    Each file's first new rows, its *probe*, are sought among the new rows of the others.
    """

    def __init__(self, found: SegmentMap, new: Array) -> None:
        self.keys, self.matcher, self.min_run, self.new = found.keys, found.matcher, found.min_run, new
        self.parts = [part for part in found.changed if new[self.keys.parts[part].rows].any()]
        self.rows = [self.keys.parts[part].rows for part in self.parts]

    def run(self) -> Array:
        """Mask the new rows that an earlier file holds too. Two files must agree wherever they overlap."""
        copies = np.zeros(len(self.new), bool)
        for file, other, shift, min_run in self._candidates() if len(self.parts) > 1 else ():
            ours, theirs = self.rows[file], self.rows[other]
            rows = slice(max(ours.start, theirs.start - shift), min(ours.stop, theirs.stop - shift))
            shifted = slice(rows.start + shift, rows.stop + shift)
            earlier, later = (shifted, rows) if shift < 0 else (rows, shifted)
            if copies[later].all():
                continue
            names = [self.keys.part_name(self.parts[number]) for number in sorted((file, other))]
            if not self._agree(rows, shift):
                # Where values never repeat, two equal rows in a row show that the files do overlap.
                first = rows.start + int(self.new[rows].argmax())
                pair = slice(first, first + 2)
                if (
                    min_run == 1
                    and pair.stop <= rows.stop
                    and self._evidence(pair) == 2
                    and self._agree(pair, shift)
                ):
                    raise InputError(
                        f"{names[0]} and {names[1]} share new samples, but disagree on others: pass only one"
                    )
                continue
            whole = rows == ours and shifted == theirs
            if self.keys.ticks is not None or self._evidence(rows) >= max(min_run, 1 if whole else 2):
                copies[later] |= self.new[later] & self.new[earlier]
            elif whole:
                raise copy_or_new_error(names[1])
        return copies

    def _evidence(self, rows: slice) -> int:
        """How many of these rows are informative, counting only the first page."""
        page = slice(rows.start, min(rows.start + PAGE, rows.stop))
        return len(informative(*self.matcher.fingerprints(page)))

    def _agree(self, rows: slice, shift: int) -> bool:
        """Whether these rows have the same times and values as those `shift` rows further on."""
        ticks, scanned = self.keys.ticks, self.matcher.scanned
        for ours in pages(rows.start, rows.stop):
            theirs = slice(ours.start + shift, ours.stop + shift)
            if ticks is not None and not np.array_equal(ticks[ours], ticks[theirs]):
                return False
            (fingerprints, tolerances), (others, _) = map(self.matcher.fingerprints, (ours, theirs))
            if ((np.abs(fingerprints - others) > tolerances) & scanned[ours] & scanned[theirs]).any():
                return False
        return True

    def _probe(self, rows: slice) -> tuple[Array, Array]:
        """A file's first informative new rows, or failing that its first new row, and their fingerprints."""
        first = rows.start + int(self.new[rows].argmax())
        fingerprints, tolerances = self.matcher.fingerprints(
            slice(first, min(first + _PROBE_ROWS, rows.stop))
        )
        chosen = informative(fingerprints, tolerances)[:_PROBE_LENGTH]
        chosen = chosen if len(chosen) else np.zeros(1, int)
        return chosen + first, fingerprints[chosen]

    def _candidates(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield a file, another that holds its probe, how many rows further on, and the `min_run` there."""
        probes, ticks = [self._probe(rows) for rows in self.rows], self.keys.ticks
        starts, lengths = np.array([(rows.start, rows.stop - rows.start) for rows in self.rows]).T
        first_values = np.array([pattern[0] for _, pattern in probes])
        for page in pages(self.rows[0].start, self.rows[-1].stop):
            if not len(new := np.flatnonzero(self.new[page])):
                continue
            fingerprints, tolerances = self.matcher.fingerprints(page)
            index = FingerprintIndex(fingerprints[new], tolerances[new], new)
            min_run = max(self.min_run, min_run_length(index.fingerprints, index.tolerances, copies=2))
            finds_itself = np.array([page.start <= probe[0] < page.stop for probe, _ in probes])
            for file in np.flatnonzero(index.counts(first_values) > finds_itself).tolist():
                probe, pattern = probes[file]
                if ticks is not None:
                    hits = find_pattern(probe[:1], pattern, fingerprints, tolerances) + probe[0] + page.start
                    hits = hits[ticks[hits] == ticks[probe[0]]]
                elif len(probe) >= min_run:  # periodic values would give any number of hits
                    offsets = find_pattern(probe[:min_run], pattern, fingerprints, tolerances)[:HEAD_STEPS]
                    hits = offsets + probe[0] + page.start
                else:  # with so little evidence, only a file of the same length could be a copy
                    hits = starts[lengths == lengths[file]] + probe[0] - starts[file]
                    hits = hits[(hits >= page.start) & (hits < page.stop)] - page.start
                    hits = hits[np.abs(fingerprints[hits] - pattern[0]) <= tolerances[hits]] + page.start
                for row in hits[self.new[hits]].tolist():
                    if (other := int(np.searchsorted(starts, row, "right")) - 1) != file:
                        yield file, other, row - int(probe[0]), min_run
