"""What `monitor` and `score_samples` do to each block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.eigensystem import Array
from streampca.graph.rowmap import WholeRowJob
from streampca.lapack import thin_product
from streampca.models.anomalies import Anomalies
from streampca.models.fitted import Fitted
from streampca.models.jobs import Project, Projections, locate
from streampca.preprocess import Block, Design, Samples, positions
from streampca.scoring import contributions, precisions

_TILE = 1 << 17
_MIN_TILE_ROWS = 32
# Q is a sample's squared length less its scores', which rounding spoils where it is a small share.
_SINGLE_SHARE, _DOUBLE_SHARE = 5e-3, 1e-8
_FLOAT64 = np.dtype(np.float64)


@dataclass(eq=False)
class Measured:
    projections: Projections
    squares: Array

    def merge(self, other: Measured) -> Measured:
        return Measured(self.projections.merge(other.projections), self.squares + other.squares)


@dataclass(frozen=True, eq=False)
class Distances:
    """T² and Q. An additive job sums the squares of the anomalies, and the other those of the residuals.

    Attributes:
        project: takes anomalies to scores, and deals with their gaps as `transform` does.
    """

    anomalies: Anomalies
    project: Project
    precisions: Array
    additive: bool
    shape: tuple[int, ...] = (2,)
    dtype: np.dtype[Any] = _FLOAT64

    @classmethod
    def of(cls, fitted: Fitted, order: Array | None, samples: Samples, dtype: np.dtype[Any]) -> Distances:
        system = fitted.eigensystem
        total, k = system.total_variance, system.n_modes
        share = system.discarded(k)[0] / (total or 1)
        single = dtype == np.float32 and share > _SINGLE_SHARE and 1e-20 < total < 1e20
        work = np.float32 if single else np.float64
        project = Project(
            layout=fitted.layout,
            columns=fitted.preprocessor.columns,
            places=None,
            origin=np.empty(0),
            matrix=np.ascontiguousarray(system.vectors.T, work),
            vectors=system.vectors,
            baseline=np.empty((0, system.n_features)),
            offsets=np.empty((0, k)),
            scale=None,
            design=Design(center=False),
            samples=Samples(),
            missing=fitted.missing,
            shape=(k,),
            dtype=_FLOAT64,
            shifted=False,
        )
        anomalies = Anomalies.of(fitted, order, samples, work)
        return cls(anomalies, project, precisions(system), share > _DOUBLE_SHARE)

    @property
    def part_bytes(self) -> int:
        return self.project.part_bytes + 24 * self.project.shape[0]

    def step(self, state: Measured | None, block: Block) -> Measured:
        places, anomalies_of = (
            locate(self.anomalies.places, block.columns)[0],
            self.anomalies.on(block.columns),
        )
        matrix, count = self.project.matrix[places], len(block.values)
        found = Projections(block.rows, np.empty((count, matrix.shape[1]), matrix.dtype))
        result, done = Measured(found, np.empty(count)), 0
        for tile in block.tiles(max(_TILE, min(_MIN_TILE_ROWS * block.values.shape[1], 64 * _TILE))):
            part = slice(done, done := done + len(tile.values))
            with np.errstate(invalid="ignore", over="ignore"):
                values = anomalies_of(tile)
                thin_product(values, matrix, found.values[part])
                if not np.isfinite(found.values[part]).all():
                    self.project.mend(found, part, values, positions(places))
                if not self.additive:
                    values -= found.values[part] @ matrix.T
                result.squares[part] = np.vecdot(values, values)
        return result if state is None else state.merge(result)

    def finish(self, state: Measured) -> Array:
        # These two differ only for a sample with gaps, whose scores come from least squares.
        direct, scores = state.projections.values, self.project.finish(state.projections)
        explained = np.einsum("ij,ij->i", direct, scores if self.additive else scores - direct)
        return np.column_stack([scores**2 @ self.precisions, np.maximum(state.squares - explained, 0)])


@dataclass(frozen=True, eq=False)
class Contributions(WholeRowJob):
    """(2, *feature shape): one variable's part of T² and of Q, NaN where masked."""

    fitted: Fitted
    distances: Distances
    segment: slice

    @classmethod
    def each(cls, fitted: Fitted, distances: Distances, dtype: np.dtype[Any]) -> list[Contributions]:
        pairs = zip(fitted.layout.segments, fitted.layout.grids, strict=True)
        return [cls((2, *grid.shape), dtype, fitted, distances, segment) for segment, grid in pairs]

    def step(self, state: None, block: Block) -> Array:
        result = np.empty((len(block.values), 2, self.segment.stop - self.segment.start), self.dtype)
        done = 0
        for tile in block.tiles(4 * _TILE):
            scores = self.distances.project.finish(self.distances.step(None, tile).projections)
            parts = contributions(self.fitted.eigensystem, self.distances.anomalies.whole(tile), scores)
            result[done : (done := done + len(scores))] = self.fitted.spread(parts)[..., self.segment]
        return result
