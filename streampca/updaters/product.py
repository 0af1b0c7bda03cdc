"""The cross-product matrix as seen through a few vectors, for sizes at which it cannot be formed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.eigensystem import Array
from streampca.lapack import subtract_product
from streampca.preprocess import column_squares
from streampca.updaters.triangle import Triangle


@dataclass(eq=False)
class Product:
    """`vectors @ rows.T @ rows`, both halves from one read.

    Attributes:
        vectors: what to multiply, one a row.
        energy: each vector's `|rows @ vector|**2`: the same number by another road, to measure rounding.
    """

    vectors: Array
    image: Array
    energy: Array
    rounded: Array | None = None

    @classmethod
    def of(cls, vectors: Array) -> Product:
        return cls(vectors, np.zeros(vectors.shape), np.zeros(len(vectors)))

    def __getstate__(self) -> dict[str, Array | None]:
        return vars(self) | {"rounded": None}  # cheaper to make again than to send

    def add(self, rows: Array, squares: Array | None = None) -> None:
        if not len(rows):
            return
        operand = self.vectors.T
        if rows.dtype == np.float32:
            if self.rounded is None:
                self.rounded = np.ascontiguousarray(operand, np.float32)
            operand = self.rounded
        scores = rows @ operand
        self.energy += column_squares(scores.astype(np.float64))
        self.image += scores.T @ rows

    def remove(self, row: Array) -> None:
        """Undo the adding of one row."""
        scores = self.vectors @ row
        self.energy -= scores**2
        subtract_product(self.image, scores[:, None], row[None])

    def merge(self, other: Product) -> Product:
        return Product(self.vectors, self.image + other.image, self.energy + other.energy)

    def rescale(self, factor: float) -> None:
        self.image *= factor**2
        self.energy *= factor**2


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
