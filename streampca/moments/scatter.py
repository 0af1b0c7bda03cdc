"""The scatter matrix `X.T @ X`: the interface of its three forms, and the two that are (p, p) arrays.

`ScatterMatrix` is the quickest. `RFactor` keeps twice the digits of small eigenvalues. The third form,
`LowRankFactor`, is for fewer rows than features, or too many features for a (p, p) array.
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import numpy as np
from scipy.linalg import lapack

from streampca.linalg.blas import add_cross_product, update_r_factor
from streampca.linalg.eigen import (
    EPSILON,
    Decomposition,
    singular_decomposition,
    symmetric_decomposition,
    symmetric_rounding,
)
from streampca.moments.rounding import (
    Float32Rounding,
    add_careful_product,
    add_float64_product,
    has_outliers,
    rounds_alike,
)
from streampca.moments.sketch import Discarded
from streampca.preprocess import column_squares
from streampca.typing import Array

_FLOAT32_ROWS = 8192  # rows summed in float32 before their sum moves to float64
_TRANSPOSED_ROWS = 64  # at a time, so that no (p, p) temporary is needed
_SAFE_CONDITION = 1e5  # of a correlation matrix whose Cholesky factor may stand in for the R factor


class Accumulator(Protocol):
    """A state that depends on the rows added to it only through their scatter matrix."""

    def add(self, rows: Array, squares: Array | None = None) -> None:
        """Add (n, p) rows, which it may keep. `squares` are their columns' sums of squares, where known."""

    def merge(self, other: Self) -> Self:
        """Return the state of the rows of both, which must be of one class. Neither is changed."""

    def rescale(self, factor: float) -> None:
        """Multiply every row so far by `factor`."""


@dataclass(frozen=True)
class NoScatter:
    """The accumulator of a pass that wants only the mask, the regression and the variances."""

    @classmethod
    def over(cls, index: Array) -> Self:
        """Do as `ScatterMatrix.over` does."""
        return cls()

    def add(self, rows: Array, squares: Array | None = None) -> None:
        pass

    def merge(self, other: Self) -> Self:
        return self

    def rescale(self, factor: float) -> None:
        pass


class Scatter(Accumulator, Protocol):
    """A form of the whole scatter matrix, which can be decomposed, stored and converted to another form.

    The defaults are those of a form that discards nothing.

    Attributes
    ----------
    is_factor : bool
        Whether it holds F with `F.T @ F == X.T @ X`, so that `decompose` can be `precise`.
    keeps_rows : bool
        Whether it grows with the rows that are added, and is not a (p, p) array.
    """

    is_factor: ClassVar[bool]
    keeps_rows: ClassVar[bool]

    @classmethod
    def from_scatter(cls, state: Scatter, size: int) -> Self:
        """Convert a state of `size` features to this form. One that has this form is returned as it is."""

    @property
    def n_rows(self) -> int:
        """The number of rows held, which is p for a (p, p) array."""

    @property
    def has_float32(self) -> bool:
        """Whether its error bounds allow for rows that were computed in float32."""

    @property
    def discarded(self) -> Discarded | None:
        """What is known of the part that truncation has dropped."""
        return None

    @property
    def discarded_norm(self) -> float:
        """An upper bound on the largest eigenvalue of the discarded part."""
        return 0.0 if self.discarded is None else self.discarded.norm

    @property
    def truncated(self) -> bool:
        """Whether any variance has been discarded."""
        return self.discarded_norm > 0

    @property
    def exact(self) -> bool:
        """Whether it is neither truncated, nor made of rows that carry an error bound of their own."""
        return True

    def copy(self) -> Self:
        """Return a state that can be changed without changing this one."""
        return deepcopy(self)

    def select(self, columns: Array) -> Self:
        """Return the state of `X[:, columns]`."""

    def factor_rows(self) -> list[Array]:
        """Return the row blocks of an F with `F.T @ F == X.T @ X`, less any discarded part. Read-only."""

    def to_dense(self, multiplier: Array) -> Array:
        """Return the symmetric (p, p) scatter matrix of `X * multiplier`, less any discarded part."""
        rows = np.concatenate([np.empty((0, len(multiplier))), *self.factor_rows()])
        return _scale_both_sides(rows.T @ rows, multiplier)

    def decompose(self, multiplier: Array, precise: bool = False) -> Decomposition:
        """Decompose the scatter matrix of `X * multiplier`. `precise` takes the SVD of a factor."""


def _scale_both_sides(matrix: Array, multiplier: Array) -> Array:
    matrix *= multiplier
    matrix *= multiplier[:, None]
    return matrix


def _add_factor(target: Accumulator, state: Scatter) -> None:
    if state.truncated:
        raise ValueError("only a LowRankFactor can keep the error bounds of a truncated state")
    for rows in state.factor_rows():
        target.add(rows.astype(np.float64, copy=False))


@dataclass(eq=False)
class ScatterMatrix(Scatter):
    """The scatter matrix `X.T @ X` itself.

    float32 rows are multiplied in float32. Their columns' sums of squares are also computed in a more
    accurate way. The difference from the product's diagonal measures the rounding that this data really
    suffers, biased or not, and the error bounds come from it (see `rounding.py`).

    Attributes
    ----------
    total : ndarray of shape (p, p)
        After `flush`, the lower triangle of the matrix, with zeros above it.
    float32_diagonal : ndarray of shape (p,)
        The part of the diagonal that came from float32 rows, summed accurately.
    float32_error : ndarray of shape (p,)
        The same part as the float32 products gave it, less `float32_diagonal`.
    partial : float32 ndarray of shape (p, p), or None
        The products that are not yet in `total`. They fill the upper triangle, which OpenBLAS does faster.
    partial_rows : int
        The number of rows in `partial`.
    careful : bool
        Whether all float32 rows take `add_careful_product`, and not only those that would round alike.
    """

    is_factor: ClassVar[bool] = False
    keeps_rows: ClassVar[bool] = False

    total: Array
    float32_diagonal: Array
    float32_error: Array
    partial: Array | None = None
    partial_rows: int = 0
    careful = False  # no field, as it says how to add rows and is no part of the state

    @classmethod
    def empty(cls, size: int, *, careful: bool = False) -> Self:
        matrix = cls(np.zeros((size, size)), np.zeros(size), np.zeros(size))
        matrix.careful = careful
        return matrix

    @classmethod
    def over(cls, index: Array, *, careful: bool = False) -> Self:
        """Make the empty matrix of these features or samples, with which a pass starts."""
        return cls.empty(len(index), careful=careful)

    @classmethod
    def from_scatter(cls, state: Scatter, size: int) -> Self:
        if isinstance(state, cls):
            return state
        _add_factor(matrix := cls.empty(size), state)
        return matrix

    @property
    def n_rows(self) -> int:
        return len(self.total)

    @property
    def has_float32(self) -> bool:
        return bool(self.float32_diagonal.any())

    def add(self, rows: Array, squares: Array | None = None) -> None:
        if rows.dtype != np.float32:
            add_cross_product(self.total, rows)
            return
        if self.partial is None:
            self.partial = np.zeros(self.total.shape, np.float32)
        squares = column_squares(rows) if squares is None else squares
        self.float32_diagonal += squares
        self.float32_error -= squares
        if has_outliers(rows, squares):
            self.float32_error += add_float64_product(self.total, rows)
            return
        if self.careful or rounds_alike(rows, squares):
            self._move_partial(self.partial)
            self.float32_error += add_careful_product(self.total, rows, self.partial)
            return
        add_cross_product(self.partial, rows, upper=True)
        self.partial_rows += len(rows)
        if self.partial_rows >= _FLOAT32_ROWS:
            self._move_partial(self.partial)

    def _move_partial(self, partial: Array) -> None:
        if self.partial_rows:
            self._add_partial(partial)
            partial.fill(0)
            self.partial_rows = 0

    def _add_partial(self, partial: Array | None) -> None:
        if partial is not None:
            self.total += partial
            self.float32_error += partial.diagonal()

    def flush(self) -> None:
        """Move everything into the lower triangle of `total`, and free the float32 matrix."""
        self._add_partial(self.partial)
        self.partial, self.partial_rows = None, 0
        if not self.has_float32:
            return
        for start in range(0, len(self.total), _TRANSPOSED_ROWS):
            rows = slice(start, start + _TRANSPOSED_ROWS)
            upper = np.triu(self.total[rows, start:], 1)
            self.total[rows, start:] -= upper
            self.total[start:, rows] += upper.T

    def merge(self, other: ScatterMatrix) -> ScatterMatrix:
        merged = ScatterMatrix(
            self.total + other.total,
            self.float32_diagonal + other.float32_diagonal,
            self.float32_error + other.float32_error,
        )
        merged._add_partial(self.partial)
        merged._add_partial(other.partial)
        return merged

    def rescale(self, factor: float) -> None:
        self.flush()
        for part in (self.total, self.float32_diagonal, self.float32_error):
            part *= factor**2

    def select(self, columns: Array) -> ScatterMatrix:
        self.flush()
        lower = self.total[np.ix_(columns, columns)]
        if (np.diff(columns) < 0).any():  # reordering moves some entries above the diagonal
            lower = np.tril(lower + lower.T - np.diag(lower.diagonal()))
        return ScatterMatrix(lower, self.float32_diagonal[columns], self.float32_error[columns])

    def factor_rows(self) -> list[Array]:
        self.flush()
        return RFactor.of_product(self.total).factor_rows()

    def to_dense(self, multiplier: Array) -> Array:
        self.flush()
        return _scale_both_sides(self.total + np.tril(self.total, -1).T, multiplier)

    def cholesky(self) -> RFactor | None:
        """Return the same state as an R factor if that is about as accurate as QR of X; otherwise None."""
        return None if self.has_float32 else RFactor.of_safe_product(self.total.copy())

    def decompose(self, multiplier: Array, precise: bool = False) -> Decomposition:
        self.flush()
        result = symmetric_decomposition(_scale_both_sides(self.total.copy(), multiplier))
        if not (self.float32_diagonal * multiplier**2).any():
            return result
        measured = Float32Rounding.of(self.float32_diagonal, self.float32_error, multiplier)
        return result._replace(
            errors=lambda vectors: result.errors(vectors) + measured.errors(result.values, vectors)
        )


@dataclass(eq=False)
class RFactor(Scatter):
    """The R factor of the QR decomposition of X, so that `R.T @ R == X.T @ X`.

    Rows are added, and factors merged, by the QR decomposition of R stacked on them (tall-skinny QR). A
    tall block that is well conditioned is first replaced by the Cholesky factor of its scatter matrix.

    Attributes
    ----------
    factor : ndarray of shape (p, p)
        R: upper triangular, in Fortran order.
    rounding : float
        The relative error that Cholesky factors have brought to every eigenvalue.
    ill_conditioned : bool
        Whether some rows were too ill-conditioned for a Cholesky factor, as later ones then will be.
    absolute_error : ndarray of shape (p,), or float
        Where the factor began as a scatter matrix, each feature's share of that one's absolute error.
    """

    is_factor: ClassVar[bool] = True
    keeps_rows: ClassVar[bool] = False

    factor: Array
    rounding: float = 0.0
    ill_conditioned: bool = False
    absolute_error: Array | float = 0.0

    def __post_init__(self) -> None:
        self.factor = np.asfortranarray(self.factor)

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(np.zeros((size, size), order="F"))

    @classmethod
    def from_scatter(cls, state: Scatter, size: int) -> Self:
        if isinstance(state, cls):
            return state
        if isinstance(state, ScatterMatrix):
            if state.has_float32:
                raise ValueError("an RFactor cannot keep the error bounds of float32 products")
            return cls.of_product(state.total)
        _add_factor(result := cls.empty(size), state)
        return result

    @classmethod
    def of_product(cls, lower: Array) -> Self:
        """Factor the lower triangle of a scatter matrix of any rank, by pivoted Cholesky of correlations."""
        size, squares = len(lower), lower.diagonal()
        norms = np.sqrt(np.where(squares > 0, squares, 1))
        correlations = lower / norms / norms[:, None]
        factor, pivots, rank, _ = lapack.dpstrf(correlations.T, tol=EPSILON, overwrite_a=1)
        rows = np.triu(factor[:rank])[:, np.argsort(pivots)] * norms
        result = cls.empty(size)
        update_r_factor(result.factor, rows)
        result.absolute_error = symmetric_rounding(size) * squares
        return result

    @classmethod
    def of_safe_product(cls, lower: Array) -> Self | None:
        """Factor the lower triangle of a scatter matrix, which is overwritten; None if ill-conditioned.

        Forming the matrix and its Cholesky factor costs a third of QR. Rounding moves every eigenvalue by
        a share that depends only on the condition of the correlation matrix (Demmel and Veselic, 1992), so
        the bound holds under any later scaling.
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
        """Whether so many rows of `size` features are quicker to add through their scatter matrix."""
        return rows >= max(3 * size, 256)

    @property
    def n_rows(self) -> int:
        return len(self.factor)

    @property
    def has_float32(self) -> bool:
        return False

    def add(self, rows: Array, squares: Array | None = None) -> None:
        rows = rows.astype(np.float64, copy=False)
        if not self.ill_conditioned and self.worth_squaring(*rows.shape):
            product = np.zeros(self.factor.shape)
            add_cross_product(product, rows)
            if (other := self.of_safe_product(product)) is not None:
                update_r_factor(self.factor, other.factor, triangular=True)
                self.rounding = max(self.rounding, other.rounding)
                return
            self.ill_conditioned = True
        update_r_factor(self.factor, rows)

    def copy(self) -> Self:
        return replace(self, factor=self.factor.copy(order="F"))

    def merge(self, other: RFactor) -> RFactor:
        factor = self.factor.copy(order="F")
        update_r_factor(factor, other.factor, triangular=True)
        rounding = max(self.rounding, other.rounding)
        return RFactor(
            factor,
            rounding,
            self.ill_conditioned or other.ill_conditioned,
            self.absolute_error + other.absolute_error,
        )

    def rescale(self, factor: float) -> None:
        self.factor *= factor
        self.absolute_error = self.absolute_error * factor**2

    def select(self, columns: Array) -> RFactor:
        factor = np.zeros((len(columns), len(columns)), order="F")
        update_r_factor(factor, self.factor[:, columns])
        floor = np.broadcast_to(self.absolute_error, len(self.factor))[columns]
        return RFactor(factor, self.rounding, self.ill_conditioned, floor)

    def factor_rows(self) -> list[Array]:
        return [np.array(self.factor, order="C")]  # a copy, since `add` overwrites the factor

    def to_dense(self, multiplier: Array) -> Array:
        return _scale_both_sides(self.factor.T @ self.factor, multiplier)

    def decompose(self, multiplier: Array, precise: bool = False) -> Decomposition:
        scaled = self.factor * multiplier
        result = singular_decomposition(scaled) if precise else symmetric_decomposition(scaled.T @ scaled)
        inherited = self.rounding * result.values + np.sum(self.absolute_error * multiplier**2)
        return result._replace(errors=lambda vectors: result.errors(vectors) + inherited)
