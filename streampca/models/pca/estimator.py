"""Principal component analysis."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from html import escape
from typing import Any, Literal, Self, cast

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from streampca.eigensystem import Eigensystem
from streampca.engine import RowMap
from streampca.errors import InputError, NotFittedError
from streampca.model_file.records import RecordField
from streampca.models.base import StreamingModel
from streampca.models.lags.lagging import refuse_with_lags
from streampca.models.monitoring import ProjectionMonitor, with_constant_features
from streampca.models.options import executor_for
from streampca.models.pca import annotation, given, signs
from streampca.models.pca.contributions import CONTRIBUTIONS, COS2, of_features, of_samples
from streampca.models.pca.diagnostics import (
    eigenvalue_uncertainty,
    gaussian_limits,
    log_densities,
    sample_passes,
    shrunk,
)
from streampca.models.pca.fit import fit_pca, plan_fit
from streampca.models.pca.result import PCAResult
from streampca.models.result import FitResult
from streampca.models.schema import ModelFormat
from streampca.models.state import StreamState
from streampca.models.transforms.mapper import RowMapper, mean_score
from streampca.models.updating import UpdateOptions, refine_state, update_state
from streampca.readers import Source
from streampca.solvers import Plan
from streampca.stats import selection
from streampca.stats.control import Limits
from streampca.typing import (
    Array,
    Climatology,
    DataLike,
    PathLike,
    Period,
    SampleWeights,
    Seed,
    Span,
    StorageOptions,
    Weights,
)

# fmt: off
_FORMAT = ModelFormat("PCA", PCAResult, [
    RecordField("derivation", str | None, 'Such as "varimax rotation".',
                store=lambda text: text or None, restore=lambda text: text or ""),
    RecordField("principal", Eigensystem | None, "The eigensystem before rotation or shrinkage.",
                "principal_eigensystem"),
    RecordField("rotation", Array | None, "(k, k) from principal to rotated loadings.", "rotation_matrix"),
])
# fmt: on


class PCA(StreamingModel[PCAResult], ProjectionMonitor[PCAResult]):
    """Principal component analysis (PCA, or EOF analysis) of data of any size.

    It finds the orthogonal patterns, called modes or components, that explain the most variance. The data is
    read in blocks, so it need not fit in memory, and labels such as coordinates and column names are kept.

    Parameters
    ----------
    n_components : int, float or str, optional
        How many modes to keep: a count; a share of the variance, between 0 and 1; or the name of one of
        the rules of `select`, such as "parallel". By default all of them.
    dim : str or list of str, optional
        The sample dimension or dimensions. By default the time axis, or else the first.
    variables : str or list of str, optional
        The variables, or the columns of a table, to analyse.
    labels : str or list of str, optional
        Columns of a table that are not analysed, and come back beside the scores.
    sel : dict, optional
        The part of the data to use, by coordinate: a value, a list of values, a slice that includes both its
        ends, or a boolean mask. A slice of longitudes runs eastwards, across any meridian. A range of time
        limits what is fitted, not what is scored.
    months : str or list of int, optional
        The months to use: their initials in order, such as "DJF", or their numbers.
    average : {"day", "month", "season", "year"}, optional
        Analyse the means over these periods. A season is each unbroken run of `months`, or else DJF, MAM, JJA
        or SON. A period that is not complete is left out.
    center : bool, default True
        Whether to remove each feature's mean.
    standardize : bool or "variable", default False
        True scales each feature to unit variance, which features in different units need. "variable" gives
        each variable an equal share of the total variance.
    weights : {"coslat", "area", "volume"}, path, array, DataArray, Dataset or dict, optional
        What each feature is multiplied by: the square root of cos(latitude), of the cell area or of its
        volume, or the given numbers. A path names a file of them, such as CMIP's areacello. An array has the
        shape of the features, or is flat.
    climatology : str, tuple of str or DataArray, optional
        Remove the mean of each group of samples: of each "month", "season", "quarter", "dayofyear",
        "dayofweek" or "hour"; of each member of a sample dimension, such as "model"; or of each combination,
        such as ("month", "hour"). A DataArray is subtracted as it is.
    harmonics : int, default 0
        How many harmonics of the annual cycle to remove.
    base_period : pair of str, optional
        The first and last dates, such as ("1991", "2020"), of the samples that the mean, climatology and
        harmonics come from. Anomalies and scores average zero over it.
    detrend : int, default 0
        The degree, up to 6, of the polynomial in time to remove.
    lags : int or list of int, optional
        Join each preprocessed sample with those up to this many steps before it, or at these lags, which
        include 0. That gives extended EOFs, multichannel SSA and dynamic PCA. The modes gain a dimension
        `lag`. A sample that lacks those steps, at a member's start or after a hole in time, scores NaN.
    missing : {"raise", "drop_features", "drop_samples", "mean"}, default "raise"
        What to do about scattered gaps (NaN). Features and samples that are wholly missing are always
        left out.
    whiten : bool, default False
        Whether to scale the scores to unit variance.
    ddof : float, default 1
        Variances are divided by the number of samples less this.
    half_life : float, str or timedelta, optional
        Forget old samples gradually: their weight halves after this many samples, or after a duration such
        as "30D".
    window : int, str or timedelta, optional
        Use only the latest samples: this many, or those within a duration such as "30D".
    solver : {"auto", "covariance", "gram", "tsqr", "randomized", "incremental"}, default "auto"
        The method. "auto" chooses by the data's shape and chunks and by `memory`; `plan` shows its choice.
    tol : float, default 1e-6
        The relative error allowed in each eigenvalue. A fit that cannot reach it raises `AccuracyError`.
    memory : int or str, optional
        How much the process may grow by, in bytes or such as "2GB". By default a quarter of the machine's.
    random_state : int, numpy.random.Generator or None, default 0
        The seed of the randomized solver.
    progress : bool, optional
        Whether to show a progress bar. By default it is shown on a terminal.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The modes, each of unit length after scaling and weighting. `components` gives them with labels.
    explained_variance_ : ndarray of shape (n_components,)
        The variance of each mode, which is its eigenvalue, in descending order.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each mode's share of the total variance.
    singular_values_ : ndarray of shape (n_components,)
        The singular values of the preprocessed data.
    noise_variance_ : float
        The mean of the discarded eigenvalues.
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
    derivation_ : str
        How `rotate` or `shrink` made the model, such as "varimax rotation". Otherwise empty.
    score_correlation_ : ndarray of shape (n_components, n_components)
        The correlations between the modes' scores.

    See Also
    --------
    ProbabilisticPCA : For data with many gaps, which it can fill.
    SparsePCA : For modes that involve few features.
    KernelPCA : For nonlinear structure.
    RobustPCA : For data with gross errors.

    Notes
    -----
    Each sample, such as a time step, is one row, and each grid point of each variable is one feature. The
    mean, climatology and trend are removed in one least-squares fit, which leaves the anomalies. These are
    standardised and then weighted. Features that are always missing, such as land in an ocean field, are
    masked: arrays over the features have NaN there.

    The sign of each mode is chosen so that its entry of largest magnitude is positive. `orient` and `flip`
    choose another.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
    >>> pca = sp.PCA(n_components=2).fit(data)
    >>> pca.explained_variance_ratio_.round(1).tolist()
    [0.6, 0.3]
    >>> pca.transform(data).shape
    (200, 2)

    Labelled data gives labelled results:

    >>> import xarray as xr
    >>> field = xr.DataArray(
    ...     np.random.default_rng(0).normal(size=(48, 3, 4)),
    ...     coords={"time": xr.date_range("2000", periods=48, freq="MS"), "lat": [0, 30, 60]},
    ...     dims=("time", "lat", "lon"),
    ... )
    >>> pca = sp.PCA(2, climatology="month", weights="coslat").fit(field)
    >>> pca.components().dims, pca.transform(field).dims
    (('mode', 'lat', 'lon'), ('time', 'mode'))
    """

    _format = _FORMAT
    _projects_gaps = True
    _exact_method = "refine"

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        labels: str | Sequence[str] | None = None,
        sel: Mapping[str, Any] | None = None,
        months: str | Sequence[int] | None = None,
        average: str | None = None,
        center: bool = True,
        standardize: bool | Literal["variable"] = False,
        weights: Weights | None = None,
        climatology: Climatology | None = None,
        harmonics: int = 0,
        base_period: Period | None = None,
        detrend: int = 0,
        lags: int | Sequence[int] | None = None,
        missing: str = "raise",
        whiten: bool = False,
        ddof: float = 1,
        half_life: Span | None = None,
        window: Span | None = None,
        solver: str = "auto",
        tol: float = 1e-6,
        memory: int | str | None = None,
        random_state: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.dim = dim
        self.variables = variables
        self.labels = labels
        self.sel = sel
        self.months = months
        self.average = average
        self.center = center
        self.standardize = standardize
        self.weights = weights
        self.climatology = climatology
        self.harmonics = harmonics
        self.base_period = base_period
        self.detrend = detrend
        self.lags = lags
        self.missing = missing
        self.whiten = whiten
        self.ddof = ddof
        self.half_life = half_life
        self.window = window
        self.solver = solver
        self.tol = tol
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def fit(
        self,
        data: DataLike | Iterator[DataLike],
        y: None = None,
        *,
        sample_weight: SampleWeights | None = None,
        checkpoint: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit the model afresh, forgetting any earlier samples.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            A NetCDF, HDF5, Zarr, .npy, Parquet or CSV file, or a glob, folder, list or URL of such files; an
            xarray DataArray or Dataset; a pandas DataFrame; or a NumPy, Dask, SciPy sparse, Zarr or h5py
            array. The samples lie along `dim`, and every point of the other dimensions is a feature.
            It may also be an iterator of batches, each in one of those forms.
        y : None
            Ignored. It is there for scikit-learn's pipelines.
        sample_weight : array of shape (n_samples,), optional
            How many times each sample occurs. It need not be a whole number.
        checkpoint : str or path-like, optional
            A folder, or its URL, in which progress is saved, so that the same call resumes after an
            interruption. It is removed when the fit succeeds. Not for an iterator, or with `window`.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted model. A call that fails leaves the model as it was.

        Raises
        ------
        InputError
            If the data or an option is at fault, or `memory` is too small. The message says what would do.
        AccuracyError
            If `tol` cannot be reached.

        See Also
        --------
        plan : What a fit would cost.
        partial_fit : Add samples to the model instead.
        streampca.open : Open files with reader options.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(0.8).fit(data).n_components_
        2
        >>> sp.PCA(2).fit(iter(np.split(data, 4))).n_samples_seen_
        200
        """
        self._check_resumable(data, checkpoint)
        with self._job("fit"):
            if isinstance(data, Iterator):
                self._learned = self._fit_batches(data, sample_weight, storage_options)
            else:
                self._learned = fit_pca(
                    self._options(), data, sample_weight, checkpoint, storage_options
                ).state
        return self

    @classmethod
    def from_components(
        cls,
        patterns: DataLike,
        explained_variance: ArrayLike,
        *,
        mean: DataLike | float | None = None,
        weights: Weights | None = None,
        **options: Any,
    ) -> Self:
        """Make a model from published EOFs, where the samples are not at hand.

        A sample's scores are ``((sample - mean) * weights) @ components_.T``.

        Parameters
        ----------
        patterns : DataArray, Dataset, DataFrame or array of shape (n_components, ...)
            The eigenvectors of the weighted anomalies, as `components` gives them. Labelled ones lie along
            `mode`, unless there is only one. Each keeps its sign and is scaled to unit length, over all the
            variables. NaN masks a feature. Multiply regression maps by the weights first.
        explained_variance : array of shape (n_components,)
            The eigenvalues: the variance of the scores on each pattern of unit length. Not their shares.
        mean : DataArray, Dataset, Series, array or float, optional
            What to subtract from the data. By default nothing, so the data must be anomalies.
        weights : str, array, DataArray, Dataset or dict, optional
            What the anomalies were multiplied by, in any form that `PCA` takes. If they were standardised,
            divide the weights by the standard deviations.
        **options
            Those options of `PCA` that need no samples: `whiten`, `variables`, `dim`, `sel`, `months`,
            `average`, `missing`, `memory` and `progress`.

        Returns
        -------
        PCA
            The model, which cannot take samples. What only they could tell, such as each mode's share of the
            variance, is NaN, and methods that need it, such as `monitor`, raise.

        Raises
        ------
        InputError
            If the cosine between two patterns is above 0.1, or they are orthogonal only once weighted.

        Notes
        -----
        Patterns that rounding has left not quite orthogonal are kept as they are. Their scores are those of
        least squares, so that `transform` undoes `inverse_transform`.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> pca = sp.PCA.from_components([[3, 4], [4, -3]], [4.0, 1.0], mean=[10, 10], whiten=True)
        >>> pca.transform(np.array([[16.0, 13.0]])).round(6).tolist()
        [[3.0, 3.0]]
        """
        if refused := [name for name in options if name not in given.OPTIONS]:
            raise InputError(
                f"`from_components` does not take `{refused[0]}`: its options are {', '.join(given.OPTIONS)}"
            )
        model = cls(weights=weights, **options)
        result = given.given_result(model._options(), patterns, explained_variance, mean)
        model.n_components, model._learned = result.n_modes, result
        return model

    def plan(self, data: DataLike, *, storage_options: StorageOptions = None) -> Plan:
        """Say how `fit` would start on this data, without reading its values.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Any data that `fit` takes but an iterator.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        Plan
            Has the attributes `solver`; `precision`, the dtype of its large products; `passes` over the
            data; the bytes of `memory` and of `scratch` space on disk; and the `threads` of each process.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).plan(data).passes
        1
        """
        return plan_fit(self._options(), data, storage_options)

    def update(
        self,
        source: DataLike,
        *,
        lag: Span | None = None,
        revised: str = "raise",
        refine_above: float = 1e-3,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Add the samples of a growing store, folder or dataset that the model has not seen.

        Samples are known by their times and their values, whatever file they are in. Those that are not yet
        fully written wait for a later update. The modes keep their signs, and ``report_.last_update`` says
        what was done.

        Parameters
        ----------
        source : path, list of paths, xarray object or DataFrame
            The new samples, along with any of those that the model has.
        lag : int, str or timedelta, optional
            Leave the source's newest samples for later: so many time steps (rows, if there are no times),
            or a duration such as "90D".
        revised : {"raise", "keep"}, default "raise"
            What to do about known samples whose values have changed. "keep" leaves the model's as they are.
        refine_above : float, default 1e-3
            Once `solver_error` passes this, read all the samples again if the source holds them; else warn.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted model. A call that fails leaves the model as it was.

        Raises
        ------
        InputError
            If a known sample has changed, if it cannot be told whether samples are new, or for any of the
            reasons for which `partial_fit` refuses a batch.

        See Also
        --------
        partial_fit : Add all the samples of a batch, such as a bare array.

        Examples
        --------
        >>> import pandas as pd
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> table = pd.DataFrame(data, pd.date_range("2024-01-01", periods=200, name="time"), list("abcde"))
        >>> pca = sp.PCA(2).fit(table[:197])
        >>> pca.update(table).report_.last_update
        'added 3 samples, to 2024-07-18'
        >>> pca.update(table).report_.added_samples
        0
        """
        how = UpdateOptions.checked(lag, revised, refine_above)
        with (
            self._job("update"),
            self._adding(source, storage_options, growing=True) as (state, opened, order),
        ):
            update_state(state, opened, order, how)
        return self

    def refine(
        self,
        data: DataLike,
        *,
        sample_weight: SampleWeights | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Read the model's samples again, so that its eigenvalues reach `tol`.

        This is needed only after `partial_fit`, `update` or `merge` has had to truncate the state. The modes
        keep their signs.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            All the model's samples and no others, except any that the last `update` left waiting.
        sample_weight : array of shape (n_samples,), optional
            The weights that they were added with.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted model. A call that fails leaves the model as it was.

        Raises
        ------
        InputError
            If the data is not the model's samples, or the model has a `window` or no state.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> pca = sp.PCA(2).partial_fit(data[:100]).partial_fit(data[100:])
        >>> bool(pca.refine(data).spectrum()["solver_error"].max() < pca.tol)
        True
        """
        if self._learned is None:
            raise NotFittedError(
                "there is nothing to refine yet: call `fit`, `partial_fit` or `update` first"
            )
        with self._job("refine"):
            refine_state(self._require_state(), self._options(), data, sample_weight, storage_options)
        return self

    def annotate(self, adata: Any) -> None:
        """Store scores, modes and variances in an AnnData object, under the names that scanpy reads.

        They are ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]``, and replace any that are there. A gene
        that the model left out has loadings of zero.

        Parameters
        ----------
        adata : anndata.AnnData
            Cells to score, in memory, backed or lazy. It must have the model's layer, and its genes in any
            order. No file is changed.

        Raises
        ------
        InputError
            If `adata` is no AnnData object, or lacks the model's layer or genes.

        Examples
        --------
        >>> import anndata
        >>> import numpy as np
        >>> import streampca as sp
        >>> adata = anndata.AnnData(np.random.default_rng(0).normal(size=(200, 5)))
        >>> sp.PCA(2).fit(adata).annotate(adata)
        >>> adata.obsm["X_pca"].shape, adata.varm["PCs"].shape
        ((200, 2), (5, 2))
        """
        result = self._fitted
        annotation.check_annotatable(adata)
        refuse_with_lags(result.lagging, "`annotate`")
        with self._job("annotate"):
            rows = self._open(result, adata)
            scores = rows.compute(self._score_map(result, rows), "transform")
        annotation.annotate(adata, result, rows, scores, centered=bool(self.center))

    def loadings(self, kind: str = "correlation") -> xr.DataArray | xr.Dataset:
        """Return how strongly each feature goes with each mode's scores.

        Parameters
        ----------
        kind : {"correlation", "covariance"}, default "correlation"
            The statistic of each feature's unweighted anomaly with each score of unit variance. Covariances
            are in the data's units.

        Returns
        -------
        xarray.DataArray or xarray.Dataset
            Shaped like `components`. NaN where a feature is masked or has zero weight.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> float(sp.PCA(2).fit(data).loadings().sel(mode=1)[0].round(1))
        1.0
        """
        return self._fitted.loadings(kind)

    def contributions(
        self,
        data: DataLike | None = None,
        *,
        missing: Literal["project"] | None = None,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Return how much of each mode's variance comes from each feature, or each sample, in per cent.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features), optional
            Samples, in any form that `transform` takes. Without them the result is that of the features.
        missing, out, overwrite, storage_options : optional
            For samples, as in `transform`.

        Returns
        -------
        DataArray, Dataset, DataFrame, ndarray or None
            For features, 100 times the squares of `components`. For samples, 100 times the squared score over
            the fitted samples' sum of those, in the form that `transform` gives. None if `out` is given.

        Raises
        ------
        InputError
            If `data` is given to a rotated model, whose modes are not at right angles.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> pca = sp.PCA(2).fit(data)
        >>> pca.contributions().sum("feature").values.round(6).tolist()
        [100.0, 100.0]
        >>> pca.contributions(data).sum(axis=0).round(6).tolist()
        [100.0, 100.0]
        """
        return self._shares(CONTRIBUTIONS, data, missing, out, overwrite, storage_options)

    def cos2(
        self,
        data: DataLike | None = None,
        *,
        missing: Literal["project"] | None = None,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Return how well each mode represents each sample, or each feature: the squared cosine.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features), optional
            Samples, in any form that `transform` takes. Without them the result is that of the features.
        missing, out, overwrite, storage_options : optional
            For samples, as in `transform`.

        Returns
        -------
        DataArray, Dataset, DataFrame, ndarray or None
            For samples, the squared score over the squared distance from the mean after preprocessing, in the
            form that `transform` gives. For features, the squares of the correlation `loadings`. Over all
            possible modes, each adds up to 1. None if `out` is given.

        Raises
        ------
        InputError
            If `data` is given to a rotated model, whose modes are not at right angles.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA().fit(data).cos2(data[:3]).sum(axis=1).round(6).tolist()
        [1.0, 1.0, 1.0]
        """
        return self._shares(COS2, data, missing, out, overwrite, storage_options)

    def select(
        self,
        rule: str,
        data: DataLike | None = None,
        *,
        storage_options: StorageOptions = None,
        **options: Any,
    ) -> int:
        """Return the number of modes that a rule would keep. The model is not changed.

        Parameters
        ----------
        rule : str
            One of these:

            - "cumulative": the fewest modes that reach a share of the variance.
            - "kaiser": those above the mean eigenvalue. It needs ``standardize=True`` and no weights.
            - "elbow": those before the bend in the curve of eigenvalues.
            - "broken_stick": those whose share beats that of a stick broken at random.
            - "parallel": those whose share beats that of independent noise (Horn's method).
            - "marchenko_pastur": those above the largest eigenvalue that white noise would give.
            - "aic", "bic", "minka" (or "mle"): the best probabilistic PCA by that criterion.
            - "cv": the number that best predicts held-out values.
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features), optional
            The fitted data, which only "cv" reads.
        storage_options : dict, optional
            Passed to fsspec, for URLs.
        **options
            `threshold` (0.9) for "cumulative"; `quantile` (0.95), `replicates` (1000) and `random_state`
            for "parallel"; `folds` (5) and `random_state` for "cv".

        Returns
        -------
        int
            The number of modes, which is 0 if the rule finds only noise.

        See Also
        --------
        truncate : Keep that many modes.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA().fit(data).select("cumulative", threshold=0.8)
        2
        """
        result, needed = self._fitted.require_fit("`select`"), data if rule in selection.NEED_DATA else None
        passes = sample_passes(result, self._options(), needed, storage_options)
        return selection.select(result.principal.eigensystem, rule, passes, **options)

    def uncertainty(
        self,
        method: str,
        data: DataLike | None = None,
        *,
        level: float = 0.95,
        n_effective: float | None = None,
        vectors: bool = False,
        storage_options: StorageOptions = None,
    ) -> xr.Dataset:
        """Return each eigenvalue's sampling error and confidence interval.

        Parameters
        ----------
        method : {"anderson", "north", "bootstrap"}
            "anderson" assumes Gaussian data with at least five samples for each feature. "north" is North's
            rule of thumb, which is usual for EOFs. "bootstrap" resamples `data`, in one pass.
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features), optional
            The fitted data. "bootstrap" needs it. "north" reads it once, to estimate each mode's
            `n_effective` from the serial correlation of its scores.
        level : float, default 0.95
            The confidence level of the intervals.
        n_effective : float, optional
            The number of independent samples, if neighbouring samples are correlated. "north" then does not
            read `data`.
        vectors : bool, default False
            With "anderson", add `component_error`, the standard errors of the components.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        xarray.Dataset
            Along `mode`: `explained_variance`, its `standard_error`, its `lower` and `upper` bounds, and
            `separated`, which is False where a neighbouring eigenvalue lies within one standard error.
            Such modes mix, and should be read together. "north" adds the `n_effective` that it used.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).fit(data).uncertainty("north")["separated"].values.tolist()
        [True, True]
        """
        result = self._fitted.require_fit("`uncertainty`")
        return eigenvalue_uncertainty(
            result, self._options(), method, data, level, n_effective, vectors, storage_options
        )

    def score_samples(self, data: DataLike, *, storage_options: StorageOptions = None) -> Any:
        """Return each sample's log-density under the Gaussian model of probabilistic PCA.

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
            The log-densities, for the data in its own units. NaN for a sample with gaps. Paths and lazy data
            give a lazy DataArray.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).fit(data).score_samples(data).shape
        (200,)
        """
        result = self._fitted.require_fit("a log-density")
        return log_densities(result, partial(self._open, result, data, storage_options=storage_options))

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
        >>> sp.PCA(2).fit(data[:100]).score(data[100:]) > sp.PCA(1).fit(data[:100]).score(data[100:])
        True
        """
        log_density = self.score_samples(data, storage_options=storage_options)
        return mean_score(log_density, self._options())

    def orient(
        self,
        mode: int | Iterable[int] | None = None,
        *,
        positive: Mapping[str, Any] | Hashable | None = None,
        like: Any = None,
    ) -> Self:
        """Return a new model whose modes have chosen signs.

        The signs are saved with the model, and kept when it takes more samples. `fit` starts afresh.

        Parameters
        ----------
        mode : int or list of int, optional
            The modes to orient, counted from 1. With `like`, all of them by default.
        positive : dict or str, optional
            Where the mode is to be positive, so that its scores rise with the anomaly there: the cell nearest
            to coordinates such as ``{"lat": 38, "lon": -25}``, with "variable" to pick one of several; or a
            column, by its name or, in a bare array, by its position from 0.
        like : model, DataArray, Dataset, DataFrame or array, optional
            Patterns, or a model that has them, on this grid or a larger one. Each gives its sign to the mode
            that it most resembles, whatever their order. Other modes stay as they are.

        Returns
        -------
        PCA
            The new model, which can take more samples if this one can.

        Raises
        ------
        InputError
            If the sign would be arbitrary: the point is outside the grid, masked, or where the mode is near
            zero; or no pattern resembles the mode.

        See Also
        --------
        flip : Reverse modes by number.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> reference = sp.PCA(2).fit(data[:100]).flip(2)
        >>> pca = sp.PCA(2).fit(data).orient(like=reference)
        >>> pca.components_.diagonal().round().tolist()
        [1.0, -1.0]
        >>> pca.orient(2, positive=1).components_.diagonal().round().tolist()
        [1.0, 1.0]
        """
        return self._with_signs(partial(signs.oriented, modes=mode, positive=positive, like=like))

    def flip(self, modes: int | Iterable[int]) -> Self:
        """Return a new model in which these modes, and their scores, have the opposite sign.

        The signs are saved and kept, as those from `orient` are.

        Parameters
        ----------
        modes : int or list of int
            The modes, counted from 1.

        Returns
        -------
        PCA
            The new model, which can take more samples if this one can.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(2).fit(data).flip([1]).components_.diagonal().round().tolist()
        [-1.0, 1.0]
        """
        return self._with_signs(partial(signs.flipped, modes=modes))

    def truncate(self, k: int) -> Self:
        """Return a new model that has only the first `k` modes.

        Parameters
        ----------
        k : int
            The number of modes, from 1 to `n_components_`.

        Returns
        -------
        PCA
            The new model, which cannot take more samples.

        Raises
        ------
        InputError
            If this model is rotated or shrunk. Truncate first.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA().fit(data).truncate(2).components_.shape
        (2, 5)
        """
        model = self._copy_with(self._fitted.truncated(k))
        model.n_components = int(k)
        return model

    def rotate(self, method: str = "varimax", *, power: float = 4) -> Self:
        """Return a new model whose modes span the same space, with simpler patterns.

        Parameters
        ----------
        method : {"varimax", "promax"}, default "varimax"
            "varimax" keeps the scores uncorrelated. "promax" lets them correlate: see `score_correlation_`.
        power : float, default 4
            The power of "promax".

        Returns
        -------
        PCA
            The new model, which cannot take more samples or be derived from again. Its components have unit
            length, and come in descending order of their scores' variance.

        Notes
        -----
        The rotation acts on the eigenvectors times the square roots of their eigenvalues, with Kaiser's
        normalisation. `select` and `monitor` on the new model answer for the unrotated one.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.PCA(3).fit(data).rotate().derivation_
        'varimax rotation'
        """
        return self._copy_with(self._fitted.rotated(method, power))

    def shrink(
        self, method: str, data: DataLike | None = None, *, storage_options: StorageOptions = None
    ) -> Self:
        """Return a new model with the same components, and eigenvalues corrected for a small sample.

        With few samples for each feature, the large eigenvalues are too large and the small ones too small.

        Parameters
        ----------
        method : {"ledoit_wolf", "oas", "spiked"}
            The first two draw the eigenvalues towards their mean. "spiked" removes the upward bias from
            those above the noise, and makes the rest equal.
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features), optional
            The fitted data, which only "ledoit_wolf" reads.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        PCA
            The new model, which cannot take more samples or be derived from again.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> pca = sp.PCA(2).fit(data)
        >>> bool(pca.shrink("oas").explained_variance_[0] < pca.explained_variance_[0])
        True
        """
        result = self._fitted.require_fit("`shrink`")
        return self._copy_with(shrunk(result, self._options(), method, data, storage_options))

    def get_covariance(self) -> Array:
        """Return the model's covariance of the preprocessed features.

        Returns
        -------
        ndarray of shape (n_features, n_features)
            The matrix that has the kept modes with their variances, and `noise_variance_` in all other
            directions. NaN in the rows and columns of masked features.

        Raises
        ------
        InputError
            If the matrix does not fit in `memory`.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> np.allclose(sp.PCA().fit(data).get_covariance(), np.cov(data.T))
        True
        """
        return self._fitted.require_fit("`get_covariance`").covariance(executor_for(self._options()).memory)

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance`.

        Returns
        -------
        ndarray of shape (n_features, n_features)
            The precision matrix, with NaN in the rows and columns of masked features.

        Raises
        ------
        InputError
            If the covariance is singular, or the matrix does not fit in `memory`.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> pca = sp.PCA(2).fit(data)
        >>> np.allclose(pca.get_precision() @ pca.get_covariance(), np.eye(5))
        True
        """
        return self._fitted.require_fit("`get_precision`").precision(executor_for(self._options()).memory)

    @property
    def singular_values_(self) -> Array:
        """The singular values of the preprocessed data, of shape (n_components,)."""
        result = self._fitted
        divisor = max(result.eigensystem.n_samples - result.eigensystem.ddof, 0)
        return np.asarray(np.sqrt(result.variances * divisor))

    @property
    def noise_variance_(self) -> float:
        """The mean of the discarded eigenvalues, taking min(n_samples, n_features) to exist in all."""
        return self._fitted.noise_variance

    @property
    def derivation_(self) -> str:
        """How the model was derived, such as "varimax rotation" or "oas shrinkage"; otherwise empty."""
        result = self._result  # one that has yet to be solved for is not derived
        return "" if result is None else result.derivation

    @property
    def score_correlation_(self) -> Array:
        """The scores' correlations, of shape (n_components, n_components): the identity, unless promax."""
        result = self._fitted
        if (matrix := result.rotation_matrix) is None:
            return np.eye(result.n_modes)
        return np.linalg.inv(matrix @ matrix.T)

    def _shares(
        self,
        name: str,
        data: DataLike | None,
        missing: str | None,
        out: PathLike | None,
        overwrite: bool,
        storage_options: StorageOptions,
    ) -> Any:
        """Do as `contributions` or `cos2` does."""
        result = self._fitted_with(missing)
        if data is None:
            return of_features(result, name, out)
        with nullcontext() if out is None else self._job(name):
            return of_samples(result, name, self._open(result, data, out, overwrite, storage_options))

    def _with_signs(self, change: Callable[[PCAResult], PCAResult]) -> Self:
        """Return a new model with the changed result, and a state of its own that keeps those signs."""
        if (state := self._state) is None:
            return self._copy_with(change(self._fitted))
        with state.lock:
            result, state = change(self._fitted), state.copy()
        state.keep_signs(result)
        return self._copy_with(state)

    def _require_state(self) -> StreamState:
        if (result := self._result) is not None:
            result.require_fit("adding samples")
        return super()._require_state()

    def _describe(self, result: FitResult | None) -> str:
        if not (isinstance(result, PCAResult) and result.given):
            return super()._describe(result)
        features = len(result.preprocessor.columns)
        return f"{super()._describe(None)}\n  {result.n_modes} given modes of {features:,} features"

    def _check_resumable(self, data: object, checkpoint: PathLike | None) -> None:
        if checkpoint is not None and (isinstance(data, Iterator) or self.window is not None):
            raise InputError("a fit of an iterator, or with `window`, cannot resume: leave out `checkpoint`")

    def _fit_source(  # type: ignore[override]  # it names the options of its `fit`
        self,
        source: Source,
        storage_options: StorageOptions,
        *,
        sample_weight: SampleWeights | None = None,
        checkpoint: PathLike | None = None,
    ) -> tuple[PCAResult, Array | None]:
        self._check_resumable(source, checkpoint)
        fitted = fit_pca(self._options(), source, sample_weight, checkpoint, storage_options, scores=True)
        self._learned = fitted.state
        return cast(PCAResult, fitted.result), fitted.scores

    def _score_map(self, result: PCAResult, rows: RowMapper) -> RowMap:
        return result.score_map(rows)

    def _monitored(self, missing: str | None) -> PCAResult:
        return self._fitted_with(missing).require_fit("monitoring")

    def _axes(self, result: PCAResult) -> FitResult:
        return with_constant_features(result.principal)

    def _gaussian_limits(self, result: PCAResult, alpha: float) -> Limits:
        return gaussian_limits(result, alpha)

    def _repr_html_(self) -> str:
        result = self._result
        heading = f"<pre>{escape(self._describe(result))}</pre>"
        return heading if result is None else f"<div>{heading}{result.to_html()}</div>"
