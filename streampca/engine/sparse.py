"""Cutting a sparse source into blocks of whole rows, by the count of their stored values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from dask.typing import Key

from streampca.block import SparseBlock
from streampca.engine.partition import Inputs, Partition, Tiling, optimized_graph
from streampca.linalg.sparse import Csr, even_cuts
from streampca.readers import Source
from streampca.readers.sparse import SparseArray


@dataclass(frozen=True, eq=False)
class SparseRead:
    """Reads some consecutive rows, or takes them from the one Dask chunk in `keys`."""

    rows: slice
    keys: Sequence[Key] = ()

    first_column = 0

    @property
    def slices(self) -> tuple[slice, ...]:
        return (self.rows,)

    @property
    def place(self) -> object:
        return "sparse", self.rows.start, self.rows.stop

    def __call__(self, inputs: Inputs, *chunks: Csr) -> Any:
        return SparseBlock(
            chunks[0] if chunks else inputs[0].rows(self.rows.start, self.rows.stop), self.rows
        )


def sparse_tiling(source: Source, most_stored: int, most_rows: int, multiple: int = 1) -> Tiling:
    """Cut a sparse source into a `multiple` of blocks within these limits. Dask's chunks stay as they are."""
    matrix = source.sparse
    assert matrix is not None
    if isinstance(matrix, SparseArray):
        edges = even_cuts(*matrix.runs, most_stored, most_rows, multiple).tolist()
        reads = [SparseRead(slice(*pair)) for pair in pairwise(edges)]
        empty = Partition([], {0: matrix})
    else:
        array, graph = optimized_graph(matrix.array)
        chunks = zip(pairwise(np.cumsum([0, *array.chunks[0]]).tolist()), array.__dask_keys__(), strict=True)
        reads = [SparseRead(slice(*pair), keys) for pair, keys in chunks if pair[0] < pair[1]]
        empty = Partition([], {}, graph)
    return Tiling([[read] for read in reads], empty, (tuple(r.rows.stop - r.rows.start for r in reads),))
