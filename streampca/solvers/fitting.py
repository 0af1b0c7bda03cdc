"""The entry to a fit, which `solver="incremental"` makes through a stream."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from streampca.graph import Executor
from streampca.readers import Source
from streampca.selection import MoreModesNeeded
from streampca.solvers.planner import Plan, choose_plan
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.spectrum import check_before_reading, check_counts, worst_error
from streampca.solvers.stepping import solve_by_passes
from streampca.solvers.stream import Stream
from streampca.typing import Array


def first_plan(source: Source, problem: Problem, executor: Executor) -> Plan:
    """For `incremental`, whose one pass may fall short of `tol`, the figures are of what follows it."""
    if problem.solver != "incremental":
        return choose_plan(source, problem, executor)
    plan = choose_plan(source, replace(problem, solver="auto"), executor)
    return replace(plan, solver="incremental", passes=plan.passes + 1)


def solve(data: Data, problem: Problem, executor: Executor, start: Array | None = None) -> Solution:
    """An eigensystem within `tol`. `start` holds approximate modes over all the features."""
    if problem.solver != "incremental":
        return solve_by_passes(data, problem, executor, start)
    check_before_reading(data, problem)
    passes = 0
    if problem.missing != "mean" and start is None:
        stream, passes = Stream(problem), 1 + (problem.missing != "raise")
        taken = stream.add(data, None, executor)
        with suppress(MoreModesNeeded):
            if (solution := stream.solution(executor)) is not None:
                system, counts = solution.eigensystem, solution.statistics.counts
                check_counts(problem, counts.rows, counts.weight, system.n_features, system.n_regressors)
                if worst_error(system, system.n_modes) <= problem.tol:
                    solution.statistics.taken = taken or []
                    return replace(solution, solver="incremental", passes=passes)
                start = solution.preprocessor.unmask(system.vectors, data.source.n_features)
        stream = solution = None  # type: ignore[assignment]
    # A fit may read its data again, so it goes on to `tol` where one pass fell short.
    refined = solve_by_passes(data, replace(problem, solver="auto"), executor, start)
    return replace(refined, passes=passes + refined.passes)
