"""The fitted map from stored values to weighted anomalies, and its inverse.

`Preprocessor` holds what a fit has learnt. For a pass over data it hands out a `BlockPreprocessor` or an
`InversePreprocessor`, whose arrays are in the dtype of the arithmetic.

Both split the baseline (mean, climatology and trend) in two. The *shift* is the mean, rounded to that dtype.
It is subtracted on its own, so that a large mean costs no digits. The *coefficients* of the design give the
rest, including what the rounding left.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from streampca.block import Block, Index, as_slice, positions
from streampca.errors import InputError
from streampca.preprocess.design import Design, SampleMetadata
from streampca.preprocess.regression import Regression, column_squares, subtract_row
from streampca.typing import Array

Subtract = Literal["baseline", "shift"]


class DeferredVector:
    """A vector that is built when it is first used, so that a fit can be planned, or refused, without it.

    It can be indexed and passed to NumPy. A copy or a pickle of it is a plain array.
    """

    def __init__(self, build: Callable[[], Array]) -> None:
        self._content: Array | Callable[[], Array] = build
        self._lock = Lock()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        with self._lock:
            if not isinstance(self._content, np.ndarray):
                self._content = self._content()
        return np.array(self._content, dtype, copy=copy)

    def __getitem__(self, index: Index) -> Array:
        return np.asarray(self)[index]

    def __reduce__(self) -> tuple[Callable[..., Array], tuple[Array]]:
        return np.asarray, (np.asarray(self),)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The options that turn each feature's variance into its multiplier.

    Attributes
    ----------
    standardize : bool or "variable"
        Whether to scale each feature, or each variable as a whole, to unit variance.
    weights : ndarray or DeferredVector of shape (n_features,), or None
        What the anomalies are multiplied by.
    ends : ndarray of shape (n_variables,)
        The column after each variable's last.
    epsilons : ndarray of shape (n_variables,)
        The relative precision with which each variable is stored.
    """

    standardize: bool | Literal["variable"]
    weights: Array | DeferredVector | None
    ends: Array
    epsilons: Array

    def weights_of(self, columns: Array) -> Array:
        """Return the weights of these features, which have data."""
        if self.weights is None:
            return np.ones(len(columns))
        weights = self.weights[columns]
        if np.isnan(weights).any():
            raise InputError("`weights` is NaN for features that have data: give each of them a weight")
        return np.asarray(weights)

    def factors(
        self, columns: Array, regression: Regression, variance: Array, count: float
    ) -> tuple[Array, Array]:
        """Return each feature's scale, and its multiplier: weight over scale, or zero for a constant."""
        weights = self.weights_of(columns)
        if not self.standardize:
            return np.ones(len(columns)), weights
        variable = np.searchsorted(self.ends, columns, side="right")
        # A feature that varies by no more than the last place of its stored values counts as constant.
        size = np.abs(regression.origin) + np.sqrt(column_squares(regression.data) / count)
        last_place = np.ldexp(self.epsilons[variable], np.frexp(size)[1] - 1) * (size > 0)
        varying = variance > last_place**2
        if self.standardize == "variable":
            varying = np.bincount(variable, varying * weights)[variable] > 0
            variance = np.bincount(variable, variance * weights**2)[variable]
        scale = np.sqrt(np.where(varying, variance, 1))
        return scale, varying * weights / scale


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """The fitted map ``anomaly = (value - origin - design columns @ coefficients) * multiplier``.

    Attributes
    ----------
    columns : ndarray of shape (p,)
        The unmasked features, ascending. The other arrays run over these.
    design : Design
        The q regressors of mean, climatology and trend.
    origin : ndarray of shape (p,)
        A point near the mean, to which `coefficients` are relative.
    coefficients : ndarray of shape (q, p)
    mean, scale : ndarray of shape (p,)
    multiplier : ndarray of shape (p,)
        Each feature's weight over its scale.
    groups_seen : ndarray of bool
        For each climatology group, whether the fit had a sample of it.
    weights : ndarray of shape (p,) or None
        The features' weights, kept only where `standardize` has zeroed a multiplier.
    offset : ndarray of shape (p,) or None
        The mean of the fitted samples' unscaled anomalies, where a base period or a given climatology keeps
        that from being zero.
    provisional : bool
        Whether a stream has yet to see the samples of the base period that the baseline needs.
    """

    columns: Array
    design: Design
    origin: Array
    coefficients: Array
    mean: Array
    scale: Array
    multiplier: Array
    groups_seen: Array
    weights: Array | None = None
    offset: Array | None = None
    provisional: bool = False

    def centred(self) -> Preprocessor:
        """Return the map to anomalies less their mean over the fitted samples, as the covariance has them."""
        if self.offset is None:
            return self
        return replace(self, origin=self.origin + self.offset, mean=self.mean + self.offset, offset=None)

    def for_blocks(
        self,
        samples: SampleMetadata,
        dtype: DTypeLike = np.float64,
        order: Array | None = None,
        *,
        subtract: Subtract = "baseline",
        scale: bool = True,
        weight_rows: bool = False,
    ) -> BlockPreprocessor:
        """Prepare the map for the blocks of one data set.

        Parameters
        ----------
        samples : SampleMetadata
            The groups, times and weights of all the data's rows.
        dtype : float32 or float64
            Of the arithmetic and the results.
        order : ndarray of shape (n_features,), optional
            The model's feature for each column of the data, if they are in another order.
        subtract : {"baseline", "shift"}
            How much of the baseline to subtract. "shift" saves sweeps over each block, for a caller
            that removes the rest from a product of it. See `coefficients_about`.
        scale : bool
            Whether to multiply the columns by `multiplier`.
        weight_rows : bool
            Whether to multiply the rows by the square roots of the samples' weights.
        """
        shift = self.mean.astype(dtype)
        coefficients = multiplier = None
        if subtract == "baseline":
            coefficients = self.coefficients_about(shift, dtype)
        if scale and (self.multiplier != 1).any():
            multiplier = self.multiplier.astype(dtype, copy=False)
        return BlockPreprocessor(
            columns=self.columns if order is None else _inverse_permutation(order)[self.columns],
            features=slice(0, len(self.columns)),
            reorders=order is not None,
            dtype=np.dtype(dtype),
            design=self.design,
            samples=samples,
            shift=shift,
            coefficients=coefficients,
            multiplier=multiplier,
            weight_rows=weight_rows and samples.weighted,
        )

    def forward(self, values: Array, samples: SampleMetadata, dtype: DTypeLike = np.float64) -> Array:
        """Return the anomalies of one array of whole rows, with or without the masked features."""
        return self.for_blocks(samples, dtype).apply(Block.whole(values))

    def inverse(
        self, patterns: Array, samples: SampleMetadata, dtype: DTypeLike, n_features: int
    ) -> InversePreprocessor:
        """Prepare the map from scores to the stored values whose anomalies are ``scores @ patterns``."""
        shift = self.mean.astype(dtype)
        matrix = np.concatenate(
            [patterns * self.inverse_multiplier(), self.coefficients_about(shift)], dtype=dtype
        )
        return InversePreprocessor(
            self.design, samples, self.unmask(shift, n_features), self.unmask(matrix, n_features)
        )

    def coefficients_about(self, shift: Array, dtype: DTypeLike = np.float64) -> Array:
        """Return the (q, p) coefficients of the baseline that is left once `shift` is subtracted."""
        coefficients = self.coefficients.astype(dtype, order="C")
        coefficients[:1] = self.coefficients[:1] + (self.origin - shift)
        return coefficients

    def inverse_multiplier(self) -> Array:
        """Return the reciprocal of the multiplier, or zero where that is zero."""
        return np.divide(1, self.multiplier, out=np.zeros(len(self.multiplier)), where=self.multiplier > 0)

    def unmask(self, values: Array, n_features: int) -> Array:
        """Spread (..., p) values over all the features, with NaN where they are masked."""
        if len(self.columns) == n_features:
            return values
        result = np.full((*values.shape[:-1], n_features), np.nan, values.dtype)
        result[..., self.columns] = values
        return result


class RowBatch(NamedTuple):
    """Some whole rows of a block, over the unmasked features in the model's order.

    Attributes
    ----------
    rows : slice or ndarray
        Their positions in the block.
    values : ndarray of shape (rows, p)
        As stored. This may be a view of the block.
    anomalies : ndarray of shape (rows, p)
    weights : ndarray of shape (rows,) or None
    """

    rows: Index
    values: Array
    anomalies: Array
    weights: Array | None


@dataclass(frozen=True, eq=False)
class BlockPreprocessor:
    """A `Preprocessor` prepared for one dtype, and for blocks of certain columns.

    The one from `Preprocessor.for_blocks` takes whole rows, and gives the features in the model's order.
    Its `select` makes one for any columns, which leaves them in the order that they have.

    Attributes
    ----------
    columns : ndarray
        For each column of the result, the column of the block that it is made from.
    features : slice or ndarray
        For each column of the result, its position among the model's unmasked features.
    reorders : bool
        Whether `columns` may be other than ascending.
    shift : ndarray
        The mean of each column of the result, rounded to `dtype`.
    coefficients, multiplier : ndarray or None
        Over the columns of the result. None for a step that is left out.
    """

    columns: Array
    features: Index
    reorders: bool
    dtype: np.dtype[Any]
    design: Design
    samples: SampleMetadata
    shift: Array
    coefficients: Array | None
    multiplier: Array | None
    weight_rows: bool

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker receives arrays read-only, and `take` would copy such indices at every call.
        vars(self).update(state, columns=np.require(state["columns"], np.intp, ["A", "W"]))

    def select(self, columns: Index) -> BlockPreprocessor:
        """Return the preprocessor for blocks that hold these columns of the data."""
        whole_rows = isinstance(columns, slice) and columns.start == 0 and columns.stop > self.columns[-1]
        if whole_rows and not self.reorders:
            return self
        found = self._feature_of_column.take(positions(columns), mode="clip")
        unmasked = np.flatnonzero(found >= 0)
        # A slice spares the callers a copy of the modes.
        return self.of_features(as_slice(found[unmasked]), unmasked)

    def of_features(self, features: Index, columns: Array | None = None) -> BlockPreprocessor:
        """Return the preprocessor for blocks that hold these features: in their `columns`, or in turn."""
        return replace(
            self,
            columns=np.arange(len(positions(features))) if columns is None else columns,
            features=features,
            reorders=False,
            shift=self.shift[features],
            coefficients=_take_features(self.coefficients, features),
            multiplier=_take_features(self.multiplier, features),
        )

    @cached_property
    def _feature_of_column(self) -> Array:
        """The inverse of `columns`, with -1 where masked. The last entry stands for all later columns."""
        features = np.full(self.columns.max() + 2, -1)
        features[self.columns] = np.arange(len(self.columns))
        return features

    def apply(self, block: Block, memory_order: Literal["C", "K"] = "C", out: Array | None = None) -> Array:
        """Return the anomalies of a block, in a new array or in `out`. Gaps stay NaN.

        The masked columns may have been dropped already, unless this object `reorders`. A `memory_order` of
        "K" spares column-major blocks a transpose.
        """
        values = self._unmasked(
            block.values, out if out is not None and out.dtype == block.values.dtype == self.dtype else None
        )
        if out is not None and out.dtype != self.dtype:
            out[...] = self._anomalies(values, block.rows, memory_order, None)
            return out
        if out is None and values is not block.values and values.dtype == self.dtype:
            out = values
        return self._anomalies(values, block.rows, memory_order, out)

    def iter_rows(self, block: Block, max_rows: int) -> Iterator[RowBatch]:
        """Yield the anomalies of whole rows, at most `max_rows` at a time, without those of zero weight."""
        for part, sub_block in sub_blocks(block, max_rows):
            index: Index = part
            weights = self.samples.weights_at(sub_block.rows)
            if weights is not None and not (kept := weights > 0).all():
                index, weights, sub_block = positions(part)[kept], weights[kept], sub_block.keep_rows(kept)
            if sub_block.values.size:
                values = self._unmasked(sub_block.values)
                with np.errstate(invalid="ignore"):  # an infinity is for the caller to report
                    anomalies = self._anomalies(values, sub_block.rows, "C", None)
                yield RowBatch(index, values, anomalies, weights)

    def regressors(self, rows: Index, count: int) -> Array:
        """Return the (count, q) columns of the design at these rows."""
        return self.design.columns(self.samples.take(rows), count)

    def _gathers(self, values: Array) -> bool:
        return self.reorders or len(self.columns) < values.shape[1]

    def _unmasked(self, values: Array, out: Array | None = None) -> Array:
        # "wrap" skips the check of the bounds.
        return values.take(self.columns, axis=1, out=out, mode="wrap") if self._gathers(values) else values

    def _anomalies(
        self, values: Array, rows: Index, memory_order: Literal["C", "K"], out: Array | None
    ) -> Array:
        values = subtract_row(values, self.shift, memory_order, out)
        if self.coefficients is not None and values.size:
            self.design.subtract(values, self.samples.take(rows), self.coefficients)
        if self.weight_rows and (weights := self.samples.weights_at(rows)) is not None:
            values *= np.sqrt(weights).astype(self.dtype)[:, None]
        if self.multiplier is not None:
            values *= self.multiplier
        return values


@dataclass(frozen=True, eq=False)
class InversePreprocessor:
    """The map ``values = shift + [scores, design columns] @ matrix``, with NaN for the masked features."""

    design: Design
    samples: SampleMetadata
    shift: Array
    matrix: Array

    def select(self, features: slice) -> InversePreprocessor:
        """Return the map to these features alone."""
        return replace(
            self, shift=self.shift[features], matrix=np.ascontiguousarray(self.matrix[:, features])
        )

    def apply(self, scores: Array, rows: Index, out: Array | None = None) -> Array:
        """Return the values for the scores of these rows."""
        values = np.empty((len(scores), len(self.shift)), self.matrix.dtype) if out is None else out
        for run, regressors in self.design.runs(self.samples.take(rows), len(scores)):
            factors = np.concatenate([scores[run], regressors], axis=1, dtype=self.matrix.dtype)
            np.matmul(factors, self.matrix, out=values[run])
        return subtract_row(values, -self.shift, out=values)


def sub_blocks(block: Block, max_rows: int) -> Iterator[tuple[slice, Block]]:
    """Yield runs of at most `max_rows` rows, each with its position in the block."""
    stop = 0
    for sub_block in block.split_rows(max_rows * block.values.shape[1]):
        start, stop = stop, stop + len(sub_block.values)
        yield slice(start, stop), sub_block


def _inverse_permutation(order: Array) -> Array:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


def _take_features(values: Array | None, features: Index) -> Array | None:
    return None if values is None else np.ascontiguousarray(values[..., features])
