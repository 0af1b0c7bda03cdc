"""The manifest itself: segments of absorbed samples, and the files that held them."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from streampca.locations import digest
from streampca.manifest.inherited import InheritedSamples
from streampca.manifest.keys import FileSignatures, TimeIndex, TimeScale, pages
from streampca.model_file.records import PAGE, CompressedIntegers
from streampca.typing import Array

HEAD_STEPS = 8  # a segment's first steps always keep their own fingerprints, by which a copy is found
WEIGHT_PERIOD = 1024
_COARSE_BLOCKS = 32  # in a long segment, besides the short blocks at its ends
_FEW_BLOCKS = 128  # coarsening a segment with no more blocks than this gains little
_FINE_SAMPLES = 1 << 14
_MAX_PENDING = 4096  # batches


def position_weights(positions: Array) -> Array:
    """Weights from 1 to 2 for a segment's steps, so that a block's sum changes if two steps are swapped."""
    return np.asarray(1 + (positions * 633 & (WEIGHT_PERIOD - 1)) / WEIGHT_PERIOD)


def coarse_edges(length: int, among: Array | None = None) -> Array:
    """Divide `length` steps into a few blocks, choosing their edges from `among` if that is given.

    No block is longer than all that follows it. Sources are often offered again with their recent past,
    which thus has the shortest blocks.
    """
    edges, longest = [length], max(1, length // _COARSE_BLOCKS)
    while (stop := edges[-1]) > 0:
        start = max(stop - min(max(1, length - stop), longest), min(HEAD_STEPS, stop - 1))
        if among is not None:
            start = int(among[min(np.searchsorted(among, start), np.searchsorted(among, stop) - 1)])
        edges.append(start)
    return np.array(edges[::-1])


def block_of(edges: Array, positions: Array | int) -> Array:
    """The number of the block that each position lies in."""
    return np.asarray(np.searchsorted(edges, positions, "right") - 1)


def add_to_blocks(sums: Array, edges: Array, positions: Array, values: Array) -> None:
    """Add each row of `values` to the row of `sums` for its block. The positions must ascend."""
    if not len(positions):
        return
    first, last = block_of(edges, positions[[0, -1]])
    starts = np.searchsorted(positions, edges[first : last + 2])
    occupied = np.flatnonzero(np.diff(starts))
    sums[first + occupied] += np.add.reduceat(values, starts[occupied], axis=0)


@dataclass(frozen=True, eq=False)
class StepTimes:
    """The times of a segment's steps.

    Attributes
    ----------
    least, greatest
        The extremes of the ticks.
    interval
        The least interval between two of the times; 0 if some repeat.
    """

    scale: TimeScale
    ticks: CompressedIntegers
    least: int
    greatest: int
    interval: float

    @classmethod
    def of(cls, ticks: Array, scale: TimeScale) -> StepTimes:
        index = TimeIndex(ticks, scale)
        return cls(
            scale, CompressedIntegers.of(ticks), int(index.ticks[0]), int(index.ticks[-1]), index.interval
        )

    def followed_by(self, later: StepTimes) -> StepTimes:
        ticks = self.ticks
        for page in later.ticks:
            ticks = ticks.extended(page)
        gap = max(0, later.least - self.greatest) * self.scale.unit
        least, greatest = min(self.least, later.least), max(self.greatest, later.greatest)
        return StepTimes(self.scale, ticks, least, greatest, min(self.interval, later.interval, gap))


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive absorbed steps of some series. A step's index in its segment is its *position*.

    Attributes
    ----------
    series
        The hash of each series' labels.
    times
        The times of the steps, if they have any.
    value_type
        How the values were stored when they were fingerprinted; see `scan.value_type`.
    sums : (blocks, series)
        Each block's sum of fingerprints, weighted by `position_weights`.
    edges : (blocks + 1,)
        The positions at which the blocks start and end; None if every step is a block.
    first_fingerprints : (blocks,)
        The fingerprint of each block's first step, in the first series; None if every step is a block.
    holes
        The samples that were left out, as empty or for their gaps, as `position * len(series) + series`.
    feature_order
        Which of `Manifest.feature_orders` the features had, counting from 1; 0 for the model's own order.
    """

    series: Array
    times: StepTimes | None
    value_type: str
    sums: Array
    edges: Array | None = None
    first_fingerprints: Array | None = None
    holes: CompressedIntegers = field(default_factory=CompressedIntegers)
    feature_order: int = 0

    @property
    def n_steps(self) -> int:
        return len(self.sums) if self.edges is None else int(self.edges[-1])

    @property
    def n_samples(self) -> int:
        return self.n_steps * len(self.series) - self.holes.count

    @property
    def block_edges(self) -> Array:
        return np.arange(len(self.sums) + 1) if self.edges is None else self.edges

    @cached_property
    def _hole_array(self) -> Array:
        return self.holes.to_array()

    def is_hole(self, positions: Array, series: Array) -> Array:
        """Whether each sample was left out, with shape (positions, series)."""
        cells, holes = positions[:, None] * len(self.series) + series, self._hole_array
        if not len(holes):
            return np.zeros(cells.shape, bool)
        return np.asarray(holes[np.searchsorted(holes[:-1], cells)] == cells)

    def block_counts(self) -> Array:
        """How many samples each of `sums` is over."""
        edges, n_series = self.block_edges, len(self.series)
        counts = np.repeat(np.diff(edges)[:, None], n_series, axis=1)
        positions, series = np.divmod(self._hole_array, n_series)
        np.subtract.at(counts, (block_of(edges, positions), series), 1)
        return counts

    @cached_property
    def anchors(self) -> Array:
        """The fingerprints that a search by value looks for: each block's first, or NaN if that is a hole."""
        starts, firsts = self.block_edges[:-1], self.first_fingerprints
        if firsts is None:
            firsts = self.sums[:, 0] / position_weights(starts)
        return np.where(self.is_hole(starts, np.zeros(1, int))[:, 0], np.nan, firsts)

    @cached_property
    def has_repeats(self) -> bool:
        """Whether some samples are equal, so that other samples may equal them by chance."""
        anchors = np.sort(self.anchors)
        return bool((np.diff(anchors) <= 1e-12 * np.abs(anchors[1:])).any())

    def pages(self) -> Iterator[slice]:
        """Ranges of positions that are small enough to work on at once."""
        return pages(0, self.n_steps, max(1, PAGE // len(self.series)))

    def coarsened(self) -> Segment:
        """The same samples in fewer blocks."""
        old = self.block_edges
        edges = coarse_edges(self.n_steps, old)
        if len(edges) == len(old):
            return self
        starts = np.searchsorted(old, edges[:-1])
        sums, firsts = np.add.reduceat(self.sums, starts, axis=0), np.nan_to_num(self.anchors[starts])
        return replace(self, sums=sums, edges=edges, first_fingerprints=firsts)

    def can_append(self, series: Array, times: StepTimes | None, value_type: str) -> bool:
        """Whether such steps can be joined to the end of this segment."""
        if self.feature_order or value_type != self.value_type or not np.array_equal(series, self.series):
            return False
        if times is None or self.times is None:
            return times is self.times
        # Unique times must stay unique, as the segment is looked up by them.
        stay_unique = times.least > self.times.greatest and times.interval > 0
        repeat_already = len(series) == 1 and not self.times.interval
        return times.scale == self.times.scale and (stay_unique or repeat_already)

    def followed_by(self, later: Segment) -> Segment:
        """Join two segments. The sums of `later` must be weighted for the positions that it gets here."""
        n_steps, edges, firsts, holes = self.n_steps, None, None, self.holes
        if self.edges is not None or later.edges is not None:
            edges = np.concatenate([self.block_edges[:-1], later.block_edges + n_steps])
            if (firsts := later.first_fingerprints) is None:
                firsts = later.sums[:, 0] / position_weights(later.block_edges[:-1] + n_steps)
            firsts = np.nan_to_num(np.append(self.anchors, firsts))
        if later.holes.count:
            holes = holes.extended(later.holes.to_array() + n_steps * len(self.series))
        times = self.times and later.times and self.times.followed_by(later.times)
        sums = np.concatenate([self.sums, later.sums])
        return Segment(self.series, times, self.value_type, sums, edges, firsts, holes)


def time_ranges(segments: Sequence[Segment]) -> Array:
    """Each segment's first and last time, widened by their rounding error; NaN if it has no times."""
    ranges = np.full((len(segments), 3), np.nan)
    for row, segment in zip(ranges, segments, strict=True):
        if (times := segment.times) is not None:
            row[:] = times.least * times.scale.unit, times.greatest * times.scale.unit, times.scale.precision
    return np.asarray(ranges[:, :2] + [-1, 1] * (ranges[:, 2:] + 1e-14 * np.abs(ranges[:, :2])))


def overlapping(ranges: Array, low: float, high: float) -> list[int]:
    """The numbers of those `time_ranges` that overlap the range from `low` to `high`."""
    return list(np.flatnonzero((ranges[:, 0] <= high) & (ranges[:, 1] >= low)).tolist())


class Link(NamedTuple):
    """A file holds the positions `start:stop` of a segment, at its own steps `position + offset`."""

    segment: int
    offset: int
    start: int
    stop: int

    @property
    def alignment(self) -> tuple[int, int]:
        """Which segment lies where in the file, whatever range of it is there."""
        return self.segment, self.offset


def coalesce_links(links: Iterable[Link]) -> tuple[Link, ...]:
    """Join the links that have one alignment, and that touch or overlap."""
    result: list[Link] = []
    for link in sorted(links):
        if result and result[-1].alignment == link.alignment and link.start <= result[-1].stop:
            result[-1] = result[-1]._replace(stop=max(link.stop, result[-1].stop))
        else:
            result.append(link)
    return tuple(result)


@dataclass(frozen=True)
class FileEntry:
    """A file or store as it was when it was last read.

    Attributes
    ----------
    signature
        See `FileSignatures`; "" if the file must be read again even though it has not changed.
    n_samples, n_known, n_waiting
        How many samples it held, how many of those are the model's, and how many were unwritten.
    links
        Which absorbed samples it held.
    prefix_length, prefix_signature
        For a store: how far its whole chunks have been absorbed along the growth axis, and their signature.
    """

    signature: str
    n_samples: int
    n_known: int
    n_waiting: int = 0
    links: tuple[Link, ...] = ()
    prefix_length: int = 0
    prefix_signature: str = ""


class BatchKind(NamedTuple):
    """What small batches must have in common to form one segment."""

    series: int
    scale: TimeScale | None
    value_type: str


@dataclass(eq=False)
class Manifest:
    """The record of every sample that a model has absorbed.

    Attributes
    ----------
    origins
        A random token for each fit or stream that the model descends from.
    files
        The files that were read, by a digest of the path.
    feature_orders
        For each model that was merged in with its features in another order, their indices in that model.
    inherited
        The samples that release 0.1.0 absorbed, which have no fingerprints.
    latest
        The latest time among the samples, in seconds since 1970 or as a plain number.
    pending
        The fingerprints and ticks of small batches, buffered until `flush` makes segments of them.
    """

    n_features: int
    origins: list[str] = field(default_factory=lambda: [secrets.token_hex(8)])
    segments: list[Segment] = field(default_factory=list)
    files: dict[str, FileEntry] = field(default_factory=dict)
    feature_orders: list[Array] = field(default_factory=list)
    inherited: InheritedSamples | None = None
    latest: float | None = None
    pending: list[tuple[BatchKind, Array, Array | None]] = field(default_factory=list)

    @property
    def max_fingerprints(self) -> int:
        """How many samples keep their own fingerprints. That many take no more room than two components."""
        return max(_FINE_SAMPLES, 2 * self.n_features)

    @property
    def calendar(self) -> str | None:
        """The calendar of the samples that have times; None if none has."""
        calendars = (segment.times.scale.calendar for segment in self.segments if segment.times)
        return next(calendars, self.inherited.calendar if self.inherited else None)

    def copy(self) -> Manifest:
        """A copy that can be added to. Segments never change, so they are shared."""
        self.flush()
        return replace(self, segments=list(self.segments), files=dict(self.files), pending=[])

    def add_batch(self, kind: BatchKind, fingerprints: Array, ticks: Array | None) -> None:
        """Buffer a batch of one series that came from memory and was absorbed whole."""
        self.pending.append((kind, fingerprints, ticks))
        if len(self.pending) >= _MAX_PENDING or len(fingerprints) > PAGE // _MAX_PENDING:
            self.flush()

    def flush(self) -> Manifest:
        """Move the buffered batches into segments, and return this manifest."""
        if not self.pending:
            return self
        # The work is done on a copy, so that an interrupt loses nothing.
        flushed = replace(self, segments=list(self.segments), pending=[])
        for kind, batches in groupby(self.pending, lambda batch: batch[0]):
            _, fingerprints, ticks = zip(*batches, strict=True)
            column, times = np.concatenate(fingerprints)[:, None], None
            if kind.scale is not None:
                times = StepTimes.of(np.concatenate(ticks), kind.scale)
                flushed.advance_latest(times.greatest, kind.scale)
            series, after = np.array([kind.series]), flushed.last_unlinked_segment()
            flushed.add_steps(series, times, kind.value_type, len(column), column.__getitem__, after)
        flushed.compact()
        self.segments, self.latest, self.pending = flushed.segments, flushed.latest, []
        return self

    def last_unlinked_segment(self) -> int | None:
        """The number of the last segment, unless a file holds it. Data from memory is appended there."""
        last = len(self.segments) - 1
        linked = any(link.segment == last for entry in self.files.values() for link in entry.links)
        return None if linked or last < 0 else last

    def advance_latest(self, tick: int | None, scale: TimeScale | None) -> None:
        """Raise `latest` to this time, if there is one."""
        if tick is not None and scale is not None:
            time = tick * scale.unit
            self.latest = time if self.latest is None else max(self.latest, time)

    def add_steps(
        self,
        series: Array,
        times: StepTimes | None,
        value_type: str,
        n_steps: int,
        fingerprints_of: Callable[[slice], Array],
        after: int | None,
    ) -> tuple[int, int]:
        """Append steps to segment number `after` if they can follow it, and otherwise start a new segment.

        `fingerprints_of` gives the (steps, series) fingerprints of a range of the steps, with NaN for the
        samples that were left out. Returns the segment's number, and the position of the first step in it.
        """
        if after is not None and not self.segments[after].can_append(series, times, value_type):
            after = None
        offset = 0 if after is None else self.segments[after].n_steps
        coarse = n_steps * len(series) > self.max_fingerprints
        edges = coarse_edges(n_steps) if coarse else np.arange(n_steps + 1)
        sums, firsts = np.zeros((len(edges) - 1, len(series))), np.zeros(len(edges) - 1)
        holes = CompressedIntegers()
        for page in pages(0, n_steps, max(1, PAGE // len(series))):
            positions, values = np.arange(page.start, page.stop), fingerprints_of(page)
            if (absent := np.isnan(values)).any():
                holes = holes.extended(np.flatnonzero(absent) + page.start * len(series))
                values = np.where(absent, 0, values)
            add_to_blocks(sums, edges, positions, values * position_weights(positions + offset)[:, None])
            starting = slice(*np.searchsorted(edges, [page.start, page.stop]))
            firsts[starting] = values[edges[starting] - page.start, 0]
        segment = Segment(series, times, value_type, sums, holes=holes)
        if coarse:
            segment = replace(segment, edges=edges, first_fingerprints=firsts)
        if after is None:
            self.segments.append(segment)
            return len(self.segments) - 1, 0
        self.segments[after] = self.segments[after].followed_by(segment)
        return after, offset

    def compact(self) -> None:
        """Coarsen the oldest segments, until the large ones hold no more than `max_fingerprints` sums."""
        large = [number for number, segment in enumerate(self.segments) if len(segment.sums) > _FEW_BLOCKS]
        excess = sum(self.segments[number].sums.size for number in large) - self.max_fingerprints
        for number in large:
            if excess <= 0:
                break
            excess -= self.segments[number].sums.size
            self.segments[number] = self.segments[number].coarsened()

    def entries_for(self, signatures: FileSignatures) -> list[FileEntry | None]:
        """What is recorded for the path of each part of a source."""
        return [self.files.get(key) for key in signatures.path_digests] or [None]

    def unchanged_siblings(self, signatures: FileSignatures) -> Iterator[tuple[str, FileEntry]]:
        """The paths and entries of the recorded files that lie unchanged in a source's local folders."""
        for path in signatures.sibling_paths():
            entry = self.files.get(digest(path))
            if entry and os.path.isfile(path) and entry.signature == signatures.of_local_file(path):
                yield path, entry
