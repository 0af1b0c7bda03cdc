"""The leading modes in a kernel's space: from the whole kernel matrix, or from Nyström features."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.sparse.linalg import ArpackError, eigsh

from streampca.block import Block
from streampca.linalg.eigen import EPSILON, FLOAT32_EPSILON, symmetric_decomposition
from streampca.models.kernel.kernels import Expansion, Kernel
from streampca.moments import ScatterMatrix, SufficientStatistics
from streampca.preprocess import Design, Preprocessor, SampleMetadata, drop_missing
from streampca.typing import Array

HELD_OUT = 500
_LANCZOS_FROM = 600
_DEPENDENT = 1e-13  # a landmark is dropped where the others leave less than this share of the largest
_SINGLE_EXPONENT = 30  # float32 loses the digits of larger exponents


class Modes(NamedTuple):
    """Sums of squares, not yet divided by the number of samples.

    Attributes:
        error: an upper estimate of any value's absolute error, of which `rounding` is a part.
        missed: the share of `total` that the landmarks do not span.
        scores: the landmarks'.
    """

    values: Array
    total: float
    error: float
    rounding: float
    missed: float
    expansion: Expansion
    scores: Array


def few_modes(modes: int, size: int) -> bool:
    """Whether they are found without a second matrix of this size."""
    return size > 256 and modes <= size // 8


def _leading(matrix: Array, count: int) -> tuple[Array, Array]:
    """Eigenvalues, and eigenvectors as columns, padded with zeros. The matrix may be overwritten."""
    size = len(matrix)
    if size >= max(_LANCZOS_FROM, 40 * count):
        start = np.random.default_rng(0).standard_normal(size)
        # Lanczos gets the time that the direct method would take, which then follows.
        with suppress(ArpackError):
            values, vectors = eigsh(matrix, count, which="LA", v0=start, maxiter=size // (4 * count + 80))
            return values[::-1], vectors[:, ::-1]
    values, vectors, known = np.zeros(count), np.zeros((size, count)), min(size, count)
    found = symmetric_decomposition(matrix)
    values[:known], vectors[:, :known] = found.values[:known], found.vectors(known).T
    return values, vectors


def _rounding(kernel: Kernel, points: Array) -> float:
    """The error of one kernel value."""
    if kernel.name == "rbf":
        return 4 * EPSILON * (1 + float(kernel.terms(points).max()))
    return (
        4 * EPSILON * (kernel.degree if kernel.name == "poly" else 1) * float(kernel.diagonal(points).max())
    )


def exact_modes(kernel: Kernel, points: Array, count: int, tile: int) -> Modes:
    size, terms = len(points), kernel.terms(points)
    matrix, step = np.empty((size, size)), max(1, tile // max(points.shape))
    for start in range(0, size, step):
        matrix[start : start + step] = kernel.between(points[start : start + step], points, terms)
    means = matrix.mean(axis=1)
    matrix -= means
    matrix -= (means - means.mean())[:, None]
    total = max(float(matrix.trace()), 0.0)
    values, vectors = _leading(matrix, count)
    error = size * _rounding(kernel, points) + (16 + 2 * size**0.5) * EPSILON * values[0]
    values = np.where(values > error, values, 0)
    # Coefficients that sum to zero take off a new sample's own mean over the landmarks.
    vectors = vectors - vectors.mean(axis=0)
    coefficients = vectors * np.divide(1, np.sqrt(values), out=np.zeros(count), where=values > 0)
    expansion = Expansion(kernel, points, terms, coefficients, means @ coefficients)
    return Modes(values, total, error, error, 0.0, expansion, vectors)


def _covariance(columns: Array) -> ScatterMatrix:
    return ScatterMatrix.empty(len(columns))


class _Sums(NamedTuple):
    statistics: SufficientStatistics[ScatterMatrix]
    diagonal: float

    def merge(self, other: _Sums) -> _Sums:
        return _Sums(self.statistics.merge(other.statistics), self.diagonal + other.diagonal)


@dataclass(frozen=True, eq=False)
class Nystroem:
    """The features `kernel(rows, landmarks) @ whitener.T`: coordinates in the span of the landmarks.

    Attributes:
        deferred: the covariance is of the kernel values, and is whitened once at the end. That takes a third
            of the arithmetic but magnifies its rounding, so it is done only where the approximation's own
            error is larger.
        noise: that rounding, for each sample.
        concentration: the share of what the landmarks miss that lies in one direction.
    """

    kernel: Kernel
    preprocessor: Preprocessor
    points: Array
    landmarks: Array
    terms: Array
    whitener: Array
    deferred: bool
    noise: float
    concentration: float
    tile: int

    @classmethod
    def of(
        cls, kernel: Kernel, pre: Preprocessor, points: Array, others: Array, float32: bool, tile: int
    ) -> Nystroem:
        """`others` are further samples, on which the approximation is tried. `single` allows float32."""
        points, whitener = _independent(kernel, points)
        others, terms = others[:HELD_OUT], kernel.terms(points)
        values = kernel.between(others, points, terms)
        features = values @ whitener.T
        residual = kernel.between(others, others, kernel.terms(others)) - features @ features.T
        lost, largest = float(residual.trace()), float(np.linalg.eigvalsh(residual)[-1])
        magnified = 2 * float(values.var(axis=0) @ np.vecdot(whitener.T, whitener.T))
        allowed = min(largest / len(others), 1e-3 * float(features.var(axis=0).sum()))
        float32 = float32 and kernel.name == "rbf" and terms.max() < _SINGLE_EXPONENT
        float32 = float32 and 1e-20 < kernel.gamma < 1e20 and magnified * FLOAT32_EPSILON < allowed
        noise = magnified * (FLOAT32_EPSILON if float32 else EPSILON)
        deferred = float32 or 100 * noise < allowed
        dtype = np.float32 if float32 else np.float64
        return cls(
            kernel, pre, points, points.astype(dtype, copy=False), terms.astype(dtype), whitener,
            deferred, noise * deferred, largest / lost if 0 < largest < lost else 1.0, tile,
        )  # fmt: skip

    def step(self, state: _Sums | None, block: Block) -> _Sums | None:
        statistics, diagonal = state or (None, 0.0)
        size, dtype = len(self.landmarks), self.landmarks.dtype.type

        def tiles() -> Iterator[Block]:
            nonlocal diagonal
            width = block.values.shape[1]
            for tile in block.split_rows(max(1, self.tile // max(size, width)) * width):
                if (tile := drop_missing(tile, SampleMetadata())).values.size:
                    rows = self.preprocessor.forward(tile.values, SampleMetadata(), dtype)
                    diagonal += float(self.kernel.diagonal(rows).sum())
                    values = self.kernel.between(rows, self.landmarks, self.terms)
                    yield Block(
                        values if self.deferred else values @ self.whitener.T, tile.rows, slice(0, size)
                    )

        statistics = SufficientStatistics.absorb(
            statistics, tiles(), Design(), SampleMetadata(), _covariance, float32=dtype is np.float32
        )
        return None if statistics is None else _Sums(statistics, diagonal)

    def modes(self, sums: _Sums, count: int) -> Modes:
        statistics, whitener, kernel, points = sums.statistics, self.whitener, self.kernel, self.points
        statistics.scatter.flush()
        matrix, mean, rows = statistics.scatter.total, statistics.regression.mean(), statistics.counts.rows
        matrix += np.tril(matrix, -1).T
        if self.deferred:
            np.matmul(whitener @ matrix, whitener.T, out=matrix)
            mean = whitener @ mean
        spanned = max(float(matrix.trace()), 0.0)
        lost = max(sums.diagonal - spanned - rows * float(mean @ mean), 0.0)
        values, vectors = _leading(matrix, count)
        rounding = rows * (self.noise + _rounding(kernel, points)) + 64 * EPSILON * values[0]
        vectors = vectors * (values > rounding)
        expansion = Expansion(kernel, points, kernel.terms(points), whitener.T @ vectors, mean @ vectors)
        # The true matrix is this one plus what is lost, which moves no eigenvalue by more than its norm.
        error = rounding + lost * min(1.0, 2 * self.concentration)
        total = spanned + lost
        return Modes(
            np.where(values > rounding, values, 0), total, error, rounding, lost / (total or 1), expansion,
            expansion.scores(points),
        )  # fmt: skip


def _independent(kernel: Kernel, points: Array) -> tuple[Array, Array]:
    """The landmarks that add to the span of the others, and the inverse of their kernel's Cholesky factor."""
    matrix = kernel.between(points, points, kernel.terms(points))
    if not (largest := matrix.diagonal().max()) > 0:
        return points[:1].copy(), np.zeros((1, 1))
    factor, pivots, rank, _ = lapack.dpstrf(matrix.T, tol=_DEPENDENT * largest, overwrite_a=1)
    inverse = lapack.dtrtri(factor[:rank, :rank], overwrite_c=1)[0]
    return points[pivots[:rank] - 1], np.tril(inverse.T)
