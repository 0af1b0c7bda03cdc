"""The shape and rank that lie behind an eigensystem's eigenvalues."""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.typing import Array


def degrees_of_freedom(system: Eigensystem) -> int:
    return max(1, round(system.n_effective - system.n_regressors))


def sides(system: Eigensystem) -> tuple[int, int]:
    """The shorter and the longer of the degrees of freedom and the varying features."""
    short, long = sorted((degrees_of_freedom(system), system.n_varying))
    return short, long


def shares(system: Eigensystem) -> Array:
    """The known eigenvalues that the shape allows to be non-zero, as fractions of the total."""
    return np.asarray(system.values[: sides(system)[0]] / system.total_variance, float)


def rank(system: Eigensystem) -> int:
    """How many of a complete spectrum's eigenvalues can be told from zero."""
    known = shares(system)
    return int(np.count_nonzero((known > 1e-26) & (system.errors[: len(known)] < 1)))
