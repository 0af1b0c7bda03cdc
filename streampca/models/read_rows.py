"""Reading the few samples that a model keeps whole, whichever way their chunks lie."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from streampca.block import Block, positions
from streampca.engine import Executor, Footprint, Reduction
from streampca.readers import Source
from streampca.typing import Array


def _gather(wanted: Array, found: list[Block], block: Block) -> list[Block]:
    keep = wanted[block.rows]
    return [*found, Block(block.values[keep], positions(block.rows)[keep], block.columns)]


def read_rows(source: Source, rows: Array, order: Array | None, executor: Executor, label: str) -> Array:
    """Return these distinct rows in float64. The source's column j becomes column `order[j]`."""
    wanted = np.zeros(source.n_samples, bool)
    wanted[rows] = True
    values, sorter = np.empty((len(rows), source.n_features)), np.argsort(rows)
    reduction = Reduction(label, partial(_gather, wanted), operator.add, list, Footprint(None, reserve=3 / 4))
    for block in executor.reduce(reduction, source, wanted) or ():
        columns = positions(block.columns) if order is None else order[block.columns]
        values[np.ix_(sorter[np.searchsorted(rows, block.rows, sorter=sorter)], columns)] = block.values
    return values
