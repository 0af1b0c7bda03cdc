"""Anomalies from a base period or from a given climatology, derived from the regression of all samples.

A fit accumulates the residuals X of one least-squares fit, whose design has the orthonormal basis Q. Any
other baseline in the span of that design leaves anomalies that, once centred, are `X + Q @ E` for a few
*extra rows* E. As X is orthogonal to Q, their scatter matrix is `X.T @ X + E.T @ E`. So such a baseline costs
no pass, and states merge as they would without it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampca.linalg.blas import subtract_product
from streampca.preprocess.design import Design
from streampca.preprocess.regression import Regression, pseudo_inverse
from streampca.typing import Array

_UNDETERMINED = 1e-6  # of a column of the design: a part this large is not rounding
_MOST_EXTRAPOLATION = 30  # times its size in the base period that a harmonic may have over all the samples


class Baseline(NamedTuple):
    """What is subtracted from p features to give their anomalies.

    Attributes
    ----------
    coefficients : ndarray of shape (q, p)
        Of the design, relative to the regression's origin.
    offset : ndarray of shape (p,)
        The mean of the anomalies over all the samples.
    rows : ndarray of shape (rank, p)
        E: the centred anomalies along the basis of the design.
    """

    coefficients: Array
    offset: Array
    rows: Array


@dataclass(frozen=True, eq=False)
class BaselineMap:
    """The map from a regression to its `Baseline`. It depends only on the samples, and serves any features.

    Attributes
    ----------
    design : Design
        That of the regression's columns.
    inverse : ndarray
        Gives the coefficients that come from all the samples: all of them, or with a given climatology
        those of a constant and the trend.
    base_inverse : ndarray or None
        Gives those of mean, climatology and harmonics from the base period, once it has samples.
    """

    design: Design
    inverse: Array
    base_inverse: Array | None = None

    @classmethod
    def of(cls, design: Design, fit: Regression) -> BaselineMap:
        """Make the map for a design with a base period, or else for a given climatology."""
        design, cycle = fit.centred or design, design.cycle_width
        if not design.has_base:
            return cls(design, pseudo_inverse(fit.design[:, np.r_[0, cycle : design.width]], full_rank=False))
        base = None if fit.base is None else pseudo_inverse(fit.base.design[:, :cycle], full_rank=False)
        return cls(design, pseudo_inverse(fit.design), base)

    def apply(self, fit: Regression, given: Array | None) -> Baseline:
        """Return the baseline of the base period, or of the (groups, p) climatology that is `given`."""
        coefficients = self._from_base(fit) if given is None else self._from_given(fit, given)
        rows = fit.data.copy()
        subtract_product(rows, fit.design, coefficients)
        offset = fit.average(rows)
        subtract_product(rows, fit.design[:, :1], offset[None])
        return Baseline(coefficients, offset, rows)

    def _from_base(self, fit: Regression) -> Array:
        """Keep the joint fit's trend, and fit all the rest again to the detrended base period."""
        coefficients = self.inverse @ fit.data
        if (base := fit.base) is not None and self.base_inverse is not None:
            rows = base.design @ base.centred.conversion_to(self.design) if base.centred else base.design
            left = base.data + rows[:, :1] * (base.origin - fit.origin)
            subtract_product(left, rows, coefficients)
            subtract_product(coefficients[: self.design.cycle_width], -self.base_inverse, left)
        return np.asarray(coefficients)

    def _from_given(self, fit: Regression, given: Array) -> Array:
        """Fit any trend to the anomalies from `given`. It averages zero, so that they keep their mean."""
        cycle, coefficients = self.design.cycle_width, np.zeros((self.design.width, len(fit.origin)))
        np.subtract(given, fit.origin, out=coefficients[cycle - len(given) : cycle])
        slopes = self.inverse[1:] @ fit.data - self.inverse[1:] @ fit.design @ coefficients
        coefficients[cycle:] = slopes
        coefficients[0] -= fit.average(fit.design[:, cycle:]) @ slopes
        return coefficients

    def is_determined(self, fit: Regression) -> bool:
        """Return whether the base period has every group that occurs, and enough of a year for harmonics."""
        if fit.base is None or self.base_inverse is None:
            return not self.design.has_base
        whole, base = (part.design[:, : self.design.cycle_width] for part in (fit, fit.base))
        spread = whole @ self.base_inverse
        missed = np.linalg.norm(spread @ base - whole, axis=0) > _UNDETERMINED * np.linalg.norm(whole, axis=0)
        if missed.any() or not self.design.harmonics:
            return not missed.any()
        share = np.linalg.norm(base[:, 0]) / np.linalg.norm(whole[:, 0])
        return bool(share * np.linalg.norm(spread, 2) <= _MOST_EXTRAPOLATION)
