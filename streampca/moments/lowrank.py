"""The incremental SVD: a scatter matrix held as a few rows, which is exact until it is truncated."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from streampca.linalg.blas import column_blocks
from streampca.linalg.eigen import (
    FLOAT32_EPSILON,
    Decomposition,
    orthonormalize,
    singular_decomposition,
    symmetric_decomposition,
)
from streampca.moments.scatter import Scatter
from streampca.moments.sketch import (
    Discarded,
    divide_or_zero,
    eigenvalue_shifts,
    gaussian,
    merge_discarded,
    norm_bound,
    variance_bounds,
)
from streampca.typing import Array

FLOAT32_ROUNDING = 2 * FLOAT32_EPSILON  # the `rounding` of rows that were computed in float32
_RESOLVED = 1e-12  # of the largest variance; a Gram matrix gives weaker modes no reliable direction
_ORTHOGONAL = 1e-4  # a cosine between rows that the rounding of float32 explains


def relative_rounding(errors: Array, values: Array) -> float:
    """Return the `LowRankFactor.rounding` that covers these absolute errors in these eigenvalues."""
    return float(divide_or_zero(errors, np.sqrt(values.max()) * np.sqrt(values)).max())


def _is_nearly_diagonal(gram: Array) -> bool:
    norms = np.sqrt(gram.diagonal())
    return all((np.abs(row[:i]) <= _ORTHOGONAL * norms[i] * norms[:i]).all() for i, row in enumerate(gram))


@dataclass(eq=False)
class LowRankFactor(Scatter):
    """A factor F of shape (r, p), with `X.T @ X == F.T @ F + E` for a positive semidefinite E.

    New rows are appended to F as they are. `truncate` replaces F by its leading singular values times its
    right singular vectors, and adds the rest to E, of which only bounds and a sketch are kept. Eigenvalues
    come from the (r, r) Gram matrix `F @ F.T`, so no (p, p) array is formed.

    Attributes
    ----------
    parts : list of ndarray
        The row blocks of F, in float32 or float64. They are never changed in place, so states share them.
    discarded : Discarded or None
        What is known of E.
    rounding : float
        How far rounding may have moved an eigenvalue, over its geometric mean with the largest.
    """

    is_factor: ClassVar[bool] = True
    keeps_rows: ClassVar[bool] = True

    parts: list[Array] = field(default_factory=list)
    discarded: Discarded | None = None
    rounding: float = 0.0

    @classmethod
    def from_scatter(cls, state: Scatter, size: int) -> Self:
        if isinstance(state, cls):
            return state
        return cls(state.factor_rows(), rounding=FLOAT32_ROUNDING * state.has_float32)

    def __len__(self) -> int:
        return self.n_rows

    @property
    def n_rows(self) -> int:
        return sum(map(len, self.parts))

    @property
    def nbytes(self) -> int:
        """The size of F."""
        return sum(part.nbytes for part in self.parts)

    @property
    def has_float32(self) -> bool:
        return self.rounding >= FLOAT32_ROUNDING

    @property
    def exact(self) -> bool:
        return not self.truncated and not self.rounding

    def copy(self) -> Self:
        return replace(self, parts=list(self.parts))

    def add(self, rows: Array, squares: Array | None = None) -> None:
        if len(rows):
            self.parts.append(rows)
            self.rounding = max(self.rounding, FLOAT32_ROUNDING * (rows.dtype == np.float32))

    def merge(self, other: LowRankFactor) -> LowRankFactor:
        discarded = merge_discarded(self.discarded, other.discarded)
        return LowRankFactor(self.parts + other.parts, discarded, max(self.rounding, other.rounding))

    def rescale(self, factor: float) -> None:
        if factor != 1:
            self.parts = [np.multiply(part, factor, dtype=np.float64) for part in self.parts]
            self.discarded = self.discarded and self.discarded.scaled(factor**2)

    def select(self, columns: Array) -> LowRankFactor:
        discarded = self.discarded and self.discarded.select(columns)
        return LowRankFactor([part[:, columns] for part in self.parts], discarded, self.rounding)

    def factor_rows(self) -> list[Array]:
        return list(self.parts)

    def factored(self, multiplier: Array, *, float32: bool = False) -> LowRankFactor:
        """Return the same state as singular values times right singular vectors, which reveal no sample.

        `float32` stores them in that dtype. The orthogonal rows that a truncation leaves are such vectors
        already, and are not copied.
        """
        if not self.n_rows:
            return self
        gram = self._gram(multiplier)
        in_dtype = all((part.dtype == np.float32) == float32 for part in self.parts)
        if self.truncated and in_dtype and _is_nearly_diagonal(gram):
            return self
        left = symmetric_decomposition(gram).vectors(self.n_rows)
        rows, rounding = self._rotated(left, multiplier, float32=float32)
        return LowRankFactor([rows], self.discarded, rounding)

    def truncate(self, rank: int, multiplier: Array, *, float32: bool, sketched: bool) -> None:
        """Keep the `rank` directions of most variance under `multiplier`, in place.

        `float32` computes the Gram matrix and stores the result in that dtype. `sketched` keeps a sketch
        of what is dropped, unless something was dropped earlier without one.
        """
        dtype = np.float32 if float32 else np.float64
        gram = symmetric_decomposition(self._gram(multiplier, dtype))
        left, rest = gram.vectors(rank), gram.values[rank:]
        error = float(gram.errors(left[:0])[0] + float32 * 8 * FLOAT32_EPSILON * gram.values[0])
        dropped = Discarded(multiplier, float(rest[0]) + error, float(rest.sum()), float(rest @ rest))
        if sketched and (not self.truncated or (self.discarded and self.discarded.sketch is not None)):
            random = gaussian(self.n_rows, gram.values, self.parts[-1][-1])
            dropped = dropped.with_sketch(self._premultiplied(random - random @ left.T @ left, dtype))
        discarded = merge_discarded(self.discarded, dropped)
        del dropped  # frees its sketch before the new rows are allocated
        rows, self.rounding = self._rotated(left, multiplier, float32=float32)
        self.parts, self.discarded = [rows], discarded

    def decompose(self, multiplier: Array, precise: bool = False) -> Decomposition:
        discarded = self.discarded and self.discarded.with_multiplier(multiplier)
        lost = discarded.norm if discarded else 0.0
        variances, norm = None, lost
        if precise:
            result = singular_decomposition(np.concatenate(self.parts) * multiplier)
        else:
            gram = symmetric_decomposition(self._gram(multiplier))
            if lost:
                variances, norm = self._discarded_variances(gram, multiplier, lost)

            def vectors(count: int) -> Array:
                rows = self._premultiplied(gram.vectors(count))
                rows *= multiplier
                return orthonormalize(rows)

            result = gram._replace(vectors=vectors)
        rounding = self.rounding * np.sqrt(result.values[0]) * np.sqrt(result.values)

        def errors(vectors: Array) -> Array:
            shifts: Array | float = norm
            if variances is not None and norm:
                shifts = eigenvalue_shifts(result.values, variances, norm, len(vectors))
            return np.asarray(result.errors(vectors) + shifts + rounding)

        return result._replace(errors=errors, tail_squares=discarded.squares if discarded and lost else None)

    def _gram(self, multiplier: Array, dtype: type[np.floating] = np.float64) -> Array:
        """Return the Gram matrix of `F * multiplier`, whose eigenvectors are left singular vectors."""
        gram, scaled = np.zeros((self.n_rows, self.n_rows)), (multiplier != 1).any()
        for columns, block in column_blocks(self.parts, dtype):
            if scaled:
                block *= multiplier[columns].astype(dtype)
            gram += block @ block.T
        return gram

    def _premultiplied(self, left: Array, dtype: type[np.floating] = np.float64) -> Array:
        """Return `left @ F`, computed in `dtype`."""
        left = left.astype(dtype, copy=False)
        rows = np.empty((len(left), self.parts[0].shape[1]), dtype)
        for columns, block in column_blocks(self.parts, dtype):
            np.matmul(left, block, out=rows[:, columns])
        return rows

    def _rotated(self, left: Array, multiplier: Array, *, float32: bool) -> tuple[Array, float]:
        """Return `left @ F` for left singular vectors, and the `rounding` of a state that holds it.

        Rows to be stored in float32 are still summed in float64, as a small new row would be lost beside an
        old one. A row's sum of squares is an eigenvalue, so what the cast does to it is measured.
        """
        if not float32:
            return self._premultiplied(left), self.rounding
        rows = np.empty((len(left), len(multiplier)), np.float32)
        squares, change = np.zeros((2, len(left)))
        for columns, block in column_blocks(self.parts, np.float64):
            rows[:, columns] = exact = left @ block
            weighted = exact * multiplier[columns] ** 2
            squares += np.vecdot(weighted, exact)
            exact -= rows[:, columns]
            change += 2 * np.vecdot(weighted, exact)
        return rows, max(self.rounding, FLOAT32_ROUNDING) + 2 * relative_rounding(np.abs(change), squares)

    def _discarded_variances(
        self, gram: Decomposition, multiplier: Array, norm: float
    ) -> tuple[Array, float]:
        """Return bounds on `v @ E @ v` for each right singular vector v of F, and on the norm of E."""
        discarded, variances = self.discarded, np.full(self.n_rows, norm)
        if discarded is None or discarded.sketch is None:
            return variances, norm
        factors, size = discarded.sketch_factors(multiplier), len(discarded.sketch)
        products, sketch_gram = np.zeros((size, self.n_rows)), np.zeros((size, size))
        for columns, block in column_blocks(self.parts, np.float64):
            sketch = discarded.sketch[:, columns] * factors[columns]
            sketch_gram += sketch @ sketch.T
            sketch *= multiplier[columns]
            products += sketch @ block.T
        norm = min(norm, norm_bound(sketch_gram))
        count = int(np.count_nonzero(gram.values > _RESOLVED * gram.values[0]))
        variances[:count] = variance_bounds(products @ gram.vectors(count).T / np.sqrt(gram.values[:count]))
        return np.minimum(variances, norm), norm
