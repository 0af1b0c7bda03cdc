"""Projection of data onto the modes, for `transform`, and its reverse, for `inverse_transform`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from streampca.block import Block, Index, SparseBlock, as_slice, positions, rows_at_a_time
from streampca.engine import WholeRowMap
from streampca.errors import infinite_value
from streampca.layout import Layout
from streampca.models.result import FitResult
from streampca.models.transforms.gaps import PROJECT, GappySample, gap_gram, least_squares, residual_ratios
from streampca.preprocess import BlockPreprocessor, InversePreprocessor, SampleMetadata
from streampca.preprocess.preprocessor import sub_blocks
from streampca.preprocess.regression import subtract_row
from streampca.preprocess.sparse import anomalies_in_parts, has_large_mean
from streampca.typing import Array

_SUB_BLOCK_VALUES = 1 << 18  # so few stay in the cache between the shift and the product
_ROWS_A_MODE = 4  # in a product, so that preparing the modes is a small part of it
_STACKED_ROWS, _THIN_MATRIX = (
    32,
    1 << 14,
)  # so few rows, by a matrix of so few values, are multiplied in place
_SMALL_MEAN = 2  # standard deviations: a mean within them costs the scores about one bit
_FLOAT32_EIGENVALUE_RATIO = 1e6  # beyond it, float32 sums carry the largest mode's rounding into the smallest
_SCORED_WITH_GAPS = ("mean", "drop_features", PROJECT)  # the values of `missing` that score such a sample


def result_dtype(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """Return float32 if all the inputs are float32 or narrower floats, and float64 otherwise."""
    float32 = all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    return np.dtype(np.float32 if float32 else np.float64)


@dataclass(eq=False)
class Projections:
    """The products of some rows with the modes, summed over the columns seen so far.

    The last five attributes are None until a gap is found.

    Attributes
    ----------
    values : ndarray of shape (rows, k)
    n_gaps : ndarray of shape (rows,)
        How many of those columns each row lacks.
    example : ndarray of shape (rows,)
        For each row with a gap, an unmasked feature that it lacks.
    gaps : ndarray of shape (rows, p)
        For least squares on whole rows: where their gaps are, in the model's order.
    gap_gram : ndarray of shape (rows, k, k)
        For least squares on parts of rows: the `gap_gram`, which adds up over the parts.
    lag_gaps : ndarray of shape (rows, lags)
        With `lags`, `n_gaps` for each sample of the window.
    """

    rows: Index
    values: Array
    n_gaps: Array | None = None
    example: Array | None = None
    gaps: Array | None = None
    gap_gram: Array | None = None
    lag_gaps: Array | None = None

    @property
    def gap_counts(self) -> Array:
        return np.zeros(len(self.values), int) if self.n_gaps is None else self.n_gaps

    def gram_over_gaps(self, vectors: Array, rows: Array) -> Array:
        """Return the `gap_gram` of some rows, whether they came whole or in parts."""
        if self.gap_gram is not None:
            return np.asarray(self.gap_gram[rows])
        assert self.gaps is not None
        return gap_gram(vectors, self.gaps[rows])

    def merge(self, other: Projections) -> Projections:
        """Add the products of the same rows over other columns."""
        return Projections(
            self.rows,
            self.values + other.values,
            _combine(np.add, self.n_gaps, other.n_gaps),
            _combine(np.maximum, self.example, other.example),
            _combine(np.logical_or, self.gaps, other.gaps),
            _combine(np.add, self.gap_gram, other.gap_gram),
            _combine(np.add, self.lag_gaps, other.lag_gaps),
        )


@dataclass(frozen=True, eq=False)
class Project:
    """The row map that gives scores. It takes blocks of any columns.

    The row map from `of` only shifts each block, and not even that if the mean is small. The multiplier is
    part of its matrix, and the rest of the baseline is subtracted from the k columns of the product. The one
    from `of_anomalies` forms the anomalies, for a caller that needs them too.

    Attributes
    ----------
    preprocessor : BlockPreprocessor
        What is done to a block before it is multiplied by `matrix`.
    matrix : ndarray of shape (p, k)
    baseline : ndarray of shape (q, p) or None
        The coefficients of the baseline that `preprocessor` leaves in the values.
    offsets : ndarray of shape (q, k) or None
        Their projection, which `finish` subtracts.
    score_scale : ndarray of shape (k,) or None
        What whitens the scores.
    vectors : ndarray of shape (k, p)
        The modes, for least squares.
    columns : ndarray of shape (p,)
        The unmasked features of `layout`, for messages.
    is_dense : ndarray of bool
        Those of them that a sparse block makes dense.
    least_squares : bool
        Whether a sample with gaps, if `missing` lets it have scores, is fitted on the values that it has.
        Otherwise a gap counts as no anomaly.
    unshifted : bool
        Whether `preprocessor` changes no value, so that blocks can be multiplied as they are.
    residual_ratios : ndarray of shape (k,) or None
        Under ``missing="project"``, what tells whether a sample has enough values to determine its scores.
    lag_numbers : ndarray of shape (p,) or None
        With `lags`, which sample of the window each feature is of.
    """

    preprocessor: BlockPreprocessor
    matrix: Array
    baseline: Array | None
    offsets: Array | None
    score_scale: Array | None
    vectors: Array
    missing: str
    layout: Layout
    columns: Array
    dtype: np.dtype[Any]
    is_dense: Array
    least_squares: bool = True
    unshifted: bool = False
    residual_ratios: Array | None = None
    lag_numbers: Array | None = None
    additive = takes_sparse = True

    @classmethod
    def of(
        cls,
        fitted: FitResult,
        order: Array | None,
        samples: SampleMetadata,
        dtype: np.dtype[Any],
        *,
        least_squares: bool = True,
    ) -> Project:
        """Make the row map for `transform`. Modes that are not orthonormal need ``least_squares=False``."""
        if (row_map := fitted.cache.get((cls, dtype))) is None:
            row_map = fitted.cache[cls, dtype] = cls._of_shifted_values(fitted, dtype)
        if order is not None or row_map.preprocessor.design.width > 1:
            preprocessor = fitted.preprocessor.for_blocks(
                samples, row_map.matrix.dtype, order, subtract="shift", scale=False
            )
            row_map = replace(row_map, preprocessor=replace(preprocessor, shift=row_map.preprocessor.shift))
        return row_map if least_squares else replace(row_map, least_squares=False)

    @classmethod
    def _of_shifted_values(cls, fitted: FitResult, dtype: np.dtype[Any]) -> Project:
        pre, system = fitted.preprocessor, fitted.eigensystem
        kept = system.values[: system.n_modes]
        graded = len(kept) > 0 and kept[0] > _FLOAT32_EIGENVALUE_RATIO * kept[kept > 0].min(initial=np.inf)
        work_dtype = np.dtype(np.float64) if graded else dtype
        preprocessor = pre.for_blocks(SampleMetadata(), work_dtype, subtract="shift", scale=False)
        matrix = (system.vectors * pre.multiplier).T
        if unshifted := _mean_is_small(fitted, matrix):
            preprocessor = replace(preprocessor, shift=np.zeros_like(preprocessor.shift))
        baseline = pre.coefficients_about(preprocessor.shift)
        return cls(
            preprocessor=preprocessor,
            matrix=np.ascontiguousarray(matrix, work_dtype),
            baseline=baseline,
            offsets=baseline @ matrix,
            score_scale=fitted.score_scale if fitted.whiten else None,
            vectors=system.vectors,
            missing=fitted.missing,
            layout=fitted.layout,
            columns=pre.columns,
            dtype=dtype,
            is_dense=has_large_mean(pre, system.feature_variance),
            unshifted=unshifted,
            residual_ratios=residual_ratios(system) if fitted.missing == PROJECT else None,
            lag_numbers=fitted.lagging.numbers if fitted.lagging else None,
        )

    @classmethod
    def of_anomalies(cls, fitted: FitResult, preprocessor: BlockPreprocessor, matrix: Array) -> Project:
        """Make the row map for unwhitened scores, from a preprocessor that gives the complete anomalies."""
        return cls(
            preprocessor=preprocessor,
            matrix=matrix,
            baseline=None,
            offsets=None,
            score_scale=None,
            vectors=fitted.eigensystem.vectors,
            missing=fitted.missing,
            layout=fitted.layout,
            columns=fitted.preprocessor.columns,
            dtype=preprocessor.dtype,
            is_dense=has_large_mean(fitted.preprocessor, fitted.eigensystem.feature_variance),
            residual_ratios=residual_ratios(fitted.eigensystem) if fitted.missing == PROJECT else None,
            lag_numbers=fitted.lagging.numbers if fitted.lagging else None,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[1:]

    @property
    def part_bytes(self) -> int:
        """Three k by k matrices, as a merge holds, where samples with gaps are scored by least squares."""
        return 24 * self.shape[0] ** 2 if self._fits_gaps else 0

    @property
    def _fits_gaps(self) -> bool:
        return self.least_squares and self.missing in _SCORED_WITH_GAPS

    def step(self, state: Projections | Array | None, block: Block | SparseBlock) -> Projections | Array:
        """Return the products so far, or for a sparse block the scores themselves."""
        if isinstance(block, SparseBlock):
            return self.fill(block, np.empty((block.n_rows, *self.shape), self.dtype))
        result = self.project(block)
        return state.merge(result) if isinstance(state, Projections) else result

    def fill(self, block: Block | SparseBlock, out: Array) -> Array:
        """Put the scores of whole rows in `out`, a few at a time so that they are finished in the cache."""
        if isinstance(block, SparseBlock):
            return self._fill_from_sparse(block, out)
        if out.dtype != self.matrix.dtype:
            out[...] = self.finish(self.project(block))
            return out
        for part, sub_block in sub_blocks(block, _sub_block_rows(self.shape[0])):
            scores = out[part]
            if (finished := self.finish(self.project(sub_block, out=scores), out=scores)) is not scores:
                scores[...] = finished
        return out

    def _fill_from_sparse(self, block: SparseBlock, out: Array) -> Array:
        for places, part in anomalies_in_parts(self.preprocessor, block, self.is_dense):
            state = (
                self.project(part)
                if isinstance(part, Block)
                else Projections(part.rows, part.times(self.matrix))
            )
            out[as_slice(places)] = self.finish(state, out=state.values)
        return out

    def project(
        self,
        block: Block,
        max_rows: int | None = None,
        observe: Callable[[slice, Array, Array, Array], None] | None = None,
        out: Array | None = None,
    ) -> Projections:
        """Multiply a block by the modes, with each gap at its baseline.

        `observe` is called for each run of rows with its position in the block, the two factors, and their
        product. It may overwrite the first factor, which is then row-major.
        """
        preprocessor = self.preprocessor.select(block.columns)
        matrix = self.matrix[preprocessor.features]
        (features, modes), dtype = matrix.shape, preprocessor.dtype
        result = Projections(block.rows, np.empty((len(block.values), modes), dtype) if out is None else out)
        as_stored = self.unshifted and observe is None and _can_multiply(block.values, preprocessor)
        for part, sub_block in sub_blocks(block, max_rows or _product_rows(features, modes)):
            with np.errstate(invalid="ignore", over="ignore"):
                order: Literal["C", "K"] = "K" if observe is None else "C"
                values = sub_block.values if as_stored else preprocessor.apply(sub_block, order)
                product = _multiply(values, matrix, result.values[part])
                if not np.isfinite(product).all():
                    values = values.copy("K") if as_stored else values
                    self._fill_gaps(values, sub_block.rows, positions(preprocessor.features), result, part)
                    _multiply(values, matrix, product)
                if observe is not None:
                    observe(part, values, matrix, product)
            del values  # so that the next sub-block reuses its memory
        return result

    def _fill_gaps(
        self, values: Array, rows: Index, features: Array, result: Projections, part: slice
    ) -> None:
        """Put each gap in `values` at its baseline, and record it in that `part` of the result."""
        if (infinite := np.isinf(values).any(axis=0)).any():
            raise infinite_value(self._describe(features[infinite.argmax()]))
        gaps = np.isnan(values)
        if self.baseline is None:
            values[gaps] = 0
        else:
            gappy, lacking = np.flatnonzero(gaps.any(axis=0)), np.flatnonzero(gaps.any(axis=1))
            regressors = self.preprocessor.regressors(rows, len(values))
            baseline, step = (
                self.baseline[:, features[gappy]],
                max(1, _SUB_BLOCK_VALUES // max(len(gappy), 1)),
            )
            for start in range(0, len(lacking), step):  # a few rows at a time, as an empty one is all gaps
                cells = np.ix_(some := lacking[start : start + step], gappy)
                values[cells] = np.where(gaps[cells], regressors[some] @ baseline, values[cells])

        count, modes = result.values.shape
        if result.n_gaps is None or result.example is None:
            result.n_gaps, result.example = np.zeros(count, int), np.zeros(count, int)
        result.n_gaps[part] = gaps.sum(axis=1)
        result.example[part] = features[gaps.argmax(axis=1)] * gaps.any(axis=1)
        if (numbers := self.lag_numbers) is not None and self.missing != PROJECT:
            if result.lag_gaps is None:
                result.lag_gaps = np.zeros((count, numbers[-1] + 1), np.int32)
            for row in np.flatnonzero(result.n_gaps[part]):
                found = np.bincount(numbers[features[gaps[row]]], minlength=numbers[-1] + 1)
                result.lag_gaps[part][row] = found
        if not self._fits_gaps:
            return
        if len(features) == len(self.columns):
            if result.gaps is None:
                result.gaps = np.zeros((count, len(features)), bool)
            result.gaps[part, as_slice(features)] = gaps
        else:
            if result.gap_gram is None:
                result.gap_gram = np.zeros((count, modes, modes))
            result.gap_gram[part] = gap_gram(self.vectors, gaps, features)

    def finish(self, state: Projections | Array, out: Array | None = None) -> Array:
        """Return the scores. `out` is an array like the state's values, which may be used for them."""
        if not isinstance(state, Projections):
            return state
        scores = state.values
        if self.offsets is not None and len(self.offsets) > 1:
            scores = scores.astype(np.float64)
            self.preprocessor.design.subtract(
                scores, self.preprocessor.samples.take(state.rows), self.offsets
            )
        elif self.offsets is not None and len(self.offsets):
            scores = subtract_row(scores, self.offsets[0].astype(scores.dtype), out=out)
        if state.n_gaps is not None:
            scores = self._score_gappy_rows(scores.astype(np.float64), state)
        if self.score_scale is not None:
            return np.multiply(scores, self.score_scale, out=np.empty(scores.shape, self.dtype))
        return scores.astype(self.dtype, copy=False)

    def _score_gappy_rows(self, scores: Array, state: Projections) -> Array:
        """Treat the rows with gaps as `missing` says, in place. A row with no values gets NaN."""
        assert state.n_gaps is not None and state.example is not None
        empty = state.n_gaps == len(self.columns)
        if state.lag_gaps is not None:  # an empty sample leaves its windows incomplete
            empty = (state.lag_gaps == len(self.columns) // state.lag_gaps.shape[1]).any(axis=1)
        rows = np.flatnonzero((state.n_gaps > 0) & ~empty)
        if self.part_bytes:
            step = max(1, min(_sub_block_rows(len(self.columns)), _SUB_BLOCK_VALUES // self.part_bytes))
            for start in range(0, len(rows), step):
                batch = rows[start : start + step]
                lacking = state.gram_over_gaps(self.vectors, batch)
                scores[batch] = least_squares(scores[batch], lacking, self.residual_ratios)
        elif self.missing == "raise" and len(rows):
            row = rows[0]
            remedy = (
                "pass missing='project' to transform or monitor"
                if self.least_squares
                else "fit with missing='mean'"
            )
            raise GappySample(
                int(positions(state.rows)[row]),
                f"has {state.n_gaps[row]} gap(s) (NaN), such as "
                f"{self._describe(state.example[row])}: fill them, or {remedy} "
                "to score such samples on the values that they have",
            )
        elif self.missing not in _SCORED_WITH_GAPS:
            scores[rows] = np.nan
        scores[empty] = np.nan
        return scores

    def _describe(self, feature: int) -> str:
        return self.layout.describe(int(self.columns[feature]))


@dataclass(frozen=True, eq=False)
class Reconstruct(WholeRowMap):
    """The row map that gives one variable's values from scores, with NaN where it is masked."""

    inverse: InversePreprocessor

    @classmethod
    def for_variables(
        cls, fitted: FitResult, modes: Array, samples: SampleMetadata, dtype: np.dtype[Any]
    ) -> list[Reconstruct]:
        """Make a row map for each variable, for scores of the given modes (from 0)."""
        system, layout = fitted.eigensystem, fitted.layout
        patterns = system.vectors[modes]
        if fitted.whiten:
            patterns = patterns * np.sqrt(system.values[modes])[:, None]
        inverse = fitted.preprocessor.inverse(patterns, samples, dtype, layout.n_features)
        return [
            cls(grid.shape, dtype, inverse.select(segment))
            for segment, grid in zip(layout.column_slices, layout.grids, strict=True)
        ]

    def step(self, state: None, block: Block) -> Array:
        return self.fill(block, np.empty((len(block.values), len(self.inverse.shift)), self.dtype))

    def fill(self, block: Block, out: Array) -> Array:
        for part, scores in sub_blocks(block, _sub_block_rows(out.shape[1])):
            self.inverse.apply(scores.values, scores.rows, out[part])
        return out


def _sub_block_rows(width: int) -> int:
    return rows_at_a_time(width, _SUB_BLOCK_VALUES)


def _product_rows(features: int, modes: int) -> int:
    """Return how many rows to multiply at a time."""
    return max(_sub_block_rows(features), min(_ROWS_A_MODE * modes, _sub_block_rows(features // 4)))


def _mean_is_small(fitted: FitResult, matrix: Array) -> bool:
    """Return whether the mean may stay in the values, and add little rounding to any mode's scores."""
    pre, system = fitted.preprocessor, fitted.eigensystem
    spread = np.einsum("ij,ij,j->i", system.vectors, system.vectors, system.feature_variance)
    with np.errstate(over="ignore"):
        level = np.einsum("ji,ji,j->i", matrix, matrix, pre.mean**2)
        # The sums must also be small, which they are not for a mode that lies along the mean.
        sums, largest = (pre.mean @ matrix) ** 2, np.maximum(spread, system.values[: len(spread)])
    return bool((level <= _SMALL_MEAN**2 * spread).all() and (sums <= (4 * _SMALL_MEAN) ** 2 * largest).all())


def _can_multiply(values: Array, preprocessor: BlockPreprocessor) -> bool:
    """Return whether BLAS can take stored values, with no cast and no choice of columns."""
    whole = values.shape[1] == len(preprocessor.columns) and not preprocessor.reorders
    return whole and values.dtype == preprocessor.dtype and values.flags.c_contiguous


def _multiply(values: Array, matrix: Array, out: Array) -> Array:
    """Put ``values @ matrix`` in `out`. OpenBLAS copies the factors of a product unless it is very small."""
    whole = 0
    if matrix.size <= _THIN_MATRIX and len(values) > 8 * _STACKED_ROWS and values.flags.c_contiguous:
        count = len(values) // _STACKED_ROWS
        whole, stack = count * _STACKED_ROWS, (count, _STACKED_ROWS)
        np.matmul(values[:whole].reshape(*stack, -1), matrix, out=out[:whole].reshape(*stack, -1))
    np.matmul(values[whole:], matrix, out=out[whole:])
    return out


def _combine(ufunc: np.ufunc, first: Array | None, second: Array | None) -> Array | None:
    return second if first is None else first if second is None else ufunc(first, second)
