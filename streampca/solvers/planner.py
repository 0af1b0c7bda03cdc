"""The cheapest way to fit that stays inside the budget, from shape and chunks alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
from dask.utils import format_bytes

from streampca.errors import InputError
from streampca.graph import Executor, Side, scratch_space
from streampca.readers import Source
from streampca.selection import NEED_ALL_MODES
from streampca.solvers.costs import Costs, Turn, Way, enough_memory, sketch_fits
from streampca.solvers.problem import Problem

Method = tuple[str, bool]  # a solver, and whether its products are float32

SMALL = 1 << 18  # values that one thread takes in one piece
_BRIEF = 5e8  # the same for tall data, in multiplications
_SINGLE = 2e9  # multiplications from which float32 is tried
_NO_SKETCH = 2  # times its cost that a plan counts for, if its state would soon need another fit
_CACHED = 1 << 17
_SIDES: tuple[Side, Side] = ("rows", "columns")
_TILE_LINES = {"tsqr": 8192, "randomized": 256, "covariance": 2048, "gram": 2048}


@dataclass(frozen=True)
class Plan:
    """How a fit will run.

    Attributes:
        solver, precision: the method, and the arithmetic of its large products.
        passes: reads of the source. For `randomized` this is typical, not certain.
        memory, scratch: bytes of growth in memory, and of scratch files.
        side: whether it reads strips of whole rows or of whole columns.
        turn: where data that is chunked the other way is kept meanwhile. "workers" turn it in each pass.
        lanes: strips in work at once.
        strip, tile: values read, and values multiplied, at a time.
        basis_blocks: how many blocks `randomized` keeps before it restarts.
        cost: the time, for comparing plans.
        sketch: whether a truncated state gets a sketch of what it lacks.
    """

    solver: str
    precision: str
    passes: int
    memory: int
    scratch: int
    side: Side
    turn: Turn
    lanes: int
    strip: int
    tile: int
    basis_blocks: int
    cost: float
    sketch: bool = False

    @property
    def float32(self) -> bool:
        return self.precision == "float32"

    @property
    def rereads(self) -> bool:
        """Whether each pass reads the source."""
        return self.turn in (None, "workers")

    def __str__(self) -> str:
        return (
            f"{self.solver} in {self.precision}: {self.passes} pass{'es' * (self.passes != 1)}, "
            f"{format_bytes(self.memory)} of memory, {format_bytes(self.scratch)} of scratch"
        )


def _methods(costs: Costs) -> Iterator[tuple[str, Side, bool]]:
    n, p, problem = costs.source.n_samples, costs.source.n_features, costs.problem
    narrow = min(n, p)
    # float32 is worth its risk of a second pass where products dominate and only leading modes count.
    coarse = all(field.packed or np.can_cast(field.array.dtype, np.float32) for field in costs.source.fields)
    float32 = coarse and problem.tol >= 4e-7 and 4 * costs.modes <= narrow
    float32 = float32 and n * p * narrow >= _SINGLE and not isinstance(problem.n_components, str)
    sides = [_SIDES[p > n]] if n * p <= SMALL else _SIDES
    for fast in dict.fromkeys([float32, False]):
        yield "covariance", "rows", fast
        yield "gram", "columns", fast
        if problem.n_components not in NEED_ALL_MODES:
            yield from (("randomized", side, fast) for side in sides)
    yield from (("tsqr", side, False) for side in sides)


def _turns(costs: Costs) -> list[Turn]:
    if costs.executor.client is not None:
        return [None, "workers"]
    if costs.source.in_memory:
        return [None]
    return [None, "memory", "disk"] if costs.total < 0.9 * scratch_space() else [None, "memory"]


def _roomiest(costs: Costs, way: Way) -> Plan:
    """With the largest tiles that fit, or else with the smallest."""
    size = costs.size(way.side)
    wanted = min(max(size * _TILE_LINES[way.solver], 1 << 20), 1 << 23)
    way = way._replace(tile=max(size, min(wanted, costs.values, max(SMALL, costs.values // (2 * way.lanes)))))
    while (memory := costs.memory(way)) > costs.executor.memory and way.tile > size:
        way = way._replace(tile=max(size, way.tile * 2 // 3))
    if way.sketch and memory > costs.executor.memory:  # which is no reason to refuse a fit
        plan = _roomiest(costs, way._replace(sketch=False))
        return replace(plan, cost=plan.cost * _NO_SKETCH)
    return Plan(
        solver=way.solver,
        precision="float32" if way.float32 else "float64",
        passes=(1 if way.kept else way.sweeps) + (costs.problem.missing != "raise"),
        memory=memory,
        scratch=costs.total * (way.turn == "disk"),
        side=way.side,
        turn=way.turn,
        lanes=way.lanes,
        strip=costs.strip(way),
        tile=way.tile,
        basis_blocks=way.blocks,
        cost=costs.seconds(way),
        sketch=way.sketch,
    )


def candidate_plans(
    source: Source, problem: Problem, executor: Executor, failed: Collection[Method]
) -> list[Plan]:
    """Plans for the methods that are left, whether they fit or not."""
    costs = Costs(source, problem, executor)
    turns, cores = _turns(costs), executor.cores
    lane_counts = {1} if costs.values <= SMALL else {max(1, cores >> shift) for shift in range(10)}
    sketch = sketch_fits(source.n_features, problem, executor.memory)
    plans = [
        _roomiest(costs, Way(solver, side, float32, turn, lanes, 0, blocks, sketch))
        for solver, side, float32 in _methods(costs)
        if problem.solver in ("auto", solver) and (solver, float32) not in failed
        for turn in turns
        for lanes in lane_counts
        for blocks in ((6, 4, 3) if solver == "randomized" else (0,))
    ]
    # The speed of a scratch disk is unknown, so it is not used merely to save decoding.
    direct = {
        (plan.solver, plan.precision, plan.lanes)
        for plan in plans
        if plan.turn is None and plan.memory <= executor.memory
    }
    return [
        plan
        for plan in plans
        if plan.turn != "disk" or (plan.solver, plan.precision, plan.lanes) not in direct
    ]


def cheapest(plans: list[Plan], executor: Executor) -> Plan | None:
    fitting = [plan for plan in plans if plan.memory <= executor.memory]
    return min(fitting, key=lambda plan: plan.cost, default=None)


def _obvious_plan(source: Source, problem: Problem, memory: int) -> Plan | None:
    """For data so small that comparing plans, or starting threads, would take longer than the fit."""
    n, p = source.n_samples, source.n_features
    brief = n * p <= SMALL or (p <= n and n * p * (p + 64) <= _BRIEF)
    if not brief or problem.solver != "auto" or problem.missing != "raise" or not source.in_memory:
        return None
    tile = n * p if p > n else min(n * p, max(_CACHED, 512 * p))
    generous = 8 * (16 * max(tile, p * min(n, p)) + n * p + 16 * (n + p) * (problem.design.width + 2))
    if generous > memory // 2:
        return None
    solver, side = ("covariance", _SIDES[0]) if p <= n else ("gram", _SIDES[1])
    return Plan(solver, "float64", 1 + (p > n), generous, 0, side, None, 1, n * p, tile, 0, 0.0)


def choose_plan(source: Source, problem: Problem, executor: Executor) -> Plan:
    if (plan := _obvious_plan(source, problem, executor.memory)) is not None:
        return plan
    n, p = source.n_samples, source.n_features
    plans = candidate_plans(source, problem, executor, ())
    if not plans:
        raise InputError(f"the rule {problem.n_components!r} needs every eigenvalue: choose another `solver`")
    if (plan := cheapest(plans, executor)) is not None:
        return plan
    modes = problem.expected_modes(min(n, p))
    advice = (
        "set `n_components`" if problem.n_components is None else "ask for fewer modes, or use smaller chunks"
    )
    raise InputError(
        f"{modes} modes of {n} samples by {p} features do not fit a budget of "
        f"{format_bytes(executor.memory)}: "
        f"set memory={enough_memory(min(plan.memory for plan in plans))}, or {advice}"
    )
