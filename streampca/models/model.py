"""What every fitted model offers: results by label and by position, scores, and saving."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, Self, TypeVar, cast

import numpy as np
import xarray as xr

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError, NotFittedError
from streampca.graph import Executor, RowJob, map_rows, row_resources
from streampca.layout import Layout, label_samples, scores_like
from streampca.locations import Location
from streampca.locations import Options as StorageOptions
from streampca.models.estimator import Estimator
from streampca.models.fingerprint import Fingerprint
from streampca.models.fitted import FitResult, InputSchema, Report, read_only
from streampca.models.jobs import Project, result_dtype
from streampca.models.options import resolve
from streampca.models.scaling import PROJECTED, SCORES, scaling, stating
from streampca.readers import Source, read
from streampca.solvers import Problem, Solution
from streampca.typing import Array
from streampca.writers import write

Method = TypeVar("Method", bound=Callable[..., Any])


def source_dtype(source: Source) -> np.dtype[Any]:
    return result_dtype([field.array.dtype for field in source.fields])


def on_one_result(method: Method) -> Method:
    """For a method that reads the result more than once, while another thread may be replacing it."""

    @wraps(method)
    def call(self: Model, *args: Any, **options: Any) -> Any:
        return method(self._snapshot(), *args, **options)

    return cast(Method, call)


class Model(Estimator):
    """A subclass sets `_result` when it is fitted."""

    dim: Any
    variables: Any
    memory: int | str | None
    progress: bool | None
    fit: Callable[..., Any]
    _result: FitResult | None = None

    @property
    def _fitted(self) -> FitResult:
        if self._result is None:
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call `fit` first")
        return self._result

    def __sklearn_is_fitted__(self) -> bool:
        return self._result is not None

    def _clone(self) -> Self:
        """Another object with the same attributes."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def _snapshot(self) -> Self:
        """The model as it is now, which no other thread changes."""
        return self._clone()

    def _resources(self, source: Source | None = None) -> Executor:
        if source is None:
            return Executor.detect(self.memory, self.progress, local=True)
        return Executor.reading(source, self.memory, self.progress)

    def _open_first(
        self, data: Any, storage_options: StorageOptions = None, **reader: Any
    ) -> tuple[Source, InputSchema, Problem]:
        """Open the data that defines the model's features, and resolve the options against it."""
        source = read(data, self.variables, dim=self.dim, storage_options=storage_options, **reader)
        layout = Layout.of(source)
        problem, time_settings = resolve(self.get_params(), source, layout)
        names = layout.variables if source.kind in ("path", "dataset") else None
        if layout.feature_dims == ("feature",) and source.kind in ("path", "dataframe"):
            names = None if self.variables is None else tuple(np.atleast_1d(self.variables).tolist())
        reader = dict(source.options)
        if layout.labelled and self.dim is not None:
            reader["dim"] = source.sample_dims
        counted = problem.design.degree and time_settings.calendar is None
        inputs = InputSchema(
            layout, time_settings, names, reader, Fingerprint.of(source) if counted else None
        )
        return time_settings.read(source), inputs, problem

    def _describe(
        self, inputs: InputSchema, solution: Solution, offered: int, notes: Mapping[str, int]
    ) -> FitResult:
        system = solution.eigensystem
        report = Report(
            solution.solver,
            solution.precision,
            solution.passes,
            inputs.layout.n_features - system.n_features,
            offered - solution.statistics.counts.rows,
            solution.filled_gaps,
            system.n_features - system.n_varying,
            notes=dict(notes),
        )
        return FitResult.of(vars(self), inputs, solution.preprocessor, system, report)

    def _map(self, source: Source, job: RowJob, label: str, out: Location | None) -> Any:
        """Data in memory is mapped at once, unless it goes to a file, which `_write` may yet refuse."""
        lazy = out is not None or not source.in_memory
        return map_rows(source, job, self._resources(source), label, lazy=lazy)

    def _map_layers(
        self, source: Source, jobs: Sequence[RowJob], label: str, out: Location | None, as_kind: bool
    ) -> list[Any]:
        """Results like the data, from a job for each variable that is shaped (results, *feature shape)."""
        arrays, layout = [self._map(source, job, label, out) for job in jobs], self._fitted.layout
        layers = [(*(slice(None) for _ in source.sample_shape), layer) for layer in range(jobs[0].shape[0])]
        return [layout.fields_like(source, [each[layer] for each in arrays], as_kind) for layer in layers]

    def _write(
        self,
        result: Any,
        source: Source,
        job: RowJob,
        out: Location,
        overwrite: bool,
        storage_options: StorageOptions,
    ) -> None:
        with row_resources(source, job, self._resources(source)).computing("write"):
            write(result, out, overwrite=overwrite, source=source, storage_options=storage_options)

    def _score_job(self, source: Source, order: Array | None) -> RowJob:
        fitted = self._fitted
        return Project.of(fitted, order, fitted.samples(source), source_dtype(source))

    @on_one_result
    def transform(
        self,
        data: Any,
        *,
        out: Location | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Scores, shaped (*sample dims, mode), as the kind of thing that `data` is.

        Paths and lazy data give lazy scores. With `out`, they are written there instead, in bounded memory.
        """
        source, order = self._fitted.inputs.open(data, storage_options)
        job = self._score_job(source, order)
        scores = self._map(source, job, "transform", out)
        if out is None:
            result = scores_like(source, scores, self.get_feature_names_out() if self._wants_frames else None)
            return stating(result, self._scaling("scores")) if hasattr(result, "attrs") else result
        labelled = label_samples(source, scores, {"mode": self._modes}, "scores")
        self._write(stating(labelled, self._scaling("scores")), source, job, out, overwrite, storage_options)
        return None

    def fit_transform(
        self, data: Any, y: Any = None, *, storage_options: StorageOptions = None, **options: Any
    ) -> Any:
        """`fit`, with any of its options, such as `sample_weight`; then `transform` of the same data."""
        if isinstance(data, Iterator):
            raise InputError("an iterator can be read only once: give files or an array, or `fit` alone")
        self.fit(data, storage_options=storage_options, **options)
        return self.transform(data, storage_options=storage_options)

    def save(self, path: Location, *, state: bool = True, storage_options: StorageOptions = None) -> None:
        """Write the model as NetCDF, or as Zarr for a `.zarr` path. Only an earlier model is ever replaced.

        `state=False` leaves out what only updates need.
        """
        from streampca.models.storage import save

        save(self, path, state, storage_options)

    def _contents(self, state: bool) -> dict[str, Any]:
        """What a model file holds besides the options and the result, by the names in `schema.MODEL`."""
        return {}

    def _restore(self, contents: Mapping[str, Any]) -> None:
        """Take back the result and `_contents`. What the file does not hold is None."""
        self._result = contents["result"]

    def _file_attributes(self, state: bool) -> dict[str, Any]:
        """Numbers and text for the root of a model file, which `load` does not read."""
        return {}

    @property
    def _modes(self) -> Array:
        return np.arange(1, self.n_components_ + 1)

    @on_one_result
    def components(self) -> xr.DataArray | xr.Dataset:
        """The modes as (mode, *feature dims), NaN where masked. A Dataset for several variables."""
        modes = self._fitted.layout.unflatten(
            self.components_.copy(), {"mode": self._modes}, name="components"
        )
        return stating(modes, self._scaling("components"))

    def _scaling(self, result: str) -> str:
        return scaling(result, self._fitted, self._score_meaning())

    def _score_meaning(self) -> str:
        """What the scores are, unless they are whitened. "{}" stands for the preprocessed data."""
        return next(
            (SCORES[kind.__name__] for kind in type(self).__mro__ if kind.__name__ in SCORES), PROJECTED
        )

    @on_one_result
    def spectrum(self) -> xr.Dataset:
        """Each mode's variance, its share, the running share, and the solver's relative error."""
        ratio = self.explained_variance_ratio_
        columns = {
            "explained_variance": self.explained_variance_,
            "explained_variance_ratio": ratio,
            "cumulative_ratio": np.cumsum(ratio),
            "solver_error": self.eigensystem_.errors[: len(ratio)].copy(),
        }
        result = xr.Dataset(
            {name: ("mode", values) for name, values in columns.items()}, {"mode": self._modes}
        )
        stating(result["explained_variance"], self._scaling("explained_variance"))
        return result

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        if input_features is not None and len(input_features) != self.n_features_in_:
            raise InputError(
                f"input_features should have length equal to {self.n_features_in_}, the number fitted"
            )
        return np.array(
            [f"{type(self).__name__.lower()}{mode}" for mode in range(self.n_components_)], object
        )

    @property
    def eigensystem_(self) -> Eigensystem:
        return self._fitted.eigensystem

    @property
    def report_(self) -> Report:
        return self._fitted.report

    @property
    @on_one_result
    def components_(self) -> Array:
        return read_only(self._fitted.unmask(self.eigensystem_.vectors))

    @property
    @on_one_result
    def explained_variance_(self) -> Array:
        return self.eigensystem_.values[: self.n_components_].copy()

    @property
    @on_one_result
    def explained_variance_ratio_(self) -> Array:
        return self.explained_variance_ / (self.eigensystem_.total_variance or 1.0)

    @property
    @on_one_result
    def mean_(self) -> Array:
        return read_only(self._fitted.unmask(self._fitted.preprocessor.mean))

    @property
    @on_one_result
    def scale_(self) -> Array:
        return read_only(self._fitted.unmask(self._fitted.preprocessor.scale))

    @property
    def n_components_(self) -> int:
        return self.eigensystem_.n_modes

    @property
    def n_features_in_(self) -> int:
        return self._fitted.layout.n_features

    @property
    def n_samples_seen_(self) -> float:
        """The samples that count, or their total weight."""
        count = self.eigensystem_.n_samples
        return int(count) if count == int(count) else count

    @property
    def feature_names_in_(self) -> Array:
        if (names := self._fitted.layout.feature_names()) is None:
            raise AttributeError("the fitted features have no names")
        return names

    def __repr__(self) -> str:
        if self._result is None:
            return super().__repr__()
        report = self.report_
        return (
            f"{super().__repr__()}\n  {self.n_components_} modes hold "
            f"{self.explained_variance_ratio_.sum():.1%} of the "
            f"variance of {self.n_samples_seen_:,} samples "
            f"by {len(self._fitted.preprocessor.columns):,} features "
            f"({report.solver}, {report.passes} pass{'es' * (report.passes != 1)})"
            + (f"\n  last update: {report.last_update}" if report.last_update else "")
        )
