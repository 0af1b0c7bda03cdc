"""Models whose scores map linearly back to the data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.graph.scheduling import own_threads
from streampca.layout.times import in_calendar
from streampca.models.jobs import Reconstruct
from streampca.models.model import Location, Model, StorageOptions, on_one_result, source_dtype
from streampca.readers import Source, read
from streampca.typing import Array


class Density(Model):
    """A model that stands for a distribution."""

    score_samples: Callable[..., Any]

    def score(self, data: Any, y: Any = None, *, storage_options: StorageOptions = None) -> float:
        """The mean of `score_samples`, over the samples for which it is not NaN."""
        values = self.score_samples(data, storage_options=storage_options)
        with self._resources().computing("score"):
            mean = np.nanmean(values.data if isinstance(values, xr.DataArray) else values)
            if not dask.is_dask_collection(mean):
                return float(mean)
            with own_threads([mean]) as options:
                return float(mean.compute(**options))


class LinearModel(Model):
    def _read_scores(self, scores: Any, storage_options: StorageOptions) -> Source:
        if isinstance(scores, xr.DataArray) and "mode" in scores.coords and not scores["mode"].ndim:
            scores = scores.expand_dims("mode", -1)
        reader = partial(
            read, scores, feature_dims=("mode",), duplicates="keep", storage_options=storage_options
        )
        source = reader()
        if source.kind != "path" or source.labels is None or "feature" not in source.labels.coords:
            return source
        # A table from `transform` holds the samples' labels beside the modes.
        dims = self._fitted.layout.sample_dims
        if len(dims) == 1 and (
            dims[0] in source.labels.coords or dims[0] in source.labels["feature"].values.tolist()
        ):
            source = reader(dim=dims)
        return in_calendar(source, self._fitted.inputs.time_settings.calendar)

    def _open_scores(self, scores: Any, storage_options: StorageOptions) -> tuple[Source, Array]:
        """The scores, and the mode (from 0) of each of their columns."""
        source, known = self._read_scores(scores, storage_options), self.n_components_
        dims = list(source.feature_sizes(source.fields[0]))
        if len(source.fields) > 1 or len(dims) != 1:
            raise InputError(
                f"scores have only `mode` besides the samples, but these have {source.fields[0].dims}"
            )
        labels = () if source.labels is None else source.labels.indexes.get(dims[0], ())
        numbers = {name: str(mode) for mode, name in enumerate(self.get_feature_names_out(), 1)}
        names = [numbers.get(name, str(name).removeprefix("mode_")) for name in labels]
        # A DataFrame's default columns count from 0, and so are no modes.
        if names and all(name.isdigit() for name in names) and (dims == ["mode"] or "0" not in names):
            modes = np.array(names).astype(int)
            if modes.min() < 1 or modes.max() > known:
                raise InputError(
                    f"the scores hold modes {modes.min()} to {modes.max()}, but the model has 1 to {known}"
                )
            return source, modes - 1
        if source.n_features != known:
            raise InputError(
                f"the scores have {source.n_features} columns, but the model has {known} modes: label them"
            )
        return source, np.arange(known)

    def _reconstruction_jobs(self, source: Source, modes: Array) -> list[Reconstruct]:
        fitted = self._fitted
        return Reconstruct.each(fitted, modes, fitted.samples(source), source_dtype(source))

    @on_one_result
    def inverse_transform(
        self,
        scores: Any,
        *,
        out: Location | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """The data that scores stand for, in its own units and grid. Labelled scores may omit modes.

        Paths and lazy scores give a lazy result. With `out`, it is written there instead, in bounded memory.
        """
        source, modes = self._open_scores(scores, storage_options)
        jobs = self._reconstruction_jobs(source, modes)
        arrays = [self._map(source, job, "reconstruct", out) for job in jobs]
        result = self._fitted.layout.fields_like(source, arrays, as_kind=out is None)
        if out is None:
            return result
        self._write(result, source, jobs[0], out, overwrite, storage_options)
        return None
