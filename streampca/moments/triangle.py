"""The R factor of a tall-skinny QR: an exact state that keeps the digits of small eigenvalues."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from streampca.lapack import absorb_rows, add_cross_product
from streampca.moments.accumulator import (
    EPSILON,
    Decomposition,
    singular_decomposition,
    symmetric_decomposition,
)
from streampca.typing import Array

_SAFE_CONDITION = 1e5  # of a correlation matrix whose Cholesky factor may stand in for the R factor


@dataclass(eq=False)
class RFactor:
    """An upper triangle, in Fortran order, with `factor.T @ factor == rows.T @ rows`.

    Attributes:
        rounding: the relative error that Cholesky factors have brought to every eigenvalue.
        hard: whether some rows were too ill-conditioned for a Cholesky factor, as later ones then will be.
        floor: where the factor began as a covariance, each feature's share of that one's absolute error.
    """

    factor: Array
    rounding: float = 0.0
    hard: bool = False
    floor: Array | float = 0.0

    def __post_init__(self) -> None:
        self.factor = np.asfortranarray(self.factor)

    @classmethod
    def empty(cls, size: int) -> RFactor:
        return cls(np.zeros((size, size), order="F"))

    @classmethod
    def of_product(cls, lower: Array) -> RFactor:
        """From the lower triangle of `rows.T @ rows`, by a pivoted Cholesky factor of the correlations."""
        size, squares = len(lower), lower.diagonal()
        norms = np.sqrt(np.where(squares > 0, squares, 1))
        factor, pivots, rank, _ = lapack.dpstrf(
            (lower / norms / norms[:, None]).T, tol=EPSILON, overwrite_a=1
        )
        rows = np.triu(factor[:rank])[:, np.argsort(pivots)] * norms
        triangle = cls.empty(size)
        absorb_rows(triangle.factor, rows)
        triangle.floor = (16 + 2 * np.sqrt(size)) * EPSILON * squares
        return triangle

    @classmethod
    def of_safe_product(cls, lower: Array) -> RFactor | None:
        """By a Cholesky factor, at a third of the cost of QR; None where that is not as good.

        Rounding moves every eigenvalue of a cross-product by a share that depends only on the condition
        of its correlation matrix (Demmel and Veselic, 1992), so this holds under any later scaling.
        `lower` is overwritten.
        """
        norms = np.sqrt(lower.diagonal())
        divisor = np.where(norms > 0, norms, 1)
        lower /= divisor
        lower /= divisor[:, None]
        np.fill_diagonal(lower, 1)
        factor, failed = lapack.dpotrf(lower.T, overwrite_a=1)
        if failed or not (reciprocal := lapack.dpocon(factor, 1.0)[0]) * _SAFE_CONDITION > 1:
            return None
        factor *= norms
        return cls(factor, 32 * EPSILON / reciprocal)

    @staticmethod
    def worth_squaring(rows: int, size: int) -> bool:
        return rows >= max(3 * size, 256)

    def add(self, rows: Array, squares: Array | None = None) -> None:
        rows = rows.astype(np.float64, copy=False)
        if not self.hard and self.worth_squaring(*rows.shape):
            product = np.zeros(self.factor.shape)
            add_cross_product(product, rows)
            if (other := self.of_safe_product(product)) is not None:
                absorb_rows(self.factor, other.factor, triangular=True)
                self.rounding = max(self.rounding, other.rounding)
                return
            self.hard = True
        absorb_rows(self.factor, rows)

    def merge(self, other: RFactor) -> RFactor:
        factor = self.factor.copy(order="F")
        absorb_rows(factor, other.factor, triangular=True)
        rounding = max(self.rounding, other.rounding)
        return RFactor(factor, rounding, self.hard or other.hard, self.floor + other.floor)

    def rescale(self, factor: float) -> None:
        self.factor *= factor
        self.floor = self.floor * factor**2

    def select(self, columns: Array) -> RFactor:
        factor = np.zeros((len(columns), len(columns)), order="F")
        absorb_rows(factor, self.factor[:, columns])
        floor = np.broadcast_to(self.floor, len(self.factor))[columns]
        return RFactor(factor, self.rounding, self.hard, floor)

    def decompose(self, multiplier: Array, precise: bool = False, modes: int = 0) -> Decomposition:
        scaled = self.factor * multiplier
        result = singular_decomposition(scaled) if precise else symmetric_decomposition(scaled.T @ scaled)
        inherited = self.rounding * result.values + np.sum(self.floor * multiplier**2)
        return result._replace(errors=lambda vectors: result.errors(vectors) + inherited)
