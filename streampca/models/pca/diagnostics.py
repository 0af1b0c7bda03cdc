"""Statistics of a fitted PCA: how many modes to keep, how sure they are, and how likely samples are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from streampca.eigensystem import Eigensystem
from streampca.engine import enough_memory
from streampca.errors import InputError
from streampca.layout.labels import series_like
from streampca.layout.timeline import Series
from streampca.models.monitoring import as_variables
from streampca.models.options import ModelOptions, executor_for
from streampca.models.pca.result import PCAResult
from streampca.models.result import FitResult
from streampca.models.transforms.distances import Distances
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.projection import Project
from streampca.models.transforms.rows import SamplePasses
from streampca.shared_settings import keeping_warning_filters
from streampca.stats import control, uncertainty
from streampca.stats.serial import independent_share
from streampca.typing import Array, DataLike, StorageOptions

# Opens the user's data. That can touch the warning filters, so it is done inside the functions below.
OpenRows: TypeAlias = Callable[[], RowMapper]
_BYTES_PER_SAMPLE = 160  # that measuring a serial correlation takes


def sample_passes(
    result: PCAResult, options: ModelOptions, data: DataLike | None, storage_options: StorageOptions
) -> SamplePasses | None:
    """Open the fitted data for statistics that read it again. None if there is no data."""
    if data is None:
        return None
    principal = result.principal
    rows = _fitted_rows(principal, options, data, storage_options)
    anomalies = principal.preprocessor.centred().for_blocks(principal.samples(rows.source), order=rows.order)
    return SamplePasses(rows.source, anomalies, principal, rows.executor)


def _fitted_rows(
    result: FitResult, options: ModelOptions, data: DataLike, storage_options: StorageOptions
) -> RowMapper:
    source, order = result.inputs.open(data, storage_options, fitted=True)
    return RowMapper(source, order, executor_for(options, source)).lagged(result)


def shrunk(
    result: PCAResult,
    options: ModelOptions,
    method: str,
    data: DataLike | None,
    storage_options: StorageOptions,
) -> PCAResult:
    """Return the result with its eigenvalues shrunk by `method`."""
    system = result.require_principal("shrink")
    if not system.total_variance:
        raise InputError("the data has no variance to shrink: check `dim` and `variables`")
    passes = sample_passes(result, options, data, storage_options)
    return result.derived(uncertainty.shrink(system, method, passes), f"{method} shrinkage")


def _sample_eigensystem(result: PCAResult) -> Eigensystem:
    """The eigensystem for sampling theory, in which estimated scales count even if weights followed."""
    system, standardized = result.principal.eigensystem, result.standardize is True
    return system if system.standardized == standardized else replace(system, standardized=standardized)


def _independent_shares(
    result: PCAResult, options: ModelOptions, data: DataLike, storage_options: StorageOptions
) -> Array:
    """Each mode's share of samples that count as independent, by the serial correlation of its scores."""
    principal = result.principal
    rows = _fitted_rows(principal, options, data, storage_options)
    source, executor, samples = rows.source, rows.executor, principal.samples(rows.source)
    series, n_modes = Series.of(source), principal.eigensystem.n_modes
    if (needed := source.n_samples * (_BYTES_PER_SAMPLE + 16 * n_modes)) > executor.memory:
        raise InputError(
            f"the scores do not fit the budget: give memory={enough_memory(needed)}, or a part of the record"
        )
    scores = rows.map(Project.of(principal, rows.order, samples, rows.dtype), "scores")
    if rows.lazy:
        (scores,) = executor.compute([scores], "scores")
    scores = scores.reshape(-1, n_modes)
    if np.count_nonzero(present := ~np.isnan(scores).any(axis=1)) < 3:
        raise InputError(
            "the data has too few samples with values: pass the data that the model was fitted to"
        )
    return independent_share(scores[present], series.ticks_of(np.flatnonzero(present)))


def eigenvalue_uncertainty(
    result: PCAResult,
    options: ModelOptions,
    method: str,
    data: DataLike | None,
    level: float,
    n_effective: float | None,
    vectors: bool,
    storage_options: StorageOptions,
) -> xr.Dataset:
    """Return the standard errors and confidence intervals that `PCA.uncertainty` describes."""
    result.require_principal("uncertainty")
    system = _sample_eigensystem(result)
    if n_effective is not None:
        if not 1 < n_effective <= system.n_samples:
            raise InputError(f"n_effective={n_effective} is not valid: give 2 to {system.n_samples:g}")
        if method != "bootstrap":
            system = replace(system, n_effective=n_effective)
    sizes = np.full(system.n_modes, float(system.n_effective))
    if vectors and method != "anderson":
        raise InputError("only 'anderson' gives errors of the vectors: use it, or leave out vectors=True")
    if method == "anderson":
        intervals = uncertainty.anderson(system, level)
    elif method == "north":
        if n_effective is None and data is not None:
            sizes *= _independent_shares(result, options, data, storage_options)
        intervals = uncertainty.north(system, level, sizes)
    elif method != "bootstrap":
        raise InputError(f"unknown method {method!r}: choose anderson, north or bootstrap")
    elif (passes := sample_passes(result, options, data, storage_options)) is None:
        raise InputError("the bootstrap reads the samples again: call uncertainty('bootstrap', data)")
    else:
        intervals = uncertainty.bootstrap(system, passes, level, n_effective)
    columns = {
        "explained_variance": result.variances,
        **intervals._asdict(),
        "separated": uncertainty.separated(system, intervals.standard_error),
        **({"n_effective": sizes} if method == "north" else {}),
    }
    table = xr.Dataset(
        {name: ("mode", values) for name, values in columns.items()},
        result.mode_coords,
        {"method": method, "level": level},
    )
    if vectors:
        errors = result.layout.unflatten(result.unmask(uncertainty.vector_errors(system)), result.mode_coords)
        table.update(as_variables(errors, "component_error"))
    return table


def gaussian_limits(result: PCAResult, alpha: float) -> control.Limits:
    """Return the limits of T² and Q for independent Gaussian samples."""
    return control.control_limits(_sample_eigensystem(result), alpha)


@keeping_warning_filters()
def log_densities(result: PCAResult, open_rows: OpenRows) -> Any:
    """Return each sample's log-density under probabilistic PCA, in the data's units."""
    model = result.unrotated
    system, multiplier = model.eigensystem, model.preprocessor.multiplier
    counted = multiplier > 0
    peak, weight = control.log_density(replace(system, feature_variance=system.feature_variance[counted]))
    rows = open_rows()
    if model.missing != "raise":  # a sample with gaps has no density
        model = replace(model, missing="drop_samples")
    distances = rows.map(Distances.of(model, rows.order, model.samples(rows.source), rows.dtype), "score")
    values = peak + np.log(multiplier[counted]).sum() - (distances[..., 0] + weight * distances[..., 1]) / 2
    return series_like(rows.source, values, "log_likelihood")
