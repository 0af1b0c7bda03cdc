"""A fit: carry out the cheapest plan, and step up until the error estimate meets `tol`."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.eigensystem import Array, Eigensystem, orientation
from streampca.errors import AccuracyError, InputError
from streampca.graph import Cut, Resources, cut, in_memory, shuffled, turned
from streampca.graph.tiling import Held, whole_block
from streampca.preprocess import GapsFound, Repair
from streampca.solvers.costs import USABLE, enough_memory, kept_rank
from streampca.solvers.gaps import gap_error, naming_infinities, plan_repair
from streampca.solvers.krylov import Krylov, Stalled
from streampca.solvers.planner import Method, Plan, candidate_plans, cheapest, choose_plan
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.sides import Gathered, Passes, Reader
from streampca.solvers.spectrum import check_counts, count_modes, extract, spectrum_of, worst_error
from streampca.updaters import Covariance, Decomposition, LowRank, Triangle
from streampca.updaters.accumulator import orthonormalize

_MOST_PASSES = 100
_FEW_VALUES = 1 << 20  # so few residuals are always kept whole


def _covariance(axis: Array) -> Covariance:
    return Covariance.empty(len(axis))


def _triangle(axis: Array) -> Triangle:
    return Triangle.empty(len(axis))


def check_before_reading(data: Data, problem: Problem) -> None:
    source, weights = data.source, data.samples.weights
    if weights is not None and len(weights) and not weights.any():
        raise InputError("every sample weight is zero: give at least two samples a positive weight")
    weight = source.n_samples if weights is None else float(weights.sum())
    check_counts(problem, source.n_samples, weight, source.n_features, 0)


def finished(system: Eigensystem, vectors: Array) -> Eigensystem:
    """With signs by convention. Modes of no variance, which any direction would suit, get fixed ones."""
    rank = np.count_nonzero(system.values[: len(vectors)])
    if rank < len(vectors):
        spare = np.random.default_rng(0).standard_normal(vectors[rank:].shape)
        for _ in range(2):
            spare -= spare @ vectors[:rank].T @ vectors[:rank]
            spare = orthonormalize(spare)
        vectors[rank:] = spare
    vectors *= orientation(vectors)[:, None]
    return replace(system, vectors=vectors)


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


def exact_state_fits(features: int, memory: int) -> bool:
    """Whether a stream has room for an R factor, and for its SVD."""
    return 10 * 8 * features**2 <= memory * USABLE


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


def _attempt(passes: Passes, limit: int, start: Array | None) -> Solution:
    """Raises Stalled where this plan does not reach `tol`."""
    plan, problem = passes.plan, passes.reader.problem
    gathered: Gathered[Any]
    if plan.solver == "randomized":
        # Between passes, idle BLAS threads would spin on the cores that the next pass needs.
        with passes.resources.running():
            gathered, found, everything, missed = Krylov(passes).run(limit, start if passes.by_rows else None)
    else:
        gathered = passes.gather(_triangle if plan.solver == "tsqr" else _covariance)
        found = everything = gathered.summary.residuals.decompose(gathered.pending, precise=True)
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
    return Solution(
        finished(system, vectors), problem.preprocessor(summary), summary, plan.solver, plan.precision
    )


class _Fit:
    """The plans tried for one fit, which share a turned copy of the data where they can."""

    def __init__(self, data: Data, problem: Problem, resources: Resources, repair: Repair | None) -> None:
        self.data, self.problem, self.resources, self.repair = data, problem, resources, repair
        self.failed: set[Method] = set()
        self.reads = 0
        self.stack = ExitStack()
        self.turned: tuple[Plan, Cut] | None = None

    def _tiling(self, plan: Plan, resources: Resources) -> Cut:
        if self.turned is not None:
            earlier, tiling = self.turned
            if (earlier.side, earlier.turn) == (plan.side, plan.turn) and earlier.strip <= 2 * plan.strip:
                return tiling
            self.turned = None
            self.stack.close()
        if plan.turn is None:
            source = self.data.source
            if in_memory(source) and not resources.checkpoint and (block := whole_block(source, plan.strip)):
                return Cut([Held(block)], {})
            return cut(source, plan.side, plan.strip)
        if plan.turn == "workers":
            return shuffled(self.data.source, plan.side, plan.strip)
        resources = replace(resources, checkpoint=None)
        turn = turned(self.data.source, plan.side, plan.strip, resources, on_disk=plan.turn == "disk")
        self.turned = plan, self.stack.enter_context(turn)
        self.reads += 1
        return self.turned[1]

    def _plans(self, failed: set[Method]) -> list[Plan]:
        return candidate_plans(self.data.source, self.problem, self.resources, failed)

    def _pass_limit(self, plan: Plan) -> int:
        """Krylov passes stop once they have cost what an exact plan would."""
        if plan.solver != "randomized":
            return 0
        exact = cheapest(
            self._plans(self.failed | {("randomized", False), ("randomized", True)}), self.resources
        )
        return _MOST_PASSES if exact is None else int(min(max(6, 6 * exact.cost / plan.cost), _MOST_PASSES))

    def run(self, plan: Plan, start: Array | None) -> Solution:
        source = self.data.source
        while True:
            resources = replace(self.resources, lanes=plan.lanes, spare=self.resources.memory - plan.memory)
            # A pass takes turns between NumPy's and SciPy's BLAS, whose idle threads spin against each other.
            resources = replace(resources, cores=max(plan.lanes, resources.cores // 2))
            reader = Reader(self.problem, self.data.samples, self.repair, plan.tile, plan.single)
            passes = Passes(
                plan, self._tiling(plan, resources), reader, resources, (source.n_samples, source.n_features)
            )
            limit = self._pass_limit(plan)
            try:
                solution = _attempt(passes, limit, start)
            except Stalled as stalled:
                error = stalled.args[0]
            else:
                return replace(solution, passes=self.reads + passes.made * plan.rereads)
            self.reads += passes.made * plan.rereads
            plan = self._step_up(plan, error, too_slow=0 < limit <= passes.made)

    def _step_up(self, plan: Plan, error: float, *, too_slow: bool) -> Plan:
        solvers = ["randomized"] if too_slow else ["covariance", "gram", "randomized", plan.solver]
        self.failed |= {(solver, True) for solver in solvers}
        if too_slow or not plan.single:
            # Only `randomized` can certify zeros that a covariance could not, so it stays a last resort.
            self.failed |= {
                (solver, False) for solver in solvers if solver != "randomized" or solver == plan.solver
            }
        plans = [] if plan.solver == "tsqr" else self._plans(self.failed)
        ill_conditioned = ("covariance", False) in self.failed
        precise = (
            cheapest([plan for plan in plans if plan.solver == "tsqr"], self.resources)
            if ill_conditioned
            else None
        )
        if (following := precise or cheapest(plans, self.resources)) is not None:
            return following
        remedy = "leave solver='auto', " if self.problem.solver != "auto" else ""
        if plans:
            remedy = f"set memory={enough_memory(min(plan.memory for plan in plans))}, "
        raise AccuracyError(
            f"the {plan.solver} solver cannot reach tol={self.problem.tol:g} on this data (its error may be "
            f"{min(error, 1):.1g} or more): {remedy}ask for fewer modes, or raise `tol`"
        )


def run_plan(
    data: Data,
    problem: Problem,
    resources: Resources,
    plan: Plan,
    repair: Repair | None = None,
    start: Array | None = None,
) -> Solution:
    """Raises GapsFound at the first gap that `repair` leaves."""
    fit = _Fit(data, problem, resources, repair)
    with fit.stack:
        return fit.run(plan, start)


def solve_by_passes(
    data: Data, problem: Problem, resources: Resources, start: Array | None = None
) -> Solution:
    """`start` holds approximate modes over all the features, for a solver that iterates."""
    check_before_reading(data, problem)
    plan = choose_plan(data.source, problem, resources)
    with naming_infinities(data.source):
        repair, census = (None, None) if problem.missing == "raise" else plan_repair(data, problem, resources)
        try:
            solution = run_plan(data, problem, resources, plan, repair, start)
        except GapsFound:
            raise gap_error(data, resources) from None
    if census is None:
        return solution
    filled = census.gaps * (problem.missing == "mean")
    return replace(solution, passes=solution.passes + 1, filled_gaps=filled)
