"""Telling the parts of a chunked array that were lost or never written from those that hold its fill value.

Both read as that value. It counts as data only where it also occurs amid other values of the same sample.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from streampca.readers.decoding import float_type
from streampca.readers.lazy import Array, Box, LazyArray, chunk_overlaps
from streampca.readers.request import AbsentChunks
from streampca.readers.source import Source

_RUN = 8  # equal values in a row that chance does not explain
_PROBE_STEP = 128
_SEARCHED_BYTES, _SEARCHED_CHUNKS = 64 << 20, 256
# Rounding alone gives a packed variable many of each value.
_COMMON, _COMMON_IF_PACKED = 1e-4, 1e-2


@dataclass(frozen=True, eq=False)
class FillValue:
    """The number that an array shows where nothing is stored.

    Attributes:
        array: the decoded values.
        value: the decoded fill value.
        step: between packed values; 0 where they are not packed.
        absent: for each chunk, whether it is absent; None where that is not known.
        contested: whether chunks are absent although the array declares another missing value.
    """

    array: LazyArray
    what: str
    value: float
    step: float
    chunks: tuple[int, ...]
    sample_axis: int
    absent: Array | None = None
    contested: bool = False

    @cached_property
    def n_absent(self) -> int:
        return 0 if self.absent is None else int(self.absent.sum())

    def _equals(self, values: Array) -> Array:
        return np.asarray(np.abs(values - self.value) < self.step / 2 if self.step else values == self.value)

    def _runs(self, filled: Array) -> Array:
        """The values that lie in a long run of fill values, or span a narrow chunk."""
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
        """Some chunks, from all over the array."""
        grid = [-(-size // step) for size, step in zip(self.array.shape, self.chunks, strict=True)]
        numbers = range(prod(grid)) if self.absent is None else np.flatnonzero(~self.absent)
        most = min(_SEARCHED_CHUNKS, 2 + _SEARCHED_BYTES // (prod(self.chunks) * self.array.dtype.itemsize))
        for place in np.linspace(0, len(numbers) - 1, min(most, len(numbers))).astype(int):
            corner = np.multiply(np.unravel_index(numbers[place], grid), self.chunks).tolist()
            yield self.array[tuple(slice(at, at + n) for at, n in zip(corner, self.chunks, strict=True))]

    def _amid(self, filled: Array) -> Array:
        """The fill values of one chunk that stand among others."""
        features = tuple(axis for axis in range(filled.ndim) if axis != self.sample_axis)
        if filled.size > filled.shape[self.sample_axis]:
            return np.asarray(filled & ~filled.all(axis=features, keepdims=True))
        # With one feature in a chunk, only a later sample shows that the writer had come this far.
        return np.asarray(
            filled & np.logical_or.accumulate(~filled.ravel()[::-1])[::-1].reshape(filled.shape)
        )

    def _lacks_only_tiles_of_counts(self) -> bool:
        """Counts that come within one of the fill value may reach it, as when some sensors are off.

        Each absent chunk must then lie amid stored ones: of the same samples, and of later ones.
        """
        if self.absent is None or not self.n_absent or self.array.dtype.kind not in "iu":
            return False
        steps = np.moveaxis(self.absent, self.sample_axis, 0).reshape(self.absent.shape[self.sample_axis], -1)
        if steps.all(axis=1).any() or steps[-1].any():
            return False
        return any((np.abs(values - self.value) == 1).any() for values in self._stored_chunks())

    @cached_property
    def is_data(self) -> bool:
        if self.contested:
            return False
        if self._lacks_only_tiles_of_counts():
            return True
        searched = found = samples = 0
        in_runs = False
        for values in self._stored_chunks():
            amid = self._amid(self._equals(values))
            searched, found = searched + values.size, found + int(np.count_nonzero(amid))
            # One such sample may be the one that a writer left half done.
            samples += len(np.unique(np.nonzero(amid)[self.sample_axis]))
            in_runs = in_runs or bool(found and self._runs(amid).any())
            enough = samples >= min(2, self.array.shape[self.sample_axis])
            if enough and (in_runs or found >= searched * (_COMMON_IF_PACKED if self.step else _COMMON)):
                return True
        return False

    def in_absent_chunks(self, values: Array, box: Box) -> Array | None:
        if self.absent is None:
            return None
        lacking = [target for at, _, target in chunk_overlaps(box, self.chunks) if self.absent[at]]
        if not lacking:
            return None
        found = np.zeros(values.shape, bool)
        for target in lacking:
            found[target] = self._equals(values[target])
        return found

    def unwritten(self, values: Array, box: Box | None = None) -> Array | None:
        """Where these values of the array are not data; None if all are. `box` is their place, if known."""
        if not values.size or vars(self).get("is_data"):
            return None
        absent = None if box is None else self.in_absent_chunks(values, box)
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

    def refusal(self, remedy: str = "") -> AbsentChunks:
        count = self.n_absent
        where = (
            f"{count} chunk(s) of {self.what} are absent" if count else f"part of {self.what} seems unwritten"
        )
        why = "which is not its missing value" if self.contested else "which does not occur amid its data"
        return AbsentChunks(
            f"{where} and would read as {self.value:g}, {why}: "
            + (remedy or "set absent_chunks='missing' to leave that out, or absent_chunks='fill' to take it")
        )

    def refuse(self, values: Array, box: Box | None = None) -> Array:
        if self.unwritten(values, box) is not None:
            raise self.refusal()
        return values

    def mask(self, values: Array, box: Box | None = None) -> Array:
        found = self.unwritten(values, box)
        if found is None and box is not None:
            found = self.in_absent_chunks(values, box)
        values = values.astype(float_type(values.dtype), copy=False)
        return values if found is None else np.where(found, np.nan, values)


class WrittenOnly(LazyArray):
    """An array whose unwritten parts are an error, or with `missing`, NaN.

    Attributes:
        aligned: whether the array is the stored one whole, so that its chunks are where `fill` has them.
    """

    def __init__(self, array: LazyArray, fill: FillValue, *, missing: bool, aligned: bool = True) -> None:
        self.array, self.fill, self.missing, self.aligned = array, fill, missing, aligned
        self.shape, self.remote = array.shape, array.remote
        self.dtype = float_type(array.dtype) if missing else array.dtype

    def _checked(self, values: Array, box: Box) -> Array:
        return (self.fill.mask if self.missing else self.fill.refuse)(values, box if self.aligned else None)

    def read(self, box: Box) -> Array:
        return self._checked(self.array.read(box), box)

    def read_into(self, box: Box, out: Array) -> None:
        if self.missing:
            out[...] = self.read(box)
        else:
            self.array.read_into(box, out)
            self._checked(out, box)


def _unchecked(array: LazyArray) -> LazyArray:
    if isinstance(array, WrittenOnly) and not array.missing:
        return _unchecked(array.array)
    return array.with_inner([_unchecked(each) for each in array.inner]) if array.inner else array


def with_unwritten(source: Source) -> Source:
    """The same source, showing unwritten parts as the fill value: for a caller that tells them apart."""
    arrays = (each.array if each.unguarded is None else each.unguarded for each in source.fields)
    shown = (_unchecked(array) if isinstance(array, LazyArray) else array for array in arrays)
    pairs = zip(source.fields, shown, strict=True)
    return replace(source, fields=tuple(replace(field, array=array) for field, array in pairs))
