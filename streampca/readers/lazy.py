"""Arrays that are read one box at a time, and the ways to combine them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from streampca.readers.buffers import new_buffer

Box: TypeAlias = tuple[slice, ...]
Array: TypeAlias = NDArray[Any]
T = TypeVar("T")
R = TypeVar("R")

SCRATCH_BYTES = 4 << 20
_REQUESTS_IN_FLIGHT = 16


class LazyArray:
    """Subclasses set `shape` and `dtype`, and fill a box that is in bounds, not empty and has no steps."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    remote = False
    held = False  # see Source.in_memory
    portable = True  # whether another process can read it

    def read_into(self, box: Box, out: Array) -> None:
        raise NotImplementedError

    def read(self, box: Box) -> Array:
        out = new_buffer(extent(box), self.dtype)
        if out.size:
            self.read_into(box, out)
        return out

    @property
    def inputs(self) -> Sequence[Any]:
        """The files and stores that this array reads itself, as against through `inner` arrays."""
        return [self.file] if hasattr(self, "file") else []

    @property
    def inner(self) -> Sequence[LazyArray]:
        """The lazy arrays that this one is made from."""
        array = getattr(self, "array", None)
        return [array] if isinstance(array, LazyArray) else []

    def with_inner(self, arrays: Sequence[LazyArray]) -> LazyArray:
        changed = copy(self)
        vars(changed).update(zip(["array"], arrays, strict=False))
        return changed

    def walk(self) -> Iterator[LazyArray]:
        """This array, and all that it is made from."""
        yield self
        for array in self.inner:
            yield from array.walk()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else () if key is Ellipsis else (key,)
        key += (slice(None),) * (self.ndim - len(key))
        box, within = [], list[Any]()
        for item, size in zip(key, self.shape, strict=True):
            picked = range(size)[item]
            if isinstance(picked, range):
                low, high = sorted((picked[0], picked[-1])) if picked else (0, -1)
                within.append(slice(None, None, picked.step))
            else:
                low = high = picked
                within.append(0)
            box.append(slice(low, high + 1))
        return self.read(tuple(box))[(*within, ...)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


class Sliced(LazyArray):
    """Another library's array, read by slicing it."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape = tuple(array.shape)
        self.dtype, self.held = np.dtype(array.dtype).newbyteorder("="), type(array) is np.ndarray

    def read(self, box: Box) -> Array:
        return np.asarray(self.array[box], self.dtype)

    def read_into(self, box: Box, out: Array) -> None:
        out[...] = self.read(box)


class Joined(LazyArray):
    """Arrays end to end along one axis."""

    def __init__(self, pieces: Sequence[LazyArray], axis: int) -> None:
        self.pieces, self.axis = pieces, axis
        self.edges = [0, *accumulate(piece.shape[axis] for piece in pieces)]
        self.shape = swap(pieces[0].shape, axis, self.edges[-1])
        self.dtype = np.result_type(*{piece.dtype for piece in pieces})
        self.remote = pieces[0].remote

    @property
    def inner(self) -> Sequence[LazyArray]:
        return self.pieces

    def with_inner(self, arrays: Sequence[LazyArray]) -> LazyArray:
        return Joined(arrays, self.axis)

    def read_into(self, box: Box, out: Array) -> None:
        def read_piece(overlap: tuple[int, slice, slice]) -> None:
            number, inside, target = overlap
            piece, view = self.pieces[number], out[along(self.axis, target)]
            if piece.dtype == out.dtype:
                piece.read_into(swap(box, self.axis, inside), view)
            else:
                view[...] = piece.read(swap(box, self.axis, inside))

        thread_map(read_piece, edge_overlaps(box[self.axis], self.edges), self.remote)


class Stacked(LazyArray):
    """An array with a new first axis of length one."""

    def __init__(self, array: LazyArray) -> None:
        self.array = array
        self.shape, self.dtype, self.remote = (1, *array.shape), array.dtype, array.remote

    def read_into(self, box: Box, out: Array) -> None:
        self.array.read_into(box[1:], out[0, ...])


class Span(LazyArray):
    """Consecutive positions along one axis."""

    def __init__(self, array: LazyArray, axis: int, span: slice) -> None:
        self.array, self.axis, self.start = array, axis, span.start
        self.shape, self.dtype = swap(array.shape, axis, span.stop - span.start), array.dtype
        self.remote, self.held = array.remote, array.held

    def _in_whole(self, box: Box) -> Box:
        return swap(
            box, self.axis, slice(box[self.axis].start + self.start, box[self.axis].stop + self.start)
        )

    def read(self, box: Box) -> Array:
        return self.array.read(self._in_whole(box))

    def read_into(self, box: Box, out: Array) -> None:
        self.array.read_into(self._in_whole(box), out)


class Taken(LazyArray):
    """Ascending positions along one axis of an array whose grain there is `grain`."""

    def __init__(self, array: LazyArray, axis: int, index: Array, chunk_sizes: int | tuple[int, ...]) -> None:
        self.array, self.axis, self.index, self.chunk_sizes = array, axis, index, chunk_sizes
        self.shape, self.dtype, self.remote = swap(array.shape, axis, len(index)), array.dtype, array.remote
        self.held = array.held

    def _run(self, box: Box) -> Box | None:
        """The same box in the whole array, if its positions are consecutive."""
        index = self.index[box[self.axis]]
        if not len(index) or index[-1] - index[0] >= len(index):
            return None
        return swap(box, self.axis, slice(int(index[0]), int(index[-1]) + 1))

    def read(self, box: Box) -> Array:
        return super().read(box) if (run := self._run(box)) is None else self.array.read(run)

    def read_into(self, box: Box, out: Array) -> None:
        if (run := self._run(box)) is not None:
            self.array.read_into(run, out)
            return
        index = self.index[box[self.axis]]
        step = max(1, SCRATCH_BYTES // (out.nbytes // len(index)))
        start = 0
        for count in grain_counts(index, step if self.chunk_sizes == 1 else self.chunk_sizes):
            group = index[start : start + count]
            cover = self.array.read(swap(box, self.axis, slice(int(group[0]), int(group[-1]) + 1)))
            out[along(self.axis, slice(start, start + count))] = cover.take(group - group[0], self.axis)
            start += count


def as_lazy(array: Any) -> LazyArray:
    return array if isinstance(array, LazyArray) else Sliced(array)


def grain_counts(index: Array, chunk_sizes: int | tuple[int, ...]) -> tuple[int, ...]:
    """How many of the ascending positions fall in each grain that holds any."""
    cells = (
        index // chunk_sizes
        if isinstance(chunk_sizes, int)
        else np.searchsorted(np.cumsum(chunk_sizes), index, "right")
    )
    return tuple(np.unique(cells, return_counts=True)[1].tolist())


def lengths(chunk_sizes: int | tuple[int, ...], size: int) -> tuple[int, ...]:
    """The length of every grain along an axis."""
    if isinstance(chunk_sizes, tuple):
        return chunk_sizes
    return tuple(stop - start for start, stop in pairwise([*range(0, size, chunk_sizes), size]))


def extent(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def swap(items: tuple[T, ...], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def along(axis: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, part)


def _overlap(part: slice, number: int, start: int, stop: int) -> tuple[int, slice, slice]:
    low, high = max(part.start, start), min(part.stop, stop)
    return number, slice(low - start, high - start), slice(low - part.start, high - part.start)


def edge_overlaps(part: slice, edges: Sequence[int]) -> Iterator[tuple[int, slice, slice]]:
    """For each cell between `edges` that `part` meets: its number, the span in it, the span in `part`."""
    for number in range(bisect_right(edges, part.start) - 1, bisect_right(edges, part.stop - 1)):
        if edges[number] < edges[number + 1]:
            yield _overlap(part, number, edges[number], edges[number + 1])


def chunk_overlaps(box: Box, chunks: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box, Box]]:
    """For each chunk that `box` meets: its position, the box in it, and the box in `box`."""
    axes = [
        [_overlap(part, i, i * n, (i + 1) * n) for i in range(part.start // n, -(-part.stop // n))]
        for part, n in zip(box, chunks, strict=True)
    ]
    for cell in product(*axes):
        position, inside, target = zip(*cell, strict=True)
        yield position, inside, target


def slabs(shape: tuple[int, ...], limit: int) -> Iterator[tuple[Any, ...]]:
    """Keys that cut an array of this shape into views of at most `limit` values."""
    row = prod(shape[1:])
    if prod(shape) <= limit:
        yield (...,)
    elif row <= limit:
        yield from ((slice(start, start + limit // row),) for start in range(0, shape[0], limit // row))
    else:
        yield from ((first, *rest) for first in range(shape[0]) for rest in slabs(shape[1:], limit))


def thread_map(function: Callable[[T], R], items: Iterable[T], concurrently: bool) -> list[R]:
    """Map `function`, in threads where it waits on a network."""
    items = list(items)
    if not concurrently or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
        return list(pool.map(function, items))


def map_blocks(array: Any, function: Callable[[Array], Array], dtype: np.dtype[Any], key: Any = None) -> Any:
    """A Dask array whose blocks go through `function`. `key` is what that does, the same in any process."""
    from dask.base import tokenize

    name = f"decode-{tokenize(array.name, function.__name__, repr(key))}"
    return array.map_blocks(function, dtype=dtype, meta=np.empty((0,) * array.ndim, dtype), name=name)
