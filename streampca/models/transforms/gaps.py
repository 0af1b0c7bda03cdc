"""Scoring samples that have gaps: the option `missing="project"`, its least squares, and its counts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from streampca.block import Block
from streampca.eigensystem import Eigensystem
from streampca.engine import RowMap
from streampca.errors import InputError
from streampca.layout.labels import ResultArray
from streampca.models.result import FitResult
from streampca.typing import Array

Result = TypeVar("Result", bound=FitResult)

PROJECT = "project"
N_GAPS = "n_gaps"  # the label that counts each sample's gaps
GAP_COUNT_ATTRS = {"long_name": "number of the model's features that the sample lacks"}
_SINGULAR = 1e-9
# Scores are determined if the values present hold this share of every combination of the modes, and if
# no score's standard error can pass so many of its mode's standard deviations.
_LEAST_SHARE, _LARGEST_ERROR = 1e-3, 2


class GappySample(InputError):
    """A sample has gaps that the model does not allow. The arguments are the sample, and what is wrong."""

    def __str__(self) -> str:
        return "sample {} {}".format(*self.args)


def with_missing(result: Result, missing: str | None) -> Result:
    """Return the result with the treatment of gaps that a call asks for. None keeps the model's own."""
    if missing is None:
        return result
    if not isinstance(missing, str) or missing != PROJECT:
        raise InputError(f"missing={missing!r} is not known here: use 'project', or None for the model's own")
    if PROJECT not in result.cache:
        result.cache[PROJECT] = replace(result, missing=PROJECT)
    projecting: Result = result.cache[PROJECT]
    return projecting


def gap_gram(vectors: Array, gaps: Array, features: Array | None = None) -> Array:
    """Return the (rows, k, k) products ``vectors @ vectors.T`` over the features that each row lacks.

    `features` is the column of `vectors` for each column of `gaps`, if they differ.
    """
    gappy = np.flatnonzero(gaps.any(axis=0))
    vectors = vectors[:, gappy if features is None else features[gappy]]
    indicator = gaps[:, gappy].astype(np.float64)
    return np.stack([indicator @ (vectors * vector).T for vector in vectors], axis=1)


def residual_ratios(system: Eigensystem) -> Array:
    """Return the most variance that a direction outside the modes has, as a share of each mode's."""
    k, values = system.n_modes, system.values
    largest = values[k] if len(values) > k else min(values.min(initial=np.inf), system.discarded(k)[0])
    return np.divide(largest, values[:k], out=np.zeros(k), where=values[:k] > 0)


def least_squares(products: Array, lacking: Array, ratios: Array | None) -> Array:
    """Solve each row's normal equations over the features that it has, by a pseudo-inverse.

    `products` are the scores with each gap at no anomaly, and `lacking` is the `gap_gram`. Given the
    `residual_ratios`, a row whose scores are not determined gets NaN.
    """
    shares, axes = np.linalg.eigh(np.eye(products.shape[1]) - lacking)
    inverse = np.divide(1, shares, out=np.zeros_like(shares), where=shares > _SINGULAR)
    scores: Array = np.einsum("nij,nj->ni", axes, np.einsum("nij,ni->nj", axes, products) * inverse)
    if ratios is not None:
        # With G the normal matrix, the errors' covariance is at most (G⁻¹ - I) times the residual variance.
        errors = (np.einsum("nij,nj->ni", axes**2, inverse) - 1) * ratios
        scores[(shares[:, 0] < _LEAST_SHARE) | (errors > _LARGEST_ERROR**2).any(axis=1)] = np.nan
    return scores


@dataclass(frozen=True, eq=False)
class CountingGaps:
    """The row map that gives the scores of a projection, and after them each sample's number of gaps."""

    scores: RowMap
    additive = True
    dtype = np.dtype(np.float64)  # float32 could not hold every count

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.scores.shape[0] + 1,)

    @property
    def part_bytes(self) -> int:
        return self.scores.part_bytes

    def step(self, state: Any, block: Block) -> Any:
        return self.scores.step(state, block)

    def finish(self, state: Any) -> Array:
        return np.column_stack([self.scores.finish(state), state.gap_counts])

    def split(self, values: ResultArray) -> tuple[ResultArray, ResultArray]:
        """Return the scores and the counts in this map's output."""
        return values[..., :-1].astype(self.scores.dtype), values[..., -1].astype(np.int64)


def with_gap_counts(scores: Any, counts: ResultArray | None) -> Any:
    """Give labelled scores the counts, as a coordinate or a column. A bare array has no place for them."""
    if counts is None:
        return scores
    if isinstance(scores, pd.DataFrame):
        return scores.assign(**{N_GAPS: counts})
    if not isinstance(scores, xr.DataArray):
        return scores
    if N_GAPS in scores.coords:
        scores = scores.rename({N_GAPS: f"{N_GAPS}_label"})
    return scores.assign_coords({N_GAPS: (scores.dims[:-1], counts, GAP_COUNT_ATTRS)})
