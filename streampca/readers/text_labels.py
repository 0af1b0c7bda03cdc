"""The label columns of a text file that are too large to keep, and so are parsed again when they are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from streampca.readers import label_columns
from streampca.readers.times import parse_iso
from streampca.typing import Array


def holds_words(column: pd.Series[Any]) -> bool:
    """Whether a column of text holds something other than numbers or dates."""
    numbers = pd.to_numeric(
        column.dropna().drop_duplicates().astype(str).str.replace(",", "."), errors="coerce"
    )
    return bool(numbers.isna().any()) and parse_iso(column.to_numpy()) is None


def long_labels(labels: pd.DataFrame, n_blocks: float) -> dict[Any, float]:
    """The columns of words to leave in the file, with their bytes a row, judged by its first block."""
    sizes = labels.memory_usage(index=False, deep=True)
    if sizes.sum() * n_blocks <= label_columns.LOADED_BYTES:
        return {}
    return {name: sizes[name] / len(labels) for name, column in labels.items() if holds_words(column)}


class TextColumn:
    """A `LabelColumn` whose groups are blocks of lines. `parse` reads one, and `used` marks its samples."""

    holds_times = False
    dtype = np.dtype(object)

    def __init__(self, parse: Callable[[int], Array], used: Sequence[Array], row_bytes: float) -> None:
        self.parse, self.row_bytes = parse, row_bytes
        self.spacers = [np.flatnonzero(~mask) for mask in used]
        self.rows: Sequence[int] = [int(mask.sum()) for mask in used]

    def batches(self, group: int, height: int) -> Iterator[Array]:
        yield np.delete(self.parse(group), self.spacers[group])

    def load(self) -> pd.Series[Any]:
        return pd.Series(np.concatenate([next(self.batches(group, 0)) for group in range(len(self.rows))]))
