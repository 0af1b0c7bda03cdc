"""The result of PCA, and what follows from it alone: derived models, loadings and covariances."""

from __future__ import annotations

from dataclasses import dataclass, replace
from html import escape
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from streampca.block import Block
from streampca.eigensystem import Eigensystem
from streampca.engine import RowMap
from streampca.errors import InputError
from streampca.models.result import FitResult, refuse_derived
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.projection import Project
from streampca.stats.rotation import rotate_modes, scaled_vectors
from streampca.typing import Array

_SHOWN_MODES = 10
_SHOWN_NAMES = 12
_ORTHOGONAL = 1e-6  # the cosines that float32 leaves between eigenvectors


@dataclass(frozen=True, eq=False)
class PCAResult(FitResult):
    """Principal components, or modes that were derived from them by rotation or shrinkage.

    Attributes
    ----------
    derivation : str
        Such as "varimax rotation"; empty for principal components.
    principal_eigensystem : Eigensystem or None
        The eigensystem before the derivation; or, for given modes that are not quite orthogonal, that of
        their principal axes.
    rotation_matrix : ndarray of shape (k, k) or None
        What takes principal loadings to rotated ones.
    """

    derivation: str = ""
    principal_eigensystem: Eigensystem | None = None
    rotation_matrix: Array | None = None

    @property
    def given(self) -> bool:
        """Whether the modes were given, so that nothing is known of the samples."""
        return bool(np.isnan(self.eigensystem.n_samples))

    @property
    def n_samples(self) -> float:
        return np.nan if self.given else super().n_samples

    @property
    def principal(self) -> FitResult:
        """The result as it was before any rotation or shrinkage."""
        if self.principal_eigensystem is None:
            return self
        if "principal" not in self.cache:
            shared = FitResult.from_result(self)
            self.cache["principal"] = replace(shared, eigensystem=self.principal_eigensystem, whiten=False)
        principal: FitResult = self.cache["principal"]
        return principal

    @property
    def unrotated(self) -> FitResult:
        """The result that defines the model's distribution, which shrinkage changes and rotation does not."""
        return self if self.rotation_matrix is None else self.principal

    @property
    def noise_variance(self) -> float:
        """The mean of the discarded eigenvalues, of which there are min(samples, features) - k."""
        if self.given:
            return np.nan
        system = self.eigensystem
        n_discarded = min(system.n_samples, system.n_features) - system.n_modes
        return system.discarded(system.n_modes)[0] / n_discarded if n_discarded > 0 else 0.0

    def score_meaning(self) -> str:
        if self.rotation_matrix is None:
            return super().score_meaning()
        if not self.derivation:
            return "not normalised: least-squares coefficients of {} on components of unit length"
        return "not normalised: rotated scores of {}, each with its mode's explained variance"

    def require_principal(self, action: str) -> Eigensystem:
        """Return the eigensystem, unless it has been rotated or shrunk."""
        refuse_derived(self.derivation, action)
        return self.eigensystem

    def require_fit(self, action: str) -> PCAResult:
        """Return this result, unless its modes were given."""
        if self.given:
            raise InputError(
                f"{action} needs to know of the samples, which a model from `from_components` does not: "
                "fit a model to data"
            )
        return self

    def with_given_modes(self, system: Eigensystem) -> PCAResult:
        """Return the result with modes of unit length that need not be quite orthogonal.

        Such modes are a rotation of their principal axes, so their scores are those of least squares.
        """
        if np.abs(system.vectors @ system.vectors.T - np.eye(system.n_modes)).max() <= _ORTHOGONAL:
            return replace(self, eigensystem=system, principal_eigensystem=None, rotation_matrix=None)
        matrix, lengths, axes = np.linalg.svd(scaled_vectors(system), full_matrices=False)
        if lengths[-1] <= 1e-8 * lengths[0]:
            raise InputError("a pattern has no variance, or is a sum of others: keep fewer modes")
        principal = replace(system, values=lengths**2, vectors=axes)
        return replace(self, eigensystem=system, principal_eigensystem=principal, rotation_matrix=matrix)

    def reversed(self, modes: Array) -> PCAResult:
        """Return the result with the opposite sign for these modes, counted from 0."""
        signs = np.where(np.isin(np.arange(self.n_modes), modes), -1.0, 1.0)[:, None]
        system = replace(self.eigensystem, vectors=self.eigensystem.vectors * signs)
        if self.rotation_matrix is not None:
            return replace(self, eigensystem=system, rotation_matrix=self.rotation_matrix * signs)
        principal = self.principal_eigensystem  # a shrunk model shares its vectors with it
        principal = principal and replace(principal, vectors=system.vectors)
        return replace(self, eigensystem=system, principal_eigensystem=principal)

    def derived(self, system: Eigensystem, derivation: str, matrix: Array | None = None) -> PCAResult:
        """Return the result with a rotated or shrunk eigensystem."""
        if matrix is not None and self.rotation_matrix is not None:
            matrix = matrix @ self.rotation_matrix
        return replace(
            self,
            eigensystem=system,
            derivation=derivation,
            principal_eigensystem=self.principal.eigensystem,
            rotation_matrix=matrix,
        )

    def truncated(self, k: int) -> PCAResult:
        """Return the result with only its first `k` modes."""
        system = self.require_principal("truncate")
        if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= system.n_modes:
            raise InputError(f"cannot truncate to {k!r} modes: give a count from 1 to {system.n_modes}")
        system = replace(system, vectors=system.vectors[:k].copy())
        return self.with_given_modes(system) if self.given else replace(self, eigensystem=system)

    def rotated(self, method: str, power: float) -> PCAResult:
        """Return the result after a varimax or promax rotation."""
        system = self.require_principal("rotate")
        if not isinstance(method, str) or not isinstance(power, Real):
            raise InputError(f"cannot rotate by {method!r} with power={power!r}: give a name and a number")
        k = system.n_modes
        if system.values[k - 1] <= 1e-16 * system.values[0]:
            raise InputError("a mode with no variance cannot be rotated: truncate to fewer modes first")
        rotated, matrix = rotate_modes(system, method, power)
        return self.derived(rotated, f"{method} rotation", matrix)

    def loadings(self, kind: str) -> xr.DataArray | xr.Dataset:
        """Return the "correlation" or "covariance" of each unweighted anomaly with each scaled score."""
        if not isinstance(kind, str) or kind not in ("correlation", "covariance"):
            raise InputError(f"unknown kind of loading {kind!r}: choose correlation or covariance")
        if kind == "correlation" and self.given:
            raise InputError(
                "correlations need each feature's variance, which a model from `from_components` lacks: "
                "use kind='covariance'"
            )
        loadings = self.layout.unflatten(
            self.loading_values(kind), self.mode_coords, name="loadings", keep_units=kind == "covariance"
        )
        return self.with_scaling(loadings, kind)

    def loading_values(self, kind: str) -> Array:
        """Return the loadings as a matrix over all the features."""
        principal = self.principal
        values = scaled_vectors(principal.eigensystem)
        if self.rotation_matrix is not None:
            values = np.linalg.solve(self.rotation_matrix.T, values)
        if kind == "correlation":
            divisor = np.sqrt(principal.eigensystem.feature_variance)
        else:
            divisor = principal.preprocessor.multiplier
        return principal.unmask(values / np.where(divisor > 0, divisor, np.nan))

    def covariance(self, memory: int) -> Array:
        """Return the covariance that has the kept modes, and the noise variance in all other directions."""
        return self._matrix_with_eigenvalues(self.unrotated.variances, self.noise_variance, memory)

    def precision(self, memory: int) -> Array:
        """Return the inverse of that covariance."""
        values, noise = self.unrotated.variances, self.noise_variance
        if not values.all() or (not noise and self.n_modes < self.eigensystem.n_features):
            raise InputError("the model's covariance is singular: keep fewer modes than the rank of the data")
        return self._matrix_with_eigenvalues(1 / values, 1 / noise if noise else 0.0, memory)

    def _matrix_with_eigenvalues(self, values: Array, rest: float, memory: int) -> Array:
        """The matrix whose eigenvalues are `values` along the modes, and `rest` elsewhere."""
        vectors, size = self.unrotated.eigensystem.vectors, self.layout.n_features
        if 16 * size**2 > memory:
            raise InputError(f"a matrix of {size} by {size} features does not fit the budget: raise `memory`")
        matrix = (vectors.T * (values - rest)) @ vectors
        matrix[np.diag_indices_from(matrix)] += rest
        return self.unmask(self.unmask(matrix).T)

    def score_map(self, rows: RowMapper) -> RowMap:
        """Return the row map that gives scores."""
        unrotated, dtype = self.unrotated, rows.dtype
        row_map = Project.of(unrotated, rows.order, unrotated.samples(rows.source), dtype)
        if self.rotation_matrix is None:
            return row_map
        matrix = np.linalg.inv(self.rotation_matrix) / np.sqrt(unrotated.variances[:, None])
        matrix *= np.sqrt(self.variances) * self.score_scale
        return RotatedScores(row_map, matrix, row_map.shape, dtype, row_map.part_bytes)

    def to_html(self) -> str:
        """Return the features' names and a table of the leading modes, for a notebook."""
        layout = self.layout
        columns = layout.feature_names()
        names = (
            [f"{grid.name} {dict(grid.sizes)}" for grid in layout.grids] if columns is None else list(columns)
        )
        listed = ", ".join(names[:_SHOWN_NAMES]) + (
            f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
        )
        facts = "; ".join(filter(None, [listed if layout.labelled else "", self.derivation]))
        if self.given:  # there are no shares to show
            return f"<p>{escape(facts)}</p>"
        ratios = self.variance_ratios[:_SHOWN_MODES]
        rows = "".join(
            f"<tr><td>{index + 1}</td><td>{variance:.6g}</td><td>{ratio:.2%}</td><td>{total:.2%}</td>"
            f'<td><div style="width:{200 * ratio:.0f}px;height:0.8em;background:#2166ac"></div></td></tr>'
            for index, (variance, ratio, total) in enumerate(
                zip(self.variances[:_SHOWN_MODES], ratios, ratios.cumsum(), strict=True)
            )
        )
        header = "".join(f"<th>{name}</th>" for name in ("mode", "variance", "share", "cumulative", ""))
        return f"<p>{escape(facts)}</p><table><tr>{header}</tr>{rows}</table>"


@dataclass(frozen=True, eq=False)
class RotatedScores:
    """The row map that multiplies principal scores by a (k, k) matrix."""

    principal: RowMap
    matrix: Array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    part_bytes: int
    additive: bool = True

    def step(self, state: Any, block: Block) -> Any:
        return self.principal.step(state, block)

    def finish(self, state: Any) -> Array:
        return np.asarray(self.principal.finish(state) @ self.matrix, self.dtype)
