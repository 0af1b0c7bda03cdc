"""Lazy views of a field at several lags, and of a field less its baseline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from streampca.preprocess import Design, SampleMetadata
from streampca.readers.decoding import float_type
from streampca.readers.lazy import (
    SCRATCH_BYTES,
    LazyArray,
    Region,
    as_lazy,
    block_keys,
    index_along,
    is_dask,
    replace_at,
)
from streampca.readers.source import Field
from streampca.readers.subset import chunk_volume
from streampca.typing import Array

LAG = "lag"
T = TypeVar("T")


def _inserted(items: tuple[T, ...], place: int, item: T) -> tuple[T, ...]:
    return (*items[:place], item, *items[place:])


class LaggedArray(LazyArray):
    """An array with a new axis at `place`, along which it is delayed by each of `lags` steps of `axis`.

    It is NaN wherever `outside`, which broadcasts to its shape, is true. That must cover what lies
    beyond the ends.
    """

    def __init__(self, array: LazyArray, axis: int, place: int, lags: Sequence[int], outside: Array) -> None:
        self.array, self.axis, self.place, self.lags, self.outside = array, axis, place, lags, outside
        self.shape, self.dtype = _inserted(array.shape, place, len(lags)), float_type(array.dtype)
        self.remote, self.in_memory = array.remote, array.in_memory

    def read_into(self, region: Region, out: Array) -> None:
        plain, axis = region[: self.place] + region[self.place + 1 :], self.axis
        wanted, held = plain[axis], (0, 0, 0, out)

        def part(values: Array, lag: int, start: int, stop: int) -> Array:
            shift = lag - wanted.start
            return np.asarray(values[index_along(axis, slice(start + shift, stop + shift))])

        for values, lag in zip(np.moveaxis(out, self.place, 0), self.lags[region[self.place]], strict=True):
            start, stop = max(wanted.start - lag, 0), min(wanted.stop - lag, self.array.shape[axis])
            # The steps that the lag before has too are copied from it, which saves decoding them again.
            low, high = max(start, held[1]), min(stop, held[2])
            if low < high:
                part(values, lag, low, high)[...] = part(held[3], held[0], low, high)
            for first, last in [(start, low), (high, stop)] if low < high else [(start, stop)]:
                if first < last:
                    self.array.read_converted(
                        replace_at(plain, axis, slice(first, last)),
                        part(values, lag, first, last),
                    )
            held = lag, start, stop, values
        spans = (
            span if size > 1 else slice(None) for span, size in zip(region, self.outside.shape, strict=True)
        )
        if (outside := self.outside[tuple(spans)]).any():
            np.copyto(out, np.nan, where=outside)


def lag_field(field: Field, sample_dims: Sequence[str], dim: str, lags: Sequence[int], known: Array) -> Field:
    """Give a field the dimension `lag`, as its first feature dimension. A negative lag leads.

    `known` has the shape (*samples, lags) or (*samples, 1). The values are missing where it is false.
    """
    array, axis = field.array, field.dims.index(dim)
    place = next((n for n, name in enumerate(field.dims) if name not in sample_dims), len(field.dims))
    dims, own = _inserted(field.dims, place, LAG), [*sample_dims, LAG]
    outside = ~known.transpose([own.index(name) for name in dims if name in own])
    outside = np.expand_dims(outside, [n for n, name in enumerate(dims) if name not in own])
    field = replace(field, dims=dims, unwritten=np.nan, unchecked=None, sparse_chunks=None)
    if is_dask(array):
        import dask.array as da

        delayed = [da.roll(array, lag, axis).rechunk(array.chunks) for lag in lags]
        stacked = da.stack(delayed, place).rechunk({place: -1})
        chunks = tuple(
            lengths if size > 1 else 1 for lengths, size in zip(stacked.chunks, outside.shape, strict=True)
        )
        stacked = da.where(da.from_array(outside, chunks), np.array(np.nan, float_type(array.dtype)), stacked)
        return replace(field, array=stacked, chunk_sizes=stacked.chunks)
    return replace(
        field,
        array=LaggedArray(as_lazy(array), axis, place, lags, outside),
        chunk_sizes=_inserted(field.chunk_sizes, place, len(lags)),
        read_buffer=field.read_buffer + chunk_volume(field.chunk_sizes) * array.dtype.itemsize,
    )


@dataclass(frozen=True, eq=False)
class Baseline:
    """The mean, climatology and trend of one field: ``origin + design columns @ coefficients``.

    Attributes
    ----------
    axes : list of int
        The field's axes, with those of the samples first.
    origin : ndarray of the features' shape
    coefficients : ndarray of shape (design.width, *features)
    """

    axes: list[int]
    sample_shape: tuple[int, ...]
    design: Design
    samples: SampleMetadata
    origin: Array
    coefficients: Array

    def subtract(self, values: Array, region: Region) -> None:
        """Subtract it in place from the float64 values of a region."""
        spans, count = [region[axis] for axis in self.axes], len(self.sample_shape)
        rows = np.ravel_multi_index(tuple(np.ogrid[tuple(spans[:count])]), self.sample_shape)
        values, cells = values.transpose(self.axes), tuple(spans[count:])
        origin = self.origin[cells]
        coefficients = self.coefficients[(slice(None), *cells)].reshape(self.design.width, origin.size)
        values -= origin
        for key in block_keys(rows.shape, max(1, SCRATCH_BYTES // 8 // max(origin.size, self.design.width))):
            some = rows[key].ravel()
            regressors = self.design.columns(self.samples.take(some), len(some))
            values[key] -= (regressors @ coefficients).reshape(values[key].shape)

    def subtracted(self, block: Array, block_info: Any = None) -> Array:
        """Return a block of a Dask array less the baseline."""
        values = block.astype(np.float64)
        self.subtract(values, tuple(slice(*ends) for ends in block_info[0]["array-location"]))
        return values


class AnomalyArray(LazyArray):
    """An array less its baseline, in float64."""

    dtype = np.dtype(np.float64)

    def __init__(self, array: LazyArray, baseline: Baseline) -> None:
        self.array, self.baseline = array, baseline
        self.shape, self.remote, self.in_memory = array.shape, array.remote, array.in_memory

    def read_into(self, region: Region, out: Array) -> None:
        self.array.read_converted(region, out)
        self.baseline.subtract(out, region)


def anomaly_field(field: Field, baseline: Baseline) -> Field:
    """Subtract a baseline from a field."""
    array = field.array
    if is_dask(array):
        return replace(field, array=array.map_blocks(baseline.subtracted, meta=np.empty((0,) * array.ndim)))
    return replace(field, array=AnomalyArray(as_lazy(array), baseline))
