"""Uncompressed arrays at a known place in a file: .npy, NetCDF3 and unchunked HDF5."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.lib import format as npy

from streampca.errors import InputError
from streampca.readers.decoding import check_real
from streampca.readers.lazy import SCRATCH_BYTES, Array, Box, LazyArray, along
from streampca.readers.storage import Fetch, File
from streampca.readers.stored import Stored, bare_dims

# Reading through a gap this short costs less than another request.
_LOCAL_GAP, _REMOTE_GAP = 16 << 10, 1 << 20


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


def check_length(file: File, needed: int) -> None:
    if file.size < needed:
        raise InputError(
            f"{file.name} is truncated: it has {file.size} bytes of {needed}; copy or download it again"
        )


class Contiguous(LazyArray):
    """Read with plain reads: a memory map would count the whole file against the process."""

    def __init__(
        self, file: File, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> None:
        self.file, self.offset, self.stored, self.strides = file, offset, dtype, strides
        self.shape, self.dtype, self.remote = shape, dtype.newbyteorder("="), file.remote

    def read_into(self, box: Box, out: Array) -> None:
        start = self.offset + sum(part.start * stride for part, stride in zip(box, self.strides, strict=True))
        self.file.read_ranges(self._read_span, self._spans(start, out))

    def _is_direct(self, out: Array) -> bool:
        steps = zip(out.shape, out.strides, self.strides, strict=True)
        return out.flags.c_contiguous and all(size == 1 or ours == theirs for size, ours, theirs in steps)

    def _spans(self, start: int, out: Array) -> Iterator[tuple[int, int, Array]]:
        """Halve the box until each piece is worth one read."""
        steps = [stride * (size > 1) for size, stride in zip(out.shape, self.strides, strict=True)]
        span = out.itemsize + sum((size - 1) * step for size, step in zip(out.shape, steps, strict=True))
        dense = span <= 2 * out.nbytes or max(steps) <= (_REMOTE_GAP if self.remote else _LOCAL_GAP)
        if (dense and span <= SCRATCH_BYTES) or (not self.remote and self._is_direct(out)):
            yield start, span, out
            return
        axis = steps.index(max(steps))
        half = out.shape[axis] // 2
        yield from self._spans(start, out[along(axis, slice(half))])
        yield from self._spans(start + half * steps[axis], out[along(axis, slice(half, None))])

    def _read_span(self, fetch: Fetch, piece: tuple[int, int, Array]) -> None:
        start, span, out = piece
        if self._is_direct(out) and (self.stored.isnative or span > SCRATCH_BYTES):
            flat = out.reshape(-1)
            fetch(start, span, flat.view(np.uint8))
            if not self.stored.isnative:
                flat[...] = flat.view(self.stored)  # far quicker than byteswap
        else:
            out[...] = np.ndarray(out.shape, self.stored, fetch(start, span), strides=self.strides)


class NpyVariable(Stored):
    named = False

    def __init__(self, file: File) -> None:
        with file.open() as handle:
            version = npy.read_magic(handle)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            self.shape, self.fortran, self.dtype = read_header(handle)
            self.offset = handle.tell()
        self.file, self.what, self.dims, self.attrs = file, file.name, bare_dims(len(self.shape)), {}
        check_real(self.dtype, file.name)
        check_length(file, self.offset + prod(self.shape) * self.dtype.itemsize)

    def raw(self) -> LazyArray:
        order = -1 if self.fortran else 1
        strides = c_strides(self.shape[::order], self.dtype.itemsize)[::order]
        return Contiguous(self.file, self.offset, self.shape, self.dtype, strides)
