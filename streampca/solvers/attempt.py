"""Carrying out one plan: from its passes to a solution, or to the error at which it stalled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.eigensystem import Array, Eigensystem
from streampca.errors import InputError
from streampca.solvers.costs import USABLE, enough_memory, exact_state_fits, kept_rank
from streampca.solvers.krylov import Krylov, Stalled
from streampca.solvers.problem import Solution
from streampca.solvers.sides import Gathered, Passes
from streampca.solvers.spectrum import count_modes, extract, finished, spectrum_of, worst_error
from streampca.updaters import Covariance, Decomposition, LowRank, Triangle
from streampca.updaters.accumulator import orthonormalize

_FEW_VALUES = 1 << 20  # so few residuals are always kept whole


def _covariance(axis: Array) -> Covariance:
    return Covariance.empty(len(axis))


def _triangle(axis: Array) -> Triangle:
    return Triangle.empty(len(axis))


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


def _leading_state(gathered: Gathered[Any], rows: Array, values: Array, missed: float) -> LowRank:
    """The stream state of a fit that keeps only `rows`, which stand for the first of `values`."""
    summary, rest = gathered.summary, values[len(rows) :]
    lost_sum = max(float(summary.squares @ gathered.multiplier**2 - values[: len(rows)].sum()), 0.0)
    lost = float(rest[:1].sum()) + missed
    return LowRank([rows], gathered.multiplier, lost, lost_sum, float(rest @ rest), rows.dtype == np.float32)


def _finish_columns(
    passes: Passes, gathered: Gathered[Any], found: Decomposition, count: int, missed: float
) -> tuple[Array, LowRank]:
    """The components, and the stream state, from a decomposition over the samples."""
    plan, budget = passes.plan, passes.resources.memory
    n, p = len(gathered.axis), len(gathered.summary.columns)
    spare = (budget - plan.memory) * USABLE
    if 16 * n * p <= spare and (n * p <= _FEW_VALUES or exact_state_fits(p, budget)):
        residuals = passes.carry_over(gathered, None)
        leading, state = found.vectors(count) @ residuals, LowRank([residuals])
    else:
        # The plan has room for the modes; the Gram matrices that it also counted are gone by now.
        room = int((spare + 8 * n * n * (plan.solver != "randomized")) / (2 * p * (4 if plan.single else 8)))
        rows = passes.carry_over(
            gathered, found.vectors(min(kept_rank(count), count + room, len(found.values)))
        )
        leading, state = rows[:count].astype(np.float64), _leading_state(gathered, rows, found.values, missed)
        if plan.solver != "randomized":
            state.note_orthogonal(found.values[0])
    leading *= gathered.multiplier
    return orthonormalize(leading), state


def _check_room(passes: Passes, gathered: Gathered[Any], found: Decomposition) -> None:
    """A fraction or a rule may ask for more modes than the plan guessed."""
    problem, summary = passes.reader.problem, gathered.summary
    if isinstance(problem.n_components, float | str):
        count = count_modes(problem, spectrum_of(problem, summary, gathered.multiplier, found))
        needed = 8 * (3 * count * len(summary.columns) + 2 * len(found.values) ** 2) / USABLE
        if needed > passes.resources.own_memory:
            raise InputError(
                f"n_components={problem.n_components!r} takes {count} modes, which the budget cannot hold: "
                f"set memory={enough_memory(1.5 * needed)}, or ask for fewer"
            )


def attempt(passes: Passes, limit: int, start: Array | None, earlier_reads: int) -> Solution:
    """Raises Stalled where this plan does not reach `tol`."""
    plan, problem = passes.plan, passes.reader.problem
    gathered: Gathered[Any]
    if plan.solver == "randomized":
        # Between passes, idle BLAS threads would spin on the cores that the next pass needs.
        with passes.resources.running():
            gathered, found, everything, missed = Krylov(passes).run(limit, start if passes.by_rows else None)
    else:
        gathered = passes.gather(_triangle if plan.solver == "tsqr" else _covariance)
        modes = problem.expected_modes(len(gathered.axis))
        found = everything = gathered.summary.residuals.decompose(gathered.pending, True, modes)
        missed = 0.0
        _check_room(passes, gathered, found)
    summary, multiplier = gathered.summary, gathered.multiplier
    system, count, vectors = extract(problem, summary, multiplier, found)
    if (error := worst_error(system, count)) > problem.tol:
        raise Stalled(error)
    if not passes.by_rows:
        summary.residuals = None
        best = (
            found
            if len(found.values) >= len(everything.values) or not system.values[count - 1]
            else everything
        )
        vectors, summary.residuals = _finish_columns(passes, gathered, best, count, missed)
    elif plan.solver == "randomized":
        rows = everything.vectors(min(kept_rank(count), len(everything.values)))
        rows *= np.sqrt(everything.values[: len(rows), None])
        rows *= np.divide(1, multiplier, out=np.zeros(len(multiplier)), where=multiplier > 0)
        summary.residuals = _leading_state(
            gathered, rows, everything.values, missed + system.errors[0] * found.values[0]
        )
    if problem.n_components is None:
        system, vectors = _with_repeats(system, vectors, passes.resources.own_memory)
    preprocessor = problem.preprocessor(summary, (gathered.scale, multiplier))
    reads = earlier_reads + passes.reads
    return Solution(finished(system, vectors), preprocessor, summary, plan.solver, plan.precision, reads)
