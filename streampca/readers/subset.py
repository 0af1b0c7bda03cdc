"""Lazy views of some positions of a source, which read only the chunks that hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from math import prod
from typing import Any, TypeAlias

import numpy as np

from streampca.readers.decoding import float_type
from streampca.readers.lazy import (
    SCRATCH_BYTES,
    LazyArray,
    Region,
    SlicedArray,
    SqueezedArray,
    as_lazy,
    index_along,
    is_dask,
    thread_map,
)
from streampca.readers.source import ChunkSizes, Field, Source
from streampca.readers.sparse import READ_AT_ONCE, SparseArray, SparseSubset
from streampca.typing import Array

# Ascending positions along one axis.
Positions: TypeAlias = "Array | slice"

_SKIPPED_BYTES = 1 << 16  # of unchunked values, which are quicker to read through than to seek past


def chunk_numbers(positions: Array, chunk_sizes: int | tuple[int, ...]) -> Array:
    """The chunk that each position lies in."""
    if isinstance(chunk_sizes, int):
        return positions // chunk_sizes
    return np.searchsorted(np.cumsum(chunk_sizes), positions, "right")


def chunk_volume(chunk_sizes: ChunkSizes) -> int:
    return prod(sizes if isinstance(sizes, int) else max(sizes, default=1) for sizes in chunk_sizes)


def pieces(
    positions: Sequence[Array], chunk_sizes: ChunkSizes, itemsize: int, limit: int = SCRATCH_BYTES
) -> Iterator[Region]:
    """Split the product of positions into pieces that are each best read at once, as ranges of the positions.

    A piece spans whole chunks, none that it does not need, and at most `limit` bytes unless one has more.
    """
    unchunked, spans, splits = chunk_volume(chunk_sizes) == 1, [], []
    for index, sizes in zip(positions, chunk_sizes, strict=True):
        numbers = chunk_numbers(index, sizes)
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        splits.append((starts, numbers[starts]))
        spans.append(int((index[np.append(starts[1:], len(index)) - 1] - index[starts]).max()) + 1)
    runs: list[list[slice]] = []
    for axis, (index, (starts, numbers)) in reversed(list(enumerate(zip(positions, splits, strict=True)))):
        line = itemsize * prod(spans) // spans[axis]
        apart = np.diff(numbers, prepend=numbers[0]) > 1 + unchunked * _SKIPPED_BYTES // line
        first = np.maximum.accumulate(np.where(apart, index[starts], index[0]))
        parts = (index[starts] - first) // max(1, limit // line)
        edges = np.append(starts[apart | (np.diff(parts, prepend=-1) != 0)], len(index))
        spans[axis] = int((index[edges[1:] - 1] - index[edges[:-1]]).max()) + 1
        runs.insert(0, [slice(*pair) for pair in pairwise(edges.tolist())])
    return product(*runs)


class SubsetArray(LazyArray):
    """Ascending positions along some axes of an array that has these chunks."""

    def __init__(self, array: LazyArray, positions: Mapping[int, Array], chunk_sizes: ChunkSizes) -> None:
        self.array, self.positions, self.chunk_sizes = array, positions, chunk_sizes
        self.shape = tuple(
            len(positions[n]) if n in positions else size for n, size in enumerate(array.shape)
        )
        self.dtype, self.remote, self.in_memory = array.dtype, array.remote, array.in_memory

    def _positions_in(self, region: Region) -> list[Array]:
        return [
            self.positions[axis][span] if axis in self.positions else np.arange(span.start, span.stop)
            for axis, span in enumerate(region)
        ]

    def read_into(self, region: Region, out: Array) -> None:
        positions = self._positions_in(region)

        def read_piece(piece: Region) -> None:
            wanted = [index[span] for index, span in zip(positions, piece, strict=True)]
            cover = tuple(slice(int(index[0]), int(index[-1]) + 1) for index in wanted)
            gapped = [axis for axis, index in enumerate(wanted) if index[-1] - index[0] >= len(index)]
            if not gapped:
                self.array.read_into(cover, out[piece])
                return
            values = self.array.read(cover)
            for axis in gapped:
                values = values.take(wanted[axis] - wanted[axis][0], axis)
            out[piece] = values

        if all(index[-1] - index[0] < len(index) for index in positions):
            read_piece((slice(None),) * self.ndim)
        else:
            thread_map(read_piece, pieces(positions, self.chunk_sizes, self.dtype.itemsize), self.remote)


class MaskedArray(LazyArray):
    """An array with NaN wherever `outside`, which broadcasts to its shape, is true."""

    def __init__(self, array: LazyArray, outside: Array) -> None:
        self.array, self.outside = array, outside
        self.shape, self.dtype, self.remote = array.shape, float_type(array.dtype), array.remote

    def read_into(self, region: Region, out: Array) -> None:
        out[...] = self.array.read(region)
        np.copyto(out, np.nan, where=np.broadcast_to(self.outside, self.shape)[region])


def _simplified(index: Positions) -> Positions:
    """Consecutive positions as a slice."""
    if isinstance(index, slice) or (index.size and index[-1] - index[0] >= index.size):
        return index
    return slice(int(index[0]), int(index[-1]) + 1) if index.size else slice(0, 0)


def count_before(index: Positions, ends: Array) -> Array:
    """How many of the selected positions lie before each of `ends`."""
    if isinstance(index, slice):
        return np.asarray(np.clip(ends, index.start, index.stop) - index.start)
    return np.searchsorted(index, ends)


def _chunks_taken(chunk_sizes: int | tuple[int, ...], size: int, index: Positions) -> int | tuple[int, ...]:
    if chunk_sizes == 1:
        return 1
    edges = (
        np.arange(0, size + chunk_sizes, chunk_sizes)
        if isinstance(chunk_sizes, int)
        else np.cumsum((0, *chunk_sizes))
    )
    return tuple(count for count in np.diff(count_before(index, edges)).tolist() if count) or 1


def _take_sparse(field: Field, array: SparseArray, by_axis: Mapping[int, Positions]) -> Field:
    kept = (
        np.arange(size)[by_axis[axis]] if axis in by_axis else None for axis, size in enumerate(array.shape)
    )
    subset = SparseSubset(array, *kept) if by_axis else array
    skipped = min(READ_AT_ONCE, prod(array.shape) - prod(subset.shape)) * (array.dtype.itemsize + 4)
    return replace(
        field, array=subset, chunk_sizes=(1, max(1, subset.shape[1])), read_buffer=field.read_buffer + skipped
    )


def _taken_column(read: Callable[[], Array], index: Positions) -> Array:
    return read()[index]


def take_field(field: Field, indexers: Mapping[str, Positions]) -> Field:
    """Select ascending positions along those of these dimensions that the field has."""
    by_axis = {
        field.dims.index(dim): _simplified(index) for dim, index in indexers.items() if dim in field.dims
    }
    if isinstance(field.array, SparseArray):
        return _take_sparse(field, field.array, by_axis)

    def taken(array: Any) -> Any:
        sizes, scattered = list(field.chunk_sizes), {}
        for axis, index in by_axis.items():
            if is_dask(array) or (isinstance(index, slice) and isinstance(array, np.ndarray)):
                array = array[index_along(axis, index)]
            elif isinstance(index, slice):
                array, sizes[axis] = SlicedArray(as_lazy(array), axis, index), chunk_sizes[axis]
            else:
                scattered[axis] = index
        return SubsetArray(as_lazy(array), scattered, tuple(sizes)) if scattered else array

    chunk_sizes = tuple(
        _chunks_taken(sizes, field.array.shape[axis], by_axis[axis]) if axis in by_axis else sizes
        for axis, sizes in enumerate(field.chunk_sizes)
    )
    array, unchecked = taken(field.array), None if field.unchecked is None else taken(field.unchecked)
    view = replace(
        field, array=array, unchecked=unchecked, chunk_sizes=array.chunks if is_dask(array) else chunk_sizes
    )
    if not (set(field.dims) & indexers.keys()):
        return view
    if (chunks := field.sparse_chunks) is not None and chunks.dense is field.array:
        view = replace(view, sparse_chunks=replace(chunks, dense=array, given=taken(chunks.array)))
    whole, part = chunk_volume(field.chunk_sizes), max(1, chunk_volume(view.chunk_sizes))
    return replace(
        view,
        read_buffer=max(field.read_buffer, whole * field.array.dtype.itemsize * (whole > 2 * part)),
        read_ratio=field.read_ratio * max(1, whole / part),
    )


def take(source: Source, indexers: Mapping[str, Positions]) -> Source:
    """A lazy view of the values and labels at ascending positions along some dimensions."""
    indexers, files = {dim: _simplified(index) for dim, index in indexers.items()}, source.files
    if source.sample_dims and (index := indexers.get(source.sample_dims[0])) is not None:
        spans = count_before(index, np.array([(file.start, file.stop) for file in files], int)).tolist()
        files = tuple(
            replace(file, start=start, stop=stop) for file, (start, stop) in zip(files, spans, strict=True)
        )
    return replace(
        source,
        fields=tuple(take_field(field, indexers) for field in source.fields),
        labels=None if source.labels is None else source.labels.isel(indexers, missing_dims="ignore"),
        files=files,
        annotations={
            key: partial(_taken_column, read, indexers[key[0]]) if key[0] in indexers else read
            for key, read in source.annotations.items()
        },
    )


def take_along(source: Source, dim: str, positions: Positions) -> Source:
    """A lazy view of the samples at ascending positions along one sample dimension."""
    return take(source, {dim: positions})


def squeeze_field(field: Field, dim: str) -> Field:
    """Remove a dimension of length one, if the field has it."""
    if dim not in field.dims:
        return field
    axis = field.dims.index(dim)

    def squeezed(array: Any) -> Any:
        if is_dask(array) or isinstance(array, np.ndarray):
            return array[(*index_along(axis, 0), ...)]
        return None if array is None else SqueezedArray(as_lazy(array), axis)

    return replace(
        field,
        dims=field.dims[:axis] + field.dims[axis + 1 :],
        chunk_sizes=field.chunk_sizes[:axis] + field.chunk_sizes[axis + 1 :],
        array=squeezed(field.array),
        unchecked=squeezed(field.unchecked),
    )


def mask_field(field: Field, outside: Array) -> Field:
    """Make the values missing where `outside`, which broadcasts to the field's shape, is true."""

    def masked(array: Any) -> Any:
        if is_dask(array):
            return np.where(outside, np.array(np.nan, float_type(array.dtype)), array)
        return None if array is None else MaskedArray(as_lazy(array), outside)

    return replace(field, array=masked(field.array), unchecked=masked(field.unchecked))
