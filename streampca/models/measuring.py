"""What `monitor` and `score_samples` do to each block."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.block import Block, positions
from streampca.graph.rowmap import WholeRowJob
from streampca.lapack import subtract_product
from streampca.models.anomalies import Anomalies
from streampca.models.fitted import FitResult
from streampca.models.jobs import Project, Projections, locate
from streampca.preprocess import Design, SampleMetadata
from streampca.scoring import contributions, precisions
from streampca.typing import Array

_TILE = 1 << 17
_MIN_TILE_ROWS = 32
_RUN = 1 << 14  # longer sums drift in float32
# Q is a sample's squared length less its scores', which rounding spoils where it is a smaller share.
_SINGLE_SHARE, _DOUBLE_SHARE = 1e-2, 1e-8
_TYPICAL = 3  # times that share, which the fit must have left out for most samples to reach it
_FLOAT64 = np.dtype(np.float64)


@dataclass(eq=False)
class Measured:
    projections: Projections
    squares: Array

    def merge(self, other: Measured) -> Measured:
        return Measured(self.projections.merge(other.projections), self.squares + other.squares)


def _tiles(block: Block) -> Iterator[tuple[slice, Block]]:
    done = 0
    for tile in block.split_rows(max(_TILE, min(_MIN_TILE_ROWS * block.values.shape[1], 64 * _TILE))):
        yield slice(done, done := done + len(tile.values)), tile


def _scores_and_squares(anomalies: Array, matrix: Array) -> tuple[Array, Array]:
    """Long rows are summed in runs, which are then added in float64."""
    if len(matrix) > _RUN:
        half = len(matrix) // 2
        first = _scores_and_squares(anomalies[:, :half], matrix[:half])
        second = _scores_and_squares(anomalies[:, half:], matrix[half:])
        return np.add(first[0], second[0], dtype=np.float64), np.add(first[1], second[1], dtype=np.float64)
    return anomalies @ matrix, np.vecdot(anomalies, anomalies)


@dataclass(frozen=True, eq=False)
class _ByDifference:
    """The quick way to Q of whole rows, which forms no residuals. It may work in float32.

    Attributes:
        factors: (k, 2) what takes squared scores to T², and to their sum.
        least: the share of a sample's squared length down to which its Q is accurate.
    """

    anomalies: Anomalies
    matrix: Array
    factors: Array
    least: float

    def __call__(self, block: Block) -> Array:
        """(rows, 2): T², and Q, which is NaN at a gap and where it would be inaccurate, as for an outlier."""
        matrix = self.matrix[locate(self.anomalies.places, block.columns)[0]]
        anomalies_of, count = self.anomalies.on(block.columns), len(block.values)
        result = np.empty((count, 2))
        for part, tile in _tiles(block):
            with np.errstate(invalid="ignore", over="ignore"):
                scores, squares = _scores_and_squares(anomalies_of(tile), matrix)
                result[part] = np.square(scores, dtype=np.float64) @ self.factors
                q = squares - result[part, 1]
                result[part, 1] = np.where(q > self.least * squares, q, np.nan)
        return result


@dataclass(frozen=True, eq=False)
class Distances:
    """T² and Q. Samples that `quick` cannot measure, and parts of rows, are measured in float64.

    Attributes:
        project: takes anomalies to scores, and deals with their gaps as `transform` does.
        width: the columns in a whole row.
    """

    anomalies: Anomalies
    project: Project
    precisions: Array
    quick: _ByDifference | None
    width: int
    shape: tuple[int, ...] = (2,)
    dtype: np.dtype[Any] = _FLOAT64

    @classmethod
    def of(
        cls, fitted: FitResult, order: Array | None, samples: SampleMetadata, dtype: np.dtype[Any]
    ) -> Distances:
        system = fitted.eigensystem
        total, k = system.total_variance, system.n_modes
        share = system.discarded(k)[0] / (total or 1)
        anomalies, quick = Anomalies.of(fitted, order, samples, np.float64), None
        factors = np.column_stack([precisions(system), np.ones(k)])
        if dtype == np.float32 and share > _TYPICAL * _SINGLE_SHARE and 1e-20 < total < 1e20:
            matrix = system.vectors.T
            float32 = Anomalies.of(fitted, order, samples, np.float32)
            quick = _ByDifference(float32, np.ascontiguousarray(matrix, np.float32), factors, _SINGLE_SHARE)
        else:
            matrix = np.ascontiguousarray(system.vectors.T, np.float64)
            if share > _TYPICAL * _DOUBLE_SHARE:
                quick = _ByDifference(anomalies, matrix, factors, _DOUBLE_SHARE)
        project = Project(
            layout=fitted.layout,
            columns=fitted.preprocessor.columns,
            places=None,
            origin=np.empty(0),
            matrix=matrix,
            vectors=system.vectors,
            baseline=np.empty((0, system.n_features)),
            offsets=np.empty((0, k)),
            scale=None,
            design=Design(center=False),
            samples=SampleMetadata(),
            missing=fitted.missing,
            shape=(k,),
            dtype=_FLOAT64,
            shifted=False,
        )
        width = fitted.layout.n_features if order is None else len(order)
        return cls(anomalies, project, factors[:, 0], quick, width)

    @property
    def additive(self) -> bool:
        return self.quick is not None

    @property
    def part_bytes(self) -> int:
        return self.project.part_bytes + 24 * self.project.shape[0]

    def measure(self, block: Block, *, residuals: bool) -> Measured:
        """The projections, and the squares of the anomalies or, for whole rows, of their residuals."""
        places, anomalies_of = (
            locate(self.anomalies.places, block.columns)[0],
            self.anomalies.on(block.columns),
        )
        matrix, count = self.project.matrix[places], len(block.values)
        found = Projections(block.rows, np.empty((count, matrix.shape[1])))
        result = Measured(found, np.empty(count))
        for part, tile in _tiles(block):
            with np.errstate(invalid="ignore", over="ignore"):
                values = anomalies_of(tile)
                np.matmul(values, matrix, out=found.values[part])
                if not np.isfinite(found.values[part]).all():
                    self.project.mend(found, part, values, positions(places))
                if residuals:
                    subtract_product(values, found.values[part], matrix.T)
                result.squares[part] = np.vecdot(values, values)
        return result

    def _distances(self, state: Measured, *, residuals: bool) -> Array:
        # These two differ only for a sample with gaps, whose scores come from least squares.
        direct, scores = state.projections.values, self.project.finish(state.projections)
        explained = np.einsum("ij,ij->i", direct, scores - direct if residuals else scores)
        return np.column_stack([scores**2 @ self.precisions, np.maximum(state.squares - explained, 0)])

    def step(self, state: Measured | None, block: Block) -> Measured | Array:
        """Whole rows give their distances at once."""
        if block.values.shape[1] < self.width:
            part = self.measure(block, residuals=False)
            return part if state is None else state.merge(part)
        result = np.full((len(block.values), 2), np.nan) if self.quick is None else self.quick(block)
        if (left := np.isnan(result[:, 1])).any():
            result[left] = self._distances(
                self.measure(block.keep_rows(left), residuals=True), residuals=True
            )
        return result

    def finish(self, state: Measured | Array) -> Array:
        return self._distances(state, residuals=False) if isinstance(state, Measured) else state


@dataclass(frozen=True, eq=False)
class Contributions(WholeRowJob):
    """(2, *feature shape): one variable's part of T² and of Q, NaN where masked."""

    fitted: FitResult
    distances: Distances
    segment: slice

    @classmethod
    def each(cls, fitted: FitResult, distances: Distances, dtype: np.dtype[Any]) -> list[Contributions]:
        pairs = zip(fitted.layout.segments, fitted.layout.grids, strict=True)
        return [cls((2, *grid.shape), dtype, fitted, distances, segment) for segment, grid in pairs]

    def step(self, state: None, block: Block) -> Array:
        result = np.empty((len(block.values), 2, self.segment.stop - self.segment.start), self.dtype)
        done = 0
        for tile in block.split_rows(4 * _TILE):
            scores = self.distances.project.finish(self.distances.measure(tile, residuals=False).projections)
            parts = contributions(self.fitted.eigensystem, self.distances.anomalies.whole(tile), scores)
            result[done : (done := done + len(scores))] = self.fitted.unmask(parts)[..., self.segment]
        return result
