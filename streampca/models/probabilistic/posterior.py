"""The row maps of a probabilistic model: posterior scores, log-densities and imputation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from streampca.block import Block, Index, positions
from streampca.engine import WholeRowMap
from streampca.errors import infinite_value
from streampca.layout import Layout
from streampca.models.probabilistic.latent import FittedLatentModel, Observed, Posterior, modelled
from streampca.preprocess import BlockPreprocessor, InversePreprocessor, Preprocessor, SampleMetadata
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Inference:
    """A probabilistic model, with what it needs to infer the scores of one data set.

    Attributes
    ----------
    order : ndarray or None
        The model's feature for each column of the data, or None if they are in order.
    max_rows : int
        How many rows to work on at a time.
    """

    model: FittedLatentModel
    preprocessor: Preprocessor
    layout: Layout
    order: Array | None
    samples: SampleMetadata
    max_rows: int

    @cached_property
    def _block_preprocessor(self) -> BlockPreprocessor:
        return modelled(self.preprocessor).for_blocks(self.samples, order=self.order)

    def posteriors(self, block: Block) -> Iterator[tuple[Index, Observed, Posterior]]:
        """Yield the positions in the block, anomalies and posterior of each run of rows."""
        for batch in self._block_preprocessor.iter_rows(block, self.max_rows):
            if (infinite := np.isinf(batch.values)).any():
                feature = modelled(self.preprocessor).columns[infinite.any(axis=0).argmax()]
                raise infinite_value(self.layout.describe(int(feature)))
            observed = Observed.of(batch.anomalies)
            yield batch.rows, observed, self.model.latent.posterior(observed)


@dataclass(frozen=True, eq=False)
class PosteriorScores(WholeRowMap):
    """The row map that gives the posterior means of the scores, along the principal axes."""

    inference: Inference

    def step(self, state: None, block: Block) -> Array:
        result = np.empty((len(block.values), *self.shape), self.dtype)
        for rows, observed, posterior in self.inference.posteriors(block):
            result[rows] = _nan_if_empty(posterior.scores[1:].T @ self.inference.model.rotation, observed)
        return result


@dataclass(frozen=True, eq=False)
class LogDensity(WholeRowMap):
    """The row map that gives the log-density of the values that each sample has, in their own units."""

    inference: Inference

    def step(self, state: None, block: Block) -> Array:
        multiplier = self.inference.preprocessor.multiplier
        per_feature = self.inference.model.latent.log_normalizer + np.log(multiplier[multiplier > 0])
        result = np.empty((len(block.values), 1), self.dtype)
        for rows, observed, posterior in self.inference.posteriors(block):
            result[rows, 0] = _nan_if_empty(posterior.log_density + observed.total(per_feature), observed)
        return result


@dataclass(frozen=True, eq=False)
class Impute(WholeRowMap):
    """The row map that fills the gaps of one variable.

    Its shape is (1, *feature shape), or (2, *feature shape) to add the standard deviations.
    """

    inference: Inference
    variable: int

    @cached_property
    def _inverse(self) -> InversePreprocessor:
        """The map from posterior scores to the variable's expected values."""
        pre, layout = self.inference.preprocessor, self.inference.layout
        patterns = _with_unmodelled(self.inference.model.latent.loadings, pre, 0)
        inverse = pre.inverse(patterns, self.inference.samples, np.float64, layout.n_features)
        return inverse.select(layout.column_slices[self.variable])

    def step(self, state: None, block: Block) -> Array:
        inference = self.inference
        pre, latent, n_features = inference.preprocessor, inference.model.latent, inference.layout.n_features
        segment = inference.layout.column_slices[self.variable]
        columns = segment if inference.order is None else np.argsort(inference.order)[segment]
        result = np.empty((len(block.values), self.shape[0], prod(self.shape[1:])), self.dtype)
        for rows, _, posterior in inference.posteriors(block):
            scores, given = posterior.scores.T, block.values[rows][:, columns]
            gaps = np.isnan(given)
            expected = self._inverse.apply(scores, positions(block.rows)[rows])
            result[rows, 0] = np.where(gaps, expected, given)
            if self.shape[0] == 2:
                deviation = np.sqrt(latent.predictive_variance(posterior))
                deviation = pre.unmask(
                    _with_unmodelled(deviation, pre, np.nan) * pre.inverse_multiplier(), n_features
                )
                result[rows, 1] = np.where(gaps, deviation[:, segment], 0)
        return result


def _nan_if_empty(values: Array, observed: Observed) -> Array:
    """Set the results of the samples that have no values to NaN, in place."""
    if observed.present is not None:
        values[~observed.present.any(axis=1)] = np.nan
    return values


def _with_unmodelled(values: Array, pre: Preprocessor, fill: float) -> Array:
    """Add columns of `fill` for the features that a multiplier of zero keeps out of the model."""
    if (kept := pre.multiplier > 0).all():
        return values
    result = np.full((len(values), len(kept)), fill, np.float64)
    result[:, kept] = values
    return result
