"""The shape and rank of the data matrix behind an eigensystem."""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.linalg.eigen import ZERO_SHARE
from streampca.typing import Array


def degrees_of_freedom(system: Eigensystem) -> int:
    """The effective number of samples, less those spent on the mean, climatology and trend."""
    return max(1, round(system.n_effective - system.n_regressors))


def sorted_shape(system: Eigensystem) -> tuple[int, int]:
    """The degrees of freedom and the number of varying features, the smaller first."""
    short, long = sorted((degrees_of_freedom(system), system.n_varying))
    return short, long


def variance_ratios(system: Eigensystem) -> Array:
    """The known eigenvalues that the shape allows to be non-zero, as fractions of the total."""
    return np.asarray(system.values[: sorted_shape(system)[0]] / system.total_variance, float)


def numerical_rank(system: Eigensystem) -> int:
    """The number of eigenvalues of a complete spectrum that can be told from zero."""
    known = variance_ratios(system)
    return int(np.count_nonzero((known > ZERO_SHARE) & (system.errors[: len(known)] < 1)))
