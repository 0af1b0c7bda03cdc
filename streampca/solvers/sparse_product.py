"""The scatter matrix of sparse rows, which the randomized solver multiplies by at the cost of their nonzeros.

Each thread takes panels of its own, as SciPy's products cannot be split by columns. The first pass makes the
`SparseAnomalies` of each, and the cache keeps those for the later ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streampca.block import SparseBlock, positions
from streampca.engine import Panel, Partition
from streampca.moments import PanelSums
from streampca.moments.statistics import runs
from streampca.preprocess import GapTreatment, SampleMetadata
from streampca.preprocess.sparse import SparseAnomalies, without_missing
from streampca.solvers.operators import ScatterOperator
from streampca.solvers.panel_product import PanelProduct, overflow_falls_back
from streampca.solvers.solver import NotConverged
from streampca.typing import Array

_FULL = 1 / 4  # the share of stored values from which BLAS multiplies a column sooner
_CANCELLATION = 1e3  # how much the baseline may remove of a sparse column, over what it leaves
_ARRAYS = 5  # that make up the anomalies of some rows


def _first_means(
    samples: SampleMetadata, treatment: GapTreatment | None, found: list[tuple[Array, Array]], panel: Panel
) -> list[tuple[Array, Array]]:
    """Add the unmasked columns of a panel, with their means."""
    found = list(found)

    def average(block: SparseBlock) -> None:
        for _, columns, values in without_missing(block, samples, treatment, None):
            mean = values @ np.ones(values.shape[1]) / values.shape[1]
            found.append((columns, mean))

    panel.for_each_block(average)
    return found[:1]


@dataclass(frozen=True, eq=False)
class SparseProduct(PanelProduct):
    """The `update` of a pass over sparse panels.

    Attributes
    ----------
    limits : tuple of int
        The most stored values, and the most rows, to multiply at a time.
    """

    limits: tuple[int, int] = (0, 0)

    @cached_property
    def _matrix(self) -> Array:
        """V times its multiplier, with a row for each feature as SciPy wants it."""
        with np.errstate(all="ignore"):
            vectors = self.vectors if self.multiplier is None else self.vectors * self.multiplier
        return np.ascontiguousarray(vectors.T, np.float64 if self.projects else self.dtype)

    def start(self, image: Array | None = None) -> PanelSums:
        return super().start(np.full(self.image_shape, 0.0, order="F"))

    def __call__(self, sums: PanelSums, panel: Panel) -> PanelSums:
        if (cached := panel.cached() if self.caches else None) is not None:
            for number, rows in enumerate(cached[0]):
                arrays = cached[1][number * _ARRAYS :][:_ARRAYS]
                self._add(sums, SparseAnomalies.from_arrays(self.preprocessor, rows, arrays))
            return sums
        parts: list[SparseAnomalies] = []
        panel.for_each_block(lambda block: parts.extend(self._anomalies(block)))
        sums.panels_read += 1
        for part in parts:
            self._add(sums, part)
        if self.caches:
            panel.keep([part.rows for part in parts], [array for part in parts for array in part.arrays])
        return sums

    def _anomalies(self, block: SparseBlock) -> Iterator[SparseAnomalies]:
        preprocessor = self.preprocessor
        for part in block.split(*self.limits):
            for rows, _, values in without_missing(
                part, preprocessor.samples, self.treatment, preprocessor.columns
            ):
                with overflow_falls_back():
                    anomalies = SparseAnomalies.of(
                        preprocessor,
                        rows,
                        values,
                        np.diff(values.indptr) > _FULL * values.shape[1],
                        self.dtype,
                    )
                yield anomalies

    def _add(self, sums: PanelSums, part: SparseAnomalies) -> None:
        rows = positions(part.rows)
        with np.errstate(all="ignore"):  # the caller finds any overflow
            left, used, design = self.left_factors(sums, rows, part.times(self._matrix))
            if self.projects:
                return
            np.add(sums.image.T, part.transposed_times(left), out=sums.image.T)
            if not self.measures:
                return
            sums.design_values[used] += part.transposed_times(design).T
            squares, stored = part.column_squares()
        if (
            stored > _CANCELLATION * squares
        ).any():  # as where a group explains a column; dense rows can do it
            raise NotConverged(np.inf)
        sums.squares += squares
        sums.row_ranges.append(runs(rows))


class SparseScatterOperator(ScatterOperator):
    """The scatter matrix of the scaled anomalies, from sparse panels."""

    first_means = staticmethod(_first_means)

    def warm_start(self, step: int, vectors: Array, out: Array) -> bool:
        return False  # reading is a small part of these passes, and a start from a few rows saves none

    def _joined(self, partition: Partition) -> Partition:
        return partition

    def _product(self, *arguments: Any, **options: Any) -> PanelProduct:
        blocks = self.passes.blocks
        # Blocks that were cut to the plan are a little uneven, and only Dask's chunks need cutting again.
        options["limits"] = 5 * blocks.block // 4, blocks.sparse_rows + 1
        return SparseProduct(*arguments, **options)
