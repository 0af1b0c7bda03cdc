"""Entering absorbed samples in a manifest: a whole source after a fit, or the new samples after an update."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from streampca.block import Block, Index, SparseBlock, positions
from streampca.engine import Executor, FusedSum
from streampca.manifest.comparison import COPY, INHERITED, KNOWN, RECENT, REVISED, UNWRITTEN, Comparison
from streampca.manifest.keys import FileSignatures, SampleKeys, unravel_rows
from streampca.manifest.locating import SegmentMap
from streampca.manifest.manifest import (
    WEIGHT_PERIOD,
    BatchKind,
    FileEntry,
    Link,
    Manifest,
    Segment,
    StepTimes,
    block_of,
    coalesce_links,
    coarse_edges,
    position_weights,
)
from streampca.manifest.scan import (
    discard_block,
    fingerprint_vector,
    reduce_rows,
    row_fingerprints,
    value_type,
)
from streampca.model_file.records import CompressedIntegers
from streampca.readers import Source
from streampca.solvers.state import SMALL_BATCH
from streampca.typing import Array

_MAX_ROWS = 1 << 15  # fingerprinted at a time
_WEIGHTS = position_weights(np.arange(WEIGHT_PERIOD + 2 * _MAX_ROWS))


def _step_times(keys: SampleKeys, steps: Index) -> StepTimes | None:
    return None if keys.ticks is None or keys.scale is None else StepTimes.of(keys.ticks[steps], keys.scale)


@dataclass(frozen=True, eq=False)
class _FingerprintSums:
    """The function of a `FusedSum` that adds up fingerprints for the blocks of a source's future segments.

    The total has shape (2, blocks, series): `Segment.sums`, and then each block's first fingerprint.

    Attributes
    ----------
    order
        The model's feature for each column; None if they are in order.
    grid_shape
        `n_steps`, the number of series, and `n_inner` of the source's keys.
    edges
        The edges of all the segments' blocks, as steps of the source.
    segment_starts
        For each block, the step at which its segment starts.
    """

    n_features: int
    order: Array | None
    grid_shape: tuple[int, int, int]
    edges: Array
    segment_starts: Array

    def __call__(self, kept: Array | None, total: Array | None, data: Block | SparseBlock) -> Array:
        n_series = self.grid_shape[1]
        total = np.zeros((2, len(self.segment_starts), n_series)) if total is None else total
        features = data.columns if self.order is None else self.order[data.columns]
        vector = fingerprint_vector(self.n_features)[features]
        data = data if isinstance(data, Block) else data.summed()  # rounded as a dense block would be
        for part in data.split_rows(_MAX_ROWS * data.values.shape[1]):
            fingerprints = row_fingerprints(part.values, vector)
            if kept is not None:
                fingerprints *= kept[part.rows]
            if n_series == 1 and isinstance(part.rows, slice):
                self._add_consecutive(total[..., 0], part.rows, fingerprints)
            else:
                self._add_scattered(total, positions(part.rows), fingerprints)
        return total

    def _add_scattered(self, total: Array, rows: Array, fingerprints: Array) -> None:
        n_steps, _, n_inner = self.grid_shape
        steps, series = unravel_rows(rows, n_steps, n_inner)
        blocks = block_of(self.edges, steps)
        weights = position_weights(steps - self.segment_starts[blocks])
        np.add.at(total[0], (blocks, series), fingerprints * weights)
        np.add.at(total[1], (blocks, series), fingerprints * (self.edges[blocks] == steps))

    def _add_consecutive(self, total: Array, steps: slice, fingerprints: Array) -> None:
        """The same with no search for each row, which would cost narrow data more than its fit."""
        first, last = block_of(self.edges, np.array([steps.start, steps.stop - 1]))
        blocks, count = slice(first, last + 1), len(fingerprints)
        starts = np.maximum(self.edges[blocks] - steps.start, 0)
        if self.segment_starts[first] == self.segment_starts[last]:
            weights = _WEIGHTS[(steps.start - self.segment_starts[first]) % WEIGHT_PERIOD :][:count]
        else:
            segment_starts = np.repeat(self.segment_starts[blocks], np.diff(starts, append=count))
            weights = position_weights(positions(steps) - segment_starts)
        total[0, blocks] += np.add.reduceat(fingerprints * weights, starts)
        total[1, blocks] += fingerprints[starts] * (self.edges[blocks] >= steps.start)


@dataclass(frozen=True, eq=False)
class Recording:
    """Enters a whole source in a manifest, with one segment for each part. See `start_recording`.

    The fingerprints usually cost no pass of their own: they are summed in the pass that absorbs the data.
    """

    manifest: Manifest
    keys: SampleKeys
    signatures: FileSignatures
    edges: Array
    fused_sum: FusedSum

    def attach_to(self, executor: Executor) -> Executor:
        """An executor whose first pass over all the values also takes their fingerprints."""
        return replace(executor, fused_sum=self.fused_sum)

    def read_if_small(self, executor: Executor) -> None:
        """Take a small batch's fingerprints now, since a stream buffers such a batch without a pass.

        Reading it afterwards could fail when the model has already changed.
        """
        source = self.keys.source
        if source.n_samples * source.n_features <= SMALL_BATCH and not source.from_dask:
            self.fused_sum.total, self.fused_sum.complete = self._read(None, executor), True

    def _read(self, kept: Array | None, executor: Executor) -> Array:
        """Sum the fingerprints of the masked rows, or of all, in a pass of their own."""
        fused_sum = FusedSum(self.fused_sum.add)
        with replace(executor, fused_sum=fused_sum).full_pass(kept) as summing:
            reduce_rows(self.keys.source, summing, "fingerprints", discard_block)
        assert fused_sum.total is not None
        return fused_sum.total

    def _totals(self, absorbed: Array | None, executor: Executor) -> Array:
        """The fused sum; or a new sum if that missed rows, as a window reads only those that it keeps."""
        total, kept = self.fused_sum.total, self.fused_sum.kept
        lacks_rows = absorbed is not None and kept is not None and (absorbed & ~kept).any()
        if total is None or not self.fused_sum.complete or lacks_rows:
            return self._read(absorbed, executor)
        return total

    def finish(self, absorbed: Array | None, executor: Executor) -> None:
        """Enter the source, once the masked rows, or all, have been absorbed."""
        keys, manifest, source = self.keys, self.manifest, self.keys.source
        sums, firsts = self._totals(absorbed, executor)
        single_series = len(keys.series) == 1 and not (keys.scale and keys.scale.tagged)
        if single_series and len(sums) == keys.n_steps and absorbed is None and not source.files:
            # Small batches from memory join one segment, so that a long stream of them keeps few.
            kind = BatchKind(int(keys.series[0]), keys.scale, value_type(source))
            manifest.add_batch(kind, firsts[:, 0], None if keys.ticks is None else keys.ticks.copy())
            return
        manifest.flush()
        left_out = None if absorbed is None else keys.to_grid(~absorbed)
        for part, (steps, series, _) in enumerate(keys.parts):
            n_steps, n_series, links = steps.stop - steps.start, series.stop - series.start, []
            holes = np.empty(0, int) if left_out is None else np.flatnonzero(left_out[steps, series])
            if n_steps:
                links.append(Link(len(manifest.segments), 0, 0, n_steps))
                manifest.segments.append(self._segment(steps, series, sums, firsts, holes))
            if source.files:
                n_samples, n_leading = (
                    n_steps * n_series,
                    int(holes[0]) // n_series if len(holes) else n_steps,
                )
                prefix = self.signatures.of_prefix(part, n_leading // keys.steps_per_index)
                manifest.files[self.signatures.path_digests[part]] = FileEntry(
                    self.signatures.of_part(part), n_samples, n_samples - len(holes), 0, tuple(links), *prefix
                )
        manifest.advance_latest(keys.latest_time(absorbed), keys.scale)
        manifest.compact()

    def _segment(self, steps: slice, series: slice, sums: Array, firsts: Array, holes: Array) -> Segment:
        low, high = np.searchsorted(self.edges, [steps.start, steps.stop])
        segment = Segment(
            self.keys.series[series],
            _step_times(self.keys, steps),
            value_type(self.keys.source),
            sums[low:high, series].copy(),
            holes=CompressedIntegers.of(holes),
        )
        if high - low == steps.stop - steps.start:
            return segment
        edges = self.edges[low : high + 1] - steps.start
        return replace(segment, edges=edges, first_fingerprints=firsts[low:high, series.start].copy())


def start_recording(manifest: Manifest, source: Source, order: Array | None) -> Recording:
    """Note the state of a source's files, and choose its blocks. Call it before any value is read.

    `order` is the model's feature for each column, or None if they are in order.
    """
    keys = SampleKeys.of(source)
    coarse = source.n_samples > manifest.max_fingerprints
    ranges = sorted({(steps.start, steps.stop) for steps, _, _ in keys.parts if steps.stop > steps.start})
    starts = [
        start + coarse_edges(stop - start)[:-1] if coarse else np.arange(start, stop)
        for start, stop in ranges
    ]
    edges = np.concatenate([*starts, [keys.n_steps]])
    segment_starts = np.repeat([start for start, _ in ranges], list(map(len, starts))).astype(int)
    grid_shape = keys.n_steps, len(keys.series), keys.n_inner
    add = _FingerprintSums(manifest.n_features, order, grid_shape, edges, segment_starts)
    return Recording(manifest, keys, FileSignatures.read(keys), edges, FusedSum(add))


def manifest_after(comparison: Comparison, absorbed: Array) -> Manifest:
    """The manifest after an update, in which the masked rows were absorbed out of the new ones.

    The comparison's own manifest is not changed, and is returned if there is nothing to record.
    """
    if (found := comparison.segment_map) is None:
        return comparison.manifest
    manifest, keys, entered = comparison.manifest.copy(), comparison.keys, comparison.new
    if manifest.inherited is not None:
        inherited = comparison.status == INHERITED
        entered, absorbed = entered | inherited, absorbed | inherited
    grid = keys.to_grid(entered)
    for part in found.changed:
        region = keys.parts[part]
        links = coalesce_links([*comparison.prefix_links.get(part, ()), *found.links[part]])
        for steps, series in _rectangles(keys, grid[region.steps, region.series], region.steps.start):
            first = int(steps[0]) - region.steps.start
            after = _segment_to_extend(manifest, keys, links, first)
            number, start = _add_steps(manifest, found, steps, series + region.series.start, absorbed, after)
            links = coalesce_links(
                [*links, Link(number, first - start, start, manifest.segments[number].n_steps)]
            )
        if keys.source.files:
            entry = _file_entry(found, part, comparison.status[region.rows], absorbed[region.rows], links)
            manifest.files[found.signatures.path_digests[part]] = entry
    manifest.advance_latest(keys.latest_time(absorbed), keys.scale)
    manifest.compact()
    return manifest if entered.any() or manifest.files != comparison.manifest.files else comparison.manifest


def _rectangles(keys: SampleKeys, mask: Array, first: int) -> Iterator[tuple[Array | range, Array]]:
    """Split a (steps, series) mask, which starts at step `first`, into the steps and series of segments.

    Steps that no unique time identifies are found again as runs, so a gap between them starts a new segment.
    """
    if not mask.any():
        return
    alike: dict[bytes, list[int]] = {}
    for series in range(mask.shape[1]):
        alike.setdefault(np.packbits(mask[:, series]).tobytes(), []).append(series)
    for group in alike.values():
        steps = mask[:, group[0]]
        edges = (np.flatnonzero(np.diff(steps, prepend=False, append=False)) + first).tolist()
        if keys.has_unique_times and len(edges) > 2:
            yield np.flatnonzero(steps) + first, np.array(group)
        else:
            yield from ((run, np.array(group)) for run in map(range, edges[::2], edges[1::2]))


def _segment_to_extend(
    manifest: Manifest, keys: SampleKeys, links: tuple[Link, ...], step: int
) -> int | None:
    """The segment that a part's new samples from `step` on may be appended to, which keeps segments few."""
    at_end = [link for link in links if link.stop == manifest.segments[link.segment].n_steps]
    if keys.scale is None or keys.is_table:
        return next((link.segment for link in at_end if link.offset + link.stop == step), None)
    if at_end:
        return at_end[-1].segment
    return None if keys.source.files else manifest.last_unlinked_segment()


def _add_steps(
    manifest: Manifest,
    found: SegmentMap,
    steps: Array | range,
    series: Array,
    absorbed: Array,
    after: int | None,
) -> tuple[int, int]:
    """`Manifest.add_steps` with the scanned fingerprints. Samples that were not absorbed become holes."""
    keys, matcher = found.keys, found.matcher

    def as_index(steps: Array | range) -> Index:
        return slice(steps.start, steps.stop) if isinstance(steps, range) else steps

    def fingerprints_of(page: slice) -> Array:
        rows = keys.rows(positions(as_index(steps[page])), series)
        return np.where(absorbed[rows], matcher.fingerprints(rows)[0], np.nan)

    times = _step_times(keys, as_index(steps))
    return manifest.add_steps(
        keys.series[series], times, matcher.value_type, len(steps), fingerprints_of, after
    )


def _file_entry(
    found: SegmentMap, part: int, status: Array, absorbed: Array, links: tuple[Link, ...]
) -> FileEntry:
    """The new entry of a scanned part, from the status of its rows and the mask of those just absorbed."""
    keys, file, old = found.keys, found.keys.source.files[part], found.entries[part]
    known = status >= KNOWN
    known |= absorbed
    n_known = int(np.count_nonzero(known))
    # Such samples must be looked at again, even if the file stays as it is.
    reread = any((status == code).any() for code in (RECENT, REVISED, COPY))
    signature = "" if reread else found.signatures.of_part(part)
    if old and file.skipped_unterminated_line and old.n_known == n_known + 1:
        return replace(old, signature=signature)  # a fit took the unfinished line as it was
    known &= status != REVISED
    shape, axis = (file.stop - file.start, *keys.source.sample_shape[1:]), keys.axis
    complete = known.reshape(prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])).all(axis=(0, 2))
    prefix = found.signatures.of_prefix(part, complete.size if complete.all() else int(complete.argmin()))
    return FileEntry(
        signature, len(status), n_known, int(np.count_nonzero(status == UNWRITTEN)), links, *prefix
    )
