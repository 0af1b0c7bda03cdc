"""Monitoring: each sample's T² and Q beside their control limits, and the calibration of those limits."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import isclose, isnan
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import xarray as xr

from streampca.block import Block, positions
from streampca.engine import Footprint, Reduction, RowMap, enough_memory
from streampca.engine.progress import expect_reading
from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.labels import mapping_attrs, sample_coordinates
from streampca.models.base import BaseEstimator, Result
from streampca.models.result import FitResult
from streampca.models.transforms.distances import Contributions, Distances
from streampca.models.transforms.gaps import GAP_COUNT_ATTRS, N_GAPS, PROJECT
from streampca.models.transforms.mapper import RowMapper
from streampca.preprocess.preprocessor import sub_blocks
from streampca.shared_settings import keeping_warning_filters
from streampca.stats.calibration import HISTOGRAM_BYTES, MIN_SAMPLES, Calibration, Histogram, Tail
from streampca.stats.control import Limits, check_alpha, precisions
from streampca.typing import Array, DataLike, PathLike, StorageOptions

_NAMES = frozenset({"t2", "q", "t2_limit", "q_limit", "alarm", N_GAPS})
_USUAL_ALPHA = 0.01  # at which a calibration allows for the gaps in its own samples
_CALIBRATED_ROWS, _CALIBRATED_VALUES = 1 << 14, 1 << 18  # the most that are scored at a time


class MonitoringModel(BaseEstimator[Result]):
    """A model that measures how far a sample lies along its modes, and from them."""

    def monitor(
        self,
        data: DataLike,
        *,
        alpha: float = 0.01,
        contributions: bool = False,
        missing: Literal["project"] | None = None,
        out: PathLike | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> xr.Dataset | None:
        """Find abnormal samples, by Hotelling's T² and the squared reconstruction error Q.

        T² is large for a sample that is extreme along the modes, and Q for one that the modes do not explain.

        Parameters
        ----------
        data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            Samples of the fitted features, in any form that `fit` takes but an iterator. Labelled data is
            matched by name and coordinate, and a bare array by position.
        alpha : float, default 0.01
            The share of new, normal samples that exceeds each limit. Unless the model is from `calibrate`,
            they must be Gaussian and independent.
        contributions : bool, default False
            Add `t2_contribution` and `q_contribution`: each feature's part, shaped like the data. For `PCA`
            and `ProbabilisticPCA`.
        missing : {"project"}, optional
            Score samples with gaps on the values that they have, count the gaps in `n_gaps`, and give each
            sample limits that allow for its gaps. `ProbabilisticPCA` always does. By default `PCA` treats
            gaps as its own `missing` says, and the other models refuse them.
        out : str or path-like, optional
            Write the output there, in bounded memory, instead of returning it. The suffix chooses the format:
            ".nc", ".zarr", ".csv" or ".parquet".
        overwrite : bool, default False
            Whether `out` may replace an earlier output.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        xarray.Dataset or None
            Each sample's `t2` and `q`; the control limits `t2_limit` and `q_limit`; and `alarm`, which is
            True where either is exceeded, and for a sample that could not be scored, whose statistics are
            NaN. Paths and lazy data give a lazy Dataset. None if `out` is given.

        Raises
        ------
        InputError
            For a `KernelPCA` or `RobustPCA` that is not from `calibrate`, as no theory gives its limits.

        See Also
        --------
        calibrate : Take the limits from normal data.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 1, 1]
        >>> new = np.array([[1.0, 1, 0, 0, 0], [1, 1, 0, 0, 20]])
        >>> sp.PCA(2).fit(data).monitor(new)["alarm"].values.tolist()
        [False, True]
        """
        result = self._monitored(missing)
        with keeping_warning_filters():
            limits = self._limits(result, alpha)
            rows = self._open(result, data, out, overwrite, storage_options)
            distances = self._distance_map(result, rows, alpha)
            parts = self._contribution_maps(result, rows, distances) if contributions else []
            if limits.reason:
                warnings.warn(limits.reason, stacklevel=2)
            values = rows.map(_WarnOfMasked.around(distances, result, rows.order), "monitor")
            table = _table(rows, values, limits, alpha, own_limits=result.missing == PROJECT)
            if parts:
                both = rows.map_to_fields(result.layout, parts, "contributions", as_kind=False)
                for name, fields in zip(["t2_contribution", "q_contribution"], both, strict=True):
                    table.update(as_variables(_rename_clashing_labels(fields), name))
            if out is None:
                return table.compute() if rows.lazy and rows.source.kind in ("array", "dataframe") else table
            rows.write(table, parts[0] if parts else distances)
        return None

    def calibrate(self, normal_data: DataLike, *, storage_options: StorageOptions = None) -> Self:
        """Return a new model whose control limits come from normal samples that it was not fitted to.

        They hold for any `alpha`, on data that is heavy-tailed or serially correlated too.

        Parameters
        ----------
        normal_data : path, xarray object, DataFrame or array of shape (n_samples, n_features)
            At least 50 samples of normal operation, in order of time, in any form that `monitor` takes.
            About ``10 / alpha`` are enough. They are read once, and not added to the model.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        self
            A new model, which is saved with its limits. It can take more samples if this one can, and then
            keeps its limits and its number of modes. `fit` discards the limits.

        Raises
        ------
        InputError
            If too few samples can be scored, or they are those that the model was fitted to.

        Examples
        --------
        >>> import numpy as np
        >>> import streampca as sp
        >>> data = np.random.default_rng(0).standard_t(3, size=(12_000, 5)) * [5, 3, 1, 1, 1]
        >>> pca = sp.PCA(2).fit(data[:1000]).calibrate(data[1000:6000])
        >>> round(float(pca.monitor(data[6000:], alpha=0.01)["alarm"].mean()), 2)
        0.02
        """
        state = self._state
        model = self._copy_with(self._require_learned() if state is None else state.copy())
        model._calibrate_in_place(normal_data, storage_options)
        return model

    def _calibrate_in_place(self, data: DataLike, storage_options: StorageOptions) -> None:
        """Calibrate a model that no other thread can see."""
        result = self._monitored(PROJECT if self._projects_gaps else None)
        with self._job("calibrate"), keeping_warning_filters():
            rows = self._open(result, data, storage_options=storage_options)
            calibration = _calibration(result, rows, self._distance_map(result, rows, _USUAL_ALPHA))
        calibrated = replace(self._fitted, calibration=calibration)
        if (state := self._state) is None:
            self._learned = calibrated
        else:
            state.result, state.calibration = calibrated, calibration
            self.set_params(n_components=result.n_modes)  # a rule might later choose another number

    def _limits(self, result: Result, alpha: float) -> Limits:
        """Return the calibrated limits if they apply, and otherwise those of theory."""
        check_alpha(alpha)
        calibration, shape = result.calibration, (result.n_modes, len(result.preprocessor.columns))
        if calibration is not None and (calibration.n_modes, calibration.n_features) == shape:
            return calibration.limits(alpha)
        if ("limits", alpha) not in result.cache:
            result.cache["limits", alpha] = self._gaussian_limits(result, alpha)
        limits: Limits = result.cache["limits", alpha]
        if calibration is None:
            return limits
        return replace(
            limits,
            reason=f"the model was calibrated with {calibration.n_modes} modes of {calibration.n_features} "
            f"features, and now has {shape[0]} of {shape[1]}, so these limits are those for Gaussian data: "
            "calibrate it again",
        )

    def _monitored(self, missing: str | None) -> Result:
        """Return the result to monitor by, with the treatment of gaps that a call asks for."""
        return self._fitted_with(missing)

    @abstractmethod
    def _distance_map(self, result: Result, rows: RowMapper, alpha: float) -> RowMap:
        """Return the row map that gives T² and Q, and what else `Distances` does if it scores gaps."""

    def _gaussian_limits(self, result: Result, alpha: float) -> Limits:
        """Return the limits for independent Gaussian samples, if the model has a theory of them."""
        raise InputError(
            f"a {type(self).__name__} has no control limits until it is calibrated: monitor with the model "
            "that `calibrate` makes from normal samples that were not in the fit"
        )

    def _contribution_maps(self, result: Result, rows: RowMapper, distances: Any) -> list[Contributions]:
        """Return a row map for each variable's parts of T² and Q."""
        raise InputError(
            f"the T² and Q of a {type(self).__name__} are not split by feature: leave out `contributions`"
        )


class ProjectionMonitor(MonitoringModel[Result]):
    """A model that is monitored by the projection of each sample on orthonormal modes."""

    def _distance_map(self, result: Result, rows: RowMapper, alpha: float) -> RowMap:
        axes = self._axes(result)
        return Distances.of(axes, rows.order, axes.samples(rows.source), rows.dtype, alpha)

    def _contribution_maps(self, result: Result, rows: RowMapper, distances: Any) -> list[Contributions]:
        return Contributions.for_variables(self._axes(result), distances, rows.dtype)

    def _axes(self, result: Result) -> FitResult:
        """Return the result whose modes the samples are projected on."""
        return with_constant_features(result)


def with_constant_features(result: FitResult) -> FitResult:
    """Return the result with a scale of 1 for the constant features that `standardize` left out.

    They have no part in any mode, so all of their anomaly is residual.
    """
    preprocessor, system = result.preprocessor, result.eigensystem
    if preprocessor.weights is None:
        return result
    if "monitored" not in result.cache:
        varying = preprocessor.multiplier > 0
        multiplier = np.where(varying, preprocessor.multiplier, preprocessor.weights)
        result.cache["monitored"] = replace(
            result,
            preprocessor=replace(preprocessor, multiplier=multiplier),
            eigensystem=replace(system, vectors=system.vectors * varying),
        )
    monitored: FitResult = result.cache["monitored"]
    return monitored


# The table


@dataclass(frozen=True, eq=False)
class _WarnOfMasked:
    """The row map `distances`, which also warns of values in the features that the model left out."""

    distances: RowMap
    layout: Layout
    masked: Array  # for each column of the data
    order: Array | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    additive: bool
    part_bytes: int

    @classmethod
    def around(cls, distances: RowMap, result: FitResult, order: Array | None) -> RowMap:
        if len(result.preprocessor.columns) == result.layout.n_features:
            return distances
        masked = np.ones(result.layout.n_features, bool)
        masked[result.preprocessor.columns] = False
        own = distances.shape, distances.dtype, distances.additive, distances.part_bytes
        return cls(distances, result.layout, masked if order is None else masked[order], order, *own)

    def step(self, state: Any, block: Block) -> Any:
        # Only the first and last rows are looked at, so that the land in a field costs nothing.
        ends = block.values[[0, -1]]
        if (unmonitored := self.masked[block.columns] & ~np.isnan(ends).all(axis=0)).any():
            column = positions(block.columns)[unmonitored.argmax()]
            feature = self.layout.describe(int(column if self.order is None else self.order[column]))
            warnings.warn(
                f"features such as {feature} have values here but are not monitored, as the model left them "
                "out for their gaps: fit it to data that has them, with missing='drop_samples' for any gaps",
                stacklevel=1,
            )
        return self.distances.step(state, block)

    def finish(self, state: Any) -> Array:
        return self.distances.finish(state)


def _table(rows: RowMapper, values: Any, limits: Limits, alpha: float, *, own_limits: bool) -> xr.Dataset:
    """Label the output of a map of distances. `own_limits` shows each sample's, and not those for no gaps."""
    source, dims = rows.source, rows.source.sample_dims
    coords = None if source.labels is None else sample_coordinates(source)
    if coords is not None and not _NAMES.isdisjoint([*coords, *dims]):
        coords = _rename_clashing_labels(coords.to_dataset()).coords
        dims = tuple(f"{dim}_label" if dim in _NAMES else dim for dim in dims)
    t2, q, gappy = values[..., 0], values[..., 1], values.shape[-1] > 2
    alarm, columns = np.isnan(t2), {"t2": t2, "q": q}
    for name, statistic, limit, column in ("t2_limit", t2, limits.t2, 3), ("q_limit", q, limits.q, 4):
        own = limit * (1 + values[..., column]) if gappy else limit
        if not isnan(limit):
            alarm = alarm | ~(statistic <= own)  # what cannot be compared has not passed
        columns[name] = own if own_limits else np.asarray(limit)
    columns["alarm"] = alarm if rows.complete is None else alarm & rows.complete
    if own_limits:
        columns[N_GAPS] = values[..., 2].astype(np.int64)
    if coords is not None:
        table = _dataset(columns, dims, coords)
    else:  # for one row, building a Dataset takes four times as long as filling a copy of one
        table = _blank_table(tuple((name, column.shape) for name, column in columns.items()), dims)
        table = table.copy(data=columns)
    table.attrs = {"alpha": alpha, "comment": limits.reason} if limits.reason else {"alpha": alpha}
    return table


def _dataset(columns: Mapping[str, Any], dims: tuple[str, ...], coords: xr.Coordinates) -> xr.Dataset:
    attrs = {"t2": mapping_attrs(coords.variables), N_GAPS: GAP_COUNT_ATTRS}
    variables = {name: (dims[: column.ndim], column, attrs.get(name)) for name, column in columns.items()}
    return xr.Dataset(variables, coords)


@lru_cache(16)
def _blank_table(shapes: tuple[tuple[str, tuple[int, ...]], ...], dims: tuple[str, ...]) -> xr.Dataset:
    """Return a table with no labels whose columns have these names and shapes, and take no memory."""
    return _dataset({name: np.broadcast_to(0, shape) for name, shape in shapes}, dims, xr.Coordinates())


def _rename_clashing_labels(output: Any) -> Any:
    """Rename the data's own labels, such as a column `alarm`, where a statistic takes their name."""
    taken = _NAMES & {*output.coords, *output.dims}
    return output.rename({name: f"{name}_label" for name in taken}) if taken else output


def as_variables(fields: xr.DataArray | xr.Dataset, name: str) -> dict[str, xr.DataArray]:
    """Return the fields as variables called `name`, or `name_<variable>` for several, with no units."""
    variables = {name: fields} if isinstance(fields, xr.DataArray) else dict(fields.data_vars)
    return {
        name if len(variables) == 1 else f"{name}_{key}": field.drop_attrs(deep=False)
        for key, field in variables.items()
    }


# Calibration


class _NormalDistances(NamedTuple):
    """The histograms of T² and Q of the normal samples so far, and the sum of their T²."""

    t2: Histogram
    q: Histogram
    t2_sum: float

    def merge(self, other: _NormalDistances) -> _NormalDistances:
        return _NormalDistances(self.t2.merge(other.t2), self.q.merge(other.q), self.t2_sum + other.t2_sum)


def _add_distances(
    distances: RowMap, n_rows: int, max_rows: int, state: _NormalDistances | None, block: Block
) -> _NormalDistances | None:
    """Add a block of whole rows. The statistics of those with gaps are scaled to those of complete ones."""
    for _, sub_block in sub_blocks(block, _CALIBRATED_ROWS):
        values = np.concatenate(
            [distances.finish(distances.step(None, part)) for _, part in sub_blocks(sub_block, max_rows)]
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            values = values[:, :2] / (1 + values[:, 3:]) if values.shape[1] > 2 else values
        scored = np.isfinite(values).all(axis=1)
        rows, (t2, q) = positions(sub_block.rows)[scored], values[scored].T
        new = _NormalDistances(Histogram.of(t2, rows, n_rows), Histogram.of(q, rows, n_rows), t2.sum())
        state = new if state is None else state.merge(new)
    return state


def _calibration(result: FitResult, rows: RowMapper, distances: RowMap) -> Calibration:
    """Read the normal samples once, and tabulate the tails of their T² and Q."""
    source, executor, system = rows.source, rows.executor, result.eigensystem
    row_bytes = 24 * source.n_features + 48 * result.n_modes + distances.part_bytes
    max_rows = max(
        1, min(_CALIBRATED_VALUES // source.n_features, executor.resources.rows_within_budget(row_bytes))
    )
    footprint = Footprint(
        "rows",
        per_value=0,
        per_thread=max_rows * row_bytes + 8 * HISTOGRAM_BYTES,
        state=2 * HISTOGRAM_BYTES,
        shared=2 * system.vectors.nbytes,
    )
    if source.n_samples and (needed := executor.plan(source, footprint).memory) > executor.memory:
        raise InputError(f"the calibration does not fit the budget: give memory={enough_memory(needed)}")
    expect_reading(source, 1)
    update = partial(_add_distances, distances, source.n_samples, max_rows)
    found = executor.reduce(Reduction("calibrate", update, footprint=footprint), source)
    count = 0 if found is None else found.t2.total
    if found is None or count < MIN_SAMPLES:
        raise InputError(
            f"only {count} of the normal samples could be scored: calibrate on at least {MIN_SAMPLES}, "
            "and on about 1,000 for a rate of 1%"
        )
    # Over the fitted samples, each mode's squared scores add up to its eigenvalue times the divisor.
    in_sample = np.count_nonzero(precisions(system)) * (count - system.ddof)
    if count == system.n_samples and isclose(found.t2_sum, in_sample, rel_tol=1e-5):
        raise InputError(
            "these are the samples that the model was fitted to, which lie closer to it than new ones will: "
            "fit to one part of the record, and calibrate on another"
        )
    features = len(result.preprocessor.columns)
    q = None if result.has_components and result.n_modes >= features else Tail.of(found.q)
    return Calibration(Tail.of(found.t2), q, count, result.n_modes, features)
