"""Kernel PCA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self

import numpy as np

from streampca.errors import InputError
from streampca.graph import RowJob
from streampca.models.fitted import FitResult, Report
from streampca.models.kernel.fit import solve_kernel
from streampca.models.kernel.kernels import KERNELS, Expansion, Kernel
from streampca.models.model import Model, StorageOptions, source_dtype
from streampca.models.options import _is_number, _one_of, _require, checked_count
from streampca.models.whole_rows import WholeRows, WholeRowScores, refuse_iterator
from streampca.readers import Source
from streampca.typing import Array

_TILE = 1 << 19


@dataclass(frozen=True)
class KernelReport(Report):
    """Attributes:
    landmarks: the samples that the model keeps, to compare new ones with.
    approximation_error: the share of the variance in the kernel's space that they do not span.
    """

    landmarks: int = 0
    approximation_error: float = 0.0


class KernelPCA(Model):
    """PCA in the space of a kernel: exact for few samples, and otherwise by Nyström's method.

    Args:
        n_components: the number of modes, which may exceed the number of features.
        kernel: "rbf", "poly", "cosine" or "linear".
        gamma: of "rbf" and "poly". None takes 1 / (2 h**2), where h is the median distance between samples.
        degree, coef0: of "poly", which is `(gamma x.y + coef0)**degree`.
        n_landmarks: how many samples, drawn at random, span the approximation. None takes all of them if
            there are at most 4,000, and otherwise 1,000.
        standardize: True centres each feature and scales it to unit variance before the kernel sees it.
        random_state: the seed of the draw.

    The other options are those of `PCA`.

    Example:
        >>> data = np.random.default_rng(0).normal(size=(300, 2))
        >>> KernelPCA(3).fit_transform(data).shape
        (300, 3)
    """

    _expansion: Expansion | None = None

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
        standardize: bool | Literal["variable"] = False,
        weights: Any = None,
        memory: int | str | None = None,
        random_state: Any = 0,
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
        self.standardize = standardize
        self.weights = weights
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def _checked_kernel(self) -> Kernel:
        gamma, coef0 = self.gamma, self.coef0
        _require(
            "gamma", gamma, gamma is None or (_is_number(gamma) and 0 < gamma < np.inf), "a positive number"
        )
        _require("coef0", coef0, _is_number(coef0) and 0 <= coef0 < np.inf, "a number of at least 0")
        name = _one_of("kernel", "poly" if self.kernel == "polynomial" else self.kernel, KERNELS)
        return Kernel(name, float(gamma or 0), checked_count("degree", self.degree), float(coef0))

    def fit(self, data: Any, y: Any = None, *, storage_options: StorageOptions = None) -> Self:
        """Fit afresh. A fit that fails changes nothing."""
        kernel, modes = self._checked_kernel(), checked_count("n_components", self.n_components)
        landmarks = None if self.n_landmarks is None else checked_count("n_landmarks", self.n_landmarks)
        if landmarks is not None and landmarks < modes:
            raise InputError(f"n_landmarks={landmarks} cannot span {modes} modes: give many times as many")
        refuse_iterator(self, data)
        source, inputs, problem = self._open_first(data, storage_options)
        found = solve_kernel(source, problem, kernel, modes, landmarks, self._resources(source))
        report = KernelReport(
            found.solver,
            found.precision,
            found.passes,
            source.n_features - len(found.preprocessor.columns),
            source.n_samples - int(found.eigensystem.n_samples),
            constant_features=found.constant_features,
            notes=dict(source.notes),
            landmarks=len(found.expansion.landmarks),
            approximation_error=found.missed,
        )
        self._result = FitResult.of(self.get_params(), inputs, found.preprocessor, found.eigensystem, report)
        self._expansion = found.expansion
        return self

    @property
    def _model(self) -> Expansion:
        assert self._fitted and self._expansion is not None
        return self._expansion

    def _contents(self, state: bool) -> dict[str, Any]:
        return {"kernel_expansion": self._expansion}

    def _restore(self, contents: Mapping[str, Any]) -> None:
        super()._restore(contents)
        self._expansion = contents["kernel_expansion"]

    def _score_job(self, source: Source, order: Array | None) -> RowJob:
        executor, width = self._resources(source), max(len(self._model.landmarks), source.n_features)
        rows = min(max(_TILE // width, 64), executor.memory // (128 * executor.cores * width))
        whole = WholeRows.of(self._fitted, order, rows)
        return WholeRowScores((self.n_components_,), source_dtype(source), whole, self._model.scores)

    @property
    def gamma_(self) -> float:
        """`gamma`, as given or as chosen."""
        return self._model.kernel.gamma

    def _no_components(self) -> NoReturn:
        raise AttributeError(
            "KernelPCA has no components, as its modes lie in the kernel's space: use `transform`"
        )

    components = components_ = property(_no_components)
