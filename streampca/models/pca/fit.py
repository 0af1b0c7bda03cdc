"""Fitting PCA to data that can be read more than once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from streampca.engine import Executor
from streampca.engine.progress import expect_reading
from streampca.errors import InputError
from streampca.layout import describe_sample
from streampca.models.first_data import open_first_data
from streampca.models.inputs import InputSchema
from streampca.models.lags.lagging import checked_lags, refuse_with_lags
from streampca.models.lags.stream import LaggedStream
from streampca.models.options import ModelOptions, executor_for
from streampca.models.pca.result import PCAResult
from streampca.models.result import FitResult
from streampca.models.state import StreamState
from streampca.models.transforms.projection import Project, result_dtype
from streampca.models.transforms.rows import SamplePasses
from streampca.readers import Source
from streampca.readers.source import check_selection
from streampca.readers.xarray_objects import to_dataset
from streampca.solvers import Data, Plan, Problem, Solution, Window, first_plan, solve
from streampca.solvers.spectrum import check_before_reading
from streampca.stats import selection
from streampca.typing import Array, DataLike, PathLike, SampleWeights, StorageOptions


class Fitted(NamedTuple):
    """A solved state with its result, and the samples' unwhitened scores if the solver handed them over."""

    state: StreamState
    result: FitResult
    scores: Array | None


def plan_fit(options: ModelOptions, data: DataLike, storage_options: StorageOptions) -> Plan:
    """Return the plan that `fit_pca` would start with."""
    source, inputs, problem = open_first_data(options, data, storage_options)
    if (lags := checked_lags(options["lags"])) is not None:
        return LaggedStream(problem, lags, source.sample_dims).plan(source, executor_for(options, source))
    check_before_reading(Data(source, inputs.time_settings.samples(source)), problem)
    return first_plan(source, problem, executor_for(options, source))


def fit_pca(
    options: ModelOptions,
    data: DataLike,
    weights: SampleWeights | None,
    checkpoint: PathLike | None,
    storage_options: StorageOptions,
    *,
    scores: bool = False,
) -> Fitted:
    """Fit the data, and ask the solver for its `scores` if they are wanted."""
    source, inputs, problem = open_first_data(options, data, storage_options)
    for what, given in (
        ("`sample_weight`", weights is not None),
        ("`checkpoint`", checkpoint is not None),
        ("n_components='cv'", problem.n_components == "cv"),
    ):
        if given:
            refuse_with_lags(checked_lags(options["lags"]), what)
    if scores and inputs.selection is not None:  # the solver has none for the samples that it leaves out
        scores = not inputs.selection.limits_fit(inputs.read(data, inputs.variables, storage_options))
    if source.labels is not None:
        check_selection(source, samples=True)
    executor = executor_for(options, source)
    running: AbstractContextManager[Executor] = nullcontext(executor)
    if checkpoint is not None:
        from streampca.solvers.checkpoint import checkpointing  # few fits need its imports

        identity = problem, inputs.time_settings.samples(source, weights), options["half_life"]
        running = checkpointing(checkpoint, storage_options, source, identity, executor)
    with running as executor, _explaining_unshared_samples(source, executor):
        fit = partial(_fit, options, source, inputs, weights, executor)
        if problem.n_components != "cv":
            return fit(problem, scores)
        # Cross-validation needs the preprocessing, which a fit of one mode gives.
        count, passes = _cross_validate(
            fit(replace(problem, n_components=1)).result, options, source, weights
        )
        state, result, known = fit(replace(problem, n_components=count), scores)
        state.result = replace(result, report=replace(result.report, passes=passes + result.report.passes))
        return Fitted(state, state.result, known)


def _fit(
    options: ModelOptions,
    source: Source,
    inputs: InputSchema,
    weights: SampleWeights | None,
    executor: Executor,
    problem: Problem,
    scores: bool = False,
) -> Fitted:
    known = map_rows = None

    def solve_for_scores(data: Data, executor: Executor) -> Solution:
        nonlocal known, map_rows
        solution = solve(replace(data, scores=scores), problem=problem, executor=executor)
        known, map_rows = solution.scores, solution.map_rows
        return solution

    state = StreamState.empty(options, inputs, problem, PCAResult)
    state.add(source, None, weights, executor, solve_for_scores)
    result = state.solve(options, "refine")
    if isinstance(state.stream, Window):  # `solve` checks the count for any other
        state.check_enough_samples(result)
    if known is None and map_rows is not None:
        dtype = result_dtype([field.array.dtype for field in source.fields])
        known = map_rows(replace(Project.of(result, None, result.samples(source), dtype), score_scale=None))
    return Fitted(state, result, known)


def _cross_validate(
    result: FitResult, options: ModelOptions, source: Source, weights: SampleWeights | None
) -> tuple[int, int]:
    """Return the number of modes for n_components="cv", and the passes taken so far."""
    anomalies = result.preprocessor.centred().for_blocks(result.inputs.time_settings.samples(source, weights))
    expect_reading(source)
    passes = SamplePasses(source, anomalies, result, executor_for(options, source))
    count = selection.select(result.eigensystem, "cv", passes)
    return max(1, count), result.report.passes + passes.count


@contextmanager
def _explaining_unshared_samples(source: Source, executor: Executor) -> Iterator[None]:
    """Replace an error about gaps by a better one, if two variables have no sample in common.

    That happens after an outer join of different times, and no value of `missing` mends it. Finding out
    takes a pass over the data.
    """
    try:
        yield
    except InputError as error:
        if len(source.fields) < 2 or " gap" not in str(error):
            raise
        data = to_dataset(source).reset_coords(drop=True)
        features = [dim for dim in data.dims if dim not in source.sample_dims]
        held = data.notnull().any(features).transpose(*source.sample_dims)
        present = executor.compute([variable.data for variable in held.values()], "count gaps")
        rows = dict(zip(held, map(np.flatnonzero, present), strict=True))
        for (first, ours), (other, theirs) in combinations(rows.items(), 2):
            if len(ours) and len(theirs) and not np.isin(ours, theirs).any():
                raise InputError(
                    f"{first!r} and {other!r} share no {' and '.join(source.sample_dims)}: one starts at "
                    f"{describe_sample(source, ours[0])}, the other at {describe_sample(source, theirs[0])}, "
                    "and each has gaps wherever the other has values. Give them the same labels before "
                    "merging them, as with assign_coords or resample, or fit them apart"
                ) from None
        raise
