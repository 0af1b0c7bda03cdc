"""Entering a source that is added whole, by fingerprints that ride on the fit's own pass."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streampca.block import Block, positions
from streampca.graph import Executor, fold
from streampca.graph.side_sum import SideSum
from streampca.manifest.files import FileEntry, FileStamps, Link
from streampca.manifest.fingerprints import project, projection, value_type
from streampca.manifest.keys import SampleKeys, grid_places
from streampca.manifest.manifest import BatchKind, Manifest
from streampca.manifest.segment import WEIGHT_PERIOD, Segment, StepKeys, coarse_edges, position_weights
from streampca.readers import Source
from streampca.runs import Runs
from streampca.solvers.batches import row_strips, small_block
from streampca.typing import Array

_ROWS = 1 << 15  # of a block, at a time
_WEIGHTS = position_weights(np.arange(WEIGHT_PERIOD + 2 * _ROWS))


@dataclass(frozen=True, eq=False)
class _BlockSums:
    """Adds the fingerprints of a block of data to the sums, and to the first fingerprints, of segments.

    Attributes:
        order: the model's feature for each column; None where they are in order.
        shape: the steps and the series of the source, and how many series lie side by side in its rows.
        edges: of all the segments' blocks, in the source's steps.
        origins: for each block, the step at which its segment starts.
    """

    n_features: int
    order: Array | None
    shape: tuple[int, int, int]
    edges: Array
    origins: Array

    def __call__(self, kept: Array | None, total: Array | None, block: Block) -> Array:
        n_steps, n_series, inner = self.shape
        total = np.zeros((2, len(self.origins), n_series)) if total is None else total
        vector = projection(self.n_features)[
            block.columns if self.order is None else self.order[block.columns]
        ]
        for tile in block.split_rows(_ROWS * block.values.shape[1]):
            prints = project(tile.values, vector)
            if kept is not None:
                prints *= kept[tile.rows]
            if n_series == 1 and isinstance(tile.rows, slice):
                self._add_run(total[..., 0], tile.rows, prints)
                continue
            steps, series = grid_places(positions(tile.rows), n_steps, inner)
            blocks = np.searchsorted(self.edges, steps, "right") - 1
            np.add.at(total[0], (blocks, series), prints * position_weights(steps - self.origins[blocks]))
            np.add.at(total[1], (blocks, series), prints * (self.edges[blocks] == steps))
        return total

    def _add_run(self, total: Array, rows: slice, prints: Array) -> None:
        """Consecutive steps need no search each, which would cost narrow data more than its fit."""
        first, last = np.searchsorted(self.edges, [rows.start, rows.stop - 1], "right") - 1
        blocks = slice(first, last + 1)
        starts = np.maximum(self.edges[blocks] - rows.start, 0)
        if self.origins[first] == self.origins[last]:
            weights = _WEIGHTS[(rows.start - self.origins[first]) % WEIGHT_PERIOD :][: len(prints)]
        else:
            origins = np.repeat(self.origins[blocks], np.diff(starts, append=len(prints)))
            weights = position_weights(np.arange(rows.start, rows.stop) - origins)
        total[0, blocks] += np.add.reduceat(prints * weights, starts)
        total[1, blocks] += prints[starts] * (self.edges[blocks] >= rows.start)


def _no_state(state: None, block: Block) -> None:
    return None


class Recording:
    """A source on its way into a model. It is made before the values are read, as a writer may go on."""

    def __init__(self, manifest: Manifest, source: Source, order: Array | None) -> None:
        self.manifest, self.source, self.order = manifest, source, order
        self.keys = SampleKeys.of(source)
        self.stamps = FileStamps(self.keys)
        fine = source.n_samples <= manifest.fine_limit
        spans = sorted(
            {(steps.start, steps.stop) for steps, _ in self.keys.parts if steps.stop > steps.start}
        )
        starts = [
            np.arange(start, stop) if fine else start + coarse_edges(stop - start)[:-1]
            for start, stop in spans
        ]
        self.edges = np.concatenate([*starts, [self.keys.n_steps]])
        origins = np.repeat([start for start, _ in spans], [len(each) for each in starts]).astype(int)
        shape = self.keys.n_steps, len(self.keys.series), self.keys.inner
        self.side_sum = SideSum(_BlockSums(manifest.n_features, order, shape, self.edges, origins))

    def riding_on(self, executor: Executor) -> Executor:
        """Resources whose first pass over all the values takes their fingerprints too."""
        return replace(executor, side_sum=self.side_sum)

    def read_if_small(self, executor: Executor) -> None:
        """A stream buffers a small batch with no pass to ride on."""
        if (block := small_block(self.source, executor)) is not None:
            self.side_sum.total, self.side_sum.complete = self.side_sum.add(None, None, block), True

    def _sums(self, seen: Array | None, executor: Executor) -> Array:
        """By a pass of its own where none has read every value, as a window reads only what it keeps."""
        side_sum = self.side_sum
        if not side_sum.complete or (seen is not None and not self._left_out_just(seen)):
            side_sum = SideSum(side_sum.add, kept=seen)
            if (block := small_block(self.source, executor)) is not None:
                return side_sum.add(seen, None, block)
            tiling = row_strips(self.source, executor)
            fold(tiling.strips, tiling.graph, _no_state, executor, "fingerprints", side_sum)
        assert side_sum.total is not None
        return side_sum.total

    def _left_out_just(self, seen: Array) -> bool:
        """Whether the pass summed the samples `seen`. Empty ones add nothing either way."""
        return self.side_sum.kept is None or not (seen & ~self.side_sum.kept).any()

    def finish(self, seen: Array | None, executor: Executor) -> None:
        """Enter the source, once it has been absorbed but for the samples that `seen` leaves out."""
        keys, manifest, kind = self.keys, self.manifest, value_type(self.source)
        sums, firsts = self._sums(seen, executor)
        plain = len(keys.series) == 1 and not (keys.scale and keys.scale.tagged)
        if plain and len(sums) == keys.n_steps and seen is None and not self.source.parts:
            ticks = None if keys.ticks is None else keys.ticks.copy()
            manifest.note_batch(BatchKind(int(keys.series[0]), keys.scale, kind), firsts[:, 0], ticks)
            return
        manifest.flush()
        absent = None if seen is None else keys.grid(~seen)
        for number, (steps, series) in enumerate(keys.parts):
            length, links = steps.stop - steps.start, []
            holes = np.empty(0, int) if absent is None else np.flatnonzero(absent[steps, series])
            if length:
                low, high = np.searchsorted(self.edges, [steps.start, steps.stop])
                segment = Segment(
                    keys.series[series],
                    StepKeys.of(keys.ticks[steps], keys.scale)
                    if keys.ticks is not None and keys.scale
                    else None,
                    kind,
                    sums[low:high, series].copy(),
                    holes=Runs.of(holes),
                )
                if high - low < length:
                    edges = self.edges[low : high + 1] - steps.start
                    segment = replace(segment, edges=edges, firsts=firsts[low:high, series.start].copy())
                links.append(Link(len(manifest.segments), 0, 0, length))
                manifest.segments.append(segment)
            if self.source.parts:
                width = series.stop - series.start
                dealt_with = holes[0] // width if len(holes) else length
                manifest.files[self.stamps.names[number]] = FileEntry(
                    self.stamps.stamp(number),
                    length * width,
                    length * width - len(holes),
                    0,
                    tuple(links),
                    *self.stamps.settled(number, int(dealt_with) // keys.stride),
                )
        if (newest := keys.newest(seen)) is not None and keys.scale is not None:
            manifest.note_time(newest, keys.scale)
        manifest.compact()
