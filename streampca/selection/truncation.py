"""What a rule does where too little of the spectrum is known."""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.spectra import sides
from streampca.typing import Array


class MoreModesNeeded(InputError):
    """A rule's answer depends on eigenvalues that a truncated solver has not found."""


def more_modes_needed(system: Eigensystem) -> MoreModesNeeded:
    return MoreModesNeeded(
        f"this rule needs more than the {len(system.values)} eigenvalues that are known: "
        "fit with a larger n_components, or with the rule's name as n_components"
    )


def leading_run(system: Eigensystem, passed: Array) -> int:
    """The number of modes before the first that fails a test."""
    if not passed.all():
        return int(np.argmin(passed))
    if not system.complete and len(passed) < sides(system)[0]:
        raise more_modes_needed(system)
    return len(passed)
