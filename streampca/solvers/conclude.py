"""The steps from a solver's decomposition to a `Solution`, which all solvers share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streampca.block import Block
from streampca.eigensystem import Eigensystem, orientation
from streampca.engine import SMALL, USABLE, enough_memory
from streampca.errors import InputError
from streampca.linalg.blas import subtract_product
from streampca.linalg.eigen import FLOAT32_EPSILON, Decomposition, orthonormalize
from streampca.moments import Discarded, LowRankFactor
from streampca.moments.lowrank import FLOAT32_ROUNDING, relative_rounding
from streampca.moments.sketch import divide_or_zero, gaussian
from streampca.preprocess import column_squares
from streampca.preprocess.regression import pseudo_inverse, regress_again, weighted_basis
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.problem import Solution, split
from streampca.solvers.solver import NotConverged
from streampca.solvers.spectrum import count_modes, extract, finished, spectrum_of, worst_error
from streampca.solvers.state import exact_rows_fit, r_factor_fits
from streampca.typing import Array

_WEIGHT_RANGE = 1e4  # of the samples, within which dividing by a weight leaves a score its digits
_UNPLANNED = 0.02  # of the budget, which scores may take where the plan has left no room
_FEW_VALUES = 1 << 20  # so few residuals are always kept whole


def kept_rank(modes: int) -> int:
    """Return the modes that a truncated fit keeps for later updates."""
    return modes + min(2 * modes, 64) + 4


def keeps_residuals(passes: Passes, n_rows: int, n_columns: int) -> bool:
    """Return whether the fit has room to keep all its residuals, which makes later updates exact."""
    size, budget = n_rows * n_columns, passes.executor.memory
    copies = 1 if passes.writes_in_place else 2
    if exact_rows_fit(n_rows, n_columns, passes.problem, budget) and 8 * size * copies <= passes.spare:
        return True
    small = size <= _FEW_VALUES or (not passes.by_rows and r_factor_fits(n_columns, budget))
    return small and 16 * size <= passes.spare


def truncated_state(
    first: FirstPass[Any], rows: Array, values: Array, norm: float, sketch: Array | None
) -> LowRankFactor:
    """Return the state of a fit that keeps only `rows`, which stand for the first of `values`.

    `norm` bounds the largest eigenvalue of what they lack, and `sketch` is an unscaled sketch of that.
    """
    rest, (statistics, extra) = values[len(rows) :], split(first.statistics)
    kept = values[: len(rows)].sum() if extra is None else column_squares(rows) @ first.multiplier**2
    total = max(float(statistics.squares @ first.multiplier**2 - kept), 0.0)
    discarded = Discarded(first.multiplier, norm, total, float(rest @ rest))
    rounding = FLOAT32_ROUNDING * (rows.dtype == np.float32)
    return LowRankFactor([rows], discarded if sketch is None else discarded.with_sketch(sketch), rounding)


class Subspace(NamedTuple):
    """What an iterative solver knows beyond the modes that it has certified.

    Attributes
    ----------
    modes : Decomposition
        All the modes of its basis.
    beyond : callable
        Bounds the norm of the matrix less its first so many modes.
    state : callable or None
        After passes by rows, returns the state for later updates. It uses up the vectors of `modes`.
    scores : ndarray of shape (n_samples, k) or None
        After passes by rows, the left singular vectors, with NaN for the samples that have no values.
    """

    modes: Decomposition
    beyond: Callable[[int], float]
    state: Callable[[], LowRankFactor] | None
    scores: Array | None


def has_room_for_scores(passes: Passes, sample_bytes: float) -> bool:
    """Return whether scores are wanted, a fit's own are those of `transform`, and so many bytes each fit.

    A sample that is dropped, filled or has next to no weight is scored in another way than it is fitted.
    """
    data, treatment, count = passes.data, passes.treatment, passes.shape[0]
    own = passes.executor.resources.own_memory - passes.executor.memory
    if (
        not data.scores
        or treatment is not None
        or count * sample_bytes > passes.spare + own + _UNPLANNED * passes.executor.memory
    ):
        return False
    weights = data.samples.weights_at(slice(0, count))
    return weights is None or bool(weights.min() * _WEIGHT_RANGE > weights.max())


def _scores_from(passes: Passes, left: Array, lengths: Array) -> Array:
    """Turn left singular vectors, one a column, into scores in place, given signed singular values."""
    norms = np.sqrt(
        sum(
            np.nansum(part.values.astype(np.float64) ** 2, axis=0)
            for part in Block.whole(left).split_rows(SMALL)
        )
    )
    left *= divide_or_zero(lengths, norms).astype(left.dtype)
    if (weights := passes.data.samples.weights_at(slice(0, len(left)))) is not None:
        left /= np.sqrt(weights).astype(left.dtype)[:, None]
    return left


def design_basis(passes: Passes, first: FirstPass[Any]) -> Array:
    """Return the (n, rank) orthonormal basis of the design in which the first pass has its regression."""
    samples, statistics = passes.data.samples.take(first.index), first.statistics
    columns = passes.problem.design_of(statistics).columns(samples, len(first.index))
    basis = columns @ pseudo_inverse(statistics.regression.design)
    return np.asarray(basis if samples.weights is None else basis * np.sqrt(samples.weights)[:, None])


def _components_by_columns(
    passes: Passes, first: FirstPass[Any], found: Decomposition, count: int, subspace: Subspace | None
) -> tuple[Array, Array, LowRankFactor]:
    """Project vectors over the samples back to the features. Return those, the components and the state."""
    statistics, values, float32 = first.statistics, found.values, passes.float32
    n, p, extra = len(first.index), len(statistics.columns), split(statistics)[1]
    design = None if extra is None else design_basis(passes, first)
    if keeps_residuals(passes, n, p):
        residuals = passes.project_back(first, None)
        if float32:
            basis = weighted_basis(passes.problem.design, passes.data.samples.take(first.index), n)
            _, statistics.squares, statistics.regression = regress_again(
                residuals, basis, statistics.regression
            )
        modes = found.vectors(count)
        leading, state = modes @ residuals, LowRankFactor([residuals])
    else:
        # The plan has room for the modes, and the Gram matrices that it also counted are gone by now.
        room = int((passes.spare + 8 * n * n * (subspace is None)) / (2 * p * (4 if float32 else 8)))
        rank = min(kept_rank(count), count + room, len(values))
        modes = (vectors := found.vectors(rank))[:count].copy()
        if design is not None:
            # The state is of the residuals. With the extra rows, it spans the modes and so lacks no more.
            vectors = np.linalg.qr(np.concatenate([design, vectors.T], axis=1)).Q.T[design.shape[1] :]
        kept = len(vectors)
        if passes.sketch:
            random = gaussian(n, statistics.squares, statistics.regression.origin)
            vectors = np.concatenate([vectors, random - random @ vectors.T @ vectors])
        rows = passes.project_back(first, vectors)
        if subspace is None:
            norm = values[rank] + float32 * 8 * FLOAT32_EPSILON * values[0] if rank < n else 0.0
        else:
            norm = subspace.beyond(rank)
        leading = (
            rows[:count].astype(np.float64) if design is None else modes @ vectors[:kept].T @ rows[:kept]
        )
        state = truncated_state(
            first, rows[:kept], values, float(norm), rows[kept:] if passes.sketch else None
        )
    if design is not None and extra is not None:
        subtract_product(leading, -modes @ design, extra)
    leading *= first.multiplier
    return modes, orthonormalize(leading), state


def inherit_errors(state: LowRankFactor, first: FirstPass[Any], values: Array, errors: Array) -> None:
    """Record that the leading rows are off by the fit's `errors`, and by how far they miss its `values`."""
    if state.discarded is not None and (state.discarded_norm or state.rounding):
        if split(first.statistics)[1] is None:  # otherwise the rows are not the modes, and are in float64
            squares = [np.square(row * first.multiplier).sum() for row in state.parts[0][: len(values)]]
            errors = errors + np.abs(np.array(squares) - values)
        state.rounding = max(state.rounding, relative_rounding(errors, values))


def _check_room_for_modes(passes: Passes, first: FirstPass[Any], found: Decomposition) -> None:
    """Refuse if a fraction or a rule asks for more modes than the plan guessed, and they do not fit."""
    problem, statistics = passes.problem, first.statistics
    if isinstance(problem.n_components, float | str):
        count = count_modes(problem, spectrum_of(problem, statistics, first.multiplier, found))
        needed = 8 * (3 * count * len(statistics.columns) + 2 * len(found.values) ** 2) / USABLE
        if needed > passes.executor.resources.own_memory:
            raise InputError(
                f"n_components={problem.n_components!r} takes {count} modes, which the budget cannot hold: "
                f"set memory={enough_memory(1.5 * needed)}, or ask for fewer"
            )


def _with_repeats(system: Eigensystem, vectors: Array, memory: int) -> tuple[Eigensystem, Array]:
    """Add the zero modes that the samples would have if each were there as often as its weight says."""
    count = min(int(system.n_samples), system.n_features)
    if (extra := count - len(vectors)) <= 0:
        return system, vectors
    if 32 * count * system.n_features > memory:
        raise InputError(
            f"all {count} modes of these weighted samples do not fit the budget: set `n_components`"
        )
    padded = replace(
        system, values=np.pad(system.values, (0, extra)), errors=np.pad(system.errors, (0, extra))
    )
    return padded, np.pad(vectors, ((0, extra), (0, 0)))


def conclude(
    passes: Passes, first: FirstPass[Any], found: Decomposition, subspace: Subspace | None = None
) -> Solution:
    """Choose the modes, check their errors, find the components, and leave a state for later updates.

    Parameters
    ----------
    passes : Passes
        Those of the fit. By columns, one more is made.
    first : FirstPass
        The first of them. By rows and with no `subspace`, its accumulator becomes the state, and so must be
        a `ScatterMatrix`, an `RFactor` or a `LowRankFactor`.
    found : Decomposition
        Of the accumulated matrix, scaled on both sides by `first.pending`, and not divided by the samples.
    subspace : Subspace, optional
        From a solver that has not decomposed the whole matrix.

    Returns
    -------
    Solution
        Within `tol`.

    Raises
    ------
    NotConverged
        If the errors of `found` exceed `tol`.
    """
    problem, statistics, multiplier = passes.problem, first.statistics, first.multiplier
    if subspace is None:
        _check_room_for_modes(passes, first, found)
    system, count, vectors = extract(problem, statistics, multiplier, found)
    if (error := worst_error(system, count)) > problem.tol:
        raise NotConverged(error)
    left = None if subspace is None else subspace.scores
    residuals, extra = split(statistics)
    if subspace is not None or not passes.by_rows:
        # The state has the rounding of the products, even where a projection has rid the values of it.
        errors = (subspace.modes if subspace and passes.float32 else found).errors(vectors)[:count]
        if subspace is not None and subspace.state is not None:
            state = subspace.state()
        else:
            statistics.scatter, residuals.scatter, best = None, None, found
            if subspace and len(subspace.modes.values) > len(found.values) and system.values[count - 1]:
                best = subspace.modes
            # The scores come from the very vectors that are projected, as their signs vary with their count.
            modes, vectors, state = _components_by_columns(passes, first, best, count, subspace)
            if has_room_for_scores(passes, 8 * count):
                left = np.full((passes.shape[0], count), np.nan)
                left[first.index] = modes.T
        inherit_errors(state, first, found.values[:count], errors)
        residuals.scatter = state
    if problem.n_components is None:
        system, vectors = _with_repeats(system, vectors, passes.executor.resources.own_memory)
    scores, preprocessor = None, problem.preprocessor(statistics, (first.scale, multiplier))
    if left is not None and left.shape[1] == len(vectors):
        singular = np.sqrt(system.values[:count] * problem.divisor(statistics.counts))
        scores = _scores_from(passes, left, singular * orientation(vectors))
    system = finished(system, vectors)
    if scores is not None and preprocessor.offset is not None:
        scores += system.vectors @ (preprocessor.offset * multiplier)
    precision = "float32" if passes.float32 else "float64"
    return Solution(system, preprocessor, residuals, passes.label, precision, scores=scores, extra_rows=extra)
