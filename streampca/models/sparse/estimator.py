"""Sparse PCA."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from streampca.errors import InputError
from streampca.graph import RowJob
from streampca.models.covariance import fit_covariance
from streampca.models.fitted import FitResult, InputSchema
from streampca.models.jobs import Project, Reconstruct
from streampca.models.linear import LinearModel
from streampca.models.model import StorageOptions, source_dtype
from streampca.models.options import checked_count
from streampca.models.sparse.alternation import Sparsity
from streampca.models.sparse.fit import SparseSolution, solve_sparse, sparsify
from streampca.models.streaming import Streaming
from streampca.readers import Source
from streampca.solvers import Data, Problem, Solution, Stream, Window
from streampca.typing import Array


def _for_each_mode(name: str, value: Any, modes: int, kinds: str, least: int) -> Array:
    values = np.asarray(value, object)
    values = np.array(values.tolist()) if all(isinstance(each, Real) for each in values.flat) else values
    valid = values.dtype.kind in kinds and values.shape in ((), (modes,))
    if not valid or not (np.isfinite(values) & (values >= least)).all():
        wanted = "number" if "f" in kinds else "count"
        raise InputError(
            f"{name}={value!r} is not valid: give a {wanted} of at least {least}, "
            f"or one for each of the {modes} modes"
        )
    return np.broadcast_to(values, modes)


class SparsePCA(Streaming, LinearModel):
    """Modes in which most features have no loading (Zou, Hastie and Tibshirani).

    `explained_variance_` is adjusted: what each mode's scores add to those of the modes before it.

    Args:
        n_components: the number of modes.
        penalty: the lasso's weight, for all modes or for each, as elasticnet's `para` on a covariance matrix.
        n_nonzero: instead, the number of features that all modes, or each, may load on.
        ridge: the weight of the loadings' squares. None takes 1e-6, or for fewer samples than features
            infinity, which is soft thresholding.
        tol: the error aimed at in each loading.
        max_iter: the steps that the alternation may take. They read no data.

    The other options are those of `PCA`.

    Example:
        >>> data = np.random.default_rng(0).normal(size=(1000, 6)) * [5, 4, 3, 1, 1, 1]
        >>> np.count_nonzero(SparsePCA(2, n_nonzero=[3, 1]).fit(data).components_, axis=1).tolist()
        [3, 1]
    """

    half_life = window = None
    _steps: int = 0

    def __init__(
        self,
        n_components: int | None = None,
        penalty: float | Sequence[float] | None = None,
        n_nonzero: int | Sequence[int] | None = None,
        *,
        ridge: float | None = None,
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        center: bool = True,
        standardize: bool | Literal["variable"] = False,
        weights: Any = None,
        climatology: str | None = None,
        detrend: int = 0,
        missing: str = "raise",
        ddof: float = 1,
        tol: float = 1e-6,
        max_iter: int = 20_000,
        memory: int | str | None = None,
        random_state: Any = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.penalty = penalty
        self.n_nonzero = n_nonzero
        self.ridge = ridge
        self.dim = dim
        self.variables = variables
        self.center = center
        self.standardize = standardize
        self.weights = weights
        self.climatology = climatology
        self.detrend = detrend
        self.missing = missing
        self.ddof = ddof
        self.tol = tol
        self.max_iter = max_iter
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def _sparsity(self) -> Sparsity:
        modes, ridge = checked_count("n_components", self.n_components), self.ridge
        if (self.penalty is None) == (self.n_nonzero is None):
            raise InputError("say how sparse the modes are to be: give either `penalty` or `n_nonzero`")
        if ridge is not None and not (isinstance(ridge, Real) and ridge > 0):
            raise InputError(f"ridge={ridge!r} is not valid: give a positive number, inf or None")
        if counted := self.penalty is None:
            amounts = _for_each_mode("n_nonzero", self.n_nonzero, modes, "i", 1)
        else:
            amounts = _for_each_mode("penalty", self.penalty, modes, "iuf", 0)
        return Sparsity(amounts, counted, ridge, self.tol, checked_count("max_iter", self.max_iter))

    def _new_stream(self, problem: Problem) -> Stream | Window:
        self._sparsity()  # refuses bad options before any data is read
        return super()._new_stream(problem)

    def _describe(
        self, inputs: InputSchema, solution: Solution, offered: int, notes: Mapping[str, int]
    ) -> FitResult:
        if not isinstance(solution, SparseSolution):
            solution = sparsify(solution, self._sparsity(), self._resources())
        self._steps = solution.steps
        return super()._describe(inputs, solution, offered, notes)

    def _contents(self, state: bool) -> dict[str, Any]:
        return super()._contents(state) | {"n_iterations": self._steps}

    def _restore(self, contents: Mapping[str, Any]) -> None:
        super()._restore(contents)
        self._steps = contents["n_iterations"]

    def fit(
        self, data: Any, y: Any = None, *, sample_weight: Any = None, storage_options: StorageOptions = None
    ) -> Self:
        """Fit afresh. `sample_weight` counts repeats of each sample. A fit that fails changes nothing."""
        sparsity, fresh = self._sparsity(), self._unfitted_copy()
        if isinstance(data, Iterator):
            fresh._fit_batches(data, sample_weight, storage_options)
        else:
            source, inputs, problem = self._open_first(data, storage_options)
            rows = Data(source, inputs.time_settings.samples(source, sample_weight))
            state = fresh._new_state(Stream(problem), inputs, weighted=sample_weight is not None)
            solver = partial(solve_sparse, problem=problem, sparsity=sparsity)
            fresh._fit_with(solver, state, rows, self._resources(source))
        self._become(fresh)
        return self

    def fit_covariance(self, matrix: Any, n_samples: float) -> Self:
        """Fit from a covariance or correlation matrix of `n_samples` samples. The mean is taken as zero."""
        self._sparsity()
        fresh = self._unfitted_copy()
        fresh._result = fit_covariance(self, matrix, n_samples)
        self._become(fresh)
        return self

    def _score_job(self, source: Source, order: Array | None) -> RowJob:
        job = Project.of(self._fitted, order, self._fitted.samples(source), source_dtype(source))
        # A gap stays at its mean: least squares over the other features needs orthonormal modes.
        return replace(job, vectors=np.broadcast_to(0.0, job.vectors.shape))

    def _reconstruction_jobs(self, source: Source, modes: Array) -> list[Reconstruct]:
        """The smallest anomalies that have these scores."""
        vectors = self.eigensystem_.vectors[modes]
        patterns = np.linalg.pinv(vectors @ vectors.T, hermitian=True) @ vectors
        fitted = replace(self._fitted, eigensystem=replace(self.eigensystem_, vectors=patterns))
        return Reconstruct.each(fitted, np.arange(len(modes)), fitted.samples(source), source_dtype(source))

    @property
    def n_nonzero_(self) -> Array:
        return np.asarray(np.count_nonzero(self.eigensystem_.vectors, axis=1))

    @property
    def n_iter_(self) -> int:
        assert self._fitted  # a stream is solved only when it is asked
        return self._steps
