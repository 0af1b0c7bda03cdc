"""How far the part E that a truncation discarded can move the eigenvalues that are kept.

Weyl's bound is the norm of E. But E is nearly orthogonal to the directions that were kept, so a bound on
`V E V.T`, for those directions V, gives a much smaller one. That matrix is called the leak.
"""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Array

_WELL_SCALED = 1e-4  # of the largest variance; weaker rows have no reliable direction in float32
_ROUNDING = 1e-6  # of the largest variance: what a float32 Gram matrix may misplace
_SHARES = np.exp2(-np.arange(60) / 2)[:, None]  # of Weyl's bound, tried in turn


def carried(leak: Array, norm: float, values: Array, vectors: Array) -> Array:
    """The leak in new directions, given the eigensystem of the Gram matrix of the old rows and some more.

    A new direction has a part within the old ones, which the old leak bounds, and a part outside them,
    which only the `norm` of E does.
    """
    rows = vectors[:, : len(leak)].T * np.sqrt(values)
    squares = np.vecdot(rows, rows)
    count = int(np.cumprod(squares > _WELL_SCALED * values[0]).sum())
    basis = np.linalg.qr(rows[:count].T)
    inside = (basis.Q * np.sign(basis.R.diagonal())).T
    within = inside.T @ leak[:count, :count] @ inside
    outside = np.eye(len(values)) - inside.T @ inside
    outside[np.diag_indices(len(values))] += _ROUNDING * values[0] / np.maximum(values, _ROUNDING * values[0])
    outside *= norm
    # Any positive balance gives a bound. This one is the best for the leading modes.
    leading = max(1, count // 8)
    balance = np.sqrt(
        outside.diagonal()[:leading].sum() / max(within.diagonal()[:leading].sum(), 1e-9 * norm)
    )
    return np.asarray((1 + balance) * within + (1 + 1 / balance) * outside)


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
