"""Deflated HDF5 chunks, found by HDF5's own index and decoded outside its lock."""

from __future__ import annotations

from math import prod
from typing import Any

import deflate
import h5py
import numpy as np
from h5py.h5z import FILTER_DEFLATE, FILTER_SHUFFLE

from streampca.readers.lazy import Array, Box, LazyArray, chunk_overlaps
from streampca.readers.storage import Fetch, File

_PIPELINES = ((), (FILTER_DEFLATE,), (FILTER_SHUFFLE,), (FILTER_SHUFFLE, FILTER_DEFLATE))
_CACHED_VALUES = 1 << 16
_SMALLEST_CHUNK = 8 << 10  # below this, HDF5's loop over chunks beats Python's


def is_plain(dataset: Any) -> bool:
    """Whether the bytes are NumPy's own, at offsets counted from the start of this file."""
    return bool(
        dataset.dtype.kind in "fiu"
        and dataset.dtype.itemsize <= 8
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        and not dataset.file.userblock_size
    )


def filters(dataset: Any) -> tuple[int, ...]:
    plist = dataset.id.get_create_plist()
    return tuple(plist.get_filter(i)[0] for i in range(plist.get_nfilters()))


def _interleave(planes: Array, out: Array) -> Array:
    """Shifts and ors are vectorised, where copying byte by byte is not."""
    half = len(planes) // 2
    if not half:
        out[...] = planes[0]
        return out
    low, high = (
        part[0] if half == 1 else _interleave(part, np.empty(len(out), f"<u{half}"))
        for part in (planes[:half], planes[half:])
    )
    out[...] = high
    out <<= 8 * half
    out |= low
    return out


def unshuffle(data: Any, out: Array) -> None:
    """Interleave the byte planes of `data` into the contiguous array `out`."""
    planes = np.frombuffer(data, np.uint8).reshape(out.itemsize, out.size)
    words = out.reshape(-1).view(f"<u{out.itemsize}")
    for start in range(0, out.size, _CACHED_VALUES):
        _interleave(planes[:, start : start + _CACHED_VALUES], words[start : start + _CACHED_VALUES])


def chunk_index(dataset: Any) -> Array | None:
    """For each chunk: its offset, its size (0 if never written) and the filters that it skipped."""
    # HDF5 gives wrong places where an axis other than the first may grow without limit.
    if dataset.chunks is None or None in dataset.maxshape[1:]:
        return None
    grid = [-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    index, rows = np.zeros((*grid, 3), np.int64), list[tuple[int, ...]]()
    dataset.id.chunk_iter(lambda c: rows.append((*c.chunk_offset, c.byte_offset, c.size, c.filter_mask)))
    table = np.array(rows, np.int64).reshape(-1, dataset.ndim + 3)
    table = table[(table[:, :-3] < dataset.shape).all(axis=1)]
    index[tuple((table[:, :-3] // dataset.chunks).T)] = table[:, -3:]
    return index


class DeflatedChunks(LazyArray):
    """Chunks of plain numbers that are at most shuffled and deflated."""

    def __init__(self, file: File, dataset: Any, index: Array) -> None:
        self.file, self.remote, self.filters, self.index = file, file.remote, filters(dataset), index
        self.shape, self.chunks, self.stored = dataset.shape, dataset.chunks, dataset.dtype
        self.dtype, self.fill = self.stored.newbyteorder("="), dataset.fillvalue

    @classmethod
    def of(cls, file: File, dataset: Any) -> DeflatedChunks | None:
        """None for any other layout."""
        if dataset.chunks is None or filters(dataset) not in _PIPELINES:
            return None
        size = prod(dataset.chunks) * dataset.dtype.itemsize
        many_small = size < _SMALLEST_CHUNK and prod(dataset.shape) > 8 * prod(dataset.chunks)
        if many_small or (index := chunk_index(dataset)) is None:
            return None
        # A file may leave the chunks at its edges unfiltered, and says so nowhere that h5py shows.
        ragged = [axis for axis, n in enumerate(dataset.chunks) if dataset.shape[axis] % n]
        if filters(dataset) and any((index[..., 1].take(-1, axis) == size).any() for axis in ragged):
            return None
        return cls(file, dataset, index)

    def read_into(self, box: Box, out: Array) -> None:
        def read_chunk(fetch: Fetch, overlap: tuple[tuple[int, ...], Box, Box]) -> None:
            position, inside, target = overlap
            offset, size, skipped = self.index[position].tolist()
            if size:
                self._decode(fetch(offset, size), skipped, inside, out[target])
            else:
                out[target] = self.fill

        self.file.read_ranges(read_chunk, chunk_overlaps(box, self.chunks))

    def _decode(self, data: Any, skipped: int, inside: Box, out: Array) -> None:
        applied = [code for bit, code in enumerate(self.filters) if not skipped >> bit & 1]
        if FILTER_DEFLATE in applied:
            data = deflate.zlib_decompress(data, prod(self.chunks) * self.stored.itemsize)
        if FILTER_SHUFFLE not in applied:
            out[...] = np.frombuffer(data, self.stored).reshape(self.chunks)[inside]
        elif out.shape == self.chunks and out.flags.c_contiguous and self.stored.isnative:
            unshuffle(data, out)
        else:
            chunk = np.empty(self.chunks, self.stored)
            unshuffle(data, chunk)
            out[...] = chunk[inside]
