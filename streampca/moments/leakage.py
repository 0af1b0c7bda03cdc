"""How far the part E that a truncation discarded can move the eigenvalues that are kept.

Weyl's bound is the norm of E. But E is nearly orthogonal to the directions that were kept, so bounds on
`v @ E @ v`, for those directions v, give a much smaller one. These are called the leaks.
"""

from __future__ import annotations

import numpy as np

from streampca.typing import Array

_SHARES = np.exp2(-np.arange(160) / 4)[:, None]  # of Weyl's bound, tried in turn


def shifts(values: Array, leaks: Array, norm: float, count: int) -> Array:
    """Upper bounds on how far E raises each eigenvalue; beyond the first `count`, Weyl's.

    By the inertia of a Schur complement, eigenvalue i stays under m if, for some J, the sum over
    i <= j < J of `leaks[j] * (1 / (m - values[j]) - 1 / (m - values[J]))` is under
    `1 - norm / (m - values[J])`.
    """
    result, trials = np.full(len(values), norm), norm * _SHARES
    for mode in range(min(count, len(values))):
        gaps = trials + np.append(values[mode] - values[mode:], values[mode])
        sums = np.cumsum(leaks[mode:] / gaps[:, :-1], axis=1) + (norm - np.cumsum(leaks[mode:])) / gaps[:, 1:]
        result[mode] = trials[(sums <= 1).any(axis=1)].min(initial=norm)
    return result
