"""Large buffers that a lane uses again. The allocator would return each, and the system zero it anew."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

RECYCLED_BYTES = 32 << 20  # glibc keeps freed buffers up to this size by itself

_lane = threading.local()


@contextmanager
def reusing_buffers() -> Iterator[None]:
    """Meanwhile, this thread's `new_buffer` takes memory that nothing refers to any more."""
    outer, _lane.free = getattr(_lane, "free", None), []
    try:
        yield
    finally:
        _lane.free.clear()
        _lane.free = outer


def new_buffer(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    size, free = prod(shape) * dtype.itemsize, getattr(_lane, "free", None)
    if free is None or size < RECYCLED_BYTES:
        return np.empty(shape, dtype)
    free.sort(key=len)
    place = next((i for i, memory in enumerate(free) if size <= len(memory) <= 1.25 * size), None)
    if place is None:
        free.clear()  # so that the lane never holds more than it has had in use at once
    # Encoded chunks vary in size, and pages that are never touched cost nothing.
    memory = np.empty(size + size // 16, np.uint8) if place is None else free.pop(place)
    owner = np.frombuffer(memory.data, dtype, prod(shape))  # every view of it keeps it alive
    weakref.finalize(owner, free.append, memory)
    return owner.reshape(shape)
