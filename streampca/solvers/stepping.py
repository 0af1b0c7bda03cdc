"""A fit: carry out the cheapest plan, and step up until the error estimate meets `tol`."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from dataclasses import replace

from streampca.errors import AccuracyError
from streampca.graph import Cut, Executor, cut, shuffled, turned
from streampca.graph.executor import threads_for
from streampca.graph.tiling import Held, whole_block
from streampca.lapack import NARROW
from streampca.preprocess import GapsFound, GapTreatment
from streampca.solvers.attempt import attempt
from streampca.solvers.costs import enough_memory
from streampca.solvers.gaps import gap_error, naming_infinities, plan_repair
from streampca.solvers.krylov import NotConverged
from streampca.solvers.planner import Method, Plan, candidate_plans, cheapest, choose_plan
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.sides import Passes, Reader
from streampca.solvers.spectrum import check_before_reading
from streampca.typing import Array

_MOST_PASSES = 100
# Values for which BLAS keeps to one thread by itself. Setting a limit would take a tenth of such a fit.
_FEW, _FEW_IF_NARROW = 4096, 1 << 16


class _Fit:
    """The plans tried for one fit, which share a turned copy of the data where they can."""

    def __init__(
        self, data: Data, problem: Problem, executor: Executor, treatment: GapTreatment | None
    ) -> None:
        self.data, self.problem, self.executor, self.treatment = data, problem, executor, treatment
        self.failed: set[Method] = set()
        self.reads = 0
        self.stack = ExitStack()
        self.turned: tuple[Plan, Cut] | None = None

    def _tiling(self, plan: Plan, executor: Executor) -> Cut:
        if self.turned is not None:
            earlier, tiling = self.turned
            if (earlier.side, earlier.turn) == (plan.side, plan.turn) and earlier.strip <= 2 * plan.strip:
                return tiling
            self.turned = None
            self.stack.close()
        if plan.turn is None:
            source = self.data.source
            if source.in_memory and not executor.checkpoint and (block := whole_block(source, plan.strip)):
                return Cut([Held(block)], {})
            return cut(source, plan.side, plan.strip)
        if plan.turn == "workers":
            return shuffled(self.data.source, plan.side, plan.strip)
        executor = replace(executor, checkpoint=None)
        turn = turned(self.data.source, plan.side, plan.strip, executor, on_disk=plan.turn == "disk")
        self.turned = plan, self.stack.enter_context(turn)
        self.reads += 1
        return self.turned[1]

    def _plans(self, failed: set[Method]) -> list[Plan]:
        return candidate_plans(self.data.source, self.problem, self.executor, failed)

    def _pass_limit(self, plan: Plan) -> int:
        """Krylov passes stop once they have cost what an exact plan would."""
        if plan.solver != "randomized":
            return 0
        exact = cheapest(
            self._plans(self.failed | {("randomized", False), ("randomized", True)}), self.executor
        )
        return _MOST_PASSES if exact is None else int(min(max(6, 6 * exact.cost / plan.cost), _MOST_PASSES))

    def run(self, plan: Plan, start: Array | None) -> Solution:
        source = self.data.source
        while True:
            executor = self.executor.in_lanes(plan.lanes, self.executor.memory - plan.memory)
            reader = Reader(self.problem, self.data.samples, self.treatment, plan.tile, plan.float32)
            passes = Passes(
                plan, self._tiling(plan, executor), reader, executor, (source.n_samples, source.n_features)
            )
            limit = self._pass_limit(plan)
            try:
                return attempt(passes, limit, start, self.reads)
            except NotConverged as stalled:
                error = stalled.args[0]
            self.reads += passes.reads
            plan = self._step_up(plan, error, too_slow=0 < limit <= passes.made)

    def _step_up(self, plan: Plan, error: float, *, too_slow: bool) -> Plan:
        solvers = ["randomized"] if too_slow else ["covariance", "gram", "randomized", plan.solver]
        self.failed |= {(solver, True) for solver in solvers}
        if too_slow or not plan.float32:
            # Only `randomized` can certify zeros that a covariance could not, so it stays a last resort.
            self.failed |= {
                (solver, False) for solver in solvers if solver != "randomized" or solver == plan.solver
            }
        plans = [] if plan.solver == "tsqr" else self._plans(self.failed)
        ill_conditioned = ("covariance", False) in self.failed
        precise = (
            cheapest([plan for plan in plans if plan.solver == "tsqr"], self.executor)
            if ill_conditioned
            else None
        )
        if (following := precise or cheapest(plans, self.executor)) is not None:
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
    executor: Executor,
    plan: Plan,
    treatment: GapTreatment | None = None,
    start: Array | None = None,
) -> Solution:
    """Raises GapsFound at the first gap that `repair` leaves."""
    fit = _Fit(data, problem, executor, treatment)
    n, p = data.source.n_samples, data.source.n_features
    unthreaded = n * p <= (_FEW_IF_NARROW if p <= min(n, NARROW) else _FEW)
    with fit.stack, nullcontext() if unthreaded else threads_for(min(n, p)):
        return fit.run(plan, start)


def solve_by_passes(data: Data, problem: Problem, executor: Executor, start: Array | None = None) -> Solution:
    """`start` holds approximate modes over all the features, for a solver that iterates."""
    check_before_reading(data, problem)
    plan = choose_plan(data.source, problem, executor)
    with naming_infinities(data.source):
        treatment, census = (
            (None, None) if problem.missing == "raise" else plan_repair(data, problem, executor)
        )
        try:
            solution = run_plan(data, problem, executor, plan, treatment, start)
        except GapsFound:
            raise gap_error(data, executor) from None
    if census is None:
        return solution
    filled = census.gaps * (problem.missing == "mean")
    return replace(solution, passes=solution.passes + 1, filled_gaps=filled)
