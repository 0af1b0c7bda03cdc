"""What streams and windows ask of a batch: the model's columns, in the model's order."""

from __future__ import annotations

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.graph import Cut, Resources, cut
from streampca.preprocess import Block
from streampca.readers import Source
from streampca.solvers.problem import Data

SMALL_BATCH = 1 << 20  # values


class MaskChanged(InputError):
    """Raised with a feature, and whether it is the batch that lacks it."""

    @classmethod
    def check(cls, known: Array | None, columns: Array) -> None:
        if known is not None and not np.array_equal(columns, known):
            feature = int(np.setxor1d(columns, known)[0])
            raise cls(feature, feature not in columns)


def reorder(block: Block, order: Array | None) -> Block:
    """A block of whole rows with its columns as the model has them."""
    if order is None:
        return block
    return Block(block.values[:, np.argsort(order)], block.rows, slice(0, len(order)))


def small_batch(data: Data) -> Block | None:
    """The batch as one block, if it is small and in memory already."""
    source = data.source
    first = source.fields[0]
    if len(source.fields) > 1 or not isinstance(first.array, np.ndarray) or first.array.size > SMALL_BATCH:
        return None
    if first.dims[: len(source.sample_dims)] != source.sample_dims:
        return None
    return Block.whole(first.array.reshape(source.n_samples, -1))


def row_strips(source: Source, resources: Resources) -> Cut:
    """Strips of whole rows that leave most of the budget to the state."""
    allowed = resources.memory // (48 * resources.lanes)
    return cut(source, "rows", min(4 * SMALL_BATCH, allowed), max_rows=max(1, allowed // source.n_features))
