"""What a probabilistic model does to each block of whole rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from streampca.block import Block
from streampca.errors import infinite_value
from streampca.graph.rowmap import WholeRowJob
from streampca.layout import Layout
from streampca.models.probabilistic.fit import Generative, modelled
from streampca.models.probabilistic.latent import Observed, Posterior
from streampca.preprocess import Preprocessor, SampleMetadata
from streampca.solvers.batches import reorder
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class Inference:
    """Attributes:
    order: the model's feature for each column of the data; None where they are in order.
    rows: how many to work on at a time.
    """

    model: Generative
    preprocessor: Preprocessor
    layout: Layout
    order: Array | None
    samples: SampleMetadata
    rows: int

    def split_rows(self, block: Block) -> Iterator[tuple[slice, Block, Observed, Posterior]]:
        """Each run of rows: its place in the block, its values in the model's order, and its posterior."""
        pre, done = modelled(self.preprocessor), 0
        for tile in block.split_rows(self.rows * block.values.shape[1]):
            tile = reorder(tile, self.order)
            values = tile.values
            if len(pre.columns) < values.shape[1]:
                values = values.take(pre.columns, axis=1, mode="wrap")
            if (infinite := np.isinf(values)).any():
                raise infinite_value(self.layout.describe(int(pre.columns[infinite.any(axis=0).argmax()])))
            observed = Observed.of(pre.forward(values, self.samples.take(tile.rows)))
            yield (
                slice(done, done := done + len(values)),
                tile,
                observed,
                self.model.latent.posterior(observed),
            )


@dataclass(frozen=True, eq=False)
class _Job(WholeRowJob):
    inference: Inference

    def step(self, state: None, block: Block) -> Array:
        result = np.empty((len(block.values), prod(self.shape)), self.dtype)
        for part, tile, observed, posterior in self.inference.split_rows(block):
            result[part] = self.of_tile(tile, observed, posterior)
        return result

    def of_tile(self, tile: Block, observed: Observed, posterior: Posterior) -> Array:
        raise NotImplementedError


def _unless_empty(values: Array, observed: Observed) -> Array:
    if observed.present is not None:
        values[~observed.present.any(axis=1)] = np.nan
    return values


class PosteriorScores(_Job):
    def of_tile(self, tile: Block, observed: Observed, posterior: Posterior) -> Array:
        return _unless_empty(posterior.scores[1:].T @ self.inference.model.rotation, observed)


class LogDensity(_Job):
    def of_tile(self, tile: Block, observed: Observed, posterior: Posterior) -> Array:
        multiplier = self.inference.preprocessor.multiplier
        each = self.inference.model.latent.log_peak + np.log(multiplier[multiplier > 0])
        return _unless_empty(posterior.log_density + observed.total(each), observed)[:, None]


@dataclass(frozen=True, eq=False)
class Impute(_Job):
    """(1 or 2, *feature shape): one variable with its gaps filled, and then the standard deviations."""

    variable: int

    def of_tile(self, tile: Block, observed: Observed, posterior: Posterior) -> Array:
        pre, layout, latent = self.inference.preprocessor, self.inference.layout, self.inference.model.latent
        kept, segment = pre.multiplier > 0, layout.segments[self.variable]

        def widened(values: Array, fill: float) -> Array:
            if kept.all():
                return values
            wide = np.full((len(values), len(kept)), fill)
            wide[:, kept] = values
            return wide

        predicted, given = posterior.scores.T @ latent.loadings, tile.values[:, segment]
        gaps = np.isnan(given)
        expected = pre.backward(widened(predicted, 0), self.inference.samples.take(tile.rows))
        filled = np.where(gaps, pre.unmask(expected, layout.n_features)[:, segment], given)
        if self.shape[0] == 1:
            return filled
        deviation = widened(np.sqrt(latent.variance(posterior, predicted)), np.nan) * pre.divisor()
        return np.hstack([filled, np.where(gaps, pre.unmask(deviation, layout.n_features)[:, segment], 0)])
