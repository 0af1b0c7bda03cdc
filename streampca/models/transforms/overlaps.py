"""The reconstruction of samples from the scores of the windows that they lie in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from streampca.block import Block
from streampca.engine import WholeRowMap
from streampca.models.lags.lagging import lagged_source, too_short
from streampca.models.result import FitResult
from streampca.models.transforms.mapper import RowMapper
from streampca.preprocess import InversePreprocessor
from streampca.preprocess.preprocessor import sub_blocks
from streampca.typing import Array

_SUB_BLOCK_VALUES = 1 << 18


@dataclass(frozen=True, eq=False)
class AverageOverlaps(WholeRowMap):
    """The row map from the (lags, k) scores of a sample's windows to the mean of what they give for it."""

    inverse: InversePreprocessor
    n_lags: int

    def step(self, state: None, block: Block) -> Array:
        out = np.empty((len(block.values), prod(self.shape)), self.dtype)
        for part, some in sub_blocks(block, max(1, _SUB_BLOCK_VALUES // block.values.shape[1])):
            scores = some.values.reshape(len(some.values), self.n_lags, -1)
            known = ~np.isnan(scores).any(axis=2, keepdims=True)
            count = known.sum(axis=1, keepdims=True)
            # Each window also gives its mean, as if that had a score of 1.
            factors = np.concatenate([np.where(known, scores, 0), known], axis=2)
            factors = factors / np.where(count, count, np.nan)
            self.inverse.apply(factors.reshape(len(scores), -1), some.rows, out[part])
        return out


def overlap_maps(result: FitResult, modes: Array, rows: RowMapper) -> tuple[RowMapper, list[AverageOverlaps]]:
    """Return a view that gives each sample the scores of its windows, and a row map for each variable."""
    lagging, plain, source = result.lagging, result.unlagged, rows.source
    assert lagging is not None
    if not (steps := rows.steps(result)).has_dim:
        raise too_short(lagging.lags)
    known = [np.roll(lagging.windows(steps, lag), -lag, steps.axis) for lag in lagging.lags]
    view = lagged_source(source, steps.dim, [-lag for lag in lagging.lags], np.stack(known, axis=-1))

    system, places = result.eigensystem, lagging.places()
    means = result.preprocessor.mean[places] - (0 if lagging.subtracts else plain.preprocessor.mean)
    patterns = np.empty((len(places), len(modes) + 1, places.shape[1]), rows.dtype)
    for number, mode in enumerate(modes):
        patterns[:, number] = system.vectors[mode, places] * (
            system.values[mode] ** 0.5 if result.whiten else 1
        )
    patterns[:, -1] = means * plain.preprocessor.multiplier
    layout, patterns = plain.layout, patterns.reshape(-1, places.shape[1])
    inverse = plain.preprocessor.inverse(patterns, plain.samples(source), rows.dtype, layout.n_features)
    return replace(rows, source=view), [
        AverageOverlaps(grid.shape, rows.dtype, inverse.select(segment), len(places))
        for segment, grid in zip(layout.column_slices, layout.grids, strict=True)
    ]
