"""The cross-product matrix as seen through a few vectors, for sizes at which it cannot be formed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.eigensystem import Array
from streampca.lapack import subtract_product
from streampca.preprocess import column_squares
from streampca.updaters.triangle import Triangle

SINGLE_ROWS = 1024  # rows summed in float32 before their sum moves to float64


@dataclass(eq=False)
class Product:
    """`vectors @ rows.T @ rows`, both halves from one read.

    Attributes:
        vectors: what to multiply, one a row.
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
    def of(cls, vectors: Array) -> Product:
        return cls(vectors, np.zeros(vectors.shape), np.zeros(len(vectors)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(Product(self.vectors, self._sum(), self.energy))  # without its float32 work arrays

    def _sum(self) -> Array:
        return self.total if self.partial is None else self.total + self.partial

    @property
    def image(self) -> Array:
        """The product itself, which the caller may change."""
        if self.partial is not None:
            self.total += self.partial
            self.partial, self.partial_rows = None, 0
        return self.total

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
        subtract_product(target, -scores.T, rows)

    def remove(self, row: Array) -> None:
        """Undo the adding of one row."""
        scores = self.vectors @ row
        self.energy -= scores**2
        subtract_product(self.image, scores[:, None], row[None])

    def merge(self, other: Product) -> Product:
        total = self.total + other.total
        for partial in (self.partial, other.partial):
            if partial is not None:
                total += partial
        return Product(self.vectors, total, self.energy + other.energy)

    def rescale(self, factor: float) -> None:
        self.total = self.image * factor**2
        self.energy *= factor**2


@dataclass(eq=False)
class ProductAndState:
    """A product, and from the same rows what a stream will go on from: those rows, or their sketch."""

    product: Product
    state: Any

    def add(self, rows: Array, squares: Array | None = None) -> None:
        self.product.add(rows)
        self.state.add(rows, squares)

    def merge(self, other: ProductAndState) -> ProductAndState:
        return ProductAndState(self.product.merge(other.product), self.state.merge(other.state))

    def rescale(self, factor: float) -> None:
        self.product.rescale(factor)
        self.state.rescale(factor)


@dataclass(eq=False)
class Restriction:
    """The R factor of scaled rows inside the span of orthonormal vectors, and the sum of squares outside it.

    Nothing is squared before it is split, so this resolves what a product cannot: modes that are zero.
    """

    vectors: Array
    multiplier: Array
    inside: Triangle
    outside: float = 0.0

    def add(self, rows: Array, squares: Array | None = None) -> None:
        scaled = np.multiply(rows, self.multiplier, order="C")
        scores = scaled @ self.vectors.T
        subtract_product(scaled, scores, self.vectors)
        self.inside.add(scores)
        self.outside += float(np.vdot(scaled, scaled))

    def merge(self, other: Restriction) -> Restriction:
        inside = self.inside.merge(other.inside)
        return Restriction(self.vectors, self.multiplier, inside, self.outside + other.outside)

    def rescale(self, factor: float) -> None:
        self.inside.rescale(factor)
        self.outside *= factor**2
