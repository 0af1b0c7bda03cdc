"""Robust PCA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from streampca.block import Block
from streampca.engine import RowMap, WholeRowMap
from streampca.engine.progress import expect_reading
from streampca.errors import InputError
from streampca.model_file.records import Record, RecordField
from streampca.models.base import LinearModel
from streampca.models.first_data import open_first_data
from streampca.models.monitoring import MonitoringModel
from streampca.models.options import checked_count, executor_for, is_number, require
from streampca.models.result import FitResult, Report
from streampca.models.robust.distances import robust_distances
from streampca.models.robust.fit import fit_robust
from streampca.models.robust.pursuit import RowSplitter, rows_in_cache
from streampca.models.schema import REPORT_FIELDS, ModelFormat
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.rows import WholeRows, WholeRowScores, refuse_iterator
from streampca.stats.control import precisions
from streampca.typing import Array, DataLike, PathLike, Seed, StorageOptions, Weights


@dataclass(frozen=True)
class RobustReport(Report):
    """How a fit of robust PCA went. It has the attributes of `Report` too.

    Attributes
    ----------
    penalty : float
        The weight of the sparse part, as given or as chosen.
    iterations : int
        The number of iterations taken.
    residual : float
        What the two parts leave of the data, relative to the low-rank part.
    dual_residual : float
        How far the conditions of an optimum are from being met, relatively.
    """

    penalty: float = 0.0
    iterations: int = 0
    residual: float = 0.0
    dual_residual: float = 0.0


@dataclass(frozen=True, eq=False)
class RobustResult(FitResult):
    """The result of robust PCA. Its eigensystem is that of the low-rank part."""

    report: RobustReport

    @property
    def singular_values(self) -> Array:
        return np.asarray(np.sqrt(self.variances * (self.eigensystem.n_samples - 1)))

    def score_meaning(self) -> str:
        return "not normalised: projections of the low-rank part of {} on components of unit length"


# fmt: off
_FORMAT = ModelFormat("RobustPCA", RobustResult, records=[
    Record("robust_report", RobustReport, "How a fit of robust PCA went.", [
        *REPORT_FIELDS,
        RecordField("penalty", float, "The weight of the sparse part."),
        RecordField("n_iterations", int, "Of principal component pursuit.", "iterations"),
        RecordField("primal_residual", float, "What the two parts leave of the data, relatively.",
                    "residual"),
        RecordField("dual_residual", float, "The relative distance from the conditions of an optimum."),
    ]),
])
# fmt: on


class Parts(NamedTuple):
    """The two parts of the data that `RobustPCA.decompose` returns, each shaped and labelled like it."""

    low_rank: Any
    sparse: Any


class RobustPCA(LinearModel[RobustResult], MonitoringModel[RobustResult]):
    """Split data into a low-rank part and sparse errors of any size.

    This is principal component pursuit, of Candès, Li, Ma and Wright. It finds the rank itself, and removes
    no mean.

    Parameters
    ----------
    penalty : float, optional
        The weight of the sparse part. More leaves fewer outliers and a higher rank. By default
        ``1 / sqrt(max(n_samples, n_features))``.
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
    weights : {"coslat", "area", "volume"}, path, array, DataArray, Dataset or dict, optional
        What each feature is multiplied by, as in `PCA`. An array has the shape of the features, or is flat.
    tol : float, default 1e-7
        What the two parts may leave of the data, relative to the low-rank part.
    max_iter : int, default 1000
        The number of iterations after which the fit raises `AccuracyError`.
    memory : int or str, optional
        How much the process may grow by, in bytes or such as "2GB". By default a quarter of the machine's.
    random_state : int, numpy.random.Generator or None, default 0
        The seed of the partial SVDs.
    progress : bool, optional
        Whether to show a progress bar. By default it is shown on a terminal.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The right singular vectors of the low-rank part.
    singular_values_ : ndarray of shape (n_components,)
        Its singular values.
    explained_variance_, explained_variance_ratio_ : ndarray of shape (n_components,)
        Their squares over ``n_samples - 1``, and each one's share of the total.
    mean_, scale_ : ndarray of shape (n_features,)
        Zeros and ones, with NaN where masked, as the data is neither centred nor standardised.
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
    report_ : RobustReport
        How the fit went, with its `penalty`, `iterations`, `residual` and `dual_residual`.

    See Also
    --------
    monitor : Find whole samples that are abnormal.

    Notes
    -----
    If every value is also noisy, the low-rank part has a tail of small modes and the sparse part has many
    small entries, so judge outliers by their size. The fit keeps a copy of the data: in memory if it fits,
    and otherwise in Dask's temporary directory or on a cluster's workers.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> random = np.random.default_rng(0)
    >>> data = random.normal(size=(100, 2)) @ random.normal(size=(2, 80))
    >>> data[3, 4] += 1000
    >>> low_rank, sparse = sp.RobustPCA().fit(data).decompose(data)
    >>> round(float(sparse[3, 4]))
    1000
    """

    _format = _FORMAT

    def __init__(
        self,
        *,
        penalty: float | None = None,
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        labels: str | Sequence[str] | None = None,
        sel: Mapping[str, Any] | None = None,
        months: str | Sequence[int] | None = None,
        average: str | None = None,
        weights: Weights | None = None,
        tol: float = 1e-7,
        max_iter: int = 1000,
        memory: int | str | None = None,
        random_state: Seed = 0,
        progress: bool | None = None,
    ) -> None:
        self.penalty = penalty
        self.dim = dim
        self.variables = variables
        self.labels = labels
        self.sel = sel
        self.months = months
        self.average = average
        self.weights = weights
        self.tol = tol
        self.max_iter = max_iter
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def fit(self, data: DataLike, y: None = None, *, storage_options: StorageOptions = None) -> Self:
        """Find the rank, components and singular values of the data's low-rank part.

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
        AccuracyError
            If `tol` has not been reached after `max_iter` iterations.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> random = np.random.default_rng(0)
        >>> data = random.normal(size=(100, 2)) @ random.normal(size=(2, 80))
        >>> sp.RobustPCA().fit(data).n_components_
        2
        """
        penalty, limit = self.penalty, checked_count("max_iter", self.max_iter)
        valid = penalty is None or (is_number(penalty) and 0 < penalty < np.inf)
        require("penalty", penalty, valid, "a positive number")
        refuse_iterator(self, data)
        options = self._options()
        with self._job("fit"):
            source, inputs, problem = open_first_data(options, data, storage_options)
            expect_reading(source)
            found = fit_robust(source, problem, penalty, limit, executor_for(options, source))
        report = RobustReport(
            "pursuit",
            masked_features=source.n_features - found.eigensystem.n_features,
            skipped_samples=source.n_samples - int(found.eigensystem.n_samples),
            notes=dict(source.notes),
            penalty=float(found.penalty),
            iterations=found.convergence.iterations,
            residual=found.convergence.primal_residual,
            dual_residual=found.convergence.dual_residual,
        )
        self._learned = RobustResult.of(options, inputs, found.preprocessor, found.eigensystem, report)
        return self

    def decompose(
        self,
        data: DataLike,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Parts | None:
        """Split each sample into its low-rank part and its sparse errors.

        The data need not be the fitted data.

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
        tuple or None
            The named tuple (`low_rank`, `sparse`). Each is of the kind, shape and units of `data`, and lazy
            for paths and lazy data. `sparse` is exactly zero away from the outliers. None if `out` is given,
            which then has those two variables, or ``low_rank_<name>`` and ``sparse_<name>`` for several.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> random = np.random.default_rng(0)
        >>> data = random.normal(size=(100, 2)) @ random.normal(size=(2, 80))
        >>> model = sp.RobustPCA().fit(data[:90])
        >>> data[95, 7] += 50
        >>> np.argwhere(abs(model.decompose(data[90:]).sparse) > 1).tolist()
        [[5, 7]]
        """
        result = self._fitted
        layout, rows = result.layout, self._open(result, data, out, overwrite, storage_options)
        row_map = Decompose((2, layout.n_features), rows.dtype, *self._operands(result, rows))
        both = rows.map(row_map, "decompose")
        variables = [
            (segment, grid.shape) for segment, grid in zip(layout.column_slices, layout.grids, strict=True)
        ]
        arrays = [[_pick(both, part, *variable) for variable in variables] for part in range(2)]
        parts = Parts(*(layout.fields_like(rows.source, fields, as_kind=out is None) for fields in arrays))
        if out is None:
            return parts
        rows.write(_as_dataset(parts), row_map)
        return None

    @property
    def singular_values_(self) -> Array:
        """The singular values of the low-rank part, of shape (n_components,)."""
        return self._fitted.singular_values

    def _operands(self, result: RobustResult, rows: RowMapper) -> tuple[WholeRows, RowSplitter]:
        """Return what preprocesses the rows, and what splits them."""
        system, executor, width = result.eigensystem, rows.executor, rows.source.n_features
        n_rows = min(2 * rows_in_cache(width), executor.resources.rows_within_budget(48 * width))
        typical = system.total_variance**0.5
        splitter = RowSplitter(
            system.vectors, result.singular_values, result.report.penalty, typical, self.tol, self.max_iter
        )
        return WholeRows.of(result, rows.order, n_rows), splitter

    def _score_map(self, result: RobustResult, rows: RowMapper) -> RowMap:
        whole, splitter = self._operands(result, rows)
        return WholeRowScores((result.n_modes,), rows.dtype, whole, splitter.scores)

    def _distance_map(self, result: RobustResult, rows: RowMapper, alpha: float) -> RowMap:
        whole, splitter = self._operands(result, rows)
        distances = partial(robust_distances, splitter, precisions(result.eigensystem))
        return WholeRowScores((2,), np.dtype(np.float64), whole, distances)


@dataclass(frozen=True, eq=False)
class Decompose(WholeRowMap):
    """Maps each row to its low-rank part and its sparse part, as (2, features)."""

    rows: WholeRows
    splitter: RowSplitter

    def step(self, state: None, block: Block) -> Array:
        pre, count = self.rows.preprocessor, self.shape[1]
        parts, divisor = (
            np.full((len(block.values), *self.shape), np.nan, self.dtype),
            pre.inverse_multiplier(),
        )
        for places, values, weighted in self.rows.iter_rows(block):
            scores, outliers = self.splitter.split(weighted)
            # A feature of no weight took no part, and is left as it is.
            low = np.where(divisor > 0, scores @ self.splitter.vectors * divisor, values)
            parts[places, 0] = pre.unmask(low, count)
            parts[places, 1] = pre.unmask(np.where(outliers, values - low, 0), count)
        return parts


def _field(which: int, segment: slice, shape: tuple[int, ...], parts: Array) -> Array:
    return parts[..., which, segment].reshape(parts.shape[:-2] + shape)


def _pick(parts: Any, which: int, segment: slice, shape: tuple[int, ...]) -> Any:
    """Return one part of one variable, on its grid."""
    pick = partial(_field, which, segment, shape)
    if isinstance(parts, np.ndarray):
        return pick(parts)
    samples = parts.ndim - 2
    return parts.map_blocks(
        pick,
        chunks=(*parts.chunks[:samples], *shape),
        drop_axis=[samples, samples + 1],
        new_axis=list(range(samples, samples + len(shape))),
        meta=np.empty((0,) * (samples + len(shape)), parts.dtype),
    )


def _as_dataset(parts: Parts) -> xr.Dataset:
    """Name the parts `low_rank` and `sparse`, or `low_rank_<variable>` and so on for several variables."""
    variables = {}
    for name, part in parts._asdict().items():
        fields = list(part.data_vars.values()) if isinstance(part, xr.Dataset) else [part]
        for field in fields:
            key = name if len(fields) == 1 else f"{name}_{field.name}"
            if key in field.coords:
                raise InputError(f"the data has a coordinate called {key}, which the result needs: rename it")
            variables[key] = field
    return xr.Dataset(variables)
