"""The anomalies of sparse rows, which are multiplied without being formed.

Subtracting a baseline would fill in every zero. So it is kept apart, as the product of a few regressors and
their coefficients, and is subtracted from each product instead. That would cost digits in a column whose mean
is large beside its spread. Such a column is nearly full, so it is made dense and is centred as any other.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.block import Block, Index, SparseBlock, positions
from streampca.linalg.blas import subtract_product
from streampca.linalg.sparse import Csr, as_csr, by_columns, transposed_product, with_data
from streampca.preprocess.design import SampleMetadata
from streampca.preprocess.missing import GapsFound, GapTreatment, drop_missing
from streampca.preprocess.preprocessor import BlockPreprocessor, Preprocessor
from streampca.preprocess.regression import column_squares
from streampca.typing import Array

_DENSE_VALUES = 1 << 20  # that are made dense at a time
_TINY = np.finfo(np.float64).tiny
_LARGE_MEAN = 2  # standard deviations, which only a column that is four fifths full can reach


def has_large_mean(preprocessor: Preprocessor, variance: Array) -> Array:
    """Mark the features that must be dense, given the `variance` of their scaled anomalies."""
    with np.errstate(over="ignore"):
        return np.asarray((preprocessor.mean * preprocessor.multiplier) ** 2 > _LARGE_MEAN**2 * variance)


def anomalies_in_parts(
    preprocessor: BlockPreprocessor, block: SparseBlock, is_dense: Array
) -> Iterator[tuple[Array, SparseAnomalies | Block]]:
    """Yield positions in the block with the anomalies there, or with dense values where a row has a gap."""
    places, finite = np.arange(block.n_rows), block.finite_rows()
    start, most_rows = 0, max(_DENSE_VALUES // max(int(is_dense.sum()), 1), 1)
    for part in block.keep_rows(finite).split(2 * _DENSE_VALUES, most_rows) if finite.any() else ():
        gathers = preprocessor.reorders or len(preprocessor.columns) < block.width
        values = by_columns(part.values)[preprocessor.columns] if gathers else by_columns(part.values)
        anomalies = SparseAnomalies.of(preprocessor, part.rows, values, is_dense, preprocessor.dtype)
        yield places[finite][start : (start := start + part.n_rows)], anomalies
    start = 0
    for dense in () if finite.all() else block.keep_rows(~finite).dense_blocks(_DENSE_VALUES):
        yield places[~finite][start : (start := start + len(dense.values))], dense


def without_missing(
    block: SparseBlock, samples: SampleMetadata, treatment: GapTreatment | None, columns: Array | None
) -> Iterator[tuple[Index, Array, Csr]]:
    """Do as `drop_missing`. Yield the rows, the columns and the values `by_columns` of what is left.

    Given the unmasked `columns`, raise `GapsFound` unless each part has just those.
    """
    import scipy.sparse

    block = samples.drop_zero_weight(block)
    if treatment is not None:
        block = block.keep_rows(treatment.rows[block.rows])
    finite, others = block.split_finite()
    if finite.n_rows:
        kept = np.arange(block.width) if treatment is None else np.flatnonzero(treatment.columns)
        if columns is not None and len(kept) != len(columns):
            raise GapsFound
        yield (
            finite.rows,
            kept,
            by_columns(finite.values) if len(kept) == block.width else by_columns(finite.values)[kept],
        )
    rows, parts = [], []
    for dense in others.dense_blocks(_DENSE_VALUES):
        if (dense := drop_missing(dense, samples, treatment)).values.size:
            columns = positions(dense.columns) if columns is None else columns
            if not np.array_equal(positions(dense.columns), columns):
                raise GapsFound
            rows.append(positions(dense.rows))
            parts.append(scipy.sparse.csr_array(dense.values))
    if parts:
        assert columns is not None
        yield np.concatenate(rows), columns, by_columns(scipy.sparse.vstack(parts, format="csr"))


@dataclass(frozen=True, eq=False)
class SparseAnomalies:
    """Anomalies that are `dense` in some columns, and `stored.T - regressors @ baseline` in the rest.

    Attributes
    ----------
    preprocessor : BlockPreprocessor
        What has made them.
    rows : slice or ndarray
        Where they lie in the whole matrix.
    stored : csr_array of shape (p, rows)
        The weighted and scaled values of the columns that are not dense. Kept by columns, both products run
        through their long factor in order, and jump about only in the short one.
    dense_columns : ndarray of int
    dense : ndarray of shape (rows, len(dense_columns))
    """

    preprocessor: BlockPreprocessor
    rows: Index
    stored: Csr
    dense_columns: Array
    dense: Array

    @classmethod
    def of(
        cls, preprocessor: BlockPreprocessor, rows: Index, stored: Csr, is_dense: Array, dtype: np.dtype[Any]
    ) -> SparseAnomalies:
        """Take finite values of the model's features, `by_columns`, and make the marked ones dense."""
        count, dense_columns = stored.shape[1], np.flatnonzero(is_dense)
        data, indices, lengths = stored.data, stored.indices, np.diff(stored.indptr)
        dense = np.empty((len(dense_columns), count), dtype).T
        if len(dense_columns):
            block = Block(stored[dense_columns].toarray().T, rows, preprocessor.columns[dense_columns])
            preprocessor.of_features(dense_columns).apply(block, "K", out=dense)
            kept = np.repeat(~is_dense, lengths)
            data, indices, lengths = data[kept], indices[kept], lengths * ~is_dense
        if preprocessor.weight_rows and (weights := preprocessor.samples.weights_at(rows)) is not None:
            data = data * np.sqrt(weights)[indices]
        if preprocessor.multiplier is not None:
            data = data * np.repeat(preprocessor.multiplier, lengths)
        stored = as_csr(data.astype(dtype, copy=False), indices, np.append(0, lengths.cumsum()), count)
        return cls(preprocessor, rows, stored, dense_columns, dense)

    @property
    def arrays(self) -> list[Array]:
        """What `from_arrays` needs."""
        return [self.stored.data, self.stored.indices, self.stored.indptr, self.dense_columns, self.dense.T]

    @classmethod
    def from_arrays(
        cls, preprocessor: BlockPreprocessor, rows: Index, arrays: list[Array]
    ) -> SparseAnomalies:
        """Put together again the anomalies that had these `arrays`."""
        data, indices, indptr, dense_columns, dense = arrays
        return cls(preprocessor, rows, as_csr(data, indices, indptr, dense.shape[1]), dense_columns, dense.T)

    def baseline(self) -> tuple[Array, Array]:
        """Return in float64 the (rows, q) regressors and the (q, p) baseline, which is zero where dense."""
        pre, count = self.preprocessor, len(self.dense)
        regressors, baseline = np.ones((count, 1)), pre.shift[None].astype(np.float64)
        if pre.coefficients is not None and len(pre.coefficients):
            regressors = pre.regressors(self.rows, count)
            used = np.flatnonzero(regressors.any(axis=0))
            regressors, baseline = regressors[:, used], pre.coefficients[used].astype(np.float64)
            baseline[0] += pre.shift  # the first regressor is all ones
        if pre.weight_rows and (weights := pre.samples.weights_at(self.rows)) is not None:
            regressors *= np.sqrt(weights)[:, None]
        if pre.multiplier is not None:
            baseline *= pre.multiplier
        baseline[:, self.dense_columns] = 0
        return regressors, baseline

    def times(self, matrix: Array) -> Array:
        """Return `anomalies @ matrix`, in the dtype of a row-major matrix."""
        (regressors, baseline), product = self.baseline(), transposed_product(self.stored, matrix)
        subtract_product(product, regressors, baseline.astype(matrix.dtype) @ matrix)
        product += self.dense @ matrix[self.dense_columns]
        return product

    def transposed_times(self, matrix: Array) -> Array:
        """Return `anomalies.T @ matrix`, in the dtype of a row-major matrix."""
        (regressors, baseline), product = self.baseline(), self.stored @ matrix
        subtract_product(product, baseline.T, regressors.T @ matrix)
        product[self.dense_columns] = self.dense.T.astype(matrix.dtype, copy=False) @ matrix
        return np.asarray(product)

    def _squared(self) -> Csr:
        return with_data(self.stored, np.square(self.stored.data, dtype=np.float64))

    def column_squares(self) -> tuple[Array, Array]:
        """Return each column's sum of squares, and that of its stored values."""
        regressors, baseline = self.baseline()
        stored = self._squared() @ np.ones(len(regressors))
        cross = regressors.T @ regressors @ baseline - 2 * (self.stored @ regressors).T
        squares = stored + np.einsum("qp,qp->p", cross, baseline)
        squares[self.dense_columns] = column_squares(self.dense.astype(np.float64, copy=False))
        # Only a column of zeros has no squares, so that the caller can tell an underflow.
        empty = np.flatnonzero(squares == 0)
        squares[empty[self.stored[empty].count_nonzero(axis=1) > 0]] = _TINY
        squares[self.dense_columns] += _TINY * self.dense.any(axis=0)
        return squares, stored

    def row_squares(self) -> tuple[Array, Array]:
        """Return each row's sum of squares, and that of its stored values."""
        regressors, baseline = self.baseline()
        stored = transposed_product(self._squared(), np.ones(baseline.shape[1]))
        cross = regressors @ (baseline @ baseline.T) - 2 * transposed_product(self.stored, baseline.T)
        return stored + np.vecdot(cross, regressors) + np.vecdot(self.dense, self.dense), stored
