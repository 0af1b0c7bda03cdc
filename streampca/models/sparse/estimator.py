"""Sparse PCA."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from streampca.engine import RowMap
from streampca.errors import InputError
from streampca.model_file.records import RecordField
from streampca.models.base import StreamingModel
from streampca.models.first_data import open_first_data
from streampca.models.inputs import InputSchema
from streampca.models.options import ModelOptions, checked_count, executor_for, require
from streampca.models.result import FitResult
from streampca.models.schema import ModelFormat
from streampca.models.sparse.alternation import Sparsity
from streampca.models.sparse.fit import SparseSolution, solve_sparse, sparsify
from streampca.models.state import StreamState
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.projection import Project, Reconstruct
from streampca.solvers import Solution
from streampca.typing import (
    Array,
    Climatology,
    DataLike,
    Period,
    SampleWeights,
    Seed,
    StorageOptions,
    Weights,
)


def _for_each_mode(name: str, value: Any, modes: int, kinds: str, least: int) -> Array:
    """Broadcast an option to all the modes. `kinds` are the kinds of dtype that it may have."""
    values = np.asarray(value, object)
    values = np.array(values.tolist()) if all(isinstance(item, Real) for item in values.flat) else values
    valid = values.dtype.kind in kinds and values.shape in ((), (modes,))
    if not valid or not (np.isfinite(values) & (values >= least)).all():
        wanted = "number" if "f" in kinds else "count"
        raise InputError(
            f"{name}={value!r} is not valid: give a {wanted} of at least {least}, "
            f"or one for each of the {modes} modes"
        )
    return np.broadcast_to(values, modes)


def _checked_sparsity(options: ModelOptions) -> Sparsity:
    modes = checked_count("n_components", options["n_components"])
    penalty, n_nonzero, ridge = options["penalty"], options["n_nonzero"], options["ridge"]
    if (penalty is None) == (n_nonzero is None):
        raise InputError("say how sparse the modes are to be: give either `penalty` or `n_nonzero`")
    valid = ridge is None or (isinstance(ridge, Real) and float(ridge) > 0)
    require("ridge", ridge, valid, "a positive number, inf or None")
    if by_count := penalty is None:
        amounts = _for_each_mode("n_nonzero", n_nonzero, modes, "i", 1)
    else:
        amounts = _for_each_mode("penalty", penalty, modes, "iuf", 0)
    return Sparsity(amounts, by_count, ridge, options["tol"], checked_count("max_iter", options["max_iter"]))


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseResult(FitResult):
    """The result of sparse PCA. Its eigensystem holds the sparse loadings and the adjusted variances."""

    n_iterations: int

    @classmethod
    def from_solution(
        cls,
        options: ModelOptions,
        inputs: InputSchema,
        solution: Solution,
        n_offered: int,
        notes: Mapping[str, int],
        **own_fields: Any,
    ) -> Self:
        """Make the result, first finding the sparse modes if the solution has only the principal ones."""
        if not isinstance(solution, SparseSolution):
            solution = sparsify(solution, _checked_sparsity(options), executor_for(options))
        return super().from_solution(options, inputs, solution, n_offered, notes, n_iterations=solution.steps)


_FORMAT = ModelFormat("SparsePCA", SparseResult, [RecordField("n_iterations", int | None, "Of sparse PCA.")])


class SparsePCA(StreamingModel[SparseResult]):
    """Principal component analysis in which most features have a loading of exactly zero.

    This is the method of Zou, Hastie and Tibshirani. It works from the covariance, so data with more samples
    than features is read once. Give either `penalty` or `n_nonzero`.

    By default the modes hold at least the variance that PCA's do when they are cut down to as many loadings.
    Where that method's would not, truncated power steps move their loadings until they do.

    Parameters
    ----------
    n_components : int
        The number of modes.
    penalty : float or list of float, optional
        The weight of the lasso penalty, for all the modes or for each, in units of variance. With a `ridge`,
        it is the `para` of R's ``elasticnet::spca`` on a covariance matrix.
    n_nonzero : int or list of int, optional
        The number of features that all the modes, or each, may load on.
    ridge : float, optional
        The weight of the loadings' squares. By default 1e-6; or, with fewer samples than features, infinity,
        which gives soft thresholding. Giving one also turns off the truncated power steps.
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
    center : bool, default True
        Whether to remove each feature's mean.
    standardize : bool or "variable", default False
        True scales each feature to unit variance, which features in different units need. "variable" gives
        each variable an equal share of the total variance.
    weights : {"coslat", "area", "volume"}, path, array, DataArray, Dataset or dict, optional
        What each feature is multiplied by, as in `PCA`. An array has the shape of the features, or is flat.
    climatology : str, tuple of str or DataArray, optional
        Remove the mean of each group of samples, such as "month", or else the given means, as in `PCA`.
    harmonics : int, default 0
        How many harmonics of the annual cycle to remove.
    base_period : pair of str, optional
        The first and last dates of the samples that the mean, climatology and harmonics come from.
    detrend : int, default 0
        The degree, up to 6, of the polynomial in time to remove.
    missing : {"raise", "drop_features", "drop_samples", "mean"}, default "raise"
        What to do about scattered gaps (NaN). Features and samples that are wholly missing are always
        left out.
    ddof : float, default 1
        Variances are divided by the number of samples less this.
    tol : float, default 1e-6
        The error aimed at in each loading.
    max_iter : int, default 20000
        The number of iterations after which the fit raises `AccuracyError`.
    memory : int or str, optional
        How much the process may grow by, in bytes or such as "2GB". By default a quarter of the machine's.
    random_state : int, numpy.random.Generator or None, default 0
        The seed of the starting axes, for data with very many samples and features.
    progress : bool, optional
        Whether to show a progress bar. By default it is shown on a terminal.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The loadings, each of unit length. They are not orthogonal.
    explained_variance_ : ndarray of shape (n_components,)
        The adjusted variance: what each mode's scores add to those of the modes before it.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Its share of the total variance.
    n_nonzero_ : ndarray of shape (n_components,)
        The number of features that each mode loads on.
    n_iter_ : int
        The number of iterations taken.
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
    PCA.rotate : Simpler patterns with no exact zeros.

    Notes
    -----
    The problem is not convex. The result is the optimum that is reached from the principal axes.
    `inverse_transform` gives the smallest anomalies that have the given scores.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(1000, 6)) * [5, 4, 3, 1, 1, 1]
    >>> model = sp.SparsePCA(2, n_nonzero=[3, 1]).fit(data)
    >>> np.count_nonzero(model.components_, axis=1).tolist()
    [3, 1]
    """

    _format = _FORMAT

    def __init__(
        self,
        n_components: int | None = None,
        penalty: float | Sequence[float] | None = None,
        n_nonzero: int | Sequence[int] | None = None,
        *,
        ridge: float | None = None,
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
        missing: str = "raise",
        ddof: float = 1,
        tol: float = 1e-6,
        max_iter: int = 20_000,
        memory: int | str | None = None,
        random_state: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.penalty = penalty
        self.n_nonzero = n_nonzero
        self.ridge = ridge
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
        self.missing = missing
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
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted model. A call that fails leaves the model as it was.

        Raises
        ------
        InputError
            If the data or an option is at fault, as when a `penalty` leaves a mode no loading.
        AccuracyError
            If the loadings have not converged after `max_iter` iterations.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.SparsePCA(2, n_nonzero=1).fit(data).n_nonzero_.tolist()
        [1, 1]
        """
        options = self._options()
        sparsity = _checked_sparsity(options)
        with self._job("fit"):
            if isinstance(data, Iterator):
                state = self._fit_batches(data, sample_weight, storage_options)
            else:
                source, inputs, problem = open_first_data(options, data, storage_options)
                state = StreamState.empty(options, inputs, problem, SparseResult)
                solve = partial(solve_sparse, problem=problem, sparsity=sparsity)
                state.add(source, None, sample_weight, executor_for(options, source), solve)
        self._learned = state
        return self

    @property
    def n_nonzero_(self) -> Array:
        """The number of features that each mode loads on, of shape (n_components,)."""
        return np.asarray(np.count_nonzero(self.eigensystem_.vectors, axis=1))

    @property
    def n_iter_(self) -> int:
        """The number of iterations taken."""
        return self._fitted.n_iterations

    def _check_own_options(self, options: ModelOptions) -> None:
        _checked_sparsity(options)

    def _score_map(self, result: SparseResult, rows: RowMapper) -> RowMap:
        # A gap stays at its mean: least squares over the other features needs orthonormal modes.
        return Project.of(result, rows.order, result.samples(rows.source), rows.dtype, least_squares=False)

    def _reconstruction_maps(self, result: SparseResult, modes: Array, rows: RowMapper) -> list[Reconstruct]:
        # The pseudo-inverse gives the smallest anomalies that have these scores.
        vectors = result.eigensystem.vectors[modes]
        patterns = np.linalg.pinv(vectors @ vectors.T, hermitian=True) @ vectors
        result = replace(result, eigensystem=replace(result.eigensystem, vectors=patterns))
        return super()._reconstruction_maps(result, np.arange(len(modes)), rows)
