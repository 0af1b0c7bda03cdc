"""The arithmetic of principal component pursuit: minimise |L|_* + penalty |S|_1 where L + S = M.

The augmented Lagrangian method needs one iterate, X = M - S + Y / mu, as L is X with its singular values
lowered by the threshold 1 / mu, and then Y / mu = X - L.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.block import Block
from streampca.errors import AccuracyError
from streampca.linalg.eigen import EPSILON, singular_decomposition, symmetric_decomposition
from streampca.moments.product import ScatterProduct
from streampca.moments.scatter import ScatterMatrix
from streampca.typing import Array

_CACHED = 1 << 15


def tile_rows(width: int) -> int:
    """Enough for a quick product, and few enough to stay in the cache."""
    return max(_CACHED // width, min(32, 16 * _CACHED // width), 1)


def quickening(dual: Any) -> Any:
    """What the threshold is divided by, given the relative dual residual.

    The usual fixed factor freezes the iterate at a split that adds up but may be far from the best one.
    """
    return 1 + 0.005 / np.maximum(dual, 0.005 / 0.6)


def update(values: Array, iterate: Array, low: Array, ratio: Any, bound: Any) -> tuple[Array, Array]:
    """Move `iterate` on in place, given its low-rank part. Returns M - L - S, and the next Y / mu.

    Args:
        ratio, bound: the new threshold over the old one, and times the penalty.
    """
    multiplier = iterate - low
    multiplier *= ratio
    clipped = values - low
    clipped += multiplier
    clipped.clip(-bound, bound, out=clipped)
    np.add(low, clipped, out=iterate)
    return np.subtract(clipped, multiplier, out=multiplier), clipped


@dataclass(eq=False)
class Progress:
    """What a pass learns: the new iterate's cross-product, and the sums of squares of `update`'s results."""

    products: Any
    residual: float = 0.0
    multiplier: float = 0.0

    def merge(self, other: Progress) -> Progress:
        products = self.products.merge(other.products)
        return Progress(products, self.residual + other.residual, self.multiplier + other.multiplier)

    def singular(self) -> tuple[Array, Any]:
        """The iterate's leading singular values, and a function that gives so many right vectors."""
        if isinstance(self.products, ScatterMatrix):
            found = symmetric_decomposition(self.products.total)
            return np.sqrt(found.values), found.vectors
        # One step of subspace iteration, in Nyström's form. The shift keeps rounding out of the divisor.
        probes, image = self.products.vectors, self.products.image
        shift = EPSILON * np.sqrt(probes.shape[1]) * self.products.energy.max() or 1e-300
        image += shift * probes
        strengths, mixing = np.linalg.eigh(image @ probes.T)
        found = singular_decomposition((mixing / np.sqrt(np.maximum(strengths, shift))).T @ image)
        return np.sqrt(np.maximum(found.values - shift, 0)), found.vectors


@dataclass(frozen=True, eq=False)
class Iteration:
    """One iteration and the products for the next partial SVD, from one read.

    Attributes:
        probes: orthonormal rows to multiply; None forms the whole cross-product.
        vectors, shrinkage: L is `X @ vectors.T * shrinkage @ vectors`. None leaves the iterate as it is.
    """

    probes: Array | None
    vectors: Array | None = None
    shrinkage: Array | None = None
    ratio: float = 1.0
    bound: float = 0.0

    def __call__(self, state: Progress | None, block: Block, iterate: Array) -> Progress:
        values, size = block.values, iterate.shape[1]
        state = state or Progress(
            ScatterMatrix.empty(size) if self.probes is None else ScatterProduct.of(self.probes)
        )
        if self.vectors is not None:
            scores, step = iterate @ self.vectors.T * self.shrinkage, tile_rows(size)
            for start in range(0, len(values), step):
                part = slice(start, start + step)
                low = scores[part] @ self.vectors
                residual, multiplier = update(values[part], iterate[part], low, self.ratio, self.bound)
                state.residual += float(np.vdot(residual, residual))
                state.multiplier += float(np.vdot(multiplier, multiplier))
        state.products.add(iterate)
        return state


@dataclass(frozen=True, eq=False)
class Splitter:
    """Splits each sample by itself, given the low-rank part's singular values and right vectors.

    A sample's scores c minimise `sum(c**2 / singular) / 2 + penalty |m - c @ vectors|_1`. For the fitted
    samples these are the conditions of the whole problem's optimum, so its answer comes back.

    Attributes:
        typical: the length of a row of the low-rank part.
    """

    vectors: Array
    singular: Array
    penalty: float
    typical: float
    tol: float
    max_iter: int

    def split(self, values: Array) -> tuple[Array, Array]:
        """The scores, and where the sparse part is not zero. Each row stops when it is done."""
        scores, outlying = np.zeros((len(values), len(self.vectors))), values != 0
        if not scores.size:
            return scores, outlying
        threshold: Array
        ratio: Array
        first = self.typical / np.sqrt(values.shape[1])
        active, iterate = np.arange(len(values)), values.clip(-first, first)
        threshold, ratio = np.full((len(values), 1), first / self.penalty), np.ones((len(values), 1))
        for _ in range(self.max_iter):
            found = iterate @ self.vectors.T * (self.singular / (self.singular + threshold))
            threshold *= ratio
            bound = self.penalty * threshold
            residual, multiplier = update(values, iterate, found @ self.vectors, ratio, bound)
            size = _lengths(residual)
            ratio = 1 / quickening(size / (_lengths(multiplier) + 1e-300))[:, None]
            if (done := size <= self.tol * np.maximum(_lengths(found), self.typical)).any():
                scores[active[done]] = found[done]
                outlying[active[done]] = np.abs(multiplier[done]) == bound[done]
                if done.all():
                    return scores, outlying
                active, values, iterate, threshold, ratio = (
                    part[~done] for part in (active, values, iterate, threshold, ratio)
                )
        raise AccuracyError(
            f"{len(active)} samples were not split to tol={self.tol:g} in {self.max_iter} iterations: "
            "raise `max_iter` or `tol`"
        )


def _lengths(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows)))
