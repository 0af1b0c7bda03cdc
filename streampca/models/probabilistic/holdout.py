"""Holding out a random tenth of the values, as a lazy view of the data that has gaps in their place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from streampca.models.hashing import random_keys
from streampca.readers import Source
from streampca.readers.decoding import float_type
from streampca.readers.lazy import LazyArray, Region, as_lazy, block_keys, is_dask
from streampca.typing import Array

N_FOLDS = 10

_FOLD_KEYS = (1 << 32) // N_FOLDS
_HASHED_VALUES = 1 << 14  # at a time


@dataclass(frozen=True)
class Fold:
    """One of `N_FOLDS` disjoint random sets of values. Only its row and column decide where a value goes."""

    number: int
    seed: int

    def keys(self, rows: Array, columns: Array) -> Array:
        """Return a random uint32 for each of the values whose rows and columns broadcast together."""
        first, second = (
            random_keys(2 * index + side, self.seed).astype(np.uint32) | np.uint32(1)
            for side, index in enumerate((rows, columns))
        )
        return np.asarray(first * second)

    def holds(self, keys: Array) -> Array:
        """Return a mask of the keys that are in this fold."""
        return np.asarray(keys - np.uint32(self.number * _FOLD_KEYS) < _FOLD_KEYS)

    def hidden_in(self, source: Source) -> Source:
        """Return a view of the source in which this fold's values are NaN."""
        fields, first_column = [], 0
        for field in source.fields:
            sample_axes = tuple(field.dims.index(dim) for dim in source.sample_dims)
            hide = _Hide(self, field.array.shape, sample_axes, first_column)
            array: Any = field.array
            if is_dask(array):
                dtype = float_type(array.dtype)
                array = array.map_blocks(
                    partial(_hide_in_chunk, hide), meta=np.empty((0,) * array.ndim, dtype)
                )
            else:
                array = _HiddenArray(as_lazy(array), hide)
            buffer = field.read_buffer + 32 * _HASHED_VALUES
            fields.append(replace(field, array=array, unchecked=None, read_buffer=buffer))
            first_column += prod(source.feature_sizes(field).values())
        return replace(source, fields=tuple(fields))


@dataclass(frozen=True)
class _Hide:
    """What puts NaN in place of a fold's values, in any region of one field."""

    fold: Fold
    shape: tuple[int, ...]
    sample_axes: tuple[int, ...]
    first_column: int

    def __call__(self, values: Array, region: Region) -> None:
        grid = np.ix_(*(np.arange(span.start, span.stop) for span in region))
        feature_axes = [axis for axis in range(len(self.shape)) if axis not in self.sample_axes]
        for piece in block_keys(values.shape, _HASHED_VALUES):
            part = [_distinct(np.broadcast_to(index, values.shape)[piece]) for index in grid]
            rows, columns = self._flat(part, self.sample_axes), self._flat(part, feature_axes)
            hidden = self.fold.holds(self.fold.keys(rows, columns + self.first_column))
            np.copyto(values[piece], np.nan, where=hidden)

    def _flat(self, grid: Sequence[Array], axes: Sequence[int]) -> Array:
        """Number the points of a grid along some of the axes, in C order."""
        numbers = np.zeros(1, np.int64)
        for axis in axes:
            numbers = numbers * self.shape[axis] + grid[axis]
        return numbers


def _distinct(index: Array) -> Array:
    """Undo a broadcast, so that each row and column is hashed only once."""
    return index[tuple(slice(None if stride else 1) for stride in index.strides)]


def _hide_in_chunk(hide: _Hide, chunk: Array, block_info: Any = None) -> Array:
    values = chunk.astype(float_type(chunk.dtype))
    hide(values, tuple(slice(*span) for span in block_info[0]["array-location"]))
    return values


class _HiddenArray(LazyArray):
    """An array with NaN in place of a fold's values."""

    def __init__(self, array: LazyArray, hide: _Hide) -> None:
        self.array, self.hide = array, hide
        self.shape, self.dtype = array.shape, float_type(array.dtype)
        self.remote, self.in_memory = array.remote, array.in_memory

    def read_into(self, region: Region, out: Array) -> None:
        if self.array.dtype == out.dtype:
            self.array.read_into(region, out)
        else:
            out[...] = self.array.read(region)
        self.hide(out, region)
