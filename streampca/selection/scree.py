"""Rules of thumb that read the scree curve."""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.selection.truncation import leading_run, more_modes_needed
from streampca.spectra import shares, sides

_ROUNDING = 1e-12


def cumulative(system: Eigensystem, *, threshold: float = 0.9) -> int:
    """The fewest modes that explain `threshold` of the variance."""
    if not 0 < threshold <= 1:
        raise InputError(f"threshold is a fraction of the variance, above 0 and at most 1, not {threshold}")
    reached = np.cumsum(system.values) / system.total_variance >= threshold - _ROUNDING
    if reached.any():
        return int(np.argmax(reached)) + 1
    if not system.complete:
        raise more_modes_needed(system)
    return int(np.count_nonzero(system.values))


def kaiser(system: Eigensystem) -> int:
    """The modes above the mean eigenvalue."""
    if not system.standardized:
        raise InputError(
            "Kaiser's rule compares a mode with one variable, which needs variables of equal variance: "
            "fit with standardize=True, or use the rule 'parallel'"
        )
    mean = system.total_variance / system.n_varying * (1 + _ROUNDING)
    above = system.values > mean
    return int(above.sum()) if system.tail_sum <= mean else leading_run(system, above)


def broken_stick(system: Eigensystem) -> int:
    """The leading modes whose share beats that of the matching piece of a stick broken at random."""
    known, count = shares(system), sides(system)[0]
    pieces = np.cumsum(1 / np.arange(count, 0, -1))[::-1] / count
    return leading_run(system, known > pieces[: len(known)])


def elbow(system: Eigensystem) -> int:
    """The modes before the point of the scree curve that lies furthest below its chord."""
    known, count = shares(system), sides(system)[0]
    if count < 3:
        return 1
    if system.complete or len(known) == count:
        curve = np.pad(known, (0, count - len(known)))
        return max(1, int(np.argmax(np.linspace(curve[0], curve[-1], count) - curve)))
    # The chord ends between zero and the tail's mean. Both must give one elbow, among the known modes.
    elbows = set()
    for end in (0, system.tail_sum / system.total_variance / (count - len(known))):
        curve = np.append(known, end)
        elbows.add(int(np.argmax(np.linspace(known[0], end, count)[: len(curve)] - curve)))
    if len(elbows) > 1 or len(known) in elbows:
        raise more_modes_needed(system)
    return max(1, elbows.pop())
