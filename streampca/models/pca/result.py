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
from streampca.models.result import FitResult
from streampca.models.transforms.mapper import RowMapper
from streampca.models.transforms.projection import Project
from streampca.stats.rotation import rotation
from streampca.typing import Array

_SHOWN_MODES = 10
_SHOWN_NAMES = 12


@dataclass(frozen=True, eq=False)
class PCAResult(FitResult):
    """Principal components, or modes that were derived from them by rotation or shrinkage.

    Attributes
    ----------
    derivation : str
        Such as "varimax rotation"; empty for principal components.
    principal_eigensystem : Eigensystem or None
        The eigensystem before the derivation.
    rotation_matrix : ndarray of shape (k, k) or None
        What takes principal loadings to rotated ones.
    """

    derivation: str = ""
    principal_eigensystem: Eigensystem | None = None
    rotation_matrix: Array | None = None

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
        system = self.eigensystem
        n_discarded = min(system.n_samples, system.n_features) - system.n_modes
        return system.discarded(system.n_modes)[0] / n_discarded if n_discarded > 0 else 0.0

    def score_meaning(self) -> str:
        if self.rotation_matrix is None:
            return super().score_meaning()
        return "not normalised: rotated scores of {}, each with its mode's explained variance"

    def require_principal(self, action: str) -> Eigensystem:
        """Return the eigensystem, unless it has been rotated or shrunk."""
        if self.principal_eigensystem is not None:
            raise InputError(f"{action} needs a model before its {self.derivation}: call it on the original")
        return self.eigensystem

    def derived(self, system: Eigensystem, derivation: str, matrix: Array | None = None) -> PCAResult:
        """Return the result with a rotated or shrunk eigensystem."""
        return replace(
            self,
            eigensystem=system,
            derivation=derivation,
            principal_eigensystem=self.eigensystem,
            rotation_matrix=matrix,
        )

    def truncated(self, k: int) -> PCAResult:
        """Return the result with only its first `k` modes."""
        system = self.require_principal("truncate")
        if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= system.n_modes:
            raise InputError(f"cannot truncate to {k!r} modes: give a count from 1 to {system.n_modes}")
        return replace(self, eigensystem=replace(system, vectors=system.vectors[:k].copy()))

    def rotated(self, method: str, power: float) -> PCAResult:
        """Return the result after a varimax or promax rotation."""
        system = self.require_principal("rotate")
        if not isinstance(method, str) or not isinstance(power, Real):
            raise InputError(f"cannot rotate by {method!r} with power={power!r}: give a name and a number")
        k = system.n_modes
        if system.values[k - 1] <= 1e-16 * system.values[0]:
            raise InputError("a mode with no variance cannot be rotated: truncate to fewer modes first")
        matrix = rotation(_scaled_vectors(system), method, power)
        patterns = matrix @ _scaled_vectors(system)
        variances = np.vecdot(patterns, patterns)
        rotated = replace(
            system,
            values=np.append(variances, system.values[k:]),
            errors=np.append(np.full(k, system.errors[:k].max()), system.errors[k:]),
            vectors=patterns / np.sqrt(variances[:, None]),
        )
        return self.derived(rotated, f"{method} rotation", matrix)

    def loadings(self, kind: str) -> xr.DataArray | xr.Dataset:
        """Return the "correlation" or "covariance" of each unweighted anomaly with each scaled score."""
        if not isinstance(kind, str) or kind not in ("correlation", "covariance"):
            raise InputError(f"unknown kind of loading {kind!r}: choose correlation or covariance")
        principal = self.principal
        values = _scaled_vectors(principal.eigensystem)
        if self.rotation_matrix is not None:
            values = np.linalg.solve(self.rotation_matrix.T, values)
        if kind == "correlation":
            divisor = np.sqrt(principal.eigensystem.feature_variance)
        else:
            divisor = principal.preprocessor.multiplier
        values = principal.unmask(values / np.where(divisor > 0, divisor, np.nan))
        loadings = principal.layout.unflatten(
            values, self.mode_coords, name="loadings", keep_units=kind == "covariance"
        )
        return self.with_scaling(loadings, kind)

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


def _scaled_vectors(system: Eigensystem) -> Array:
    """The eigenvectors, each times the square root of its eigenvalue."""
    return np.asarray(system.vectors * np.sqrt(system.values[: system.n_modes, None]))
