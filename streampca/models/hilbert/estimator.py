"""Hilbert PCA, and the PCA of complex data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from streampca.engine import RowMap
from streampca.errors import InputError
from streampca.model_file.records import Record, RecordField
from streampca.models.complex_modes import ComplexModel
from streampca.models.hilbert.fit import analytic_scores, fit_hilbert
from streampca.models.hilbert.result import HilbertResult, HilbertSettings
from streampca.models.result import FitResult, read_only
from streampca.models.schema import ModelFormat
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.rows import refuse_iterator
from streampca.readers.complex_parts import has_parts, in_pairs, is_complex, join_parts, split_parts
from streampca.typing import Array, Climatology, DataLike, PathLike, Period, Seed, StorageOptions, Weights

# fmt: off
_FORMAT = ModelFormat("HilbertPCA", HilbertResult, [
    RecordField("hilbert", HilbertSettings | None, "Of Hilbert PCA.", "settings"),
], [
    Record("hilbert", HilbertSettings, "What complex eigenvectors are the modes of.", [
        RecordField("complex_data", bool, "Whether the features are pairs of parts, and not transformed."),
        RecordField("padded", bool, "Whether the Hilbert transform pads each series."),
        RecordField("rotation", str, "varimax, promax, or empty."),
    ]),
])
# fmt: on


class HilbertPCA(ComplexModel[HilbertResult]):
    """Hilbert or complex EOFs, in which a travelling wave is one mode, with an amplitude and a phase.

    It is the PCA of the analytic signal: the anomalies, plus i times their Hilbert transform in time. Complex
    data, such as ``u + 1j * v``, is analysed as it is.

    Parameters
    ----------
    n_components : int, default 2
        The number of modes.
    padding : {"exp", None}, default "exp"
        "exp" lets each series decay to its trend line beyond both ends, which lessens the transform's errors
        there. None takes it to be periodic. Complex data is not transformed, and so not padded.
    dim : str or list of str, optional
        The sample dimension or dimensions. By default the time axis, or else the first. Each member of an
        ensemble is a series of its own.
    variables : str or list of str, optional
        The variables, or the columns of a table, to analyse.
    sel : dict, optional
        The part of the data to use, by coordinate, as in `PCA`.
    months : str or list of int, optional
        The months to use, such as "DJF". The steps must stay even, as with ``average="season"``.
    average : {"day", "month", "season", "year"}, optional
        Analyse the means over these periods, as in `PCA`.
    center : bool, default True
        Whether to remove each feature's mean.
    standardize : bool or "variable", default False
        True scales each feature to unit variance. "variable" gives each variable an equal share of the total.
    weights : {"coslat", "area", "volume"}, path, array, DataArray, Dataset or dict, optional
        What each feature is multiplied by, as in `PCA`.
    climatology : str, tuple of str or DataArray, optional
        Remove the mean of each group of samples, such as each "month", as in `PCA`.
    harmonics : int, default 0
        How many harmonics of the annual cycle to remove.
    base_period : pair of str, optional
        The first and last dates of the samples that the mean, climatology and harmonics come from.
    detrend : int, default 0
        The degree, up to 6, of the polynomial in time to remove.
    missing : {"raise", "drop_features", "drop_samples", "mean"}, default "raise"
        What to do about scattered gaps (NaN). The Hilbert transform cannot do without a sample.
    ddof : float, default 1
        Variances are divided by the number of samples less this.
    solver : {"auto", "covariance", "gram", "randomized"}, default "auto"
        The method, for tall data, wide data, or data that is large both ways.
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
    components_ : complex ndarray of shape (n_components, n_features)
        The modes, each of unit length after scaling and weighting. `components` gives them with labels.
    explained_variance_ : ndarray of shape (n_components,)
        The variance of each mode's complex scores. An analytic signal has about twice the data's variance.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each mode's share of the complex signal's variance.
    mean_, scale_ : ndarray of shape (n_features,)
        Each feature's mean, and what `standardize` divides it by.
    n_components_ : int
        The number of modes.
    n_features_in_ : int
        The number of features, masked ones included.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they have any, as the columns of a table do.
    n_samples_seen_ : int
        The number of samples that count.
    eigensystem_ : Eigensystem
        The known variances with their errors, and the components over the unmasked features.
    report_ : Report
        How the fit went: the solver, the passes over the data, and what was left out.
    derivation_ : str
        How `rotate` made the model, such as "varimax rotation". Otherwise empty.

    See Also
    --------
    POP : Waves with a period and a damping time.

    Notes
    -----
    The signal is about ``scores @ components_``. The scores of real data depend on its whole series, so
    `transform` computes them at once, and they must fit in `memory`.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> wave = np.cos(np.arange(30) / 2 - np.arange(400)[:, None] / 3)
    >>> model = sp.HilbertPCA(1).fit(wave)
    >>> bool(model.explained_variance_ratio_[0] > 0.98)
    True
    """

    _format = _FORMAT

    def __init__(
        self,
        n_components: int = 2,
        *,
        padding: Literal["exp"] | None = "exp",
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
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
        solver: str = "auto",
        tol: float = 1e-6,
        memory: int | str | None = None,
        random_state: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.padding = padding
        self.dim = dim
        self.variables = variables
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

    def fit(self, data: DataLike, y: None = None, *, storage_options: StorageOptions = None) -> Self:
        """Fit the model afresh.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Any data that `PCA.fit` takes but an iterator, in even steps of time. NumPy, Dask and xarray
            objects may be complex instead, and then have any samples.
        y : None
            Ignored. It is there for scikit-learn's pipelines.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            The fitted model. A call that fails leaves the model as it was.

        Raises
        ------
        InputError
            If the steps are uneven, an option is at fault, or `memory` is too small.
        AccuracyError
            If a mode is too weak to be found within `tol`.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> u, v = np.random.default_rng(0).normal(size=(2, 200, 5))
        >>> sp.HilbertPCA(2).fit(u + 1j * v).components_.shape
        (2, 5)
        """
        refuse_iterator(self, data)
        with self._job("fit"):
            self._learned = fit_hilbert(self._options(), data, storage_options)
        return self

    def rotate(self, method: str = "varimax", *, power: float = 4) -> Self:
        """Return a new model whose modes span the same space, with simpler patterns of amplitude.

        Parameters
        ----------
        method : {"varimax", "promax"}, default "varimax"
            "varimax" keeps the scores uncorrelated. "promax" lets them correlate.
        power : float, default 4
            The power of "promax".

        Returns
        -------
        HilbertPCA
            The rotated model, with its modes in descending order of variance.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.HilbertPCA(2).fit(data).rotate().derivation_
        'varimax rotation'
        """
        return self._copy_with(self._fitted.rotated(method, power))

    def truncate(self, k: int) -> Self:
        """Return a new model that has only the first modes.

        Parameters
        ----------
        k : int
            How many to keep.

        Returns
        -------
        HilbertPCA
            The smaller model.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5))
        >>> sp.HilbertPCA(4).fit(data).truncate(2).n_components_
        2
        """
        return self._copy_with(self._fitted.truncated(k)).set_params(n_components=k)

    def anomalies(
        self,
        data: DataLike,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Return the data less the model's mean, climatology and trend, in its own units.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Samples of the fitted features.
        out : str or path-like, optional
            Write the output there, in bounded memory, instead of returning it.
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        ndarray, DataFrame, DataArray or Dataset of shape (n_samples, n_features), or None
            The anomalies, which are complex only if the data is. None if `out` is given.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> u, v = np.random.default_rng(0).normal(size=(2, 200, 5))
        >>> wind = u + 1j * v
        >>> np.allclose(sp.HilbertPCA(2).fit(wind).anomalies(wind), wind - wind.mean(axis=0))
        True
        """
        found = super().anomalies(data, out=out, overwrite=overwrite, storage_options=storage_options)
        return join_parts(found) if self._fitted.paired and out is None else found

    @property
    def mean_(self) -> Array:
        """Each feature's mean, of shape (n_features,): NaN where masked, and 0 if no mean is removed."""
        return read_only(join_parts(super().mean_.reshape(-1, 2))) if self._fitted.paired else super().mean_

    @property
    def scale_(self) -> Array:
        """What `standardize` divides each feature by, of shape (n_features,), with NaN where masked."""
        return super().scale_[:: 1 + self._fitted.paired]

    @property
    def n_features_in_(self) -> int:
        """The number of features, masked ones included."""
        return self._fitted.pattern_layout.n_features

    def _open(
        self,
        result: FitResult,
        data: DataLike,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> RowMapper:
        if not (isinstance(result, HilbertResult) and result.paired):
            return super()._open(result, data, out, overwrite, storage_options)
        source = result.inputs.read_checked(split_parts(data), storage_options, adding=False)
        if not (is_complex(data) or has_parts(source)):
            raise InputError("the model was fitted to complex data, and this is real: give complex data")
        return super()._open(result, in_pairs(source), out, overwrite, storage_options)

    def _complex_scores(self, result: HilbertResult, rows: RowMapper) -> tuple[Any, RowMap | None]:
        if result.paired:
            return super()._complex_scores(result, rows)
        return analytic_scores(rows, self._score_map(result, rows), result.settings.padded), None
