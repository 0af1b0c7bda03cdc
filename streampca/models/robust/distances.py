"""T² and Q about the low-rank part, for monitoring."""

from __future__ import annotations

import numpy as np

from streampca.models.robust.pursuit import RowSplitter
from streampca.typing import Array


def robust_distances(splitter: RowSplitter, precisions: Array, rows: Array) -> Array:
    """Return (rows, 2) T² of each row's low-rank part, and Q, the sum of squares of its sparse part."""
    scores = splitter.scores(rows)
    sparse = rows - scores @ splitter.vectors
    return np.column_stack([scores**2 @ precisions, np.vecdot(sparse, sparse)])
