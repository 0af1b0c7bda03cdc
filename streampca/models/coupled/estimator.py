"""Maximum covariance analysis and canonical correlation analysis."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import xarray as xr

from streampca.engine import RowMap
from streampca.errors import InputError
from streampca.models.base import BaseEstimator
from streampca.models.coupled.analyses import Analysis, CanonicalCorrelation, MaximumCovariance
from streampca.models.coupled.fit import fit_coupled
from streampca.models.coupled.pairs import naming, split_options
from streampca.models.coupled.result import CoupledResult
from streampca.models.coupled.storage import coupled_format
from streampca.models.options import ModelOptions, checked_count, one_of
from streampca.models.result import FitResult, read_only
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.projection import Project
from streampca.typing import Array, Climatology, DataLike, PathLike, Period, Seed, StorageOptions, Weights
from streampca.writers import check_output

T = TypeVar("T")
Paired: TypeAlias = T | tuple[T, T]
Names: TypeAlias = Paired[str | Sequence[str] | None]
Patterns: TypeAlias = tuple[xr.DataArray | xr.Dataset, ...]


class CoupledModel(BaseEstimator[Any]):
    """What MCA and CCA share. Whatever a model of one field has once, these have as a pair."""

    @abstractmethod
    def _analysis(self, options: ModelOptions) -> Analysis:
        """Return the mathematics that the options ask for."""

    @property
    def _coupled(self) -> CoupledResult:
        result: CoupledResult = self._fitted
        return result

    def fit(self, x: DataLike, y: DataLike = None, *, storage_options: StorageOptions = None) -> Self:
        """Find the coupled modes of two fields.

        Parameters
        ----------
        x, y : path, xarray object, DataFrame or array
            The fields, on any grids, in any form that `PCA.fit` takes but an iterator. Their samples are
            joined by time or label, and those of a bare array by position. Only those that both have count.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted model. A call that fails leaves the model as it was.

        Raises
        ------
        InputError
            If the samples cannot be joined, or the fit does not fit the budget.
        AccuracyError
            If the modes cannot be found to within `tol`.
        """
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed: call fit(x, y) with two fields")
        options = self._options()
        with self._job("fit"):
            self._learned = fit_coupled(options, self._analysis(options), (x, y), storage_options)
        return self

    def fit_transform(  # type: ignore[override]
        self,
        x: DataLike,
        y: DataLike = None,
        *,
        out: tuple[PathLike, PathLike] | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Fit the model, and return the scores of both fields.

        Parameters
        ----------
        x, y : path, xarray object, DataFrame or array
            As in `fit`.
        out : pair of paths, optional
            Write the scores there instead of returning them.
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        tuple or None
            The scores of x and of y, as `transform` gives them. None if `out` is given.
        """
        for path in filter(None, _outputs(out, 2)):
            check_output(path, overwrite=overwrite, storage_options=storage_options)
        self.fit(x, y, storage_options=storage_options)
        return self.transform(x, y, out=out, overwrite=overwrite, storage_options=storage_options)

    def transform(  # type: ignore[override]
        self,
        x: DataLike = None,
        y: DataLike = None,
        *,
        out: Paired[PathLike] | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Return the scores of either field, or of both.

        Each field is scored on its own, so the two need not have the same samples.

        Parameters
        ----------
        x, y : path, xarray object, DataFrame or array, optional
            Samples of that field's fitted features.
        out : path or pair of paths, optional
            Write the scores there instead of returning them, as `PCA.transform` does: a path for each field.
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        scores, tuple or None
            The scores in the form that `PCA.transform` gives, and a pair of them for two fields. Those of CCA
            have unit variance. None if `out` is given.
        """
        fields = self._coupled.fields
        given = {field: data for field, data in enumerate((x, y)) if data is not None}
        if not given:
            raise InputError("`transform` needs data: give x, y or both")
        paths, scores = _outputs(out, len(given)), []
        if out is not None and len(given) == 2:  # neither output may replace the other field's input
            for field, data in given.items():
                source = fields[field].inputs.open(data, storage_options)[0]
                for path in paths:
                    check_output(path, overwrite=overwrite, source=source, storage_options=storage_options)
        with nullcontext() if out is None else self._job("transform"):
            for (field, data), path in zip(given.items(), paths, strict=True):
                with naming(field):
                    scores.append(self._scores(fields[field], data, path, overwrite, storage_options))
        return None if out is not None else tuple(scores) if len(scores) == 2 else scores[0]

    def predict(
        self,
        x: DataLike = None,
        *,
        y: DataLike = None,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Predict y from x, or x from y, by least squares on the given field's scores.

        Parameters
        ----------
        x, y : path, xarray object, DataFrame or array, optional
            Samples of one of the two fields.
        out : str or path-like, optional
            Write the prediction there, in bounded memory, instead of returning it.
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        ndarray, DataFrame, DataArray or Dataset, or None
            The other field at those samples, on its own grid and in its own units, with its mean, climatology
            and trend put back. Paths and lazy data give a lazy one. None if `out` is given.
        """
        if (x is None) == (y is None):
            raise InputError("`predict` takes one field: give x to predict y, or y= to predict x")
        result, given = self._coupled, int(x is None)
        with nullcontext() if out is None else self._job("predict"), naming(given):
            rows = self._open(result.fields[given], (x, y)[given], out, overwrite, storage_options)
            row_maps = result.prediction_maps(given, rows)
            arrays = [rows.map(row_map, "predict") for row_map in row_maps]
            prediction = result.fields[1 - given].layout.fields_like(
                result.relabelled(given, rows.source), arrays, as_kind=out is None
            )
            if out is None:
                return prediction
            rows.write(prediction, row_maps[0])
        return None

    def components(self) -> Patterns:
        """Return the modes of both fields, each on its own grid.

        Returns
        -------
        tuple of xarray.DataArray or xarray.Dataset
            For x and for y, with unit length after scaling and weighting: the singular vectors of MCA, or
            the canonical weights of CCA.
        """
        return tuple(map(self._coupled.labelled_components, range(2)))

    def patterns(self, which: str = "homogeneous", kind: str = "correlation") -> Patterns:
        """Return maps of how each field follows the scores. This reads no data.

        Parameters
        ----------
        which : {"homogeneous", "heterogeneous"}, default "homogeneous"
            Whether each field is set against its own scores, or those of the other field.
        kind : {"correlation", "covariance"}, default "correlation"
            "covariance" is in the field's units, for one standard deviation of the score.

        Returns
        -------
        tuple of xarray.DataArray or xarray.Dataset
            The maps of x and of y, with the dimensions ``(mode, *feature dimensions)``.

        See Also
        --------
        regress : The same maps with their significance, given a field and the scores.
        """
        own = one_of("which", which, ("homogeneous", "heterogeneous")) == "homogeneous"
        result, kind = self._coupled, one_of("kind", kind, ("correlation", "covariance"))
        return tuple(result.patterns(field, own, kind) for field in range(2))

    def spectrum(self) -> xr.Dataset:
        """Return a table of the modes.

        Returns
        -------
        xarray.Dataset
            Along `mode`: `singular_value`, `squared_covariance_fraction` and `correlation`;
            `x_variance_ratio` and `y_variance_ratio`, as in `explained_variance_ratio_`; `solver_error`,
            which `tol` bounds; and `fraction_error`, the fractions' relative standard error where their
            total is an estimate.
        """
        return self._coupled.spectrum()

    def rotate(self, method: str = "varimax") -> Self:
        """Rotate the modes of both fields together, towards simpler patterns.

        Parameters
        ----------
        method : {"varimax"}, default "varimax"
            The criterion.

        Returns
        -------
        MCA or CCA
            A new model, which predicts as this one does. Its modes are in order of their scores' covariance.
        """
        one_of("method", method, ("varimax",))
        return self._copy_with(self._coupled.rotated())

    @property
    def singular_values_(self) -> Array:
        """The covariance of each mode's two scores, of shape (n_components,). In CCA, their correlation."""
        return self._coupled.singular_values

    @property
    def squared_covariance_fraction_(self) -> Array:
        """Each squared singular value over the sum of all, kept or not, of shape (n_components,)."""
        result = self._coupled
        return np.asarray(result.singular_values**2 / result.coupling.total)

    @property
    def correlations_(self) -> Array:
        """The correlation of each mode's two scores, of shape (n_components,)."""
        return self._coupled.correlations

    @property
    def components_(self) -> tuple[Array, ...]:
        """The `components` of x and of y, each of shape (n_components, n_features)."""
        return tuple(map(self._coupled.component_values, range(2)))

    @property
    def explained_variance_(self) -> Any:
        """For x and for y, the variance of the field that each of its scores explains on its own."""
        return tuple(map(self._coupled.explained_variances, range(2)))

    @property
    def explained_variance_ratio_(self) -> Any:
        """For x and for y, that variance as a share of the field's."""
        return tuple(map(self._coupled.explained_ratios, range(2)))

    @property
    def mean_(self) -> Any:
        """For x and for y, each feature's mean, with NaN where masked."""
        return tuple(read_only(own.unmask(own.preprocessor.mean)) for own in self._coupled.fields)

    @property
    def scale_(self) -> Any:
        """For x and for y, what `standardize` divides each feature by."""
        return tuple(read_only(own.unmask(own.preprocessor.scale)) for own in self._coupled.fields)

    @property
    def eigensystem_(self) -> Any:
        """Not defined, as coupled modes are not eigenvectors of either field's covariance."""
        raise AttributeError(f"{type(self).__name__} has no eigensystem: see `spectrum` and `components`")

    def _score_map(self, result: FitResult, rows: RowMapper) -> RowMap:
        return Project.of(result, rows.order, result.samples(rows.source), rows.dtype, least_squares=False)

    def _describe(self, result: Any) -> str:
        if result is None:
            return super()._describe(None)
        sizes = " and ".join(f"{len(field.preprocessor.columns):,}" for field in result.fields)
        return (
            f"{super()._describe(None)}\n  {result.n_modes} modes, with correlations up to "
            f"{result.correlations.max():.2f}, of {result.n_samples:,} samples by {sizes} features "
            f"({result.report.solver})"
        )


def _outputs(out: Any, count: int) -> list[Any]:
    """Return the path, or None, for each of `count` fields."""
    paths = [None] * count if out is None else list(out) if isinstance(out, tuple | list) else [out]
    if out is not None and not len(paths) == len(set(map(str, paths))) == count:
        raise InputError("`out` needs a path of its own for each field, as in out=('x.nc', 'y.nc')")
    return paths


class MCA(CoupledModel):
    """Maximum covariance analysis: the pairs of patterns in two fields whose scores covary most.

    They are the singular vectors of the cross-covariance matrix, which is not formed for wide fields.

    Parameters
    ----------
    n_components : int, default 2
        The number of modes.
    dim, variables, labels, sel, months, average : optional
        What is read, selected and averaged, as in `PCA`. A tuple of two holds a value for x and one for y.
        Two tables are joined by the column that `dim` names.
    center, standardize, weights, climatology, harmonics, base_period, detrend, missing : optional
        The preprocessing, as in `PCA`, over the samples that both fields have. Each may be such a pair too.
    ddof : float, default 1
        Covariances are divided by the number of samples less this.
    solver : {"auto", "gram", "covariance", "randomized"}, default "auto"
        "gram" suits few samples, "covariance" few features, and "randomized" many of both.
    tol : float, default 1e-6
        The relative error allowed in each singular value.
    memory : int or str, optional
        The budget for both fields together, as in `PCA`.
    random_state : int, Generator or None, default 0
        Seeds the randomized solver.
    progress : bool, optional
        Whether to show a progress bar. By default one is shown on a terminal.

    See Also
    --------
    CCA : The patterns whose scores correlate most.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> rng = np.random.default_rng(0)
    >>> signal = rng.normal(size=(500, 1))
    >>> x, y = 3 * signal + rng.normal(size=(500, 6)), rng.normal(size=(500, 4)) - 2 * signal
    >>> mca = sp.MCA(2).fit(x, y)
    >>> mca.squared_covariance_fraction_.round(2).tolist()
    [1.0, 0.0]
    >>> mca.predict(x).shape
    (500, 4)
    """

    _format = coupled_format("MCA")

    def __init__(
        self,
        n_components: int = 2,
        *,
        dim: Names = None,
        variables: Names = None,
        labels: Names = None,
        sel: Paired[Mapping[str, Any] | None] = None,
        months: Paired[str | Sequence[int] | None] = None,
        average: Paired[str | None] = None,
        center: Paired[bool] = True,
        standardize: Paired[bool | str] = False,
        weights: Paired[Weights | None] = None,
        climatology: Paired[Climatology | None] = None,
        harmonics: Paired[int] = 0,
        base_period: Paired[Period | None] = None,
        detrend: Paired[int] = 0,
        missing: Paired[str] = "raise",
        ddof: float = 1,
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
        self.missing = missing
        self.ddof = ddof
        self.solver = solver
        self.tol = tol
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def _analysis(self, options: ModelOptions) -> Analysis:
        return MaximumCovariance(checked_count("n_components", options["n_components"]), options["tol"])


class CCA(CoupledModel):
    """Canonical correlation analysis: the pairs of patterns in two fields whose scores correlate most.

    Each field is first reduced to its leading principal components.

    Parameters
    ----------
    n_components : int, default 2
        The number of modes.
    n_pca : int, None or a pair of them, optional
        The principal components to keep of each field. None keeps all, which needs many more samples than
        features.
    dim, variables, labels, sel, months, average : optional
        What is read, selected and averaged, as in `PCA`. A tuple of two holds a value for x and one for y.
        Two tables are joined by the column that `dim` names.
    center, standardize, weights, climatology, harmonics, base_period, detrend, missing : optional
        The preprocessing, as in `PCA`, over the samples that both fields have. Each may be such a pair too.
    ddof : float, default 1
        Covariances are divided by the number of samples less this.
    solver : {"auto", "gram", "covariance", "randomized"}, default "auto"
        "gram" suits few samples, "covariance" few features, and "randomized" many of both.
    tol : float, default 1e-6
        The error allowed in each correlation.
    memory : int or str, optional
        The budget for both fields together, as in `PCA`.
    random_state : int, Generator or None, default 0
        Seeds the randomized solver.
    progress : bool, optional
        Whether to show a progress bar. By default one is shown on a terminal.

    See Also
    --------
    MCA : The patterns whose scores covary most.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> rng = np.random.default_rng(0)
    >>> signal = rng.normal(size=(500, 1))
    >>> x, y = 3 * signal + rng.normal(size=(500, 6)), rng.normal(size=(500, 4)) - 2 * signal
    >>> cca = sp.CCA(1, n_pca=3).fit(x, y)
    >>> cca.correlations_.round(1).tolist()
    [1.0]
    """

    _format = coupled_format("CCA")

    def __init__(
        self,
        n_components: int = 2,
        *,
        n_pca: Paired[int | None] = None,
        dim: Names = None,
        variables: Names = None,
        labels: Names = None,
        sel: Paired[Mapping[str, Any] | None] = None,
        months: Paired[str | Sequence[int] | None] = None,
        average: Paired[str | None] = None,
        center: Paired[bool] = True,
        standardize: Paired[bool | str] = False,
        weights: Paired[Weights | None] = None,
        climatology: Paired[Climatology | None] = None,
        harmonics: Paired[int] = 0,
        base_period: Paired[Period | None] = None,
        detrend: Paired[int] = 0,
        missing: Paired[str] = "raise",
        ddof: float = 1,
        solver: str = "auto",
        tol: float = 1e-6,
        memory: int | str | None = None,
        random_state: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.n_pca = n_pca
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
        self.solver = solver
        self.tol = tol
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def _analysis(self, options: ModelOptions) -> Analysis:
        counts = [own["n_pca"] for own in split_options(options)]
        counts = [None if count is None else checked_count("n_pca", count) for count in counts]
        return CanonicalCorrelation(
            checked_count("n_components", options["n_components"]), options["tol"], counts
        )
