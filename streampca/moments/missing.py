"""Counts of the values that are present, and the treatment of gaps that follows from them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.block import AnyBlock, SparseBlock
from streampca.linalg.sparse import transposed_product
from streampca.preprocess import Design, GapTreatment, SampleMetadata
from streampca.preprocess.missing import refuse_infinity
from streampca.typing import Array


@dataclass(eq=False)
class MissingCounts:
    """How many values each sample and each feature has, accumulated from blocks of any shape.

    A sample or feature with no values is empty, and is left out. Any other missing value is a gap.

    Attributes
    ----------
    in_row : ndarray of shape (n,)
        The number of values in each sample; zero for a sample of no weight.
    in_column : ndarray of shape (p,)
        The number of values in each feature.
    sums : ndarray of shape (1 + width - n_groups, width, p), or None
        The terms of each feature's normal equations, where gaps are to be filled. With D the (n, width)
        design, W the weights and M the (n, p) mask of present values, they are `D.T @ W` times: the values
        with zero in the gaps, M, and M times each harmonic and each power of time.
    """

    in_row: Array
    in_column: Array
    sums: Array | None

    @classmethod
    def empty(cls, shape: tuple[int, int], design: Design | None) -> MissingCounts:
        """Return the counts of no values. A `design` asks for the sums that fill gaps."""
        sums = None if design is None else np.zeros((*cls.sums_shape(design), shape[1]))
        return cls(np.zeros(shape[0], np.int32), np.zeros(shape[1], np.int64), sums)

    @staticmethod
    def sums_shape(design: Design) -> tuple[int, int]:
        """Return the shape of each feature's sums."""
        return 1 + design.width - design.n_groups, design.width

    def update(self, block: AnyBlock, design: Design, samples: SampleMetadata) -> None:
        """Count a block's values, in place. Infinite values are refused. A sparse block must be finite."""
        block = samples.drop_zero_weight(block)
        if isinstance(block, SparseBlock):
            count, present = block.n_rows, np.ones((block.n_rows, 1), bool)  # one column stands for all
            self.in_row[block.rows] += block.width
        else:
            refuse_infinity(block)
            count, present = len(block.values), ~np.isnan(block.values)
            self.in_row[block.rows] += np.count_nonzero(present, axis=1)
        self.in_column[block.columns] += np.count_nonzero(present, axis=0)
        if self.sums is not None:
            metadata = samples.take(block.rows)
            terms: Array = design.columns(metadata, count).T
            weighted = terms if metadata.weights is None else terms * metadata.weights
            self.sums[0][:, block.columns] += (
                transposed_product(block.values, weighted.T).T
                if isinstance(block, SparseBlock)
                else weighted @ np.where(present, block.values, 0)
            )
            presence = present.astype(np.float64)
            for sums, power in zip(self.sums[1:], [terms[0], *terms[1 + design.n_groups :]], strict=True):
                sums[:, block.columns] += (weighted * power) @ presence

    def merge(self, other: MissingCounts) -> MissingCounts:
        """Return the counts of the blocks of both."""
        sums = None if self.sums is None else self.sums + other.sums
        return MissingCounts(self.in_row + other.in_row, self.in_column + other.in_column, sums)

    @property
    def rows_with_gaps(self) -> Array:
        """Whether each sample has a gap."""
        return (self.in_row > 0) & (self.in_row < np.count_nonzero(self.in_column))

    @property
    def columns_with_gaps(self) -> Array:
        """Whether each feature has a gap."""
        return (self.in_column > 0) & (self.in_column < np.count_nonzero(self.in_row))

    @property
    def gaps(self) -> int:
        """The number of gaps."""
        size = int(np.count_nonzero(self.in_row)) * int(np.count_nonzero(self.in_column))
        return size - int(self.in_column.sum())

    def treatment(self, policy: str, design: Design, given: Array | None = None) -> GapTreatment:
        """Return what to keep and fill under "drop_samples", "drop_features" or "mean".

        `given` is a (groups, p) climatology that is not to be fitted.
        """
        rows, columns = self.in_row > 0, self.in_column > 0
        if policy == "drop_samples":
            return GapTreatment(rows & ~self.rows_with_gaps, columns, design)
        if policy == "drop_features":
            return GapTreatment(rows, columns & ~self.columns_with_gaps, design)
        assert self.sums is not None
        if given is None or not design.n_groups:
            return GapTreatment(rows, columns, design, self._fit_present(self.sums, design.n_groups))
        # Only the mean and the trend of the anomalies from the given climatology are fitted.
        given, others = np.nan_to_num(given), np.r_[0, 1 + design.n_groups : design.width]
        sums = self.sums[:, others]
        sums[0] -= np.einsum("agp,gp->ap", self.sums[1:, 1 : 1 + design.n_groups], given)
        fitted = self._fit_present(sums, 0)
        return GapTreatment(rows, columns, design, np.concatenate([fitted[:1], given, fitted[1:]]))

    @staticmethod
    def _fit_present(sums: Array, n_groups: int) -> Array:
        """Return the (width, p) least-squares coefficients of each feature over the values that it has.

        A gap that is filled from them has no residual.
        """
        values, counts, powers = sums[0], sums[1], sums[2:]
        groups = slice(1, 1 + n_groups) if n_groups else slice(0, 1)
        trend = slice(1 + n_groups, None)  # with any harmonics
        share = np.divide(1, counts[groups], out=np.zeros_like(counts[groups]), where=counts[groups] > 0)
        # The groups' normal equations are diagonal, which leaves a small system for each feature's trend.
        normal = powers[:, trend].T - np.einsum(
            "agp,bgp,gp->pab", powers[:, groups], powers[:, groups], share
        )
        right = values[trend].T - np.einsum("agp,gp->pa", powers[:, groups], values[groups] * share)
        inverse = np.linalg.pinv(normal + 1e-13 * np.eye(len(powers)), hermitian=True)
        slopes = np.einsum("pab,pb->ap", inverse, right)
        levels = values - np.einsum("adp,ap->dp", powers, slopes)
        fill: Array = np.zeros_like(values)
        fill[trend] = slopes
        fill[0] = levels[0] / np.maximum(counts[0], np.finfo(float).tiny)
        if n_groups:
            fill[groups] = (levels[groups] * share - fill[0]) * (share > 0)
        return fill
