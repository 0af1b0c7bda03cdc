"""Probabilistic PCA."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import xarray as xr

from streampca.engine import RowMap, enough_memory
from streampca.engine.progress import expect_reading
from streampca.errors import InputError
from streampca.layout.given import is_given
from streampca.layout.labels import series_like
from streampca.model_file.records import Record, RecordField
from streampca.models.base import LinearModel
from streampca.models.first_data import open_first_data
from streampca.models.monitoring import ProjectionMonitor
from streampca.models.options import (
    ModelOptions,
    checked_count,
    checked_seed,
    executor_for,
    one_of,
)
from streampca.models.pca.estimator import PCA
from streampca.models.probabilistic.fit import closed_form, solve_probabilistic
from streampca.models.probabilistic.latent import FittedLatentModel, LatentModel, row_bytes, sub_block_rows
from streampca.models.probabilistic.posterior import Impute, Inference, LogDensity, PosteriorScores
from streampca.models.probabilistic.rank import cross_validate
from streampca.models.result import FitResult
from streampca.models.schema import ModelFormat
from streampca.models.transforms.gaps import PROJECT, with_missing
from streampca.models.transforms.mapper import RowMapper, mean_score
from streampca.models.transforms.projection import Reconstruct
from streampca.preprocess import GapsFound
from streampca.readers import read
from streampca.solvers import Data, MaskChanged
from streampca.stats.control import Limits, control_limits, equal_noise_limits
from streampca.typing import Array, DataLike, PathLike, SampleWeights, Seed, StorageOptions, Weights


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbabilisticResult(FitResult):
    """The result of probabilistic PCA. Its eigensystem is that of the latent model's covariance."""

    latent_model: FittedLatentModel

    @property
    def noise_variance(self) -> float:
        return self.latent_model.latent.noise

    @property
    def loadings(self) -> Array:
        """The loadings along the principal axes, over the unmasked features."""
        lengths = np.sqrt(np.maximum(self.variances - self.noise_variance, 0))
        return np.asarray(self.eigensystem.vectors * lengths[:, None])

    @property
    def score_variances(self) -> Array:
        return np.asarray(np.maximum(1 - self.noise_variance / self.variances, 0))

    def score_meaning(self) -> str:
        return "posterior means, given {}, of latent variables of unit variance"

    def sample(self, count: int, random: np.random.Generator) -> Any:
        """Draw samples, and label them as the fitted features were."""
        preprocessor, layout = self.preprocessor, self.layout
        scores = random.standard_normal((count, self.n_modes))
        values = random.normal(0, np.sqrt(self.noise_variance), (count, len(preprocessor.columns)))
        values += scores @ self.loadings
        values *= preprocessor.inverse_multiplier()
        values += preprocessor.mean
        rows = read(scores)
        rows = replace(rows, kind=layout.kind) if layout.labelled else rows
        return layout.fields_like(rows, layout.split(self.unmask(values)))


# fmt: off
_FORMAT = ModelFormat("ProbabilisticPCA", ProbabilisticResult, [
    RecordField("latent_model", FittedLatentModel | None, "Of probabilistic PCA."),
], [
    Record("latent_model", FittedLatentModel,
           "Probabilistic PCA, over the features whose multiplier is not 0.", [
        RecordField("loadings", Array, "(1 + k, features) the offset, then the loadings.", "latent.loadings"),
        RecordField("noise_variance", float, "What is left in each feature.", "latent.noise"),
        RecordField("loading_moments", Array | None, "Their packed second moments.", "latent.moments"),
        RecordField("rotation", Array, "(k, k) from latent scores to those along the principal axes."),
        RecordField("objective", Array, "After each step of EM.", "history"),
    ], parts={"latent": LatentModel}),
])
# fmt: on


class ProbabilisticPCA(LinearModel[ProbabilisticResult], ProjectionMonitor[ProbabilisticResult]):
    """Principal component analysis as a Gaussian model, which fits data with gaps and fills them.

    In Tipping and Bishop's model each sample is the mean, plus standard normal scores times the loadings,
    plus noise of one variance. Complete data has a solution in closed form. Data with gaps (NaN) is fitted
    by expectation-maximisation (EM), which reads it once for each step.

    Parameters
    ----------
    n_components : int, float or str
        The number of modes, below that of the features, or "cv" for the number that best predicts held-out
        values. Complete data also takes a share of the variance or any other rule, as `PCA` does.
    prior : bool, default True
        Whether to put a Gaussian prior on the loadings where there are gaps, which guards features with few
        values against overfitting. False maximises the likelihood.
    algorithm : {"auto", "em"}, default "auto"
        "auto" takes the closed form for complete data. "em" always iterates.
    dim : str or list of str, optional
        The sample dimension or dimensions. By default the time axis, or else the first.
    variables : str or list of str, optional
        The variables, or the columns of a table, to analyse.
    labels : str or list of str, optional
        Columns of a table that are not analysed, and come back beside the scores.
    sel : dict, optional
        The part of the data to use, by coordinate, as in `PCA`.
    months : str or list of int, optional
        The months to use, such as "DJF".
    average : {"day", "month", "season", "year"}, optional
        Analyse the means over these periods, as in `PCA`.
    standardize : bool or "variable", default False
        True scales each feature to unit variance, which features in different units need. "variable" gives
        each variable an equal share of the total variance.
    weights : {"coslat", "area", "volume"}, path, array, DataArray, Dataset or dict, optional
        What each feature is multiplied by, as in `PCA`. An array has the shape of the features, or is flat.
    climatology : str or tuple of str, optional
        Remove the mean of each group of samples, such as "month" or ("model", "month"), as in `PCA`. The
        model fits its own mean, so it takes neither a given climatology nor a base period.
    harmonics : int, default 0
        How many harmonics of the annual cycle to remove.
    detrend : int, default 0
        The degree, up to 6, of the polynomial in time to remove.
    ddof : float, default 1
        Variances are divided by the number of samples less this. 0 gives the maximum of the likelihood.
    tol : float, default 1e-6
        EM stops when a step gains less log-likelihood than this for each parameter. In the closed form, the
        relative error allowed in each eigenvalue.
    max_iter : int, default 1000
        The number of passes after which EM raises `AccuracyError`.
    memory : int or str, optional
        How much the process may grow by, in bytes or such as "2GB". By default a quarter of the machine's.
    random_state : int, numpy.random.Generator or None, default 0
        The seed of the randomized solver, and of the values that "cv" holds out.
    progress : bool, optional
        Whether to show a progress bar. By default it is shown on a terminal.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The leading eigenvectors of the model's covariance.
    explained_variance_, explained_variance_ratio_ : ndarray of shape (n_components,)
        Their eigenvalues, and each one's share of the total variance.
    loadings_ : ndarray of shape (n_components, n_features)
        The loadings, after scaling and weighting.
    noise_variance_ : float
        The variance of the noise, after scaling and weighting.
    log_likelihoods_ : ndarray of shape (n_steps,)
        The objective after each step of EM.
    n_iter_ : int
        The number of steps of EM; 1 for the closed form.
    mean_, scale_ : ndarray of shape (n_features,)
        Each feature's mean, and what `standardize` divides it by.
    n_components_ : int
        The number of modes.
    n_features_in_ : int
        The number of features, masked ones included.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they have any, as the columns of a table do.
    n_samples_seen_ : int or float
        The number of samples that count, or their total weight.
    eigensystem_ : Eigensystem
        Every known eigenvalue with its error, and the eigenvectors over the unmasked features.
    report_ : Report
        How the fit went: the solver, the passes over the data, and what was left out.

    See Also
    --------
    PCA : Its option `missing` deals with a few gaps more cheaply.

    Notes
    -----
    `transform` gives the posterior mean of each sample's scores. The noise is equal in all features, so
    standardise those that have different units. Whether a value is missing is assumed not to depend on it.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> random = np.random.default_rng(0)
    >>> data = random.normal(size=(500, 2)) @ random.normal(size=(2, 8)) + random.normal(0, 0.1, (500, 8))
    >>> data[random.random(data.shape) < 0.2] = np.nan
    >>> bool(np.isnan(sp.ProbabilisticPCA(2).fit(data).impute(data)).any())
    False
    """

    _format = _FORMAT

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        prior: bool = True,
        algorithm: str = "auto",
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        labels: str | Sequence[str] | None = None,
        sel: Mapping[str, Any] | None = None,
        months: str | Sequence[int] | None = None,
        average: str | None = None,
        standardize: bool | Literal["variable"] = False,
        weights: Weights | None = None,
        climatology: str | Sequence[str] | None = None,
        harmonics: int = 0,
        detrend: int = 0,
        ddof: float = 1,
        tol: float = 1e-6,
        max_iter: int = 1000,
        memory: int | str | None = None,
        random_state: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.prior = prior
        self.algorithm = algorithm
        self.dim = dim
        self.variables = variables
        self.labels = labels
        self.sel = sel
        self.months = months
        self.average = average
        self.standardize = standardize
        self.weights = weights
        self.climatology = climatology
        self.harmonics = harmonics
        self.detrend = detrend
        self.ddof = ddof
        self.tol = tol
        self.max_iter = max_iter
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def fit(
        self,
        data: DataLike | Iterator[DataLike],
        y: None = None,
        *,
        sample_weight: SampleWeights | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit the model afresh, to data that may have gaps.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            A NetCDF, HDF5, Zarr, .npy, Parquet or CSV file, or a glob, folder, list or URL of such files; an
            xarray DataArray or Dataset; a pandas DataFrame; or a NumPy, Dask, SciPy sparse, Zarr or h5py
            array. The samples lie along `dim`, and every point of the other dimensions is a feature.
            Data with no gaps may also be an iterator of batches, each in one of those forms.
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
            If the data or an option is at fault, or `memory` is too small.
        AccuracyError
            If EM has not converged after `max_iter` passes.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> round(sp.ProbabilisticPCA(2).fit(data).noise_variance_)
        1
        """
        if self.n_components is None:
            raise InputError(
                "n_components=None is not valid here: give a number of modes, or n_components='cv'"
            )
        prior = one_of("prior", self.prior, (True, False))
        iterate = one_of("algorithm", self.algorithm, ("auto", "em")) == "em"
        max_iter = checked_count("max_iter", self.max_iter)
        if is_given(self.climatology):
            raise InputError(
                "ProbabilisticPCA fits its own mean, about which its scores vary, so it takes no given "
                "`climatology`: subtract that from the data, or name the groups, such as 'month'"
            )
        options = self._options()
        if isinstance(data, Iterator):
            if iterate or (result := _fit_complete(options, data, sample_weight, storage_options)) is None:
                raise InputError("gaps need EM, which cannot read an iterator again: give files or an array")
            self._learned = result
            return self
        with self._job("fit"):
            choose = isinstance(self.n_components, str) and self.n_components == "cv"
            if (
                choose
                and not iterate
                and (result := _fit_complete(options, data, sample_weight, storage_options))
            ):
                self._learned = result
                return self
            source, inputs, problem = open_first_data(options, data, storage_options)
            expect_reading(source)
            samples = inputs.time_settings.samples(source, sample_weight)
            executor = executor_for(options, source)
            given, passes = Data(source, samples), 0
            if choose:
                rank, passes = cross_validate(given, problem, executor, prior=prior, max_iter=max_iter)
                problem = replace(problem, n_components=rank)
            solution, latent_model = solve_probabilistic(
                given, problem, executor, prior=prior, max_iter=max_iter, always_iterate=iterate
            )
            solution = replace(solution, passes=passes + solution.passes)
        self._learned = ProbabilisticResult.from_solution(
            options, inputs, solution, source.n_samples, source.notes, latent_model=latent_model
        )
        return self

    def impute(
        self,
        data: DataLike,
        *,
        return_std: bool = False,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Fill each gap with its expected value, given the rest of its sample.

        Values that are present stay as they are. Masked features, such as land, stay NaN.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Samples of the fitted features, in any form that `fit` takes but an iterator. Labelled data is
            matched by name and coordinate, and a bare array by position.
        return_std : bool, default False
            Whether to return each value's standard deviation too. In `out` it is called ``<name>_std``.
        out : str or path-like, optional
            Write the output there, in bounded memory, instead of returning it. The suffix chooses the format:
            ".nc", ".zarr", ".csv" or ".parquet".
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        filled : ndarray, DataFrame, DataArray, Dataset or None
            Of the kind, shape and units of `data`, and lazy for paths and lazy data. None if `out` is given.
        std : ndarray, DataFrame, DataArray or Dataset
            Only with `return_std`, and without `out`. It is 0 where the value was present.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> model = sp.ProbabilisticPCA(2).fit(data)
        >>> filled, std = model.impute(np.array([[1, 2, np.nan, 0, 0]]), return_std=True)
        >>> (std > 0).tolist()
        [[False, False, True, False, False]]
        """
        result = self._fitted
        layout, rows = result.layout, self._open(result, data, out, overwrite, storage_options)
        inference, n_outputs = self._inference(result, rows), 2 if return_std else 1
        row_maps = [
            Impute((n_outputs, *grid.shape), rows.dtype, inference, number)
            for number, grid in enumerate(layout.grids)
        ]
        outputs = rows.map_to_fields(layout, row_maps, "impute", as_kind=out is None)
        if out is None:
            return tuple(outputs) if return_std else outputs[0]
        rows.write(
            _with_deviations(layout.feature_names(), *outputs) if return_std else outputs[0], row_maps[0]
        )
        return None

    def score_samples(self, data: DataLike, *, storage_options: StorageOptions = None) -> Any:
        """Return the log-density of the values that each sample has.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Samples of the fitted features, in any form that `fit` takes but an iterator. Labelled data is
            matched by name and coordinate, and a bare array by position.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        ndarray, Series or DataArray of shape (n_samples,)
            The log-densities, for the data in its own units; under the prior, lower bounds on them. NaN for
            a sample with no values. Paths and lazy data give a lazy DataArray.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.ProbabilisticPCA(2).fit(data).score_samples(data).shape
        (200,)
        """
        result = self._fitted
        rows = self._open(result, data, storage_options=storage_options)
        row_map = LogDensity((1,), np.dtype(np.float64), self._inference(result, rows))
        return series_like(rows.source, rows.map(row_map, "score")[..., 0], "log_likelihood")

    def score(self, data: DataLike, y: None = None, *, storage_options: StorageOptions = None) -> float:
        """Return the samples' mean log-density, by which models can be compared on held-out data.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Samples of the fitted features, in any form that `fit` takes but an iterator. Labelled data is
            matched by name and coordinate, and a bare array by position.
        y : None
            Ignored. It is there for scikit-learn's pipelines.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        float
            The mean of `score_samples`, over the samples for which it is not NaN. Higher is better.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> scores = [sp.ProbabilisticPCA(k).fit(data[:100]).score(data[100:]) for k in (1, 2)]
        >>> scores[1] > scores[0]
        True
        """
        log_density = self.score_samples(data, storage_options=storage_options)
        return mean_score(log_density, self._options())

    def sample(self, n_samples: int = 1, *, random_state: Seed = None) -> Any:
        """Draw new samples from the model, about the overall mean and with no seasonal cycle or trend.

        Parameters
        ----------
        n_samples : int, default 1
            How many to draw.
        random_state : int or numpy.random.Generator, optional
            The seed. By default each call draws other samples.

        Returns
        -------
        ndarray, DataFrame, DataArray or Dataset of shape (n_samples, n_features)
            The samples, in the data's units and with the labels of the fitted features.

        Raises
        ------
        InputError
            If they do not fit in `memory`.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.ProbabilisticPCA(2).fit(data).sample(3, random_state=0).shape
        (3, 5)
        """
        result, count = self._fitted, checked_count("n_samples", n_samples)
        if (needed := 24 * count * result.layout.n_features) > executor_for(self._options()).memory:
            raise InputError(
                f"{count} samples do not fit the budget: draw fewer at a time, "
                f"or set memory={enough_memory(needed)}"
            )
        return result.sample(count, np.random.default_rng(checked_seed(random_state)))

    @property
    def loadings_(self) -> Array:
        """The loadings W, of shape (n_components, n_features). The covariance is W.T @ W plus the noise."""
        result = self._fitted
        return result.unmask(result.loadings)

    @property
    def noise_variance_(self) -> float:
        """The variance of the noise in each feature, after scaling and weighting."""
        return self._fitted.noise_variance

    @property
    def log_likelihoods_(self) -> Array:
        """The log-likelihood after each step of EM. Under the prior, a lower bound on the log-evidence.

        That bound leaves out a constant.
        """
        return self._fitted.latent_model.history.copy()

    @property
    def n_iter_(self) -> int:
        """The number of steps of EM that were kept; 1 for the closed form."""
        return max(1, len(self._fitted.latent_model.history))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _inference(self, result: ProbabilisticResult, rows: RowMapper) -> Inference:
        """Return what computes the posterior of the rows, as many at a time as the budget allows."""
        executor, shape = executor_for(self._options()), (rows.source.n_features, result.n_modes)
        room = executor.resources.rows_within_budget(row_bytes(*shape))
        n_rows, samples = max(1, min(sub_block_rows(*shape), room)), result.samples(rows.source)
        return Inference(result.latent_model, result.preprocessor, result.layout, rows.order, samples, n_rows)

    def _score_map(self, result: ProbabilisticResult, rows: RowMapper) -> RowMap:
        return PosteriorScores((result.n_modes,), rows.dtype, self._inference(result, rows))

    def _monitored(self, missing: str | None) -> ProbabilisticResult:
        return with_missing(self._fitted, missing or PROJECT)

    def _gaussian_limits(self, result: ProbabilisticResult, alpha: float) -> Limits:
        system = replace(result.eigensystem, standardized=result.standardize is True)
        return (equal_noise_limits if result.report.solver == "em" else control_limits)(system, alpha)

    def _reconstruction_maps(
        self, result: ProbabilisticResult, modes: Array, rows: RowMapper
    ) -> list[Reconstruct]:
        result = replace(result, eigensystem=replace(result.eigensystem, vectors=result.loadings))
        return super()._reconstruction_maps(result, modes, rows)


def _fit_complete(
    options: ModelOptions,
    data: DataLike | Iterator[DataLike],
    weights: SampleWeights | None,
    storage_options: StorageOptions,
) -> ProbabilisticResult | None:
    """Return the closed form from a `PCA`, which takes iterators and cross-validates. None if it has gaps."""
    pca = PCA(**{name: options[name] for name in options.keys() & PCA().get_params().keys()})
    try:
        result = pca.fit(data, sample_weight=weights, storage_options=storage_options)._fitted
    except InputError as error:
        if isinstance(error.__context__, GapsFound | MaskChanged):
            return None
        raise
    latent_model = closed_form(result.eigensystem, result.preprocessor)
    return ProbabilisticResult.from_result(result, latent_model=latent_model)


def _with_deviations(columns: Array | None, filled: Any, deviations: Any) -> Any:
    """Put each variable, or each of a table's columns, beside its `<name>_std`."""
    names = [*map(str, filled)] if isinstance(filled, xr.Dataset) else [] if columns is None else [*columns]
    if taken := {f"{name}_std" for name in names}.intersection(names):
        raise InputError(f"the data already has {min(taken)}: rename it, or leave it out of the fit")
    if columns is not None and isinstance(filled, xr.DataArray):
        dim = filled.dims[-1]
        return xr.concat([filled, deviations.assign_coords({dim: columns + "_std"})], dim)
    result, extra = (
        part.to_dataset() if isinstance(part, xr.DataArray) else part for part in (filled, deviations)
    )
    for name, field in extra.data_vars.items():
        attrs = {key: value for key, value in field.attrs.items() if key in ("units", "grid_mapping")}
        result[f"{name}_std"] = field.drop_attrs(deep=False).assign_attrs(attrs)
    return result
