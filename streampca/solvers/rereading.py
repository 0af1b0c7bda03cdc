"""Whole rows, for a solver that reads them many times."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.block import Block
from streampca.graph import Executor, cut, fold, scratch_space, shuffled, smallest_strip, turned
from streampca.preprocess import Preprocessor, SampleMetadata
from streampca.readers import Source
from streampca.solvers.costs import USABLE
from streampca.typing import Array

_STRIP_VALUES = 1 << 22
_TURNED_ROWS = 8  # the fewest that a turned strip has
_FIXED_BYTES = 4 << 20  # graphs, threads and BLAS buffers


@dataclass(frozen=True, eq=False)
class RowAnomalies:
    """Turns strips of whole rows into tiles of weighted anomalies, with NaN in the gaps."""

    preprocessor: Preprocessor
    samples: SampleMetadata
    rows: int

    def __call__(self, block: Block) -> Iterator[tuple[Array, Array | None]]:
        """Each tile, with its samples' weights."""
        columns = self.preprocessor.columns
        for tile in block.split_rows(self.rows * block.values.shape[1]) if block.values.size else ():
            own, values = self.samples.take(tile.rows), tile.values
            if len(columns) < values.shape[1]:
                values = values.take(columns, axis=1, mode="wrap")
            if own.weights is not None and not (kept := own.weights > 0).all():
                own, values = own.take(kept), values[kept]
            if len(values):
                yield self.preprocessor.forward(values, own), own.weights


@dataclass(frozen=True)
class Rereading:
    """What such a solver holds, in bytes: throughout, in each state, and for each row of a tile."""

    source: Source
    standing: int
    state: int
    row: int

    def _memory(self, lanes: int, rows: int) -> float:
        source, held = self.source, self.source.in_memory
        chunk = 0 if held else 3 * smallest_strip(source, None) * source.item_size
        strip = rows * (self.row + 3 * source.n_features * source.item_size)
        # Dask's chunks come one task at a time, so states wait for their merge.
        waiting = np.log2(1 + source.n_samples / rows) if source.from_dask else lanes > 1
        return (
            float(_FIXED_BYTES + self.standing + lanes * (chunk + strip) + (lanes + waiting) * self.state)
            / USABLE
        )

    @property
    def least_memory(self) -> float:
        return self._memory(1, min(_TURNED_ROWS, self.source.n_samples))

    @contextmanager
    def passes(self, executor: Executor, tile_rows: int) -> Iterator[tuple[Callable[[Any, str], Any], int]]:
        """A function that folds a step over the rows, and how many rows a tile may have.

        Files are read only once where they fit in memory, or are chunked across the rows.
        """
        source, budget = self.source, executor.memory
        count, width = source.n_samples, source.n_features
        lanes = min(executor.cores, -(-count // tile_rows))
        while lanes > 1 and self._memory(lanes, min(tile_rows, 4 * _TURNED_ROWS)) > budget:
            lanes -= 1
        rows = min(tile_rows, count)
        while rows > _TURNED_ROWS and self._memory(lanes, rows) > budget:
            rows = max(_TURNED_ROWS, rows * 2 // 3)
        spare, total = (budget - self._memory(lanes, rows)) * USABLE, count * width * source.item_size
        local = executor.client is None and not source.in_memory
        keep = local and total < 0.7 * spare
        most = rows + int(max(spare - keep * total, 0) / (3 * lanes * width * source.item_size))
        elements = width * min(most, max(rows, min(_STRIP_VALUES // width, -(-count // (4 * lanes)))))
        thick = smallest_strip(source, "rows") > most * width
        spill = local and thick and total < 0.9 * scratch_space()
        executor = replace(executor, lanes=lanes)
        with ExitStack() as stack:
            # The products between passes are thin, and lose more by waking BLAS threads than they gain.
            stack.enter_context(replace(executor, client=None, lanes=executor.cores).running())
            if keep or spill:
                tiling = stack.enter_context(turned(source, "rows", elements, executor, on_disk=not keep))
            elif thick and executor.client is not None:
                tiling = shuffled(source, "rows", elements)
            else:
                tiling = cut(source, "rows", elements, max_rows=most)
            yield (lambda step, label: fold(tiling.strips, tiling.graph, step, executor, label)), rows
