"""Removing mean, climatology and trend as one least-squares fit that merges across blocks.

An orthogonal transform turns the rows `[design | data]` of a block into a few rows that carry all of
the design, and residuals that carry none. Two blocks merge by doing the same to their few rows, which
for the column of ones is the pairwise formula of Chan, Golub and LeVeque.

Far from their origin, powers of time are nearly dependent and lose their digits. So each block measures
time from its own middle, and each merge from the middle of all its parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt
from typing import Literal, NamedTuple

import numpy as np

from streampca.errors import InputError
from streampca.lapack import subtract_product, svd
from streampca.preprocess.design import Design, SampleMetadata
from streampca.typing import Array

_RANK_TOLERANCE = 1e-11
_ROUNDING = 16 * float(np.finfo(np.float64).eps)  # of the fitted terms, which may cancel each other
SINGLE_RANGE = (1e-28, 1e32)  # sums of squares that float32 holds, with room to add more
SINGLE_CANCELLATION = 1e3  # float32 may remove this many times the variance that it leaves
_RUN = 32  # float32 sums this short have no bias that matters
_BUFFERED = 8192  # values in the buffer of a NumPy operation


class Basis(NamedTuple):
    """`design = vectors @ rows`, with orthonormal `vectors` and as many rows as its rank.

    Where there is a trend, `centred` is the `Design` that gave these columns.
    """

    vectors: Array
    rows: Array
    centred: Design | None = None

    @classmethod
    def of(cls, design: Array, centred: Design | None = None) -> Basis:
        if design.shape[1] == 1 and (norm := sqrt(np.vdot(design, design))):
            return cls(design / norm, np.array([[norm]]))
        norms = np.sqrt(np.einsum("ij,ij->j", design, design))
        used = norms > 0
        vectors = design[:, used] / norms[used]
        if vectors.shape[1] > 1:
            vectors, strengths, _ = svd(vectors)
            vectors = vectors[:, strengths > _RANK_TOLERANCE * strengths[0]]
        return cls(vectors, vectors.T @ design, centred)


@dataclass(frozen=True, eq=False)
class Regression:
    """The rows that carry the design. `data` is relative to `origin`, so a large mean costs no digits.

    Where there is a trend, `centred` is the `Design` that the columns and the coefficients belong to.
    """

    origin: Array
    design: Array
    data: Array
    centred: Design | None = None

    def coefficients(self) -> Array:
        """(design width, p), relative to `origin`."""
        if not self.design.size:
            return np.zeros((self.design.shape[1], len(self.origin)))
        if self.design.shape == (1, 1):
            return np.asarray(self.data / self.design.item())
        norms = np.linalg.norm(self.design, axis=0)
        norms[norms == 0] = 1
        return np.asarray((np.linalg.pinv(self.design / norms) / norms[:, None]) @ self.data)

    def mean(self) -> Array:
        if not self.design.size:
            return self.origin
        if self.design.shape == (1, 1):
            return np.asarray(self.origin + self.data[0] / self.design.item())
        ones = self.design[:, 0]
        direction = ones / np.abs(ones).max()  # the squares of long-forgotten samples underflow
        return np.asarray(self.origin + direction @ self.data / (direction @ ones))

    def select(self, columns: Array) -> Regression:
        return Regression(self.origin[columns], self.design, self.data[:, columns], self.centred)

    def scaled(self, factor: float) -> Regression:
        return Regression(self.origin, self.design * factor, self.data * factor, self.centred)

    def rounding(self, multiplier: Array) -> float:
        """How far rounding in the fit may move a singular value of the residuals times `multiplier`."""
        terms = np.linalg.norm(self.design, axis=0)[:, None] * self.coefficients() * multiplier
        return _ROUNDING * float(np.linalg.norm(terms))

    @staticmethod
    def combine(parts: Sequence[Regression]) -> tuple[Regression, Array]:
        """The joint fit, and the residual rows that joining adds: one for each degree of freedom."""
        origin = parts[0].origin
        if len(parts) == 1 or not parts[0].design.size:
            return parts[0], np.empty((0, len(origin)))
        data = np.concatenate([part.data + part.design[:, :1] * (part.origin - origin) for part in parts])
        basis = Basis.of(*_stacked_design(parts))
        fitted = _remove(data, basis)
        return Regression(origin, basis.rows, fitted, basis.centred)._about_mean(), independent_rows(
            data, basis
        )

    def _about_mean(self) -> Regression:
        """The origin of a block of one sample is that sample, which a model must not keep."""
        mean = self.mean()
        data = self.data - self.design[:, :1] * (mean - self.origin)
        return Regression(mean, self.design, data, self.centred)


def independent_rows(residuals: Array, basis: Basis) -> Array:
    """Rows with the same cross-product, fewer by the rank of the basis that they are orthogonal to.

    A block Householder reflection turns the basis onto the first rows, which leaves those zero.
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
    """The parts' design rows, with any trend measured from the middle of them all."""
    if not (own := [part.centred for part in parts if part.centred is not None]):
        return np.concatenate([part.design for part in parts]), None
    origins, units = np.array([(each.origin, each.unit) for each in own]).T
    weights = np.array([part.design[:, 0] @ part.design[:, 0] for part in parts])
    joint = own[0].centred(origins, weights, units)
    rows = [part.design @ each.conversion_to(joint) for part, each in zip(parts, own, strict=True)]
    return np.concatenate(rows), joint


class Residuals(NamedTuple):
    values: Array
    squares: Array
    regression: Regression


def column_squares(values: Array) -> Array:
    """Each column's sum of squares, in float64."""
    whole = len(values) // _RUN * _RUN if values.dtype == np.float32 else 0
    squares = np.einsum("ij,ij->j", values[whole:], values[whole:]).astype(np.float64, copy=False)
    if whole:
        runs = values[:whole].reshape(_RUN, whole // _RUN, values.shape[1])
        squares += np.einsum("ijk,ijk->jk", runs, runs).sum(axis=0, dtype=np.float64)
    return np.asarray(squares)


def weighted_basis(design: Design, samples: SampleMetadata, count: int) -> Basis:
    """For the design's columns over `count` samples, times their root weights."""
    weights, centred = samples.weights, None
    if design.degree and samples.times is not None:
        design = centred = design.centred(samples.times, np.ones(count) if weights is None else weights)
    columns = design.columns(samples, count)
    return Basis.of(columns if weights is None else columns * np.sqrt(weights)[:, None], centred)


def regress(values: Array, basis: Basis, weights: Array | None, *, float32: bool) -> Residuals:
    """Residuals of finite `values`, times root weights, in a new contiguous array.

    Args:
        single: allows float32, which is used where the residuals fit it and it loses nothing that matters.
    """
    with np.errstate(all="ignore"):
        if float32:
            result = _regress(values, basis, weights, np.float32)
            if _single_suffices(result):
                return result
        result = _regress(values, basis, weights, np.float64)
    largest = np.maximum.reduce(result.squares, initial=0)
    # A block that is nearly forgotten has small squares whatever its units.
    least = 1e-150 if weights is None else 1e-150 * min(weights.max(), 1)
    if not largest < 1e150 or (largest < least and result.values.any()):
        raise InputError("the values vary by more than 1e70 or less than 1e-70: change their units")
    return result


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
    regression = Regression(
        origin.astype(np.float64), basis.rows, fitted.astype(np.float64, copy=False), basis.centred
    )
    return Residuals(residuals, column_squares(residuals), regression)


def subtract_row(
    values: Array, row: Array, order: Literal["C", "K"] = "C", out: Array | None = None
) -> Array:
    """`values - row`, by default in a new array of the row's dtype. "K" spares columns a slow transpose."""
    result = np.empty_like(values, row.dtype, order) if out is None else out
    whole, count = 0, -(-_BUFFERED // max(len(row), 1))
    # NumPy copies short rows through a buffer, so they are taken several at a time.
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
    vectors = basis.vectors.astype(values.dtype, copy=False)
    fitted = np.asarray(vectors.T @ values)
    subtract_product(values, vectors, fitted)
    return fitted


def _single_suffices(result: Residuals) -> bool:
    low, high = SINGLE_RANGE
    squares, fitted = result.squares, result.regression.data
    if not squares.max(initial=0) < high:
        return False
    if (tiny := squares < low).any() and result.values[:, tiny].any():
        return False
    return len(fitted) < 2 or bool((column_squares(fitted) <= SINGLE_CANCELLATION * squares).all())
