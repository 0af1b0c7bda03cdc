"""Rotations of loadings towards simple structure.

A rotation of (k, p) loadings is the (k, k) matrix T for which `T @ loadings` are the rotated ones.
The loadings may be complex.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from streampca.eigensystem import Eigensystem, orientation
from streampca.errors import InputError
from streampca.typing import Array

_MAX_STEPS = 5000


def scaled_vectors(system: Eigensystem) -> Array:
    """The eigenvectors, each times the square root of its eigenvalue."""
    return np.asarray(system.vectors * np.sqrt(system.values[: system.n_modes, None]))


def rotate_modes(system: Eigensystem, method: str, power: float) -> tuple[Eigensystem, Array]:
    """The eigensystem with its kept modes rotated, and the matrix that rotates its `scaled_vectors`."""
    k, patterns = system.n_modes, scaled_vectors(system)
    matrix = rotation(patterns, method, power)
    patterns = matrix @ patterns
    variances = np.vecdot(patterns, patterns).real
    rotated = replace(
        system,
        values=np.append(variances, system.values[k:]),
        errors=np.append(np.full(k, system.errors[:k].max()), system.errors[k:]),
        vectors=patterns / np.sqrt(variances[:, None]),
    )
    return rotated, matrix


def rotation(loadings: Array, method: str, power: float = 4) -> Array:
    """The rotation named `method`, with its modes oriented and in descending order of variance."""
    if method not in ("varimax", "promax"):
        raise InputError(f"unknown rotation {method!r}: choose varimax or promax")
    loadings = loadings / np.abs(loadings).max()
    matrix = varimax(loadings) if method == "varimax" else promax(loadings, power)
    rotated = matrix @ loadings
    order = np.argsort(-np.vecdot(rotated, rotated).real, kind="stable")
    return np.asarray((matrix * orientation(rotated)[:, None])[order])


def varimax(loadings: Array) -> Array:
    """Kaiser's varimax, with each feature normalised by its communality."""
    lengths = np.linalg.norm(loadings, axis=0)
    loaded = lengths > lengths.max() * 1e-12
    unit = loadings[:, loaded] / lengths[loaded]
    # Undamped steps can alternate between two rotations, so damping grows whenever the criterion falls.
    matrix = np.eye(len(unit)) if np.iscomplexobj(unit) else _pair_sweep(unit)
    damping, previous = 0.0, -np.inf
    for _ in range(_MAX_STEPS):
        rotated = matrix @ unit
        deviations = (rotated * rotated.conj()).real
        deviations -= deviations.mean(1, keepdims=True)
        criterion = np.vdot(deviations, deviations)
        deviations = deviations * rotated
        gradient = deviations @ rotated.conj().T
        if np.abs(gradient - gradient.conj().T).max() <= 1e-10 * max(np.abs(gradient).max(), 1e-3):
            return matrix
        if criterion < previous * (1 - 1e-13):
            damping = max(2 * damping, criterion / len(matrix) / 4)
        left, _, right = np.linalg.svd(gradient + damping * np.eye(len(matrix)))
        matrix, previous = left @ right @ matrix, criterion
    raise InputError(f"varimax did not converge in {_MAX_STEPS} steps: truncate to fewer modes, then rotate")


def _pair_sweep(unit: Array) -> Array:
    """Rotate each pair of modes to its best angle, to escape saddle points where the gradient is zero."""
    rotated, matrix = unit.copy(), np.eye(len(unit))
    for pair in map(list, zip(*np.triu_indices(len(unit), 1), strict=True)):
        squares = (rotated[pair[0]] + 1j * rotated[pair[1]]) ** 2
        angle = np.angle(squares @ squares - squares.sum() ** 2 / len(squares)) / 4
        givens = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        rotated[pair], matrix[pair] = givens @ rotated[pair], givens @ matrix[pair]
    return matrix


def promax(loadings: Array, power: float) -> Array:
    """Hendrickson and White's oblique fit to the varimax loadings raised to `power`."""
    if not power >= 1:
        raise InputError(f"promax needs a power of at least 1, not {power}")
    orthogonal = varimax(loadings)
    rotated = orthogonal @ loadings
    target = rotated / np.abs(rotated).max(1, keepdims=True)
    target *= np.abs(target) ** (power - 1)
    oblique = np.linalg.lstsq(rotated.T, target.T)[0].T
    unit_score_variance = np.linalg.norm(np.linalg.inv(oblique), axis=0)
    return np.asarray(unit_score_variance[:, None] * oblique @ orthogonal)
