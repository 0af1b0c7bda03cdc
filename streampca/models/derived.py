"""Models made from a fitted one without fitting again: truncated, rotated and shrunk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import xarray as xr

from streampca import inference
from streampca.block import Block
from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.graph import RowJob
from streampca.models.anomalies import Anomalies, SamplePasses
from streampca.models.fitted import FitResult
from streampca.models.jobs import Project
from streampca.models.model import StorageOptions, on_one_result, source_dtype
from streampca.models.scaling import ROTATED, stating
from streampca.models.streaming import Streaming
from streampca.readers import Source
from streampca.rotation import rotation
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Rotated:
    """Principal scores times a (k, k) matrix."""

    principal: RowJob
    matrix: Array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    part_bytes: int
    additive: bool = True

    def step(self, state: Any, block: Block) -> Any:
        return self.principal.step(state, block)

    def finish(self, state: Any) -> Array:
        return np.asarray(self.principal.finish(state) @ self.matrix, self.dtype)


def _loadings(system: Eigensystem) -> Array:
    return np.asarray(system.vectors * np.sqrt(system.values[: system.n_modes, None]))


class Derivable(Streaming):
    """A rotated or shrunk model keeps the sample's own eigensystem in `_sample`."""

    _derivation: str = ""
    _sample: Eigensystem | None = None
    _rotation: Array | None = None

    def _reset(self) -> None:
        super()._reset()
        self._derivation, self._sample, self._rotation = "", None, None

    def _contents(self, state: bool) -> dict[str, Any]:
        if self._sample is None:
            return super()._contents(state)
        return {"derivation": self._derivation, "principal": self._sample, "rotation": self._rotation}

    def _restore(self, contents: Mapping[str, Any]) -> None:
        super()._restore(contents)
        self._derivation = contents["derivation"] or ""
        self._sample, self._rotation = contents["principal"], contents["rotation"]

    @property
    def _principal(self) -> FitResult:
        """The fit as it was before any rotation or shrinkage."""
        fitted = self._fitted
        if self._sample is None:
            return fitted
        if "principal" not in fitted.cache:
            fitted.cache["principal"] = replace(fitted, eigensystem=self._sample, whiten=False)
        principal: FitResult = fitted.cache["principal"]
        return principal

    @property
    def _unrotated(self) -> FitResult:
        """A rotation leaves the distribution that the model stands for as it was; shrinkage does not."""
        return self._fitted if self._rotation is None else self._principal

    def _require_principal(self, action: str) -> Eigensystem:
        if self._sample is not None:
            raise InputError(f"{action} needs a model before its {self._derivation}: call it on the original")
        return self.eigensystem_

    def _passes(self, data: Any, storage_options: StorageOptions) -> SamplePasses | None:
        if data is None:
            return None
        fitted = self._principal
        source, order = fitted.inputs.open(data, storage_options)
        anomalies = Anomalies.of(fitted, order, fitted.samples(source), np.float64)
        return SamplePasses(source, anomalies, fitted, self._resources(source))

    def _derive(self, system: Eigensystem, derivation: str = "", matrix: Array | None = None) -> Self:
        model = self._unfitted_copy()
        model._result = replace(self._fitted, eigensystem=system)
        if derivation:
            model._derivation, model._sample, model._rotation = derivation, self.eigensystem_, matrix
        return model

    @on_one_result
    def truncate(self, k: int) -> Self:
        """A new model of the first `k` modes, which cannot be updated."""
        system = self._require_principal("truncate")
        if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= system.n_modes:
            raise InputError(f"cannot truncate to {k!r} modes: give a count from 1 to {system.n_modes}")
        model = self._derive(replace(system, vectors=system.vectors[:k].copy()))
        model.n_components = int(k)
        return model

    @on_one_result
    def rotate(self, method: str = "varimax", *, power: float = 4) -> Self:
        """A new model whose modes span the same space, rotated by "varimax" or by "promax" with `power`.

        The rotation acts on eigenvectors times root eigenvalues, with Kaiser's normalisation. The new
        components have unit length, and come in descending order of their scores' variance.
        """
        system = self._require_principal("rotate")
        if not isinstance(method, str) or not isinstance(power, Real):
            raise InputError(f"cannot rotate by {method!r} with power={power!r}: give a name and a number")
        k = system.n_modes
        if system.values[k - 1] <= 1e-16 * system.values[0]:
            raise InputError("a mode with no variance cannot be rotated: truncate to fewer modes first")
        matrix = rotation(_loadings(system), method, power)
        patterns = matrix @ _loadings(system)
        variances = np.vecdot(patterns, patterns)
        rotated = replace(
            system,
            values=np.append(variances, system.values[k:]),
            errors=np.append(np.full(k, system.errors[:k].max()), system.errors[k:]),
            vectors=patterns / np.sqrt(variances[:, None]),
        )
        return self._derive(rotated, f"{method} rotation", matrix)

    @on_one_result
    def shrink(self, method: str, data: Any = None, *, storage_options: StorageOptions = None) -> Self:
        """A new model with the same components, and eigenvalues by "ledoit_wolf", "oas" or "spiked".

        Ledoit-Wolf reads the fitted `data` once more.
        """
        system = self._require_principal("shrink")
        if not system.total_variance:
            raise InputError("the data has no variance to shrink: check `dim` and `variables`")
        shrunk = inference.shrink(system, method, self._passes(data, storage_options))
        return self._derive(shrunk, f"{method} shrinkage")

    @on_one_result
    def loadings(self, kind: str = "correlation") -> xr.DataArray | xr.Dataset:
        """The "correlation" or "covariance" of each unweighted anomaly with each unit-variance score."""
        if not isinstance(kind, str) or kind not in ("correlation", "covariance"):
            raise InputError(f"unknown kind of loading {kind!r}: choose correlation or covariance")
        fitted = self._principal
        values = _loadings(fitted.eigensystem)
        if self._rotation is not None:
            values = np.linalg.solve(self._rotation.T, values)
        if kind == "correlation":
            divisor = np.sqrt(fitted.eigensystem.feature_variance)
        else:
            divisor = fitted.preprocessor.multiplier
        values = fitted.unmask(values / np.where(divisor > 0, divisor, np.nan))
        loadings = fitted.layout.unflatten(
            values, {"mode": self._modes}, name="loadings", keep_units=kind == "covariance"
        )
        return stating(loadings, self._scaling(kind))

    def _score_meaning(self) -> str:
        return super()._score_meaning() if self._rotation is None else ROTATED

    @property
    def derivation_(self) -> str:
        """Such as "varimax rotation" or "oas shrinkage"; empty for principal components."""
        return self._derivation

    @property
    def score_correlation_(self) -> Array:
        """(k, k), the identity unless the rotation is oblique."""
        if self._rotation is None:
            return np.eye(self.n_components_)
        return np.linalg.inv(self._rotation @ self._rotation.T)

    def _score_job(self, source: Source, order: Array | None) -> RowJob:
        if self._rotation is None:
            return super()._score_job(source, order)
        principal, dtype = self._principal, source_dtype(source)
        job = Project.of(principal, order, principal.samples(source), dtype)
        spread = np.sqrt(principal.eigensystem.values[: self.n_components_, None])
        scale = np.sqrt(self.explained_variance_) * self._fitted.score_scale
        return Rotated(job, np.linalg.inv(self._rotation) / spread * scale, job.shape, dtype, job.part_bytes)
