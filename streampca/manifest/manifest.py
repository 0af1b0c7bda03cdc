"""The manifest: every sample that a model has absorbed."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from streampca.manifest.files import FileEntry
from streampca.manifest.inherited import Inherited
from streampca.manifest.keys import TimeScale
from streampca.manifest.segment import Segment, StepKeys, add_to_blocks, coarse_edges, position_weights
from streampca.runs import PAGE, Runs
from streampca.typing import Array

_FINE_SAMPLES = 1 << 14
_PENDING_BATCHES = 4096
_FEW_BLOCKS = 128  # a segment of no more gains little from being coarsened


class BatchKind(NamedTuple):
    """What small batches must share to form one segment."""

    series: int
    scale: TimeScale | None
    value_type: str


@dataclass(eq=False)
class Manifest:
    """Segments of absorbed samples, and the files that they were last seen in.

    Attributes:
        origins: a token for each fit or stream that the model descends from.
        files: by a digest of the path.
        feature_orders: for segments that a merge brought, the place that each feature had in their model.
        inherited: samples that release 0.1.0 absorbed, which have no fingerprints.
        latest: the newest time among the samples, in seconds or plain numbers.
        pending: the fingerprints and ticks of small batches that have yet to form a segment.
    """

    n_features: int
    origins: list[str] = field(default_factory=lambda: [secrets.token_hex(8)])
    segments: list[Segment] = field(default_factory=list)
    files: dict[str, FileEntry] = field(default_factory=dict)
    feature_orders: list[Array] = field(default_factory=list)
    inherited: Inherited | None = None
    latest: float | None = None
    pending: list[tuple[BatchKind, Array, Array | None]] = field(default_factory=list)

    @property
    def fine_limit(self) -> int:
        """How many samples keep a fingerprint each. That many take no more room than two components."""
        return max(_FINE_SAMPLES, 2 * self.n_features)

    @property
    def calendar(self) -> str | None:
        """Of the samples that have times; None if none has."""
        dated = (segment.keys.scale.calendar for segment in self.segments if segment.keys)
        return next(dated, self.inherited.calendar if self.inherited else None)

    def copy(self) -> Manifest:
        """One that can be added to. Segments never change, and so are shared."""
        self.flush()
        return replace(self, segments=list(self.segments), files=dict(self.files), pending=[])

    def note_batch(self, kind: BatchKind, prints: Array, ticks: Array | None) -> None:
        self.pending.append((kind, prints, ticks))
        if len(self.pending) >= _PENDING_BATCHES or len(prints) > PAGE // _PENDING_BATCHES:
            self.flush()

    def flush(self) -> Manifest:
        if not self.pending:
            return self
        ahead = replace(self, segments=list(self.segments), pending=[])  # an interrupt must lose nothing
        for kind, group in groupby(self.pending, lambda batch: batch[0]):
            _, prints, ticks = zip(*group, strict=True)
            joined, keys = np.concatenate(prints)[:, None], None
            if kind.scale is not None:
                keys = StepKeys.of(np.concatenate(ticks), kind.scale)
                ahead.note_time(keys.high, kind.scale)
            series = np.array([kind.series])
            ahead.add(series, keys, kind.value_type, len(joined), joined.__getitem__, ahead.loose_end())
        ahead.compact()
        self.segments, self.latest, self.pending = ahead.segments, ahead.latest, []
        return self

    def loose_end(self) -> int | None:
        """The last segment, unless it is a file's: batches in memory go on from there."""
        last = len(self.segments) - 1
        held = any(link.segment == last for entry in self.files.values() for link in entry.links)
        return None if held or last < 0 else last

    def note_time(self, tick: int, scale: TimeScale) -> None:
        time = tick * 10.0**scale.exponent
        self.latest = time if self.latest is None else max(self.latest, time)

    def add(
        self,
        series: Array,
        keys: StepKeys | None,
        value_type: str,
        length: int,
        prints: Callable[[slice], Array],
        after: int | None = None,
    ) -> tuple[int, int]:
        """Add steps, to the end of segment `after` if they can follow it.

        Args:
            prints: gives the (steps, series) fingerprints of a range of steps; NaN for samples left out.

        Returns:
            The number of their segment, and the position in it at which they start.
        """
        if after is not None and not self.segments[after].can_precede(series, keys, value_type):
            after = None
        first = 0 if after is None else self.segments[after].length
        edges = None if length * len(series) <= self.fine_limit else coarse_edges(length)
        sums = np.zeros((length if edges is None else len(edges) - 1, len(series)))
        firsts, holes, size = (
            None if edges is None else np.zeros(len(sums)),
            Runs(),
            max(1, PAGE // len(series)),
        )
        for start in range(0, length, size):
            positions = np.arange(start, min(start + size, length))
            values = prints(slice(start, start + len(positions)))
            if (absent := np.isnan(values)).any():
                holes = holes.extended(np.flatnonzero(absent) + start * len(series))
                values = np.where(absent, 0, values)
            weighted = values * position_weights(positions + first)[:, None]
            if edges is None or firsts is None:
                sums[positions] = weighted
                continue
            add_to_blocks(sums, edges, positions, weighted)
            here = np.flatnonzero((edges[:-1] >= start) & (edges[:-1] <= positions[-1]))
            firsts[here] = values[edges[here] - start, 0]
        segment = Segment(series, keys, value_type, sums, edges, firsts, holes)
        if after is None:
            self.segments.append(segment)
            return len(self.segments) - 1, 0
        self.segments[after] = self.segments[after].followed_by(segment)
        return after, first

    def compact(self) -> None:
        """Past the limit, the oldest segments give up their own fingerprints for sums over blocks."""
        large = [number for number, each in enumerate(self.segments) if len(each.sums) > _FEW_BLOCKS]
        excess = sum(self.segments[number].sums.size for number in large) - self.fine_limit
        for number in large:
            if excess <= 0:
                break
            excess -= self.segments[number].sums.size
            self.segments[number] = self.segments[number].coarsened()
