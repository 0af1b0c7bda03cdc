"""Kernels, and scores as sums of kernel values against landmarks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.errors import InputError
from streampca.typing import Array

KERNELS = ("linear", "rbf", "poly", "cosine")


def _squares(rows: Array) -> Array:
    return np.asarray(np.vecdot(rows, rows))


def _inverse_lengths(rows: Array) -> Array:
    lengths = np.sqrt(_squares(rows))
    return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)


def median_gamma(rows: Array) -> float:
    """1 / (2 h**2), where h is the median distance between rows that differ."""
    rows = rows - rows.mean(axis=0)
    squares = _squares(rows)
    distances = rows @ rows.T
    distances *= -2
    distances += squares
    distances += squares[:, None]
    distances = distances[np.tri(len(rows), k=-1, dtype=bool) & (distances > 1e-12 * squares)]
    return float(0.5 / np.median(np.sqrt(distances)) ** 2) if len(distances) else 1.0


@dataclass(frozen=True)
class Kernel:
    """`x.y`, `exp(-gamma |x - y|**2)`, `(gamma x.y + coef0)**degree`, or the cosine of the angle."""

    name: str
    gamma: float
    degree: int
    coef0: float

    def between(self, rows: Array, landmarks: Array, terms: Array) -> Array:
        """(rows, landmarks) values, in their dtype. `terms` are `self.terms(landmarks)`."""
        if self.name == "rbf":
            values = (rows * (2 * self.gamma)) @ landmarks.T
            values -= terms
            values -= self.terms(rows)[:, None]
            return np.asarray(np.exp(values, out=values))
        if self.name == "cosine":
            values = (rows * self.terms(rows)[:, None]) @ landmarks.T
            values *= terms
            return np.asarray(values)
        return self._of_products(rows @ landmarks.T)

    def terms(self, rows: Array) -> Array:
        """What the kernel needs of each row besides inner products."""
        return _inverse_lengths(rows) if self.name == "cosine" else self.gamma * _squares(rows)

    def diagonal(self, rows: Array) -> Array:
        """Each row's value against itself."""
        if self.name == "rbf":
            return np.ones(len(rows))
        return np.sign(_squares(rows)) if self.name == "cosine" else self._of_products(_squares(rows))

    def _of_products(self, products: Array) -> Array:
        if self.name == "linear":
            return products
        products *= self.gamma
        products += self.coef0
        if not np.abs(products).max(initial=0) < 1e100 ** (1 / self.degree):
            raise InputError("the polynomial kernel overflows: lower `gamma` or `degree`, or standardize")
        values = products.copy()
        for bit in bin(self.degree)[3:]:  # many times quicker than `power`
            values *= values
            if bit == "1":
                values *= products
        return values


@dataclass(frozen=True, eq=False)
class Expansion:
    """`scores = kernel(rows, landmarks) @ coefficients - offsets`, where the offsets do the centring."""

    kernel: Kernel
    landmarks: Array
    terms: Array
    coefficients: Array
    offsets: Array

    def scores(self, rows: Array) -> Array:
        values = self.kernel.between(rows, self.landmarks, self.terms)
        return np.asarray(values @ self.coefficients - self.offsets)
