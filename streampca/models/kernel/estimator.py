"""Kernel PCA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NoReturn, Self

import numpy as np

from streampca.engine import RowMap
from streampca.engine.progress import expect_reading
from streampca.errors import InputError
from streampca.model_file.records import Record, RecordField
from streampca.models.base import InvertibleModel
from streampca.models.first_data import open_first_data
from streampca.models.kernel.distances import kernel_distances
from streampca.models.kernel.fit import fit_kernel
from streampca.models.kernel.kernels import KERNELS, Expansion, Kernel
from streampca.models.kernel.preimages import PreImageMap, PreImages
from streampca.models.monitoring import MonitoringModel
from streampca.models.options import checked_count, executor_for, is_number, one_of, require
from streampca.models.result import FitResult, Report
from streampca.models.schema import REPORT_FIELDS, ModelFormat
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.rows import WholeRows, WholeRowScores, refuse_iterator
from streampca.stats.control import precisions
from streampca.typing import Array, DataLike, Seed, StorageOptions, Weights

_BLOCK_VALUES = 1 << 19  # how many kernel values are computed at a time


@dataclass(frozen=True)
class KernelReport(Report):
    """How a fit of kernel PCA went. It has the attributes of `Report` too.

    Attributes
    ----------
    landmarks : int
        The number of samples that the model keeps, to compare new ones with.
    approximation_error : float
        The share of the variance in the kernel's space that they do not span.
    """

    landmarks: int = 0
    approximation_error: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelResult(FitResult):
    """The result of kernel PCA, whose modes are expansions in the kernel functions of the landmarks."""

    has_components: ClassVar[bool] = False

    expansion: Expansion

    @cached_property
    def pre_images(self) -> PreImages:
        """The map from scores back to preprocessed rows."""
        expansion, size = self.expansion, len(self.expansion.landmarks)
        if expansion.mean_weights is None:
            if self.report.solver != "exact":
                raise InputError(
                    "this model was saved without its mean in the kernel's space, which pre-images need: "
                    "fit it again with the same options, which gives the same scores"
                )
            expansion = replace(expansion, mean_weights=np.full(size, 1 / size))
        return PreImages.of(expansion)

    def score_meaning(self) -> str:
        return "not normalised: projections of {} on modes of unit length in the kernel's space"


# fmt: off
_FORMAT = ModelFormat("KernelPCA", KernelResult, [
    RecordField("kernel_expansion", Expansion | None, "Of kernel PCA.", "expansion"),
], [
    Record("kernel_report", KernelReport, "How a fit of kernel PCA went.", [
        *REPORT_FIELDS,
        RecordField("n_landmarks", int, "The samples that the model keeps.", "landmarks"),
        RecordField("approximation_error", float, "The share of the variance that they do not span."),
    ]),
    Record("kernel_expansion", Expansion, "`scores = kernel(rows, landmarks) @ coefficients - offsets`.", [
        RecordField("kernel", str, "linear, rbf, poly or cosine.", "kernel.name"),
        RecordField("gamma", float, "As given or as chosen.", "kernel.gamma"),
        RecordField("degree", int, "Of a polynomial kernel.", "kernel.degree"),
        RecordField("coef0", float, "Of a polynomial kernel.", "kernel.coef0"),
        RecordField("landmarks", Array, "Preprocessed training rows."),
        RecordField("landmark_terms", Array, "What the kernel needs of each landmark alone.", "norm_terms"),
        RecordField("coefficients", Array, "(landmarks, k)"),
        RecordField("offsets", Array, "(k,) which do the centring."),
        RecordField("mean_weights", Array | None, "(landmarks,) that give the mean in the kernel's space."),
        RecordField("mean_square", float | None, "Its squared length."),
    ], parts={"kernel": Kernel}),
])
# fmt: on


class KernelPCA(InvertibleModel[KernelResult], MonitoringModel[KernelResult]):
    """Principal component analysis after a nonlinear map, which a kernel defines.

    It is exact for few samples. For many it uses Nyström's approximation, in which a random subset of the
    samples, the landmarks, spans the kernel's space.

    Parameters
    ----------
    n_components : int, default 2
        The number of modes, which may exceed the number of features.
    kernel : {"rbf", "poly", "cosine", "linear"}, default "rbf"
        "rbf" is ``exp(-gamma * |x - y|**2)``, and "poly" is ``(gamma * x @ y + coef0)**degree``.
    gamma : float, optional
        The scale of "rbf" and "poly". By default ``1 / (2 * h**2)``, where h is the median distance between
        samples. This differs from scikit-learn's default.
    degree : int, default 3
        The degree of "poly".
    coef0 : float, default 1
        The constant of "poly", at least 0.
    n_landmarks : int, optional
        The number of landmarks. By default all the samples if there are at most 4,000, and otherwise 1,000
        or twice the modes, whichever is more.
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
        True centres each feature and scales it to unit variance before the kernel sees it. "variable" gives
        each variable an equal share of the total variance.
    weights : {"coslat", "area", "volume"}, path, array, DataArray, Dataset or dict, optional
        What each feature is multiplied by, as in `PCA`. An array has the shape of the features, or is flat.
    memory : int or str, optional
        How much the process may grow by, in bytes or such as "2GB". By default a quarter of the machine's.
    random_state : int, numpy.random.Generator or None, default 0
        The seed with which the landmarks are drawn.
    progress : bool, optional
        Whether to show a progress bar. By default it is shown on a terminal.

    Attributes
    ----------
    explained_variance_ : ndarray of shape (n_components,)
        The variance of each mode's scores.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each mode's share of the total variance in the kernel's space.
    gamma_ : float
        `gamma`, as given or as chosen.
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
    report_ : KernelReport
        How the fit went, with the number of `landmarks` and the `approximation_error`.

    See Also
    --------
    PCA : The linear method.

    Notes
    -----
    The modes lie in the kernel's space, so there is no `components`. `inverse_transform` gives pre-images:
    the samples whose images lie near the points that the scores stand for. A saved model holds its
    landmarks, which are rows of the data.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> data = np.random.default_rng(0).normal(size=(300, 2))
    >>> sp.KernelPCA(3).fit_transform(data).shape
    (300, 3)
    """

    _format = _FORMAT

    def __init__(
        self,
        n_components: int = 2,
        *,
        kernel: str = "rbf",
        gamma: float | None = None,
        degree: int = 3,
        coef0: float = 1,
        n_landmarks: int | None = None,
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        labels: str | Sequence[str] | None = None,
        sel: Mapping[str, Any] | None = None,
        months: str | Sequence[int] | None = None,
        average: str | None = None,
        standardize: bool | Literal["variable"] = False,
        weights: Weights | None = None,
        memory: int | str | None = None,
        random_state: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.n_landmarks = n_landmarks
        self.dim = dim
        self.variables = variables
        self.labels = labels
        self.sel = sel
        self.months = months
        self.average = average
        self.standardize = standardize
        self.weights = weights
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def fit(self, data: DataLike, y: None = None, *, storage_options: StorageOptions = None) -> Self:
        """Fit the model afresh.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            A NetCDF, HDF5, Zarr, .npy, Parquet or CSV file, or a glob, folder, list or URL of such files; an
            xarray DataArray or Dataset; a pandas DataFrame; or a NumPy, Dask, SciPy sparse, Zarr or h5py
            array. The samples lie along `dim`, and every point of the other dimensions is a feature.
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
            If the data has scattered gaps or is an iterator, an option is at fault, or `memory` is too small.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> sp.KernelPCA(2, n_landmarks=50).fit(data).report_.solver
        'nystroem'
        """
        kernel, modes = self._checked_kernel(), checked_count("n_components", self.n_components)
        landmarks = None if self.n_landmarks is None else checked_count("n_landmarks", self.n_landmarks)
        if landmarks is not None and landmarks < modes:
            raise InputError(f"n_landmarks={landmarks} cannot span {modes} modes: give many times as many")
        refuse_iterator(self, data)
        options = self._options()
        with self._job("fit"):
            source, inputs, problem = open_first_data(options, data, storage_options)
            expect_reading(source, 2)
            found = fit_kernel(source, problem, kernel, modes, landmarks, executor_for(options, source))
        report = KernelReport(
            found.solver,
            found.precision,
            found.passes,
            masked_features=source.n_features - len(found.preprocessor.columns),
            skipped_samples=source.n_samples - int(found.eigensystem.n_samples),
            constant_features=found.constant_features,
            notes=dict(source.notes),
            landmarks=len(found.expansion.landmarks),
            approximation_error=found.approximation_error,
        )
        self._learned = KernelResult.of(
            options, inputs, found.preprocessor, found.eigensystem, report, expansion=found.expansion
        )
        return self

    @property
    def gamma_(self) -> float:
        """The kernel's `gamma`, as given or as chosen."""
        return self._fitted.expansion.kernel.gamma

    def _no_components(self) -> NoReturn:
        raise AttributeError(
            "KernelPCA has no components, as its modes lie in the kernel's space: use `transform`"
        )

    components = components_ = property(_no_components, doc="Not defined for a kernel model.")

    def _checked_kernel(self) -> Kernel:
        gamma, coef0 = self.gamma, self.coef0
        require(
            "gamma", gamma, gamma is None or (is_number(gamma) and 0 < gamma < np.inf), "a positive number"
        )
        require("coef0", coef0, is_number(coef0) and 0 <= coef0 < np.inf, "a number of at least 0")
        name = one_of("kernel", "poly" if self.kernel == "polynomial" else self.kernel, KERNELS)
        return Kernel(name, float(gamma or 0), checked_count("degree", self.degree), float(coef0))

    def _distance_map(self, result: KernelResult, rows: RowMapper, alpha: float) -> RowMap:
        if result.expansion.mean_weights is None:
            raise InputError("this model's file lacks the mean that Q is measured from: fit the model again")
        distances = partial(kernel_distances, result.expansion, precisions(result.eigensystem))
        whole = WholeRows.of(result, rows.order, _rows_at_a_time(result, rows, 24))
        return WholeRowScores((2,), np.dtype(np.float64), whole, distances)

    def _score_map(self, result: KernelResult, rows: RowMapper) -> RowMap:
        whole = WholeRows.of(result, rows.order, _rows_at_a_time(result, rows, 24))
        return WholeRowScores((result.n_modes,), rows.dtype, whole, result.expansion.scores)

    def _reconstruction_maps(self, result: KernelResult, modes: Array, rows: RowMapper) -> list[PreImageMap]:
        layout, pre_images, n_rows = result.layout, result.pre_images, _rows_at_a_time(result, rows, 64)
        return [
            PreImageMap(grid.shape, rows.dtype, pre_images, modes, result.preprocessor, segment, n_rows)
            for segment, grid in zip(layout.column_slices, layout.grids, strict=True)
        ]


def _rows_at_a_time(result: KernelResult, rows: RowMapper, value_bytes: int) -> int:
    """Return how many rows to work on, if each needs so many bytes for each landmark or feature."""
    width = max(len(result.expansion.landmarks), result.layout.n_features)
    room = rows.executor.resources.rows_within_budget(value_bytes * width)
    return max(1, min(max(_BLOCK_VALUES // width, 64), room))
