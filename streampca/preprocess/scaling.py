"""From each feature's spread to the multiplier that standardises and weights it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from streampca.errors import InputError
from streampca.preprocess.regression import Regression, column_squares
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Scaling:
    """What is known of the features before any is read.

    Attributes:
        weights: (all features,) multipliers of the anomalies, or None.
        ends: the column after each variable's last.
        epsilons: each variable's stored precision.
    """

    standardize: bool | Literal["variable"]
    weights: Array | None
    ends: Array
    epsilons: Array

    def weights_of(self, columns: Array) -> Array:
        if self.weights is None:
            return np.ones(len(columns))
        weights = self.weights[columns]
        if np.isnan(weights).any():
            raise InputError("`weights` is NaN for features that have data: give each of them a weight")
        return np.asarray(weights)

    def factors(
        self, columns: Array, regression: Regression, variance: Array, count: float
    ) -> tuple[Array, Array]:
        """Each feature's scale, and its multiplier: weight over scale, or zero if it cannot be scaled."""
        weights = self.weights_of(columns)
        if not self.standardize:
            return np.ones(len(columns)), weights
        variable = np.searchsorted(self.ends, columns, side="right")
        size = np.abs(regression.origin) + np.sqrt(column_squares(regression.data) / count)
        last_place = np.ldexp(self.epsilons[variable], np.frexp(size)[1] - 1) * (size > 0)
        varying = variance > last_place**2
        if self.standardize == "variable":
            varying = np.bincount(variable, varying * weights)[variable] > 0
            variance = np.bincount(variable, variance * weights**2)[variable]
        scale = np.sqrt(np.where(varying, variance, 1))
        return scale, varying * weights / scale
