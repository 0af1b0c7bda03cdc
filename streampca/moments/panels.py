"""The sample-by-sample view of wide data: each panel of whole columns is preprocessed on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic

import numpy as np

from streampca.block import Block, positions
from streampca.moments.statistics import A, Counts, SufficientStatistics, runs
from streampca.preprocess import Design, GapsFound, Regression, SampleMetadata, regress_block
from streampca.preprocess.regression import SINGLE_RANGE, Basis, weighted_basis
from streampca.typing import Array

Multiplier = Callable[[Array, Regression, Array, Counts], Array]


@dataclass(eq=False)
class ColumnStatistics(Generic[A]):
    """Attributes:
    rows: the samples that are not empty, which every panel must share.
    features: each panel's columns, regression and residual sums of squares.
    gram: has been given the scaled residuals, transposed.
    """

    rows: Array
    counts: Counts
    basis: Basis
    features: list[tuple[Array, Regression, Array]]
    gram: A

    @staticmethod
    def absorb(
        panels: ColumnStatistics[A] | None,
        blocks: Iterable[Block],
        design: Design,
        samples: SampleMetadata,
        start: Callable[[Array], A],
        multiplier_of: Multiplier,
        *,
        float32: bool,
    ) -> ColumnStatistics[A] | None:
        """Add screened blocks of whole columns, in place. `start` makes the accumulator for given rows."""
        for block in blocks:
            if not block.values.size:
                continue
            rows, columns, own = positions(block.rows), positions(block.columns), samples.take(block.rows)
            if panels is None:
                basis = weighted_basis(design, own, len(rows))
                panels = ColumnStatistics(rows, Counts.of(len(rows), own), basis, [], start(rows))
            elif not np.array_equal(rows, panels.rows):
                raise GapsFound
            values, squares, fit = regress_block(block, panels.basis, own.weights, float32=float32)
            multiplier = multiplier_of(columns, fit, squares, panels.counts)
            if (multiplier != 1).any():
                if not SINGLE_RANGE[0] < (squares * multiplier**2).max() < SINGLE_RANGE[1]:
                    values = values.astype(np.float64, copy=False)
                values *= multiplier.astype(values.dtype)
            panels.gram.add(values.T)
            del values
            panels.features.append((columns, fit, squares))
        return panels

    def merge(self, other: ColumnStatistics[A]) -> ColumnStatistics[A]:
        if not np.array_equal(self.rows, other.rows):
            raise GapsFound
        return ColumnStatistics(
            self.rows, self.counts, self.basis, self.features + other.features, self.gram.merge(other.gram)
        )

    def statistics(self) -> SufficientStatistics[A]:
        """The features in order. Its `residuals` still run over the samples."""
        columns, fits, squares = zip(*self.features, strict=True)
        order = np.argsort(joined := np.concatenate(columns), kind="stable")
        origin, data = (
            np.concatenate([fit.origin for fit in fits]),
            np.concatenate([fit.data for fit in fits], axis=1),
        )
        regression = Regression(origin, self.basis.rows, data, self.basis.centred).select(order)
        squared = np.concatenate(squares)[order]
        return SufficientStatistics(
            joined[order], self.counts, regression, squared, self.gram, [runs(self.rows)]
        )
