"""T² and Q in the kernel's space, for monitoring."""

from __future__ import annotations

import numpy as np

from streampca.models.kernel.kernels import Expansion
from streampca.typing import Array


def kernel_distances(expansion: Expansion, precisions: Array, rows: Array) -> Array:
    """Return (rows, 2) T² and Q of preprocessed rows.

    Q is a sample's squared distance from the mean in the kernel's space, less that of its scores. A sample
    far from all the landmarks of an RBF kernel has small scores, so only Q finds it.
    """
    values = expansion.kernel.matrix(rows, expansion.landmarks, expansion.norm_terms)
    squares = (values @ expansion.coefficients - expansion.offsets) ** 2
    from_mean = (
        expansion.kernel.diagonal(rows) - 2 * (values @ expansion.mean_weights) + expansion.mean_square
    )
    return np.column_stack([squares @ precisions, np.maximum(from_mean - squares.sum(axis=1), 0)])
