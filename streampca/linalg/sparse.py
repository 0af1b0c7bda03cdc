"""Views of matrices in compressed sparse rows, and where to cut them."""

from __future__ import annotations

from math import ceil
from typing import Any, TypeAlias

import numpy as np

from streampca.typing import Array

Csr: TypeAlias = Any
"""A `scipy.sparse.csr_array`. It may have stored zeros, and unsorted or repeated indices, which add up."""


def as_csr(data: Array, indices: Array, indptr: Array, width: int) -> Csr:
    """Wrap arrays as a matrix without copying them, which SciPy's constructor does to slices."""
    import scipy.sparse  # dense data need not wait for it

    index_type = np.promote_types(indices.dtype, np.int32 if len(data) < 2**31 else np.int64)
    index_type = index_type if index_type == np.int32 else np.dtype(np.int64)
    matrix = scipy.sparse.csr_array((len(indptr) - 1, width), dtype=data.dtype)
    matrix.data = data
    matrix.indices, matrix.indptr = (np.ascontiguousarray(part, index_type) for part in (indices, indptr))
    return matrix


def row_view(matrix: Csr, start: int, stop: int) -> Csr:
    """Return some consecutive rows of a matrix, in its own memory."""
    indptr = matrix.indptr[start : stop + 1]
    stored = slice(indptr[0], indptr[-1])
    return as_csr(matrix.data[stored], matrix.indices[stored], indptr - indptr[0], matrix.shape[1])


def with_data(matrix: Csr, data: Array) -> Csr:
    """Return a matrix that stores other values in the same places."""
    return as_csr(data, matrix.indices, matrix.indptr, matrix.shape[1])


def by_columns(matrix: Csr) -> Csr:
    """Return the transpose as a new CSR matrix, with no value stored twice."""
    transposed = matrix.tocsc().T
    transposed.sum_duplicates()
    return transposed


def transposed_product(matrix: Csr, factor: Array) -> Array:
    """Return `matrix.T @ factor`. SciPy's own transpose would copy a view of a larger matrix."""
    import scipy.sparse

    transposed = scipy.sparse.csc_array(matrix.shape[::-1], dtype=matrix.dtype)
    transposed.data, transposed.indices, transposed.indptr = matrix.data, matrix.indices, matrix.indptr
    return np.asarray(transposed @ factor)


def even_cuts(edges: Array, before: Array, most_stored: int, most_rows: int, multiple: int = 1) -> Array:
    """Cut rows into runs of equal work, each of at most about so many stored values and so many rows.

    `before` counts the stored values before each of the rows `edges`. The runs are a `multiple` in number,
    where there are enough rows. Returns their edges.
    """
    work = np.maximum(np.diff(before) / most_stored, np.diff(edges) / most_rows)
    done = np.append(0, np.cumsum(work))
    count = multiple * ceil(done[-1] * (1 - 1e-9) / multiple)
    return np.unique(np.interp(np.linspace(0, done[-1], count + 1), done, edges).round().astype(np.int64))
