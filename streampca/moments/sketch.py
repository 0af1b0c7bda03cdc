"""A Gaussian sketch `S = G @ D` of rows D, which estimates their cross-product E in any direction.

Sketches of different rows add up. For a direction v that does not depend on G, `|S @ v|**2` is `v @ E @ v`
times a chi-square variable with a degree of freedom for each row of G. Bounds divide by its low quantile.
"""

from __future__ import annotations

import zlib

import numpy as np

from streampca.preprocess import column_squares
from streampca.typing import Array

SKETCH_ROWS = 32
_LOW_QUANTILE = SKETCH_ROWS / 5  # the chi-square variable is under this with probability 3e-7


def gaussian(count: int, *content: Array) -> Array:
    """G for `count` rows. Seeded by their `content`, it repeats in each run and differs for other rows."""
    seed = [zlib.crc32(np.ascontiguousarray(part).data) for part in content]
    return np.random.default_rng(seed).standard_normal((SKETCH_ROWS, count))


def variance_bounds(images: Array) -> Array:
    """Probable upper bounds on `v @ E @ v`, given `S @ v` as columns."""
    return column_squares(images) / _LOW_QUANTILE


def norm_bound(gram: Array) -> float:
    """A probable upper bound on the largest eigenvalue of E, given `S @ S.T`.

    The many small eigenvalues of E raise all those of `gram` alike, so their mean is taken off.
    """
    values = np.linalg.eigvalsh(gram)
    return float((values[-1] - values).mean() * SKETCH_ROWS / (SKETCH_ROWS - 1) / _LOW_QUANTILE)
