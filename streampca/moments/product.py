"""The cross-product matrix as seen through a few vectors, for sizes at which it cannot be formed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.lapack import subtract_product
from streampca.moments.lowrank import LowRankFactor
from streampca.moments.sketch import SKETCH_ROWS, gaussian
from streampca.moments.triangle import RFactor
from streampca.preprocess import column_squares
from streampca.typing import Array

SINGLE_ROWS = 1024  # rows summed in float32 before their sum moves to float64


@dataclass(eq=False)
class ScatterProduct:
    """`vectors @ rows.T @ rows`, both halves from one read.

    Attributes:
        vectors: what to multiply, one a row.
        total: the product, and under it any sketch of the rows, which then needs no sweep of its own.
        energy: each vector's `|rows @ vector|**2`: the same number by another road, to measure rounding.
        rounded, partial: the vectors, and the sum that is not yet in `total`, for float32 rows.
    """

    vectors: Array
    total: Array
    energy: Array
    rounded: Array | None = None
    partial: Array | None = None
    partial_rows: int = 0

    @classmethod
    def of(cls, vectors: Array) -> ScatterProduct:
        return cls(vectors, np.zeros(vectors.shape), np.zeros(len(vectors)))

    @classmethod
    def sketching(cls, vectors: Array) -> ScatterProduct:
        return cls(vectors, np.zeros((len(vectors) + SKETCH_ROWS, vectors.shape[1])), np.zeros(len(vectors)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(ScatterProduct(self.vectors, self._sum(), self.energy))  # without its float32 work arrays

    def _sum(self) -> Array:
        return self.total if self.partial is None else self.total + self.partial

    def _settled(self) -> Array:
        if self.partial is not None:
            self.total += self.partial
            self.partial, self.partial_rows = None, 0
        return self.total

    @property
    def image(self) -> Array:
        """The product itself, which the caller may change."""
        return self._settled()[: len(self.vectors)]

    @property
    def sketch(self) -> Array:
        return self._settled()[len(self.vectors) :]

    def add(self, rows: Array, squares: Array | None = None) -> None:
        operand, target = self.vectors.T, self.total
        if rows.dtype == np.float32:
            if self.rounded is None:
                self.rounded = np.ascontiguousarray(operand, np.float32)
            if self.partial is None:
                self.partial = np.zeros(self.total.shape, np.float32)
            elif self.partial_rows >= SINGLE_ROWS:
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

    def remove(self, row: Array) -> None:
        """Undo the adding of one row."""
        scores = self.vectors @ row
        self.energy -= scores**2
        subtract_product(self.image, scores[:, None], row[None])

    def merge(self, other: ScatterProduct) -> ScatterProduct:
        total = self.total + other.total
        for partial in (self.partial, other.partial):
            if partial is not None:
                total += partial
        return ScatterProduct(self.vectors, total, self.energy + other.energy)

    def rescale(self, factor: float) -> None:
        self.total = self._settled() * factor**2
        self.energy *= factor**2


@dataclass(eq=False)
class ProductAndRows:
    """A product that keeps its rows, for a stream to go on from."""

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
    """The R factor of scaled rows inside the span of orthonormal vectors, and the sum of squares outside it.

    Nothing is squared before it is split, so this resolves what a product cannot: modes that are zero.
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
