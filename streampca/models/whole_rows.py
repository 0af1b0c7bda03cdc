"""What the models that need all of a sample's features at once do to each block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.block import Block, positions
from streampca.errors import InputError, infinite_value
from streampca.graph.rowmap import WholeRowJob
from streampca.layout import Layout
from streampca.models.fitted import FitResult
from streampca.preprocess import Preprocessor, SampleMetadata
from streampca.solvers.batches import reorder
from streampca.solvers.gaps import FILL_FIRST
from streampca.typing import Array


def refuse_iterator(model: object, data: Any) -> None:
    if isinstance(data, Iterator):
        raise InputError(f"{type(model).__name__} cannot be fitted to an iterator: give files or an array")


@dataclass(frozen=True, eq=False)
class WholeRows:
    """Attributes:
    order: the model's feature for each column of the data; None where they are in order.
    rows: how many to work on at a time.
    """

    preprocessor: Preprocessor
    layout: Layout
    order: Array | None
    rows: int

    @classmethod
    def of(cls, fitted: FitResult, order: Array | None, rows: int) -> WholeRows:
        return cls(fitted.preprocessor, fitted.layout, order, max(1, rows))

    def split_rows(self, block: Block) -> Iterator[tuple[Array, Array, Array]]:
        """For runs of samples that have values: their places in the block, unmasked values and anomalies."""
        columns = self.preprocessor.columns
        for start in range(0, len(block.values), self.rows):
            values = reorder(Block.whole(block.values[start : start + self.rows]), self.order).values
            places = np.arange(start, start + len(values))
            if len(columns) < values.shape[1]:
                values = values.take(columns, axis=1, mode="wrap")
            if not (finite := np.isfinite(values)).all():
                present: Array = ~np.asarray(np.isnan(values).all(axis=1))
                if len(faults := np.argwhere(~finite & present[:, None])):
                    row, column = faults[0]
                    where = f"{self.layout.describe(int(columns[column]))} of sample "
                    where += str(positions(block.rows)[places[row]])
                    if np.isinf(values[row, column]):
                        raise infinite_value(where)
                    raise InputError(f"the data has a gap (NaN) in {where}. {FILL_FIRST}")
                places, values = places[present], values[present]
            if len(values):
                yield places, values, self.preprocessor.forward(values, SampleMetadata())


@dataclass(frozen=True, eq=False)
class WholeRowScores(WholeRowJob):
    """A function of the anomalies, and NaN for a sample with no values."""

    rows: WholeRows
    of_anomalies: Callable[[Array], Array]

    def step(self, state: None, block: Block) -> Array:
        scores = np.full((len(block.values), *self.shape), np.nan, self.dtype)
        for places, _, anomalies in self.rows.split_rows(block):
            scores[places] = self.of_anomalies(anomalies)
        return scores
