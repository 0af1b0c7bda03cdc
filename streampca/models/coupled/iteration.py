"""Block Lanczos iteration in the feature spaces of two fields at once, with thick restarts.

With the products CROSS it is Golub and Kahan's bidiagonalization of `X.T @ Y`. With OWN it finds the
principal components of both. It stops on residuals, and so on the error of the vectors, as correlations are
only as accurate as those. The solver of PCA stops on the eigenvalues, which have twice their digits.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from streampca.linalg.blas import matmul_in_place
from streampca.linalg.eigen import orthonormalize
from streampca.models.coupled.passes import CROSS, JointPasses
from streampca.typing import Array

_NOISE = 1e-8  # added to each new unit vector, so that residuals which depend on each other give new ones


class _Basis:
    """Orthonormal vectors over one field's features, and their products."""

    def __init__(self, capacity: int, size: int, image_size: int) -> None:
        self._rows = np.empty((min(capacity, size), size))
        self._images = np.empty((len(self._rows), image_size))
        self.used = 0

    @property
    def rows(self) -> Array:
        return self._rows[: self.used]

    @property
    def images(self) -> Array:
        return self._images[: self.used]

    def outside(self, block: Array) -> Array:
        """Subtract from some vectors, in place, their parts in the basis."""
        block -= block @ self.rows.T @ self.rows
        return block

    def next_block(self, block: Array, random: np.random.Generator) -> Array:
        """Turn vectors into orthonormal ones outside the basis, as far as there are any such directions."""
        size = self._rows.shape[1]
        block = block[: size - self.used]
        for row in block:
            row /= np.linalg.norm(row) or 1
            row += _NOISE / size**0.5 * random.standard_normal(size)
        for _ in range(2 * bool(len(block))):
            block = orthonormalize(self.outside(block))
        return block

    def make_room(self, width: int) -> None:
        """Keep only the leading vectors, if another block would not fit."""
        capacity, size = self._rows.shape
        if capacity < min(self.used + width, size):
            self.used = min(capacity - width, max(2 * width, capacity // 2))

    def append(self, rows: Array, images: Array) -> None:
        new = slice(self.used, self.used + len(rows))
        self._rows[new], self._images[new], self.used = rows, images, new.stop

    def rotate(self, mixing: Array) -> None:
        for part in (self.rows, self.images):
            matmul_in_place(part, mixing)


class Iteration:
    """The iteration. After each `step`, the bases hold Ritz vectors by falling value.

    Attributes
    ----------
    values, residuals : list of ndarray
        For each field, the leading Ritz values, and the lengths of their residuals in its features.
    """

    def __init__(
        self,
        passes: JointPasses,
        products: Sequence[tuple[int, int]],
        sizes: Sequence[int],
        width: int,
        blocks: int,
        seed: int,
    ) -> None:
        self.passes, self.products, self.width = passes, products, width
        self.random = np.random.default_rng(seed)
        self.bases = [_Basis(blocks * width, sizes[own], sizes[other]) for own, other in products]
        self._pending = [self.random.standard_normal((width, size)) for size in sizes]
        self.values: list[Array] = []
        self.residuals: list[Array] = []

    def step(self) -> None:
        """Make a pass, and find the new Ritz pairs."""
        for basis in self.bases:
            basis.make_room(self.width)
        blocks = [basis.next_block(self._pending.pop(0), self.random) for basis in self.bases]
        for basis, images in zip(self.bases, self.passes.products(blocks, self.products), strict=True):
            basis.append(blocks.pop(0), images)
        self._rayleigh_ritz()
        # Either way, the images that lie in a field's features are those of its partner in the product.
        for own, other in self.products:
            values = self.values[own]
            rows, images = self.bases[own].rows[: len(values)], self.bases[other].images[: len(values)]
            self._pending.append(images - values[:, None] * rows)
        self.residuals = [np.linalg.norm(block, axis=1) for block in self._pending]

    def _rayleigh_ritz(self) -> None:
        x, y = self.bases
        if self.products == CROSS:
            left, singular, right = np.linalg.svd(x.images @ y.rows.T)
            found = [(singular, left.T), (singular, right)]
        else:
            pairs = (np.linalg.eigh(basis.images @ basis.rows.T) for basis in self.bases)
            found = [(values[::-1], columns.T[::-1].copy()) for values, columns in pairs]
        for basis, (_, mixing) in zip(self.bases, found, strict=True):
            basis.rotate(mixing)
        self.values = [values[: self.width] for values, _ in found]

    def total_squares(self) -> tuple[float, float]:
        """Estimate the sum of the squares of `X.T @ Y`. Return it with its relative standard error.

        The part along a basis is known. One more pass multiplies random vectors outside it.
        """
        for basis in self.bases:
            if basis.used == basis.rows.shape[1]:
                return float(np.vdot(basis.images, basis.images)), 0.0
        self._pending = []
        probes = [b.outside(self.random.standard_normal((self.width, b.rows.shape[1]))) for b in self.bases]
        totals = np.concatenate(
            [
                np.vdot(basis.images, basis.images) + np.vecdot(images, images)
                for basis, images in zip(self.bases, self.passes.products(probes, CROSS), strict=True)
            ]
        )
        return float(totals.mean()), float(totals.std(ddof=1) / len(totals) ** 0.5 / totals.mean())
