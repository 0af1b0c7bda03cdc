"""Lazy weighted means over consecutive runs of steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from streampca.readers.lazy import (
    SCRATCH_BYTES,
    ConcatenatedArray,
    LazyArray,
    Region,
    as_lazy,
    chunk_lengths,
    index_along,
    is_dask,
    replace_at,
)
from streampca.readers.source import ChunkSizes, Field
from streampca.readers.subset import chunk_numbers, chunk_volume, pieces, take_field
from streampca.typing import Array

_FLOAT64 = np.dtype(np.float64)
_SUMMED_VALUES = 1 << 17  # at a time, so that their float64 copy stays in the cache


def _add_to_mean(mean: Array, weight: float, values: Array, weights: Array) -> None:
    """Update in place a `mean` of this `weight` with the steps along the first axis of `values`.

    It sums differences from the mean, so that a constant stays exactly constant.
    """
    if not weight:
        mean[...] = values[0]
    count = max(1, _SUMMED_VALUES // mean.size)
    with np.errstate(invalid="ignore"):  # an infinity leaves a gap
        for start in range(0, len(values), count):
            some, differences = weights[start : start + count], values[start : start + count] - mean
            weight += some.sum()
            mean += np.tensordot(some / weight, differences, 1)


class AveragedArray(LazyArray):
    """The weighted means of the steps between each pair of `edges`, in float64. A gap in a step is kept."""

    dtype = _FLOAT64

    def __init__(self, array: LazyArray, axis: int, edges: Array, weights: Array, chunks: ChunkSizes) -> None:
        self.array, self.axis, self.edges, self.weights, self.chunks = array, axis, edges, weights, chunks
        self.shape, self.remote = replace_at(array.shape, axis, len(edges) - 1), array.remote

    def with_children(self, arrays: Sequence[LazyArray]) -> LazyArray:
        return self  # a mean would hide unwritten values, so the check for them must stay

    def read_into(self, region: Region, out: Array) -> None:
        axis, wanted = self.axis, region[self.axis]
        edges = self.edges[wanted.start : wanted.stop + 1]
        steps = replace_at(region, axis, slice(int(edges[0]), int(edges[-1])))
        positions = [np.arange(span.start, span.stop) for span in steps]
        for piece in pieces(positions, self.chunks, self.array.dtype.itemsize):
            cover = tuple(
                slice(a.start + b.start, a.start + b.stop) for a, b in zip(steps, piece, strict=True)
            )
            values = np.moveaxis(self.array.read(cover), axis, 0)
            means = np.moveaxis(out[replace_at(piece, axis, slice(None))], axis, 0)
            start, stop = cover[axis].start, cover[axis].stop
            for period in range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, stop)):
                low, high = max(edges[period], start), min(edges[period + 1], stop)
                before = self.weights[edges[period] : low].sum()
                _add_to_mean(
                    means[period, ...], before, values[low - start : high - start], self.weights[low:high]
                )


def _block_means(block: Array, weights: Array, periods: Array, axis: int) -> Array:
    """The mean of each period's steps in one block."""
    edges = np.append(np.flatnonzero(np.diff(periods.ravel(), prepend=-1)), periods.size)
    return AveragedArray(as_lazy(np.asarray(block)), axis, edges, weights.ravel(), (1,) * block.ndim)[...]


def _dask_means(array: Any, axis: int, edges: Array, weights: Array) -> Any:
    """Average within each chunk, and then the means of any period that spans several."""
    import dask.array as da

    def within_chunks(array: Any, weights: Array, periods: Array) -> tuple[Any, Array]:
        lengths, shape = array.chunks[axis], replace_at((1,) * array.ndim, axis, -1)
        chunks = np.repeat(np.arange(len(lengths)), lengths)
        starts = np.flatnonzero(np.diff(periods, prepend=-1) | np.diff(chunks, prepend=-1))
        along = (
            da.from_array(a.reshape(shape), replace_at(shape, axis, lengths)) for a in (weights, periods)
        )
        counts = tuple(np.bincount(chunks[starts], minlength=len(lengths)).tolist())
        meta = np.empty((0,) * array.ndim)
        means = da.map_blocks(
            _block_means, array, *along, axis, chunks=replace_at(array.chunks, axis, counts), meta=meta
        )
        return means, starts

    periods = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    means, starts = within_chunks(array, weights, periods)
    if len(starts) == len(edges) - 1:
        return means
    firsts = np.flatnonzero(np.diff(periods[starts], prepend=-1))
    firsts = firsts[np.diff(chunk_numbers(firsts, means.chunks[axis]), prepend=-1) > 0]
    means = means.rechunk({axis: tuple(np.diff(firsts, append=len(starts)).tolist())})
    return within_chunks(means, np.add.reduceat(weights, starts), periods[starts])[0]


def average_field(field: Field, dim: str, edges: Array, weights: Array) -> Field:
    """Replace a field's steps by their weighted means between each pair of `edges`, which span them all."""
    axis, array = field.dims.index(dim), field.array
    field = replace(field, unwritten=np.nan, unchecked=None)
    if len(edges) < 2:
        empty = np.empty(replace_at(array.shape, axis, 0))
        return replace(field, array=empty, chunk_sizes=(1,) * array.ndim)
    if is_dask(array):
        means = _dask_means(array, axis, edges, weights)
        return replace(field, array=means, chunk_sizes=means.chunks)
    # The periods that start in one chunk make a chunk.
    counts = np.unique(chunk_numbers(edges[:-1], field.chunk_sizes[axis]), return_counts=True)[1]
    return replace(
        field,
        array=AveragedArray(as_lazy(array), axis, edges, weights, field.chunk_sizes),
        chunk_sizes=replace_at(field.chunk_sizes, axis, tuple(counts.tolist()) if counts.max() > 1 else 1),
        read_buffer=field.read_buffer
        + chunk_volume(field.chunk_sizes) * array.dtype.itemsize
        + SCRATCH_BYTES,
        read_ratio=field.read_ratio * len(weights) / (len(edges) - 1) * array.dtype.itemsize / 8,
    )


def insert_steps(field: Field, dim: str, places: Array, steps: Array) -> Field:
    """Insert the `steps`, which have the field's dimensions, each before one of the ascending `places`."""
    axis, parts = field.dims.index(dim), []
    for number, span in enumerate(pairwise([0, *places.tolist(), field.sizes[dim]])):
        if span[0] < span[1]:
            part = take_field(field, {dim: slice(*span)})
            parts.append((part.array, chunk_lengths(part.chunk_sizes[axis], span[1] - span[0])))
        if number < len(places):
            parts.append((steps[index_along(axis, slice(number, number + 1))], (1,)))
    if is_dask(field.array):
        import dask.array as da

        joined = da.concatenate([array for array, _ in parts], axis)
        return replace(field, array=joined, chunk_sizes=joined.chunks)
    return replace(
        field,
        array=ConcatenatedArray([as_lazy(array) for array, _ in parts], axis),
        chunk_sizes=replace_at(field.chunk_sizes, axis, tuple(n for _, lengths in parts for n in lengths)),
    )
