"""The mathematics of kernel PCA: the kernels, and the leading modes in a kernel's space.

The modes come from the whole kernel matrix, or from the covariance of Nyström features. Either way each is a
weighted sum of the kernel functions of some samples, the landmarks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.sparse.linalg import ArpackError, eigsh

from streampca.block import Block
from streampca.errors import InputError
from streampca.linalg.eigen import EPSILON, FLOAT32_EPSILON, symmetric_decomposition
from streampca.moments import ScatterMatrix, SufficientStatistics
from streampca.preprocess import Design, SampleMetadata
from streampca.typing import Array

KERNELS = ("linear", "rbf", "poly", "cosine")
HELD_OUT = 500  # the most samples on which Nyström's approximation is tested

_LANCZOS_FROM = 600  # the side of the smallest matrix for which Lanczos iteration is tried
_RANK_TOLERANCE = 1e-13  # a landmark is dropped if its Cholesky pivot is below this share of the largest
_FLOAT32_EXPONENT = 30  # float32 loses the digits of an RBF kernel with larger exponents


def _squared_norms(rows: Array) -> Array:
    return np.asarray(np.vecdot(rows, rows))


def median_gamma(rows: Array) -> float:
    """Return ``1 / (2 * h**2)``, where h is the median distance between rows that differ."""
    rows = rows - rows.mean(axis=0)
    squares = _squared_norms(rows)
    distances = rows @ rows.T
    distances *= -2
    distances += squares
    distances += squares[:, None]
    distances = distances[np.tri(len(rows), k=-1, dtype=bool) & (distances > 1e-12 * squares)]
    return float(0.5 / np.median(np.sqrt(distances)) ** 2) if len(distances) else 1.0


@dataclass(frozen=True)
class Kernel:
    """A kernel function, with its parameters.

    "linear" is ``x @ y``, "rbf" is ``exp(-gamma * |x - y|**2)``, "poly" is
    ``(gamma * x @ y + coef0)**degree``, and "cosine" is the cosine of the angle between x and y.
    """

    name: str
    gamma: float
    degree: int
    coef0: float

    def matrix(self, rows: Array, landmarks: Array, norm_terms: Array) -> Array:
        """Return the (rows, landmarks) matrix of kernel values, given the landmarks' `norm_terms`."""
        if self.name == "rbf":
            values = (rows * (2 * self.gamma)) @ landmarks.T
            values -= norm_terms
            values -= self.norm_terms(rows)[:, None]
            return np.asarray(np.exp(values, out=values))
        if self.name == "cosine":
            values = (rows * self.norm_terms(rows)[:, None]) @ landmarks.T
            values *= norm_terms
            return np.asarray(values)
        return self._from_inner_products(rows @ landmarks.T)

    def norm_terms(self, rows: Array) -> Array:
        """Return each row's inverse norm for the cosine kernel, or else `gamma` times its squared norm."""
        if self.name != "cosine":
            return self.gamma * _squared_norms(rows)
        norms = np.sqrt(_squared_norms(rows))
        return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)

    def diagonal(self, rows: Array) -> Array:
        """Return the kernel value of each row with itself."""
        if self.name == "rbf":
            return np.ones(len(rows))
        squares = _squared_norms(rows)
        return np.sign(squares) if self.name == "cosine" else self._from_inner_products(squares)

    def rounding_error(self, rows: Array) -> float:
        """Estimate the absolute error of one float64 kernel value between such rows."""
        if self.name == "rbf":
            return 4 * EPSILON * (1 + float(self.norm_terms(rows).max()))
        return 4 * EPSILON * (self.degree if self.name == "poly" else 1) * float(self.diagonal(rows).max())

    def _from_inner_products(self, products: Array) -> Array:
        """Evaluate the linear or the polynomial kernel. `products` is overwritten."""
        if self.name == "linear":
            return products
        products *= self.gamma
        products += self.coef0
        if not np.abs(products).max(initial=0) < 1e100 ** (1 / self.degree):
            raise InputError("the polynomial kernel overflows: lower `gamma` or `degree`, or standardize")
        values = products.copy()
        for bit in bin(self.degree)[3:]:  # repeated squaring is many times quicker than `np.power`
            values *= values
            if bit == "1":
                values *= products
        return values


@dataclass(frozen=True, eq=False)
class Expansion:
    """The map from preprocessed rows to scores, ``kernel(rows, landmarks) @ coefficients - offsets``.

    Attributes
    ----------
    kernel : Kernel
        With its `gamma` chosen.
    landmarks : ndarray of shape (m, p)
        Preprocessed samples.
    norm_terms : ndarray of shape (m,)
        The kernel's `norm_terms` of the landmarks.
    coefficients : ndarray of shape (m, k)
        The weight of each landmark in each mode.
    offsets : ndarray of shape (k,)
        What centres the scores of the fitted samples.
    mean_weights, mean_square : ndarray of shape (m,) and float, or None
        The weight of each landmark in the samples' mean in the kernel's space, and that mean's squared
        length. Older model files lack them.
    """

    kernel: Kernel
    landmarks: Array
    norm_terms: Array
    coefficients: Array
    offsets: Array
    mean_weights: Array | None
    mean_square: float | None

    def scores(self, rows: Array) -> Array:
        """Return the (rows, k) scores."""
        values = self.kernel.matrix(rows, self.landmarks, self.norm_terms)
        return np.asarray(values @ self.coefficients - self.offsets)


class KernelModes(NamedTuple):
    """The leading modes in a kernel's space. The variances are not yet divided by the number of samples.

    Attributes
    ----------
    values : ndarray of shape (k,)
        The eigenvalues, with zero for any that rounding hides.
    total : float
        The sum of all the eigenvalues.
    error : float
        A cautious estimate of any eigenvalue's absolute error.
    rounding : float
        The part of `error` that is due to rounding.
    approximation_error : float
        The share of `total` that the landmarks do not span.
    expansion : Expansion
        Gives any sample's scores.
    landmark_scores : ndarray of shape (m, k)
        The landmarks' scores, up to a positive factor for each mode.
    """

    values: Array
    total: float
    error: float
    rounding: float
    approximation_error: float
    expansion: Expansion
    landmark_scores: Array


def few_modes(n_modes: int, size: int) -> bool:
    """Return whether so many eigenvectors of a (size, size) matrix are found without a second such matrix."""
    return size > 256 and n_modes <= size // 8


def _leading_eigenpairs(matrix: Array, n_modes: int) -> tuple[Array, Array]:
    """Return eigenvalues, and eigenvectors as columns, padded with zeros. The matrix may be overwritten."""
    size = len(matrix)
    if size >= max(_LANCZOS_FROM, 40 * n_modes):
        start = np.random.default_rng(0).standard_normal(size)
        # Lanczos gets about as long as the direct method would take. If it has not converged, that follows.
        with suppress(ArpackError):
            values, vectors = eigsh(matrix, n_modes, which="LA", v0=start, maxiter=size // (4 * n_modes + 80))
            return values[::-1], vectors[:, ::-1]
    values, vectors, known = np.zeros(n_modes), np.zeros((size, n_modes)), min(size, n_modes)
    decomposition = symmetric_decomposition(matrix)
    values[:known], vectors[:, :known] = decomposition.values[:known], decomposition.vectors(known).T
    return values, vectors


def exact_modes(kernel: Kernel, samples: Array, n_modes: int, sub_block_rows: int) -> KernelModes:
    """Find the modes from the kernel matrix of all the samples, which is built so many rows at a time."""
    size, norm_terms = len(samples), kernel.norm_terms(samples)
    matrix = np.empty((size, size))
    for start in range(0, size, sub_block_rows):
        rows = slice(start, start + sub_block_rows)
        matrix[rows] = kernel.matrix(samples[rows], samples, norm_terms)
    means = matrix.mean(axis=1)
    matrix -= means
    matrix -= (means - means.mean())[:, None]
    total = max(float(matrix.trace()), 0.0)

    values, vectors = _leading_eigenpairs(matrix, n_modes)
    error = size * kernel.rounding_error(samples) + (16 + 2 * size**0.5) * EPSILON * values[0]
    values = np.where(values > error, values, 0)
    # Coefficients that sum to zero take off a new sample's own mean over the landmarks.
    vectors = vectors - vectors.mean(axis=0)
    coefficients = vectors * np.divide(1, np.sqrt(values), out=np.zeros(n_modes), where=values > 0)
    mean = np.full(size, 1 / size), float(means.mean())
    expansion = Expansion(kernel, samples, norm_terms, coefficients, means @ coefficients, *mean)
    return KernelModes(values, total, error, error, 0.0, expansion, vectors)


class FeatureStatistics(NamedTuple):
    """The mean and scatter of some samples' Nyström features, and the trace of their exact kernel matrix."""

    statistics: SufficientStatistics[ScatterMatrix]
    trace: float

    def merge(self, other: FeatureStatistics) -> FeatureStatistics:
        """Return the statistics of the samples of both."""
        return FeatureStatistics(self.statistics.merge(other.statistics), self.trace + other.trace)


def _independent_landmarks(kernel: Kernel, candidates: Array) -> tuple[Array, Array]:
    """Return the candidates that add to the others' span, and the inverse Cholesky factor of their kernel."""
    matrix = kernel.matrix(candidates, candidates, kernel.norm_terms(candidates))
    if not (largest := matrix.diagonal().max()) > 0:
        return candidates[:1].copy(), np.zeros((1, 1))
    factor, pivots, rank, _ = lapack.dpstrf(matrix.T, tol=_RANK_TOLERANCE * largest, overwrite_a=1)
    inverse = lapack.dtrtri(factor[:rank, :rank], overwrite_c=1)[0]
    return candidates[pivots[:rank] - 1], np.tril(inverse.T)


@dataclass(frozen=True, eq=False)
class Nystroem:
    """Nyström's features ``kernel(rows, landmarks) @ whitener.T``: coordinates in the span of the landmarks.

    Attributes
    ----------
    kernel : Kernel
        With its `gamma` chosen.
    landmarks : ndarray of shape (m, p)
        In float64.
    working_landmarks, norm_terms : ndarray
        The landmarks and their `norm_terms`, in the dtype in which kernel values are computed.
    whitener : ndarray of shape (m, m)
        The inverse Cholesky factor of the landmarks' kernel matrix.
    whiten_last : bool
        Whether to accumulate the scatter of the kernel values, and whiten it once at the end. That takes a
        third of the arithmetic but magnifies rounding, so it is done only where the approximation's own error
        is larger.
    whitening_error : float
        That magnified rounding error, for each sample.
    concentration : float
        The share of the variance outside the landmarks' span that lies in its leading direction.
    """

    kernel: Kernel
    landmarks: Array
    working_landmarks: Array
    norm_terms: Array
    whitener: Array
    whiten_last: bool
    whitening_error: float
    concentration: float

    @classmethod
    def of(cls, kernel: Kernel, candidates: Array, held_out: Array, *, allow_float32: bool) -> Nystroem:
        """Take the landmarks from `candidates`, and choose the arithmetic by the error on `held_out`."""
        landmarks, whitener = _independent_landmarks(kernel, candidates)
        held_out, norm_terms = held_out[:HELD_OUT], kernel.norm_terms(landmarks)
        values = kernel.matrix(held_out, landmarks, norm_terms)
        features = values @ whitener.T
        residual = kernel.matrix(held_out, held_out, kernel.norm_terms(held_out)) - features @ features.T
        unspanned, largest = float(residual.trace()), float(np.linalg.eigvalsh(residual)[-1])

        magnification = 2 * float(values.var(axis=0) @ _squared_norms(whitener.T))
        allowed_error = min(largest / len(held_out), 1e-3 * float(features.var(axis=0).sum()))
        float32 = (
            allow_float32
            and kernel.name == "rbf"
            and norm_terms.max() < _FLOAT32_EXPONENT
            and 1e-20 < kernel.gamma < 1e20
            and magnification * FLOAT32_EPSILON < allowed_error
        )
        dtype, epsilon = (np.float32, FLOAT32_EPSILON) if float32 else (np.float64, EPSILON)
        whiten_last = float32 or 100 * magnification * epsilon < allowed_error
        return cls(
            kernel,
            landmarks,
            landmarks.astype(dtype, copy=False),
            norm_terms.astype(dtype),
            whitener,
            whiten_last,
            whitening_error=magnification * epsilon if whiten_last else 0.0,
            concentration=largest / unspanned if 0 < largest < unspanned else 1.0,
        )

    @property
    def dtype(self) -> np.dtype[np.floating]:
        """The dtype in which kernel values are computed."""
        return self.working_landmarks.dtype

    def absorb(self, state: FeatureStatistics | None, blocks: Iterable[Block]) -> FeatureStatistics | None:
        """Add blocks of preprocessed rows of that dtype, in place. None stands for no samples yet."""
        statistics, trace = state or (None, 0.0)

        def feature_blocks() -> Iterator[Block]:
            nonlocal trace
            for block in blocks:
                trace += float(self.kernel.diagonal(block.values).sum())
                values = self.kernel.matrix(block.values, self.working_landmarks, self.norm_terms)
                columns = slice(0, len(self.landmarks))
                yield Block(values if self.whiten_last else values @ self.whitener.T, block.rows, columns)

        float32 = self.dtype == np.float32
        statistics = SufficientStatistics.absorb(
            statistics, feature_blocks(), Design(), SampleMetadata(), ScatterMatrix.over, float32=float32
        )
        return None if statistics is None else FeatureStatistics(statistics, trace)

    def modes(self, state: FeatureStatistics, n_modes: int) -> KernelModes:
        """Find the modes from the statistics of all the samples, which are overwritten."""
        statistics, kernel, landmarks, whitener = state.statistics, self.kernel, self.landmarks, self.whitener
        statistics.scatter.flush()
        matrix, mean, n = statistics.scatter.total, statistics.regression.mean(), statistics.counts.rows
        matrix += np.tril(matrix, -1).T
        if self.whiten_last:
            np.matmul(whitener @ matrix, whitener.T, out=matrix)
            mean = whitener @ mean
        spanned = max(float(matrix.trace()), 0.0)
        unspanned = max(state.trace - spanned - n * float(mean @ mean), 0.0)
        total = spanned + unspanned

        values, vectors = _leading_eigenpairs(matrix, n_modes)
        rounding = n * (self.whitening_error + kernel.rounding_error(landmarks)) + 64 * EPSILON * values[0]
        values, vectors = np.where(values > rounding, values, 0), vectors * (values > rounding)
        # The exact matrix adds the unspanned part, which moves no eigenvalue by more than its norm.
        error = rounding + unspanned * min(1.0, 2 * self.concentration)
        coefficients = whitener.T @ vectors
        norm_terms, centre = kernel.norm_terms(landmarks), (mean @ whitener, float(mean @ mean))
        expansion = Expansion(kernel, landmarks, norm_terms, coefficients, mean @ vectors, *centre)
        return KernelModes(
            values, total, error, rounding, unspanned / (total or 1), expansion, expansion.scores(landmarks)
        )
