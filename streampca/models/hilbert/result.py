"""The result of Hilbert PCA, and the models that are derived from it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.models.complex_modes import ComplexResult
from streampca.models.options import checked_count, is_number, one_of, require
from streampca.models.result import refuse_derived
from streampca.stats.rotation import rotate_modes
from streampca.typing import Array


@dataclass(frozen=True)
class HilbertSettings:
    """Whether the modes are of `complex_data`, or else of a `padded` signal; and their `rotation`."""

    complex_data: bool
    padded: bool
    rotation: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class HilbertResult(ComplexResult):
    """Complex principal components, or rotated ones."""

    settings: HilbertSettings

    @property
    def paired(self) -> bool:
        return self.settings.complex_data

    @property
    def derivation(self) -> str:
        return self.settings.rotation and f"{self.settings.rotation} rotation"

    @property
    def duals(self) -> Array:
        vectors = self.eigensystem.vectors
        return np.linalg.solve(vectors @ vectors.conj().T, vectors) if self.derivation else vectors

    def score_meaning(self) -> str:
        signal = "{}" if self.paired else "the analytic signal of {}"
        return f"not normalised: least-squares coefficients of {signal} on components of unit length"

    def _principal(self, action: str) -> Eigensystem:
        refuse_derived(self.derivation, action)
        return self.eigensystem

    def truncated(self, k: int) -> HilbertResult:
        """Return the result with only its first `k` modes."""
        system = self._principal("truncate")
        require("k", k, checked_count("k", k) <= self.n_modes, f"a count from 1 to {self.n_modes}")
        return replace(self, eigensystem=replace(system, vectors=system.vectors[:k].copy()))

    def rotated(self, method: str, power: float) -> HilbertResult:
        """Return the result after a varimax or promax rotation."""
        system = self._principal("rotate")
        require("power", power, is_number(power), "a number")
        system = rotate_modes(system, one_of("method", method, ("varimax", "promax")), power)[0]
        return replace(self, eigensystem=system, settings=replace(self.settings, rotation=method))
