"""The fitted transform between stored values and weighted anomalies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.lapack import subtract_product
from streampca.preprocess.design import Design, SampleMetadata
from streampca.preprocess.regression import subtract_row
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """`anomaly = (value - origin - design columns @ coefficients) * multiplier`, for the unmasked features.

    Attributes:
        columns: (p,) the unmasked features, ascending. The other arrays run over these.
        groups_seen: for each climatology group, whether the fit had a sample of it.
        weights: the features' weights, kept only where `standardize` has zeroed a multiplier.
    """

    columns: Array
    design: Design
    origin: Array
    coefficients: Array
    mean: Array
    scale: Array
    multiplier: Array
    groups_seen: Array
    weights: Array | None = None

    def forward(self, values: Array, samples: SampleMetadata, dtype: type[np.floating] = np.float64) -> Array:
        """Weighted anomalies of (rows, p) values, in a new array. Gaps stay NaN."""
        origin = self.origin.astype(dtype)
        coefficients = self.coefficients
        if len(coefficients) and dtype is not np.float64:
            coefficients = coefficients.copy()
            coefficients[0] += self.origin - origin
        anomalies = subtract_row(values, origin)
        subtract_product(anomalies, self.design.columns(samples, len(values)), coefficients)
        anomalies *= self.multiplier.astype(dtype)
        return anomalies

    def divisor(self) -> Array:
        """What undoes the multiplier. A feature that it zeroed comes back with no anomaly."""
        return np.divide(1, self.multiplier, out=np.zeros(len(self.multiplier)), where=self.multiplier > 0)

    def backward(self, anomalies: Array, samples: SampleMetadata) -> Array:
        """Stored values for (rows, p) weighted anomalies, in a new float64 array."""
        values = np.multiply(anomalies, self.divisor(), order="C")
        subtract_product(values, -self.design.columns(samples, len(values)), self.coefficients)
        values += self.origin
        return np.asarray(values)

    def unmask(self, values: Array, n_features: int) -> Array:
        """(..., p) over all features, with NaN where masked."""
        if len(self.columns) == n_features:
            return values
        result = np.full((*values.shape[:-1], n_features), np.nan, values.dtype)
        result[..., self.columns] = values
        return result
