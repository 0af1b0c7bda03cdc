"""Probabilistic PCA."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.graph import RowJob
from streampca.layout.samples import series_like
from streampca.models.jobs import Reconstruct
from streampca.models.linear import Density, LinearModel
from streampca.models.model import Location, StorageOptions, source_dtype
from streampca.models.options import _one_of, _seed, checked_count
from streampca.models.pca import PCA
from streampca.models.probabilistic.fit import Generative, ProbabilisticFit, closed_form
from streampca.models.probabilistic.latent import row_bytes, tile_rows
from streampca.models.probabilistic.posterior import Impute, Inference, LogDensity, PosteriorScores
from streampca.preprocess import GapsFound
from streampca.readers import Source, read
from streampca.solvers import Data, MaskChanged
from streampca.solvers.costs import enough_memory
from streampca.typing import Array


class ProbabilisticPCA(LinearModel, Density):
    """PCA as a Gaussian model (Tipping and Bishop), which fits data with gaps and fills them.

    Args:
        n_components: the number of modes. Complete data also takes a fraction or a rule, as `PCA` does.
        prior: where there are gaps, put a Gaussian prior on the loadings. False maximises the likelihood.
        algorithm: "auto" takes the closed form for complete data; "em" always iterates.
        tol: the relative error of the closed form's eigenvalues, and the gain in log-likelihood for each
            parameter at which EM stops.
        max_iter: the passes that EM may take.

    The other options are those of `PCA`.

    Example:
        >>> random = np.random.default_rng(0)
        >>> data = random.normal(size=(500, 2)) @ random.normal(size=(2, 8)) + random.normal(0, 0.1, (500, 8))
        >>> data[random.random(data.shape) < 0.2] = np.nan
        >>> bool(np.isnan(ProbabilisticPCA(2).fit(data).impute(data)).any())
        False
    """

    _generative: Generative | None = None

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        prior: bool = True,
        algorithm: str = "auto",
        dim: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        standardize: bool | Literal["variable"] = False,
        weights: Any = None,
        climatology: str | None = None,
        detrend: int = 0,
        ddof: float = 1,
        tol: float = 1e-6,
        max_iter: int = 1000,
        memory: int | str | None = None,
        random_state: Any = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.prior = prior
        self.algorithm = algorithm
        self.dim = dim
        self.variables = variables
        self.standardize = standardize
        self.weights = weights
        self.climatology = climatology
        self.detrend = detrend
        self.ddof = ddof
        self.tol = tol
        self.max_iter = max_iter
        self.memory = memory
        self.random_state = random_state
        self.progress = progress

    def fit(
        self, data: Any, y: Any = None, *, sample_weight: Any = None, storage_options: StorageOptions = None
    ) -> Self:
        """Fit afresh. `sample_weight` counts repeats of each sample. A fit that fails changes nothing."""
        if self.n_components is None or self.n_components == "cv":
            raise InputError(f"n_components={self.n_components!r} is not valid here: give a number of modes")
        prior = _one_of("prior", self.prior, (True, False))
        iterate = _one_of("algorithm", self.algorithm, ("auto", "em")) == "em"
        limit = checked_count("max_iter", self.max_iter)
        if isinstance(data, Iterator):
            return self._fit_once(data, sample_weight, iterate)
        source, inputs, problem = self._open_first(data, storage_options)
        samples = inputs.time_settings.samples(source, sample_weight)
        fit = ProbabilisticFit(Data(source, samples), problem, self._resources(source), prior, limit)
        solution, generative = fit.run(always_iterate=iterate)
        self._result = self._describe(inputs, solution, source.n_samples, source.notes)
        self._generative = generative
        return self

    def _fit_once(self, batches: Iterator[Any], sample_weight: Any, iterate: bool) -> Self:
        refusal = InputError("gaps need EM, which cannot read an iterator again: give files or an array")
        if iterate:
            raise refusal
        shared = {name: value for name, value in self.get_params().items() if name in PCA().get_params()}
        try:
            fitted = PCA(**shared).fit(batches, sample_weight=sample_weight)._fitted
        except InputError as error:
            if isinstance(error.__context__, GapsFound | MaskChanged):
                raise refusal from None
            raise
        self._result, self._generative = fitted, closed_form(fitted.eigensystem, fitted.preprocessor)
        return self

    @property
    def _model(self) -> Generative:
        assert self._fitted and self._generative is not None
        return self._generative

    def _contents(self, state: bool) -> dict[str, Any]:
        return {"latent_model": self._generative}

    def _restore(self, contents: Mapping[str, Any]) -> None:
        super()._restore(contents)
        self._generative = contents["latent_model"]

    def _inference(self, source: Source, order: Array | None) -> Inference:
        fitted, executor = self._fitted, self._resources()
        shape = source.n_features, self.n_components_
        room = executor.memory // (8 * executor.cores * row_bytes(*shape))
        rows = max(1, min(tile_rows(*shape), room))
        return Inference(self._model, fitted.preprocessor, fitted.layout, order, fitted.samples(source), rows)

    def _score_job(self, source: Source, order: Array | None) -> RowJob:
        return PosteriorScores((self.n_components_,), source_dtype(source), self._inference(source, order))

    def _loadings(self) -> Array:
        """(k, p) along the principal axes."""
        lengths = np.sqrt(np.maximum(self.explained_variance_ - self.noise_variance_, 0))
        return np.asarray(self.eigensystem_.vectors * lengths[:, None])

    def _reconstruction_jobs(self, source: Source, modes: Array) -> list[Reconstruct]:
        fitted = replace(self._fitted, eigensystem=replace(self.eigensystem_, vectors=self._loadings()))
        return Reconstruct.each(fitted, modes, fitted.samples(source), source_dtype(source))

    def impute(
        self,
        data: Any,
        *,
        return_std: bool = False,
        out: Location | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """The data with each gap at its expected value. Values that are present, and land, stay as they are.

        Paths and lazy data give a lazy result. With `out`, it is written there instead, in bounded memory.

        Args:
            return_std: also return each value's standard deviation, which is 0 where it was present.
                In `out` it is the variable `<name>_std`.
        """
        layout = self._fitted.layout
        source, order = self._fitted.inputs.open(data, storage_options)
        inference, layers = self._inference(source, order), 2 if return_std else 1
        jobs = [
            Impute((layers, *grid.shape), source_dtype(source), inference, number)
            for number, grid in enumerate(layout.grids)
        ]
        results = self._map_layers(source, jobs, "impute", out, as_kind=out is None)
        if out is None:
            return tuple(results) if return_std else results[0]
        result = _with_deviations(layout.feature_names(), *results) if return_std else results[0]
        self._write(result, source, jobs[0], out, overwrite, storage_options)
        return None

    def score_samples(self, data: Any, *, storage_options: StorageOptions = None) -> Any:
        """The log-density of the values that each sample has, in their own units. NaN if it has none."""
        source, order = self._fitted.inputs.open(data, storage_options)
        job = LogDensity((1,), np.dtype(np.float64), self._inference(source, order))
        values = self._map(source, job, "score", None)[..., 0]
        return series_like(source, values, "log_likelihood")

    def sample(self, n_samples: int = 1, *, random_state: Any = None) -> Any:
        """New samples from the model, with the fitted features' labels, and no seasonal cycle or trend."""
        fitted, count = self._fitted, checked_count("n_samples", n_samples)
        pre, layout = fitted.preprocessor, fitted.layout
        if (needed := 24 * count * layout.n_features) > self._resources().memory:
            raise InputError(
                f"{count} samples do not fit the budget: draw fewer at a time, "
                f"or set memory={enough_memory(needed)}"
            )
        random = np.random.default_rng(_seed(random_state))
        scores = random.standard_normal((count, self.n_components_))
        values = random.normal(0, np.sqrt(self.noise_variance_), (count, len(pre.columns)))
        values += scores @ self._loadings()
        values *= pre.divisor()
        values += pre.mean
        rows = read(scores)
        rows = replace(rows, kind=layout.kind) if layout.labelled else rows
        return layout.fields_like(rows, layout.split(fitted.unmask(values)))

    @property
    def loadings_(self) -> Array:
        """(k, features). The covariance is their cross-product, plus `noise_variance_` on the diagonal."""
        return self._fitted.unmask(self._loadings())

    @property
    def noise_variance_(self) -> float:
        return self._model.latent.noise

    @property
    def log_likelihoods_(self) -> Array:
        """After each step of EM. Under the prior, a lower bound on the log-evidence, less a constant."""
        return self._model.history.copy()

    @property
    def n_iter_(self) -> int:
        """The steps of EM that were kept; 1 for the closed form."""
        return max(1, len(self._model.history))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _with_deviations(columns: Array | None, filled: Any, deviations: Any) -> Any:
    """Each variable, or each of a table's columns, beside its `<name>_std`."""
    names = [*map(str, filled)] if isinstance(filled, xr.Dataset) else [] if columns is None else [*columns]
    if taken := {f"{name}_std" for name in names}.intersection(names):
        raise InputError(f"the data already has {min(taken)}: rename it, or leave it out of the fit")
    if columns is not None and isinstance(filled, xr.DataArray):
        dim = filled.dims[-1]
        return xr.concat([filled, deviations.assign_coords({dim: columns + "_std"})], dim)
    result, extra = (
        each.to_dataset() if isinstance(each, xr.DataArray) else each for each in (filled, deviations)
    )
    for name, field in extra.data_vars.items():
        attrs = {key: value for key, value in field.attrs.items() if key in ("units", "grid_mapping")}
        result[f"{name}_std"] = field.drop_attrs(deep=False).assign_attrs(attrs)
    return result
