"""A fit of two fields: open and join them, plan each solver, and run the quickest that fits the budget."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from dask.utils import format_bytes

from streampca.eigensystem import Eigensystem
from streampca.engine import BlockPlan, Cost, Executor, Footprint, enough_memory
from streampca.engine.partition import smallest_block
from streampca.engine.progress import expect_reading
from streampca.errors import AccuracyError, InputError
from streampca.models.coupled.analyses import Analysis, CanonicalCorrelation, Inaccurate, Modes
from streampca.models.coupled.iteration import Iteration
from streampca.models.coupled.join import joined, side_by_side
from streampca.models.coupled.pairs import naming, split_options
from streampca.models.coupled.passes import JointPasses, Measured, first_passes
from streampca.models.coupled.result import CoupledResult
from streampca.models.coupled.stamps import Stamping
from streampca.models.first_data import open_first_data
from streampca.models.inputs import InputSchema, TrendSamples
from streampca.models.options import ModelOptions, executor_for, one_of
from streampca.models.result import FitResult, Report
from streampca.moments import NoScatter, ScatterMatrix
from streampca.preprocess import GapTreatment
from streampca.readers.source import check_selection
from streampca.solvers import Data, Problem
from streampca.solvers.exact import CovarianceSolver, GramSolver
from streampca.solvers.gaps import explaining_faults, plan_gap_treatment
from streampca.solvers.krylov import Widths
from streampca.solvers.passes import Passes
from streampca.solvers.solver import EIGEN_FLOPS, FLOAT32_FLOPS, FitShape
from streampca.solvers.spectrum import check_before_reading
from streampca.typing import Array, DataLike, StorageOptions

SOLVERS = ("gram", "covariance", "randomized")
_TYPICAL_PASSES = 12  # of the iteration
_EXACT_SECONDS = 1.0  # worth spending on a solver that gives the total squared covariance exactly
_BASIS_BLOCKS = (8, 5, 3)
_ROOMY = 1.5  # times the least budget, in which blocks would be so thin as to be slow


@dataclass(frozen=True, eq=False)
class _Field:
    """One of the two fields, with only the samples that the other has too."""

    options: ModelOptions
    inputs: InputSchema
    data: Data
    problem: Problem
    executor: Executor
    n_offered: int


class _Plan(NamedTuple):
    """How a solver would read each field, and both together unless it is "gram"."""

    solver: str
    own: list[BlockPlan]
    joint: BlockPlan | None
    memory: int
    seconds: float
    basis_blocks: int = 0


class _Fit:
    """The fit of two opened fields. Each has half the budget for passes of its own."""

    def __init__(
        self, options: ModelOptions, fields: Sequence[_Field], analysis: Analysis, loaded: int
    ) -> None:
        self.fields, self.analysis, self.loaded = fields, analysis, loaded
        self.source = side_by_side(*(field.data.source for field in fields))
        executor = executor_for(options, self.source)
        self.budget, self.executor = executor.memory, replace(executor, memory=executor.memory - loaded)
        self.sizes = [field.data.source.n_features for field in fields]
        self.vectors = analysis.vectors(self.sizes)
        self.width = Widths.of(self.vectors, max(self.sizes)).usual
        self.filled, self.own_reads, self.joint_reads = [0, 0], [0, 0], 0

    def _keeps_matrices(self, solver: str) -> bool:
        """Whether the first passes sum each field's own matrix."""
        return solver == "gram" or (
            solver == "covariance" and isinstance(self.analysis, CanonicalCorrelation)
        )

    def _own_footprint(self, field: _Field, solver: str) -> Footprint:
        source, by_columns = field.data.source, solver == "gram"
        shape = FitShape(source.n_samples, source.n_features, 0, field.problem, False, False)
        method = GramSolver("columns") if by_columns else CovarianceSolver("rows")
        if not self._keeps_matrices(solver):
            return method.footprint(shape, state=0, final=0, lines=64, cost=Cost())
        footprint = method.estimate(shape._replace(modes=self.vectors), field.executor.resources)
        if not by_columns:
            return footprint
        maps = 24 * self.analysis.k * source.n_features * (2 - field.executor.resources.shares_memory)
        return footprint._replace(
            final=max(footprint.final, 24 * source.n_samples**2) + maps / 2, collected=maps
        )

    def _joint_footprint(self, solver: str, basis_blocks: int) -> Footprint:
        (p, q), n, total = self.sizes, self.source.n_samples, sum(self.sizes)
        baselines = sum(
            8 * size * (12 + 4 * f.problem.regression_rows)
            for size, f in zip(self.sizes, self.fields, strict=True)
        )
        state, held = 16 * self.vectors * total, 8 * self.vectors * total
        final, cost = 24 * self.analysis.k * total, Cost(per_value=12 * self.vectors / FLOAT32_FLOPS)
        if solver == "randomized":
            state = max(state, 8 * self.width * total)
            held, final = 8 * self.width * total * (2 * basis_blocks + 1), max(final, 2 * state)
            cost = Cost(_TYPICAL_PASSES, _TYPICAL_PASSES, per_value=8 * self.width / FLOAT32_FLOPS)
        elif self._keeps_matrices(solver):
            final = max(final, 8 * (p * p + q * q + 5 * max(p, q) ** 2))
        else:
            state, final = max(state, 8 * p * q), max(final, 8 * (4 * p * q + 6 * min(p, q) ** 2))
            cost = Cost(
                2, 1, per_value=4 * p * q / total / FLOAT32_FLOPS, final=10 * p * q * min(p, q) / EIGEN_FLOPS
            )
        # Rows are read as thick as the thickest chunks, and so as many chunks at once of the other field.
        thickest, widest = (
            smallest_block(self.source, "rows") // total,
            smallest_block(self.source, "columns") // n,
        )
        reading = 2 * self.source.item_size * (thickest * widest - smallest_block(self.source, None))
        return Footprint(
            sub_block=min(max(256 * total, 1 << 20), 1 << 23),
            per_value=16 + 16 * any(field.problem.missing != "raise" for field in self.fields),
            per_line=16 * self.width + 32 * max(field.problem.design.width for field in self.fields),
            per_thread=state + reading,
            state=state,
            shared=baselines + held + 32 * n * any(f.problem.design.width > 1 for f in self.fields) + 4 * n,
            final=final + state,
            cost=cost,
        )

    def plans(self, solver: str) -> Iterator[_Plan]:
        """Yield the ways to run a solver, whether they fit the budget or not."""
        own = [
            field.executor.plan(field.data.source, self._own_footprint(field, solver))
            for field in self.fields
        ]
        memory, seconds = 2 * max(plan.memory for plan in own), sum(plan.seconds for plan in own)
        if solver == "gram":
            yield _Plan(solver, own, None, memory + self.loaded, seconds)
            return
        for blocks in _BASIS_BLOCKS if solver == "randomized" else (0,):
            joint = self.executor.plan(self.source, self._joint_footprint(solver, blocks))
            # A small basis restarts sooner.
            time = seconds + (joint.seconds * (1 + 4 / blocks) + _EXACT_SECONDS if blocks else joint.seconds)
            yield _Plan(solver, own, joint, max(memory, joint.memory) + self.loaded, time, blocks)

    def _treatment(self, number: int, rows: Array | None = None) -> GapTreatment | None:
        """Plan a field's treatment of gaps, in some rows or in all. Any but the default takes a pass."""
        field = self.fields[number]
        if field.problem.missing == "raise":
            return None
        weights = None if rows is None else rows.astype(float)
        data = replace(field.data, samples=replace(field.data.samples, weights=weights))
        with naming(number), explaining_faults(data, field.executor):
            treatment, counts = plan_gap_treatment(data, field.problem, field.executor)
        self.filled[number] = counts.gaps * (field.problem.missing == "mean")
        self.own_reads[number] += 1
        return treatment

    @cached_property
    def treatments(self) -> list[GapTreatment | None]:
        return [self._treatment(0), self._treatment(1)]

    def run(self, plan: _Plan) -> tuple[list[Measured], Modes]:
        expect_reading(
            self.source, _TYPICAL_PASSES if plan.basis_blocks else 3 - self._keeps_matrices(plan.solver)
        )
        with ExitStack() as stack:
            both = [
                Passes(
                    field.data,
                    field.problem,
                    treatment,
                    field.executor.following(blocks),
                    blocks,
                    stack.enter_context(field.executor.partition(field.data.source, blocks)),
                    plan.solver,
                )
                for field, blocks, treatment in zip(self.fields, plan.own, self.treatments, strict=True)
            ]
            stack.callback(self._count_reads, both)
            start = ScatterMatrix.over if self._keeps_matrices(plan.solver) else NoScatter.over
            fields = first_passes(both, start, self._treatment)
            if plan.joint is None:
                return fields, self.analysis.from_gram_matrices(fields)
        with self.executor.partition(self.source, plan.joint) as partition:
            passes = JointPasses(fields, self.executor, plan.joint, partition, plan.solver)
            try:
                if not plan.basis_blocks:
                    return fields, self.analysis.from_covariances(fields, passes)
                sizes, seed = [len(field.squares) for field in fields], self.fields[0].problem.seed
                iteration = Iteration(
                    passes, self.analysis.products, sizes, self.width, plan.basis_blocks, seed
                )
                return fields, self.analysis.from_iteration(fields, iteration)
            finally:
                self.joint_reads += 1 if plan.joint.copies else passes.made

    def _count_reads(self, both: Sequence[Passes]) -> None:
        for number, passes in enumerate(both):
            self.own_reads[number] += 1 if passes.blocks.copies else passes.made

    def solve(self, solvers: Sequence[str]) -> tuple[str, list[Measured], Modes]:
        """Run the quickest plan, and then any other that may reach `tol` where it has not."""
        plans, reason = [plan for solver in solvers for plan in self.plans(solver)], ""
        while fitting := [plan for plan in plans if plan.memory <= self.budget]:
            plan = min(fitting, key=lambda plan: plan.seconds)
            try:
                return plan.solver, *self.run(plan)
            except Inaccurate as failure:
                reason = str(failure)
            # Gram matrices square the singular values of MCA, and an iteration may be only too slow.
            retry = plan.basis_blocks or (plan.solver == "gram" and not self._keeps_matrices("covariance"))
            plans = [other for other in plans if retry and other.solver != plan.solver]
        needed = enough_memory(_ROOMY * min((plan.memory for plan in plans), default=0))
        if reason:
            more = f", set memory={needed}" if plans else ""
            raise AccuracyError(
                f"tol={self.analysis.tol:g} cannot be reached, as {reason}{more}, or raise `tol`"
            )
        fewer = "ask for fewer"
        if isinstance(self.analysis, CanonicalCorrelation):
            self.analysis.kept(self.sizes, self.source.n_samples)  # it refuses what no budget would help
            fewer = "set a small `n_pca`"
        raise InputError(
            f"{self.analysis.k} modes of {self.source.n_samples} samples by {self.sizes[0]} and "
            f"{self.sizes[1]} features do not fit a budget of {format_bytes(self.budget)}: "
            f"set memory={needed}, or {fewer}"
        )


def _open(
    options: ModelOptions, data: Sequence[DataLike], storage_options: StorageOptions
) -> tuple[list[_Field], int]:
    """Open and join both fields. Return them, and the bytes that joining has loaded."""
    opened, own_options = [], split_options(options)
    for number, (own, each) in enumerate(zip(own_options, data, strict=True)):
        with naming(number):
            if isinstance(each, Iterator):
                raise InputError("an iterator can be read only once: give files or an array")
            opened.append(open_first_data(own, each, storage_options))
            check_selection(opened[-1][0], samples=True)
    *sources, loaded = joined(opened[0][0], opened[1][0], executor_for(options).memory)
    fields = []
    for number, (source, (whole, inputs, problem)) in enumerate(zip(sources, opened, strict=True)):
        if inputs.trend_samples is not None:
            inputs = replace(inputs, trend_samples=TrendSamples.of(source))
        with naming(number):
            own_data = Data(source, inputs.time_settings.samples(source))
            check_before_reading(own_data, problem)
        executor = executor_for(options, source)
        executor = replace(executor, memory=(executor.memory - loaded) // 2)
        fields.append(_Field(own_options[number], inputs, own_data, problem, executor, whole.n_samples))
    return fields, loaded


def fit_coupled(
    options: ModelOptions, analysis: Analysis, data: Sequence[DataLike], storage_options: StorageOptions
) -> CoupledResult:
    """Fit the analysis to the data of x and y."""
    wanted = one_of("solver", options["solver"], ("auto", *SOLVERS))
    fields, loaded = _open(options, data, storage_options)
    fit = _Fit(options, fields, analysis, loaded)
    solver, measured, modes = fit.solve(SOLVERS if wanted == "auto" else [wanted])
    counts = measured[0].first.statistics.counts
    divisor, results = fields[0].problem.divisor(counts), []
    report = Report(
        solver,
        passes=max(fit.own_reads) + fit.joint_reads,
        masked_features=sum(fit.sizes) - sum(len(own.squares) for own in measured),
        skipped_samples=sum(field.n_offered for field in fields) - fit.source.n_samples - counts.rows,
        filled_gaps=sum(fit.filled),
        constant_features=sum(int((own.squares == 0).sum()) for own in measured),
        notes=dict(sum((Counter(field.data.source.notes) for field in fields), Counter[str]())),
    )
    canonical = isinstance(analysis, CanonicalCorrelation)
    for field, own, maps in zip(fields, measured, modes.maps, strict=True):
        system = Eigensystem(
            modes.errors,  # `CoupledResult.of_modes` finds the values
            modes.errors,
            maps.weights,
            own.squares / divisor,
            counts.weight,
            counts.effective,
            counts.rows - own.freedom,
            field.problem.ddof,
        )
        results.append(
            FitResult.of(
                {**field.options, "whiten": canonical}, field.inputs, own.preprocessor(), system, report
            )
        )
        # The scores of CCA have unit sums of squares, and are to have unit variance.
        for part in maps[1:]:
            part /= divisor**0.5 if canonical else divisor
        maps.weights[...] *= divisor**0.5 if canonical else 1
    total = modes.total if canonical else modes.total / divisor**2
    stampings = tuple(
        Stamping.between(given.data.source, other.data.source)
        if other.inputs.time_settings.needs_dates or other.inputs.time_settings.calendar
        else None
        for given, other in (fields, fields[::-1])
    )
    return CoupledResult.of_modes(results, modes._replace(total=total), stampings)
