"""Dask arrays whose chunks are sparse matrices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streampca.linalg.sparse import Csr
from streampca.readers.sparse import RowRuns, from_sparse

_DENSER = 1.25  # than the first chunk, that the others are taken to be


def _checked_rows(chunk: Any, what: str) -> Csr:
    return from_sparse(chunk, what).rows(0, chunk.shape[0])


@dataclass(frozen=True, eq=False)
class SparseChunks:
    """The sparse matrix behind a Dask array of dense blocks.

    Attributes
    ----------
    dense : dask.array.Array
        The field's array. Once a field has another, this matrix no longer stands for it.
    given : dask.array.Array
        Of sparse chunks, in any format.
    what : str
        The matrix, for messages.
    """

    dense: Any
    given: Any
    what: str

    @cached_property
    def array(self) -> Any:
        """The matrix in chunks of whole rows, which are CSR matrices of floats."""
        import scipy.sparse

        meta = scipy.sparse.csr_array((0, 0), dtype=self.dense.dtype)
        return self.given.rechunk({1: -1}, method="tasks").map_blocks(_checked_rows, self.what, meta=meta)

    @cached_property
    def runs(self) -> RowRuns:
        """The chunks, and a guess at their stored values, for which the first is computed."""
        edges = np.unique(np.cumsum([0, *self.array.chunks[0]]))
        first = self.array[: edges[1]].to_delayed().ravel()[-1]
        in_a_row = _DENSER * first.nnz.compute() / edges[1]
        return RowRuns(edges, np.ceil(edges * in_a_row).astype(np.int64))
