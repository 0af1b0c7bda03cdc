"""Memory maps that the caller opened. Pages once touched would count against the process until it ends."""

from __future__ import annotations

import mmap
import weakref
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from streampca.readers.lazy import Array, Box, LazyArray, along

_SPAN_BYTES = 8 << 20
_NEIGHBOURS = 2 << 20  # a fault maps the pages around it too


def shared_map(array: Any) -> mmap.mmap | None:
    """The map behind an array, if its pages can be dropped: a copy-on-write map would lose its changes."""
    if not isinstance(array, np.memmap) or array.mode == "c" or not hasattr(mmap, "MADV_DONTNEED"):
        return None
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


class Mapped(LazyArray):
    held = True

    def __init__(self, array: Array, dtype: np.dtype[Any]) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype

    def _give_back(self, part: Array) -> None:
        if (pages := shared_map(self.array)) is not None:  # a pickled copy has none
            origin = byte_bounds(np.frombuffer(pages, np.uint8))[0]
            low, high = (address - origin for address in byte_bounds(part))
            low = max(0, low - _NEIGHBOURS) // mmap.PAGESIZE * mmap.PAGESIZE
            pages.madvise(mmap.MADV_DONTNEED, low, high - low)

    def read(self, box: Box) -> Array:
        part = self.array[box]
        if part.dtype != self.dtype or not (part.size and part.flags.c_contiguous and part.flags.aligned):
            return super().read(box)
        owner = np.frombuffer(part.data.toreadonly(), self.dtype)  # every view of it keeps it alive
        weakref.finalize(owner, self._give_back, part)
        return owner.reshape(part.shape)

    def read_into(self, box: Box, out: Array) -> None:
        part = self.array[box]
        axis = int(np.argmax(np.abs(part.strides) * (np.array(part.shape) > 1)))
        step = max(1, _SPAN_BYTES // max(1, abs(part.strides[axis])))
        for start in range(0, part.shape[axis], step):
            key = along(axis, slice(start, start + step))
            out[key] = part[key]
            self._give_back(part[key])
