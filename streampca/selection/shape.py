"""What the rules need to know of a spectrum, and what to do where too little of it is known."""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Array, Eigensystem
from streampca.errors import InputError


class MoreModesNeeded(InputError):
    """A rule's answer depends on eigenvalues that a truncated solver has not found."""


def more_modes_needed(system: Eigensystem) -> MoreModesNeeded:
    return MoreModesNeeded(
        f"this rule needs more than the {len(system.values)} eigenvalues that are known: "
        "fit with a larger n_components, or with the rule's name as n_components"
    )


def degrees_of_freedom(system: Eigensystem) -> int:
    return max(1, round(system.n_effective - system.n_regressors))


def sides(system: Eigensystem) -> tuple[int, int]:
    """The shorter and the longer of the degrees of freedom and the varying features."""
    short, long = sorted((degrees_of_freedom(system), system.n_varying))
    return short, long


def shares(system: Eigensystem) -> Array:
    """The known eigenvalues that the shape allows to be non-zero, as fractions of the total."""
    return system.values[: sides(system)[0]].astype(float) / system.total_variance


def rank(system: Eigensystem) -> int:
    """How many of a complete spectrum's eigenvalues can be told from zero."""
    known = shares(system)
    return int(np.count_nonzero((known > 1e-26) & (system.errors[: len(known)] < 1)))


def leading_run(system: Eigensystem, passed: Array) -> int:
    """The number of modes before the first that fails a test."""
    if not passed.all():
        return int(np.argmin(passed))
    if not system.complete and len(passed) < sides(system)[0]:
        raise more_modes_needed(system)
    return len(passed)
