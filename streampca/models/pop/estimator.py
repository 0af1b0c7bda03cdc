"""Principal oscillation patterns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import xarray as xr

from streampca.model_file.records import Record, RecordField
from streampca.models.complex_modes import ComplexModel
from streampca.models.pop.fit import Dynamics, POPResult, fit_pop
from streampca.models.result import read_only
from streampca.models.schema import ModelFormat
from streampca.models.transforms.rows import refuse_iterator
from streampca.typing import Array, Climatology, DataLike, Period, Seed, StorageOptions, Weights

# fmt: off
_FORMAT = ModelFormat("POP", POPResult, [
    RecordField("dynamics", Dynamics | None, "Of principal oscillation patterns."),
], [
    Record("dynamics", Dynamics, "How the scores of complex patterns evolve.", [
        RecordField("eigenvalues", Array, "(k,) what one step multiplies each score by."),
        RecordField("adjoint_patterns", Array, "(k, p) whose conjugates turn anomalies into scores.",
                    "adjoints"),
        RecordField("step", float, "The length of a step."),
        RecordField("units", str, "Of that length."),
    ]),
])
# fmt: on


class POP(ComplexModel[POPResult]):
    """Principal oscillation patterns: waves and decaying patterns, with their periods and damping times.

    A matrix is fitted by least squares that takes the leading principal components from one step to the
    next, as in dynamic mode decomposition. The modes are its eigenvectors. Each conjugate pair is one mode.

    Parameters
    ----------
    n_components : int, optional
        The most modes to keep, of those that explain the most variance. By default all of them, which are
        between half of `n_pca` and `n_pca`.
    n_pca : int or float, default 10
        How many principal components to model, or the share of the variance that they must hold.
    dim : str or list of str, optional
        The sample dimension or dimensions. By default the time axis, or else the first. Each member of an
        ensemble is a series of its own.
    variables : str or list of str, optional
        The variables, or the columns of a table, to analyse.
    sel : dict, optional
        The part of the data to use, by coordinate, as in `PCA`.
    months : str or list of int, optional
        The months to use, such as "DJF". No step is counted across a hole.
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
        What to do about scattered gaps (NaN). No step is counted to or from a dropped sample.
    ddof : float, default 1
        Variances are divided by the number of samples less this.
    solver : {"auto", "covariance", "gram", "tsqr", "randomized"}, default "auto"
        The method that finds the principal components.
    tol : float, default 1e-6
        The relative error allowed in their variances. The randomized solver goes further, as their directions
        matter too.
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
    eigenvalues_ : complex ndarray of shape (n_components,)
        What one step multiplies each mode's score by. None has a negative imaginary part.
    explained_variance_ : ndarray of shape (n_components,)
        What each mode's scores add to the variance that a regression on those before them explains, within
        the principal components. With all the modes, these add up to the components' variance.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        The same as shares of the total variance.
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
        Always empty, as a rotated pattern would have no period.

    See Also
    --------
    HilbertPCA : Waves of no fixed period.

    Notes
    -----
    The anomalies are about the real part of ``scores @ components_``. With all the modes, that is their
    projection on the principal components.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> wave = np.cos(np.arange(30) / 2 - 2 * np.pi * np.arange(240)[:, None] / 12)
    >>> sp.POP(n_pca=2).fit(wave).periods().values.round(6).tolist()
    [12.0]
    """

    _format = _FORMAT

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_pca: int | float = 10,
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
        self.n_pca = n_pca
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
            Any data that `PCA.fit` takes but an iterator, in even steps of time. Some steps may be absent.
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
            If the steps are uneven, they do not determine the dynamics of `n_pca` components, an option is at
            fault, or `memory` is too small.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 20))
        >>> sp.POP(2, n_pca=6).fit(data).components_.shape
        (2, 20)
        """
        refuse_iterator(self, data)
        with self._job("fit"):
            self._learned = fit_pop(self._options(), data, storage_options)
        return self

    def periods(self) -> xr.DataArray:
        """Return the time in which each mode goes through a cycle.

        Returns
        -------
        xarray.DataArray
            Along `mode`. It is infinite for a mode that does not oscillate. The attribute `units` is "months"
            for dates that are whole months apart, "days" for other dates, the coordinate's own units for
            numbers, and "steps" where the samples have only their order.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> wave = np.cos(np.arange(30) / 2 - 2 * np.pi * np.arange(240)[:, None] / 12)
        >>> sp.POP(n_pca=2).fit(wave).periods().attrs["units"]
        'steps'
        """
        return self._fitted.spectrum()["period"]

    def damping_times(self) -> xr.DataArray:
        """Return the time in which each mode, left to itself, decays by a factor of e.

        Returns
        -------
        xarray.DataArray
            Along `mode`, in the units of `periods`. It is negative for a mode that grows.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> times = np.arange(100)[:, None]
        >>> wave = np.exp(-times / 20) * np.cos(np.arange(30) - times)
        >>> sp.POP(n_pca=2, center=False).fit(wave).damping_times().values.round(6).tolist()
        [20.0]
        """
        return self._fitted.spectrum()["damping_time"]

    @property
    def eigenvalues_(self) -> Array:
        """What one step multiplies each mode's score by, of shape (n_components,)."""
        return read_only(self._fitted.dynamics.eigenvalues)
