"""Carrying out one plan: from its passes to a solution, or to the error at which it stalled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.moments import Decomposition, Discarded, LowRankFactor, RFactor, ScatterMatrix
from streampca.moments.accumulator import SINGLE_EPSILON, orthonormalize
from streampca.moments.lowrank import SINGLE_ROUNDING, relative_rounding
from streampca.moments.sketch import gaussian
from streampca.preprocess.regression import regress_again, weighted_basis
from streampca.solvers.bounds import Bounds
from streampca.solvers.costs import USABLE, enough_memory, kept_rank
from streampca.solvers.krylov import Krylov, NotConverged
from streampca.solvers.problem import Solution
from streampca.solvers.sides import Gathered, Passes
from streampca.solvers.spectrum import count_modes, extract, finished, spectrum_of, worst_error
from streampca.typing import Array


def _covariance(axis: Array) -> ScatterMatrix:
    return ScatterMatrix.empty(len(axis))


def _triangle(axis: Array) -> RFactor:
    return RFactor.empty(len(axis))


def _with_repeats(system: Eigensystem, vectors: Array, memory: int) -> tuple[Eigensystem, Array]:
    """All the modes that the samples would have if each were there as often as its weight says."""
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


def _leading_state(
    gathered: Gathered[Any], rows: Array, values: Array, norm: float, sketch: Array | None
) -> LowRankFactor:
    """The state of a fit that keeps only `rows`, which stand for the first of `values` and lack `norm`."""
    statistics, rest = gathered.statistics, values[len(rows) :]
    total = max(float(statistics.squares @ gathered.multiplier**2 - values[: len(rows)].sum()), 0.0)
    discarded = Discarded(gathered.multiplier, norm, total, float(rest @ rest))
    rounding = SINGLE_ROUNDING * (rows.dtype == np.float32)
    return LowRankFactor([rows], discarded if sketch is None else discarded.with_sketch(sketch), rounding)


def _inherit_errors(state: LowRankFactor, multiplier: Array, values: Array, errors: Array) -> None:
    """The leading rows are off by the `errors` of the fit, and by their distance from its `values`."""
    if state.discarded is not None and (state.lost or state.rounding):
        squares = np.array([np.square(row * multiplier).sum() for row in state.parts[0][: len(values)]])
        state.rounding = max(state.rounding, relative_rounding(errors + np.abs(squares - values), values))


def _finish_columns(
    passes: Passes, gathered: Gathered[Any], found: Decomposition, count: int, bounds: Bounds | None
) -> tuple[Array, LowRankFactor]:
    """The components, and the stream state, from a decomposition over the samples."""
    plan, statistics, values = passes.plan, gathered.statistics, found.values
    n, p = len(gathered.axis), len(statistics.columns)
    if passes.keeps_residuals(n, p):
        residuals = passes.carry_over(gathered, None)
        if plan.float32:
            basis = weighted_basis(passes.reader.problem.design, passes.reader.samples.take(gathered.axis), n)
            _, statistics.squares, statistics.regression = regress_again(
                residuals, basis, statistics.regression
            )
        leading, state = found.vectors(count) @ residuals, LowRankFactor([residuals])
    else:
        # The plan has room for the modes; the Gram matrices that it also counted are gone by now.
        room = int((passes.spare + 8 * n * n * (bounds is None)) / (2 * p * (4 if plan.float32 else 8)))
        rank = min(kept_rank(count), count + room, len(values))
        mixing = found.vectors(rank)
        if plan.sketch:
            random = gaussian(n, statistics.squares, statistics.regression.origin)
            mixing = np.concatenate([mixing, random - random @ mixing.T @ mixing])
        rows = passes.carry_over(gathered, mixing)
        if bounds is None:
            norm = values[rank] + plan.float32 * 8 * SINGLE_EPSILON * values[0] if rank < n else 0.0
        else:
            norm = bounds.beyond(rank)
        sketch = rows[rank:] if plan.sketch else None
        leading = rows[:count].astype(np.float64)
        state = _leading_state(gathered, rows[:rank], values, float(norm), sketch)
    leading *= gathered.multiplier
    return orthonormalize(leading), state


def _nystrom_state(
    krylov: Krylov, gathered: Gathered[Any], everything: Decomposition, count: int, bounds: Bounds
) -> LowRankFactor:
    """The stream state after Krylov passes by rows."""
    if isinstance(krylov.state, LowRankFactor):
        return krylov.state
    values, multiplier = everything.values, gathered.multiplier
    rank = min(kept_rank(count), len(values))
    rows = everything.vectors(rank)
    rows *= np.sqrt(values[:rank, None])
    rows *= np.divide(1, multiplier, out=np.zeros(len(multiplier)), where=multiplier > 0)
    sketch = krylov.sketch_beyond(bounds, rows)
    return _leading_state(gathered, rows, values, bounds.beyond(rank), sketch)


def _check_room(passes: Passes, gathered: Gathered[Any], found: Decomposition) -> None:
    """A fraction or a rule may ask for more modes than the plan guessed."""
    problem, statistics = passes.reader.problem, gathered.statistics
    if isinstance(problem.n_components, float | str):
        count = count_modes(problem, spectrum_of(problem, statistics, gathered.multiplier, found))
        needed = 8 * (3 * count * len(statistics.columns) + 2 * len(found.values) ** 2) / USABLE
        if needed > passes.executor.own_memory:
            raise InputError(
                f"n_components={problem.n_components!r} takes {count} modes, which the budget cannot hold: "
                f"set memory={enough_memory(1.5 * needed)}, or ask for fewer"
            )


def attempt(passes: Passes, limit: int, start: Array | None, earlier_reads: int) -> Solution:
    """Raises Stalled where this plan does not reach `tol`."""
    plan, problem = passes.plan, passes.reader.problem
    gathered: Gathered[Any]
    bounds: Bounds | None = None
    if plan.solver == "randomized":
        # Between passes, idle BLAS threads would spin on the cores that the next pass needs.
        with passes.executor.running():
            krylov = Krylov(passes)
            gathered, found, everything, bounds = krylov.run(limit, start if passes.by_rows else None)
    else:
        gathered = passes.gather(_triangle if plan.solver == "tsqr" else _covariance)
        modes = problem.expected_modes(len(gathered.axis))
        found = everything = gathered.statistics.residuals.decompose(gathered.pending, True, modes)
        _check_room(passes, gathered, found)
    statistics, multiplier = gathered.statistics, gathered.multiplier
    system, count, vectors = extract(problem, statistics, multiplier, found)
    if (error := worst_error(system, count)) > problem.tol:
        raise NotConverged(error)
    errors = found.errors(vectors)[:count] if bounds is not None or not passes.by_rows else None
    if not passes.by_rows:
        statistics.residuals = None
        best = (
            found
            if len(found.values) >= len(everything.values) or not system.values[count - 1]
            else everything
        )
        vectors, statistics.residuals = _finish_columns(passes, gathered, best, count, bounds)
    elif bounds is not None:
        statistics.residuals = _nystrom_state(krylov, gathered, everything, count, bounds)
    if errors is not None:
        _inherit_errors(statistics.residuals, multiplier, found.values[:count], errors)
    if problem.n_components is None:
        system, vectors = _with_repeats(system, vectors, passes.executor.own_memory)
    preprocessor = problem.preprocessor(statistics, (gathered.scale, multiplier))
    reads = earlier_reads + passes.reads
    return Solution(finished(system, vectors), preprocessor, statistics, plan.solver, plan.precision, reads)
