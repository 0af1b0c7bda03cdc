"""Applying a model to data: mapping its rows, writing the output, and reading scores back."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any
from uuid import uuid4

import dask
import numpy as np
import xarray as xr

from streampca.engine import Executor, RowMap
from streampca.engine.ordered import chunk_regions
from streampca.engine.progress import expect_reading
from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.times import in_calendar
from streampca.models.lags.lagging import too_short
from streampca.models.lags.steps import LagSeries
from streampca.models.options import ModelOptions
from streampca.models.result import FitResult
from streampca.models.transforms.gaps import N_GAPS, PROJECT, CountingGaps
from streampca.models.transforms.projection import result_dtype
from streampca.readers import Source, read
from streampca.readers.subset import take_along
from streampca.shared_settings import keeping_warning_filters
from streampca.typing import Array, DataLike, PathLike, StorageOptions
from streampca.writers import write

_CHUNK_BYTES = 16 << 20  # of scores that are already in memory


@dataclass(eq=False)
class RowMapper:
    """Opened data whose rows are to be mapped, and where the output goes.

    Attributes
    ----------
    source : Source
        The data.
    order : ndarray or None
        The model's feature for each of its columns; None where they are in order.
    executor : Executor
        What runs the row maps.
    out : path or None
        The file to write; None to return the output.
    plain : RowMapper or None
        With `lags`, that of the samples, as `source` then has their windows.
    complete : ndarray of bool or None
        With `lags`, which samples have the steps before them.
    """

    source: Source
    order: Array | None
    executor: Executor
    out: PathLike | None = None
    overwrite: bool = False
    storage_options: StorageOptions = None
    plain: RowMapper | None = None
    complete: Array | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the output: float32 for float32 data, and otherwise float64."""
        return result_dtype([field.array.dtype for field in (self.plain or self).source.fields])

    def lagged(self, result: FitResult) -> RowMapper:
        """Return the mapper of the samples' windows if the model has lags, and otherwise this one."""
        if (lagging := result.lagging) is None:
            return self
        steps = self.steps(result)
        if not (complete := lagging.windows(steps, lagging.lags[-1])).any():
            raise too_short(lagging.lags)
        samples = result.unlagged.samples(self.source)
        source, order = lagging.view(self.source, self.order, samples, steps, complete)
        return replace(self, source=source, order=order, plain=self, complete=complete)

    def steps(self, result: FitResult) -> LagSeries:
        """Tell which samples follow each other, for a model with lags."""
        assert result.lagging is not None
        if self.source.n_samples < 2:
            raise too_short(result.lagging.lags)
        return LagSeries.read(self.source, result.layout.sample_dims, self.executor.memory)

    @property
    def lazy(self) -> bool:
        """Whether outputs are lazy: for data in memory, only if they go to a file, which may be refused."""
        return self.out is not None or not self.source.in_memory

    def map(self, row_map: RowMap, label: str) -> Any:
        """Map the rows."""
        expect_reading(self.source, 1)
        return self.executor.map(row_map, self.source, label, lazy=self.lazy)

    def map_scores(self, row_map: RowMap, label: str, missing: str) -> tuple[RowMap, Any, Any]:
        """Map the rows. Return the map that ran, its scores, and under "project" each sample's gaps."""
        if missing != PROJECT:
            return row_map, self.map(row_map, label), None
        counting = CountingGaps(row_map)
        return counting, *counting.split(self.map(counting, label))

    def compute(self, row_map: RowMap, label: str) -> Array:
        """Map the rows now, and return the output in memory."""
        values = replace(self, out=None).map(row_map, label)
        if isinstance(values, np.ndarray):
            return values
        return self.executor.for_map(self.source, row_map).compute([values], label)[0]

    def adopt(self, scores: Array, result: FitResult) -> Any:
        """Give a solver's unwhitened scores the form that `map` would. They may be changed in place."""
        scores = np.require(scores, self.dtype, "W")
        if result.whiten:
            scores *= result.score_scale
        scores = scores.reshape(*self.source.sample_shape, scores.shape[1])
        return _in_chunks(scores) if self.lazy else scores

    def map_to_fields(
        self, layout: Layout, row_maps: Sequence[RowMap], label: str, as_kind: bool
    ) -> list[Any]:
        """Return several outputs shaped like the data.

        There is a row map for each variable, which gives (outputs, *feature shape) for each sample.
        """
        arrays = [self.map(row_map, label) for row_map in row_maps]
        samples = [slice(None)] * len(self.source.sample_shape)
        return [
            layout.fields_like(self.source, [array[(*samples, output)] for array in arrays], as_kind)
            for output in range(row_maps[0].shape[0])
        ]

    def write(self, output: Any, row_map: RowMap | None, column: str | None = None) -> None:
        """Compute a lazy output and write it to `out`, within the memory that `row_map` allows.

        With no row map its values are in this process already, so writing them is no pass over the data.
        """
        assert self.out is not None
        executor = self.executor.local() if row_map is None else self.executor.for_map(self.source, row_map)
        with executor.progress_bar("writing") if row_map is None else nullcontext():
            write(
                output,
                self.out,
                overwrite=self.overwrite,
                source=self.source,
                storage_options=self.storage_options,
                executor=executor,
                column=column,
            )


def _in_chunks(scores: Array) -> Any:
    """Wrap scores in a Dask array whose chunks are views of them. `from_array` would make a copy."""
    import dask.array

    wanted, name = ("auto",) * (scores.ndim - 1) + (-1,), f"scores-{uuid4().hex}"
    chunks = dask.array.core.normalize_chunks(wanted, scores.shape, _CHUNK_BYTES, scores.dtype)
    keys = product([name], *(range(len(lengths)) for lengths in chunks))
    graph = {key: scores[region] for key, region in zip(keys, chunk_regions(chunks), strict=True)}
    return dask.array.Array(graph, name, chunks, meta=np.empty((0,) * scores.ndim, scores.dtype))


def mean_score(log_densities: Any, options: ModelOptions) -> float:
    """Return the mean of those log-densities that are not NaN, computing them if they are lazy."""
    with keeping_warning_filters():
        mean = np.nanmean(log_densities.data if isinstance(log_densities, xr.DataArray) else log_densities)
    if not dask.is_dask_collection(mean):
        return float(mean)
    return float(Executor.detect(options["memory"], options["progress"]).compute([mean], "score")[0])


def read_scores(result: FitResult, scores: DataLike, storage_options: StorageOptions) -> Source:
    """Open scores in any of the forms that `transform` returns or writes."""
    if isinstance(scores, xr.DataArray) and "mode" in scores.coords and not scores["mode"].ndim:
        scores = scores.expand_dims("mode", -1)
    reader = partial(read, scores, feature_dims=("mode",), duplicates="keep", storage_options=storage_options)
    source = reader()
    if source.kind != "path" or source.labels is None or "feature" not in source.labels.coords:
        return _without_gap_counts(source)
    # A table from `transform` holds the samples' labels beside the modes.
    dims = result.layout.sample_dims
    if len(dims) == 1 and (
        dims[0] in source.labels.coords or dims[0] in source.labels["feature"].values.tolist()
    ):
        source = reader(dim=dims)
    return in_calendar(_without_gap_counts(source), result.inputs.time_settings.calendar)


def _without_gap_counts(source: Source) -> Source:
    """Leave out the column in which a table of scores counts the gaps."""
    dim = source.fields[0].dims[-1]
    if source.labels is None or dim in source.sample_dims or dim not in source.labels.indexes:
        return source
    modes = np.flatnonzero([name != N_GAPS for name in source.labels.indexes[dim]])
    return source if len(modes) == source.n_features else take_along(source, dim, modes)


def score_modes(source: Source, column_names: Array) -> Array:
    """Return the mode (from 0) of each column of scores. `column_names` names the model's modes."""
    n_modes = len(column_names)
    dims = list(source.feature_sizes(source.fields[0]))
    if len(source.fields) > 1 or len(dims) != 1:
        raise InputError(
            f"scores have only `mode` besides the samples, but these have {source.fields[0].dims}"
        )
    labels = () if source.labels is None else source.labels.indexes.get(dims[0], ())
    numbers = {name: str(mode) for mode, name in enumerate(column_names, 1)}
    names = [numbers.get(name, str(name).removeprefix("mode_")) for name in labels]
    # A DataFrame's default columns count from 0, and so are no modes.
    if names and all(name.isdigit() for name in names) and (dims == ["mode"] or "0" not in names):
        modes: Array = np.array(names).astype(int)
        if modes.min() < 1 or modes.max() > n_modes:
            raise InputError(
                f"the scores hold modes {modes.min()} to {modes.max()}, but the model has 1 to {n_modes}"
            )
        return modes - 1
    if source.n_features != n_modes:
        raise InputError(
            f"the scores have {source.n_features} columns, but the model has {n_modes} modes: label them"
        )
    return np.arange(n_modes)
