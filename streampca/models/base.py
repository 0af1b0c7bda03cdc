"""The estimators' base classes. Each adds to the one before it what only some models can do.

- `BaseEstimator`: scikit-learn's protocol, `transform` and `save`.
- `InvertibleModel`: scores that map back to data, so `inverse_transform`.
- `LinearModel`: modes that are patterns over the features, so `components` and `anomalies`.
- `StreamingModel`: modes that follow from sufficient statistics, so `partial_fit` and `fit_covariance`.

A method reads `_fitted` once and works on that result, as another thread may replace it at any moment.
"""

from __future__ import annotations

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from threading import RLock
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, cast

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from streampca.eigensystem import Eigensystem
from streampca.engine import RowMap
from streampca.engine.progress import progress_bar, progress_job
from streampca.errors import InputError, NotFittedError
from streampca.layout import label_samples, scores_like
from streampca.layout.labels import in_library
from streampca.models.appending import Appended, append_scores, restart_appends
from streampca.models.covariance import solve_covariance
from streampca.models.first_data import open_first_data
from streampca.models.lags.lagging import checked_lags, refuse_with_lags
from streampca.models.options import ModelOptions, executor_for
from streampca.models.result import FitResult, Report, read_only
from streampca.models.schema import ModelFormat
from streampca.models.state import StreamState
from streampca.models.storage import write_model
from streampca.models.transforms.anomalies import anomalies
from streampca.models.transforms.gaps import with_gap_counts, with_missing
from streampca.models.transforms.mapper import RowMapper, read_scores, score_modes
from streampca.models.transforms.overlaps import overlap_maps
from streampca.models.transforms.projection import Project, Reconstruct
from streampca.models.transforms.tables import as_table, check_column
from streampca.readers import Source, read
from streampca.typing import Array, DataLike, PathLike, SampleWeights, StorageOptions
from streampca.writers import check_output

Result = TypeVar("Result", bound=FitResult)

_FIT_TRANSFORM = ("fit", "transform")


@cache
def _defaults(kind: type) -> dict[str, Any]:
    """The default of each argument of a class's constructor."""
    return {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}


def _estimator(kind: type) -> type:
    """The estimator that a class is or extends."""
    return next(base for base in kind.__mro__ if "_format" in vars(base))


@cache
def _option_names(kind: type) -> tuple[str, ...]:
    """The options of a class's estimator. A user's subclass may have other arguments."""
    return tuple(_defaults(_estimator(kind)))


def _short_repr(value: Any) -> str:
    return f"<{type(value).__name__}>" if getattr(value, "ndim", 0) or hasattr(value, "keys") else repr(value)


class BaseEstimator(ABC, Generic[Result]):
    """An estimator in scikit-learn's manner, which does not depend on scikit-learn.

    The constructor stores the options as they are given, and `fit` checks them. A subclass sets `_format`,
    and its `fit` ends by assigning `_learned`.
    """

    _format: ClassVar[ModelFormat]
    _exact_method: ClassVar[str] = "fit"  # what a warning about an inexact stream tells the user to call
    _projects_gaps: ClassVar[bool] = False  # whether scores are projections on orthonormal modes
    # All that the model has learned: a result, or a state that holds one and can take more samples.
    _learned: FitResult | StreamState | None = None

    @abstractmethod
    def fit(self, data: DataLike, y: None = None, *, storage_options: StorageOptions = None) -> Self:
        """Fit the model afresh."""

    def fit_transform(
        self,
        data: DataLike,
        y: None = None,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        column: str | None = None,
        storage_options: StorageOptions = None,
        **options: Any,
    ) -> Any:
        """Fit the model, and return the scores of the same data.

        `PCA` takes them from the fit where its solver has them, which saves reading the data again.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Any data that `fit` takes but an iterator.
        y : None
            Ignored. It is there for scikit-learn's pipelines.
        out : str or path-like, optional
            Write the scores there instead of returning them, as `transform` does. The path is checked before
            the fit. If the writing fails, the model stays fitted.
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        column : str, optional
            Give the scores as one list column of this name, as `transform` does.
        storage_options : dict, optional
            Passed to fsspec, for URLs.
        **options
            Other arguments of `fit`, such as `sample_weight`.

        Returns
        -------
        ndarray, DataFrame or DataArray of shape (n_samples, n_components), or None
            The scores, as `transform` gives them. None if `out` is given.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).fit_transform(data).shape
        (200, 2)
        """
        if isinstance(data, Iterator):
            raise InputError("an iterator can be read only once: give files or an array, or `fit` alone")
        with self._job("fit"):
            return self._fit_for_scores(data, out, overwrite, storage_options, column, **options)()

    def transform(
        self,
        data: DataLike,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        append: bool = False,
        missing: Literal["project"] | None = None,
        column: str | None = None,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Return each sample's score on each mode.

        The data is preprocessed as the fitted data was, with the fitted mean, climatology, trend and scale.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Samples of the fitted features, in any form that `fit` takes but an iterator. Labelled data is
            matched by name and coordinate, and a bare array by position.
        out : str or path-like, optional
            Write the output there, in bounded memory, instead of returning it. The suffix chooses the format:
            ".nc", ".zarr", ".csv", ".parquet" or ".npy".
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        append : bool, default False
            Add to `out` only the times that it lacks, atomically, and create it if it is absent. No value in
            it changes. A sample that is not written yet, or has no scores, waits for a later call.
        missing : {"project"}, optional
            "project" scores a sample with gaps by least squares on the values that it has, or gives NaN if
            those do not determine the scores. Labelled scores and files then count each sample's gaps in
            `n_gaps`. Only `PCA` takes it. By default gaps are treated as the model's own `missing` says.
        column : str, optional
            Give the scores as one list column of this name, beside all the labels: in a Parquet `out`, or in
            the table that is returned for a table in memory.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        ndarray, DataFrame or DataArray of shape (n_samples, n_components), or None
            An array for an array, a DataFrame for a DataFrame, and otherwise a DataArray that has the sample
            dimensions and `mode`. Paths and lazy data give lazy scores, and float32 data gives float32
            scores. A sample with no values scores NaN. None if `out` is given. A table of Polars or pyarrow
            gives one of the same library. Columns in `labels` come before the scores, or are coordinates.

        Raises
        ------
        InputError
            If the data has other features than the model, or gaps that the model does not allow. With
            `append`, also if the samples have no times, or `out` holds other modes, labels or scaling.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).fit(data).transform(data[:3]).shape
        (3, 2)
        """
        if append and column is not None:
            raise InputError("append=True adds to a column for each mode: leave out `column`")
        if append:
            self._append(data, out, overwrite, missing, storage_options)
            return None
        result = self._fitted_with(missing)
        if out is None:  # this may take microseconds, and any pass that it makes has a bar of its own
            return self._scores(result, data, None, overwrite, storage_options, column=column)
        with self._job("transform"):
            return self._scores(result, data, out, overwrite, storage_options, column=column)

    def spectrum(self) -> xr.Dataset:
        """Return a table of the variance that each mode explains.

        Returns
        -------
        xarray.Dataset
            Along `mode`, which counts from 1: `explained_variance`; `explained_variance_ratio`, its share of
            the total; `cumulative_ratio`; and `solver_error`, an upper estimate of its relative error.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).fit(data).spectrum()["cumulative_ratio"].values.round(1).tolist()
        [0.6, 0.9]
        """
        return self._fitted.spectrum()

    def save(self, path: PathLike, *, state: bool = True, storage_options: StorageOptions = None) -> None:
        """Write the model to a file, which `streampca.load` reads.

        The file is replaced atomically, and only ever replaces an earlier model.

        Parameters
        ----------
        path : str or path-like
            A path or URL. One that ends in ".zarr" gives a Zarr store, and any other a NetCDF file.
        state : bool, default True
            Whether to include what only `partial_fit`, `update` and `merge` need. Without it the file is
            smaller.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Raises
        ------
        InputError
            If `path` holds something other than a model, or holds a version of this model to which another
            process has added samples since it was loaded or saved.

        Examples
        --------
        >>> import tempfile
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sp.PCA(2).fit(data).save(f"{folder}/model.nc")
        ...     sp.load(f"{folder}/model.nc").n_components_
        2
        """
        learned, options = self._require_learned(), self._options()
        own = learned if isinstance(learned, StreamState) else None
        with nullcontext() if own is None else own.lock:
            result = (
                learned.solve(options, self._exact_method) if isinstance(learned, StreamState) else learned
            )
            write_model(
                self._format,
                options,
                result,
                own,
                path,
                storage_options,
                with_state=state,
                attributes=self._file_attributes(state),
            )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the model's options.

        Parameters
        ----------
        deep : bool, default True
            Ignored, as no option is itself an estimator.

        Returns
        -------
        dict
            The value of each argument of the constructor.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.PCA(3).get_params()["n_components"]
        3
        """
        return {name: getattr(self, name) for name in _defaults(self.__class__)}

    def set_params(self, **params: Any) -> Self:
        """Change options. They are checked, and take effect, when the model is next fitted or given samples.

        Parameters
        ----------
        **params
            New values for arguments of the constructor.

        Returns
        -------
        self
            The same model.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.PCA(3).set_params(whiten=True)
        PCA(n_components=3, whiten=True)
        """
        known = _defaults(self.__class__)
        for name, value in params.items():
            if name not in known:
                raise InputError(
                    f"Invalid parameter {name!r} for {type(self).__name__}: it has {', '.join(known)}"
                )
            setattr(self, name, value)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose what `transform` returns for arrays and DataFrames.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            The library of DataFrames whose columns are `get_feature_names_out()`. None changes nothing.

        Returns
        -------
        self
            The same model.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).set_output(transform="pandas").fit_transform(data).columns.tolist()
        ['pca0', 'pca1']
        """
        if transform not in (None, "default", "pandas", "polars"):
            raise InputError(f"transform={transform!r} is not valid: give 'default', 'pandas' or 'polars'")
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}  # `clone` copies it by this name
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return scikit-learn's names for the columns of scores.

        Parameters
        ----------
        input_features : array of str of shape (n_features,), optional
            The names of the features. Only their number is checked.

        Returns
        -------
        ndarray of str of shape (n_components,)
            The class's name in lower case, followed by a number from 0.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).fit(data).get_feature_names_out().tolist()
        ['pca0', 'pca1']
        """
        result = self._fitted
        if input_features is not None and len(cast(Array, input_features)) != self.n_features_in_:
            raise InputError(f"input_features should have length equal to {self.n_features_in_}, as fitted")
        return self._mode_names(result)

    @property
    def explained_variance_(self) -> Array:
        """The variance that each mode explains, of shape (n_components,)."""
        return self._fitted.variances

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each mode's share of the total variance, of shape (n_components,)."""
        return self._fitted.variance_ratios

    @property
    def mean_(self) -> Array:
        """Each feature's mean, of shape (n_features,): NaN where masked, and 0 if no mean is removed."""
        result = self._fitted.unlagged
        return read_only(result.unmask(result.preprocessor.mean))

    @property
    def scale_(self) -> Array:
        """What `standardize` divides each feature by, of shape (n_features,), with NaN where masked."""
        result = self._fitted.unlagged
        return read_only(result.unmask(result.preprocessor.scale))

    @property
    def n_components_(self) -> int:
        """The number of modes."""
        return self._fitted.n_modes

    @property
    def n_features_in_(self) -> int:
        """The number of features, masked ones included."""
        return self._fitted.inputs.layout.n_features

    @property
    def feature_names_in_(self) -> Array:
        """The features' names, of shape (n_features,). Only defined if they have any, as a table's do."""
        if (names := self._fitted.inputs.layout.feature_names()) is None:
            raise AttributeError("the fitted features have no names")
        return names

    @property
    def n_samples_seen_(self) -> float:
        """The number of samples that count, or their total weight."""
        return self._fitted.n_samples

    @property
    def eigensystem_(self) -> Eigensystem:
        """Every known eigenvalue with its error, and the eigenvectors over the unmasked features."""
        return self._fitted.eigensystem

    @property
    def report_(self) -> Report:
        """How the fit went: the solver, the passes over the data, and what was left out."""
        return self._fitted.report

    def __repr__(self) -> str:
        return self._describe(self._result)

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy or a pickle a state of its own."""
        attributes = vars(self).copy()
        attributes.pop("_first_batch_lock", None)
        if isinstance(learned := attributes.get("_learned"), StreamState):
            attributes["_learned"] = learned.copy()
        return attributes

    def __sklearn_is_fitted__(self) -> bool:
        return self._learned is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(sparse=True, allow_nan=self._options().get("missing", "raise") != "raise"),
        )

    def _job(self, label: str) -> AbstractContextManager[None]:
        """Show one progress bar for all that is done inside, if the options ask for one."""
        return progress_job(self._options()["progress"], label)

    def _fit_for_scores(
        self,
        data: DataLike,
        out: PathLike | None,
        overwrite: bool,
        storage_options: StorageOptions,
        column: str | None = None,
        **options: Any,
    ) -> Callable[[], Any]:
        """Do the first half of `fit_transform`, and return the second, so that a caller can save between."""
        own, source, settings = _estimator(type(self)), None, self._options()
        # A subclass's own `fit` or `transform` must be called, and with the data as it was given.
        if all(
            getattr(getattr(self, name), "__func__", None) is getattr(own, name) for name in _FIT_TRANSFORM
        ):
            source = read(
                data,
                settings["variables"],
                dim=settings["dim"],
                labels=settings.get("labels"),
                storage_options=storage_options,
            )
        check_column(column, source, out)
        if out is not None:
            check_output(
                out, overwrite=overwrite, source=source, storage_options=storage_options, column=column
            )
        if source is not None:
            result, known = self._fit_source(source, storage_options, **options)
            return partial(self._scores, result, source, out, overwrite, storage_options, known, column)
        output: dict[str, Any] = {} if out is None else {"out": out, "overwrite": overwrite}
        output |= {} if column is None else {"column": column}
        inspect.signature(self.transform).bind(data, **output)  # it may not take them
        self.fit(data, storage_options=storage_options, **options)
        return partial(self.transform, data, storage_options=storage_options, **output)

    def _fit_source(
        self, source: Source, storage_options: StorageOptions, **options: Any
    ) -> tuple[Result, Array | None]:
        """Fit as `fit` does. Return the result, and the samples' unwhitened scores if the solver had them."""
        self.fit(source, storage_options=storage_options, **options)
        return self._fitted, None

    def _scores(
        self,
        result: Result,
        data: DataLike,
        out: PathLike | None,
        overwrite: bool,
        storage_options: StorageOptions,
        known: Array | None = None,
        column: str | None = None,
    ) -> Any:
        """Return or write the scores of the data, computing them unless a solver has left them `known`."""
        rows = self._open(result, data, out, overwrite, storage_options)
        check_column(column, rows.source, out)
        if known is None:
            row_map, values, counts = rows.map_scores(
                self._score_map(result, rows), "transform", result.missing
            )
        else:
            row_map, values, counts = None, rows.adopt(known, result), None
        library = self._wants_frames()
        if out is not None or column is not None or (rows.source.library != "pandas" and not library):
            scores = with_gap_counts(label_samples(rows.source, values, result.mode_coords, "scores"), counts)
            scores = result.with_scaling(scores, "scores")
            if out is None:
                return as_table(scores, rows.source, column, rows.executor)
            rows.write(scores, row_map, column)
            restart_appends(result, rows.plain or rows, out, storage_options)
            return None
        scores = scores_like(rows.source, values, self._mode_names(result) if library else None)
        scores = with_gap_counts(scores, counts)
        if library == "polars" and isinstance(scores, pd.DataFrame):
            return in_library(scores, library)
        return result.with_scaling(scores, "scores")

    def _append(
        self,
        data: DataLike,
        out: PathLike | None,
        overwrite: bool,
        missing: str | None,
        storage_options: StorageOptions,
    ) -> Appended:
        """Do as ``transform(append=True)`` does, and say what that was."""
        if out is None:
            raise InputError("append=True needs a file to add to: give `out`")
        if overwrite:
            raise InputError("append=True keeps what overwrite=True replaces: give only one")
        result = self._fitted_with(missing)
        score_map = partial(self._score_map, result)
        with self._job("transform"):
            return append_scores(
                result, self._options(), score_map, self._projects_gaps, data, out, storage_options
            )

    def _fitted_with(self, missing: str | None) -> Result:
        """Return the result, with the treatment of gaps that a call asks for."""
        result = with_missing(self._fitted, missing)
        if missing is not None and not self._projects_gaps:
            raise InputError(
                f"missing='project' is for PCA, and a {type(self).__name__}'s scores are "
                "not found by least squares: leave it out. A ProbabilisticPCA scores samples with gaps as "
                "they are, and its `impute` fills them for other models"
            )
        return result

    def _score_map(self, result: Result, rows: RowMapper) -> RowMap:
        """Return the row map that gives scores. A model whose scores are not projections overrides it."""
        return Project.of(result, rows.order, result.samples(rows.source), rows.dtype)

    def _file_attributes(self, state: bool) -> dict[str, Any]:
        """Return numbers and text for the root of a model file, which `load` does not read."""
        return {}

    @property
    def _fitted(self) -> Result:
        """The result, which is solved for first if samples have been added since the last one."""
        learned = self._require_learned()
        if isinstance(learned, StreamState):
            learned = learned.result or learned.solve(self._options(), self._exact_method)
        return cast(Result, learned)

    @property
    def _result(self) -> Result | None:
        """The result if there is one without solving."""
        learned = self._learned
        return cast("Result | None", learned.result if isinstance(learned, StreamState) else learned)

    @property
    def _state(self) -> StreamState | None:
        """The state, if the model can take more samples."""
        learned = self._learned
        return learned if isinstance(learned, StreamState) else None

    def _require_learned(self) -> FitResult | StreamState:
        if (learned := self._learned) is None:
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call `fit` first")
        return learned

    def _options(self) -> ModelOptions:
        """Return the options as they are now."""
        return {name: getattr(self, name) for name in _option_names(self.__class__)}

    def _copy_with(self, learned: FitResult | StreamState | None) -> Self:
        """Return a new model with the same options, which has learned this instead."""
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        for name in ("_learned", "_first_batch_lock"):
            vars(model).pop(name, None)
        if learned is not None:
            model._learned = learned
        return model

    def _open(
        self,
        result: FitResult,
        data: DataLike,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> RowMapper:
        """Open new data, and match it to the result's features."""
        source, order = result.inputs.open(data, storage_options)
        executor = executor_for(self._options(), source)
        return RowMapper(source, order, executor, out, overwrite, storage_options).lagged(result)

    def _mode_names(self, result: FitResult) -> Array:
        return np.array([f"{type(self).__name__.lower()}{mode}" for mode in range(result.n_modes)], object)

    def _wants_frames(self) -> str | None:
        """The library whose DataFrames `set_output`, or else scikit-learn's global setting, asks for."""
        if own := vars(self).get("_sklearn_output_config"):
            wanted = own["transform"]
        else:
            config: dict[str, Any] = getattr(sys.modules.get("sklearn"), "get_config", dict)()
            wanted = config.get("transform_output")
        return wanted if wanted in ("pandas", "polars") else None

    def _describe(self, result: FitResult | None) -> str:
        """Return the options that differ from their defaults, and a summary of the result."""
        defaults = _defaults(self.__class__)
        shown = {name: _short_repr(value) for name, value in self.get_params().items()}
        changed = [f"{name}={text}" for name, text in shown.items() if text != repr(defaults[name])]
        lines = [f"{type(self).__name__}({', '.join(changed)})"]
        if result is not None:
            report = result.report
            lines.append(
                f"{result.n_modes} modes hold {result.variance_ratios.sum():.1%} of the variance of "
                f"{result.n_samples:,} samples by {len(result.preprocessor.columns):,} features "
                f"({report.solver}, {report.passes} pass{'es' * (report.passes != 1)})"
            )
            if report.last_update:
                lines.append(f"last update: {report.last_update}")
        return "\n  ".join(lines)


class InvertibleModel(BaseEstimator[Result]):
    """A model whose scores map back to data."""

    def inverse_transform(
        self,
        scores: DataLike,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Return the data that scores stand for, in its own units and on its own grid.

        All the preprocessing is undone, so a model with a climatology or a trend needs the scores' times.
        `KernelPCA` gives approximate pre-images.

        Parameters
        ----------
        scores : path, DataArray, DataFrame or array of shape (n_samples, n_components)
            Scores as `transform` returns or writes them. Labelled scores may hold only some of the modes.
        out : str or path-like, optional
            Write the output there, in bounded memory, instead of returning it. The suffix chooses the format:
            ".nc", ".zarr", ".csv" or ".parquet".
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        ndarray, DataFrame, DataArray or Dataset of shape (n_samples, n_features), or None
            The reconstruction, with NaN where features are masked. Paths and lazy scores give a lazy one.
            None if `out` is given.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> pca = sp.PCA().fit(data)
        >>> np.allclose(pca.inverse_transform(pca.transform(data)), data)
        True
        """
        result = self._fitted
        source = read_scores(result, scores, storage_options)
        modes = score_modes(source, self._mode_names(result))
        rows = RowMapper(source, None, executor_for(self._options(), source), out, overwrite, storage_options)
        row_maps: Sequence[RowMap]
        if result.lagging is None:
            row_maps = self._reconstruction_maps(result, modes, rows)
        else:
            rows, row_maps = overlap_maps(result, modes, rows)
        arrays = [rows.map(row_map, "reconstruct") for row_map in row_maps]
        reconstruction = result.inputs.layout.fields_like(source, arrays, as_kind=out is None)
        if out is None:
            return reconstruction
        rows.write(reconstruction, row_maps[0])
        return None

    @abstractmethod
    def _reconstruction_maps(self, result: Result, modes: Array, rows: RowMapper) -> Sequence[RowMap]:
        """Return, for each variable, the row map from scores of these modes (from 0) to its values."""


class LinearModel(InvertibleModel[Result]):
    """A model whose modes are patterns over the features."""

    def anomalies(
        self,
        data: DataLike,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Return the data less the model's mean, climatology and trend, in its own units.

        That is what the model sees, before it standardises and weights it.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Samples of the fitted features, in any form that `fit` takes but an iterator. Labelled data is
            matched by name and coordinate, and a bare array by position.
        out : str or path-like, optional
            Write the output there, in bounded memory, instead of returning it. The suffix chooses the format:
            ".nc", ".zarr", ".csv" or ".parquet".
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        ndarray, DataFrame, DataArray or Dataset of shape (n_samples, n_features), or None
            The anomalies on the model's grid, with NaN at gaps and where features are masked. Paths and lazy
            data give lazy ones. None if `out` is given.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = 280 + np.random.default_rng(0).normal(size=(200, 5))
        >>> pca = sp.PCA(2, standardize=True).fit(data)
        >>> np.allclose(pca.anomalies(data), data - data.mean(axis=0))
        True
        """
        result = self._fitted.unlagged
        with nullcontext() if out is None else self._job("anomalies"):
            return anomalies(result, self._open(result, data, out, overwrite, storage_options))

    def components(self) -> xr.DataArray | xr.Dataset:
        """Return the modes as labelled patterns, on the grid of the data.

        Returns
        -------
        xarray.DataArray or xarray.Dataset
            The patterns, with the dimensions ``(mode, *feature dimensions)`` and NaN at masked features.
            `mode` counts from 1. Each has unit length, after scaling and weighting. A model of several
            variables gives a Dataset.

        See Also
        --------
        components_ : The same numbers as a matrix.

        Examples
        --------
        >>> import xarray as xr
        >>> import numpy as np
        >>> import streampca as sp
        >>> values = np.random.default_rng(0).normal(size=(50, 3, 4))
        >>> field = xr.DataArray(values, dims=("time", "lat", "lon"))
        >>> dict(sp.PCA(2).fit(field).components().sizes)
        {'mode': 2, 'lat': 3, 'lon': 4}
        """
        result = self._fitted
        patterns = result.layout.unflatten(result.components.copy(), result.mode_coords, name="components")
        return result.with_scaling(patterns, "components")

    @property
    def components_(self) -> Array:
        """The modes, of shape (n_components, n_features). Each has unit length, and NaN where masked."""
        return self._fitted.components

    def _reconstruction_maps(self, result: Result, modes: Array, rows: RowMapper) -> list[Reconstruct]:
        return Reconstruct.for_variables(result, modes, result.samples(rows.source), rows.dtype)


class StreamingModel(LinearModel[Result]):
    """A model that is solved from sufficient statistics, and so can take its samples in batches."""

    def partial_fit(
        self,
        batch: DataLike,
        y: None = None,
        *,
        sample_weight: SampleWeights | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Add a batch of samples to the model, which may be fitted, loaded or new.

        The modes are solved for when they are next needed, so that adding one row at a time is cheap.
        Several threads may call it at once.

        Parameters
        ----------
        batch : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Any number of samples, in any form that `fit` takes but an iterator. All of them are added, even
            those that the model has seen before.
        y : None
            Ignored. It is there for scikit-learn's pipelines.
        sample_weight : array of shape (n_samples,), optional
            How many times each sample occurs. It need not be a whole number.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted model. A call that fails leaves the model as it was.

        Raises
        ------
        InputError
            If the batch has other features or another mask than the model, if a preprocessing option has
            been changed since the first batch, or if the model has no state.

        See Also
        --------
        PCA.update : Add only the samples that the model has not seen.

        Notes
        -----
        The result equals that of `fit` as long as an exact state fits in `memory`. Beyond that the state is
        truncated, `solver_error` in `spectrum` says what that cost, and an `AccuracyWarning` is given if
        it is more than `tol`.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> pca = sp.PCA(2)
        >>> for batch in np.split(data, 4):
        ...     _ = pca.partial_fit(batch)
        >>> np.allclose(pca.components_, sp.PCA(2).fit(data).components_)
        True
        """
        if sample_weight is not None:
            refuse_with_lags(checked_lags(self._options().get("lags")), "`sample_weight`")
        state = self._state
        if state is not None and sample_weight is None and state.add_like_last(batch, self._options()):
            return self
        with self._adding(batch, storage_options) as (state, source, order):
            state.add_batch(batch, source, order, sample_weight)
        return self

    def fit_covariance(
        self,
        matrix: DataLike,
        n_samples: float,
        *,
        mean: DataLike | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit from a covariance or correlation matrix, where the samples are not at hand.

        The model cannot take more samples.

        Parameters
        ----------
        matrix : path, array, DataFrame or DataArray of shape (n_features, n_features)
            A symmetric, positive semidefinite matrix, or one triangle of it with NaN in the other. Named rows
            are matched to the columns.
        n_samples : float
            The number of samples that it was computed from.
        mean : path, Series, DataArray or array of shape (n_features,), optional
            The samples' mean, which `transform` subtracts. By default zero. A file is a table of one row or
            one column.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted model. A call that fails leaves the model as it was.

        Examples
        --------
        >>> import streampca as sp
        >>> pca = sp.PCA(2).fit_covariance([[2.0, 1.0], [1.0, 2.0]], n_samples=100)
        >>> pca.explained_variance_.round(6).tolist()
        [3.0, 1.0]
        """
        options = self._options()
        self._check_own_options(options)
        refuse_with_lags(checked_lags(options.get("lags")), "`fit_covariance`", "fit the samples")
        inputs, solution = solve_covariance(options, matrix, n_samples, mean, storage_options)
        n_rows = solution.statistics.counts.rows
        self._learned = self._format.result_type.from_solution(options, inputs, solution, n_rows, {})
        return self

    def _check_own_options(self, options: ModelOptions) -> None:
        """Refuse, before any data is read, bad options that only the solve would otherwise look at."""

    def _require_state(self) -> StreamState:
        if (state := self._state) is None:
            raise InputError(
                "this model holds no state to update, as it was saved with state=False, derived from another "
                "model, or fitted from a covariance: update the full model, or fit again"
            )
        return state

    @contextmanager
    def _adding(
        self, data: DataLike, storage_options: StorageOptions, *, growing: bool = False
    ) -> Iterator[tuple[StreamState, Source, Array | None]]:
        """Yield the state for the caller's sole use, the opened data, and the order of its features.

        An unfitted model gets a new state, which it keeps only if the caller adds samples to it.
        """
        options = self._options()
        if self._learned is None:
            # The constructor may set nothing but options, so the first caller makes this lock.
            with vars(self).setdefault("_first_batch_lock", RLock()):
                if self._learned is None:
                    state, source = self._new_state(options, data, storage_options, growing)
                    yield state, source, None
                    if not state.is_empty or state.waiting:
                        vars(self).setdefault("_learned", state)  # a `fit` that ended meanwhile prevails
                    return
        state = self._require_state()
        with state.lock:
            state.set_options(options)
            yield state, *state.open(data, storage_options, growing=growing)

    def _new_state(
        self, options: ModelOptions, data: DataLike, storage_options: StorageOptions, growing: bool
    ) -> tuple[StreamState, Source]:
        """Open a stream's first data, and return an empty state for its features."""
        reader = {"growing": True} if growing else {}
        source, inputs, problem = open_first_data(options, data, storage_options, streaming=True, **reader)
        n_features = source.n_features * len(checked_lags(options.get("lags")) or [0])
        if isinstance(problem.n_components, int) and problem.n_components > n_features:
            raise InputError(f"n_components={problem.n_components} is too many for n_features={n_features}")
        self._check_own_options(options)
        return StreamState.empty(options, inputs, problem, self._format.result_type), source

    def _fit_batches(
        self, batches: Iterator[DataLike], weights: SampleWeights | None, storage_options: StorageOptions
    ) -> StreamState:
        """Return the solved state of an iterator's batches. A failure leaves this model as it was."""
        if weights is not None:
            raise InputError(
                "`sample_weight` cannot follow an iterator: call `partial_fit` with each batch's"
            )
        model = self._copy_with(None)
        with progress_bar(self._options()["progress"], "batches", None) as advance:
            for batch in batches:
                model.partial_fit(batch, storage_options=storage_options)
                advance(advance=1)
        if (state := model._state) is None:
            raise InputError(
                "the data has no samples (n_samples=0): check the selection, or that the iterator is fresh"
            )
        state.check_enough_samples(state.solve(state.options, self._exact_method))
        vars(self).update(vars(model._copy_with(None)))  # whatever a subclass's `partial_fit` has set
        return state
