"""Element-wise cross-validation, with every candidate rank scored from the same sums.

Samples are dealt into folds, and each fold's basis comes from the other folds. Each entry of a held-out
sample is then predicted by least squares from that sample's other entries.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.lapack import svd
from streampca.spectra import degrees_of_freedom
from streampca.sums import GroupSums, RunPass
from streampca.typing import Array

_MAX_SCATTER_FEATURES = 1024
_FIRST_CANDIDATES = 24
_SPARE_COLUMNS = 8
_POWER_PASSES = 3
_RUNS_PER_FOLD = 8


def cross_validate(system: Eigensystem, run: RunPass, *, folds: int = 5, random_state: int | None = 0) -> int:
    """The rank that predicts held-out entries best."""
    dof, p = degrees_of_freedom(system), system.n_features
    if not 2 <= folds <= dof:
        raise InputError(f"folds must be from 2 to the data's {dof} degrees of freedom, not {folds}")
    # Runs of neighbours stay together, so that serial correlation does not leak into the basis.
    dealt = partial(GroupSums, n_groups=folds, run=max(1, dof // (folds * _RUNS_PER_FOLD)))
    most = min(system.n_varying - 1, dof * (folds - 1) // folds - 1)
    if most < 1:
        return 0
    if p <= _MAX_SCATTER_FEATURES:
        scatters = list(run(partial(dealt, _scatter, (p, p))).sums.values())
        total = np.sum(scatters, axis=0)
        errors = np.zeros(most + 1)
        for scatter in scatters:
            basis = np.linalg.eigh(total - scatter).eigenvectors[:, ::-1][:, :most]
            errors += prediction_errors(basis, scatter @ basis, np.diag(scatter))
        return _best(errors)
    rng, candidates = np.random.default_rng(random_state), min(most, _FIRST_CANDIDATES)
    while True:
        start = rng.standard_normal((p, min(p, candidates + _SPARE_COLUMNS)))
        best = _best(_errors_by_iteration(run, dealt, [start] * folds)[: candidates + 1])
        if best <= 0.75 * candidates or candidates == most:
            return best
        candidates = min(most, 3 * candidates)


def prediction_errors(basis: Array, product: Array, squares: Array) -> Array:
    """The summed squared error at ranks 0 to k, from a (p, k) basis, S @ basis and the diagonal of S."""
    scores = basis.T @ product
    steps = basis * (basis @ (np.triu(scores) + np.triu(scores, 1)) - 2 * product)
    residuals = np.maximum(squares[:, None] + np.cumsum(steps, axis=1), 0)
    # Leaving an entry out of the fit divides its residual by one minus its leverage.
    free = 1 - np.cumsum(basis**2, axis=1)
    errors = np.where(free > 1e-6, residuals / np.maximum(free, 1e-6) ** 2, squares[:, None])
    return np.append(squares.sum(), errors.sum(0))


def _best(errors: Array) -> int:
    return int(np.argmax(errors <= errors.min() + 1e-11 * errors[0]))


def _errors_by_iteration(run: RunPass, dealt: partial[GroupSums], bases: list[Array]) -> Array:
    """Find each fold's basis by subspace iteration on the other folds, without a p x p matrix."""
    p, width = bases[0].shape
    for _ in range(_POWER_PASSES):
        term = partial(_training_products, bases)
        products = run(partial(dealt, term, (len(bases), p, width), pooled=True)).sums[0]
        bases = [svd(product)[0] for product in products]
    held_out = run(partial(dealt, partial(_held_out_products, bases), (p, width + 1))).sums
    errors = [prediction_errors(bases[fold], sums[:, 1:], sums[:, 0]) for fold, sums in held_out.items()]
    return np.asarray(np.sum(errors, axis=0))


def _scatter(fold: int, samples: Array) -> Array:
    return samples.T @ samples


def _training_products(bases: list[Array], fold: int, samples: Array) -> Array:
    products = np.zeros((len(bases), *bases[0].shape))
    for other, basis in enumerate(bases):
        if other != fold:
            np.matmul(samples.T, samples @ basis, out=products[other])
    return products


def _held_out_products(bases: list[Array], fold: int, samples: Array) -> Array:
    return np.column_stack([np.einsum("ij,ij->j", samples, samples), samples.T @ (samples @ bases[fold])])
