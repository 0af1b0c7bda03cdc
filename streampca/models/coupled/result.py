"""The result of MCA or CCA, and what follows from it alone: patterns, predictions and rotation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from streampca.block import Block
from streampca.eigensystem import orientation
from streampca.errors import InputError
from streampca.layout.labels import to_coordinates
from streampca.layout.times import find_time
from streampca.models.coupled.analyses import Maps, Modes
from streampca.models.coupled.pairs import NAMES
from streampca.models.coupled.stamps import Stamping
from streampca.models.result import FitResult, read_only
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.projection import Project, Projections, Reconstruct
from streampca.preprocess import SampleMetadata
from streampca.readers import Source
from streampca.stats.rotation import rotation
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Coupling:
    """What a coupled model has besides the result of x.

    Attributes
    ----------
    y : FitResult
        The result of y.
    homogeneous, heterogeneous : pair of ndarray of shape (k, unmasked features)
        The covariances of each field's weighted anomalies with its own scores, and with the other's.
    total, total_error : float
        The sum of all the squared singular values, and its relative standard error if it is an estimate.
    rotated : bool
        Whether the modes have been rotated.
    stampings : pair of Stamping or None
        What turns the dates of x into those of y, and those of y into those of x, where that matters.
    """

    y: FitResult
    homogeneous: tuple[Array, ...]
    heterogeneous: tuple[Array, ...]
    total: float
    total_error: float
    rotated: bool
    stampings: tuple[Stamping | None, ...]


@dataclass(frozen=True, eq=False)
class _RotatedField(FitResult):
    def score_meaning(self) -> str:
        return (
            "not normalised: rotated scores of {}, which covary with the other field's by the singular value"
        )


def _lengths(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows))[:, None])


@dataclass(frozen=True, eq=False, kw_only=True)
class CoupledResult(FitResult):
    """The modes of two fields. The attributes of `FitResult` are those of x.

    Each field's eigensystem holds its weights as vectors, and the variances of the projections on them as
    values. CCA whitens those projections.
    """

    has_components: ClassVar[bool] = False  # a model file's root has room for one grid

    coupling: Coupling

    @classmethod
    def of_modes(
        cls,
        fields: Sequence[FitResult],
        modes: Modes,
        stampings: tuple[Stamping | None, ...],
        *,
        rotated: bool = False,
    ) -> CoupledResult:
        """Give two results these modes, whose maps are covariances. The maps are changed in place."""
        x = modes.maps[0]
        signs = orientation(x.homogeneous if fields[0].whiten else x.heterogeneous)[:, None]
        results = []
        for field, maps in zip(fields, modes.maps, strict=True):
            for part in maps:
                part *= signs
            weights, variances = maps.weights, np.vecdot(maps.weights, maps.homogeneous)
            if field.whiten:
                variances = 1 / np.vecdot(weights, weights)
                weights *= np.sqrt(variances)[:, None]
            system = replace(field.eigensystem, values=variances, errors=modes.errors, vectors=weights)
            results.append(replace(FitResult.from_result(field), eigensystem=system))
        _, homogeneous, heterogeneous = zip(*modes.maps, strict=True)
        coupling = Coupling(
            results[1], homogeneous, heterogeneous, modes.total, modes.total_error, rotated, stampings
        )
        return cls.from_result(results[0], coupling=coupling)

    @cached_property
    def fields(self) -> list[FitResult]:
        """The result of each field alone, which scores it."""
        kind = _RotatedField if self.coupling.rotated else FitResult
        return [kind.from_result(self), kind.from_result(self.coupling.y)]

    def _with_scores(self, field: int, covariances: Array) -> Array:
        """Turn some series' covariances with a field's anomalies into those with its scores."""
        own = self.fields[field]
        return np.asarray(covariances @ own.eigensystem.vectors.T * own.score_scale)

    def score_covariance(self, field: int) -> Array:
        """Return the (k, k) covariance of a field's scores."""
        return self._with_scores(field, self.coupling.homogeneous[field])

    def _deviations(self, field: int) -> Array:
        own = self.fields[field]
        return np.asarray(np.sqrt(own.variances) * own.score_scale)

    @cached_property
    def singular_values(self) -> Array:
        """The covariance of each mode's two scores."""
        return read_only(self._with_scores(0, self.coupling.heterogeneous[0]).diagonal().copy())

    @property
    def correlations(self) -> Array:
        return np.asarray(np.minimum(self.singular_values / self._deviations(0) / self._deviations(1), 1))

    def explained_variances(self, field: int) -> Array:
        """Return the variance of a field that a regression on each of its scores alone explains."""
        return np.asarray((_lengths(self.coupling.homogeneous[field])[:, 0] / self._deviations(field)) ** 2)

    def explained_ratios(self, field: int) -> Array:
        return self.explained_variances(field) / self.fields[field].eigensystem.total_variance

    def spectrum(self) -> xr.Dataset:
        columns = {
            "singular_value": self.singular_values.copy(),
            "squared_covariance_fraction": self.singular_values**2 / self.coupling.total,
            "correlation": self.correlations,
            "x_variance_ratio": self.explained_ratios(0),
            "y_variance_ratio": self.explained_ratios(1),
            "solver_error": self.eigensystem.errors.copy(),
            "fraction_error": np.full(self.n_modes, self.coupling.total_error),
        }
        return xr.Dataset({name: ("mode", values) for name, values in columns.items()}, self.mode_coords)

    def component_values(self, field: int) -> Array:
        """Return a field's components over all its features. Rotation parts those of MCA from its weights."""
        own = self.fields[field]
        if self.whiten or not self.coupling.rotated:
            return own.components
        patterns = self.coupling.heterogeneous[field]
        return read_only(own.unmask(patterns / _lengths(patterns)))

    def labelled_components(self, field: int) -> xr.DataArray | xr.Dataset:
        own, values = self.fields[field], self.component_values(field).copy()
        return own.with_scaling(
            own.layout.unflatten(values, self.mode_coords, name="components"), "components"
        )

    def patterns(self, field: int, homogeneous: bool, kind: str) -> xr.DataArray | xr.Dataset:
        """Return the "correlation" or "covariance" of a field's unweighted anomalies with scaled scores."""
        own, maps = (
            self.fields[field],
            self.coupling.homogeneous if homogeneous else self.coupling.heterogeneous,
        )
        divisor = (
            np.sqrt(own.eigensystem.feature_variance)
            if kind == "correlation"
            else own.preprocessor.multiplier
        )
        values = maps[field] / np.where(divisor > 0, divisor, np.nan)
        values /= self._deviations(field if homogeneous else 1 - field)[:, None]
        labelled = own.layout.unflatten(
            own.unmask(values), self.mode_coords, name="patterns", keep_units=kind == "covariance"
        )
        return own.with_scaling(labelled, kind)

    def rotated(self) -> CoupledResult:
        """Return the result after one varimax rotation of both fields' loadings together."""
        coupling = self.coupling
        if coupling.rotated:
            raise InputError("the model is rotated already: call `rotate` on the original")
        if self.whiten:
            loadings = list(coupling.homogeneous)
            # The fields' units must not decide the order of the modes.
            scales = [field.eigensystem.total_variance**-0.5 for field in self.fields]
            matrix = rotation(
                np.hstack([part * scale for part, scale in zip(loadings, scales, strict=True)]), "varimax"
            )
            mixing = [matrix, matrix]
        else:
            roots = np.sqrt(self.singular_values)
            loadings = [field.eigensystem.vectors * roots[:, None] for field in self.fields]
            matrix = rotation(np.hstack(loadings), "varimax")
            mixing = [matrix / roots * _lengths(matrix @ part) for part in loadings]
        order = np.argsort(-np.vecdot(mixing[0] * self.singular_values, mixing[1]), kind="stable")
        maps = [
            Maps(
                mixing[own][order] * field.score_scale @ field.eigensystem.vectors,
                mixing[own][order] @ coupling.homogeneous[own],
                mixing[1 - own][order] @ coupling.heterogeneous[own],
            )
            for own, field in enumerate(self.fields)
        ]
        errors = np.full(self.n_modes, self.eigensystem.errors.max())
        return self.of_modes(
            self.fields,
            Modes(maps, errors, coupling.total, coupling.total_error),
            coupling.stampings,
            rotated=True,
        )

    def _other_samples(self, given: int, source: Source) -> SampleMetadata:
        """Place samples of the given field in the other's climatology and trend."""
        own, other = self.fields[given].inputs, self.fields[1 - given].inputs
        if other.trend_samples is not None and own.trend_samples is None:
            raise InputError(
                f"the trend of {NAMES[1 - given]} was fitted to the positions of samples with no times, so "
                "it cannot be put back: fit with a time coordinate on both fields"
            )
        ours, stamping, time = own.time_settings, self.coupling.stampings[given], find_time(source)
        settings = replace(
            other.time_settings, valid=ours.valid, position=ours.position, unbounded=ours.unbounded
        )
        # Dates that have lost the bounds which the fit had are left for `samples` to judge.
        if stamping is not None and not (time and time.lost_bounds and ours.position is not None):
            source = stamping.applied(source, settings.member_names)
            settings = replace(settings, unbounded=False)
        return replace(self.fields[1 - given], inputs=replace(other, time_settings=settings)).samples(source)

    def relabelled(self, given: int, source: Source) -> Source:
        """Swap the scalar labels that describe the given field, such as its level, for the other's."""
        if source.labels is None:
            return source
        ours, theirs = (
            {name: label for name, label in self.fields[field].layout.labels.items() if not label.dims}
            for field in (given, 1 - given)
        )
        # One that differs from the fitted one, such as another member's, tells of these samples.
        known = source.labels.variables
        labels = source.labels.drop_vars(
            [name for name in ours if name in known and np.array_equal(known[name], ours[name].values)]
        )
        added = {name: label for name, label in theirs.items() if name not in labels.variables}
        return replace(source, labels=labels.assign_coords(to_coordinates(added)))

    def prediction_maps(self, given: int, rows: RowMapper) -> list[Predict]:
        """Return, for each variable of the other field, the row map that predicts it from the `given` one."""
        own, other = self.fields[given], self.fields[1 - given]
        # The regression is between centred anomalies, whatever the base period.
        centred = replace(own, preprocessor=own.preprocessor.centred())
        project = Project.of(centred, rows.order, own.samples(rows.source), rows.dtype, least_squares=False)
        samples = self._other_samples(given, rows.source)
        slopes = np.linalg.solve(self.score_covariance(given), self.coupling.heterogeneous[1 - given])
        inverse = other.preprocessor.centred().inverse(slopes, samples, rows.dtype, other.layout.n_features)
        return [
            Predict(
                project,
                Reconstruct(grid.shape, rows.dtype, inverse.select(columns)),
                grid.shape,
                rows.dtype,
                24 * self.n_modes,
            )
            for grid, columns in zip(other.layout.grids, other.layout.column_slices, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Predict:
    """The row map from one field, by way of its scores, to a variable of the other."""

    project: Project
    reconstruct: Reconstruct
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    part_bytes: int
    additive: bool = True

    def step(self, state: Projections | None, block: Block) -> Any:
        return self.project.step(state, block)

    def finish(self, state: Projections) -> Array:
        scores = self.project.finish(state)
        return self.reconstruct.step(None, Block(scores, state.rows, slice(0, scores.shape[1])))
