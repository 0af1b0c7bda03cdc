"""Principal component analysis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from streampca.errors import InputError
from streampca.graph import Executor
from streampca.models.covariance import fit_covariance
from streampca.models.decisions import Deciding
from streampca.models.fitted import InputSchema
from streampca.models.growing import Growing
from streampca.models.linear import LinearModel
from streampca.models.model import Location, StorageOptions, on_one_result
from streampca.models.unshared import naming_unshared_samples
from streampca.readers import Source
from streampca.readers.subset import check_selection
from streampca.solvers import Data, Plan, Problem, Window, first_plan, solve
from streampca.solvers.spectrum import check_before_reading
from streampca.typing import Array


class PCA(Deciding, Growing, LinearModel):
    """Principal component analysis, exact to `tol` and inside `memory`, of data of any size.

    Args:
        n_components: a count, a fraction of the variance, or a rule's name. None keeps every mode.
        dim: the sample dimension or dimensions. None takes the time axis, or else the first.
        variables: the variables or table columns to analyse.
        center: remove each feature's mean.
        standardize: True scales each feature to unit variance; "variable" gives each variable an equal share.
        weights: "coslat", "area", or an array that multiplies the anomalies.
        climatology: remove the mean of each "month", "dayofyear", "hour" and so on.
        detrend: the degree of the polynomial in time to remove.
        missing: what to do about scattered gaps: "raise", "drop_features", "drop_samples" or "mean".
        whiten: scale the scores to unit variance.
        ddof: variances are divided by the number of samples less this.
        half_life, window: forget old samples, gradually or at once; in samples, or a duration such as "30D".
        solver: "auto", "covariance", "gram", "tsqr", "randomized" or "incremental".
        tol: the relative error allowed in each eigenvalue.
        memory: what the process may grow by, such as "2GB". None takes a quarter of the machine's.
        random_state: the seed of the randomized solver.
        progress: show a progress bar. None shows it on a terminal.

    Example:
        >>> data = np.random.default_rng(0).normal(size=(1000, 5)) * [5, 2, 1, 1, 1]
        >>> pca = PCA(n_components=2).fit(data)
        >>> pca.transform(data).shape
        (1000, 2)
    """

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        center: bool = True,
        standardize: bool | Literal["variable"] = False,
        weights: Any = None,
        climatology: str | None = None,
        detrend: int = 0,
        missing: str = "raise",
        whiten: bool = False,
        ddof: float = 1,
        half_life: Any = None,
        window: Any = None,
        solver: str = "auto",
        tol: float = 1e-6,
        memory: int | str | None = None,
        random_state: Any = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.dim = dim
        self.variables = variables
        self.center = center
        self.standardize = standardize
        self.weights = weights
        self.climatology = climatology
        self.detrend = detrend
        self.missing = missing
        self.whiten = whiten
        self.ddof = ddof
        self.half_life = half_life
        self.window = window
        self.solver = solver
        self.tol = tol
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def fit(
        self,
        data: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        checkpoint: Location | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Fit afresh. A fit that fails changes nothing.

        Args:
            sample_weight: how many times each sample occurs.
            checkpoint: a folder, or its URL, from which the same call resumes. Success removes it.
        """
        if checkpoint is not None and (isinstance(data, Iterator) or self.window is not None):
            raise InputError("a fit of an iterator, or with `window`, cannot resume: leave out `checkpoint`")
        fresh = self._unfitted_copy()
        if isinstance(data, Iterator):
            fresh._fit_batches(data, sample_weight, storage_options)
        else:
            source, inputs, problem = self._open_first(data, storage_options)
            if source.labels is not None:
                check_selection(source, samples=True)
            budget: Any = nullcontext(executor := self._resources(source))
            if checkpoint is not None:
                from streampca.solvers.checkpoint import checkpointing

                options = problem, inputs.time_settings.samples(source, sample_weight), self.half_life
                budget = checkpointing(checkpoint, storage_options, source, options, executor)
            with budget as executor, naming_unshared_samples(source, executor):
                fresh._fit_source(source, inputs, problem, sample_weight, executor)
        self._become(fresh)
        return self

    def _fit_source(
        self, source: Source, inputs: InputSchema, problem: Problem, weights: Any, executor: Executor
    ) -> None:
        if problem.n_components == "cv":
            self._fit_source(source, inputs, replace(problem, n_components=1), weights, executor)
            count, passes = self._cross_validate(source, weights)
            self._fit_source(source, inputs, replace(problem, n_components=count), weights, executor)
            report = replace(self.report_, passes=passes + self.report_.passes)
            self._result = replace(self._fitted, report=report)
            return
        stream = self._new_stream(problem)
        data = Data(source, inputs.time_settings.samples(source, weights))
        if isinstance(stream, Window):
            self._add_whole(self._new_state(stream, inputs), source, None, weights)
            self._check_stream_fit()
            return
        samples, stream.now = stream.aged(data)
        state = self._new_state(stream, inputs, weighted=weights is not None)
        self._fit_with(partial(solve, problem=problem), state, Data(source, samples), executor)

    def fit_covariance(self, matrix: Any, n_samples: float) -> Self:
        """Fit from a covariance or correlation matrix of `n_samples` samples. The mean is taken as zero."""
        fresh = self._unfitted_copy()
        fresh._result = fit_covariance(self, matrix, n_samples)
        self._become(fresh)
        return self

    def plan(self, data: Any, *, storage_options: StorageOptions = None) -> Plan:
        """The solver, passes, memory and scratch space that `fit` would start with. No values are read."""
        source, inputs, problem = self._open_first(data, storage_options)
        check_before_reading(Data(source, inputs.time_settings.samples(source)), problem)
        return first_plan(source, problem, self._resources(source))

    @property
    @on_one_result
    def singular_values_(self) -> Array:
        system = self.eigensystem_
        return np.asarray(np.sqrt(self.explained_variance_ * max(system.n_samples - system.ddof, 0)))

    @property
    def noise_variance_(self) -> float:
        """The mean of the discarded eigenvalues, of which there are min(samples, features) in all."""
        system = self.eigensystem_
        rest = min(system.n_samples, system.n_features) - system.n_modes
        return system.discarded(system.n_modes)[0] / rest if rest > 0 else 0.0

    def _with_flat_tail(self, values: Array, tail: float) -> Array:
        vectors = self._unrotated.eigensystem.vectors
        size = self.n_features_in_
        if 16 * size**2 > self._resources().memory:
            raise InputError(f"a matrix of {size} by {size} features does not fit the budget: raise `memory`")
        matrix = (vectors.T * (values - tail)) @ vectors
        matrix[np.diag_indices_from(matrix)] += tail
        return self._fitted.unmask(self._fitted.unmask(matrix).T)

    @on_one_result
    def get_covariance(self) -> Array:
        """The preprocessed features' covariance: the kept modes, and `noise_variance_` elsewhere."""
        values = self._unrotated.eigensystem.values[: self.n_components_]
        return self._with_flat_tail(values, self.noise_variance_)

    @on_one_result
    def get_precision(self) -> Array:
        """The inverse of `get_covariance()`."""
        system, noise = self._unrotated.eigensystem, self.noise_variance_
        values = system.values[: system.n_modes]
        if not values.all() or (not noise and system.n_modes < system.n_features):
            raise InputError("the model's covariance is singular: keep fewer modes than the rank of the data")
        return self._with_flat_tail(1 / values, 1 / noise if noise else 0.0)
