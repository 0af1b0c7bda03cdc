"""Removing mean, climatology and trend as one least-squares fit that merges across blocks.

An orthogonal transform turns the rows `[design | data]` of a block into a few rows that carry all of
the design, and residuals that carry none. Two blocks merge by doing the same to their few rows, which
for the column of ones is the pairwise formula of Chan, Golub and LeVeque.

Far from their origin, powers of time are nearly dependent and lose their digits. So each block measures
time from its own middle, and each merge from the middle of all its parts.

The samples of a base period also have a regression of their own, which goes along with that of all samples.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import hypot, sqrt
from typing import Any, Literal, NamedTuple

import numpy as np

from streampca.errors import InputError
from streampca.linalg.blas import subtract_product
from streampca.linalg.eigen import svd
from streampca.preprocess.design import Design, SampleMetadata
from streampca.typing import Array

_RANK_TOLERANCE = 1e-11
_ROUNDING = 16 * float(np.finfo(np.float64).eps)  # of the fitted terms, which may cancel each other
FLOAT32_RANGE = (1e-28, 1e32)  # sums of squares that float32 holds, with room to add more
FLOAT32_CANCELLATION = 1e3  # float32 may remove this many times the variance that it leaves
_FLOAT32_TERMS = 32  # float32 sums this short have no bias that matters
_UFUNC_BUFFER = 8192  # values in the buffer of a NumPy ufunc


class Basis(NamedTuple):
    """An orthonormal basis of a design matrix: ``design = vectors @ rows``, with as many rows as its rank.

    Where there is a trend, `centred` is the `Design` that gave the matrix. `base` is the basis of the same
    matrix with zeros for the samples outside the base period, if there are any inside it.
    """

    vectors: Array
    rows: Array
    centred: Design | None = None
    base: Basis | None = None

    @classmethod
    def of(cls, design: Array, centred: Design | None = None) -> Basis:
        """Factor a design matrix, which may lack full rank."""
        if design.shape[1] == 1 and (norm := sqrt(np.vdot(design, design))):
            return cls(design / norm, np.array([[norm]]))
        norms = np.sqrt(np.einsum("ij,ij->j", design, design))
        used = norms > 0
        vectors = design[:, used] / norms[used]
        if vectors.shape[1] > 1:
            vectors, singular, _ = svd(vectors)
            vectors = vectors[:, singular > _RANK_TOLERANCE * singular[0]]
        return cls(vectors, vectors.T @ design, centred)


@dataclass(frozen=True, eq=False)
class Regression:
    """A least-squares fit of p features to q regressors, reduced to ``design @ coefficients = data``.

    Attributes
    ----------
    origin : ndarray of shape (p,)
        A point near the mean. `data` is relative to it, so that a large mean costs no digits.
    design : ndarray of shape (rank, q)
    data : ndarray of shape (rank, p)
    centred : Design or None
        Where there is a trend, the design that the columns and the coefficients belong to.
    base : Regression or None
        The fit to the samples of the base period alone, once there are some.
    """

    origin: Array
    design: Array
    data: Array
    centred: Design | None = None
    base: Regression | None = None

    def coefficients(self) -> Array:
        """Return the (q, p) coefficients, relative to `origin`."""
        if not self.design.size:
            return np.zeros((self.design.shape[1], len(self.origin)))
        if self.design.shape == (1, 1):
            return np.asarray(self.data / self.design.item())
        return np.asarray(pseudo_inverse(self.design) @ self.data)

    def mean(self) -> Array:
        """Return each feature's weighted mean, or zero if the data is not centred."""
        if not self.design.size:
            return self.origin
        if self.design.shape == (1, 1):
            return np.asarray(self.origin + self.data[0] / self.design.item())
        return np.asarray(self.origin + self.average(self.data))

    def average(self, rows: Array) -> Array:
        """Return the weighted mean over the samples of what has these coordinates in the design's basis."""
        ones = self.design[:, 0]
        direction = ones / np.abs(ones).max()  # the squares of long-forgotten samples underflow
        return np.asarray(direction @ rows / (direction @ ones))

    def select(self, columns: Array) -> Regression:
        """Return the fit of these features alone."""
        base = self.base and self.base.select(columns)
        return Regression(self.origin[columns], self.design, self.data[:, columns], self.centred, base)

    def with_members(self, old: Design, new: Design, members: Array) -> Regression:
        """Return the same fit in a design with more members, in which the `old` ones have these numbers."""
        design = np.zeros((len(self.design), new.width))
        np.add.at(design.T, old.columns_in(new, members), self.design.T)
        centred = self.centred and self.centred.with_members(new.n_members)
        base = self.base and self.base.with_members(old, new, members)
        return Regression(self.origin, design, self.data, centred, base)

    def scaled(self, factor: float) -> Regression:
        """Return the fit with every sample's weight multiplied by the square of `factor`."""
        base = self.base and self.base.scaled(factor)
        return Regression(self.origin, self.design * factor, self.data * factor, self.centred, base)

    def rounding(self, multiplier: Array) -> float:
        """Bound how far rounding in the fit moves a singular value of the residuals times `multiplier`."""
        terms = np.linalg.norm(self.design, axis=0)[:, None] * self.coefficients() * multiplier
        return _ROUNDING * float(np.linalg.norm(terms))

    @staticmethod
    def combine(parts: Sequence[Regression]) -> tuple[Regression, Array]:
        """Return the joint fit, and the residual rows that joining adds: one for each degree of freedom."""
        origin = parts[0].origin
        if len(parts) == 1 or not parts[0].design.size:
            return parts[0], np.empty((0, len(origin)))
        bases = [part.base for part in parts if part.base is not None]
        base = Regression._joined(bases)[0] if len(bases) > 1 else bases[0] if bases else None
        joint, residuals, basis = Regression._joined(parts)
        return replace(joint, base=base), independent_rows(residuals, basis)

    def with_sample(self, values: Array, weight: float) -> tuple[Regression, Array]:
        """Do as `combine` does for a fit of the mean alone and one more sample, by Welford's formula."""
        ours, theirs = self.design.item(), sqrt(weight)
        root, offset = hypot(ours, theirs), self.data / ours
        change = values - self.origin - offset
        offset += change * (theirs / root) ** 2
        mean = self.origin + offset[0]
        joint = Regression(mean, np.array([[root]]), (offset - (mean - self.origin)) * root)
        return joint, change * (ours * (theirs / root))

    @staticmethod
    def _joined(parts: Sequence[Regression]) -> tuple[Regression, Array, Basis]:
        """Regress the parts' stacked rows. Return the fit, its residuals and its basis."""
        origin = parts[0].origin
        data = np.concatenate([part.data + part.design[:, :1] * (part.origin - origin) for part in parts])
        basis = Basis.of(*_stacked_design(parts))
        fitted = _remove(data, basis)
        return Regression(origin, basis.rows, fitted, basis.centred)._about_mean(), data, basis

    def _about_mean(self) -> Regression:
        """Move the origin to the mean. That of a one-row block is a sample, which a model must not keep."""
        mean = self.mean()
        data = self.data - self.design[:, :1] * (mean - self.origin)
        return Regression(mean, self.design, data, self.centred)


def pseudo_inverse(design: Array, *, full_rank: bool = True) -> Array:
    """Return the matrix that takes data to its least-squares coefficients, whatever the columns' sizes.

    Without `full_rank` the rows may depend on each other, as they do once some columns are left out.
    """
    norms = np.linalg.norm(design, axis=0)
    used = np.flatnonzero(norms)
    inverse = np.zeros(design.shape[::-1])
    scaled = np.linalg.pinv(design[:, used] / norms[used], 1e-15 if full_rank else _RANK_TOLERANCE)
    inverse[used] = scaled / norms[used, None]
    return inverse


def independent_rows(residuals: Array, basis: Basis) -> Array:
    """Return rows with the residuals' cross-product, fewer by the rank of the basis that was removed.

    A block Householder reflection maps the basis onto the first rows, which leaves those zero.
    """
    rank = len(basis.rows)
    top, rest = basis.vectors[:rank], residuals[rank:].copy()
    if rank == 1:
        inverse = 1 / (top + np.copysign(1, top))
    else:
        left, cosines, right = svd(top)
        inverse = (right.T / (1 + cosines)) @ left.T
    subtract_product(rest, basis.vectors[rank:] @ inverse, residuals[:rank])
    return rest


def _stacked_design(parts: Sequence[Regression]) -> tuple[Array, Design | None]:
    """Stack the parts' design rows, with any trend measured from the middle of them all."""
    if not (designs := [part.centred for part in parts if part.centred is not None]):
        return np.concatenate([part.design for part in parts]), None
    origins, units = np.array([(design.origin, design.unit) for design in designs]).T
    weights = np.array([part.design[:, 0] @ part.design[:, 0] for part in parts])
    joint = designs[0].centred(origins, weights, units)
    rows = [part.design @ design.conversion_to(joint) for part, design in zip(parts, designs, strict=True)]
    return np.concatenate(rows), joint


class Residuals(NamedTuple):
    """The residuals of a block, their columns' sums of squares, and the fit that left them."""

    values: Array
    squares: Array
    regression: Regression


def column_squares(values: Array) -> Array:
    """Return each column's sum of squares, in float64."""
    whole = len(values) // _FLOAT32_TERMS * _FLOAT32_TERMS if values.dtype == np.float32 else 0
    squares = np.einsum("ij,ij->j", values[whole:], values[whole:]).astype(np.float64, copy=False)
    if whole:
        runs = values[:whole].reshape(_FLOAT32_TERMS, whole // _FLOAT32_TERMS, values.shape[1])
        squares += np.einsum("ijk,ijk->jk", runs, runs).sum(axis=0, dtype=np.float64)
    return np.asarray(squares)


def weighted_basis(design: Design, samples: SampleMetadata, count: int) -> Basis:
    """Return the basis of the design matrix of `count` samples, times the square roots of their weights."""
    weights, centred = samples.weights, None
    if design.degree and samples.times is not None:
        design = centred = design.centred(samples.times, np.ones(count) if weights is None else weights)
    columns = design.columns(samples, count)
    if weights is not None:
        columns *= np.sqrt(weights)[:, None]
    basis, inside = Basis.of(columns, centred), samples.in_base
    if inside is None or not inside.any():
        return basis
    return basis._replace(base=basis if inside.all() else Basis.of(columns * inside[:, None], centred))


def regress(values: Array, basis: Basis, weights: Array | None, *, float32: bool) -> Residuals:
    """Fit finite `values` to a basis. The residuals, times the root weights, are a new contiguous array.

    With `float32` they have that dtype, unless they leave its range or it would lose digits that matter.
    """
    with np.errstate(all="ignore"):
        if float32:
            result = _regress(values, basis, weights, np.float32)
            if _float32_suffices(result):
                return result
        result = _regress(values, basis, weights, np.float64)
    # A block that is nearly forgotten has small squares whatever its units.
    check_range(result.squares, 1 if weights is None else min(weights.max(), 1), result.values.any)
    return result


def check_range(squares: Array, weight: float, varies: Callable[[], Any]) -> None:
    """Refuse residuals with sums of squares that leave no room for their products, unless none `varies`."""
    largest = np.maximum.reduce(squares, initial=0)
    if not largest < 1e150 or (largest < 1e-150 * weight and varies()):
        raise InputError("the values vary by more than 1e70 or less than 1e-70: change their units")


def _regress(values: Array, basis: Basis, weights: Array | None, dtype: type[np.floating]) -> Residuals:
    origin = np.zeros(values.shape[1], dtype)
    if basis.rows.size:
        # Measured from the first row, so that a constant column becomes exactly zero.
        first = values[0].astype(np.promote_types(values.dtype, dtype))
        some = values[:: len(values) // 8 + 1] - first
        origin = first + np.add.reduce(some) / len(some)
    residuals = subtract_row(values, origin, out=np.empty_like(values, dtype))
    if weights is not None:
        residuals *= np.sqrt(weights).astype(dtype)[:, None]
    fitted = _remove(residuals, basis)
    regression = Regression(origin.astype(np.float64), basis.rows, fitted, basis.centred)
    if (base := basis.base) is not None:
        if base.vectors is not basis.vectors:  # the values are their fit plus their residuals
            left = _inner_products(base.vectors.astype(dtype, copy=False), residuals)
            fitted = base.vectors.T @ basis.vectors @ fitted + left
        regression = replace(regression, base=replace(regression, design=base.rows, data=fitted))
    return Residuals(residuals, column_squares(residuals), regression)


def subtract_row(
    values: Array, row: Array, order: Literal["C", "K"] = "C", out: Array | None = None
) -> Array:
    """Return ``values - row``, in `out` or in a new array with the row's dtype and this memory order."""
    result = np.empty_like(values, row.dtype, order) if out is None else out
    whole, count = 0, -(-_UFUNC_BUFFER // max(len(row), 1))
    # NumPy broadcasts a short row slowly, so `count` rows at a time are treated as one.
    if count > 1 and len(values) > 8 * count and values.flags.c_contiguous and result.flags.c_contiguous:
        whole, width = len(values) // count * count, count * len(row)
        rows = row[None].repeat(count, axis=0).ravel()
        np.subtract(values[:whole].reshape(-1, width), rows, out=result[:whole].reshape(-1, width))
    np.subtract(values[whole:], row, out=result[whole:], casting="same_kind")
    return result


def regress_again(residuals: Array, basis: Basis, fit: Regression) -> Residuals:
    """Remove in place what the rounding of a float32 `fit` has left in its float64 residuals."""
    data = fit.data + _remove(residuals, basis)
    return Residuals(residuals, column_squares(residuals), replace(fit, data=data))


def _remove(values: Array, basis: Basis) -> Array:
    """Subtract in place the projection on the basis, and return its coordinates."""
    vectors = basis.vectors.astype(values.dtype, copy=False)
    fitted = _inner_products(vectors, values)
    subtract_product(values, vectors, fitted)
    return fitted


def _inner_products(vectors: Array, values: Array) -> Array:
    """Return ``vectors.T @ values`` in float64. A long float32 sum of repeated values would be biased."""
    rank, width = vectors.shape[1], values.shape[1]
    run = _FLOAT32_TERMS * max(rank // 2, 1)  # which keeps the runs' sums small beside the values
    count = len(values) // run if values.dtype == np.float32 else 0
    whole = count * run
    products = (vectors[whole:].T @ values[whole:]).astype(np.float64, copy=False)
    if count:
        sums = vectors[:whole].reshape(count, run, rank).mT @ values[:whole].reshape(count, run, width)
        products += sums.sum(axis=0, dtype=np.float64)
    return np.asarray(products)


def _float32_suffices(result: Residuals) -> bool:
    """Tell whether float32 holds the residuals, and climatology and trend have not cancelled their digits."""
    low, high = FLOAT32_RANGE
    squares, fitted = result.squares, result.regression.data
    if not squares.max(initial=0) < high:
        return False
    if (tiny := squares < low).any() and result.values[:, tiny].any():
        return False
    return len(fitted) < 2 or bool((column_squares(fitted) <= FLOAT32_CANCELLATION * squares).all())
