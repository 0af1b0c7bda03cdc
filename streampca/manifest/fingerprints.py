"""A sample's fingerprint: the product of its values with a fixed pseudo-random vector.

It is linear, so blocks of any shape add up to it, and it does not depend on chunking or file format.
"""

from __future__ import annotations

from functools import lru_cache
from math import isfinite

import numpy as np

from streampca.readers import Source
from streampca.typing import Array

_TILE = 1 << 19  # values; their float64 copy stays in the cache
_FEW = 1 << 13  # values, for which BLAS wakes no threads
_TILE_ROWS = 16  # at least, so that the vector is read from the cache too
# Relative to a sample's norm: the rounding of the product, and that of values which went through float32.
_EXACT, _SINGLE = 1e-12, 1e-6


@lru_cache(maxsize=4)
def projection(n_features: int) -> Array:
    """Numbers of either sign between 1 and 2, from SplitMix64. Saved models depend on them."""
    bits = np.arange(1, n_features + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    vector = (1 + (bits >> np.uint64(11)) * 2.0**-53) * np.where(bits & np.uint64(1), 1, -1)
    vector.flags.writeable = False
    return np.asarray(vector)


def finite(values: Array) -> Array:
    """Missing values count as zero."""
    if values.dtype.char not in "efd":
        return np.where(np.isfinite(values), values, 0)
    # A product of the bits has no branches, and so is several times quicker where a mask is ragged.
    return np.asarray(values.view(f"u{values.itemsize}") * np.isfinite(values)).view(values.dtype)


def project(values: Array, vector: Array) -> Array:
    """The fingerprint of each row, in float64."""
    count, width = values.shape
    # A stream asks for each sample, so few values must take microseconds.
    if values.size <= _FEW and isfinite(np.vdot(values, values)):
        return np.asarray(values.astype(float, copy=False).dot(vector))
    columns = max(1, min(width, _TILE // max(1, min(count, _TILE_ROWS))))
    rows, found = _TILE // columns, np.zeros(count)
    buffer = np.empty(min(rows, count) * columns)
    for left in range(0, width, columns):
        masked = False  # a mask is in every tile of a panel, so only the first is tried as it is
        for top in range(0, count, rows):
            tile, part = values[top : top + rows, left : left + columns], vector[left : left + columns]
            double = tile = finite(tile) if masked else tile
            if tile.dtype != buffer.dtype:
                np.copyto(double := buffer[: tile.size].reshape(tile.shape), tile)
            with np.errstate(all="ignore"):
                if not isfinite((prints := double @ part).sum()):
                    masked, prints = True, finite(double) @ part
            found[top : top + rows] += prints
    return found


def value_type(source: Source) -> str:
    """How a source holds its values, as far as that decides their rounding."""
    if any(field.packed for field in source.fields):
        return "packed"
    dtypes = [field.array.dtype for field in source.fields]
    return "float32" if any(dtype.kind == "f" and dtype.itemsize < 8 for dtype in dtypes) else "float64"


def tolerance(ours: str, theirs: str) -> float:
    """How far the fingerprints of one sample may differ between two value types, relative to its norm."""
    return _EXACT if ours == theirs != "packed" else _SINGLE
