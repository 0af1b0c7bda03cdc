"""What streams and windows ask of a batch: the model's columns, in the model's order."""

from __future__ import annotations

from math import ceil

import numpy as np

from streampca.block import Block
from streampca.errors import InputError
from streampca.graph import Cut, Executor, cut
from streampca.graph.tiling import whole_block
from streampca.readers import Source
from streampca.solvers.problem import Data
from streampca.typing import Array

SMALL_BATCH = 1 << 20  # values


class MaskChanged(InputError):
    """Raised with a feature, and whether it is the batch that lacks it."""

    @classmethod
    def check(cls, known: Array | None, columns: Array) -> None:
        if known is not None and not np.array_equal(columns, known):
            feature = int(np.setxor1d(columns, known)[0])
            raise cls(feature, feature not in columns)


def small_block(source: Source, executor: Executor) -> Block | None:
    """A small batch, read with no graph. None for a large one, and for any that workers are to read."""
    return whole_block(source, SMALL_BATCH) if executor.client is None else None


def reorder(block: Block, order: Array | None) -> Block:
    """A block of whole rows with its columns as the model has them."""
    if order is None:
        return block
    return Block(block.values[:, np.argsort(order)], block.rows, slice(0, len(order)))


def dealt_with(taken: list[Array] | None, data: Data) -> Array | None:
    """The samples that are in the runs `taken`, or weigh nothing; None for all."""
    count = data.source.n_samples
    if taken is None or sum(int((spans[:, 1] - spans[:, 0]).sum()) for spans in taken) == count:
        return None
    edges = np.zeros(count + 1, np.int8)
    for spans in taken:
        edges[spans[:, 0]] += 1
        edges[spans[:, 1]] -= 1
    seen = np.cumsum(edges[:-1], dtype=np.int8) > 0
    for start in range(0, count, SMALL_BATCH):
        rows = slice(start, min(start + SMALL_BATCH, count))
        if (weights := data.samples.weights_at(rows)) is not None:
            seen[rows] |= weights == 0
    return seen


def row_strips(source: Source, executor: Executor, value_bytes: int = 48) -> Cut:
    """Strips of whole rows, at this much budget a value. By default most of it is left to the state."""
    allowed = executor.memory // (value_bytes * executor.lanes)
    share = source.n_samples / executor.lanes
    rounds = ceil(share * source.n_features / max(1, min(6 * SMALL_BATCH, allowed)))  # equal for each lane
    elements = min(allowed, max(SMALL_BATCH, ceil(share / max(rounds, 1)) * source.n_features))
    return cut(source, "rows", elements, max_rows=max(1, allowed // source.n_features))
