"""Detecting the parts of a chunked array that were lost or never written.

Those read as the array's fill value, often 0, which may also be real data. It counts as data only if it
also occurs amid other values of the same sample.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from streampca.readers.decoding import float_type
from streampca.readers.lazy import LazyArray, Region, chunk_overlaps
from streampca.readers.source import AbsentChunks, Source
from streampca.typing import Array

_RUN = 8  # equal values in a row that chance does not explain
_PROBE_STEP = 128
_SEARCHED_BYTES, _SEARCHED_CHUNKS = 64 << 20, 256
# Rounding alone gives a packed variable many of each value.
_COMMON, _COMMON_IF_PACKED = 1e-4, 1e-2


@dataclass(frozen=True, eq=False)
class FillValue:
    """The value that an array shows where nothing is stored, and the tests of whether it is data.

    Attributes
    ----------
    array : LazyArray
        The decoded values.
    what : str
        The variable, for messages.
    value : float
        The decoded fill value.
    step : float
        The spacing of packed values; 0 if they are not packed.
    absent : ndarray of bool or None
        For each chunk, whether it is absent; None if that is not known.
    conflicting : bool
        Whether chunks are absent although the array declares a different missing value.
    """

    array: LazyArray
    what: str
    value: float
    step: float
    chunks: tuple[int, ...]
    sample_axis: int
    absent: Array | None = None
    conflicting: bool = False

    @cached_property
    def n_absent(self) -> int:
        return 0 if self.absent is None else int(self.absent.sum())

    def _equals(self, values: Array) -> Array:
        return np.asarray(np.abs(values - self.value) < self.step / 2 if self.step else values == self.value)

    def _runs(self, filled: Array) -> Array:
        """A mask of the fill values that lie in a long run, or that span a narrow chunk."""
        from scipy.ndimage import maximum_filter1d, minimum_filter1d

        found = np.zeros_like(filled)
        if filled.ndim != len(self.chunks):  # a selection has dropped an axis
            lengths = dict.fromkeys(range(filled.ndim), min(_RUN, max(self.chunks)))
        else:
            least = [min(_RUN, max(self.chunks))] * (filled.ndim - 1) + [min(2, max(self.chunks))]
            lengths = {axis: min(_RUN, n) for axis, n in enumerate(self.chunks) if n >= least[axis]}
        for axis, length in lengths.items():
            cores = minimum_filter1d(filled, length, axis, mode="constant")
            found |= maximum_filter1d(cores, length, axis, mode="constant", origin=length % 2 - 1)
        return found

    def _stored_chunks(self) -> Iterator[Array]:
        """A sample of the stored chunks, spread over the array."""
        grid = [-(-size // step) for size, step in zip(self.array.shape, self.chunks, strict=True)]
        numbers = range(prod(grid)) if self.absent is None else np.flatnonzero(~self.absent)
        most = min(_SEARCHED_CHUNKS, 2 + _SEARCHED_BYTES // (prod(self.chunks) * self.array.dtype.itemsize))
        for place in np.linspace(0, len(numbers) - 1, min(most, len(numbers))).astype(int):
            corner = np.multiply(np.unravel_index(numbers[place], grid), self.chunks).tolist()
            yield self.array[tuple(slice(at, at + n) for at, n in zip(corner, self.chunks, strict=True))]

    def _amid_data(self, filled: Array) -> Array:
        """A mask of the fill values in one chunk that are in a sample with other values."""
        features = tuple(axis for axis in range(filled.ndim) if axis != self.sample_axis)
        if filled.size > filled.shape[self.sample_axis]:
            return np.asarray(filled & ~filled.all(axis=features, keepdims=True))
        # With one feature in a chunk, only a later sample shows that the writer had come this far.
        return np.asarray(
            filled & np.logical_or.accumulate(~filled.ravel()[::-1])[::-1].reshape(filled.shape)
        )

    def _absent_chunks_are_counts(self) -> bool:
        """Whether absent chunks are plausibly real counts, as when some sensors are off.

        The data must be integers that come within one of the fill value. Each absent chunk must have stored
        chunks in the same samples, and the last samples must be complete.
        """
        if self.absent is None or not self.n_absent or self.array.dtype.kind not in "iu":
            return False
        steps = np.moveaxis(self.absent, self.sample_axis, 0).reshape(self.absent.shape[self.sample_axis], -1)
        if steps.all(axis=1).any() or steps[-1].any():
            return False
        return any((np.abs(values - self.value) == 1).any() for values in self._stored_chunks())

    @cached_property
    def is_data(self) -> bool:
        """Whether the fill value occurs as real data, judged from a sample of the chunks."""
        if self.conflicting:
            return False
        if self._absent_chunks_are_counts():
            return True
        searched = found = samples = 0
        in_runs = False
        for values in self._stored_chunks():
            amid = self._amid_data(self._equals(values))
            searched, found = searched + values.size, found + int(np.count_nonzero(amid))
            # One such sample may be the one that a writer left half done.
            samples += len(np.unique(np.nonzero(amid)[self.sample_axis]))
            in_runs = in_runs or bool(found and self._runs(amid).any())
            enough = samples >= min(2, self.array.shape[self.sample_axis])
            if enough and (in_runs or found >= searched * (_COMMON_IF_PACKED if self.step else _COMMON)):
                return True
        return False

    def in_absent_chunks(self, values: Array, region: Region) -> Array | None:
        """A mask of the fill values of a region that lie in absent chunks; None if it meets none."""
        if self.absent is None:
            return None
        lacking = [target for at, _, target in chunk_overlaps(region, self.chunks) if self.absent[at]]
        if not lacking:
            return None
        found = np.zeros(values.shape, bool)
        for target in lacking:
            found[target] = self._equals(values[target])
        return found

    def unwritten(self, values: Array, region: Region | None = None) -> Array | None:
        """A mask of the unwritten values, or None if there are none. `region` is their place, if known."""
        if not values.size or vars(self).get("is_data"):
            return None
        absent = None if region is None else self.in_absent_chunks(values, region)
        probes = values[..., :: min(self.chunks[-1], _PROBE_STEP)], values[..., -1:]
        if absent is None and not any(self._equals(probe).any() for probe in probes):
            return None
        found = self._runs(self._equals(values))
        if absent is not None:
            found |= absent
        return found if found.any() and not self.is_data else None

    @cached_property
    def found_unwritten(self) -> bool:
        """Whether a search of the stored chunks finds an unwritten part."""
        return any(self.unwritten(values) is not None for values in self._stored_chunks())

    def error(self, remedy: str = "") -> AbsentChunks:
        count = self.n_absent
        where = (
            f"{count} chunk(s) of {self.what} are absent" if count else f"part of {self.what} seems unwritten"
        )
        why = "which is not its missing value" if self.conflicting else "which does not occur amid its data"
        return AbsentChunks(
            f"{where} and would read as {self.value:g}, {why}: "
            + (remedy or "set absent_chunks='missing' to leave that out, or absent_chunks='fill' to take it")
        )

    def refuse(self, values: Array, region: Region | None = None) -> Array:
        """Return the values, or raise if any is unwritten."""
        if self.unwritten(values, region) is not None:
            raise self.error()
        return values

    def mask(self, values: Array, region: Region | None = None) -> Array:
        """The values as floats, with NaN where they are unwritten."""
        found = self.unwritten(values, region)
        if found is None and region is not None:
            found = self.in_absent_chunks(values, region)
        values = values.astype(float_type(values.dtype), copy=False)
        return values if found is None else np.where(found, np.nan, values)


class FillCheckedArray(LazyArray):
    """An array that raises on reading an unwritten part or, with `missing`, gives NaN there.

    `aligned` says that it is the whole stored array, so that its chunks are where `fill` has them.
    """

    def __init__(self, array: LazyArray, fill: FillValue, *, missing: bool, aligned: bool = True) -> None:
        self.array, self.fill, self.missing, self.aligned = array, fill, missing, aligned
        self.shape, self.remote = array.shape, array.remote
        self.dtype = float_type(array.dtype) if missing else array.dtype

    def _checked(self, values: Array, region: Region) -> Array:
        return (self.fill.mask if self.missing else self.fill.refuse)(
            values, region if self.aligned else None
        )

    def read(self, region: Region) -> Array:
        return self._checked(self.array.read(region), region)

    def read_into(self, region: Region, out: Array) -> None:
        if self.missing:
            out[...] = self.read(region)
        else:
            self.array.read_into(region, out)
            self._checked(out, region)


def _unchecked(array: LazyArray) -> LazyArray:
    if isinstance(array, FillCheckedArray) and not array.missing:
        return _unchecked(array.array)
    return array.with_children([_unchecked(child) for child in array.children]) if array.children else array


def with_unwritten(source: Source) -> Source:
    """The same source with unwritten parts read as the fill value, for a caller that detects them itself."""
    fields = []
    for field in source.fields:
        array = field.array if field.unchecked is None else field.unchecked
        fields.append(replace(field, array=_unchecked(array) if isinstance(array, LazyArray) else array))
    return replace(source, fields=tuple(fields))
