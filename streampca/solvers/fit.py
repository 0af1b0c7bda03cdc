"""A fit: plan for every solver, run the quickest that fits the budget, and fall back until `tol` is met."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil

from dask.utils import format_bytes

from streampca.engine import (
    USABLE,
    BlockCache,
    BlockPlan,
    Executor,
    Partition,
    Resources,
    RowMap,
    block_plans,
    enough_memory,
    scratch_root,
    scratch_space,
)
from streampca.errors import AccuracyError, InputError
from streampca.preprocess import GapTreatment
from streampca.readers import Source
from streampca.solvers.exact import CovarianceSolver, GramSolver, QRSolver
from streampca.solvers.gaps import explaining_faults, plan_gap_treatment
from streampca.solvers.incremental import IncrementalSolver
from streampca.solvers.krylov import KrylovSolver
from streampca.solvers.passes import Passes
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.solver import FitShape, NotConverged, Solver
from streampca.solvers.sparse_krylov import SparseKrylovSolver
from streampca.solvers.spectrum import check_before_reading
from streampca.solvers.state import FEWER_GROUPS, sketch_fits
from streampca.typing import Array

SOLVERS: list[type[Solver]] = [
    CovarianceSolver,
    GramSolver,
    QRSolver,
    KrylovSolver,
    SparseKrylovSolver,
    IncrementalSolver,
]

_MANY_GROUPS = 100  # a climatology of more is the likely cause of a refusal
_QUICK_SECONDS = 0.05  # a plan this quick is taken without comparing the rest
_WORTH_KEEPING = 0.25  # the share of the blocks that a cache for the scores must hold
_NO_SKETCH = 2  # times its time that a plan counts for, if its state would soon need another fit


def solver_names() -> tuple[str, ...]:
    """Return the values that the option `solver` may take."""
    return ("auto", *dict.fromkeys(kind.name for kind in SOLVERS))


@dataclass(frozen=True)
class Plan:
    """How a fit will run.

    Attributes
    ----------
    solver : str
        The method.
    precision : {"float32", "float64"}
        The arithmetic of its large products.
    passes : int
        The reads of the source. For "randomized" this is typical, not certain.
    memory : int
        The bytes by which the process, or each worker, grows.
    scratch : int
        The bytes of scratch files, here or on all the workers together.
    threads : int
        Those that work on the data at once, in this process or in each worker.
    turn : {None, "memory", "disk", "workers", "reread"}
        How data is rechunked if its chunks lie the wrong way: into a copy in memory or on disk, by a shuffle
        between the workers in each pass, or by reading a chunk several times.
    """

    solver: str
    precision: str
    passes: int
    memory: int
    scratch: int
    turn: str | None
    method: Solver = field(repr=False)
    blocks: BlockPlan = field(repr=False)
    seconds: float = field(repr=False)
    sketch: bool = field(repr=False)
    block_passes: int = field(repr=False)  # the passes over the blocks, whether those come from a copy or not

    @property
    def threads(self) -> int:
        return self.blocks.threads

    def __str__(self) -> str:
        return (
            f"{self.solver} in {self.precision}: {self.passes} pass{'es' * (self.passes != 1)}, "
            f"{format_bytes(self.memory)} of memory, {format_bytes(self.scratch)} of scratch"
        )


def _plans_of(
    solver: Solver, source: Source, shape: FitShape, resources: Resources, penalty: int
) -> list[Plan]:
    footprint = solver.estimate(shape, resources)
    plans = [
        Plan(
            solver.name,
            "float32" if solver.float32 else "float64",
            (1 if blocks.copies else footprint.cost.passes) + (shape.problem.missing != "raise"),
            blocks.memory,
            blocks.scratch,
            blocks.rechunk,
            solver,
            blocks,
            penalty * solver.expected_seconds(blocks.seconds),
            shape.sketch,
            footprint.cost.passes,
        )
        for blocks in block_plans(source, footprint, resources)
    ]
    if shape.sketch and any(plan.memory > resources.memory for plan in plans):  # no reason to refuse a fit
        plans += _plans_of(solver, source, shape._replace(sketch=False), resources, _NO_SKETCH)
    return plans


def _candidate_plans(source: Source, problem: Problem, resources: Resources) -> Iterator[list[Plan]]:
    """Yield the plans of each solver that the options allow, whether they fit the budget or not."""
    shape = FitShape.of(source, problem, sketch=sketch_fits(source.n_features, problem, resources.memory))
    kinds = [
        kind
        for kind in problem.solvers or SOLVERS
        if problem.solver == kind.name or (problem.solver == "auto" and kind.automatic)
    ]
    groups = [solvers for kind in kinds if (solvers := list(kind.candidates(shape)))]
    for solvers in sorted(groups, key=lambda solvers: solvers[0].side(shape)):
        plans = [plan for solver in solvers for plan in _plans_of(solver, source, shape, resources, 1)]
        # As in `block_plans`, a scratch disk is not used where the solver can do without, by either axis.
        direct = {
            (p.precision, p.blocks.threads) for p in plans if not p.turn and p.memory <= resources.memory
        }
        yield [p for p in plans if p.turn != "disk" or (p.precision, p.blocks.threads) not in direct]


def _all_plans(source: Source, problem: Problem, resources: Resources) -> list[Plan]:
    return [plan for plans in _candidate_plans(source, problem, resources) for plan in plans]


def _quickest(plans: list[Plan], memory: int) -> Plan | None:
    return min((plan for plan in plans if plan.memory <= memory), key=lambda plan: plan.seconds, default=None)


def least_memory(source: Source, problem: Problem, executor: Executor) -> int:
    """Return a budget that would hold the fit: the least, if that is more than the present one."""
    plans = _all_plans(source, problem, executor.resources)
    if fitting := [plan.memory for plan in plans if plan.memory <= executor.memory]:
        return min(fitting)
    shape = FitShape.of(source, problem, sketch=False)
    return min(max(plan.memory, ceil(plan.method.least_budget(shape))) for plan in plans)


def first_plan(source: Source, problem: Problem, executor: Executor) -> Plan:
    """Return the plan with which a fit starts, or refuse the fit if none is within the budget."""
    plans: list[Plan] = []
    best = None
    for more in _candidate_plans(source, problem, executor.resources):
        plans += more
        if (best := _quickest(plans, executor.memory)) is not None and best.seconds < _QUICK_SECONDS:
            break
    if best is not None:
        return best
    if not plans:
        raise InputError(f"the rule {problem.n_components!r} needs every eigenvalue: choose another `solver`")
    n, p = source.n_samples, source.n_features
    advice = (
        "set `n_components`" if problem.n_components is None else "ask for fewer modes, or use smaller chunks"
    )
    if (terms := problem.design.cycle_width - 1) > _MANY_GROUPS:
        advice = f"{FEWER_GROUPS}, as the climatology has {terms} terms"
    with_disk = _all_plans(source, problem, replace(executor.resources, any_scratch=True))
    if scratch := [plan.scratch for plan in with_disk if plan.memory <= executor.memory]:
        advice = (
            f"set Dask's `temporary-directory` to a disk with {format_bytes(ceil(min(scratch) / 0.9))} free "
            f"for scratch files ({scratch_root()} offers {format_bytes(scratch_space())})"
        )
    needed = enough_memory(least_memory(source, problem, executor))
    raise InputError(
        f"{problem.expected_modes(min(n, p))} modes of {n} samples by {p} features do not fit a budget of "
        f"{format_bytes(executor.memory)}: set memory={needed}, or {advice}"
    )


def _can_reuse(copied: BlockPlan, wanted: BlockPlan) -> bool:
    """Return whether the rechunked copy that was made for one plan will do for another."""
    same_layout = (copied.axis, copied.rechunk) == (wanted.axis, wanted.rechunk)
    return same_layout and copied.block <= 2 * wanted.block


class _Attempts:
    """The plans that one fit tries in turn. They share a rechunked copy of the data where they can."""

    def __init__(
        self, data: Data, problem: Problem, executor: Executor, treatment: GapTreatment | None
    ) -> None:
        self.data, self.problem, self.executor, self.treatment = data, problem, executor, treatment
        self.failures: list[tuple[Solver, NotConverged]] = []
        self.reads = 0
        self.stack = ExitStack()
        self.copy: tuple[BlockPlan, Partition] | None = None

    def run(self, plan: Plan, start: Array | None) -> Solution:
        while True:
            executor, partition = self.executor.following(plan.blocks), self._partition(plan.blocks)
            cache = self._cache_for_scores(plan, executor)
            passes = Passes(
                self.data,
                self.problem,
                self.treatment,
                executor if cache is None else replace(executor, spare=0),
                plan.blocks,
                partition if cache is None else cache.through(partition),
                plan.solver,
                plan.method.float32,
                plan.sketch,
                start,
                partial(self._fallback_cost, plan),
            )
            try:
                passes.expect(plan.block_passes)
                solution = plan.method.solve(passes)
                if cache is not None:
                    solution = replace(solution, map_rows=self._map_rows(executor, cache.through(partition)))
                return replace(solution, passes=self.reads + self._reads(passes))
            except NotConverged as failure:
                failure.__traceback__ = failure.__context__ = None  # they hold the solver's arrays
                self.failures.append((plan.method, failure))
                start = start if failure.start is None else failure.start
            self.reads += self._reads(passes)
            del (
                passes,
                partition,
                cache,
            )  # they may hold a copy of the data, for which the next plan has no room
            plan = self._next_plan()

    def _cache_for_scores(self, plan: Plan, executor: Executor) -> BlockCache | None:
        """Make a cache for the blocks of a solver that has no scores of its own, if it would hold enough."""
        source, blocks = self.data.source, plan.blocks
        by_rows = blocks.axis == "rows" and not (blocks.readers or blocks.copies or source.in_memory)
        if not (self.data.scores and by_rows):
            return None
        modes = self.problem.n_components if isinstance(self.problem.n_components, int) else source.n_features
        room = int(executor.spare * USABLE) - 8 * source.n_samples * modes
        enough = room >= _WORTH_KEEPING * source.n_samples * source.n_features * source.item_size
        return BlockCache(room) if enough and executor.resources.shares_memory else None

    def _map_rows(self, executor: Executor, partition: Partition) -> Callable[[RowMap], Array]:
        executor = replace(executor, checkpoint=None, spare=0)
        return partial(
            executor.map_blocks, partition=partition, n_samples=self.data.source.n_samples, name="transform"
        )

    def _reads(self, passes: Passes) -> int:
        """Count the passes that have read the source, and not a copy of it."""
        return 0 if self.copy is not None else passes.made - passes.from_cache

    def _partition(self, blocks: BlockPlan) -> Partition:
        if self.copy is not None and _can_reuse(self.copy[0], blocks):
            return self.copy[1]
        self.copy = None
        self.stack.close()
        partition = self.stack.enter_context(self.executor.partition(self.data.source, blocks))
        if blocks.copies and not blocks.cache:
            self.copy, self.reads = (blocks, partition), self.reads + 1
        return partition

    def _remaining_plans(self) -> list[Plan]:
        """List the plans that may succeed where those so far have failed."""
        problem = self.problem
        if any(solver.falls_back_to_auto for solver, _ in self.failures):
            problem = replace(problem, solver="auto")
        failures = [pair for pair in self.failures if not pair[0].falls_back_to_auto]
        plans = _all_plans(self.data.source, problem, self.executor.resources)
        return [
            plan
            for plan in plans
            if all(failed.may_fall_back_to(plan.method, why) for failed, why in failures)
        ]

    def _fallback_cost(self, plan: Plan) -> float:
        others = [other for other in self._remaining_plans() if other.solver != plan.solver]
        return (
            float("inf")
            if (best := _quickest(others, self.executor.memory)) is None
            else best.seconds / plan.seconds
        )

    def _next_plan(self) -> Plan:
        (failed, failure), plans, memory = self.failures[-1], self._remaining_plans(), self.executor.memory
        # Data that is too ill-conditioned for float64 products is best left to a solver that squares nothing.
        ill_conditioned = failed.accuracy_rank == 1 and not failure.too_slow and not failed.falls_back_to_auto
        precise = [plan for plan in plans if ill_conditioned and plan.method.accuracy_rank > 1]
        if (plan := _quickest(precise, memory) or _quickest(plans, memory)) is not None:
            return plan
        remedy = "leave solver='auto', " if self.problem.solver != "auto" else ""
        if plans:
            remedy = f"set memory={enough_memory(min(plan.memory for plan in plans))}, "
        raise AccuracyError(
            f"the {failed.name} solver cannot reach tol={self.problem.tol:g} on this data (its error may be "
            f"{min(failure.error, 1):.1g} or more): {remedy}ask for fewer modes, or raise `tol`"
        )


def run_plan(
    data: Data,
    problem: Problem,
    executor: Executor,
    plan: Plan,
    treatment: GapTreatment | None = None,
    start: Array | None = None,
) -> Solution:
    """Run `plan` and any fallbacks. Raise `GapsFound` at the first gap that `treatment` leaves."""
    attempts = _Attempts(data, problem, executor, treatment)
    with attempts.stack, executor.dense_algebra(min(data.source.n_samples, data.source.n_features)):
        return attempts.run(plan, start)


def solve(data: Data, problem: Problem, executor: Executor, start: Array | None = None) -> Solution:
    """Find the eigensystem to within `tol`. `start` holds approximate modes over all the features."""
    check_before_reading(data, problem)
    plan = first_plan(data.source, problem, executor)
    with explaining_faults(data, executor):
        if problem.missing == "raise":
            return run_plan(data, problem, executor, plan, None, start)
        treatment, counts = plan_gap_treatment(data, problem, executor)
        solution = run_plan(data, problem, executor, plan, treatment, start)
    return replace(
        solution, passes=solution.passes + 1, filled_gaps=counts.gaps * (problem.missing == "mean")
    )
