"""The state of a model with `lags`: the moments of its samples, and a stream of their windows."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.block import Block
from streampca.engine import Executor, Footprint, Reduction
from streampca.errors import InputError
from streampca.models.lags import gram
from streampca.models.lags.edges import Edges
from streampca.models.lags.lagging import (
    LaggedSolution,
    Lagging,
    lagged_features,
    lagged_source,
    refuse_with_lags,
    too_short,
)
from streampca.models.lags.steps import SLACK, LagSeries
from streampca.models.time_settings import NO_METADATA
from streampca.moments import NoScatter, SufficientStatistics
from streampca.preprocess import Design, GapTreatment, SampleMetadata, Scaling, drop_missing
from streampca.readers import Source, read
from streampca.solvers import Data, MaskChanged, Plan, Problem, Solution, Stream, first_plan, solve
from streampca.solvers.gaps import explaining_faults
from streampca.solvers.spectrum import check_before_reading, check_counts, incomplete_base
from streampca.solvers.state import SMALL_BATCH, check_design_fits, in_model_order
from streampca.solvers.stream import rows_dealt_with
from streampca.typing import Array

Moments = SufficientStatistics[Any]


def _absorb(
    design: Design,
    samples: SampleMetadata,
    treatment: GapTreatment | None,
    order: Array | None,
    moments: Moments | None,
    block: Block,
) -> Moments | None:
    parts = (
        drop_missing(in_model_order(part, order), samples, treatment, verify=False)
        for part in block.split_rows(SMALL_BATCH)
    )
    return SufficientStatistics.absorb(moments, parts, design, samples, NoScatter.over)


@dataclass(eq=False)
class LaggedStream:
    """The state of a model with `lags`.

    The samples' moments give the preprocessing. Its multiplier is the weight of each feature of the windows,
    which are an ordinary `Stream`.

    Attributes
    ----------
    problem : Problem
        The options, for the samples before they are lagged.
    sample_dims : tuple of str
        Those of the first data. A later batch may have one as a scalar label.
    moments : SufficientStatistics or None
        Of the samples so far.
    windows : Stream or None
        Of their complete windows.
    edges : Edges or None
        None before the first samples, and in a model that can take no more.
    step, calendar
        As in `Lagging`. The step is 0 until a member has two samples.
    offered : int
        The samples that have been given, empty ones included.
    """

    problem: Problem
    lags: tuple[int, ...]
    sample_dims: tuple[str, ...]
    moments: Moments | None = None
    windows: Stream | None = None
    edges: Edges | None = None
    step: float = 0.0
    calendar: str | None = None
    offered: int = 0

    timed = False
    half_life = None

    @property
    def columns(self) -> Array | None:
        """The unmasked features."""
        return None if self.moments is None else self.moments.columns

    @property
    def _subtracts(self) -> bool:
        problem = self.problem
        return problem.design.width > 1 or problem.has_reference or problem.missing == "drop_features"

    @property
    def _passes_to_measure(self) -> int:
        return 1 + (self.problem.missing != "raise")

    def _lagging(self, moments: Moments) -> Lagging:
        preprocessor, ends = self.problem.preprocessor(moments), self.problem.scaling.ends
        return Lagging(self.lags, self.step, self.calendar, preprocessor, ends, self._subtracts)

    def _problem_of_windows(self, moments: Moments | None) -> Problem:
        problem, scaling, weights = self.problem, self.problem.scaling, None
        if moments is not None and (scaling.standardize or scaling.weights is not None):
            weights = np.zeros(len(self.lags) * scaling.ends[-1])
            features = lagged_features(scaling.ends, len(self.lags))[:, moments.columns]
            weights[features] = problem.factors_of(moments)[1]
        scaling = Scaling(False, weights, scaling.ends * len(self.lags), scaling.epsilons)
        return replace(
            problem, design=Design(problem.design.center), scaling=scaling, missing="raise", given=None
        )

    def _stream_of_windows(self, moments: Moments) -> Stream:
        """Return a stream that goes on from the model's, and leaves that as it is if samples are refused."""
        problem = self._problem_of_windows(moments)
        if self.windows is None:
            return Stream(problem)
        return replace(self.windows, problem=problem, buffer=list(self.windows.buffer))

    def _steps(self, source: Source, executor: Executor) -> LagSeries:
        return LagSeries.read(source, self.sample_dims, executor.memory, self.offered)

    def _measure(self, data: Data, order: Array | None, executor: Executor) -> Moments | None:
        """Make the pass that finds the samples' mask, baseline and variances."""
        source, problem = data.source, self.problem
        check_design_fits(problem, source.n_samples, source.n_features, executor.memory)
        footprint = Footprint(
            "rows",
            SMALL_BATCH,
            per_value=16,
            per_line=32 * problem.design.width,
            state=8 * source.n_features * (6 * problem.regression_rows + 8),
        )
        with explaining_faults(data, executor, order):
            treatment = Stream(problem, columns=self.columns).gap_treatment(data, order, executor)
            update = partial(_absorb, problem.design, data.samples, treatment, order)
            with executor.full_pass(None if treatment is None else treatment.rows) as reading:
                return reading.reduce(Reduction("moments", update, footprint=footprint), source)

    def plan(self, source: Source, executor: Executor) -> Plan:
        """Return the plan with which `fit` starts."""
        if (plan := gram.plan(source, self.problem, self.lags, executor)) is not None:
            return plan
        if not (steps := self._steps(source, executor)).has_dim:
            raise too_short(self.lags)
        view = lagged_source(source, steps.dim, self.lags, np.ones((*source.sample_shape, 1), bool))
        plan = first_plan(view, self._problem_of_windows(None), executor)
        return replace(plan, passes=plan.passes + self._passes_to_measure)

    def fit(self, data: Data, executor: Executor) -> tuple[LaggedSolution, list[Array]]:
        """Solve for the first samples, which may be read several times. Return their runs with values too."""
        source, problem, span = data.source, self.problem, self.lags[-1]
        check_before_reading(data, replace(problem, n_components=None))
        steps = self._steps(source, executor)
        complete, self.step = steps.windows(span, 0.0)
        self.calendar, self.offered = steps.calendar, source.n_samples
        if not complete.any():
            raise too_short(self.lags)
        by_gram = gram.solve_by_gram(data, problem, self.lags, steps, self._subtracts, executor)
        moments = self._measure(data, None, executor) if by_gram is None else by_gram.moments
        if moments is None:
            raise too_short(self.lags)
        counts, lagging = moments.counts, self._lagging(moments)
        if lagging.preprocessor.provisional:
            raise incomplete_base()
        regressors = problem.n_regressors(moments.regression)
        check_counts(replace(problem, n_components=None), counts.rows, counts.weight, 1, regressors)
        present, inner = _present(moments, data), self._problem_of_windows(moments)
        solution: Solution
        if by_gram is None:
            if not (complete := steps.windows(span, self.step, present)[0]).any():
                raise too_short(self.lags)
            view = lagging.view(source, None, data.samples, steps, complete)[0]
            solution = solve(Data(view, NO_METADATA), inner, executor)
            solution = replace(solution, passes=solution.passes + self._passes_to_measure)
        else:
            solution, moments = by_gram, replace(moments, scatter=NoScatter())
        taken, moments.row_ranges, solution.statistics.row_ranges = moments.row_ranges, [], []
        self.moments, statistics = moments, solution.statistics
        if not self._subtracts:
            self.windows = Stream(
                inner, statistics=statistics, offered=self.offered, columns=statistics.columns
            )
            self.edges = Edges.of(source, None, steps, present, span, executor)
        return self._finished(solution, lagging), taken

    def _finished(self, solution: Solution, lagging: Lagging) -> LaggedSolution:
        """Give the windows' solution the scale and the baseline that the samples have."""
        plain, scaling = lagging.preprocessor, self.problem.scaling
        found = replace(
            solution.preprocessor,
            scale=lagging.spread(plain.scale),
            weights=None if plain.weights is None else lagging.spread(plain.weights),
        )
        if self.problem.has_reference:  # then scores are measured from the reference, as without lags
            zero = np.zeros_like(found.mean)
            found = replace(found, origin=zero, coefficients=zero[None], mean=zero, offset=found.mean)
        system = replace(
            solution.eigensystem, standardized=scaling.standardize is True and scaling.weights is None
        )
        parts = {part.name: getattr(solution, part.name) for part in fields(Solution)}
        return replace(LaggedSolution(**parts, lagging=lagging), preprocessor=found, eigensystem=system)

    def check_open(self) -> None:
        """Refuse if the model can take no more samples."""
        if self._subtracts:
            raise InputError(
                "a model with `lags` cannot take samples in batches if it also has `climatology`, "
                "`harmonics`, `base_period`, `detrend` or missing='drop_features', as they would change its "
                "earlier windows: `fit` all the data at once, or give it anomalies"
            )
        if self.moments is not None and self.edges is None:
            raise _no_room_for_edges()

    def _check_calendar(self, calendar: str | None) -> None:
        if self.moments is not None and calendar != self.calendar:
            raise InputError(
                "with `lags`, all samples need times of one kind and calendar, or none: label them alike"
            )

    def add(self, data: Data, order: Array | None, executor: Executor) -> list[Array] | None:
        """Do as `Stream.add` does. A weight of zero marks a sample that is not to be added."""
        self.check_open()
        source, span = data.source, self.lags[-1]
        if not source.n_samples:
            return None
        steps = self._steps(source, executor)
        self._check_calendar(steps.calendar)
        if (new := self._measure(data, order, executor)) is None:
            self.offered += source.n_samples
            return []
        MaskChanged.check(self.columns, new.columns)
        present, taken, new.row_ranges = _present(new, data), new.row_ranges, []
        complete, step = steps.windows(span, self.step, present)
        if (edges := Edges.of(source, order, steps, present, span, executor)) is None:
            raise _no_room_for_edges()
        edges, spanning, step = self._joined(edges, step)
        moments = new if self.moments is None else self.moments.merge(new)
        windows = self._stream_of_windows(moments)
        if complete.any():
            view, order = self._lagging(moments).view(source, order, NO_METADATA, steps, complete)
            windows.add(Data(view, NO_METADATA), order, executor)
        self._take(moments, windows, edges, spanning, executor)
        self.step, self.calendar, self.offered = step, steps.calendar, self.offered + source.n_samples
        return taken

    def _joined(self, edges: Edges, step: float) -> tuple[Edges, Array, float]:
        return (edges, np.empty(0), step) if self.edges is None else self.edges.join(edges, self.lags, step)

    def _take(
        self, moments: Moments, windows: Stream, edges: Edges, spanning: Array, executor: Executor
    ) -> None:
        """Add the windows that span the old samples and the new, and keep the new state."""
        if len(spanning):
            rows = np.empty((len(spanning), spanning[0].size))
            rows[:, lagged_features(self.problem.scaling.ends, len(self.lags))] = spanning
            windows.add(Data(read(rows), NO_METADATA), None, executor.local())
        self.moments, self.windows, self.edges = moments, windows, edges

    def copy(self, executor: Executor, order: Array | None = None) -> LaggedStream:
        """Return a stream with its own state, for a merge."""
        self.check_open()
        if order is not None:
            refuse_with_lags(
                self.lags, "merging models whose features are in different orders", "fit them alike"
            )
        return replace(self, windows=self.windows and self.windows.copy(executor))

    def merge(self, other: LaggedStream, executor: Executor) -> None:
        """Add, and use up, a `copy` of a stream whose options and features agree with this one's."""
        if other.moments is not None and other.windows is not None and (edges := other.edges) is not None:
            self._check_calendar(other.calendar)
            MaskChanged.check(self.columns, other.moments.columns)
            if self.step and other.step and abs(self.step - other.step) >= SLACK * self.step:
                raise InputError(
                    "the models' samples have different steps, and so their `lags` differ: fit them alike"
                )
            if other.calendar is None:  # nothing says that one record follows the other, so a step parts them
                self.edges = self.edges and replace(self.edges, times=self.edges.times - 1)
                edges = replace(edges, times=edges.times + self.offered)
            edges, spanning, self.step = self._joined(edges, self.step or other.step)
            moments = other.moments if self.moments is None else self.moments.merge(other.moments)
            windows, self.calendar = self._stream_of_windows(moments), other.calendar
            windows.merge(other.windows, executor)
            self._take(moments, windows, edges, spanning, executor)
        self.offered += other.offered

    def distance(self, other: LaggedStream) -> float:
        """Return the time between the first samples of two streams, or 0 if they have no times."""
        if self.calendar is None or self.edges is None or other.edges is None:
            return 0.0
        return float(abs(self.edges.times.min() - other.edges.times.min()))

    def for_saving(self, executor: Executor) -> LaggedStream:
        """Return an equivalent stream whose only samples are its edges."""
        return replace(self, windows=self.windows and self.windows.for_saving(executor))

    def solution(self, executor: Executor) -> LaggedSolution | None:
        """Solve for the samples so far. Return None until a window is complete."""
        if self.moments is None or self.windows is None:
            return None
        self.windows.problem = self._problem_of_windows(self.moments)
        solution = self.windows.solution(executor)
        return None if solution is None else self._finished(solution, self._lagging(self.moments))


def _present(moments: Moments, data: Data) -> Array:
    """Mark the samples that a pass has found values in."""
    found = rows_dealt_with(moments.row_ranges, Data(data.source, NO_METADATA))
    return np.ones(data.source.n_samples, bool) if found is None else found


def _no_room_for_edges() -> InputError:
    return InputError(
        "to take samples in batches, a model with `lags` keeps the first and last ones of each member, and "
        "those need more than an eighth of the budget: start again with more `memory`, or `fit` all the data"
    )
