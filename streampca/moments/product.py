"""The scatter matrix applied to a few vectors, for sizes at which it cannot be formed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.linalg.blas import subtract_product
from streampca.moments.lowrank import LowRankFactor
from streampca.moments.scatter import RFactor
from streampca.moments.sketch import SKETCH_ROWS, gaussian
from streampca.preprocess import column_squares
from streampca.typing import Array

FLOAT32_ROWS = 1024  # rows summed in float32 before their sum moves to float64


@dataclass(eq=False)
class ScatterProduct:
    """The product `V @ X.T @ X` for fixed vectors V, from one read of X.

    Each block B adds `(B @ V.T).T @ B`. float32 blocks are multiplied and summed in float32, for about
    `FLOAT32_ROWS` rows at a time.

    Attributes
    ----------
    vectors : ndarray of shape (k, p)
        V, which all the states of a pass share.
    total : ndarray of shape (k, p) or (k + SKETCH_ROWS, p)
        The product, and under it any Gaussian sketch of X, which comes from the same multiplication.
    energy : ndarray of shape (k,)
        `|X @ v|**2` for each vector. It should equal the dot product of v with its image, and the
        difference measures rounding.
    rounded : float32 ndarray of shape (p, k), or None
        `V.T`, for float32 rows.
    partial : float32 ndarray, or None
        The sum that is not yet in `total`.
    partial_rows : int
        The number of rows in `partial`.
    """

    vectors: Array
    total: Array
    energy: Array
    rounded: Array | None = None
    partial: Array | None = None
    partial_rows: int = 0

    @classmethod
    def of(cls, vectors: Array) -> ScatterProduct:
        """Return the state of no rows."""
        return cls(vectors, np.zeros(vectors.shape), np.zeros(len(vectors)))

    @classmethod
    def sketching(cls, vectors: Array) -> ScatterProduct:
        """Return the state of no rows, which will also sketch them."""
        return cls(vectors, np.zeros((len(vectors) + SKETCH_ROWS, vectors.shape[1])), np.zeros(len(vectors)))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the float32 work arrays."""
        total = self.total if self.partial is None else self.total + self.partial
        return vars(ScatterProduct(self.vectors, total, self.energy))

    def _flush(self) -> Array:
        """Move the float32 sum into `total`, and return that."""
        if self.partial is not None:
            self.total += self.partial
            self.partial, self.partial_rows = None, 0
        return self.total

    @property
    def image(self) -> Array:
        """The (k, p) product, which the caller may change."""
        return self._flush()[: len(self.vectors)]

    @property
    def sketch(self) -> Array:
        """The sketch of X. It has no rows unless the state was made by `sketching`."""
        return self._flush()[len(self.vectors) :]

    def add(self, rows: Array, squares: Array | None = None) -> None:
        operand, target = self.vectors.T, self.total
        if rows.dtype == np.float32:
            if self.rounded is None:
                self.rounded = np.ascontiguousarray(operand, np.float32)
            if self.partial is None:
                self.partial = np.zeros(self.total.shape, np.float32)
            elif self.partial_rows >= FLOAT32_ROWS:
                self.total += self.partial
                self.partial.fill(0)
                self.partial_rows = 0
            operand, target = self.rounded, self.partial
            self.partial_rows += len(rows)
        scores = rows @ operand
        self.energy += column_squares(scores.astype(np.float64))
        if len(target) > len(self.vectors):
            random = gaussian(len(rows), rows[0], scores)
            scores = np.concatenate([scores, random.T], axis=1, dtype=scores.dtype)
        subtract_product(target, -scores.T, rows)

    def merge(self, other: ScatterProduct) -> ScatterProduct:
        total = self.total + other.total
        for partial in (self.partial, other.partial):
            if partial is not None:
                total += partial
        return ScatterProduct(self.vectors, total, self.energy + other.energy)

    def rescale(self, factor: float) -> None:
        self.total = self._flush() * factor**2
        self.energy *= factor**2


@dataclass(eq=False)
class ProductAndRows:
    """A `ScatterProduct` together with all the rows of X, from which a stream can go on exactly."""

    product: ScatterProduct
    rows: LowRankFactor

    @classmethod
    def of(cls, vectors: Array) -> ProductAndRows:
        return cls(ScatterProduct.of(vectors), LowRankFactor())

    def add(self, rows: Array, squares: Array | None = None) -> None:
        self.product.add(rows)
        self.rows.add(rows)

    def merge(self, other: ProductAndRows) -> ProductAndRows:
        return ProductAndRows(self.product.merge(other.product), self.rows.merge(other.rows))

    def rescale(self, factor: float) -> None:
        self.product.rescale(factor)
        self.rows.rescale(factor)


@dataclass(eq=False)
class RayleighRitz:
    """The projection of the scaled rows `Z = X * multiplier` on the span of orthonormal vectors V.

    Z is split into its parts inside and outside the span before anything is squared. So this resolves
    what a `ScatterProduct` cannot: eigenvalues that are zero.

    Attributes
    ----------
    vectors : ndarray of shape (k, p)
        V.
    multiplier : ndarray of shape (p,)
        The scaling of the features.
    inside : RFactor
        The (k, k) R factor of `Z @ V.T`. Its squared singular values are the Ritz values.
    outside : float
        The sum of squares of `Z - Z @ V.T @ V`.
    """

    vectors: Array
    multiplier: Array
    inside: RFactor
    outside: float = 0.0

    def add(self, rows: Array, squares: Array | None = None) -> None:
        scaled = np.multiply(rows, self.multiplier, order="C")
        scores = scaled @ self.vectors.T
        subtract_product(scaled, scores, self.vectors)
        self.inside.add(scores)
        self.outside += float(np.vdot(scaled, scaled))

    def merge(self, other: RayleighRitz) -> RayleighRitz:
        inside = self.inside.merge(other.inside)
        return RayleighRitz(self.vectors, self.multiplier, inside, self.outside + other.outside)

    def rescale(self, factor: float) -> None:
        self.inside.rescale(factor)
        self.outside *= factor**2
