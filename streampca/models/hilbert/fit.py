"""Fitting Hilbert PCA, and scoring real data with it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from streampca.engine import USABLE, RowMap, enough_memory
from streampca.errors import InputError
from streampca.models.even_steps import TimeSteps
from streampca.models.first_data import open_first_data
from streampca.models.hilbert.problem import PairedScaling, SignalProblem, empty_sample
from streampca.models.hilbert.result import HilbertResult, HilbertSettings
from streampca.models.hilbert.signals import AnalyticSignal, ComplexSignal
from streampca.models.hilbert.solvers import ComplexProblem, HilbertProblem
from streampca.models.options import ModelOptions, checked_count, executor_for, one_of, require
from streampca.models.transforms.mapper import RowMapper
from streampca.readers import Source, read
from streampca.readers.complex_parts import PART, has_parts, in_pairs, is_complex, split_parts
from streampca.readers.source import check_selection
from streampca.solvers import Data, solve
from streampca.typing import Array, DataLike, StorageOptions


def _analytic_signal(source: Source, padded: bool) -> AnalyticSignal:
    steps = TimeSteps.of(source, "the Hilbert transform", holes=False)
    return AnalyticSignal(source.sample_shape, steps.axis, padded)


def _for_parts(options: ModelOptions, source: Source) -> dict[str, Any]:
    """Return the options with their arrays over both parts of each feature."""
    weights = options["weights"]
    if isinstance(weights, np.ndarray | list | tuple) and 2 * np.size(weights) == source.n_features:
        weights = np.repeat(np.ravel(weights), 2)
    climatology = options["climatology"]
    if isinstance(climatology, xr.DataArray | xr.Dataset) and PART not in climatology.dims:
        climatology = split_parts(climatology + 0j)  # a real one would be taken from both parts
    return {**options, "weights": weights, "climatology": climatology}


def fit_hilbert(options: ModelOptions, data: DataLike, storage_options: StorageOptions) -> HilbertResult:
    """Fit the analytic signal of real data, or complex data as it is."""
    checked_count("n_components", options["n_components"])
    one_of("solver", options["solver"], ("auto", "covariance", "gram", "randomized"))
    padding = options["padding"]
    require("padding", padding, isinstance(padding, str | None) and padding in ("exp", None), "'exp' or None")
    source = read(
        split_parts(data), options["variables"], dim=options["dim"], storage_options=storage_options
    )
    if paired := is_complex(data) or has_parts(source):
        source, options = in_pairs(source), _for_parts(options, source)
    source, inputs, plain = open_first_data(options, source, storage_options)
    check_selection(source, samples=True)
    problem: SignalProblem
    if paired:
        if PART in (options["sel"] or ()) or any(grid.shape[-1:] != (2,) for grid in inputs.layout.grids):
            raise InputError(f"complex data needs both entries of {PART!r}: leave it out of `sel` and `dim`")
        if (weights := plain.scaling.weights) is not None and (weights[::2] != weights[1::2]).any():
            raise InputError(f"both parts of a complex feature have one weight: give `weights` no {PART!r}")
        plain = replace(plain, scaling=PairedScaling(**vars(plain.scaling)))
        problem = ComplexProblem(**vars(plain), signal=ComplexSignal())
    else:
        problem = HilbertProblem(**vars(plain), signal=_analytic_signal(source, padding is not None))
    solution = solve(
        Data(source, inputs.time_settings.samples(source)), problem, executor_for(options, source)
    )
    settings = HilbertSettings(paired, padding is not None and not paired)
    result = HilbertResult.from_solution(
        options, inputs, solution, source.n_samples, source.notes, settings=settings
    )
    masked = result.pattern_layout.n_features - result.eigensystem.n_features
    return replace(result, report=replace(result.report, masked_features=masked))


def analytic_scores(rows: RowMapper, projection: RowMap, padded: bool) -> Array:
    """Project the data, and take the analytic signal of the projections, which is the same as the reverse."""
    source, signal = rows.source, _analytic_signal(rows.source, padded)
    size = source.n_samples * projection.shape[0] * rows.dtype.itemsize
    if (needed := (2 * size + signal.work_bytes) / USABLE) > rows.executor.resources.own_memory:
        raise InputError(
            f"the Hilbert transform of {source.n_samples} samples' scores does not fit the budget: set "
            f"memory={enough_memory(needed)}, or score a shorter record"
        )
    parts = np.ascontiguousarray(rows.compute(projection, "transform"))
    scores = parts.view(np.result_type(parts, np.complex64)).reshape(source.n_samples, -1)
    if (empty := np.isnan(scores[:, 0])).any():
        raise empty_sample(int(empty.argmax()))
    for series in scores.T:
        series[:] = signal.apply(series[None])[0]
    return scores.reshape(*source.sample_shape, -1)
