"""Hotelling's T² and the squared residual Q of each sample, for `monitor` and `score_samples`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.block import Block, SparseBlock, rows_at_a_time
from streampca.engine import WholeRowMap
from streampca.linalg.blas import subtract_product
from streampca.models.result import FitResult
from streampca.models.transforms.projection import Project, Projections
from streampca.preprocess import BlockPreprocessor, SampleMetadata
from streampca.preprocess.preprocessor import sub_blocks
from streampca.preprocess.sparse import anomalies_in_parts
from streampca.stats.control import contributions, precisions
from streampca.stats.gap_limits import GapLimits
from streampca.typing import Array

_SUB_BLOCK_VALUES = 1 << 17  # so few stay in the cache over several sweeps
_FLOAT32_TERMS = 1 << 14  # longer sums drift in float32
# Q as a difference is accurate while it is at least this share of the sample's squared length.
_FLOAT32_SHARE, _FLOAT64_SHARE = 1e-2, 1e-8
_MARGIN = 3  # most samples reach that share if the fit left out this many times as much


@dataclass(eq=False)
class DistanceSums:
    """The projections of some rows, and their sums of squares, over the columns seen so far.

    `lacking` holds each row's sums of `GapLimits.terms` over its gaps.
    """

    projections: Projections
    squares: Array
    lacking: Array | float = 0.0

    def merge(self, other: DistanceSums) -> DistanceSums:
        """Add the sums of the same rows over other columns."""
        projections = self.projections.merge(other.projections)
        return DistanceSums(projections, self.squares + other.squares, self.lacking + other.lacking)


@dataclass(frozen=True, eq=False)
class _ByDifference:
    """A shortcut to Q for whole rows: the squared length of the anomalies, less that of the scores.

    It forms no residuals, and may work in float32.

    Attributes
    ----------
    matrix : ndarray of shape (p, k)
        The modes, in the preprocessor's dtype.
    factors : ndarray of shape (k, 2)
        What takes the squared scores to T², and to their sum.
    least_share : float
        The share of a sample's squared length down to which its Q is accurate.
    """

    preprocessor: BlockPreprocessor
    matrix: Array
    factors: Array
    least_share: float

    def distances(self, block: Block) -> Array:
        """Return (rows, 2) T² and Q. Q is NaN for a row with a gap, and where it would be inaccurate."""
        preprocessor = self.preprocessor.select(block.columns)
        matrix = self.matrix[preprocessor.features]
        result = np.empty((len(block.values), 2))
        for part, sub_block in sub_blocks(block, _sub_block_rows(block)):
            with np.errstate(invalid="ignore", over="ignore"):
                scores, squares = _scores_and_squares(preprocessor.apply(sub_block), matrix)
                result[part] = np.square(scores, dtype=np.float64) @ self.factors
                q = squares - result[part, 1]
                result[part, 1] = np.where(q > self.least_share * squares, q, np.nan)
        return result


@dataclass(frozen=True, eq=False)
class Distances:
    """The row map that gives T² and Q.

    With `gap_limits`, three more columns give the number of gaps, and the shares by which those change the
    limits of T² and of Q. All three are zero for a complete sample.

    Whole rows try `shortcut` first, and otherwise get Q from their residuals in float64. Parts of rows have
    no residuals, so their Q is always a difference, in float64.

    Attributes
    ----------
    project : Project
        Gives the scores, and treats gaps as `transform` does.
    precisions : ndarray of shape (k,)
        What T² multiplies the squared scores by.
    shortcut : _ByDifference or None
        None where the modes leave too little variance for a difference.
    gap_limits : GapLimits or None
        None unless samples with gaps are scored, and compared with limits.
    """

    project: Project
    precisions: Array
    shortcut: _ByDifference | None
    gap_limits: GapLimits | None = None
    dtype = np.dtype(np.float64)
    takes_sparse = True

    @classmethod
    def of(
        cls,
        fitted: FitResult,
        order: Array | None,
        samples: SampleMetadata,
        dtype: np.dtype[Any],
        alpha: float | None = None,
    ) -> Distances:
        """Make the row map for data of this dtype, and for limits at the rate `alpha` if there are any."""
        system = fitted.eigensystem
        total, k = system.total_variance, system.n_modes
        share = system.discarded(k)[0] / (total or 1)
        factors = np.column_stack([precisions(system), np.ones(k)])
        preprocessor = _preprocessor(fitted, order, samples, np.float64)
        matrix, shortcut = system.vectors.T, None
        if dtype == np.float32 and share > _MARGIN * _FLOAT32_SHARE and 1e-20 < total < 1e20:
            narrow = _preprocessor(fitted, order, samples, np.float32)
            shortcut = _ByDifference(
                narrow, np.ascontiguousarray(matrix, np.float32), factors, _FLOAT32_SHARE
            )
        else:
            matrix = np.ascontiguousarray(matrix, np.float64)
            if share > _MARGIN * _FLOAT64_SHARE:
                shortcut = _ByDifference(preprocessor, matrix, factors, _FLOAT64_SHARE)
        project = Project.of_anomalies(fitted, preprocessor, matrix)
        gap_limits = GapLimits.of(system, alpha) if alpha and project.part_bytes else None
        return cls(project, factors[:, 0], shortcut, gap_limits)

    @property
    def shape(self) -> tuple[int, ...]:
        return (2 if self.gap_limits is None else 5,)

    @property
    def additive(self) -> bool:
        return self.shortcut is not None

    @property
    def part_bytes(self) -> int:
        return self.project.part_bytes + 24 * self.project.shape[0]

    def step(self, state: DistanceSums | None, block: Block | SparseBlock) -> DistanceSums | Array:
        """Return the sums so far for parts of rows, and the distances themselves for whole rows."""
        if isinstance(block, SparseBlock):
            return self._of_sparse(block)
        if block.values.shape[1] < self.project.layout.n_features:
            sums = self._sums(block, residuals=False)
            return sums if state is None else state.merge(sums)
        if self.shortcut is None:
            return self._from_residuals(block)
        result = np.zeros((len(block.values), *self.shape))
        result[:, :2] = self.shortcut.distances(block)
        if (failed := np.isnan(result[:, 1])).any():
            result[failed] = self._from_residuals(block.keep_rows(failed))
        return result

    def finish(self, state: DistanceSums | Array) -> Array:
        return self._distances(state, residuals=False) if isinstance(state, DistanceSums) else state

    def _of_sparse(self, block: SparseBlock) -> Array:
        """Take Q as a difference, and make dense only the rows in which that would be inaccurate."""
        project, result = self.project, np.full((block.n_rows, *self.shape), np.nan)
        matrix = np.ascontiguousarray(project.matrix)
        for places, part in anomalies_in_parts(project.preprocessor, block, project.is_dense):
            if not isinstance(part, Block):
                squares, stored = part.row_squares()
                sums = DistanceSums(Projections(part.rows, part.times(matrix)), squares)
                found = self._distances(sums, residuals=False)
                accurate = found[:, 1] > _FLOAT64_SHARE * (squares + stored)
                result[places[accurate]] = found[accurate]
        if (failed := np.isnan(result[:, 1])).any():
            dense = block.keep_rows(failed).dense_blocks(8 * _SUB_BLOCK_VALUES)
            result[failed] = np.concatenate([self._from_residuals(part) for part in dense])
        return result

    def _from_residuals(self, block: Block) -> Array:
        return self._distances(self._sums(block, residuals=True), residuals=True)

    def _sums(self, block: Block, *, residuals: bool) -> DistanceSums:
        """Return the projections, and the squares of the anomalies or else of their residuals."""
        squares = np.empty(len(block.values))

        def add_squares(part: slice, anomalies: Array, matrix: Array, product: Array) -> None:
            if residuals:
                subtract_product(anomalies, product, matrix.T)
            squares[part] = np.vecdot(anomalies, anomalies)

        projections = self.project.project(block, _sub_block_rows(block), add_squares)
        return DistanceSums(projections, squares, self._lacking(block, projections))

    def _lacking(self, block: Block, projections: Projections) -> Array | float:
        """Sum the terms of `gap_limits` over each row's gaps."""
        if self.gap_limits is None or projections.n_gaps is None:
            return 0.0
        preprocessor = self.project.preprocessor.select(block.columns)
        terms, parts = self.gap_limits.terms[preprocessor.features], sub_blocks(block, _sub_block_rows(block))
        return np.concatenate([np.isnan(preprocessor.apply(part)) @ terms for _, part in parts])

    def _distances(self, sums: DistanceSums, *, residuals: bool) -> Array:
        # These two differ only for a sample with gaps, whose scores come from least squares.
        products, scores = sums.projections.values, self.project.finish(sums.projections)
        explained = np.einsum("ij,ij->i", products, scores - products if residuals else scores)
        result = np.zeros((len(scores), *self.shape))
        result[:, 0], result[:, 1] = scores**2 @ self.precisions, np.maximum(sums.squares - explained, 0)
        if self.gap_limits is not None and isinstance(sums.lacking, np.ndarray):
            state = sums.projections
            result[:, 2], gappy = state.gap_counts, np.flatnonzero(state.gap_counts)
            step = max(1, _SUB_BLOCK_VALUES // max(len(self.project.columns), self.project.part_bytes))
            for rows in np.split(gappy, range(step, len(gappy), step)):
                gram = state.gram_over_gaps(self.project.vectors, rows)
                result[rows, 3:] = self.gap_limits.factors(sums.lacking[rows], gram) - 1
        return result


@dataclass(frozen=True, eq=False)
class Contributions(WholeRowMap):
    """The row map that gives one variable's parts of T² and of Q, as (2, *feature shape)."""

    fitted: FitResult
    project: Project
    segment: slice

    @classmethod
    def for_variables(
        cls, fitted: FitResult, distances: Distances, dtype: np.dtype[Any]
    ) -> list[Contributions]:
        """Make a row map for each variable."""
        pairs = zip(fitted.layout.column_slices, fitted.layout.grids, strict=True)
        return [cls((2, *grid.shape), dtype, fitted, distances.project, segment) for segment, grid in pairs]

    def step(self, state: None, block: Block) -> Array:
        result = np.empty((len(block.values), 2, self.segment.stop - self.segment.start), self.dtype)
        n_rows = rows_at_a_time(block.values.shape[1], _SUB_BLOCK_VALUES, 4)
        for part, sub_block in sub_blocks(block, n_rows):
            scores = self.project.finish(self.project.project(sub_block))
            parts = contributions(self.fitted.eigensystem, self.project.preprocessor.apply(sub_block), scores)
            result[part] = self.fitted.unmask(parts)[..., self.segment]
        return result


def _preprocessor(
    fitted: FitResult, order: Array | None, samples: SampleMetadata, dtype: type[np.floating]
) -> BlockPreprocessor:
    """Prepare the preprocessor, with a sweep fewer if the shift leaves nothing that Q would show."""
    pre, system = fitted.preprocessor.centred(), fitted.eigensystem  # as the covariance is
    if pre.design.width <= 1:
        left = pre.coefficients_about(pre.mean.astype(dtype)) * pre.multiplier
        if np.sum(left**2) <= 1e-10 * system.discarded(system.n_modes)[0]:
            return pre.for_blocks(samples, dtype, order, subtract="shift")
    return pre.for_blocks(samples, dtype, order)


def _sub_block_rows(block: Block) -> int:
    return rows_at_a_time(block.values.shape[1], _SUB_BLOCK_VALUES, 64)


def _scores_and_squares(anomalies: Array, matrix: Array) -> tuple[Array, Array]:
    """Return ``anomalies @ matrix`` and each row's sum of squares. Long rows are summed in halves."""
    if len(matrix) > _FLOAT32_TERMS:
        half = len(matrix) // 2
        first = _scores_and_squares(anomalies[:, :half], matrix[:half])
        second = _scores_and_squares(anomalies[:, half:], matrix[half:])
        return np.add(first[0], second[0], dtype=np.float64), np.add(first[1], second[1], dtype=np.float64)
    return anomalies @ matrix, np.vecdot(anomalies, anomalies)
