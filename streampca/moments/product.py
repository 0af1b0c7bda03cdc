"""The scatter matrix applied to a few vectors, for sizes at which it cannot be formed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampca.linalg.blas import subtract_product
from streampca.moments.scatter import RFactor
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
    total : ndarray of shape (k, p)
        The product.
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
        return self._flush()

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
class PanelSums:
    """The sums of a pass that takes `Y = X @ V.T` and then `Z = Y.T @ X`, where X still holds a little of D.

    D is the (n, q) design matrix. Y may have Gaussian columns after those of the k vectors V.

    Attributes
    ----------
    image : ndarray of shape (columns of Y, p)
        Z.
    energy : ndarray of shape (k,)
        The sums of squares of the columns of Y. A pass that takes no Z has all of `Y.T @ Y` here.
    design_left : ndarray of shape (q, columns of Y)
        `D.T @ Y`.
    design_values, squares : ndarray of shape (q, p) and (p,)
        `D.T @ X` and the sums of squares of the columns of X, in a pass that measures them. With a base
        period, `D.T @ X` over its samples alone follows in q more rows.
    row_ranges : list of ndarray
        The runs of the rows with values, in such a pass.
    scores, rows : list of tuple
        The positions of some rows with their Y, or with their X, where those are kept.
    panels_read : int
        How many panels came from the source, and not from a cache.
    """

    image: Array
    energy: Array
    design_left: Array
    design_values: Array
    squares: Array
    row_ranges: list[Array] = field(default_factory=list)
    scores: list[tuple[Array, Array]] = field(default_factory=list)
    rows: list[tuple[Array, Array]] = field(default_factory=list)
    panels_read: int = 0

    def merge(self, other: PanelSums) -> PanelSums:
        """Return the sums over the rows of both."""
        with np.errstate(all="ignore"):  # the caller finds any overflow
            return PanelSums(**{name: part + getattr(other, name) for name, part in vars(self).items()})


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
